"""The time of each public call and command on small and large inputs, and how it grows with the data."""

import itertools
import shutil
import tempfile
import time
import timeit
import tracemalloc
from contextlib import suppress
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from common import Table, map_in_new_processes, measure_command

import flambe_rl as fl

LOCK_ID = "flambe_rl/Lock-v0"
INPUTS = {
    "lock, H=6": (LOCK_ID, {"horizon": 6}, {"episodes": 1500}),
    "lock, H=100": (LOCK_ID, {"horizon": 100}, {"episodes": 25_000}),
    "Taxi": ("Taxi-v4", {}, {"steps": 50_000}),
    "MountainCar": ("MountainCar-v0", {}, {"steps": 50_000}),
}
BATCH_SIZE = 1000
MAX_SECONDS = {("`plan`", "lock, H=100"): 1, ("one action", "lock, H=100"): 30e-6, ("one action", "lock, H=6"): 30e-6}
MAX_HELP_SECONDS = 0.3
MAX_GROWTH_RATIO = 12  # of time and memory, for 10 times the data


class StopRunError(Exception):
    pass


def time_call(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_fast_call(function):
    """The minimum over several series of the mean time, which excludes the load of other processes."""
    call_count = max(int(0.02 / time_call(function)), 1)
    return min(timeit.repeat(function, number=call_count, repeat=25 if call_count > 1 else 3)) / call_count


def stop_run(progress):
    raise StopRunError


def time_public_calls(name, seed):
    env, env_args, budget = INPUTS[name]
    explore = partial(fl.explore, env, env_args=env_args, seed=seed, **budget)
    (budget_name, budget_limit), times = next(iter(budget.items())), {}

    def explore_until_stopped(callback, **options):
        with suppress(StopRunError):
            explore(callback=callback, **options)

    with tempfile.TemporaryDirectory() as directory:
        run_directory, partial_run_directory, model_path = (
            Path(directory, part) for part in ("run", "half", "model.safetensors")
        )
        times["the first round, with compilation"] = time_call(lambda: explore_until_stopped(stop_run))
        times["`explore`"] = time_call(explore)
        options = [
            env,
            *(f"--env-arg={key}={value}" for key, value in env_args.items()),
            f"--{budget_name}={budget_limit}",
        ]
        times["command `explore`, with checkpoints"] = measure_command(
            "explore", *options, "--seed", seed, "--out", run_directory
        )[0]
        explore_until_stopped(
            lambda progress: getattr(progress, budget_name) > budget_limit / 2 and stop_run(progress),
            out=partial_run_directory,
        )
        times["a resume at half, to its first round"] = time_call(
            lambda: explore_until_stopped(stop_run, out=partial_run_directory, resume=True)
        )
        model = explore(out=run_directory, resume=True)
        policy, data = model.plan(), model.transitions
        rows = np.resize(np.flatnonzero(data.step == 1), BATCH_SIZE)
        obs, action = data.obs[rows], data.action[rows]
        observation_cycle = itertools.cycle(obs)
        times["`fit`"] = time_call(lambda: fl.fit(data))
        model.save(model_path)
        times["`plan`"] = min(time_call(fl.load(model_path).plan) for _ in range(3))
        times["`plan` for a function"] = time_call(
            partial(fl.load(model_path).plan, lambda obs, action, next_obs, step: action)
        )
        times["one action"] = time_fast_call(lambda: policy(next(observation_cycle), 1))
        times[f"{BATCH_SIZE:,} actions"] = time_fast_call(lambda: policy.batch(obs, 1))
        times[f"`features` of {BATCH_SIZE:,}"] = time_fast_call(lambda: model.features(obs, action, 1))
        times[f"`sample` of {BATCH_SIZE:,}"] = time_fast_call(lambda: model.sample(obs, action, 1))
        times["`evaluate`, 100 episodes"] = time_call(lambda: fl.evaluate(policy, env, env_args=env_args))
        times["`audit`"] = time_call(lambda: fl.audit(model, env, env_args=env_args))
        times["`save`"] = time_fast_call(lambda: model.save(model_path))
        times["`load`"] = time_fast_call(lambda: fl.load(model_path))
        times["`report.page`"] = time_call(lambda: fl.report.page(model, model_path.with_suffix(".html")))
        for command in (["plan"], ["evaluate"], ["report"], ["export", model_path.with_suffix(".npz")]):
            times[f"command `{command[0]}`"] = measure_command(command[0], run_directory, *command[1:])[0]
        shutil.rmtree(partial_run_directory)
        times["command `fit`"] = measure_command("fit", run_directory, "--out", partial_run_directory)[0]
    return times


def collect_uniform_transitions(env, env_args, step_count, seed):
    vector_env = gym.make_vec(env, 100, vectorization_mode="sync", **env_args)
    vector_env.action_space.seed(seed)
    obs, step, rows = vector_env.reset(seed=seed)[0], np.zeros(100, int), []
    while sum(len(row[0]) for row in rows) < step_count:
        action = vector_env.action_space.sample()
        next_obs, reward, terminated, truncated, _ = vector_env.step(action)
        rows.append([column[step >= 0] for column in (obs, action, reward, next_obs, terminated, step)])
        obs, step = next_obs, np.where(terminated | truncated, -1, step + 1)
    names = "obs", "action", "reward", "next_obs", "terminated", "step"
    columns = {name: np.concatenate(column) for name, column in zip(names, zip(*rows, strict=True), strict=True)}
    spaces = {"observation_space": vector_env.single_observation_space, "action_space": vector_env.single_action_space}
    return fl.Transitions(**columns, **spaces)


def measure_growth(call, name, step_count, seed):
    """CPU seconds, and the peak of what Python and NumPy allocate, after a warm-up call."""
    env, env_args, _ = INPUTS[name]
    run_call = partial(fl.explore, env, env_args=env_args, steps=step_count, seed=seed, schedule=fl.Adaptive(10**9))
    if call == "fit":
        run_call = partial(fl.fit, collect_uniform_transitions(env, env_args, step_count, seed))
    run_call()
    tracemalloc.start()
    run_call()
    megabytes = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    start = time.process_time()
    run_call()
    return time.process_time() - start, megabytes


def format_duration(seconds):
    unit, unit_seconds = next(
        (unit, unit_seconds) for unit, unit_seconds in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)) if seconds >= unit_seconds
    )
    return f"{seconds / unit_seconds:.3g} {unit}"


