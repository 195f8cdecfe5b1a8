"""Solvers, which find the Q-function of an objective in a learned MDP."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from flambe_rl.data.actions import ActionSpace, QFunction
from flambe_rl.models.base import Dynamics, TransitionModel
from flambe_rl.models.mdp import LowRankMDP
from flambe_rl.planning.adjustment import solve_adjusted
from flambe_rl.planning.backup import LinearQFunction
from flambe_rl.planning.objectives import ReturnObjective
from flambe_rl.planning.value_estimate import ValueEstimate, estimate_value


class SolverResult(NamedTuple):
    q_function: QFunction
    reward_range: tuple[float, float]  # over the states and tried actions that the solver evaluated
    estimate_value: Callable[[], ValueEstimate] | None = None  # None if only `q_function.initial_value` is known


class Solver(Protocol):
    def supports_model(self, model: TransitionModel) -> bool: ...

    def solve_mdp(self, mdp: LowRankMDP, objective: ReturnObjective, action_space: ActionSpace) -> SolverResult:
        """The optimal Q-function. A solver that samples seeds its own generator, so that plans are reproducible."""


class ExactSolver:
    """One backward pass over a model with finitely many next observations."""

    def supports_model(self, model: TransitionModel) -> bool:
        return isinstance(model, Dynamics)

    def solve_mdp(self, mdp: LowRankMDP, objective: ReturnObjective, action_space: ActionSpace) -> SolverResult:
        plan = solve_adjusted(mdp, objective)
        estimator = partial(estimate_value, plan) if objective.sample_index else None
        return SolverResult(LinearQFunction(plan.solution), plan.reward_range, estimator)


SOLVERS: tuple[Solver, ...] = (ExactSolver(),)  # in order of preference


def find_solver(mdp: LowRankMDP) -> Solver:
    """The first of `SOLVERS` that supports the model of every step. Raises TypeError if there is none."""
    for solver in SOLVERS:
        if all(map(solver.supports_model, mdp.steps)):
            return solver
    raise TypeError(f"no solver supports the models {sorted({type(model).__name__ for model in mdp.steps})}")
