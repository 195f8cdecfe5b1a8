"""What every comparison algorithm is given: an env, a horizon, a budget and a seed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypedDict, Unpack

import numpy as np
from threadpoolctl import threadpool_limits

from flambe_rl.array_types import Array, Int
from flambe_rl.data.actions import QFunction
from flambe_rl.data.table import Rollout
from flambe_rl.planning.policy import Policy
from flambe_rl.simulation.budget import Budget
from flambe_rl.simulation.opening import EnvLike, open_simulator
from flambe_rl.simulation.rollout import BehaviorPolicy, collect_rollouts
from flambe_rl.simulation.simulator import Simulator
from flambe_rl.validation import validate_integer


class NotApplicable(ValueError):
    """The algorithm needs something that this env does not have. The message says what."""


class Options(TypedDict, total=False):
    """The keyword arguments that all algorithms take, as in `explore`. One of the two limits is required."""

    horizon: int | None
    episodes: int | None
    steps: int | None
    seed: int
    env_args: Mapping[str, Any] | None
    num_envs: int | None


class Learned(Policy):
    """A policy, with the `episodes` and env `steps` that it took to learn."""

    def __init__(self, trial: Trial, q_function: QFunction) -> None:
        super().__init__(trial.simulator.codec, q_function)
        self.episodes, self.steps = trial.budget.episodes, trial.budget.steps


@dataclass
class Trial:
    simulator: Simulator
    horizon: int
    budget: Budget
    seed: int
    rng: np.random.Generator
    _call_count: int = field(default=0, init=False)

    @property
    def is_budget_spent(self) -> bool:
        return not self.budget.count_available_envs(self.simulator, 1)

    def collect_rollouts(
        self, behavior: BehaviorPolicy, members: Int[Array, "episodes"]
    ) -> Iterator[tuple[Rollout, Int[Array, "n"]]]:
        """One episode for each entry of `members`, within the budget, with fresh randomness in each call."""
        self._call_count += 1
        return collect_rollouts(
            self.simulator, behavior, members, self.horizon, self.budget, (self.seed, self._call_count)
        )


@contextmanager
def open_trial(env: EnvLike, **options: Unpack[Options]) -> Iterator[Trial]:
    if unknown_names := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument '{min(unknown_names)}'")
    budget = Budget.from_limits(options.get("episodes"), options.get("steps"))
    if not any(budget.limits):
        raise ValueError("give a budget: episodes, steps or both")
    seed = validate_integer("seed", options.get("seed", 0), 0)
    with (
        open_simulator(env, options.get("env_args"), options.get("num_envs")) as simulator,
        threadpool_limits(1, "blas"),
    ):
        budget.validate_env_count(simulator)
        horizon = simulator.resolve_horizon(options.get("horizon"))
        if simulator.num_envs:
            simulator.close()  # `privileged.list_env_layers` opens an instance of its own before the first episode
        yield Trial(simulator, horizon, budget, seed, np.random.default_rng(seed))
