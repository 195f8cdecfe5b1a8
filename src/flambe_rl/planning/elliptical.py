"""Algorithm 2, the elliptical planner."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from flambe_rl.array_types import Array, Float
from flambe_rl.learning.coverage import CoverageStatistics
from flambe_rl.models.mdp import LowRankMDP
from flambe_rl.models.regression import build_design_matrix
from flambe_rl.numerics.sparse import Matrix, to_dense
from flambe_rl.planning.backup import Solution, compute_occupancy
from flambe_rl.planning.behavior import MixtureBehavior
from flambe_rl.planning.lsvi import ModelSimulator, run_lsvi
from flambe_rl.planning.planner import Mixture, MixtureMember, NeedFunction, Planner, solve_reachability
from flambe_rl.planning.simplex import Simplex
from flambe_rl.simulation.budget import Budget
from flambe_rl.simulation.rollout import collect_rollouts
from flambe_rl.validation import validate_integer, validate_positive


@dataclass(frozen=True)
class Elliptical(Planner):
    """For any features with ‖φ‖ ≤ 1: repeatedly plans for the direction that is least covered."""

    beta: float = 0.1  # `cover` halts once no policy's objective exceeds it
    samples: int | None = None  # if given, `cover` uses SAMP alone: this many simulated episodes for each policy

    def __post_init__(self) -> None:
        validate_positive("beta", self.beta)
        if self.samples is not None:
            object.__setattr__(self, "samples", validate_integer("samples", self.samples, 1))

    def cover(self, mdp: LowRankMDP, h: int, seed: int = 0) -> Mixture:
        """Halts after T ≤ 4d·log(1 + 4/β)/β rounds; then E_π[φᵀ(Σ_ρ + I/T)⁻¹φ] ≤ Tβ for every policy π."""
        sigma, members = np.eye(mdp.steps[h].rank), list[MixtureMember]()
        while True:
            sigma_inverse = np.linalg.inv(sigma)
            if self.samples:  # line 3, problem (2)
                policy, phi, probability = _solve_by_sampling(
                    mdp, h, sigma_inverse, self.samples, (seed, h, len(members))
                )
            else:
                policy = solve_reachability(mdp, h, partial(_compute_quadratic_form, sigma_inverse), 1)
                *_, (phi, probability) = compute_occupancy(policy)
            sigma_pi = to_dense(phi).T @ (to_dense(phi) * probability[:, None])
            if np.vdot(sigma_inverse, sigma_pi) <= self.beta and members:  # line 4; as printed, it can return no policy
                return Mixture(tuple(members))
            sigma = sigma + sigma_pi  # line 5
            members.append(MixtureMember(policy, 0))

    def need(self, statistics: CoverageStatistics) -> NeedFunction:
        if statistics.gram is None:  # one-hot codes have a diagonal Σ, for which the two planners agree
            return Simplex().need(statistics)
        sigma_inverse = np.linalg.inv(statistics.gram.T + np.eye(len(statistics.gram)))
        return lambda code: ((to_dense(code) @ sigma_inverse) * code).sum(-1).T.astype(np.float32)


def _compute_quadratic_form(sigma_inverse: Float[Array, "d d"], phi: Float[Matrix, "n K d"]) -> Float[Array, "n K 1"]:
    """φᵀΣ⁻¹φ, in double precision."""
    phi = to_dense(phi)
    return ((phi @ sigma_inverse) * phi).sum(-1, keepdims=True)


def _solve_by_sampling(
    mdp: LowRankMDP, h: int, sigma_inverse: Float[Array, "d d"], episode_count: int, seed: tuple[int, ...]
) -> tuple[Solution, Float[Matrix, "n d"], Float[Array, "n"]]:
    """Problem (2) as the paper solves it, by LSVI-UCB in the model. Also returns a weighted sample of its φ_h."""

    def compute_reward(t: int, x: Array, phi: Matrix) -> Float[Array, "n K"]:
        return _compute_quadratic_form(sigma_inverse, phi)[..., 0] / max_reward if t == h else np.zeros(phi.shape[:2])

    simulator = ModelSimulator(mdp)
    max_reward = np.linalg.eigvalsh(sigma_inverse)[-1]  # the reward is scaled to [0, 1]
    policy = run_lsvi(
        simulator,
        list(map(mdp.get_dynamics, range(h + 1))),
        Budget(episode_count),
        1.0,
        1.0,
        1.0,
        (*seed, 0),
        compute_reward,
    )
    behavior = MixtureBehavior(simulator.codec.action_space, Mixture((MixtureMember(policy, 0),)))
    ((rollout, _),) = collect_rollouts(simulator, behavior, np.zeros(episode_count, int), h + 1, Budget(), (*seed, 1))
    is_last_step = rollout.step == h
    phi = build_design_matrix(
        mdp.get_dynamics(h), rollout.observations[rollout.source_index[is_last_step]], rollout.action[is_last_step]
    )
    return policy, phi, np.full(len(phi), 1 / episode_count)
