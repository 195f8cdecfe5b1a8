"""Rewards that are seen too rarely for a held-out score, but are too large to be noise."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from flambe_rl.array_types import Array, Float
from flambe_rl.rewards.bases import Basis
from flambe_rl.rewards.config import CONFIG
from flambe_rl.rewards.design import RegressionRows
from flambe_rl.rewards.terms import RewardTerm

HISTOGRAM_BINS = 256  # that stand for the distribution of the residuals
TILTS = np.geomspace(1e-2, 50, 24)  # the exponents of the Chernoff bound, relative to the largest residual


def fit_outlier_terms(rows: RegressionRows, bases: Sequence[Basis], residual: Float[Array, "n"]) -> list[RewardTerm]:
    """Return terms for the outliers in `residual` among the (state, action) cells of all steps, then of each step."""
    terms: list[RewardTerm] = []
    for per_step, basis in itertools.product((False, True), bases):
        if np.abs(residual).max() > CONFIG.min_outlier and (per_step or not basis.depends_on_step):
            table = rows.create_term("source", basis, by_action=True, per_step=per_step)
            outlier_terms = _fit_outlier_cells(rows, table, residual)
            terms, residual = terms + outlier_terms, residual - rows.predict_rewards(outlier_terms)
    return terms


def _fit_outlier_cells(rows: RegressionRows, table: RewardTerm, residual: Float[Array, "n"]) -> list[RewardTerm]:
    """Return `table` with the mean `residual` in its outlier cells and 0 elsewhere, or no term if there are none.

    A cell is an outlier if as many residuals, drawn at random from all rows, would hardly have so extreme a sum.
    """
    design = rows.build_design(table)
    total, count = design.T @ residual, design.sum(0)
    bin_index = ((residual - residual.min()) / (np.ptp(residual) or 1) * HISTOGRAM_BINS).astype(int)
    frequency = np.bincount(bin_index)
    values = np.bincount(bin_index, residual) / np.maximum(frequency, 1)
    threshold, is_outlier = (
        np.log(max(int(np.count_nonzero(count)), 1) / CONFIG.false_outlier_rate),
        np.zeros(len(total), bool),
    )
    for tilt in np.concatenate([TILTS, -TILTS]) / np.abs(residual).max():
        is_outlier |= tilt * total - count * np.log(np.exp(tilt * values) @ frequency / len(residual)) > threshold
    mean = total / np.maximum(count, 1)
    weights = (mean * (is_outlier & (np.abs(mean) > CONFIG.min_outlier))).reshape(table.weights.shape)
    if table.step_keys is not None:
        is_kept = weights.any(1)
        weights, table = weights[is_kept], replace(table, step_keys=table.step_keys[is_kept])
    return [replace(table, weights=weights)] if weights.any() else []
