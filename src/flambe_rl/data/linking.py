"""The episode of each row, and the row before it."""

from __future__ import annotations

import numpy as np

from flambe_rl.array_types import Array, Bool, Int
from flambe_rl.numerics.arrays import label_groups, rank_within_groups


def infer_episode_ids(
    source_index: Int[Array, "n"], target_index: Int[Array, "n"], step: Int[Array, "n"], terminated: Bool[Array, "n"]
) -> Int[Array, "n"]:
    """Number the episodes of a log that does not name them, in the order of their first rows.

    A row continues the row above it if the steps and observations agree. Of the others, the k-th row that leaves an
    observation at some step continues the k-th that arrives there. That recovers the episodes of a log in episode
    order or step order, and of one in any order if observations do not recur.
    """
    row_index, step = np.arange(len(step)), step.astype(np.int64)
    is_continuation = (np.diff(step) == 1) & ~terminated[:-1]
    if not (is_continuation | (step[1:] == 0)).all():  # in episode order, x' and x may differ by rounding
        is_step_order = (np.diff(step) >= 0).all()  # then adjacent rows agree only by chance
        is_continuation &= (source_index[1:] == target_index[:-1]) & ~is_step_order
    parent = row_index.copy()
    parent[1:] -= is_continuation
    arrivals = np.flatnonzero(~terminated & ~np.append(is_continuation, False)[: len(step)])
    departures = np.flatnonzero((parent == row_index) & (step > 0))
    if len(arrivals) and len(departures):
        keys = label_groups(
            np.concatenate([step[arrivals] + 1, step[departures]]),
            np.concatenate([target_index[arrivals], source_index[departures]]),
        )
        arrival_keys, departure_keys = [
            part * len(step) + rank_within_groups(part) for part in np.split(keys, [len(arrivals)])
        ]
        _, arrival_index, departure_index = np.intersect1d(
            arrival_keys, departure_keys, assume_unique=True, return_indices=True
        )
        parent[departures[departure_index]] = arrivals[arrival_index]
    while ((grandparent := parent[parent]) != parent).any():
        parent = grandparent
    return np.unique(parent, return_inverse=True)[1].astype(np.int32)


def find_previous_rows(episode_id: Int[Array, "n"], step: Int[Array, "n"]) -> Int[Array, "n"]:
    """For each row, the index of its episode's row at the step before, or -1 if that is absent."""
    order, previous_rows = np.lexsort((step, episode_id)), np.full(len(step), -1)
    is_continuation = (np.diff(episode_id[order]) == 0) & (np.diff(step[order]) == 1)
    previous_rows[order[1:][is_continuation]] = order[:-1][is_continuation]
    return previous_rows
