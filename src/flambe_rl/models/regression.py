"""μ by least squares, for features that come without it: LSVI's regression, written as a low rank model."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Int, Num
from flambe_rl.data.table import Batch
from flambe_rl.models.base import Dynamics, FeatureMap, Outcomes, Sampler, compute_features
from flambe_rl.numerics.arrays import choose_padded_size, iterate_blocks
from flambe_rl.numerics.hashing import find_first_occurrences
from flambe_rl.numerics.sparse import Matrix, to_dense
from flambe_rl.storage.schema import stored

MAX_SAMPLE_COUNT = 4096  # that represent a sampler's μ
SAMPLES_PER_ROW = 4  # bounds the memory for wide observations by a multiple of the data


def build_design_matrix(source: FeatureMap, x: Num[Array, "n D"], action: Int[Array, "n"]) -> Float[Array, "n d"]:
    """φ(x, a) as the rows of a regression: dense, and in double precision."""
    return to_dense(compute_features(source, x, action)).astype(np.float64)


@stored("Regressed", "source outcomes inverse")
@dataclass(frozen=True, eq=False)
class RegressedDynamics(Dynamics):
    """μ = Λ⁻¹ Σ_i φ_i δ(x'_i) with Λ = ridge · I + Σ_i φ_i φ_iᵀ, so ∫μV is the ridge regression of V on φ."""

    source: FeatureMap
    outcomes: Outcomes
    inverse: Float[Array, "d d"]  # Λ⁻¹

    @classmethod
    def from_features(
        cls,
        source: FeatureMap,
        phi: Float[Array, "n d"],
        x_next: Num[Array, "n D"],
        terminated: Bool[Array, "n"],
        ridge: float,
    ) -> RegressedDynamics:
        _, rows, outcome = np.unique(
            2 * find_first_occurrences(x_next) + terminated, return_index=True, return_inverse=True
        )
        feature_sums = np.zeros((len(rows), phi.shape[1]))
        np.add.at(feature_sums, outcome, phi)
        inverse = np.linalg.inv(ridge * np.eye(phi.shape[1]) + phi.T @ phi)
        return cls(source, Outcomes(x_next[rows], terminated[rows], inverse @ feature_sums.T), inverse)

    @classmethod
    def from_batch(cls, source: FeatureMap, data: Batch, ridge: float) -> RegressedDynamics:
        return cls.from_features(
            source, build_design_matrix(source, data.x, data.action), data.x_next, data.terminated, ridge
        )

    @classmethod
    def from_sampler(cls, sampler: Sampler, data: Batch, rng: np.random.Generator) -> RegressedDynamics:
        """From draws of `sampler` at the data's observations, under uniform actions."""
        sample_count = choose_padded_size(SAMPLES_PER_ROW * len(data), data.observations.shape[1], MAX_SAMPLE_COUNT)
        x = data.observations[np.resize(data.source_index, sample_count)]
        action = rng.integers(data.num_actions, size=sample_count)
        x_next, terminated = sampler.sample(x, action, rng)
        return cls.from_features(
            sampler, build_design_matrix(sampler, x, action), np.asarray(x_next), np.asarray(terminated, bool), 1e-6
        )

    def features(self, x: Num[Array, "n D"]) -> Float[Matrix, "n K d"]:
        return self.source.features(x)

    def emissions(self, x_next: Num[Array, "n D"], terminated: Bool[Array, "n"]) -> Float[Array, "n d"]:
        """The emissions of the nearest outcome in Euclidean distance."""
        origin = self.outcomes.x[0].astype(np.float64)
        support = self.outcomes.x - origin
        half_norms, blocks = (support**2).sum(1) / 2, iterate_blocks(len(x_next), max(support.shape))
        nearest = np.concatenate([((x_next[block] - origin) @ support.T - half_norms).argmax(1) for block in blocks])
        return np.asarray(self.outcomes.mu).T[nearest]

    def sample(
        self, x: Num[Array, "n D"], action: Int[Array, "n"], rng: np.random.Generator
    ) -> tuple[Num[Array, "n D"], Bool[Array, "n"]]:
        if isinstance(self.source, Sampler):
            return self.source.sample(x, action, rng)
        return super().sample(x, action, rng)
