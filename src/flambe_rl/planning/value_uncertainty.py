"""The uncertainty of a corrected value, by a forward pass that is the adjoint of `evaluate_steps`.

Given the policy, the value is linear in each row's residual. The forward pass carries the policy's occupancy, which
is the weight of each residual, and collects what one more row in each cell, or a lack of data, could change.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flambe_rl.array_types import Array, Float, Int
from flambe_rl.models.transition_sample import TransitionSample
from flambe_rl.numerics.sparse import flatten_distinct, to_matrix
from flambe_rl.planning.adjustment import extend_return_bounds
from flambe_rl.planning.residual_evaluation import StepEvaluation, StepPoints
from flambe_rl.planning.sample_rows import DistinctRows

TAIL_PROBABILITY = 0.025  # on each side of the interval
MOMENT_STRIDE = 4  # steps of a stationary model that share the cells' variances, which change slowly
BISECTION_STEPS = 24


class StepRecord(NamedTuple):
    """The fields of a `StepEvaluation` that the forward pass needs, in less memory."""

    points: StepPoints
    rows: DistinctRows
    reward_variance: Float[Array, "e"] | float
    value_bounds: Float[Array, "2"]
    return_bounds: Float[Array, "2"]
    action: Int[Array, "p"]
    values: Float[Array, "p"]
    unsupported_share: Float[Array, "p"]
    residual: Float[Array, "e"]
    row_weight: Float[Array, "e"]

    @classmethod
    def from_evaluation(cls, step: StepEvaluation) -> StepRecord:
        arrays = (
            each.astype(np.float32) for each in (step.values, step.unsupported_share, step.residual, step.row_weight)
        )
        bounds = step.value_bounds, step.return_bounds
        return cls(step.points, step.rows, step.reward_variance, *bounds, step.action.astype(np.int16), *arrays)

    @property
    def unsupported_margins(self) -> Float[Array, "2"]:
        """How far below and above its assumed value the return of unsupported mass may lie."""
        return np.abs(self.return_bounds - self.value_bounds[0])


class Uncertainty(NamedTuple):
    """Margins are pairs (below, above)."""

    transition_error: float  # the standard error from the sampled transitions
    start_error: float  # the standard error from the sampled start distribution
    unseen_margins: Float[Array, "2"]  # for outcomes that the data have not shown yet
    unsupported_margins: Float[Array, "2"]  # for probability mass that leaves the data's support
    leverage: float  # the mean of `DistinctRows.estimate_leverage`


@dataclass(eq=False)
class _Influence:
    """The effects on the value of one group's rows, summed over the steps that use them."""

    residual: Float[Array, "e"] | float = 0.0
    reward_noise: Float[Array, "e"] | float = 0.0
    typical_row: Float[Array, "cells"] | float = 0.0  # if all rows of a cell were off by one standard deviation
    extreme_row: Float[Array, "2 cells"] | float = 0.0  # if they all had the worst, or the best, known outcome


