"""A run's state after each round, written incrementally: a file's size is proportional to the round's changes."""

from __future__ import annotations

import json
import math
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from flambe_rl.data.store import StoreDelta, TransitionStore
from flambe_rl.explore import Exploration
from flambe_rl.model import bind_encoders, find_record_types
from flambe_rl.models.base import Dynamics, FunctionClass, Sampler
from flambe_rl.storage.atomic import TEMPORARY_FILE_PATTERN, sync_directory
from flambe_rl.storage.journal import JournalReader, JournalWriter
from flambe_rl.storage.migration import NewerFormatError
from flambe_rl.storage.schema import is_record_type, stored

MAX_SPACE_AMPLIFICATION = 3  # the ratio of written to live bytes at which a new series replaces the files


@stored("Checkpoint", "settings store_delta=data metrics max_starts restart_count=restarts exploration=run")
@dataclass(eq=False)
class Checkpoint:
    """Each file adds to the data and the metrics of those before it, and replaces the rest."""

    settings: str  # JSON, in the first file of a series
    store_delta: StoreDelta
    metrics: list[str]
    max_starts: int
    restart_count: int  # since the last round that ended
    exploration: Exploration | None  # None while there are no data


class CheckpointDirectory:
    """Files named SERIES-NUMBER.safetensors. The series before the last is a fallback for a damaged first file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._writer: JournalWriter | None = None
        # The state at the last write.
        self._file_index = (0, 0)  # series and number
        self._store_sizes = (0, 0, 0)
        self._metric_count = 0
        self._thinning_count = 0

    def list_files(self) -> list[Path]:
        return sorted(self.path.glob("{0}-{0}.safetensors".format("[0-9]" * 8)))

    def has_first_file(self) -> bool:
        """Whether any series has its first file, without which it cannot be read."""
        return any(_parse_file_index(path)[1] == 0 for path in self.list_files())

    def read_latest_series(self) -> CheckpointSeries | None:
        """The last series whose first file is intact, up to any damaged file. It warns of each damaged file."""
        series = None
        for _, paths in groupby(self.list_files(), lambda path: _parse_file_index(path)[0]):
            if (reader := _read_series(list(paths))).roots:
                series = CheckpointSeries(reader)
        return series

    def remove_series(self, before_series: float = math.inf) -> None:
        """Remove the series numbered below `before_series`, and temporary files. The user's own files stay."""
        obsolete = [path for path in self.list_files() if _parse_file_index(path)[0] < before_series]
        # Newest first, so that an interruption leaves no gap in a series.
        for path in (*reversed(obsolete), *self.path.glob(TEMPORARY_FILE_PATTERN)):
            path.unlink()
        with suppress(OSError):
            self.path.rmdir()

    def write_checkpoint(
        self,
        run: Exploration,
        classes: Sequence[FunctionClass],
        settings: dict[str, Any],
        metrics: list[str],
        restart_count: int = 0,
        new_series: bool = False,
    ) -> None:
        store = run.learner.store
        writer = None if new_series else self._writer
        self._writer = None  # if this write fails, the writer refers to objects that no file contains
        if (
            writer
            and store.thinning_count == self._thinning_count
            and writer.written_bytes < MAX_SPACE_AMPLIFICATION * (writer.live_bytes + store.nbytes)
        ):
            self._file_index = (self._file_index[0], self._file_index[1] + 1)
            settings_json = ""
        else:
            self.path.mkdir(exist_ok=True)
            sync_directory(self.path.parent)
            writer = JournalWriter([store, *classes])
            settings_json = json.dumps(settings)
            self._file_index = max((_parse_file_index(path)[0] + 1 for path in self.list_files()), default=0), 0
            self._store_sizes, self._metric_count, self._thinning_count = (0, 0, 0), 0, store.thinning_count
        delta = store.get_delta(self._store_sizes)
        state = run if len(store) else None
        path = self.path / "{:08}-{:08}.safetensors".format(*self._file_index)
        writer.write_tree(
            Checkpoint(settings_json, delta, metrics[self._metric_count :], store.max_starts, restart_count, state),
            path,
        )
        self._writer, self._store_sizes, self._metric_count = writer, store.sizes, len(metrics)
        if settings_json:
            self.remove_series(before_series=self._file_index[0] - 1)


def _parse_file_index(path: Path) -> tuple[int, int]:
    series, number = path.stem.split("-")
    return int(series), int(number)


def _read_series(paths: list[Path]) -> JournalReader:
    """Read the files before the first one that is damaged or missing, since each file refers to the earlier ones."""
    reader = JournalReader()
    for number, path in enumerate(paths):
        try:
            if _parse_file_index(path)[1] != number:
                raise ValueError(f"{path.parent} is damaged: checkpoint number {number} is missing")
            reader.read_file(path)
        except NewerFormatError:  # an intact file of a later release must not be replaced
            raise
        except ValueError as error:
            warnings.warn(f"{error}; skipping this damaged checkpoint and those that depend on it", stacklevel=2)
            break
    return reader


class CheckpointSeries:
    """The contents of a series of checkpoint files. The data can be read without the function classes."""

    def __init__(self, reader: JournalReader) -> None:
        self._reader = reader
        roots = self._reader.roots
        self.settings: dict[str, Any] = json.loads(roots[0]["settings"])
        self.metrics: list[str] = [line for root in roots for line in root["metrics"]]
        self.restart_count: int = roots[-1]["restarts"]
        self.has_data: bool = roots[-1]["run"] is not None

    def load_store(self) -> TransitionStore:
        store = None
        for root in self._reader.roots:
            delta = self._reader.decode_value(root["data"])
            store = TransitionStore(delta.new_rows.codec, len(delta.truncated_counts)) if store is None else store
            store.apply_delta(delta)
            store.max_starts = root["max_starts"]
        assert store is not None
        return store

    def load_exploration(self, classes: Sequence[FunctionClass]) -> Exploration | None:
        """The state in the last file, or None without data. Call this last, since it closes the reader."""
        types = find_user_types(classes)
        run = self._reader.decode_value(self._reader.roots[-1]["run"], types, [self.load_store(), *classes])
        self._reader.close()
        if run:
            bind_encoders([group.fit.dynamics for group in run.learner.groups.states if group.fit], classes)
        return run


def find_user_types(classes: Sequence[FunctionClass]) -> list[type]:
    """The dataclasses that a user's classes may return, among those that are imported already."""

    def iterate_subclasses(candidate_type: Any) -> Iterator[type]:
        for subclass in candidate_type.__subclasses__():
            yield subclass
            yield from iterate_subclasses(subclass)

    user_types = [*iterate_subclasses(Dynamics), *iterate_subclasses(Sampler), *map(type, classes)]
    user_types = [
        candidate_type for candidate_type in user_types if not candidate_type.__module__.startswith("flambe_rl.")
    ]
    module_members = [
        item
        for candidate_type in user_types
        for item in vars(sys.modules.get(candidate_type.__module__, candidate_type)).values()
    ]
    return [
        *(candidate_type for candidate_type in (*module_members, *user_types) if is_record_type(candidate_type)),
        *find_record_types(classes),
    ]
