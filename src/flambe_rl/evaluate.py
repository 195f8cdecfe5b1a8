"""Measuring a policy's return in the env."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flambe_rl.array_types import Array, Float, Int, Num
from flambe_rl.data.spaces import Codec
from flambe_rl.numerics.statistics import compute_confidence_interval
from flambe_rl.planning.policy import Policy
from flambe_rl.planning.rewards import RewardFunction, evaluate_reward
from flambe_rl.simulation.budget import Budget
from flambe_rl.simulation.opening import EnvLike, open_simulator
from flambe_rl.simulation.rollout import ActionChoice, collect_rollouts
from flambe_rl.validation import validate_integer

_EVALUATION_STREAM = 2**32 - 1  # replaces the round index in seeds, so that no episode repeats one of exploration


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The returns that `evaluate` measured."""

    mean_return: float
    confidence_interval: tuple[float, float]  # Student's 95% interval for the mean
    predicted_return: float  # the policy's `value`, for the reward that it was planned for
    unfinished: float  # the fraction of episodes that the env had not ended at the policy's horizon
    returns: Float[Array, "episodes"] = field(repr=False)
    predicted_interval: tuple[float, float] | None = None  # the policy's `value_interval`, if it has one


@dataclass(frozen=True)
class _EvaluatedBehavior:
    """Any object with a `batch` method in the env's format, as a behavior policy."""

    policy: Policy
    codec: Codec

    def select_actions(
        self, x: Num[Array, "n D"], step: int, member: Int[Array, "n"], rng: np.random.Generator
    ) -> ActionChoice:
        actions = self.codec.encode_actions(self.policy.batch(self.codec.decode(x), step))
        return ActionChoice(actions, np.ones(len(x), bool))


def evaluate(
    policy: Policy,
    env: EnvLike,
    *,
    episodes: int = 100,
    seed: int = 0,
    reward: RewardFunction | None = None,
    env_args: Mapping[str, Any] | None = None,
    num_envs: int | None = None,
) -> Evaluation:
    """Run `policy` up to its horizon. Returns are sums of `reward` if it is given, else of the env's reward.

    `num_envs` is the most env instances that exist at once. If instances disagree on a transition, one episode is
    replayed, and ValueError is raised if they share state or differ.

    `episodes` episodes are run from `seed`; `env_args` go to `gym.make`. Raises TypeError if `policy` has no `batch`.
    """
    episodes, seed = validate_integer("episodes", episodes, 1), validate_integer("seed", seed, 0)
    if not hasattr(policy, "batch"):
        raise TypeError(f"expected a policy, such as model.plan(), but got {type(policy).__name__}")
    episode_returns, is_finished = [], []
    with open_simulator(env, env_args, num_envs) as simulator:
        codec = simulator.codec

        behavior = _EvaluatedBehavior(policy, codec)
        budget = Budget(uncapped_check_episodes=int(simulator.count_envs(episodes) > 1))
        rollouts = collect_rollouts(
            simulator, behavior, np.zeros(episodes, int), policy.horizon, budget, (seed, _EVALUATION_STREAM)
        )
        for rollout, members in rollouts:
            # Only each env's first episode counts: later ones would favor short episodes.
            rewards = rollout.reward * rollout.is_first_episode
            for h in np.unique(rollout.step[rollout.is_first_episode]).tolist() if reward else ():
                rows, observations = rollout.is_first_episode & (rollout.step == h), rollout.observations
                assert reward
                rewards[rows] = evaluate_reward(
                    reward,
                    codec,
                    (observations, rollout.source_index[rows]),
                    rollout.action[rows],
                    (observations, rollout.target_index[rows]),
                    h,
                )
            is_finished.append(
                np.bincount(
                    rollout.env_index, rollout.is_first_episode & (rollout.terminated | rollout.truncated), len(members)
                )
            )
            episode_returns.append(np.bincount(rollout.env_index, rewards, len(members)))
    returns = np.concatenate(episode_returns)[:episodes]
    unfinished = 1 - float(np.concatenate(is_finished)[:episodes].mean())
    interval, predicted_interval = compute_confidence_interval(returns), getattr(policy, "value_interval", None)
    return Evaluation(float(returns.mean()), interval, policy.value, unfinished, returns, predicted_interval)
