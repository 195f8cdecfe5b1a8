"""Summary statistics of a data set, by which function classes tell whether they apply."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from flambe_rl.data.spaces import Codec
from flambe_rl.data.table import Batch
from flambe_rl.numerics.arrays import count_group_members, iterate_blocks

SAMPLE_ROW_COUNT = 1024  # enough for states to recur, and cheap for a class to inspect
MIN_REPEAT_FRACTION = 0.2  # where fewer observations than this recur, their counts do not generalize


@dataclass(frozen=True)
class Survey:
    """Summary statistics of a data set: the argument of `FunctionClass.is_applicable`."""

    repeat_fraction: float  # the fraction of transitions whose x' was seen more than once
    outcome_diversity: float  # the probability that two transitions from one (x, a) differ in x'
    distinct_count: int  # next observations
    relative_step_size: float  # the mean squared change of a coordinate in one step, over its variance
    shape: tuple[int, ...]  # of an observation that is one array; else of its row
    num_actions: int
    rank: int | None  # d, if the user fixed it
    sample: Batch  # the first rows of the data
    is_stationary: bool = False  # whether the fit is for all steps
    is_index: bool = False  # whether an observation is a single index, whose row holds its binary digits

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @classmethod
    def from_batch(cls, batch: Batch, codec: Codec, rank: int | None) -> Survey:
        target_counts = np.bincount(batch.target_index)
        pair = (batch.source_index, batch.action)
        same_pair_count, same_outcome_count = (
            count_group_members(*pair) - 1,
            count_group_members(*pair, batch.target_index) - 1,
        )
        agreement = same_outcome_count[same_pair_count > 0] / same_pair_count[same_pair_count > 0]
        repeat_fraction = float((target_counts[batch.target_index] > 1).mean())
        outcome_diversity = 1 - float(agreement.mean()) if len(agreement) else 0
        # One constant observation, such as that of every terminal or absorbing state, can recur while no other does.
        source_counts = np.sort(np.bincount(batch.source_index))[:-1]
        if (
            source_counts.sum() >= 50
            and (source_repeat_fraction := float(source_counts[source_counts > 1].sum() / source_counts.sum()))
            < MIN_REPEAT_FRACTION
        ):
            repeat_fraction = min(repeat_fraction, source_repeat_fraction)
        repeat_fraction = 1.0 if codec.is_discrete else repeat_fraction  # an index can only be counted
        step_size = _compute_relative_step_size(batch[:: len(batch) // 512 + 1])
        return cls(
            repeat_fraction,
            outcome_diversity,
            int((target_counts > 0).sum()),
            step_size,
            codec.shape,
            batch.num_actions,
            rank,
            batch[:SAMPLE_ROW_COUNT],
            is_index=codec.is_discrete,
        )


def _compute_relative_step_size(batch: Batch) -> float:
    """`Survey.relative_step_size`, in blocks of coordinates, so that wide observations are not copied whole."""
    ratios, rows = [], np.concatenate([batch.source_index, batch.target_index])
    for block in iterate_blocks(batch.observations.shape[1], len(rows)):
        values = batch.observations[rows, block].astype(np.float64)
        (x, x_next), variance = np.split(values, 2), values.var(0)
        ratios.append(((x_next - x) ** 2).mean(0)[variance > 0] / variance[variance > 0])
    ratio = np.concatenate(ratios)
    return float(ratio.mean()) if ratio.size else 0
