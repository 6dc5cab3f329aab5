"""Row reductions: each output reads the whole of some axes."""

import math
from dataclasses import dataclass

import numpy as np

from dynfuse.ir import formulas
from dynfuse.ir.components.base import Component, Family, pointwise
from dynfuse.ir.components.stencils import sum_of
from dynfuse.ir.errors import require
from dynfuse.ir.maths import Maths, Operand
from dynfuse.ir.types import BYTES, Array, Quant, TensorType, integer_range, is_float
from dynfuse.ir.window import Slide


@dataclass(frozen=True)
class Reduction(Component):
    """`axes` are sorted and not negative. The result keeps them, with size 1 if they are summed away."""

    axes: tuple[int, ...]
    family = Family.REDUCTION

    def slides(self, *inputs: TensorType) -> tuple[Slide, Slide] | None:
        return pointwise(inputs[0]) if self.axes == (inputs[0].rank - 1,) else None

    def length(self, x: TensorType) -> int:
        return math.prod(x.shape[axis] for axis in self.axes)

    def reduced(self, x: TensorType) -> TensorType:
        require(x.quant is None or x.quant.channels == 1, "it takes one scale and zero point, not one a channel")
        return x.with_shape([1 if axis in self.axes else size for axis, size in enumerate(x.shape)])


@dataclass(frozen=True)
class Reduce(Reduction):
    """Sum, mean, max or min. Plain integers wrap, and their mean is truncated."""

    function: str

    @property
    def kind(self) -> str:
        return self.function

    def result_type(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require(self.function in ("sum", "mean", "max", "min"), f"there is no reduction {self.function!r}")
        require(not (x.quant and self.function == "mean"), "a quantised mean is a sum and an output stage")
        return sum_of(self.reduced(x)) if self.function == "sum" else self.reduced(x)


@dataclass(frozen=True)
class ArgMax(Reduction):
    """The position of the first maximum, or of the last. NaN counts as the maximum."""

    dtype: str = "int64"
    last: bool = False
    kind = "argmax"

    def result_type(self, *inputs: TensorType) -> TensorType:
        require(self.dtype in ("int32", "int64"), f"it gives int32 or int64, not {self.dtype}")
        require(self.length(inputs[0]), "an empty axis has no maximum")
        return TensorType(self.reduced(inputs[0]).shape, self.dtype)


@dataclass(frozen=True)
class Softmax(Reduction):
    """softmax(beta * x). An 8-bit one sums a table of integers, so every target gives the same bits."""

    beta: float = 1.0
    quant: Quant | None = None
    kind = "softmax"

    def result_type(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require(0 < self.beta < math.inf, f"beta={self.beta} must be positive")
        if is_float(x.dtype):
            return TensorType(x.shape, x.dtype, self.quant)
        require(x.dtype in BYTES and x.quant and self.quant, "an integer softmax takes 8 bits, and needs its quant=")
        require(self.reduced(x).scale and self.quant and self.quant.channels == 1, "it gives one scale")
        return TensorType(x.shape, x.dtype, self.quant)

    def half_bits(self, x: TensorType) -> int:
        """The table's entries are summed as two halves of this many bits, which cannot overflow."""
        return min(15, 31 - self.length(x).bit_length())

    def table(self, x: TensorType) -> Array:
        """exp(-steps below the maximum), in fixed point."""
        return np.asarray(np.rint(np.exp(-np.arange(256) * self.beta * x.scale) * 4 ** self.half_bits(x)), np.int32)

    def share(self, m: Maths, x: TensorType, entry: Operand, high_sum: Operand, low_sum: Operand) -> Operand:
        result = self.result_type(x)
        total = m.convert(high_sum, "float32") * float(2 ** self.half_bits(x)) + m.convert(low_sum, "float32")
        steps = m.convert(entry, "float32") * (m.constant(np.asarray(1 / result.scale)) / total)
        return m.clip(m.nearest_int(formulas.confine(m, steps, 0, 512)) + result.zero_point, *integer_range(x.dtype))


@dataclass(frozen=True)
class Normalize(Reduction):
    """(x - mean) / sqrt(variance + epsilon): layer normalisation before its scale and bias."""

    epsilon: float = 1e-5
    kind = "layer_norm"

    def result_type(self, *inputs: TensorType) -> TensorType:
        require(is_float(inputs[0].dtype), f"it takes floats, not {inputs[0].dtype}")
        return inputs[0]
