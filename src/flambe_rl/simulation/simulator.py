"""The interface of an env as a batch of instances that are reset and stepped together."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Int, Num
from flambe_rl.data.spaces import Codec
from flambe_rl.data.table import MAX_HORIZON
from flambe_rl.validation import validate_integer

MAX_SEED = 2**31  # so that an env can store its seed as an int32


class StepResult(NamedTuple):
    """The results of one step, for the envs that acted."""

    x: Num[Array, "n D"]
    reward: Float[Array, "n"]
    terminated: Bool[Array, "n"]
    truncated: Bool[Array, "n"]


class Simulator(ABC):
    """A user's env. `step_limit` is the env's own bound on the length of an episode, if it has one."""

    codec: Codec
    step_limit: int | None
    is_lockstep: bool  # whether all envs must step together
    env_slice = slice(0, None)  # the envs that run here; other workers run the rest
    is_worker = False
    num_envs: int | None = None  # the most env instances that may exist at once
    call_start_time: float | None = None  # `time.monotonic()` at the start of the env call in progress
    can_replay = False  # whether a check may run single episodes, with `reset_instances`
    seeds: Int[Array, "envs"] | None = None  # of the envs in the last `reset`; None for a model
    instance_ids: Int[Array, "envs"] | None = None  # of the envs in the last `reset`; unique across processes
    monitor: Any = None  # the `InstanceMonitor` that `collect_rollouts` keeps between calls
    budget: Any = None  # the `Budget` that pays for measuring the step limit

    def resolve_horizon(self, horizon: int | None) -> int:
        """Validate `horizon`. If it is None, return the number of steps after which the env truncates."""
        if horizon is None:
            self.measure_step_limit()
        limit = self.step_limit
        if horizon is None and limit is None:
            raise ValueError("the env has no step limit and no `horizon` attribute; give a horizon")
        horizon = validate_integer("horizon", limit if horizon is None else horizon, 1, MAX_HORIZON)
        if limit is not None and horizon > limit:
            raise ValueError(
                f"the horizon is {horizon}, but the env ends its episodes after {limit} steps; lower the horizon, or "
                "raise the env's own limit with an env argument such as max_episode_steps or horizon"
            )
        return horizon

    def measure_step_limit(self) -> None:  # noqa: B027
        """Correct `step_limit` for wrappers that step the inner env several times in one step."""

    def close(self) -> None:  # noqa: B027
        """Close the envs that this simulator made. A later `reset` makes new ones."""

    def run_check(self, check: Callable[[Simulator], Any]) -> Any:
        """`check(simulator)` in the process that steps the envs. `remote.open_runner` replaces this method."""
        return check(self)

    def reset_instances(self, env_index: Int[Array, "n"], seed: int) -> Num[Array, "n D"]:
        """Begin an episode with `seed` in each env at `env_index`. In lockstep, only the first gets `seed` itself."""
        raise NotImplementedError

    @abstractmethod
    def count_envs(self, episodes: int) -> int:
        """The number of parallel envs for a request of `episodes`. Only a `VectorEnv` can exceed the request."""

    @abstractmethod
    def reset(self, env_count: int, rng: np.random.Generator) -> Num[Array, "envs D"]: ...

    @abstractmethod
    def step(self, env_index: Int[Array, "n"], action: Int[Array, "n"]) -> StepResult: ...

    def reset_finished(self, ended: Bool[Array, "envs"]) -> Num[Array, "envs D"] | None:
        """Begin new episodes in lockstep envs. None if that takes the next step, in which they do not act."""
        raise NotImplementedError

    def get_observations(self) -> Num[Array, "envs D"]:
        """The current observation of each lockstep env."""
        raise NotImplementedError
