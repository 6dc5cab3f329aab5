"""Small ONNX models for tests, and their results from ONNX Runtime and from dynfuse."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import dynfuse as df
from dynfuse.importers.onnx import OnnxFile
from dynfuse.ir import reference


class Builder:
    """`b.Relu(x)` adds a node and gives its output's name. Operands are names, None, or data for an initializer."""

    def __init__(self, opset=21, seed=0):
        self.opset, self.rng = opset, np.random.default_rng(seed)
        self.nodes, self.weights, self.feeds, self.declared = [], [], {}, []

    def random(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def input(self, array, dims=None, name=None):
        name = name or f"x{len(self.feeds)}"
        self.feeds[name] = array
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.declared.append(helper.make_tensor_value_info(name, element, array.shape if dims is None else dims))
        return name

    def _operand(self, x):
        if x is None or isinstance(x, str):
            return x or ""
        array = np.asarray(x)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def __getattr__(self, operator):
        def add(*operands, outputs=1, out=None, **attributes):
            stem = f"{operator.lower()}{len(self.nodes)}"
            names = [out or stem] if outputs == 1 else [f"{stem}_{n}" for n in range(outputs)]
            inputs = [self._operand(x) for x in operands]
            self.nodes.append(helper.make_node(operator, inputs, names, f"node_{stem}", **attributes))
            return names[0] if outputs == 1 else names

        return add

    def model(self, *outputs):
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.declared, results, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def graph(self, *outputs):
        return graph_of(self.model(*outputs), self.feeds)

    def check(self, *outputs, target=None, atol=2e-5):
        """Compare with ONNX Runtime, through the NumPy reference or compiled for a target. Gives the graph."""
        graph, expected = self.graph(*outputs), runtime_results(self.model(*outputs), self.feeds)
        for name, result in results_of(graph, self.feeds, target).items():
            np.testing.assert_allclose(result, expected[name], rtol=1e-4, atol=atol, strict=True, err_msg=name)
        return graph


def graph_of(model, feeds, outputs=None):
    return OnnxFile(model).build({name: array.shape for name, array in feeds.items()}, outputs)


def results_of(graph, feeds, target=None):
    return reference.run(graph, feeds) if target is None else df.compile(graph, target=target).run(feeds)


def runtime_results(model, feeds, optimise=False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))


def with_outputs(model, names):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    del copy.graph.output[:]
    copy.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    return copy


def computed(graph):
    """The tensors that depend on the inputs, producers first."""
    varying = dict.fromkeys(graph.inputs.values())
    for tensor in graph.live():
        if any(x in varying for x in tensor.inputs):
            varying[tensor] = None
    return [tensor for tensor in varying if tensor.component]


def kinds(graph):
    return [tensor.component.kind for tensor in computed(graph)]


def draw(b, low, high, count):
    return b.rng.integers(low, high + 1, count).tolist()


def random_step(b, x, shape):
    """A random operator on x, and its result's shape."""
    rng, rank = b.rng, len(shape)
    axis, blank = int(rng.integers(rank)), np.empty(shape)
    match rng.integers(11):
        case 0 | 1:
            axes = rng.permutation(rank)
            return b.Transpose(x, perm=axes.tolist()), blank.transpose(axes).shape
        case 2 | 3:
            factors, rest = [], blank.size
            for _ in range(rng.integers(4)):
                factors.append(int(rng.choice([n for n in range(1, 7) if rest % n == 0])))
                rest //= factors[-1]
            return b.Reshape(x, [*factors, -1]), (*factors, rest)
        case 4:
            other = b.random(*[size if rng.random() < 0.6 else 1 for size in shape][rng.integers(rank) :])
            return b.Sub(*[x, other if rng.random() < 0.5 else b.input(other)][:: rng.choice([1, -1])]), shape
        case 5:
            return b.Concat(x, b.input(b.random(*shape)), axis=axis - rank), np.concat([blank, blank], axis).shape
        case 6:
            return b.Slice(x, [-1], [-(2**63)], [axis], [-2]), blank.take(range(0, shape[axis], 2), axis).shape
        case 7:
            return b.Mul(b.ReduceMean(x, [axis]), b.Softmax(x, axis=axis)), shape
        case 8:
            indices = rng.integers(-shape[axis], shape[axis], draw(b, 1, 2, rng.integers(rank == 1, 3)))
            return b.Gather(x, indices, axis=axis), blank.take(indices, axis).shape
        case 9:
            return b.MatMul(x, b.random(shape[-1], 3) / shape[-1]), (*shape[:-1], 3)
    widths = [(1, 2) if own == axis else (0, 0) for own in range(rank)]
    mode = str(rng.choice(["constant", "edge"]))
    return b.Pad(x, np.transpose(widths).ravel(), 0.5, mode=mode), np.pad(blank, widths).shape
