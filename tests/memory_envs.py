"""Envs whose observation omits a part of the state."""

import gymnasium as gym
import numpy as np


class HiddenStateEnv(gym.Env):
    """A corridor of 6 positions, observed as an index or as noisy one-hot, whose moves depend on a hidden state.

    Kinds:
        markov: Nothing is hidden.
        key: Action 2 at position 0 picks up a key, without which position 4 cannot be entered.
        flipped: Left and right are swapped in a random half of the episodes.
        delayed: Each action takes effect one step later.
        cue: The start position, 0 or 1, decides which action is rewarded at position 5.
        coin: The reward at position 3 is paid once in an episode.
        friction: The probability that a move fails is drawn for each episode.
    """

    horizon = 30
    action_space = gym.spaces.Discrete(3)

    def __init__(self, kind, noise=0.0):
        self.kind, self.noise = kind, noise
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (6,)) if noise else gym.spaces.Discrete(6)

    def observe(self):
        if not self.noise:
            return self.position
        return (np.eye(6)[self.position] + self.noise * self.np_random.standard_normal(6)).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.start = int(self.np_random.integers(2))
        self.hidden_bit = self.np_random.random() < 0.5
        self.has_key, self.has_coin, self.pending_action, self.step_count = False, False, 2, 0
        return self.observe(), {}

    def step(self, action):
        if self.kind == "delayed":
            action, self.pending_action = self.pending_action, action
        self.has_key |= self.position == 0 and action == 2
        reward = float(self.position == 5 and (self.kind != "cue" or action == self.start))
        if self.kind == "coin":
            reward = float(self.position == 3 and not self.has_coin)
            self.has_coin |= self.position == 3
        move = (-1, 1, 0)[action] * (-1 if self.kind == "flipped" and self.hidden_bit else 1)
        failure_probability = 0.7 if self.kind == "friction" and self.hidden_bit else 0.1
        if self.np_random.random() > failure_probability:
            self.position = int(np.clip(self.position + move, 0, 3 if self.kind == "key" and not self.has_key else 5))
        self.step_count += 1
        return self.observe(), reward, False, self.step_count == self.horizon, {}


def make_cart_pole_without_velocities():
    space = gym.spaces.Box(-np.inf, np.inf, (2,))
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda obs: obs[::2], space)
