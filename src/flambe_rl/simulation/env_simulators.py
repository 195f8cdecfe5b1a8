"""Simulators over Gymnasium envs: several single envs, or one vector env."""

from __future__ import annotations

import math
import time
from abc import abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from copy import deepcopy
from typing import Any
from uuid import uuid4

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from flambe_rl.array_types import Array, Bool, Int, Num
from flambe_rl.data.spaces import Codec
from flambe_rl.simulation import inspection, protocol
from flambe_rl.simulation.autoreset import Autoreset
from flambe_rl.simulation.simulator import MAX_SEED, Simulator, StepResult

MAX_SEQUENTIAL_ENVS = 32  # of an env given by id or factory: enough to amortise the cost of a policy call
MAX_NATIVE_ENVS = 256  # of an env that is vectorised natively
MAX_MEASURED_STEPS = 3  # at most, to count how often wrappers repeat an action; the count may be random


class _EnvSimulator(Simulator):
    """Owns the envs that `make_env` returns. Without `make_env`, the only env is the caller's and stays open."""

    def __init__(self, make_env: Callable[..., Any] | None, num_envs: int | None) -> None:
        self._make_env, self.num_envs = make_env, num_envs
        self._envs: dict[int, Any] = {}
        self._instance_ids: dict[int, int] = {}

    def _register_env(self, key: int, env: Any) -> None:
        protocol.check_env_type(env, "the factory must return a Gymnasium env")
        self._envs[key], self._instance_ids[key] = env, uuid4().int >> 66
        inspection.check_statistics_are_frozen(env)

    def _get_env(self, key: int, *arguments: Any) -> Any:
        if key not in self._envs:
            assert self._make_env
            self._register_env(key, self._make_env(*arguments))
        return self._envs[key]

    def _read_step_limit(self, env: Any) -> None:
        limits = inspection.find_step_limits(env)
        self.step_limit = min((limit.steps for limit in limits), default=None)
        self._may_repeat = any(limit.may_repeat for limit in limits)

    def close(self) -> None:
        with ExitStack() as stack:  # closes the others if one raises
            while self._make_env and self._envs:
                stack.callback(self._envs.popitem()[1].close)

    def measure_step_limit(self) -> None:
        env_count = self.count_envs(1)
        if not self._may_repeat or (self.budget and not self.budget.can_afford_check(env_count, MAX_MEASURED_STEPS)):
            return
        self._may_repeat = False
        limits = inspection.find_step_limits(self._get_first_env())
        env_index, repeats = np.arange(env_count), []
        with inspection.count_steps([limit.layer for limit in limits]) as counts:
            self.reset_instances(env_index, 0)
            remaining = np.array([limit.steps for limit in limits]) - counts
            for step_count in range(1, MAX_MEASURED_STEPS + 1):  # noqa: B007
                counts[:] = 0
                result = self.step(env_index, 0 * env_index)
                if result.terminated.any() or result.truncated.any():  # which cuts the repetition short
                    break
                repeats.append(counts.copy())
                if counts.max() <= 1:
                    break
        if self.budget:
            self.budget.charge_check(env_count, env_count * step_count)
        if repeats:
            self.step_limit = math.ceil((remaining / np.maximum(np.min(repeats, 0), 1)).min())

    @abstractmethod
    def _get_first_env(self) -> Any: ...


class SequentialSimulator(_EnvSimulator):
    """Single envs, stepped in turn."""

    is_lockstep, can_replay = False, True

    def attach_env(self, env: gym.Env) -> SequentialSimulator:
        self._register_env(0, env)
        self.codec = Codec.from_spaces(env.observation_space, env.action_space)
        self._read_step_limit(env)
        self._max_env_count = None if self._make_env and self.num_envs != 1 else 1
        return self

    def _get_first_env(self) -> gym.Env:
        return self._get_env(0)

    def count_envs(self, episodes: int) -> int:
        if self._max_env_count is None and episodes > 1:
            self._max_env_count = min(MAX_SEQUENTIAL_ENVS, self.num_envs or MAX_SEQUENTIAL_ENVS)
            if self._get_env(0).unwrapped is self._get_env(1).unwrapped:  # a factory such as `lambda: env`
                del self._envs[1]
                self._max_env_count = 1
        return min(episodes, self._max_env_count or 1)

    def _reset_instance(self, index: int, seed: int) -> Any:
        env = self._get_env(index)
        self.call_start_time = time.monotonic()
        obs = protocol.call_reset(env, seed=seed)[0]
        self.call_start_time = None
        return deepcopy(obs)

    def reset(self, env_count: int, rng: np.random.Generator) -> Num[Array, "envs D"]:
        self.seeds = rng.integers(MAX_SEED, size=env_count)
        x = self.codec.encode_list(
            [self._reset_instance(*pair) for pair in enumerate(self.seeds[self.env_slice].tolist())]
        )
        indices = np.clip(np.arange(env_count) - self.env_slice.start, 0, len(x) - 1)
        self.instance_ids = np.array([self._instance_ids[index] for index in indices.tolist()])
        return x[indices]

    def reset_instances(self, env_index: Int[Array, "n"], seed: int) -> Num[Array, "n D"]:
        return self.codec.encode_list([self._reset_instance(index, seed) for index in env_index.tolist()])

    def step(self, env_index: Int[Array, "n"], action: Int[Array, "n"]) -> StepResult:
        results = []
        for index, action_index in zip((env_index - self.env_slice.start).tolist(), action.tolist(), strict=True):
            self.call_start_time = time.monotonic()
            results.append(protocol.step_single_env(self._envs[index], self.codec.decode_action(action_index)))
        self.call_start_time = None
        obs, reward, terminated, truncated, _ = zip(*results, strict=True)
        end_flags = np.array(terminated, bool), np.array(truncated, bool)
        return StepResult(self.codec.encode_list(obs), np.array(reward, np.float64), *end_flags)


