"""A model's `TransitionSample`, indexed for sums over cells."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Int, Num
from flambe_rl.models.mdp import LowRankMDP
from flambe_rl.models.transition_sample import SampleGroup, TransitionSample, decode_states
from flambe_rl.numerics.arrays import label_groups, rank_within_groups
from flambe_rl.numerics.sparse import argmax_rows

MEAN_CLIPPED_SQUARE = 0.516  # E min(z², 1) for a standard normal z


@dataclass(frozen=True)
class CellConfig:
    """The tuning constants of the statistics of cells."""

    fold_count: int = 10  # a fold's policy is planned on 90% of the rows, so it is nearly as good as the final policy
    # The weight, in rows, of a state's pooled variance in that of each of its cells. A cell that has not yet shown a
    # rare outcome has a sample variance near 0.
    pooled_variance_weight: int = 16


CELL_CONFIG = CellConfig()
FOLD_COUNT, POOLED_VARIANCE_WEIGHT = CELL_CONFIG.fold_count, CELL_CONFIG.pooled_variance_weight


@dataclass(frozen=True, eq=False)
class DistinctRows:
    """The distinct transitions of one `SampleGroup`. A cell's index is state * action_count + action."""

    group: SampleGroup
    observations: Num[Array, "u D"]
    distinct_index: Int[Array, "n"]  # for each row of the group
    count: Int[Array, "e"]
    source_index: Int[Array, "e"]
    action: Int[Array, "e"]
    target_index: Int[Array, "e"]
    terminated: Bool[Array, "e"]
    is_novel_target: Bool[Array, "e"]
    cell: Int[Array, "e"]
    target_state: Int[Array, "e"]  # at the next step; 0 at the last step

    @property
    def action_count(self) -> int:
        return self.group.cell_counts.shape[1]

    @cached_property
    def sampled_counts(self) -> Float[Array, "cells"]:
        return self.sum_by_cell(1.0)

    @cached_property
    def total_counts(self) -> Float[Array, "cells"]:
        return np.maximum(self.group.cell_counts.ravel(), self.sampled_counts)

    @cached_property
    def recorded_residuals(self) -> tuple[Float[Array, "e"], Float[Array, "e"]]:
        """The mean and the variance of the recorded reward's residual."""
        residual = self.group.reward_residual.astype(np.float64)
        mean = np.bincount(self.distinct_index, residual) / self.count
        return mean, np.bincount(self.distinct_index, (residual - mean[self.distinct_index]) ** 2) / self.count

    @cached_property
    def held_out_rows(self) -> tuple[Int[Array, "k"], Int[Array, "k"]]:
        """Pairs (row of the group, fold * cell_count + cell), one for each fold that holds the row out.

        A cell with fewer rows than folds reuses them, so each fold holds out one. A cell's only row is never held out.
        """
        cell = self.cell[self.distinct_index]
        rank, size = rank_within_groups(cell), self.sampled_counts.astype(int)[cell]
        row = np.repeat(np.arange(len(cell)), np.maximum((FOLD_COUNT - 1 - rank) // size + 1, 1) * (size > 1))
        fold = (rank[row] + rank_within_groups(row) * size[row] + cell[row]) % FOLD_COUNT
        return row, fold * len(self.sampled_counts) + cell[row]

    def estimate_leverage(self, mean_residual: Float[Array, "cells"], variance: Float[Array, "cells"]) -> float:
        """Return how far the model follows the noise in a cell's own rows: 1 for a table, 0 for a smooth model.

        A table leaves no mean residual in any cell. A model that ignores the noise leaves a standard normal z-score.
        """
        is_noisy = (self.sampled_counts > 1) & (variance > 0)
        squared_z = (mean_residual**2 * self.sampled_counts)[is_noisy] / variance[is_noisy]
        return max(1 - float(np.minimum(squared_z, 1).sum()) / max(len(squared_z), 1) / MEAN_CLIPPED_SQUARE, 0)

    def sum_by_cell(self, values: Float[Array, "e"] | float) -> Float[Array, "cells"]:
        return np.bincount(self.cell, self.count * values, self.group.cell_counts.size).astype(np.float64)

    def compute_moments(
        self, values: Float[Array, "e"], variances: Float[Array, "e"] | float
    ) -> tuple[Float[Array, "cells"], Float[Array, "cells"]]:
        """Return the mean of `values` in each cell, and their variance, shrunk towards that of the cell's state."""
        mean = self.sum_by_cell(values) / np.maximum(self.sampled_counts, 1)
        shape = self.group.cell_counts.shape
        squares = self.sum_by_cell((values - mean[self.cell]) ** 2 + variances).reshape(shape)
        degrees = np.maximum(self.sampled_counts - 1, 0).reshape(shape)
        overall = (squares / np.maximum(degrees, 1)).sum() / max(np.count_nonzero(degrees), 1)
        by_state = (squares.sum(1, keepdims=True) + overall) / (degrees.sum(1, keepdims=True) + 1)
        return mean, ((squares + POOLED_VARIANCE_WEIGHT * by_state) / (degrees + POOLED_VARIANCE_WEIGHT)).ravel()


@dataclass(frozen=True, eq=False)
class SampleIndex:
    """Builds the `DistinctRows` of each step on first use. A model's policies share one index."""

    sample: TransitionSample
    mdp: LowRankMDP
    _cache: dict[int, DistinctRows] = field(default_factory=dict, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cache": {}}

    def get_rows(self, step: int) -> DistinctRows:
        step = 0 if self.mdp.is_stationary else step
        if step not in self._cache:
            self._cache[step] = self._index_rows(step)
        return self._cache[step]

    def _index_rows(self, step: int) -> DistinctRows:
        group, observations = self.sample.groups[step], self.sample.observations
        action_count = group.cell_counts.shape[1]
        pair = group.source_index.astype(np.int64) * action_count + group.action
        distinct_index = label_groups(pair, 2 * group.target_index + group.terminated)
        _, first, count = np.unique(distinct_index, return_index=True, return_counts=True)
        source, action, target = (
            column[first].astype(np.intp) for column in (group.source_index, group.action, group.target_index)
        )
        cell = argmax_rows(decode_states(self.mdp.steps[step], observations, source)) * action_count + action
        target_state = np.zeros(len(first), np.intp)
        if step + 1 < self.mdp.horizon:
            target_state = argmax_rows(decode_states(self.mdp.steps[step + 1], observations, target))
        flags = group.terminated[first], group.is_novel_target[first]
        return DistinctRows(
            group, observations, distinct_index, count, source, action, target, *flags, cell, target_state
        )


def compute_state_means(
    state: Int[Array, "m"], weight: Float[Array, "m"], values: Float[Array, "m C"], state_count: int
) -> Float[Array, "S C"]:
    """Return the weighted mean of `values` in each state; 0 for a state without weight."""
    columns = values.shape[1]
    index = (state[:, None] * columns + np.arange(columns)).ravel()
    sums = np.bincount(index, (weight[:, None] * values).ravel(), state_count * columns).reshape(-1, columns)
    return sums / np.maximum(np.bincount(state, weight, state_count), 1e-300)[:, None]
