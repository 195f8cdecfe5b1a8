"""A series of trees, in files that each hold only what the earlier ones do not.

Arrays and frozen dataclasses are assumed never to change. Unlike a model file, a journal also keeps each array's
memory order, since the rounding of a matrix product depends on it.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from flambe_rl.storage.container import read_container, write_container
from flambe_rl.storage.tree import LocatedNode, Node, TreeDecoder, TreeEncoder

ARRAY_ALIGNMENT = 16  # bytes; enough for any dtype
NODE_BYTES = 150  # an estimate of the JSON of one node


class JournalWriter(TreeEncoder):
    """Writes the files of one series. The `given` objects are only referred to; the reader is given them too."""

    is_checkpoint = True

    def __init__(self, given: Sequence[Any]) -> None:
        super().__init__()
        self.written_bytes = 0
        self._given_indices = {id(item): index for index, item in enumerate(given)}
        self._live_objects: dict[int, tuple[int, int, weakref.ref]] = {}  # by id: the node's index and its bytes
        self._blocks: list[Any] = []
        self._block_bytes = self._earlier_node_count = 0

    @property
    def live_bytes(self) -> int:
        """The bytes written for objects that still exist."""
        return sum(byte_count for _, byte_count, _ in list(self._live_objects.values()))

    def write_tree(self, root: Any, path: Path) -> None:
        """Write the next file. After an error, the writer must not be used again."""
        self.encode_value(root)
        write_container(self.nodes, {"bytes": np.frombuffer(b"".join(self._blocks), np.uint8)}, path)
        self._earlier_node_count += len(self.nodes)
        self.written_bytes += NODE_BYTES * len(self.nodes) + self._block_bytes
        self.nodes, self._blocks, self._block_bytes = [], [], 0

    def _find_reference(self, value: Any) -> Node | None:
        if (entry := self._live_objects.get(id(value))) is not None:
            return {"node": entry[0]}
        return {"given": self._given_indices[id(value)]} if id(value) in self._given_indices else None

    def _add_node(self, value: Any, node: Node, array_bytes: int = 0) -> Node:
        index = self._earlier_node_count + len(self.nodes)
        self.nodes.append(node)
        is_frozen = getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
        if "dtype" in node or (is_frozen and hasattr(value, "__weakref__")):
            reference = weakref.ref(value, partial(self._live_objects.pop, id(value)))
            self._live_objects[id(value)] = index, NODE_BYTES + array_bytes, reference
        return {"node": index}

    def _add_array(self, value: Any) -> Node:
        array = np.asarray(value)
        node: Node = {"dtype": array.dtype.str, "shape": array.shape, "at": self._block_bytes}
        if not array.flags.c_contiguous:
            node["axes"] = np.argsort([-abs(stride) for stride in array.strides], kind="stable").tolist()
            array = np.ascontiguousarray(array.transpose(node["axes"]))
        padding = bytes(-array.nbytes % ARRAY_ALIGNMENT)
        self._blocks += [array, padding]
        self._block_bytes += array.nbytes + len(padding)
        return self._add_node(value, node, array.nbytes + len(padding))


class JournalReader:
    """Reads the files of one series, and builds only what is asked for."""

    def __init__(self) -> None:
        self.roots: list[dict[str, Any]] = []  # the encoded fields of each file's root, by key
        self._nodes: list[LocatedNode] = []

    def read_file(self, path: Path) -> None:
        """Read the next file of the series."""
        nodes, arrays = read_container(path)
        self._nodes += [LocatedNode(node, arrays, path) for node in nodes]
        self.roots.append(nodes[-1]["fields"])

    def decode_value(self, encoded: Any, user_types: Iterable[type] = (), given: Sequence[Any] = ()) -> Any:
        """Build one field of a root."""
        return TreeDecoder(self._nodes, user_types, given).decode_value(encoded)

    def close(self) -> None:
        """Release the files' contents."""
        self._nodes.clear()
