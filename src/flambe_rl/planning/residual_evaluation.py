"""Policy evaluation in the model, corrected by the Bellman residuals r + V(x') - Q(x, a) of real transitions.

At each step, the policy's value at x is the model's backup plus the mean residual of the rows in the cell of x that
take the policy's own action. The *points* of a step are the model's observations, followed by the sample's.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from flambe_rl.array_types import Array, Float, Int, Num
from flambe_rl.models.base import Dynamics, Outcomes
from flambe_rl.models.mdp import Layer
from flambe_rl.numerics.caching import LastCallCache
from flambe_rl.numerics.sparse import Matrix, SparseArray, argmax_rows, multiply_matrix
from flambe_rl.planning.adjustment import ActionWeights, Plan, extend_return_bounds
from flambe_rl.planning.sample_rows import DistinctRows, SampleIndex

MIN_UNTRIED_SHARE = 0.01  # a smaller share is a tie-break, or the tail of a posterior, and no lack of data


@dataclass(frozen=True, eq=False)
class StepPoints:
    """The observations at which one step is evaluated. The first `arrival_count` are the model's."""

    arrivals: Outcomes
    x: Num[Array, "p D"]
    phi: Float[Matrix, "p K d"]
    arrival_phi: Float[Matrix, "m K d"]
    state: Int[Array, "p"]
    source_point: Int[Array, "e"]  # of this step's rows
    target_point: Int[Array, "e'"]  # of the previous step's rows

    @property
    def arrival_count(self) -> int:
        return len(self.arrivals.x)


@dataclass(frozen=True, eq=False)
class StepEvaluation:
    """One step of the backward pass."""

    step: int
    points: StepPoints
    rows: DistinctRows
    expected_reward: Float[Array, "p K"]
    future: Float[Array, "p K"]  # the model's expectation of the next step's corrected values
    action_weights: ActionWeights
    action: Int[Array, "p"]
    values: Float[Array, "p"]
    model_values: Float[Array, "m"]  # at the model's observations, without the correction
    unsupported_share: Float[Array, "p"]  # of the policy's action
    residual: Float[Array, "e"]
    reward_variance: Float[Array, "e"] | float  # between the rows that are merged into one
    row_weight: Float[Array, "e"]  # in the mean residual of the row's cell
    value_bounds: Float[Array, "2"]  # the lowest and highest value at an observation with data
    return_bounds: Float[Array, "2"]  # the lowest and highest return that the rewards allow


def _list_points(dynamics: Dynamics, layer: Layer, rows: DistinctRows, previous: DistinctRows | None) -> StepPoints:
    targets = previous.target_index if previous else rows.source_index[:0]
    used, position = np.unique(np.append(rows.source_index, targets), return_inverse=True)
    arrivals, x = layer.arrivals, np.concatenate([layer.arrivals.x, rows.observations[used]])
    source_point, target_point = np.split(position + len(arrivals.x), [len(rows.source_index)])
    phi = _concatenate_features([layer.phi, dynamics.features(rows.observations[used])] if len(used) else [layer.phi])
    return StepPoints(
        arrivals, x, phi, phi[: len(arrivals.x)], argmax_rows(dynamics.states(x)), source_point, target_point
    )


def _concatenate_features(parts: list[Any]) -> Float[Matrix, "p K d"]:
    """Join features along the first axis, in double precision, to which every product would otherwise convert them."""
    if not isinstance(parts[0], SparseArray):
        return np.concatenate(parts, dtype=np.float64)
    starts = np.cumsum([0, *(len(part.values) for part in parts[:-1])])
    return SparseArray(
        np.concatenate([part.columns for part in parts]),
        np.concatenate([part.values for part in parts], dtype=np.float64),
        parts[0].size,
        np.concatenate([part.offsets + start for part, start in zip(parts, starts, strict=True)]),
        np.concatenate([part.lengths for part in parts]),
        max(part.max_length for part in parts),
    )


