"""The flatbuffer, read once into plain records. Every index and size in them has been checked."""

import math
import struct
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import tflite  # type: ignore[import-untyped]

from dynfuse.ir.dag import MAX_TENSORS, Dims
from dynfuse.ir.errors import Error, require
from dynfuse.ir.types import DTYPES, QUANTIZED, Array, Quant, TensorType

Table = Any  # the `tflite` package's generated classes have no types

MAX_SPARSE_ELEMENTS = 2**27  # a few bytes of a file can declare a sparse tensor of any size


def _names(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if not name.startswith("_")}


OPERATOR_NAMES = _names(tflite.BuiltinOperator)
OPTIONS_NAMES = _names(tflite.BuiltinOptions)
TYPE_NAMES = _names(tflite.TensorType)
INDEX_VECTOR_NAMES = _names(tflite.SparseIndexVector)


@dataclass(frozen=True, eq=False)
class FileTensor:
    """`dtype` may be one that graphs do not have. A bool is held as a uint8 of 0 or 1."""

    name: str
    dims: Dims
    dtype: str
    quant: Quant | None
    value: Array | None
    is_variable: bool
    is_bool: bool = False


@dataclass(frozen=True, eq=False)
class Operator:
    """An option that the file leaves out is 0, as in LiteRT. An input that it leaves out is None."""

    kind: str
    inputs: tuple[FileTensor | None, ...]
    outputs: tuple[FileTensor, ...]
    options: defaultdict[str, Any]
    custom_options: bytes

    @property
    def name(self) -> str:
        """Operators have no names of their own, so each goes by its first result's."""
        return self.outputs[0].name if self.outputs else self.kind


@dataclass(frozen=True)
class Subgraph:
    inputs: list[FileTensor]
    outputs: list[FileTensor]
    operators: list[Operator]  # producers first


def read(data: bytes) -> Subgraph:
    """The main subgraph. The others belong to control flow, which is refused by its operators' names."""
    require(data[4:8] == b"TFL3", "it is incomplete, or is not a TFLite model: it lacks the TFL3 mark")
    try:
        subgraph = _subgraph(tflite.Model.GetRootAs(data, 0), data)
    except (struct.error, TypeError, ValueError, IndexError, OverflowError):  # how flatbuffers meets a bad offset
        raise Error("the file is incomplete or damaged: it points past its own end") from None
    _check_order(subgraph)
    return subgraph


def _subgraph(model: Table, data: bytes) -> Subgraph:
    require(model.Version() == 3, f"it has schema version {model.Version()}, and only 3 is known")
    require(model.SubgraphsLength(), "it has no graph")
    graph = model.Subgraphs(0)
    count = max(graph.TensorsLength(), graph.OperatorsLength())
    require(count <= MAX_TENSORS, f"its {count} tensors or operators are past the limit of {MAX_TENSORS}")
    inputs, outputs = _list(graph.InputsAsNumpy()), _list(graph.OutputsAsNumpy())
    names = _unique_names([graph.Tensors(i).Name() for i in range(graph.TensorsLength())], inputs + outputs)
    fed = set(inputs)
    tensors = [_tensor(model, data, graph.Tensors(i), name, i in fed) for i, name in enumerate(names)]
    require(outputs, "it has no outputs")
    return Subgraph(
        [_pick(tensors, index) for index in inputs],
        [_pick(tensors, index) for index in outputs],
        [_operator(model, graph.Operators(i), tensors) for i in range(graph.OperatorsLength())],
    )


def _list(vector: Array | int) -> list[Any]:
    """The generated code gives 0 for a vector that is absent."""
    return [] if isinstance(vector, int) else list(vector.tolist())


def _pick(tensors: Sequence[FileTensor], index: int) -> FileTensor:
    require(0 <= index < len(tensors), f"tensor index {index} is out of range: the file has {len(tensors)} tensors")
    return tensors[index]


def _unique_names(stored: Sequence[bytes | None], ports: Sequence[int]) -> list[str]:
    """Names may be missing or repeated. Inputs and outputs have the first claim, and others gain their index."""
    names: dict[int, str] = {}
    taken = {""}
    for index in [*ports, *range(len(stored))]:
        if 0 <= index < len(stored) and index not in names:
            name = (stored[index] or b"").decode(errors="replace")
            while name in taken:
                name += f"#{index}"
            names[index] = name
            taken.add(name)
    return [names[index] for index in range(len(stored))]


