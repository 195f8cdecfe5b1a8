"""The tasks of tasks.py against their targets, and the whole command against MusIK's time."""

import tempfile
from functools import partial

import numpy as np
from common import (
    MIN_SUCCESS_FRACTION,
    Table,
    filter_names,
    get_process_cost,
    list_seeds,
    map_in_new_processes,
    measure_command,
)
from tasks import TASKS

import flambe_rl as fl

SEED_COUNTS = {"long": 2, "guises": 2, "more": 2}  # 10 for the other groups
SPEEDUP_TARGETS = {50_000: 10, 25_000: 20}  # episodes: how many times as fast as MusIK the command must be
MAX_PEAK_MEGABYTES = 2000


def measure_task(name, seed):
    trial = TASKS[name].make_trial(seed)
    model = fl.explore(**trial.arguments, seed=seed)
    costs = get_process_cost()
    return trial.score(model), model.summary.episodes, model.summary.steps, *costs


def measure_lock_command(episodes, seed):
    """From start-up to the saved model, with a checkpoint after each round."""
    with tempfile.TemporaryDirectory() as output_directory:
        lock_arguments = "flambe_rl/Lock-v0", "--env-arg=horizon=100", f"--env-arg=combination_seed={seed}"
        return measure_command(
            "explore", *lock_arguments, "--seed", seed, "--episodes", episodes, "--out", output_directory
        )[1:]


def run_command_section(options):
    table = Table("episodes", "median CPU s", "worst", "peak MB", "MusIK's time over the worst", "target")
    for episodes, target_speedup in SPEEDUP_TARGETS.items():
        seconds, megabytes = np.transpose(
            map_in_new_processes(options, partial(measure_lock_command, episodes), list_seeds(options, 5))
        )
        speedup = (options.musik_seconds or np.nan) / seconds.max()
        table.print_row(episodes, np.median(seconds), seconds.max(), megabytes.max(), speedup, target_speedup)
        table.has_missed_target |= speedup < target_speedup or megabytes.max() > MAX_PEAK_MEGABYTES
    return table.has_missed_target


def main(options):
    if options.section == "command":
        return run_command_section(options)
    headings = "target", "median", "worst", "seeds that meet it", "episodes", "env steps", "CPU s", "peak MB"
    table = Table("task", "measure", *headings)
    for name in filter_names(options, (name for name, task in TASKS.items() if task.group == options.section)):
        task = TASKS[name]
        results = np.array(
            map_in_new_processes(
                options, partial(measure_task, name), list_seeds(options, SEED_COUNTS.get(task.group, 10))
            )
        )
        sign = -1 if task.lower_is_better else 1
        success_count, worst_score = (
            (sign * results[:, 0] >= sign * task.target).sum(),
            sign * (sign * results[:, 0]).min(),
        )
        score, *costs, _ = np.median(results, 0)
        cells = (f"{value:.4g}" for value in (task.target, score, worst_score))
        table.print_row(name, task.measure, *cells, f"{success_count}/{len(results)}", *costs, results[:, 4].max())
        table.has_missed_target |= success_count < MIN_SUCCESS_FRACTION * len(results)
    return table.has_missed_target
