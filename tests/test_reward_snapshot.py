import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from chain_envs import Chain

import flambe_rl as fl

GOAL_STATE = 2


@pytest.fixture(scope="module")
def model():
    return fl.explore(Chain, steps=2000)


def get_actions(policy):
    return [policy.batch(np.arange(5), step).tolist() for step in range(policy.horizon)]


def is_global_goal(next_obs):
    return next_obs == GOAL_STATE


def compute_goal_reward(goals, obs, action, next_obs, step):
    return np.isin(next_obs, goals["states"])


class GoalReward:
    def __init__(self):
        self.goal, self.lock = 2, threading.Lock()

    def __call__(self, obs, action, next_obs, step):
        with self.lock:
            return next_obs == self.goal


def build_reward(kind, monkeypatch):
    """A reward for state 2, and a function that changes its goal to state 4."""
    goal, array, goals = 2, np.eye(6)[2], {"states": [2]}
    instance, config = GoalReward(), SimpleNamespace(goal=2)

    def change_goal():
        nonlocal goal
        goal = instance.goal = config.goal = goals["states"][0] = 4
        array[:] = np.eye(6)[4]
        monkeypatch.setitem(globals(), "GOAL_STATE", 4)

    rewards = {
        "closure": lambda obs, action, next_obs, step: next_obs == goal,
        "array": lambda obs, action, next_obs, step: array[next_obs],
        "default argument": lambda obs, action, next_obs, step, table=array: table[next_obs],
        "global": lambda obs, action, next_obs, step: is_global_goal(next_obs),
        "namespace": lambda obs, action, next_obs, step: next_obs == config.goal,
        "partial": partial(compute_goal_reward, goals),
        "instance": instance,
        "method": instance.__call__,
    }
    return rewards[kind], change_goal


@pytest.mark.parametrize(
    "kind", ["closure", "array", "default argument", "global", "namespace", "partial", "instance", "method"]
)
def test_policy_ignores_later_changes_to_variables_of_reward(kind, model, monkeypatch):
    reward, change_goal = build_reward(kind, monkeypatch)
    expected_actions = get_actions(model.plan(lambda obs, action, next_obs, step: next_obs == 2))
    policy = model.plan(reward)
    change_goal()
    assert get_actions(policy) == expected_actions
    assert get_actions(model.plan(reward)) != expected_actions


def test_change_of_class_attribute_raises(model):
    class Config:
        goal = 2

    policy = model.plan(lambda obs, action, next_obs, step: next_obs == Config.goal)
    Config.goal = 4
    with pytest.raises(RuntimeError, match="reward function has changed"):
        get_actions(policy)


def test_random_reward_is_not_reported_as_changed(model):
    rng = np.random.default_rng(0)
    policy = model.plan(lambda obs, action, next_obs, step: (next_obs == 5) + rng.normal(0, 1e-3, len(obs)))
    assert fl.evaluate(policy, Chain, episodes=3).mean_return > 0.6


def test_change_in_a_noisy_reward_raises(model):
    class Config:
        goal = 2

    rng = np.random.default_rng(0)
    policy = model.plan(lambda obs, action, next_obs, step: (next_obs == Config.goal) + rng.normal(0, 1e-3, len(obs)))
    get_actions(policy)
    Config.goal = 4
    with pytest.raises(RuntimeError, match="reward function has changed"):
        get_actions(policy)
