"""A finite low rank MDP, built from arrays."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np

from flambe_rl.array_types import Array, Float
from flambe_rl.numerics.arrays import normalize_rows
from flambe_rl.validation import find_distribution_error, validate_array, validate_integer

MAX_KERNEL_ENTRIES = 50_000_000  # in the transition tables of all distinct steps


class FiniteMDP(gym.Env):
    """T_h(s'|s, a) = ⟨phi[h, s, a], mu[h, :, s']⟩. The observation is the state; episodes are truncated at H.

    Args:
        phi: Shape (H, S, K, d), or (S, K, d) for all steps.
        mu: Shape (H, d, S), or (d, S) for all steps.
        start: The first state's distribution, shape (S,). By default uniform.
        reward: Shape (H, S, K) or (S, K). By default zero.
        horizon: Needed only if no array has an axis for the step.
    """

    def __init__(self, phi: Any, mu: Any, start: Any = None, reward: Any = None, horizon: int | None = None) -> None:
        phi, mu = validate_array("phi", phi, "H S K d", "S K d"), validate_array("mu", mu, "H d S", "d S")
        states, actions, d = phi.shape[-3:]
        reward = np.zeros((states, actions)) if reward is None else validate_array("reward", reward, "H S K", "S K")
        start = np.full(states, 1 / states) if start is None else validate_array("start", start, "S")
        arrays = {"phi": (phi, (states, actions, d)), "mu": (mu, (d, states)), "reward": (reward, (states, actions))}
        lengths = [len(array) for array, shape in arrays.values() if array.ndim > len(shape)]
        if horizon is None and not lengths:
            raise ValueError("give a horizon, or arrays with an axis for the step")
        self.horizon = validate_integer("horizon", lengths[0] if horizon is None else horizon, 1)
        for name, (array, shape) in (arrays | {"start": (start, (states,))}).items():
            if array.shape not in (shape, (self.horizon, *shape)):
                expected = (self.horizon, *shape) if array.ndim > len(shape) else shape
                raise ValueError(f"{name} must have shape {expected}, but has shape {array.shape}")
        validate_table_size(self.horizon if phi.ndim + mu.ndim > 5 else 1, states, actions)
        kernel = phi @ mu[..., None, :, :]
        if message := find_distribution_error("(phi @ mu)", kernel) or find_distribution_error("start", start):
            raise ValueError(message)

        def broadcast_steps(array: Array, axes: int) -> Array:
            return np.broadcast_to(array, (self.horizon, *array.shape[-axes:]))

        kernel = normalize_rows(np.maximum(kernel, 0))
        self.phi: Float[Array, "H S K d"] = broadcast_steps(phi, 3)
        self.mu: Float[Array, "H d S"] = broadcast_steps(mu, 2)
        self.kernel: Float[Array, "H S K S"] = broadcast_steps(kernel, 3)
        self.reward: Float[Array, "H S K"] = broadcast_steps(reward, 2)
        self.start: Float[Array, "S"] = normalize_rows(np.maximum(start, 0))
        self._cumulative = broadcast_steps(kernel.cumsum(-1), 3)
        self.observation_space, self.action_space = gym.spaces.Discrete(states), gym.spaces.Discrete(actions)

    @classmethod
    def from_kernel(cls, kernel: Any, **options: Any) -> FiniteMDP:
        """From T itself, of shape (H, S, K, S) or (S, K, S), with the trivial factors φ = T and μ = I."""
        kernel = validate_array("kernel", kernel, "H S K S", "S K S")
        if kernel.shape[-3] != kernel.shape[-1]:
            raise ValueError(f"kernel must have as many next states as states, but has shape {kernel.shape}")
        if message := find_distribution_error("kernel", kernel):
            raise ValueError(message)
        return cls(kernel, np.eye(kernel.shape[-1]), **options)

    def features(self, obs: Any, action: Any, step: int) -> Float[Array, "n d"]:
        """The true φ, in the form that `lsvi_ucb` takes."""
        return self.phi[step, obs, action]

    def _sample_state(self, cumulative: Float[Array, "S"]) -> int:
        return int(cumulative.searchsorted(self.np_random.random() * cumulative[-1], "right"))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._h, self._state = 0, self._sample_state(self.start.cumsum())
        return self._state, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if self._h == self.horizon:
            raise gym.error.ResetNeeded("the episode is over")
        if not 0 <= action < self.reward.shape[2]:
            raise ValueError(f"action {action} is outside {self.action_space}")
        index = self._h, self._state, action
        self._h, self._state = self._h + 1, self._sample_state(self._cumulative[index])
        return self._state, float(self.reward[index]), False, self._h == self.horizon, {}


def validate_table_size(steps: int, states: int, actions: int) -> None:
    if (entry_count := steps * states * actions * states) > MAX_KERNEL_ENTRIES:
        raise ValueError(
            f"the transition tables would have {entry_count:,} entries; the limit is {MAX_KERNEL_ENTRIES:,}"
        )
