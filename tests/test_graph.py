"""Building graphs: what each component refuses, `validate`, and composing."""

import networkx as nx
import numpy as np
import pytest
from comparison import check
from example import Example, floats

import dynfuse as df
from dynfuse import OutputStage, Quant
from dynfuse.ir.components.stencils import DepthwiseConv2d
from dynfuse.ir.types import TensorType
from dynfuse.ir.window import Window


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


@pytest.fixture
def g():
    graph = df.Graph()
    graph.input("x", (1, 5, 5, 4))
    graph.input("q", (1, 5, 5, 4), "uint8", quant=Quant(0.1, 3))
    graph.input("sums", (2, 4), "int32")
    return graph


@pytest.mark.parametrize(
    ("component", "inputs", "keywords", "message"),
    [
        ("conv2d", ["x", ones(8, 3, 3, 3)], {}, "take 3 channels, not 4"),
        ("conv2d", ["x", ones(8, 7, 3, 4)], {}, "spans 7 does not fit a padded height of 5"),
        ("conv2d", ["x", ones(8, 3, 3, 4), ones(7)], {}, "bias must have shape (8,)"),
        ("conv2d", ["x", ones(9, 1, 1, 2)], {"groups": 2}, "divisor of the 9"),
        ("conv2d", ["x", ones(8, 1, 1, 4)], {"stride": 0}, "stride must be"),
        ("conv2d", ["x", ones(8, 1, 1, 4)], {"padding": "full"}, '"valid", "same"'),
        ("conv2d", ["x", ones(8, 1, 1, 4)], {"settings": df.DepthwiseConv2dSettings()}, "cannot take Depthwise"),
        ("conv2d", ["q", ones(8, 1, 1, 4)], {}, "needs uint8 or int8 weights"),
        ("conv2d", ["sums", ones(8, 1, 1, 4)], {}, "(batch, height, width, channels)"),
        ("depthwise_conv2d", ["x", ones(3, 3, 6)], {}, "not a multiple of the input's 4"),
        ("depthwise_conv2d", ["q", ones(3, 3, 4, dtype="int8"), ones(4)], {}, "int32 bias"),
        ("gemm", ["x", ones(5, 2)], {}, "inner sizes"),
        ("pool2d", ["x"], {"function": "median", "size": 2}, "no 'median' pool"),
        ("resize", ["x"], {"size": 9, "mode": "cubic"}, "nearest, bilinear"),
        ("activation", ["x"], {"function": "relu", "a": 1}, "no parameter a"),
        ("activation", ["x"], {"function": "lu_bounded_relu", "a": 1, "b": 2}, "above the upper bound"),
        ("activation", ["q"], {"function": "gelu"}, "needs its quant="),
        ("add", ["x", ones(3)], {}, "do not broadcast"),
        ("add", ["q", "q"], {}, "needs its quant="),
        ("add", ["sums", 0.5], {}, "does not fit int32"),
        ("cast", ["x"], {"dtype": "complex64"}, "not supported"),
        ("output_stage", ["x"], {"stage": OutputStage(1)}, "int32 sums"),
        ("output_stage", ["sums"], {"stage": OutputStage((1, 2, 3))}, "3 multipliers do not fit 4"),
        ("reshape", ["x"], {"shape": (7, -1)}, "100 elements"),
        ("softmax", ["x"], {"axis": 4}, "out of range"),
        ("gather", ["x", np.int32([1])], {}, "out of range"),
        ("conv3d", ["x"], {}, "no component 'conv3d'"),
    ],
)
def test_validate_returns_the_problem_and_changes_nothing(g, component, inputs, keywords, message):
    arguments, before = [g.inputs[x] if isinstance(x, str) else x for x in inputs], dict(g.tensors)
    (problem,) = g.validate(component, *arguments, **keywords)
    assert message in problem
    assert g.tensors == before


def test_validate_adds_nothing_when_all_is_well(g):
    assert g.validate("depthwise_conv2d", g.inputs["x"], ones(3, 3, 8), stride=2) == []
    assert list(g.tensors) == ["x", "q", "sums"]


