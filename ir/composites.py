"""Operators that are built from several components, so that they need no kernel body of their own."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from dynfuse.ir.components.base import require_image
from dynfuse.ir.dag import Tensor
from dynfuse.ir.errors import require
from dynfuse.ir.graph import Data, Graph
from dynfuse.ir.maths import Maths, Operand
from dynfuse.ir.types import MAX_ELEMENTS, Array, Quant, dense_strides
from dynfuse.ir.window import MAX_SPAN, Padding, Pair, integers

MAX_PADDED_LENGTH = 2**24  # of an axis that is padded through a table of indices


def grouped_conv2d(
    graph: Graph,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Pair = 1,
    dilation: Pair = 1,
    padding: Padding = "valid",
    groups: int = 1,
    name: str | None = None,
) -> Tensor:
    """`Graph.conv2d`, or `Graph.depthwise_conv2d` where each group has one input channel."""
    shape = weights.type.shape
    if groups > 1 and shape[3:] == (1,) and x.type.shape[3:] == (groups,):
        filters = graph.transpose(graph.reshape(graph.reinterpret(weights, None), shape[:3]), (1, 2, 0))
        filters = graph.reinterpret(filters, weights.quant and weights.quant.along(2))
        return graph.depthwise_conv2d(x, filters, bias, stride=stride, dilation=dilation, padding=padding, name=name)
    return graph.conv2d(x, weights, bias, stride=stride, dilation=dilation, padding=padding, groups=groups, name=name)


class _Phases:
    """One axis of a transposed convolution, as `stride` ordinary filters whose outputs interleave."""

    def __init__(self, length: int, size: int, stride: int, dilation: int, crop: int, output: int) -> None:
        require((size - 1) * dilation < MAX_SPAN, f"a window of {size} with dilation {dilation} is past {MAX_SPAN}")
        delays, phases = np.divmod(np.arange(size) * dilation, stride)
        reach = int(delays[-1])
        self.dilation = math.gcd(*delays.tolist()) or 1
        self.size = reach // self.dilation + 1
        require(stride * self.size <= MAX_SPAN, f"stride {stride} with dilation {dilation} needs too large a filter")
        # For each phase and tap, the original tap, or `size` where there is none.
        self.taps: Array = np.full((stride, self.size), size, np.int32)
        self.taps[phases, (reach - delays) // self.dilation] = np.arange(size)
        first, last = min(crop // stride, reach), (crop + output - 1) // stride
        self.padding = reach - first, max(last + 1 - length, 0)
        self.kept = slice(crop - first * stride, crop - first * stride + output)


def conv_transpose2d(
    graph: Graph,
    x: Tensor,
    weights: Data,
    bias: Data | None = None,
    *,
    stride: Pair = 1,
    dilation: Pair = 1,
    crop: Sequence[int] = (0, 0),
    size: Pair | None = None,
    groups: int = 1,
    finish: Callable[[Tensor], Tensor] | None = None,
    name: str | None = None,
) -> Tensor:
    """Input row i and tap k add into output row `i * stride + k * dilation - crop[0]`, and columns likewise.

    `weights` are (out, kh, kw, in / groups). `crop` is (top, left), and `size` the result's (height, width): by
    default all that is reached, less the crop on both sides. It is one convolution, named `name`, with a set of
    output channels for each phase of the stride, and then views. `finish` is applied before the views, so that it
    fuses: for 8-bit operands, give it `lambda sums: graph.quantize(sums, ...)`.
    """
    weights = weights if isinstance(weights, Tensor) else graph.constant(weights)
    require_image(x.type)
    require(x.type.is_static, f"a transposed convolution needs a known shape, not {x.shape}")
    require(
        weights.type.rank == 4 and weights.type.size > 0,
        f"the weights must be (out, kh, kw, in / groups) and not empty, not {weights.shape}",
    )
    weights.type.check_quant_axis(0)
    (batch, *image, _), (outputs, *kernel, depth) = x.type.shape, weights.type.shape
    require(groups >= 1 and outputs % groups == 0, f"groups={groups} must divide the {outputs} output channels")
    strides, dilations = integers("stride", stride, 2, 1), integers("dilation", dilation, 2, 1)
    axes = list(zip(image, kernel, strides, dilations, integers("crop", crop, 2, -MAX_SPAN), strict=True))
    if size is None:
        size = [(length - 1) * step + (taps - 1) * gap + 1 - 2 * cut for length, taps, step, gap, cut in axes]
    sizes = integers("a transposed convolution's output size", size, 2, 1)
    rows, columns = (_Phases(*axis, output) for axis, output in zip(axes, sizes, strict=True))
    require(
        outputs * rows.taps.size * columns.taps.size * depth <= MAX_ELEMENTS,
        f"stride {strides} needs a filter past the limit of {MAX_ELEMENTS} elements",
    )

    # The convolution's channels are (group, row phase, column phase, channel in the group).
    channels = np.arange(outputs, dtype=np.int32).reshape(groups, 1, -1).repeat(math.prod(strides), axis=1).ravel()
    filters = graph.pad(graph.reinterpret(weights, None), [(0, 0), (0, 1), (0, 1), (0, 0)], weights.type.zero_point)
    filters = graph.gather(graph.gather(filters, columns.taps, axis=2), rows.taps, axis=1)
    filters = graph.transpose(graph.reshape(filters, (groups, -1, *filters.type.shape[1:])), (0, 2, 4, 1, 3, 5, 6))
    filters = graph.reshape(filters, (-1, rows.size, columns.size, depth))
    if quant := weights.quant:
        scales = quant.scales[channels] if quant.channels > 1 else quant.scale
        filters = graph.reinterpret(filters, Quant(scales, quant.zero_point))
    if bias is not None:
        bias = bias if isinstance(bias, Tensor) else graph.constant(bias)
        require(bias.type.shape == (outputs,), f"the bias must have shape ({outputs},), not {bias.shape}")
        bias = graph.gather(graph.reinterpret(bias, None), channels)
    padding, gaps = (*rows.padding, *columns.padding), (rows.dilation, columns.dilation)
    y = grouped_conv2d(graph, x, filters, bias, dilation=gaps, padding=padding, groups=groups, name=name)
    y = finish(y) if finish else y

    quant, (height, width) = y.quant, y.type.shape[1:3]
    if quant and quant.channels > 1:
        quant = Quant(quant.scales[np.unique(channels, return_index=True)[1]])
        y = graph.reinterpret(y, None)
    y = graph.reshape(y, (batch, height, width, groups, *strides, outputs // groups))
    y = graph.transpose(y, (0, 1, 4, 2, 5, 3, 6))
    y = graph.reshape(y, (batch, height * strides[0], width * strides[1], outputs))
    return graph.reinterpret(y[:, rows.kept, columns.kept], quant)


def depth_to_space(
    graph: Graph, x: Tensor, block: int, *, blocks_first: bool = True, name: str | None = None
) -> Tensor:
    """Input channels are (block row, block column, channel), or with `blocks_first` off, (channel, row, column)."""
    require_image(x.type)
    batch, height, width, channels = x.type.shape
    require(block >= 1 and channels % block**2 == 0, f"{channels} channels do not fill blocks of {block} x {block}")
    depth = channels // block**2
    split = graph.reshape(
        x, (batch, height, width, *((block, block, depth) if blocks_first else (depth, block, block)))
    )
    moved = graph.transpose(split, (0, 1, 3, 2, 4, 5) if blocks_first else (0, 1, 4, 2, 5, 3))
    return graph.reshape(moved, (batch, height * block, width * block, depth), name=name)


def space_to_depth(graph: Graph, x: Tensor, block: int, *, name: str | None = None) -> Tensor:
    """Output channels are (block row, block column, channel)."""
    require_image(x.type)
    batch, height, width, channels = x.type.shape
    require(block >= 1 and height % block == width % block == 0, f"blocks of {block} do not tile {height} x {width}")
    split = graph.reshape(x, (batch, height // block, block, width // block, block, channels))
    moved = graph.transpose(split, (0, 1, 3, 2, 4, 5))
    return graph.reshape(moved, (batch, height // block, width // block, channels * block**2), name=name)


def pad_from_inside(graph: Graph, x: Tensor, widths: Sequence[Sequence[int]], mode: str) -> Tensor:
    """Pad with the tensor's own elements. `mode` is NumPy's "reflect", "symmetric", "edge" or "wrap"."""
    require(mode in ("reflect", "symmetric", "edge", "wrap"), f"there is no padding mode {mode!r}")
    require(len(widths) == x.type.rank, f"{len(widths)} paddings do not fit {x.type}")
    for axis, pair in enumerate(widths):
        (before, after), length = integers("pad: (before, after)", pair, 2, least=0), x.type.shape[axis]
        if before or after:
            require(0 < length <= MAX_PADDED_LENGTH, f"{mode} padding takes an axis of 1 to {MAX_PADDED_LENGTH}")
            x = graph.gather(x, np.pad(np.arange(length, dtype=np.int32), (before, after), mode), axis)  # type: ignore[call-overload]
    return x


def flat_index(m: Maths, total: Operand, index: Operand, length: Operand, stride: Operand, end: Operand) -> Operand:
    """One more axis of a flat index. Out of range on any axis gives `end`, which the gather then refuses."""
    return m.where((index >= 0) & (index < length) & (total < end), total + index * stride, end)


def coordinates_in(graph: Graph, points: Tensor) -> list[Tensor]:
    """One tensor for each index of the last axis."""
    *picks, depth = points.type.shape
    return [graph.reshape(points[(*[slice(None)] * len(picks), slice(n, n + 1))], picks) for n in range(depth)]


def gather_points(graph: Graph, x: Tensor, coordinates: Sequence[Tensor]) -> Tensor:
    """NumPy's `x[i, j, ...]`, for indices that broadcast together and are not negative."""
    require(0 < len(coordinates) <= x.type.rank, f"{len(coordinates)} coordinates cannot index {x.type}")
    lengths, flat = x.type.shape[: len(coordinates)], graph.constant(np.zeros((), coordinates[0].dtype))
    for index, length, stride in zip(coordinates, lengths, dense_strides(lengths), strict=True):
        flat = graph.map(flat_index, flat, index, length, stride, math.prod(lengths))
    return graph.gather(graph.reshape(x, (math.prod(lengths), *x.type.shape[len(lengths) :])), flat)
