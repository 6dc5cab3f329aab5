"""Files as people save them, and files that are damaged."""

import time
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_builder import Builder, results_of, runtime_results

import dynfuse as df
from dynfuse.importers.onnx import OnnxFile
from dynfuse.ir import reference


def small():
    b = Builder()
    return b, b.model(b.Relu(b.Conv(b.input(b.random(1, 3, 5, 5)), b.random(4, 3, 3, 3), b.random(4))))


def assert_runs(file, b, model):
    (result,), (expected,) = results_of(file.build({}), b.feeds).values(), runtime_results(model, b.feeds).values()
    np.testing.assert_allclose(result, expected, atol=1e-5)


def saved_apart(model, folder):
    folder.mkdir()
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, folder / "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)
    return (folder / "net.onnx").read_bytes()


def test_external_weights(tmp_path):
    b, model = small()
    data = saved_apart(model, tmp_path / "t")
    file = OnnxFile(data, tmp_path / "t")
    assert file.external_files == [tmp_path / "t" / "net.data"]
    assert_runs(file, b, model)
    with pytest.raises(df.Error, match=r"net\.data.*base folder"):
        OnnxFile(data, None)
    with pytest.raises(df.Error, match=r"net\.data.*missing"):
        OnnxFile(data, tmp_path)
    file.external_files[0].write_bytes(b"version https://git-lfs")
    with pytest.raises(df.Error, match="incomplete or a Git LFS pointer"):
        OnnxFile(data, tmp_path / "t")


