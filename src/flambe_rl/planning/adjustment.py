"""The backward pass of `Model.plan`: Q-values that keep to what the data support.

An action without data is worth the lowest possible return. The Q-value of an action with few, noisy samples is
shrunk towards the mean over the state's actions, by the empirical Bayes weight se² / (se² + τ²), where se is its
standard error and τ² the variance of the true Q-values between actions. Without noise, nothing is shrunk.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Num
from flambe_rl.models.base import Dynamics
from flambe_rl.models.mdp import LowRankMDP
from flambe_rl.models.transition_sample import SampleGroup, compute_reward_bounds
from flambe_rl.numerics.caching import LastCallCache
from flambe_rl.numerics.sparse import Matrix, argmax_rows
from flambe_rl.planning.backup import Solution, solve_backward
from flambe_rl.planning.objectives import ReturnObjective
from flambe_rl.planning.sample_rows import DistinctRows, compute_state_means

ROUNDING_ERROR = 1e-6  # relative, of values that pass through float32 features


@dataclass(frozen=True)
class ShrinkageConfig:
    """The tuning constants of the shrinkage. Variances are relative to the mean variance of one row."""

    # A stationary model's shrinkage is recomputed when the number of remaining steps has grown by this factor.
    update_factor: float = 1.4
    min_action_variance: float = 1e-3  # the least τ², so that shrunk actions never tie exactly
    action_variance_spread: float = 0.05  # of τ² between states; it caps the weight of a state in their mean


SHRINKAGE_CONFIG = ShrinkageConfig()


class ActionWeights(NamedTuple):
    """The weights with which Q-values are adjusted, at some observations. The last two are None without noise."""

    untried: Float[Array, "n K"]  # towards the floor
    shrinkage: Float[Array, "*n K"] | None = None  # towards the mean over actions
    mean_weights: Float[Array, "n K"] | None = None  # of the actions in that mean


@dataclass(frozen=True, eq=False)
class StepAdjustment:
    """How the Q-values of one step are adjusted."""

    floor: float  # the value of an untried action
    pessimism_weight: float
    # The `ActionWeights` of each state side by side, so that one action takes one product. None if
    # `Dynamics.untried` is all that is needed.
    table: Float[Array, "S K"] | Float[Array, "S 3*K"] | None
    has_shrinkage: bool
    is_untried_in_table: bool  # whether `Dynamics.untried` adds nothing to `table`

    def compute_weights(self, dynamics: Dynamics, x: Num[Array, "n D"]) -> ActionWeights:
        if self.table is None:
            return ActionWeights(dynamics.untried(x))
        columns = dynamics.states(x) @ self.table
        columns = columns.reshape(len(x), 3 if self.has_shrinkage else 1, -1)
        untried = columns[:, 0] if self.is_untried_in_table else np.maximum(columns[:, 0], dynamics.untried(x))
        return ActionWeights(untried, columns[:, 1], columns[:, 2]) if self.has_shrinkage else ActionWeights(untried)

    def apply(self, q_values: Float[Array, "*n K"], weights: ActionWeights) -> Float[Array, "*n K"]:
        if weights.shrinkage is not None and weights.mean_weights is not None:
            mean = np.vecdot(weights.mean_weights, q_values)[..., None]
            q_values = q_values + weights.shrinkage * (mean - q_values)
        return q_values + self.pessimism_weight * weights.untried * (self.floor - q_values)


@dataclass(frozen=True, eq=False)
class ReturnBackup:
    """Q = r + discount · E V(x'), adjusted."""

    mdp: LowRankMDP
    objective: ReturnObjective
    adjustments: dict[int, StepAdjustment]  # by step

    def __call__(
        self, step: int, x: Num[Array, "n D"], phi: Float[Matrix, "n K d"], future: Float[Array, "n K 1"]
    ) -> Float[Array, "n K 1"]:
        adjustment = self.adjustments[step]
        q_values = self.objective.reward(step, x, phi) + self.objective.discount * future[..., 0]
        return adjustment.apply(q_values, adjustment.compute_weights(self.mdp.get_dynamics(step), x))[..., None]


class Plan(NamedTuple):
    solution: Solution
    objective: ReturnObjective
    adjustments: dict[int, StepAdjustment]
    reward_range: tuple[float, float]  # of the expected reward, over the actions that were tried
    reward_bounds: Float[Array, "H 2 2"]  # as in `TransitionSample`, for the reward of `objective`


class _Support(NamedTuple):
    """What the data support at the model's own observations."""

    states: Float[Matrix, "m S"]
    is_tried: Bool[Array, "m K"]
    needs_table: bool  # whether some cells are unsupported although `Dynamics.untried` does not say so
    is_untried_in_table: bool


class _FirstPass:
    """The objective of the first backward pass, which finds each step's adjustment before it applies it."""

    def __init__(self, mdp: LowRankMDP, objective: ReturnObjective) -> None:
        self._mdp, self._objective, self._index = mdp, objective, objective.sample_index
        self.adjustments: dict[int, StepAdjustment] = {}
        self.extreme_rewards: list[float] = []
        self.reward_bounds = np.full((mdp.horizon, 2, 2), np.nan)
        self._describe_support = LastCallCache(_describe_support)
        self._return_bounds, self._next_update = np.zeros(2), 0.0
        self._compute_weights = LastCallCache(lambda table, dynamics, x: self._latest.compute_weights(dynamics, x))
        self._table: Array | None = None
        self._latest: StepAdjustment
        self._next_step: tuple[Matrix, Array, Array] | None = None  # its states, adjusted Q-values and terminal flags

    def __call__(
        self, step: int, x: Num[Array, "m D"], phi: Float[Matrix, "m K d"], future: Float[Array, "m K 1"]
    ) -> Float[Array, "m K 1"]:
        dynamics, group = self._mdp.get_dynamics(step), self._index.sample.groups[step] if self._index else None
        support = self._describe_support(dynamics, x, group)
        rewards = self._objective.reward(step, x, phi)
        q_values = rewards + self._objective.discount * future[..., 0].astype(np.float64)
        tried_rewards, tried_values = rewards[support.is_tried], q_values[support.is_tried]
        self.extreme_rewards += (tried_rewards.min(), tried_rewards.max()) if len(tried_rewards) else ()
        if self._index:
            rows, remaining_steps = self._index.get_rows(step), self._mdp.horizon - step
            row_rewards = self._objective.compute_row_rewards(step, rows)
            self.reward_bounds[step] = (
                self._index.sample.reward_bounds[step]
                if row_rewards is None
                else _bound_reward_function(rows, row_rewards, tried_rewards)
            )
            self._return_bounds = extend_return_bounds(self.reward_bounds[step], self._return_bounds)
            if remaining_steps >= self._next_update or not self._mdp.is_stationary:
                self._next_update, shrinkage = SHRINKAGE_CONFIG.update_factor * remaining_steps, None
                if len(rows.cell) and not generalizes_across_states(dynamics, x):
                    row_means, row_variances = rows.recorded_residuals if row_rewards is None else (row_rewards, 0.0)
                    moments = rows.compute_moments(row_means + self._compute_next_values(rows), row_variances)
                    predictions = q_values - rewards if row_rewards is None else q_values
                    shrinkage = _compute_shrinkage(rows, *moments, predictions, q_values, support)
                self._table = _build_table(rows.group.support_counts == 0, shrinkage, support)
        else:
            self._return_bounds += tried_rewards.min(initial=0)
        min_returns = self._objective.min_returns
        min_return = self._return_bounds[0] if min_returns is None else max(self._return_bounds[0], min_returns[step])
        floor = tried_values.min(initial=min_return) - ROUNDING_ERROR * np.abs(tried_values).max(initial=0)
        has_shrinkage = self._table is not None and self._table.shape[1] > q_values.shape[1]
        self.adjustments[step] = self._latest = StepAdjustment(
            float(floor), self._objective.pessimism_weight, self._table, has_shrinkage, support.is_untried_in_table
        )
        q_values = self._latest.apply(q_values, self._compute_weights(self._table, dynamics, x))
        self._next_step = support.states, q_values, self._mdp.get_layer(step).arrivals.terminated
        return q_values[..., None]

    def _compute_next_values(self, rows: DistinctRows) -> Float[Array, "e"] | float:
        """Return V(x') for `rows`, as the mean over the model's observations in the state of x'."""
        if self._next_step is None:
            return 0.0
        states, q_values, terminated = self._next_step
        values = q_values.max(1, keepdims=True)
        deviations = compute_state_means(argmax_rows(states), ~terminated, values - values.mean(), states.shape[1])
        return (values.mean() + deviations[rows.target_state, 0]) * ~rows.terminated


def solve_adjusted(mdp: LowRankMDP, objective: ReturnObjective) -> Plan:
    """Maximize the adjusted Q-values. Without `objective.sample_index`, only `Dynamics.untried` adjusts them."""
    first_pass = _FirstPass(mdp, objective)
    solution = solve_backward(mdp, ReturnBackup(mdp, objective, first_pass.adjustments), first_pass=first_pass)
    reward_range = min(first_pass.extreme_rewards, default=0), max(first_pass.extreme_rewards, default=0)
    return Plan(solution, objective, first_pass.adjustments, reward_range, first_pass.reward_bounds)


def generalizes_across_states(dynamics: Dynamics, x: Num[Array, "n D"]) -> bool:
    """Whether one smooth function predicts all states, so that a cell's own few rows hardly move its prediction."""
    return dynamics.embed_observations(x[:1]) is not None


def extend_return_bounds(reward_bounds: Float[Array, "2 2"], next_bounds: Float[Array, "2"]) -> Float[Array, "2"]:
    """Return the (lowest, highest) return from a step on, given the bounds of its reward and of the later return."""
    (low, high), (terminal_low, terminal_high) = reward_bounds[0] + next_bounds, reward_bounds[1]
    bounds = np.array([np.fmin(low, terminal_low), np.fmax(high, terminal_high)])
    return np.zeros(2) if np.isnan(bounds[0]) else bounds


def _bound_reward_function(
    rows: DistinctRows, row_rewards: Float[Array, "e"], expected_rewards: Float[Array, "k"]
) -> Float[Array, "2 2"]:
    """Return the bounds of `row_rewards`, extended to expected rewards that only rows outside the sample explain."""
    bounds = compute_reward_bounds(row_rewards, rows.terminated)
    if len(expected_rewards) and (rows.sampled_counts < rows.total_counts).any():
        tolerance = 10 * ROUNDING_ERROR * np.abs(row_rewards).max()
        if (lowest := expected_rewards.min()) < row_rewards.min() - tolerance:
            bounds[:, 0] = np.minimum(bounds[:, 0], lowest)
        if (highest := expected_rewards.max()) > row_rewards.max() + tolerance:
            bounds[:, 1] = np.maximum(bounds[:, 1], highest)
    return bounds


def _describe_support(dynamics: Dynamics, x: Num[Array, "m D"], group: SampleGroup | None) -> _Support:
    states, untried = dynamics.states(x), dynamics.untried(x)
    unsupported = untried if group is None else states @ (group.support_counts == 0).astype(np.float32)
    excess = unsupported - untried
    is_tried = np.maximum(untried, unsupported) < 0.5
    return _Support(
        states,
        is_tried,
        bool((excess > ROUNDING_ERROR).any()),
        bool((excess > -ROUNDING_ERROR).all()) and dynamics.has_exact_states,
    )


def _build_table(
    is_unsupported: Bool[Array, "S K"], shrinkage: Float[Array, "S K"] | None, support: _Support
) -> Float[Array, "S C"] | None:
    """Return `StepAdjustment.table`."""
    if shrinkage is None:
        return is_unsupported.astype(np.float64) if support.needs_table else None
    precision = (1 - shrinkage) * ~is_unsupported + 1e-12  # the constant covers states without any data
    return np.hstack([is_unsupported, shrinkage, precision / precision.sum(1, keepdims=True)])


def _compute_shrinkage(
    rows: DistinctRows,
    cell_means: Float[Array, "cells"],
    cell_variances: Float[Array, "cells"],
    predictions: Float[Array, "m K"],
    q_values: Float[Array, "m K"],
    support: _Support,
) -> Float[Array, "S K"] | None:
    """Return se² / (se² + τ²) for each cell, or None without noise.

    The last three arguments describe the model's observations. `predictions` are the model's values of `cell_means`.
    """
    counts, is_tried, state = rows.group.support_counts, support.is_tried, argmax_rows(support.states)
    variance, is_supported, state_count = cell_variances.reshape(counts.shape), counts > 0, len(counts)
    mean_variance = variance[is_supported].sum() / max(is_supported.sum(), 1)
    if mean_variance <= (ROUNDING_ERROR * np.abs(q_values[is_tried]).max(initial=0)) ** 2:
        return None
    has_data = is_tried.sum(1) > 0
    residuals = cell_means - compute_state_means(state, has_data, predictions, state_count).ravel()
    is_predicted = np.bincount(state, has_data, state_count)[:, None] > 0
    leverage = rows.estimate_leverage(residuals, (variance * is_predicted).ravel())
    squared_error = leverage * variance / np.maximum(counts, 1)
    noise = (squared_error * is_supported).sum(1) / np.maximum(is_supported.sum(1), 1)

    tried_count = is_tried.sum(1, keepdims=True)
    deviation = is_tried * (q_values - (q_values * is_tried).sum(1, keepdims=True) / np.maximum(tried_count, 1))
    spread, has_choice = (deviation**2).sum(1, keepdims=True) / np.maximum(tried_count - 1, 1), tried_count[:, 0] > 1
    action_variance = compute_state_means(state, has_choice, spread, state_count)[:, 0] - noise
    # Few actions estimate τ² poorly, so no state gets less than the precision-weighted mean over states.
    precision = (np.bincount(state, has_choice, state_count) > 0) / (
        noise / mean_variance + SHRINKAGE_CONFIG.action_variance_spread
    ) ** 2
    pooled_variance = action_variance @ precision / precision.sum() if precision.any() else 0
    least_variance = max(pooled_variance, SHRINKAGE_CONFIG.min_action_variance * mean_variance)
    return squared_error / (squared_error + np.maximum(action_variance, least_variance)[:, None])
