"""The 8-bit arithmetic of LiteRT's reference kernels, for operators that graphs have no quantised form of.

An operator of one input becomes a table of its 256 results. Steps are stored values less their zero point.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dynfuse.importers.tflite.node import Node
from dynfuse.ir import reference
from dynfuse.ir.components.maps import Activation, Map, Types
from dynfuse.ir.components.quantized import Dequantize, Lookup
from dynfuse.ir.dag import Tensor
from dynfuse.ir.errors import require
from dynfuse.ir.maths import Maths, Operand
from dynfuse.ir.reference import MATHS
from dynfuse.ir.settings import OutputStage, fixed_point
from dynfuse.ir.types import Array, TensorType, broadcast_shapes, integer_range

f32 = np.float32


def _scaled(m: Maths, x: Operand, scale: float) -> Operand:
    require(abs(scale) < 2**30, f"it would multiply by {scale}, which is past the limit of 2**30")
    multiplier, shift = fixed_point(scale)
    return m.scale_fixed(x, np.asarray(multiplier), np.asarray(shift), "double")


def _high(a: Operand, b: Operand, bits: int = 31) -> Array:
    """The rounded product of two fractions of this many bits."""
    return np.asarray(np.minimum((np.asarray(a, np.int64) * b + (1 << bits - 1)) >> bits, (1 << bits) - 1))


def _shifted(x: Operand, right: Operand, bits: int = 31) -> Array:
    """To the right with ties away from zero, or if `right` is negative, to the left with saturation."""
    down = np.clip(right, 0, 40)
    moved = np.sign(x) * ((np.abs(x) + ((1 << down) >> 1)) >> down) << np.clip(-right, 0, 31)
    return np.asarray(np.clip(moved, -(1 << bits), (1 << bits) - 1))


def _rounded(x: Array) -> Array:
    wide = np.clip(np.nan_to_num(x.astype(np.float64)), -(2**20), 2**20)
    return np.asarray(np.copysign(np.abs(wide) + 0.5, wide).astype(np.int64))


def _stored_values(x: TensorType) -> Array:
    low, high = integer_range(x.dtype)
    return np.arange(low, high + 1)


def _saturated(steps: Array, result: TensorType) -> Array:
    stored = np.asarray(steps, np.int64) + result.zero_point
    return np.asarray(np.clip(stored, *integer_range(result.dtype)), result.dtype)


def _hard_swish(node: Node, steps: Array) -> Array:
    """x times a gate from 0 to 1, both as 16-bit fractions."""

    def narrow(scale: float) -> tuple[int, int]:
        multiplier, shift = fixed_point(scale)
        return min((multiplier + 2**15) >> 16, 2**15 - 1), shift

    fine, fine_scale = steps << 7, node.x.type.scale / 128
    multiplier, shift = narrow(fine_scale / node.result_type.scale)
    slope, slope_shift = narrow(fine_scale * 32768 / 3)
    early = min(slope_shift + 1, 0)  # all but the last bit of a left shift comes before the product
    gate = (_shifted(_high(_shifted(fine, early, 15), slope, 15), slope_shift - early, 15) + 2**15) >> 1
    return _shifted(MATHS.quotient(gate * _high(fine, multiplier, 15), 2**15), shift)


def _leaky_relu(node: Node, steps: Array) -> Array:
    scale, result = node.x.type.scale, node.result_type.scale
    below = _scaled(MATHS, steps, scale * node["Alpha"] / result)
    return np.asarray(np.where(steps >= 0, _scaled(MATHS, steps, scale / result), below))


def _abs(node: Node, steps: Array) -> Array:
    return np.asarray(_scaled(MATHS, np.abs(steps), node.x.type.scale / node.result_type.scale))


def _rsqrt(node: Node, steps: Array) -> Array:
    """Five Newton steps with 28 fraction bits. LiteRT refuses a negative input; here it gives the largest value."""
    values = np.maximum(steps, 2)
    pairs = (29 - np.frexp(values)[1]) // 2  # of bits, to bring the value into [2**27, 2**29)
    half, root = _shifted(values << 2 * pairs >> 1, 1), np.full(steps.shape, 1 << 28)
    for _ in range(5):
        cube = _shifted(_high(_high(root, root), root), -6)
        root = _shifted(_high(3 << 27, root) - _high(half, cube), -3)
    inverse = np.where(steps == 1, 2**20, _shifted(_high(root, 1518500250), 22 - pairs))  # times sqrt(1/2)
    scale = 1 / (math.sqrt(node.x.type.scale) * node.result_type.scale)
    return np.where(steps > 0, _scaled(MATHS, inverse, scale / 2**20), 256)


def _sqrt(node: Node, steps: Array) -> Array:
    """Truncated, not rounded."""
    return _rounded(np.trunc(np.sqrt(steps.astype(f32) * f32(node.x.type.scale)) / f32(node.result_type.scale)))


OWN_ARITHMETIC: dict[str, Callable[[Node, Array], Array]] = {
    "hard_swish": _hard_swish,
    "leaky_relu": _leaky_relu,
    "abs": _abs,
    "rsqrt": _rsqrt,
    "sqrt": _sqrt,
}


def _table(node: Node, x: Tensor, steps: Array, name: str) -> Tensor:
    return node.graph.apply(Lookup(_saturated(steps, node.result_type), node.result.quant, name), x)


def tabulated(node: Node, function: str) -> Tensor:
    x = node.x
    with np.errstate(all="ignore"):
        if function in OWN_ARITHMETIC:
            steps = OWN_ARITHMETIC[function](node, _stored_values(x.type) - x.type.zero_point)
        else:
            real = reference.tabulate(x.type, [Dequantize(), Activation.of(function)])
            steps = _rounded(real * (1 / f32(node.result_type.scale)))
    return _table(node, x, steps, function)


def rescaled_for_concat(node: Node, x: Tensor) -> Tensor:
    node.require_bytes(x)
    with np.errstate(all="ignore"):
        ratio = f32(x.type.scale) * (1 / f32(node.result_type.scale))
        steps = _stored_values(x.type).astype(f32) * ratio - x.type.zero_point * ratio
    return _table(node, x, _rounded(steps), "rescale")


def fully_connected_stage(sums: TensorType, result: TensorType) -> OutputStage:
    """LiteRT rounds the float64 product here, ties away from zero.

    Single rounding differs from that only at and next to ties. So each multiplier is moved by its last bit or so,
    into the range that puts every step of the result at the same sum as LiteRT does.
    """
    assert sums.quant
    scales = sums.quant.scales[:, None] / result.scale
    stage = OutputStage.from_scale(scales, result.zero_point, result.dtype, "single")
    halves = np.arange(255) + 0.5
    first = np.ceil(halves / scales)  # the least sum that rounds past each half
    first += (first * scales < halves).astype(int) - ((first - 1) * scales >= halves)
    unit = np.ldexp(1.0, 31 + np.asarray(stage.shift))
    least = np.floor((halves / first).max(axis=1) * unit) + 1
    most = np.minimum(np.ceil((halves / np.maximum(first - 1, 1e-9)).min(axis=1) * unit) - 1, 2**31 - 1)
    multipliers = np.where(least <= most, np.clip(stage.multiplier, least, most), stage.multiplier)
    return replace(stage, multiplier=multipliers.astype(np.int64))


@dataclass(frozen=True)
class _Binary(Map):
    result: TensorType

    def result_type(self, *inputs: TensorType) -> TensorType:
        return self.result.with_shape(broadcast_shapes(*(x.shape for x in inputs)))

    def steps(self, m: Maths, a: Operand, b: Operand, scale_a: float, scale_b: float) -> Operand:
        raise NotImplementedError

    def formula(self, m: Maths, types: Types, *operands: Operand) -> Operand:
        a, b = (x - t.zero_point for x, t in zip(operands, types, strict=True))
        zero, (low, high) = self.result.zero_point, integer_range(self.result.dtype)
        return m.clip(self.steps(m, a, b, types[0].scale, types[1].scale), low - zero, high - zero) + zero


class _Prelu(_Binary):
    kind = "prelu"

    def steps(self, m: Maths, a: Operand, b: Operand, scale_a: float, scale_b: float) -> Operand:
        above = _scaled(m, a, scale_a / self.result.scale)
        return m.where(a >= 0, above, _scaled(m, a * b, scale_a * scale_b / self.result.scale))


class _SquaredDifference(_Binary):
    kind = "squared_difference"

    def steps(self, m: Maths, a: Operand, b: Operand, scale_a: float, scale_b: float) -> Operand:
        common = 2 * max(scale_a, scale_b)
        difference = _scaled(m, a << 7, scale_a / common) - _scaled(m, b << 7, scale_b / common)
        return _scaled(m, difference * difference, common * common / (2**14 * self.result.scale))


def _divide(node: Node, a: Tensor, b: Tensor) -> Tensor:
    """A table of all 65536 quotients. LiteRT's come from three Newton steps towards the divisor's reciprocal."""
    top, bottom = np.meshgrid(*(_stored_values(x.type) - x.type.zero_point for x in (a, b)), indexing="ij")
    top, bottom = np.where(bottom < 0, -top, top), np.maximum(np.abs(bottom), 1)
    bits = np.frexp(bottom)[1].astype(np.int64)
    half, reciprocal = bottom << 31 - bits, 1515870810 + _high(bottom << 31 - bits, -1010580540)  # 48/17 - 32/17 d
    for _ in range(3):
        reciprocal = reciprocal + _shifted(_high(reciprocal, (1 << 29) - _high(half, reciprocal)), -2)
    headroom = 31 - np.frexp(np.where(top < 0, ~top, top))[1].astype(np.int64)
    multiplier, shift = fixed_point(a.type.scale / (b.type.scale * node.result_type.scale))
    quotient = _high(_high(top << headroom, _shifted(reciprocal, -1)), multiplier)
    table = _saturated(_shifted(quotient, shift + bits - 1 + headroom), node.result_type)
    g, low = node.graph, integer_range(a.dtype)[0]
    return g.gather(
        g.constant(table.ravel(), quant=node.result.quant), g.cast(a, "int32") * 256 + g.cast(b, "int32") - 257 * low
    )


BINARY: dict[str, Callable[[Node, Tensor, Tensor], Tensor]] = {
    "DIV": _divide,
    "PRELU": lambda node, a, b: node.graph.apply(_Prelu(node.result_type), a, b),
    "SQUARED_DIFFERENCE": lambda node, a, b: node.graph.apply(_SquaredDifference(node.result_type), a, b),
}


def comparable(node: Node, x: Tensor) -> Tensor:
    """What a comparison sees of an 8-bit tensor: its real values, in 256ths."""
    steps = _stored_values(x.type) - x.type.zero_point
    return node.graph.apply(Lookup(_scaled(MATHS, steps << 8, x.type.scale), None, "rescale"), x)
