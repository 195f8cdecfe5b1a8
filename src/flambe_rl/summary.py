"""The record of how a model was learned."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from flambe_rl.learning.learner import Learner
from flambe_rl.simulation.budget import Budget
from flambe_rl.storage.schema import stored

COVERAGE_BIN_COUNT = 100  # bounds the size of a `Progress` at long horizons


@stored("Progress", "round episodes steps depth horizon rank likelihood coverage")
@dataclass(frozen=True)
class Progress:
    """The state of a run after one round."""

    round: int
    episodes: int
    steps: int
    depth: int  # leading steps in which every known latent has been explored
    horizon: int
    rank: int
    likelihood: float  # held-out score in nats, averaged over steps; 0 is the score of ignoring (x, a)
    # The data for each action in the rarest latent that leads to each step, or, where the steps share a model, in
    # the step as a whole. Beyond 100 steps, each entry is the minimum over adjacent steps.
    coverage: tuple[int, ...] = field(default=(), repr=False)

    @classmethod
    def from_learner(cls, round_index: int, budget: Budget, learner: Learner) -> Progress:
        mdp = learner.mdp
        depth, levels = learner.groups.compute_coverage(mdp.horizon)
        bin_minima = np.minimum.reduceat(
            levels, np.unique(np.arange(COVERAGE_BIN_COUNT) * len(levels) // COVERAGE_BIN_COUNT)
        )
        rank = max(dynamics.rank for dynamics in mdp.steps)
        coverage = tuple(bin_minima.round().astype(int).tolist())
        return cls(round_index, budget.episodes, budget.steps, depth, mdp.horizon, rank, learner.likelihood, coverage)


@stored("Summary", "episodes steps transitions stopped seed stationary classes ranks history")
@dataclass(frozen=True)
class Summary:
    """What was spent and chosen, and why the run stopped."""

    episodes: int
    steps: int
    transitions: int  # that the model was fitted to
    stopped: str
    seed: int
    stationary: bool  # whether the steps share one model
    classes: list[str]  # the function class at each step
    ranks: list[int]  # the rank at each step
    history: list[Progress] = field(repr=False)


def get_next_round(history: list[Progress]) -> int:
    return history[-1].round + 1 if history else 0
