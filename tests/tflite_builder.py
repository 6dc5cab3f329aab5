"""Small .tflite files made on the spot, and LiteRT's reference kernels to run them."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6 = 1, 2, 3


class Builder:
    """Tensors are indices. `feeds` holds an array for each input."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.is_round = seed % 2  # round scales put many results on ties
        self.model, self.graph, self.feeds = schema.ModelT(), schema.SubGraphT(), {}
        self.graph.tensors, self.graph.operators, self.graph.inputs, self.graph.outputs = [], [], [], []
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.buffers, self.model.operatorCodes = [schema.BufferT()], []

    def tensor(self, shape, dtype, quant=None, name="t"):
        """`quant` is (scale, zero point), or (scales, zero point, axis)."""
        tensor = schema.TensorT()
        tensor.name, tensor.shape = f"{name}_{len(self.graph.tensors)}", list(shape)
        tensor.type = getattr(schema.TensorType, np.dtype(dtype).name.upper())
        if quant:
            tensor.quantization = parameters = schema.QuantizationParametersT()
            parameters.scale = np.atleast_1d(quant[0]).astype(np.float32)
            parameters.zeroPoint = np.full(len(parameters.scale), quant[1], np.int64)
            parameters.quantizedDimension = quant[2] if len(quant) > 2 else 0
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def random(self, shape, dtype):
        if np.dtype(dtype).kind == "f":
            return self.rng.normal(0, 2, shape).astype(dtype)
        low, high = {"int8": (-128, 128), "uint8": (0, 256), "bool": (0, 2)}.get(dtype, (-1000, 1000))
        return self.rng.integers(low, high, shape).astype(dtype)

    def quant(self, dtype, scale=0.05):
        """A random quantisation with a scale near this one, or None for a type that takes none."""
        if dtype not in ("int8", "uint8"):
            return None
        factor = self.rng.choice([0.4, 0.5, 0.6, 0.8, 1, 1.2, 1.5, 2]) if self.is_round else self.rng.uniform(0.5, 2)
        return np.float32(scale * factor), int(self.rng.integers(90, 166)) - 128 * (dtype == "int8")

    def feed(self, array, quant=None):
        index = self.tensor(array.shape, array.dtype, quant, "in")
        self.graph.inputs.append(index)
        self.feeds[self.name(index)] = array
        return index

    def input(self, shape, dtype="float32", quant=None):
        return self.feed(self.random(shape, dtype), quant)

    def constant(self, value, quant=None):
        array = np.asarray(value, None if isinstance(value, np.ndarray | np.generic) else np.int32)
        index = self.tensor(array.shape, array.dtype, quant, "constant")
        self.model.buffers.append(buffer := schema.BufferT())
        buffer.data = np.frombuffer(array.tobytes(), np.uint8)
        self.graph.tensors[index].buffer = len(self.model.buffers) - 1
        return index

    def op(self, kind, inputs, dtype=None, quant=None, *, count=1, output=True, options=None, **fields):
        """Lists and arrays among `inputs` become constants. With no `dtype`, results are like the first tensor."""
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, kind)
        code.deprecatedBuiltinCode, code.version = min(code.builtinCode, 127), 2 if kind == "BROADCAST_TO" else 1
        self.model.operatorCodes.append(code)
        operator.opcodeIndex = len(self.model.operatorCodes) - 1
        operator.inputs = [x if isinstance(x, int) else self.constant(x) for x in inputs]
        operator.outputs = [self.tensor([], dtype or "float32", quant, kind.lower()) for _ in range(count)]
        for index in operator.outputs if dtype is None else ():
            like, result = self.graph.tensors[next(x for x in inputs if isinstance(x, int))], self.graph.tensors[index]
            result.type, result.quantization = like.type, like.quantization
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")()
            for field, value in fields.items():
                assert hasattr(operator.builtinOptions, field), field
                setattr(operator.builtinOptions, field, value)
        self.graph.operators.append(operator)
        self.graph.outputs += operator.outputs if output else []
        return operator.outputs[0] if count == 1 else operator.outputs

    def name(self, index):
        return self.graph.tensors[index].name

    def to_bytes(self):
        return pack(self.model)

    def save(self, path):
        path.write_bytes(self.to_bytes())
        return path


def pack(model):
    builder = flatbuffers.Builder(1024)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def run_litert(data, feeds, every_tensor=False):
    """The outputs by name, or with `every_tensor`, all that have values."""
    interpreter = Interpreter(
        model_content=data,
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    ports = {port["name"]: port["index"] for port in interpreter.get_input_details()}
    for name, index in ports.items():
        interpreter.resize_tensor_input(index, feeds[name].shape)
    interpreter.allocate_tensors()
    for name, index in ports.items():
        interpreter.set_tensor(index, feeds[name])
    interpreter.invoke()
    details = interpreter.get_tensor_details() if every_tensor else interpreter.get_output_details()
    return {port["name"]: interpreter.get_tensor(port["index"]) for port in details if port["name"]}


def differences(actual, expected, tolerance=2e-5):
    """One line for each tensor that differs. Integers must be equal, except that a softmax may be one step off."""
    lines = []
    for name, got in actual.items():
        wanted = expected[name].view(np.uint8) if expected[name].dtype == bool else expected[name]
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            lines.append(f"{name}: {got.dtype}{got.shape}, not {wanted.dtype}{wanted.shape}")
            continue
        if got.dtype.kind == "f":
            size = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            wrong = ~np.isclose(got, wanted, rtol=tolerance, atol=tolerance * min(size, 100), equal_nan=True)
        else:
            wrong = np.abs(got.astype(np.int64) - wanted) > ("softmax" in name.lower())
        if wrong.any():
            lines.append(f"{name}: {wrong.sum()} of {wrong.size}, first {got[wrong][0]} for {wanted[wrong][0]}")
    return lines
