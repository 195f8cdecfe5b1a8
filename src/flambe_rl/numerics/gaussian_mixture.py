"""Gaussian mixtures with one full covariance, fitted to whitened rows so that units and rotations do not matter."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flambe_rl.array_types import Array, Float, Int, Num
from flambe_rl.numerics.arrays import center_rows, encode_one_hot, softmax
from flambe_rl.numerics.covariance import LowRankCovariance, compute_principal_axes

VARIANCE_FLOOR = 1e-4  # relative to the total variance; it bounds the logits of noise-free coordinates
OUTLIER_PROBABILITY = 1e-6  # of a Gaussian sample beyond `compute_outlier_radius`
MIN_COMPONENT_MASS = 1.5  # rows; a single outlier is no evidence of a state
MIN_ROWS_PER_AXIS = 8  # limits the dimension of the full covariance
MIN_RELATIVE_VARIANCE = 1e-6  # a principal axis below it is rounding error


@dataclass(frozen=True, eq=False)
class GaussianMixture:
    masses: Float[Array, "k"]  # the expected number of rows in each component
    means: Float[Array, "k r"]
    covariance: Float[Array, "r r"]

    @cached_property
    def whitening(self) -> Float[Array, "r r"]:
        """`rows @ whitening` has the identity as its covariance within each component."""
        return np.linalg.inv(np.linalg.cholesky(self.covariance)).T

    @cached_property
    def discriminant(self) -> tuple[Float[Array, "r k"], Float[Array, "k"]]:
        """The weight and the bias of the logits, which are linear in the row."""
        whitened = self.means @ self.whitening
        bias = np.log(self.masses / self.masses.sum()) - (whitened**2).sum(1) / 2
        return self.whitening @ whitened.T, bias

    def compute_logits(self, rows: Float[Array, "n r"]) -> Float[Array, "n k"]:
        weight, bias = self.discriminant
        return (weight.T.astype(np.float32) @ rows.T + bias.astype(np.float32)[:, None]).T

    def assign_rows(self, rows: Float[Array, "n r"]) -> Int[Array, "n"]:
        return self.compute_logits(rows).argmax(1)

    def compute_residuals(self, rows: Float[Array, "n r"]) -> Float[Array, "n r"]:
        """Return each row's whitened difference from the mean of its component."""
        return (rows - self.means.astype(np.float32)[self.assign_rows(rows)]) @ self.whitening.astype(np.float32)


