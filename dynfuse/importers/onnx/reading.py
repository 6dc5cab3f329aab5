"""From ONNX's messages to plain data, checking each as it is read."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any

import networkx as nx
import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from dynfuse.ir.dag import MAX_TENSORS
from dynfuse.ir.errors import Error, require
from dynfuse.ir.program import Port
from dynfuse.ir.types import DTYPES, MAX_ELEMENTS, MAX_RANK, Array, TensorType

OLDEST_OPSET = 7  # before it, operators broadcast by other rules
STANDARD_DOMAINS = ("", "ai.onnx")


@dataclass(frozen=True, eq=False)
class Node:
    """An input or output named "" is absent. `attributes` include the defaults of the model's opset."""

    operator: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Branch:
    """One side of an If. `captured` are the tensors that it reads from outside."""

    nodes: list[Node]
    weights: dict[str, Array]
    outputs: list[str]
    captured: list[str]


def parse(data: bytes | onnx.ModelProto) -> onnx.ModelProto:
    try:
        model = data if isinstance(data, onnx.ModelProto) else onnx.ModelProto.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise Error("it is incomplete, damaged or not an ONNX model; download or export it again") from None
    require(
        model.graph.output and model.opset_import,
        "it is incomplete or not an ONNX model: it has no graph with outputs, or no opset",
    )
    require(len(model.graph.node) <= MAX_TENSORS, f"it is past the limit of {MAX_TENSORS} nodes")
    return model


def opset_of(model: onnx.ModelProto) -> int:
    version = max((opset.version for opset in model.opset_import if opset.domain in STANDARD_DOMAINS), default=None)
    newest = onnx.defs.onnx_opset_version()
    if version is None:
        return newest  # it can hold only other domains' operators, and those are reported by name
    require(version >= OLDEST_OPSET, f"opset {version} is older than {OLDEST_OPSET}; use onnx.version_converter")
    require(version <= newest, f"opset {version} is newer than the onnx package's {newest}; upgrade that package")
    return int(version)


def text(name: str | bytes) -> str:
    """Protobuf hands over bytes where a string is not UTF-8."""
    if isinstance(name, bytes):
        raise Error(f"the name {name!r} is not UTF-8 text")
    return name


def dtype_of(element_type: int) -> np.dtype[Any]:
    require(element_type in helper.get_all_tensor_dtypes(), f"{element_type} is not one of ONNX's element types")
    return helper.tensor_dtype_to_np_dtype(element_type)


def port_of(value: onnx.ValueInfoProto) -> Port:
    name, declared = text(value.name), value.type.tensor_type
    require(declared.elem_type, f"input {name!r} must be a tensor with an element type")
    dtype = dtype_of(declared.elem_type).name
    require(dtype in DTYPES, f"input {name!r} is {dtype}, which is not one of {', '.join(DTYPES)}")
    require(declared.HasField("shape"), f"input {name!r} has no rank; export the model with its inputs' shapes")
    shape = tuple(_dimension(dim) for dim in declared.shape.dim)
    try:
        TensorType(tuple(size if isinstance(size, int) else 1 for size in shape), dtype)
    except Error as problem:
        raise Error(f"input {name!r}: {problem}") from None
    return Port(name, shape, dtype)


def _dimension(dim: onnx.TensorShapeProto.Dimension) -> int | str:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else "?"
    return "?" if dim.dim_param in ("", "-1") else text(dim.dim_param)


