"""The worker's side of remote rollouts: envs that stay open between jobs, and the step timeout."""

from __future__ import annotations

import atexit
import multiprocessing
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import cache
from queue import SimpleQueue
from typing import Any, NamedTuple
from uuid import uuid4

import cloudpickle
from threadpoolctl import ThreadpoolController

from flambe_rl.array_types import Array
from flambe_rl.data.table import Rollout
from flambe_rl.simulation.opening import open_simulator
from flambe_rl.simulation.pool import SHUTDOWN_SECONDS, StepTimeout, set_exit_deadline
from flambe_rl.simulation.rollout import RolloutTask, run_tasks_in_process
from flambe_rl.simulation.simulator import Simulator

CHECKS_PER_TIMEOUT = 10  # so that a timeout is noticed at most 10% late
STARTUP_SECONDS = 60.0  # that imports and an env's constructor may hold the GIL for, beyond the step timeout
ENDED_RUN_COUNT = 64  # ids of ended runs that a worker remembers, for their jobs that are still in progress


class RunSettings(NamedTuple):
    """What all jobs of a run share."""

    run_id: str
    pickled_env: bytes  # the pickled arguments of `open_simulator`
    step_timeout: float | None
    keeps_envs: bool  # whether envs stay open between jobs


class EnvSession:
    """The envs that one worker keeps open between the jobs of a run.

    With a step timeout, one daemon thread makes all calls to them, and is abandoned if a call blocks.
    """

    def __init__(self, settings: RunSettings) -> None:
        self.settings, self._stack = settings, ExitStack()
        self.cached_policy: tuple[bytes, Any] = b"", None
        self._simulator: Simulator | None = None
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future] | None] = SimpleQueue()
        self._is_busy = False
        if settings.step_timeout:
            threading.Thread(target=self._serve_calls, daemon=True).start()

    def get_simulator(self) -> Simulator:
        if self._simulator is None:
            try:
                self._simulator = self._stack.enter_context(
                    open_simulator(*cloudpickle.loads(self.settings.pickled_env))
                )
            except AssertionError as error:
                if not (multiprocessing.current_process().daemon and "daemonic" in str(error)):
                    raise
                raise ValueError(
                    "the executor's workers are daemon processes, so they cannot start the subprocesses of an "
                    "AsyncVectorEnv or a similar env; pass a factory of the single env"
                ) from error
            self._simulator.is_worker = True
        return self._simulator

    def _serve_calls(self) -> None:
        while call := self._calls.get():
            _complete_future(*call)

    def call_with_timeout(self, function: Callable[[], Any]) -> Any:
        """`function()`. Raises StepTimeout if an env call in it exceeds the step timeout."""
        if (timeout := self.settings.step_timeout) is None:
            return function()
        future = Future[Any]()
        self._is_busy = True
        self._calls.put((function, future))
        try:
            while not future.done():
                # An env that blocks while it holds the GIL stops this loop too. The first constructor may be slow.
                set_exit_deadline(timeout + (SHUTDOWN_SECONDS if self._simulator else STARTUP_SECONDS))
                wait([future], timeout / CHECKS_PER_TIMEOUT)
                start_time = self._simulator and self._simulator.call_start_time
                if start_time and time.monotonic() - start_time > timeout:
                    raise StepTimeout(f"an env's step or reset timed out: it exceeded step_timeout={timeout:g} seconds")
        finally:
            set_exit_deadline(None)
        self._is_busy = False
        return future.result()

    def close(self) -> None:
        if self.settings.step_timeout is None:
            return self._stack.close()
        future = Future[None]()
        if self._is_busy:  # the env thread may never return, and `close` may block like it
            threading.Thread(target=_complete_future, args=(self._stack.close, future), daemon=True).start()
            if self._simulator:  # if it does return, it may open further instances
                self._calls.put((self._simulator.close, Future()))
        else:
            self._calls.put((self._stack.close, future))
        self._calls.put(None)
        wait([future], SHUTDOWN_SECONDS / 2)


def _complete_future(function: Callable[[], Any], future: Future) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)


_idle_sessions: list[EnvSession] = []
_ended_run_ids: deque[str] = deque(maxlen=ENDED_RUN_COUNT)
_lock = threading.Lock()
_HOST_TOKEN = uuid4().hex


def _get_process_id() -> str:
    return f"{_HOST_TOKEN}-{os.getpid()}"


def close_sessions(run_id: str | None = None, is_final: bool = False) -> str:
    """Close the idle envs of one run, or of all runs. If `is_final`, its jobs in progress close theirs too.

    Returns the id of this process.
    """
    with ExitStack() as stack, _lock:
        if is_final and run_id:
            _ended_run_ids.append(run_id)
        for session in [session for session in _idle_sessions if run_id in (None, session.settings.run_id)]:
            _idle_sessions.remove(session)
            stack.callback(session.close)
    return _get_process_id()


@cache
def _initialize_process() -> ThreadpoolController:
    atexit.register(close_sessions)
    return ThreadpoolController()


def run_job(settings: RunSettings, job: Callable[[EnvSession], Any]) -> tuple[str, Any]:
    """The id of this process, and the result of `job` on an idle session of the run or on a new one."""
    with _lock:
        session = next(
            (session for session in reversed(_idle_sessions) if session.settings.run_id == settings.run_id), None
        )
        if session:
            _idle_sessions.remove(session)
    active_session = session or EnvSession(settings)
    with ExitStack() as stack, _initialize_process().limit(limits=1, user_api="blas"):
        stack.callback(active_session.close)
        result = active_session.call_with_timeout(lambda: job(active_session))
        with _lock:
            if settings.keeps_envs and settings.run_id not in _ended_run_ids:
                _idle_sessions.append(active_session)
                stack.pop_all()
    return _get_process_id(), result


def run_task(
    policy: bytes, task: RolloutTask, env_slice: slice, session: EnvSession
) -> tuple[int, Array | None, Array, Rollout]:
    """Run the envs `env_slice` of `task`. Returns the episode count, all seeds, their instance ids and the rollout."""
    if session.cached_policy[0] != policy:  # unpickled once in each worker
        session.cached_policy = policy, cloudpickle.loads(policy)
    simulator = session.get_simulator()
    simulator.env_slice = env_slice
    (buffer,) = run_tasks_in_process(simulator, session.cached_policy[1], [task])
    assert buffer.instance_ids is not None
    return buffer.episodes, buffer.seeds, buffer.instance_ids[env_slice], buffer.build_rollout()


def run_check(check: Callable[[Simulator], Any], session: EnvSession) -> Any:
    return check(session.get_simulator())
