"""FLAMBE.F, the variant without SAMP, for simplex features whose latents are all reachable."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from flambe_rl.learning.learner import Learner
from flambe_rl.models.base import Dynamics
from flambe_rl.models.mdp import LowRankMDP
from flambe_rl.models.regression import RegressedDynamics
from flambe_rl.planning.behavior import MixtureBehavior
from flambe_rl.planning.planner import Mixture, Planner
from flambe_rl.planning.simplex import Simplex
from flambe_rl.schedules.base import RoundPlan, Schedule
from flambe_rl.simulation.budget import Budget
from flambe_rl.validation import validate_integer

REGRESSION_RIDGE = 1e-3  # keeps the Gram matrix invertible where a feature has no data


@dataclass(frozen=True)
class LevelByLevel(Schedule):
    """Round h takes `n` episodes for step h alone. It uses neither the learned μ nor the planner.

    Its roll-in mixes one policy for each coordinate of φ_{h-1}, found by linear fitted Q-iteration on real data.
    """

    n: int

    refits_all_steps = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", validate_integer("n", self.n, 1))

    def plan_round(
        self, round_index: int, learner: Learner, planner: Planner, budget: Budget, rng: np.random.Generator
    ) -> RoundPlan | str:
        store = learner.store
        rho = Mixture()
        if round_index == store.depth:
            return "all rounds done"
        if round_index:
            batches = [store.get_batch(store.find_rows(range(h, h + 1))) for h in range(round_index)]
            if not len(batches[-1]):
                return "nothing is left to cover"
            steps: list[Dynamics] = [
                RegressedDynamics.from_batch(learner.mdp.get_dynamics(h), batch, REGRESSION_RIDGE)
                for h, batch in enumerate(batches)
            ]
            rho = Simplex().cover(LowRankMDP(learner.mdp.start, steps), round_index - 1)
        member_count = max(len(rho.members), 1)
        return RoundPlan(
            MixtureBehavior(store.codec.action_space, rho, last_step=round_index),
            rng.integers(member_count, size=self.n),
            kept_step=np.full(member_count, round_index),
        )
