"""Jobs through any `concurrent.futures.Executor`: results in order, and nothing lost when a worker dies."""

from __future__ import annotations

import faulthandler
import os
import signal
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, wait
from contextlib import suppress
from itertools import islice
from multiprocessing import Pipe, set_start_method
from typing import Any, TypeVar

import cloudpickle

from flambe_rl.validation import validate_instance, validate_integer

T = TypeVar("T")

MAX_WORKERS = 1024
DEFAULT_EXECUTOR_WORKERS = 16  # assumed for an executor that does not expose its worker count
MAX_WORKER_FAILURES = 5  # consecutive crashes with no completed job, after which the job is assumed to be the cause
BROADCAST_SECONDS = 0.02  # that a broadcast job occupies its worker, so that the next one goes to another
POLL_SECONDS = 0.5  # between a local worker's checks that its parent is alive
MAX_TIMEOUTS = 3  # of one job, after which the env is taken to block there every time
SHUTDOWN_SECONDS = 5.0  # for a job to close its envs after an interruption, before its worker is killed or abandoned


class WorkerTraceback(Exception):
    """The `__cause__` of an error that a worker raised. Its text is the traceback there."""


class StepTimeout(TimeoutError):
    """An env call in a worker exceeded `step_timeout`. The pool runs the job again."""