def test_external_weights_behind_a_hub_caches_links(tmp_path):
    b, model = small()
    saved_apart(model, tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name, blob in (("net.onnx", "1f"), ("net.data", "2e")):
        (tmp_path / "snapshot" / name).symlink_to((tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob))
    result = df.compile(df.load(tmp_path / "snapshot" / "net.onnx")).run(b.feeds)
    np.testing.assert_allclose(*result.values(), *runtime_results(model, b.feeds).values(), atol=1e-5)


@pytest.mark.parametrize("location", ["../t/net.data", "sub/../../t/net.data", "..\\t\\net.data", "{}/t/net.data", ""])
def test_external_weights_stay_inside_the_folder(tmp_path, location):
    model = onnx.ModelProto.FromString(saved_apart(small()[1], tmp_path / "t"))
    model.graph.initializer[0].external_data[0].value = location.format(tmp_path)
    with pytest.raises(df.Error, match="inside the model's folder"):
        OnnxFile(model, tmp_path / "t")


def test_weights_listed_as_inputs_and_nodes_out_of_order():
    b, model = small()
    old = onnx.ModelProto.FromString(model.SerializeToString())
    old.ir_version = 3
    old.graph.input.extend(helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in b.weights)
    old.graph.node.reverse()
    file = OnnxFile(old)
    assert [port.name for port in file.inputs] == ["x0"]
    assert_runs(file, b, model)


def test_dynamic_dimensions():
    b = Builder()
    file = OnnxFile(b.model(b.Relu(b.input(b.random(1), dims=["N", -1, None, "?", "N", 3]))))
    assert file.inputs[0].shape == ("N", "?", "?", "?", "N", 3)
    assert file.build({"x0": (2, 3, 4, 5, 2, 3)}).outputs["relu0"].shape == (2, 3, 4, 5, 2, 3)
    with pytest.raises(df.Error, match=r"'x0' has the dynamic shape \('N'"):
        file.build({})
    with pytest.raises(df.Error, match="N is already 2"):
        file.build({"x0": (2, 3, 4, 5, 1, 3)})


def test_one_error_lists_every_unsupported_operator():
    b = Builder()
    x = b.Relu(b.input(b.random(1, 1, 4, 4)))
    _, indices = b.MaxPool(b.Sin(b.Cos(b.Sin(x))), kernel_shape=[2, 2], outputs=2)
    file = OnnxFile(b.model(b.Fancy(indices, domain="org.example")))
    with pytest.raises(df.Error) as refusal:
        file.check_supported()
    for line in (
        "Sin (2 nodes): 'node_sin1', 'node_sin3'",
        "Cos (1 node): 'node_cos2'",
        "MaxPool with more than 1 output (1 node)",
        "org.example.Fancy (1 node)",
    ):
        assert line in str(refusal.value)
    file.check_supported([x])


def test_awkward_names_stay_distinct():
    b = Builder()
    x = b.input(b.random(1, 2, 3, 3), name="constant_2")
    names = ["a", "a/constant", "a/transpose", "conv2d_5", "*/ int\n", "gpu_0/dätä:0", "1234"]
    for name in names:
        x = b.Conv(x, b.random(2, 2, 1, 1), out=name)
    graph = b.check(*names, target="cpu")
    assert [graph.tensors[name].component.kind for name in names] == ["conv2d"] * len(names)


def set_item(items, index, value):
    items[index] = value


DAMAGE = {
    "form a cycle": lambda graph: set_item(graph.node[0].input, 0, "relu1"),
    "'lost', which nothing defines": lambda graph: set_item(graph.node[1].input, 0, "lost"),
    "operators are not supported": lambda graph: setattr(graph.node[1], "op_type", ""),
    "defined twice": lambda graph: set_item(graph.node[1].output, 0, "conv0"),
    "nothing defines the output": lambda graph: setattr(graph.output[0], "name", "lost"),
    "'w0': the data does not fit": lambda graph: set_item(graph.initializer[0].dims, 0, 5),
    "'w0'.*past the limit": lambda graph: set_item(graph.initializer[0].dims, 0, 2**40),
    "not one of ONNX's element types": lambda graph: setattr(graph.initializer[0], "data_type", 99),
    "'x0'.*past the limit": lambda graph: setattr(graph.input[0].type.tensor_type.shape.dim[0], "dim_value", 2**31),
    "take 3 channels, not 2": lambda graph: setattr(graph.input[0].type.tensor_type.shape.dim[1], "dim_value", 2),
    "declared int32": lambda graph: setattr(graph.output[0].type.tensor_type, "elem_type", 6),
    "no attribute 'group' of that type": lambda graph: graph.node[0].attribute.append(
        helper.make_attribute("group", "1")
    ),
    "cannot have 0 inputs": lambda graph: graph.node[1].ClearField("input"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_an_inconsistent_model_names_its_fault(message):
    _, model = small()
    DAMAGE[message](model.graph)
    with pytest.raises(df.Error, match=message):
        OnnxFile(model).build({})


def test_a_cut_file_is_incomplete():
    data = small()[1].SerializeToString()
    for length in range(len(data)):
        with pytest.raises(df.Error, match="incomplete"):
            OnnxFile(data[:length])


@pytest.mark.parametrize(("opset", "advice"), [(6, "version_converter"), (999, "upgrade")])
def test_opsets_out_of_reach(opset, advice):
    b = Builder(opset)
    with pytest.raises(df.Error, match=advice):
        OnnxFile(b.model(b.Relu(b.input(b.random(2)))))


def test_huge_constants_are_refused_without_being_made():
    for make in (lambda b: b.ConstantOfShape([2**20, 2**20]), lambda b: b.Range(0, 2**40, 1)):
        b = Builder()
        with pytest.raises(df.Error, match=r"limit|at most"):
            b.graph(b.Add(b.input(b.random(1)), make(b)))


def test_a_few_bytes_cannot_ask_for_endless_folding(monkeypatch):
    b = Builder()
    with pytest.raises(df.Error, match="decides a shape"):
        b.graph(b.Reshape(b.input(b.random(1)), b.Cast(b.ConstantOfShape([2**30]), to=7)))
    pooled = b.MaxPool(b.ConstantOfShape([1, 1, 999, 999]), kernel_shape=[500, 500])
    assert b.graph(pooled).outputs[pooled].value is None
    monkeypatch.setattr("dynfuse.importers.onnx.translation.FOLDED_BEYOND_WEIGHTS", 10_000)
    constant = b.ConstantOfShape([1000])
    for _ in range(20):
        constant = b.Neg(constant)
    with pytest.raises(df.Error, match="constants computed so far are past the limit"):
        b.graph(constant)


def varied_models():
    b = Builder(20)
    x = b.Conv(b.input(b.random(1, 2, 6, 6)), b.random(4, 1, 3, 3), b.random(4), group=2, pads=[1, 1, 1, 1])
    x = b.BatchNormalization(b.Clip(x, 0.0, 6.0), *np.abs(b.random(4, 4)), epsilon=0.1)
    x = b.MaxPool(b.Pad(x, [0, 0, 1, 1, 0, 0, 1, 1], mode="reflect"), kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
    x = b.ConvTranspose(b.Resize(x, None, [1.0, 1, 2, 2], mode="linear"), b.random(4, 4, 2, 2), strides=[2, 2])
    left, right = b.Split(b.DepthToSpace(x, blocksize=2), [30, 2], axis=2, outputs=2)
    x = b.Concat(b.Slice(left, [1], [9], [2], [2]), b.Gather(right, [1, 0], axis=2), axis=2)
    x = b.Reshape(b.Transpose(x, perm=[0, 1, 3, 2]), b.Concat(b.Shape(x, start=3), [-1], axis=0))
    x = b.Gemm(b.LayerNormalization(x, b.random(6), axis=1), b.random(3, 6), b.random(3), transB=1, alpha=0.5)
    x = b.Tile(b.Expand(b.Unsqueeze(b.ReduceMean(b.Pow(x, 2.0), [0], keepdims=0), [0]), [2, 1]), [1, 2])
    yield b.model(b.ArgMax(b.Softmax(x, axis=1), axis=1), b.Cast(b.Range(0, b.Size(x), 2), to=1))

    b = Builder(21)
    activation, weights = (0.05, np.uint8(120)), b.rng.integers(-99, 99, (2, 2, 2, 2), np.int8)
    x = b.DequantizeLinear(b.QuantizeLinear(b.input(b.random(1, 2, 5, 5)), *activation), *activation)
    bias = b.DequantizeLinear(np.int32([5, -7]), [0.005, 0.01], axis=0)
    x = b.Relu(b.Conv(x, b.DequantizeLinear(weights, [0.1, 0.2], np.int8([0, 0]), axis=0), bias))
    x = b.QLinearConv(b.QuantizeLinear(x, *activation), *activation, weights, 0.1, np.int8(0), *activation)
    x = b.AveragePool(b.DequantizeLinear(x, *activation), kernel_shape=[2, 2])
    x = b.Sigmoid(b.DequantizeLinear(b.QuantizeLinear(x, *activation), *activation))
    yield b.model(b.MatMulInteger(b.Flatten(b.QuantizeLinear(x, *activation)), weights.reshape(8, 2), activation[1]))

    b = Builder(21)
    x = b.GroupNormalization(b.LRN(b.input(b.random(1, 4, 2, 2)), size=3), *b.random(2, 4), num_groups=2)
    x, scale, zero = b.DynamicQuantizeLinear(b.Reshape(b.LpNormalization(x, axis=1), [2, 2, 4]), outputs=3)
    y = b.Cast(b.MatMulInteger(x, weights.reshape(4, 4), zero), to=1)
    x = b.QLinearAdd(x, *activation, x, *activation, *activation, domain="com.microsoft")
    x = b.QGemm(b.Flatten(x), *activation, weights.reshape(8, 2), 0.1, None, np.int32([1, 2]), domain="com.microsoft")
    y, state = b.LSTM(b.Mul(y, scale), b.random(1, 8, 4), b.random(1, 8, 2), b.random(1, 16), hidden_size=2, outputs=2)
    y = b.GRU(b.Squeeze(y, [1]), b.random(1, 6, 2), b.random(1, 6, 2), None, None, state, direction="reverse")
    x = b.GatherND(b.GatherElements(b.ScatterND(x, [[1, 0]], [0.5]), b.Mod([[3, 4]], 2), axis=1), [[0, 1]])
    branch = onnx.parser.parse_graph(f"branch () => (inner) {{ inner = LogSoftmax({y}) }}")
    yield b.model(x, b.If(b.Equal(b.Size(y), 8), then_branch=branch, else_branch=branch))


AWKWARD = [0, 1, -1, 2, 3, -7, 11, 1000, 2**20, 2**31 - 1, 2**40, 2**63 - 1, -(2**63)]


def mutated(model, rng):
    """The model's bytes with a few changed, or with one field set to an awkward value."""

    def pick(items):
        return items[rng.integers(len(items))]

    data = bytearray(model.SerializeToString())
    model = onnx.ModelProto.FromString(bytes(data))
    node, weights = pick(model.graph.node), pick(model.graph.initializer)
    match rng.integers(7):
        case 0:
            node.input[rng.integers(len(node.input))] = pick([weights.name, pick(model.graph.node).output[0], ""])
        case 1:
            node.op_type = pick(model.graph.node).op_type
        case 2 if node.attribute:
            attribute = pick(node.attribute)
            attribute.i, attribute.f = pick(AWKWARD), pick([np.nan, np.inf, 0, -1])
            attribute.ints[:] = [pick([size, size, pick(AWKWARD)]) for size in attribute.ints][: pick([0, 1, 9, 9, 9])]
        case 3:
            array = onnx.numpy_helper.to_array(weights).copy()
            with np.errstate(all="ignore"):
                value = np.array(pick([*AWKWARD, np.nan, np.inf, 1e-44, 1e38])).astype(array.dtype)
            array.flat[rng.integers(array.size)] = value
            weights.raw_data = array.tobytes()
        case 4:
            array = onnx.numpy_helper.to_array(weights)
            array = pick([array, array.ravel(), array[None], array.ravel()[:0], array.ravel()[0]])
            dtype = pick([array.dtype, "float16", "float64", "int32", "uint8", "uint64", "bool", "complex64", "str"])
            weights.CopyFrom(onnx.numpy_helper.from_array(array.astype(dtype), weights.name))
        case 5:
            pick(model.graph.input[0].type.tensor_type.shape.dim).dim_value = pick(AWKWARD)
        case _:
            for position in rng.integers(len(data), size=rng.integers(1, 4)):
                data[position] = rng.integers(256)
            return bytes(data)
    return model.SerializeToString()


def try_mutations(count, seed):
    rng, outcomes = np.random.default_rng(seed), Counter()
    for model in varied_models():
        OnnxFile(model).build({})
        for _ in range(count):
            data, start = mutated(model, rng), time.process_time()
            try:
                graph = OnnxFile(data).build({})
                if max(x.type.size for x in graph.live()) < 10_000:
                    reference.run(graph, {name: np.ones(x.shape, x.dtype) for name, x in graph.inputs.items()})
                outcomes["built"] += 1
            except df.Error:
                outcomes["refused"] += 1
            assert time.process_time() - start < 5
    return outcomes


def test_mutations_build_or_are_refused():
    outcomes = try_mutations(500, seed=0)
    assert min(outcomes["built"], outcomes["refused"]) > 100
