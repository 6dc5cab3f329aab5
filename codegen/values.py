"""Kernel values with Python's operators, so that a formula reads the same here as in NumPy."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from dynfuse.ir.errors import Error, require
from dynfuse.ir.kernel import Kind, Node
from dynfuse.ir.types import Array, integer_range

if TYPE_CHECKING:
    from dynfuse.codegen.builder import Builder

_WIDENING = ("bool", "int32", "index", "int64", "float32")
_RANGE_RULES: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "shift_left": lambda a, n: a << min(max(n, 0), 64),
    "shift_right": lambda a, n: a >> max(n, 0),
}


def _operator(op: str, swapped: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda self, other: arithmetic(op, other, self) if swapped else arithmetic(op, self, other)


def _comparison(op: str, swapped: bool = False) -> Callable[["Value", Any], "Value"]:
    def compare(self: "Value", other: Any) -> "Value":
        a, b = alike(other, self, least="int32") if swapped else alike(self, other, least="int32")
        return self.builder.op(op, a, b, kind=Kind("bool", a.lanes))

    return compare


class Value(Node):
    """`span` holds an integer's least and greatest value if they are known, and `reach` holds them for each channel."""

    __slots__ = ("builder", "reach", "span")
    __array_ufunc__ = None
    builder: "Builder"
    span: tuple[int, int] | None
    reach: tuple[Array, Array] | None

    @property
    def dtype(self) -> str:
        return self.kind.dtype

    @property
    def lanes(self) -> int:
        return self.kind.lanes

    @property
    def limits(self) -> tuple[int, int]:
        return self.span or integer_range("int32" if self.dtype == "int32" else "int64")

    @property
    def inputs(self) -> tuple["Value", ...]:
        return self.operands  # type: ignore[return-value]

    @property
    def number(self) -> Any:
        """The literal that fills it, or None."""
        return self.inputs[0].number if self.op == "splat" else self.n if self.op == "literal" else None

    def within(self, low: int, high: int) -> "Value":
        self.span = low, high
        return self

    def named(self, label: str) -> "Value":
        self.label = self.label or label
        return self

    def __bool__(self) -> bool:
        raise Error("a formula cannot branch on a tensor's value; use m.where, and & or | between comparisons")

    def __hash__(self) -> int:
        return id(self)

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __lshift__, __rlshift__ = _operator("shift_left"), _operator("shift_left", swapped=True)
    __rshift__, __rrshift__ = _operator("shift_right"), _operator("shift_right", swapped=True)
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __lt__, __gt__ = _comparison("less"), _comparison("less", swapped=True)
    __le__, __ge__ = _comparison("at_most"), _comparison("at_most", swapped=True)
    __eq__, __ne__ = _comparison("equal"), _comparison("unequal")  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        return self.builder.op("negate", self) if self.dtype == "float32" else 0 - self

    def __pos__(self) -> "Value":
        return self

    def __invert__(self) -> "Value":
        return self.builder.op("not", self) if self.dtype == "bool" else self ^ -1

    def __abs__(self) -> "Value":
        if self.builder.has("abs", self):
            return self.builder.op("abs", self)
        return as_float(as_bits(self) & 2**31 - 1) if self.dtype == "float32" else where(self < 0, -self, self)

    def __pow__(self, exponent: Any) -> "Value":
        return power(self, exponent)


def alike(*operands: Any, least: str = "bool") -> list[Value]:
    """The operands in one dtype and width. At least one of them is a `Value`."""
    values = [x for x in operands if isinstance(x, Value)]
    dtypes = [least, *(x.dtype for x in values), *(_number_dtype(x) for x in operands if not isinstance(x, Value))]
    dtype, lanes, b = max(dtypes, key=_WIDENING.index), max(x.lanes for x in values), values[0].builder
    return [splat(convert(x, dtype) if isinstance(x, Value) else b.literal(x, dtype), lanes) for x in operands]


def _number_dtype(x: Any) -> str:
    if isinstance(x, int | np.integer | np.bool_):
        return "int32"
    if isinstance(x, float | np.floating) or (isinstance(x, np.ndarray) and not x.ndim):
        return "float32" if np.asarray(x).dtype.kind == "f" else "int32"
    raise Error(f"a formula cannot use a {type(x).__name__} as an operand; give arrays to m.constant")