class WorkerPool:
    """`workers` local processes, or an `executor` that has so many. With neither, jobs run in this process.

    Jobs are serialised with cloudpickle, so closures and classes from a script or a notebook work.
    """

    def __init__(self, workers: int | None = None, executor: Executor | None = None) -> None:
        if workers is None:
            workers = 1 if executor is None else getattr(executor, "_max_workers", DEFAULT_EXECUTOR_WORKERS)
        self.worker_count = validate_integer("workers", workers, 1, MAX_WORKERS)
        self._executor = None if executor is None else validate_instance(executor, Executor)
        self._local_executor: Any = None
        self._futures: set[Future] = set()
        self.is_local = executor is None
        self.is_remote = executor is not None or self.worker_count > 1
        self.has_step_timeout = False

    def __enter__(self) -> WorkerPool:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_local_workers()

    def stop_local_workers(self) -> None:
        """Interrupt the jobs of the local workers, and let the workers exit. A later job starts new ones."""
        if not self._local_executor:
            return
        executor = self._local_executor
        self._local_executor = self._executor = None
        is_idle = False
        try:
            self._stop_sender.send(None)
            is_idle = self.wait_for_jobs()
        finally:
            executor.shutdown(kill_workers=not is_idle)

    def wait_for_jobs(self) -> bool:
        """Cancel the jobs that have not begun. Returns whether the others end within `SHUTDOWN_SECONDS`."""
        futures = [future for future in self._futures.copy() if self.is_local or not future.cancel()]
        return not wait(futures, SHUTDOWN_SECONDS).not_done

    def broadcast(self, function: Callable[[], T], expected: set[T]) -> None:
        """Call `function` in the executor's worker processes, until it has returned each of the `expected` values.

        An `Executor` cannot address a worker, so this submits jobs until then, for at most `SHUTDOWN_SECONDS`.
        """
        if client := getattr(self._executor, "_client", None):  # a Dask client addresses all its workers
            client.run(function, on_error="ignore")
            return
        deadline = time.monotonic() + SHUTDOWN_SECONDS
        payload = cloudpickle.dumps((_call_and_hold_worker, function))
        while self._executor and time.monotonic() < deadline:
            futures = [self._submit_job(payload) for _ in range(self.worker_count)]
            for future in wait(futures, deadline - time.monotonic()).done:
                expected = expected - {cloudpickle.loads(future.result())[0]}
            if not expected:
                return

    def map(self, function: Callable[[Any], T], jobs: Iterable[Any], jobs_per_worker: int = 2) -> Iterator[T]:
        """`function(job)` for each job, in order, with at most `jobs_per_worker` pending jobs per worker."""
        if not self.is_remote:
            yield from map(function, jobs)
            return
        payloads = (cloudpickle.dumps((function, job)) for job in jobs)
        pending: deque[tuple[bytes, Future]] = deque()
        failure_count = timeout_count = 0
        try:
            while True:
                pending += [
                    (payload, self._submit_job(payload))
                    for payload in islice(payloads, jobs_per_worker * self.worker_count - len(pending))
                ]
                if not pending:
                    return
                try:
                    result, traceback_text = cloudpickle.loads(pending[0][1].result())
                except BrokenExecutor as error:
                    failure_count += 1
                    if failure_count == MAX_WORKER_FAILURES:
                        cause = ", possibly by exceeding step_timeout in native code" * self.has_step_timeout
                        raise RuntimeError(
                            f"a worker died {MAX_WORKER_FAILURES} times in a row{cause}: {error}"
                        ) from error
                    self._discard_broken_executor()
                    pending = self._resubmit_failed(pending)
                    continue
                if isinstance(result, StepTimeout):
                    timeout_count += 1
                    if timeout_count == MAX_TIMEOUTS:
                        raise StepTimeout(f"{result}, in {MAX_TIMEOUTS} attempts in a row; fix the env or raise it")
                    self.stop_local_workers()  # which ends the blocked thread
                    payload = pending.popleft()[0]
                    pending.appendleft((payload, self._submit_job(payload)))
                    pending = self._resubmit_failed(pending) if self.is_local else pending
                    continue
                if traceback_text:
                    raise result from WorkerTraceback(traceback_text)
                pending.popleft()
                failure_count = timeout_count = 0
                yield result
        finally:
            for _, future in pending if self._local_executor is None else ():
                future.cancel()

    def _resubmit_failed(self, pending: deque[tuple[bytes, Future]]) -> deque[tuple[bytes, Future]]:
        return deque(
            (payload, self._submit_job(payload) if future.done() and future.exception() else future)
            for payload, future in pending
        )

    def _submit_job(self, payload: bytes) -> Future:
        if self._executor is None:
            from loky import ProcessPoolExecutor  # unlike the standard pool, it does not run the user's script again

            thread_limits = {name: os.environ.get(name, "1") for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")}
            stop_receiver, self._stop_sender = Pipe(duplex=False)
            self._executor = self._local_executor = ProcessPoolExecutor(
                self.worker_count,
                initializer=_initialize_worker,
                initargs=(os.getpid(), stop_receiver),
                env={"JAX_PLATFORMS": "cpu", **thread_limits},
            )
        try:
            future = self._executor.submit(_execute_job, payload)
        except BrokenExecutor as error:
            future = Future[bytes]()
            future.set_exception(error)
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        return future

    def _discard_broken_executor(self) -> None:
        """A process pool is unusable after a worker crash. The next job starts a local one."""
        if self._local_executor:
            self._local_executor.shutdown(kill_workers=True)
        else:
            wait(self._futures.copy(), SHUTDOWN_SECONDS)  # its jobs fail one by one
            warnings.warn("a worker died and broke the executor; going on with local processes", stacklevel=2)
        self._executor = self._local_executor = None
        self.is_local = True


class _WorkerState:
    """The state of this process as a local worker."""

    is_local = is_stopping = is_interruptible = False


_worker = _WorkerState()


def set_exit_deadline(seconds: float | None) -> None:
    """In a local worker, exit after `seconds`, even if native code holds the GIL. None cancels the deadline."""
    if _worker.is_local and seconds is None:
        faulthandler.cancel_dump_traceback_later()
    elif _worker.is_local and seconds:
        faulthandler.dump_traceback_later(seconds, exit=True)


def _call_and_hold_worker(function: Callable[[], T]) -> T:
    result = function()
    time.sleep(BROADCAST_SECONDS)
    return result


def _execute_job(payload: bytes) -> bytes:
    """The job's result, or its error with the traceback."""
    try:
        _worker.is_interruptible = True
        if _worker.is_stopping:
            raise KeyboardInterrupt
        function, job = cloudpickle.loads(payload)
        return cloudpickle.dumps((function(job), None))
    except Exception as error:
        traceback_text = traceback.format_exc()
        with suppress(Exception):  # not every exception can be rebuilt
            response = cloudpickle.dumps((error, traceback_text))
            cloudpickle.loads(response)
            return response
        return cloudpickle.dumps((RuntimeError(f"{type(error).__name__}: {error}"), traceback_text))
    finally:
        _worker.is_interruptible = False


def _initialize_worker(parent_pid: int, stop_receiver: Any) -> None:
    """Interrupts this worker's job when the parent asks, and ends the worker once its parent has gone.

    Ctrl-C is the parent's to handle.
    """

    def interrupt_job(*_: object) -> None:
        if _worker.is_stopping and _worker.is_interruptible:
            _worker.is_interruptible = False  # only once, so that the job can close its envs
            raise KeyboardInterrupt

    def watch_parent() -> None:
        with suppress(OSError):
            while os.getppid() == parent_pid and not stop_receiver.poll(POLL_SECONDS):
                pass
        _worker.is_stopping = True
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(main_thread, signal.SIGINT)
        while os.getppid() == parent_pid:
            time.sleep(POLL_SECONDS)
        os._exit(1)

    _worker.is_local = True
    main_thread = threading.get_ident()
    signal.signal(signal.SIGINT, interrupt_job)
    set_start_method(None, force=True)  # loky sets its own, which the subprocesses of an env cannot load
    threading.Thread(target=watch_parent, daemon=True).start()
