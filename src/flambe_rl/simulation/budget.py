"""The caps on episodes and env steps."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from flambe_rl.simulation.simulator import Simulator
from flambe_rl.storage.schema import TRANSIENT, stored
from flambe_rl.validation import validate_integer

CHECK_BUDGET_FRACTION = 0.05  # of each cap, after which no further check of the env begins
MAX_CHECK_BUDGET_FRACTION = 0.15  # after which a check in progress stops, unless it is about to confirm a fault
REPLAYS_PER_DOUBLING = 2  # episodes that checks may spend each time that the run's episode count doubles


@stored("Budget", "max_episodes max_steps episodes steps check_episodes check_steps")
@dataclass
class Budget:
    """The limits on episodes and env steps, and the amounts used so far."""

    max_episodes: float = math.inf
    max_steps: float = math.inf
    episodes: int = 0
    steps: int = 0
    check_episodes: int = 0  # the part of `episodes` that checks of the env have spent
    check_steps: int = 0
    # Without caps, the caller has fixed the number of episodes, and replays need this explicit allowance.
    uncapped_check_episodes: int = field(default=0, metadata=TRANSIENT)

    @classmethod
    def from_limits(cls, episodes: int | None, steps: int | None) -> Budget:
        """From a user's caps."""
        return cls(
            math.inf if episodes is None else validate_integer("episodes", episodes, 1),
            math.inf if steps is None else validate_integer("steps", steps, 1),
        )

    @property
    def limits(self) -> list[int | None]:
        return [None if cap == math.inf else int(cap) for cap in (self.max_episodes, self.max_steps)]

    def can_afford_check(self, episode_count: int, length: int) -> bool:
        """Whether `episode_count` episodes of `length` steps fit in the fraction of the caps that checks may spend."""
        return (
            self.check_episodes + episode_count <= CHECK_BUDGET_FRACTION * self.max_episodes
            and self.check_steps + episode_count * length <= CHECK_BUDGET_FRACTION * self.max_steps
        )

    def charge_check(self, episode_count: int, step_count: int) -> None:
        self.episodes += episode_count
        self.check_episodes += episode_count
        self.steps += step_count
        self.check_steps += step_count

    def get_replay_allowance(self) -> float:
        """The value of `check_episodes` below which another replay may begin."""
        if not any(self.limits):
            return self.uncapped_check_episodes
        return REPLAYS_PER_DOUBLING * math.log2(1 + self.episodes)

    def validate_env_count(self, simulator: Simulator) -> None:
        """Raise unless the caps allow one task, and charge the steps of `simulator.resolve_horizon` to this budget."""
        simulator.budget = self
        if not self.count_available_envs(simulator, 1):
            raise ValueError(f"the budget is smaller than the vector env, which has {simulator.count_envs(1)} envs")

    def count_available_envs(self, simulator: Simulator, episodes: int) -> int:
        """How many of the requested `episodes` can start in parallel within the remaining budget."""
        remaining = min(self.max_episodes - self.episodes, self.max_steps - self.steps)
        env_count = simulator.count_envs(int(min(episodes, remaining))) if remaining > 0 else 0
        return env_count if env_count <= remaining else 0
