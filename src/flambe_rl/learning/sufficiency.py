"""Whether a fit's states and latents leave anything for a more flexible class to find."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from flambe_rl.array_types import Array, Float, Int
from flambe_rl.data.table import Batch
from flambe_rl.learning.step_evidence import label_transitions
from flambe_rl.models.base import TransitionModel
from flambe_rl.numerics.arrays import center_rows, count_group_members, label_groups
from flambe_rl.numerics.covariance import compute_principal_axes
from flambe_rl.numerics.statistics import is_significant_gain


@dataclass(frozen=True)
class SufficiencyConfig:
    max_rows: int = 4096  # enough to detect `min_explained_fraction`
    axis_count: int = 8  # principal axes that the tests read; nearest neighbors are not close in more
    max_width: int = 128  # in wider observations those axes can miss the state, so the tests show nothing
    min_explained_fraction: float = 0.1  # of a residual's variance; overlapping states alone leave a few percent
    min_z_score: float = 3.0  # a false alarm costs the fit of an expensive class
    max_unique_fraction: float = 0.25  # of the rows; it estimates the chance that the next state is new (Good-Turing)


SUFFICIENCY_CONFIG = SufficiencyConfig()


def has_many_unique_states(model: TransitionModel, batch: Batch) -> bool:
    """Whether so many states occur only once that counting them cannot cover the env."""
    states = label_transitions(model, batch).source_index
    return bool((count_group_members(states) == 1).mean() > SUFFICIENCY_CONFIG.max_unique_fraction)


def has_missed_structure(model: TransitionModel, batch: Batch) -> bool:
    """Whether x predicts the latent better than its state does, or the action moves x' within its latent.

    Noise that persists over time does neither. It raises the score of a class that tracks it, but cannot be controlled.
    """
    batch = batch[: SUFFICIENCY_CONFIG.max_rows]
    labeled = label_transitions(model, batch)
    pair = label_groups(labeled.source_index, batch.action)
    outcome = label_groups(labeled.target_index, batch.terminated)
    x, x_next = _compute_residuals(batch.x, labeled.source_index), _compute_residuals(batch.x_next, outcome)
    return _do_neighbors_agree(x, pair, outcome) or _does_action_shift(x, x_next, pair)


def _sum_by_group(values: Float[Array, "n k"], group: Int[Array, "n"]) -> Float[Array, "n k"]:
    """For each row, the sum over the rows of its group."""
    return np.stack([np.bincount(group, column)[group] for column in values.T], 1)


def _compute_residuals(x: Array, group: Int[Array, "n"]) -> Float[Array, "n k"]:
    """The leading principal components of the standardized `x`, minus their mean in each group."""
    rows = center_rows(x)[0]
    rows /= rows.std(0) + 1e-30
    components = rows @ compute_principal_axes(rows)[1][:, : SUFFICIENCY_CONFIG.axis_count]
    return components - _sum_by_group(components, group) / count_group_members(group)[:, None]


def _is_explained(covariance: Float[Array, "n"], variance: Float[Array, "n"]) -> bool:
    config = SUFFICIENCY_CONFIG
    return is_significant_gain(covariance, config.min_explained_fraction * variance, config.min_z_score)


def _do_neighbors_agree(x: Float[Array, "n k"], pair: Int[Array, "n"], outcome: Int[Array, "n"]) -> bool:
    """Whether a row has the outcome of its nearest neighbor more often than that of any row with its `pair`."""
    pair_counts = count_group_members(pair) - 1
    chance = (count_group_members(pair, outcome) - 1) / np.maximum(pair_counts, 1)
    rows = np.flatnonzero((pair_counts > 0) & (chance < 1))
    if not len(rows):
        return False
    from scipy.spatial import cKDTree

    jitter = 1e-6 * np.random.default_rng(0).random(len(rows))  # among equal observations, any may be the nearest
    points = np.column_stack([x[rows], jitter, pair[rows] * (1 + 2 * np.abs(x).sum(1).max())])
    neighbors = rows[cKDTree(points).query(points, [2])[1][:, 0]]
    return _is_explained((outcome[neighbors] == outcome[rows]) - chance[rows], 1 - chance[rows])


def _does_action_shift(x: Float[Array, "n k"], x_next: Float[Array, "n k"], pair: Int[Array, "n"]) -> bool:
    """Whether the other rows with the same `pair` predict the part of `x_next` that is not linear in `x`."""
    residuals = x_next - x @ np.linalg.lstsq(x, x_next, rcond=1e-4)[0]
    residuals /= residuals.std(0) + 1e-4
    other_counts = count_group_members(pair)[:, None] - 1
    predictions = (_sum_by_group(residuals, pair) - residuals) / np.maximum(other_counts, 1)
    return any(map(_is_explained, (residuals * predictions).T, (residuals**2).T))
