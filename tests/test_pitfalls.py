"""Faults that other inference engines have shipped. Each has its known right result, and neighbours of its kind.

All the rows share one graph, which is compiled fused and unfused for each target. Faults of the runtime, the cache and
model files are in test_pitfalls_runtime.py and beside the tests of those parts.
"""

import math

import numpy as np
import pytest
from comparison import compiled, differences, exposed, run
from example import Example, floats, integers, side_by_side

import dynfuse as df

f32, u8, s8 = np.float32, np.uint8, np.int8
NAN, INF = math.nan, math.inf
ROWS = []


def row(function):
    """It yields tensors, each with its right result or with None to be held to the reference alone."""
    ROWS.append(function)
    return function


def pixels(values, dtype=f32):
    return np.array(values, dtype).reshape(1, 1, -1, 1)


def ones(*shape, dtype=f32):
    return np.ones(shape, dtype)


def filters(g, values, scale=1.0):
    """1x1 filters from (out, in)."""
    return g.constant(s8(values)[:, None, None, :], quant=df.Quant(scale))


# Convolution geometry


@row
def same_padding_with_a_stride(g):
    x, taps = g.given(ones(1, 2, 2, 1)), np.arange(9, dtype=f32).reshape(1, 3, 3, 1)
    yield g.conv2d(x, taps, stride=2, padding="same"), 8
    yield g.conv2d(x, taps, stride=2, padding=(1, 0, 1, 0)), 24
    column = g.given(f32([1.0, 1.1, 1.2]).reshape(1, 3, 1, 1))
    yield g.conv2d(column, ones(1, 1, 1, 1), stride=3, padding="same"), 1
    yield g.pool2d(g.given(floats(0, (1, 8, 7, 3))), "average", (2, 4), stride=3, padding="same"), None


@row
def dilated_depthwise(g):
    taps = np.outer(*[[2, 2, 3, 2, 2]] * 2)[..., None]
    y = g.depthwise_conv2d(g.given(ones(1, 5, 5, 4)), ones(3, 3, 4) / 9, ones(4), dilation=2, padding=(2, 2, 2, 2))
    yield y, 1 + taps / 9


@row
def grouped_convolution(g):
    yield g.conv2d(g.given(f32([0, 0, 0, 1]).reshape(1, 1, 1, 4)), ones(16, 1, 1, 2), groups=2), [0] * 8 + [1] * 8
    yield g.conv2d(g.given(integers(0, (1, 2, 3, 15), u8)), integers(1, (21, 2, 1, 5), s8), groups=3), None


@row
def sizes_that_no_vector_divides(g):
    for channels in (1, 3, 5, 17, 33):
        x, parameters = g.given(floats(0, (1, 5, 13, channels))), np.abs(floats(1, (4, channels))) + 0.1
        yield g.activation(g.batch_norm(x, *parameters), "relu"), None
    x = g.given(np.arange(1, 7, dtype=f32).reshape(1, 3, 2, 1).repeat(3, axis=3))
    yield g.depthwise_conv2d(x, ones(3, 1, 3), stride=2, padding="same"), [[[4]], [[8]]]


@row
def the_last_row_of_a_padded_depthwise(g):
    """The harness puts a page that cannot be read just after the input."""
    taps = np.outer([2, 3, 3, 3, 3, 2], [2, 3, 3, 2])[..., None]
    yield g.depthwise_conv2d(g.given(ones(1, 6, 4, 256)), ones(3, 3, 256), padding="same"), taps


# Fusion


@row
def a_producer_with_a_second_reader(g):
    t = g.conv2d(g.given(pixels([-2, 3])), ones(1, 1, 1, 1))
    yield t + g.activation(t, "relu"), pixels([-2, 6])
    quant = df.Quant(1.0)
    t = g.quantize(g.conv2d(g.given(pixels([-2, 3], s8), quant), filters(g, [[1]])), quant, s8)
    yield g.add(t, g.activation(t, "relu"), quant=quant), pixels([-2, 6])


