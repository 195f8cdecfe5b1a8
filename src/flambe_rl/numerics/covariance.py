"""Principal axes, the number of them above the noise level, and the covariance estimate built on them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flambe_rl.array_types import Array, Float
from flambe_rl.storage.schema import stored

MAX_AXES = 128  # beyond this many, the axes are found in a random subspace
MAX_COVARIANCE_AXES = 32  # bounds the cost of whitening, which is linear in the number of axes


def compute_principal_axes(x: Float[Array, "n D"]) -> tuple[Float[Array, "r"], Float[Array, "D r"]]:
    """The largest eigenvalues of xᵀx / n, descending, and their eigenvectors."""
    n, width = x.shape
    if width > MAX_AXES:
        sketch = np.random.default_rng(0).standard_normal((n, min(n, MAX_AXES)), np.float32)
        basis = np.linalg.qr(x.T @ sketch)[0]
        basis = np.linalg.qr(x.T @ (x @ basis))[0]
        eigenvalues, axes = compute_principal_axes(x @ basis)
        return eigenvalues, basis @ axes
    eigenvalues, axes = np.linalg.eigh(x.T @ x / n)
    return np.maximum(eigenvalues[::-1], 0), np.ascontiguousarray(axes[:, ::-1])


def count_signal_axes(x: Float[Array, "n D"], eigenvalues: Float[Array, "r"], max_count: int) -> tuple[int, float]:
    """How many eigenvalues exceed what noise would give (the Marchenko-Pastur edge), and that noise's variance."""
    n, width = x.shape
    total_variance = float(np.vdot(x, x)) / n
    axis_count = 0
    edge_factor = (1 + np.sqrt(width / n)) ** 2
    while True:
        noise_variance = max(
            (total_variance - eigenvalues[:axis_count].sum()) / (width - axis_count),
            1e-3 * total_variance / width,
            1e-30,
        )
        signal_count = min(
            int((eigenvalues > noise_variance * edge_factor).sum()), max_count, width - 1, len(eigenvalues) - 1
        )
        if signal_count <= axis_count:  # if `max_count` truncated the count, the next eigenvalue bounds the noise
            return axis_count, float(max(noise_variance, eigenvalues[axis_count] / edge_factor))
        axis_count = signal_count


@stored("Noise", "scale axes variance")
@dataclass(frozen=True, eq=False)
class LowRankCovariance:
    """A covariance that is diagonal plus low rank: diag(scale) (I + axes (variance - 1) axesᵀ) diag(scale)."""

    scale: Float[Array, "D"]
    axes: Float[Array, "D r"]
    variance: Float[Array, "r"]

    @classmethod
    def from_residuals(cls, residuals: Float[Array, "n D"], x: Float[Array, "n D"]) -> LowRankCovariance:
        """Estimated from the `residuals` of centered data `x`, whose own variance keeps the scale positive."""
        residual_variance, total_variance = (np.einsum("nd,nd->d", rows, rows) / len(x) for rows in (residuals, x))
        scale = np.sqrt(residual_variance + total_variance / (len(x) + 1))
        standardized = residuals / np.where(scale > 0, scale, 1)
        eigenvalues, axes = compute_principal_axes(standardized)
        axis_count, noise_variance = count_signal_axes(standardized, eigenvalues, MAX_COVARIANCE_AXES)
        noise_variance = max(noise_variance, 1e-4)
        return cls(
            scale * np.float32(noise_variance**0.5),
            axes[:, :axis_count].copy(),
            np.maximum(eigenvalues[:axis_count] / noise_variance, 1),
        )

    @classmethod
    def from_variances(cls, x: Float[Array, "n D"]) -> LowRankCovariance:
        return cls(x.std(0), np.zeros((x.shape[1], 0), np.float32), np.zeros(0, np.float32))

    def _apply_correlation_power(self, standardized: Float[Array, "n D"], power: float) -> Float[Array, "n D"]:
        return standardized + (standardized @ self.axes * (self.variance**power - 1)) @ self.axes.T

    @cached_property
    def _inverse_scale(self) -> Float[Array, "D"]:
        return (self.scale > 0) / np.where(self.scale > 0, self.scale, 1)

    def solve(self, x: Float[Array, "n D"]) -> Float[Array, "n D"]:
        """x Σ⁻¹, leaving out the coordinates that never varied."""
        return self._apply_correlation_power(x * self._inverse_scale, -1) * self._inverse_scale

    def whiten(self, x: Float[Array, "n D"]) -> Float[Array, "n D"]:
        return self._apply_correlation_power(x * self._inverse_scale, -0.5)

    def whiten_weights(self, weight: Float[Array, "D k"]) -> Float[Array, "D k"]:
        """The matrix W for which `whiten(x) @ W` equals `x @ weight`."""
        return self._apply_correlation_power(weight.T * self.scale, 0.5).T

    def unwhiten_weights(self, weight: Float[Array, "D k"]) -> Float[Array, "D k"]:
        """The inverse of `whiten_weights`."""
        return (self._apply_correlation_power(weight.T, -0.5) * self._inverse_scale).T

    def compute_log_density(self, x: Float[Array, "n D"]) -> Float[Array, "n"]:
        log_normalizer = np.log(2 * np.pi * self.scale[self.scale > 0] ** 2).sum() + np.log(self.variance).sum()
        return -((self.solve(x) * x).sum(1) + log_normalizer) / 2

    def sample(self, n: int, rng: np.random.Generator) -> Float[Array, "n D"]:
        return self._apply_correlation_power(rng.standard_normal((n, len(self.scale)), np.float32), 0.5) * self.scale
