"""Privileged information about an env that some baselines require."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

import gymnasium as gym
from gymnasium import vector

from flambe_rl.envs.finite import FiniteMDP
from flambe_rl.simulation.opening import EnvLike

# An env inside one of these wrappers has other observations or actions than the algorithm sees.
_TRANSFORM_WRAPPERS = (
    gym.ObservationWrapper,
    gym.ActionWrapper,
    vector.VectorObservationWrapper,
    vector.VectorActionWrapper,
)


def list_env_layers(env: EnvLike, env_args: Mapping[str, Any] | None) -> list[Any]:
    """The env and what it wraps, from the outside in, as far as observations and actions mean the same."""
    if isinstance(env, gym.Env | vector.VectorEnv):
        return list(_iterate_layers(env))
    with closing(gym.make(env, **(env_args or {})) if isinstance(env, str) else env()) as instance:
        return list(_iterate_layers(instance))


def _iterate_layers(env: Any) -> Iterator[Any]:
    yield env
    if isinstance(env, vector.SyncVectorEnv):
        yield from _iterate_layers(env.envs[0])
    elif (
        isinstance(env, gym.Wrapper | vector.VectorWrapper)
        and not isinstance(env, _TRANSFORM_WRAPPERS)
        and (env.observation_space, env.action_space) == (env.env.observation_space, env.env.action_space)
    ):
        yield from _iterate_layers(env.env)


def find_finite_mdp(env_layers: list[Any]) -> FiniteMDP | None:
    """The `FiniteMDP` among an env's layers, if its rewards too are the ones that the algorithm receives."""
    has_reward_wrapper = any(isinstance(layer, gym.RewardWrapper | vector.VectorRewardWrapper) for layer in env_layers)
    return env_layers[-1] if isinstance(env_layers[-1], FiniteMDP) and not has_reward_wrapper else None
