"""Nodes and arrays in one safetensors file: versioned, checksummed, and written atomically."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from flambe_rl.array_types import Array
from flambe_rl.storage.atomic import write_atomically
from flambe_rl.storage.migration import FORMAT_VERSION, migrate_nodes, validate_version
from flambe_rl.storage.tree import Node, decode_tree, encode_tree

METADATA_KEY = "flambe-rl"  # the only one: safetensors writes several keys in an order that varies


def save_tree(root: Any, path: Path) -> None:
    """Write the record `root`, with all that it refers to."""
    write_container(*encode_tree(root), path)


def load_tree(path: Path, user_types: Iterable[type] = ()) -> Any:
    """Read what `save_tree` wrote, in this release or an earlier one. No module is imported, and no code runs."""
    return decode_tree(*read_container(path), path, user_types)


def write_container(nodes: list[Node], arrays: dict[str, Array], path: Path) -> None:
    header = {"version": FORMAT_VERSION, "sha256": _compute_checksum(nodes, arrays, FORMAT_VERSION), "nodes": nodes}
    write_atomically(path, safetensors.numpy.save(arrays, {METADATA_KEY: json.dumps(header, separators=(",", ":"))}))


def read_container(path: Path) -> tuple[list[Node], dict[str, Array]]:
    """The migrated nodes of a file, and its arrays.

    Raises:
        ValueError: The file is damaged, foreign, or of a newer format version.
    """
    path.open("rb").close()  # raises the usual OSError, with the file's name
    try:
        with safe_open(path, "numpy") as file:
            if (text := (file.metadata() or {}).get(METADATA_KEY)) is None:
                raise ValueError(f"{path} is damaged or is not a flambe-rl file: it has no '{METADATA_KEY}' entry")
            header = json.loads(text)
            validate_version(header["version"], path)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if (
                header["version"] < 1
                or _compute_checksum(header["nodes"], arrays, header["version"]) != header["sha256"]
            ):
                raise ValueError(f"{path} is damaged: its checksum does not match")
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged or is not a flambe-rl file: {error}") from None
    return migrate_nodes(header["nodes"], header["version"]), arrays


def _compute_checksum(nodes: list[Node], arrays: dict[str, Array], version: int) -> str:
    """From version 2 on it covers the version too, since that decides how the nodes are read."""
    digest = hashlib.sha256(json.dumps(nodes if version == 1 else [version, nodes]).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
