"""The envs, classes and arguments with which release 0.1.0 wrote the files in data/format-1."""

from dataclasses import dataclass

import equinox as eqx
import gymnasium as gym
import jax
import numpy as np
from chain_envs import Chain, EncodedChain

import flambe_rl as fl

LOCK = {"env": "flambe_rl/Lock-v0", "env_args": {"horizon": 2, "actions": 2}}


@dataclass(frozen=True)
class CountTable(fl.Sampler):
    kernel: np.ndarray

    def features(self, x):
        return self.kernel[x.argmax(1)]

    def sample(self, x, action, rng):
        x_next = rng.multinomial(1, self.kernel[x.argmax(1), action]).astype(np.uint8)
        return x_next, x_next[:, -1] == 1


class CountingClass(fl.FunctionClass):
    def fit(self, data, context):
        counts = np.full((3, 3, 3), 1e-3)
        np.add.at(counts, (data.x.argmax(1), data.action, data.x_next.argmax(1)), 1)
        return CountTable(counts / counts.sum(-1, keepdims=True))


def make_encoder():
    return eqx.nn.Linear(8, 4, key=jax.random.key(0))


def make_short_chain():
    return Chain(size=3, horizon=3)


def make_noisy_frame_chain():
    frames = np.random.default_rng(0).integers(50, 200, (3, 256))
    env = EncodedChain(gym.spaces.Box(0, 255, (256,), np.uint8), None, size=3, horizon=3)
    env.encode = lambda state: (frames[state] + env.np_random.normal(0, 5, 256)).astype(np.uint8)
    return env


def make_dict_chain():
    space = gym.spaces.Dict(level=gym.spaces.Box(0, 1, (1,), np.float32), state=gym.spaces.Discrete(3, start=-1))
    return EncodedChain(space, lambda s: {"level": np.float32([s / 4]), "state": s - 1}, size=3, horizon=3)


def make_pendulum():
    return gym.wrappers.DiscretizeAction(gym.make("Pendulum-v1"), 3)


# The arguments of `explore` for each unfinished run. Each was stopped after its second round.
UNFINISHED_RUNS = {
    "stationary": lambda: {"env": Chain, "steps": 1200},
    "thinned": lambda: {**LOCK, "episodes": 900, "memory": 2**16, "classes": fl.Gaussian()},
    "neural": lambda: {**LOCK, "episodes": 100, "classes": fl.Neural(hidden=4)},
    "prototypes": lambda: {"env": make_noisy_frame_chain, "episodes": 120},
    "user-class": lambda: {"env": make_short_chain, "episodes": 120, "classes": CountingClass()},
    "user-encoder": lambda: {**LOCK, "episodes": 100, "classes": fl.Neural(encoder=make_encoder())},
}
