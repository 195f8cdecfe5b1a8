"""Tests on collected rewards of whether env instances differ or drift. They never influence what a run does."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable

import numpy as np

from flambe_rl.array_types import Array, Float
from flambe_rl.numerics.independence import compute_dependence_evidence
from flambe_rl.simulation.replay import DIFFERENT_INSTANCES_MESSAGE

TREND_SAMPLE_SIZES = (24, 32, 48, 64, 96, 128, 192, 256)  # of the rewards of one transition; later ones are ignored
# A small concentration expects each instance to repeat its own reward, so a partial dependence, which the policy
# can cause in an env that is not Markov, is no evidence.
INSTANCE_CONCENTRATION = 0.02
MIN_LOG_EVIDENCE = math.log(1e5)  # a false alarm in under 1 of 1e5 tests
NOISE_LOG_EVIDENCE = -50.0  # below this the rewards are noisy, and testing stops
MIN_TREND_Z_SCORE = 6.5  # a false alarm in under 1 of 1e10 tests
MIN_TREND_CORRELATION = 0.7  # Kendall's tau; a policy that changes over the run causes weaker trends

REWARD_DRIFT_MESSAGE = (
    "the env drifts: the reward of one transition at step {} rises or falls from episode to episode; freeze any "
    "running statistics (of a normalisation wrapper, for example) or schedule, or remove the wrapper"
)


class RewardMonitor:
    """Collects the rewards of each recurring transition, with the instances that paid them, in order of arrival."""

    def __init__(self) -> None:
        self._rewards: dict[Hashable, list[tuple[int, float]]] = defaultdict(list)
        self._varying_keys: set[Hashable] = set()  # of transitions with more than one reward
        self._varying_count, self._next_test_count = 0, 16.0  # their rewards, now and at the next test of instances

    def add_reward(self, step: int, transition: Hashable, instance_id: int, reward: float) -> None:
        """Raises ValueError once rewards depend on the instance, or those of `transition` at `step` follow a trend."""
        key = step, transition
        samples = self._rewards[key]
        samples.append((instance_id, reward))
        if reward == samples[0][1] and key not in self._varying_keys:
            return
        self._varying_keys.add(key)
        self._varying_count += 1
        if len(samples) in TREND_SAMPLE_SIZES and _has_trend(np.array([value for _, value in samples])):
            raise ValueError(REWARD_DRIFT_MESSAGE.format(step))
        if self._varying_count >= self._next_test_count:
            self._test_instances()

    def _test_instances(self) -> None:
        """One test for all transitions together: their e-values multiply, and noise anywhere counts against a fault."""
        log_evidence = sum(
            compute_dependence_evidence(Counter(self._rewards[key]), INSTANCE_CONCENTRATION)
            for key in self._varying_keys
        )
        if log_evidence > MIN_LOG_EVIDENCE:
            raise ValueError(DIFFERENT_INSTANCES_MESSAGE.format("the reward"))
        self._next_test_count = 1.1 * self._varying_count if log_evidence > NOISE_LOG_EVIDENCE else math.inf


def _has_trend(values: Float[Array, "n"]) -> bool:
    """The Mann-Kendall test. It ignores the smaller variance under ties, which makes it conservative."""
    count = len(values)
    concordance = abs(np.sign(np.tril(values[:, None] - values)).sum())
    standard_error = math.sqrt(count * (count - 1) * (2 * count + 5) / 18)
    return bool(concordance > max(MIN_TREND_Z_SCORE * standard_error, MIN_TREND_CORRELATION * math.comb(count, 2)))
