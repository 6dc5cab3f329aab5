"""`df.load`: what it takes, open shapes, and the warm start."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from tflite_builder import Builder

import dynfuse as df
from dynfuse.ir import reference

X = np.arange(-3, 3, dtype=np.float32).reshape(1, 6)


def onnx_model(shape=(1, 6), offset=1.0):
    nodes = [helper.make_node("Relu", ["x"], ["middle"]), helper.make_node("Add", ["middle", "offset"], ["y"])]
    ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name in "xy"]
    weights = [numpy_helper.from_array(np.full(6, offset, np.float32), "offset")]
    return helper.make_model(
        helper.make_graph(nodes, "g", *ports, weights), opset_imports=[helper.make_opsetid("", 17)]
    )


def tflite_model(signature=None):
    b = Builder()
    b.op("ADD", [b.op("RELU", [b.feed(X)], output=False), np.ones(6, np.float32)], options="Add")
    for tensor, name in zip(b.graph.tensors, ["x", "middle", "offset", "y"], strict=True):
        tensor.name = name
    b.graph.tensors[0].shapeSignature = signature
    return b


@pytest.fixture(params=["onnx", "tflite"])
def saved(request, tmp_path):
    """`saved()` is a file of y = relu(x) + 1, and `saved(True)` one with an open batch."""

    def save(is_open=False):
        path = tmp_path / f"model.{request.param}"
        if request.param == "tflite":
            return tflite_model([-1, 6] if is_open else None).save(path)
        onnx.save(onnx_model(("N", 6) if is_open else (1, 6)), path)
        return path

    return save


def result(graph, x=X):
    return reference.run(graph, {"x": x})["y"]


def test_a_path_a_string_an_upper_case_name_and_bytes_give_one_graph(saved):
    path = saved()
    data, shouted, bare = path.read_bytes(), path.with_name(path.name.upper()), path.with_name("blob")
    shouted.write_bytes(data)
    bare.write_bytes(data)
    graphs = [df.load(source) for source in (path, str(path), shouted, bare, data)]
    assert len({graph.fingerprint for graph in graphs}) == 1
    for graph in graphs:
        assert isinstance(graph, df.Graph)
        np.testing.assert_array_equal(result(graph), X.clip(0) + 1)


def test_any_tensor_can_be_an_output(saved):
    graph = df.load(saved(), outputs=["y", "middle"])
    assert list(graph.outputs) == ["y", "middle"] and {"middle", "y"} <= set(graph.tensor_names)
    np.testing.assert_array_equal(reference.run(graph, {"x": X})["middle"], X.clip(0))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"outputs": ["absent"]}, "absent"),
        ({"outputs": "y"}, "list of names"),
        ({"outputs": []}, "needs tensors' names"),
        ({"shapes": (1, 6)}, "maps inputs' names"),
        ({"shapes": {"z": (1, 6)}}, r"the inputs are \['x'\]"),
        ({"shapes": {"x": (1, 7)}}, r"not \(1, 7\)"),
        ({"shapes": {"x": (6,)}}, r"not \(6,\)"),
        ({"shapes": {"x": (-1, 6)}}, "sizes from 0 up"),
    ],
)
def test_bad_arguments(saved, arguments, cause):
    with pytest.raises(df.Error, match=cause):
        df.load(saved(is_open=True), **arguments)


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("m.onnx", b"", "incomplete"),
        ("m.tflite", b"", "incomplete"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "LFS pointer.*git lfs pull"),
        ("m.onnx", tflite_model().to_bytes(), "it is a TFLite model"),
        ("m.tflite", onnx_model().SerializeToString(), "not a TFLite model"),
        ("m.pt", b"PK\3\4" + bytes(40), "ONNX"),
        ("absent.onnx", None, "No such file"),
    ],
    ids=range(7),
)
def test_a_file_that_is_no_model_is_named(name, contents, cause, tmp_path):
    if contents is not None:
        (tmp_path / name).write_bytes(contents)
    with pytest.raises(df.Error, match=f"{name}: .*{cause}"):
        df.load(tmp_path / name)


def test_other_things_are_refused(tmp_path):
    with pytest.raises(df.Error, match="folder"):
        df.load(tmp_path)
    with pytest.raises(df.Error, match="not int"):
        df.load(3)


def test_an_open_graph_compiles_for_each_shape(saved):
    graph = df.load(saved(is_open=True))
    assert not graph.is_static
    model = df.compile(graph)
    assert [(isinstance(x.shape[0], str), x.shape[1], x.dtype) for x in (*model.inputs, *model.outputs)] == [
        (True, 6, "float32")
    ] * 2
    for batch in (3, 1, 3):
        np.testing.assert_array_equal(model(X.repeat(batch, 0)), X.repeat(batch, 0).clip(0) + 1)
    with pytest.raises(df.Error, match="shapes="):
        graph.activation(graph.outputs["y"], "relu")


def test_an_open_tflite_batch_is_one_until_told_otherwise():
    graph = df.load(tflite_model([-1, 6]).to_bytes())
    assert df.generate(graph, "c").inputs[0].shape == (1, 6)
    assert df.compile(graph).kernels
    assert "middle" in graph.to_networkx()


@pytest.mark.parametrize("is_open", [False, True])
def test_shapes_fix_or_resize_an_input(saved, is_open):
    graph = df.load(saved(is_open), shapes={"x": [4, 6]})
    assert graph.is_static and graph.outputs["y"].shape == (4, 6)


def test_a_loaded_graph_embeds_in_another(saved):
    g = df.Graph()
    g.output(g.call(df.load(saved(is_open=True)), g.input("x", (2, 6)) * 2), "y")
    np.testing.assert_array_equal(result(g, X.repeat(2, 0)), (2 * X.repeat(2, 0)).clip(0) + 1)


def test_the_fingerprint_follows_the_request_and_ends_with_a_change(saved):
    path = saved(is_open=True)
    graph = df.load(path, shapes={"x": (2, 6)})
    others = [
        df.load(path),
        df.load(path, shapes={"x": (3, 6)}),
        df.load(path, shapes={"x": (2, 6)}, outputs=["middle"]),
    ]
    assert len({graph.fingerprint, None, *(other.fingerprint for other in others)}) == 5
    assert df.load(path).specialised({"x": (2, 6)}).fingerprint == graph.fingerprint
    graph.outputs["y"] = graph.tensors["middle"]
    assert graph.fingerprint is None
    for twin in (copy.copy(graph), copy.deepcopy(graph), pickle.loads(pickle.dumps(graph))):
        assert getattr(twin, "fingerprint", None) is None
        np.testing.assert_array_equal(result(twin, X.repeat(2, 0)), X.repeat(2, 0).clip(0))


@pytest.mark.parametrize("is_open", [False, True])
def test_a_graph_pickles_and_outlives_its_file(saved, is_open):
    graph = df.load(path := saved(is_open))
    path.unlink()
    twin = pickle.loads(pickle.dumps(graph))
    assert twin.fingerprint == graph.fingerprint
    np.testing.assert_array_equal(result(twin), X.clip(0) + 1)


def test_a_model_proto_is_copied_and_has_no_fingerprint():
    proto = onnx_model(("N", 6))
    graph = df.load(proto)
    proto.Clear()
    assert graph.fingerprint is None
    np.testing.assert_array_equal(result(pickle.loads(pickle.dumps(graph))), X.clip(0) + 1)


def test_new_external_weights_are_noticed(tmp_path):
    path, graphs = tmp_path / "m.onnx", []
    for offset in (1.0, 1.0, 2.0):
        (tmp_path / "weights").unlink(missing_ok=True)
        onnx.save(onnx_model(offset=offset), path, save_as_external_data=True, location="weights", size_threshold=0)
        graphs.append(df.load(path))
    assert graphs[0].fingerprint == graphs[1].fingerprint != graphs[2].fingerprint
    np.testing.assert_array_equal(result(graphs[2]), X.clip(0) + 2)
    with pytest.raises(df.Error, match="have changed"):
        result(graphs[1])


def test_repeated_and_missing_tflite_names_stay_apart():
    b = tflite_model()
    for tensor in b.graph.tensors:
        tensor.name = "x"
    b.graph.tensors[2].name = None
    graph = df.load(b.to_bytes())
    assert (list(graph.inputs), graph.tensor_names) == (["x"], ["x#1", "x#3"])


@pytest.mark.parametrize("is_open", [False, True])
def test_a_warm_start_parses_nothing(saved, is_open):
    path = saved(is_open)
    df.compile(df.load(path))(X)
    script = (
        "import sys, numpy, dynfuse as df\n"
        "print(df.compile(df.load(sys.argv[1]))(numpy.ones((1, 6), 'f')).sum(), "
        "*{'onnx', 'tflite', 'networkx', 'dynfuse.ir.components.views'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True).split() == ["12.0"]


@pytest.mark.parametrize("name", ["mobilenet_v2_1.0_224_quant.tflite", "mobilenetv2_100.onnx"])
def test_a_model_exported_for_one_item_takes_a_batch(name, shared):
    ((key, x),) = df.load(shared / "models" / name).inputs.items()
    graph = df.load(shared / "models" / name, shapes={key: (8, *x.shape[1:])})
    assert [y.shape[0] for y in graph.outputs.values()] == [8]