def _tensor(model: Table, data: bytes, table: Table, name: str, is_input: bool) -> FileTensor:
    try:
        require(table.Type() in TYPE_NAMES, f"its type code {table.Type()} is unknown")
        dtype = TYPE_NAMES[table.Type()].lower().replace("bool", "uint8")
        shape, signature = tuple(_list(table.ShapeAsNumpy())), _list(table.ShapeSignatureAsNumpy())
        dims = tuple("?" if size < 0 else size for size in shape)
        if len(signature) == len(shape):
            dims = tuple("?" if stated < 0 else size for stated, size in zip(signature, dims, strict=True))
        if dtype not in DTYPES:
            return FileTensor(name, dims, dtype, None, None, table.IsVariable())
        TensorType(tuple(max(size, 0) for size in shape), dtype)
        stored = _buffer(model, data, table.Buffer())
        value = None
        if not is_input and (len(stored) or 0 in dims or table.Sparsity()):
            require(min(shape, default=0) >= 0, f"its shape {shape} has a negative size")
            value = _value(stored, shape, dtype, table.Sparsity())
        quant = _quant(table.Quantization(), value) if dtype in QUANTIZED else None
        TensorType(tuple(max(size, 0) for size in shape), dtype, quant)
        return FileTensor(name, dims, dtype, quant, value, table.IsVariable(), table.Type() == tflite.TensorType.BOOL)
    except Error as problem:
        raise Error(f"tensor {name!r}: {problem}") from None


def _buffer(model: Table, data: bytes, index: int) -> Array:
    if index == 0:  # by convention, the empty one
        return np.empty(0, np.uint8)
    require(index < model.BuffersLength(), f"buffer index {index} is out of range")
    buffer = model.Buffers(index)
    if buffer.Offset() > 1:  # a large model keeps its weights after the flatbuffer
        return np.frombuffer(data, np.uint8, buffer.Size(), buffer.Offset())
    return np.asarray(buffer.DataAsNumpy()) if buffer.DataLength() else np.empty(0, np.uint8)


def _value(stored: Array, shape: tuple[int, ...], dtype: str, sparsity: Table) -> Array:
    places = _sparse_places(sparsity, shape) if sparsity else None
    wanted = (math.prod(shape) if places is None else len(places)) * np.dtype(dtype).itemsize
    require(len(stored) == wanted, f"{dtype}{list(shape)} needs {wanted} bytes of data, not {len(stored)}")
    values = stored.view(dtype)
    if places is None:
        return values.reshape(shape)
    dense = np.zeros(shape, dtype)
    dense.flat[places] = values
    return dense


def _sparse_places(sparsity: Table, shape: tuple[int, ...]) -> Array:
    """The flat position of each stored value. Levels are the axes and then the blocks' axes, each dense or CSR."""
    require(math.prod(shape) <= MAX_SPARSE_ELEMENTS, f"it is past the limit of {MAX_SPARSE_ELEMENTS} sparse elements")
    order, blocked = _list(sparsity.TraversalOrderAsNumpy()), _list(sparsity.BlockMapAsNumpy())
    bad = "its sparse layout is inconsistent"
    require(sorted(order) == list(range(len(shape) + len(blocked))) and sparsity.DimMetadataLength() == len(order), bad)
    require(len(set(blocked) & set(range(len(shape)))) == len(blocked), bad)
    levels = {axis: sparsity.DimMetadata(i) for i, axis in enumerate(order)}
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for i, axis in enumerate(blocked):
        steps.append(steps[axis])
        steps[axis] *= levels[len(shape) + i].DenseSize()
    places = np.zeros(1, np.int64)
    for axis, level in levels.items():
        if level.Format() == tflite.DimensionType.DENSE:
            require(0 < len(places) * level.DenseSize() <= math.prod(shape), bad)
            places = (places[:, None] + np.arange(level.DenseSize()) * steps[axis]).ravel()
        else:
            counts = np.diff(_index_vector(level.ArraySegmentsType(), level.ArraySegments()))
            indices = _index_vector(level.ArrayIndicesType(), level.ArrayIndices())
            require(len(counts) == len(places) and np.all(counts >= 0) and counts.sum() == len(indices), bad)
            places = places.repeat(counts) + indices * steps[axis]
    require(np.all((places >= 0) & (places < math.prod(shape))), bad)
    return places


