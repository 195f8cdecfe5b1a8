"""Environments for testing exploration, registered with Gymnasium on import."""

import gymnasium as gym

from flambe_rl.envs.finite import FiniteMDP
from flambe_rl.envs.generators import (
    hard_to_reach,
    low_rank_lock,
    lower_bound,
    matching_kernel,
    proposition_1,
    proposition_2,
    random_block,
    random_signed,
    random_simplex,
)

__all__ = [
    "FiniteMDP",
    "hard_to_reach",
    "low_rank_lock",
    "lower_bound",
    "matching_kernel",
    "proposition_1",
    "proposition_2",
    "random_block",
    "random_signed",
    "random_simplex",
]

_LOCK_VARIANTS: dict[str, dict] = {
    "Lock-v0": {},
    "SimplexLock-v0": {"temperature": 0.2},
    "DistractorLock-v0": {"distractors": 8},
    "DenseLock-v0": {"dense": True},
    "SeparableLock-v0": {"separable": True},
}

for _name, _args in _LOCK_VARIANTS.items():
    gym.register(
        f"flambe_rl/{_name}",
        entry_point="flambe_rl.envs.lock:Lock",
        vector_entry_point="flambe_rl.envs.lock:VectorLock",
        kwargs=_args,
    )

# Each generator is registered under its name in CamelCase, such as flambe_rl/RandomSimplex-v0.
for _name in sorted({*__all__} - {"FiniteMDP", "matching_kernel"}):
    gym.register(f"flambe_rl/{_name.title().replace('_', '')}-v0", f"{__name__}:{_name}")
