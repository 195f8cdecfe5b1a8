"""The low rank interface: a function class is the MLE oracle, and the `Dynamics` it returns has SAMP."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Protocol

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Int, Num
from flambe_rl.data.spaces import Codec
from flambe_rl.data.table import Batch
from flambe_rl.models.scoring import compute_contrastive_scores
from flambe_rl.models.survey import Survey
from flambe_rl.numerics.arrays import iterate_blocks, sample_categorical
from flambe_rl.numerics.sparse import Matrix, SparseArray, has_negative, to_dense
from flambe_rl.storage.schema import stored

DETERMINISM_SAMPLE_SIZE = 512  # rows
MIN_DETERMINISTIC_PROBABILITY = 0.995  # the mean probability of the likeliest latent; the rest is smoothing


@stored("Outcomes", "x terminated mu")
@dataclass(frozen=True, eq=False)
class Outcomes:
    """μ as weights `mu` (d, m) on next observations `x` (m, D) with flags `terminated` (m,).

    The finite support turns every integral over x' into a sum.
    """

    x: Num[Array, "m D"]
    terminated: Bool[Array, "m"]
    mu: Float[Matrix, "d m"]

    @cached_property
    def is_signed(self) -> bool:
        return has_negative(self.mu)

    @cached_property
    def latent_mass(self) -> Float[Array, "d"]:
        return SparseArray.from_array(self.mu).reduce_rows(np.add)

    @cached_property
    def nonterminal_mask(self) -> Bool[Array, "d"]:
        """The latents after which the episode mostly continues."""
        return (self.mu @ (~self.terminated)[:, None])[:, 0] > 0.5

    def subsample_support(self, max_support_size: int) -> Outcomes:
        """The same distributions on at most `max_support_size` observations each, by systematic resampling."""
        mu = self.mu
        if self.is_signed or (mu.max_length if isinstance(mu, SparseArray) else mu.shape[1]) <= max_support_size:
            return self
        mu = SparseArray.from_array(mu)
        latent_ranges = zip(mu.offsets, mu.lengths, strict=True)
        sampled_entries = np.stack(
            [
                offset + resample_systematic(mu.values[offset : offset + length], max_support_size)
                for offset, length in latent_ranges
            ]
        )
        weight = np.repeat(mu.reduce_rows(np.add)[:, None] / max_support_size, max_support_size, 1)
        return Outcomes.from_rows(self.x, self.terminated, mu.columns[sampled_entries], weight)

    @classmethod
    def from_rows(
        cls, x: Num[Array, "n D"], terminated: Bool[Array, "n"], rows: Int[Array, "d w"], weight: Float[Array, "d w"]
    ) -> Outcomes:
        """Latent z puts `weight[z]` on `rows[z]`. Rows that no latent uses are left out."""
        used_rows, index = np.unique(rows, return_inverse=True)
        return cls(
            x[used_rows],
            terminated[used_rows],
            SparseArray.from_padded(index.reshape(rows.shape), weight, len(used_rows)),
        )


def resample_systematic(weights: Float[Array, "n"], count: int) -> Int[Array, "count"]:
    """Systematic resampling: indices that represent `weights` with equal weights."""
    cumulative_weights = weights.cumsum(dtype=np.float64)
    # An irrational offset keeps the quantiles off the boundaries between equal weights, where negligible ones lie.
    return np.searchsorted(cumulative_weights, (np.arange(count) + 0.2**0.5) / count * cumulative_weights[-1])


class FeatureMap(Protocol):
    def features(self, x: Num[Array, "n D"]) -> Float[Matrix, "n K d"]: ...


def compute_features(source: FeatureMap, x: Num[Array, "n D"], action: Int[Array, "n"]) -> Float[Matrix, "n d"]:
    """φ(x, a) of the given actions."""
    return source.features(x)[np.arange(len(x)), action]


class Sampler(ABC):
    """The minimal result of `FunctionClass.fit`: φ and SAMP. To be saved, it must be a dataclass of arrays."""

    @abstractmethod
    def features(self, x: Num[Array, "n D"]) -> Float[Array, "n K d"]:
        """φ(x, a) of shape (n, K, d), for observations `x` of shape (n, D) and each of the K actions."""

    @abstractmethod
    def sample(
        self, x: Num[Array, "n D"], action: Int[Array, "n"], rng: np.random.Generator
    ) -> tuple[Num[Array, "n D"], Bool[Array, "n"]]:
        """For `x` (n, D) and `action` (n,), next observations (n, D) and whether they terminate the episode (n,)."""


class TransitionModel(ABC):
    """One learned transition operator, as the learner and the solvers see it. Its support need not be finite."""

    min_sample_count: ClassVar[int] = 8  # of each action in a new state, before a fit is worth making
    has_exact_states: ClassVar[bool] = False  # whether `states` decodes without error, so that one sample finds a state
    needs_final_fit: bool  # optional: true for a fit that should be made again with `Context.is_final`

    @property
    @abstractmethod
    def rank(self) -> int:
        """The dimension d of φ."""

    @abstractmethod
    def compute_features(self, x: Num[Array, "n D"], action: Int[Array, "n"]) -> Float[Matrix, "n d"]:
        """φ(x, a) of the given actions."""

    @abstractmethod
    def sample(
        self, x: Num[Array, "n D"], action: Int[Array, "n"], rng: np.random.Generator
    ) -> tuple[Num[Array, "n D"], Bool[Array, "n"]]:
        """SAMP: for `x` (n, D) and `action` (n,), next observations (n, D) and whether they are terminal (n,)."""

    @abstractmethod
    def score_transitions(self, batch: Batch) -> Float[Array, "n"]:
        """The score on which all models are compared, in nats: that of `scoring.compute_contrastive_scores`."""

    def select_step(self, step: int) -> TransitionModel:
        """The model of `step`, if this fit has the step as an input. Steps with equal dynamics get one object."""
        return self

    def compute_uncertainty(self, x: Num[Array, "n D"], action: Int[Array, "n"]) -> Float[Array, "n"]:
        """The fraction of φ(x, a) that no data support, from 0 to 1."""
        return np.zeros(len(x), np.float32)

    def states(self, x: Num[Array, "n D"]) -> Float[Matrix, "n S"]:
        """A distribution over the states that φ distinguishes. Exploration tries every action in each."""
        return np.ones((len(x), 1), np.float32)

    def compute_posterior(self, x_next: Num[Array, "n D"]) -> Float[Matrix, "n k"]:
        """Which of the model's latents lead to x'. By default there is one."""
        return np.ones((len(x_next), 1), np.float32)

    @property
    def nonterminal_mask(self) -> Bool[Array, "k"]:
        """The columns of `compute_posterior` after which the episode mostly continues."""
        return np.ones(1, bool)

    def is_deterministic(self, batch: Batch) -> bool:
        """Whether the model has several latents and predicts them with certainty, so that no class can score higher."""
        return False


class Dynamics(TransitionModel):
    """T(x'|x, a) = ⟨φ(x, a), μ(x')⟩ over discrete actions and finitely many next observations, its `outcomes`.

    To be saved, it must be a dataclass of arrays.
    """

    outcomes: Outcomes

    @property
    def rank(self) -> int:
        return self.outcomes.mu.shape[0]

    @property
    def nonterminal_mask(self) -> Bool[Array, "d"]:
        return self.outcomes.nonterminal_mask

    @abstractmethod
    def features(self, x: Num[Array, "n D"]) -> Float[Matrix, "n K d"]:
        """φ(x, a) of shape (n, K, d), for observations `x` of shape (n, D) and each of the K actions."""

    @abstractmethod
    def emissions(self, x_next: Num[Array, "n D"], terminated: Bool[Array, "n"]) -> Float[Matrix, "n d"]:
        """μ(x') of shape (n, d), for `x_next` (n, D) and `terminated` (n,), up to a positive factor in each row."""

    def sample(
        self, x: Num[Array, "n D"], action: Int[Array, "n"], rng: np.random.Generator
    ) -> tuple[Num[Array, "n D"], Bool[Array, "n"]]:
        """SAMP: for `x` (n, D) and `action` (n,), next observations (n, D) and whether they are terminal (n,)."""
        phi, mu = SparseArray.from_array(compute_features(self, x, action)), self.outcomes.mu
        if self.outcomes.is_signed or has_negative(phi):
            mu, blocks = to_dense(mu), iterate_blocks(len(x), max(mu.shape))
            outcome = np.concatenate(
                [sample_categorical(np.maximum(to_dense(phi[block]) @ mu, 0), rng) for block in blocks]
            )
        else:
            outcome = SparseArray.from_array(mu)[phi.draw_columns(rng, self.outcomes.latent_mass)].draw_columns(rng)
        return self.outcomes.x[outcome], self.outcomes.terminated[outcome]

    def compute_posterior(self, x_next: Num[Array, "n D"]) -> Float[Matrix, "n d"]:
        """Which directions of φ lead to x': the posterior over latents, where there are latents."""
        mu = to_dense(self.emissions(x_next, np.zeros(len(x_next), bool)))
        return mu / np.maximum(np.abs(mu).sum(1, keepdims=True), 1e-30)

    def compute_features(self, x: Num[Array, "n D"], action: Int[Array, "n"]) -> Float[Matrix, "n d"]:
        return compute_features(self, x, action)

    def compute_uncertainty(self, x: Num[Array, "n D"], action: Int[Array, "n"]) -> Float[Array, "n"]:
        return self.untried(x)[np.arange(len(x)), action]

    def score_transitions(self, batch: Batch) -> Float[Array, "n"]:
        pairs = np.arange(len(batch)), batch.action
        outcomes, inverse = np.unique(2 * batch.target_index + batch.terminated, return_inverse=True)
        emissions = self.emissions(batch.observations[outcomes // 2], outcomes % 2 == 1)[inverse]
        features, untried = (batch.map_observations(function)[pairs] for function in (self.features, self.untried))
        return compute_contrastive_scores(features, emissions, untried, batch.step)

    def is_deterministic(self, batch: Batch) -> bool:
        sample = batch[:DETERMINISM_SAMPLE_SIZE]
        certainty = SparseArray.from_array(self.compute_features(sample.x, sample.action)).reduce_rows(np.maximum)
        return self.rank > 1 and not self.outcomes.is_signed and bool(certainty.mean() > MIN_DETERMINISTIC_PROBABILITY)

    def embed_observations(self, x: Num[Array, "n D"]) -> Float[Array, "n k"] | None:
        """Coordinates in which neighboring observations have similar dynamics, if the latents are such points."""
        return None

    def untried(self, x: Num[Array, "n D"]) -> Float[Array, "n K"]:
        """The fraction of φ(x, a) that no data support, of shape (n, K). `plan` avoids such actions."""
        return np.zeros((len(x), self.features(x[:1]).shape[1]), np.float32)


@dataclass(frozen=True)
class Context:
    """What a fit may use besides its data."""

    rng: np.random.Generator
    rank: int | None = None  # d, if the user fixed it
    warm_start: TransitionModel | None = None  # an earlier fit to part of the same data
    previous_step: TransitionModel | None = None  # the fit for the previous step
    is_search: bool = True  # if false, refining `warm_start` is enough
    is_final: bool = True  # if false, more data will come, and an approximate fit that guides exploration is enough
    codec: Codec | None = None  # decodes rows into the env's observations
    stationary: bool | None = True  # unless true, a fit to several steps may have the step as an input


class FunctionClass(ABC):
    """A pair of classes (Φ, Υ) with its MLE oracle."""

    is_expensive: ClassVar[bool] = False  # an expensive class that keeps losing is tried less often
    has_step_input: ClassVar[bool] = False  # whether one fit to all steps can model dynamics that depend on the step
    is_signed: bool = False  # whether φ may be negative, which the simplex planner cannot work with
    requires_misfit: ClassVar[bool] = True  # whether, if it is expensive, it can only beat a fit that misses structure

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def validate_spaces(self, codec: Codec) -> None:  # noqa: B027
        """Raise a ValueError, before the env is stepped, if the class does not support its spaces."""

    def is_applicable(self, survey: Survey) -> bool:
        """Whether the class is a candidate for the data that `survey` describes. If no class is, all are."""
        return True

    @abstractmethod
    def fit(self, data: Batch, context: Context) -> TransitionModel | Sampler:
        """MLE: the member of the class under which the transitions `data` are most likely."""


@stored("Unvisited", "outcomes num_actions")
@dataclass(frozen=True, eq=False)
class UnvisitedDynamics(Dynamics):
    """The model of a step that has no data: every action is untried, and ends the episode."""

    outcomes: Outcomes
    num_actions: int

    @classmethod
    def from_observations(cls, x: Num[Array, "n D"], num_actions: int) -> UnvisitedDynamics:
        return cls(Outcomes(x[:1].copy(), np.ones(1, bool), np.ones((1, 1), np.float32)), num_actions)

    def features(self, x: Num[Array, "n D"]) -> Float[Array, "n K 1"]:
        return np.ones((len(x), self.num_actions, 1), np.float32)

    def emissions(self, x_next: Num[Array, "n D"], terminated: Bool[Array, "n"]) -> Float[Array, "n 1"]:
        return np.ones((len(x_next), 1), np.float32)

    def untried(self, x: Num[Array, "n D"]) -> Float[Array, "n K"]:
        return np.ones((len(x), self.num_actions), np.float32)
