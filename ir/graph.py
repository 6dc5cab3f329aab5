"""`Graph`: one method for each component that users build with."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dynfuse.ir.components import maps
from dynfuse.ir.dag import Dag, Tensor
from dynfuse.ir.deferred import Deferred
from dynfuse.ir.errors import require
from dynfuse.ir.maths import Formula
from dynfuse.ir.recording import record
from dynfuse.ir.settings import ConvSettings, DepthwiseConv2dSettings, GemmInfo, OutputStage, fixed_point
from dynfuse.ir.types import BYTES, UNKNOWN, Quant, TensorType, dtype_name, integer_range, is_float, normal_axis
from dynfuse.ir.window import Padding, Pair, Window, integers

if TYPE_CHECKING:
    from dynfuse.ir import gemm, reference
    from dynfuse.ir.components import contractions, quantized, reductions, stencils, views
else:
    gemm, reference = (Deferred(f"dynfuse.ir.{name}") for name in ("gemm", "reference"))
    contractions, quantized, reductions, stencils, views = (
        Deferred(f"dynfuse.ir.components.{name}")
        for name in ("contractions", "quantized", "reductions", "stencils", "views")
    )

Data = Tensor | ArrayLike
Axes = int | Sequence[int] | None
Slices = Sequence[slice]


class Graph(Dag):
    """Images are NHWC. Each method checks its inputs at once, and returns the new tensor."""

    # Contractions and stencils

    def conv2d(
        self,
        x: Tensor,
        weights: Data,
        bias: Data | None = None,
        *,
        stride: Pair = 1,
        dilation: Pair = 1,
        padding: Padding = "valid",
        ceil_mode: bool = False,
        groups: int = 1,
        settings: ConvSettings | None = None,
        out_channels: int | None = None,
        name: str | None = None,
    ) -> Tensor:
        """`weights` are (out, kh, kw, in / groups). 8-bit operands give int32 sums."""
        require(isinstance(settings, ConvSettings | None), f"conv2d cannot take {type(settings).__name__} as settings")
        conv = contractions.Conv2d(Window.of(stride, dilation, padding, ceil_mode), groups, settings)
        _check_out_channels(out_channels, settings)
        self._require_own([x])
        operands = self._parameters(weights, bias)
        if isinstance(settings, GemmInfo):
            return self.compose(
                conv.kind, name, lambda: gemm.conv2d(self, conv, settings, x, *operands, outputs=out_channels)
            )
        return self.apply(conv, x, *operands, name=name)

    def depthwise_conv2d(
        self,
        x: Tensor,
        weights: Data,
        bias: Data | None = None,
        *,
        stride: Pair = 1,
        dilation: Pair = 1,
        padding: Padding = "valid",
        ceil_mode: bool = False,
        settings: DepthwiseConv2dSettings | None = None,
        name: str | None = None,
    ) -> Tensor:
        """`weights` are (kh, kw, channels * multiplier). 8-bit operands give int32 sums."""
        require(
            isinstance(settings, DepthwiseConv2dSettings | None),
            f"depthwise_conv2d takes DepthwiseConv2dSettings, not {type(settings).__name__}",
        )
        conv = stencils.DepthwiseConv2d(Window.of(stride, dilation, padding, ceil_mode), settings)
        return self.apply(conv, x, *self._parameters(weights, bias), name=name)

    def gemm(
        self,
        a: Data,
        b: Data,
        bias: Data | None = None,
        *,
        info: GemmInfo | None = None,
        out_channels: int | None = None,
        name: str | None = None,
    ) -> Tensor:
        """(..., m, k) times (k, n) or (..., k, n). `out_channels` is n, for a B whose fixed format has padded it."""
        require(isinstance(info, GemmInfo | None), f"gemm takes a GemmInfo, not {type(info).__name__}")
        _check_out_channels(out_channels, info)
        operands = self._tensors(a) + self._parameters(b, bias)
        if info:
            return self.compose("gemm", name, lambda: gemm.gemm(self, info, *operands, outputs=out_channels))
        return self.apply(contractions.Gemm(), *operands, name=name)

    def pool2d(
        self,
        x: Tensor,
        function: str,
        size: Pair,
        *,
        stride: Pair | None = None,
        dilation: Pair = 1,
        padding: Padding = "valid",
        ceil_mode: bool = False,
        count_padding: bool = False,
        name: str | None = None,
    ) -> Tensor:
        """`function` is "max", "average" or "sum". The stride is `size` unless given."""
        window = Window.of(size if stride is None else stride, dilation, padding, ceil_mode)
        return self.apply(stencils.Pool(function, integers("size", size, 2, 1), window, count_padding), x, name=name)

    def resize(
        self,
        x: Tensor,
        size: Pair,
        mode: str = "bilinear",
        *,
        coordinates: str = "half_pixel",
        nearest: str = "round_prefer_ceil",
        name: str | None = None,
    ) -> Tensor:
        """To (height, width). `coordinates` and `nearest` have ONNX's meanings."""
        return self.apply(stencils.Resize(integers("size", size, 2, 1), mode, coordinates, nearest), x, name=name)

    # Maps

    def activation(
        self,
        x: Tensor,
        function: str,
        a: float | None = None,
        b: float | None = None,
        *,
        quant: Quant | None = None,
        name: str | None = None,
    ) -> Tensor:
        """On a quantised tensor it works on real values; ReLU and its kin keep the quantisation unless given one."""
        self._require_own([x])
        activation = maps.Activation.of(function, a, b)
        if x.quant is None:
            require(quant is None, f"{activation.kind}: quant= needs a quantised input; use quantize")
            return self.apply(activation, x, name=name)
        if (clamp := activation.as_clamp()) and quant in (None, x.quant):
            return self.clamp(x, clamp.low, clamp.high, name=name)
        quant = x.quant if quant is None and activation.function == "identity" else quant
        require(quant, f"{activation.kind}: a quantised result needs its quant=")
        require(
            x.dtype in BYTES and x.quant.channels == 1, f"{activation.kind} takes 8 bits with one scale, not {x.type}"
        )
        assert quant
        steps = [quantized.Dequantize(), activation, quantized.Quantize(quant, x.dtype, ties_away=True)]
        return self.apply(quantized.Lookup(reference.tabulate(x.type, steps), quant, activation.kind), x, name=name)

    def clamp(
        self, x: Tensor, low: float | None = None, high: float | None = None, *, name: str | None = None
    ) -> Tensor:
        """Bounds are real values."""
        self._require_own([x])
        bounds = [bound.item() if isinstance(bound, np.generic) else bound for bound in (low, high)]
        require(all(isinstance(bound, Real | None) for bound in bounds), f"clamp: the bounds {bounds} must be numbers")
        if x.quant:
            bounds = [None if bound is None else _stored(bound, x.type) for bound in bounds]
        return self.apply(maps.Clamp(*bounds), x, name=name)

    def arithmetic(
        self, operator: str, a: Data, b: Data, *, quant: Quant | None = None, name: str | None = None
    ) -> Tensor:
        """add, sub, mul, div, floor_div, maximum, minimum, pow or prelu, with NumPy's broadcasting."""
        a, b = self._operand(a, like=b), self._operand(b, like=a)
        if not (a.quant or b.quant):
            require(quant is None, f"{operator}: quant= needs quantised inputs; use quantize")
            return self.apply(maps.Arithmetic(operator), a, b, name=name)
        require(quant, f"{operator} of {a.name!r} and {b.name!r}: a quantised result needs its quant=")
        assert quant
        if operator in ("add", "sub", "mul"):
            return self.apply(quantized.QuantizedArithmetic(operator, quant), a, b, name=name)
        real = self.arithmetic(operator, self.dequantize(a), self.dequantize(b))
        return self.quantize(real, quant, a.dtype, rounding="float_away", name=name)

    def add(self, a: Data, b: Data, *, quant: Quant | None = None, name: str | None = None) -> Tensor:
        return self.arithmetic("add", a, b, quant=quant, name=name)

    def sub(self, a: Data, b: Data, *, quant: Quant | None = None, name: str | None = None) -> Tensor:
        return self.arithmetic("sub", a, b, quant=quant, name=name)

    def mul(self, a: Data, b: Data, *, quant: Quant | None = None, name: str | None = None) -> Tensor:
        return self.arithmetic("mul", a, b, quant=quant, name=name)

    def div(self, a: Data, b: Data, *, quant: Quant | None = None, name: str | None = None) -> Tensor:
        return self.arithmetic("div", a, b, quant=quant, name=name)

    def map(self, formula: Formula, *operands: Data, name: str | None = None) -> Tensor:
        """Your own elementwise operator: `formula(m, *operands)`, written with operators and `m`'s functions."""
        require(operands, "a formula needs at least one tensor")
        custom = maps.Custom(record(formula, len(operands)))
        return self.apply(custom, *(self._operand(x, like=operands[0]) for x in operands), name=name)

    def cast(self, x: Tensor, dtype: DTypeLike, *, saturate: bool = False, name: str | None = None) -> Tensor:
        return self.apply(maps.Cast(dtype_name(dtype), saturate), x, name=name)

    def batch_norm(
        self,
        x: Tensor,
        scale: ArrayLike,
        bias: ArrayLike,
        mean: ArrayLike,
        variance: ArrayLike,
        *,
        epsilon: float = 1e-5,
        name: str | None = None,
    ) -> Tensor:
        """Over the last axis. After a convolution it folds into the weights."""
        factor = np.asarray(scale, np.float64) / np.sqrt(np.asarray(variance, np.float64) + epsilon)
        return self.add(self.mul(x, factor), np.asarray(bias, np.float64) - np.asarray(mean) * factor, name=name)

    def output_stage(
        self,
        x: Tensor,
        stage: OutputStage,
        bias: Data | None = None,
        *,
        quant: Quant | None = None,
        name: str | None = None,
    ) -> Tensor:
        require(isinstance(stage, OutputStage), f"output_stage takes an OutputStage, not {type(stage).__name__}")
        return self.apply(quantized.Requantize(stage, quant), x, *self._tensors(bias), name=name)

    def quantize(
        self,
        x: Tensor,
        quant: Quant,
        dtype: DTypeLike = "uint8",
        *,
        bias: Data | None = None,
        rounding: str | None = None,
        name: str | None = None,
    ) -> Tensor:
        """Floats round with "float" (ties to even) or "float_away". Integers go through an output stage."""
        self._require_own([x])
        require(isinstance(quant, Quant), f"quantize takes a Quant, not {type(quant).__name__}")
        if is_float(x.dtype):
            require(bias is None, "quantize: only int32 sums take a bias")
            require(rounding in (None, "float", "float_away"), f"quantize: floats have no {rounding!r} rounding")
            return self.apply(quantized.Quantize(quant, dtype_name(dtype), rounding == "float_away"), x, name=name)
        require(x.quant, f"quantize: {x.name!r} has no quantisation to derive a stage from; use output_stage")
        assert x.quant
        result = TensorType(x.type.shape, dtype_name(dtype), quant)
        for side in (x.type, result):
            side.check_quant_axis(-1)
        stage = OutputStage.from_scale(
            x.quant.scales / quant.scales, result.zero_point, result.dtype, rounding or "double"
        )
        return self.output_stage(x, stage, bias, quant=quant, name=name)

    def dequantize(self, x: Tensor, dtype: DTypeLike = "float32", *, name: str | None = None) -> Tensor:
        return self.apply(quantized.Dequantize(dtype_name(dtype)), x, name=name)

    # Row reductions

    def reduce(
        self, x: Tensor, function: str, axis: Axes = None, *, keepdims: bool = False, name: str | None = None
    ) -> Tensor:
        """`function` is "sum", "mean", "max" or "min". A quantised sum is int32."""
        return self._reduced(reductions.Reduce(self._axes(x, axis), function), x, keepdims, name)

    def mean(
        self,
        x: Tensor,
        axis: Axes = None,
        *,
        keepdims: bool = False,
        quant: Quant | None = None,
        name: str | None = None,
    ) -> Tensor:
        """A quantised mean keeps the quantisation unless given one, and rounds as TFLite's does."""
        axes = self._axes(x, axis)
        if x.quant is None:
            require(quant is None, "mean: quant= needs a quantised input; use quantize")
            return self.reduce(x, "mean", axes, keepdims=keepdims, name=name)
        sizes = [x.type.shape[axis] for axis in axes]
        require(min(sizes, default=1) > 0, f"mean: a quantised mean needs known, non-empty axes, not {x.shape}")
        result, count = replace(x.type, quant=quant or x.quant), math.prod(sizes)
        multiplier, shift = fixed_point(x.type.scale / result.scale)
        extra = max(0, min(count.bit_length() - 1, 32, 31 - shift))
        stage = OutputStage((multiplier << extra) // count, shift + extra, result.zero_point, dtype=x.dtype)
        sums = self.reduce(x, "sum", axes, keepdims=True)
        mean = self.output_stage(sums, stage, quant=result.quant, name=name if keepdims else None)
        return mean if keepdims else self.apply(views.DropAxes((), axes), mean, name=name)

    def argmax(
        self,
        x: Tensor,
        axis: int = -1,
        *,
        keepdims: bool = False,
        dtype: DTypeLike = "int64",
        last: bool = False,
        name: str | None = None,
    ) -> Tensor:
        return self._reduced(reductions.ArgMax(self._axes(x, axis), dtype_name(dtype), last), x, keepdims, name)

    def softmax(
        self, x: Tensor, axis: Axes = -1, *, beta: float = 1.0, quant: Quant | None = None, name: str | None = None
    ) -> Tensor:
        """An 8-bit result has steps of 1/256 from its lowest value, unless given a `quant`."""
        axes = self._axes(x, axis)
        if x.quant and quant is None:
            quant = Quant(1 / 256, integer_range(x.dtype)[0])
        return self.apply(reductions.Softmax(axes, float(beta), quant), x, name=name)

    def layer_norm(self, x: Tensor, axis: Axes = -1, *, epsilon: float = 1e-5, name: str | None = None) -> Tensor:
        """To zero mean and unit variance. A scale and a bias applied to the result fuse with it."""
        return self.apply(reductions.Normalize(self._axes(x, axis), float(epsilon)), x, name=name)

    # Views

    def reshape(self, x: Tensor, shape: int | Sequence[int], *, name: str | None = None) -> Tensor:
        shape = shape if isinstance(shape, Sequence | np.ndarray) else (shape,)
        require(
            all(isinstance(n, int | np.integer) for n in shape),
            f"reshape: {shape!r} must hold sizes, and at most one -1",
        )
        return self.apply(views.Reshape(tuple(int(n) for n in shape)), x, name=name)

    def transpose(self, x: Tensor, axes: Sequence[int], *, name: str | None = None) -> Tensor:
        return self.apply(views.Transpose(tuple(normal_axis(axis, len(axes)) for axis in axes)), x, name=name)

    def slice(self, x: Tensor, slices: Slices, *, name: str | None = None) -> Tensor:
        """Python slices for the leading axes. `x[:, 8:-8]` does the same."""
        self._require_own([x])
        require(isinstance(slices, Sequence), f"slice: it takes a list of slices, not {slices!r}")
        require(all(isinstance(part, slice) for part in slices), f"slice: {slices!r} must hold only slices")
        return self.apply(views.Slice((*slices, *[slice(None)] * (x.type.rank - len(slices)))), x, name=name)

    def broadcast(self, x: Tensor, shape: Sequence[int], *, name: str | None = None) -> Tensor:
        require(min(shape, default=0) > UNKNOWN, f"broadcast: {shape!r} has a negative size")
        return self.apply(views.Broadcast(tuple(int(n) for n in shape)), x, name=name)

    def pad(self, x: Tensor, widths: Sequence[Sequence[int]], value: float = 0, *, name: str | None = None) -> Tensor:
        """`widths` has (before, after) for each axis, and `value` is a real value."""
        self._require_own([x])
        require(
            isinstance(widths, Sequence | np.ndarray), f"pad: it takes (before, after) for each axis, not {widths!r}"
        )
        pairs = [integers("pad: (before, after)", pair, 2, least=0) for pair in widths]
        stored = _stored(value, x.type) if x.quant else self._operand(value, like=x).value.item()  # type: ignore[union-attr]
        return self.apply(views.Pad(tuple((before, after) for before, after in pairs), stored), x, name=name)

    def gather(self, x: Data, indices: Data, axis: int = 0, *, name: str | None = None) -> Tensor:
        x, indices = self._tensors(x, indices)
        axis = normal_axis(axis, x.type.rank)
        if indices.value is not None and x.type.shape[axis] != UNKNOWN:
            reference.check_indices(indices.value, x.type.shape[axis])
        return self.apply(views.Gather(axis), x, indices, name=name)

    def concat(
        self, tensors: Sequence[Data], axis: int = -1, *, quant: Quant | None = None, name: str | None = None
    ) -> Tensor:
        """Inputs whose quantisation is not `quant` are requantised."""
        parts = self._tensors(*tensors)
        require(parts, "concat needs at least one tensor")
        if quant:
            parts = [
                x if x.quant == quant else self.quantize(self.dequantize(x), quant, x.dtype, rounding="float_away")
                for x in parts
            ]
        return self.apply(views.Concat(normal_axis(axis, parts[0].type.rank)), *parts, name=name)

    def reinterpret(self, x: Tensor, quant: Quant | None, *, name: str | None = None) -> Tensor:
        """The same stored values under another quantisation, or none."""
        return x if quant == x.quant and name is None else self.apply(views.Reinterpret(quant), x, name=name)

    def _parameters(self, weights: Data, bias: Data | None) -> list[Tensor]:
        require(weights is not None, "the weights must be an array or a tensor, not None")
        return self._tensors(weights, bias)

    def _tensors(self, *operands: Data | None) -> list[Tensor]:
        tensors = [x if isinstance(x, Tensor) else self.constant(x) for x in operands if x is not None]
        self._require_own(tensors)
        return tensors

    def _operand(self, x: Data, like: Data) -> Tensor:
        """`x` as a tensor. Numbers and arrays take the other operand's dtype where that loses no integer."""
        if isinstance(x, Tensor) or not isinstance(like, Tensor):
            return self._tensors(x)[0]
        require(like.quant is None, f"{like.name!r} is quantised, so its other operand must be a constant with quant=")
        array = np.asarray(x)
        require(array.dtype.kind in "fiub", f"an operand must be a tensor or numbers, not {type(x).__name__}")
        with np.errstate(all="ignore"):
            converted = array.astype(like.dtype)
        require(is_float(like.dtype) or np.array_equal(converted, array), f"{x!r} does not fit {like.dtype}")
        return self.constant(converted)

    def _axes(self, x: Tensor, axis: Axes) -> tuple[int, ...]:
        self._require_own([x])
        listed = range(x.type.rank) if axis is None else np.ravel(axis).tolist()
        return tuple(sorted({normal_axis(n, x.type.rank) for n in listed}))

    def _reduced(self, reduction: "reductions.Reduction", x: Tensor, keepdims: bool, name: str | None) -> Tensor:
        result = self.apply(reduction, x, name=name if keepdims else None)
        return result if keepdims else self.apply(views.DropAxes((), reduction.axes), result, name=name)


def _check_out_channels(count: int | None, settings: ConvSettings | None) -> None:
    if count is not None:
        require(isinstance(settings, GemmInfo) and settings.fixed_format, "out_channels= is only for a fixed_format")
        require(isinstance(count, int | np.integer) and count > 0, f"out_channels={count!r} must be a positive integer")


def _stored(real: float, x: TensorType) -> int:
    """The stored value nearest to a real one, divided in float32 with ties away, as TFLite finds its bounds."""
    require(not math.isnan(real), "NaN has no quantised value")
    low, high = integer_range(x.dtype)
    with np.errstate(over="ignore"):
        steps = float(np.clip(np.float32(real) / np.float32(x.scale), -(2.0**40), 2.0**40))
    return min(max(int(math.copysign(abs(steps) + 0.5, steps)) + x.zero_point, low), high)
