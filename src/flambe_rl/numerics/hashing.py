"""Rows of an array as dictionary keys."""

from __future__ import annotations

import numpy as np
from xxhash import xxh3_64_intdigest

from flambe_rl.array_types import Array, Int, Num


def get_row_bytes(x: Num[Array, "n D"]) -> list[bytes]:
    """Each row as a key for dictionaries."""
    x = np.ascontiguousarray(x)
    return x.view(np.dtype((np.void, x.shape[1] * x.itemsize))).ravel().tolist()  # type: ignore[return-value]


def hash_rows(x: Num[Array, "n D"]) -> list[int]:
    """64 bits for each row, the same in every process. Among a million rows, the chance of any collision is 3e-8."""
    return list(map(xxh3_64_intdigest, get_row_bytes(x)))


def find_first_occurrences(x: Num[Array, "n D"]) -> Int[Array, "n"]:
    """For each row, the index of the first row that equals it."""
    first_index: dict[bytes, int] = {}
    return np.array([first_index.setdefault(key, i) for i, key in enumerate(get_row_bytes(x))], int)
