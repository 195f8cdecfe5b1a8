"""PCID (Du et al. 2019): states are clusters of the backward probabilities P(s, a|x').

Departures from the paper:

- One batch of episodes serves the regression, the clustering and the counts.
- The regression has a ridge, and the number of clusters comes from the data, so no margin has to be given.
- Clusters are initialized by Ward's method, which keeps small ones, and merged if the counts cannot tell them apart.
- Ample data get surplus clusters. These can split states that are not separable, by the regression's sampling error.
- The paper has one start state. Here the first observations, which have no past, are clustered by their future.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Unpack

import numpy as np

from flambe_rl.array_types import Array, Float, Int, Num
from flambe_rl.baselines.base import Learned, Options, open_trial
from flambe_rl.baselines.levels import explore_by_level, harden_encoder
from flambe_rl.data.table import Batch
from flambe_rl.models.base import Context
from flambe_rl.models.clustering import VIEW_WIDTH, cut_ward_tree
from flambe_rl.models.gaussian import Gaussian
from flambe_rl.models.latent import MAX_STATES, LatentDynamics, build_latent_dynamics
from flambe_rl.networks.encoder import Encoder
from flambe_rl.numerics.arrays import center_rows, encode_one_hot, label_groups, normalize_rows
from flambe_rl.numerics.covariance import compute_principal_axes
from flambe_rl.numerics.dirichlet_evidence import compute_log_evidence
from flambe_rl.simulation.opening import EnvLike
from flambe_rl.validation import validate_integer


@dataclass(frozen=True)
class PcidConfig:
    """The tuning constants of `pcid`."""

    max_decoder_rows: int = 4096  # bounds the cost of the regression; the counts use all rows
    ridges: tuple[float, ...] = (1e-3, 0.03, 0.3, 3.0)  # relative to the mean variance of an axis of x'
    min_cluster_rows: int = 25  # for each action; with this many, a surplus cluster does not bias the counts
    kmeans_iteration_count: int = 3  # they only refine Ward's clusters


PCID_CONFIG = PcidConfig()


def pcid(env: EnvLike, *, states: int | None = None, **options: Unpack[Options]) -> Learned:
    """Explore level by level without the reward, then plan for it.

    It assumes a block MDP in which no two states of a level are reached from the same mix of states and actions.

    Args:
        states: The clusters at each level. By default the data decide.

    `options` are those of `Options`. Returns the policy with the episodes and steps that it took.
    """
    states = None if states is None else validate_integer("states", states, 1, MAX_STATES)

    def fit_abstraction(batch: Batch, context: Context) -> LatentDynamics:
        sample, previous_dynamics = batch[: PCID_CONFIG.max_decoder_rows], context.previous_step
        f = (
            previous_dynamics.q
            if isinstance(previous_dynamics, LatentDynamics)
            else _fit_first_decoder(sample, context)
        )
        min_states = min(len(batch) // (PCID_CONFIG.min_cluster_rows * batch.num_actions), MAX_STATES)
        q = fit_decoder(
            sample.x_next, label_groups(f.compute_logits(sample.x).argmax(1), sample.action), states, min_states
        )
        return build_latent_dynamics(f, q, batch, len(sample), None)

    with open_trial(env, **options) as trial:
        return explore_by_level(trial, fit_abstraction)


def fit_decoder(x: Num[Array, "n D"], pair: Int[Array, "n"], states: int | None = None, min_states: int = 2) -> Encoder:
    """Regress the one-hot `pair` on x, and map x to the nearest cluster of the predictions.

    There are `states` clusters if that is given, else as many as predict `pair` best, from `min_states` on.
    """
    rows, center = center_rows(x)
    weight = _fit_ridge(rows, encode_one_hot(pair, pair.max() + 1))
    weight = weight @ compute_principal_axes(rows @ weight)[1][:, :VIEW_WIDTH]
    projection = rows @ weight

    def compute_evidence(labels: Int[Array, "n"]) -> float:
        counts = encode_one_hot(pair, pair.max() + 1).T @ encode_one_hot(labels, labels.max() + 1)
        return compute_log_evidence(counts[:, None].astype(np.float64))

    cuts = cut_ward_tree(projection, states or max(min_states, 2)) if states != 1 else []
    labels = np.zeros(len(x), int)
    if cuts:
        labels = cuts[0].labels if states else max(cuts, key=lambda cut: compute_evidence(cut.labels)).components
    for _ in range(PCID_CONFIG.kmeans_iteration_count):
        means = normalize_rows(encode_one_hot(label_groups(labels), len(np.unique(labels))).T) @ projection
        encoder = _build_nearest_encoder(center, weight, means)
        labels = encoder.compute_logits(x).argmax(1)
    return encoder


def _fit_ridge(x: Float[Array, "n D"], target: Float[Array, "n k"]) -> Float[Array, "D k"]:
    """Ridge regression on centered x, with the ridge that predicts each row best from the others."""
    values, axes = compute_principal_axes(x)
    scores, target = x @ axes, target - target.mean(0)
    moments = scores.T @ target

    def compute_leave_one_out_error(inverse: Float[Array, "r"]) -> float:
        leverage = np.minimum(scores**2 @ inverse + 1 / len(x), 0.999)
        return float((((target - (scores * inverse) @ moments) / (1 - leverage[:, None])) ** 2).sum())

    inverses = (1 / (len(x) * (values + ridge * values.mean()) + 1e-20) for ridge in PCID_CONFIG.ridges)
    return (axes * min(inverses, key=compute_leave_one_out_error)) @ moments


def _build_nearest_encoder(
    center: Float[Array, "D"], weight: Float[Array, "D r"], means: Float[Array, "k r"]
) -> Encoder:
    """Picks the mean that is nearest to (x - center) @ weight."""
    squares = (means**2).sum(1)
    scale = 1e-2 * squares.max() + 1e-20
    return harden_encoder(Encoder.from_linear(center, weight @ means.T / scale, -squares / 2 / scale))


def _fit_first_decoder(batch: Batch, context: Context) -> Encoder:
    """One state for each first observation if they are few, else the library's clustering."""
    distinct = np.unique(batch.source_index)
    if len(distinct) > min(MAX_STATES, len(batch) / batch.num_actions):
        return harden_encoder(Gaussian().fit(batch, context).f)
    rows, center = center_rows(batch.observations[distinct])
    axes = compute_principal_axes(rows)[1]
    return _build_nearest_encoder(center, axes, rows @ axes)