def test_a_component_validates_types_alone():
    conv, x = DepthwiseConv2d(Window()), TensorType((1, 5, 5, 4), "float32")
    assert conv.validate(x, TensorType((3, 3, 4), "float32")) == []
    assert "float weights" in conv.validate(x, TensorType((3, 3, 4), "int8"))[0]
    assert conv.validate(x) == ["depthwise_conv2d cannot take 1 inputs"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: df.DepthwiseConv2dSettings(n0=5), "n0=5"),
        (lambda: df.DepthwiseConv2dSettings(m0=0), "m0=0"),
        (lambda: df.DepthwiseConv2dSettings(m0=True), "m0=True"),
        (lambda: df.DepthwiseConv2dSettings(is_fma_available="no"), "True or False"),
        (lambda: df.DirectConv2dSettings(k0=4.0), "k0=4.0"),
        (lambda: OutputStage(1, min=9, max=3), "in order"),
        (lambda: OutputStage(1, min=-1, max=3), "within uint8"),
        (lambda: OutputStage(0.5), "integer multiplier"),
        (lambda: OutputStage(2**31), "int32"),
        (lambda: OutputStage(1, dtype="int32"), "not int32"),
        (lambda: Quant(0), "positive"),
        (lambda: df.Graph().input("x", (1,), "uint8", quant=Quant(1, -1)), "outside uint8"),
        (lambda: df.Graph().input("x", (-1, 3)), "sizes from 0 up"),
    ],
)
def test_bad_values_are_refused_at_once(make, message):
    with pytest.raises(df.Error, match=message):
        make()


def test_names_and_graphs_do_not_mix(g):
    with pytest.raises(df.Error, match="already used"):
        g.softmax(g.inputs["x"], name="q")
    with pytest.raises(df.Error, match="another graph"):
        df.Graph().softmax(g.inputs["x"])


def layer():
    g = df.Graph()
    y = g.conv2d(g.input("in", ("n", 5, 5, 4)), 2 * np.eye(4).reshape(4, 1, 1, 4), name="conv")
    g.output(g.activation(y, "relu", name="relu"))
    return g


def test_a_called_graph_fuses_with_its_caller():
    g = df.Graph()
    x = g.input("x", (1, 5, 5, 4))
    g.output(g.add(g.call(layer(), x, name="layer"), x, name="sum"))
    model, image = df.compile(g), floats(0, x.shape)
    assert [kernel.components for kernel in model.kernels] == [("layer/conv", "layer/relu", "sum")]
    np.testing.assert_allclose(model(image), np.maximum(2 * image, 0) + image, rtol=1e-6)


def test_call_checks_its_arguments(g):
    with pytest.raises(df.Error, match="input 'in' takes"):
        g.call(layer(), g.inputs["q"])
    with pytest.raises(df.Error, match="not 2 tensors"):
        g.call(layer(), g.inputs["x"], g.inputs["x"])


def test_to_networkx_shows_components_and_no_constants():
    picture = layer().to_networkx()
    assert list(nx.topological_sort(picture)) == ["in", "conv", "relu"]
    assert picture.nodes["conv"]["kind"] == "conv2d"
    assert picture.nodes["relu"]["outputs"] == ["relu"]


def test_taps_that_only_see_padding_are_dropped():
    g = Example()
    x = g.given(floats(0, (1, 5, 14, 4)))
    g.output(g.conv2d(x, floats(1, (3, 3, 3, 4)), dilation=12, padding="same"))
    (kernel,) = df.generate(g, "c").kernels
    assert "conv2d 1x3" in kernel.report.stages[-1]
    check(g, "c", fuse=True)


@pytest.mark.parametrize(
    ("method", "arguments"),
    [("conv2d", [None]), ("pad", [1]), ("slice", [slice(1)]), ("clamp", ["a"]), ("gemm", [None])],
)
def test_an_argument_of_the_wrong_kind_is_a_problem(method, arguments):
    g = df.Graph()
    x = g.input("x", (1, 2, 3, 4))
    assert len(g.validate(method, x, *arguments)) == len(g.validate("call", None, x)) == 1
    assert g.reshape(x, -1).shape == (24,)
