"""Rep-UCB (Uehara et al. 2022): the same MLE as FLAMBE's, but exploring by optimism about the reward.

Departures from the paper, which is written for a discounted MDP whose reward is known:

- The horizon is finite and the reward is learned. Episodes come in growing batches, with one plan for each.
- The roll-in's length is not geometric: it favors the steps at which the policy meets the fewest data.
- The MLE also gets the roll-in's transitions. Σ gets only those of the uniform actions.
- Where all steps share a model, the policy goes on after the uniform actions, Σ gets every transition, and an
  action that was never tried is worth the most that any can be.
- The result is the plan for the reward alone in the last model, not a mixture of all the policies.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Unpack

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Int, Num
from flambe_rl.baselines.base import Learned, Options, Trial, open_trial
from flambe_rl.baselines.levels import plan_recorded_reward
from flambe_rl.data.actions import select_best_actions
from flambe_rl.data.store import DEFAULT_MEMORY_BYTES, TransitionStore
from flambe_rl.data.table import Batch
from flambe_rl.learning.learner import Learner
from flambe_rl.learning.selection import DEFAULT_CLASSES, validate_classes
from flambe_rl.models.base import Dynamics, FunctionClass
from flambe_rl.models.mdp import LowRankMDP
from flambe_rl.numerics.caching import LastCallCache
from flambe_rl.numerics.sparse import Matrix, SparseArray, flatten_distinct, to_matrix
from flambe_rl.planning.backup import Solution, compute_occupancy, solve_backward
from flambe_rl.planning.behavior import MixtureBehavior
from flambe_rl.rewards.expectation import RecordedReward
from flambe_rl.rewards.fitting import fit_reward_table
from flambe_rl.simulation.opening import EnvLike
from flambe_rl.simulation.rollout import ActionChoice, BehaviorPolicy
from flambe_rl.validation import validate_positive


@dataclass(frozen=True)
class RepUcbConfig:
    """The tuning constants of `rep_ucb`."""

    max_bonus: float = 2.0  # as in the paper
    ridge: float = 1.0  # λ
    uniform_action_count: int = 2  # after the roll-in, as in the paper
    min_action_episodes: int = 10  # in a batch, unless that exceeds `max_step_fraction`
    batch_growth: float = 0.04  # a batch is at least this fraction of all episodes, so plans are logarithmic in them
    max_step_fraction: float = 0.03  # of a step limit, for one batch
    full_fit_interval: int = 4  # batches between fits of every step; otherwise only steps with much new data refit
    frontier_weight: float = 3.0  # on the need of the first step without latents, where the model's coverage ends
    beyond_frontier_weight: float = 0.5  # on the need of later steps, where the policy cannot reach a target


REP_UCB_CONFIG = RepUcbConfig()


def rep_ucb(
    env: EnvLike,
    *,
    alpha: float | None = None,
    focus: bool = True,
    classes: FunctionClass | Sequence[FunctionClass] = DEFAULT_CLASSES,
    **options: Unpack[Options],
) -> Learned:
    """Roll in with the last policy, take two uniform actions, refit, and plan for the reward plus a bonus.

    Args:
        alpha: The bonus is min(α √(φᵀΣ⁻¹φ), 2), in units of the horizon times the range of the rewards seen.
            By default α is the root of the number of actions.
        focus: If false, the roll-in's length is uniform, the finite horizon's counterpart of the paper's rule.
        classes: The function classes of the MLE, as for `explore`.

    `options` are those of `Options`. Returns the policy with the episodes and steps that it took.
    """
    alpha, classes = None if alpha is None else validate_positive("alpha", alpha), validate_classes(classes)
    with open_trial(env, **options) as trial:
        store, uniform_store = (TransitionStore(trial.simulator.codec, trial.horizon) for _ in range(2))
        learner = Learner.from_store(store, classes, None, None, DEFAULT_MEMORY_BYTES, trial.seed)
        action_count = store.codec.num_actions
        behavior: BehaviorPolicy = MixtureBehavior(store.codec.action_space)
        switch_probabilities = np.ones(1)
        for j in itertools.count():
            for rollout, switch_step in trial.collect_rollouts(
                behavior, trial.rng.choice(len(switch_probabilities), _get_batch_size(trial), p=switch_probabilities)
            ):
                learner.add_rollout(rollout, j, slice(None))
                uniform_store.add_rollout(
                    rollout, j, _is_uniform_step(rollout.step - switch_step[rollout.env_index]) | (j == 0)
                )
                if uniform_store.nbytes > DEFAULT_MEMORY_BYTES:
                    uniform_store.keep_rows(np.arange(0, len(uniform_store), 2))
            if trial.is_budget_spent:
                break
            learner.update_model(j, refit_all=j % REP_UCB_CONFIG.full_fit_interval == 0)
            mdp = learner.mdp
            policy = solve_optimistic(
                mdp, store, store if mdp.is_stationary else uniform_store, alpha or action_count**0.5
            )
            switch_probabilities = (
                _compute_switch_probabilities(uniform_store, policy)
                if focus and not mdp.is_stationary
                else np.full(mdp.horizon, 1 / mdp.horizon)
            )
            behavior = _RollInBehavior(policy, action_count)
        learner.update_model(j, refit_all=True, is_final=True)
        return plan_recorded_reward(trial, store, learner.mdp)


def _is_uniform_step(since_switch: Int[Array, "n"]) -> Bool[Array, "n"]:
    return (since_switch >= 0) & (since_switch < REP_UCB_CONFIG.uniform_action_count)


def _get_batch_size(trial: Trial) -> int:
    budget = trial.budget
    episode_length = budget.steps / budget.episodes if budget.steps else trial.horizon
    target_size = max(
        REP_UCB_CONFIG.min_action_episodes * trial.simulator.codec.num_actions,
        REP_UCB_CONFIG.batch_growth * budget.episodes,
    )
    return int(max(min(target_size, REP_UCB_CONFIG.max_step_fraction * budget.max_steps / episode_length), 1))


def build_width_function(dynamics: Dynamics, batch: Batch) -> Callable[[Float[Matrix, "n K d"]], Float[Array, "n K"]]:
    """φ -> √(φᵀΣ⁻¹φ) with Σ = λI + Σ φφᵀ over the data. Sparse features, whose rank is large, use Σ's diagonal."""
    if not len(batch):
        return lambda phi: np.full(phi.shape[:2], REP_UCB_CONFIG.ridge**-0.5)
    features = batch.map_observations(dynamics.features)[np.arange(len(batch)), batch.action]
    if isinstance(features, SparseArray):
        distinct, row_indices = features.deduplicate_rows()
        rows, columns, values = distinct.list_entries()
        inverse = 1 / (
            REP_UCB_CONFIG.ridge + np.bincount(columns, np.bincount(row_indices)[rows] * values**2, features.size)
        )

        def compute_widths(phi: Float[Matrix, "n K d"]) -> Float[Array, "n K"]:
            matrix, indices = flatten_distinct(phi)
            return np.sqrt(matrix**2 @ inverse)[indices].reshape(phi.shape[:2])

        return compute_widths
    root = np.linalg.cholesky(
        np.linalg.inv(REP_UCB_CONFIG.ridge * np.eye(dynamics.rank) + features.T @ features.astype(np.float64))
    )
    return lambda phi: np.linalg.norm(phi @ root, axis=-1)


