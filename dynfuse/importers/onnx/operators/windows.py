"""Convolutions and pools."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dynfuse.importers.onnx.call import MAX_FOLDED, Call, operator
from dynfuse.importers.onnx.layout import Placed, channels_last, reinterpret, reshape
from dynfuse.ir import composites
from dynfuse.ir.dag import Tensor
from dynfuse.ir.errors import require
from dynfuse.ir.types import Quant, Shape, ceil_div
from dynfuse.ir.window import Slide, integers

PADDING_RULES = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
POINT = Slide(1, 1)


@dataclass(frozen=True)
class _Axis:
    """A spatial axis as the node's attributes give it."""

    length: int
    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1


def _axes(call: Call, x: Shape, kernel: Sequence[int]) -> list[_Axis]:
    count = len(x) - 2
    require(count >= 1 and len(kernel) == count, f"a window of {tuple(kernel)} does not fit an input of {x}")
    require(call["auto_pad"] in PADDING_RULES, f"auto_pad={call['auto_pad']!r} must be one of {PADDING_RULES}")
    require(list(call.get("kernel_shape") or kernel) == list(kernel), f"kernel_shape is not the weights' {kernel}")
    strides, dilations = (integers(key, call.get(key) or 1, count, 1) for key in ("strides", "dilations"))
    pads = integers("pads", (call["auto_pad"] == "NOTSET" and call.get("pads")) or 0, 2 * count, 0)
    sizes = integers("the window", kernel, count, 1)
    return [_Axis(*axis) for axis in zip(x[2:], sizes, strides, dilations, pads[:count], pads[count:], strict=True)]


def _slide(call: Call, axis: _Axis) -> Slide:
    before, after = axis.before, axis.after
    if call["auto_pad"].startswith("SAME"):
        total = max(0, (ceil_div(axis.length, axis.stride) - 1) * axis.stride + axis.span - axis.length)
        before = total // 2 if call["auto_pad"] == "SAME_UPPER" else total - total // 2
        after = total - before
    room = axis.length + before + after - axis.span
    steps = room // axis.stride
    if call.get("ceil_mode") and call["auto_pad"] in ("NOTSET", "VALID"):
        steps = ceil_div(room, axis.stride)
        steps -= steps * axis.stride >= axis.length + before  # no window starts past the input
    return Slide(axis.length, steps + 1, axis.size, axis.stride, axis.dilation, before, after)


def _geometry(rows: Slide, columns: Slide) -> dict[str, Any]:
    return {
        "stride": (rows.stride, columns.stride),
        "dilation": (rows.dilation, columns.dilation),
        "padding": (rows.before, rows.after, columns.before, columns.after),
    }


def as_image(x: Placed) -> Tensor:
    """(batch, height, width, channels), where a 1-D signal has height 1."""
    require(x.rank in (3, 4), f"it is not supported on {x.rank - 2} spatial axes")
    x = x.channels_last()
    return reshape(x.tensor, (x.shape[0], *(1, *x.shape[2:])[-2:], x.shape[1]))


def from_image(image: Tensor, rank: int) -> Placed:
    batch, *sizes, channels = image.type.shape
    return Placed(image, (batch, channels, *sizes[4 - rank :]), channels_last(rank))


def convolve(call: Call, x: Placed, weights: Placed, bias: Tensor | None, quants: Sequence[Quant] = ()) -> Placed:
    """`quants` are those of 8-bit operands."""
    slides = [_slide(call, axis) for axis in _axes(call, x.shape, weights.shape[2:])]
    shape = (x.shape[0], weights.shape[0], *(slide.output for slide in slides))
    if x.rank == 5:
        x = _depth_into_channels(x, slides[0], quants[0].zero_points[0] if quants else 0)
        weights = weights.reshaped((weights.shape[0], math.prod(weights.shape[1:3]), *weights.shape[3:]))
    image, filters = as_image(x), as_image(weights)
    if quants:
        image, filters = map(reinterpret, (image, filters), quants)
    geometry = _geometry(*(POINT, *slides)[-2:])
    result = composites.grouped_conv2d(call.graph, image, filters, bias, groups=call["group"], **geometry)
    return Placed(result, shape, channels_last(len(shape)))


