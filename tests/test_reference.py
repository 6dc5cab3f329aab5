"""The NumPy reference is what kernels are judged by, so here it is judged by SciPy and ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from example import Example, floats, integers
from onnx import helper
from scipy import signal, special, stats

from dynfuse import Quant
from dynfuse.ir import reference

IMAGE = floats(0, (2, 9, 8, 6))


def computed(build, array=IMAGE, quant=None):
    g = Example()
    g.output(build(g, g.given(array, quant)), "y")
    return reference.run(g, g.arrays)["y"]


def by_onnx_runtime(operator, image, *others, **attributes):
    """One node, on an NHWC image."""
    arrays = {f"x{n}": x for n, x in enumerate((image.transpose(0, 3, 1, 2), *others)) if x is not None}
    node = helper.make_node(
        operator, [f"x{n}" * (f"x{n}" in arrays) for n in range(1 + len(others))], ["y"], **attributes
    )
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]
    graph = helper.make_graph([node], "one", inputs, [helper.make_empty_tensor_value_info("y")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, arrays)[0].transpose(0, 2, 3, 1)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("groups", [1, 3])
def test_convolution(groups):
    weights, bias = floats(1, (9, 3, 2, 6 // groups)), floats(2, 9)
    window = {"stride": (2, 1), "dilation": (1, 3), "padding": (2, 0, 1, 3)}
    attributes = {"strides": (2, 1), "dilations": (1, 3), "pads": (2, 1, 0, 3), "group": groups}
    expected = by_onnx_runtime("Conv", IMAGE, weights.transpose(0, 3, 1, 2), bias, **attributes)
    assert_close(computed(lambda g, x: g.conv2d(x, weights, bias, groups=groups, **window)), expected)


def test_8_bit_convolution_pads_with_the_zero_point():
    image, weights = integers(1, IMAGE.shape, "uint8"), integers(2, (4, 3, 3, 6), "uint8")
    zeros = np.array(90, np.uint8), np.array(140, np.uint8)
    attributes = {"strides": (2, 2), "auto_pad": "SAME_UPPER"}
    expected = by_onnx_runtime("ConvInteger", image, weights.transpose(0, 3, 1, 2), *zeros, **attributes)

    def convolution(g, x):
        return g.conv2d(x, g.constant(weights, quant=Quant(1, 140)), stride=2, padding="same")

    assert np.array_equal(computed(convolution, image, Quant(1, 90)), expected)


def test_depthwise_with_a_multiplier_and_ceil_rounding():
    weights = floats(1, (2, 3, 12))
    result = computed(lambda g, x: g.depthwise_conv2d(x, weights, stride=2, ceil_mode=True))
    assert result.shape == (2, 5, 4, 12)
    for n, o in np.ndindex(2, 12):
        plane = np.pad(IMAGE[n, :, :, o // 2], (0, 1))
        assert_close(result[n, :, :, o], signal.correlate2d(plane, weights[:, :, o], "valid")[::2, ::2])


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(("function", "count_padding"), [("max", False), ("average", False), ("average", True)])
def test_pooling(function, count_padding, ceil_mode):
    attributes = {"kernel_shape": (3, 3), "strides": (2, 2), "pads": (1, 0, 0, 0), "ceil_mode": int(ceil_mode)}
    attributes |= {"count_include_pad": 1} if count_padding else {}
    window = {"stride": 2, "padding": (1, 0, 0, 0), "ceil_mode": ceil_mode, "count_padding": count_padding}
    expected = by_onnx_runtime(f"{function.title()}Pool", IMAGE, **attributes)
    assert_close(computed(lambda g, x: g.pool2d(x, function, 3, **window)), expected)


@pytest.mark.parametrize("coordinates", ["half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize(("mode", "nearest"), [("bilinear", "floor"), ("nearest", "floor"), ("nearest", "ceil")])
def test_resize(mode, nearest, coordinates):
    attributes = {
        "mode": mode.removeprefix("bi"),
        "nearest_mode": nearest,
        "coordinate_transformation_mode": coordinates,
    }
    expected = by_onnx_runtime("Resize", IMAGE, None, None, np.int64([2, 6, 5, 16]), **attributes)
    assert_close(computed(lambda g, x: g.resize(x, (5, 16), mode, coordinates=coordinates, nearest=nearest)), expected)


def test_row_reductions():
    assert_close(computed(lambda g, x: g.softmax(x, (1, 3), beta=2)), special.softmax(2 * IMAGE, (1, 3)))
    assert_close(computed(lambda g, x: g.layer_norm(x, epsilon=0)), stats.zscore(IMAGE, -1))
    assert_close(computed(lambda g, x: g.mean(x, (0, 2))), IMAGE.mean((0, 2)))
    assert_close(computed(lambda g, x: g.argmax(x, 1)), IMAGE.argmax(1))


def test_8_bit_softmax_and_arithmetic_are_the_rounded_real_ones():
    image, quant = integers(1, IMAGE.shape, "int8"), Quant(0.04, -9)
    real = (image + 9.0) * 0.04
    for build, steps in (
        (lambda g, x: g.softmax(x), special.softmax(real, -1) * 256 - 128),
        (lambda g, x: g.sub(x, x[:, ::-1], quant=Quant(0.07, 3)), (real - real[:, ::-1]) / 0.07 + 3),
        (lambda g, x: g.mul(x, x[:, ::-1], quant=Quant(0.3, 3)), real * real[:, ::-1] / 0.3 + 3),
    ):
        assert np.abs(computed(build, image, quant) - steps.clip(-128, 127)).max() < 0.51
