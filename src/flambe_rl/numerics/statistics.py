"""Confidence intervals and significance tests."""

from __future__ import annotations

import numpy as np

from flambe_rl.array_types import Array, Float, Int, Num

PERMUTATION_COUNT = 200  # with the margin below, a false positive is far rarer than 1 in 200
PERMUTATION_MARGIN = 1.5  # over the largest permuted statistic, since a run repeats the test as its sample grows
MAX_TEST_SAMPLE_SIZE = 1024  # first observations from each sample, which bounds the cost
PROJECTION_WIDTH = 8  # of the random projection whose moments are compared
CONFIDENCE_LEVEL = 0.95  # the conventional level


def distributions_differ(
    observations: Num[Array, "u D"], first_indices: Int[Array, "n"], second_indices: Int[Array, "m"]
) -> bool:
    """A permutation test of whether the two indexed samples of `observations` differ in mean or variance."""
    rng = np.random.default_rng(0)
    second_indices = second_indices[:MAX_TEST_SAMPLE_SIZE]
    distinct_indices, inverse = np.unique(
        np.concatenate([second_indices, first_indices[:MAX_TEST_SAMPLE_SIZE]]), return_inverse=True
    )
    x = observations[distinct_indices]
    low, high = x.min(0).astype(np.float64), x.max(0).astype(np.float64)
    projection = rng.normal(size=(x.shape[1], PROJECTION_WIDTH)) / np.where(high > low, high - low, np.inf)[:, None]
    points = np.stack([(row - low) @ projection for row in x])[inverse]
    points -= points.mean(0)
    moments = np.concatenate([points, points**2 - (points**2).mean(0)], 1)
    moments /= moments.std(0) + 1e-9

    def compute_statistic(rows: Int[Array, "m"]) -> float:
        return float((moments[rows].mean(0) ** 2).sum())

    permuted_statistics = [
        compute_statistic(rng.permutation(len(moments))[: len(second_indices)]) for _ in range(PERMUTATION_COUNT)
    ]
    return compute_statistic(np.arange(len(second_indices))) > PERMUTATION_MARGIN * max(permuted_statistics)


def is_significant_gain(scores: Float[Array, "n"], baseline_scores: Float[Array, "n"], min_z_score: float) -> bool:
    """Whether the total gain over `baseline_scores` exceeds `min_z_score` standard errors, and as many nats."""
    gains = scores - baseline_scores
    return bool(gains.size and gains.sum() > min_z_score * max(gains.std() * np.sqrt(gains.size), 1))


def compute_confidence_interval(values: Float[Array, "n"]) -> tuple[float, float]:
    """Student's confidence interval for the mean. That of a single value is unbounded."""
    from scipy.special import stdtrit

    mean, n = float(values.mean()), len(values)
    margin = float(stdtrit(n - 1, (1 + CONFIDENCE_LEVEL) / 2) * values.std(ddof=1) / np.sqrt(n)) if n > 1 else np.inf
    return mean - margin, mean + margin
