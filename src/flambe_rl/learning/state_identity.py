"""Identifies the stored observations that are one state."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from flambe_rl.array_types import Array, Int
from flambe_rl.data.store import TransitionStore
from flambe_rl.data.table import Batch
from flambe_rl.learning.step_evidence import depends_on_step
from flambe_rl.models.lookup import find_representatives
from flambe_rl.models.survey import MIN_REPEAT_FRACTION
from flambe_rl.storage.schema import stored

SMALL_STORE_SIZE = 2**16  # observation values, up to which identifying states takes about a millisecond
MAX_CANDIDATES = 2**18  # observations; among more than these, only those that recur are compared


def identify_states(store: TransitionStore) -> Int[Array, "u"] | None:
    """For each stored observation, the index of the one that represents its state. None if all are distinct states.

    Observations are not merged if the data show that their difference predicts the next state.
    """
    observation_count = len(store.observations)
    if observation_count > (1 - MIN_REPEAT_FRACTION) * len(store):
        return None  # continuous observations, which are not counted as states
    representatives = np.arange(observation_count)
    if observation_count > MAX_CANDIDATES:
        counts = [np.bincount(store[name], minlength=observation_count) for name in ("source_index", "target_index")]
        candidates = np.flatnonzero(np.maximum(*counts) > 1)
        representatives[candidates] = candidates[find_representatives(store.observations[candidates])]
    else:
        representatives = find_representatives(store.observations)
    is_merged = np.bincount(representatives)[representatives] > 1
    if not is_merged.any():
        return None
    # The test of whether the step matters, with the variant as the step. It assumes a random order of the rows.
    batch = store.get_batch(np.random.default_rng(0).permutation(np.flatnonzero(is_merged[store["source_index"]])))
    return (
        None
        if depends_on_step(replace(merge_states(batch, representatives), step=batch.source_index))
        else representatives
    )


def _extend_representatives(representatives: Int[Array, "k"] | None, observation_count: int) -> Int[Array, "u"]:
    """A result of `identify_states`, in which each observation that was stored since represents itself."""
    ids = np.arange(observation_count)
    if representatives is not None:
        ids[: len(representatives)] = representatives
    return ids


def merge_states(batch: Batch, representatives: Int[Array, "k"] | None) -> Batch:
    """The transitions with each observation replaced by the representative of its state."""
    if representatives is None:
        return batch
    ids = _extend_representatives(representatives, len(batch.observations))
    return replace(batch, source_index=ids[batch.source_index], target_index=ids[batch.target_index])


@stored("StateIdentity", "representatives observation_count")
@dataclass(eq=False)
class StateIdentity:
    """The last result of `identify_states`."""

    representatives: Int[Array, "u"] | None = None
    observation_count: int = 0  # of the store at that time

    def is_update_cheap(self, store: TransitionStore) -> bool:
        """Whether `store` has new observations, and is small enough to identify its states in every round."""
        return len(store.observations) > self.observation_count and store.observations.size <= SMALL_STORE_SIZE

    def update_representatives(self, store: TransitionStore) -> bool:
        """Identify the states of `store` again. Returns whether any observation has another representative now."""
        previous, self.representatives = self.representatives, identify_states(store)
        self.observation_count = len(store.observations)
        if previous is None and self.representatives is None:
            return False
        old, new = (_extend_representatives(ids, self.observation_count) for ids in (previous, self.representatives))
        return bool((old != new).any())
