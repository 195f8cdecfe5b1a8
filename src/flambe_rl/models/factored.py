"""Low rank tables for recurring observations, and the class that fits simplex ones by EM."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Num
from flambe_rl.data.splits import select_held_out
from flambe_rl.data.table import Batch
from flambe_rl.factors import Factors
from flambe_rl.models.base import Context, Dynamics, FunctionClass, Outcomes
from flambe_rl.models.survey import MIN_REPEAT_FRACTION, Survey
from flambe_rl.models.tabular import CountedDynamics, TransitionCounts
from flambe_rl.numerics.arrays import normalize_rows
from flambe_rl.numerics.statistics import is_significant_gain
from flambe_rl.storage.schema import stored

CANDIDATE_RANKS = (*range(1, 13), 14, 16, 19, 22, 26, 32, 40, 48, 64)  # tried in increasing order
MIN_OUTCOME_DIVERSITY = 0.7  # where an action has only three or four outcomes, counting them is about as good


@dataclass(frozen=True)
class FactorizationConfig:
    max_iterations: int = 400  # of EM or ADMM; most fits converge much earlier
    tolerance: float = 0.01  # nats; a smaller gain in one EM iteration is convergence
    pseudo_count: float = 0.5  # samples by which each φ(x, a) is shrunk to the mean; each μ_z is shrunk by one
    restart_count: int = 3  # EM has local optima
    restart_iterations: int = 15  # enough to rank the restarts
    max_rank_failures: int = 2  # consecutive ranks without a gain, since a single one may be a local optimum


FACTORIZATION_CONFIG = FactorizationConfig()


@stored("FactoredDynamics", "counts phi mu")
@dataclass(frozen=True, eq=False)
class FactoredDynamics(CountedDynamics):
    """φ and μ as tables over the distinct observations."""

    phi: Float[Array, "S+1 K d"]
    mu: Float[Array, "d m"]

    @cached_property
    def outcomes(self) -> Outcomes:  # type: ignore[override]
        return Outcomes(self.counts.known_states[self.counts.outcome_state], self.counts.terminated, self.mu)

    def features(self, x: Num[Array, "n D"]) -> Float[Array, "n K d"]:
        return self.phi[self._find(x)]

    def emissions(self, x_next: Num[Array, "n D"], terminated: Bool[Array, "n"]) -> Float[Array, "n d"]:
        outcome = self._outcome(x_next, terminated)
        return self.mu.T[outcome] * (outcome >= 0)[:, None]


class LowRankTableClass(FunctionClass):
    """Chooses the rank by held-out likelihood."""

    def is_applicable(self, survey: Survey) -> bool:
        return survey.repeat_fraction >= MIN_REPEAT_FRACTION and (
            survey.rank is not None or survey.outcome_diversity >= MIN_OUTCOME_DIVERSITY
        )

    @abstractmethod
    def _factorize(
        self, counts: TransitionCounts, rank: int, warm_start: Dynamics | None, rng: np.random.Generator
    ) -> Factors: ...

    def _fit_rank(
        self, rank: int, counts: TransitionCounts, warm_start: Dynamics | None, rng: np.random.Generator
    ) -> FactoredDynamics:
        phi, mu = self._factorize(counts, min(rank, counts.table.size), warm_start, rng)
        return FactoredDynamics(counts, phi.reshape(*counts.table.shape[:2], -1), mu)

    def fit(self, data: Batch, context: Context) -> FactoredDynamics:
        best_model = context.warm_start if isinstance(context.warm_start, FactoredDynamics) else None
        is_held_out = select_held_out(data, fold=1)
        if (
            context.rank is None
            and (context.is_search or not best_model)
            and is_held_out.any()
            and not is_held_out.all()
        ):
            train, test = TransitionCounts.from_batch(data[~is_held_out]), data[is_held_out]
            min_rank = best_model.rank - 1 if best_model else 1
            best_scores, failure_count = None, 0
            for rank in CANDIDATE_RANKS[max(int(np.searchsorted(CANDIDATE_RANKS, min_rank, "right")) - 1, 0) :]:
                fit = self._fit_rank(rank, train, None, context.rng)
                scores = fit.score_transitions(test)
                if best_scores is None or is_significant_gain(scores, best_scores, 1):
                    best_model, best_scores, failure_count = fit, scores, 0
                    continue
                failure_count += 1
                if failure_count == FACTORIZATION_CONFIG.max_rank_failures:
                    break
        return self._fit_rank(
            context.rank or (best_model.rank if best_model else 1),
            TransitionCounts.from_batch(data),
            best_model,
            context.rng,
        )


class Factored(LowRankTableClass):
    """For recurring observations with many possible successors: simplex features, fitted by EM."""

    def _factorize(
        self, counts: TransitionCounts, rank: int, warm_start: Dynamics | None, rng: np.random.Generator
    ) -> Factors:
        config = FACTORIZATION_CONFIG
        table = counts.table.csr.astype(np.float64)
        pair, outcome, ratio = np.repeat(np.arange(table.shape[0]), np.diff(table.indptr)), table.indices, table.copy()
        marginal = normalize_rows(table.sum(0))

        def run_em(phi: Array, mu: Array, max_iterations: int) -> tuple[float, Factors]:
            likelihood, transposed = -np.inf, ratio.T  # shares its entries with `ratio`
            for _ in range(max_iterations):
                probability = np.einsum("nd,nd->n", phi.take(pair, 0), np.ascontiguousarray(mu.T).take(outcome, 0))
                previous_likelihood, likelihood = likelihood, table.data @ np.log(probability)
                if abs(likelihood - previous_likelihood) < config.tolerance:
                    break
                ratio.data[:] = table.data / probability
                phi, mu = phi * (ratio @ mu.T), mu * (transposed @ phi).T
                phi = normalize_rows(phi + config.pseudo_count * normalize_rows(phi.sum(0)))
                mu = normalize_rows(mu + marginal)
            return likelihood, (phi, mu)

        def initialize_factors() -> Factors:
            """k-means++ seeding: each latent starts at the outcomes of one (x, a), far from earlier seeds."""
            weight, seed_pairs = table.sum(1), []
            rows = table.multiply(1 / np.maximum(weight, 1)[:, None]).tocsr()
            novelty = np.ones(len(weight))
            for _ in range(rank):
                seed_pairs.append(rng.choice(len(weight), p=normalize_rows(weight * (novelty**2 + 1e-9))))
                overlap = rows.sqrt() @ np.sqrt(rows[[seed_pairs[-1]]].toarray()[0])
                novelty = np.minimum(novelty, 1 - overlap)
            mu = normalize_rows(
                rows[seed_pairs].toarray() + 0.3 * marginal * rng.uniform(0.5, 1.5, (rank, len(marginal)))
            )
            return np.full((len(weight), rank), 1 / rank), mu

        if isinstance(warm_start, FactoredDynamics) and warm_start.rank == rank and not warm_start.outcomes.is_signed:
            phi = np.concatenate([warm_start.features(counts.known_states), warm_start.phi[-1:]]).reshape(-1, rank)
            mu = warm_start.emissions(counts.known_states[counts.outcome_state], counts.terminated).T
            factors = normalize_rows(phi + 0.01), normalize_rows(mu + 0.01 * marginal)
        else:
            factors = max(
                (run_em(*initialize_factors(), config.restart_iterations) for _ in range(config.restart_count)),
                key=lambda run: run[0],
            )[1]
        return run_em(*factors, config.max_iterations)[1]
