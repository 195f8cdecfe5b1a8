"""The groups of steps that share a fit, and the coverage of each by the store's rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from flambe_rl.array_types import Array, Float, Int
from flambe_rl.data.store import TransitionStore
from flambe_rl.data.table import Batch
from flambe_rl.learning.coverage import CodeFunction, CoverageStatistics, list_shared_codes
from flambe_rl.learning.refit_schedule import StepGroupState
from flambe_rl.learning.selection import FittedModel
from flambe_rl.learning.state_identity import StateIdentity, merge_states
from flambe_rl.models.base import TransitionModel
from flambe_rl.numerics.arrays import rank_within_groups
from flambe_rl.numerics.sparse import argmax_rows
from flambe_rl.storage.schema import stored


@stored("StepGroups", "store states is_stationary counted_row_count identity")
@dataclass(eq=False)
class StepGroups:
    """One group of all steps if `is_stationary`, and otherwise one for each step."""

    store: TransitionStore
    states: list[StepGroupState] = field(default_factory=list)
    is_stationary: bool = False
    counted_row_count: int = 0  # the leading rows of the store that the coverage statistics include
    identity: StateIdentity = field(default_factory=StateIdentity)

    def reset_groups(self, shared_steps: range | None) -> None:
        """Discard all fits, and form one group of `shared_steps`, or one for each step if that is None."""
        self.is_stationary, self.counted_row_count = shared_steps is not None, 0
        ranges = [shared_steps] if shared_steps else [range(step, step + 1) for step in range(self.store.horizon)]
        self.states = list(map(StepGroupState, ranges))

    def get_fit(self, step: int) -> FittedModel | None:
        return self.states[0 if self.is_stationary else step].fit

    def get_model(self, index: int) -> TransitionModel | None:
        """The model of group `index`. None before its first fit, and for index -1."""
        return fit.dynamics if index >= 0 and (fit := self.states[index].fit) else None

    def get_batch(self, rows: Int[Array, "n"]) -> Batch:
        """The given rows of the store, with each observation replaced by the representative of its state."""
        return merge_states(self.store.get_batch(rows), self.identity.representatives)

    def get_group_batch(self, index: int) -> Batch:
        return self.get_batch(self.store.find_rows(self.states[index].steps))

    def count_fitted_rows(self) -> int:
        """The rows that belong to a group: all but those beyond the horizon, if the dynamics depend on the step."""
        return len(self.store.find_rows(range(self.states[-1].steps.stop)))

    def split_rows(self, step: Int[Array, "n"]) -> Iterator[tuple[int, Int[Array, "k"]]]:
        """Each group's index, with the indices into `step` that belong to it."""
        group_index = step * (not self.is_stationary)
        order = np.argsort(group_index, kind="stable")
        order = order[step[order] < self.states[-1].steps.stop]
        group_indices, offsets = np.unique(group_index[order], return_index=True)
        return zip(group_indices.tolist(), np.split(order, offsets[1:]), strict=False)

    def list_codes(self, index: int) -> list[CodeFunction]:
        """The codes of x in which the coverage of a group is counted: the previous step's latents, and its states."""
        previous_model, model = self.get_model(index - 1), self.get_model(index)
        if model and self.is_stationary:
            return list_shared_codes(model, self.store.observations)
        return ([previous_model.compute_posterior] if previous_model else []) + ([model.states] if model else [])

    def get_coverage_statistics(self, index: int) -> list[tuple[CodeFunction, CoverageStatistics]]:
        """Each code of a group with its statistics. Empty before the group's first fit."""
        return list(zip(self.list_codes(index), self.states[index].coverage_statistics, strict=False))

    def count_new_rows(self, round_index: int) -> None:
        """Add the rows that the store has gained to the coverage statistics."""
        for index, rows in self.split_rows(self.store["step"][self.counted_row_count :]):
            self.states[index].data_round = round_index
            batch = self.get_batch(self.counted_row_count + rows)
            for code, statistics in self.get_coverage_statistics(index):
                statistics.add_rows(batch.map_observations(code), batch.action)
        self.counted_row_count = len(self.store)

    def recount_rows(self, index: int, batch: Batch) -> None:
        """Compute a group's coverage statistics again from all its rows, after one of its codes has changed."""
        state, rounds = self.states[index], self.store["round"][batch.row_index]
        state.coverage_statistics, state.counts_by_round = [], {state.search_round: [], state.fit_round: []}
        for code in self.list_codes(index):
            codes = batch.map_observations(code)
            statistics = CoverageStatistics.from_codes(codes, batch.action, batch.num_actions)
            state.coverage_statistics.append(statistics)
            for since_round, counts in state.counts_by_round.items():
                rows, new_counts = np.flatnonzero(rounds > since_round), np.zeros(())
                if len(rows):
                    new_counts = CoverageStatistics.from_codes(
                        codes[rows], batch.action[rows], batch.num_actions
                    ).counts
                counts.append(np.maximum(statistics.counts - new_counts, 0))

    def rank_rows(self, index: int, batch: Batch) -> Int[Array, "n"]:
        """Each row's rank among those with its state and action, in the code in which its state is rarer."""
        ranks = [
            rank_within_groups(argmax_rows(batch.map_observations(code)) * batch.num_actions + batch.action)
            for code in self.list_codes(index)
        ]
        return np.minimum.reduce(ranks) if ranks else np.arange(len(batch))

    def compute_level(self, index: int, batch: Batch) -> float:
        """The rows for each action in the rarest latent that leads to a group. 0 if only one latent does."""
        previous_model, mean_level = self.get_model(index - 1), len(batch) / batch.num_actions
        if previous_model is None:
            return mean_level
        if previous_model.rank == 1:
            return 0
        posterior = batch.map_observations(previous_model.compute_posterior)
        levels = CoverageStatistics.from_codes(posterior, batch.action, batch.num_actions).levels
        return float(levels[previous_model.nonterminal_mask].min(initial=mean_level)) + 1e-9

    def compute_coverage(self, horizon: int) -> tuple[int, Float[Array, "H"]]:
        """The number of leading steps whose latents are all explored, and the level of each step's rarest latent."""
        store = self.store
        if self.is_stationary:
            depth = min(int(store["step"].max()) + 1, horizon)
            return depth, store.count_rows_by_step()[:horizon] / store.codec.num_actions
        min_levels, is_explored = np.zeros(horizon), np.zeros(horizon + 1, bool)
        for step, state in enumerate(self.states[:horizon]):
            if state.fit:
                levels, previous_model = state.coverage_statistics[0].levels, self.get_model(step - 1)
                is_reachable = previous_model.nonterminal_mask if previous_model else levels > 0
                min_levels[step] = levels[is_reachable].min(initial=levels.max())
                is_explored[step] = not step or min_levels[step] >= state.fit.dynamics.min_sample_count / 4
        return int(is_explored.argmin()), min_levels
