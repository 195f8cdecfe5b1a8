"""Whether the comparison algorithms are as strong as their published figures."""

import time

import numpy as np
from common import MIN_SUCCESS_FRACTION, Table, filter_names, list_seeds
from tasks import measure_opening_rate

from flambe_rl.comparison.algorithms import resolve_algorithm

# name: (algorithm, lock, horizon, episodes)
TARGETS = {
    "HOMER, H=25": ("homer", "Lock", 25, 200_000),
    "HOMER, H=4": ("homer", "Lock", 4, 40_000),
    "PCID, separable lock, H=10": ("pcid", "SeparableLock", 10, 5000),
    "LSVI-UCB, H=25": ("lsvi-ucb", "Lock", 25, 14_096),
}


def measure_baseline(algorithm, env_name, horizon, episodes, seed):
    env, env_args = f"flambe_rl/{env_name}-v0", {"horizon": horizon, "combination_seed": seed}
    start = time.process_time()
    policy = resolve_algorithm(algorithm)(env, env_args=env_args, episodes=episodes, seed=seed)
    return time.process_time() - start, policy.steps, measure_opening_rate(policy, env, seed, 1000, env_args)


def main(options):
    table = Table("algorithm and lock", "episodes", "seeds that open it 95% of the time", "env steps", "CPU s")
    for name in filter_names(options, TARGETS):
        seconds, steps, rates = np.transpose(
            [measure_baseline(*TARGETS[name], seed) for seed in list_seeds(options, 10)]
        )
        table.print_row(
            name, TARGETS[name][3], f"{(rates >= 0.95).sum()}/{len(rates)}", np.median(steps), np.median(seconds)
        )
        table.has_missed_target |= (rates >= 0.95).mean() < MIN_SUCCESS_FRACTION
    return table.has_missed_target
