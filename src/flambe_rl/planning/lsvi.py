"""LSVI-UCB (Jin et al., 2020): in a real env for given features, and in a model through SAMP alone."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from flambe_rl.array_types import Array, Bool, Float, Int, Num
from flambe_rl.data.layouts import CategoricalLayout, NumericLayout
from flambe_rl.data.spaces import Codec
from flambe_rl.data.store import MAX_STARTS
from flambe_rl.data.table import Rollout
from flambe_rl.models.base import FeatureMap, Outcomes
from flambe_rl.models.mdp import LowRankMDP, estimate_start_distribution
from flambe_rl.models.regression import RegressedDynamics, build_design_matrix
from flambe_rl.numerics.hashing import get_row_bytes
from flambe_rl.numerics.sparse import Matrix, to_dense
from flambe_rl.planning.backup import LinearQFunction, Solution, solve_backward
from flambe_rl.planning.behavior import GreedyBehavior, MixtureBehavior
from flambe_rl.planning.objectives import Reward
from flambe_rl.planning.policy import Policy
from flambe_rl.simulation.budget import Budget
from flambe_rl.simulation.opening import EnvLike, open_simulator
from flambe_rl.simulation.rollout import BehaviorPolicy, collect_rollouts
from flambe_rl.simulation.simulator import Simulator, StepResult
from flambe_rl.validation import validate_array, validate_integer, validate_positive

FeatureFunction = Callable[[Any, Any, int], Any]  # (obs, action, step) -> φ, in batches

REPLAN_GROWTH_FRACTION = 0.02  # the policy is recomputed whenever the episodes have grown by this fraction


class _RegressionStatistics:
    """The sufficient statistics of one step's regression. Next observations with equal features at the next step
    have the same value, so they are one outcome."""

    def __init__(self, source: FeatureMap, x: Num[Array, "1 D"], ridge: float) -> None:
        d = source.features(x).shape[-1]
        self._source, self._gram, self._reward_moment = source, ridge * np.eye(d), np.zeros(d)
        self._outcome_indices: dict[bytes | None, int] = {None: 0}  # outcome 0 is the end of the episode
        self._x, self._outcome_moments = x, np.zeros((1, d))

    def add_rows(self, rollout: Rollout, rows: Int[Array, "n"], keys: Sequence[bytes | None]) -> None:
        phi = build_design_matrix(self._source, rollout.observations[rollout.source_index[rows]], rollout.action[rows])
        self._gram += phi.T @ phi
        self._reward_moment += phi.T @ rollout.reward[rows]
        outcome = np.array([self._outcome_indices.setdefault(key, len(self._outcome_indices)) for key in keys])
        distinct_outcomes, first_index = np.unique(outcome, return_index=True)
        new_rows = rows[first_index[distinct_outcomes >= len(self._x)]]
        if len(new_rows):
            self._x = np.concatenate([self._x, rollout.observations[rollout.target_index[new_rows]]])
            self._outcome_moments = np.pad(self._outcome_moments, ((0, len(new_rows)), (0, 0)))
        np.add.at(self._outcome_moments, outcome, phi)

    def fit_regressions(self) -> tuple[RegressedDynamics, Float[Array, "d"]]:
        """The regressions of the next step's value and of the reward."""
        inverse = np.linalg.inv(self._gram)
        outcomes = Outcomes(self._x, np.arange(len(self._x)) == 0, inverse @ self._outcome_moments.T)
        return RegressedDynamics(self._source, outcomes, inverse), inverse @ self._reward_moment


def run_lsvi(
    simulator: Simulator,
    features: Sequence[FeatureMap],
    budget: Budget,
    bonus: float,
    max_value: float,
    ridge: float,
    seed: Sequence[int],
    reward: Reward | None = None,
    resolution: float = 0,
) -> Solution:
    """Act greedily for Q_h = min(⟨w_h, φ⟩ + bonus · √(φᵀΛ_h⁻¹φ), max_value), and return the last Q without its bonus.

    A known `reward` is added to Q as it is; otherwise the simulator's rewards are regressed along with V.
    Next observations share one value if their features agree when rounded to `resolution`.
    """
    horizon, action_space = len(features), simulator.codec.action_space
    statistics: list[_RegressionStatistics] = []
    starts: list[Array] = []

    def compute_outcome_keys(h: int, x: Num[Array, "n D"], terminated: Bool[Array, "n"]) -> list[bytes | None]:
        if h == horizon:
            return [None] * len(x)
        phi = features[h].features(x)
        flat_features = to_dense(phi).reshape(len(x), -1)
        flat_features = np.rint(flat_features / resolution).astype(np.float32) if resolution else flat_features
        rows = get_row_bytes(flat_features if reward is None else np.hstack([flat_features, reward(h, x, phi)]))
        return [
            None if is_terminated else blake2b(row, digest_size=16).digest()
            for row, is_terminated in zip(rows, terminated, strict=True)
        ]

    def solve_optimistic(bonus: float, start: Num[Array, "n D"]) -> Solution:
        steps, thetas = zip(*(step.fit_regressions() for step in statistics), strict=True)

        def compute_q_values(h: int, x: Array, phi: Matrix, future: Float[Array, "n K 1"]) -> Float[Array, "n K 1"]:
            flat_phi = to_dense(phi).reshape(-1, steps[h].rank)
            uncertainty = np.sqrt(np.einsum("nd,nd->n", flat_phi @ steps[h].inverse, flat_phi)) if bonus else 0
            rewards = flat_phi @ thetas[h] if reward is None else reward(h, x, phi).ravel()
            q = future + (rewards + bonus * uncertainty).reshape(future.shape)
            return np.minimum(q, max_value) if bonus else q

        return solve_backward(LowRankMDP(estimate_start_distribution(start), list(steps)), compute_q_values)

    for round_index in itertools.count():
        behavior: BehaviorPolicy = MixtureBehavior(action_space)
        if round_index:
            behavior = GreedyBehavior(action_space, LinearQFunction(solve_optimistic(bonus, starts[0])), tolerance=1e-9)
        members = np.zeros(1 + int(REPLAN_GROWTH_FRACTION * budget.episodes), int)
        for rollout, _ in collect_rollouts(simulator, behavior, members, horizon, budget, (*seed, round_index)):
            statistics = statistics or [
                _RegressionStatistics(source, rollout.observations[:1], ridge) for source in features
            ]
            if sum(map(len, starts)) < MAX_STARTS:
                starts.append(rollout.observations[rollout.source_index[rollout.step == 0]])
            for h in np.unique(rollout.step).tolist():
                rows = np.flatnonzero(rollout.step == h)
                statistics[h].add_rows(
                    rollout,
                    rows,
                    compute_outcome_keys(
                        h + 1, rollout.observations[rollout.target_index[rows]], rollout.terminated[rows]
                    ),
                )
        if not budget.count_available_envs(simulator, 1):
            break
    return solve_optimistic(0, np.concatenate(starts))


