"""CPU time and peak memory of each public call, at two state counts and at two observation widths."""

import re
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from common import Table, filter_names, map_in_new_processes

import flambe_rl as fl
from flambe_rl import report

HORIZON = 4
STEPS_PER_STATE = 4
FRAME_STEPS = 160
BATCH_SIZE = 100


class RingEnv(gym.Env):
    """Starts in state 0, which leads to any state. The others advance to one of `successor_count` states."""

    action_space, horizon = gym.spaces.Discrete(2), HORIZON

    def __init__(self, state_count, successor_count):
        self.observation_space, self.successor_count = gym.spaces.Discrete(state_count), successor_count

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return self.state, {}

    def step(self, action):
        state_count = int(self.observation_space.n)
        offset = int(self.np_random.random() * (self.successor_count if self.state else state_count))
        self.state = (self.state + 1 + int(action) + offset) % state_count
        return self.state, float(self.state % 2), False, False, {}


class FrameEnv(gym.Env):
    """Three states, each shown as `width` random bytes. With `noise`, no observation recurs."""

    action_space, horizon = gym.spaces.Discrete(2), HORIZON

    def __init__(self, width, noise):
        self.observation_space, self.noise = gym.spaces.Box(0, 255, (width,), np.uint8), noise
        self.frames = np.random.default_rng(0).integers(256 - noise, size=(3, width), dtype=np.uint8)

    def get_observation(self):
        return self.frames[self.state] + self.np_random.integers(self.noise + 1, size=self.frames.shape[1], dtype="u1")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return self.get_observation(), {}

    def step(self, action):
        self.state = (self.state + int(action)) % 3
        return self.get_observation(), float(self.state == 2), False, False, {}


# name: (env of a given size, sizes)
CASES = {
    "states, 2 successors": (partial(RingEnv, successor_count=2), (5000, 50_000)),
    "states, 50 successors": (partial(RingEnv, successor_count=50), (5000, 50_000)),
    "width, 3 frames": (partial(FrameEnv, noise=0), (10_000, 100_000)),
    "width, noisy frames": (partial(FrameEnv, noise=16), (10_000, 100_000)),
}


def compute_reward(obs, action, next_obs, step):
    return next_obs.reshape(len(action), -1)[:, 0] % 2


def measure_calls(name, size, seed):
    """Each call's CPU seconds, and the peak resident MiB of the process during it, which includes JAX. Linux only."""
    make_env, measurements = partial(CASES[name][0], size), {}
    steps = STEPS_PER_STATE * size if name.startswith("states") else FRAME_STEPS
    warnings.simplefilter("ignore")

    def measure_call(label, function, *args, **kwargs):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak resident size
        start = time.process_time()
        result = function(*args, **kwargs)
        seconds = time.process_time() - start
        measurements[label] = (
            seconds,
            int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024,
        )
        return result

    report.graph(fl.explore(partial(RingEnv, 10, 2), steps=100))  # keeps imports out of the measurements
    model = measure_call("`explore`", fl.explore, make_env, steps=steps, seed=seed)
    measure_call("`fit`", fl.fit, model.transitions, seed=seed)
    policy = measure_call("`plan`", model.plan)
    function_policy = measure_call("`plan` for a function", model.plan, compute_reward)
    obs, actions = np.array([make_env().reset(seed=seed)[0]] * BATCH_SIZE), np.arange(BATCH_SIZE) % 2
    measure_call(f"{BATCH_SIZE} actions", policy.batch, obs, 0)
    measure_call(f"{BATCH_SIZE} actions for a function", function_policy.batch, obs, 0)
    measure_call(f"`features` of {BATCH_SIZE}", model.features, obs, actions, 0)
    measure_call(f"`sample` of {BATCH_SIZE}", model.sample, obs, actions, 0, seed)
    measure_call("`evaluate`", fl.evaluate, policy, make_env)
    measure_call("`audit`, 100 episodes", fl.audit, model, make_env, episodes=100)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.safetensors"
        measure_call("`report.page`", report.page, model, Path(directory) / "report.html")
        measure_call("`save`", model.save, path)
        measure_call("`load`", fl.load, path)
    return measurements


def main(options):
    for name in filter_names(options, CASES):
        small_size, large_size = sizes = CASES[name][1]
        small_results, large_results = map_in_new_processes(
            options, partial(measure_calls, name, seed=options.first_seed), sizes
        )
        table = Table(f"{name}: {small_size:,} → {large_size:,}", "CPU s", "peak MiB")
        for label in small_results:
            (small_seconds, small_peak), (large_seconds, large_peak) = small_results[label], large_results[label]
            table.print_row(
                label, f"{small_seconds:.2f} → {large_seconds:.2f}", f"{small_peak:,.0f} → {large_peak:,.0f}"
            )
