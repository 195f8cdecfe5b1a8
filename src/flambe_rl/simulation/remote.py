"""Rollouts in a pool's workers, with the same result as in this process."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

import cloudpickle
import gymnasium as gym
import numpy as np

from flambe_rl.data.table import Rollout
from flambe_rl.simulation import worker
from flambe_rl.simulation.env_simulators import SequentialSimulator
from flambe_rl.simulation.opening import EnvLike, make_portable
from flambe_rl.simulation.pool import WorkerPool
from flambe_rl.simulation.rollout import (
    BehaviorPolicy,
    RolloutBuffer,
    RolloutTask,
    Runner,
    concatenate_records,
    run_tasks_in_process,
)
from flambe_rl.simulation.simulator import Simulator
from flambe_rl.validation import validate_positive

JOBS_PER_WORKER = 4  # for each worker, so that one long episode does not keep the others waiting


@contextmanager
def open_runner(
    pool: WorkerPool,
    simulator: Simulator,
    env: EnvLike,
    env_args: Mapping[str, Any] | None,
    step_timeout: float | None = None,
) -> Iterator[Runner]:
    """Distributes tasks over the pool, and the envs of one task too, unless they step in lockstep.

    The workers together hold at most `simulator.num_envs` env instances, and close them on exit. An env call that
    takes over `step_timeout` seconds fails its job, which is retried; without workers, one is started for that.

    Raises:
        ValueError: If `env` is an env object, or a factory that returns the same env in each call.
        TypeError: If `env` or `env_args` cannot be pickled.
    """
    if step_timeout is not None:
        step_timeout = validate_positive("step_timeout", step_timeout)
        if isinstance(env, gym.Env | gym.vector.VectorEnv):
            raise ValueError("step_timeout runs the env in a worker, which needs a Gymnasium id or a factory")
        pool.is_remote = pool.has_step_timeout = True
    if not pool.is_remote:
        yield run_tasks_in_process
        return
    env, num_envs = make_portable(env), simulator.num_envs
    if isinstance(simulator, SequentialSimulator) and num_envs != 1 and simulator.count_envs(2) < 2:
        raise ValueError("workers need a function that makes a new env in each call, but this one returns the same env")
    try:
        pickled_env = cloudpickle.dumps((env, env_args, num_envs))
    except TypeError as error:
        raise TypeError(f"the env's factory or arguments cannot be sent to workers: {error}") from error
    max_envs_per_job, jobs_per_worker = sys.maxsize, JOBS_PER_WORKER
    if num_envs:
        pool.worker_count = min(
            pool.worker_count, num_envs // simulator.count_envs(num_envs) if simulator.is_lockstep else num_envs
        )
        max_envs_per_job, jobs_per_worker = num_envs // pool.worker_count, JOBS_PER_WORKER if pool.is_local else 1
    # A foreign executor may have more workers than `pool.worker_count`, whose idle envs would exceed `num_envs`.
    settings = worker.RunSettings(uuid4().hex, pickled_env, step_timeout, keeps_envs=pool.is_local or not num_envs)
    process_ids: set[str] = set()

    def run_jobs(settings: worker.RunSettings, jobs: Iterable[Callable[[worker.EnvSession], Any]]) -> Iterator[Any]:
        simulator.close()  # this process needs no instances while the workers step theirs
        for process_id, result in pool.map(partial(worker.run_job, settings), jobs, jobs_per_worker):
            process_ids.add(process_id)
            yield result

    def run_tasks_remotely(
        simulator: Simulator, behavior: BehaviorPolicy, tasks: Iterable[RolloutTask]
    ) -> Iterator[RolloutBuffer]:
        tasks = list(tasks)
        policy = cloudpickle.dumps(behavior)
        envs_per_job = min(
            max(sum(len(task.members) for task in tasks) // (JOBS_PER_WORKER * pool.worker_count), 1), max_envs_per_job
        )
        slice_starts = [
            range(0, len(task.members), len(task.members) if simulator.is_lockstep else envs_per_job) for task in tasks
        ]
        jobs = (
            partial(worker.run_task, policy, task, slice(start, start + starts.step))
            for task, starts in zip(tasks, slice_starts, strict=True)
            for start in starts
        )
        results = run_jobs(settings, jobs)
        for task, starts in zip(tasks, slice_starts, strict=True):
            episodes, seeds, instance_ids, parts = zip(*itertools.islice(results, len(starts)), strict=True)
            rollout = parts[0] if len(parts) == 1 else _merge_rollouts(parts, starts, len(task.members))
            yield RolloutBuffer(
                task,
                episodes[0],
                [rollout.observations],
                [rollout.get_columns()],
                seeds[0],
                np.concatenate(instance_ids),
            )

    def run_check(check: Callable[[Simulator], Any]) -> Any:
        # A check uses two instances, so a worker that may hold only one needs the other workers' allowance.
        exceeds_worker_limit = max_envs_per_job == 1 and pool.worker_count > 1 and not simulator.is_lockstep
        if exceeds_worker_limit:
            pool.broadcast(partial(worker.close_sessions, settings.run_id), process_ids)
            process_ids.clear()
        job_settings = settings._replace(keeps_envs=False) if exceeds_worker_limit else settings
        (result,) = run_jobs(job_settings, [partial(worker.run_check, check)])
        return result

    simulator.run_check = run_check  # type: ignore[method-assign]
    try:
        yield run_tasks_remotely
    finally:
        del simulator.run_check
        pool.stop_local_workers()
        end_run = partial(worker.close_sessions, settings.run_id, is_final=True)
        process_ids.discard(end_run())  # the threads of this process
        with suppress(Exception):  # the executor may be broken or shut down, which must not hide the run's outcome
            pool.wait_for_jobs()
            pool.broadcast(end_run, process_ids)


def _merge_rollouts(parts: tuple[Rollout, ...], starts: range, env_count: int) -> Rollout:
    """The rollout that running all the envs together would have given."""
    observations = np.concatenate([part.observations for part in parts])
    merged = concatenate_records(observations, [part.get_columns() for part in parts])
    # Each part numbers its observations from 0, beginning with a first one for every env, its own or not.
    offsets = np.cumsum([0, *(len(part.observations) for part in parts[:-1])])
    row_offsets = np.repeat(offsets, [len(part.step) for part in parts])
    # Merged rows are ordered by step. The envs' initial observations precede each row's next observation.
    rows = np.lexsort((merged.env_index, merged.step))
    initial_indices = np.repeat(offsets, starts.step)[:env_count] + np.arange(env_count)
    observation_order = np.concatenate([initial_indices, (merged.target_index + row_offsets)[rows]])
    new_index = np.zeros(len(merged.observations), int)
    new_index[observation_order] = np.arange(len(observation_order))
    merged = replace(
        merged,
        source_index=new_index[merged.source_index + row_offsets],
        target_index=new_index[merged.target_index + row_offsets],
    )
    return replace(merged.select_rows(rows), observations=observations[observation_order])
