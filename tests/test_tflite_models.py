"""Real TFLite models against LiteRT's reference kernels. DYNFUSE_MODEL_TARGET compiles them all for that target."""

import os

import numpy as np
import pytest
from tflite_builder import Builder, differences, run_litert

import dynfuse as df
from dynfuse.ir import reference
from dynfuse.ir.program import Port
from dynfuse.photos import photo_as_input

MOBILENETS = ["mobilenet_v2_1.0_224_quant", "tf2_mobilenet_v2_1.0_224_ptq"]
OTHERS = ["deeplabv3_mnv2_dm05_pascal_quant", "kws_ref_model", "vww_96_float", "vww_96_int8"]
COMPILED = [*((name, "cpu") for name in OTHERS), ("kws_ref_model", "neon"), ("kws_ref_model", "opencl")]
if chosen := os.getenv("DYNFUSE_MODEL_TARGET"):
    COMPILED = [(name, chosen) for name in MOBILENETS + OTHERS]


def feeds_for(graph, shared):
    ((name, x),) = graph.inputs.items()
    if x.shape[-1] == 3:
        return {name: photo_as_input(shared / "photos/bird.jpg", Port(name, x.shape, x.dtype, x.quant))}
    return {name: Builder().random((1, *x.shape[1:]), x.dtype)}


def up_to_softmax(graph):
    """Every tensor but the last ones, which may be a step off once a softmax has made them."""
    names = graph.tensor_names
    if "softmax" not in (kinds := dict(graph.to_networkx().nodes(data="kind"))).values():
        return names
    return names[: next(i for i, name in enumerate(names) if kinds.get(name) == "softmax")]


@pytest.mark.parametrize("name", MOBILENETS + OTHERS)
def test_every_imported_tensor_is_what_litert_computes(name, shared):
    path = shared / f"models/{name}.tflite"
    graph = df.load(path)
    feeds = feeds_for(graph, shared)
    actual = reference.run(df.load(path, outputs=up_to_softmax(graph)), feeds)
    assert len(actual) > 10
    assert differences(actual, run_litert(path.read_bytes(), feeds, every_tensor=True)) == []


@pytest.mark.parametrize(("name", "target"), COMPILED, indirect=["target"])
def test_the_compiled_model_matches_litert(name, target, shared):
    path = shared / f"models/{name}.tflite"
    graph = df.load(path)
    feeds, exact = feeds_for(graph, shared), up_to_softmax(graph)[-1]
    actual = df.compile(df.load(path, outputs=[exact, *graph.outputs]), target=target).run(feeds)
    expected = run_litert(path.read_bytes(), feeds, every_tensor=True)
    assert differences({exact: actual[exact]}, expected) == []
    for output, x in graph.outputs.items():
        np.testing.assert_allclose(actual[output].astype(float), expected[output], rtol=0, atol=1 if x.quant else 1e-5)
