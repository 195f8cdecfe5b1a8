"""The diagnostics of a model: which measurements raise one, and what it tells the user."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from flambe_rl.data.table import TransitionLog
from flambe_rl.diagnostics.coverage import count_pairs, find_frontier, sample_counted_rows
from flambe_rl.diagnostics.predictors import measure_predictability
from flambe_rl.diagnostics.residuals import (
    OUTCOME_NAMES,
    STATE_COLUMNS,
    ResidualSample,
    compute_residuals,
    is_smooth,
    label_steps,
)
from flambe_rl.diagnostics.witness import Dependence
from flambe_rl.models.mdp import LowRankMDP
from flambe_rl.planning.objectives import Reward
from flambe_rl.storage.schema import stored

NON_MARKOV, MODEL_MISFIT, LOW_COVERAGE = "non_markov", "model_misfit", "low_coverage"


@dataclass(frozen=True)
class DiagnosticsConfig:
    """The effects that raise a diagnostic. A fraction is of the variance of a reward, or of a function of the state."""

    max_past_fraction: float = 0.005  # the past also helps to decode a noisy state, but by less than this
    max_smooth_past_fraction: float = 0.015  # for a smooth model, whose errors the past predicts as a proxy of x
    misfit_leakage: float = 0.1  # the fraction of a misfit that the past may explain too, as a proxy of the present
    max_present_fraction: float = 0.05  # interpolation and soft decoding leave systematic errors below this
    max_logged_sampling_fraction: float = 0.04  # about 25 transitions for each state and action, if outcomes are noisy
    max_explored_sampling_fraction: float = 0.1  # higher, since exploration spends few rows where it is certain
    min_frontier_probability: float = 0.25  # a rarer state says nothing about the budget


DIAGNOSTICS_CONFIG = DiagnosticsConfig()


@stored("Diagnostic", "code message")
@dataclass(frozen=True)
class Diagnostic:
    """A reason to distrust a model.

    Attributes:
        code: "non_markov", "model_misfit" or "low_coverage".
        message: What was found, with figures, and what to do about it.
    """

    code: str
    message: str

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


def diagnose_model(log: TransitionLog, mdp: LowRankMDP, reward: Reward, is_log: bool) -> tuple[Diagnostic, ...]:
    """Test `mdp` and `reward` against the transitions that they were fitted to, which were logged if `is_log`."""
    if not len(log):
        return ()
    config, rng = DIAGNOSTICS_CONFIG, np.random.default_rng(0)
    sample = compute_residuals(log, mdp, reward, rng)
    present, past = measure_predictability(sample, rng)
    diagnostics = []
    is_any_smooth = any(is_smooth(mdp.steps[step], log) for step in np.unique(label_steps(mdp)))
    max_past_fraction = config.max_smooth_past_fraction if is_any_smooth else config.max_past_fraction
    if past.severity > max_past_fraction + config.misfit_leakage * present.lower_bound:
        message = (
            f"The observation is not Markov: the earlier steps of an episode predict {_describe_effect(past, sample)}. "
            "A plan can earn much less than predicted. Add what is missing to the observation, such as velocities, "
            "the last action or an inventory, or stack recent observations with Gymnasium's FrameStackObservation."
        )
        diagnostics.append(Diagnostic(NON_MARKOV, message))
    # A hidden state that correlates with the step also looks like a misfit, though a weaker one.
    if present.severity > max(config.max_present_fraction, past.severity):
        message = (
            f"The model does not fit: the observation, action and step predict {_describe_effect(present, sample)}. "
            "A plan can earn much less than predicted. Leave `rank`, `classes` and `stationary` at their defaults, "
            "collect more data, or add a class that suits the env, such as Neural with an encoder."
        )
        diagnostics.append(Diagnostic(MODEL_MISFIT, message))
    if finding := _describe_low_coverage(log, mdp, sample, is_log, rng):
        advice = "Log more episodes, or explore from this model" if is_log else "Continue with a larger budget"
        diagnostics.append(Diagnostic(LOW_COVERAGE, f"{finding} A better policy may exist. {advice}."))
    return tuple(diagnostics)


def _describe_effect(dependence: Dependence, sample: ResidualSample) -> str:
    window = f" over {dependence.step_count} steps" if dependence.step_count > 1 else ""
    return (
        f"the model's error in the {OUTCOME_NAMES[dependence.column]}{window}, which accounts for "
        f"{dependence.explained_fraction:.0%} of its variance (at least {dependence.lower_bound:.0%}) in "
        f"{len(sample.rows):,} transitions"
    )


def _describe_low_coverage(
    log: TransitionLog, mdp: LowRankMDP, sample: ResidualSample, is_log: bool, rng: np.random.Generator
) -> str | None:
    config = DIAGNOSTICS_CONFIG
    rows, row_weight = sample_counted_rows(log, rng)
    frontier = find_frontier(rows, row_weight, mdp, is_log)
    if frontier and frontier.probability >= config.min_frontier_probability:
        finding = f"step {frontier.step} of {mdp.horizon} has states with too few transitions"
        if frontier.step is None:
            finding = f"{frontier.fraction:.0%} of the actions in the model's states have too few transitions"
        return (
            f"The data do not cover the reachable states: {finding}, and a policy reaches one with probability "
            f"{frontier.probability:.2f}."
        )
    # The mean of n outcomes has 1/n of their variance. A single outcome shows no noise, so it counts in full.
    pair_fraction, singleton_fraction = count_pairs(rows, row_weight, mdp) or (0, 0)
    noise_fraction = float(sample.residuals[:, STATE_COLUMNS].var(0).max())
    sampling_fraction = singleton_fraction + noise_fraction * (pair_fraction - singleton_fraction)
    if sampling_fraction > (config.max_logged_sampling_fraction if is_log else config.max_explored_sampling_fraction):
        return (
            f"The data are too few for the model's states: a state and action has {1 / pair_fraction:.1f} transitions "
            f"on average, and {singleton_fraction:.0%} of the {len(log):,} transitions are the only one of theirs."
        )
    return None
