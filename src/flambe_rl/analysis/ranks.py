"""The structural quantities of section 4. A `table` is one step's T, of shape (S, K, S') or (pairs, S')."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np

from flambe_rl.analysis.exact import get_finite_mdp, occupancy
from flambe_rl.array_types import Array, Float
from flambe_rl.numerics.arrays import normalize_rows
from flambe_rl.validation import find_distribution_error, validate_array

RANK_TOLERANCE = 1e-8  # smaller differences are float64 rounding errors
MAX_RECTANGLES = 5000  # beyond this many, the lower bound on the non-negative rank is just the rank
MAX_SEARCH_NODES = 2000  # of the branch and bound that covers a support with rectangles


def _validate_table(table: Any) -> Float[Array, "pairs S"]:
    table = validate_array("table", table, "S K S", "pairs S")
    if message := find_distribution_error("table", table):
        raise ValueError(message)
    return np.maximum(table, 0).reshape(-1, table.shape[-1])


def _find_distinct_directions(rows: Array) -> Array:
    """The non-zero rows, scaled to sum to 1, without duplicates."""
    rows, directions = normalize_rows(rows[rows.sum(1) > RANK_TOLERANCE]), np.zeros((0, rows.shape[1]))
    for row in rows:
        if not (np.abs(directions - row).max(1) < RANK_TOLERANCE).any():
            directions = np.vstack([directions, row])
    return directions


def rank(table: Any) -> int:
    """The smallest d of Definition 1."""
    return int(np.linalg.matrix_rank(_validate_table(table), rtol=RANK_TOLERANCE))


def block_size(table: Any) -> int:
    """The latents of the smallest block form: next states can share one only if their columns are proportional."""
    return len(_find_distinct_directions(_validate_table(table).T))


def nonnegative_rank(table: Any) -> tuple[int, int]:
    """Bounds (lower, upper) on d_LV of Definition 2, which is NP-hard to compute.

    The lower is the rank, or the fewest all-positive rectangles that cover the support if that is more. The upper
    is the number of rows, or of columns, that are not mixtures of the others.
    """
    matrix = _find_distinct_directions(_find_distinct_directions(_validate_table(table).T).T)
    upper = min(_count_extreme_rows(matrix), _count_extreme_rows(_find_distinct_directions(matrix.T)))
    lower = rank(matrix)
    return (lower if lower == upper else max(lower, _bound_rectangle_cover(matrix > RANK_TOLERANCE))), upper


def _count_extreme_rows(rows: Array) -> int:
    from scipy.optimize import nnls

    return sum(len(rows) == 1 or nnls(np.delete(rows, i, 0).T, row)[1] > RANK_TOLERANCE for i, row in enumerate(rows))


def _bound_rectangle_cover(support: Array) -> int:
    """A lower bound on the rectangle covering number, exact unless the search reaches a limit."""
    from scipy.optimize import LinearConstraint, milp

    column_sets: set[frozenset[int]] = set()  # the column sets of the maximal rectangles
    for row in support:
        columns = frozenset(np.flatnonzero(row).tolist())
        column_sets |= {columns, *(columns & other for other in column_sets)}
        if len(column_sets) > MAX_RECTANGLES:
            return 1
    column_masks = np.array([np.isin(np.arange(support.shape[1]), list(columns)) for columns in column_sets if columns])
    row, column = np.nonzero(support)
    covers = ((~support * 1 @ column_masks.T) == 0)[row] & column_masks.T[column]
    result = milp(
        np.ones(len(column_masks)),
        constraints=LinearConstraint(covers, 1),
        integrality=1,
        options={"node_limit": MAX_SEARCH_NODES},
    )
    return int(np.ceil(result.mip_dual_bound - 1e-6))


def linear_q_functions(env: gym.Env, phis: Any, thetas: Any) -> Float[Array, "F H S K"]:
    """Proposition 3's class: Q_h = R_h + ⟨φ_h, θ_h⟩ for every φ (H, S, K, d) in `phis` and θ (H, d) in `thetas`."""
    reward, phis, thetas = (
        get_finite_mdp(env).reward,
        validate_array("phis", phis, "F H S K d"),
        validate_array("thetas", thetas, "G H d"),
    )
    if phis.shape[1:4] != reward.shape or thetas.shape[1:] != (len(reward), phis.shape[-1]):
        raise ValueError(
            f"for (H, S, K) = {reward.shape}, phis of shape {phis.shape} and thetas of {thetas.shape} do not fit"
        )
    return reward + np.einsum("fhsad,ghd->fghsa", phis, thetas).reshape(-1, *reward.shape)


def bellman_rank(env: gym.Env, q_functions: Any) -> int:
    """The largest rank, over steps, of the matrix of average Bellman errors (Jiang et al., 2017).

    Entry (f, g) rolls in with f's greedy policy, then takes g's greedy action and g's Bellman error.
    """
    mdp, q = get_finite_mdp(env), validate_array("q_functions", q_functions, "F H S K")
    if q.shape[1:] != mdp.reward.shape:
        raise ValueError(
            f"q_functions must have shape (F, {', '.join(map(str, mdp.reward.shape))}), but have {q.shape}"
        )
    greedy, v_next = np.eye(q.shape[-1])[q.argmax(-1)], np.pad(q.max(-1)[:, 1:], ((0, 0), (0, 1), (0, 0)))
    errors = (greedy * (q - mdp.reward - np.einsum("hsat,fht->fhsa", mdp.kernel, v_next))).sum(-1)
    states = np.stack([occupancy(mdp, policy).sum(-1) for policy in greedy])
    return int(np.linalg.matrix_rank(np.einsum("fhs,ghs->hfg", states, errors), tol=RANK_TOLERANCE).max())
