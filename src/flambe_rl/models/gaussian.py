"""The class with real emission densities: each latent emits a mixture of Gaussians with one covariance."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Int, Num
from flambe_rl.data.table import Batch
from flambe_rl.models.base import Context, FunctionClass, compute_features
from flambe_rl.models.clustering import cluster_transitions
from flambe_rl.models.hidden_markov import estimate_counts, select_outcomes
from flambe_rl.models.latent import (
    MAX_REPEAT_FRACTION,
    LatentDynamics,
    build_latent_dynamics,
    encode_rows,
    find_untried_actions,
    split_by_termination,
)
from flambe_rl.models.state_search import find_states
from flambe_rl.models.survey import Survey
from flambe_rl.networks.encoder import Encoder
from flambe_rl.numerics.arrays import center_rows, encode_one_hot, normalize_rows, sample_categorical
from flambe_rl.numerics.covariance import MAX_AXES, LowRankCovariance
from flambe_rl.numerics.gaussian_mixture import compute_outlier_radius
from flambe_rl.storage.schema import stored


@dataclass(frozen=True)
class GaussianConfig:
    max_fit_rows: int = 2048  # for the means and the covariance; the table P gets all the data
    em_iteration_count: int = 3  # the initial clustering is already close to an optimum
    min_distractor_frequency: float = 0.1  # of values other than the median; a rarer one looks unpredictable anyway
    max_distractor_z_score: float = 4.0  # of the variance that (x, a) explains; a false alarm only costs a fit
    support_quantile: float = 0.999  # of the data's Mahalanobis distances, for noise with heavier tails than Gaussian
    support_margin: float = 2.0  # standard deviations beyond the data's distances at which an observation is unknown
    min_source_mass: float = 0.01  # rows, in the prior of a component that is only terminal, so that it stays decodable


@stored("GaussianDynamics", "means covariance=noise mixture_weights=mixing")
@dataclass(frozen=True, eq=False)
class GaussianDynamics(LatentDynamics):
    """With one covariance for all components, the posteriors f and q are linear encoders."""

    means: Float[Array, "k D"]  # minus `q.center`
    covariance: LowRankCovariance
    mixture_weights: Float[Array, "d 2*k"]  # each latent's weights on the nonterminal and the terminal components

    def _compute_component_weights(self, x: Num[Array, "n D"], action: Int[Array, "n"]) -> Float[Array, "n 2*k"]:
        return compute_features(self, x, action) @ self.mixture_weights

    def sample(
        self, x: Num[Array, "n D"], action: Int[Array, "n"], rng: np.random.Generator
    ) -> tuple[Num[Array, "n D"], Bool[Array, "n"]]:
        terminated, component = np.divmod(
            sample_categorical(self._compute_component_weights(x, action), rng), len(self.means)
        )
        return self.q.center + (self.means[component] + self.covariance.sample(len(x), rng)), terminated == 1

    def log_density(
        self, x: Num[Array, "n D"], action: Int[Array, "n"], x_next: Num[Array, "n D"]
    ) -> Float[Array, "n"]:
        """log T(x'|x, a), whether or not x' terminates."""
        weights = self._compute_component_weights(x, action).reshape(len(x), 2, -1).sum(1)
        component_log_densities = np.stack(
            [self.covariance.compute_log_density(x_next - self.q.center - mean) for mean in self.means], 1
        )
        return np.logaddexp.reduce(component_log_densities + np.log(weights + 1e-30), 1)


@stored("SharedGaussianDynamics", "component_prior support_radius")
@dataclass(frozen=True, eq=False)
class SharedGaussianDynamics(GaussianDynamics):
    """x and x' have the same components, so a latent is a state with a value of `terminated`.

    f and q differ only in their priors. `means` and `covariance` describe both.
    """

    component_prior: Float[Array, "k"]  # that of q
    support_radius: float  # the Mahalanobis distance from its component's mean up to which an observation is known

    def compute_distances(self, x: Num[Array, "n D"], components: Int[Array, "n"]) -> Float[Array, "n"]:
        """Return the Mahalanobis distance of each row from the mean of its component."""
        residuals = self.covariance.whiten((x - self.q.center).astype(np.float32) - self.means[components])
        return np.sqrt(np.einsum("nd,nd->n", residuals, residuals))

    def untried(self, x: Num[Array, "n D"]) -> Float[Array, "n K"]:
        posteriors = self.encode_sources(x)
        is_unknown = self.compute_distances(x, posteriors.argmax(1)) > self.support_radius
        return np.maximum(posteriors @ self.is_untried, is_unknown[:, None])

    def refit_table(self, data: Batch) -> SharedGaussianDynamics:
        """Return the model of `data`, for example of one step, that has the same components and states."""
        return replace(self, **_fit_table(self.q, self.component_prior, self.state_assignment, data))


def _fit_table(
    q: Encoder, component_prior: Float[Array, "k"], state_assignment: Float[Array, "k S"], data: Batch
) -> dict[str, Any]:
    """Return the fields of `SharedGaussianDynamics` that depend on the transitions, and not only on observations."""
    sources = encode_rows(q, data.observations, data.source_index)
    targets = split_by_termination(encode_rows(q, data.observations, data.target_index), data.terminated)
    target_prior = np.tile(component_prior, 2)
    action_masks = data.action == np.arange(data.num_actions)[:, None]
    counts = np.stack(
        [estimate_counts(sources[mask] / component_prior, targets[mask] / target_prior) for mask in action_masks], 1
    )
    arrivals, visits = counts.sum((0, 1)), counts.sum(2)
    latent_assignment = np.kron(np.eye(2, dtype=np.float32), state_assignment)
    latent_counts = (arrivals if arrivals.any() else targets.sum(0)) @ latent_assignment
    latent_assignment = latent_assignment[:, latent_counts >= min(0.5, latent_counts.max())]
    table = np.tensordot(state_assignment.T, counts, 1) @ latent_assignment
    prior = target_prior @ latent_assignment
    source_prior = normalize_rows(visits.sum(1) + arrivals[: len(visits)] + Gaussian.config.min_source_mass)
    return {
        "f": replace(q, bias=q.bias + np.log(source_prior / component_prior).astype(np.float32)),
        "latent_assignment": latent_assignment.reshape(2, len(visits), -1),
        "prior": prior,
        "table": normalize_rows(table + 1e-6 * prior).astype(np.float32),  # an untried action needs some distribution
        "visits": table.sum(2),
        "outcomes": select_outcomes(data, targets @ latent_assignment, targets.argmax(1)),
        "mixture_weights": normalize_rows(latent_assignment.T * (arrivals + 1e-12)),
        "is_untried": find_untried_actions(visits, state_assignment),
    }


def _fit_shared_encoder(data: Batch, context: Context) -> SharedGaussianDynamics | None:
    """Return the model with one set of states for x and x', or None if the observations form no clusters."""
    warm_encoder = context.warm_start.q if isinstance(context.warm_start, LatentDynamics) else None
    whitening, mixture, state_labels = find_states(data, warm_encoder, context.is_search, context.rng)
    if len(state_labels) == 1:
        return None
    weight, bias = mixture.discriminant
    q = Encoder.from_linear(whitening.center, whitening.matrix @ weight, bias)
    prior = normalize_rows(mixture.masses).astype(np.float32)
    state_assignment = encode_one_hot(state_labels, state_labels.max() + 1)
    model = SharedGaussianDynamics(
        q=q,
        state_assignment=state_assignment,
        means=whitening.restore_means(mixture),
        covariance=whitening.restore_covariance(mixture),
        component_prior=prior,
        support_radius=np.inf,
        **_fit_table(q, prior, state_assignment, data),
    )
    config = Gaussian.config
    x = data[context.rng.permutation(len(data))[: config.max_fit_rows]].x_next
    radius = np.quantile(model.compute_distances(x, q(x).argmax(1)), config.support_quantile)
    return replace(model, support_radius=max(float(radius), compute_outlier_radius(x.shape[1])) + config.support_margin)


def _has_distractor(data: Batch) -> bool:
    """Whether a coordinate of x' that often varies has no linear dependence on x under any action."""
    config, x_next = Gaussian.config, data.x_next.astype(np.float64)
    targets = x_next[:, (x_next != np.median(x_next, 0)).mean(0) >= config.min_distractor_frequency]
    targets = (targets - targets.mean(0)) / targets.std(0)
    chi_square, degree_count = np.zeros(targets.shape[1]), 0
    for action in np.unique(data.action):
        design = np.pad(center_rows(data.x[data.action == action])[0], ((0, 0), (0, 1)), constant_values=1)
        weights, _, rank, _ = np.linalg.lstsq(design, targets[data.action == action], rcond=1e-5)
        chi_square, degree_count = chi_square + ((design @ weights) ** 2).sum(0), degree_count + rank
    return bool((chi_square < degree_count + config.max_distractor_z_score * np.sqrt(2 * degree_count)).any())


def _fit_mixture(
    x: Num[Array, "n D"], memberships: Float[Array, "n k"], iteration_count: int
) -> tuple[Encoder, Float[Array, "k D"], LowRankCovariance]:
    """EM from the given memberships. The covariance, which is the expensive part, is estimated once."""
    rows, center = center_rows(x)
    covariance = None
    for _ in range(iteration_count):
        memberships = memberships[:, memberships.sum(0) > 0.5]
        mass = memberships.sum(0)
        means = memberships.T @ rows / mass[:, None]
        covariance = covariance or LowRankCovariance.from_residuals(rows - means[memberships.argmax(1)], rows)
        weight = covariance.solve(means)
        encoder = Encoder.from_linear(center, weight.T, np.log(mass / len(x)) - (weight * means).sum(1) / 2)
        memberships = encoder(x)
    assert covariance
    return encoder, means, covariance


class Gaussian(FunctionClass):
    """For observations that scatter around a few centers, in any linear mixture with distractors.

    It takes no arguments. `fit` returns a `GaussianDynamics`, whose emissions are densities. On the data of several
    steps, x and x' share one encoder, unless the rank is fixed.
    """

    config: ClassVar[GaussianConfig] = GaussianConfig()

    def is_applicable(self, survey: Survey) -> bool:
        """Observations that recur are better counted, unless distractors multiply their number."""
        if survey.repeat_fraction < MAX_REPEAT_FRACTION:
            return True
        is_vector = not survey.is_index and 1 < survey.width <= MAX_AXES
        return survey.is_stationary and is_vector and survey.outcome_diversity > 0 and _has_distractor(survey.sample)

    def fit(self, data: Batch, context: Context) -> GaussianDynamics:
        if context.rank is None and np.ptp(data.step) and (shared_model := _fit_shared_encoder(data, context)):
            return shared_model
        fit_data = data[: self.config.max_fit_rows]
        rank = context.rank
        warm_start, previous_step = context.warm_start, context.previous_step
        warm_encoders = (warm_start.f, warm_start.q) if isinstance(warm_start, LatentDynamics) else None
        if warm_encoders and not context.is_search:
            initial_memberships = warm_encoders[0](fit_data.x), warm_encoders[1](fit_data.x_next)
        else:
            neighbor_encoders = (previous_step.f, previous_step.q) if isinstance(previous_step, LatentDynamics) else ()
            states, latents = cluster_transitions(fit_data, neighbor_encoders, warm_encoders, rank or 1)
            initial_memberships = encode_one_hot(states, states.max() + 1), encode_one_hot(latents, latents.max() + 1)
        f = _fit_mixture(fit_data.x, initial_memberships[0], self.config.em_iteration_count)[0]
        q, means, covariance = _fit_mixture(fit_data.x_next, initial_memberships[1], self.config.em_iteration_count)
        model = build_latent_dynamics(f, q, data, len(fit_data), rank)
        mass = encode_one_hot(fit_data.terminated * 1, 2).T @ q(fit_data.x_next)
        mixture_weights = normalize_rows((model.latent_assignment * mass[..., None]).reshape(-1, model.rank).T)
        return GaussianDynamics(**vars(model), means=means, covariance=covariance, mixture_weights=mixture_weights)
