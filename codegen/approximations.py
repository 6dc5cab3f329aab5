"""Transcendental functions from multiplies and adds, for targets that have no row for them.

The polynomials are minimax fits over the stated ranges, lowest power first. docs/numerics.md has the errors.
"""

import math
from collections.abc import Sequence

from dynfuse.codegen.storage import assembled
from dynfuse.codegen.values import Value, arithmetic, as_bits, as_float, clip, convert, multiply_add, where

_EXPM1 = (0.5, 0.16666577, 0.0416664649, 0.00836318153, 0.0013933651)  # (expm1(r) - r) / r**2, for |r| <= ln(2) / 2
_ENTRIES = 8  # in a table of powers of two; sixteen would shorten no series, and some of them round badly
_SHORT_EXPM1 = (0.50006471, 0.16668231)  # as _EXPM1, for |r| <= ln(2) / 2 / _ENTRIES
_ERFC = (  # erfc(x) * exp(x**2) / t with t = 1 / (1 + x / 2), for 0 <= x <= 10.2
    *(0.282087574, 0.282348939, 0.243345033, 0.20152379, -0.0233705731),
    *(0.272607628, -0.481799203, 0.281673759, -0.058416981),
)
_ERF = (1.12837916, -0.376126038, 0.112831428, -0.0268221087, 0.00508744003, -0.000654959745)  # erf(x) / x, in x**2
# log(erfc(x)) / x, for 0.8 <= x <= 4
_LOG_ERFC = (-1.12853202, -0.635658183, -0.105341511, 0.022941281, -0.00323102131, 0.000215940433)
_LN2_HIGH = 0.693359375  # short, so that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_POWERS = -127 * math.log(2), 128 * math.log(2)
_LOGISTIC = "logistic"
_WHOLE = 1.5 * 2**23  # adding this rounds to an integer, which the sum's low bits then hold


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = multiply_add(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = multiply_add(total, x, coefficient)
    return total


def _reduced(x: Value) -> tuple[Value, Value]:
    """(n + _WHOLE, r) with x = n * ln(2) + r."""
    shifted = multiply_add(x, 1 / math.log(2), _WHOLE)
    n = shifted - _WHOLE
    return shifted, multiply_add(n, -_LN2_LOW, multiply_add(n, -_LN2_HIGH, x))


def _times_power_of_two(x: Value, shifted: Value) -> Value:
    if x.builder.has("scale_by_power", x):
        return x.builder.op("scale_by_power", x, shifted - _WHOLE)
    n = as_bits(shifted) << 23 >> 23  # in two factors, since 2**n alone may be out of range
    return x * as_float((n >> 1) + 127 << 23) * as_float(n - (n >> 1) + 127 << 23)


def _exp_of(shifted: Value, r: Value) -> Value:
    return _times_power_of_two(_polynomial(r, (1.0, 1.0, *_EXPM1)), shifted)


def exp(x: Value) -> Value:
    return _exp_of(*_reduced(clip(x, -104.0, 89.0)))


def _exp_factors(x: Value, sign: int) -> tuple[Value, Value]:
    """Two factors of exp(sign * x), for a power within _POWERS. At those ends the second is zero and infinite.

    This is cheaper than `exp`, whose results must reach the very ends of the float range. Where one register can
    hold a table of 2 ** (n / _ENTRIES), the series has less to do, and is half as long.
    """
    entries = _ENTRIES if x.lanes >= _ENTRIES and x.builder.has("permute", x) else 1
    whole, place = _WHOLE / entries + 127, 24 - entries.bit_length()
    shifted = multiply_add(x, sign / math.log(2), whole)
    n = shifted - whole
    r = multiply_add(n, -sign * _LN2_LOW, multiply_add(n, -sign * _LN2_HIGH, x))
    series = [c * sign**power for power, c in enumerate((1.0, 1.0, *(_SHORT_EXPM1 if entries > 1 else _EXPM1)))]
    bits = as_bits(shifted) << place
    if entries > 1:  # the shift leaves a straight line between powers of two, and the table bends it
        bends = (round(2 ** (23 + at / entries)) - 2**23 - (at << place) for at in range(entries))
        table = assembled([x.builder.literal(bend, "int32") for bend in bends] * (x.lanes // entries), x.lanes)
        bits += x.builder.op("permute", table, as_bits(shifted))
    return _polynomial(r, series), as_float(bits)


def exp_of_negative(x: Value) -> Value:
    if x.builder.has("exp", x):
        return x.builder.op("exp", x)
    return arithmetic("mul", *_exp_factors(clip(x, _POWERS[0], None), 1))


def sigmoid(x: Value) -> Value:
    if x.builder.has("exp", x):
        return (1.0 / (1.0 + x.builder.op("exp", -x))).named(_LOGISTIC)
    return (1.0 / multiply_add(*_exp_factors(clip(x, -_POWERS[1], -_POWERS[0]), -1), 1.0)).named(_LOGISTIC)


def gated_by_division(x: Value) -> Value:
    """y * sigmoid(z) -> y / (1 + exp(-z)), which saves a multiply and its rounding. Other values stay as they are."""
    if x.op == "mul" and x.lanes > 1 and not x.builder.isa.is_opencl:
        for y, gate in (x.inputs, x.inputs[::-1]):
            if gate.op == "divide" and gate.label == _LOGISTIC:
                return y / gate.inputs[1]
    return x


def expm1(x: Value) -> Value:
    shifted, r = _reduced(clip(x, -104.0, 89.0))
    small = multiply_add(r * r, _polynomial(r, _EXPM1), r)
    return where(shifted == _WHOLE, small, _times_power_of_two(small + 1.0, shifted) - 1.0)


def _split_log(x: Value) -> tuple[Value, Value]:
    """(e, log(m)) for x = m * 2**e with m near 1, where log(m) = 2 atanh((m - 1) / (m + 1))."""
    exponent = as_bits(x) - 0x3F3504F3 >> 23  # the bits of sqrt(1/2)
    m, e = as_float(as_bits(x) - (exponent << 23)), convert(exponent, "float32")
    s = (m - 1.0) / (m + 1.0)
    return e, s * _polynomial(s * s, [2 / (2 * n + 1) for n in range(5)])


def log(x: Value) -> Value:
    e, series = _split_log(x)
    finite = multiply_add(e, _LN2_HIGH, multiply_add(e, _LN2_LOW, series))
    return where(x > 0.0, where(x == math.inf, x, finite), where(x == 0.0, -math.inf, math.nan))


def power(x: Value, y: Value) -> Value:
    """2 ** (y * e + y * log2(m)), with the first product taken in two exact parts. Special values are as in C."""
    size, bounded = abs(x), clip(y, -(2.0**32), 2.0**32)
    e, series = _split_log(size)
    coarse = as_float(as_bits(bounded) & -256)
    whole, rest = coarse * e, multiply_add(bounded - coarse, e, bounded * series * (1 / math.log(2)))
    shifted = clip(whole + rest, -152.0, 130.0) + _WHOLE
    result = _exp_of(shifted, clip(whole - (shifted - _WHOLE) + rest, -1.0, 1.0) * math.log(2))
    is_extreme = (size == 0.0) | (size == math.inf)
    result = where(is_extreme, where((size == 0.0) ^ (y < 0.0), 0.0, math.inf), result)
    is_whole, half = _floor(y) == y, y * 0.5
    result = where(is_whole & (_floor(half) != half), _with_sign_of(result, x), result)
    result = where((x != x) | (y != y) | (x < 0.0) & (x > -math.inf) & ~is_whole, math.nan, result)
    return where((x == 1.0) | (y == 0.0), 1.0, result)


def _floor(x: Value) -> Value:
    return x.builder.op("floor", x)


def log1p(x: Value) -> Value:
    u = x + 1.0  # the quotient below undoes this sum's rounding
    return where((u == 1.0) | (x == math.inf), x, log(u) * (x / (u - 1.0)))


def _with_sign_of(size: Value, x: Value) -> Value:
    return as_float(as_bits(abs(size)) | as_bits(x) & -(2**31))


def tanh(x: Value) -> Value:
    power = clip(abs(x), None, 20.0) * -2.0
    shifted, r = _reduced(power)
    scale = as_float(as_bits(shifted) + 127 << 23)
    e = multiply_add(multiply_add(r * r, _polynomial(r, _EXPM1), r), scale, scale - 1.0)  # expm1(power)
    return _with_sign_of(e / (e + 2.0), x)


def _positive_erfc(x: Value) -> Value:
    x = clip(x, None, 10.2)
    t = 1.0 / multiply_add(x, 0.5, 1.0)
    return t * _polynomial(t, _ERFC) * exp_of_negative(-(x * x))


def erfc(x: Value) -> Value:
    tail = _positive_erfc(abs(x))
    return where(x < 0.0, 2.0 - tail, tail)


def erf(x: Value) -> Value:
    size = clip(abs(x), None, 4.0)
    tail = arithmetic("mul", *_exp_factors(size * _polynomial(size, _LOG_ERFC), 1))
    return where(size < 0.8, x * _polynomial(x * x, _ERF), _with_sign_of(1.0 - tail, x))
