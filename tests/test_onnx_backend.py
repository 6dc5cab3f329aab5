"""The onnx package's single-node tests, through the backend interface."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx_builder import Builder

import dynfuse as df
from dynfuse import onnx_backend

OPERATORS = """
    Conv ConvTranspose ConvInteger QLinearConv Gemm MatMul MatMulInteger QLinearMatMul QuantizeLinear DequantizeLinear
    Add Sub Mul Div Max Min Pow Neg Abs Sqrt Exp Erf Relu LeakyRelu PRelu Elu Clip Sigmoid HardSigmoid HardSwish Tanh
    Softplus Gelu Softmax MaxPool AveragePool GlobalAveragePool GlobalMaxPool ReduceMean ReduceSum ReduceMax
    BatchNormalization LayerNormalization Concat Split Slice Pad Reshape Flatten Squeeze Unsqueeze Transpose Resize
    DepthToSpace ArgMax Cast Identity
""".split()  # noqa: SIM905
TYPES = {getattr(TensorProto, name) for name in ("FLOAT", "FLOAT16", "UINT8", "INT8", "INT32", "INT64")}
REFUSED = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "test_batchnorm_epsilon_training_mode",
    "test_batchnorm_example_training_mode",
    "test_convtranspose_3d",
    "test_maxpool_with_argmax_2d_precomputed_pads",
    "test_maxpool_with_argmax_2d_precomputed_strides",
    "test_pow_types_int32_float32",
    "test_pow_types_int64_float32",
    "test_quantizelinear_blocked_asymmetric",
}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        everything = load_model_tests(kind="node")
    chosen = {operator: [] for operator in OPERATORS}
    for case in everything:
        graph = case.model.graph
        typed = all(value.type.tensor_type.elem_type in TYPES for value in (*graph.input, *graph.output))
        if typed and len(graph.node) == 1 and graph.node[0].op_type in chosen:
            chosen[graph.node[0].op_type].append(case)
    return chosen


def arrays(values):
    return [numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value) for value in values]


def check(case, target):
    for inputs, outputs in case.data_sets:
        if case.name in REFUSED:
            with pytest.raises(df.Error):
                onnx_backend.prepare(case.model, target=target).run(arrays(inputs))
            continue
        results = onnx_backend.prepare(case.model, target=target).run(arrays(inputs))
        for result, expected in zip(results, arrays(outputs), strict=True):
            np.testing.assert_allclose(result, expected, case.rtol, case.atol, strict=True, err_msg=case.name)


@pytest.mark.parametrize("operator", OPERATORS)
def test_node(cases, operator):
    assert cases[operator]
    for case in cases[operator]:
        check(case, "c")


def test_a_sample_on_this_processor(cases):
    everything = [case for group in cases.values() for case in group]
    assert len(everything) - len(REFUSED) >= 350
    for index in np.random.default_rng(0).choice(len(everything), 12, replace=False):
        check(everything[index], "cpu")


def test_deciding_inputs_are_bound_on_each_run():
    b = Builder()
    x = b.random(2, 6)
    model = b.model(b.Reshape(b.Neg(b.input(x)), b.Abs(b.input(np.array([3, 4]))), out="y"))
    prepared = onnx_backend.prepare(model, target="c")
    for shape in ([3, 4], [6, 2], [3, 4]):
        np.testing.assert_array_equal(prepared.run({"x0": x, "x1": np.array(shape)})["y"], -x.reshape(shape))
    with pytest.raises(df.Error, match="takes float32, not float64"):
        prepared.run([x.astype(float), np.array([3, 4])])
    with pytest.raises(df.Error, match="not 1 arrays"):
        prepared.run([x])
    with pytest.raises(df.Error, match="decides a shape"):
        b.graph("y")


def test_the_rest_of_the_interface():
    b = Builder()
    x = b.random(3)
    (result,) = onnx_backend.run_node(onnx.helper.make_node("Relu", ["x"], ["y"]), [x], target="c")
    np.testing.assert_array_equal(result, np.maximum(x, 0))
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("CUDA")
    assert not onnx_backend.is_compatible(b.model(b.Sin(b.input(x))))
