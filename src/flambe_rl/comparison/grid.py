"""`compare`: build the grid of cells, and run those that have no cached outcome."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from flambe_rl.baselines.base import Options, open_trial
from flambe_rl.comparison import EVALUATION_EPISODES, SEEDS
from flambe_rl.comparison.algorithms import Algorithm, label_algorithms, resolve_algorithm
from flambe_rl.comparison.cell import Cell, Outcome
from flambe_rl.comparison.fingerprint import compute_fingerprint, describe_built_env, load_salt
from flambe_rl.comparison.results import Comparison, to_json_value
from flambe_rl.credentials import redact_errors, redact_value
from flambe_rl.runs.description import describe_value
from flambe_rl.simulation.budget import Budget
from flambe_rl.simulation.opening import EnvLike, make_portable
from flambe_rl.simulation.pool import WorkerPool
from flambe_rl.storage.atomic import lock_directory
from flambe_rl.validation import validate_integer

DEFAULT_CELL_STEPS = 100_000  # steps, not episodes, so that the cost does not grow with the horizon


def compare(
    env: EnvLike,
    algorithms: str | Iterable[str] | Mapping[str, str | Algorithm],
    *,
    seeds: int | Iterable[int] = SEEDS,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    horizon: int | None = None,
    episodes: int | None = None,
    steps: int | None = None,
    env_args: Mapping[str, Any] | None = None,
    evaluation_episodes: int = EVALUATION_EPISODES,
    out: str | PathLike[str] | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    callback: Callable[[dict[str, Any], int, int], object] | None = None,
) -> Comparison:
    """Run each algorithm with each seed on the same budget, and evaluate all their policies alike.

    Args:
        env: As in `explore`, and so are `horizon`, `episodes`, `steps` and `env_args`. With neither cap, every
            algorithm gets 100,000 steps.
        algorithms: Names among flambe, pcid, homer, olive, witness, rep-ucb, lsvi-ucb and uniform; or
            {label: name or function}, where a function is called as those in `flambe_rl.baselines` are.
        seeds: How many, from 0 on, or the seeds themselves.
        sweep: One env argument and its values, as in {"horizon": [5, 10]}.
        evaluation_episodes: For each policy. They count towards neither the budget nor the CPU time.
        out: A directory for the results. Cells that it holds under the same settings are not run again.
        workers: Local processes to run cells in. Only the CPU times depend on it.
        executor: Any `concurrent.futures.Executor` to run them in instead.
        callback: Called with each cell's record, the number of completed cells, and the total number.

    Returns:
        The results. A cell whose algorithm raises has the status "failed", and the other cells still run.

    Raises:
        ValueError: An algorithm is unknown, or `seeds`, `sweep` or the budget is invalid.
    """
    algorithms_by_label = label_algorithms(algorithms)
    seeds = _validate_seeds(seeds)
    pool = WorkerPool(workers, executor)
    evaluation_episodes = validate_integer("evaluation_episodes", evaluation_episodes, 1)
    episodes, steps = Budget.from_limits(
        episodes, DEFAULT_CELL_STEPS if episodes is None and steps is None else steps
    ).limits
    directory = None if out is None else Path(out).expanduser().absolute()
    fixed_args = dict(env_args or {})
    budget_settings = {"episodes": episodes, "steps": steps, "evaluation_episodes": evaluation_episodes}
    version = import_module("flambe_rl").__version__
    points = _expand_sweep(sweep, fixed_args)
    algorithm_descriptions = {
        label: describe_value(resolve_algorithm(algorithm), exact=True)
        for label, algorithm in algorithms_by_label.items()
    }

    cells, records = [], []
    with ExitStack() as stack:
        stack.enter_context(redact_errors(env, [fixed_args, points]))
        all_options = [
            Options(horizon=horizon, episodes=episodes, steps=steps, env_args=fixed_args | point) for point in points
        ]
        redacted_points = _redact_points(points)
        tasks = [
            _describe_task(env, options, redacted)
            for options, redacted in zip(all_options, redacted_points, strict=True)
        ]
        if directory:
            stack.enter_context(lock_directory(directory))
        salt = directory and load_salt(directory)
        cell_env = make_portable(env) if pool.is_remote else env
        for options, redacted, (task_horizon, task) in zip(all_options, redacted_points, tasks, strict=True):
            task_settings = {
                "env_args": to_json_value(redact_value(options["env_args"])),
                "horizon": task_horizon,
                **budget_settings,
            }
            for label, algorithm in algorithms_by_label.items():
                fingerprint = compute_fingerprint(algorithm_descriptions[label] + task, salt) if salt else None
                for seed in seeds:
                    settings = json.dumps(
                        {"fingerprint": fingerprint, "seed": seed, **task_settings, "version": version}
                    )
                    seeded_options = options | Options(seed=seed)
                    cells.append(Cell(algorithm, cell_env, seeded_options, evaluation_episodes, settings, directory))
                    records.append({"algorithm": label, "sweep": redacted, "seed": seed})
        stack.enter_context(pool)
        for completed_count, (index, outcome, reused) in enumerate(_iterate_outcomes(cells, pool), 1):
            cells[index].save_outcome(outcome)
            records[index] |= {**vars(outcome), "reused": reused}
            if callback:
                callback(records[index], completed_count, len(cells))
        env_name = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
        comparison_settings = {
            "env": env_name,
            "env_args": redact_value(fixed_args),
            "horizon": horizon,
            **budget_settings,
            "seeds": seeds,
        }
        comparison = Comparison(to_json_value(comparison_settings), records)
        if directory:
            comparison.save(directory)
    return comparison


def _validate_seeds(seeds: int | Iterable[int]) -> list[int]:
    seed_list = [
        validate_integer("a seed", seed, 0)
        for seed in (seeds if isinstance(seeds, Iterable) else range(validate_integer("seeds", seeds, 1)))
    ]
    if not seed_list or len(set(seed_list)) < len(seed_list):
        raise ValueError(f"seeds must be one or more different numbers, but are {seed_list}")
    return seed_list


def _expand_sweep(sweep: Mapping[str, Iterable[Any]] | None, fixed_args: dict[str, Any]) -> list[dict[str, Any]]:
    """The env arguments that differ between cells."""
    if sweep is None:
        return [{}]
    if not isinstance(sweep, Mapping) or len(sweep) != 1:
        raise ValueError(
            f"sweep takes one env argument and its values, as in {{'horizon': [5, 10]}}, not {redact_value(sweep)!r}"
        )
    ((key, values),) = sweep.items()
    if key in fixed_args:
        raise ValueError(f"{key} is both swept and fixed as an env argument")
    if isinstance(values, str) or not isinstance(values, Iterable) or not (values := list(values)):
        raise ValueError(f"the sweep of {key} needs a list of values, but got {redact_value(values, key)!r}")
    points = [{key: value.item() if isinstance(value, np.generic) else value} for value in values]
    descriptions = [describe_value(point, exact=True) for point in points]
    for index, point in enumerate(points):
        if descriptions[index] in descriptions[:index]:
            raise ValueError(f"the sweep of {key} has the value {to_json_value(redact_value(point))[key]!r} twice")
    return points


def _redact_points(points: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The points as the results show them. Values that look equal, such as redacted ones, are numbered."""
    redacted = to_json_value(redact_value(points))
    return [
        {key: f"{value} #{number}" if redacted.count(point) > 1 else value for key, value in point.items()}
        for number, point in enumerate(redacted, 1)
    ]


