"""Validation of the arguments and probability tables that users pass."""

from __future__ import annotations

from numbers import Real
from typing import Any

import numpy as np

from flambe_rl.array_types import Array


def validate_integer(name: str, value: Any, minimum: int, maximum: float = float("inf")) -> int:
    """`value` as an int, if it is an integer in range; 5e4 counts as one."""
    if type(value) is int or (isinstance(value, Real) and not isinstance(value, bool) and float(value).is_integer()):
        number = int(value)  # type: ignore[arg-type]
        if minimum <= number <= maximum:
            return number
    allowed_range = f"of at least {minimum}" if maximum == float("inf") else f"from {minimum} to {maximum:,}"
    raise ValueError(f"{name} must be a whole number {allowed_range}, but is {value!r}")


def validate_positive(name: str, value: Any) -> float:
    if not (isinstance(value, Real) and 0 < float(value) < float("inf")):
        raise ValueError(f"{name} must be a positive number, but is {value!r}")
    return float(value)


def validate_instance(value: Any, expected_type: type) -> Any:
    if not isinstance(value, expected_type):
        raise TypeError(f"expected an instance of {expected_type.__name__}, but got {value!r}")
    return value


PROBABILITY_TOLERANCE = 1e-5  # enough for tables that were computed in float32


def validate_array(name: str, values: Any, *shapes: str) -> Array:
    """`values` as a finite float64 array whose axes match one of `shapes`, such as "S K d"."""
    try:
        array = np.array(values, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from None
    if array.ndim not in [len(shape.split()) for shape in shapes] or not array.size:
        expected = " or ".join(f"({', '.join(shape.split())})" for shape in shapes)
        raise ValueError(f"{name} must have shape {expected}, but has shape {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name}{_find_first_index(~np.isfinite(array))} is {array[~np.isfinite(array)][0]}")
    return array


def find_distribution_error(name: str, table: Array) -> str | None:
    """A message if the last axis of `table` is not a probability distribution, else None."""
    if (is_negative := table < -PROBABILITY_TOLERANCE).any():
        return f"{name}{_find_first_index(is_negative)} is {table[is_negative][0]:.6g}, a negative probability"
    total = table.sum(-1)
    if (is_unnormalized := np.abs(total - 1) > PROBABILITY_TOLERANCE).any():
        return (
            f"{name}{_find_first_index(is_unnormalized) or ''} sums to {total[is_unnormalized].ravel()[0]:.6g}, not 1"
        )
    return None


def _find_first_index(mask: Array) -> list[int]:
    return np.argwhere(mask)[0].tolist()