def _depth_into_channels(x: Placed, depth: Slide, zero: int) -> Placed:
    """A volume as one image for each output slice, whose channels are (channel, tap along the depth)."""
    batch, channels, _, height, width = x.shape
    require(
        0 < depth.output * depth.size <= MAX_FOLDED, f"a window of {depth.size} does not fit the depth of {x.shape}"
    )
    graph = x.tensor.graph
    padded = graph.pad(x.channels_last().dense(), [(0, 0), (depth.before, depth.after), *[(0, 0)] * 3], zero)
    taps = np.arange(depth.output)[:, None] * depth.stride + np.arange(depth.size) * depth.dilation
    stacked = graph.transpose(graph.gather(padded, taps, axis=1), (0, 1, 3, 4, 5, 2))
    return from_image(reshape(stacked, (batch * depth.output, height, width, channels * depth.size)), 4)


def _bias(call: Call) -> Tensor | None:
    return call.input(2).in_file_order() if call.has(2) else None


@operator("Conv", layout="image")
def conv(call: Call) -> Placed:
    return convolve(call, call.input(), call.input(1), _bias(call))


@operator("ConvTranspose", layout="image")
def conv_transpose(call: Call) -> Placed:
    x, weights, groups = call.input(), call.input(1), call["group"]
    axes, image = _axes(call, x.shape, weights.shape[2:]), as_image(x)
    inputs, outputs, *kernel = weights.shape
    require(groups >= 1 and inputs % groups == 0, f"group={groups} must divide the {inputs} input channels")
    weights = weights.reshaped((groups, inputs // groups, outputs, *kernel)).transposed(
        [0, 2, 1, *range(3, x.rank + 1)]
    )
    filters = as_image(weights.reshaped((groups * outputs, inputs // groups, *kernel)))
    extras = integers("output_padding", call.get("output_padding") or 0, len(axes), 0)
    stated = call.get("output_shape", [])[-len(axes) :]
    require(len(stated) in (0, len(axes)), f"output_shape {stated} does not fit an input of {x.shape}")
    crops, sizes = [0], [1]
    for number, (axis, extra) in enumerate(zip(axes, extras, strict=True)):
        reach = (axis.length - 1) * axis.stride + axis.span + extra
        if stated or call["auto_pad"].startswith("SAME"):
            sizes.append(stated[number] if stated else axis.length * axis.stride)
            total = max(reach - sizes[-1], 0)
            crops.append(total // 2 if call["auto_pad"] == "SAME_UPPER" else total - total // 2)
        else:
            sizes.append(reach - axis.before - axis.after)
            crops.append(axis.before)
    strides, dilations = [1, *(axis.stride for axis in axes)][-2:], [1, *(axis.dilation for axis in axes)][-2:]
    geometry: dict[str, Any] = {"stride": strides, "dilation": dilations, "crop": crops[-2:], "size": sizes[-2:]}
    result = composites.conv_transpose2d(call.graph, image, filters, _bias(call), groups=groups, **geometry)
    return from_image(result, x.rank)


@operator("MaxPool", "AveragePool", layout="image")
def pool(call: Call) -> Placed:
    """Both are separable, so more than two axes are pooled two and then one at a time."""
    x = call.input().channels_last()
    slides = [_slide(call, axis) for axis in _axes(call, x.shape, call["kernel_shape"])]
    *outer, rows, columns = slides if len(slides) > 1 else (POINT, *slides)
    # ONNX's reference counts what ceil_mode adds as padding, and ONNX Runtime does not. Images and signals follow the
    # runtime, because PyTorch's exports rely on that.
    require(
        not (outer and call.get("count_include_pad") and any(slide.overhang > slide.after for slide in slides)),
        "runtimes disagree on a 3-D window that ceil_mode takes past the padding; set count_include_pad=0, or pad more",
    )
    (batch, channels, *sizes), y = x.shape, x.tensor
    while True:
        batches = batch * math.prod(sizes[: len(outer)])
        y = _pool(call, reshape(y, (batches, rows.input, columns.input, channels)), rows, columns)
        if not outer:
            return Placed(y, (batch, channels, *(slide.output for slide in slides)), x.order)
        rows, columns = outer.pop(), Slide(rows.output * columns.output, rows.output * columns.output)


def _pool(call: Call, image: Tensor, rows: Slide, columns: Slide) -> Tensor:
    result = call.graph.pool2d(
        image,
        "max" if call.node.operator == "MaxPool" else "average",
        (rows.size, columns.size),
        ceil_mode=any(slide.overhang > slide.after for slide in (rows, columns)),
        count_padding=bool(call.get("count_include_pad")),
        **_geometry(rows, columns),
    )
    return (
        result
        if result.type.shape[1:3] == (rows.output, columns.output)
        else result[:, : rows.output, : columns.output]
    )
