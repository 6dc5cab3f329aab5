"""`OnnxFile`: a checked model, from which graphs are built for given shapes and outputs."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

import onnx

from dynfuse.importers.batch import items_given
from dynfuse.importers.onnx import contrib, reading
from dynfuse.importers.onnx.integers import in_integers
from dynfuse.importers.onnx.operators import OPERATORS
from dynfuse.importers.onnx.reading import Branch, Node
from dynfuse.importers.onnx.translation import Translation
from dynfuse.ir.dag import check_shapes
from dynfuse.ir.errors import Error, require
from dynfuse.ir.graph import Graph
from dynfuse.ir.types import DTYPES, Array, Shape

NODES_NAMED = 5  # for each unsupported operator


class OnnxFile:
    def __init__(self, data: bytes | onnx.ModelProto, folder: Path | None = None) -> None:
        """`folder` is where external weight files are looked for."""
        model = reading.parse(data)
        graph, tensors = model.graph, reading.TensorReader(folder)
        require(not graph.sparse_initializer, "sparse weights are not supported; store them dense")
        self._opset = reading.opset_of(model)
        self._weights = {reading.text(tensor.name): tensors.read(tensor) for tensor in graph.initializer}
        self.inputs = [reading.port_of(value) for value in graph.input if value.name not in self._weights]
        self.output_names = list(dict.fromkeys(reading.text(value.name) for value in graph.output))
        self._declared_types = {value.name: value.type.tensor_type.elem_type for value in graph.output}
        names = [port.name for port in self.inputs]
        require(all(names) and len(set(names)) == len(names), f"the inputs' names {names} must be distinct")
        nodes = _nodes_of(graph, self._opset, tensors)
        self._nodes = reading.in_order(nodes, [*names, *self._weights])
        self._defined = {*names, *self._weights, *(name for node in nodes for name in node.outputs)} - {""}
        for name in self.output_names:
            require(name in self._defined, f"nothing defines the output {name!r}")
        self._varying = set(names)
        for node in self._nodes:
            reads_values = node.operator not in OPERATORS or OPERATORS[node.operator].reads_values
            if reads_values and self._varying.intersection(node.inputs):
                self._varying.update(filter(None, node.outputs))
        self.external_files = list(tensors.files)
        own = {name for node in graph.node for name in node.output}
        self.tensor_names = [name for name in self._activations() if name in own]

    @property
    def deciding_inputs(self) -> list[str]:
        """The inputs whose values decide a shape, a bound or a quantisation."""
        deciding: set[str] = set()
        for node in reversed(self._needed(self.output_names)):
            operator = OPERATORS[node.operator]
            if operator.reads_values and deciding.intersection(filter(None, node.outputs)):
                deciding.update(node.inputs)
            deciding.update(name for position, name in enumerate(node.inputs) if position in operator.deciding)
        return [port.name for port in self.inputs if port.name in deciding]

    def check_supported(self, outputs: Sequence[str] | None = None) -> None:
        """Raise one error that lists every unsupported operator that these outputs need."""
        self._needed(self.output_names if outputs is None else outputs)

    def build(
        self,
        shapes: Mapping[str, Shape],
        outputs: Sequence[str] | None = None,
        bound: Mapping[str, Array] | None = None,
    ) -> Graph:
        """`shapes` must fix every dynamic input, and may resize the others. Inputs in `bound` become constants."""
        outputs, bound = self.output_names if outputs is None else outputs, bound or {}
        nodes = self._needed(outputs)
        dynamic = {port.name: port.shape for port in self.inputs if any(isinstance(n, str) for n in port.shape)}
        check_shapes(dynamic, {name: shape for name, shape in shapes.items() if name in dynamic})
        constants, batch = {**self._weights, **bound}, items_given(self.inputs, shapes)
        translation = Translation(nodes, outputs, self._opset, constants, self._defined, batch)
        for port in self.inputs:
            shape = shapes.get(port.name, port.shape)
            require(
                not any(isinstance(size, str) for size in shape),
                f"input {port.name!r} has the dynamic shape {shape}; give its sizes",
            )
            if port.name not in bound:
                translation.add_input(port.name, shape, port.dtype)
        graph = translation.run()
        for name, tensor in graph.outputs.items():
            if self._declared_types.get(name):
                dtype = reading.dtype_of(self._declared_types[name]).name
                require(dtype in DTYPES, f"output {name!r} is {dtype}, which is not one of {', '.join(DTYPES)}")
                require(dtype == tensor.dtype, f"output {name!r} is declared {dtype}, but computed as {tensor.dtype}")
        return in_integers(graph)

    def _activations(self) -> list[str]:
        """The tensors that depend on the inputs' values and that supported operators can give."""
        reachable, beyond = [], set[str]()
        for node in self._nodes:
            given = []
            if self._unsupported(node, ()) is None and beyond.isdisjoint(node.inputs):
                given = list(node.outputs[: OPERATORS[node.operator].outputs])
            reachable += given
            beyond.update(set(node.outputs) - {"", *given})
        return [name for name in reachable if name in self._varying]

    def _unsupported(self, node: Node, wanted: Container[str]) -> str | None:
        """What it is about this node that cannot run, if anything."""
        operator = OPERATORS.get(node.operator)
        if operator is None or (operator.constants_only and self._varying.intersection(node.inputs)):
            return node.operator
        if node.operator == "If":
            inner = (own for branch in node.attributes.values() for own in branch.nodes)
            return next(filter(None, (self._unsupported(own, ()) for own in inner)), None)
        if operator.outputs and any(name in wanted for name in node.outputs[operator.outputs :]):
            return f"{node.operator} with more than {operator.outputs} output"
        return None

    def _needed(self, outputs: Sequence[str]) -> list[Node]:
        require(outputs, "at least one output is needed")
        for name in outputs:
            if name not in self._defined:
                similar = get_close_matches(str(name), self.tensor_names) or self.output_names
                raise Error(f"there is no tensor {name!r}; there are, for example, {similar}")
        wanted, nodes, unsupported = set(outputs), [], defaultdict[str, list[str]](list)
        for node in reversed(self._nodes):
            if wanted.intersection(node.outputs):
                wanted.update(filter(None, node.inputs))
                nodes.append(node)
        nodes.reverse()
        for node in nodes:
            if (label := self._unsupported(node, wanted)) is not None:
                unsupported[label].append(node.name)
        if unsupported:
            lines = "".join(_listing(operator, names) for operator, names in unsupported.items())
            raise Error(f"these ONNX operators are not supported:{lines}\nWith outputs=, the part before them can run.")
        return nodes