class TensorReader:
    """Reads weights, from the model or from files in its folder."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.files: dict[Path, None] = {}

    def read(self, tensor: TensorProto) -> Array:
        try:
            array = self._array(tensor)
        except (Error, OSError) as problem:
            raise Error(f"weights {tensor.name!r}: {problem}") from None
        except (ValueError, OverflowError) as problem:
            raise Error(f"weights {tensor.name!r}: the data does not fit shape {tensor.dims}: {problem}") from None
        if array.dtype.name in ("int4", "uint4", "int2", "uint2"):
            array = array.astype("uint8" if array.dtype.name.startswith("u") else "int8")
        array.flags.writeable = False  # so that graphs share it
        return array

    def _array(self, tensor: TensorProto) -> Array:
        dtype_of(tensor.data_type)
        require(
            len(tensor.dims) <= MAX_RANK and min(tensor.dims, default=0) >= 0,
            f"{tensor.dims} is not a shape of at most {MAX_RANK} sizes",
        )
        elements = math.prod(max(size, 1) for size in tensor.dims)
        require(elements <= MAX_ELEMENTS, f"shape {tensor.dims} is past the limit of {MAX_ELEMENTS} elements")
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=self._external(tensor))
        return numpy_helper.to_array(tensor)

    def _external(self, tensor: TensorProto) -> bytes:
        """onnx's own reader refuses symbolic links, which is how model hubs' caches hold every file."""
        fields = {entry.key: text(entry.value) for entry in tensor.external_data}
        location = fields.get("location", "")
        if self.folder is None:
            raise Error(f"they are in the file {location!r}; load the model by its path, which gives the base folder")
        written = PureWindowsPath(location)  # it splits at both kinds of slash
        require(
            written.parts and not written.anchor and ".." not in written.parts and "\0" not in location,
            f"their file {location!r} must be a relative path that stays inside the model's folder",
        )
        path = self.folder.joinpath(*written.parts)
        require(path.is_file(), f"their file {str(path)!r} is missing; it belongs beside the model")
        numbers = [fields.get(key, "0") for key in ("offset", "length")]
        require(all(map(str.isdecimal, numbers)), f"the offset and length {numbers} must be whole numbers")
        offset, length = map(int, numbers)
        most = math.prod(tensor.dims) * dtype_of(tensor.data_type).itemsize
        require(length <= most, f"their length of {length} bytes does not fit shape {tensor.dims}")
        length = length or most
        require(
            offset + length <= path.stat().st_size,
            f"{str(path)!r} is incomplete or a Git LFS pointer: it should have at least {offset + length} bytes",
        )
        self.files[path] = None
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length)


def operator_of(node: onnx.NodeProto) -> str:
    return text(node.op_type) if node.domain in STANDARD_DOMAINS else f"{text(node.domain)}.{text(node.op_type)}"


def read_node(node: onnx.NodeProto, opset: int, tensors: TensorReader, supported: bool) -> Node:
    operator, inputs, outputs = operator_of(node), tuple(map(text, node.input)), tuple(map(text, node.output))
    name = text(node.name) or next(iter(outputs), "")
    if not supported:
        return Node(operator, name, inputs, outputs, {})
    try:
        schema, defaults = _schema(text(node.op_type), opset)
        require(
            schema.min_input <= len(inputs) <= schema.max_input
            and schema.min_output <= len(outputs) <= schema.max_output,
            f"in opset {opset} it cannot have {len(inputs)} inputs and {len(outputs)} outputs",
        )
        attributes, declared = dict(defaults), dict[str, Any](schema.attributes)
        for given in node.attribute:
            require(
                given.name in declared and given.type == int(declared[given.name].type) and not given.ref_attr_name,
                f"in opset {opset} it has no attribute {given.name!r} of that type",
            )
            attributes[given.name] = tensors.read(given.t) if given.type == AttributeProto.TENSOR else _plain(given)
        missing = [key for key, attribute in declared.items() if attribute.required and key not in attributes]
        require(not missing, f"it lacks the attributes {missing}")
    except Error as problem:
        raise Error(f"{operator} node {name!r}: {problem}") from None
    return Node(operator, name, inputs, outputs, attributes)


@cache
def _schema(operator: str, opset: int) -> tuple[onnx.defs.OpSchema, dict[str, Any]]:
    require(onnx.defs.has(operator, opset), f"opset {opset} has no such operator")
    schema = onnx.defs.get_schema(operator, opset)
    defaults = {key: attribute.default_value for key, attribute in schema.attributes.items()}
    return schema, {key: _plain(default) for key, default in defaults.items() if default.type}


def _plain(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def in_order(nodes: Sequence[Node], given: Iterable[str]) -> list[Node]:
    """Producers first, and otherwise as in the file. `given` names the inputs and the weights."""
    producers: dict[str, int | None] = dict.fromkeys(given)
    for index, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            require(name not in producers, f"tensor {name!r} is defined twice")
            producers[name] = index
    flow: nx.DiGraph[int] = nx.DiGraph()
    flow.add_nodes_from(range(len(nodes)))
    for index, node in enumerate(nodes):
        for name in filter(None, node.inputs):
            require(name in producers, f"{node.operator} node {node.name!r} reads {name!r}, which nothing defines")
            if (producer := producers[name]) is not None:
                flow.add_edge(producer, index)
    try:
        return [nodes[index] for index in nx.lexicographical_topological_sort(flow)]
    except nx.NetworkXUnfeasible:
        raise Error(f"the nodes {[nodes[edge[0]].name for edge in nx.find_cycle(flow)][:5]} form a cycle") from None
