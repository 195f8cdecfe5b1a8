"""Logged data as local Minari data sets.

The storage classes are used directly: `minari.MinariDataset` builds the env that the metadata names if a space is
missing, and `minari.load_dataset` can download.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from gymnasium import spaces

from flambe_rl.data import npz_files
from flambe_rl.data.episodes import concatenate_episodes
from flambe_rl.data.layouts import CompositeLayout, Layout
from flambe_rl.data.log_file import LogFile, build_header, get_key_names, parse_header, rename_keys, select_codec
from flambe_rl.data.spaces import Codec
from flambe_rl.data.table import TransitionLog
from flambe_rl.storage.atomic import sync_directory

STEP_INFO = "flambe_step"  # in a Minari episode's infos, since the store may hold pieces of episodes
HEADER_FILE = "flambe_rl.npz"  # beside Minari's own files: `build_header`
STAGING_PREFIX = ".flambe-rl-draft-"  # of the temporary directory of an export, which a killed process leaves behind


def _import_minari() -> Any:
    try:
        import minari
    except ImportError:
        raise ImportError("Minari data sets need the 'minari' extra: pip install 'minari[hdf5]' pillow") from None
    return minari


def get_root_directory() -> Path:
    """Where Minari keeps local data sets. Unlike Minari's `get_dataset_path`, this creates no directory."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets"))


def _restore_keys(batch: Any, layout: Layout) -> Any:
    """A batch that was exported with `rename_keys(layout)`, with the keys of `layout`."""
    if not isinstance(layout, CompositeLayout):
        return batch
    names = get_key_names(layout) if layout.is_dict else layout.keys
    return layout.pack_parts([_restore_keys(batch[name], part) for name, part in zip(names, layout.parts, strict=True)])


def _open_storage(directory: Path, observation_space: spaces.Space | None, action_space: spaces.Space | None) -> Any:
    """The storage in `directory`, with the given spaces in place of those that its metadata lacks."""
    minari = _import_minari()
    from minari.dataset._storages import get_minari_storage

    metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(directory)
    if (version := metadata.get("minari_version", minari.__version__)) not in minari.supported_dataset_versions:
        raise ValueError(f"Minari {version} wrote it, and the installed Minari {minari.__version__} cannot read that")
    found = {"observation_space": observation_space, "action_space": action_space}
    found |= {name: minari.serialization.deserialize_space(metadata[name]) for name in found if metadata.get(name)}
    if missing := " and ".join(name for name, space in found.items() if space is None):
        raise ValueError(f"its metadata has no {missing}; pass {missing} to Transitions.load, or use `fit --env`")
    storage_class = get_minari_storage(metadata["data_format"])
    return storage_class(directory, **found, jpeg_encoding=bool(metadata.get("jpeg_encoding", True)))


def read_minari(directory: Path, observation_space: spaces.Space | None, action_space: spaces.Space | None) -> LogFile:
    """Read the data set in `directory`, or in its subdirectory `data`."""
    directory = directory / "data" if (directory / "data").is_dir() else directory
    if not (directory / "metadata.json").is_file():
        raise ValueError("it is no Minari data set: it has no metadata.json")
    header_path = directory / HEADER_FILE
    stored, starts = parse_header(npz_files.read_arrays(header_path) if header_path.exists() else {}, directory)

    def iterate_episodes(storage: Any) -> Iterator[dict[str, Any]]:
        for episode in storage.get_episodes(range(storage.total_episodes)):
            if stored:
                episode["observations"] = _restore_keys(episode["observations"], stored.observation)
            yield episode | {"first_step": int((episode["infos"] or {}).get(STEP_INFO, [0])[0])}

    try:
        storage = _open_storage(directory.resolve(), observation_space, action_space)
        declared = stored or Codec.from_spaces(storage.observation_space, storage.action_space)
        codec = select_codec(declared, observation_space, action_space)
        return LogFile(codec, concatenate_episodes(iterate_episodes(storage), codec), starts)
    except (KeyError, AssertionError, NotImplementedError, OSError) as error:
        raise ValueError(f"it is damaged or is no Minari data set that can be read: {error!r}") from None


def _build_dataset_id(directory: Path) -> str:
    """The path below Minari's root directory, as `list_local_datasets` requires. Elsewhere, an id from the name."""
    root = get_root_directory().resolve()
    if not directory.is_relative_to(root):
        name = re.sub(r"[^-\w]", "_", directory.name)
        return name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0"
    dataset_id = directory.relative_to(root).as_posix()
    try:
        _import_minari().dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (TypeError, ValueError):  # such a directory would make `list_local_datasets` raise
        raise ValueError(
            f"a path in Minari's root directory {root} must have the form [NAMESPACE/]NAME-vVERSION, such as "
            f"my-env/explored-v0, but is {dataset_id!r}"
        ) from None
    return dataset_id


def _write_storage(log: TransitionLog, directory: Path, dataset_id: str) -> None:
    minari, codec, layout = _import_minari(), log.codec, rename_keys(log.codec.observation)
    follows = (log.source_index[1:] == log.target_index[:-1]) & (np.diff(log.step) == 1) & ~log.terminated[:-1]
    episodes = (
        minari.data_collector.EpisodeBuffer(
            observations=layout.decode(
                log.observations[np.append(log.source_index[rows], log.target_index[rows[-1]])], clip=False
            ),
            actions=codec.decode_actions(log.action[rows]),
            rewards=log.reward[rows],
            terminations=log.terminated[rows],
            truncations=(rows == rows[-1]) & ~log.terminated[rows],
            infos={STEP_INFO: log.step[rows[0]] + np.arange(len(rows) + 1)},
        )
        for rows in np.split(np.arange(len(log.step)), np.flatnonzero(~follows) + 1)
    )
    storage = minari.dataset.minari_storage.MinariStorage.new(
        directory, layout.to_space(), codec.action.to_space(), jpeg_encoding=False
    )
    storage.update_metadata({"dataset_id": dataset_id, "minari_version": minari.__version__})
    storage.update_episodes(episodes)
    for path in directory.iterdir():
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    npz_files.write_arrays(build_header(log), directory / HEADER_FILE)


def write_minari(log: TransitionLog, directory: Path, overwrite: bool = False) -> None:
    """Write a data set to a new or empty `directory`. It appears complete or not at all.

    With `overwrite`, a data set in `directory` is replaced once the new one is complete.
    """
    directory = directory.resolve()
    if overwrite and (directory / "data" / "metadata.json").exists():
        return _replace_dataset(log, directory)
    if directory.is_file() or any(not path.name.startswith(STAGING_PREFIX) for path in directory.glob("*")):
        raise FileExistsError(f"{directory} is not empty")
    dataset_id = _build_dataset_id(directory)
    created = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(prefix=STAGING_PREFIX, dir=directory) as draft:
            _write_storage(log, Path(draft, "data"), dataset_id)
            Path(draft, "data").rename(directory / "data")
    except BaseException:
        with suppress(OSError):
            for path in created:
                path.rmdir()
        raise
    sync_directory(directory)


def _replace_dataset(log: TransitionLog, directory: Path) -> None:
    current, staged, replaced = (directory / name for name in ("data", f"{STAGING_PREFIX}new", f"{STAGING_PREFIX}old"))
    for leftover in (staged, replaced):  # of an export that was killed
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        _write_storage(log, staged, _build_dataset_id(directory))
        sync_directory(staged)
        current.rename(replaced)
        staged.rename(current)
    finally:
        if not current.exists():
            replaced.rename(current)
        shutil.rmtree(staged, ignore_errors=True)
    sync_directory(directory)
    shutil.rmtree(replaced)
