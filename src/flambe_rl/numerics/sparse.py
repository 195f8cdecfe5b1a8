"""Features with few non-zero entries, for ranks in the thousands."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from flambe_rl.array_types import Array, Float, Int
from flambe_rl.storage.schema import get_schema, stored

GATHER_LIMIT = 4096  # below this many entries, indexing is faster than constructing a SciPy product


def _migrate_padded(values: dict[str, Any]) -> dict[str, Any]:
    """Format version 1 stores rows of equal length, as `index` and `weight`."""
    array = SparseArray.from_padded(values["index"], values["weight"], values["size"])
    return {key: getattr(array, attribute) for attribute, key in get_schema(SparseArray).keys.items()}


@stored("Sparse", "columns values size offsets lengths max_length", migrate_version_1=_migrate_padded)
@dataclass(frozen=True, eq=False)
class SparseArray:
    """An array of shape (*n, size) in CSR form, with an offset and a length for each row.

    Indexing selects offsets and shares the entry buffers, so a long row that is selected many times is stored once.
    Two rows are either the same slice of the buffers or disjoint. Each has at least one entry, which may be zero.
    """

    columns: Int[Array, "entries"]
    values: Float[Array, "entries"]
    size: int
    offsets: Int[Array, "*n"]
    lengths: Int[Array, "*n"]
    max_length: int  # an upper bound on `lengths`

    @classmethod
    def from_padded(cls, columns: Int[Array, "*n width"], values: Float[Array, "*n width"], size: int) -> SparseArray:
        """Rows of equal length, with `values` at `columns`."""
        shape, width = columns.shape[:-1], columns.shape[-1]
        offsets = np.arange(0, columns.size, width).reshape(shape)
        return cls(columns.ravel(), values.ravel(), size, offsets, np.full(shape, width), width)

    @classmethod
    def from_entries(
        cls, rows: Int[Array, "e"], columns: Int[Array, "e"], values: Float[Array, "e"], shape: tuple[int, ...]
    ) -> SparseArray:
        """From entries sorted by `rows`, which index the flattened leading axes. Empty rows share one zero entry."""
        lengths = np.bincount(rows, minlength=math.prod(shape[:-1])).reshape(shape[:-1])
        offsets = np.where(lengths > 0, lengths.cumsum().reshape(lengths.shape) - lengths + 1, 0)
        buffers = np.insert(columns, 0, 0), np.insert(values, 0, 0)
        return cls(*buffers, shape[-1], offsets, np.maximum(lengths, 1), int(lengths.max(initial=1)))

    @classmethod
    def sum_entries(
        cls, rows: Int[Array, "e"], columns: Int[Array, "e"], values: Float[Array, "e"], shape: tuple[int, ...]
    ) -> SparseArray:
        """As `from_entries`, for entries in any order. Those with the same row and column are summed."""
        keys = rows.astype(np.int64) * shape[-1] + columns
        order = np.argsort(keys, kind="stable")  # fast on keys that are almost sorted
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        return cls.from_entries(
            rows[order[starts]], columns[order[starts]], np.add.reduceat(values[order], starts), shape
        )

    @classmethod
    def from_array(cls, array: Matrix) -> SparseArray:
        if isinstance(array, SparseArray):
            return array
        return cls.from_padded(np.broadcast_to(np.arange(array.shape[-1]), array.shape), array, array.shape[-1])

    @classmethod
    def from_labels(cls, labels: Int[Array, "n"], size: int) -> SparseArray:
        """A negative label gives a row of zeros."""
        offsets, values = np.arange(len(labels)), (labels >= 0).astype(np.float32)
        return cls(np.maximum(labels, 0), values, size, offsets, np.ones(len(labels), int), 1)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.offsets.shape, self.size)

    def __getitem__(self, rows: Any) -> SparseArray:
        return SparseArray(
            self.columns, self.values, self.size, self.offsets[rows], self.lengths[rows], self.max_length
        )

    def _locate_entries(self) -> tuple[Int[Array, "e"], Int[Array, "rows"]]:
        """The buffer index of every entry in row order, and the index in that list at which each row starts."""
        lengths = self.lengths.ravel()
        starts = np.add.accumulate(lengths) - lengths
        indices = (self.offsets.ravel() - starts).repeat(lengths)
        return indices + np.arange(len(indices)), starts

    def list_entries(self) -> tuple[Int[Array, "e"], Int[Array, "e"], Float[Array, "e"]]:
        """The non-zero entries as (row, column, value), sorted by row, with the leading axes flattened."""
        indices, rows = self._locate_entries()[0], np.arange(self.lengths.size).repeat(self.lengths.ravel())
        is_nonzero = self.values[indices] != 0
        indices = indices[is_nonzero]
        return rows[is_nonzero], self.columns[indices], self.values[indices]

    @cached_property
    def _deduplicated(self) -> tuple[SparseArray, Int[Array, "rows"]] | None:
        """The distinct rows and the index of each row among them, if repeats more than double the entry count."""
        if self.lengths.sum() <= 2 * (len(self.values) + self.lengths.size):
            return None
        offsets, first, inverse = np.unique(self.offsets.ravel(), return_index=True, return_inverse=True)
        return replace(self, offsets=offsets, lengths=self.lengths.ravel()[first]), inverse

    def deduplicate_rows(self) -> tuple[SparseArray, Int[Array, "rows"]]:
        """A matrix whose entry count is linear in the buffers and rows, and the flat index in it of each row."""
        return self._deduplicated or (self, np.arange(self.lengths.size))

    def reduce_rows(self, operation: np.ufunc) -> Float[Array, "*n"]:
        """Reduce the stored values of each row, as with `np.add` or `np.maximum`."""
        distinct, inverse = self.deduplicate_rows()
        indices, starts = distinct._locate_entries()
        return operation.reduceat(self.values[indices], starts)[inverse].reshape(self.offsets.shape)

    def normalize_rows(self) -> SparseArray:
        """Scale each row to sum to 1. Rows of zeros stay zero."""
        distinct, values = self.deduplicate_rows()[0], np.zeros_like(self.values)
        indices, sums = distinct._locate_entries()[0], distinct.reduce_rows(np.add).ravel()
        values[indices] = self.values[indices] / np.maximum(sums, 1e-30).repeat(distinct.lengths.ravel())
        return replace(self, values=values)

    def draw_columns(
        self, rng: np.random.Generator, column_weights: Float[Array, "size"] | None = None
    ) -> Int[Array, "rows"]:
        """One column of each row, with probability proportional to its value times its `column_weights`."""
        distinct, inverse = self.deduplicate_rows()
        indices, starts = distinct._locate_entries()
        columns, weights = self.columns[indices], self.values[indices].astype(np.float64)
        cumulative = np.append(0, (weights if column_weights is None else weights * column_weights[columns]).cumsum())
        first, stop = starts[inverse], starts[inverse] + self.lengths.ravel()
        thresholds = cumulative[first] + rng.random(len(first)) * (cumulative[stop] - cumulative[first])
        return columns[np.minimum(np.searchsorted(cumulative, thresholds, "right"), stop) - 1]

    def __matmul__(self, other: Float[Array, "size C"]) -> Float[Array, "*n C"]:
        if self.max_length == 1:
            return self.values[self.offsets][..., None] * other.take(self.columns[self.offsets], 0)
        if self.offsets.size * self.max_length < GATHER_LIMIT:
            indices, starts = self._locate_entries()
            result = np.add.reduceat(self.values[indices][:, None] * other.take(self.columns[indices], 0), starts)
        elif self._deduplicated:
            result = (self._deduplicated[0].csr @ other)[self._deduplicated[1]]
        else:
            result = self.csr @ other
        return result.reshape(*self.offsets.shape, other.shape[1])

    @cached_property
    def csr(self) -> Any:
        """As a SciPy matrix, with the leading axes flattened. Repeated rows are copied."""
        from scipy.sparse import csr_array

        indices, starts = self._locate_entries()
        buffers = self.values[indices], self.columns[indices], np.append(starts, len(indices))
        matrix = csr_array(buffers, shape=(len(starts), self.size))
        matrix.eliminate_zeros()
        return matrix


Matrix = Array | SparseArray


def to_matrix(array: Matrix) -> Any:
    """A 2-d NumPy or SciPy array, for the operations that the two share."""
    return array.csr if isinstance(array, SparseArray) else array.reshape(-1, array.shape[-1])


def to_dense(array: Matrix) -> Array:
    return array.csr.toarray().reshape(array.shape) if isinstance(array, SparseArray) else array


def multiply_matrix(array: Matrix, other: Float[Array, "d C"]) -> Float[Array, "*n C"]:
    """`array @ other` as one matrix product, which NumPy does not do for a stack of matrices."""
    if isinstance(array, SparseArray):
        return array @ other
    return (to_matrix(array) @ other).reshape(*array.shape[:-1], other.shape[1])


def flatten_distinct(array: Matrix) -> tuple[Any, Int[Array, "rows"]]:
    """`to_matrix(array)` as (matrix, row indices into it), without copies of repeated sparse rows."""
    if isinstance(array, SparseArray):
        distinct, inverse = array.deduplicate_rows()
        return distinct.csr, inverse
    return to_matrix(array), np.arange(math.prod(array.shape[:-1]))


def has_negative(array: Matrix) -> bool:
    return bool(((array.reduce_rows(np.minimum) if isinstance(array, SparseArray) else array) < 0).any())


def argmax_rows(array: Matrix) -> Int[Array, "n"]:
    """The column of each row's largest entry."""
    if not isinstance(array, SparseArray):
        return array.argmax(1)
    if array.max_length == 1:
        return array.columns[array.offsets]
    distinct, inverse = array.deduplicate_rows()
    indices, starts = distinct._locate_entries()
    maxima = np.flatnonzero(array.values[indices] == distinct.reduce_rows(np.maximum).repeat(distinct.lengths))
    return array.columns[indices[maxima[np.searchsorted(maxima, starts)]]][inverse]
