"""A test of whether features predict residuals whose conditional mean should be zero.

A *witness* g is a regression of the residuals δ on the features, fitted to one half of the rows and evaluated on the
other. By Cauchy-Schwarz, the features explain at least E[δg]² / E[g²] of the variance. If the model is right, the terms
δ·g are martingale differences, however the rows of an episode depend on each other and however the actions were chosen,
so the standard error of their mean follows from their squares.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Int, Num
from flambe_rl.diagnostics.residuals import STATE_COLUMNS
from flambe_rl.numerics.arrays import label_groups


@dataclass(frozen=True)
class WitnessConfig:
    """The tuning constants of `measure_dependence`."""

    error_rate: float = 0.005  # of one call, for all its test functions together (Bonferroni)
    window: int = 16  # steps over which state residuals are also summed, since a small bias accumulates in a return
    block_rows: int = 128  # longer episodes are split between the halves, so that a log of one episode can be tested
    min_cell_rows: int = 10  # a cell with fewer training rows gets no coefficient
    min_t_statistic: float = 3.0  # nor does a weaker coefficient, which would mostly add noise to the witness


WITNESS_CONFIG = WitnessConfig()


class Dependence(NamedTuple):
    """The strongest dependence that was found."""

    column: int  # of the residuals
    step_count: int  # over which they were summed
    explained_fraction: float  # of the outcome's variance
    lower_bound: float  # of that fraction, at `error_rate`
    severity: float  # that bound, weighted
    remainder: Float[Array, "n F"]  # the residuals minus their held-out predictions


def sum_window(values: Float[Array, "n F"], episode: Int[Array, "n"], start: int, stop: int) -> Float[Array, "n F"]:
    """For row i, the sum of the rows i + start to i + stop - 1 that are in its episode. `episode` is sorted."""
    cumulative = np.pad(values.cumsum(0, dtype=np.float64), ((1, 0), (0, 0)))
    bounds = np.searchsorted(episode, episode), np.searchsorted(episode, episode, "right")
    first, last = (np.clip(np.arange(len(values)) + offset, *bounds) for offset in (start, stop))
    return (cumulative[last] - cumulative[first]).astype(np.float32)


def measure_dependence(
    residuals: Float[Array, "n F"],
    episode: Int[Array, "n"],
    features: Sequence[Num[Array, "n J"]],
    partitions: Sequence[Int[Array, "n"]],
    has_intercept: bool,
    window_weight: float = 1.0,
) -> Dependence:
    """Test how much of `residuals` the `features` predict, with a regression in each cell of each partition in turn.

    `features` are blocks of columns, which bounds the size of temporary arrays.
    Without `has_intercept`, only the variation of a feature within a cell counts, and not the cell itself.
    `window_weight` scales the severity of a dependence in the sums over a window.
    """
    config = WITNESS_CONFIG
    row_count, column_count = residuals.shape
    sums = sum_window(residuals[:, STATE_COLUMNS], episode, 0, config.window)
    sum_scale = np.maximum(sums.std(0), 1)
    targets = np.hstack([residuals, sums / sum_scale])
    position = np.arange(row_count) - np.searchsorted(episode, episode)
    is_first_half = label_groups(episode, position // config.block_rows) % 2 == 0
    witness = np.zeros_like(targets)
    for is_training in (is_first_half, ~is_first_half):
        remainder = targets.copy()
        for cell in partitions:
            remainder -= _regress_in_cells(cell, features, remainder, is_training, has_intercept)
        witness[~is_training] = (targets - remainder)[~is_training]

    # Σ_t g_t Σ_k δ_{t+k} = Σ_t δ_t Σ_k g_{t-k}, whose terms are martingale differences again.
    trailing_sums = sum_window(witness[:, column_count:], episode, 1 - config.window, 1) / sum_scale
    terms = np.hstack([residuals * witness[:, :column_count], residuals[:, STATE_COLUMNS] * trailing_sums])
    z_score = NormalDist().inv_cdf(1 - config.error_rate / targets.shape[1])
    covariance = terms.mean(0, dtype=np.float64)
    margin = z_score * terms.std(0, dtype=np.float64) / np.sqrt(row_count)
    witness_variance = np.mean(witness**2, 0, dtype=np.float64) + 1e-12
    fraction, lower_bound = np.minimum(np.maximum([covariance, covariance - margin], 0) ** 2 / witness_variance, 1)
    severity = lower_bound * np.where(np.arange(len(lower_bound)) < column_count, 1, window_weight)
    best = int(severity.argmax())
    is_sum = best >= column_count
    return Dependence(
        best - sums.shape[1] if is_sum else best,
        config.window if is_sum else 1,
        float(fraction[best]),
        float(lower_bound[best]),
        float(severity[best]),
        residuals - witness[:, :column_count],
    )


def _regress_in_cells(
    cell: Int[Array, "n"],
    features: Sequence[Num[Array, "n J"]],
    targets: Float[Array, "n F"],
    is_training: Bool[Array, "n"],
    has_intercept: bool,
) -> Float[Array, "n F"]:
    """The predictions for all rows of a regression, in each cell and for each target, on the best single feature."""
    from scipy.sparse import csc_array

    predictions = np.zeros_like(targets)
    counts = np.bincount(cell[is_training], minlength=cell.max() + 1)
    is_large = counts >= WITNESS_CONFIG.min_cell_rows
    if not is_large.any():
        return predictions
    rows = np.flatnonzero(is_large[cell])
    cell = (is_large.cumsum() - 1)[cell[rows]]
    counts = counts[is_large, None].astype(np.float32)
    training_cell, training_rows = cell[is_training[rows]], rows[is_training[rows]]

    def sum_by_cell(values: Float[Array, "m J"], weights: Float[Array, "m W"] | None = None) -> Array:
        """Shape (cells, J), or (cells · W, J) with one sum for each column of `weights`."""
        weights = np.ones((len(values), 1), np.float32) if weights is None else weights
        width = weights.shape[1]
        indices = (training_cell[:, None] * width + np.arange(width)).ravel()
        offsets = np.arange(len(values) + 1) * width
        return csc_array((weights.ravel(), indices, offsets), shape=(len(counts) * width, len(values))) @ values

    def sum_if_significant(terms: Float[Array, "m F"]) -> Float[Array, "cells F"]:
        total = sum_by_cell(terms)
        return total * (total**2 > WITNESS_CONFIG.min_t_statistic**2 * sum_by_cell(terms**2))

    y = targets[training_rows]
    if has_intercept:
        predictions[rows] = (sum_if_significant(y) / counts)[cell]
    y -= (sum_by_cell(y) / counts)[training_cell]
    best_gain = np.zeros((len(counts), y.shape[1]), np.float32)
    best_feature = np.zeros((len(rows), y.shape[1]), np.float32)  # centered, with unit norm in each training cell
    for block in features:
        x = block[training_rows].astype(np.float32, copy=False)
        means = sum_by_cell(x) / counts
        x -= means[training_cell]
        norms = np.sqrt(sum_by_cell(x**2) + 1e-3 * counts)  # the ridge excludes what is constant but for rounding
        gains = sum_by_cell(x, y).reshape(*best_gain.shape, -1)
        np.abs(gains, out=gains)
        gains /= norms[:, None]
        column, gain = gains.argmax(2), gains.max(2)
        mean, norm = (np.take_along_axis(values, column, 1)[cell] for values in (means, norms))
        np.copyto(best_feature, (block[rows[:, None], column[cell]] - mean) / norm, where=(gain > best_gain)[cell])
        best_gain = np.maximum(best_gain, gain)
    predictions[rows] += sum_if_significant(best_feature[is_training[rows]] * y)[cell] * best_feature
    return predictions