def compute_uncertainty(
    records: list[StepRecord], start: Float[Array, "m"], sample: TransitionSample, reward_bounds: Float[Array, "H 2 2"]
) -> Uncertainty:
    """Run the forward pass over `records`, which are in the order of the steps. `start` is the start distribution."""
    first, influences = records[0], dict[DistinctRows, _Influence]()
    occupancy = np.pad(start * (1 - sample.novel_start_fraction), (0, len(first.values) - len(start)))
    unsupported_margins = sample.novel_start_fraction * first.unsupported_margins
    leverages, rare_outcome_mass, cell_count = [], 0.0, 0
    for step, (record, later) in enumerate(zip(records, [*records[1:], None], strict=True)):
        rows, size = record.rows, len(record.rows.total_counts)
        unsupported_margins += np.abs(occupancy) @ record.unsupported_share * record.unsupported_margins
        occupancy *= 1 - record.unsupported_share
        cell = record.points.state * rows.action_count + record.action
        cell_occupancy, cell_value = (np.bincount(cell, each, size) for each in (occupancy, occupancy * record.values))
        row_occupancy = cell_occupancy[rows.cell] * record.row_weight
        worst, best = extend_return_bounds(reward_bounds[step], later.value_bounds if later else np.zeros(2))
        if rows not in influences or step % MOMENT_STRIDE == 0:
            mean, variance = rows.compute_moments(record.residual, record.reward_variance)
            leverages.append(rows.estimate_leverage(mean, variance))
            # The Good-Turing count of outcomes that occurred once, each weighted by its squared relative size.
            squares = (rows.count == 1) * (record.residual - mean[rows.cell]) ** 2 + rows.count * record.reward_variance
            rare_outcome_mass += squares.sum() / (best - worst) ** 2 if best > worst else 0
            cell_count += int((rows.sampled_counts > 1).sum())
        influence = influences.setdefault(rows, _Influence())
        influence.residual += row_occupancy * record.residual
        influence.reward_noise += row_occupancy * np.sqrt(record.reward_variance)
        influence.typical_row += cell_occupancy * np.sqrt(variance)
        influence.extreme_row += np.stack([cell_value - cell_occupancy * worst, cell_occupancy * best - cell_value])
        if later:
            unsupported_margins += np.abs(row_occupancy) @ rows.is_novel_target * later.unsupported_margins
            occupancy = _propagate_occupancy(record, occupancy, row_occupancy, later.points)

    start_values = first.values[: len(start)]
    start_mean, transition_variance = start @ start_values, 0.0
    row_effects = [np.abs(first.value_bounds - start_mean)[:, None] / sample.start_count]
    for rows, influence in influences.items():
        counts = np.maximum(rows.total_counts, 1)
        # One more row with the pooled variance makes up for the degree of freedom that the cell's mean has used.
        transition_variance += ((influence.residual**2 + influence.reward_noise**2) / rows.count).sum()
        transition_variance += ((influence.typical_row / counts) ** 2).sum()
        row_effects.append(influence.extreme_row / counts)
    tested_count = sum(int((rows.sampled_counts > 1).sum()) for rows in influences)
    rare_outcome_rate = min(rare_outcome_mass / max(cell_count, 1) + 1 / (tested_count + 1), 1)
    return Uncertainty(
        float(np.sqrt(transition_variance)),
        float(np.sqrt(start @ (start_values - start_mean) ** 2 / sample.start_count)),
        np.array([_compute_unseen_margin(effects, rare_outcome_rate) for effects in np.concatenate(row_effects, 1)]),
        unsupported_margins,
        float(np.mean(leverages)),
    )


def _propagate_occupancy(
    record: StepRecord, occupancy: Float[Array, "p"], row_occupancy: Float[Array, "e"], following: StepPoints
) -> Float[Array, "p'"]:
    """Each row moves its weight from the model's prediction for it to its real next observation."""
    rows, points = record.rows, record.points
    flow = np.zeros(len(occupancy) * rows.action_count)
    flow -= np.bincount(points.source_point * rows.action_count + rows.action, row_occupancy, len(flow))
    flow[np.arange(0, len(flow), rows.action_count) + record.action] += occupancy
    result = np.zeros(len(following.x))
    phi, phi_row = flatten_distinct(points.phi)
    phi_flow = np.bincount(phi_row, flow, phi.shape[0])
    result[: following.arrival_count] = (
        phi_flow @ phi @ to_matrix(following.arrivals.mu) * ~following.arrivals.terminated
    )
    return result + np.bincount(
        following.target_point, row_occupancy * ~rows.terminated * ~rows.is_novel_target, len(result)
    )


def _compute_unseen_margin(row_effects: Float[Array, "cells"], rare_outcome_rate: float) -> float:
    """Return the change of the value that unseen outcomes exceed with `TAIL_PROBABILITY`.

    A cell has an extreme outcome with probability `rare_outcome_rate`. If n rows have not shown it, its probability is
    exponentially distributed with mean 1 / n, which is the rule of three. So is its effect, with mean `row_effects`.
    """
    low, high = 0.0, float(row_effects.max(initial=0))
    row_effects = row_effects[row_effects > 1e-3 * high]
    high *= np.log((len(row_effects) + 1) / TAIL_PROBABILITY)
    for _ in range(BISECTION_STEPS):
        margin = (low + high) / 2
        is_likely = rare_outcome_rate * np.exp(-margin / row_effects).sum() > TAIL_PROBABILITY
        low, high = (margin, high) if is_likely else (low, margin)
    return low
