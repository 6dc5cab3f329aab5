"""QuantizeLinear and DequantizeLinear pairs become integer operators, each within one step of ONNX Runtime."""

import numpy as np
import pytest
from onnx_builder import Builder, computed, draw, kinds, random_step, results_of

import dynfuse as df


class Quantized(Builder):
    def __init__(self, dtype="uint8", seed=0):
        super().__init__(seed=seed)
        self.dtype, self.low = np.dtype(dtype).type, np.iinfo(dtype).min

    def real(self, *shape, scale=0.05, zero=120):
        stored = self.input((self.rng.integers(0, 256, shape) + self.low).astype(self.dtype))
        return self.DequantizeLinear(stored, scale, self.dtype(zero + self.low))

    def stored(self, x, scale=0.05, zero=120, **names):
        return self.QuantizeLinear(x, scale, self.dtype(zero + self.low), **names)

    def pair(self, x, scale=0.05, zero=120):
        return self.DequantizeLinear(self.stored(x, scale, zero), scale, self.dtype(zero + self.low))

    def layer(self, *shape, axis=0, channels=None):
        """Weights with a scale for each channel, and a bias for an input of scale 0.05."""
        scales = self.rng.uniform(0.001, 0.003, shape[axis]).astype(np.float32)
        weights = self.rng.integers(-127, 128, shape, np.int8)
        scales_out = np.resize(scales, channels or len(scales)) * np.float32(0.05)
        bias = self.DequantizeLinear(self.rng.integers(-9999, 9999, len(scales_out), np.int32), scales_out, axis=0)
        return self.DequantizeLinear(weights, scales, np.zeros(len(scales), np.int8), axis=axis), bias


def integer_cases(b):
    x, rows = b.real(1, 4, 6, 7), b.real(2, 3, 8)
    trained = b.DequantizeLinear(b.QuantizeLinear(b.random(5, 4, 1, 1) / 4, 0.004, np.int8(0)), 0.004, np.int8(0))
    unsigned = b.DequantizeLinear(b.rng.integers(0, 256, (5, 4, 1, 1), np.uint8), 0.002, np.uint8(131))
    weights, bias = b.layer(8, 5, axis=1)
    gate = b.pair(b.Sigmoid(x), 1 / 256, 0)
    return [
        b.stored(b.Relu(b.Conv(x, *b.layer(5, 4, 3, 3), pads=[1, 1, 1, 1]))),
        b.stored(b.Clip(b.Conv(x, *b.layer(8, 1, 3, 3), group=4, strides=[2, 2]), -1.0, 2.0)),
        b.stored(b.Conv(b.Pad(x, [0, 0, 1, 1, 0, 0, 1, 1]), *b.layer(6, 2, 3, 3), group=2)),
        b.stored(b.Conv(b.real(1, 4, 9), *b.layer(5, 4, 3))),
        b.stored(b.Conv(x, trained, b.random(5))),
        b.stored(b.Conv(x, unsigned)),
        b.stored(b.Relu(b.ConvTranspose(x, *b.layer(4, 3, 3, 3, axis=1), strides=[2, 2]))),
        b.stored(b.Gemm(b.Reshape(rows, [6, 8]), *b.layer(5, 8), transB=1)),
        b.stored(b.Add(b.MatMul(rows, weights), bias)),
        b.stored(b.MatMul(rows, b.Transpose(b.real(2, 4, 8, zero=100), perm=[0, 2, 1])), 1.0),
        b.stored(b.MaxPool(x, kernel_shape=[2, 2])),
        b.stored(b.Resize(x, None, [1.0, 1, 2, 2])),
        b.stored(b.AveragePool(x, kernel_shape=[3, 3], pads=[1, 1, 1, 1], count_include_pad=1), 0.02),
        b.stored(b.Flatten(b.GlobalAveragePool(x)), 0.01),
        b.stored(b.Concat(x, b.Relu(x), axis=1)),
        b.stored(b.HardSwish(x), 0.03, 20),
        b.stored(b.Mul(x, gate), 0.03, 20),
    ]


@pytest.mark.parametrize(("dtype", "target"), [("uint8", None), ("int8", None), ("uint8", "cpu")])
def test_pairs_leave_no_floats(dtype, target):
    b = Quantized(dtype)
    graph = b.check(*integer_cases(b), target=target, atol=1)
    assert [x.name for x in computed(graph) if x.dtype == "float32"] == []


@pytest.mark.parametrize("target", [None, "cpu"])
def test_the_rest_runs_in_floats(target):
    b = Quantized()
    x, y = b.real(1, 4, 6, 7), b.real(1, 4, 6, 7, scale=0.02, zero=9)
    exact = [b.stored(b.Add(x, y), 0.07), b.stored(b.Mul(x, y), 0.2), b.stored(b.Concat(x, y, axis=1))]
    exact.append(b.QuantizeLinear(x, [0.1, 0.2, 0.3, 0.4], np.uint8([1, 2, 3, 4])))
    b.check(*exact, target=target, atol=0)
    by_input_channel, _ = b.layer(5, 4, 1, 1, axis=1)
    unpaired = [
        b.Conv(x, *b.layer(5, 4, 3, 3)),
        b.Conv(x, b.layer(5, 4, 1, 1)[0], b.random(5)),
        b.Conv(x, by_input_channel),
    ]
    b.check(*unpaired, b.AveragePool(x, kernel_shape=[3, 3], pads=[1, 1, 1, 1]), target=target)


