"""`policy.value` and `policy.value_interval`: a plan's value, corrected by real transitions and for its optimism."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from flambe_rl.numerics.sparse import to_dense
from flambe_rl.planning.adjustment import Plan
from flambe_rl.planning.backup import MAX_STORED_BYTES
from flambe_rl.planning.cross_fitting import CrossFitter
from flambe_rl.planning.residual_evaluation import evaluate_steps
from flambe_rl.planning.sample_rows import FOLD_COUNT
from flambe_rl.planning.value_uncertainty import StepRecord, compute_uncertainty

Z_SCORE = 1.96  # of a two-sided 95% interval


class ValueEstimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None


def estimate_value(plan: Plan) -> ValueEstimate:
    """Return the estimate of the true return of the greedy policy of `plan`, and its 95% interval.

    The objective of `plan` must have a `sample_index`.
    """
    index, mdp = plan.objective.sample_index, plan.solution.mdp
    assert index is not None
    sample, records = index.sample, list[StepRecord]()
    fitter = CrossFitter(plan) if any(each.has_shrinkage for each in plan.adjustments.values()) else None
    for evaluation in evaluate_steps(plan, index):
        # Where the records of a long, stationary model would not fit, neighboring steps share one.
        stride = (evaluation.values.nbytes + evaluation.residual.nbytes) * mdp.horizon // MAX_STORED_BYTES + 1
        is_shared = records and records[-1].points is evaluation.points and evaluation.step % stride
        records.append(records[-1] if is_shared else StepRecord.from_evaluation(evaluation))
        if fitter:
            fitter.add_step(evaluation)
    start = to_dense(mdp.start.mu)[0].astype(np.float64)
    start /= start.sum()
    uncertainty = compute_uncertainty(records[::-1], start, sample, plan.reward_bounds)
    model_value, corrected_value = start @ evaluation.model_values, start @ evaluation.values[: len(start)]

    optimism, standard_error = 0.0, uncertainty.transition_error
    if fitter:
        fold_optimism = fitter.compute_optimism(start)
        optimism = fold_optimism.mean()
        standard_error = max(standard_error, fold_optimism.std(ddof=1) / np.sqrt(FOLD_COUNT))
        # The folds share training rows, so their spread misses the noise in the choice of actions. That noise
        # vanishes with the optimism, and at most doubles the variance.
        standard_error = np.hypot(standard_error, min(standard_error, abs(optimism)))

    # The estimate from the rows is as noisy as a table. A model that smooths over that noise keeps its own value,
    # as far as the correction is not significant (the non-negative garrote).
    row_estimate, model_estimate = corrected_value - optimism, model_value - uncertainty.leverage * optimism
    correction, threshold = abs(corrected_value - model_value), Z_SCORE * standard_error
    row_weight = max(uncertainty.leverage, 1 - (threshold / correction) ** 2 if correction > threshold else 0)
    row_weight = 1 if plan.objective.is_model_refuted else row_weight
    estimates = np.array([model_value + row_weight * (row_estimate - model_value), row_estimate, model_estimate])
    estimates += sample.novel_start_fraction * (evaluation.value_bounds[0] - estimates)

    margins = np.hypot(Z_SCORE * np.hypot(standard_error, uncertainty.start_error), uncertainty.unseen_margins)
    # A fold's policy has fewer rows than the final one, so its optimism differs a little.
    margins += uncertainty.unsupported_margins + abs(optimism) / FOLD_COUNT
    bounds = evaluation.return_bounds
    interval = np.clip([estimates.min() - margins[0], estimates.max() + margins[1]], *bounds)
    low, high = bounds if plan.objective.is_model_refuted else interval
    return ValueEstimate(float(np.clip(estimates[0], *bounds)), (float(low), float(high)))
