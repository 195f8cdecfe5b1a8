"""Tables of transitions between labeled states, pooled over steps and by step, scored on rows that they exclude."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from flambe_rl.array_types import Array, Float
from flambe_rl.data.table import Batch
from flambe_rl.learning.coverage import list_shared_codes
from flambe_rl.models.base import TransitionModel
from flambe_rl.models.scoring import BASELINE_MIXTURE_WEIGHT
from flambe_rl.numerics.arrays import count_group_members, iterate_blocks, label_groups, rank_within_groups
from flambe_rl.numerics.sparse import argmax_rows

MIN_LOG_EVIDENCE = 9.0  # nats; if the step is irrelevant, a gain of t nats has a probability of about exp(-t)
PRIOR_WEIGHTS = (1, 10, 100)  # of the pooled table in a step's own table, in rows: for large and for small differences


def label_transitions(model: TransitionModel, batch: Batch) -> Batch:
    """`batch` with the model's likeliest state of x as `source_index`, and its latent of x' as `target_index`."""
    labels, state_code = [], list_shared_codes(model, batch.observations)[-1]
    for code, indices in ((state_code, batch.source_index), (model.compute_posterior, batch.target_index)):
        distinct_indices, inverse = np.unique(indices, return_inverse=True)
        blocks = iterate_blocks(len(distinct_indices), batch.observations.shape[1])
        codes = (code(batch.observations[distinct_indices[block]]) for block in blocks)
        labels.append(np.concatenate(list(map(argmax_rows, codes)))[inverse])
    return replace(batch, source_index=labels[0], target_index=labels[1])


def compute_step_gains(batch: Batch) -> Float[Array, "priors H"]:
    """For each of `PRIOR_WEIGHTS`, the log-likelihood that each step gains by a table of its own.

    The pooled table predicts a row from all others with its (x, a). The step's table is shrunk to the pooled one, and
    predicts a row from the earlier rows of that step, so the order of the rows must not depend on their outcomes.
    """
    step_count = batch.step.max(initial=0) + 1
    batch = batch[np.bincount(batch.source_index)[batch.source_index] > 1]
    pair = label_groups(batch.source_index, batch.action)
    outcome = label_groups(pair, batch.target_index, batch.terminated)
    pair_counts, outcome_counts = (np.bincount(labels)[labels] - 1 for labels in (pair, outcome))
    step_pair_counts, step_outcome_counts = (
        rank_within_groups(labels * step_count + batch.step) for labels in (pair, outcome)
    )
    rows = outcome_counts > 0
    prior_weights = np.array(PRIOR_WEIGHTS)[:, None]
    step_ratio = step_outcome_counts[rows] * pair_counts[rows] / outcome_counts[rows]
    gains = np.log((step_ratio + prior_weights) / (step_pair_counts[rows] + prior_weights))
    return np.stack([np.bincount(batch.step[rows], row_gains, step_count) for row_gains in gains])


def is_step_informative(step_gains: Float[Array, "priors H"]) -> bool:
    """Whether tables by step beat the pooled table, at all steps together or at the best single one."""
    best_step_gain = step_gains.max() - np.log(max(step_gains.any(0).sum(), 1))
    return bool(max(step_gains.sum(1).max(), best_step_gain) > MIN_LOG_EVIDENCE)


def depends_on_step(batch: Batch) -> bool:
    """Whether the step helps to predict the outcomes of recurring (x, a)."""
    return is_step_informative(compute_step_gains(batch))


def score_transfer(batch: Batch) -> Float[Array, "n"]:
    """The score of each row under the table of all other steps, over the frequency of its outcome at its own step.

    It is positive only if sharing a model helps: it is 0 where states reveal the step, or predict nothing.
    """
    pair, outcome = label_groups(batch.source_index, batch.action), label_groups(batch.target_index, batch.terminated)
    pair_counts = count_group_members(pair) - count_group_members(pair, batch.step)
    outcome_counts = count_group_members(pair, outcome) - count_group_members(pair, outcome, batch.step)
    baseline = count_group_members(outcome, batch.step) / count_group_members(batch.step)
    ratio = np.where(pair_counts > 0, outcome_counts / np.maximum(pair_counts, 1) / baseline, 1)
    return np.log(BASELINE_MIXTURE_WEIGHT + (1 - BASELINE_MIXTURE_WEIGHT) * ratio)
