"""What an env's wrappers and attributes declare: its step limit, running statistics and native vector form."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from flambe_rl.array_types import Array, Int

# The `step` methods of these classes call the inner env's `step` exactly once.
_SINGLE_STEP_WRAPPERS = (
    *(gym.Wrapper, gym.ObservationWrapper, gym.ActionWrapper, gym.RewardWrapper, VectorWrapper, SyncVectorEnv),
    *(wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, wrappers.RecordEpisodeStatistics),
)
_SINGLE_STEP_METHODS = {wrapper.step for wrapper in _SINGLE_STEP_WRAPPERS}
_FALLBACK_ATTRIBUTES = ("horizon", "max_steps")  # read if nothing is known to enforce a limit


class StepLimit(NamedTuple):
    """`layer` truncates after `steps` calls of its own `step`."""

    layer: Any
    steps: int
    may_repeat: bool  # whether a wrapper around `layer` may step it several times in one step


def iterate_layers(env: Any) -> Iterator[Any]:
    """`env` and what it wraps, outermost first. A `SyncVectorEnv` is followed into its first sub-env."""
    yield env
    if isinstance(env, gym.Wrapper | VectorWrapper):
        yield from iterate_layers(env.env)
    elif isinstance(env, SyncVectorEnv):
        yield from iterate_layers(env.envs[0])


def _get_attribute(layer: Any, name: str) -> Any:
    if isinstance(layer, AsyncVectorEnv):
        return layer.get_attr(name)[0] if all(layer.call("has_wrapper_attr", name)) else None
    return getattr(layer, name, None)


def find_step_limits(env: gym.Env | VectorEnv) -> list[StepLimit]:
    """The limits that `env` enforces, or else the one that it declares. Empty if there is none."""
    enforced, declared, may_repeat = [], [], False
    for layer in iterate_layers(env):
        names = ["_max_episode_steps"]  # `TimeLimit`
        if isinstance(layer, VectorEnv):
            names.append("max_episode_steps")
        # MiniGrid's convention. An env that also declares a horizon may use these attributes for something else.
        if _get_attribute(layer, "step_count") is not None and _get_attribute(layer, "horizon") is None:
            names.append("max_steps")
        enforced += [StepLimit(layer, _get_attribute(layer, name), may_repeat) for name in names]
        values = [_get_attribute(layer, name) for name in _FALLBACK_ATTRIBUTES]
        if layer is env.unwrapped and layer.spec:
            values.insert(0, layer.spec.max_episode_steps)
        declared += [StepLimit(layer, value, may_repeat=False) for value in values]
        may_repeat |= type(layer).step not in _SINGLE_STEP_METHODS
    enforced, declared = (
        [limit._replace(steps=int(limit.steps)) for limit in limits if isinstance(limit.steps, int | np.integer)]
        for limits in (enforced, declared)
    )
    return enforced or declared[:1]


@contextmanager
def count_steps(layers: list[Any]) -> Iterator[Int[Array, "layers"]]:
    """An array that counts the calls of each layer's `step` while the context is open."""
    from unittest.mock import patch  # imports asyncio, which would slow the command's start

    counts = np.zeros(len(layers), int)

    def call_step(index: int, step: Callable[[Any], Any], action: Any) -> Any:
        counts[index] += 1
        return step(action)

    with ExitStack() as stack:
        for index, layer in enumerate(layers):
            stack.enter_context(patch.object(layer, "step", partial(call_step, index, layer.step)))
        yield counts


def has_hidden_wrappers(env: gym.Env | VectorEnv) -> bool:
    """Whether `env` is an `AsyncVectorEnv` whose sub-envs have wrappers that attribute look-ups cannot resolve."""
    if not isinstance(env.unwrapped, AsyncVectorEnv):
        return False
    description = env.unwrapped.call("__str__")[0]
    for wrapper in (wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker):  # as `make` nests them
        description = description.removeprefix(f"<{wrapper.__name__}")
    return re.fullmatch(r"<\w+( instance|<[^<]*)>+", description) is None


def check_statistics_are_frozen(env: gym.Env | VectorEnv) -> None:
    """Raise ValueError if a Gymnasium normalisation wrapper of `env` updates its statistics."""
    for layer in iterate_layers(env):
        if _get_attribute(layer, "update_running_mean") is True:
            name = "NormalizeObservation or NormalizeReward" if layer is env.unwrapped else type(layer).__name__
            raise ValueError(
                f"{name} updates its running statistics, so the same state gives different values over time; remove "
                "the wrapper (observations are scaled from the data anyway), or freeze the statistics with "
                "update_running_mean = False"
            )


def has_equivalent_vector_form(spec: EnvSpec) -> bool:
    """Whether `spec` has a vector entry point that names each of the env's arguments as a parameter.

    One that takes an argument only through `**kwargs` may ignore it.
    """
    entry_point = spec.vector_entry_point
    if not entry_point or spec.additional_wrappers:
        return False
    parameters = inspect.signature(entry_point if callable(entry_point) else load_env_creator(entry_point)).parameters
    return {*spec.kwargs, *(["max_episode_steps"] if spec.max_episode_steps else [])} <= parameters.keys()
