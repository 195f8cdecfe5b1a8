"""Whether the data are too few for the model's states, or leave reachable states unexplored."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flambe_rl.array_types import Array, Float, Num
from flambe_rl.data.table import TransitionLog
from flambe_rl.diagnostics.residuals import group_rows_by_model, is_smooth, label_steps, limit_row_count, map_distinct
from flambe_rl.models.base import Dynamics
from flambe_rl.models.mdp import LowRankMDP
from flambe_rl.numerics.arrays import label_groups
from flambe_rl.numerics.sparse import Matrix, argmax_rows, multiply_matrix, to_matrix
from flambe_rl.planning.backup import solve_backward

MAX_COUNTED_ROWS = 200_000  # bounds the time; the counts of a larger log are scaled up from a sample
MAX_COUNTED_ELEMENTS = 2**25  # the same bound, for wide observations
MAX_FRONTIER_STEPS = 16  # whose reachability is solved, with one column for each


@dataclass(frozen=True)
class CoverageConfig:
    """The tuning constants of `find_frontier`."""

    max_untried_fraction: float = 0.01  # of a step's actions; the last few may stay untried for long
    max_tolerated_fraction: float = 0.1  # the same for a log, and for a model that predicts them from nearby states
    # A latent is unexplored if its rows for each action are fewer than this fraction of `min_sample_count`.
    min_explored_fraction: float = 0.75
    min_logged_fraction: float = 0.25  # lower, since a log may put its rows on a few actions


COVERAGE_CONFIG = CoverageConfig()


class PairCounts(NamedTuple):
    """Statistics of the counts of (state, action) pairs, per transition."""

    pair_fraction: float  # distinct pairs per transition
    singleton_fraction: float  # transitions whose pair occurs once: Good-Turing's probability of a new pair


class Frontier(NamedTuple):
    """Where the model has no data."""

    step: int | None  # None if the model is stationary
    probability: float  # with which the best policy for it gets there
    fraction: float  # of the actions in the model's states there that are unexplored


def sample_counted_rows(log: TransitionLog, rng: np.random.Generator) -> tuple[TransitionLog, float]:
    """A bounded sample of `log`, and the number of rows that each of its rows represents."""
    row_count = limit_row_count(log, MAX_COUNTED_ROWS, MAX_COUNTED_ELEMENTS)
    if len(log) <= row_count:
        return log, 1.0
    return log[np.sort(rng.choice(len(log), row_count, replace=False))], len(log) / row_count


def count_pairs(rows: TransitionLog, row_weight: float, mdp: LowRankMDP) -> PairCounts | None:
    """Count the pairs of the model's likeliest state and the action, for each model. None if all are smooth."""
    group_counts = []
    for step, group in group_rows_by_model(mdp, rows.step).items():
        if is_smooth(mdp.steps[step], rows):
            continue
        state = argmax_rows(map_distinct(mdp.steps[step].states, rows.observations, rows.source_index[group]))
        group_counts.append(np.unique(state * rows.codec.num_actions + rows.action[group], return_counts=True)[1])
    if not group_counts:
        return None
    counts = np.concatenate(group_counts)
    total = counts.sum() * row_weight
    return PairCounts(float(len(counts) / total), float((counts == 1).sum() / total))


def find_frontier(rows: TransitionLog, row_weight: float, mdp: LowRankMDP, is_log: bool) -> Frontier | None:
    """The unexplored part of the model that is easiest to reach, if there is one.

    Exploration should have tried every action. A log need not: there, only a state without any data is unexplored.
    """
    if not all(isinstance(model, Dynamics) for model in mdp.steps):
        return None
    groups, step_labels = group_rows_by_model(mdp, rows.step), label_steps(mdp)
    # Steps that have the same model, and follow the same model, begin with the same observations.
    layer = label_groups(np.append(0, step_labels[:-1] + 1), step_labels)
    unexplored: dict[int, Float[Array, "m K"]] = {}  # by layer, on the observations that it can begin with
    steps = []
    for step in np.sort(np.unique(layer, return_index=True)[1]).tolist():
        mask = _mark_unexplored(rows[groups.get(step_labels[step], np.zeros(0, int))], row_weight, mdp, step, is_log)
        if mask.any():
            unexplored[layer[step]] = mask
            steps.append(step)
        if len(steps) == MAX_FRONTIER_STEPS:
            break
    if not steps:
        return None

    def compute_q_values(step: int, x: Num[Array, "m D"], phi: Matrix, future: Array) -> Float[Array, "m K C"]:
        future = future * (1 - mdp.get_dynamics(step).untried(x)[..., None]) if is_log else future
        if layer[step] in unexplored:
            column = list(unexplored).index(layer[step])
            future[..., column] = np.maximum(future[..., column], unexplored[layer[step]])
        return future

    probabilities = solve_backward(mdp, compute_q_values, len(steps)).value
    step = steps[int(probabilities.round(2).argmax())]
    is_nonterminal = ~mdp.get_layer(step).arrivals.terminated
    fraction = float(unexplored[layer[step]][is_nonterminal].mean())
    return Frontier(None if mdp.is_stationary else step, min(float(probabilities.max()), 1.0), fraction)


def _mark_unexplored(
    rows: TransitionLog, row_weight: float, mdp: LowRankMDP, step: int, is_log: bool
) -> Float[Array, "m K"]:
    """For the observations that `step` can begin with, the probability that each action there is unexplored."""
    config, model = COVERAGE_CONFIG, mdp.get_dynamics(step)
    arrivals = mdp.get_dynamics(step - 1).outcomes if step else mdp.start
    is_nonterminal = ~arrivals.terminated[:, None]
    untried = (model.untried(arrivals.x) > 0.5) & is_nonterminal
    if is_log:
        untried &= untried.all(1, keepdims=True)
    max_fraction = config.max_tolerated_fraction if is_log or is_smooth(model, rows) else config.max_untried_fraction
    mask = untried * float(untried.sum() > max_fraction * is_nonterminal.sum() * untried.shape[1])
    if step and len(rows) and not model.has_exact_states:
        # The previous step can know of a latent whose few rows this step's own states have absorbed.
        compute_posterior = mdp.steps[step - 1].compute_posterior
        counts = abs(to_matrix(map_distinct(compute_posterior, rows.observations, rows.source_index))).sum(0)
        min_fraction = config.min_logged_fraction if is_log else config.min_explored_fraction
        is_rare = counts * row_weight < min_fraction * model.min_sample_count * untried.shape[1]
        rare_probability = np.abs(multiply_matrix(compute_posterior(arrivals.x), is_rare[:, None].astype(np.float32)))
        mask = np.maximum(mask, (rare_probability > 0.5) & is_nonterminal)
    return mask
