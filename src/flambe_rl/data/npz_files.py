"""Logged data as .npz files."""

from __future__ import annotations

import io
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from flambe_rl.array_types import Array
from flambe_rl.data.episodes import COLUMNS, check_row_counts, remove_padding
from flambe_rl.data.layouts import CategoricalLayout, CompositeLayout, Layout, build_layout
from flambe_rl.data.log_file import (
    SPACES_ENTRY,
    STARTS_ENTRY,
    VERSION_ENTRY,
    LogFile,
    build_header,
    get_key_names,
    parse_header,
    rename_keys,
    select_codec,
)
from flambe_rl.data.spaces import Codec
from flambe_rl.data.table import TransitionLog
from flambe_rl.data.values import NUMERIC_KINDS, convert_batch
from flambe_rl.storage.atomic import write_atomically


def read_arrays(path: Path) -> dict[str, Array]:
    """The columns and the header in an .npz file. Other entries are not read, and nothing is unpickled."""
    arrays = {}
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
            if ignored := sorted({"observation_space", "action_space"} & set(file.files)):
                warnings.warn(f"{path}: {ignored} are not read, since they would need pickle", stacklevel=4)
            for name in file.files:
                if name.split("/")[0] in (*COLUMNS, "truncated", VERSION_ENTRY, SPACES_ENTRY, STARTS_ENTRY):
                    try:
                        arrays[name] = np.asarray(file[name])
                    except ValueError as error:
                        raise ValueError(f"'{name}' must be an array of a numeric dtype: {error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"it is damaged or is not an .npz file: {error}") from None
    return arrays


def write_arrays(arrays: Mapping[str, Any], path: Path) -> None:
    """Write an .npz file atomically, at exactly `path`."""
    content = io.BytesIO()
    np.savez_compressed(content, allow_pickle=False, **arrays)
    write_atomically(path, content.getvalue())


def _iterate_leaves(name: str, batch: Any) -> Iterator[tuple[str, Array]]:
    if isinstance(batch, dict | tuple):
        for key, part in batch.items() if isinstance(batch, dict) else enumerate(batch):
            yield from _iterate_leaves(f"{name}/{key}", part)
    else:
        yield name, batch


def _gather_leaves(name: str, arrays: Mapping[str, Array], layout: Layout | None) -> Any:
    """The inverse of `_iterate_leaves`. Without a layout, parts go into a dict, or a tuple if they are numbered."""
    if name in arrays:
        return arrays[name]
    keys = dict.fromkeys(key[len(name) + 1 :].split("/")[0] for key in arrays if key.startswith(f"{name}/"))
    if not keys:
        raise ValueError(f"there is no array named '{name}'; the file needs {', '.join(COLUMNS)}")
    if isinstance(layout, CompositeLayout):
        parts = zip(layout.keys, get_key_names(layout), layout.parts, strict=True)
        return layout.pack_parts(
            [_gather_leaves(f"{name}/{alias if alias in keys else key}", arrays, part) for key, alias, part in parts]
        )
    if set(keys) == set(map(str, range(len(keys)))):
        return tuple(_gather_leaves(f"{name}/{index}", arrays, None) for index in range(len(keys)))
    return {key: _gather_leaves(f"{name}/{key}", arrays, None) for key in keys}


def _infer_observation_space(obs: Any, next_obs: Any) -> spaces.Space:
    """The widest space that fits, so that a policy accepts observations that the log lacks."""
    if isinstance(obs, dict):
        return spaces.Dict({key: _infer_observation_space(part, next_obs[key]) for key, part in obs.items()})
    if isinstance(obs, tuple):
        return spaces.Tuple(list(map(_infer_observation_space, obs, next_obs)))
    if obs.dtype.kind not in NUMERIC_KINDS:
        return spaces.Text(1)
    dtype = np.result_type(obs, next_obs if next_obs.dtype.kind in NUMERIC_KINDS else obs)
    dtype = np.dtype(np.uint8) if dtype.kind == "b" else dtype
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return spaces.Box(low, high, obs.shape[1:], dtype.type)


def _infer_action_space(action: Array) -> spaces.Space:
    action = convert_batch(action, action.shape[1:], np.int64, "action")
    start = np.minimum(action.min(0), 0)
    sizes = action.max(0) + 1 - start
    return CategoricalLayout(np.asarray(sizes.squeeze()), np.asarray(start.squeeze())).to_space()


def read_npz(path: Path, observation_space: spaces.Space | None, action_space: spaces.Space | None) -> LogFile:
    """Read an .npz file. A space that is neither given nor stored is inferred from the values."""
    arrays = read_arrays(path)
    stored, starts = parse_header(arrays, path)
    layout = stored.observation if stored else None if observation_space is None else build_layout(observation_space)
    names = [*COLUMNS, *({"truncated"} & set(arrays))]
    columns = {name: _gather_leaves(name, arrays, layout) for name in names}
    check_row_counts(columns)
    if stored:
        return LogFile(select_codec(stored, observation_space, action_space), columns, starts)
    columns, rows = remove_padding(columns)
    if (
        observation_space is None
        and dict(_iterate_leaves("", columns["obs"])).keys() != dict(_iterate_leaves("", columns["next_obs"])).keys()
    ):
        raise ValueError("obs and next_obs must have the same parts")
    codec = Codec.from_spaces(
        _infer_observation_space(columns["obs"], columns["next_obs"])
        if observation_space is None
        else observation_space,
        _infer_action_space(columns["action"]) if action_space is None else action_space,
    )
    codec = replace(codec, is_observation_inferred=observation_space is None, is_action_inferred=action_space is None)
    return LogFile(codec, columns, None, rows)


def write_npz(log: TransitionLog, path: Path) -> None:
    """Write the columns and the header of `log`."""
    layout = rename_keys(log.codec.observation)
    arrays = build_header(log) | {
        "action": log.codec.decode_actions(log.action),
        "reward": log.reward,
        "terminated": log.terminated,
        "step": log.step,
    }
    for name, rows in (("obs", log.source_index), ("next_obs", log.target_index)):
        arrays |= _iterate_leaves(name, layout.decode(log.observations[rows], clip=False))
    write_arrays(arrays, path)
