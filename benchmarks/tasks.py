"""The benchmark's tasks. Each explores with default settings, given only the env, the horizon and a budget."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import locks
import numpy as np
import third_party_envs

import flambe_rl as fl


class Trial(NamedTuple):
    """One seed of a task: the arguments for `explore`, and how to score the model."""

    arguments: dict
    score: Callable[[fl.Model], float]


class Task(NamedTuple):
    group: str
    measure: str
    target: float
    make_trial: Callable[[int], Trial]
    lower_is_better: bool = False


def sample_returns(policy, env, seed, episodes, env_args=None):
    return fl.evaluate(policy, env, env_args=env_args, episodes=episodes, seed=seed).returns


def measure_opening_rate(*arguments):
    return float((sample_returns(*arguments) >= 1).mean())


class BestSimplexPolicy:
    """Knows the rotation and the combination, and takes the correct action of the more probable live state."""

    value = float("nan")

    def __init__(self, env, env_args):
        self.rules = gym.make(env, **env_args).unwrapped.rules
        self.horizon = self.rules.horizon

    def batch(self, obs, step):
        return self.rules.combination[step, (obs @ self.rules.mixing[: self.rules.live_states].T).argmax(1)]


def make_lock_trial(kind, horizon, episodes, seed, **lock_args):
    env, env_args = f"flambe_rl/{kind}Lock-v0", {"horizon": horizon, "combination_seed": seed, **lock_args}

    def score_model(model):
        if kind == "Simplex":
            best_rate = measure_opening_rate(BestSimplexPolicy(env, env_args), env, seed, 20_000, env_args)
            return measure_opening_rate(model.plan(), env, seed, 20_000, env_args) / best_rate
        if kind == "Dense":
            return sample_returns(model.plan(), env, seed, 2000, env_args).mean() / (1 + 0.1 * (horizon - 1))
        return measure_opening_rate(model.plan(), env, seed, 2000, env_args)

    return Trial({"env": env, "env_args": env_args, "episodes": episodes}, score_model)


def make_variant_trial(name, seed):
    env = locks.make_disguised_lock(name, 12, seed)
    return Trial({"env": env, "episodes": 12_000}, lambda model: measure_opening_rate(model.plan(), env, seed, 500))


def make_stock_trial(env, seed, evaluation_episodes=1000, **arguments):
    def score_model(model):
        return sample_returns(model.plan(), env, seed, evaluation_episodes, arguments.get("env_args")).mean()

    return Trial({"env": env, **arguments}, score_model)


def make_deep_sea_trial(seed):
    return make_stock_trial(partial(third_party_envs.DeepSea, 50, seed), seed, 1, episodes=3000)


def make_door_key_trial(seed):
    return make_stock_trial(
        partial(third_party_envs.make_minigrid, "DoorKey-5x5"), seed, 200, horizon=250, steps=25_000
    )


def make_pixel_door_key_trial(seed):
    return make_stock_trial(
        partial(third_party_envs.make_pixel_minigrid, "DoorKey-5x5", seed), seed, 20, horizon=250, steps=30_000
    )


def make_random_simplex_trial(measure, seed):
    env = fl.envs.random_simplex(seed=seed)

    def compute_worst_regret(model):
        rewards = np.random.default_rng([seed, 1]).random((100, *env.reward.shape))
        return max(fl.analysis.regret(env, model.plan(lambda s, a, _, h, r=r: r[h, s, a]), r) for r in rewards)

    score_model = (
        compute_worst_regret if measure == "regret" else lambda model: fl.analysis.model_error(env, model).max()
    )
    return Trial({"env": "flambe_rl/RandomSimplex-v0", "env_args": {"seed": seed}, "episodes": 20_000}, score_model)


def make_low_rank_lock_trial(seed):
    env = fl.envs.low_rank_lock(seed=seed)
    return Trial(
        {"env": "flambe_rl/LowRankLock-v0", "env_args": {"seed": seed}, "episodes": 10_000},
        lambda model: fl.analysis.value(env, model.plan()) / fl.analysis.optimal_value(env),
    )


TASKS = {
    "lock, H=100": Task("lock", "opening rate", 0.95, partial(make_lock_trial, "", 100, 50_000)),
    "lock, H=25": Task("lock", "opening rate", 0.95, partial(make_lock_trial, "", 25, 10_000)),
    "lock, H=6": Task("lock", "opening rate", 0.95, partial(make_lock_trial, "", 6, 1500)),
    "simplex lock, H=30": Task("lock", "share of best rate", 0.95, partial(make_lock_trial, "Simplex", 30, 40_000)),
    "distractor lock, H=20": Task("lock", "opening rate", 0.95, partial(make_lock_trial, "Distractor", 20, 40_000)),
    "dense lock, H=30": Task("lock", "share of optimum", 0.95, partial(make_lock_trial, "Dense", 30, 15_000)),
    "lock, H=100, half the budget": Task("lock", "opening rate", 0.95, partial(make_lock_trial, "", 100, 25_000)),
    "lock, H=6, half the budget": Task("lock", "opening rate", 0.95, partial(make_lock_trial, "", 6, 750)),
    **{
        f"lock without a clock, H={h:,}": Task(
            "long", "opening rate", 0.95, partial(make_lock_trial, "", h, 150 * h, clock=False)
        )
        for h in (100, 300, 1000)
    },
    **{name: Task("guises", "opening rate", 0.95, partial(make_variant_trial, name)) for name in locks.LOCK_VARIANTS},
    "random low rank MDP": Task("paper", "criterion (1)", 0.09, partial(make_random_simplex_trial, "error"), True),
    "the same, 100 rewards": Task("paper", "worst regret", 0.02, partial(make_random_simplex_trial, "regret"), True),
    "low rank lock, H=10": Task("paper", "share of optimum", 0.95, make_low_rank_lock_trial),
    "FrozenLake-v1": Task("stock", "return", 0.6, partial(make_stock_trial, "FrozenLake-v1")),
    "Taxi-v4": Task("stock", "return", 7.5, partial(make_stock_trial, "Taxi-v4", steps=50_000)),
    "FrozenLake8x8-v1": Task("stock", "return", 0.8, partial(make_stock_trial, "FrozenLake8x8-v1", steps=50_000)),
    "MountainCar-v0": Task(
        "stock", "return", -110, partial(make_stock_trial, "MountainCar-v0", evaluation_episodes=200, steps=50_000)
    ),
    "Acrobot-v1": Task(
        "stock", "return", -100, partial(make_stock_trial, "Acrobot-v1", evaluation_episodes=200, steps=50_000)
    ),
    "DeepSea 50": Task("stock", "return", 0.98, make_deep_sea_trial),
    "DoorKey-5x5": Task("stock", "return", 0.9, make_door_key_trial),
    "DoorKey-5x5, noisy pixels": Task("stock", "return", 0.9, make_pixel_door_key_trial),
    # No targets were set for these. The target is the env's own threshold, or close to the best possible.
    "CartPole-v1": Task(
        "more", "return", 475, partial(make_stock_trial, "CartPole-v1", evaluation_episodes=50, steps=50_000)
    ),
    "CliffWalking-v1": Task(
        "more",
        "return",
        -13,
        partial(make_stock_trial, "CliffWalking-v1", evaluation_episodes=1, horizon=100, steps=50_000),
    ),
    "Blackjack-v1": Task(
        "more",
        "return",
        -0.06,
        partial(make_stock_trial, "Blackjack-v1", evaluation_episodes=50_000, horizon=10, steps=50_000),
    ),
    "Taxi-v4, rainy": Task(
        "more", "return", 3, partial(make_stock_trial, "Taxi-v4", env_args={"is_rainy": True}, steps=50_000)
    ),
    "LunarLander-v3": Task(
        "more", "return", 200, partial(make_stock_trial, "LunarLander-v3", evaluation_episodes=30, steps=50_000)
    ),
    "Pendulum-v1, 5 torques": Task(
        "more",
        "return",
        -200,
        partial(make_stock_trial, third_party_envs.make_pendulum, evaluation_episodes=100, steps=50_000),
    ),
    "LavaGapS7": Task(
        "more",
        "return",
        0.9,
        partial(
            make_stock_trial,
            partial(third_party_envs.make_minigrid, "LavaGapS7"),
            evaluation_episodes=200,
            horizon=196,
            steps=50_000,
        ),
    ),
    "Empty-8x8, partly observed": Task(
        "more",
        "return",
        0.9,
        partial(make_stock_trial, "minigrid:MiniGrid-Empty-8x8-v0", evaluation_episodes=1, horizon=256, steps=50_000),
    ),
}
