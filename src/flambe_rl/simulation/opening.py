"""Opening every accepted form of env as a `Simulator`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from flambe_rl.credentials import redact_errors
from flambe_rl.simulation import inspection, protocol
from flambe_rl.simulation.env_simulators import SequentialSimulator, VectorSimulator
from flambe_rl.simulation.simulator import Simulator
from flambe_rl.validation import validate_integer

EnvLike = str | gym.Env | VectorEnv | Callable[[], gym.Env | VectorEnv]


@contextmanager
def open_simulator(
    env: EnvLike, env_args: Mapping[str, Any] | None = None, num_envs: int | None = None
) -> Iterator[Simulator]:
    """Open `env`. What is made here is closed on exit; an env that the caller made stays open.

    Args:
        env: A Gymnasium id, a factory, an `Env` or a `VectorEnv`.
        env_args: Keyword arguments for `gymnasium.make`, if `env` is an id.
        num_envs: The most env instances that exist at once. Each sub-env of a vector env counts.

    Raises:
        TypeError: If `env`, or what the factory returns, is not a Gymnasium env.
        ValueError: If a vector env has more than `num_envs` sub-envs, or a wrapper updates running statistics.
    """
    with redact_errors(env, env_args), _open_simulator(env, env_args, num_envs) as simulator:
        yield simulator


@contextmanager
def _open_simulator(env: EnvLike, env_args: Mapping[str, Any] | None, num_envs: int | None) -> Iterator[Simulator]:
    if env_args and not isinstance(env, str):
        raise ValueError("env_args need a Gymnasium id; pass the arguments to your own env yourself")
    num_envs = None if num_envs is None else validate_integer("num_envs", num_envs, 1)
    make_env: Callable[[], Any] | None = None
    if isinstance(env, str):  # `protocol` validates every step, and Gymnasium's checker only the first
        make_env = partial(gym.make, env, **{"disable_env_checker": True, **(env_args or {})})
    elif callable(env) and not isinstance(env, gym.Env | VectorEnv):
        make_env = env
    else:
        protocol.check_env_type(env, "env must be a Gymnasium id, factory, Env or VectorEnv")
    first_env: Any = make_env() if make_env else env
    simulator_type = VectorSimulator if isinstance(first_env, VectorEnv) else SequentialSimulator
    with closing(simulator_type(make_env, num_envs)) as simulator:
        simulator.attach_env(first_env)
        spec = first_env.spec if isinstance(env, str) and "max_episode_steps" not in (env_args or {}) else None
        if spec and inspection.has_equivalent_vector_form(spec):
            simulator.close()
            arguments = {key: value for key, value in (env_args or {}).items() if key != "disable_env_checker"}
            make_vector: Callable[[int], VectorEnv] = partial(gym.make_vec, str(env), **arguments)
            with closing(VectorSimulator(make_vector, num_envs)) as native_simulator:
                vector_env = make_vector(1)
                native_simulator.attach_env(vector_env, is_native=True)
                spaces = vector_env.single_observation_space, vector_env.single_action_space
                if (*spaces, native_simulator.step_limit) == (
                    first_env.observation_space,
                    first_env.action_space,
                    simulator.step_limit,
                ):
                    yield native_simulator
                    return
        yield simulator


def make_portable(env: EnvLike) -> EnvLike:
    """`env` in a form that a worker can open: an id is pickled together with its registration."""
    if isinstance(env, gym.Env | VectorEnv):
        raise ValueError("workers need a Gymnasium id or a function that makes the env, not an env object")
    if not isinstance(env, str) or (spec := gym.registry.get(env.rpartition(":")[2])) is None:
        return env
    entry_points = {name: getattr(spec, name) for name in ("entry_point", "vector_entry_point")}
    loaded_entry_points = {
        name: load_env_creator(entry_point)
        for name, entry_point in entry_points.items()
        if str(entry_point).startswith("__main__:")
    }
    qualified_names = [
        env,
        *(
            entry_point
            for name, entry_point in entry_points.items()
            if name not in loaded_entry_points and isinstance(entry_point, str)
        ),
    ]
    modules = [name.rpartition(":")[0] for name in qualified_names if ":" in name]
    return _SelfRegisteringId.register_spec(replace(spec, **loaded_entry_points), modules)  # type: ignore[arg-type]


class _SelfRegisteringId(str):
    """An id that registers itself wherever it is unpickled, after the modules that might register it otherwise."""

    registration: tuple[EnvSpec, list[str]]

    @classmethod
    def register_spec(cls, spec: EnvSpec, modules: list[str]) -> _SelfRegisteringId:
        for module in modules:
            import_module(module)
        gym.registry[spec.id] = spec
        env_id = cls(spec.id)
        env_id.registration = spec, modules
        return env_id

    def __reduce__(self) -> tuple:
        return _SelfRegisteringId.register_spec, self.registration
