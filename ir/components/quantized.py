"""Maps into, out of and between quantised types."""

from dataclasses import dataclass

import numpy as np

from dynfuse.ir import formulas
from dynfuse.ir.components.maps import Map, Types
from dynfuse.ir.errors import require
from dynfuse.ir.maths import Maths, Operand
from dynfuse.ir.settings import OutputStage, fixed_point
from dynfuse.ir.types import (
    BYTES,
    FLOATS,
    QUANTIZED,
    Array,
    Quant,
    TensorType,
    broadcast_shapes,
    integer_range,
    is_float,
    sizes_agree,
)

SATURATED_STEPS = 2**17  # from any zero point


def _zero_point(m: Maths, quant: Quant, rank: int) -> Operand:
    zero = quant.zero_point
    return zero if isinstance(zero, int) else m.constant(quant.spread(quant.zero_points, rank))


def _checked(x: TensorType) -> TensorType:
    if x.quant and x.quant.axis is None:
        x.check_quant_axis(-1)
    return x


@dataclass(frozen=True)
class Quantize(Map):
    """Floats to integers: divide by the scale, round, add the zero point and saturate."""

    quant: Quant
    dtype: str
    ties_away: bool = False
    kind = "quantize"

    def result_type(self, *inputs: TensorType) -> TensorType:
        require(is_float(inputs[0].dtype), f"it takes floats, not {inputs[0].dtype}")
        require(self.dtype in QUANTIZED, f"it gives {', '.join(QUANTIZED)}, not {self.dtype}")
        return _checked(TensorType(inputs[0].shape, self.dtype, self.quant))

    def formula(self, m: Maths, types: Types, *operands: Operand) -> Operand:
        rank = types[0].rank
        steps = operands[0] / m.constant(self.quant.spread(self.quant.scales, rank))
        return self.stored(m, formulas.confine(m, steps, -SATURATED_STEPS, SATURATED_STEPS), rank)

    def stored(self, m: Maths, steps: Operand, rank: int) -> Operand:
        """From the quotient, which must fit int32 with room for the zero point."""
        rounded = formulas.round_away(m, steps) if self.ties_away else m.nearest_int(steps)
        return m.clip(rounded + _zero_point(m, self.quant, rank), *integer_range(self.dtype))


@dataclass(frozen=True)
class Dequantize(Map):
    dtype: str = "float32"
    kind = "dequantize"

    def result_type(self, *inputs: TensorType) -> TensorType:
        require(_checked(inputs[0]).quant, f"its {inputs[0]} input has no quantisation")
        require(self.dtype in FLOATS, f"it gives floats, not {self.dtype}")
        return TensorType(inputs[0].shape, self.dtype)

    def formula(self, m: Maths, types: Types, *operands: Operand) -> Operand:
        quant, rank = types[0].quant, types[0].rank
        assert quant
        steps = m.convert(operands[0] - _zero_point(m, quant, rank), "float32")
        return steps * m.constant(quant.spread(quant.scales, rank))


