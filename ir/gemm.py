"""What a `GemmInfo` says about the result, as views and maps round one contraction.

The fields that only choose a kernel stay on that contraction, for `fusion/unfolding.py` and the generator.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from dynfuse.ir.components.base import require_image
from dynfuse.ir.components.contractions import Conv2d, Gemm
from dynfuse.ir.components.maps import Activation, Clamp
from dynfuse.ir.dag import Tensor
from dynfuse.ir.errors import require
from dynfuse.ir.maths import Maths, Operand
from dynfuse.ir.settings import GemmInfo, OutputStage
from dynfuse.ir.types import UNKNOWN, Quant, TensorType, ceil_div, integer_range, is_float
from dynfuse.ir.weight_formats import PACKED_RANK, WeightFormat, from_bf16
from dynfuse.ir.window import Window

if TYPE_CHECKING:
    from dynfuse.ir.graph import Graph

GEOMETRY = ("ps_info", "padding_top", "padding_left", "padding_value")


def gemm(graph: "Graph", info: GemmInfo, a: Tensor, b: Tensor, *bias: Tensor, outputs: int | None = None) -> Tensor:
    if info.method in ("indirect", "conv"):
        if not (info.fixed_format or info.transpose_b):
            require(b.type.rank == 4, f"with method={info.method!r}, B must be (kh, kw, in, out), not {b.shape}")
            b = graph.transpose(on_axis(graph, b, 3), (3, 0, 1, 2))
        return _convolution(graph, Conv2d(Window()), info, a, b, bias, outputs)
    idle = " and ".join(info.given(*GEOMETRY))
    require(not idle, f'{idle} would have no effect on a plain GEMM; give method="indirect" or "conv", and an image')
    require(min(a.type.rank, b.type.rank) >= 2, f"it multiplies matrices, not {a.shape} by {b.shape}")
    if info.fixed_format:
        b = as_matrix(graph, _given_packed(graph, info, a, b, bias, outputs, groups=1), require_1x1=True)
    elif info.transpose_b:
        b = _swap_last_axes(graph, on_axis(graph, b, -2))
    image = a.type.shape[-3:-1] if info.reinterpret_input_as_3d else ()
    if image:
        require(a.type.rank >= 4, f"reinterpret_input_as_3d needs A as (batch, height, width, k), not {a.shape}")
    # A matrix multiplies an image's pixels as they lie, and with no view between them the neighbours can fuse.
    as_it_lies = bool(image) and b.type.rank == 2 and info.depth_output_gemm3d is True
    if image and not as_it_lies:
        a = graph.reshape(a, (*a.type.shape[:-3], UNKNOWN if UNKNOWN in image else math.prod(image), a.type.shape[-1]))
    a, b = _with_real_zero_points(graph, info, a, b, channel_axis=-1)
    result = _contracted(graph, Gemm(info), info, a, b, bias)
    return result if as_it_lies or not info.depth_output_gemm3d else _as_image(graph, info, result, image)


def conv2d(
    graph: "Graph", conv: Conv2d, info: GemmInfo, x: Tensor, weights: Tensor, *bias: Tensor, outputs: int | None = None
) -> Tensor:
    require(not info.transpose_b, "transpose_b has no effect: conv2d's weights are always (out, kh, kw, in)")
    return _convolution(graph, conv, info, x, weights, bias, outputs)


def _convolution(
    graph: "Graph",
    conv: Conv2d,
    info: GemmInfo,
    x: Tensor,
    weights: Tensor,
    bias: tuple[Tensor, ...],
    outputs: int | None,
) -> Tensor:
    require_image(x.type)
    check_method(conv, info)
    if info.fixed_format:
        weights = _given_packed(graph, info, x, weights, bias, outputs, conv.groups)
    conv = replace(conv, window=_window(conv.window, info), settings=info)
    height = conv.result_type(x.type, weights.type).shape[1]
    require(
        isinstance(info.depth_output_gemm3d, bool) or height in (info.depth_output_gemm3d, UNKNOWN),
        f"depth_output_gemm3d={info.depth_output_gemm3d} is not the result's height of {height}",
    )
    x, weights = _with_real_zero_points(graph, info, x, weights, channel_axis=0)
    if info.padding_value:
        x = graph.pad(x, ((0, 0), *_padding(conv, x.type, weights.type), (0, 0)), info.padding_value)
        conv = replace(conv, window=replace(conv.window, padding="valid", ceil_mode=False))
    return _contracted(graph, conv, info, x, weights, bias)


def check_method(component: Conv2d | Gemm, info: GemmInfo) -> None:
    if isinstance(component, Gemm):
        require(info.method in (None, "im2col"), f"method={info.method!r} needs a convolution, not a plain GEMM")
    else:
        require(
            component.groups == 1 or info.method in (None, "conv"),
            f'method={info.method!r} needs groups=1, not {component.groups}; use method="conv"',
        )


def _window(own: Window, info: GemmInfo) -> Window:
    """The window that `info` and the convolution's own arguments describe between them."""
    stated = info.ps_info.window if info.ps_info else Window()
    corner = replace(Window(), padding=(info.padding_top, 0, info.padding_left, 0))
    strides = {window.stride for window in (own, stated)} - {(1, 1)}
    require(len(strides) <= 1, f"ps_info's stride {stated.stride} contradicts stride={own.stride}")
    paddings = [window.padding for window in (own, stated, corner) if window.padding not in ("valid", (0, 0, 0, 0))]
    padding = paddings[0] if paddings else "valid"
    if len(set(paddings)) > 1:
        problem = f"padding, ps_info, padding_top and padding_left contradict each other: {paddings}"
        require("same" not in paddings, problem)
        sides = [{int(size) for size in side} - {0} for side in zip(*paddings, strict=True)]
        require(all(len(side) <= 1 for side in sides), problem)
        padding = tuple(sum(side) for side in sides)
    return Window(max(strides, default=(1, 1)), own.dilation, padding, own.ceil_mode or stated.ceil_mode)


