"""The schedule interface."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from flambe_rl.array_types import Array, Int
from flambe_rl.learning.learner import Learner
from flambe_rl.planning.planner import Planner
from flambe_rl.simulation.budget import Budget
from flambe_rl.simulation.rollout import BehaviorPolicy


class RoundPlan(NamedTuple):
    """The exploration policy ρ of one round, and how many episodes each of its members gets."""

    behavior: BehaviorPolicy
    members: Int[Array, "episodes"]
    kept_step: Int[Array, "members"] | None = None  # the one step that each member's episodes yield; None for all


class Schedule(ABC):
    refits_all_steps: ClassVar[bool]  # whether every round refits every step

    @abstractmethod
    def plan_round(
        self, round_index: int, learner: Learner, planner: Planner, budget: Budget, rng: np.random.Generator
    ) -> RoundPlan | str:
        """The next round, or the reason to stop. The learner has no model yet in round 0."""
