"""Conversion of the values that users and envs supply to arrays of a declared shape and dtype, without loss."""

from __future__ import annotations

import math
from collections.abc import Sequence
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np

from flambe_rl.array_types import Array, Bool, Num

FLOAT64_INTEGER_LIMIT = 2**53  # float64 represents every integer up to this magnitude
NUMERIC_KINDS = "biuf"  # the `dtype.kind` of bool, signed, unsigned and floating-point arrays


def describe_row(row: int, row_count: int) -> str:
    """The suffix of an error message about one row of a batch."""
    return f" (row {row} of the batch)" if row_count > 1 else ""


def check_entries(is_valid: Bool[Array, "n *shape"], array: Array, name: str, requirement: str) -> None:
    """Raise a ValueError with the index and the value of the first entry of `array` where `is_valid` is false."""
    if np.count_nonzero(is_valid) < is_valid.size:  # several times faster than `all` for one observation
        row, *index = np.argwhere(~is_valid)[0].tolist()
        value = array[row, *index]
        text = repr(str(value)) if isinstance(value, str) else str(value)
        raise ValueError(f"{name}{index or ''} is {text}, but {requirement}{describe_row(row, len(array))}")


def build_array(batch: Any, shape: tuple[int, ...], name: str) -> Array:
    """`batch` as an array of shape (n, *shape), with dtype object if no numeric dtype represents all its values.

    A scalar and a vector of length 1 are interchangeable. Raises ValueError for other shapes and for masked entries.
    """
    if isinstance(batch, (list, tuple)):
        array = _stack_rows(batch, shape, name)
    else:
        array = np.asanyarray(batch)
        if array.ndim == 0:
            raise ValueError(f"{name} must be a batch with a leading axis, but is {batch!r}")
        if array.dtype.kind == "O":
            array = _stack_rows(array.tolist(), shape, name)
    if array.shape[1:] != shape:
        if len(array) and {array.shape[1:], shape} != {(), (1,)}:
            raise ValueError(f"each {name} must have shape {shape}, but got {array.shape[1:]}")
        array = array.reshape(len(array), *shape)
    if type(array) is not np.ndarray:
        check_entries(~np.ma.getmaskarray(array), np.asarray(array), name, "is masked")
        array = np.asarray(array)
    return array


def _stack_rows(rows: Sequence[Any], shape: tuple[int, ...], name: str) -> Array:
    try:
        array = np.array(rows)
    except ValueError:
        for index, row in enumerate(rows):
            if np.array(row, object).shape != shape or any(map(np.ndim, np.array(row, object).flat)):
                suffix = describe_row(index, len(rows))
                raise ValueError(f"{name} must have shape {shape}, but is {row!r:.200}{suffix}") from None
        raise
    row_types = set(map(type, rows))
    if np.ma.MaskedArray in row_types:
        return np.ma.stack(rows)
    if array.dtype.kind not in NUMERIC_KINDS:  # NumPy converts the numbers beside a string to strings
        return np.array(rows, object)
    # NumPy promotes a mixture of integers and floats, or of uint64 and int64, to float64.
    may_be_promoted = array.dtype == np.float64 and (len(rows) > 1 or np.ndarray not in row_types)
    if may_be_promoted and np.abs(array).max(initial=0) >= FLOAT64_INTEGER_LIMIT:
        return np.array(rows, object)
    return array


def cast_array(array: Array, dtype: np.dtype, name: str) -> Num[Array, "n *shape"]:
    """`array` in `dtype`. Raises ValueError for an entry that is not a finite real number, or that the cast changes.

    The one permitted change is the rounding to a narrower float dtype, within the limits of `_round_floats`.
    """
    if array.dtype != dtype:
        if array.dtype.kind not in NUMERIC_KINDS:
            array = _convert_objects(array, name)
        with np.errstate(all="ignore"):
            array = _round_floats(array, dtype, name) if dtype.kind == "f" else _cast_integers(array, dtype, name)
    elif dtype.kind == "f":
        check_entries(np.isfinite(array), array, name, "must be finite")
    return array


def _convert_objects(array: Array, name: str) -> Array:
    """An object array of Python ints and floats, which compare exactly with one another."""
    values = [value[()] if isinstance(value, np.ndarray) else value for value in array.flat]  # unwraps 0-d arrays
    is_number = np.array([isinstance(value, Real | np.bool_ | Decimal) for value in values], bool)
    check_entries(is_number.reshape(array.shape) & (array.dtype.kind == "O"), array, name, "must be a real number")
    numbers = [int(value) if isinstance(value, Integral) else float(value) for value in values]
    is_finite = np.array([abs(number) <= float(np.finfo(np.float64).max) for number in numbers], bool)
    check_entries(is_finite.reshape(array.shape), array, name, "must be finite")
    return np.array(numbers, object).reshape(array.shape)


def _cast_integers(array: Array, dtype: np.dtype, name: str) -> Array:
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    array = array.astype(np.uint8) if array.dtype.kind == "b" else array
    is_valid = (array >= low) & (array < high + 1)  # unlike `high`, the power of two `high + 1` is exact as a float
    if array.dtype.kind in "fO":
        is_valid &= array % 1 == 0
    check_entries(is_valid, array, name, f"must be an integer from {low} to {high} for dtype {dtype}")
    return array.astype(dtype)


def _round_floats(array: Array, dtype: np.dtype, name: str) -> Array:
    """Round to `dtype`, except at magnitudes where its spacing exceeds 1 and rounding would merge counters or clocks.

    There a value must be exact in `dtype`, or be the shortest decimal form of one that is, such as 1e30 in float32.
    Values with a fraction are measurements, and are rounded unless that merges half of those in `array`.
    """
    rounded = array.astype(dtype)
    integer_limit = math.ldexp(1, np.finfo(dtype).nmant + 1)
    is_valid = np.abs(rounded) < integer_limit
    if is_valid.all():
        return rounded
    check_entries(np.isfinite(rounded), array, name, f"must be finite in dtype {dtype}")
    is_large = ~is_valid
    values, results = array[is_large].astype(object), rounded[is_large]
    is_preserved = values == results.astype(object)
    if dtype.itemsize < np.dtype(np.float64).itemsize:
        is_preserved[~is_preserved] = values[~is_preserved] == results[~is_preserved].astype(str).astype(np.float64)
    is_fractional = (values % 1 != 0).any()
    if is_fractional and 2 * len(np.unique(results)) > len(np.unique(array[is_large])):
        return rounded
    is_valid[is_large] = is_preserved
    advice = "declare the space with dtype float64" if dtype != np.float64 else "split it into two entries"
    reason = f"{dtype} would merge it with other values, since it exceeds 2**{np.finfo(dtype).nmant + 1}"
    check_entries(is_valid, array, name, f"{reason}; subtract an offset, or {advice}")
    return rounded


def convert_batch(batch: Any, shape: tuple[int, ...], dtype: Any, name: str) -> Num[Array, "n *shape"]:
    """`batch` as an array of shape (n, *shape) and the given `dtype`. Raises ValueError, which names `name`."""
    return cast_array(build_array(batch, shape, name), np.dtype(dtype), name)