def main(options):
    table = Table("start-up", "wall time")
    table.print_row(
        "`import flambe_rl`",
        format_duration(min(measure_command(program=("-c", "import flambe_rl"))[0] for _ in range(10))),
    )
    help_seconds = min(measure_command("--help")[0] for _ in range(10))
    table.print_row("`flambe-rl --help`", format_duration(help_seconds))

    times_by_input = dict(
        zip(
            INPUTS,
            map_in_new_processes(options, partial(time_public_calls, seed=options.first_seed), INPUTS),
            strict=True,
        )
    )
    table = Table("call", *INPUTS)
    for call in times_by_input["Taxi"]:
        table.print_row(call, *(format_duration(times[call]) for times in times_by_input.values()))
    has_missed_target = help_seconds > MAX_HELP_SECONDS or any(
        times_by_input[name][call] > limit for (call, name), limit in MAX_SECONDS.items()
    )

    table = Table("call", "env steps", "CPU s", "ratio", "peak MB", "ratio")
    for call, name, step_count in [(c, n, 20_000) for c in ("fit", "explore") for n in ("lock, H=6", "Taxi")] + [
        ("fit", "MountainCar", 5000)
    ]:
        small, large = np.array(
            map_in_new_processes(
                options, partial(measure_growth, call, name, seed=options.first_seed), (step_count, 10 * step_count)
            )
        )
        cells = [f"{a:.3g} → {b:.3g}" for a, b in zip(small, large, strict=True)]
        ratios = large / small
        table.print_row(
            f"`{call}`, {name}", f"{step_count:,} → {10 * step_count:,}", cells[0], ratios[0], cells[1], ratios[1]
        )
        has_missed_target |= ratios.max() > MAX_GROWTH_RATIO
    return has_missed_target
