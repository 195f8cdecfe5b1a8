"""Fits the env's reward, once exploration is over, by comparing estimators on held-out episodes.

Tables over states compete first, on all transitions, and an exact one ends the comparison. Otherwise smooth
features compete with the best table on a sample, and a network gets what the winner leaves unexplained.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from flambe_rl.array_types import Array, Float, Int
from flambe_rl.data.splits import assign_folds
from flambe_rl.data.store import TransitionStore
from flambe_rl.data.table import Batch
from flambe_rl.models.base import Dynamics
from flambe_rl.models.mdp import LowRankMDP
from flambe_rl.numerics.arrays import rank_within_groups
from flambe_rl.rewards.bases import Basis, ComponentBasis, ConstantBasis, ObservationBasis, SmoothBasis
from flambe_rl.rewards.config import CONFIG
from flambe_rl.rewards.design import RegressionRows, predict_transitions
from flambe_rl.rewards.linear_search import select_linear_fit
from flambe_rl.rewards.network import fit_network
from flambe_rl.rewards.outliers import fit_outlier_terms
from flambe_rl.rewards.ridge import LAST_FOLD, RidgeFit, Targets, compute_z_score
from flambe_rl.rewards.terms import AdditiveReward, RewardTerm

NEGLIGIBLE_WEIGHT = 1e-9  # in standard deviations of the reward; a term with no larger weight is dropped


@dataclass(frozen=True, eq=False)
class _Sample:
    """Transitions with the standardized reward, the weight and the fold of each."""

    data: Batch
    reward: Float[Array, "n"]
    weight: Float[Array, "n"]
    fold: Int[Array, "n"]

    def select_rows(self, row_index: Int[Array, "k"]) -> _Sample:
        return _Sample(self.data[row_index], self.reward[row_index], self.weight[row_index], self.fold[row_index])


def fit_reward(store: TransitionStore, mdp: LowRankMDP) -> AdditiveReward:
    """Return the simplest model of the rewards in `store` that no other clearly beats on held-out episodes."""
    data, reward = _select_transitions(store, mdp)
    if not all(isinstance(dynamics, Dynamics) for dynamics in mdp.steps) or reward.min() == reward.max():
        return fit_reward_table(store, mdp)
    center, span = reward.mean(), np.ptp(reward)
    unit = span * ((reward - center) / span).std()
    terms, shaping = _select_terms(data, (reward - center) / unit, mdp)

    bias, kept_terms = np.full(data.num_actions, center), []
    for term in terms:
        if term.basis == ConstantBasis() and term.role == "source":
            bias += unit * term.weights[0]
        elif np.abs(term.weights).max(initial=0) > NEGLIGIBLE_WEIGHT:
            kept_terms.append(replace(term, weights=unit * term.weights.astype(float)))
    unshaped = reward - unit * shaping
    return AdditiveReward(bias, kept_terms, (float(unshaped.min()), float(unshaped.max())))


def fit_reward_table(store: TransitionStore, mdp: LowRankMDP) -> AdditiveReward:
    """Return the mean reward of each state and action, with no comparison, for learners that refit it often."""
    data, reward = _select_transitions(store, mdp)
    low, high = float(reward.min()), float(reward.max())
    if low == high:
        return AdditiveReward(np.full(data.num_actions, low), [], (low, high))
    basis = ComponentBasis(0 if mdp.is_stationary else None)
    rows = RegressionRows.encode_transitions(data, data.step, [basis], mdp.steps, sources_only=True)
    term = rows.create_term("source", basis, by_action=True)
    design = rows.build_design(term)
    count = design.sum(0)
    weights = (design.T @ reward / np.where(count > 0, count, 1)).reshape(term.weights.shape)
    return AdditiveReward(np.zeros(data.num_actions), [replace(term, weights=weights)], (low, high))


def _select_transitions(store: TransitionStore, mdp: LowRankMDP) -> tuple[Batch, Float[Array, "n"]]:
    """Rows beyond the horizon count as one more step, so they inform the others only if their rewards agree."""
    row_index = np.arange(len(store)) if mdp.is_stationary else store.find_rows(range(mdp.horizon))
    return store.get_batch(row_index), store["reward"][row_index]


def _is_continuous(data: Batch, mdp: LowRankMDP) -> bool:
    """Whether the states are merely cells of a continuous space. Those of one step then have too few transitions."""
    return mdp.get_dynamics(0).embed_observations(data[:1].x) is not None


def _list_partitions(data: Batch, mdp: LowRankMDP) -> list[Basis]:
    """Return the states of the step that has the most, the observations if they recur, and each step's own states."""
    own_basis, steps = ComponentBasis(None), range(1 if mdp.is_stationary else mdp.horizon)
    state_counts = [own_basis.encode_sources(mdp.steps, step, data[:1].x).shape[1] for step in steps]
    bases: list[Basis] = [ComponentBasis(int(np.argmax(state_counts)))]
    observation_index = np.flatnonzero(np.bincount(np.concatenate([data.source_index, data.target_index])))
    if max(state_counts) < len(observation_index) <= len(data) / 2:
        bases.append(ObservationBasis(data.observations[observation_index]))
    return bases if mdp.is_stationary or _is_continuous(data, mdp) else [*bases, own_basis]


