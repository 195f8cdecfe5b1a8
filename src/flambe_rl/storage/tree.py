"""The serializer: trees of records and arrays as lists of JSON nodes, and back. It imports and runs nothing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flambe_rl.array_types import Array
from flambe_rl.storage.schema import find_schema, get_schema, is_record_type

Node = dict[str, Any]


class TreeEncoder:
    """Each record becomes a node, after its fields, and each array an entry of `arrays`. An object that occurs
    twice is stored once. Checkpoints override where arrays go and which objects count as stored."""

    is_checkpoint = False

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.arrays: dict[str, Array] = {}
        self._references: dict[int, tuple[Node, Any]] = {}  # by id; holding the object keeps its id unique

    def encode_value(self, value: Any) -> Any:
        """The JSON that stands for `value` in a node.

        Raises:
            TypeError: `value` holds something that could not be loaded again.
        """
        python_type: Any = type(value)
        if value is None or python_type in (bool, int, float, str):
            return value
        if (reference := self._find_reference(value)) is not None:
            return reference
        if python_type is list:
            return list(map(self.encode_value, value))
        if python_type is tuple:
            return {"tuple": list(map(self.encode_value, value))}
        if python_type is dict:
            return {"keys": self.encode_value(list(value)), "values": self.encode_value(list(value.values()))}
        if python_type is range and value.step == 1:
            return {"range": [value.start, value.stop]}
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            return {"scalar": value.item(), "dtype": value.dtype.str} if self.is_checkpoint else value.item()
        if isinstance(value, int | float | str):  # an enum's member
            return value
        if is_record_type(python_type):
            schema = get_schema(python_type)
            encoded_fields = {
                key: self.encode_value(getattr(value, attribute))
                for attribute, key in schema.keys.items()
                if self.is_checkpoint or attribute not in schema.checkpoint_only
            }
            return self._add_node(value, {"type": schema.tag, "fields": encoded_fields})
        if hasattr(value, "__array__") and not isinstance(value, type):
            if (dtype := np.asarray(value).dtype).kind not in "biuf" or dtype.itemsize > 8:
                raise TypeError(f"cannot save an array of dtype {dtype}: use booleans, integers or floats")
            return self._add_array(value)
        raise TypeError(f"cannot save a {python_type.__name__}: use dataclasses, arrays, lists, dicts and numbers")

    def _find_reference(self, value: Any) -> Node | None:
        return self._references[id(value)][0] if id(value) in self._references else None

    def _add_node(self, value: Any, node: Node) -> Node:
        self.nodes.append(node)
        return self._references.setdefault(id(value), ({"node": len(self.nodes) - 1}, value))[0]

    def _add_array(self, value: Any) -> Node:
        name = str(len(self.arrays))
        self.arrays[name] = np.asarray(value, order="C")  # safetensors scrambles any other memory order
        return self._references.setdefault(id(value), ({"array": name}, value))[0]


class LocatedNode(NamedTuple):
    """A node, with the arrays and the name of the file that holds it."""

    node: Node
    arrays: Mapping[str, Array]
    source: object


class TreeDecoder:
    """Builds the nodes that a value refers to, each once, from the built-in types and `user_types` only."""

    def __init__(
        self, nodes: Sequence[LocatedNode], user_types: Iterable[type] = (), given: Sequence[Any] = ()
    ) -> None:
        self._nodes, self._user_types, self._given = nodes, list(user_types), given
        self._objects: dict[int, Any] = {}

    def decode_value(self, value: Any, arrays: Mapping[str, Array] | None = None) -> Any:
        """The inverse of `TreeEncoder.encode_value`.

        Raises:
            ValueError: A node has an unknown type or key, or lacks a key. The message names its file.
        """
        match value:
            case {"node": index}:
                if index not in self._objects:
                    self._objects[index] = self._decode_node(*self._nodes[index])
                return self._objects[index]
            case {"array": name} if arrays:
                return arrays[name]
            case {"given": index}:
                return self._given[index]
            case {"tuple": items}:
                return tuple(self.decode_value(items, arrays))
            case {"keys": keys, "values": values}:
                return dict(zip(self.decode_value(keys, arrays), self.decode_value(values, arrays), strict=True))
            case {"range": bounds}:
                return range(*bounds)
            case {"scalar": number, "dtype": dtype}:
                return np.dtype(dtype).type(number)
            case list():
                return [self.decode_value(item, arrays) for item in value]
        return value

    def _decode_node(self, node: Node, arrays: Mapping[str, Array], source: object) -> Any:
        if "dtype" in node:
            return _read_packed_array(node, arrays["bytes"])
        values = {key: self.decode_value(value, arrays) for key, value in node["fields"].items()}
        try:
            schema = find_schema(node["type"], values, self._user_types)
            if node.get("version") == 1 and schema.migrate_version_1:
                values = schema.migrate_version_1(values)
            return schema.construct(values)
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None


def encode_tree(root: Any) -> tuple[list[Node], dict[str, Array]]:
    """The nodes of the record `root`, its own last, and their arrays by name."""
    encoder = TreeEncoder()
    encoder.encode_value(root)
    return encoder.nodes, encoder.arrays


def decode_tree(nodes: list[Node], arrays: Mapping[str, Array], source: object, user_types: Iterable[type] = ()) -> Any:
    """The inverse of `encode_tree`. `source` names the file in error messages."""
    decoder = TreeDecoder([LocatedNode(node, arrays, source) for node in nodes], user_types)
    return decoder.decode_value({"node": len(nodes) - 1})


def _read_packed_array(node: Node, block: Array) -> Array:
    """An array of a checkpoint: at the byte offset `at` in `block`, with its axes in the memory order `axes`."""
    axes = node.get("axes", range(len(node["shape"])))
    shape = [node["shape"][axis] for axis in axes]
    values = np.frombuffer(block, np.dtype(node["dtype"]), int(np.prod(shape)), node["at"]).reshape(shape).copy()
    return values.transpose(np.argsort(axes)) if "axes" in node else values
