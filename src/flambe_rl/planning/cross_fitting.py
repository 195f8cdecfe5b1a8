"""The planner's optimism, by cross-fitting without refitting.

Each fold plans in the model plus the mean residual of each cell's training rows. For a table that is exactly the
model of those rows. A smoother model follows the noise less, so for it the result is an upper bound. The optimism
is the amount by which the residuals of the held-out rows fall short of those of all rows, summed along the fold's
policy. All folds are columns of one backward pass over the model's own observations.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from flambe_rl.array_types import Array, Float
from flambe_rl.numerics.caching import LastCallCache
from flambe_rl.numerics.sparse import multiply_matrix
from flambe_rl.planning.adjustment import ActionWeights, Plan
from flambe_rl.planning.residual_evaluation import StepEvaluation, StepPoints, integrate_values
from flambe_rl.planning.sample_rows import FOLD_COUNT, POOLED_VARIANCE_WEIGHT, DistinctRows


class _Folds(NamedTuple):
    """Sums over the held-out rows. The matrices have one row for each (fold, cell)."""

    row_count: Float[Array, "F cells"]
    by_row: Any  # counts of the distinct rows
    by_next_state: Any  # counts of (fold, next state), for rows whose next value comes from the model
    all_by_next_state: Any  # the same for all rows of each cell, of shape (cells, next states)
    reward_noise: Float[Array, "F cells"]  # the recorded reward's deviations from the means of the distinct rows


def _count_folds(rows: DistinctRows, next_state_count: int) -> _Folds:
    from scipy.sparse import csr_array

    (row, key), cell_count = rows.held_out_rows, len(rows.total_counts)
    distinct, size = rows.distinct_index[row], FOLD_COUNT * cell_count
    has_next = (~rows.terminated & ~rows.is_novel_target).astype(np.float64)
    target_state = np.minimum(rows.target_state, next_state_count - 1)
    next_state = key // cell_count * next_state_count + target_state[distinct]
    noise = rows.group.reward_residual[row] - rows.recorded_residuals[0][distinct]
    return _Folds(
        np.bincount(key, minlength=size).reshape(FOLD_COUNT, -1),
        csr_array((np.ones(len(row)), (key, distinct)), (size, len(rows.count))),
        csr_array((has_next[distinct], (key, next_state)), (size, FOLD_COUNT * next_state_count)),
        csr_array((has_next * rows.count, (rows.cell, target_state)), (cell_count, next_state_count)),
        np.bincount(key, noise, size).reshape(FOLD_COUNT, -1),
    )


def _make_state_averager(points: StepPoints, rows: DistinctRows) -> Any:
    """Return the matrix of shape (S, m) that takes the mean over the model's nonterminal observations of each state."""
    from scipy.sparse import csr_array

    state, state_count = points.state[: points.arrival_count], len(rows.group.cell_counts)
    is_nonterminal = ~points.arrivals.terminated
    share = is_nonterminal / np.maximum(np.bincount(state, is_nonterminal, state_count), 1)[state]
    return csr_array((share, (state, np.arange(len(state)))), (state_count, len(state)))


def _compute_fold_weights(evaluation: StepEvaluation, folds: _Folds) -> ActionWeights:
    """Return the action weights at the model's observations, with each fold's shrinkage from its training rows.

    With the shrinkage of all rows, a fold's policy would avoid the cells whose held-out rows hold a rare loss.
    """
    rows, count = evaluation.rows, evaluation.points.arrival_count
    untried, shrinkage, mean_weights = evaluation.action_weights
    if shrinkage is None or mean_weights is None:
        return ActionWeights(untried[:count])
    (row, key), sampled = rows.held_out_rows, rows.sampled_counts
    mean, variance = rows.compute_moments(evaluation.residual, evaluation.reward_variance)
    deviation = (evaluation.residual - mean[rows.cell])[rows.distinct_index[row]]
    if np.ndim(evaluation.reward_variance):
        deviation += rows.group.reward_residual[row] - rows.recorded_residuals[0][rows.distinct_index[row]]
    total, squares = (
        np.bincount(key, each, folds.row_count.size).reshape(FOLD_COUNT, -1) for each in (deviation, deviation**2)
    )
    degrees = np.maximum(sampled - 1, 0) + POOLED_VARIANCE_WEIGHT
    lost_share = (squares + total**2 / np.maximum(sampled - folds.row_count, 1)) / np.maximum(
        variance * degrees, 1e-300
    )
    variance_ratio = np.maximum(1 - lost_share, 1e-3) * degrees / (degrees - folds.row_count)
    error_ratio = variance_ratio * np.maximum(rows.total_counts, 1) / np.maximum(rows.total_counts - folds.row_count, 1)
    odds = (
        error_ratio.reshape(FOLD_COUNT, -1, rows.action_count)[:, evaluation.points.state[:count]] * shrinkage[:count]
    )
    return ActionWeights(
        untried[:count], odds / (odds + np.maximum(1 - shrinkage[:count], 1e-12)), mean_weights[:count]
    )