class ModelSimulator(Simulator):
    """A model as an env, through SAMP alone."""

    is_lockstep = False

    def __init__(self, mdp: LowRankMDP) -> None:
        self._steps, self._start, self.step_limit = mdp.steps, mdp.start, mdp.horizon
        bound = np.zeros(mdp.start.x.shape[1], np.float64)
        action_count = mdp.get_dynamics(0).features(mdp.start.x[:1]).shape[1]
        self.codec = Codec(NumericLayout(bound, bound), CategoricalLayout(np.asarray(action_count), np.asarray(0)))

    def count_envs(self, episodes: int) -> int:
        return episodes

    def reset(self, env_count: int, rng: np.random.Generator) -> Num[Array, "envs D"]:
        start: Outcomes = self._start
        probabilities = to_dense(start.mu)[0].astype(np.float64)
        self._x = start.x[rng.choice(len(probabilities), env_count, p=probabilities / probabilities.sum())].astype(
            np.float64
        )
        self._h, self._rng = 0, rng
        return self._x.copy()

    def step(self, env_index: Int[Array, "n"], action: Int[Array, "n"]) -> StepResult:
        self._x[env_index], terminated = self._steps[self._h].sample(self._x[env_index], action, self._rng)
        self._h += 1
        return StepResult(self._x[env_index], np.zeros(len(env_index)), terminated, np.zeros(len(env_index), bool))


@dataclass(frozen=True)
class UserFeatureMap:
    """A user's feature function at one step."""

    function: FeatureFunction
    codec: Codec
    step: int

    def features(self, x: Num[Array, "n D"]) -> Float[Array, "n K d"]:
        action_count = self.codec.num_actions
        row, action = np.divmod(np.arange(len(x) * action_count), action_count)
        phi = self.function(self.codec.decode(x[row]), self.codec.decode_actions(action), self.step)
        phi = validate_array(f"at step {self.step}, features", phi, "n d")
        if len(phi) != len(row):
            raise ValueError(f"at step {self.step}, features has {len(phi)} rows for {len(row)} observations")
        return phi.reshape(len(x), action_count, -1)


def lsvi_ucb(
    env: EnvLike,
    features: FeatureFunction,
    *,
    episodes: int,
    horizon: int | None = None,
    bonus: float | None = None,
    ridge: float = 1.0,
    seed: int = 0,
    env_args: Mapping[str, Any] | None = None,
    num_envs: int | None = None,
) -> Policy:
    """Learn the env's reward, which should lie in [0, 1] at each step, with Q-functions linear in `features`.

    `features(obs, action, step)` maps batches to an array of shape (n, d), with norms of at most 1; a model's
    `features` is one such function. `bonus` is β, by default a fifth of the horizon. `num_envs` is the most env
    instances that exist at once.

    Returns the greedy policy after `episodes` episodes; `ridge` is λ. Raises ValueError if an argument is out of range
    or `features` returns another shape.
    """
    episodes, seed = validate_integer("episodes", episodes, 1), validate_integer("seed", seed, 0)
    with open_simulator(env, env_args, num_envs) as simulator, threadpool_limits(1, "blas"):
        budget = Budget(episodes)
        budget.validate_env_count(simulator)
        horizon = simulator.resolve_horizon(horizon)
        bonus = validate_positive("bonus", horizon / 5 if bonus is None else bonus)
        feature_maps = [UserFeatureMap(features, simulator.codec, h) for h in range(horizon)]
        solution = run_lsvi(simulator, feature_maps, budget, bonus, horizon, validate_positive("ridge", ridge), [seed])
    return Policy(simulator.codec, LinearQFunction(solution))
