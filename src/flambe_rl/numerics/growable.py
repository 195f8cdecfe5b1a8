"""An array with amortized appends."""

from __future__ import annotations

import numpy as np

from flambe_rl.array_types import Array, Int


class GrowableArray:
    """An array that grows at its end in amortised linear time."""

    def __init__(self, values: Array) -> None:
        self._buffer, self._size = values, len(values)

    @property
    def values(self) -> Array:
        return self._buffer[: self._size]

    def extend(self, values: Array) -> None:
        size = self._size + len(values)
        if size > len(self._buffer):
            old_values = self.values
            self._buffer = np.empty((2 * size, *old_values.shape[1:]), old_values.dtype)
            self._buffer[: len(old_values)] = old_values
        self._buffer[self._size : size] = values
        self._size = size

    def keep_rows(self, rows: Int[Array, "n"]) -> None:
        self._buffer[: len(rows)], self._size = self._buffer[rows], len(rows)