def _padding(conv: Conv2d, x: TensorType, weights: TensorType) -> list[tuple[int, int]]:
    """(before, after) for the rows and for the columns."""
    padding = conv.window.padding
    if UNKNOWN not in x.shape[1:3]:
        widths = [(slide.before, slide.overhang) for slide in conv.slides(x, weights)]
    else:
        require(
            padding != "same" and not conv.window.ceil_mode,
            'with padding="same" or ceil_mode, padding_value needs a known height and width',
        )
        top, bottom, left, right = (0, 0, 0, 0) if isinstance(padding, str) else padding
        widths = [(top, bottom), (left, right)]
    require(np.any(widths), "padding_value has no effect, because no tap lies outside the input")
    return widths


def on_axis(graph: "Graph", weights: Tensor, axis: int) -> Tensor:
    """With the axis of any per-channel scales stated, so that views can carry them."""
    weights.type.check_quant_axis(axis)
    return graph.reinterpret(weights, weights.quant and weights.quant.along(axis))


def _swap_last_axes(graph: "Graph", x: Tensor) -> Tensor:
    return graph.transpose(x, (*range(x.type.rank - 2), -1, -2))


def as_matrix(graph: "Graph", filters: Tensor, require_1x1: bool = False) -> Tensor:
    """(..., out, kh, kw, in) as (..., kh * kw * in, out)."""
    *leading, height, width, depth = filters.type.shape
    require(not require_1x1 or height == width == 1, f"B is packed as {height}x{width} filters, not as a matrix")
    rows = graph.reshape(graph.reinterpret(filters, None), (*leading, height * width * depth))
    return graph.reinterpret(_swap_last_axes(graph, rows), filters.quant and filters.quant.along(-1))


def _given_packed(
    graph: "Graph",
    info: GemmInfo,
    x: Tensor,
    packed: Tensor,
    bias: tuple[Tensor, ...],
    outputs: int | None,
    groups: int,
) -> Tensor:
    """The filters in weights that the caller packed. Nothing in them says how many output channels are padding."""
    layout, shape = WeightFormat.named(info.weight_format), packed.type.shape
    require(
        len(shape) >= PACKED_RANK and packed.type.is_static and shape[-2:] == (layout.interleave, layout.block),
        f"weights in {info.weight_format} must be (out / {layout.interleave}, kh, kw, in / {layout.block}, "
        f"{layout.interleave}, {layout.block}), not {packed.shape}; df.pack_weights makes them",
    )
    require(x.type.shape[-1] != UNKNOWN, "a fixed format needs a known number of input channels")
    if outputs is None:
        scales = packed.quant.channels if packed.quant else 1
        outputs = bias[0].type.size if bias else scales if scales > 1 else shape[-6] * layout.interleave
    depth = x.type.shape[-1] // groups
    require(
        (ceil_div(outputs, layout.interleave), ceil_div(depth, layout.block)) == (shape[-6], shape[-3]),
        f"weights of {shape} in {info.weight_format} do not take {depth} channels to {outputs}",
    )
    if layout.bf16:
        require(x.dtype == "float32", f"{info.weight_format} needs a float32 input, not {x.dtype}")
        require(packed.dtype == "int16", f"{info.weight_format} needs bf16 bit patterns as int16, not {packed.dtype}")
        require(packed.value is not None, f"{info.weight_format} needs constant weights: no input can be bfloat16")
        packed = graph.constant(from_bf16(np.asarray(packed.value)))
    return unpacked(graph, packed, outputs, depth, packed.quant)


def unpacked(graph: "Graph", packed: Tensor, outputs: int, depth: int, quant: Quant | None) -> Tensor:
    """A view of weights in a fixed format as (..., outputs, kh, kw, depth)."""
    *leading, panels, height, width, blocks, interleave, block = packed.type.shape
    split = graph.transpose(graph.reinterpret(packed, None), (*range(len(leading)), -6, -2, -5, -4, -3, -1))
    padded = graph.reshape(split, (*leading, panels * interleave, height, width, blocks * block))
    kept = graph.slice(padded, [slice(size) for size in (*leading, outputs, height, width, depth)])
    return graph.reinterpret(kept, quant and quant.along(-4))


