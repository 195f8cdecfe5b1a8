"""The learned MDP: a start distribution and one transition operator for each step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from flambe_rl.array_types import Array, Float, Int, Num
from flambe_rl.models.base import Dynamics, Outcomes, TransitionModel, resample_systematic
from flambe_rl.numerics.hashing import find_first_occurrences
from flambe_rl.numerics.sparse import Matrix
from flambe_rl.storage.schema import CHECKPOINT_ONLY, TRANSIENT, stored

MIN_START_SUPPORT_SIZE = 512  # distinct first observations that a model can hold, however wide they are
MAX_START_BYTES = 2**21  # it holds more of them up to this size


class Layer(NamedTuple):
    """The observations that a step can begin with, and their features."""

    arrivals: Outcomes
    phi: Float[Matrix, "m K d"]


@stored("LowRankMDP", "start steps max_support_size=points")
@dataclass(frozen=True, eq=False)
class LowRankMDP:
    """`start` is a single latent. Steps that share a model hold the same object."""

    start: Outcomes
    steps: Sequence[TransitionModel]
    # If set, sums over x' use at most this many observations for each latent, which is approximate and faster.
    max_support_size: int | None = field(default=None, metadata=CHECKPOINT_ONLY)
    _layers: dict[tuple[int, int], Layer] = field(default_factory=dict, repr=False, metadata=TRANSIENT)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_layers": {}}  # its keys are object ids, which are invalid in another process

    @property
    def horizon(self) -> int:
        return len(self.steps)

    @cached_property
    def is_stationary(self) -> bool:
        """Whether all steps share one model."""
        return all(model is self.steps[0] for model in self.steps)

    def get_dynamics(self, step: int) -> Dynamics:
        """The model of `step`, for code that needs a finite support. Raises TypeError if it has none."""
        if not isinstance(model := self.steps[step], Dynamics):
            raise TypeError(f"this needs a model with finitely many next observations, not a {type(model).__name__}")
        return model

    def _get_layer_key(self, step: int) -> tuple[int, int]:
        return id(self.steps[step - 1] if step else self.start), id(self.steps[step])

    def get_layer(self, step: int) -> Layer:
        key = self._get_layer_key(step)
        if (layer := self._layers.get(key)) is None:
            arrivals = self.get_dynamics(step - 1).outcomes if step else self.start
            arrivals = arrivals.subsample_support(self.max_support_size) if self.max_support_size else arrivals
            layer = self._layers[key] = Layer(arrivals, self.get_dynamics(step).features(arrivals.x))
        return layer

    def with_steps(self, start: Outcomes, steps: Sequence[TransitionModel]) -> LowRankMDP:
        """A copy with the given `start` and `steps`, which keeps the cached layers of unchanged steps."""
        mdp = LowRankMDP(start, steps, self.max_support_size)
        mdp._layers.update(
            {key: self._layers[key] for key in self._layers.keys() & map(mdp._get_layer_key, range(len(steps)))}
        )
        return mdp


def estimate_start_distribution(x: Num[Array, "n D"], sample: Int[Array, "k"] | None = None) -> Outcomes:
    """The empirical distribution of the first observations `x[sample]`, by default of all rows of `x`.

    If the distinct ones exceed both `MIN_START_SUPPORT_SIZE` and `MAX_START_BYTES`, they are resampled without bias.
    """
    rows, counts = np.unique(find_first_occurrences(x) if sample is None else sample, return_counts=True)
    if len(rows) > (max_support_size := max(MIN_START_SUPPORT_SIZE, MAX_START_BYTES // x[0].nbytes)):
        order = np.random.default_rng(0).permutation(len(rows))  # even quantiles would alias with a periodic order
        rows, counts = np.unique(rows[order[resample_systematic(counts[order], max_support_size)]], return_counts=True)
    return Outcomes(x[rows], np.zeros(len(rows), bool), (counts / counts.sum()).astype(np.float32)[None])