@row
def an_output_in_the_middle_of_a_chain(g):
    normal = g.batch_norm(g.conv2d(g.given(pixels([-2, 3])), ones(1, 1, 1, 1)), [1], [0], [0], [1], epsilon=0)
    yield normal, pixels([-2, 3])
    yield g.activation(normal, "relu"), pixels([0, 3])
    sums = g.conv2d(g.given(floats(0, (1, 6, 5, 3))), floats(1, (8, 1, 1, 3)))
    yield sums, None
    yield g.depthwise_conv2d(sums * 3 + 1, floats(2, (3, 3, 8)), padding="same"), None


@row
def relu_before_a_zero_point_above_the_minimum(g):
    rectified = g.activation(g.given(f32([-1, 0.5])), "relu")
    yield g.quantize(rectified, df.Quant(0.1, 0), s8), [0, 5]
    yield g.quantize(rectified, df.Quant(0.1, 128), u8), [128, 133]
    sums = g.given(np.int32([-10, 5]), df.Quant(0.1))
    yield g.quantize(g.activation(sums, "relu"), df.Quant(0.1, 128), u8), [128, 133]
    yield g.activation(g.quantize(sums, df.Quant(0.1, 128), u8), "relu"), [128, 133]


@row
def groups_that_would_form_a_cycle(g):
    a, b = (g.activation(g.given(f32([0, 0])), "relu") for _ in range(2))
    yield a + g.softmax(b), 0.5
    yield b + g.softmax(a), 0.5


@row
def a_fused_halo_holds_padding_and_not_the_bias(g):
    wide = g.conv2d(g.given(ones(1, 3, 3, 1)), ones(2, 1, 1, 1), f32([9, 9]))
    yield g.depthwise_conv2d(wide, ones(3, 3, 2), padding="same"), 10 * np.outer(*[[2, 3, 2]] * 2)[..., None]


# Quantisation


@row
def each_rounding_has_its_own_bits(g):
    sums = g.given(np.int32([7984, -7984]))
    for rounding, size in (("double", 12), ("single", 11), ("float", 11)):
        yield g.output_stage(sums, df.OutputStage(1583594044, 9, dtype="int8", rounding=rounding)), [size, -size]


@row
def multipliers_from_one_up_clamp(g):
    sums = g.conv2d(g.given(pixels([1, 10, 100, 250], u8), df.Quant(0.052)), filters(g, [[1]], 2.39))
    yield g.quantize(sums, df.Quant(0.112), u8), pixels([1, 11, 111, 255])
    sums = g.conv2d(g.given(pixels([100, -100], s8), df.Quant(1.0)), filters(g, [[2]]))
    yield g.quantize(sums, df.Quant(1.0), s8), pixels([127, -128])
    extremes = g.given(np.int32([2**31 - 1, -(2**31), 1]), df.Quant(100.0))
    for rounding in ("double", "single", "float"):
        yield g.quantize(extremes, df.Quant(1.0), s8, rounding=rounding), [127, -128, 100]


@row
def nearly_dead_channels(g):
    weights = filters(g, [[127], [127], [-127]], [2.0**-25, 2.0**-40, 2.0**-25])
    x = g.given(pixels([127], s8), df.Quant(1.0))
    yield g.quantize(g.conv2d(x, weights, np.int32([2**31 - 1, 0, -(2**31)])), df.Quant(1.0), s8), [64, 0, -64]


@row
def pairs_of_products_past_16_bits(g):
    x = g.given(np.full((1, 1, 1, 2), 255, u8), df.Quant(1.0))
    sums = g.conv2d(x, filters(g, [[127, 127], [-128, -128]]))
    yield sums, [64770, -65280]
    yield g.quantize(sums, df.Quant(512.0), u8), [127, 0]
    lowest = g.given(np.full((1, 3, 3, 16), -128, s8))
    yield g.conv2d(lowest, np.full((1, 3, 3, 16), -128, s8)), 144 * 128 * 128
    yield g.depthwise_conv2d(lowest, np.full((3, 3, 16), -128, s8)), 9 * 128 * 128


