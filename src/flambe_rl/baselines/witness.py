"""Witness-rank elimination (Sun et al., 2019): optimism, and elimination of models by their witnessed misfit."""

from __future__ import annotations

import math
from typing import Any, Unpack

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Int
from flambe_rl.baselines.base import Options
from flambe_rl.baselines.decoys import Classes
from flambe_rl.baselines.elimination import (
    DEFAULT_DELTA,
    DEFAULT_EPSILON,
    Eliminated,
    VersionSpace,
    compute_bernstein_bound,
    run_elimination,
)
from flambe_rl.models.finite import Finite
from flambe_rl.simulation.opening import EnvLike


class ModelVersionSpace(VersionSpace):
    """The test functions are the candidates' own value functions, which the Bellman tests cover, and the Scheffé
    sets {T' > T} between kernels, which witness any distance in total variation."""

    def __init__(self, classes: list[Finite], reward: Float[Array, "H S K"], log_factor: float) -> None:
        super().__init__(classes, reward, log_factor)
        self._surviving_pairs = [np.arange(len(step.pairs)) for step in classes]
        self._counts = np.zeros((*reward.shape, reward.shape[1]))

    def get_allowed_pairs(self, h: int) -> Int[Array, "P"]:
        return self._surviving_pairs[h]

    def observe_counts(self, counts: Float[Array, "H S K S"]) -> None:
        self._counts += counts
        self._surviving_pairs = [
            pairs[self._test_kernels(h)] if counts[h].any() else pairs for h, pairs in enumerate(self._surviving_pairs)
        ]

    def _test_kernels(self, h: int) -> Bool[Array, "P"]:
        visits, kernels = self._counts[h].sum(-1), self.classes[h].kernels[self._surviving_pairs[h]]
        counts, kernels, visits = self._counts[h][visits > 0], kernels[:, visits > 0], visits[visits > 0]

        def is_consistent(kernel: Float[Array, "seen S"]) -> bool:
            sets = kernels > kernel
            probability = (sets * kernel).sum(-1)
            misfit = (sets * counts).sum((1, 2)) - probability @ visits
            limit = compute_bernstein_bound(
                visits.sum(), (probability * (1 - probability)) @ visits, 1, self.log_factor + math.log(len(sets))
            )
            return bool((np.abs(misfit) <= limit).all())

        return np.array([is_consistent(kernel) for kernel in kernels], bool)


def witness(
    env: EnvLike,
    *,
    classes: Classes | None = None,
    reward: Any = None,
    epsilon: float = DEFAULT_EPSILON,
    delta: float = DEFAULT_DELTA,
    **options: Unpack[Options],
) -> Eliminated:
    """Search the models ⟨φ, μ⟩ for one whose optimal policy earns what it predicts. The settings are `olive`'s.

    `options` are those of `Options`. Returns the policy with the episodes and steps that it took. Raises
    `NotApplicable` if the env lacks what the algorithm requires.
    """
    return run_elimination(ModelVersionSpace, env, classes, reward, epsilon, delta, options)