@dataclass(frozen=True, eq=False)
class Whitening:
    """Maps observations to the principal components of their standardized coordinates, at unit variance."""

    center: Float[Array, "D"]
    scale: Float[Array, "D"]  # the standard deviation of each coordinate
    axes: Float[Array, "D r"]
    variances: Float[Array, "r"]

    @classmethod
    def from_observations(cls, x: Num[Array, "n D"]) -> Whitening:
        rows, center = center_rows(x)
        scale = rows.std(0, dtype=np.float64)
        variances, axes = compute_principal_axes(rows / np.where(scale > 0, scale, 1))
        count = max(min((variances > MIN_RELATIVE_VARIANCE * variances[0]).sum(), len(x) // MIN_ROWS_PER_AXIS), 1)
        return cls(center, scale, axes[:, :count], np.maximum(variances[:count], MIN_RELATIVE_VARIANCE))

    @cached_property
    def matrix(self) -> Float[Array, "D r"]:
        return self.axes / np.sqrt(self.variances) / np.where(self.scale > 0, self.scale, np.inf)[:, None]

    def whiten_rows(self, x: Num[Array, "n D"]) -> Float[Array, "n r"]:
        return (x - self.center).astype(np.float32) @ self.matrix.astype(np.float32)

    def restore_means(self, mixture: GaussianMixture) -> Float[Array, "k D"]:
        """Return the means in the coordinates of the observations, minus `center`."""
        return ((mixture.means * np.sqrt(self.variances)) @ self.axes.T * self.scale).astype(np.float32)

    def restore_covariance(self, mixture: GaussianMixture) -> LowRankCovariance:
        """Return the covariance in the coordinates of the observations. It is isotropic outside the span of `axes`."""
        variances, rotation = np.linalg.eigh(mixture.covariance * np.sqrt(np.outer(self.variances, self.variances)))
        varying_count = (self.scale > 0).sum()
        remainder = (varying_count - self.variances.sum()) / max(varying_count - len(variances), 1)
        remainder = max(remainder, variances[0])
        fields = self.scale * np.sqrt(remainder), self.axes @ rotation, variances / remainder
        return LowRankCovariance(*(field.astype(np.float32) for field in fields))


def compute_outlier_radius(dimension: int) -> float:
    """Return the norm that a standard Gaussian vector exceeds with `OUTLIER_PROBABILITY`."""
    from scipy.special import chdtri

    return float(np.sqrt(chdtri(dimension, OUTLIER_PROBABILITY)))


class MixtureEstimator:
    """Fits mixtures to one set of rows, whose second moment it computes once."""

    def __init__(self, rows: Float[Array, "n r"]) -> None:
        self.rows, precise = rows, rows.astype(np.float64)
        self._second_moment = precise.T @ precise / len(rows)
        self._precise_rows = precise

    def _make_mixture(self, masses: Float[Array, "k"], sums: Float[Array, "k r"]) -> GaussianMixture:
        means = sums / masses[:, None]
        covariance = self._second_moment - means.T @ sums / len(self.rows)
        return GaussianMixture(masses, means, covariance + VARIANCE_FLOOR * np.eye(len(covariance)))

    def _maximize_likelihood(self, memberships: Float[Array, "n k"]) -> GaussianMixture:
        memberships = memberships.astype(np.float64)
        masses = memberships.sum(0)
        is_kept = masses >= min(MIN_COMPONENT_MASS, masses.max())
        return self._make_mixture(masses[is_kept], (memberships.T @ self._precise_rows)[is_kept])

    def fit_labels(self, labels: Int[Array, "n"], iteration_count: int) -> GaussianMixture:
        """Run `iteration_count` iterations of EM from a hard clustering."""
        mixture = self._maximize_likelihood(encode_one_hot(labels, labels.max() + 1))
        return self.refine_mixture(mixture, iteration_count)

    def refine_mixture(self, mixture: GaussianMixture, iteration_count: int) -> GaussianMixture:
        for _ in range(iteration_count):
            mixture = self._maximize_likelihood(softmax(mixture.compute_logits(self.rows)))
        return mixture

    def compute_log_evidence(self, mixture: GaussianMixture, overlap_penalty: float) -> float:
        """Return the Laplace approximation of the marginal likelihood, up to a constant.

        The prior of each mean is the standard Gaussian, which has the covariance of all rows. `overlap_penalty`
        times the entropy of the rows' memberships is subtracted: 0 gives the BIC and 1 the ICL criterion.
        """
        logits, variances = mixture.compute_logits(self.rows).T, np.linalg.eigvalsh(mixture.covariance)
        largest = logits.max(0)
        shifted = np.maximum(logits - largest, -30)
        weights = np.exp(shifted)
        totals = weights.sum(0)
        entropies = np.log(totals) - np.einsum("kn,kn->n", weights, shifted) / totals
        log_sums = largest + np.log(totals) - overlap_penalty * entropies
        quadratic = np.vdot(self._second_moment @ mixture.whitening, mixture.whitening)
        log_likelihood = log_sums.sum(dtype=np.float64) - len(self.rows) * (quadratic + np.log(variances).sum()) / 2
        occam_factor = np.log1p(mixture.masses[:, None] / variances).sum() + (mixture.means**2).sum()
        return float(log_likelihood - (occam_factor + len(mixture.masses) * np.log(len(self.rows))) / 2)

    def _merge_closest_pair(self, mixture: GaussianMixture) -> GaussianMixture:
        """Merge the two components that lose the least classification likelihood, which protects small distant ones."""
        whitened, masses, row_count = mixture.means @ mixture.whitening, mixture.masses, len(self.rows)
        norms, totals = (whitened**2).sum(1), masses[:, None] + masses
        scatter = np.outer(masses, masses) / totals * np.maximum(norms[:, None] + norms - 2 * whitened @ whitened.T, 0)
        entropy = masses * np.log(totals / masses)
        losses = row_count / 2 * np.log1p(scatter / row_count) - entropy - entropy.T
        np.fill_diagonal(losses, np.inf)
        kept, dropped = divmod(int(losses.argmin()), len(masses))
        assignment = np.eye(len(masses))
        assignment[kept, dropped] = 1
        assignment = np.delete(assignment, dropped, 0)
        return self._make_mixture(assignment @ masses, assignment @ (mixture.means * masses[:, None]))

    def prune_components(self, mixture: GaussianMixture, overlap_penalty: float, min_count: int = 1) -> GaussianMixture:
        """Merge components pair by pair down to `min_count`, and return the mixture with the largest evidence."""
        path = [mixture]
        while len(path[-1].masses) > min_count:
            path.append(self._merge_closest_pair(path[-1]))
        return max(path, key=lambda candidate: self.compute_log_evidence(candidate, overlap_penalty))

    def add_outlier_components(self, mixture: GaussianMixture, max_count: int) -> GaussianMixture:
        """Give each group of rows that is far from all means its own component, up to `max_count` in all."""
        radius, count = compute_outlier_radius(self.rows.shape[1]), len(mixture.masses)
        distances = np.linalg.norm(mixture.compute_residuals(self.rows), axis=1)
        outliers = np.argsort(-distances)[: (distances > radius).sum()]
        labels, points, new_count = mixture.assign_rows(self.rows), self.rows[outliers] @ mixture.whitening, count
        for _ in range(max_count - count):
            if not len(outliers):
                break
            is_close = np.linalg.norm(points - points[0], axis=1) < np.sqrt(2) * radius
            if is_close.sum() >= MIN_COMPONENT_MASS:
                labels[outliers[is_close]], new_count = new_count, new_count + 1
            outliers, points = outliers[~is_close], points[~is_close]
        return self.prune_components(self.fit_labels(labels, 2), 0, count) if new_count > count else mixture
