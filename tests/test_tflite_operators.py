"""Each TFLite operator against LiteRT's reference kernels. A case is one file with many outputs."""

import itertools

import numpy as np
import pytest
from tflite_builder import RELU, RELU6, RELU_N1_TO_1, SAME, VALID, Builder, differences, run_litert, schema

import dynfuse as df
from dynfuse.importers.tflite import TfliteFile
from dynfuse.importers.tflite.node import TRANSLATIONS
from dynfuse.ir import reference

CASES = {}
FLOAT_AND_BYTES = ("float32", "uint8", "int8")


def case(*dtypes):
    def register(build):
        CASES.update({f"{build.__name__}-{dtype}": (build, dtype) for dtype in dtypes})
        return build

    return register


def make(name, seed=0):
    build, dtype = CASES[name]
    build(b := Builder(seed), dtype)
    return b


def weighted(b, dtype, image, shape, axis, per_channel=True):
    """An input, weights with their output channels on `axis`, a bias, and the result's quantisation."""
    quant, channels = b.quant(dtype), shape[axis]
    x, weights = b.input(image, dtype, quant), b.random(shape, dtype)
    if dtype == "float32":
        return x, b.constant(weights), b.constant(b.random([channels], dtype)), None
    if dtype == "uint8":
        weight_quant = b.quant(dtype, 0.002)
    else:
        weight_quant = b.rng.uniform(0.001, 0.004, channels if per_channel else 1).astype(np.float32), 0, axis
        weights = np.maximum(weights, -127)
    weights = b.constant(weights, weight_quant)
    return x, weights, b.constant(b.random([channels], "int32"), (weight_quant[0] * quant[0], 0)), b.quant(dtype)


def window(stride, padding, activation=0, dilation=None):
    fields = {"strideH": stride[0], "strideW": stride[1], "padding": padding, "fusedActivationFunction": activation}
    return fields | ({"dilationHFactor": dilation[0], "dilationWFactor": dilation[1]} if dilation else {})


def every_value(dtype):
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


