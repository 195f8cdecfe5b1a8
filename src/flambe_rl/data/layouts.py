"""The encoding of each kind of Gymnasium space: validation of a batch, and its conversion to rows and back."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from flambe_rl.array_types import Array, Int, Num
from flambe_rl.data.values import build_array, cast_array, check_entries, convert_batch, describe_row
from flambe_rl.storage.schema import stored

MAX_ONE_HOT_SIZE = 32  # larger categories are written in binary, to keep rows short


@stored("Numbers", "low high is_multi_binary")
@dataclass(frozen=True, eq=False)
class NumericLayout:
    """A `Box` or `MultiBinary`. The bounds only clip sampled observations; scaling comes from the data."""

    low: Num[Array, "*shape"]
    high: Num[Array, "*shape"]
    is_multi_binary: bool = False

    @property
    def width(self) -> int:
        return self.low.size

    @property
    def dtype(self) -> np.dtype:
        return self.low.dtype

    def to_space(self) -> spaces.Space:
        if self.is_multi_binary:
            return _build_multi_binary(self.low.shape)
        return spaces.Box(self.low, self.high, self.low.shape, self.dtype.type)

    def stack(self, observations: Sequence[Any]) -> Any:
        return list(observations)

    def encode(self, batch: Any, name: str) -> Num[Array, "n D"]:
        array = build_array(batch, self.low.shape, name)
        values = cast_array(array, self.dtype, name)
        if self.is_multi_binary:
            check_entries(values.view(np.uint8) <= 1, array, name, "must be 0 or 1 in a MultiBinary space")
        return values.reshape(len(values), self.width)

    def decode(self, x: Num[Array, "n D"], clip: bool) -> Any:
        batch = x.reshape(len(x), *self.low.shape)
        if clip:
            batch = np.clip(batch if self.dtype.kind == "f" else np.rint(batch), self.low, self.high)
        return batch.astype(self.dtype)


@stored("Categories", "sizes start is_multi_binary")
@dataclass(frozen=True, eq=False)
class CategoricalLayout:
    """A `Discrete`, a `MultiDiscrete`, or a `MultiBinary` action space."""

    sizes: Int[Array, "*shape"]
    start: Int[Array, "*shape"]
    is_multi_binary: bool = False

    dtype = np.dtype(np.uint8)

    @cached_property
    def _int64_bounds(self) -> tuple[Int[Array, "*shape"], Int[Array, "*shape"]]:
        """The least and the greatest value of each entry, in a dtype in which their arithmetic does not overflow."""
        low = self.start.astype(np.int64)
        return low, low + (self.sizes.astype(np.int64) - 1)

    @cached_property
    def _widths(self) -> list[int]:
        return [n if n <= MAX_ONE_HOT_SIZE else (n - 1).bit_length() for n in self.sizes.ravel().tolist()]

    @cached_property
    def _column_layout(self) -> tuple[Int[Array, "D"], Int[Array, "D"], Int[Array, "D"]]:
        """Column j is 1 where `index[entry[j]] & mask[j] == value[j]`."""
        entry = np.repeat(np.arange(self.sizes.size), self._widths)
        position = np.concatenate([np.arange(width) for width in self._widths])
        is_one_hot = self.sizes.ravel()[entry] <= MAX_ONE_HOT_SIZE
        return entry, np.where(is_one_hot, -1, 1 << position), np.where(is_one_hot, position, 1 << position)

    @property
    def width(self) -> int:
        return sum(self._widths)

    def stack(self, observations: Sequence[Any]) -> Any:
        return list(observations)

    def to_space(self) -> spaces.Space:
        if self.is_multi_binary:
            return _build_multi_binary(self.sizes.shape)
        if self.sizes.ndim:
            return spaces.MultiDiscrete(self.sizes, self.sizes.dtype.type, start=self.start)
        return spaces.Discrete(int(self.sizes), start=int(self.start), dtype=self.start.dtype.type)

    def compute_offsets(self, batch: Any, name: str) -> Int[Array, "n entries"]:
        """The values less their start. Raises ValueError for a value that is not in the space."""
        values = convert_batch(batch, self.sizes.shape, np.int64, name)
        low, high = self._int64_bounds
        is_valid = (values >= low) & (values <= high)
        if np.count_nonzero(is_valid) < is_valid.size:
            entry = tuple(np.argwhere(~is_valid)[0, 1:])
            check_entries(is_valid, values, name, f"must be an integer from {low[entry]} to {high[entry]}")
        return (values - low).reshape(len(values), self.sizes.size)

    def compute_values(self, offsets: Int[Array, "n entries"]) -> Any:
        return (offsets.reshape(len(offsets), *self.sizes.shape) + self._int64_bounds[0]).astype(self.start.dtype)

    def encode(self, batch: Any, name: str) -> Num[Array, "n D"]:
        entry, mask, value = self._column_layout
        return (self.compute_offsets(batch, name)[:, entry] & mask == value).view(np.uint8)

    def decode(self, x: Num[Array, "n D"], clip: bool) -> Any:
        blocks = np.split(x, np.cumsum(self._widths)[:-1], axis=1)
        offsets = [
            block.argmax(1) if n <= MAX_ONE_HOT_SIZE else (block > 0.5) @ (1 << np.arange(block.shape[1]))
            for n, block in zip(self.sizes.ravel(), blocks, strict=True)
        ]
        return self.compute_values(np.minimum(np.stack(offsets, 1), self.sizes.ravel().astype(np.int64) - 1))


@stored("Group", "keys parts is_dict=named")
@dataclass(frozen=True, eq=False)
class CompositeLayout:
    """A `Dict` (string or integer keys) or a `Tuple` (positions as keys)."""

    keys: list[Any]
    parts: list[Layout]
    is_dict: bool

    @property
    def width(self) -> int:
        return sum(part.width for part in self.parts)

    @cached_property
    def dtype(self) -> np.dtype:
        return np.result_type(*(part.dtype for part in self.parts))

    def to_space(self) -> spaces.Space:
        parts = [part.to_space() for part in self.parts]
        return spaces.Dict(list(zip(self.keys, parts, strict=True))) if self.is_dict else spaces.Tuple(parts)

    def pack_parts(self, values: list[Any]) -> Any:
        return dict(zip(self.keys, values, strict=True)) if self.is_dict else tuple(values)

    def _unpack_parts(self, group: Any, row: int = 0, row_count: int = 1) -> list[Any]:
        try:
            if self.is_dict or len(group) == len(self.keys):
                return [group[key] for key in self.keys]
        except (KeyError, IndexError, TypeError):
            pass
        expected = f"a dict with the keys {self.keys}" if self.is_dict else f"a tuple of {len(self.keys)}"
        actual = f"the keys {list(group)}" if isinstance(group, Mapping) else f"{group!r:.200}"
        raise ValueError(f"an observation must be {expected}, but got {actual}{describe_row(row, row_count)}")

    def stack(self, observations: Sequence[Any]) -> Any:
        rows = [self._unpack_parts(single, row, len(observations)) for row, single in enumerate(observations)]
        columns = zip(*rows, strict=True) if rows else [()] * len(self.parts)
        return self.pack_parts([part.stack(column) for part, column in zip(self.parts, columns, strict=True)])

    def encode(self, batch: Any, name: str) -> Num[Array, "n D"]:
        blocks = []
        for key, part, column in zip(
            self.keys, self.parts, self._unpack_parts(collate_batch(self, batch)), strict=True
        ):
            block = part.encode(column, f"{name}[{key!r}]")
            if self.dtype.kind == "f" and block.dtype.kind in "iu" and block.itemsize == self.dtype.itemsize:
                block = cast_array(block, self.dtype, f"the {block.dtype} entry {name}[{key!r}]")
            blocks.append(block)
        if len({len(block) for block in blocks}) > 1:
            raise ValueError(f"the entries {self.keys} of {name} have {[len(block) for block in blocks]} rows")
        return np.concatenate(blocks, 1, dtype=self.dtype)

    def decode(self, x: Num[Array, "n D"], clip: bool) -> Any:
        blocks = np.split(x, np.cumsum([part.width for part in self.parts])[:-1], axis=1)
        return self.pack_parts([part.decode(block, clip) for part, block in zip(self.parts, blocks, strict=True)])


Layout = NumericLayout | CategoricalLayout | CompositeLayout


def collate_batch(layout: Layout, batch: Any) -> Any:
    """As arrays or lists inside dicts and tuples, also if single observations were listed one after the other."""
    if not isinstance(layout, CompositeLayout):
        return list(batch) if isinstance(batch, (list, tuple)) else np.asanyarray(batch)
    if isinstance(batch, list) or getattr(batch, "ndim", 0) == 1 or (isinstance(batch, np.ndarray) and batch.ndim):
        return layout.stack(list(batch))
    return layout.pack_parts(
        [collate_batch(part, column) for part, column in zip(layout.parts, layout._unpack_parts(batch), strict=True)]
    )


def slice_batch(batch: Any, rows: slice | Int[Array, "m"]) -> Any:
    if isinstance(batch, dict):
        return {key: slice_batch(part, rows) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(slice_batch(part, rows) for part in batch)
    return [batch[row] for row in rows] if isinstance(batch, list) and not isinstance(rows, slice) else batch[rows]


def get_batch_length(batch: Any) -> int:
    if not isinstance(batch, dict | tuple):
        return len(batch) if isinstance(batch, list) or batch.ndim else 0
    if len(lengths := {get_batch_length(part) for part in (batch.values() if isinstance(batch, dict) else batch)}) > 1:
        raise ValueError(f"the parts of the observations differ in length: {sorted(lengths)}")
    return lengths.pop()


def _build_multi_binary(shape: tuple[int, ...]) -> spaces.MultiBinary:
    return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)


def build_layout(space: spaces.Space) -> Layout | None:
    """None if the space holds no numbers of a fixed shape."""
    match space:
        case spaces.Box():
            return NumericLayout(space.low, space.high)
        case spaces.MultiBinary():
            return NumericLayout(np.zeros(space.shape, np.int8), np.ones(space.shape, np.int8), is_multi_binary=True)
        case spaces.Discrete():
            return CategoricalLayout(np.asarray(space.n), np.asarray(space.start))
        case spaces.MultiDiscrete():
            return CategoricalLayout(space.nvec, space.start)
        case spaces.Tuple():
            parts = [part for part in map(build_layout, space.spaces) if part]
            return CompositeLayout(list(range(len(parts))), parts, False) if len(parts) == len(space) > 0 else None
        case spaces.Dict():
            kept_parts = {key: part for key, entry in space.spaces.items() if (part := build_layout(entry))}
            if kept_parts and (dropped_keys := [key for key in space.spaces if key not in kept_parts]):
                warnings.warn(f"observation keys that hold no numbers are left out: {dropped_keys}", stacklevel=2)
            return CompositeLayout(list(kept_parts), list(kept_parts.values()), True) if kept_parts else None
    return None