def _describe_task(env: EnvLike, options: Options, point: dict[str, Any]) -> tuple[int, str]:
    """The horizon, and an exact description of the env. Opening it here finds bad arguments before anything has run."""
    description = describe_value([env, options["env_args"]], exact=True)
    try:
        with open_trial(env, **options) as trial:
            horizon = trial.horizon
    except Exception as error:
        for key, value in point.items():
            error.add_note(f"This is where the sweep has {key}={value!r}")
        raise
    return horizon, description + describe_built_env(env, options["env_args"] or {})


def _iterate_outcomes(cells: list[Cell], pool: WorkerPool) -> Iterator[tuple[int, Outcome, bool]]:
    """Each cell's index, its outcome, and whether the outcome was cached."""
    pending_indices = []
    for index, cell in enumerate(cells):
        if outcome := cell.load_outcome():
            yield index, outcome, True
        else:
            pending_indices.append(index)
    batches = [pending_indices]
    for batch in batches:
        completed_count = 0
        try:
            for outcome in pool.map(
                Cell.compute_outcome, [cells[index] for index in batch], jobs_per_worker=len(batch)
            ):
                yield batch[completed_count], outcome, False
                completed_count += 1
        except Exception as error:  # workers crash repeatedly, or cannot load a cell; single-cell batches isolate it
            if len(batch) > 1:
                batches += [[index] for index in batch[completed_count:]]
            else:
                outcome = Outcome("failed", f"{type(error).__name__}: {error}")
                yield batch[0], cells[batch[0]].redact_outcome(outcome), False
