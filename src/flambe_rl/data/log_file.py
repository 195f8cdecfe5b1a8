"""What all log formats share: the result of reading one, and the header that exports add."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from flambe_rl.array_types import Array, Int, Num
from flambe_rl.data.episodes import Columns
from flambe_rl.data.layouts import CompositeLayout, Layout
from flambe_rl.data.spaces import Codec
from flambe_rl.data.table import TransitionLog
from flambe_rl.storage.migration import FORMAT_VERSION, migrate_nodes, validate_version
from flambe_rl.storage.tree import decode_tree, encode_tree

# A file of format version 1 has no VERSION_ENTRY entry, no STARTS_ENTRY, and the `Dict` keys unchanged in its names.
VERSION_ENTRY = "flambe_rl_version"
SPACES_ENTRY = "spaces"  # the entry of an .npz file that holds the codec as JSON; its arrays are under "spaces/"
STARTS_ENTRY = "flambe_rl_starts"  # the prefix of the arrays of the start distribution


class StartSample(NamedTuple):
    """A sample of the start distribution: `observations[indices]`, as rows of `codec`."""

    codec: Codec
    observations: Num[Array, "u D"]
    indices: Int[Array, "k"]
    row_count: int  # of the export; the sample does not describe a file that has been filtered or extended since


class LogFile(NamedTuple):
    """The content of a file of logged data. `rows` are the indices in the file of the rows of `columns`."""

    codec: Codec
    columns: Columns
    starts: StartSample | None
    rows: Int[Array, "n"] | None = None


def get_key_names(group: CompositeLayout) -> list[str]:
    """A distinct name for each key that is valid in a path: the key as text, or else its position."""
    names = [str(key) for key in group.keys]
    is_valid = [name not in ("", ".") and not name.startswith("_key_") and "/" not in name for name in names]
    return [name if is_valid[i] and names.count(name) == 1 else f"_key_{i}" for i, name in enumerate(names)]


def rename_keys(layout: Layout) -> Layout:
    """`layout` with the `Dict` keys under which it is exported. Its rows are the same."""
    if not isinstance(layout, CompositeLayout):
        return layout
    return CompositeLayout(
        get_key_names(layout) if layout.is_dict else layout.keys, [*map(rename_keys, layout.parts)], layout.is_dict
    )


def build_header(log: TransitionLog) -> dict[str, Array]:
    """The arrays of an export that hold its format version, its spaces and its start distribution."""
    nodes, codec_arrays = encode_tree(log.codec)
    ids, indices = np.unique(log.starts, return_inverse=True)
    return {f"{SPACES_ENTRY}/{name}": array for name, array in codec_arrays.items()} | {
        VERSION_ENTRY: np.array(FORMAT_VERSION),
        SPACES_ENTRY: np.array(json.dumps(nodes)),
        f"{STARTS_ENTRY}/observations": log.observations[ids],
        f"{STARTS_ENTRY}/indices": indices,
        f"{STARTS_ENTRY}/row_count": np.array(len(log.step)),
    }


def parse_header(arrays: Mapping[str, Array], path: Path) -> tuple[Codec | None, StartSample | None]:
    """The inverse of `build_header`, with None for what `arrays` lacks. Raises ValueError for a newer version."""
    try:
        version = int(arrays.get(VERSION_ENTRY, 1))
        validate_version(version, "it")
        if SPACES_ENTRY not in arrays:
            return None, None
        codec_arrays = {name.removeprefix(f"{SPACES_ENTRY}/"): array for name, array in arrays.items()}
        codec = decode_tree(migrate_nodes(json.loads(arrays[SPACES_ENTRY].item()), version), codec_arrays, path)
        if VERSION_ENTRY not in arrays:
            return codec, None
        observations, indices = arrays[f"{STARTS_ENTRY}/observations"], arrays[f"{STARTS_ENTRY}/indices"]
        indices = np.arange(len(observations))[indices]  # raises IndexError if one is out of range
        return codec, StartSample(codec, observations, indices, int(arrays[f"{STARTS_ENTRY}/row_count"]))
    except (KeyError, IndexError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"its entries '{SPACES_ENTRY}' or '{STARTS_ENTRY}' are damaged: {error!r}") from None


def select_codec(stored: Codec, observation_space: spaces.Space | None, action_space: spaces.Space | None) -> Codec:
    """`stored` with the given spaces in place of its own. Raises ValueError if they are not compatible."""
    given = Codec.from_spaces(
        stored.observation.to_space() if observation_space is None else observation_space,
        stored.action.to_space() if action_space is None else action_space,
    )
    given.validate_compatible(stored)
    return replace(
        given,
        is_observation_inferred=stored.is_observation_inferred and observation_space is None,
        is_action_inferred=stored.is_action_inferred and action_space is None,
    )
