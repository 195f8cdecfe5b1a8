"""Validation of what an env's `reset` and `step` return against the Gymnasium API."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from numbers import Number
from typing import Any

import gymnasium as gym
import numpy as np

from flambe_rl.array_types import Array, Bool, Float
from flambe_rl.data.values import FLOAT64_INTEGER_LIMIT
from flambe_rl.simulation.inspection import iterate_layers

MAX_REWARD = float(np.finfo(np.float32).max)  # plans are computed in float32
# The info keys of an episode's last observation in Gymnasium 1, Gymnasium 0.29 and Stable-Baselines3.
FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation", "terminal_observation")

_SIGNATURES = {
    "step": "step(action) must return the 5 values (observation, reward, terminated, truncated, info)",
    "reset": "reset(seed=, options=) must return the 2 values (observation, info)",
}
_LEGACY_ADVICE = "an env with the legacy gym API needs porting to Gymnasium, or a wrapper from Shimmy"
_SIGNATURE_ERROR = re.compile(r"values to unpack|cannot unpack|reset\(\) got an unexpected keyword argument")


def check_env_type(env: object, expectation: str) -> None:
    """Raise TypeError with `expectation` unless `env` is a Gymnasium `Env` or `VectorEnv`."""
    if not isinstance(env, gym.Env | gym.vector.VectorEnv):
        advice = f"; {_LEGACY_ADVICE}" if hasattr(env, "step") and hasattr(env, "reset") else ""
        raise TypeError(f"{expectation}, not {type(env).__name__}{advice}")


def call_reset(env: Any, **arguments: Any) -> Any:
    """The result of `env.reset(**arguments)`. Raises TypeError unless it is (observation, info)."""
    try:
        result = env.reset(**arguments)
    except (TypeError, ValueError) as error:
        _explain_signature_error(error, "reset")
        raise
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping | list | None)):
        raise TypeError(f"{_SIGNATURES['reset']}, but returned {result!r:.80}; {_LEGACY_ADVICE}")
    return result


def call_step(env: Any, action: Any) -> Any:
    """The result of `env.step(action)`. Raises TypeError unless it has five values."""
    try:
        result = env.step(action)
    except (TypeError, ValueError) as error:
        _explain_signature_error(error, "step")
        raise
    if not (isinstance(result, tuple | list) and len(result) == 5):
        description = f"{len(result)} values" if isinstance(result, tuple | list) else f"{result!r:.80}"
        raise TypeError(f"{_SIGNATURES['step']}, but returned {description}; {_LEGACY_ADVICE}")
    return result


def _explain_signature_error(error: Exception, method: str) -> None:
    """Name the API violation if a Gymnasium wrapper failed to call or unpack the inner env's `method`."""
    traceback_entry: Any = error.__traceback__
    while traceback_entry.tb_next:
        traceback_entry = traceback_entry.tb_next
    module = traceback_entry.tb_frame.f_globals.get("__name__", "")
    if module.startswith(("gymnasium.", __name__)) and _SIGNATURE_ERROR.search(str(error)):
        raise TypeError(f"{_SIGNATURES[method]}, but calling it failed with '{error}'; {_LEGACY_ADVICE}") from error


def step_single_env(env: gym.Env, action: Any) -> tuple[Any, float, bool, bool, Any]:
    """`env.step(action)` with a copied observation, a float reward and boolean flags."""
    obs, reward, terminated, truncated, info = call_step(env, action)
    if not (isinstance(reward, float | int) and -FLOAT64_INTEGER_LIMIT <= reward <= FLOAT64_INTEGER_LIMIT):
        reward = read_rewards(reward, 1)[0]
    if type(terminated) is not bool and type(terminated) is not np.bool_:
        terminated = read_flags("terminated", terminated, 1)[0]
    if type(truncated) is not bool and type(truncated) is not np.bool_:
        truncated = read_flags("truncated", truncated, 1)[0]
    if (terminated or truncated) and isinstance(info, Mapping):
        obs = _find_final_observation(env, obs, info)
    # Instances may write to the same array.
    if type(obs) is not int:
        obs = obs.copy() if type(obs) is np.ndarray else deepcopy(obs)
    return obs, reward, terminated, truncated, info


def _find_final_observation(env: gym.Env, obs: Any, info: Mapping[str, Any]) -> Any:
    """The observation in `info` of an env that resets itself, or else `obs`.

    An observation wrapper does not transform `info`, so under one that entry is in another format and is not used.
    """
    entries = [info[key] for key in FINAL_OBSERVATION_KEYS if not isinstance(info.get(key), bool | np.bool_ | None)]
    if not entries or any(isinstance(layer, gym.ObservationWrapper) for layer in iterate_layers(env)):
        return obs
    return entries[0]


def _read_numbers(name: str, value: Any, count: int, expected: str) -> Array:
    try:
        array = np.asarray(value)
        if array.dtype == object and all(isinstance(item, Number) for item in array.flat):
            array = array.astype(np.float64)
    except (TypeError, ValueError, OverflowError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf" or array.size != count:
        per_env = "" if count == 1 else f" for each of the {count} envs"
        raise ValueError(f"{name} must be {expected}{per_env}, but is {value!r:.80}")
    return array.reshape(count)


def read_rewards(value: Any, count: int) -> Float[Array, "count"]:
    """`count` rewards as a new float64 array. Raises ValueError for a value that is not a finite real number."""
    array = _read_numbers("the reward", value, count, "one real number")
    rewards, is_float = array.astype(np.float64), array.dtype.kind == "f"
    valid = np.abs(rewards) <= MAX_REWARD if is_float else np.abs(rewards) < FLOAT64_INTEGER_LIMIT
    if not valid.all():
        bound = f"{MAX_REWARD:.3g}" if is_float else "2**53 for an integer"
        raise ValueError(f"the reward is {array[~valid][0]}, but must be finite with a magnitude below {bound}")
    return rewards


def read_flags(name: str, value: Any, count: int) -> Bool[Array, "count"]:
    """`count` flags as a new boolean array. Raises ValueError for a value other than a boolean, 0 or 1."""
    array = _read_numbers(name, value, count, "one boolean")
    if array.dtype != bool and not ((array == 0) | (array == 1)).all():
        raise ValueError(f"{name} must be a boolean, 0 or 1, but is {value!r:.80}")
    return array.astype(bool)


@dataclass(slots=True)
class _ValidatedEnv:
    """Validates and copies the results of a sub-env before `SyncVectorEnv` casts or aliases them."""

    env: gym.Env

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = call_reset(self.env, **arguments)
        return deepcopy(obs), info

    def step(self, action: Any) -> Any:
        return step_single_env(self.env, action)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)


@contextmanager
def validate_sub_envs(env: gym.vector.VectorEnv) -> Iterator[None]:
    """Wrap the sub-envs of the `SyncVectorEnv` inside `env` in `_ValidatedEnv`, and restore them on exit."""
    unwrapped: Any = env.unwrapped
    sub_envs, unwrapped.envs = unwrapped.envs, list(map(_ValidatedEnv, unwrapped.envs))
    try:
        yield
    finally:
        unwrapped.envs = sub_envs