class VectorSimulator(_EnvSimulator):
    """A `VectorEnv` in any autoreset mode. If `is_native`, `make_env` takes the number of sub-envs."""

    is_lockstep = True
    _autoreset_count = 0

    def attach_env(self, env: VectorEnv, is_native: bool = False) -> VectorSimulator:
        self._is_native = is_native
        self.can_replay = not is_native
        self._env_count = env.num_envs
        self._register_env(env.num_envs, env)
        if self.num_envs and env.num_envs > self.num_envs:
            raise ValueError(f"num_envs is {self.num_envs}, but the vector env has {env.num_envs} sub-envs")
        self.codec = Codec.from_spaces(env.single_observation_space, env.single_action_space)
        self._autoreset = Autoreset(env, self._open_sub_env)
        self._read_step_limit(env)
        return self

    def _get_first_env(self) -> VectorEnv:
        return self._get_env(self._env_count, *[self._env_count] * self._is_native)

    def _open_sub_env(self) -> Any:
        """A context with a sub-env of an `AsyncVectorEnv` in this process, or None if `num_envs` forbids it."""
        if self.num_envs == self._env_count:
            return nullcontext()
        return closing(self._get_first_env().unwrapped.env_fns[0]())  # type: ignore[attr-defined]

    def measure_step_limit(self) -> None:
        if not inspection.has_hidden_wrappers(self._get_first_env()):
            return super().measure_step_limit()
        with self._open_sub_env() as env:
            if env is not None:
                sub_simulator = SequentialSimulator(None, None).attach_env(env)
                sub_simulator.budget = self.budget
                sub_simulator.measure_step_limit()
                self.step_limit = sub_simulator.step_limit or self.step_limit

    def count_envs(self, episodes: int) -> int:
        return min(episodes, MAX_NATIVE_ENVS, self.num_envs or MAX_NATIVE_ENVS) if self._is_native else self._env_count

    def _call_env(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self.call_start_time = time.monotonic()
        with protocol.validate_sub_envs(self._env) if isinstance(self._env.unwrapped, SyncVectorEnv) else nullcontext():
            result = function(self._env, *arguments, **options)
        self.call_start_time = None
        return result

    def _reset_all(self, seed: int) -> None:
        self._env = self._get_first_env()
        self._x = self.codec.encode(self._call_env(protocol.call_reset, seed=seed)[0])
        self._resetting_mask = np.zeros(self._env_count, bool)

    def reset(self, env_count: int, rng: np.random.Generator) -> Num[Array, "envs D"]:
        if (
            self.num_envs and env_count != self._env_count
        ):  # without a cap, native envs of other sizes stay open for reuse
            self.close()
        self._env_count = env_count
        seed = int(rng.integers(MAX_SEED - env_count))
        self._reset_all(seed)
        self._autoreset.check_starts(self._x, is_autoreset=False)
        self.seeds, self.instance_ids = (
            seed + np.arange(env_count),
            self._instance_ids[env_count] + np.arange(env_count),
        )
        return self._x

    def reset_instances(self, env_index: Int[Array, "n"], seed: int) -> Num[Array, "n D"]:
        self._reset_all(max(seed - int(env_index[0]), 0))  # sub-env i gets the vector env's seed plus i
        return self._x[env_index]

    def step(self, env_index: Int[Array, "n"], action: Int[Array, "n"]) -> StepResult:
        # A sub-env that is resetting ignores its action. Varying that action exposes an env that does not.
        actions = np.full(self._env_count, self._autoreset_count % self.codec.num_actions, np.intp)
        actions[env_index] = action
        obs, reward, terminated, truncated, info = self._call_env(
            protocol.call_step, self.codec.decode_actions(actions)
        )
        self._x, reward = self.codec.encode(obs), protocol.read_rewards(reward, self._env_count)
        terminated = protocol.read_flags("terminated", terminated, self._env_count)
        truncated = protocol.read_flags("truncated", truncated, self._env_count)
        if self._resetting_mask.any():
            self._autoreset.check_reset_step(
                reward[self._resetting_mask], (terminated | truncated)[self._resetting_mask]
            )
            self._autoreset.check_starts(self._x[self._resetting_mask], is_autoreset=True)
            self._resetting_mask[:] = False
        x, ended = self._x[env_index], (terminated | truncated)[env_index]
        if ended.any() and (final_observations := self._autoreset.read_final_observations(info, env_index[ended])):
            x[ended] = self.codec.encode_list(final_observations)
            self._autoreset.check_final_observations(x[ended], self._x[env_index[ended]])
            self._autoreset.check_starts(self._x[env_index[ended]], is_autoreset=True)
        elif ended.any():
            self._autoreset.record_ends(x[ended])
        return StepResult(x, reward[env_index], terminated[env_index], truncated[env_index])

    def reset_finished(self, ended: Bool[Array, "envs"]) -> Num[Array, "envs D"] | None:
        if self._autoreset.mode == AutoresetMode.NEXT_STEP:
            self._resetting_mask, self._autoreset_count = ended.copy(), self._autoreset_count + 1
            return None
        if self._autoreset.mode == AutoresetMode.DISABLED:
            x = self.codec.encode(self._call_env(protocol.call_reset, options={"reset_mask": ended.copy()})[0])
            self._autoreset.check_partial_reset(self._x[~ended], x[~ended])
            self._x = x
        return self._x

    def get_observations(self) -> Num[Array, "envs D"]:
        return self._x
