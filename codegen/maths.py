"""What elementwise formulas are given as `m` in a kernel."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dynfuse.codegen import approximations, scaling, storage, values
from dynfuse.codegen.memory import Memory
from dynfuse.codegen.tile import Cell
from dynfuse.codegen.values import Value
from dynfuse.ir.errors import require
from dynfuse.ir.kernel import Kind
from dynfuse.ir.maths import Operand
from dynfuse.ir.types import BYTES, Array, Shape, integer_range


def _real_function(name: str, approximation: Callable[[Value], Value] | None = None) -> Any:
    def apply(self: "KernelMaths", x: Operand) -> Value:
        real = self.convert(x, "float32")
        return self.b.op(name, real) if approximation is None or self.b.has(name, real) else approximation(real)

    return apply


def _working(array: Array) -> Array:
    array = np.asarray(array)
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int32, copy=False)


class KernelMaths:
    """`ir.maths.Maths` at one cell of a tensor of `shape`."""

    def __init__(self, memory: Memory, cell: Cell, shape: Shape) -> None:
        self.memory, self.b, self.cell, self.shape = memory, memory.b, cell, shape

    def value(self, x: Operand) -> Value:
        if isinstance(x, Value):
            return x
        return self.b.literal(x, "float32" if np.asarray(x).dtype.kind == "f" else "int32")

    def constant(self, array: Array, label: str = "constants") -> Value:
        array = _working(array)
        require(
            array.ndim <= len(self.shape)
            and all(own in (1, size) for own, size in zip(array.shape[::-1], self.shape[::-1], strict=False)),
            f"a formula's constant of shape {array.shape} does not broadcast to {self.shape}",
        )
        return self.memory.constant(array, self.cell, self.shape, label)

    def lookup(self, table: Array, index: Operand) -> Value:
        at = values.clip(self.convert(index, "int32"), 0, len(table) - 1)
        if table.dtype.name in BYTES and len(table) == 256 and at.lanes > 1 and self.b.has("lookup", at, "uint8"):
            least = integer_range(table.dtype.name)[0]
            pointer = self.memory.data((table.astype(np.int32) - least).astype(np.uint8), "table")
            return self.b.op("lookup", pointer, at, variant="uint8").within(0, 255) + least
        pointer = self.memory.data(_working(table), "table")
        found = self.b.op("lookup", pointer, at, kind=Kind(pointer.dtype, at.lanes), variant=pointer.dtype)
        return found.within(int(table.min()), int(table.max())) if pointer.dtype == "int32" else found

    def where(self, condition: Operand, a: Operand, b: Operand) -> Value:
        return self.value(values.where(condition, a, b))

    def minimum(self, a: Operand, b: Operand) -> Value:
        return values.extreme("minimum", *((a, b) if isinstance(a, Value) else (self.value(b), a)))

    def maximum(self, a: Operand, b: Operand) -> Value:
        return values.extreme("maximum", *((a, b) if isinstance(a, Value) else (self.value(b), a)))

    def clip(self, x: Operand, low: float | None, high: float | None) -> Value:
        return values.clip(self.value(x), low, high)

    def abs(self, x: Operand) -> Value:
        return abs(self.value(x))

    def floor(self, x: Operand) -> Value:
        real = self.value(x)
        return self.b.op("floor", real) if real.dtype == "float32" else real

    sqrt = _real_function("sqrt")
    exp = _real_function("exp", approximations.exp)
    expm1 = _real_function("expm1", approximations.expm1)
    log = _real_function("log", approximations.log)
    log1p = _real_function("log1p", approximations.log1p)
    tanh = _real_function("tanh", approximations.tanh)
    erf = _real_function("erf", approximations.erf)
    erfc = _real_function("erfc", approximations.erfc)
    sigmoid = _real_function("sigmoid", approximations.sigmoid)

    def pow(self, x: Operand, y: Operand) -> Value:
        return values.power(self.convert(x, "float32"), y)

    def convert(self, x: Operand, dtype: str) -> Value:
        return values.convert(self.value(x), dtype)

    def nearest_int(self, x: Operand) -> Value:
        real = self.convert(x, "float32")
        return self.b.op("nearest_int", real, kind=Kind("int32", real.lanes))

    def round_to_half(self, x: Operand) -> Value:
        return storage.rounded_to_half(self.convert(x, "float32"))

    def quotient(self, a: Operand, b: Operand) -> Value:
        x, y = values.alike(self.value(a), b, least="int32")
        return self.b.op("divide" if y.limits[0] > 0 else "quotient", x, y)

    def add_saturating(self, a: Operand, b: Operand) -> Value:
        x, y = values.alike(self.value(a), b)
        total = x + y
        if total.span or y.number == 0:
            return total
        if self.b.has("add_saturating", x):
            return self.b.op("add_saturating", x, y)
        return values.where((total ^ x) & (total ^ y) < 0, x >> 31 ^ 2**31 - 1, total)

    def scale_fixed(
        self, x: Operand, multiplier: Array, shift: Array, rounding: str, bounds: tuple[int, int] | None = None
    ) -> Value:
        scaled = scaling.scaled(self.constant, self.value(x), multiplier, shift, rounding, bounds)
        return scaled if bounds is None else values.clip(scaled, *bounds)
