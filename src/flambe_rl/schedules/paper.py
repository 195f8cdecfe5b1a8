"""Algorithm 1's own schedule."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from flambe_rl.array_types import Array, Int, Num
from flambe_rl.data.actions import ActionSpace
from flambe_rl.learning.learner import Learner
from flambe_rl.planning.planner import Mixture, Planner
from flambe_rl.schedules.base import RoundPlan, Schedule
from flambe_rl.simulation.budget import Budget
from flambe_rl.simulation.rollout import ActionChoice
from flambe_rl.validation import validate_integer


@dataclass(frozen=True)
class Paper(Schedule):
    """`rounds` (J_max) rounds of `n` episodes for each step, each episode yielding one transition."""

    n: int
    rounds: int

    refits_all_steps = True

    def __post_init__(self) -> None:
        for name in ("n", "rounds"):
            object.__setattr__(self, name, validate_integer(name, getattr(self, name), 1))

    def plan_round(
        self, round_index: int, learner: Learner, planner: Planner, budget: Budget, rng: np.random.Generator
    ) -> RoundPlan | str:
        if round_index == self.rounds:
            return "all rounds done"
        horizon = learner.store.depth
        # Lines 2 and 10: ρ_t covers φ_{t-1} and acts uniformly from step t on. Data for step h that come from
        # t = h - 1 are thus planned two steps behind: a cover of φ_{h-2}, then two uniform actions.
        seed = int(rng.integers(2**31))
        rho = [planner.cover(learner.mdp, t - 1, seed) if round_index and t else Mixture() for t in range(horizon)]
        step = np.repeat(np.arange(horizon), self.n)  # lines 5 and 15
        t = rng.integers(horizon, size=len(step))  # line 16
        member = rng.integers(np.array([max(len(mixture.members), 1) for mixture in rho])[t])

        behavior = _SamplingBehavior(learner.store.codec.action_space, rho, step, t, member)
        return RoundPlan(behavior, np.arange(len(step)), kept_step=step)  # line 18


@dataclass(frozen=True, eq=False)
class _SamplingBehavior:
    """Lines 17 and 18: episode i follows a member of ρ_t for t = `mixture_index[i]`, then takes a uniform action."""

    action_space: ActionSpace
    mixtures: list[Mixture]
    sampled_step: Int[Array, "episodes"]
    mixture_index: Int[Array, "episodes"]
    member_index: Int[Array, "episodes"]

    def select_actions(
        self, x: Num[Array, "n D"], step: int, member: Int[Array, "n"], rng: np.random.Generator
    ) -> ActionChoice:
        action = self.action_space.sample_actions(len(x), rng, stratified=False)
        mixture_index, member_index = self.mixture_index[member], self.member_index[member]
        for t in np.unique(mixture_index).tolist():
            rows = np.flatnonzero((mixture_index == t) & (step < self.sampled_step[member]))
            action[rows] = self.mixtures[t].select_member_actions(x[rows], step, member_index[rows], action[rows])
        return ActionChoice(action, step <= self.sampled_step[member])
