"""A run directory: the settings, the metrics, the data and the model, or the checkpoints of an unfinished run."""

from __future__ import annotations

import itertools
import json
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flambe_rl.data.transitions import Transitions
from flambe_rl.model import Model, load
from flambe_rl.runs.checkpoints import CheckpointDirectory, CheckpointSeries
from flambe_rl.runs.settings import restore_classes
from flambe_rl.storage.atomic import lock_directory, sync_directory, write_atomically
from flambe_rl.storage.container import load_tree, save_tree

MODEL_FILE = "model.safetensors"
TRANSITIONS_FILE = "transitions.safetensors"
SETTINGS_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
CHECKPOINT_DIRECTORY = "checkpoints"
REPORT_FILE = "report.html"
_STAGING_DIRECTORY = ".flambe-rl-stage"  # the files of a finished run while they are written
_COMMITTED_DIRECTORY = ".flambe-rl-committed"  # the complete files, which take precedence until they are moved
_REMOVE_REPORT_MARKER = "remove-report"  # a staged file: the existing report belongs to the replaced run


@dataclass(frozen=True)
class RunDirectory:
    """A run that replaces another writes only checkpoints until it has finished.

    Each unfinished run has a checkpoint directory of its own, numbered by generation: `checkpoints` for 0, and
    `checkpoints.replacement-N` for a run that began while the directory held another unfinished run.
    """

    path: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", self.path.expanduser())

    @classmethod
    def allocate_for_env(cls, env: str) -> RunDirectory:
        """The first of runs/ENV, runs/ENV-2, ... that does not exist."""
        name = re.sub(r"[^\w.-]+", "_", env)
        paths = (Path("runs", name if i == 1 else f"{name}-{i}") for i in itertools.count(1))
        return cls(next(path for path in paths if not path.exists()))

    def _get_path(self, name: str) -> Path:
        committed = self.path / _COMMITTED_DIRECTORY / name
        return committed if committed.exists() else self.path / name

    @property
    def has_model(self) -> bool:
        return self._get_path(MODEL_FILE).is_file()

    @property
    def has_run(self) -> bool:
        return (
            any(self._get_path(name).exists() for name in (MODEL_FILE, TRANSITIONS_FILE, SETTINGS_FILE, METRICS_FILE))
            or self.is_unfinished
        )

    @property
    def is_unfinished(self) -> bool:
        if (self.path / _COMMITTED_DIRECTORY).exists():
            return False
        generations = map(self.get_checkpoints, self.list_generations())
        return any(checkpoints.has_first_file() or not self.has_model for checkpoints in generations)

    def get_checkpoints(self, generation: int = 0) -> CheckpointDirectory:
        return CheckpointDirectory(
            self.path / (f"{CHECKPOINT_DIRECTORY}.replacement-{generation}" if generation else CHECKPOINT_DIRECTORY)
        )

    def _list_checkpoint_directories(self) -> list[int]:
        suffixes = (path.name.rpartition("-")[2] for path in self.path.glob(f"{CHECKPOINT_DIRECTORY}.replacement-*"))
        return sorted({0, *(int(suffix) for suffix in suffixes if suffix.isdecimal())})

    def list_generations(self) -> list[int]:
        """The generations that have checkpoint files, oldest first."""
        return [
            generation
            for generation in self._list_checkpoint_directories()
            if self.get_checkpoints(generation).list_files()
        ]

    def allocate_generation(self) -> int:
        """The generation for a new run: 0, unless that would overwrite the data of an unfinished run."""
        generations = self.list_generations()
        if generations == [0] and len(self.get_checkpoints().list_files()) == 1:
            series = self.get_checkpoints().read_latest_series()
            generations = [] if series and not series.has_data else generations
        has_rescued_transitions = not self.has_model and (self.path / TRANSITIONS_FILE).exists()
        return max(generations, default=0) + 1 if generations or has_rescued_transitions else 0

    def _read_unfinished_run(self) -> tuple[CheckpointSeries | None, Transitions | None]:
        """The checkpoints and data of the oldest unfinished run with data, or of a later one that began from them."""
        selected, transitions = None, self.load_rescued_transitions()
        for generation in self.list_generations():
            if not (series := self.get_checkpoints(generation).read_latest_series()):
                continue
            if generation and transitions is not None and series.settings.get("start") != len(transitions):
                continue
            selected = series
            if len(store := series.load_store()) > (0 if transitions is None else len(transitions)):
                transitions = Transitions.from_log(store.to_log())
        return selected, transitions

    def load_rescued_transitions(self) -> Transitions | None:
        """What an unfinished run wrote when it failed. It includes the round that no checkpoint holds."""
        try:
            return load_tree(self.path / TRANSITIONS_FILE)
        except FileNotFoundError:
            return None
        except ValueError as error:
            warnings.warn(f"{error}; using the checkpoints only", stacklevel=2)
            return None

    def validate_writable(self, overwrite: bool) -> None:
        if self.has_run and not overwrite:
            resume = "pass --resume to continue it, " if self.is_unfinished else ""
            raise FileExistsError(
                f"{self.path} already holds a run; {resume}choose another directory, or pass --overwrite"
            )

    @contextmanager
    def lock_for_writing(self) -> Iterator[None]:
        with lock_directory(self.path):
            shutil.rmtree(self.path / _STAGING_DIRECTORY, ignore_errors=True)
            self._apply_commit()
            yield

    def write_settings(self, settings: dict[str, Any], metrics: list[str]) -> None:
        write_atomically(self.path / SETTINGS_FILE, json.dumps(settings, indent=2).encode() + b"\n")
        write_atomically(self.path / METRICS_FILE, "".join(line + "\n" for line in metrics).encode())

    def append_metrics(self, line: str) -> None:
        """Append `line` to metrics.jsonl. A partial write is rolled back."""
        with (self.path / METRICS_FILE).open("ab", buffering=0) as file:
            size, content = file.tell(), line.encode() + b"\n"
            if file.write(content) != len(content):
                file.truncate(size)
                raise OSError(f"no space is left for {self.path / METRICS_FILE}")

    def commit_run(self, model: Model, settings: dict[str, Any], metrics: list[str], is_replacing: bool) -> None:
        """Write the run's files. One rename commits them all, and nothing is replaced or removed before it."""
        staging_path = self.path / _STAGING_DIRECTORY
        staging_path.mkdir()
        try:
            model.save(staging_path / MODEL_FILE)
            save_tree(model.transitions, staging_path / TRANSITIONS_FILE)
            if is_replacing:
                (staging_path / _REMOVE_REPORT_MARKER).touch()
            RunDirectory(staging_path).write_settings(settings, metrics)
            staging_path.rename(self.path / _COMMITTED_DIRECTORY)
        finally:
            shutil.rmtree(staging_path, ignore_errors=True)
        self._apply_commit()

    def _apply_commit(self) -> None:
        """Move the committed files into place. If this is interrupted, the next writer completes it."""
        committed = self.path / _COMMITTED_DIRECTORY
        if not committed.exists():
            return
        sync_directory(self.path)
        if (committed / _REMOVE_REPORT_MARKER).exists():
            (self.path / REPORT_FILE).unlink(missing_ok=True)
        for name in (TRANSITIONS_FILE, SETTINGS_FILE, METRICS_FILE, MODEL_FILE):
            with suppress(FileNotFoundError):  # it was moved before an interruption
                (committed / name).replace(self.path / name)
        for checkpoints in map(self.get_checkpoints, self._list_checkpoint_directories()):
            checkpoints.remove_series()
        sync_directory(self.path)
        shutil.rmtree(committed)

    def _require_file(self, name: str) -> Path:
        if (path := self._get_path(name)).is_file():
            return path
        if self.is_unfinished:
            raise FileNotFoundError(f"the run in {self.path} has not finished; continue it with explore --resume")
        raise FileNotFoundError(f"{self.path} is not a run directory: it has no {name}")

    def load_model(self, like: Any = None) -> Model:
        if self.has_model and self.is_unfinished:
            warnings.warn(f"using the older run in {self.path}; the one to replace it has not finished", stacklevel=2)
        model = load(self._require_file(MODEL_FILE), like)
        if model.transition_sample is None and self._get_path(TRANSITIONS_FILE).exists():  # format version 1
            return replace(model, transitions=self.load_transitions())
        return model

    def load_latest_model(self) -> Model:
        """The model, with its data if they are there; or that of the last checkpoint if the run has not finished."""
        if not self.has_model and (series := self._read_unfinished_run()[0]):
            if not (classes := restore_classes(series.settings)):
                raise ValueError(f"the run in {self.path} has not finished, and has user-defined function classes")
            if run := series.load_exploration(classes):
                return run.build_model("the run has not finished")
        return replace(
            self.load_model(),
            transitions=self.load_transitions() if self._get_path(TRANSITIONS_FILE).exists() else None,
        )

    def load_transitions(self) -> Transitions:
        if not self.has_model and self.is_unfinished and (transitions := self._read_unfinished_run()[1]) is not None:
            return transitions
        return load_tree(self._require_file(TRANSITIONS_FILE))

    def read_settings(self, missing_ok: bool = False) -> dict[str, Any]:
        """The settings of the run that `load_latest_model` reads. They may contain credentials."""
        has_file = self._get_path(SETTINGS_FILE).is_file()
        needs_checkpoints = not self.has_model and (any(self.list_generations()) or not has_file)
        if needs_checkpoints and (series := self._read_unfinished_run()[0]):
            return series.settings
        if missing_ok and not has_file:
            return {}
        path = self._require_file(SETTINGS_FILE)
        try:
            settings = json.loads(path.read_bytes())
            return {**settings, "env": settings["env"], "env_args": settings["env_args"]}
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged: {error!r}") from None

    def read_explore_settings(self) -> dict[str, Any]:
        """The settings of a run that `explore` has finished."""
        if self.has_model and "planner" in (settings := self.read_settings()):
            return settings
        raise ValueError(f"{self.path} holds no run to resume; to explore from its data, use --start {self.path}")

    def read_metrics(self) -> list[dict[str, Any]]:
        path = self._get_path(METRICS_FILE)
        return list(map(json.loads, path.read_bytes().splitlines())) if path.is_file() else []
