"""Whole networks against ONNX Runtime.

DYNFUSE_ONNX_MODELS adds a folder from benchmarks/export_models.py, and DYNFUSE_MODEL_TARGET replaces "cpu".
"""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_builder import computed, graph_of, results_of, runtime_results, with_outputs
from PIL import Image

import dynfuse as df
from dynfuse.ir.components.base import Family

EXPORTED = sorted(Path(folder).resolve().glob("*.onnx")) if (folder := os.getenv("DYNFUSE_ONNX_MODELS")) else []
FLOAT_MODELS = ["mobilenetv2_100.onnx", *(path for path in EXPORTED if "qdq" not in path.name)]
QDQ_MODELS = ["mobilenetv2_100_qdq.onnx", *(path for path in EXPORTED if "qdq" in path.name)]
MACAW = 88


def loaded(shared, path):
    model = onnx.load(shared / "models" / path)
    pixels = np.asarray(Image.open(shared / "photos" / "parrot.jpg").convert("RGB").resize((224, 224))) / 255
    image = ((pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).transpose(2, 0, 1)[None]
    return model, {model.graph.input[0].name: image.astype(np.float32, order="C")}


def compiled_result(model, feeds):
    (result,) = df.compile(df.load(model), target=os.getenv("DYNFUSE_MODEL_TARGET", "cpu")).run(feeds).values()
    return result


@pytest.mark.parametrize("path", FLOAT_MODELS, ids=lambda path: Path(path).stem)
def test_float_network(shared, path):
    model, feeds = loaded(shared, path)
    (expected,) = runtime_results(model, feeds).values()
    assert np.linalg.norm(compiled_result(model, feeds) - expected) < 1e-4 * np.linalg.norm(expected)


def test_quantised_mobilenet(shared):
    model, feeds = loaded(shared, QDQ_MODELS[0])
    (expected,), result = runtime_results(model, feeds).values(), compiled_result(model, feeds)
    graph = graph_of(model, feeds)
    step = graph.outputs["logits"].inputs[0].type.scale
    assert np.rint(np.abs(result - expected).max() / step) <= 8  # ONNX Runtime differs from itself by 4
    assert result.argmax() == MACAW
    assert all(x.inputs[0].dtype in ("uint8", "int8") for x in computed(graph) if x.family.is_heavy)
    floats = [x for x in computed(graph) if x.dtype == "float32" and x.family is Family.MAP]
    assert {x.component.kind for x in floats} == {"dequantize", "add"}


@pytest.mark.parametrize("path", QDQ_MODELS, ids=lambda path: Path(path).stem)
def test_each_quantised_operator_is_within_a_step(shared, path):
    """Every QuantizeLinear becomes an output, and its readers get ONNX Runtime's value, so no difference travels."""
    model, feeds = loaded(shared, path)
    names = [node.output[0] for node in model.graph.node if node.op_type == "QuantizeLinear"]
    model = with_outputs(model, names)
    expected = runtime_results(model, feeds)
    for node in model.graph.node:
        node.input[:] = [f"given {name}" if name in expected else name for name in node.input]
    for name, array in expected.items():
        feeds[f"given {name}"], element = array, onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(f"given {name}", element, array.shape))
    for name, result in results_of(graph_of(model, feeds), feeds).items():
        assert np.abs(result.astype(int) - expected[name]).max() <= 1, name


@pytest.mark.parametrize("path", QDQ_MODELS[1:] or QDQ_MODELS, ids=lambda path: Path(path).stem)
def test_compiled_integers_equal_the_reference(shared, path):
    model, feeds = loaded(shared, path)
    (expected,) = results_of(graph_of(model, feeds), feeds).values()
    np.testing.assert_allclose(compiled_result(model, feeds), expected, rtol=1e-6)
