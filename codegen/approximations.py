"""Transcendental functions from multiplies and adds, for targets that have no row for them.

The polynomials are minimax fits over the stated ranges, lowest power first. docs/numerics.md has the errors.
"""

import math
from collections.abc import Sequence

from dynfuse.codegen.values import Value, as_bits, as_float, clip, convert, multiply_add, where

_EXPM1 = (0.5, 0.16666577, 0.0416664649, 0.00836318153, 0.0013933651)  # (expm1(r) - r) / r**2, for |r| <= ln(2) / 2
_ERFC = (  # erfc(x) * exp(x**2) / t with t = 1 / (1 + x / 2), for 0 <= x <= 10.2
    *(0.282087574, 0.282348939, 0.243345033, 0.20152379, -0.0233705731),
    *(0.272607628, -0.481799203, 0.281673759, -0.058416981),
)
_ERF = tuple(2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(8))
_LN2_HIGH = 0.693359375  # short, so that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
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


def exp(x: Value) -> Value:
    shifted, r = _reduced(clip(x, -104.0, 89.0))
    return _times_power_of_two(_polynomial(r, (1.0, 1.0, *_EXPM1)), shifted)


def expm1(x: Value) -> Value:
    shifted, r = _reduced(clip(x, -104.0, 89.0))
    small = multiply_add(r * r, _polynomial(r, _EXPM1), r)
    return where(shifted == _WHOLE, small, _times_power_of_two(small + 1.0, shifted) - 1.0)


def log(x: Value) -> Value:
    """x = m * 2**e with m near 1, and log(m) = 2 atanh((m - 1) / (m + 1))."""
    exponent = as_bits(x) - 0x3F3504F3 >> 23  # the bits of sqrt(1/2)
    m, e = as_float(as_bits(x) - (exponent << 23)), convert(exponent, "float32")
    s = (m - 1.0) / (m + 1.0)
    series = s * _polynomial(s * s, [2 / (2 * n + 1) for n in range(5)])
    finite = multiply_add(e, _LN2_HIGH, multiply_add(e, _LN2_LOW, series))
    return where(x > 0.0, where(x == math.inf, x, finite), where(x == 0.0, -math.inf, math.nan))


def log1p(x: Value) -> Value:
    u = x + 1.0  # the quotient below undoes this sum's rounding
    return where((u == 1.0) | (x == math.inf), x, log(u) * (x / (u - 1.0)))


def _with_sign_of(size: Value, x: Value) -> Value:
    return as_float(as_bits(abs(size)) | as_bits(x) & -(2**31))


def tanh(x: Value) -> Value:
    e = expm1(abs(x) * -2.0)
    return _with_sign_of(e / (e + 2.0), x)


def _positive_erfc(x: Value) -> Value:
    x = clip(x, None, 10.2)
    t = 1.0 / multiply_add(x, 0.5, 1.0)
    return t * _polynomial(t, _ERFC) * exp(-(x * x))


def erfc(x: Value) -> Value:
    tail = _positive_erfc(abs(x))
    return where(x < 0.0, 2.0 - tail, tail)


def erf(x: Value) -> Value:
    return where(abs(x) < 0.7, x * _polynomial(x * x, _ERF), _with_sign_of(1.0 - _positive_erfc(abs(x)), x))
