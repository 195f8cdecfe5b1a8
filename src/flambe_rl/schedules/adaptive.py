"""The default schedule: episodes go to the states with the fewest data.

A state's *need* is an exploration bonus, about 1 / (1 + its visit count for each action). Exploration is an optimal
stopping problem in the model: navigate to the step and state with the largest expected need, and *probe* there, that
is, take a uniform action. A policy's value is its probability of arrival times that need, so the reciprocal of the
value is a *level*: about the number of episodes for each action that its target has had. Each round raises the lowest
levels. A new latent has the lowest level, so the frontier comes first. Without a frontier all steps rise together,
which finds the latents and corrects the fits that smaller samples missed.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from flambe_rl.array_types import Array, Float, Int, Num
from flambe_rl.data.actions import select_best_actions
from flambe_rl.learning.learner import Learner
from flambe_rl.numerics.sparse import Matrix, multiply_matrix
from flambe_rl.planning.backup import LinearQFunction, solve_backward
from flambe_rl.planning.behavior import GreedyBehavior, MixtureBehavior
from flambe_rl.planning.planner import Planner
from flambe_rl.schedules.base import RoundPlan, Schedule
from flambe_rl.simulation.budget import Budget
from flambe_rl.simulation.rollout import ActionChoice, BehaviorPolicy
from flambe_rl.validation import validate_integer


@dataclass(frozen=True)
class AdaptiveConfig:
    """The tuning constants of `Adaptive`."""

    max_policy_count: int = 16  # in a round's mixture; with more steps than that, each policy serves every 16th
    level_growth: float = 1.5  # the factor by which a round raises the lowest level
    initial_level: int = 10  # episodes for each action in the first round, and at a new latent unless states are exact
    round_fraction: float = 0.03  # of the step budget, at most, for the first round and any of a stationary model
    min_round_steps: int = 200  # for a stationary model, to amortize its refit
    episode_multiple: int = 8  # a round's episode count is a multiple of it if the budget allows, to balance workers
    min_step_rows: int = 8  # transitions that each step needs before a stationary model is assumed to hold there
    max_survival_rounds: int = 48  # after these, steps that the model wrongly predicts to be reachable are skipped
    min_survival_value: float = 0.05  # expected visits to steps with few data that justify a survival round
    convergence_tolerance: float = 1e-3  # the relative change in values that ends a stationary model's backward pass
    probe_threshold: float = 0.5  # a state is probed if its need is this fraction of the largest reachable need


ADAPTIVE_CONFIG = AdaptiveConfig()
MAX_ROUND_EPISODES = 10**6  # bounds the member array when the budget has no step limit


@dataclass(frozen=True)
class Adaptive(Schedule):
    """Stops once every reachable state has had about `visits` episodes for each action."""

    visits: int = 4096

    refits_all_steps = False

    def __post_init__(self) -> None:
        validate_integer("visits", self.visits, 1)

    def plan_round(
        self, round_index: int, learner: Learner, planner: Planner, budget: Budget, rng: np.random.Generator
    ) -> RoundPlan | str:
        config, action_space = ADAPTIVE_CONFIG, learner.store.codec.action_space
        action_count = learner.store.codec.num_actions
        # Under a step limit, long episodes must not exhaust it in a few rounds.
        episode_length = min(learner.store.horizon, 2 * budget.steps / budget.episodes if budget.steps else np.inf)
        max_episodes = int(np.clip(config.round_fraction * budget.max_steps / episode_length, 1, MAX_ROUND_EPISODES))
        max_episodes -= max_episodes % config.episode_multiple if max_episodes > config.episode_multiple else 0
        if not len(learner.store):
            return RoundPlan(
                MixtureBehavior(action_space), np.zeros(min(action_count * config.initial_level, max_episodes), int)
            )
        behavior = _ProbingBehavior(learner, planner)
        levels = 1 / np.maximum(behavior.value[:-1], 1e-12)
        survival_policy = (
            plan_survival_policy(learner)
            if learner.is_stationarity_inferred and round_index < config.max_survival_rounds
            else None
        )
        if levels.min() >= min(self.visits, learner.memory_limit.capacity):
            if survival_policy:
                return RoundPlan(survival_policy, np.zeros(min(config.min_step_rows, max_episodes), int))
            reset_count = learner.store.count_missing_resets(action_count * self.visits)
            if reset_count:  # a log covered the states
                return RoundPlan(
                    MixtureBehavior(action_space, last_step=0), np.zeros(min(reset_count, max_episodes), int)
                )
            return "nothing is left to cover" if levels.min() >= self.visits else "the store is full"
        if survival_policy and round_index % 2 == 0:
            return RoundPlan(survival_policy, np.zeros(min(config.min_step_rows, max(max_episodes // 4, 1)), int))
        behavior.target_level = max(
            config.level_growth * levels.min(), 2 if learner.mdp.steps[0].has_exact_states else config.initial_level + 1
        )
        deficit = np.where(levels < np.sqrt(behavior.target_level * levels.min()), behavior.target_level - levels, 0)
        members = np.repeat(np.arange(len(levels)), np.ceil(action_count * deficit).astype(int))
        if learner.is_stationary:  # a round may serve many states, so it grows with the data
            episode_count = max(
                len(members), int(config.round_fraction * budget.episodes), int(config.min_round_steps / episode_length)
            )
            members = np.resize(
                members, min(-(-episode_count // config.episode_multiple) * config.episode_multiple, max_episodes)
            )
        return RoundPlan(behavior, members)


def plan_survival_policy(learner: Learner) -> BehaviorPolicy | None:
    """Episodes that avoid termination to see the steps that have few data, if any are reachable.

    A stationary model has no other reason to go there, so it would never learn that those steps differ.
    """
    mdp = learner.mdp
    has_few_rows = learner.store.count_rows_by_step()[: mdp.horizon] < ADAPTIVE_CONFIG.min_step_rows
    if not has_few_rows.any():
        return None
    solution = solve_backward(mdp, lambda h, x, phi, future: future + has_few_rows[h])
    return (
        GreedyBehavior(learner.store.codec.action_space, LinearQFunction(solution), tolerance=1e-4)
        if solution.value[0] > ADAPTIVE_CONFIG.min_survival_value
        else None
    )


class _ProbingBehavior:
    """Column c of the objective probes only at steps h ≡ c; the last column probes anywhere."""

    target_level: float

    def __init__(self, learner: Learner, planner: Planner) -> None:
        mdp = learner.mdp
        self._is_stationary = learner.is_stationary
        self._action_space = learner.store.codec.action_space
        group_statistics = [learner.groups.get_coverage_statistics(i) for i in range(len(learner.groups.states))]
        self._needs = [
            [(code, statistics.get_cached(planner, partial(planner.need, statistics))) for code, statistics in group]
            for group in group_statistics
        ]
        self._target_count = 1 if learner.is_stationary else min(ADAPTIVE_CONFIG.max_policy_count, mdp.horizon)
        # In a stationary model a state can be reached at many steps, and a discount picks the earliest.
        self._discount = np.float32(1 - 1 / mdp.horizon if learner.is_stationary else 1)

        def compute_q_values(h: int, x: Array, phi: Matrix, future: Float[Array, "m K C"]) -> Float[Array, "m K C"]:
            group = group_statistics[0 if learner.is_stationary else h]
            compute_need = partial(self._compute_need, h, x)
            need = (
                group[-1][1].get_cached(phi, compute_need) if group else compute_need()
            )  # a step's statistics change together
            future *= self._discount
            for column in (h % self._target_count, -1):  # V = max(need, max_a Q), by way of the first action
                np.maximum(future[:, 0, column], need, out=future[:, 0, column])
            return future

        solution = solve_backward(
            mdp,
            compute_q_values,
            self._target_count + 1,
            convergence_tolerance=ADAPTIVE_CONFIG.convergence_tolerance * (learner.is_stationary and mdp.is_stationary),
        )
        self._mdp, self._w, self.value = mdp, solution.w, solution.value

    def _compute_need(self, h: int, x: Num[Array, "n D"]) -> Float[Array, "n"]:
        needs = [need(code(x)) for code, need in self._needs[0 if self._is_stationary else h]]
        return np.maximum.reduce(needs).mean(1) if needs else np.ones(len(x), np.float32)

    def select_actions(
        self, x: Num[Array, "n D"], step: int, member: Int[Array, "n"], rng: np.random.Generator
    ) -> ActionChoice:
        mdp, w = self._mdp, self._w
        any_step_column = self._target_count
        min_need = ADAPTIVE_CONFIG.probe_threshold / self.target_level
        uniform_actions = self._action_space.sample_actions(len(x), rng, stratified=True)
        if step >= mdp.horizon:
            return ActionChoice(uniform_actions, np.ones(len(x), bool))
        rows = np.arange(len(x))
        future = multiply_matrix(mdp.get_dynamics(step).features(x), w[step])
        action, future_need = select_best_actions(future[rows, :, member])
        if step == 0:
            # The need of a few start states is small beside that of many later ones, and a greedy first action would
            # leave the others nearly unsampled. Any action that keeps the target in reach serves both.
            is_adequate = future[rows, uniform_actions, member] >= ADAPTIVE_CONFIG.probe_threshold * future_need
            action = np.where(is_adequate, uniform_actions, action)
        is_deciding = (member == step % any_step_column) | (member == any_step_column) | (future_need < min_need)
        if not is_deciding.any():
            return ActionChoice(action, ~is_deciding)
        # An episode whose target is probed or unreachable continues to any target with at least `min_need`.
        need = self._compute_need(step, x)
        is_unassigned = (member == any_step_column) | (future_need < min_need)
        is_probing = is_deciding & (need >= self._discount * future_need)
        any_step_action, any_step_need = select_best_actions(future[:, :, any_step_column])
        action, future_need = (
            np.where(is_unassigned, any_step_action, action),
            np.where(is_unassigned, any_step_need, future_need),
        )
        is_probing |= is_unassigned & (
            (need >= ADAPTIVE_CONFIG.probe_threshold * future_need) | (future_need < min_need)
        )
        action[is_probing] = uniform_actions[is_probing]
        keep_running = (np.maximum(need, future_need) >= min_need) | (step == 0)
        return ActionChoice(action, keep_running, np.where(is_probing | is_unassigned, any_step_column, member))
