"""The paper's bounds as numbers. Those of Theorems 2 and 3 leave out constants and logarithmic factors, as it does."""

import math
from typing import NamedTuple

from flambe_rl.validation import validate_integer, validate_positive


class Settings(NamedTuple):
    n: float  # episodes for each step in each round
    rounds: float  # J_max
    beta: float | None  # the elliptical planner's threshold
    episodes: float  # in all


def _validate_inputs(
    horizon: int, actions: int, rank: int, epsilon: float, class_size: float, delta: float
) -> tuple[float, ...]:
    sizes = (
        validate_integer("horizon", horizon, 1),
        validate_integer("actions", actions, 1),
        validate_integer("rank", rank, 1),
    )
    return *map(float, sizes), validate_positive("epsilon", epsilon), mle_bound(class_size, delta) / 2


def theorem_2(
    horizon: int, actions: int, rank: int, epsilon: float, class_size: float, delta: float = 0.05
) -> Settings:
    """For the elliptical planner, to meet criterion (1) at `epsilon`. `class_size` is |Φ||Υ|.

    Returns the schedule for failure probability `delta`. Raises ValueError if an argument is out of range.
    """
    H, K, d, eps, log_factor = _validate_inputs(horizon, actions, rank, epsilon, class_size, delta)
    eps_tv = eps**4 / (H**8 * K**4 * d**2)
    n, rounds = log_factor / eps_tv, H**13 * d**5 * K**5 / eps**6
    return Settings(n, rounds, H**2 * K**2 * math.sqrt(eps_tv), H * n * rounds)


def theorem_3(
    horizon: int, actions: int, rank: int, epsilon: float, class_size: float, delta: float = 0.05
) -> Settings:
    """For the simplex planner; `rank` is the number of latents.

    The other arguments, the result and the errors are those of `theorem_2`.
    """
    H, K, d, eps, log_factor = _validate_inputs(horizon, actions, rank, epsilon, class_size, delta)
    n, rounds = H**9 * K**5 * d**4 * log_factor / eps**3, H * d + 1
    return Settings(n, rounds, None, H * n * rounds)


def mle_bound(class_size: float, delta: float = 0.05) -> float:
    """With probability 1 - δ, the MLE's expected squared TV errors, summed over the data, are at most this."""
    if not (validate_positive("delta", delta) < 1 <= validate_positive("class_size", class_size)):
        raise ValueError("delta must be below 1, and class_size at least 1")
    return 2 * math.log(class_size / delta)


def elliptical_rounds(rank: int, beta: float) -> float:
    """Algorithm 2 halts within this many rounds."""
    return 4 * validate_integer("rank", rank, 1) * math.log(1 + 4 / validate_positive("beta", beta)) / beta


def lower_bound_error(starts: int, episodes: int) -> float:
    """The least expected error of any learner on `envs.lower_bound(starts)`."""
    return (1 - 1 / validate_integer("starts", starts, 1)) ** validate_integer("episodes", episodes, 0) / 2
