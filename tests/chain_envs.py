"""A chain env with a known optimal return, for the tests of the input boundaries."""

import gymnasium as gym
import pytest

import flambe_rl as fl


class Chain(gym.Env):
    """Action `(state + shift) % 3` advances and the others return to state 0. The last state pays 1 and terminates."""

    def __init__(self, size=6, horizon=8, shift=0, initial_state=0):
        self.size, self.horizon, self.shift, self.initial_state = size, horizon, shift, initial_state
        self.observation_space, self.action_space = gym.spaces.Discrete(size), gym.spaces.Discrete(3)
        self.state = initial_state

    def get_observation(self):
        return self.state

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.initial_state
        return self.get_observation(), {}

    def step(self, action):
        self.state = min(self.state + 1, self.size - 1) if action == (self.state + self.shift) % 3 else 0
        terminated = self.state == self.size - 1
        return self.get_observation(), float(terminated), terminated, False, {}


class EncodedChain(Chain):
    """A chain whose observation is `encode(state)`."""

    def __init__(self, observation_space, encode, **chain_args):
        super().__init__(**chain_args)
        self.observation_space, self.encode = observation_space, encode

    def get_observation(self):
        return self.encode(self.state)


def assert_solves_chain(model, env=Chain):
    evaluation = fl.evaluate(model.plan(), env, episodes=20)
    assert (evaluation.predicted_return, evaluation.mean_return) == pytest.approx((1, 1), abs=0.02)
