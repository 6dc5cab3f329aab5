"""Elementwise formulas. The reference and the generator both run these."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from dynfuse.ir.maths import Formula, Maths, Operand
from dynfuse.ir.types import integer_range


def hard_sigmoid(m: Maths, x: Operand, a: float, b: float) -> Operand:
    return m.clip(x * a + b, 0.0, 1.0)


def hard_swish(m: Maths, x: Operand) -> Operand:
    raised = m.clip(x, -3, None)  # which also keeps the gate from going below zero
    return raised * m.clip(raised * (1 / 6) + 0.5, None, 1.0)


def _gated(m: Maths, x: Operand, gate: Operand) -> Operand:
    """x * gate, where a closed gate gives zero for an infinite x too."""
    return m.where(gate == 0.0, 0.0, x * gate)


def gelu_tanh(m: Maths, x: Operand) -> Operand:
    return _gated(m, x, m.sigmoid(x * (x * x * 0.044715 + 1.0) * math.sqrt(8 / math.pi)))


@dataclass(frozen=True)
class Function:
    """An activation: its formula and its parameters' defaults, where `None` means that it must be given."""

    formula: Formula
    parameters: Mapping[str, float | None] = field(default_factory=dict)


ACTIVATIONS = {
    "identity": Function(lambda m, x: x),
    "linear": Function(lambda m, x, a, b: x * a + b, {"a": 1.0, "b": 0.0}),
    "relu": Function(lambda m, x: m.clip(x, 0, None)),
    "relu6": Function(lambda m, x: m.clip(x, 0, 6)),
    "bounded_relu": Function(lambda m, x, a: m.clip(x, 0, a), {"a": None}),
    "lu_bounded_relu": Function(lambda m, x, a, b: m.clip(x, b, a), {"a": None, "b": None}),
    "leaky_relu": Function(lambda m, x, a: m.where(x > 0.0, x, x * a), {"a": 0.01}),
    "logistic": Function(lambda m, x: m.sigmoid(x)),
    "tanh": Function(lambda m, x, a, b: m.tanh(x * b) * a, {"a": 1.0, "b": 1.0}),
    "soft_relu": Function(lambda m, x: m.clip(x, 0, None) + m.log1p(m.exp(-m.abs(x)))),
    "elu": Function(lambda m, x, a: m.where(x >= 0.0, x, m.expm1(x) * a), {"a": 1.0}),
    "abs": Function(lambda m, x: m.abs(x)),
    "square": Function(lambda m, x: x * x),
    "sqrt": Function(lambda m, x: m.sqrt(x)),
    "hard_swish": Function(hard_swish),
    "swish": Function(lambda m, x, a: _gated(m, x, m.sigmoid(x * a)), {"a": 1.0}),
    "gelu": Function(lambda m, x: _gated(m, x, m.erfc(x * -math.sqrt(0.5)) * 0.5)),
    "gelu_tanh": Function(gelu_tanh),
    "hard_sigmoid": Function(hard_sigmoid, {"a": 1 / 6, "b": 0.5}),
    "neg": Function(lambda m, x: -x),
    "exp": Function(lambda m, x: m.exp(x)),
    "log": Function(lambda m, x: m.log(x)),
    "erf": Function(lambda m, x: m.erf(x)),
    "floor": Function(lambda m, x: m.floor(x)),
    "rsqrt": Function(lambda m, x: 1.0 / m.sqrt(x)),
}
ALIASES = {"sigmoid": "logistic", "silu": "swish", "softplus": "soft_relu", "hardswish": "hard_swish"}
INTEGER_ACTIVATIONS = ("identity", "abs", "square", "neg")


def _floor_quotient(m: Maths, a: Operand, b: Operand) -> Operand:
    quotient = m.quotient(a, b)
    return m.where((quotient * b != a) & ((a ^ b) < 0) & (b != 0), quotient - 1, quotient)


def _integer_power(m: Maths, base: Operand, exponent: Operand) -> Operand:
    """By squaring. Past 63 only 0, 1 and -1 do not overflow, so the exponent's parity is all that counts there."""
    bits = m.where((exponent > 63) | (exponent < 0), (exponent & 1) + 62, exponent)
    result, square = base * 0 + 1, base
    for bit in range(6):
        result, square = m.where((bits >> bit) & 1 == 1, result * square, result), square * square
    return m.where((exponent < 0) & (m.abs(base) != 1), 0, result)


FLOAT_ARITHMETIC: dict[str, Formula] = {
    "add": lambda m, a, b: a + b,
    "sub": lambda m, a, b: a - b,
    "mul": lambda m, a, b: a * b,
    "div": lambda m, a, b: a / b,
    "floor_div": lambda m, a, b: m.floor(a / b),
    "maximum": lambda m, a, b: m.maximum(a, b),
    "minimum": lambda m, a, b: m.minimum(a, b),
    "pow": lambda m, a, b: m.pow(a, b),
    "prelu": lambda m, x, slope: m.where(x < 0, x * slope, x),
}
INTEGER_ARITHMETIC: dict[str, Formula] = FLOAT_ARITHMETIC | {
    "div": lambda m, a, b: m.quotient(a, b),
    "floor_div": _floor_quotient,
    "pow": _integer_power,
}


def wrap(x: Operand, dtype: str) -> Operand:
    """An int32 reduced to a narrower type, as a C cast would."""
    if dtype not in ("uint8", "int8", "int16"):
        return x
    low, high = integer_range(dtype)
    return ((x - low) & (high - low)) + low


def confine(m: Maths, x: Operand, low: float, high: float) -> Operand:
    """Clip a float that is about to become an integer: NaN gives `low`."""
    return m.clip(m.where(x > float(low), x, float(low)), None, float(high))


def round_away(m: Maths, x: Operand) -> Operand:
    """The nearest int32, ties away from zero."""
    below_half = 0.5 - 2**-25  # adding a whole half would round 0.49999997 up
    return m.convert(x + m.where(x < 0.0, -below_half, below_half), "int32")


def round_to_even(m: Maths, x: Operand) -> Operand:
    has_fraction = m.abs(x) < 2.0**23
    return m.where(has_fraction, m.convert(m.nearest_int(m.where(has_fraction, x, 0.0)), "float32"), x)