def _index_vector(kind: int, member: Table) -> Array:
    require(kind and kind in INDEX_VECTOR_NAMES and member, "its sparse layout lacks indices")
    return np.array(_list(_union(INDEX_VECTOR_NAMES[kind], member).ValuesAsNumpy()), np.int64)


def _quant(table: Table, value: Array | None) -> Quant | None:
    if not (table and table.ScaleLength()):
        return None
    require(not table.DetailsType(), "custom and blockwise quantisations are not supported")
    scales, axis = np.array(table.ScaleAsNumpy()), table.QuantizedDimension()
    if value is not None and 0 <= axis < value.ndim and value.shape[axis] == len(scales) > 1:
        # Converters have given a zero scale to a channel whose weights are all zero.
        is_dead = ~np.moveaxis(value, axis, 0).reshape(len(scales), -1).any(axis=1)
        scales[is_dead & (scales == 0)] = np.finfo(np.float32).tiny
    elif value is not None and scales.tolist() == [0] and not value.any():  # and to a whole tensor of zeros
        scales[0] = np.finfo(np.float32).tiny
    return Quant(scales, _list(table.ZeroPointAsNumpy()) or 0, axis)


def _operator(model: Table, table: Table, tensors: Sequence[FileTensor]) -> Operator:
    require(table.OpcodeIndex() < model.OperatorCodesLength(), f"operator index {table.OpcodeIndex()} is out of range")
    options: defaultdict[str, Any] = defaultdict(int)
    if (member := table.BuiltinOptions()) and (name := OPTIONS_NAMES.get(table.BuiltinOptionsType(), "NONE")) != "NONE":
        fields = _union(name, member)
        for field, getter in _getters(name).items():
            value = getattr(fields, getter)()
            options[field] = _list(value) if getter != field else value
    return Operator(
        _kind(model.OperatorCodes(table.OpcodeIndex())),
        tuple(None if index == -1 else _pick(tensors, index) for index in _list(table.InputsAsNumpy())),
        tuple(_pick(tensors, index) for index in _list(table.OutputsAsNumpy())),
        options,
        table.CustomOptionsAsNumpy().tobytes() if table.CustomOptionsLength() else b"",
    )


def _kind(code: Table) -> str:
    # The code is the larger of an old field and a new one. The package's getter hides small values of the new one.
    place = code._tab.Offset(10)
    (number,) = struct.unpack_from("<i", code._tab.Bytes, code._tab.Pos + place) if place else (0,)
    number = max(number, code.DeprecatedBuiltinCode())
    if number == tflite.BuiltinOperator.CUSTOM:
        return f"custom {(code.CustomCode() or b'').decode(errors='replace')!r}"
    return OPERATOR_NAMES.get(number, f"operator number {number}")


def _union(name: str, member: Table) -> Table:
    fields = getattr(tflite, name)()
    fields.Init(member.Bytes, member.Pos)
    return fields


@cache
def _getters(name: str) -> dict[str, str]:
    """For each field of an options table, the method that reads all of it."""
    methods = [key for key, method in vars(getattr(tflite, name)).items() if not isinstance(method, classmethod)]
    vectors = tuple(key.removesuffix("AsNumpy") for key in methods if key.endswith("AsNumpy"))
    scalars = [key for key in methods if key[0].isupper() and key != "Init" and not key.startswith(vectors)]
    return {key: key for key in scalars} | {key: f"{key}AsNumpy" for key in vectors}


def _check_order(subgraph: Subgraph) -> None:
    ready = set(subgraph.inputs)
    require(len(ready) == len(subgraph.inputs), "it lists an input twice")

    def is_ready(x: FileTensor | None) -> bool:
        return x is None or x in ready or x.value is not None or x.is_variable or x.dtype not in DTYPES

    for operator in subgraph.operators:
        for x in filter(None, operator.inputs):
            require(
                is_ready(x),
                f"{operator.kind} {operator.name!r} reads {x.name!r} before it has a value: "
                "the graph has a cycle, or its weights are missing",
            )
        for x in operator.outputs:
            require(x not in ready and (x.value is None or not x.value.size), f"{x.name!r} is given a value twice")
            ready.add(x)
    for x in subgraph.outputs:
        require(is_ready(x), f"nothing computes the output {x.name!r}")
