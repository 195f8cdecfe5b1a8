"""Algorithm 1, FLAMBE. `explore` in `runs/launch.py` sets it up from a user's arguments.

The schedule supplies ρ: `Paper` as the paper prints it, and by default `Adaptive`, which departs from that.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from flambe_rl.learning.learner import Learner
from flambe_rl.model import Model
from flambe_rl.planning.planner import Planner
from flambe_rl.schedules.base import Schedule
from flambe_rl.simulation.budget import Budget
from flambe_rl.simulation.rollout import Runner, collect_rollouts
from flambe_rl.simulation.simulator import Simulator
from flambe_rl.storage.schema import stored
from flambe_rl.summary import Progress, get_next_round


@stored("Exploration", "learner budget history first_round")
@dataclass(eq=False)
class Exploration:
    """The state of the loop between rounds."""

    learner: Learner  # the data D_h and the model T̂
    budget: Budget
    history: list[Progress]
    first_round: int  # not 0 if the run continues from an earlier model

    def build_model(self, stopped: str) -> Model:
        return Model.from_learner(self.learner, self.budget.episodes, self.budget.steps, stopped, self.history)


def flambe(
    exploration: Exploration,
    simulator: Simulator,
    planner: Planner,
    schedule: Schedule,
    runner: Runner,
    after_round: Callable[[], object],
) -> Model:
    """Explore, fit, and plan the next exploration, until the budget is spent or the schedule is done."""
    learner, budget, horizon, seed = (
        exploration.learner,
        exploration.budget,
        exploration.learner.store.horizon,
        exploration.learner.seed,
    )
    for j in itertools.count(get_next_round(exploration.history)):  # line 4
        if not budget.count_available_envs(simulator, 1):
            break
        # Lines 2, 10 and 11: plan the exploration policy ρ in the model.
        rho = schedule.plan_round(
            j - exploration.first_round, learner, planner, budget, np.random.default_rng([seed, j, 0, 2])
        )
        if isinstance(rho, str):
            if learner.retest_stationarity():
                continue
            return exploration.build_model(stopped=rho)
        # Line 6: run it in the env.
        for rollout, members in collect_rollouts(
            simulator, rho.behavior, rho.members, horizon, budget, (seed, j), runner
        ):
            learner.add_rollout(
                rollout, j, slice(None) if rho.kept_step is None else rollout.select_step(rho.kept_step[members])
            )
        # Lines 7 and 8: maximum likelihood.
        learner.update_model(j, refit_all=schedule.refits_all_steps)
        exploration.history.append(Progress.from_learner(j, budget, learner))
        after_round()
    return exploration.build_model(stopped="the budget is spent")
