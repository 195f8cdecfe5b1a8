"""Recording a run in its directory after each round, and resuming it from there."""

from __future__ import annotations

import json
import logging
import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from flambe_rl.data.transitions import Transitions
from flambe_rl.explore import Exploration
from flambe_rl.model import Model
from flambe_rl.models.base import FunctionClass
from flambe_rl.runs.checkpoints import CheckpointDirectory, CheckpointSeries, find_user_types
from flambe_rl.runs.directory import TRANSITIONS_FILE, RunDirectory
from flambe_rl.runs.settings import Settings, validate_same_settings
from flambe_rl.simulation.simulator import Simulator
from flambe_rl.storage.container import save_tree

logger = logging.getLogger(__name__)


class Recorder:
    """The only writer of a run directory. While that contains a run to replace, only checkpoints are written.

    Call order: `__enter__`, `restore_run`, `start_recording`, `record_round` after each round, and then
    `commit_run` or `record_failure`.
    """

    def __init__(self, path: Path, resume: bool, overwrite: bool, requested_settings: Settings) -> None:
        self._directory = RunDirectory(path)
        self._resume = resume
        self._overwrite = overwrite
        self._requested_settings = requested_settings
        self._lock = ExitStack()
        self._directory_existed = False
        # The run to resume.
        self.stored_settings: dict[str, Any] = {}
        self._series: CheckpointSeries | None = None
        self._generation: int | None = None  # None unless it is unfinished
        # The run that is recorded.
        self._run: Exploration | None = None
        self._classes: Sequence[FunctionClass] = ()
        self._settings: dict[str, Any] = {}
        self._checkpoints: CheckpointDirectory = self._directory.get_checkpoints()
        self._is_replacing = False
        self._metrics: list[str] = []
        self._rescued_row_count = 0
        # Since the end of the previous round.
        self._restart_count = 0
        self._lost_steps = 0
        self._previous_steps = 0
        self._previous_time = 0.0

    def __enter__(self) -> Recorder:
        """Lock an existing directory and read `stored_settings`. Only `start_recording` creates a directory."""
        directory = self._directory
        with ExitStack() as stack:
            self._directory_existed = directory.path.is_dir()
            if self._directory_existed:
                stack.enter_context(directory.lock_for_writing())
                directory.validate_writable(self._overwrite or self._resume)
            if self._resume and directory.is_unfinished:
                self._select_unfinished_run()
            if self._resume and self._generation is None and not self._overwrite and directory.has_run:
                self.stored_settings = directory.read_explore_settings()
            self._lock = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def _select_unfinished_run(self) -> None:
        """Select the newest run that agrees with the requested settings, or else the newest."""
        directory = self._directory
        for generation in reversed(directory.list_generations()):
            if series := directory.get_checkpoints(generation).read_latest_series():
                stored_settings = series.settings
            elif generation == 0 and not directory.has_model:  # the run restarts, with the settings in run.json
                stored_settings = directory.read_settings(missing_ok=True)
            else:
                continue
            is_match = not stored_settings or self._requested_settings.matches_stored(stored_settings)
            if is_match or self._generation is None:
                self._generation, self._series, self.stored_settings = generation, series, stored_settings
            if is_match:
                return

    def recover_start(self) -> Transitions | None:
        """The rescued transitions, if the start data of the run to resume were in a damaged checkpoint."""
        if self._generation is None or self._series or not self.stored_settings.get("start"):
            return None
        rescued = self._directory.load_rescued_transitions()
        outcome = "without them; to avoid that, pass --start again" if rescued is None else "from its rescued data"
        warnings.warn(f"the run's start data were in the damaged checkpoint, so it restarts {outcome}", stacklevel=3)
        self.stored_settings["start"] = None if rescued is None else len(rescued)
        return rescued

    def restore_run(self, run: Exploration, settings: Settings, simulator: Simulator) -> Exploration | Model | None:
        """The stored state of the run to resume, or its model if it has finished. None if the new `run` is to begin."""
        directory = self._directory
        self._classes = settings.classes
        self._settings = current_settings = settings.to_json_dict(run, simulator)
        if self.stored_settings:
            validate_same_settings(self.stored_settings, current_settings, directory.path)
            current_settings["start"] = self.stored_settings.get("start")
        if self.stored_settings and self._generation is None:
            model = directory.load_model(like=[find_user_types(self._classes), self._classes])
            model.codec.validate_identical(simulator.codec)
            return replace(model, transitions=directory.load_transitions())
        if not self._series:
            return None
        restored = self._series.load_exploration(self._classes)
        run = restored or run
        run.learner.store.codec.validate_identical(simulator.codec)
        logger.info(f"resuming after {run.budget.episodes:,} episodes and {run.budget.steps:,} steps")
        if any(self.stored_settings[key] != current_settings[key] for key in ("device", "versions")):
            warnings.warn("the run began on another device or versions, so its last bits may differ", stacklevel=3)
        return restored

    def start_recording(self, run: Exploration) -> None:
        """Write the first checkpoint of `run`."""
        directory, series = self._directory, self._series
        is_resuming = self._generation is not None
        if not self._directory_existed:
            self._lock.enter_context(directory.lock_for_writing())
            directory.validate_writable(self._overwrite)
        logger.info(f"device: {self._settings['device']}")
        generation = directory.allocate_generation() if self._generation is None else self._generation
        self._run, self._checkpoints = run, directory.get_checkpoints(generation)
        self._is_replacing = directory.has_model or generation > 0
        self._metrics, self._restart_count = (
            (series.metrics, series.restart_count + 1) if series else ([], int(is_resuming))
        )
        self._previous_steps, self._previous_time = run.budget.steps, time.monotonic()
        if is_resuming and not self._is_replacing:
            self._rescued_row_count = len(directory.load_rescued_transitions() or ())
            with suppress(ValueError, IndexError):  # metrics.jsonl is damaged or empty
                self._lost_steps = max(directory.read_metrics()[-1]["steps"] - self._previous_steps, 0)
        # The state is written twice unless run.json suffices to rebuild it, so that either copy may be damaged.
        for _ in range(2 if self._is_replacing or len(run.learner.store) or self._checkpoints.list_files() else 1):
            self._checkpoints.write_checkpoint(
                run, self._classes, self._settings, self._metrics, self._restart_count, new_series=True
            )
        if not self._is_replacing:
            directory.write_settings(self._settings, self._metrics)

    def _supersedes_rescued_transitions(self) -> bool:
        assert self._run is not None
        store = self._run.learner.store
        return len(store) >= self._rescued_row_count or store.thinning_count > 0

    def record_round(self) -> None:
        """Write the checkpoint and the metrics of the round that has just ended."""
        assert self._run is not None
        progress, now = self._run.history[-1], time.monotonic()
        # Each interruption cost at most the steps of the round that it fell in, and a damaged checkpoint the
        # rounds from it on.
        if replayed_steps := self._restart_count * (progress.steps - self._previous_steps) + self._lost_steps:
            logger.info(f"replayed up to {replayed_steps:,} env steps, which do not count against the budget")
        line = json.dumps(
            asdict(progress) | {"seconds": round(now - self._previous_time, 4), "replayed_steps": replayed_steps}
        )
        self._metrics.append(line)
        self._restart_count = self._lost_steps = 0
        self._previous_steps, self._previous_time = progress.steps, now
        self._checkpoints.write_checkpoint(self._run, self._classes, self._settings, self._metrics)
        if not self._is_replacing:
            if self._supersedes_rescued_transitions():
                (self._directory.path / TRANSITIONS_FILE).unlink(missing_ok=True)
            self._directory.append_metrics(line)

    def commit_run(self, model: Model) -> None:
        self._directory.commit_run(model, self._settings, self._metrics, self._is_replacing)

    def record_failure(self, transitions: Transitions | None) -> str:
        """Save `transitions`, which include the unfinished round, if possible. Returns a note for the error."""
        if transitions is not None and not self._is_replacing and self._supersedes_rescued_transitions():
            with suppress(OSError):
                save_tree(transitions, self._directory.path / TRANSITIONS_FILE)
        return f"The data so far are kept in {self._directory.path}; go on with --resume"
