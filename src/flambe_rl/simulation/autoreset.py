"""The autoreset mode of a `VectorEnv`: as declared, and verified against what the env does."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from flambe_rl.array_types import Array, Bool, Float, Int, Num
from flambe_rl.numerics.independence import ContingencyTable
from flambe_rl.simulation.protocol import FINAL_OBSERVATION_KEYS, call_reset

MAX_START_SAMPLES = 2048  # first observations that are compared between `reset` and autoreset
MAX_START_P_VALUE = 1e-3  # of new first observations, once every episode has also ended in the only known one
SUSPICIOUS_END_COUNT = 3  # final observations that equal the reset ones, before the sub-env is checked for aliasing


class Autoreset:
    """The `mode` of `env`. `open_sub_env` opens a sub-env of an `AsyncVectorEnv` in this process, or gives None."""

    def __init__(self, env: VectorEnv, open_sub_env: Callable[[], AbstractContextManager[gym.Env | None]]) -> None:
        unwrapped = env.unwrapped
        self._declared_mode = getattr(unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self.mode = AutoresetMode(self._declared_mode or AutoresetMode.NEXT_STEP)
        self._is_custom = not isinstance(unwrapped, SyncVectorEnv | AsyncVectorEnv)
        self._is_wrapped = unwrapped is not env  # a wrapper may change rewards and observations in any step
        self._start_table = ContingencyTable()
        self._start_count = 0
        self._explicit_starts = Counter[int]()
        self._end_observations = set[int]()
        self._novel_start_count = 0
        self._may_alias = isinstance(unwrapped, AsyncVectorEnv)
        self._equal_end_count = 0
        self._open_sub_env = open_sub_env
        if (
            isinstance(unwrapped, AsyncVectorEnv)
            and not unwrapped.shared_memory
            and self.mode == AutoresetMode.NEXT_STEP
        ):
            raise ValueError(
                "AsyncVectorEnv(shared_memory=False) keeps a pending autoreset across reset(), which corrupts the "
                "next episode; pass shared_memory=True or autoreset_mode=AutoresetMode.SAME_STEP"
            )

    def _build_error(self, evidence: str) -> ValueError:
        source = "declares" if self._declared_mode else "declares no autoreset_mode, which means"
        return ValueError(
            f"the vector env {source} {self.mode}, but {evidence}; set metadata['autoreset_mode'] to the mode that it "
            "implements, and with SAME_STEP return the last observations in info['final_obs']"
        )

    def read_final_observations(self, info: Any, env_index: Int[Array, "n"]) -> list[Any] | None:
        """The last observations of the ended envs at `env_index`, or None if the step returned them directly."""
        for key in FINAL_OBSERVATION_KEYS:
            if isinstance(info, Mapping):
                final_observations = (
                    [] if info.get(key) is None else [_select_sub_env(info[key], index) for index in env_index]
                )
            else:  # `DictInfoToList`
                final_observations = [info[index].get(key) for index in env_index] if info else []
            if final_observations and all(observation is not None for observation in final_observations):
                self.mode = AutoresetMode.SAME_STEP  # no other mode reports them, whatever the metadata says
                return final_observations
        if self.mode == AutoresetMode.SAME_STEP:
            raise self._build_error("an episode ended without info['final_obs']")
        return None

    def check_final_observations(self, final: Num[Array, "n D"], reset_observations: Num[Array, "n D"]) -> None:
        """Raise ValueError if the sub-envs of an `AsyncVectorEnv` overwrite `final` when they reset."""
        self._may_alias = self._may_alias and np.array_equal(final, reset_observations)
        self._equal_end_count += len(final)
        if not self._may_alias or self._equal_end_count < SUSPICIOUS_END_COUNT:
            return
        self._may_alias = False
        with self._open_sub_env() as env:
            if env is None or _reuses_buffer(env):
                raise ValueError(
                    "info['final_obs'] equals the observation after the same-step autoreset, as it does if the "
                    "sub-envs reuse one observation buffer; return a copy, or use AutoresetMode.NEXT_STEP"
                )

    def check_reset_step(self, reward: Float[Array, "n"], ended: Bool[Array, "n"]) -> None:
        """Raise ValueError if envs acted in the step that `NEXT_STEP` reserves for their reset."""
        if self._is_custom and (ended.any() or (reward.any() and not self._is_wrapped)):
            raise self._build_error("the step after an episode's end returned a reward or ended an episode")

    def check_partial_reset(self, before: Num[Array, "n D"], after: Num[Array, "n D"]) -> None:
        """Raise ValueError if a reset changed the observations of envs outside `reset_mask`."""
        if self._is_custom and not self._is_wrapped and not np.array_equal(before, after):
            raise self._build_error("reset(options={'reset_mask': ...}) also reset the other sub-envs")

    def check_starts(self, x: Num[Array, "n D"], is_autoreset: bool) -> None:
        """Raise ValueError once the first observations after autoresets differ from those after `reset`."""
        if not self._is_custom or self._start_count >= MAX_START_SAMPLES:
            return
        hashes = [hash(row.tobytes()) for row in x]
        self._start_count += len(x)
        self._explicit_starts.update([] if is_autoreset else hashes)
        self._novel_start_count += sum(value not in self._explicit_starts for value in hashes)
        p_value = (1 - self._explicit_starts.total() / self._start_count) ** self._novel_start_count
        ends_at_start = len(self._explicit_starts) == 1 and self._end_observations == self._explicit_starts.keys()
        if (ends_at_start and p_value < MAX_START_P_VALUE) or any(
            self._start_table.add(is_autoreset, value) for value in hashes
        ):
            raise self._build_error("its observations after an autoreset are not those of a new episode")

    def record_ends(self, x: Num[Array, "n D"]) -> None:
        """Note the observations that steps returned at the end of an episode, for `check_starts`."""
        if len(self._end_observations) < 2:
            self._end_observations.update(hash(row.tobytes()) for row in x)


def _select_sub_env(batch: Any, env_index: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: _select_sub_env(value, env_index) for key, value in batch.items()}
    return batch[env_index]


def _iterate_arrays(observation: Any) -> Iterator[Array]:
    if isinstance(observation, np.ndarray):
        yield observation
    elif isinstance(observation, Mapping | tuple):
        for part in observation.values() if isinstance(observation, Mapping) else observation:
            yield from _iterate_arrays(part)


def _reuses_buffer(env: gym.Env) -> bool:
    first, second = (call_reset(env)[0] for _ in range(2))
    is_same_container = isinstance(first, dict | list) and first is second
    return is_same_container or any(map(np.shares_memory, _iterate_arrays(first), _iterate_arrays(second)))