def test_pairs_move_through_any_operators():
    b, outputs = Quantized(), []
    for _ in range(200):
        shape = tuple(draw(b, 1, 4, 4))
        x = b.real(*shape)
        x = b.Conv(x, *b.layer(shape[1], shape[1], 1, 1)) if b.rng.random() < 0.5 else x
        for _ in range(3):
            x, shape = random_step(b, b.Relu(x) if b.rng.random() < 0.2 else x, shape)
        outputs.append(b.stored(x))
    b.check(*outputs, atol=1)


def test_a_fused_operator_keeps_both_names():
    b = Quantized()
    graph = b.graph(b.stored(b.Relu(b.Conv(b.real(1, 4, 3, 3), *b.layer(5, 4, 1, 1), out="real")), out="stored"))
    assert [graph.tensors[name].component.kind for name in ("real", "stored")] == ["conv2d", "output_stage"]
    assert kinds(graph) == ["transpose", "reinterpret", "conv2d", "output_stage", "transpose"]


@pytest.mark.parametrize("target", [None, "cpu"])
def test_integer_operators(target):
    b = Builder()
    x, a = (b.input(b.rng.integers(0, 256, shape, np.uint8)) for shape in ((1, 4, 6, 7), (2, 3, 8)))
    # Weights under 64, because ONNX Runtime's own sums saturate on processors without VNNI.
    filters, matrix = (b.rng.integers(-63, 64, shape, np.int8) for shape in ((4, 1, 3, 3), (8, 5)))
    source, result, zero = (0.05, np.uint8(120)), (0.04, np.uint8(99)), np.int8(0)
    scales, bias = b.rng.uniform(0.001, 0.003, 5), np.int32([-900, 0, 70, 4000])
    outputs = [
        b.QLinearConv(x, *source, filters, scales[:4], np.zeros(4, np.int8), *result, bias, group=4, pads=[1, 0, 0, 1]),
        b.QLinearMatMul(a, *source, matrix, scales, np.zeros(5, np.int8), *result),
    ]
    sums = [
        b.ConvInteger(x, filters.view(np.uint8), source[1], np.uint8(7), group=4, pads=[1, 1, 1, 1]),
        b.MatMulInteger(a, matrix, source[1], zero),
    ]
    b.check(*outputs, target=target, atol=1)
    b.check(*sums, target=target, atol=0)


@pytest.mark.parametrize("target", [None, "cpu"])
def test_known_pitfalls(target):
    b, s8, u8 = Builder(), np.int8, np.uint8

    def real(values, dtype, scale=1.0, zero=0, shape=(1, 1, 1, -1)):
        return b.DequantizeLinear(b.input(np.array(values, dtype).reshape(shape)), scale, dtype(zero))

    def pointwise(x, weights, scale, *bias):
        return b.Conv(x, b.DequantizeLinear(s8(weights)[..., None, None], scale, axis=0), *bias)

    rectified, tiny = b.Relu(b.input(np.float32([-1, 0.5]))), [2.0**-25, 2.0**-40]
    huge_bias = b.DequantizeLinear(np.int32([2**31 - 1, 0]), tiny, axis=0)
    ties = real([2, 2, 3, 3, -2, -2, -3, -3], s8, shape=(1, 2, 2, 2))
    bright = real([255, 255], u8, shape=(1, 2, 1, 1))
    expected = {
        b.QuantizeLinear(rectified, 0.1, s8(0)): [0, 5],
        b.QuantizeLinear(rectified, 0.1, u8(128)): [128, 133],
        b.QuantizeLinear(pointwise(real([1, 10, 100, 250], u8, 0.052), [[1]], 2.39), 0.112): [1, 11, 111, 255],
        b.QuantizeLinear(pointwise(real([100], s8), [[2]], 1.0), 1.0, s8(0)): [127],
        b.QuantizeLinear(pointwise(real([127], s8), [[127], [127]], tiny, huge_bias), 1.0, s8(0)): [64, 0],
        b.QuantizeLinear(pointwise(bright, [[127, 127]], 1.0), 512.0): [127],
        b.QuantizeLinear(b.Concat(real([10], u8, 0.1), real([138], u8, 0.5, 128), axis=1), 0.1): [10, 50],
        b.QuantizeLinear(b.AveragePool(ties, kernel_shape=[2, 2]), 1.0, s8(0)): [2, -2],
        b.QuantizeLinear(b.GlobalAveragePool(real([255] * 65**2, u8, shape=(1, 1, 65, 65))), 1.0): [255],
    }
    results = results_of(b.graph(*expected), b.feeds, target)
    assert {name: result.ravel().tolist() for name, result in results.items()} == expected


def test_a_zero_scale_names_its_tensor():
    b = Builder()
    with pytest.raises(df.Error, match=r"node_quantizelinear0.*'w0'.*scale must be positive"):
        b.graph(b.QuantizeLinear(b.input(b.random(3)), 0.0))
