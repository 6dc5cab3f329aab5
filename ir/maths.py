"""The operations that elementwise formulas are written in, and their meaning in NumPy.

A formula takes `m` and its operands. `m` is `NumpyMaths` in the reference and a kernel builder in the generator.
Operands are float32, int32 or int64, and have Python's arithmetic, shift, bitwise and comparison operators.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from dynfuse.ir.types import Array

Operand = Any  # an array, a kernel value or a Python number
Formula = Callable[..., Operand]


class Maths(Protocol):
    def constant(self, values: Array) -> Operand:
        """Data that broadcasts against the result. It goes with the weights; Python numbers go in the source."""

    def lookup(self, table: Array, index: Operand) -> Operand: ...
    def where(self, condition: Operand, a: Operand, b: Operand) -> Operand: ...
    def minimum(self, a: Operand, b: Operand) -> Operand: ...
    def maximum(self, a: Operand, b: Operand) -> Operand: ...
    def clip(self, x: Operand, low: float | None, high: float | None) -> Operand: ...
    def abs(self, x: Operand) -> Operand: ...
    def floor(self, x: Operand) -> Operand: ...
    def sqrt(self, x: Operand) -> Operand: ...
    def exp(self, x: Operand) -> Operand: ...
    def expm1(self, x: Operand) -> Operand: ...
    def log(self, x: Operand) -> Operand: ...
    def log1p(self, x: Operand) -> Operand: ...
    def sigmoid(self, x: Operand) -> Operand: ...
    def tanh(self, x: Operand) -> Operand: ...
    def erf(self, x: Operand) -> Operand: ...
    def erfc(self, x: Operand) -> Operand: ...
    def pow(self, x: Operand, y: Operand) -> Operand: ...

    def convert(self, x: Operand, dtype: str) -> Operand:
        """To float32, int32 or int64. A float is truncated and must be in range; an integer wraps."""

    def nearest_int(self, x: Operand) -> Operand:
        """The nearest int32, ties to even. `x` must be in range."""

    def round_to_half(self, x: Operand) -> Operand: ...

    def quotient(self, a: Operand, b: Operand) -> Operand:
        """Integer division towards zero. Dividing by zero gives zero."""

    def add_saturating(self, a: Operand, b: Operand) -> Operand: ...

    def scale_fixed(
        self, x: Operand, multiplier: Array, shift: Array, rounding: str, bounds: tuple[int, int] | None = None
    ) -> Operand:
        """x * multiplier / 2**(31 + shift), with "double" or "single" rounding, clipped to `bounds`."""


def _in_float64(function: Callable[..., Any]) -> Any:
    def rounded(*operands: Operand) -> Operand:
        return np.asarray(function(*(np.asarray(x, np.float64) for x in operands))).astype(np.float32)

    return staticmethod(rounded)


def _saturate(x: Array) -> Array:
    return np.asarray(np.clip(x, -(2**31), 2**31 - 1))


class NumpyMaths:
    exp = _in_float64(np.exp)
    expm1 = _in_float64(np.expm1)
    log = _in_float64(np.log)
    log1p = _in_float64(np.log1p)
    tanh = _in_float64(np.tanh)
    erf = _in_float64(np.vectorize(math.erf, otypes=[float]))
    erfc = _in_float64(np.vectorize(math.erfc, otypes=[float]))
    pow = _in_float64(np.power)

    def sigmoid(self, x: Operand) -> Operand:
        return 1.0 / (1.0 + self.exp(-np.asarray(x, np.float32)))

    def constant(self, values: Array) -> Operand:
        return values.astype(np.float32 if values.dtype.kind == "f" else np.int32)

    def lookup(self, table: Array, index: Operand) -> Operand:
        return self.constant(table)[index]

    def where(self, condition: Operand, a: Operand, b: Operand) -> Operand:
        chosen = np.asarray(np.where(condition, a, b))
        both_numbers = isinstance(a, int | float) and isinstance(b, int | float)
        return self.constant(chosen) if both_numbers else chosen

    def minimum(self, a: Operand, b: Operand) -> Operand:
        return np.minimum(a, b)

    def maximum(self, a: Operand, b: Operand) -> Operand:
        return np.maximum(a, b)

    def clip(self, x: Operand, low: float | None, high: float | None) -> Operand:
        x = x if low is None else np.maximum(x, low)
        return x if high is None else np.minimum(x, high)

    def abs(self, x: Operand) -> Operand:
        return np.abs(x)

    def floor(self, x: Operand) -> Operand:
        return np.floor(x)

    def sqrt(self, x: Operand) -> Operand:
        return np.sqrt(x)

    def convert(self, x: Operand, dtype: str) -> Operand:
        return np.asarray(x).astype(dtype)

    def nearest_int(self, x: Operand) -> Operand:
        return np.rint(x).astype(np.int32)

    def round_to_half(self, x: Operand) -> Operand:
        return np.asarray(x).astype(np.float16).astype(np.float32)

    def quotient(self, a: Operand, b: Operand) -> Operand:
        return (a - np.fmod(a, b)) // b

    def add_saturating(self, a: Operand, b: Operand) -> Operand:
        return _saturate(np.asarray(a, np.int64) + b).astype(np.int32)

    def scale_fixed(
        self, x: Operand, multiplier: Array, shift: Array, rounding: str, bounds: tuple[int, int] | None = None
    ) -> Operand:
        shift = np.asarray(shift, np.int64)
        right = np.clip(shift, 0, 33)  # any longer shift gives zero too
        product = _saturate(np.asarray(x, np.int64) << np.maximum(-shift, 0)) * np.asarray(multiplier, np.int64)
        half = (1 << right) >> 1
        if rounding == "double":
            high = _saturate((product + 2**30) >> 31)
            scaled = np.sign(high) * ((np.abs(high) + half) >> right)
        else:
            scaled = _saturate(((product >> (30 + right)) + 1) >> 1)
        return (scaled if bounds is None else np.clip(scaled, *bounds)).astype(np.int32)
