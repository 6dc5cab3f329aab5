"""Convolutions, matrix products, pools and resizes."""

import struct

import numpy as np

from dynfuse.importers.tflite import fixed_point
from dynfuse.importers.tflite.node import Node, translates
from dynfuse.ir import composites
from dynfuse.ir.components.stencils import Resize
from dynfuse.ir.dag import Tensor
from dynfuse.ir.errors import require
from dynfuse.ir.types import BYTES, Array, is_float
from dynfuse.ir.window import Window, integers

CONTRACTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL")
PADDINGS = {0: "same", 1: "valid"}


def _padding(number: int) -> str:
    require(number in PADDINGS, f"its padding code {number} is unknown")
    return PADDINGS[number]


def _strides(node: Node) -> tuple[int, int]:
    return node["StrideH"], node["StrideW"]


def _dilations(node: Node) -> tuple[int, int]:
    return node["DilationHFactor"], node["DilationWFactor"]


def _weights(node: Node, x: Tensor, rank: int | None = None) -> Tensor:
    """Input 1. Beside a float input, as in a dynamic-range model, 8-bit weights become floats."""
    weights = node.input(1)
    require(rank in (None, weights.type.rank), f"its weights must have {rank} axes, not {weights.shape}")
    require(is_float(x.dtype) or (x.quant and weights.quant) or x.dtype not in BYTES, "its tensors have no scales")
    return node.real(weights) if is_float(x.dtype) else weights


def _bias(node: Node, index: int) -> Tensor | None:
    bias = node.optional(index)
    return bias if bias is None or bias.type.rank == 1 else node.graph.reshape(bias, [-1])


def _finished(node: Node, sums: Tensor) -> Tensor:
    """The output stage of an 8-bit operator, and the fused activation."""
    require(node.result.quant or not sums.quant, "its result has no scale")
    if sums.quant and node.operator.kind == "FULLY_CONNECTED":
        stage = fixed_point.fully_connected_stage(sums.type, node.result_type)
        return node.activated(node.graph.output_stage(sums, stage, quant=node.result.quant))
    return node.activated(node.as_result(sums))


