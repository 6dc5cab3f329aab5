"""What real exports hold besides plain layers: recurrence, branches, and ONNX Runtime's other quantised formats."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_builder import Builder, computed, graph_of, kinds, results_of, runtime_results
from onnxruntime import quantization

import dynfuse as df


@pytest.mark.parametrize("target", [None, "cpu"])
def test_recurrent_layers(target):
    b, outputs = Builder(14), []
    x, first = b.input(b.random(3, 2, 5)), b.input(b.random(2, 2, 4))

    def weights(gates, directions):
        return [b.random(directions, *shape) / 2 for shape in ((4 * gates, 5), (4 * gates, 4), (8 * gates,))]

    both = {"direction": "bidirectional", "hidden_size": 4}
    outputs += b.LSTM(x, *weights(4, 2), None, first, b.Neg(first), b.random(2, 12), outputs=3, **both)
    outputs += b.GRU(x, *weights(3, 1), linear_before_reset=1, hidden_size=4, outputs=2)
    if target is None:
        outputs += b.LSTM(x, *weights(4, 1)[:2], direction="reverse", hidden_size=4, clip=0.5, outputs=3)
        outputs += b.GRU(x, *weights(3, 2), None, first, outputs=2, **both)
        outputs += b.RNN(x, *weights(1, 2), activations=["Relu", "Tanh"], outputs=2, **both)
    b.check(*outputs, target=target)


def test_a_long_sequence_is_refused_at_once():
    b = Builder()
    y = b.RNN(b.input(b.random(10**5, 1, 2)), b.random(1, 3, 2), b.random(1, 3, 3), hidden_size=3)
    with pytest.raises(df.Error, match="1 to 512 steps"):
        b.graph(y)


def branching(inner="Relu"):
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        squeeze (float[2, N] x) => (y) <int64[1] one = {{1}}> {{
            width = Shape <start = 1> (x)
            is_single = Equal(width, one)
            y = If(is_single) <
                then_branch = single () => (a) {{ a = Squeeze(x, one) }},
                else_branch = wide () => (b) <float half = {{0.5}}> {{ c = {inner}(x)  b = Mul(c, half) }}>
        }}""")


@pytest.mark.parametrize("width", [1, 3])
def test_a_branch_on_a_shape_is_taken_while_importing(width):
    feeds = {"x": Builder().random(2, width)}
    result = results_of(graph_of(branching(), feeds), feeds)["y"]
    np.testing.assert_array_equal(result, runtime_results(branching(), feeds)["y"], strict=True)


def test_an_unsupported_operator_in_a_branch_is_listed():
    with pytest.raises(df.Error, match=r"Det \(1 node\)"):
        df.load(branching("Det"))


def small_network():
    b = Builder(13)
    x = b.input(b.random(1, 3, 12, 12))
    x = b.LeakyRelu(b.Conv(x, b.random(8, 3, 3, 3) / 5, b.random(8), pads=[1, 1, 1, 1]))
    y = b.Conv(x, b.random(8, 1, 3, 3) / 3, group=8, pads=[1, 1, 1, 1])
    x = b.Concat(b.Add(x, y), b.Mul(y, b.Sigmoid(x)), axis=1)
    x = b.Flatten(b.GlobalAveragePool(b.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2])))
    model = b.model(b.Softmax(b.Gemm(x, b.random(5, 16) / 4, b.random(5), transB=1)))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(model.graph.output[0].name, 1, (1, 5)))
    return model, b.feeds


def test_the_qoperator_format_runs_in_integers(tmp_path):
    model, feeds = small_network()
    batches = iter([feeds])
    reader = type("Reader", (), {"get_next": lambda self: next(batches, None)})()
    formats = {"quant_format": quantization.QuantFormat.QOperator, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(model, tmp_path / "m.onnx", reader, per_channel=True, **formats)
    model = onnx.load(tmp_path / "m.onnx")
    assert sum(node.domain == "com.microsoft" for node in model.graph.node) == 9
    graph = df.load(model)
    assert all(x.inputs[0].dtype == "uint8" for x in computed(graph) if x.component.kind in ("conv2d", "gemm"))
    assert set(graph.tensor_names) <= {name for node in model.graph.node for name in node.output}
    ((result,), (expected,)) = results_of(graph, feeds, "cpu").values(), runtime_results(model, feeds).values()
    np.testing.assert_allclose(result, expected, atol=1.01 / 255)


def test_dynamic_quantisation(tmp_path):
    model, feeds = small_network()
    quantization.quantize_dynamic(model, tmp_path / "m.onnx", weight_type=quantization.QuantType.QUInt8)
    model = onnx.load(tmp_path / "m.onnx")
    assert {"DynamicQuantizeLinear", "ConvInteger", "MatMulInteger"} <= {node.op_type for node in model.graph.node}
    ((result,), (expected,)) = results_of(df.load(model), feeds, "cpu").values(), runtime_results(model, feeds).values()
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_pytorchs_group_norm_stays_channels_last():
    b = Builder()
    image = b.Conv(b.input(b.random(2, 3, 5, 4)), b.random(12, 3, 1, 1))
    groups = b.InstanceNormalization(b.Reshape(image, [0, 3, -1]), *b.random(2, 3))
    y = b.Conv(b.Mul(b.Reshape(groups, b.Shape(image)), b.random(12, 1, 1)), b.random(2, 12, 1, 1))
    assert kinds(b.check(y)).count("transpose") == 2  # the input's and the output's


@pytest.mark.parametrize("target", [None, "cpu"])
def test_keypoints_from_a_heat_map(target):
    b = Builder()
    heat = b.Reshape(b.input(b.random(2, 3, 4, 5)), [2, 3, 20])
    best = b.ArgMax(heat, axis=2)
    points = b.Concat(b.Div(best, 5), b.Mod(b.Neg(best), 5), axis=2)
    scores = b.GatherElements(heat, b.Sub(best, 20), axis=2)
    assigned = b.ScatterND(heat, [[1, -1], [0, 0]], b.input(b.random(2, 20)))
    b.check(points, scores, assigned, b.GatherND("x0", points, batch_dims=2), target=target)