class CrossFitter:
    """Follows `evaluate_steps` backwards, with three value functions for each fold: plan, critic and shortfall.

    The shortfall is measured with the residuals of the critic, which takes in the mean shortfall of all folds. A
    critic that took its own fold's few rows would loop on them in a stationary model. One that took none would keep
    the planner's optimism, which leaves a large second-order error.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, self._count_folds = plan, lru_cache(1)(_count_folds)
        self._make_averager = LastCallCache(_make_state_averager)
        self._full_weights: ActionWeights | None = None
        self._fold_weights: ActionWeights
        self._values = np.zeros((0, 3 * FOLD_COUNT))
        self._weights = np.zeros((plan.solution.mdp.steps[-1].rank, 3 * FOLD_COUNT))
        self._next_differences = np.zeros((FOLD_COUNT, 2))  # by (fold, next state): from the values of `evaluate_steps`

    def compute_optimism(self, start: Float[Array, "m"]) -> Float[Array, "F"]:
        """Return each fold's estimate under the start distribution, once step 0 is added."""
        return start @ self._values[:, 2 * FOLD_COUNT :]

    def add_step(self, evaluation: StepEvaluation) -> None:
        points, rows, adjustment = evaluation.points, evaluation.rows, self._plan.adjustments[evaluation.step]
        count, (state_count, action_count) = points.arrival_count, rows.group.cell_counts.shape
        state, averager = points.state[:count], self._make_averager(points, rows)
        folds = self._count_folds(rows, len(self._next_differences) // FOLD_COUNT)
        future = multiply_matrix(points.arrival_phi, self._weights)  # (m, K, 3 F)

        # A fold's residuals are those of `evaluation`, plus the differences of its values, averaged over each state.
        # The next three arrays have shape (2, F, cells), for the plan and the critic.
        difference = future[..., : 2 * FOLD_COUNT] - evaluation.future[:count, :, None]
        difference = (averager @ difference.reshape(count, -1)).reshape(-1, 2, FOLD_COUNT).transpose(1, 2, 0)
        next_differences = (
            self._next_differences.reshape(FOLD_COUNT, -1, 2).transpose(1, 2, 0).reshape(-1, 2 * FOLD_COUNT)
        )
        mean = (folds.all_by_next_state @ next_differences).T.reshape(difference.shape) + rows.sum_by_cell(
            evaluation.residual
        )
        mean /= np.maximum(rows.sampled_counts, 1)
        held_out_excess = (folds.by_next_state @ self._next_differences).T.reshape(mean.shape) - folds.row_count * mean
        held_out_excess += (folds.by_row @ evaluation.residual).reshape(FOLD_COUNT, -1)
        if np.ndim(evaluation.reward_variance):
            held_out_excess += folds.reward_noise
        mean = (mean - difference) * (rows.sampled_counts / np.maximum(rows.total_counts, 1))
        shift = mean[0] - held_out_excess[0] / np.maximum(rows.total_counts - folds.row_count, 1)
        shortfall = -held_out_excess[1] / np.maximum(folds.row_count, 1)
        shortfall -= shortfall.mean(0)

        future = np.ascontiguousarray(future.transpose(2, 0, 1)).reshape(3, FOLD_COUNT, count, action_count)
        reward, untried = evaluation.expected_reward[:count], evaluation.action_weights.untried[:count]
        q_values = reward + self._plan.objective.discount * future[0]
        q_values += shift.reshape(FOLD_COUNT, state_count, -1)[:, state]
        if evaluation.action_weights is not self._full_weights:
            self._full_weights, self._fold_weights = evaluation.action_weights, _compute_fold_weights(evaluation, folds)
        q_values = adjustment.apply(q_values, self._fold_weights)
        action = q_values.argmax(2)
        pair = action + np.arange(0, reward.size, action_count)
        taken = pair + np.arange(0, q_values.size, reward.size)[:, None]
        shortfall, correction = (
            np.take_along_axis(each, state * action_count + action, 1) for each in (shortfall, mean[1])
        )
        critic = reward.take(pair) + future[1].take(taken) + correction - (averager @ shortfall.mean(0))[state]
        unsupported = untried.take(pair)
        critic += unsupported * (evaluation.value_bounds[0] - critic)
        shortfall = (1 - unsupported) * (future[2].take(taken) + shortfall)
        values = np.concatenate([q_values.take(taken), critic, shortfall]).T

        differences = averager @ (values[:, : 2 * FOLD_COUNT] - evaluation.values[:count, None])
        self._next_differences = differences.reshape(state_count, 2, FOLD_COUNT).transpose(2, 0, 1).reshape(-1, 2)
        self._values, self._weights = values, integrate_values(points.arrivals, values)