def _nodes_of(graph: onnx.GraphProto, opset: int, tensors: reading.TensorReader) -> list[Node]:
    nodes = []
    for proto in graph.node:
        if contrib.is_quantised(proto):
            nodes += contrib.expanded(proto, opset, tensors)
            continue
        node = reading.read_node(proto, opset, tensors, reading.operator_of(proto) in OPERATORS)
        if node.operator == "If":
            branches = {key: _branch_of(inner, opset, tensors) for key, inner in node.attributes.items()}
            captured = (name for branch in branches.values() for name in branch.captured)
            node = replace(node, inputs=(*node.inputs, *dict.fromkeys(captured)), attributes=branches)
        nodes.append(node)
    return nodes


def _branch_of(graph: onnx.GraphProto, opset: int, tensors: reading.TensorReader) -> Branch:
    weights = {reading.text(tensor.name): tensors.read(tensor) for tensor in graph.initializer}
    nodes, outputs = _nodes_of(graph, opset, tensors), [reading.text(value.name) for value in graph.output]
    require(all(outputs), "an output of a branch has no name")
    defined = {"", *weights, *(name for node in nodes for name in node.outputs)}
    captured = [name for name in (*outputs, *(name for node in nodes for name in node.inputs)) if name not in defined]
    return Branch(reading.in_order(nodes, [*weights, *captured]), weights, outputs, captured)


def _listing(operator: str, nodes: Sequence[str]) -> str:
    names = ", ".join([*map(repr, nodes[:NODES_NAMED]), *["..."] * (len(nodes) > NODES_NAMED)])
    return f"\n  {repr(operator)[1:-1]} ({len(nodes)} node{'s' * (len(nodes) > 1)}): {names}"
