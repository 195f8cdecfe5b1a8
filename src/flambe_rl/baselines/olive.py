"""OLIVE (Jiang et al., 2017): optimism, and elimination of Q-functions by their average Bellman error."""

from __future__ import annotations

from typing import Any, Unpack

from flambe_rl.baselines.base import Options
from flambe_rl.baselines.decoys import Classes
from flambe_rl.baselines.elimination import DEFAULT_DELTA, DEFAULT_EPSILON, Eliminated, VersionSpace, run_elimination
from flambe_rl.simulation.opening import EnvLike


def olive(
    env: EnvLike,
    *,
    classes: Classes | None = None,
    reward: Any = None,
    epsilon: float = DEFAULT_EPSILON,
    delta: float = DEFAULT_DELTA,
    **options: Unpack[Options],
) -> Eliminated:
    """Search Proposition 3's Q-functions for one whose greedy policy earns what it predicts.

    Args:
        classes: A `Finite` for all steps, or one for each. For a `FiniteMDP`, by default the truth among decoys.
        reward: The known reward, of shape (H, S, K) or (S, K). By default that of a `FiniteMDP`.
        epsilon: It stops before the budget is spent once the policy is within this of the best.
        delta: The probability of eliminating the true candidate that the thresholds are set for.

    `options` are those of `Options`. Returns the policy with the episodes and steps that it took. Raises
    `NotApplicable` if the env lacks what the algorithm requires.
    """
    return run_elimination(VersionSpace, env, classes, reward, epsilon, delta, options)