def solve_optimistic(mdp: LowRankMDP, store: TransitionStore, uniform_store: TransitionStore, alpha: float) -> Solution:
    """The best policy in the model for the `store`'s reward plus the bonus, with Σ from the `uniform_store`."""
    reward = RecordedReward(fit_reward_table(store, mdp), mdp)
    horizon, is_stationary = mdp.horizon, mdp.is_stationary
    return_scale = horizon * (float(np.ptp(np.append(store["reward"], 0))) or 1)  # the paper's returns lie in [0, 1]

    @cache
    def get_width_function(steps: range) -> Callable[[Float[Matrix, "n K d"]], Float[Array, "n K"]]:
        return build_width_function(
            mdp.get_dynamics(steps.start), uniform_store.get_batch(uniform_store.find_rows(steps))
        )

    compute_bonus = LastCallCache(
        lambda compute_widths, phi: return_scale * np.minimum(alpha * compute_widths(phi), REP_UCB_CONFIG.max_bonus)
    )
    compute_untried = LastCallCache(mdp.get_dynamics(0).untried)

    def compute_q_values(h: int, x: Array, phi: Matrix, future: Float[Array, "n K 1"]) -> Float[Array, "n K 1"]:
        q = (
            future[..., 0]
            + reward(h, x, phi)
            + compute_bonus(get_width_function(range(horizon) if is_stationary else range(h, h + 1)), phi)
        )
        return (
            q + compute_untried(x) * (REP_UCB_CONFIG.max_bonus * return_scale * (horizon - h) - q)
            if is_stationary
            else q
        )[..., None]

    return solve_backward(mdp, compute_q_values)


def _compute_switch_probabilities(uniform_store: TransitionStore, policy: Solution) -> Float[Array, "H"]:
    """The probability of switching to uniform actions at each step; higher where the policy meets fewer data."""
    mdp, need = policy.mdp, np.zeros(policy.mdp.horizon)
    for h, (_, probability) in enumerate(compute_occupancy(policy)):
        batch = uniform_store.get_batch(uniform_store.find_rows(range(h, h + 1)))
        if h and len(batch):
            arrivals = mdp.steps[h - 1].compute_posterior
            counts = abs(to_matrix(batch.map_observations(arrivals))).sum(0)
            need[h] = probability @ (
                abs(to_matrix(arrivals(mdp.get_layer(h).arrivals.x))) @ (1 / (batch.num_actions + counts))
            )
        else:
            need[h] = probability.sum() / (batch.num_actions + len(batch))
    has_latents = np.array([True] + [dynamics.rank > 1 for dynamics in mdp.steps])
    weights = (
        need
        * np.where(
            has_latents[:-1],
            np.where(has_latents[1:], 1, REP_UCB_CONFIG.frontier_weight),
            REP_UCB_CONFIG.beyond_frontier_weight,
        )
    ) ** 2
    return weights / weights.sum()


@dataclass(frozen=True, eq=False)
class _RollInBehavior:
    """Member h takes its uniform actions from step h on. Ties in the policy are broken at random."""

    policy: Solution
    num_actions: int

    def select_actions(
        self, x: Num[Array, "n D"], step: int, member: Int[Array, "n"], rng: np.random.Generator
    ) -> ActionChoice:
        steps_since_switch, noise = step - member, rng.random((len(x), self.num_actions))
        q_values = self.policy.compute_q_values(step, x)[..., 0] if step < len(self.policy.w) else noise
        is_allowed = (q_values == q_values.max(1, keepdims=True)) | _is_uniform_step(steps_since_switch)[:, None]
        keep_running = self.policy.mdp.is_stationary | (steps_since_switch < REP_UCB_CONFIG.uniform_action_count)
        return ActionChoice(select_best_actions(noise + is_allowed)[0], keep_running)
