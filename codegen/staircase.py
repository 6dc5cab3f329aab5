"""Finds float32 lines whose floor equals a fixed-point scaling at every input.

Clipped to 8 bits, a scaling is a staircase of at most 255 steps. It and the line both only rise, so they agree
everywhere if they agree on both sides of each step. The line then takes half the instructions.
"""

import functools
from typing import NamedTuple

import numpy as np

from dynfuse.ir.maths import NumpyMaths
from dynfuse.ir.types import Array

LONGEST_SHIFT = 22  # with at most 512 levels, the steps' places then fit in 64 bits
INNER_ERROR = 2.0**-24  # of a float32 below 1, with room for this file's own float64 arithmetic


class Lines(NamedTuple):
    """floor(x * slope + float32(x * slope_rest + intercept)), where x has been rounded to float32."""

    slope: Array
    slope_rest: Array | None
    intercept: Array
    negative_intercept: Array | None  # for x < 0, where double rounding's ties go the other way


def fit(
    multiplier: Array, shift: Array, rounding: str, bounds: tuple[int, int], least: Array, most: Array
) -> Lines | None:
    """For inputs from `least` to `most`. Each array has one value, or one for each channel."""
    if multiplier.size == shift.size == 1:
        least, most = np.asarray(least.min()), np.asarray(most.max())
    arrays = (np.asarray(array, np.int64).tobytes() for array in (multiplier, shift, least, most))
    return _fit(rounding, bounds, *arrays)


@functools.lru_cache(64)
def _fit(rounding: str, bounds: tuple[int, int], *arrays: bytes) -> Lines | None:
    multiplier, shift, least, most = np.broadcast_arrays(*(np.frombuffer(array, np.int64) for array in arrays))
    if max(map(abs, bounds)) >= 512 or bounds[0] == bounds[1]:
        return None
    lowest, highest = (NumpyMaths().scale_fixed(x, multiplier, shift, rounding, bounds) for x in (least, most))
    flat = lowest == highest  # as in a dead channel, whatever its scale
    multiplier, shift = np.where(flat, 2**30, multiplier), np.where(flat, 1, shift)
    if multiplier.min() <= 0 or shift.min() < 0 or shift.max() > LONGEST_SHIFT:
        return None
    exact = np.where(flat, 0, np.ldexp(multiplier.astype(np.float64), -31 - shift))
    if (np.maximum(-least, most) * exact).max() >= 2**30 - 2**10:
        return None
    levels = np.arange(bounds[0] + 1, bounds[1] + 1)[:, None]
    steps = _steps(levels, multiplier, shift, rounding)

    def intercept(slope: Array, error: float, low: Array, high: Array) -> Array | None:
        """The middle of those that work from `low` to `high`."""
        on, before = (x.astype(np.float32) * slope for x in (np.maximum(steps, low), np.minimum(steps - 1, high)))
        floor = np.where((steps <= high) & (low <= high), levels - on, 0.1).max(axis=0, initial=0.1) + error
        ceiling = np.where((steps > low) & (low <= high), levels - before, 0.9).min(axis=0, initial=0.9) - error
        middle = ((floor + ceiling) / 2).astype(np.float32)
        works = (flat | ((floor <= middle) & (middle < ceiling))).all()
        return np.where(flat, lowest + 0.5, middle).astype(np.float32) if works else None

    nearest = exact.astype(np.float32)
    below = np.where(nearest > exact, np.nextafter(nearest, np.float32(0)), nearest)
    options: list[tuple[Array, Array | None]] = [(below, (exact - below).astype(np.float32))]
    if exact.size == 1:  # among many channels there is always one that needs both parts
        options[:0] = [((nearest.view(np.int32) + ulps).view(np.float32), None) for ulps in (0, 1, -1) if not flat[0]]
    for slope, rest in options:
        whole = slope.astype(np.float64) + (0 if rest is None else rest)
        error = 2.0**-40 if rest is None else INNER_ERROR
        positive, negative = intercept(whole, error, least, most), None
        if positive is None and bounds[0] < 0:
            negative = intercept(whole, error, least, np.minimum(most, -1))
            positive = None if negative is None else intercept(whole, error, np.maximum(least, 0), most)
        if positive is not None:
            parts = (None if part is None else part.squeeze() for part in (slope, rest, positive, negative))
            return Lines(*parts)  # type: ignore[arg-type]
    return None


def _steps(levels: Array, multiplier: Array, shift: Array, rounding: str) -> Array:
    """For each level and channel, the least input that reaches that level."""
    if rounding == "single":
        product = (2 * levels - 1) << (30 + shift)
    else:
        high = (levels << shift) - (1 << shift >> 1) + ((levels <= 0) & (shift > 0))
        product = (2 * high - 1) << 30
    return np.asarray(-(-product // multiplier))
