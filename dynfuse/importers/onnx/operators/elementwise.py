"""Operators that become maps."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from dynfuse.importers.onnx.call import MAX_FOLDED, Call, Value, as_array, operator
from dynfuse.importers.onnx.layout import Placed, aligned
from dynfuse.importers.onnx.reading import dtype_of
from dynfuse.ir.dag import Tensor
from dynfuse.ir.errors import require
from dynfuse.ir.formulas import round_to_even
from dynfuse.ir.maths import Formula, Maths, Operand
from dynfuse.ir.types import broadcast_shapes, is_float


def above(m: Maths, x: Operand, threshold: Operand) -> Operand:
    return m.where(x > threshold, x, 0)


def sign(m: Maths, x: Operand) -> Operand:
    return m.where(x > 0, 1, m.where(x < 0, -1, x))


# The activation, and the attributes that are its parameters.
ACTIVATIONS = {
    "Abs": ("abs",),
    "Elu": ("elu", "alpha"),
    "Erf": ("erf",),
    "Exp": ("exp",),
    "Floor": ("floor",),
    "HardSigmoid": ("hard_sigmoid", "alpha", "beta"),
    "HardSwish": ("hard_swish",),
    "LeakyRelu": ("leaky_relu", "alpha"),
    "Log": ("log",),
    "Neg": ("neg",),
    "Relu": ("relu",),
    "Sigmoid": ("logistic",),
    "Softplus": ("soft_relu",),
    "Sqrt": ("sqrt",),
    "Swish": ("swish", "alpha"),
    "Tanh": ("tanh",),
}
COMPOUNDS: dict[str, Callable[[Call, Tensor], Tensor]] = {
    "Celu": lambda call, x: call.graph.activation(x / call["alpha"], "elu") * call["alpha"],
    "Ceil": lambda call, x: -call.graph.activation(-x, "floor"),
    "Mish": lambda call, x: x * call.graph.activation(call.graph.activation(x, "soft_relu"), "tanh"),
    "Reciprocal": lambda call, x: 1.0 / x,
    "Round": lambda call, x: call.graph.map(round_to_even, x),
    "Selu": lambda call, x: call.graph.activation(x, "elu", call["alpha"]) * call["gamma"],
    "Softsign": lambda call, x: x / (call.graph.activation(x, "abs") + 1.0),
    "ThresholdedRelu": lambda call, x: call.graph.map(above, x, call["alpha"]),
}
ARITHMETIC = {"Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div", "Max": "maximum", "Min": "minimum", "Sum": "add"}
CONDITIONS: dict[str, Formula] = {
    "And": lambda a, b: (a != 0) & (b != 0),
    "Equal": lambda a, b: a == b,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "IsNaN": lambda a: a != a,
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Not": lambda a: a == 0,
    "Or": lambda a, b: (a != 0) | (b != 0),
    "Xor": lambda a, b: (a != 0) ^ (b != 0),
}


def mapped(function: Callable[..., Tensor], *operands: Placed) -> Placed:
    tensors, shape, order = aligned(operands)
    return Placed(function(*tensors), shape, order)


def arithmetic(name: str, a: Placed, b: Placed) -> Placed:
    return mapped(lambda *tensors: a.tensor.graph.arithmetic(name, *tensors), a, b)


def converted(x: Placed, dtype: str) -> Placed:
    if x.dtype == dtype:
        return x
    graph, value = x.tensor.graph, x.tensor.value
    if value is None or value.size > MAX_FOLDED:
        return x.holding(graph.cast(x.tensor, dtype))
    return x.holding(graph.constant(value.astype(dtype)))


def along_channels(call: Call, value: Value, x: Placed) -> Placed:
    """A vector, shaped to broadcast over axis 1 of `x`."""
    require(value.shape == x.shape[1:2] != (), f"shape {value.shape} does not hold one value a channel of {x.shape}")
    return converted(call.placed(value), x.dtype).reshaped((*value.shape, *[1] * (x.rank - 2)))


def _float_input(call: Call) -> Placed:
    x = call.input()
    require(is_float(x.dtype), f"it takes floats, not {x.dtype}")
    return x


@operator("Identity", layout="same")
def identity(call: Call) -> Value:
    return call.value(0)


@operator("Dropout", deciding=(2,), layout="same")
def dropout(call: Call) -> Value:
    require(not call.number(2), "training mode is not supported; export the model in evaluation mode")
    return call.value(0)


@operator(*ACTIVATIONS, layout="same")
def activation(call: Call) -> Placed:
    x, (function, *parameters) = call.input(), ACTIVATIONS[call.node.operator]
    return x.holding(call.graph.activation(x.tensor, function, *(call[key] for key in parameters)))


@operator(*COMPOUNDS, layout="same")
def compound(call: Call) -> Placed:
    x = _float_input(call)
    return x.holding(COMPOUNDS[call.node.operator](call, x.tensor))


@operator("Sign", layout="same")
def signum(call: Call) -> Placed:
    x = call.input()
    return x.holding(call.graph.map(sign, x.tensor))


@operator("Gelu", layout="same")
def gelu(call: Call) -> Placed:
    x, form = call.input(), call["approximate"]
    require(form in ("none", "tanh"), f'approximate={form!r} must be "none" or "tanh"')
    return x.holding(call.graph.activation(x.tensor, "gelu" if form == "none" else "gelu_tanh"))


@operator("Clip", deciding=(1, 2), layout="same")
def clip(call: Call) -> Placed:
    x = call.input()
    if any(call.has(position) and call.known(position) is None for position in (1, 2)):
        for position, bound in ((1, "maximum"), (2, "minimum")):
            x = arithmetic(bound, x, call.input(position)) if call.has(position) else x
        return x
    low, high = call.number(1, call.get("min", -math.inf)), call.number(2, call.get("max", math.inf))
    bounds = [None if bound == end else bound for bound, end in ((min(low, high), -math.inf), (high, math.inf))]
    return x.holding(call.graph.clamp(x.tensor, *bounds))


@operator(*ARITHMETIC, layout="same")
def combine(call: Call) -> Placed:
    return reduce(lambda a, b: arithmetic(ARITHMETIC[call.node.operator], a, b), call.inputs())


@operator("Mean", layout="same")
def mean(call: Call) -> Placed:
    total = reduce(lambda a, b: arithmetic("add", a, b), call.inputs())
    return total.holding(total.tensor / len(call.node.inputs))


@operator("Mod", layout="same")
def mod(call: Call) -> Placed:
    a, b = call.inputs()
    if is_float(a.dtype):  # a remainder by way of a rounded quotient would be wrong
        known = [call.known(position) for position in (0, 1)]
        require(a.dtype == b.dtype and not any(x is None for x in known), "of floats it takes only constants")
        require(math.prod(broadcast_shapes(a.shape, b.shape)) <= MAX_FOLDED, f"it is past {MAX_FOLDED} elements")
        return call.placed(np.asarray((np.fmod if call["fmod"] else np.mod)(call.constant(0), call.constant(1))))
    return arithmetic("sub", a, arithmetic("mul", arithmetic("div" if call["fmod"] else "floor_div", a, b), b))


@operator("PRelu", layout="same")
def prelu(call: Call) -> Placed:
    return arithmetic("prelu", *call.inputs())


@operator("Pow", layout="same")
def power(call: Call) -> Placed:
    base, exponent = call.inputs()
    known = call.known(1)
    if known is not None and known.size == 1 and known.item() in (2, 3):
        base = base.with_rank(max(base.rank, exponent.rank))
        square = call.graph.activation(base.tensor, "square")
        return base.holding(square if known.item() == 2 else square * base.tensor)
    require(
        is_float(base.dtype) or not is_float(exponent.dtype) or (known is not None and np.all(known % 1 == 0)),
        f"a base of {base.dtype} needs a whole exponent; cast the base to float",
    )
    return arithmetic("pow", base, converted(exponent, base.dtype))


def _mask(condition: Formula, *operands: Placed) -> Placed:
    def compare(m: Maths, *values: Operand) -> Operand:
        return m.where(condition(*values), 1, 0)

    require(len({x.dtype for x in operands}) == 1, f"the types {[x.dtype for x in operands]} differ")
    return converted(mapped(lambda *tensors: tensors[0].graph.map(compare, *tensors), *operands), "uint8")


@operator(*CONDITIONS, layout="same")
def condition(call: Call) -> Placed:
    return _mask(CONDITIONS[call.node.operator], *call.inputs())


def choose(m: Maths, a: Operand, b: Operand, mask: Operand) -> Operand:
    return m.where(mask != 0, a, b)


@operator("Where", layout="same")
def where(call: Call) -> Placed:
    mask, a, b = call.inputs()
    require(a.dtype == b.dtype, f"{a.dtype} and {b.dtype} differ")
    return mapped(lambda *tensors: call.graph.map(choose, *tensors), a, b, converted(mask, a.dtype))


def _cast(call: Call, dtype: np.dtype[Any]) -> Value:
    value = call.value(0)
    if isinstance(value, np.ndarray) and dtype.kind in "biuf" and value.dtype.kind != "O" and value.size <= MAX_FOLDED:
        return value.astype(dtype)
    return _mask(lambda x: x != 0, call.input()) if dtype.kind == "b" else converted(call.input(), dtype.name)


@operator("Cast", layout="same")
def cast(call: Call) -> Value:
    return _cast(call, dtype_of(call["to"]))


@operator("CastLike", layout="same")
def cast_like(call: Call) -> Value:
    return _cast(call, np.dtype(call.value(1).dtype))


@operator("BatchNormalization", layout="same")
def batch_normalization(call: Call) -> Placed:
    require(not call.get("training_mode"), "training mode is not supported; export the model in evaluation mode")
    x = _float_input(call)
    scale, bias, centre, variance = (converted(call.input(position), "float32") for position in range(1, 5))
    require(scale.shape == bias.shape == centre.shape == variance.shape, "its four parameters' shapes differ")
    spread = call.graph.activation(variance.in_file_order() + call["epsilon"], "sqrt")
    factor = scale.in_file_order() / spread
    offset = bias.in_file_order() - centre.in_file_order() * factor
    for name, vector in (("mul", factor), ("add", offset)):
        x = arithmetic(name, x, along_channels(call, as_array(Placed.of(vector)), x))
    return x
