"""Stencils: each output reads a few pixels of one channel."""

import math
from dataclasses import dataclass

import numpy as np

from dynfuse.ir.components.base import Component, Family, require_image
from dynfuse.ir.components.contractions import sum_type
from dynfuse.ir.errors import require
from dynfuse.ir.maths import Maths, Operand
from dynfuse.ir.settings import DepthwiseConv2dSettings
from dynfuse.ir.types import BYTES, UNKNOWN, Array, Quant, TensorType, is_float
from dynfuse.ir.window import MAX_SPAN, Slide, Window


class Stencil(Component):
    family = Family.STENCIL

    @property
    def is_channelwise(self) -> bool:
        return True


@dataclass(frozen=True)
class DepthwiseConv2d(Stencil):
    """Weights are (kh, kw, channels * multiplier). Output channel o reads input channel o // multiplier."""

    window: Window
    settings: DepthwiseConv2dSettings | None = None
    kind = "depthwise_conv2d"
    input_counts = (2, 3)

    def result_type(self, *inputs: TensorType) -> TensorType:
        x, weights = inputs[:2]
        require_image(x)
        require(weights.rank == 3, f"the weights must be (kh, kw, channels * multiplier), not {weights.shape}")
        require(weights.is_static and weights.size, f"the weights' shape {weights.shape} must be known and not empty")
        require(
            x.shape[3] == UNKNOWN or (x.shape[3] and weights.shape[2] % x.shape[3] == 0),
            f"the weights' {weights.shape[2]} channels are not a multiple of the input's {x.shape[3]}",
        )
        require(is_float(x.dtype) or x.dtype in BYTES, f"it takes floats or 8-bit integers, not {x.dtype}")
        rows, columns = self.slides(*inputs)
        return sum_type((x.shape[0], rows.output, columns.output, weights.shape[2]), inputs, 2)

    def slides(self, *inputs: TensorType) -> tuple[Slide, Slide]:
        return self.window.slides(inputs[0].shape[1:3], inputs[1].shape[:2])


def sum_of(x: TensorType) -> TensorType:
    """The type of a sum of x's elements. A quantised tensor loses its zero point and sums in int32."""
    return TensorType(x.shape, "int32", Quant(x.scale)) if x.quant else x


