"""The class of general low rank tables, whose features take both signs."""

from __future__ import annotations

import math

import numpy as np

from flambe_rl.factors import Factors, compute_normalized_factors
from flambe_rl.models.base import Dynamics
from flambe_rl.models.factored import FACTORIZATION_CONFIG, LowRankTableClass
from flambe_rl.models.survey import Survey
from flambe_rl.models.tabular import TransitionCounts
from flambe_rl.numerics.arrays import normalize_rows

MAX_DENSE_CELLS = (
    250_000  # of the dense table that is decomposed in every iteration; above it the class is not applicable
)
ADMM_PENALTY = 2.0  # ADMM's penalty, in units of the likelihood's curvature


class Signed(LowRankTableClass):
    """For recurring observations: any low rank T, with features of both signs that obey Definition 1."""

    is_expensive = is_signed = True
    requires_misfit = False  # it beats a correct table by having fewer parameters

    def is_applicable(self, survey: Survey) -> bool:
        return super().is_applicable(survey) and survey.distinct_count**2 * survey.num_actions <= MAX_DENSE_CELLS

    def _factorize(
        self, counts: TransitionCounts, rank: int, warm_start: Dynamics | None, rng: np.random.Generator
    ) -> Factors:
        """Maximizes the likelihood over stochastic matrices of that rank, by ADMM.

        T is split in two copies. One has the likelihood and stays positive; the other has the rank. Entries are
        weighted by their precision, so the first iteration is correspondence analysis.
        """
        if math.prod(counts.table.shape) > 16 * MAX_DENSE_CELLS:  # allows for growth between two surveys
            raise ValueError(
                f"the signed class needs few distinct observations, but there are {len(counts.known_states):,}"
            )
        table = counts.table.csr.toarray().astype(np.float64)
        marginal = normalize_rows(table.sum(0))
        table += marginal
        pair_counts = table.sum(1, keepdims=True)
        weight = np.sqrt(pair_counts / marginal)
        positive, dual = table / pair_counts, np.zeros_like(table)
        for _ in range(FACTORIZATION_CONFIG.max_iterations):
            centered = positive + dual
            centered = centered - centered.sum(1, keepdims=True) * marginal
            centered -= (pair_counts * centered).sum(0) / pair_counts.sum()
            scaled = centered * weight
            axes = np.linalg.eigh(scaled.T @ scaled)[1][:, len(marginal) - rank + 1 :]
            low_rank = marginal + scaled @ axes @ axes.T / weight
            midpoint = (low_rank - dual - pair_counts / (ADMM_PENALTY * weight**2)) / 2
            previous_positive, positive = positive, midpoint + np.sqrt(midpoint**2 + table / (ADMM_PENALTY * weight**2))
            dual += positive - low_rank
            if max(np.abs((positive - other) * weight).max() for other in (low_rank, previous_positive)) < 0.01:
                break
        # Moving a row towards the marginal keeps the rank, and removes what is left of negative entries.
        low_rank += (marginal - low_rank) * (np.maximum(-low_rank, 0) / np.maximum(marginal - low_rank, 1e-300)).max(
            1, keepdims=True
        )
        return compute_normalized_factors(low_rank, rank)
