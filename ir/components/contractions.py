"""Contractions: each output channel sums over input channels. Their inputs are (x, weights) and perhaps a bias."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from dynfuse.ir.components.base import Component, Family, pointwise, require_image
from dynfuse.ir.errors import require
from dynfuse.ir.settings import ConvSettings
from dynfuse.ir.types import (
    BYTES,
    UNKNOWN,
    Quant,
    Shape,
    TensorType,
    broadcast_shapes,
    is_float,
    sizes_agree,
)
from dynfuse.ir.window import Slide, Window

Position = TypeVar("Position")


def sum_type(shape: Shape, inputs: Sequence[TensorType], channel_axis: int) -> TensorType:
    """The type of x times weights plus a bias. Floats keep x's dtype, and 8-bit operands give int32."""
    x, weights, *bias = inputs
    for b in bias:
        require(
            b.rank == 1 and sizes_agree(b.shape[0], shape[-1]),
            f"the bias must have shape ({shape[-1]},), not {b.shape}",
        )
    if is_float(x.dtype):
        require(all(is_float(t.dtype) for t in inputs), f"a {x.dtype} input needs float weights and bias")
        return TensorType(shape, x.dtype)
    require(all(b.dtype == "int32" for b in bias), f"a {x.dtype} input needs an int32 bias")
    if x.dtype not in BYTES:
        require(x.dtype == weights.dtype != "int16", f"{x.dtype} times {weights.dtype} is not supported")
        require(not (x.quant or weights.quant or bias), f"{x.dtype} operands take no quantisation and no bias")
        return TensorType(shape, x.dtype)
    require(weights.dtype in BYTES, f"a {x.dtype} input needs uint8 or int8 weights, not {weights.dtype}")
    require(x.quant is None or x.quant.channels == 1, "the input needs one scale and zero point, not one a channel")
    weights.check_quant_axis(channel_axis)
    return TensorType(shape, "int32", Quant(x.scale * weights.quant.scales) if x.quant and weights.quant else None)


class Contraction(Component):
    family = Family.CONTRACTION
    input_counts = (2, 3)
    settings: ConvSettings | None

    @abstractmethod
    def slides(self, *inputs: TensorType) -> tuple[Slide, Slide]: ...

    @abstractmethod
    def weight_position(self, output: Position, y: Position, x: Position, channel: Position) -> tuple[Position, ...]:
        """Where the weights keep this output channel's tap, batch axes aside."""


@dataclass(frozen=True)
class Conv2d(Contraction):
    """Weights are (out, kh, kw, in / groups)."""

    window: Window
    groups: int = 1
    settings: ConvSettings | None = None
    kind = "conv2d"

    def result_type(self, *inputs: TensorType) -> TensorType:
        x, weights = inputs[:2]
        require_image(x)
        require(weights.rank == 4, f"the weights must be (out, kh, kw, in / groups), not {weights.shape}")
        require(weights.is_static and weights.size, f"the weights' shape {weights.shape} must be known and not empty")
        outputs, depth = weights.shape[0], weights.shape[3]
        require(
            isinstance(self.groups, int) and self.groups >= 1 and outputs % self.groups == 0,
            f"groups={self.groups!r} must be a positive divisor of the {outputs} output channels",
        )
        require(
            sizes_agree(x.shape[3], depth * self.groups),
            f"weights {weights.shape} with groups={self.groups} take {depth * self.groups} channels, not {x.shape[3]}",
        )
        rows, columns = self.slides(*inputs)
        return sum_type((x.shape[0], rows.output, columns.output, outputs), inputs, 0)

    def slides(self, *inputs: TensorType) -> tuple[Slide, Slide]:
        return self.window.slides(inputs[0].shape[1:3], inputs[1].shape[1:3])

    def weight_position(self, output: Position, y: Position, x: Position, channel: Position) -> tuple[Position, ...]:
        return output, y, x, channel


@dataclass(frozen=True)
class Gemm(Contraction):
    """(..., m, k) times (k, n) or (..., k, n). Leading axes broadcast."""

    settings: ConvSettings | None = None
    kind = "gemm"

    def result_type(self, *inputs: TensorType) -> TensorType:
        a, b = inputs[:2]
        require(a.rank >= 2 and b.rank >= 2, f"it multiplies (..., m, k) by (..., k, n), not {a.shape} by {b.shape}")
        require(sizes_agree(a.shape[-1], b.shape[-2]), f"the inner sizes of {a.shape} and {b.shape} differ")
        require(b.shape[-1] != UNKNOWN or not b.quant or b.quant.channels == 1, "per-channel scales need a known n")
        return sum_type((*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), inputs, -1)

    def slides(self, *inputs: TensorType) -> tuple[Slide, Slide]:
        return pointwise(inputs[0])

    def weight_position(self, output: Position, y: Position, x: Position, channel: Position) -> tuple[Position, ...]:
        return channel, output