@dataclass(frozen=True)
class Pool(Stencil):
    """Max, average or sum over a window. An integer average divides the stored values' sum, ties away from zero."""

    function: str
    size: tuple[int, ...]
    window: Window
    count_padding: bool = False

    @property
    def kind(self) -> str:
        return f"{self.function}_pool2d"

    def result_type(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require_image(x)
        require(self.function in ("max", "average", "sum"), f"there is no {self.function!r} pool")
        require(is_float(x.dtype) or x.dtype in BYTES, f"it takes floats or 8-bit integers, not {x.dtype}")
        require(x.quant is None or x.quant.channels == 1, "it takes one scale and zero point, not one a channel")
        require(is_float(x.dtype) or self.function != "sum" or x.quant, "an 8-bit sum needs a quantisation")
        require(is_float(x.dtype) or self.size[0] * self.size[1] < 2**23, f"a sum over {self.size} can overflow")
        require(
            not x.is_static or math.prod(self.size) <= max(MAX_SPAN, math.prod(x.shape[1:3])),
            f"a window of {self.size} is larger than its image, and past the limit of {MAX_SPAN} taps",
        )
        rows, columns = self.slides(x)
        result = sum_of(x) if self.function == "sum" else x
        return result.with_shape((x.shape[0], rows.output, columns.output, x.shape[3]))

    def slides(self, *inputs: TensorType) -> tuple[Slide, Slide]:
        return self.window.slides(inputs[0].shape[1:3], self.size)


COORDINATES = ("half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel", "half_pixel_symmetric")
NEAREST_RULES = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
FRACTION_BITS = 10  # of TFLite's int8 bilinear coordinates


def nearest_indices(positions: Array, rule: str) -> Array:
    shifted = positions.round(9)  # so that exact ties stay ties
    shifted += {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rule, 0)
    return np.asarray(np.ceil(shifted) if rule in ("ceil", "round_prefer_floor") else np.floor(shifted), np.int32)


@dataclass(frozen=True)
class Resize(Stencil):
    """Nearest or bilinear. `scales`, if given, replace size / input size in the coordinates, as in ONNX."""

    size: tuple[int, ...]
    mode: str = "bilinear"
    coordinates: str = "half_pixel"
    nearest: str = "round_prefer_ceil"
    scales: tuple[float, ...] | None = None

    @property
    def kind(self) -> str:
        return f"resize_{self.mode}"

    def result_type(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require_image(x)
        for value, allowed in (
            (self.mode, ("nearest", "bilinear")),
            (self.coordinates, COORDINATES),
            (self.nearest, NEAREST_RULES),
        ):
            require(value in allowed, f"{value!r} must be one of {', '.join(allowed)}")
        require(0 not in x.shape[1:3], f"an empty image {x.shape} cannot be resized")
        require(self.mode == "nearest" or is_float(x.dtype) or x.dtype in BYTES, f"it cannot blend {x.dtype}")
        return x.with_shape((x.shape[0], *self.size, x.shape[3]))

    def samples(self, x: TensorType, axis: int) -> tuple[Array, Array, Array]:
        """For each output row (axis 0) or column (1): the two input positions, and the second one's weight."""
        length, last = x.shape[1 + axis], x.shape[1 + axis] - 1
        if self.mode == "bilinear" and x.dtype == "int8":
            position = self._fixed_positions(length, self.size[axis])
            first = np.clip(position >> FRACTION_BITS, 0, last)
            return first, np.clip(-(-position >> FRACTION_BITS), 0, last), position - (first << FRACTION_BITS)
        if self.mode == "nearest":
            first = np.clip(nearest_indices(self.positions(length, axis, np.float64), self.nearest), 0, last)
            return first, first, np.zeros(first.shape, np.float32)
        # uint8 follows TFLite to the bit: float32 coordinates that are not clipped.
        exact = x.dtype != "uint8"
        position = (
            np.clip(self.positions(length, axis, np.float64), 0, last)
            if exact
            else self.positions(length, axis, np.float32)
        )
        first, second = (np.clip(rounded(position), 0, last).astype(np.int32) for rounded in (np.floor, np.ceil))
        return first, second, (position - first.astype(position.dtype)).astype(np.float32)

    def positions(self, length: int, axis: int, real: type[np.floating]) -> Array:
        """Where each output row or column lies in the input."""
        size = self.size[axis]
        index = np.arange(size).astype(real)
        step = real(1 / self.scales[axis]) if self.scales else real(length) / real(size)
        extent = length * self.scales[axis] if self.scales else size
        if self.coordinates == "align_corners":
            return np.asarray(index * (real(length - 1) / real(size - 1) if size > 1 else real(0)))
        if self.coordinates == "asymmetric":
            return np.asarray(index * step)
        if self.coordinates == "pytorch_half_pixel" and size == 1:
            return index
        centring = length / 2 * (1 - size / extent) if self.coordinates == "half_pixel_symmetric" else 0
        return np.asarray((index + real(0.5)) * step - real(0.5) + real(centring))

    def _fixed_positions(self, length: int, size: int) -> Array:
        corners = self.coordinates == "align_corners" and size > 1
        step = (((length - corners) << FRACTION_BITS) + (size - corners) // 2) // (size - corners)
        centring = step // 2 - (1 << FRACTION_BITS - 1) if "half_pixel" in self.coordinates else 0
        return np.arange(size) * step + centring

    @staticmethod
    def blend(m: Maths, dtype: str, corners: list[Operand], down: Operand, right: Operand) -> Operand:
        """Corners are top left, bottom left, top right and bottom right."""
        one = 1 << FRACTION_BITS if dtype == "int8" else 1.0
        a, b, c, d = corners if dtype != "uint8" else [m.convert(corner, "float32") for corner in corners]
        up, left = one - down, one - right
        total = a * up * left + b * down * left + c * up * right + d * down * right
        if dtype == "int8":
            return m.clip((total + (total >> 31) + (1 << 2 * FRACTION_BITS - 1)) >> 2 * FRACTION_BITS, -128, 127)
        return m.clip(m.convert(total + 0.5, "int32"), 0, 255) if dtype == "uint8" else total
