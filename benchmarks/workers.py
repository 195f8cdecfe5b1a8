"""How much faster 8 workers are than one, on an env that sleeps 2 ms in each step."""

import time
from importlib import import_module
from unittest.mock import patch

import gymnasium as gym
from common import Table, filter_names

import flambe_rl as fl

STEP_DELAY_SECONDS, WORKER_COUNT, TARGET_SPEEDUP = 0.002, 8, 6
# The target is for the first. The others show its limits: uneven episodes, and rounds of only four.
RUNS = {
    "lock, H=10, 3,000 episodes": ("flambe_rl/Lock-v0", {"episodes": 3000}),
    "FrozenLake-v1, 30,000 steps": ("FrozenLake-v1", {"steps": 30_000}),
    "Taxi-v4, 30,000 steps": ("Taxi-v4", {"steps": 30_000}),
}


class DelayedStepWrapper(gym.Wrapper):
    def step(self, action):
        time.sleep(STEP_DELAY_SECONDS)
        return super().step(action)


def measure_wall_times(env, budget, workers, seed):
    """Wall time in the rollouts after the first round, which starts the workers, and in the whole call."""
    explore_module, collection_seconds = import_module("flambe_rl.explore"), []

    def collect_timed_rollouts(*arguments, collect_rollouts=explore_module.collect_rollouts):
        start = time.perf_counter()
        yield from collect_rollouts(*arguments)
        collection_seconds.append(time.perf_counter() - start)

    with patch.object(explore_module, "collect_rollouts", collect_timed_rollouts):
        start = time.perf_counter()
        fl.explore(lambda: DelayedStepWrapper(gym.make(env)), **budget, workers=workers, seed=seed)
    return sum(collection_seconds[1:]), time.perf_counter() - start


def main(options):
    table = Table("run", "collecting, 1 worker", f"{WORKER_COUNT} workers", "ratio", "whole call, 1 worker", "ratio")
    for name in filter_names(options, RUNS):
        serial, parallel = (
            measure_wall_times(*RUNS[name], workers, options.first_seed) for workers in (1, WORKER_COUNT)
        )
        table.print_row(
            name,
            f"{serial[0]:.1f} s",
            f"{parallel[0]:.1f} s",
            serial[0] / parallel[0],
            f"{serial[1]:.1f} s",
            serial[1] / parallel[1],
        )
        table.has_missed_target |= name == next(iter(RUNS)) and serial[0] / parallel[0] < TARGET_SPEEDUP
    return table.has_missed_target
