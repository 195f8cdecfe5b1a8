"""Whether a run worked, as a few findings in words."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from flambe_rl.diagnostics.findings import LOW_COVERAGE, MODEL_MISFIT, NON_MARKOV
from flambe_rl.evaluate import Evaluation
from flambe_rl.model import Model
from flambe_rl.report.achieved import describe_interval
from flambe_rl.report.nodes import LatentGraph

MAX_UNTRIED_FRACTION = 0.05  # of the actions in known states, which may have no data
MIN_LIKELIHOOD = 0.005  # nats; a model that has learned nothing scatters about this much around 0
LIKELIHOOD_WINDOW = 3  # rounds over which the likelihood, which is noisy, is averaged
PREDICTION_TOLERANCE = 0.1  # of the return's size, by which a prediction may lie outside the interval

Status = Literal["good", "bad", "unknown"]

REFUTATION_TOPICS = {NON_MARKOV: "Markov property", MODEL_MISFIT: "Model fit"}
STOP_REASON_ADVICE = {
    "the budget is spent": "A larger budget would add data.",
    "nothing is left to cover": "Every state that the model can reach has had its share of episodes.",
    "the store is full": "A larger `memory` would let it go on.",
    "all rounds done": "The schedule has a fixed number of rounds.",
    "the run has not finished": "This is the model at its last checkpoint.",
    "the data are fitted": "The model comes from logged data, and no env was explored.",
}


class Finding(NamedTuple):
    """The result of one check: its `topic` and `status`, a formatted `value` and a sentence of `detail`."""

    topic: str
    status: Status
    value: str
    detail: str


def list_refutations(model: Model) -> list[Finding]:
    """A failed check for each diagnostic but `low_coverage`, which `assess_coverage` reports."""
    return [
        Finding(REFUTATION_TOPICS[diagnostic.code], "bad", diagnostic.code, diagnostic.message)
        for diagnostic in model.diagnostics
        if diagnostic.code in REFUTATION_TOPICS
    ]


def assess_coverage(model: Model) -> Finding:
    """The model's coverage, which fails with the message of a `low_coverage` diagnostic if there is one."""
    finding = _measure_coverage(model)
    for diagnostic in model.diagnostics:
        if diagnostic.code == LOW_COVERAGE:
            return finding._replace(status="bad", detail=f"{finding.detail} {diagnostic.message}")
    return finding


def _measure_coverage(model: Model) -> Finding:
    latent_graph, history = LatentGraph(model), model.summary.history
    depth = history[-1].depth if history and not latent_graph.is_stationary else model.horizon
    # Steps that no episode reaches need no data.
    if depth < model.horizon and (not depth or model.mdp.get_dynamics(depth - 1).outcomes.nonterminal_mask.any()):
        detail = "Past that depth, some latents that the model knows of have too few data."
        return Finding("Coverage", "bad", f"{depth:,} of {model.horizon:,} steps", detail)
    untried_by_step = []
    for h in range(2 if latent_graph.is_stationary else model.horizon):
        nonterminal_mask = ~model.mdp.get_layer(h).arrivals.terminated
        if nonterminal_mask.any():
            untried_by_step.append((latent_graph.get_tried_fractions(h)[nonterminal_mask] < 0.5).mean())
    untried_fraction = float(untried_by_step[-1] if latent_graph.is_stationary else np.mean(untried_by_step))
    detail = "of the actions in the states that the model knows have been tried."
    return Finding(
        "Coverage",
        "good" if untried_fraction <= MAX_UNTRIED_FRACTION else "bad",
        f"{np.floor(1000 * (1 - untried_fraction)) / 10:g}%",
        detail,
    )


def assess_likelihood(model: Model) -> Finding:
    if not (scores := [progress.likelihood for progress in model.summary.history[1:][-LIKELIHOOD_WINDOW:]]):
        return Finding("Held-out likelihood", "unknown", "not recorded", "It takes two rounds of exploration.")
    score = float(np.mean(scores))
    value = f"{score:z.3f} nats"
    if abs(score) <= MIN_LIKELIHOOD:
        detail = "No evidence: the model has learned nothing, there is nothing to learn, or the rounds were too small."
        return Finding("Held-out likelihood", "unknown", value, detail)
    detail = (
        f"In the last rounds the model predicted {'better' if score > 0 else 'worse'} than one that ignores its input."
    )
    return Finding("Held-out likelihood", "good" if score > 0 else "bad", value, detail)


def _get_margin_of_error(evaluation: Evaluation) -> float:
    return evaluation.confidence_interval[1] - evaluation.mean_return


def assess_prediction(evaluation: Evaluation, is_model_refuted: bool = False) -> Finding:
    """The interval of a refuted model holds every return, so only its point prediction is compared."""
    predicted, achieved = evaluation.predicted_return, evaluation.mean_return
    value = f"{predicted:.4g} predicted"
    if len(evaluation.returns) < 2 or not np.isfinite(predicted):
        return Finding("Prediction", "unknown", value, f"It cannot be judged against the {achieved:.4g} achieved.")
    max_error = _get_margin_of_error(evaluation) + PREDICTION_TOLERANCE * max(abs(predicted), abs(achieved)) + 1e-6
    interval, (low, high) = evaluation.predicted_interval, evaluation.confidence_interval
    is_overlapping = interval is not None and interval[0] <= high and low <= interval[1]
    if abs(predicted - achieved) <= max_error or (is_overlapping and not is_model_refuted):
        return Finding("Prediction", "good", value, f"{describe_interval(interval)}The env bears the model out.")
    detail = (
        f"The plan earns {abs(predicted - achieved):.3g} {'less' if achieved < predicted else 'more'} than predicted."
    )
    return Finding("Prediction", "bad", value, describe_interval(interval) + detail)


def assess_return(evaluation: Evaluation, baseline: Evaluation | None) -> Finding:
    value = f"{evaluation.mean_return:.4g} achieved"
    if baseline is None:
        return Finding("Return", "unknown", value, "Random actions were not run for comparison.")
    margin = np.hypot(_get_margin_of_error(evaluation), _get_margin_of_error(baseline))
    baseline_text = f"random actions, which earn {baseline.mean_return:.3g}."
    if not np.isfinite(margin):
        return Finding("Return", "unknown", value, f"One episode is too few to compare it with {baseline_text}")
    if evaluation.mean_return - baseline.mean_return > margin:
        return Finding("Return", "good", value, f"Better than {baseline_text}")
    return Finding("Return", "bad", value, f"Not clearly better than {baseline_text}")


def summarize_findings(findings: list[Finding]) -> tuple[Status, str]:
    if failed_topics := [finding.topic.lower() for finding in findings if finding.status == "bad"]:
        return "bad", f"This run shows trouble in: {', '.join(failed_topics)}."
    if unknown_topics := [finding.topic.lower() for finding in findings if finding.status == "unknown"]:
        return "unknown", f"No sign of trouble, but no evidence on: {', '.join(unknown_topics)}."
    return "good", "This run passes all four checks."
