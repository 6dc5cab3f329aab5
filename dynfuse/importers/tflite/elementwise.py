"""Elementwise operators. Their 8-bit arithmetic, where it is peculiar to TFLite, is in `fixed_point`."""

import operator
from functools import reduce

from dynfuse.importers.tflite import fixed_point
from dynfuse.importers.tflite.node import Node, translates
from dynfuse.ir.dag import Tensor
from dynfuse.ir.errors import require
from dynfuse.ir.formulas import round_to_even
from dynfuse.ir.maths import Maths, Operand
from dynfuse.ir.types import BYTES, is_float

ARITHMETIC = ("ADD", "SUB", "MUL", "DIV", "FLOOR_DIV", "POW", "PRELU")
ON_STORED_VALUES = {"MAXIMUM": "maximum", "MINIMUM": "minimum", "LOGICAL_OR": "maximum", "LOGICAL_AND": "minimum"}
CLAMPS = {"RELU": (0, None), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
FUNCTIONS = ("LOGISTIC", "TANH", "ELU", "EXP", "LOG", "SQRT", "RSQRT", "SQUARE", "ABS", "NEG", "FLOOR", "HARD_SWISH")
COMPARISONS = {
    "EQUAL": operator.eq,
    "NOT_EQUAL": operator.ne,
    "LESS": operator.lt,
    "LESS_EQUAL": operator.le,
    "GREATER": operator.gt,
    "GREATER_EQUAL": operator.ge,
}


@translates(*ARITHMETIC)
def _arithmetic(node: Node) -> Tensor:
    a, b, kind = node.x, node.input(1), node.operator.kind
    if a.quant and kind in ("ADD", "SUB", "MUL", "DIV", "PRELU"):
        node.require_bytes(a, b)
        if kind in fixed_point.BINARY:
            return node.activated(fixed_point.BINARY[kind](node, a, b))
        return node.activated(node.graph.arithmetic(kind.lower(), a, b, quant=node.result.quant))
    return node.activated(node.graph.arithmetic(kind.lower(), node.stored(a), node.stored(b)))


@translates(*ON_STORED_VALUES)
def _on_stored_values(node: Node) -> Tensor:
    return node.graph.arithmetic(ON_STORED_VALUES[node.operator.kind], node.stored(node.x), node.stored(node.input(1)))


@translates("ADD_N")
def _add_n(node: Node) -> Tensor:
    return reduce(node.graph.add, node.all_inputs())


@translates("SQUARED_DIFFERENCE")
def _squared_difference(node: Node) -> Tensor:
    if node.x.quant:
        node.require_bytes(node.x, node.input(1))
        return fixed_point.BINARY["SQUARED_DIFFERENCE"](node, node.x, node.input(1))
    return node.graph.activation(node.x - node.input(1), "square")


@translates("FLOOR_MOD")
def _floor_mod(node: Node) -> Tensor:
    a, b = node.stored(node.x), node.stored(node.input(1))
    return a - node.graph.arithmetic("floor_div", a, b) * b


@translates(*CLAMPS)
def _clamp(node: Node) -> Tensor:
    x = node.x if node.x.quant == node.result.quant else node.as_result(node.x)
    return node.graph.clamp(x, *CLAMPS[node.operator.kind])


@translates(*FUNCTIONS, "LEAKY_RELU", "GELU")
def _function(node: Node) -> Tensor:
    kind = node.operator.kind
    function = "gelu_tanh" if kind == "GELU" and node["Approximate"] else kind.lower()
    if node.x.quant is None or kind == "NEG":  # LiteRT negates stored values
        return node.graph.activation(node.stored(node.x), function, node["Alpha"] if kind == "LEAKY_RELU" else None)
    node.require_bytes(node.x)
    return fixed_point.tabulated(node, function)


@translates("CEIL")
def _ceil(node: Node) -> Tensor:
    return -node.graph.activation(-node.x, "floor")


@translates("ROUND")
def _round(node: Node) -> Tensor:
    require(is_float(node.x.dtype), f"it takes floats, not {node.x.dtype}")
    return node.graph.map(round_to_even, node.x)


def _compare(node: Node, kind: str, a: Tensor, b: Tensor | int) -> Tensor:
    return node.graph.cast(node.graph.map(_Comparison(kind), a, b), "uint8")


class _Comparison:
    """A formula that pickles, and that gives its component a name."""

    def __init__(self, kind: str) -> None:
        self.__name__, self.holds = kind.lower(), COMPARISONS[kind]

    def __call__(self, m: Maths, a: Operand, b: Operand) -> Operand:
        return m.where(self.holds(a, b), 1, 0)


@translates(*COMPARISONS)
def _comparison(node: Node) -> Tensor:
    a, b = node.x, node.input(1)
    require(a.dtype == b.dtype, f"{a.dtype} and {b.dtype} differ")
    if a.quant and b.quant and a.dtype in BYTES:
        a, b = (fixed_point.comparable(node, x) for x in (a, b))
    return _compare(node, node.operator.kind, node.real(a), node.real(b))


@translates("LOGICAL_NOT")
def _logical_not(node: Node) -> Tensor:
    return _compare(node, "EQUAL", node.x, 0)


def select(m: Maths, a: Operand, b: Operand, condition: Operand) -> Operand:
    return m.where(condition != 0, a, b)


@translates("SELECT", "SELECT_V2")
def _select(node: Node) -> Tensor:
    condition, a, b = node.x, node.stored(node.input(1)), node.stored(node.input(2))
    require(a.dtype == b.dtype and condition.dtype == "uint8", "it takes bools and two tensors of one type")
    if node.operator.kind == "SELECT" and condition.type.rank == 1 < a.type.rank:  # it chooses whole rows
        condition = node.graph.reshape(condition, (-1, *[1] * (a.type.rank - 1)))
    return node.graph.map(select, a, b, condition)


@translates("CAST")
def _cast(node: Node) -> Tensor:
    if node.result.is_bool:
        return _compare(node, "NOT_EQUAL", node.stored(node.x), 0)
    return node.x if node.x.dtype == node.result.dtype else node.graph.cast(node.x, node.result.dtype)


@translates("QUANTIZE")
def _quantize(node: Node) -> Tensor:
    require(node.result.quant, "its result has no scale")
    is_unchanged = (node.x.dtype, node.x.quant) == (node.result.dtype, node.result.quant)
    return node.x if is_unchanged else node.as_result(node.x)


@translates("DEQUANTIZE")
def _dequantize(node: Node) -> Tensor:
    return node.graph.cast(node.x, "float32") if node.x.dtype == "float16" else node.graph.dequantize(node.x)
