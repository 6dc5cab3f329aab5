"""Maps: each output element is a formula of the same element of each input, after broadcasting."""

import math
from abc import abstractmethod
from dataclasses import dataclass, field

import numpy as np

from dynfuse.ir import formulas
from dynfuse.ir.components.base import Component, Family
from dynfuse.ir.errors import require
from dynfuse.ir.maths import Maths, Operand
from dynfuse.ir.recording import Recording
from dynfuse.ir.types import TensorType, broadcast_shapes, integer_range, is_float, working_dtype

Types = tuple[TensorType, ...]


class Map(Component):
    family = Family.MAP

    @abstractmethod
    def formula(self, m: Maths, types: Types, *operands: Operand) -> Operand:
        """Operands and result are in their working types. An integer result is within its dtype's range."""


def _require_plain(*inputs: TensorType) -> None:
    require(all(x.quant is None for x in inputs), "it takes no quantised input; dequantize first")


@dataclass(frozen=True)
class Copy(Map):
    """Puts a view's elements in memory, or moves a tensor to where it is needed."""

    kind = "copy"

    def result_type(self, *inputs: TensorType) -> TensorType:
        return inputs[0]

    def formula(self, m: Maths, types: Types, *operands: Operand) -> Operand:
        return operands[0]


@dataclass(frozen=True)
class Clamp(Map):
    """Bounds are stored values, so on a quantised tensor they include its zero point."""

    low: float | None
    high: float | None
    kind = "clamp"

    def result_type(self, *inputs: TensorType) -> TensorType:
        bounds = [bound for bound in (self.low, self.high) if bound is not None]
        require(not any(map(math.isnan, bounds)), "a bound cannot be NaN")
        require(bounds == sorted(bounds), f"the lower bound {self.low} is above the upper bound {self.high}")
        return inputs[0]

    def bounds(self, dtype: str) -> tuple[int, int]:
        """For an integer type."""
        least, most = integer_range(dtype)
        low = least if self.low is None else math.ceil(min(max(self.low, least), most))
        return low, most if self.high is None else math.floor(max(min(self.high, most), low))

    def formula(self, m: Maths, types: Types, *operands: Operand) -> Operand:
        if is_float(types[0].dtype):
            return m.clip(operands[0], self.low, self.high)
        return m.clip(operands[0], *self.bounds(types[0].dtype))


@dataclass(frozen=True)
class Activation(Map):
    function: str
    parameters: dict[str, float] = field(default_factory=dict)

    @staticmethod
    def of(function: str, a: float | None = None, b: float | None = None) -> "Activation":
        name = str(function).lower()
        name = formulas.ALIASES.get(name, name)
        known = ", ".join([*formulas.ACTIVATIONS, *formulas.ALIASES])
        require(name in formulas.ACTIVATIONS, f"there is no activation {function!r}; use one of {known}")
        defaults = formulas.ACTIVATIONS[name].parameters
        parameters = {}
        for key, given in (("a", a), ("b", b)):
            require(given is None or key in defaults, f"{name} has no parameter {key}, but {key}={given} was given")
            value = defaults.get(key) if given is None else given
            require(value is not None or key not in defaults, f"{name} needs its bound {key}")
            if value is not None:
                require(not math.isnan(value), f"{name}'s parameter {key} cannot be NaN")
                parameters[key] = float(value)
        return Activation(name, parameters)

    @property
    def kind(self) -> str:
        return self.function

    def as_clamp(self) -> Clamp | None:
        a, b = self.parameters.get("a"), self.parameters.get("b")
        bounds = {"relu": (0.0, None), "relu6": (0.0, 6.0), "bounded_relu": (0.0, a), "lu_bounded_relu": (b, a)}
        return Clamp(*bounds[self.function]) if self.function in bounds else None

    def result_type(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        _require_plain(x)
        if clamp := self.as_clamp():
            return clamp.result_type(x)
        require(is_float(x.dtype) or self.function in formulas.INTEGER_ACTIVATIONS, f"it takes floats, not {x.dtype}")
        return x

    def formula(self, m: Maths, types: Types, *operands: Operand) -> Operand:
        if clamp := self.as_clamp():
            return clamp.formula(m, types, *operands)
        return formulas.wrap(
            formulas.ACTIVATIONS[self.function].formula(m, *operands, **self.parameters), types[0].dtype
        )


@dataclass(frozen=True)
class Arithmetic(Map):
    """On floats or plain integers, which wrap."""

    operator: str
    input_counts = (2, 2)

    @property
    def kind(self) -> str:
        return self.operator

    def result_type(self, *inputs: TensorType) -> TensorType:
        a, b = inputs
        require(self.operator in formulas.FLOAT_ARITHMETIC, f"there is no operator {self.operator!r}")
        _require_plain(a, b)
        require(a.dtype == b.dtype, f"{a.dtype} and {b.dtype} differ; cast one of them")
        return TensorType(broadcast_shapes(a.shape, b.shape), a.dtype)

    def formula(self, m: Maths, types: Types, *operands: Operand) -> Operand:
        dtype = types[0].dtype
        table = formulas.FLOAT_ARITHMETIC if is_float(dtype) else formulas.INTEGER_ARITHMETIC
        return formulas.wrap(table[self.operator](m, *operands), dtype)


@dataclass(frozen=True)
class Custom(Map):
    """A user's formula, `function(m, *operands)`. The result has the first input's dtype."""

    function: Recording
    input_counts = (1, math.inf)

    @property
    def kind(self) -> str:
        return self.function.name

    def result_type(self, *inputs: TensorType) -> TensorType:
        _require_plain(*inputs)
        return TensorType(broadcast_shapes(*(x.shape for x in inputs)), inputs[0].dtype)

    def formula(self, m: Maths, types: Types, *operands: Operand) -> Operand:
        dtype = types[0].dtype
        return formulas.wrap(m.convert(self.function(m, *operands), working_dtype(dtype)), dtype)


@dataclass(frozen=True)
class Cast(Map):
    """Changes stored values' type. Floats are truncated and saturate; integers wrap unless `saturate` is set."""

    dtype: str
    saturate: bool = False
    kind = "cast"

    def result_type(self, *inputs: TensorType) -> TensorType:
        return TensorType(inputs[0].shape, self.dtype)

    def formula(self, m: Maths, types: Types, *operands: Operand) -> Operand:
        (x,), source, working = operands, types[0].dtype, working_dtype(self.dtype)
        if is_float(self.dtype):
            x = m.convert(x, working)
            return m.round_to_half(x) if self.dtype == "float16" else x
        low, high = integer_range(self.dtype)
        if is_float(source):
            top = float(np.nextafter(np.float32(high + 1), np.float32(0)))
            return m.where(x > top, high, m.convert(formulas.confine(m, m.where(x == x, x, 0.0), low, top), working))
        if self.saturate:
            least, most = integer_range(source)
            return m.convert(m.clip(x, max(low, least), min(high, most)), working)
        return (
            m.convert(x, working)
            if np.can_cast(source, self.dtype)
            else formulas.wrap(m.convert(x, working), self.dtype)
        )
