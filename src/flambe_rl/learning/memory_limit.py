"""The cap on the store's memory."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from flambe_rl.array_types import Array, Int
from flambe_rl.data.store import TransitionStore
from flambe_rl.data.table import Rollout
from flambe_rl.learning.state_identity import StateIdentity, identify_states
from flambe_rl.learning.step_groups import StepGroups
from flambe_rl.numerics.sparse import argmax_rows
from flambe_rl.storage.schema import stored

START_MEMORY_DIVISOR = 16  # first observations, which thinning keeps, may take this fraction of the cap
MIN_START_COUNT = 4


@stored("MemoryLimit", "max_bytes capacity")
@dataclass(eq=False)
class MemoryLimit:
    """Drops the latest rows of the commonest states and actions. The choice depends on (x, a) alone, so the
    likelihood needs no weights."""

    max_bytes: int
    capacity: float = np.inf  # rows of each state and action that the store has room for

    def limit_start_count(self, store: TransitionStore) -> None:
        observation_bytes = store.codec.observation.width * store.codec.dtype.itemsize
        start_count = self.max_bytes // START_MEMORY_DIVISOR // observation_bytes
        store.max_starts = int(np.clip(start_count, MIN_START_COUNT, store.max_starts))

    def select_admitted_rows(self, groups: StepGroups, rollout: Rollout, rows: Int[Array, "n"]) -> Int[Array, "k"]:
        """Those of `rows` whose state and action are still below `capacity`."""
        if self.capacity == np.inf:
            return rows
        is_admitted = np.zeros(len(rows), bool)
        for index, group_rows in groups.split_rows(rollout.step[rows]):
            x, action = rollout.observations[rollout.source_index[rows[group_rows]]], rollout.action[rows[group_rows]]
            counts = [
                statistics.counts[argmax_rows(code(x)), action]
                for code, statistics in groups.get_coverage_statistics(index)
            ]
            is_admitted[group_rows] = np.minimum.reduce(counts) < self.capacity if counts else True
        return rows[is_admitted]

    def thin_store(self, groups: StepGroups) -> None:
        """Shrink the store to half of `max_bytes`, and lower `capacity` to the level that remains."""
        store = groups.store
        ranks = np.full(len(store), len(store))  # rows that belong to no group are dropped first
        for index, state in enumerate(groups.states):
            if len(rows := store.find_rows(state.steps)):
                ranks[rows] = groups.rank_rows(index, groups.get_batch(rows))
        order = np.argsort(ranks, kind="stable")
        kept_rows = order[: store.count_rows_within(order, self.max_bytes // 2)]
        store.keep_rows(np.sort(kept_rows))
        groups.identity = StateIdentity(identify_states(store), len(store.observations))
        groups.counted_row_count, self.capacity = len(store), float(ranks[kept_rows[-1]]) + 1
