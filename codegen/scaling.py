"""Fixed-point scaling, `x * multiplier / 2**(31 + shift)`, in the fewest operations that the values allow."""

from collections.abc import Callable

import numpy as np

from dynfuse.codegen import staircase
from dynfuse.codegen.values import Value, alike, convert, extreme, multiply_add, where
from dynfuse.ir.kernel import Kind
from dynfuse.ir.types import Array

Constant = Callable[[Array, str], Value]
Bounds = tuple[int, int] | None
LEAST, MOST = -(2**31), 2**31 - 1


def scaled(constant: Constant, x: Value, multiplier: Array, shift: Array, rounding: str, bounds: Bounds) -> Value:
    """Right wherever the result is within `bounds`, and on the right side of them elsewhere."""
    multiplier, shift = np.asarray(multiplier, np.int64), np.asarray(shift, np.int64)
    if (multiplier == 2**30).all() and (shift == -1).all() and max(map(abs, x.limits)) < 2**30:  # times one
        return x
    if bounds and x.builder.has("floor_of_fma", x):
        reach = x.reach or (np.asarray(x.limits[0]), np.asarray(x.limits[1]))
        if lines := staircase.fit(multiplier, shift, rounding, bounds, *reach):
            return _along_lines(constant, x, lines)
    is_one_sum = rounding == "single" or (bounds and bounds[0] >= 0)  # with no negative tie that matters
    if x.builder.has("high_word", x) and is_one_sum and shift.min() >= 2 and multiplier.min() >= 0:
        return _in_one_sum(constant, x, multiplier, shift, rounding)
    if shift.min() < 0:
        x = _shifted_left(constant, x, np.maximum(-shift, 0))
    right, factor = np.maximum(shift, 0), constant(multiplier, "multipliers")
    high = _high_product("high_product", x, factor, multiplier)
    if not right.any():
        return high
    if rounding == "single":
        down = _high_product("high_product_down", x, factor, multiplier)
        high = down if right.all() else where(constant(right, "shifts") == 0, high, down).within(*high.limits)
    elif high.limits[0] < 0 and not (bounds and bounds[0] >= 0):  # a negative tie goes down, away from zero
        sign = high >> 31 if right.all() else high >> 31 & constant(-np.sign(right), "shifted")
        high = (high + sign).within(max(high.limits[0] - 1, LEAST), high.limits[1])
    return _rounding_shift(constant, high, right).within(
        min(high.limits[0] >> 1 if right.all() else high.limits[0], 0), max(high.limits[1], 0)
    )


def _along_lines(constant: Constant, x: Value, lines: staircase.Lines) -> Value:
    real, intercept = convert(x, "float32"), constant(lines.intercept, "intercepts")
    if lines.negative_intercept is not None:
        intercept = where(x < 0, constant(lines.negative_intercept, "negative_intercepts"), intercept)
    if lines.slope_rest is not None:
        intercept = multiply_add(real, constant(lines.slope_rest, "slope_rests"), intercept)
    operands = alike(real, constant(lines.slope, "slopes"), intercept)
    return x.builder.op("floor_of_fma", *operands, kind=Kind("int32", x.lanes)).within(-(2**30), 2**30)


def _in_one_sum(constant: Constant, x: Value, multiplier: Array, shift: Array, rounding: str) -> Value:
    """Both roundings' halves are added to the 64-bit product. Past a shift of 31 every result is zero."""
    factor, bits = constant(np.where(shift > 31, 0, multiplier), "multipliers"), np.minimum(shift, 31)
    operands = alike(x, factor, constant(1 << bits - 2, "halves"))
    high = x.builder.op("high_word", *operands, n=0 if rounding == "single" else 2**30)
    return (high >> constant(bits - 1, "shifts")).within(-(2**30), 2**30)


def _shifted_left(constant: Constant, x: Value, bits: Array) -> Value:
    count, longest = constant(bits, "left_shifts"), int(bits.max())
    low, high = min(x.limits[0], 0) << longest, max(x.limits[1], 0) << longest
    if low >= LEAST and high <= MOST:
        return (x << count).within(low, high)
    floored = extreme("maximum", x, constant(LEAST >> bits, "least"))
    return where(x > constant(MOST >> bits, "most"), MOST, floored << count).within(LEAST, MOST)


def _high_product(op: str, x: Value, factor: Value, multiplier: Array) -> Value:
    high = x.builder.op(op, *alike(x, factor))
    if multiplier.min() == LEAST:  # the one product that overflows
        high = where(high == LEAST, MOST, high)
    ends = [end * int(m) >> 31 for end in x.limits for m in (multiplier.min(), multiplier.max())]
    return high.within(min(ends), min(max(ends) + 1, MOST))


def _rounding_shift(constant: Constant, x: Value, bits: Array) -> Value:
    """To the nearest, with ties up."""
    if x.builder.has("shift_rounding", x):
        return x.builder.op("shift_rounding", *alike(x, constant(-np.minimum(bits, 33), "shifts")))
    short = np.minimum(bits, 31)
    halves = 1 << short >> 1
    if max(-x.limits[0], x.limits[1]) + int(halves.max()) < MOST:
        return x + constant(halves, "halves") >> constant(short, "shifts")
    last_out = x >> constant(np.clip(bits - 1, 0, 31), "half_shifts") & constant(np.sign(bits), "rounded")
    return (x >> constant(short, "shifts")) + last_out