def evaluate_steps(plan: Plan, index: SampleIndex) -> Iterator[StepEvaluation]:
    """Yield the steps from the last to the first.

    Probability mass that leaves the data's support gets the lowest value of any observation with data.
    """
    objective, mdp, list_points = plan.objective, plan.solution.mdp, LastCallCache(_list_points)
    later: StepEvaluation | None = None
    weights = model_weights = np.zeros((mdp.steps[-1].rank, 1))
    previous_rewards: Any = None
    for step in reversed(range(mdp.horizon)):
        dynamics, adjustment, rows = mdp.get_dynamics(step), plan.adjustments[step], index.get_rows(step)
        points = list_points(dynamics, mdp.get_layer(step), rows, index.get_rows(step - 1) if step else None)
        is_repeated = later is not None and later.points is points
        row_rewards = objective.compute_row_rewards(step, rows)
        # The expectation of a reward function is costly, so it is reused while the function's values stay the same.
        if not (is_repeated and row_rewards is not None and np.array_equal(row_rewards, previous_rewards)):
            expected_reward, previous_rewards = objective.reward(step, points.x, points.phi), row_rewards
        if not (is_repeated and adjustment.table is plan.adjustments[step + 1].table):
            action_weights = adjustment.compute_weights(dynamics, points.x)

        planned, future = (multiply_features(points.phi, each) for each in (plan.solution.w[step], weights))
        q_values = expected_reward + objective.discount * planned
        adjusted = adjustment.apply(q_values, action_weights)
        action_count, action = q_values.shape[1], adjusted.argmax(1)
        taken = np.arange(0, q_values.size, action_count) + action
        pair, cell = rows.action + action_count * points.source_point, action + action_count * points.state

        residual, reward_variance = (
            rows.recorded_residuals if row_rewards is None else (row_rewards - expected_reward.take(pair), 0.0)
        )
        residual = residual - future.take(pair)
        if later:
            next_values = np.where(rows.is_novel_target, later.value_bounds[0], later.values[later.points.target_point])
            residual += next_values * ~rows.terminated
        on_policy_count = rows.count * (action[points.source_point] == rows.action)
        row_weight = on_policy_count / np.maximum(np.bincount(rows.cell, on_policy_count), 1)[rows.cell]
        correction = np.bincount(rows.cell, row_weight * residual, len(rows.total_counts))
        values = expected_reward.take(taken) + future.take(taken) + correction[cell]

        unsupported_share = action_weights.untried.take(taken).astype(np.float64)
        unsupported_share *= unsupported_share > MIN_UNTRIED_SHARE
        if adjustment.has_shrinkage and (is_single := rows.total_counts == 1).any():
            # No row of such a cell can be held out, so the planner's shrinkage stands in for cross-fitting.
            values += (is_single[cell] & (unsupported_share == 0)) * (adjusted.take(taken) - q_values.take(taken))
        return_bounds = extend_return_bounds(plan.reward_bounds[step], later.return_bounds if later else np.zeros(2))
        values = values.clip(*return_bounds)
        supported = values[points.source_point[unsupported_share[points.source_point] < 0.5]]
        value_bounds = np.array([supported.min(), supported.max()]) if len(supported) else return_bounds
        values += unsupported_share * (value_bounds[0] - values)
        count = points.arrival_count
        model_values = (expected_reward[:count] + multiply_features(points.arrival_phi, model_weights)).take(
            taken[:count]
        )
        model_values += unsupported_share[:count] * (value_bounds[0] - model_values)
        model_weights = integrate_values(points.arrivals, model_values[:, None])
        later = StepEvaluation(
            step,
            points,
            rows,
            expected_reward,
            future,
            action_weights,
            action,
            values,
            model_values,
            unsupported_share,
            residual,
            reward_variance,
            row_weight,
            value_bounds,
            return_bounds,
        )
        yield later
        weights = integrate_values(points.arrivals, values[: points.arrival_count, None])


def multiply_features(phi: Float[Matrix, "p K d"], weights: Float[Array, "d 1"]) -> Float[Array, "p K"]:
    return multiply_matrix(phi, weights)[..., 0]


def integrate_values(arrivals: Outcomes, values: Float[Array, "m C"]) -> Float[Array, "d C"]:
    """Return ∫ μ(x') V(x') dx', with V = 0 after termination."""
    return multiply_matrix(arrivals.mu, values * ~arrivals.terminated[:, None])
