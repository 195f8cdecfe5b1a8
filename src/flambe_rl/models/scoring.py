"""The held-out score on which all function classes are compared."""

from __future__ import annotations

from typing import Any

import numpy as np

from flambe_rl.array_types import Array, Float, Int
from flambe_rl.numerics.arrays import encode_one_hot, label_groups, normalize_rows
from flambe_rl.numerics.sparse import Matrix, SparseArray, flatten_distinct, to_matrix

BASELINE_MIXTURE_WEIGHT = 0.01  # the baseline's weight in every prediction, which bounds the loss of one outlier
MIN_POOL_SIZE = 8  # rows; no score exceeds the log of its pool's size, so in smaller pools all good models tie


def compute_contrastive_scores(
    features: Float[Matrix, "n d"], emissions: Float[Matrix, "n d"], untried: Float[Array, "n"], step: Int[Array, "n"]
) -> Float[Array, "n"]:
    """For each transition, log ρ(x, a, x') - log mean_j ρ(x, a, x'_j), where ρ = T(x'|x, a) / p(x').

    That is the likelihood of picking the true x' out of a pool, over picking at random. The pool holds the
    transitions of the same step only, or a model would earn its score by predicting the clock.
    """
    rows, step = np.arange(len(step)), _assign_pools(step)
    pool_weights = normalize_rows(encode_one_hot(step, step.max() + 1).T).T
    (phi, pair), mu = flatten_distinct(features), to_matrix(emissions)
    if isinstance(phi, np.ndarray):
        joint, pair_weights = (phi * mu).sum(1), pool_weights
    else:  # no row of phi is repeated, and only the latents that emit some x' of these rows matter
        from scipy.sparse import csr_array

        mu = csr_array(mu)
        latents = np.unique(mu.indices)
        phi, mu = phi[:, latents], mu[:, latents]
        joint, pair_weights = _dot_rows(phi, pair, mu), SparseArray.from_labels(pair, phi.shape[0]).csr.T @ pool_weights
    marginal = (mu @ (phi.T @ pair_weights))[rows, step]
    has_mass = marginal > 1e-30  # where the model gives x' no mass at all, it makes no prediction: ρ = 1
    inverse_marginal = has_mass / np.where(has_mass, marginal, 1).astype(np.float64)
    ratio = np.maximum(joint * inverse_marginal, 0) + ~has_mass
    pool_ratio = (
        np.maximum(phi @ (mu.T @ (pool_weights * inverse_marginal[:, None])), 0)[pair, step]
        + (~has_mass @ pool_weights)[step]
    )
    baseline_weight = np.maximum(
        untried, BASELINE_MIXTURE_WEIGHT
    )  # nor does it predict the outcome of an untried action
    return np.log(baseline_weight + (1 - baseline_weight) * ratio / np.maximum(pool_ratio, 1e-30))


def _assign_pools(step: Int[Array, "n"]) -> Int[Array, "n"]:
    """One pool for each step. Consecutive steps with fewer than `MIN_POOL_SIZE` rows share pools of about that size."""
    _, step_index, row_counts = np.unique(step, return_inverse=True, return_counts=True)
    offsets = np.append(0, np.minimum(row_counts, MIN_POOL_SIZE).cumsum()[:-1])
    is_large = row_counts >= MIN_POOL_SIZE
    return label_groups(offsets // MIN_POOL_SIZE, is_large)[step_index]


def _dot_rows(phi: Float[Any, "pairs d"], pair: Int[Array, "n"], mu: Float[Any, "n d"]) -> Float[Array, "n"]:
    """The inner product of `phi[pair[i]]` and `mu[i]` for SciPy matrices, by one lookup for each entry of `mu`."""
    phi.sum_duplicates()  # sorts the columns, which lets SciPy use binary search
    entries = mu.tocoo()
    values = phi[pair[entries.row], entries.col] if entries.nnz else 0
    return np.bincount(entries.row, values * entries.data, len(pair))
