"""The behavior policies that several algorithms collect data with."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from flambe_rl.array_types import Array, Int, Num
from flambe_rl.data.actions import ActionSpace, DiscreteActionSpace, QFunction
from flambe_rl.planning.planner import Mixture
from flambe_rl.simulation.rollout import ActionChoice


@dataclass(frozen=True)
class MixtureBehavior:
    """Follows the members of a mixture, and acts uniformly after their last step. By default it is always uniform."""

    action_space: ActionSpace
    mixture: Mixture = field(default_factory=Mixture)
    last_step: float = math.inf  # episodes stop after it

    def select_actions(
        self, x: Num[Array, "n D"], step: int, member: Int[Array, "n"], rng: np.random.Generator
    ) -> ActionChoice:
        uniform_actions = self.action_space.sample_actions(len(x), rng, stratified=True)
        actions = self.mixture.select_member_actions(x, step, member, uniform_actions)
        return ActionChoice(actions, np.full(len(x), step <= self.last_step))


@dataclass(frozen=True)
class GreedyBehavior:
    """Samples among the actions whose Q-value is within the relative `tolerance` of the best."""

    action_space: DiscreteActionSpace
    q_function: QFunction
    tolerance: float

    def select_actions(
        self, x: Num[Array, "n D"], step: int, member: Int[Array, "n"], rng: np.random.Generator
    ) -> ActionChoice:
        q_values = self.q_function.compute_q_values(step, x) if step < self.q_function.horizon else None
        actions = self.action_space.sample_best_actions(q_values, len(x), self.tolerance, rng)
        return ActionChoice(actions, np.ones(len(x), bool))