def _select_terms(data: Batch, reward: Float[Array, "n"], mdp: LowRankMDP) -> tuple[list[RewardTerm], Array]:
    """Return the terms for the standardized `reward`, and the sum of their potentials in each transition."""
    bases, fold = _list_partitions(data, mdp), assign_folds(data)
    rows = RegressionRows.encode_transitions(data, fold, bases, mdp.steps)
    own_basis = bases[-1] if bases[-1].depends_on_step else bases[0]

    def create_targets(weight: Float[Array, "n"]) -> Targets:
        return Targets(*rows.merge_duplicates(weight), reward, weight)

    targets = create_targets(rows.compute_confidence(own_basis, CONFIG.decoding_error))
    tables = select_linear_fit(targets, bases)
    if not tables.is_exact and _get_potentials(tables.get_terms()):
        weight = rows.compute_confidence(own_basis, CONFIG.potential_decoding_error)
        if np.abs(weight - targets.weight).mean() > CONFIG.decoding_error:
            targets = create_targets(weight)
            tables = select_linear_fit(targets, bases)
    dense_terms = []
    if not tables.is_exact:
        residual = reward - rows.predict_rewards(tables.get_terms())
        dense_terms = _fit_dense_terms(_Sample(data, reward, targets.weight, fold), tables, residual, mdp)
    if dense_terms:
        targets = replace(targets, reward=reward - predict_transitions(dense_terms, data, mdp.steps))
        tables = select_linear_fit(targets, bases)
    terms = tables.get_terms()
    if not tables.is_exact:
        residual = (targets.reward - rows.predict_rewards(terms)) * np.minimum(targets.weight, 1)
        terms += fit_outlier_terms(rows, bases, residual)
    shaping = rows.predict_rewards(_get_potentials(terms))
    return terms + dense_terms, shaping + predict_transitions(_get_potentials(dense_terms), data, mdp.steps)


def _get_potentials(terms: list[RewardTerm]) -> list[RewardTerm]:
    return [term for term in terms if term.role == "potential"]


def _fit_dense_terms(
    transitions: _Sample, tables: RidgeFit, table_residual: Float[Array, "n"], mdp: LowRankMDP
) -> list[RewardTerm]:
    """Return the smooth terms if they beat `tables`, and a network if it improves on the better of the two."""
    data, rng = transitions.data, np.random.default_rng(0)
    width, order = data.observations.shape[1], rng.permutation(len(data))
    max_rows = min(CONFIG.network_rows, CONFIG.max_sample_size // width + 1)
    # Terminal transitions are rare and have terms of their own, so they get up to half of the smooth fit's sample.
    balanced_order = order[np.argsort(rank_within_groups(data.terminated[order]), kind="stable")][:max_rows]

    def fit_smooth_terms(row_count: int, feature_counts: tuple[int, ...], step_terms: bool) -> list[RewardTerm]:
        sample = transitions.select_rows(balanced_order[:row_count])
        counts = feature_counts if width <= CONFIG.max_random_feature_width else (0,)
        bases = [SmoothBasis.sample_features(sample.data.x, count, rng) for count in counts]
        rows = RegressionRows.encode_transitions(sample.data, sample.fold, bases, mdp.steps)
        fit = select_linear_fit(
            Targets(rows, np.arange(len(rows.step)), sample.reward, sample.weight), bases, step_terms
        )
        is_better = compute_z_score(fit.errors, tables.errors[balanced_order[:row_count]]) > CONFIG.min_z_score
        return fit.get_terms() if is_better else []

    # The pilot fit is too coarse to show that the cells of a continuous space can be beaten.
    is_promising = _is_continuous(data, mdp) or fit_smooth_terms(
        CONFIG.pilot_rows, (CONFIG.pilot_features,), step_terms=False
    )
    terms = fit_smooth_terms(CONFIG.smooth_rows, (0, CONFIG.smooth_features), step_terms=True) if is_promising else []
    sample, residual = transitions.select_rows(order[:max_rows]), table_residual[order[:max_rows]]
    if terms:
        residual = sample.reward - predict_transitions(terms, sample.data, mdp.steps)
    return terms + fit_network(sample.data, residual, sample.weight, sample.fold == LAST_FOLD, mdp.horizon)
