"""The paper's criterion (1) on instances of `envs.random_simplex()`, half of them with a single start state."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from common import Table, list_seeds

import flambe_rl as fl

INSTANCE_COUNT, EPISODE_COUNT, MAX_ERROR = 20, 20_000, 0.09


def has_single_start(seed):
    return seed % 2 == 1


def make_env(seed):
    env = fl.envs.random_simplex(seed=seed)
    return fl.envs.FiniteMDP(env.phi, env.mu, np.eye(len(env.start))[0], env.reward) if has_single_start(seed) else env


def measure_error(seed):
    model = fl.explore(partial(make_env, seed), episodes=EPISODE_COUNT, seed=seed)
    return fl.analysis.model_error(make_env(seed), model).max()


def main(options):
    instances = np.array(list_seeds(options, INSTANCE_COUNT))
    with ProcessPoolExecutor(options.jobs) as pool:
        errors = np.array(list(pool.map(measure_error, instances.tolist())))
    table = Table("start states", "instances", "median", "worst", "target")
    for name, is_selected in (("all", ~has_single_start(instances)), ("one", has_single_start(instances))):
        if is_selected.any():
            table.print_row(
                name, is_selected.sum(), np.median(errors[is_selected]), errors[is_selected].max(), MAX_ERROR
            )
    return errors.max() > MAX_ERROR
