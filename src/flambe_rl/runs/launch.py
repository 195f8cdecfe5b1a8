"""`explore`: from a user's arguments, or from a run directory, to Algorithm 1 and its model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from flambe_rl.credentials import redact_errors
from flambe_rl.data.store import DEFAULT_MEMORY_BYTES, TransitionStore
from flambe_rl.data.transitions import Transitions
from flambe_rl.explore import Exploration, flambe
from flambe_rl.learning.learner import Learner
from flambe_rl.model import Model
from flambe_rl.models.base import FunctionClass
from flambe_rl.planning.planner import Planner
from flambe_rl.runs.directory import RunDirectory
from flambe_rl.runs.recorder import Recorder
from flambe_rl.runs.settings import Settings
from flambe_rl.runs.start import Start, StartLike
from flambe_rl.schedules.base import Schedule
from flambe_rl.simulation import remote
from flambe_rl.simulation.budget import Budget
from flambe_rl.simulation.opening import EnvLike, open_simulator
from flambe_rl.simulation.pool import WorkerPool
from flambe_rl.simulation.simulator import Simulator
from flambe_rl.summary import Progress, get_next_round

DEFAULT_MAX_STEPS = 2_000_000  # with no budget given; enough for the horizon-100 lock


def explore(
    env: EnvLike,
    *,
    horizon: int | None = None,
    episodes: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    env_args: Mapping[str, Any] | None = None,
    start: StartLike | None = None,
    rank: int | None = None,
    classes: FunctionClass | Sequence[FunctionClass] | None = None,
    stationary: bool | None = None,
    planner: Planner | None = None,
    schedule: Schedule | None = None,
    memory: int = DEFAULT_MEMORY_BYTES,
    callback: Callable[[Progress], object] | None = None,
    num_envs: int | None = None,
    step_timeout: float | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
) -> Model:
    """Explore `env` without acting on its reward, and learn a low rank model of it.

    Args:
        env: A Gymnasium id, a function of no arguments that makes the env, an `Env` or a `VectorEnv`.
        horizon: Steps in an episode. By default the env's step limit, else its `horizon` attribute.
        episodes: A hard cap on the episodes begun.
        steps: A hard cap on the env steps. With neither cap, the run stops once each reachable state has had
            about 256 episodes for each action, or after 2,000,000 steps.
        seed: By default 0. The same seed gives the same model, if the env honours `reset(seed=...)`.
        env_args: Keyword arguments for `gymnasium.make`, if `env` is an id. Credentials in them are neither stored
            nor printed, so a resume needs them again.
        start: Initial data, or a model to continue from, whose episodes and steps count towards the budget.
            A path is a data file or a run directory, whose env arguments are kept and updated with `env_args`.
        rank: The dimension d of the features. By default it is chosen from the data, step by step.
        classes: The function classes to choose among by held-out likelihood, simplest first. By default the
            built-in ones.
        stationary: Whether all steps share one model. By default the data decide.
        planner: `Elliptical()`, the default, or `Simplex()`.
        schedule: `Adaptive()`, the default, `Paper(n, rounds)` or `LevelByLevel(n)`.
        memory: The cap on stored transitions, in bytes. Below it all are kept.
        callback: Called with a `Progress` after each round.
        num_envs: The most env instances that exist at once. It changes the model, so a run stores it.
        step_timeout: The seconds after which a worker's env step counts as failed.
        workers: Local processes that step the env, or the number that `executor` has. The model stays the same.
        executor: Any `concurrent.futures.Executor` to step the env in.
        out: A run directory, which gets a checkpoint after each round, and the model at the end.
        resume: Continue the run in `out`, if there is one. Arguments that are None keep the values it had.
        overwrite: Replace the run in `out`.

    Returns:
        The model, with its `summary` and its `transitions`.

    Raises:
        ValueError: An argument is invalid, the env is not supported, or the settings differ from the resumed run's.
        FileExistsError: `out` contains a run, and neither `resume` nor `overwrite` is set.

    If the env fails or the run is interrupted, the exception's `transitions` attribute holds the data so far.
    """
    if out is None and resume:
        raise ValueError("resume needs the run's directory, as `out`")
    settings = Settings(
        env, env_args, horizon, episodes, steps, seed, rank, stationary, planner, schedule, classes, memory, num_envs
    )
    with ExitStack() as stack:
        stack.enter_context(redact_errors(env, env_args))
        recorder, starts_from_output = None, False
        if out is not None:
            directory = RunDirectory(Path(out))
            starts_from_output = (
                isinstance(start, str | PathLike) and Path(start).expanduser().resolve() == directory.path.resolve()
            )
            overwrite = overwrite or (starts_from_output and not resume and not directory.has_model)
            recorder = stack.enter_context(Recorder(directory.path, resume, overwrite, settings))
        stored_settings = recorder.stored_settings if recorder else {}
        if recorder and (
            start is None or (starts_from_output and stored_settings)
        ):  # the run to resume holds its start data
            start = recorder.recover_start()
        start_data = None if start is None else Start.read(start)
        if start_data and not stored_settings:
            num_envs = start_data.settings.get("num_envs") if num_envs is None else num_envs
            settings = replace(settings, env_args=start_data.get_env_args(env, env_args), num_envs=num_envs)
        settings = settings.fill_defaults(stored_settings, start_data.model if start_data else None)
        stack.enter_context(redact_errors(env, settings.env_args))  # a run of an earlier release may hold credentials
        simulator = stack.enter_context(open_simulator(env, settings.env_args, settings.num_envs))
        pool = stack.enter_context(WorkerPool(workers, executor))
        runner = stack.enter_context(remote.open_runner(pool, simulator, env, settings.env_args, step_timeout))
        # The matrices are small: more BLAS threads would only spin, and would make results depend on their number.
        stack.enter_context(threadpool_limits(1, "blas"))
        run = _build_initial_state(settings, simulator, start_data)
        restored = recorder.restore_run(run, settings, simulator) if recorder else None
        if isinstance(restored, Model):
            return restored
        if restored:
            run = restored
        elif len(run.learner.store):
            run.learner.update_model(-1)
        if recorder:
            recorder.start_recording(run)

        def on_round_end() -> None:
            if recorder:
                recorder.record_round()
            if callback:
                callback(run.history[-1])

        try:
            model = flambe(run, simulator, settings.planner, settings.schedule, runner, on_round_end)
            if recorder:
                recorder.commit_run(model)
            return model
        except BaseException as error:
            _attach_transitions(error, run.learner.store, recorder)
            raise


def _build_initial_state(settings: Settings, simulator: Simulator, start: Start | None) -> Exploration:
    """The state before the first round. Its start data are not fitted yet, since a checkpoint may replace it."""
    budget = Budget.from_limits(settings.episodes, settings.steps)
    history = []
    transitions = start.load_transitions(simulator.codec) if start else None
    if start:
        start.warn_if_env_differs(settings.env, settings.env_args)
    if start and start.model:
        summary = start.model.summary
        budget.episodes, budget.steps, history = summary.episodes, summary.steps, [*summary.history]
        if budget.episodes >= budget.max_episodes or budget.steps >= budget.max_steps:
            raise ValueError(
                f"the budget must exceed what the model has spent: {budget.episodes:,} episodes, {budget.steps:,} steps"
            )
    if not (any(budget.limits) or settings.schedule.refits_all_steps):
        budget.max_steps = budget.steps + DEFAULT_MAX_STEPS
    budget.validate_env_count(simulator)
    horizon, codec = simulator.resolve_horizon(settings.horizon), simulator.codec
    store = (
        TransitionStore(codec, horizon)
        if transitions is None
        else TransitionStore.from_log(transitions.log, horizon, codec)
    )
    learner = Learner.from_store(
        store, settings.get_usable_classes(), settings.rank, settings.stationary, settings.memory, settings.seed
    )
    return Exploration(learner, budget, history, get_next_round(history))


def _attach_transitions(error: BaseException, store: TransitionStore, recorder: Recorder | None) -> None:
    """Attach the collected transitions to `error`, with a note on where to find them."""
    transitions = Transitions.from_log(store.to_log()) if len(store) and store.is_consistent else None
    if transitions is not None:
        error.transitions = transitions  # type: ignore[attr-defined]
    if recorder:
        error.add_note(recorder.record_failure(transitions))
    elif transitions is not None:
        error.add_note(f"The {len(store):,} transitions so far are in this exception's `transitions`.")
