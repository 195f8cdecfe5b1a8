"""The split of transitions into folds by episode, for held-out scores."""

from __future__ import annotations

import numpy as np

from flambe_rl.array_types import Array, Bool, Int
from flambe_rl.data.table import Batch
from flambe_rl.numerics.arrays import count_group_members

FOLD_COUNT = 5
GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples spread consecutive and periodic ids evenly over the folds
MAX_EPISODE_FRACTION = 1 / 20  # of the rows; with longer episodes a fold would have fewer than four
BLOCK_LENGTH = 10  # consecutive steps of such an episode that stay in one fold


def assign_folds(data: Batch) -> Int[Array, "n"]:
    """The fold of each row. An episode is in one fold, unless it is a large part of `data` and is split in blocks."""
    is_long = count_group_members(data.episode_id) > max(MAX_EPISODE_FRACTION * len(data), BLOCK_LENGTH)
    # Rows beyond the horizon all show one step, so their order in the store stands for it.
    is_beyond_horizon = count_group_members(data.episode_id, data.step) > 1 if is_long.any() else False
    block_index = is_long * np.where(is_beyond_horizon, data.row_index, data.step) // BLOCK_LENGTH
    return ((data.episode_id + block_index) * GOLDEN_RATIO % 1 * FOLD_COUNT).astype(int)


def select_held_out(data: Batch, fold: int = 0) -> Bool[Array, "n"]:
    """The mask of one of the `FOLD_COUNT` folds."""
    return assign_folds(data) == fold
