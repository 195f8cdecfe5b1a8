"""The class for states that recur under noise, such as rendered frames: denoise first, then count."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from flambe_rl.array_types import Array, Float, Int, Num
from flambe_rl.data.table import Batch
from flambe_rl.models.base import Context, FunctionClass
from flambe_rl.models.latent import MAX_REPEAT_FRACTION
from flambe_rl.models.survey import Survey
from flambe_rl.models.tabular import TabularDynamics, TransitionCounts
from flambe_rl.numerics.hashing import hash_rows
from flambe_rl.storage.schema import CHECKPOINT_ONLY, stored

MAX_PROTOTYPES = 8192  # bounds the cost of labeling one observation
QUANTIZER_BLOCK_ROWS = 512  # bounds the size of a distance matrix


@dataclass(frozen=True)
class PrototypeConfig:
    min_width: int = 256  # in fewer dimensions, the noise norm varies too much to distinguish it from a new state
    new_state_z_score: float = 6.0  # standard deviations beyond the noise at which an observation is a new state
    min_recurrence: float = 0.8  # the fraction of transitions that must lead to a state seen more than once
    max_averaged_count: int = 16  # observations after which a prototype is frozen


PROTOTYPE_CONFIG = PrototypeConfig()


def _compute_squared_distances(x: Float[Array, "n D"], centers: Float[Array, "S D"]) -> Float[Array, "n S"]:
    return np.einsum("nd,nd->n", x, x)[:, None] - 2 * x @ centers.T + np.einsum("sd,sd->s", centers, centers)


@stored(
    "Quantiser",
    "origin centers=centres sample_counts=sizes noise_energy=noise distance_std=spread _label_cache=_labels",
)
@dataclass(frozen=True, eq=False)
class Quantizer:
    """Maps an observation to the prototype that it differs from by noise alone."""

    origin: Float[Array, "D"]
    centers: Float[Array, "S D"]  # minus the origin; each is the mean of its first few observations
    sample_counts: Float[Array, "S"]
    noise_energy: float  # the expected squared distance of an observation from its true state
    distance_std: float  # the standard deviation of the squared distance between two observations of one state
    # Observations keep their labels as prototypes are added, so each is compared only once.
    _label_cache: dict[int, int] = field(default_factory=dict, repr=False, metadata=CHECKPOINT_ONLY)

    @classmethod
    def from_noise_sample(cls, x: Num[Array, "n D"]) -> Quantizer:
        """Estimates the noise from nearest neighbors in a sample, most of which show the same state."""
        origin = x.mean(0, dtype=np.float64).astype(np.promote_types(x.dtype, np.float32))
        rows = (x - origin).astype(np.float32)
        distances = _compute_squared_distances(rows, rows)
        np.fill_diagonal(distances, np.inf)
        nearest_distances = distances.min(1)
        same_state_distances = distances[
            distances
            <= np.median(nearest_distances) * (1 + 2 * PROTOTYPE_CONFIG.new_state_z_score * np.sqrt(2 / x.shape[1]))
        ]
        for _ in range(3):  # the lowest mode of all distances
            median_distance = np.median(same_state_distances)
            distance_std = 1.48 * np.median(np.abs(same_state_distances - median_distance))
            same_state_distances = same_state_distances[same_state_distances <= median_distance + 3 * distance_std]
        return cls(origin, rows[:0], np.zeros(0), float(median_distance) / 2, float(distance_std))

    def _find_nearest(
        self, rows: Float[Array, "n D"], centers: Float[Array, "S D"], sample_counts: Float[Array, "S"]
    ) -> Int[Array, "n"]:
        excess = _compute_squared_distances(rows, centers) - self.noise_energy * (1 + 1 / sample_counts)
        excess = np.pad(
            excess,
            ((0, 0), (1, 0)),
            constant_values=PROTOTYPE_CONFIG.new_state_z_score * self.distance_std + 1e-3 * self.noise_energy,
        )
        return excess.argmin(1) - 1

    def __call__(self, x: Num[Array, "n D"]) -> Int[Array, "n"]:
        """The prototype of each row, or -1 if it matches none."""
        labels = np.array([self._label_cache.get(key, -1) for key in hash_rows(x)], int)
        unknown = np.flatnonzero(labels < 0)
        for rows in np.array_split(unknown, len(unknown) // QUANTIZER_BLOCK_ROWS + 1):
            if len(rows):
                labels[rows] = self._find_nearest(
                    (x[rows] - self.origin).astype(np.float32), self.centers, self.sample_counts
                )
        return labels

    def add_observations(self, x: Num[Array, "u D"], indices: Int[Array, "n"]) -> tuple[Quantizer, Int[Array, "n"]]:
        """With a new prototype for each of the rows `x[indices]` that matches none, and the labels of those rows."""
        centers, sample_counts = self.centers.copy(), self.sample_counts.copy()
        label_cache = dict(self._label_cache)
        labels = []
        for block in np.array_split(indices, len(indices) // QUANTIZER_BLOCK_ROWS + 1):
            keys = hash_rows(x[block])
            if new_indices := [i for i, key in enumerate(keys) if key not in label_cache]:
                rows = (x[block[new_indices]] - self.origin).astype(np.float32)
                new_labels = self._find_nearest(rows, centers, sample_counts)
                while len(unmatched := np.flatnonzero(new_labels < 0)) and len(centers) < MAX_PROTOTYPES:
                    is_same_state = self._find_nearest(rows[unmatched], rows[unmatched[:1]], np.ones(1)) == 0
                    new_labels[unmatched[is_same_state]] = new_labels[unmatched[0]] = len(centers)
                    centers, sample_counts = np.concatenate([centers, rows[unmatched[:1]]]), np.append(sample_counts, 0)
                new_labels = np.maximum(new_labels, 0)
                for label in np.unique(new_labels[sample_counts[new_labels] < PROTOTYPE_CONFIG.max_averaged_count]):
                    members = rows[new_labels == label]
                    sample_counts[label] += len(members)
                    centers[label] += (members - centers[label]).sum(0) / sample_counts[label]
                label_cache.update(zip((keys[i] for i in new_indices), new_labels.tolist(), strict=True))
            labels += [label_cache[key] for key in keys]
        return replace(self, centers=centers, sample_counts=sample_counts, _label_cache=label_cache), np.array(labels)

    def denoise_batch(self, data: Batch) -> tuple[Quantizer, Batch]:
        """The same transitions between prototypes."""
        indices, inverse = np.unique(np.concatenate([data.source_index, data.target_index]), return_inverse=True)
        quantizer, labels = self.add_observations(data.observations, indices)
        prototypes = quantizer.centers + quantizer.origin
        if data.observations.dtype.kind != "f":
            prototypes = np.rint(prototypes).astype(data.observations.dtype)
        source, target = np.split(labels[inverse], 2)
        return quantizer, replace(data, observations=prototypes, source_index=source, target_index=target)


@stored("PrototypeDynamics", "quantizer=quantiser")
@dataclass(frozen=True, eq=False)
class PrototypeDynamics(TabularDynamics):
    """A table over prototypes, which also stand for the next observations."""

    quantizer: Quantizer

    @cached_property
    def _find(self) -> Quantizer:  # type: ignore[override]
        return self.quantizer

    def refit_table(self, data: Batch) -> PrototypeDynamics:
        """The model of `data`, for example of one step, with the same prototypes."""
        quantizer, denoised = self.quantizer.denoise_batch(data)
        return PrototypeDynamics(TransitionCounts.from_batch(denoised, all_known=True), quantizer)


class Prototypes(FunctionClass):
    """For wide observations that show one of up to some thousand states, with noise on each coordinate.

    It takes no arguments. `fit` returns a table over the denoised observations.
    """

    def is_applicable(self, survey: Survey) -> bool:
        return (
            survey.is_stationary
            and survey.rank is None
            and survey.repeat_fraction < MAX_REPEAT_FRACTION
            and survey.width >= PROTOTYPE_CONFIG.min_width
            and self._do_states_recur(survey.sample)
        )

    @staticmethod
    def _do_states_recur(sample: Batch) -> bool:
        """Otherwise each observation would be a prototype, and the fit would take quadratic time."""
        indices = np.unique(sample.target_index)
        if len(indices) < 2:
            return False
        quantizer = Quantizer.from_noise_sample(sample.observations[indices[:QUANTIZER_BLOCK_ROWS]])
        # Noise on each of many coordinates gives distances that hardly vary.
        if not 0 < quantizer.distance_std < 3 * quantizer.noise_energy * np.sqrt(8 / PROTOTYPE_CONFIG.min_width):
            return False
        denoised = quantizer.denoise_batch(sample)[1]
        target_counts = np.bincount(denoised.target_index)
        return bool(
            len(target_counts) > 1
            and (target_counts[denoised.target_index] > 1).mean() >= PROTOTYPE_CONFIG.min_recurrence
        )

    def fit(self, data: Batch, context: Context) -> PrototypeDynamics:
        warm_start = context.warm_start
        if isinstance(warm_start, PrototypeDynamics) and not context.is_search:
            quantizer = warm_start.quantizer
        else:
            indices = np.unique(np.concatenate([data.source_index, data.target_index]))
            quantizer = Quantizer.from_noise_sample(
                data.observations[context.rng.permutation(indices)[: 2 * QUANTIZER_BLOCK_ROWS]]
            )
        quantizer, denoised = quantizer.denoise_batch(data)
        return PrototypeDynamics(TransitionCounts.from_batch(denoised, all_known=True), quantizer)
