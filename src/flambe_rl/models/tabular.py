"""The class with one latent for each distinct observation, whose MLE is counting."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Int, Num
from flambe_rl.data.table import Batch
from flambe_rl.models.base import Context, Dynamics, FunctionClass, Outcomes
from flambe_rl.models.lookup import StateLookup
from flambe_rl.models.survey import MIN_REPEAT_FRACTION, Survey
from flambe_rl.numerics.sparse import SparseArray
from flambe_rl.storage.schema import stored


@stored("Counts", "known_states=known outcome_state terminated table")
@dataclass(frozen=True, eq=False)
class TransitionCounts:
    """How often each (observation, action) led to each (observation, terminated)."""

    known_states: Num[Array, "S D"]
    outcome_state: Int[Array, "m"]  # the index in `known_states` of each outcome
    terminated: Bool[Array, "m"]
    table: Float[SparseArray, "S+1 K m"]  # the last state represents every unknown observation

    @classmethod
    def from_batch(cls, data: Batch, all_known: bool = False) -> TransitionCounts:
        """The known states are the observations that `data` uses, or with `all_known` all of `data.observations`."""
        ids, state_index = np.arange(len(data.observations)), np.concatenate([data.source_index, data.target_index])
        if not all_known:
            ids, state_index = np.unique(state_index, return_inverse=True)
        source, target = np.split(state_index, 2)
        outcomes, outcome = np.unique(2 * target + data.terminated, return_inverse=True)
        outcome_count = len(outcomes)
        shape = (len(ids) + 1, data.num_actions)
        cells, cell_counts = np.unique(
            (source * data.num_actions + data.action) * outcome_count + outcome, return_counts=True
        )
        table = SparseArray.from_entries(
            cells // outcome_count, cells % outcome_count, cell_counts.astype(np.float32), (*shape, outcome_count)
        )
        return cls(data.observations[ids], outcomes // 2, outcomes % 2 == 1, table)


@dataclass(frozen=True, eq=False)
class CountedDynamics(Dynamics):
    """The base of the models for recurring observations: each distinct observation is a state."""

    counts: TransitionCounts

    min_sample_count, has_exact_states = 1, True

    @cached_property
    def _find(self) -> StateLookup:
        return StateLookup(self.counts.known_states)

    @cached_property
    def _untried(self) -> Float[Array, "S+1 K"]:
        return (self.counts.table.reduce_rows(np.add) == 0).astype(np.float32)

    @cached_property
    def _outcome_indices(self) -> Int[Array, "S+1 2"]:
        indices = np.full((len(self.counts.known_states) + 1, 2), -1)
        indices[self.counts.outcome_state, self.counts.terminated * 1] = np.arange(self.counts.table.size)
        return indices

    def _outcome(self, x_next: Num[Array, "n D"], terminated: Bool[Array, "n"]) -> Int[Array, "n"]:
        """The index of each outcome, or -1 for an unseen one."""
        return self._outcome_indices[self._find(x_next), terminated * 1]

    def states(self, x: Num[Array, "n D"]) -> SparseArray:
        size = len(self.counts.known_states) + 1
        return SparseArray.from_labels(self._find(x) % size, size)

    def untried(self, x: Num[Array, "n D"]) -> Float[Array, "n K"]:
        return self._untried[self._find(x)]


@stored("TabularDynamics", "counts")
@dataclass(frozen=True, eq=False)
class TabularDynamics(CountedDynamics):
    """φ(x, a) is the observed distribution of outcomes, or zero for an untried pair, and μ the identity."""

    @cached_property
    def outcomes(self) -> Outcomes:  # type: ignore[override]
        counts, outcome_count = self.counts, self.counts.table.size
        return Outcomes(
            counts.known_states[counts.outcome_state],
            counts.terminated,
            SparseArray.from_labels(np.arange(outcome_count), outcome_count),
        )

    @cached_property
    def _phi(self) -> SparseArray:
        return self.counts.table.normalize_rows()

    def features(self, x: Num[Array, "n D"]) -> SparseArray:
        return self._phi[self._find(x)]

    def emissions(self, x_next: Num[Array, "n D"], terminated: Bool[Array, "n"]) -> SparseArray:
        return SparseArray.from_labels(self._outcome(x_next, terminated), self.rank)

    def compute_posterior(self, x_next: Num[Array, "n D"]) -> SparseArray:
        return self.emissions(x_next, np.zeros(len(x_next), bool))


class Tabular(FunctionClass):
    """For observations that recur exactly. Its rank is the number of distinct next observations."""

    def is_applicable(self, survey: Survey) -> bool:
        return survey.repeat_fraction >= MIN_REPEAT_FRACTION and survey.rank is None

    def fit(self, data: Batch, context: Context) -> TabularDynamics:
        return TabularDynamics(TransitionCounts.from_batch(data))