@translates("CONV_2D")
def _conv(node: Node) -> Tensor:
    x, shape = node.image()
    weights = _weights(node, x, 4)
    sums = composites.grouped_conv2d(
        node.graph,
        x,
        weights,
        _bias(node, 2),
        stride=_strides(node),
        padding=_padding(node["Padding"]),
        dilation=_dilations(node),
        groups=max(shape[3] // max(weights.type.shape[3], 1), 1),
    )
    return _finished(node, sums)


@translates("DEPTHWISE_CONV_2D")
def _depthwise(node: Node) -> Tensor:
    weights = _weights(node, node.x, 4)
    sums = node.graph.depthwise_conv2d(
        node.x,
        node.graph.reshape(weights, weights.type.shape[1:]),
        _bias(node, 2),
        stride=_strides(node),
        dilation=_dilations(node),
        padding=_padding(node["Padding"]),
    )
    return _finished(node, sums)


def _transposed(
    node: Node, x: Tensor, bias: Tensor | None, size: list[int], strides: tuple[int, int], padding: str
) -> Tensor:
    weights = _weights(node, x, 4)
    slides = Window.of(strides, 1, padding).slides(size, weights.type.shape[1:3])
    require(
        tuple(slide.output for slide in slides) == x.type.shape[1:3], f"an output of {size} cannot come from {x.type}"
    )
    return composites.conv_transpose2d(
        node.graph,
        x,
        weights,
        bias,
        stride=strides,
        crop=[slide.before for slide in slides],
        size=size,
        finish=lambda sums: _finished(node, sums),
    )


@translates("TRANSPOSE_CONV")
def _transpose_conv(node: Node) -> Tensor:
    size = list(integers("its output size", node.integers(0, 4)[1:3], 2, least=1))
    return _transposed(node, node.input(2), _bias(node, 3), size, _strides(node), _padding(node["Padding"]))


@translates("custom 'Convolution2DTransposeBias'")
def _mediapipe_transpose_conv(node: Node) -> Tensor:
    """Its options are a C struct: padding (1 is same), stride across, stride down."""
    require(len(node.operator.custom_options) >= 12, "its options are incomplete")
    code, across, down = struct.unpack_from("<3i", node.operator.custom_options)
    (x, shape), padding = node.image(), _padding(code - 1)
    size = [
        (length - 1) * stride + (taps if padding == "valid" else stride)
        for length, stride, taps in zip(shape[1:3], (down, across), node.image(1)[1][1:3], strict=True)
    ]
    return _transposed(node, x, _bias(node, 2), list(integers("its output size", size, 2, 1)), (down, across), padding)


@translates("FULLY_CONNECTED")
def _fully_connected(node: Node) -> Tensor:
    require(not node["WeightsFormat"], "shuffled weights are not supported")
    g, x, weights = node.graph, node.x, _weights(node, node.x, 2)
    if x.type.rank < 2 or not (node["KeepNumDims"] or x.type.shape[1:] == weights.type.shape[1:]):
        x = g.reshape(x, (-1, weights.type.shape[1]))
    y = _finished(node, g.gemm(x, g.transpose(weights, (1, 0)), _bias(node, 2)))
    return g.reshape(y, [-1]) if node["KeepNumDims"] and node.x.type.rank == 1 else y


@translates("BATCH_MATMUL")
def _batch_matmul(node: Node) -> Tensor:
    def oriented(x: Tensor, is_adjoint: bool) -> Tensor:
        require(x.type.rank >= 2, f"it multiplies matrices, not {x.type}")
        return node.graph.transpose(x, [*range(x.type.rank - 2), -1, -2]) if is_adjoint else x

    sums = node.graph.gemm(oriented(node.x, node["AdjX"]), oriented(_weights(node, node.x), node["AdjY"]))
    return sums if node.result.dtype == "int32" else _finished(node, sums)


@translates("AVERAGE_POOL_2D", "MAX_POOL_2D")
def _pool(node: Node) -> Tensor:
    function = "max" if node.operator.kind == "MAX_POOL_2D" else "average"
    size = node["FilterHeight"], node["FilterWidth"]
    y = node.graph.pool2d(node.x, function, size, stride=_strides(node), padding=_padding(node["Padding"]))
    return node.activated(node.graph.reinterpret(y, node.result.quant))


@translates("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(node: Node) -> Tensor:
    g, (x, shape), size = node.graph, node.image(), integers("its size", node.integers(1), 2, least=1)
    corners, centres = bool(node["AlignCorners"]), bool(node["HalfPixelCenters"])
    if shape[1:3] == size and not (corners and centres):
        return x
    if shape[1:3] == (1, 1):
        return g.broadcast(x, (shape[0], *size, shape[3]))
    coordinates = "align_corners" if corners else "half_pixel" if centres else "asymmetric"
    if node.operator.kind == "RESIZE_BILINEAR":
        require(not (corners and centres), "align_corners and half_pixel_centers cannot both be set")
        return g.resize(x, size, "bilinear", coordinates=coordinates)
    resize = Resize(size, "nearest", coordinates, "round_prefer_ceil" if corners or centres else "floor")
    resize.result_type(x.type)
    sources = [_nearest_sources(shape[1 + axis], size[axis], corners, centres) for axis in (0, 1)]
    if all(np.array_equal(resize.samples(x.type, axis)[0], sources[axis]) for axis in (0, 1)):
        return g.apply(resize, x)
    return g.gather(g.gather(x, sources[0], 1), sources[1], 2)


def _nearest_sources(length: int, size: int, corners: bool, centres: bool) -> Array:
    """LiteRT finds these in float32, so at an exact tie it can fall one pixel short of the true position."""
    inset = corners and size > 1
    positions = (np.arange(size, dtype=np.float32) + 0.5 * centres) * (np.float32(length - inset) / (size - inset))
    return np.clip(np.floor(positions.astype(np.float64) + 0.5 * corners), 0, length - 1).astype(np.int32)
