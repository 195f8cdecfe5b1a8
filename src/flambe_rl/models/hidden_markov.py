"""The transition counts between hidden states that are decoded with errors, and observations that represent them.

A decoding error looks like a jump between states. In a model it would recur at every step of a plan, although the
real error leaves the state unchanged. Both functions here keep such jumps out of the model.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from flambe_rl.array_types import Array, Float, Int
from flambe_rl.data.table import Batch
from flambe_rl.models.base import Outcomes, resample_systematic
from flambe_rl.models.latent import SUPPORT_POINTS_PER_LATENT


@dataclass(frozen=True)
class HiddenMarkovConfig:
    max_em_iterations: int = 60  # a count that decoding errors explain decays geometrically
    count_tolerance: float = 0.02  # EM stops once no expected count changes by more
    min_support_nats: float = 3.0  # the likelihood that a state must add to an action's rows to count as tried
    min_confidence: float = 0.999  # the posterior of a representative observation; about 1% leaks in 100 steps
    total_point_count: int = 4096  # next observations of all latents together; a backup is linear in it
    max_points_per_latent: int = 512  # a backup's error is then about 1/23 of their spread


HIDDEN_MARKOV_CONFIG = HiddenMarkovConfig()


def estimate_counts(sources: Float[Array, "n k"], targets: Float[Array, "n d"]) -> Float[Array, "k d"]:
    """Return the expected counts of (state, outcome) for one action, from each row's likelihoods of both.

    This is variational EM under a sparse Dirichlet prior, so a cell that decoding errors can explain goes to zero.
    All counts of a state are exactly zero if other states explain the rows about as well.
    """
    from scipy.special import digamma

    config, sources, targets = HIDDEN_MARKOV_CONFIG, sources.astype(np.float64), targets.astype(np.float64)
    weights = counts = np.ones((sources.shape[1], targets.shape[1]))
    for _ in range(config.max_em_iterations):
        likelihoods = np.einsum("nd,nd->n", sources @ weights, targets)
        previous_counts, counts = counts, weights * ((sources / likelihoods[:, None]).T @ targets)
        if np.abs(counts - previous_counts).max() < config.count_tolerance:
            break
        weights = np.exp(digamma(counts + 1e-12)) + 1e-12
    joint = sources * (targets @ weights.T)
    posteriors = joint / joint.sum(1, keepdims=True)
    removal_losses = -np.log1p(-np.minimum(posteriors, 1 - 1e-12)).sum(0) - posteriors.sum(0)
    return counts * (removal_losses > config.min_support_nats)[:, None]


def select_outcomes(data: Batch, posteriors: Float[Array, "n d"], components: Int[Array, "n"]) -> Outcomes:
    """Represent each latent by the x' that decode to it with confidence, or else by its more confident half.

    The sample is stratified by `components`, so that they keep their proportions within a latent.
    """
    config, order, rows = HIDDEN_MARKOV_CONFIG, np.argsort(components, kind="stable"), []
    point_count = max(config.total_point_count // posteriors.shape[1], SUPPORT_POINTS_PER_LATENT)
    point_count = min(point_count, config.max_points_per_latent, len(data))
    for latent_posteriors in posteriors.T:
        weights, ascending = latent_posteriors[order], np.sort(latent_posteriors)
        min_confidence = min(ascending[resample_systematic(ascending, 1)[0]], config.min_confidence)
        rows.append(order[resample_systematic(weights * (weights >= min_confidence), point_count)])
    used_rows, indices = np.unique(rows, return_inverse=True)
    used, weights = data[used_rows], np.full((len(rows), point_count), 1 / point_count, np.float32)
    return Outcomes.from_rows(used.x_next, used.terminated, indices.reshape(weights.shape), weights)
