"""The combination lock of Misra et al. (2020), with variants after Zhang et al. (2022) and Du et al. (2019)."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property
from inspect import signature
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from flambe_rl.array_types import Array, Float, Int
from flambe_rl.numerics.arrays import encode_one_hot, sample_categorical, softmax
from flambe_rl.validation import validate_integer

OPENING_REWARD = 1.0
SMALL_REWARD = 0.1  # for dying, half of the time; or, in the dense lock, for each right action
SLIP_PROBABILITY = (
    0.1  # in the separable lock, the probability that a right action leads to the next live state instead of its own
)


@cache
def _build_hadamard(size: int) -> Float[Array, "size size"]:
    from scipy.linalg import hadamard

    return hadamard(size, np.float32)


@dataclass(frozen=True)
class LockRules:
    """The lock's settings and its dynamics on batches. States 0..live_states-1 are live, the next is dead."""

    horizon: int = 10
    actions: int = 10
    live_states: int = 2
    noise: float = 0.1
    distractors: int = 0  # further coordinates, each a fresh ±1 at every step
    temperature: float = 0.0  # if positive, actions apply to a state drawn from softmax(noisy state / it)
    dense: bool = False
    clock: bool = True  # whether observations show the step
    combination_seed: int = 0
    # Whether each live state is led to by an action of its own: the combination's, and those that follow it.
    # The state and action before then tell all states apart, which is what PCID assumes.
    separable: bool = False

    def __post_init__(self) -> None:
        for name, minimum in (("horizon", 1), ("actions", 2), ("live_states", 1), ("distractors", 0)):
            validate_integer(name, getattr(self, name), minimum)
        validate_integer("combination_seed", self.combination_seed, 0)
        if not (self.noise >= 0 and self.temperature >= 0):
            raise ValueError("noise and temperature must not be negative")
        if self.separable and self.actions <= self.live_states:
            raise ValueError("a separable lock needs more actions than live states")

    @cached_property
    def combination(self) -> Int[Array, "H states"]:
        """The right action of each state at each step. The dead state has none."""
        rng = np.random.default_rng(self.combination_seed)
        correct = rng.integers(self.actions, size=(self.horizon, self.live_states))
        return np.pad(correct, ((0, 0), (0, 1)), constant_values=-1)

    @cached_property
    def noisy_width(self) -> int:
        return self.live_states + 1 + (self.horizon + 1) * self.clock

    @cached_property
    def mixing(self) -> Float[Array, "used D"]:
        used_width = self.noisy_width + self.distractors
        return _build_hadamard(1 << (used_width - 1).bit_length())[:used_width]

    @property
    def observation_space(self) -> gym.spaces.Box:
        bound = np.finfo(np.float32).max
        return gym.spaces.Box(-bound, bound, self.mixing.shape[1:], np.float32)

    def sample_start(self, n: int, rng: np.random.Generator) -> tuple[Int[Array, "n"], Float[Array, "n D"]]:
        return self._sample_observation(rng.integers(self.live_states, size=n), 0, rng)

    def sample_step(
        self, state: Int[Array, "n"], action: Int[Array, "n"], h: int, rng: np.random.Generator
    ) -> tuple[Int[Array, "n"], Float[Array, "n D"], Float[Array, "n"]]:
        """The next states, their observations and the rewards."""
        if h >= self.horizon:
            raise gym.error.ResetNeeded("the episode is over")
        dead_state, uniform_draw = self.live_states, rng.random(len(state))
        correct, live_state = action == self.combination[h, state], (uniform_draw * dead_state).astype(int)
        if self.separable:
            action_offset = (action - self.combination[h, state]) % self.actions
            correct, live_state = (
                (action_offset < dead_state) & (state != dead_state),
                (state + action_offset + (uniform_draw < SLIP_PROBABILITY)) % dead_state,
            )
        reward = correct * (OPENING_REWARD if h == self.horizon - 1 else SMALL_REWARD * self.dense)
        if not self.dense:
            reward += SMALL_REWARD * (~correct & (state != dead_state) & (uniform_draw < 0.5))
        return *self._sample_observation(np.where(correct, live_state, dead_state), h + 1, rng), reward

    def features(self, obs: Any, action: Any, step: int) -> Float[Array, "n d"]:
        """The true φ: the probability of each state that the action may apply to, times one-hot(action).

        Without a temperature that state is decoded, which at the default noise fails once in 10¹² times.
        """
        states = self.live_states + 1
        unmixed = obs @ self.mixing[:states].T / self.mixing.shape[1]
        state = (
            softmax(unmixed / self.temperature)
            if self.temperature and step
            else encode_one_hot(unmixed.argmax(1), states)
        )
        return (state[:, :, None] * encode_one_hot(action, self.actions)[:, None]).reshape(len(obs), -1)

    def _sample_observation(
        self, state: Int[Array, "n"], h: int, rng: np.random.Generator
    ) -> tuple[Int[Array, "n"], Float[Array, "n D"]]:
        n, states = len(state), self.live_states + 1
        unmixed = rng.standard_normal((n, self.noisy_width), np.float32)
        unmixed *= self.noise
        unmixed[np.arange(n), state] += 1
        if self.clock:
            unmixed[:, states + h] += 1
        if self.temperature and h > 0:
            state = sample_categorical(softmax(unmixed[:, :states] / self.temperature), rng)
        if self.distractors:
            bits = rng.integers(2, size=(n, self.distractors)).astype(np.float32)
            unmixed = np.concatenate([unmixed, 2 * bits - 1], 1)
        return state, unmixed @ self.mixing


class Lock(gym.Env):
    """One lock; `LockRules` lists the arguments. `info["state"]` is the state that the next action applies to."""

    def __init__(self, render_mode: None = None, **settings: Any) -> None:
        self.rules = LockRules(**settings)
        self.horizon, self.features = self.rules.horizon, self.rules.features
        self.observation_space = self.rules.observation_space
        self.action_space = gym.spaces.Discrete(self.rules.actions)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._h = 0
        self._state, obs = self.rules.sample_start(1, self.np_random)
        return obs[0], {"state": int(self._state[0])}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < self.rules.actions:
            raise ValueError(f"action {action} is outside {self.action_space}")
        self._state, obs, reward = self.rules.sample_step(self._state, action, self._h, self.np_random)
        self._h += 1
        return obs[0], float(reward[0]), self._h == self.horizon, False, {"state": int(self._state[0])}


class VectorLock(VectorEnv):
    """Many locks with one combination. Their episodes end together."""

    metadata: ClassVar[dict[str, Any]] = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # type: ignore[misc]

    # Names the arguments in `settings`: an id runs in its vector form only if that form names each argument.
    __signature__ = signature(LockRules)

    def __init__(self, num_envs: int = 1, render_mode: None = None, **settings: Any) -> None:
        self.rules, self.num_envs = LockRules(**settings), num_envs
        self.horizon, self.features = self.rules.horizon, self.rules.features
        self.single_observation_space = self.rules.observation_space
        self.single_action_space = gym.spaces.Discrete(self.rules.actions)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._h = 0
        self._state, obs = self.rules.sample_start(self.num_envs, self.np_random)
        return obs, {"state": self._state}

    def step(self, actions: Any) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        if self._h == self.horizon:
            obs, reward = self.reset()[0], np.zeros(self.num_envs)
        else:
            self._state, obs, reward = self.rules.sample_step(self._state, actions, self._h, self.np_random)
            self._h += 1
        terminated = np.full(self.num_envs, self._h == self.horizon)
        return obs, reward, terminated, np.zeros(self.num_envs, bool), {"state": self._state}
