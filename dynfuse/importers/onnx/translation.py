"""The walk over a model's nodes."""

from collections import ChainMap, Counter
from collections.abc import Container, Mapping, Sequence

import numpy as np

from dynfuse.importers.onnx.call import MAX_FOLDED, Call, Value, as_array
from dynfuse.importers.onnx.layout import Placed
from dynfuse.importers.onnx.operators import OPERATORS
from dynfuse.importers.onnx.reading import Branch, Node
from dynfuse.ir.components.contractions import Contraction
from dynfuse.ir.components.stencils import DepthwiseConv2d
from dynfuse.ir.dag import Tensor
from dynfuse.ir.errors import Error, require
from dynfuse.ir.graph import Graph
from dynfuse.ir.types import Array

# A few bytes of a file can ask for a constant of any size, any number of times.
FOLDED_BEYOND_WEIGHTS = 4 * MAX_FOLDED
FOLDED_PER_WEIGHT = 16


class Translation:
    def __init__(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[str],
        opset: int,
        constants: Mapping[str, Array],
        file_names: Container[str],
        batch: int,
    ) -> None:
        self.graph, self.batch = Graph(), batch
        self.nodes, self.outputs, self.opset, self.file_names = nodes, outputs, opset, file_names
        self.values = ChainMap[str, Value](dict(constants))
        self.wanted = {*outputs, *(name for node in nodes for name in node.inputs if name)}
        self.allowance = FOLDED_BEYOND_WEIGHTS + FOLDED_PER_WEIGHT * sum(x.size for x in constants.values())

    def add_input(self, name: str, shape: Sequence[int | str], dtype: str) -> None:
        self.values[name] = Placed.of(self.graph.input(name, shape, dtype))

    def run(self) -> Graph:
        for name in self._image_inputs():
            start, x = len(self.graph.tensors), Placed.of(self.graph.inputs[name])
            self.values[name] = x.channels_last() if x.rank > 2 else x
            self._name(self._take_since(start), name, {})
        self._translate_all(self.nodes)
        for name in dict.fromkeys(self.outputs):
            start, value = len(self.graph.tensors), self.values[name]
            self.graph.output(value.in_file_order() if isinstance(value, Placed) else self.graph.constant(value), name)
            self._name(self._take_since(start), name, {})
        return self.graph

    def _translate_all(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            try:
                with np.errstate(all="ignore"):
                    self._translate(node)
            except (Error, ValueError) as problem:  # NumPy raises ValueError for constants that do not fit together
                raise Error(f"{node.operator} node {node.name!r}: {problem}") from None

    def _follow(self, branch: Branch) -> list[Value]:
        outer, self.values = self.values, self.values.new_child(dict(branch.weights))
        self.wanted.update(branch.outputs, (name for node in branch.nodes for name in node.inputs if name))
        self._translate_all(branch.nodes)
        inner, self.values = self.values, outer
        missing = [name for name in branch.outputs if name not in inner]
        require(not missing, f"no supported operator gives the outputs {missing}")
        return [inner[name] for name in branch.outputs]

    def _image_inputs(self) -> list[str]:
        """Inputs that reach a convolution through maps. They turn first, so that the maps fuse with the convolution."""
        images: set[str] = set()
        for node in reversed(self.nodes):
            layout = OPERATORS[node.operator].layout
            if layout == "image":
                images.add(node.inputs[0])
            elif layout == "same" and node.outputs[0] in images:
                images.update(node.inputs)
        return [name for name in self.graph.inputs if name in images]

    def _translate(self, node: Node) -> None:
        operator, start = OPERATORS[node.operator], len(self.graph.tensors)
        missing = [name for name in node.inputs if name and name not in self.values]
        require(not missing, f"no supported operator gives its inputs {missing}")
        call = Call(self.graph, node, self.opset, self.values, self.wanted, self.batch, self._follow)
        result = operator.translate(call)
        values = [result] if isinstance(result, Placed | np.ndarray) else result
        results = {name: value for name, value in zip(node.outputs, values, strict=False) if name}
        if operator.folds and not any(isinstance(self.values[name], Placed) for name in node.inputs if name):
            results = {name: as_array(value) for name, value in results.items()}
            self._charge(node, [value for value in results.values() if isinstance(value, np.ndarray)])
        self.values.update(results)
        made = self._take_since(start)
        computed = {value.tensor: name for name, value in results.items() if isinstance(value, Placed)}
        if computed:
            # Settings are looked up by name, so a node's name goes to its convolution and not to what follows that.
            steered = [x for x in made if isinstance(x.component, Contraction | DepthwiseConv2d)]
            name = next(iter(results))
            self._name(made, name, {steered[-1]: name} if steered else computed)

    def _charge(self, node: Node, arrays: Sequence[Array]) -> None:
        size = sum(array.size for array in arrays if all(array.strides))  # a broadcast takes no memory
        self.allowance += FOLDED_PER_WEIGHT * size if node.operator == "Constant" else -size
        require(
            self.allowance >= 0,
            f"the constants computed so far are past the limit of {FOLDED_BEYOND_WEIGHTS} elements, "
            f"plus {FOLDED_PER_WEIGHT} for each weight in the file",
        )

    def _take_since(self, start: int) -> list[Tensor]:
        tensors = self.graph.tensors
        return [tensors.popitem()[1] for _ in range(len(tensors) - start)][::-1]

    def _name(self, made: Sequence[Tensor], stem: str, names: Mapping[Tensor, str]) -> None:
        """Put tensors back under the file's `names`, and the others as "stem/kind"."""
        counts = Counter[str]()
        for tensor in made:
            name, kind = names.get(tensor), tensor.component.kind if tensor.component else "constant"
            while name is None or name in self.graph.tensors or (tensor not in names and name in self.file_names):
                counts[kind] += 1
                name = f"{stem}/{kind}{counts[kind] if counts[kind] > 1 else ''}"
            tensor.name = name
            self.graph.tensors[name] = tensor
