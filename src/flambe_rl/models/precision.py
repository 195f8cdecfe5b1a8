"""Tests of whether the difference between two observations can be a loss of precision."""

from __future__ import annotations

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Int, Num

SEPARATION = 16  # a rounding error is at most 1/16 of the distance to another state
MIN_DECIMALS = 4  # fewer decimals are too common among exact values to indicate rounding
DRIFT_ULPS = 64  # the error that accumulates in an env's float arithmetic over an episode
STRICT_DRIFT_ULPS = 4  # the same in a coordinate that has no larger variation to compare with
MAX_DRIFT = 1e-3  # in absolute terms, because large exact values such as timestamps can be a few ulps apart
EPSILON_32, EPSILON_64 = float(np.finfo(np.float32).eps), float(np.finfo(np.float64).eps)
MIN_CHANGED_VALUES = 32  # JPEG transforms blocks of 8x8 pixels, so its error is never confined to a few
MAX_AMPLITUDE = 64  # of a compression error, in levels out of 255; an object that moves has more contrast
MIN_ERROR_FRACTION = 0.02  # of a compression error's values that are positive, negative, and at most SMALL_ERROR
SMALL_ERROR = 2  # levels


def is_rounding_error(
    first: Float[Array, "n"], second: Float[Array, "n"], extent: Float[Array, "n"], magnitude: Float[Array, "n"]
) -> Bool[Array, "n"]:
    """Whether each pair of float64 values can be one number after a float32 cast, decimal rounding or float drift.

    `extent` and `magnitude` are the range and the largest absolute value of each pair's coordinate over all states.
    """
    error, size = np.abs(first - second), np.maximum(np.abs(first), np.abs(second))
    # Where the error is all the variation of a coordinate, a round value such as 1.0 beside 1.00001 is taken as exact.
    is_strict = error * SEPARATION > extent
    is_rounded, is_single = np.zeros(len(error), bool), np.ones(len(error), bool)
    with np.errstate(all="ignore"):
        decimals = _infer_decimals(error - np.minimum(EPSILON_32 * size, error / 2))  # a cast can move a tie
        for value, other in ((first, second), (second, first)):
            single = value.astype(np.float32).astype(np.float64)
            is_single &= value == single
            tolerance = np.abs(value) * np.where(value == single, EPSILON_32 / 2, 2 * EPSILON_64)
            is_decimal = (decimals >= MIN_DECIMALS) & (np.abs(value - _round(value, decimals)) <= tolerance)
            # A float32 value may have been rounded to decimals in turn.
            cast_decimals = _infer_decimals(np.abs(value - single))
            is_cast = (value == single) | (
                (cast_decimals >= MIN_DECIMALS) & (np.abs(value - _round(value, cast_decimals)) <= tolerance)
            )
            is_cast &= np.abs(single - other) <= EPSILON_32 * size
            is_round = np.abs(value - _round(value, np.maximum(decimals - 3, 2))) <= 2 * EPSILON_64 * np.abs(value)
            is_informative = ~is_round & (error * SEPARATION < size)
            # Two integers are distinct, unless one is large enough to be the float32 cast of the other.
            is_exact = (value % 1 == 0) & (other % 1 == 0) & ((error == 1) | (value != other.astype(np.float32)))
            is_rounded |= (is_decimal | is_cast) & (is_informative | ~is_strict) & ~is_exact
    # Cancellation leaves an error relative to the operands, which may be larger than the result.
    operand = np.maximum(size, np.minimum(magnitude, 1))
    ulp = np.where(is_single, EPSILON_32, EPSILON_64) * operand
    is_drift = (error <= ulp * np.where(is_strict, STRICT_DRIFT_ULPS, DRIFT_ULPS)) & (error < MAX_DRIFT)
    return is_rounded | is_drift


def _infer_decimals(error: Float[Array, "n"]) -> Float[Array, "n"]:
    """The largest number of decimals at which rounding can cause the given error."""
    return np.floor(-np.log10(2 * error))


def _round(values: Float[Array, "n"], decimals: Float[Array, "n"]) -> Float[Array, "n"]:
    return np.rint(values * 10**decimals) / 10**decimals


def is_compression_error(first: Num[Array, "n D"], second: Num[Array, "n D"]) -> Bool[Array, "n"]:
    """Whether each pair of uint8 frames differs as lossy compression makes them: in many small errors of both signs."""
    error = first.astype(np.int16) - second
    size = np.abs(error)
    changed_count: Int[Array, "n"] = np.count_nonzero(error, axis=1)
    positive_count = np.count_nonzero(error > 0, axis=1)
    small_count = changed_count - np.count_nonzero(size > SMALL_ERROR, axis=1)
    min_count = np.minimum.reduce([positive_count, changed_count - positive_count, small_count])
    return (
        (changed_count >= MIN_CHANGED_VALUES)
        & (min_count >= MIN_ERROR_FRACTION * changed_count)
        & (np.einsum("nd,nd->n", size, size, dtype=np.int64) <= MAX_AMPLITUDE * size.sum(1))
    )