@case(*FLOAT_AND_BYTES)
def convolutions(b, dtype):
    for kernel, groups, fields in (
        ((3, 3), 1, window((2, 2), SAME, RELU6, (1, 1))),
        ((2, 3), 2, window((1, 2), VALID, RELU, (2, 1))),
        ((1, 1), 1, window((3, 1), SAME, 0, (1, 1))),
        ((3, 1), 6, window((1, 1), SAME, RELU_N1_TO_1, (3, 2))),
    ):
        *inputs, quant = weighted(b, dtype, (2, 10, 9, 6), (12, *kernel, 6 // groups), 0)
        b.op("CONV_2D", inputs, dtype, quant, options="Conv2D", **fields)
    for multiplier, fields in ((1, window((2, 1), SAME, RELU6, (1, 1))), (3, window((1, 1), VALID, 0, (2, 2)))):
        *inputs, quant = weighted(b, dtype, (2, 10, 9, 5), (1, 3, 4, 5 * multiplier), 3)
        b.op("DEPTHWISE_CONV_2D", inputs, dtype, quant, options="DepthwiseConv2D", depthMultiplier=multiplier, **fields)


@case(*FLOAT_AND_BYTES)
def transposed_convolutions(b, dtype):
    for kernel, size, fields in (
        ((3, 3), (10, 8), window((2, 2), SAME)),
        ((4, 2), (9, 7), window((2, 2), SAME, RELU)),
        ((2, 3), (14, 6), window((3, 1), VALID)),
        ((3, 3), (12, 9), window((2, 2), VALID, RELU6)),
    ):
        x, weights, bias, quant = weighted(b, dtype, (2, 5, 4, 6), (3, *kernel, 6), 0)
        inputs = [[2, *size, 3], weights, x, bias][: 3 if size == (10, 8) else 4]
        b.op("TRANSPOSE_CONV", inputs, dtype, quant, options="TransposeConv", **fields)


@case(*FLOAT_AND_BYTES)
def matrix_products(b, dtype):
    for shape, keep, per_channel in (
        ((90, 24), False, False),
        ((8, 3, 4, 12), False, True),
        ((2, 35, 24), True, False),
    ):
        x, weights, bias, quant = weighted(b, dtype, shape, (19, 24), 0, per_channel)
        fields = {"keepNumDims": keep, "fusedActivationFunction": RELU * keep}
        b.op("FULLY_CONNECTED", [x, weights, -1 if keep else bias], dtype, quant, options="FullyConnected", **fields)
    for adjoint in (False, True) if dtype != "uint8" else ():
        shapes = ((2, 1, 7, 15), (3, 16, 7)) if adjoint else ((2, 15, 7), (7, 16))
        inputs = [b.input(shape, dtype, b.quant(dtype)) for shape in shapes]
        b.op("BATCH_MATMUL", inputs, dtype, b.quant(dtype, 0.5), options="BatchMatMul", adjX=adjoint, adjY=adjoint)


@case(*FLOAT_AND_BYTES)
def pools_and_reductions(b, dtype):
    x = b.input((2, 9, 8, 7), dtype, quant := b.quant(dtype))
    for kind, (size, fields) in itertools.product(
        ("AVERAGE_POOL_2D", "MAX_POOL_2D"), (((2, 2), window((2, 2), VALID)), ((3, 4), window((2, 1), SAME, RELU6)))
    ):
        b.op(kind, [x], options="Pool2D", filterHeight=size[0], filterWidth=size[1], **fields)
    for axes, keep in (([1, 2], True), ([2, 1], False), ([-1], False), ([0, 2, 2], True)):
        b.op("MEAN", [x, axes], dtype, quant if keep else b.quant(dtype, 0.02), options="Reducer", keepDims=keep)
    b.op("MEAN", [x, [1, 2]], dtype, b.quant(dtype, 0.01), options="Reducer", keepDims=True)
    b.op("SUM", [x, [1]], dtype, b.quant(dtype, 0.2), options="Reducer")
    b.op("REDUCE_MAX", [x, [1, 3]], options="Reducer", keepDims=True)
    b.op("REDUCE_MIN", [x, [2]], options="Reducer")
    b.op("ARG_MAX", [x, np.int32(-1)], "int64", options="ArgMax", outputType=schema.TensorType.INT64)
    b.op("ARG_MIN", [x, [1]], "int32", options="ArgMin", outputType=schema.TensorType.INT32)
    b.op("SOFTMAX", [x], dtype, quant and (1 / 256, np.iinfo(dtype).min), options="Softmax", beta=0.7)


@case("float32")
def normalisations(b, dtype):
    x = b.input((3, 5, 17))
    b.op("LOG_SOFTMAX", [x])
    b.op("L2_NORMALIZATION", [x], options="L2Norm")


@case(*FLOAT_AND_BYTES)
def resizes(b, dtype):
    x, dot = (b.input(shape, dtype, b.quant(dtype)) for shape in ((2, 6, 14, 3), (1, 1, 1, 9)))
    for kind, options in (("RESIZE_BILINEAR", "ResizeBilinear"), ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor")):
        for fields in ({}, {"alignCorners": True}, {"halfPixelCenters": True}):
            for source, size in ((x, [12, 28]), (x, [5, 46]), (x, [6, 14]), (dot, [3, 4])):
                b.op(kind, [source, size], options=options, **fields)


@case("float32")
def float_functions(b, dtype):
    x = b.feed(np.concatenate([b.random([60], dtype), np.arange(-4, 4, 0.5, np.float32)]))
    positive = b.op("ABS", [b.input([40])])
    for kind in ["LOGISTIC", "TANH", "ELU", "EXP", "SQUARE", "NEG", "FLOOR", "CEIL", "ROUND", "HARD_SWISH"]:
        b.op(kind, [x])
    for kind in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"):
        b.op(kind, [x])
    for kind in ("LOG", "SQRT", "RSQRT"):
        b.op(kind, [positive])
    b.op("POW", [positive, b.input([40])])
    b.op("LEAKY_RELU", [x], options="LeakyRelu", alpha=0.2)
    b.op("ADD_N", [x, x, b.input([76])])
    for approximate in (False, True):
        b.op("GELU", [x], options="Gelu", approximate=approximate)


@case("uint8", "int8")
def quantised_functions(b, dtype):
    low = np.iinfo(dtype).min
    x = b.feed(every_value(dtype), b.quant(dtype))
    b.op("LOGISTIC", [x], dtype, (1 / 256, low))
    b.op("TANH", [x], dtype, (1 / 128, low + 128))
    for kind in ("HARD_SWISH", "RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"):
        b.op(kind, [x], dtype, b.quant(dtype))
    b.op("HARD_SWISH", [b.feed(every_value(dtype), b.quant(dtype, 0.004))], dtype, b.quant(dtype, 0.004))
    b.op("LEAKY_RELU", [x], dtype, b.quant(dtype), options="LeakyRelu", alpha=0.2)
    b.op("GELU", [x], dtype, b.quant(dtype), options="Gelu")
    for other in ("uint8", "int8"):
        b.op("QUANTIZE", [x], other, b.quant(other))
    b.op("DEQUANTIZE", [x], "float32")
    b.op("QUANTIZE", [b.feed(np.arange(-40, 40, 0.125, np.float32))], dtype, (0.25, low + 120))
    if dtype == "int8":
        for kind in ("ELU", "EXP", "ABS", "NEG"):
            b.op(kind, [x], dtype, b.quant(dtype))
        positive = b.feed(every_value(dtype), (b.quant(dtype)[0], low))
        b.op("RSQRT", [positive], dtype, (b.quant(dtype, 0.01)[0], low))
        b.op("LOG", [positive], dtype, b.quant(dtype))
        b.op("SQRT", [positive], dtype, (b.quant(dtype, 0.015)[0], low))


@case("uint8", "int8")
def quantised_arithmetic(b, dtype):
    """Every pair of values."""
    first, second = b.quant(dtype), b.quant(dtype)
    x, y = b.feed(every_value(dtype)[:, None].repeat(256, 1), first), b.feed(every_value(dtype), second)
    b.op("ADD", [x, y], dtype, b.quant(dtype), options="Add", fusedActivationFunction=RELU6)
    b.op("SUB", [y, x], dtype, b.quant(dtype), options="Sub")
    b.op("MUL", [x, y], dtype, b.quant(dtype, 0.3), options="Mul")
    b.op("PRELU", [x, y], dtype, b.quant(dtype, 0.2))
    # LiteRT refuses a zero divisor, and overflows a shift for a quotient near zero.
    values = every_value(dtype)
    top, bottom = values[abs(values.astype(int) - first[1]) > 30], values[values != second[1]]
    b.op("DIV", [b.feed(top[:, None], first), b.feed(bottom, second)], dtype, b.quant(dtype), options="Div")
    for kind in ("MAXIMUM", "MINIMUM"):
        b.op(kind, [x, b.constant(every_value(dtype), first)])
    b.op("GREATER", [x, y], "bool")
    if dtype == "int8":
        b.op("SQUARED_DIFFERENCE", [x, y], dtype, b.quant(dtype, 0.5))
    else:
        parts = [b.feed(every_value(dtype), b.quant(dtype)), y]
        b.op("CONCATENATION", parts, dtype, b.quant(dtype), options="Concatenation")


@case("float32", "int32", "int64")
def plain_arithmetic(b, dtype):
    x, y = b.input((3, 4, 5), dtype), b.feed(np.array([[-7], [3], [2], [-1]], dtype))
    b.op("ADD", [x, y], options="Add", fusedActivationFunction=RELU)
    b.op("SUB", [y, x], options="Sub")
    b.op("MUL", [x, np.array(3, dtype)], options="Mul")
    for kind in ("MAXIMUM", "MINIMUM", "FLOOR_MOD"):
        b.op(kind, [x, y])
    if dtype != "int64":
        b.op("DIV", [x, y], options="Div")
        b.op("FLOOR_DIV", [x, y])
        b.op("SQUARED_DIFFERENCE", [x, y])
    if dtype == "float32":
        b.op("PRELU", [x, b.random((1, 1, 5), dtype)])
    for other in ("float32", "int32", "int64", "bool"):
        b.op("CAST", [x], other)
    b.op("CAST", [b.input([9], "uint8")], dtype)
    b.op("CAST", [b.feed(np.array([0, 3.7, 255], dtype))], "uint8")
    b.op("SUM", [x, [0]], options="Reducer")
    b.op("MEAN", [x, [1]], options="Reducer")


@case("float32")
def logic(b, dtype):
    x, y = (b.feed(b.random(shape, dtype).round()) for shape in ((4, 9), (9,)))
    tests = [
        b.op(kind, [x, y], "bool") for kind in ["LESS", "GREATER", "EQUAL", "NOT_EQUAL", "LESS_EQUAL", "GREATER_EQUAL"]
    ]
    b.op("LOGICAL_OR", tests[:2])
    b.op("LOGICAL_AND", tests[4:])
    b.op("LOGICAL_NOT", tests[:1])
    b.op("REDUCE_ANY", [tests[2], [0]], options="Reducer")
    b.op("REDUCE_ALL", [tests[3], [0]], options="Reducer")
    b.op("SELECT_V2", [tests[0], x, y], dtype)
    b.op("SELECT", [np.array([1, 0, 0, 1], bool), x, b.input((4, 9))])
    b.op("CAST", [tests[0]], dtype)


@case("float32", "int8")
def views(b, dtype):
    x = b.input((4, 6, 1, 8), dtype, quant := b.quant(dtype))
    flat = b.op("SQUEEZE", [x], options="Squeeze")
    b.op("SQUEEZE", [x], options="Squeeze", squeezeDims=[-2])
    image = b.op("RESHAPE", [x, [1, -1, 6, 8]])
    b.op("RESHAPE", [x], options="Reshape", newShape=[8, -1])
    b.op("EXPAND_DIMS", [x, np.int32(-1)])
    b.op("TRANSPOSE", [x, [3, 0, 2, 1]])
    b.op("SLICE", [x, [1, 2, 0, 3], [2, -1, 1, 4]])
    b.op("REVERSE_V2", [x, [1]])
    b.op("SPLIT", [np.int32(-1), x], count=2, options="Split", numSplits=2)
    b.op("SPLIT_V", [x, [1, -1, 2], np.int32(1)], count=3, options="SplitV", numSplits=3)
    rows = b.op("UNPACK", [flat], count=4, options="Unpack", num=4, axis=0)
    b.op("PACK", rows[1:], options="Pack", valuesCount=3, axis=-1)
    b.op("CONCATENATION", [rows[2], rows[0]], options="Concatenation", axis=-1)
    b.op("PAD", [x, [[0, 0], [1, 2], [0, 1], [2, 0]]])
    b.op("PADV2", [flat, [[1, 0], [1, 2], [0, 1]], b.constant(np.array(7, dtype), quant)])
    b.op("TILE", [flat, [2, 1, 3]])
    b.op("BROADCAST_TO", [x, [2, 4, 6, 3, 8]])
    b.op("DEPTH_TO_SPACE", [image], options="DepthToSpace", blockSize=2)
    b.op("SPACE_TO_DEPTH", [image], options="SpaceToDepth", blockSize=2)
    for mode in (0, 1):
        b.op("MIRROR_PAD", [image, [[0, 0], [2, 1], [0, 3], [0, 0]]], options="MirrorPad", mode=mode)
    b.op("BATCH_TO_SPACE_ND", [b.op("SPACE_TO_BATCH_ND", [image, [2, 3], [[1, 1], [0, 3]]]), [2, 3], [[1, 0], [2, 1]]])
    b.op("BATCH_TO_SPACE_ND", [b.op("SPACE_TO_BATCH_ND", [flat, [4], [[1, 1]]]), [4], [[1, 0]]])


@case("int32")
def strided_slices(b, dtype):
    x = b.input((5, 6, 7), dtype)
    for begin, end, strides, masks in (
        ([1, 0, -5], [4, 100, -1], [1, 2, 3], {}),
        ([3, 0, 5], [0, 0, -100], [-1, -2, -1], {"beginMask": 2, "endMask": 2}),
        ([-1, 2], [0, 3], [1, 1], {"shrinkAxisMask": 3}),
        ([0, 2], [0, 3], [1, 1], {"ellipsisMask": 1, "shrinkAxisMask": 2}),
        ([1, 0, 0, 1], [3, 0, 0, 5], [1, 1, 1, 2], {"newAxisMask": 2, "ellipsisMask": 4}),
        ([1, 2, 3], [2, 2, 2], [1, 1, 1], {"offset": True}),
    ):
        b.op("STRIDED_SLICE", [x, begin, end, strides], options="StridedSlice", **masks)


@case("int32", "int64")
def gathers(b, dtype):
    x = b.input((3, 5, 6, 4), "int8", b.quant("int8"))
    picks = b.feed(b.rng.integers(0, 5, (3, 2)).astype(dtype))
    b.op("GATHER", [x, picks], options="Gather", axis=1)
    b.op("GATHER", [x, picks], options="Gather", axis=2, batchDims=1)
    b.op("GATHER", [x, np.array(2, dtype)], options="Gather", axis=-1)
    for depth in (1, 3, 4):
        b.op("GATHER_ND", [x, b.feed(b.rng.integers(0, (3, 5, 6, 4)[:depth], (2, 7, depth)).astype(dtype))])
    b.op("EMBEDDING_LOOKUP", [b.feed(np.array([4, 0, 4], np.int32)), b.random((5, 3), "float32")], "float32")


@case("float32")
def shape_arithmetic(b, dtype):
    x = b.input((2, 3, 4))
    shape = b.op("SHAPE", [x], "int32", options="Shape", outType=schema.TensorType.INT32)
    batch = b.op("STRIDED_SLICE", [shape, [0], [1], [1]], options="StridedSlice", shrinkAxisMask=1)
    rest = b.op("REDUCE_PROD", [b.op("SLICE", [shape, [1], [2]]), [0]], options="Reducer")
    b.op("RESHAPE", [x, b.op("PACK", [rest, batch], options="Pack", valuesCount=2)])
    b.op("ADD", [x, b.op("FILL", [shape, np.float32(1.5)], dtype)], options="Add")
    b.op("RANGE", [b.op("RANK", [x], "int32"), rest, batch])
    b.op("ZEROS_LIKE", [x])


@case("int8")
def keypoint_decoding(b, dtype):
    """As MoveNet ends: each heatmap's peak picks an offset from another tensor."""
    heat, offsets = (b.input(shape, dtype, b.quant(dtype)) for shape in ((1, 12, 12, 17), (12, 12, 17, 2)))
    scores = b.op("RESHAPE", [b.op("LOGISTIC", [heat], dtype, (1 / 256, -128), output=False), [144, 17]], output=False)
    peak = b.op("ARG_MAX", [scores, np.int32(0)], "int32", options="ArgMax", outputType=2, output=False)
    row = b.op("FLOOR_DIV", [peak, np.int32(12)], output=False)
    column = b.op("SUB", [peak, b.op("MUL", [row, np.int32(12)], options="Mul", output=False)], options="Sub")
    places = b.op("PACK", [row, column, list(range(17))], options="Pack", valuesCount=3, axis=1, output=False)
    down, _ = b.op("UNPACK", [b.op("GATHER_ND", [offsets, places])], count=2, options="Unpack", num=2, axis=1)
    coarse = b.op("QUANTIZE", [b.op("CAST", [row], "float32", output=False)], dtype, (0.1, -128), output=False)
    b.op("DEQUANTIZE", [b.op("ADD", [coarse, down], dtype, (0.15, -60), options="Add", output=False)], "float32")


@case("float32")
def spectrogram(b, dtype):
    """As YAMNet begins."""
    for width in (50, 70):
        spectrum = b.op("RFFT2D", [b.input((6, 1, width)), [1, 64]], "complex64", output=False)
        b.op("COMPLEX_ABS", [b.op("RESHAPE", [spectrum, [2, 3, 33]], output=False)], dtype)
    b.op("COMPLEX_ABS", [b.op("SQUEEZE", [spectrum], options="Squeeze", output=False)], dtype)


@case("float32")
def half_and_sparse_weights(b, dtype):
    """Blocks of 1 x 4, with only some blocks of each row stored."""
    weights = b.constant(b.random((3, 4), "float16"))
    tensor, levels = b.graph.tensors[weights], [schema.DimensionMetadataT() for _ in range(3)]
    levels[0].denseSize, levels[2].denseSize, levels[1].format = 3, 4, schema.DimensionType.SPARSE_CSR
    levels[1].arraySegmentsType = levels[1].arrayIndicesType = schema.SparseIndexVector.Uint8Vector
    levels[1].arraySegments, levels[1].arrayIndices = schema.Uint8VectorT([0, 2, 2, 3]), schema.Uint8VectorT([0, 2, 1])
    tensor.shape, tensor.sparsity = [3, 12], schema.SparsityParametersT([0, 1, 2], [1], levels)
    dense = b.op("DEQUANTIZE", [b.op("DENSIFY", [weights], output=False)], dtype, output=False)
    b.op("FULLY_CONNECTED", [b.input((2, 12)), dense, -1], options="FullyConnected")


@pytest.mark.parametrize("name", CASES)
def test_the_imported_graph_means_what_litert_computes(name):
    for seed in range(12):
        b = make(name, seed)
        data = b.to_bytes()
        assert differences(reference.run(TfliteFile(data).build({}), b.feeds), run_litert(data, b.feeds)) == []


def test_every_operator_has_a_case():
    names = {number: name for name, number in vars(schema.BuiltinOperator).items()}
    tested = {names[code.builtinCode] for name in CASES for code in make(name).model.operatorCodes}
    assert {kind for kind in TRANSLATIONS if not kind.startswith("custom")} == tested


@pytest.mark.parametrize(
    "name", [name for name in CASES if not name.endswith(("-uint8", "-int64"))] + ["resizes-uint8"]
)
def test_compiled_kernels_compute_what_litert_does(name):
    b = make(name, seed=1)
    data = b.to_bytes()
    assert differences(df.compile(df.load(data)).run(b.feeds), run_litert(data, b.feeds)) == []


def test_dynamic_range_weights_run_as_their_dequantised_equivalent():
    def model(is_quantised):
        b = Builder()

        def weights(shape, axis):
            stored, scales = b.random(shape, "int8"), b.rng.uniform(0.001, 0.01, shape[axis]).astype(np.float32)
            real = np.moveaxis(np.moveaxis(stored, axis, -1) * scales, -1, axis)
            return b.constant(stored, (scales, 0, axis)) if is_quantised else b.constant(real)

        fields = window((1, 1), SAME, RELU, (1, 1))
        x = b.op(
            "CONV_2D", [b.input((1, 4, 4, 3)), weights((5, 3, 3, 3), 0), np.ones(5, "f")], options="Conv2D", **fields
        )
        x = b.op(
            "DEPTHWISE_CONV_2D", [x, weights((1, 3, 3, 5), 3), np.ones(5, "f")], options="DepthwiseConv2D", **fields
        )
        b.op("FULLY_CONNECTED", [x, weights((6, 80), 0), -1], options="FullyConnected")
        return b

    b = model(True)
    assert (
        differences(reference.run(df.load(b.to_bytes()), b.feeds), run_litert(model(False).to_bytes(), b.feeds)) == []
    )


def test_mediapipes_transposed_convolution_equals_the_builtin_one():
    b = Builder()
    x, weights, bias, _ = weighted(b, "float32", (1, 5, 4, 6), (3, 2, 2, 6), 0)
    b.op("TRANSPOSE_CONV", [[1, 10, 8, 3], weights, x, bias], options="TransposeConv", **window((2, 2), SAME))
    expected = run_litert(b.to_bytes(), b.feeds)
    (code,), (operator,) = b.model.operatorCodes, b.graph.operators
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
    code.customCode, operator.inputs = "Convolution2DTransposeBias", [x, weights, bias]
    operator.customOptions = np.array([1, 2, 2], np.int32).view(np.uint8)
    assert differences(reference.run(df.load(b.to_bytes()), b.feeds), expected) == []


@pytest.mark.parametrize("index", [(0, 5), (3, 0), (1, -1)])
def test_an_index_out_of_range_on_any_axis_is_an_error(index):
    b = Builder()
    b.op("GATHER_ND", [b.input((3, 5)), b.feed(np.array([[1, 1], index], np.int32))])
    with pytest.raises(df.Error, match="out of range"):
        df.compile(df.load(b.to_bytes())).run(b.feeds)