@row
def concat_of_different_scales(g):
    a, b = g.given(u8([10]), df.Quant(0.1)), g.given(u8([138]), df.Quant(0.5, 128))
    yield g.concat([a, b], quant=df.Quant(0.1)), [10, 50]
    with pytest.raises(df.Error, match="quantisations differ"):
        g.concat([a, b])


@row
def quantised_averages(g):
    ties = g.given(s8([[2, -2], [2, -2], [3, -3], [3, -3]]).reshape(1, 2, 2, 2), df.Quant(1.0))
    yield g.pool2d(ties, "average", 2), [3, -3]
    bright = g.given(np.full((1, 65, 65, 1), 255, u8), df.Quant(1.0))
    yield g.pool2d(bright, "average", 65), 255
    yield g.mean(bright, (1, 2)), 255


# Floats


@row
def nan_passes_through_relu(g):
    x = g.given(pixels([NAN, -1, 2]))
    for source in (x, g.conv2d(x, ones(1, 1, 1, 1))):
        for function in ("relu", "relu6"):
            yield g.activation(source, function), pixels([NAN, 0, 2])
    yield g.arithmetic("maximum", 0, x), pixels([NAN, 0, 2])


@row
def nan_passes_through_a_maximum_in_every_channel(g):
    x = g.given(np.where(np.eye(5, 4), NAN, 1).astype(f32).reshape(5, 2, 2, 1).repeat(17, axis=3))
    right = f32([NAN, NAN, NAN, NAN, 1]).reshape(5, 1, 1, 1)
    yield g.pool2d(x, "max", 2), right
    yield g.reduce(x, "max", (1, 2, 3), keepdims=True), right


@row
def exp_does_not_overflow(g):
    yield g.activation(g.given(f32([0, 10, -90, 3e38, -3e38, INF, -INF])), "sigmoid"), [0.5, 0.9999546, 0, 1, 0, 1, 0]
    yield g.activation(g.given(np.arange(-90, 91, 10, dtype=f32)), "tanh"), [-1] * 9 + [0] + [1] * 9
    far = g.given(f32([-3e38, -200, 200, 3e38]))
    for function in ("gelu", "gelu_tanh", "swish", "softplus", "hard_swish"):
        yield g.activation(far, function), [0, 0, 200, 3e38]
    scores = g.given(f32([[100, 0, -100], [-1000, -1000, -1000], [3e38, -3e38, -INF]]))
    yield g.softmax(scores), [[1, 0, 0], [1 / 3] * 3, [1, 0, 0]]


@row
def awkward_names(g):
    names = ["layer1.weight", "1234", "output0", "a.b", "a_b", "int", "kernel", "gpu_0/data:0", "weights", "window"]
    names += ["a */ b /* c", "two\nlines", "näme 名", "back\\", "??/", "*\\\n/", '"%s{x}{{ y }}', "nul\0", "cr\r#error"]
    x = g.given(floats(0, (1, 3, 3, 2)), name="x */ y")
    for number, name in enumerate(names):
        yield g.add(x, number, name=name), g.arrays[x.name] + number


def built(function):
    g, known = Example(), {}
    for number, (tensor, right) in enumerate(function(g)):
        g.output(tensor, str(number))
        if right is not None:
            known[str(number)] = np.broadcast_to(right, tensor.shape)
    return g, known


@pytest.fixture(scope="module", params=[True, False], ids=["fused", "unfused"])
def outcome(request, target):
    whole = side_by_side([built(function)[0] for function in ROWS])
    whole = whole if request.param else exposed(whole)
    results = run(compiled(whole, target, fuse=request.param), whole)
    return results, differences(whole, results)


@pytest.mark.parametrize("function", ROWS)
def test_row(function, outcome):
    (results, problems), prefix = outcome, f"{ROWS.index(function)}/"
    for name, right in built(function)[1].items():
        np.testing.assert_allclose(results[prefix + name], right, rtol=2e-6, atol=1e-30, err_msg=name)
    assert not {name: problem for name, problem in problems.items() if name.startswith(prefix)}