def _with_real_zero_points(
    graph: "Graph", info: GemmInfo, a: Tensor, b: Tensor, channel_axis: int
) -> tuple[Tensor, Tensor]:
    """Under `negated_offsets` the operands carry minus their zero points."""
    if not info.negated_offsets:
        return a, b
    require(a.quant or b.quant, "negated_offsets has no effect, because neither operand has a quantisation")
    operands = a, on_axis(graph, b, channel_axis)
    negated = [x.quant and Quant(x.quant.scale, -x.quant.zero_points, x.quant.axis) for x in operands]
    a, b = (_centred(graph, x, quant) for x, quant in zip(operands, negated, strict=True))
    return a, b


def _centred(graph: "Graph", x: Tensor, quant: Quant | None) -> Tensor:
    """`x` under `quant`. A zero point that x's dtype cannot hold is taken off in int32."""
    low, high = integer_range(x.dtype)
    if quant is None or (low <= quant.zero_points.min() and quant.zero_points.max() <= high):
        return graph.reinterpret(x, quant)
    return _widened(graph, x, quant)


def _widened(graph: "Graph", x: Tensor, quant: Quant | None) -> Tensor:
    wide = graph.cast(x, "int32")
    if quant is None:
        return wide
    centred = graph.sub(wide, quant.spread(quant.zero_points, x.type.rank))
    return graph.reinterpret(centred, Quant(quant.scale, 0, quant.axis))


def saturating_add(m: Maths, sums: Operand, bias: Operand) -> Operand:
    return m.add_saturating(sums, bias)


def _contracted(
    graph: "Graph", component: Conv2d | Gemm, info: GemmInfo, a: Tensor, b: Tensor, bias: tuple[Tensor, ...]
) -> Tensor:
    require(is_float(a.dtype) or not info.fast_mode, f"fast_mode has no effect on {a.dtype} operands")
    if not (info.negated_offsets and "int32" in (a.dtype, b.dtype)):
        return _finished(graph, info, graph.apply(component, a, b, *bias))
    quant = Quant(a.type.scale * b.quant.scales) if a.quant and b.quant else None
    wide = (x if x.dtype == "int32" else _widened(graph, x, x.quant) for x in (a, b))
    sums = graph.apply(component, *(graph.reinterpret(x, None) for x in wide))
    for addend in bias:
        require(
            addend.dtype == "int32" and addend.shape == sums.shape[-1:], f"the bias must be int32[{sums.shape[-1]}]"
        )
        sums = graph.map(saturating_add, sums, graph.reinterpret(addend, None))
    return _finished(graph, info, graph.reinterpret(sums, quant))


def _finished(graph: "Graph", info: GemmInfo, sums: Tensor) -> Tensor:
    """The output stage, and then the activation on real values."""
    stage, activation = info.output_stage, info.activation
    require(not stage or sums.dtype == "int32", f"output_stage needs int32 sums, and these are {sums.dtype}")
    quant = _quant_after(stage, sums.type) if stage else None
    if activation and sums.dtype == "int32" and quant is None:
        # With no scale for the result, only a function that commutes with scaling has a meaning.
        require(
            activation.function == "relu" or not (stage or (sums.quant and sums.quant.channels > 1)),
            f"activation_info={activation.function!r} needs an output stage whose result has one known scale",
        )
        sums = graph.apply(Clamp(0, None), sums) if activation.function == "relu" else _activated(sums, activation)
        activation = None
    result = graph.output_stage(sums, stage, quant=quant) if stage else sums
    return _activated(result, activation) if activation else result


def _activated(x: Tensor, activation: Activation) -> Tensor:
    a, b = (activation.parameters.get(key) for key in "ab")
    return x.graph.activation(x, activation.function, a, b, quant=x.quant)


def _quant_after(stage: OutputStage, sums: TensorType) -> Quant | None:
    """What the stage's result means, if the sums' scales and its multipliers agree on one scale."""
    low, high = integer_range(stage.dtype)
    if not sums.quant or stage.rounding == "integer" or not low <= stage.offset <= high or stage.float_scale.min() <= 0:
        return None
    if 1 not in (stage.channels, sums.quant.channels) and stage.channels != sums.quant.channels:
        return None
    scales = sums.quant.scales / stage.float_scale
    # Six digits give back the scale that the multipliers were derived from, where it had no more.
    scale = float(f"{scales.mean():.6g}")
    return Quant(scale, stage.offset) if np.allclose(scales, scale, rtol=1e-4, atol=0) else None


def _as_image(graph: "Graph", info: GemmInfo, result: Tensor, image: tuple[int, ...]) -> Tensor:
    *batch, rows, columns = result.type.shape
    height = info.depth_output_gemm3d
    if height is True:
        require(image, "depth_output_gemm3d=True takes its height from reinterpret_input_as_3d; or give the height")
        return graph.reshape(result, (*batch, *image, columns))
    require(rows == UNKNOWN or rows % height == 0, f"depth_output_gemm3d={height} does not divide the {rows} rows")
    return graph.reshape(result, (*batch, height, UNKNOWN if rows == UNKNOWN else rows // height, columns))
