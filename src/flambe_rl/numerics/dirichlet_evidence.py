"""Held-out likelihood of a table of counts N[s, a, z], and the merging of states and latents by it.

Each transition is predicted from the ones before it, by counting under a Dirichlet prior. The product of
these predictions does not depend on their order and has a closed form, so it costs no data. As everywhere,
the baseline is the prediction that ignores (s, a).
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from flambe_rl.array_types import Array, Float, Int

# The prior's weight is that of one sample in each (s, a), distributed like the marginal of the outcomes.
PRIOR_WEIGHTS = (1, 8, 64, 4096)  # those that `compute_log_bayes_factor` tries instead, from sparse to uniform rows


def _compute_latent_evidence(counts: Float[Array, "*b pairs"], total_count: float) -> Float[Array, "*b"]:
    """Each latent's term of the log evidence, given its counts in all pairs (s, a)."""
    from scipy.special import gammaln

    mass = counts.sum(-1, keepdims=True)
    prior = mass / total_count + 1e-12
    return (gammaln(counts + prior) - gammaln(prior)).sum(-1) - (mass * np.log(prior))[..., 0]


def _compute_state_evidence(counts: Float[Array, "*b K d"], prior: Float[Array, "d"]) -> Float[Array, "*b"]:
    """Each state's term of the log evidence."""
    from scipy.special import gammaln

    cell_evidence = gammaln(counts + prior) - gammaln(prior) - counts * np.log(prior)
    return (cell_evidence.sum(-1) - gammaln(counts.sum(-1) + 1)).sum(-1)


def _compute_prior(counts: Float[Array, "S K d"]) -> Float[Array, "d"]:
    return counts.sum((0, 1)) / counts.sum() + 1e-12


def compute_log_evidence(counts: Float[Array, "S K d"]) -> float:
    """In nats, over all the transitions."""
    return float(_compute_state_evidence(counts, _compute_prior(counts)).sum())


def compute_log_bayes_factor(contexts: Int[Array, "n"], outcomes: Int[Array, "n"]) -> float:
    """`compute_log_evidence` for a sparse table given as two columns of labels, under the best of `PRIOR_WEIGHTS`."""
    from scipy.special import gammaln

    marginal, weights = np.bincount(outcomes) / len(outcomes), np.array(PRIOR_WEIGHTS)[:, None]
    cells, counts = np.unique(contexts * len(marginal) + outcomes, return_counts=True)
    priors, totals = weights * marginal[cells % len(marginal)], np.unique(contexts, return_counts=True)[1]
    cell_terms = gammaln(counts + priors) - gammaln(priors) - counts * np.log(priors / weights)
    return float((cell_terms.sum(1) - (gammaln(totals + weights) - gammaln(weights)).sum(1)).max())


def merge_by_evidence(
    counts: Float[Array, "S K d"], rank: int | None
) -> tuple[Float[Array, "S S2"], Float[Array, "d d2"]]:
    """Merge the states, and the latents, that the dynamics do not distinguish. `rank` fixes d2 where possible.

    Returns the two 0/1 matrices that map old to new.
    """
    counts = counts.astype(np.float64)
    state_assignment, latent_assignment = np.eye(counts.shape[0]), np.eye(counts.shape[2])

    def merge_latents(min_size: int, max_size: float) -> None:
        nonlocal counts, latent_assignment
        columns = counts.reshape(-1, counts.shape[2]).T
        assignment = _merge_greedily(
            columns, partial(_compute_latent_evidence, total_count=counts.sum()), min_size, max_size
        )
        counts, latent_assignment = counts @ assignment, latent_assignment @ assignment

    while True:
        shape = counts.shape
        merge_latents(rank or 1, np.inf)
        assignment = _merge_greedily(counts, partial(_compute_state_evidence, prior=_compute_prior(counts)), 1, np.inf)
        counts, state_assignment = np.tensordot(assignment.T, counts, 1), state_assignment @ assignment
        if counts.shape == shape:
            break
    if rank:
        merge_latents(rank, rank)
    return state_assignment.astype(np.float32), latent_assignment.astype(np.float32)


def _merge_greedily(
    items: Array, compute_evidence: Callable[[Array], Array], min_size: int, max_size: float
) -> Float[Array, "k k2"]:
    """Sum pairs of `items`, best first, while the total evidence rises or more than `max_size` items remain."""
    items, size = items.copy(), len(items)
    item_evidence = compute_evidence(items)
    gains = np.full((size, size), -np.inf)
    labels = np.arange(size)
    for i in range(1, size):
        gains[i, :i] = compute_evidence(items[i] + items[:i]) - item_evidence[i] - item_evidence[:i]
    while size > min_size and (size > max_size or gains.max() > -1e-6):  # ties go to the simpler model
        kept_index, merged_index = divmod(int(gains.argmax()), len(items))
        items[kept_index] += items[merged_index]
        labels[labels == merged_index] = kept_index
        item_evidence[kept_index] = compute_evidence(items[kept_index])
        size -= 1
        gains[[kept_index, merged_index]] = gains[:, [kept_index, merged_index]] = -np.inf
        other_indices = np.unique(labels[labels != kept_index])
        gains[kept_index, other_indices] = (
            compute_evidence(items[kept_index] + items[other_indices])
            - item_evidence[kept_index]
            - item_evidence[other_indices]
        )
    return (labels[:, None] == np.unique(labels)).astype(np.float64)
