"""The search for one set of states for x and x', in the transitions of many steps.

Two criteria have separate jobs. The density of the observations decides how many clusters a view (a linear projection)
shows, so noise that persists over time, which is predictable but has no clusters, yields no states. The evidence of the
transition counts decides among views, so distractor bits, which cluster but are not predictable, yield none either.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from flambe_rl.array_types import Array, Float, Int
from flambe_rl.data.table import Batch
from flambe_rl.models.clustering import iterate_scalings
from flambe_rl.models.latent import MAX_STATES, RARE_ROWS_PER_ACTION
from flambe_rl.networks.encoder import Encoder
from flambe_rl.numerics.arrays import center_rows, encode_one_hot, label_groups
from flambe_rl.numerics.covariance import compute_principal_axes, count_signal_axes
from flambe_rl.numerics.dirichlet_evidence import compute_log_bayes_factor, merge_by_evidence
from flambe_rl.numerics.gaussian_mixture import VARIANCE_FLOOR, GaussianMixture, MixtureEstimator, Whitening


@dataclass(frozen=True)
class StateSearchConfig:
    max_transition_count: int = 16_384  # for the evidence of a candidate and for the final means
    max_observation_values: int = 2**23  # transitions times coordinates, which bounds the memory for images
    sample_size: int = 2048  # observations to which the candidates are fitted
    tree_row_count: int = 400  # Ward's method is quadratic in it
    surplus_cluster_count: int = 16  # a view is cut into this many clusters more than twice the known components
    em_iteration_count: int = 6  # before and after the surplus clusters are merged
    max_round_count: int = 4  # of refined views; the search ends earlier once a round gains nothing
    evidence_tolerance: float = 0.01  # relative; mixtures with the same states differ by it, through borderline rows
    min_agreement: float = 0.95  # of the labels of two mixtures with the same states


STATE_SEARCH_CONFIG = StateSearchConfig()


class Candidate(NamedTuple):
    mixture: GaussianMixture
    state_labels: Int[Array, "k"]  # components that are alike both as sources and as outcomes are tied to one state
    evidence: float  # of the transition counts between the states

    def is_better_than(self, other: Candidate) -> bool:
        return self.evidence > other.evidence + STATE_SEARCH_CONFIG.evidence_tolerance * abs(other.evidence) + 1


def find_states(
    data: Batch, warm_encoder: Encoder | None, is_search: bool, rng: np.random.Generator
) -> tuple[Whitening, GaussianMixture, Int[Array, "k"]]:
    """Return a whitening, the mixture of the whitened observations, and the state of each of its components.

    Unless `is_search`, the components are those of `warm_encoder`, if that is given, and any that are far from them.
    """
    search = _StateSearch(data, rng)
    mixture = search.fit_encoder_labels(warm_encoder) if warm_encoder else None
    if is_search or mixture is None:
        mixture = search.resolve_changing_states(search.search_mixture(mixture), rng)
    return search.whitening, *search.add_rare_states(mixture)[:2]


def _cluster_rows(view: Float[Array, "n v"], count: int) -> Int[Array, "n"]:
    """Return at most `count` clusters: Ward's on the first rows, which the other rows join by distance."""
    from scipy.cluster.hierarchy import fcluster, ward

    head = view[: STATE_SEARCH_CONFIG.tree_row_count]
    count = min(count, len(head) // 4)
    if count < 2:
        return np.zeros(len(view), int)
    labels = fcluster(ward(head), count, "maxclust") - 1
    memberships = encode_one_hot(labels, labels.max() + 1)
    means = memberships.T @ head / memberships.sum(0)[:, None]
    return (view @ means.T - (means**2).sum(1) / 2).argmax(1)


class _StateSearch:
    """Holds a subset of the transitions. Their whitened observations have one row for each occurrence."""

    def __init__(self, data: Batch, rng: np.random.Generator) -> None:
        config = STATE_SEARCH_CONFIG
        affordable_count = max(config.max_observation_values // data.observations.shape[1], config.sample_size)
        # A prefix of `data` is balanced over the known states, and a random sample covers the others.
        prefix_size = min(len(data), config.sample_size // 2)
        order = np.concatenate([np.arange(prefix_size), prefix_size + rng.permutation(len(data) - prefix_size)])
        data = data[order[: min(config.max_transition_count, affordable_count)]]
        is_first = (data.step == 0) | ~np.isin(data.source_index, data.target_index)
        occurrences = np.concatenate([data.target_index, data.source_index[is_first]])
        last_occurrence = np.zeros(len(data.observations), int)
        last_occurrence[occurrences] = np.arange(len(occurrences))
        self._x = data.observations[occurrences]
        self.whitening = Whitening.from_observations(self._x)
        self._rows = self.whitening.whiten_rows(self._x)
        source_index, target_index = last_occurrence[data.source_index], np.arange(len(data))
        self._data = replace(data, observations=self._rows, source_index=source_index, target_index=target_index)
        sample = np.union1d(source_index[:prefix_size], target_index[: config.sample_size])
        self._sample = rng.permutation(sample)[: config.sample_size]
        self._sample_estimator = MixtureEstimator(self._rows[self._sample])
        self._full_estimator = MixtureEstimator(self._rows)

    def fit_encoder_labels(self, encoder: Encoder) -> GaussianMixture:
        return self._full_estimator.fit_labels(encoder.compute_logits(self._x).argmax(1), 0)

    def search_mixture(self, start: GaussianMixture | None) -> GaussianMixture:
        """Fit mixtures in the initial views, then in views that the best one suggests, until none is better."""
        surplus, get_evidence = STATE_SEARCH_CONFIG.surplus_cluster_count, attrgetter("evidence")
        candidates = [self._fit_view(view, 2 * surplus) for view in self._iterate_initial_views()]
        candidates.append(self._fit_view(self._compute_correlated_view(), 2 * surplus, is_confined=True))
        if start:
            pruned = self._full_estimator.prune_components(start, self._compute_autocorrelation(start))
            candidates.append(self._evaluate_mixture(pruned))
        best = max(map(self._merge_tied_components, candidates), key=get_evidence)
        for _ in range(STATE_SEARCH_CONFIG.max_round_count):
            previous, cluster_count = best, min(2 * len(best.state_labels) + surplus, MAX_STATES)
            refined = self._fit_view(self._sample_estimator.rows @ best.mixture.whitening, cluster_count)
            predictive = self._fit_view(self._compute_predictive_view(best), cluster_count, is_confined=True)
            best = max(best, *map(self._merge_tied_components, (refined, predictive)), key=get_evidence)
            if not best.is_better_than(previous):
                break
        # A reward may depend on clusters that the dynamics ignore. They are kept if they are few enough to find all.
        has_all_clusters = len(best.state_labels) < len(refined.state_labels) <= cluster_count // 2
        return refined.mixture if has_all_clusters and not best.is_better_than(refined) else best.mixture

    def resolve_changing_states(self, mixture: GaussianMixture, rng: np.random.Generator) -> GaussianMixture:
        """Return `mixture`, unless it spends its components on coordinates that are constant in an episode.

        Such coordinates, and clocks, are perfectly predictable and win the search. They may matter, so they are
        dropped only if `mixture` misses states that the other coordinates show.
        """
        variances, axes = compute_principal_axes(center_rows(self._data.x_next - self._data.x)[0])
        is_changing = variances > VARIANCE_FLOOR
        if is_changing.all() or not is_changing.any():
            return mixture
        changing_rows = self._rows @ axes[:, is_changing]
        search = _StateSearch(replace(self._data, observations=changing_rows), rng)
        candidate = search._evaluate_mixture(search.search_mixture(None))
        labels = candidate.mixture.assign_rows(search.whitening.whiten_rows(changing_rows))
        overlap = np.zeros((len(mixture.masses), len(candidate.state_labels)))
        np.add.at(overlap, (mixture.assign_rows(self._rows), candidate.state_labels[labels]), 1)
        is_resolved = overlap.max(1).sum() >= STATE_SEARCH_CONFIG.min_agreement * len(labels)
        return mixture if is_resolved else self._full_estimator.fit_labels(labels, 0)

    def add_rare_states(self, mixture: GaussianMixture) -> Candidate:
        """Fit `mixture` to all rows, and add the states that are too rare to appear in the sample."""
        candidate = self._evaluate_mixture(self._full_estimator.refine_mixture(mixture, 2))
        extended_mixture = self._full_estimator.add_outlier_components(candidate.mixture, MAX_STATES)
        if extended_mixture is candidate.mixture:
            return candidate
        extended = self._evaluate_mixture(extended_mixture)
        return candidate if candidate.is_better_than(extended) else extended

    def _evaluate_mixture(self, mixture: GaussianMixture) -> Candidate:
        """Tie the components of `mixture` to states, and compute the evidence of these."""
        data, labels, count = self._data, mixture.assign_rows(self._rows), len(mixture.masses)
        sources, targets = labels[data.source_index], labels[data.target_index]
        shape = count, data.num_actions, 2, count
        cells = np.ravel_multi_index((sources, data.action, data.terminated * 1, targets), shape)
        counts = np.bincount(cells, minlength=np.prod(shape)).reshape(shape)

        def make_candidate(states: Int[Array, "k"]) -> Candidate:
            pairs, outcomes = states[sources] * data.num_actions + data.action, 2 * states[targets] + data.terminated
            pairs_by_step = data.step.astype(int) * count * data.num_actions + pairs  # dynamics may not be stationary
            evidence = max(compute_log_bayes_factor(contexts, outcomes) for contexts in (pairs, pairs_by_step))
            return Candidate(mixture, states, evidence)

        source_assignment = merge_by_evidence(counts.reshape(count, data.num_actions, -1), None)[0]
        outcome_assignment = merge_by_evidence(counts.sum(2), None)[1]
        tied_labels = label_groups(source_assignment.argmax(1), outcome_assignment.argmax(1))
        is_rare = counts.sum((1, 2, 3)) < RARE_ROWS_PER_ACTION * data.num_actions
        candidate = make_candidate(label_groups(tied_labels, is_rare * np.arange(1, count + 1)))
        if candidate.state_labels.max() == tied_labels.max():
            return candidate
        # A few rare components are rare states. Many, with the dynamics of others, are the tails of the noise.
        all_tied = make_candidate(tied_labels)
        return all_tied if all_tied.is_better_than(candidate) else candidate

    def _merge_tied_components(self, candidate: Candidate) -> Candidate:
        """Return a candidate with one component for each state, unless one Gaussian cannot describe a state."""
        if candidate.state_labels.max() + 1 == len(candidate.state_labels):
            return candidate
        labels = candidate.state_labels[candidate.mixture.assign_rows(self._rows)]
        merged = self._evaluate_mixture(self._full_estimator.fit_labels(labels, 1))
        return candidate if candidate.is_better_than(merged) else self._merge_tied_components(merged)

    def _compute_autocorrelation(self, mixture: GaussianMixture) -> float:
        """Return the correlation of the noise in x and x', clipped at 0.

        Rows with persistent noise are not independent, so their likelihood overrates overlapping components.
        """
        sample = self._data[: STATE_SEARCH_CONFIG.sample_size]
        before, after = mixture.compute_residuals(sample.x), mixture.compute_residuals(sample.x_next)
        return max(float(np.vdot(before, after) / (np.linalg.norm(before) * np.linalg.norm(after) + 1e-30)), 0)

    def _fit_view(self, view: Float[Array, "n v"], cluster_count: int, is_confined: bool = False) -> Candidate:
        """Cut the sample into too many clusters in `view`, and merge them by density.

        If `is_confined`, the density is that of `view`, so that EM cannot drift to clusters outside it.
        """
        estimator = MixtureEstimator(view) if is_confined else self._sample_estimator

        def lift_mixture(mixture: GaussianMixture) -> GaussianMixture:
            return self._sample_estimator.fit_labels(mixture.assign_rows(view), 0) if is_confined else mixture

        iteration_count = STATE_SEARCH_CONFIG.em_iteration_count
        mixture = estimator.fit_labels(_cluster_rows(view, cluster_count), iteration_count)
        mixture = estimator.prune_components(mixture, self._compute_autocorrelation(lift_mixture(mixture)))
        return self._evaluate_mixture(lift_mixture(estimator.refine_mixture(mixture, iteration_count)))

    def _iterate_initial_views(self) -> Iterator[Float[Array, "n v"]]:
        """Yield the leading principal components in each scaling of the coordinates, then all whitened ones."""
        for scaled in iterate_scalings(center_rows(self._x[self._sample])[0]):
            variances, axes = compute_principal_axes(scaled)
            yield scaled @ axes[:, : max(2, count_signal_axes(scaled, variances, MAX_STATES)[0])]
        yield self._sample_estimator.rows

    def _compute_predictive_view(self, candidate: Candidate) -> Float[Array, "n v"]:
        """Project the sample on the directions in which x' depends on (state, action), or x on (action, outcome)."""
        from scipy.sparse import csr_array

        data, states = self._data, candidate.state_labels[candidate.mixture.assign_rows(self._rows)]
        group_sums = []
        for rows, labels in (
            (data.x_next, label_groups(states[data.source_index], data.action)),
            (data.x, label_groups(states[data.target_index], data.action, data.terminated * 1)),
        ):
            averaging = csr_array((np.bincount(labels)[labels] ** -0.5, (labels, np.arange(len(labels)))))
            group_sums.append(averaging @ (rows - rows.mean(0)))
        return self._project_sample(np.concatenate(group_sums))

    def _compute_correlated_view(self) -> Float[Array, "n v"]:
        """Project the sample on the directions in which x and x' are correlated under some action."""
        batches = (self._data[self._data.action == action] for action in np.unique(self._data.action))
        moments = [batch.x.T @ batch.x_next / np.sqrt(len(batch)) for batch in batches]
        return self._project_sample(np.concatenate(moments + [moment.T for moment in moments]))

    def _project_sample(self, z_scores: Float[Array, "m r"]) -> Float[Array, "n v"]:
        """Project the sample on the directions in which `z_scores` exceed standard Gaussian noise, at least one."""
        eigenvalues, axes = np.linalg.eigh(z_scores.T @ z_scores)
        noise_edge = (np.sqrt(z_scores.shape).sum() + 1) ** 2
        return self._sample_estimator.rows @ axes[:, -max((eigenvalues > noise_edge).sum(), 1) :].astype(np.float32)
