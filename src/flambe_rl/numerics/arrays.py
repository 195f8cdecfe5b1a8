"""The array routines that every layer needs."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from flambe_rl.array_types import Array, Float, Int, Num

BLOCK_SIZE = 2**21  # elements of a temporary array: a few MiB, and enough to amortize the cost of a NumPy call


def iterate_blocks(count: int, item_size: int) -> Iterator[slice]:
    """Slices that cover `count` items of `item_size` elements each, in blocks of about `BLOCK_SIZE` elements."""
    stride = max(BLOCK_SIZE // max(item_size, 1), 1)
    return (slice(start, start + stride) for start in range(0, max(count, 1), stride))


def choose_padded_size(row_count: int, row_size: int, max_rows: int) -> int:
    """A power of two, or `max_rows` if that is less, to which to pad `row_count` rows of `row_size` elements.

    Narrow rows always get `max_rows`, so that compiled code sees one shape. Wide rows are at most doubled.
    """
    return min(1 << (max(row_count, BLOCK_SIZE // row_size, 1) - 1).bit_length(), max_rows)


def softmax(logits: Float[Array, "n k"]) -> Float[Array, "n k"]:
    # NumPy reduces a leading axis many times faster than a short last one. The lower bound keeps denormal numbers,
    # which are very slow to multiply, out of all later products.
    logits = np.ascontiguousarray(logits.T)
    weights = np.exp(np.maximum(logits - logits.max(0), -30))
    return (weights / weights.sum(0)).T


def normalize_rows(weights: Float[Array, "*n k"]) -> Float[Array, "*n k"]:
    """Scale the last axis to sum to 1. Rows of zeros stay zero."""
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-30)


def encode_one_hot(labels: Int[Array, "n"], size: int) -> Float[Array, "n size"]:
    return (labels[:, None] == np.arange(size)).astype(np.float32)


def sample_categorical(weights: Float[Array, "n k"], rng: np.random.Generator) -> Int[Array, "n"]:
    """One index from each row, with probability proportional to its weight."""
    cumulative = weights.cumsum(-1, dtype=np.float64)
    return (cumulative > rng.random((len(weights), 1)) * cumulative[:, -1:]).argmax(-1)


def sample_stratified(size: int, n: int, rng: np.random.Generator) -> Int[Array, "n"]:
    """Indices below `size`. Each is uniform, and together they are as balanced as n allows."""
    return (rng.permutation(n) * size + rng.integers(size)) // max(n, 1)


def label_groups(*columns: Int[Array, "n"]) -> Int[Array, "n"]:
    """A consecutive label for each distinct row of the given non-negative columns."""
    key = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        key = np.unique(key * (int(column.max(initial=0)) + 1) + column, return_inverse=True)[1]
    return key


def count_group_members(*columns: Int[Array, "n"]) -> Int[Array, "n"]:
    """For each row, how many rows agree with it in all the given columns, itself included."""
    labels = label_groups(*columns)
    return np.bincount(labels)[labels]


def rank_within_groups(groups: Int[Array, "n"]) -> Int[Array, "n"]:
    """For each row, how many earlier rows are in its group."""
    order = np.argsort(groups, kind="stable")
    rank = np.empty(len(groups), int)
    rank[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return rank


def center_rows(x: Num[Array, "n D"]) -> tuple[Float[Array, "n D"], Float[Array, "D"]]:
    """x minus its mean as float32, and that mean, which keeps the precision of x."""
    center = x.mean(0, dtype=np.float64).astype(np.promote_types(x.dtype, np.float32))
    return (x - center).astype(np.float32, copy=False), center
