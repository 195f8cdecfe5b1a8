"""The normalization of Definition 1."""

from __future__ import annotations

import numpy as np

from flambe_rl.array_types import Array, Float

Factors = tuple[Float[Array, "pairs d"], Float[Array, "d m"]]


def compute_normalized_factors(table: Float[Array, "pairs m"], rank: int, tolerance: float = 1e-6) -> Factors:
    """Factors of a stochastic matrix with ‖φ‖ ≤ 1 and ‖μg‖ ≤ √d for all g in [0, 1] (Definition 1).

    The basis makes the smallest ellipsoid around the rows ±φ the unit ball. By Kiefer and Wolfowitz's theorem
    it is found as a D-optimal design, here by Frank-Wolfe steps towards and away from single rows.
    """
    left, singular_values, right = np.linalg.svd(table, full_matrices=False)
    d = min(rank, int((singular_values > 1e-9 * singular_values[0]).sum()))
    phi, mu, design = left[:, :d], singular_values[:d, None] * right[:d], np.full(len(table), 1 / len(table))
    inverse = np.eye(d) * len(table)
    leverage = (phi**2).sum(1) * len(table)
    for _ in range(200 * len(table) if d > 1 else 0):
        max_row, min_row = leverage.argmax(), np.where(design > 0, leverage, np.inf).argmin()
        if leverage[max_row] <= d * (1 + tolerance):
            break
        row = max_row if leverage[max_row] - d > d - leverage[min_row] else min_row
        step_size = (leverage[row] - d) / (d * (leverage[row] - 1)) if leverage[row] > 1 else -np.inf
        is_dropped = step_size <= -design[row] / (1 - design[row])
        step_size = -design[row] / (1 - design[row]) if is_dropped else step_size
        direction, factor = inverse @ phi[row], step_size / (1 - step_size + step_size * leverage[row])
        inverse = (inverse - factor * np.outer(direction, direction)) / (1 - step_size)
        leverage = (leverage - factor * (phi @ direction) ** 2) / (1 - step_size)
        design *= 1 - step_size
        design[row] = 0 if is_dropped else design[row] + step_size
    basis = np.linalg.cholesky(inverse)
    basis /= np.linalg.norm(phi @ basis, axis=1).max()
    return phi @ basis, np.linalg.solve(basis, mu)