def arithmetic(op: str, left: Any, right: Any) -> Value:
    bitwise = op in ("and", "or", "xor")
    a, b = alike(left, right, least="float32" if op == "divide" else "bool" if bitwise else "int32")
    if a.dtype == "float32":
        require(not (bitwise or op.startswith("shift")), f"a formula cannot apply {op} to floats")
        return a if op in ("mul", "divide") and b.number == 1 else a.builder.op(op, a, b)
    if op == "sub" and b.number is not None:
        return arithmetic("add", a, -b.number)
    if op == "add" and b.number is not None and a.op == "add" and a.inputs[1].number is not None:
        return arithmetic("add", a.inputs[0], a.inputs[1].number + b.number)
    if b.number == (1 if op == "mul" else -1 if op == "and" else 0):
        return a
    result = a.builder.op(op, a, b)
    if op in _RANGE_RULES and a.dtype == "int32":
        ends = [_RANGE_RULES[op](x, y) for x in a.limits for y in b.limits]
        if min(ends) >= -(2**31) and max(ends) < 2**31:
            result.within(min(ends), max(ends))
    elif op == "and" and a.dtype == "int32" and b.limits[0] >= 0:
        result.within(0, b.limits[1])
    return result


def power(x: Value, exponent: Any) -> Value:
    if isinstance(exponent, int) and 1 <= exponent <= 4:
        return x if exponent == 1 else arithmetic("mul", power(x, exponent - 1), x)
    from dynfuse.codegen import approximations  # which are written in this module's terms

    x, y = alike(x, exponent, least="float32")
    return x.builder.op("pow", x, y) if x.builder.has("pow", x) else approximations.power(x, y)


def splat(x: Value, lanes: int) -> Value:
    if x.lanes == lanes:
        return x
    if x.dtype == "bool":
        return splat(convert(x, "int32"), lanes) != 0
    wide = x.builder.op("splat", x, kind=Kind(x.dtype, lanes))
    wide.span = x.span
    return wide


def convert(x: Value, dtype: str) -> Value:
    if x.dtype == dtype:
        return x
    b = x.builder
    if x.dtype == "bool":
        return where(x, b.literal(1, dtype), b.literal(0, dtype))
    if dtype == "bool":
        return x != 0
    return b.op("convert", x, kind=Kind(dtype, x.lanes))


def where(condition: Any, chosen: Any, otherwise: Any) -> Value:
    if not isinstance(condition, Value):
        return chosen if condition else otherwise  # type: ignore[no-any-return]
    b, condition = condition.builder, convert(condition, "bool")
    x, y, _ = alike(chosen, otherwise, splat(b.literal(0, "int32"), condition.lanes))
    result = b.op("select" if condition.lanes == x.lanes else "choose", condition, x, y, kind=x.kind)
    if x.span and y.span:
        result.within(min(x.span[0], y.span[0]), max(x.span[1], y.span[1]))
    return result


def as_bits(x: Value) -> Value:
    return x if x.dtype == "int32" else x.builder.op("reinterpret", x, kind=Kind("int32", x.lanes))


def as_float(x: Value) -> Value:
    return x.builder.op("reinterpret", x, kind=Kind("float32", x.lanes))


def multiply_add(x: Any, y: Any, z: Any) -> Value:
    """x * y + z, with one rounding or two."""
    x, y, z = alike(x, y, z)
    return x.builder.op("fma", x, y, z) if x.builder.has("fma", x) else x * y + z  # type: ignore[no-any-return]


def extreme(op: str, left: Any, right: Any) -> Value:
    """ "maximum" or "minimum". A NaN on either side comes through."""
    a, b = alike(left, right, least="int32")
    if a.dtype == "float32" and not a.builder.has(op, a):
        bounded = a.builder.op("raise_to" if op == "maximum" else "lower_to", a, b)
        return bounded if b.number is not None and b.number == b.number else where(b != b, b, bounded)
    result = a.builder.op(op, a, b)
    if a.dtype == "int32":
        pick = max if op == "maximum" else min
        result.within(pick(a.limits[0], b.limits[0]), pick(a.limits[1], b.limits[1]))
    return result


def combine(op: str, a: Value, b: Value) -> Value:
    """Besides "sum", "maximum" and "minimum" there is "peak": a maximum that may pass over a NaN, which is quicker."""
    if op == "peak":
        return a.builder.op("maximum" if a.builder.has("maximum", a) else "raise_to", *alike(a, b))
    return a + b if op == "sum" else extreme(op, a, b)


def clip(x: Value, low: float | None, high: float | None) -> Value:
    known = x.dtype in ("int32", "int64")
    if low is not None and not (known and isinstance(low, int) and low <= x.limits[0]):
        x = extreme("maximum", x, low)
    if high is not None and not (known and isinstance(high, int) and high >= x.limits[1]):
        x = extreme("minimum", x, high)
    return x


def unclipped(x: Value) -> tuple[Value, int, int]:
    """(y, low, high) with x = clip(y, low, high), for a store that saturates anyway."""
    number = x.inputs[1].number if x.op in ("add", "maximum", "minimum") else None
    if number is not None:
        inner, low, high = unclipped(x.inputs[0])
        if x.op == "maximum":
            return inner, max(low, number), max(high, number)
        if x.op == "minimum":
            return inner, min(low, number), min(high, number)
        if inner is not x.inputs[0] and inner.limits[0] + number >= -(2**31) and inner.limits[1] + number < 2**31:
            return inner + number, low + number, high + number
    return x, *x.limits
