import gymnasium as gym
import pytest

import flambe_rl as fl


@pytest.fixture(scope="session")
def make_lock():
    return lambda: gym.make("flambe_rl/Lock-v0", horizon=4, combination_seed=7)


@pytest.fixture(scope="session")
def lock_model(make_lock):
    return fl.explore("flambe_rl/Lock-v0", env_args={"horizon": 4, "combination_seed": 7}, episodes=2000)


@pytest.fixture(scope="session")
def lake_model():
    return fl.explore("FrozenLake-v1", steps=30_000)