@dataclass(frozen=True)
class Requantize(Map):
    """An output stage. Its inputs are the sums and perhaps a bias; an 8- or 16-bit input loses its zero point first."""

    stage: OutputStage
    quant: Quant | None = None
    kind = "output_stage"
    input_counts = (1, 2)

    def result_type(self, *inputs: TensorType) -> TensorType:
        x, *bias = inputs
        require(x.dtype in ("int32", *QUANTIZED), f"it takes int32 sums, not {x.dtype}")
        require(isinstance(x.zero_point, int), "it takes one zero point")
        channels = x.shape[-1] if x.shape else 1
        for b in bias:
            require(
                b.dtype == "int32" and b.rank == 1 and sizes_agree(b.shape[0], channels) and x.rank,
                f"the bias must be int32[{channels}], not {b}",
            )
        require(
            self.stage.channels == 1 or sizes_agree(self.stage.channels, channels),
            f"{self.stage.channels} multipliers do not fit {channels} channels",
        )
        return _checked(TensorType(x.shape, self.stage.dtype, self.quant))

    def formula(self, m: Maths, types: Types, *operands: Operand) -> Operand:
        stage, (low, high) = self.stage, self.stage.bounds
        x = operands[0] - types[0].zero_point
        for bias in operands[1:]:
            x = m.add_saturating(x, bias)
        multiplier, shift = np.asarray(stage.multiplier), np.asarray(stage.shift)
        if stage.rounding == "integer":
            return m.clip(self._integer_scale(m, m.add_saturating(x, stage.offset), multiplier, shift), low, high)
        bounds = low - stage.offset, high - stage.offset
        if not stage.rounding.startswith("float"):
            return m.scale_fixed(x, multiplier, shift, stage.rounding, bounds) + stage.offset
        scaled = m.convert(x, "float32") * m.constant(stage.float_scale)
        if stage.rounding == "float_away":
            return formulas.round_away(m, m.clip(scaled + float(stage.offset), low, high))
        if np.abs(stage.float_scale).max() >= 1:  # a smaller scale cannot leave the int32 range
            scaled = m.clip(scaled, *bounds)
        return m.clip(m.nearest_int(scaled), *bounds) + stage.offset

    @staticmethod
    def _integer_scale(m: Maths, x: Operand, multiplier: Array, shift: Array) -> Operand:
        """(x * multiplier) >> shift, where the product saturates."""
        size = np.maximum(np.abs(multiplier), 1)
        least = -np.where(multiplier < 0, 2**31 - 1, 2**31) // size + (
            np.where(multiplier < 0, 2**31 - 1, 2**31) % size > 0
        )
        most = np.minimum(np.where(multiplier < 0, 2**31, 2**31 - 1) // size, 2**31 - 1)
        above = m.constant(np.where(multiplier < 0, -(2**31), np.sign(multiplier) * (2**31 - 1)))
        below = m.constant(np.where(multiplier < 0, 2**31 - 1, np.sign(multiplier) * -(2**31)))
        product = m.where(
            x > m.constant(most), above, m.where(x < m.constant(least), below, x * m.constant(multiplier))
        )
        return product >> m.constant(np.minimum(shift, 31))


@dataclass(frozen=True)
class QuantizedArithmetic(Map):
    """Add, subtract or multiply 8-bit tensors in fixed point, as TFLite does."""

    operator: str
    quant: Quant
    input_counts = (2, 2)

    @property
    def kind(self) -> str:
        return self.operator

    def result_type(self, *inputs: TensorType) -> TensorType:
        a, b = inputs
        require(self.operator in ("add", "sub", "mul"), "it has no fixed-point form; dequantize first")
        require(a.dtype == b.dtype and a.dtype in BYTES, f"it takes two uint8 or two int8 tensors, not {a} and {b}")
        result = TensorType(broadcast_shapes(a.shape, b.shape), a.dtype, self.quant)
        require(
            all(x.quant and x.quant.channels == 1 for x in (a, b, result)), "each tensor needs one scale and zero point"
        )
        require(max(a.scale * b.scale, a.scale, b.scale) < 2**30 * result.scale, "the result's scale is too small")
        return result

    def formula(self, m: Maths, types: Types, *operands: Operand) -> Operand:
        result = self.result_type(*types)
        a, b = (x - t.zero_point for x, t in zip(operands, types, strict=True))
        scale_a, scale_b = (t.scale for t in types)

        def rescale(x: Operand, scale: float, bounds: tuple[int, int] | None = None) -> Operand:
            multiplier, shift = fixed_point(scale)
            return m.scale_fixed(x, np.asarray(multiplier), np.asarray(shift), "double", bounds)

        if self.operator == "mul":
            exact, scale = a * b, scale_a * scale_b / result.scale
        else:
            common = 2 * max(scale_a, scale_b)
            a, b = (
                x << 19 if 2 * s == common else rescale(x << 20, s / common) for x, s in ((a, scale_a), (b, scale_b))
            )
            exact, scale = a + b if self.operator == "add" else a - b, common / (2**20 * result.scale)
        low, high = integer_range(result.dtype)
        return rescale(exact, scale, (low - result.zero_point, high - result.zero_point)) + result.zero_point


@dataclass(frozen=True, eq=False)
class Lookup(Map):
    """Any function of an 8-bit tensor. The table starts at the dtype's lowest value."""

    table: Array
    quant: Quant | None
    function: str = "lookup"

    @property
    def kind(self) -> str:
        return self.function

    def result_type(self, *inputs: TensorType) -> TensorType:
        require(inputs[0].dtype in BYTES and self.table.shape == (256,), "a table maps the 256 values of an 8-bit type")
        return TensorType(inputs[0].shape, self.table.dtype.name, self.quant)

    def formula(self, m: Maths, types: Types, *operands: Operand) -> Operand:
        return m.lookup(self.table, operands[0] - integer_range(types[0].dtype)[0])
