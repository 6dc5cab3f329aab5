"""What an operator's translation is given, and the table that it enters itself in."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from dynfuse.importers.onnx.layout import Placed, reinterpret
from dynfuse.importers.onnx.reading import Branch, Node
from dynfuse.ir import reference
from dynfuse.ir.components.contractions import Conv2d
from dynfuse.ir.components.stencils import Stencil
from dynfuse.ir.dag import MAX_TENSORS, Tensor
from dynfuse.ir.errors import Error, require
from dynfuse.ir.graph import Graph
from dynfuse.ir.types import Array, normal_axis

MAX_FOLDED = 2**26  # elements in a constant that is computed while importing

Value = Placed | Array  # an array is known while importing


@dataclass(frozen=True)
class Call:
    """One node, with its inputs' values. `call["axis"]` is an attribute."""

    graph: Graph
    node: Node
    opset: int
    values: Mapping[str, Value]
    wanted: Container[str]
    batch: int  # how many items the model is given, where the file was written for one
    follow: Callable[[Branch], list[Value]]  # translates a branch, and gives its outputs

    def __getitem__(self, attribute: str) -> Any:
        return self.node.attributes[attribute]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.node.attributes.get(attribute, default)

    def has(self, position: int) -> bool:
        return any(self.node.inputs[position : position + 1])

    def wants(self, output: int) -> bool:
        return any(name in self.wanted for name in self.node.outputs[output : output + 1])

    def value(self, position: int) -> Value:
        require(self.has(position), f"its input {position} is missing")
        return self.values[self.node.inputs[position]]

    def input(self, position: int = 0) -> Placed:
        return self.placed(self.value(position))

    def inputs(self) -> list[Placed]:
        return [self.input(position) for position in range(len(self.node.inputs))]

    def placed(self, value: Value) -> Placed:
        """In the graph, with no quantisation, as ONNX's tensors are. A bool is a uint8 of 0 or 1."""
        if not isinstance(value, Placed):
            return Placed.of(self.graph.constant(value.view(np.uint8) if value.dtype == bool else value))
        return value.holding(reinterpret(value.tensor, None)) if value.tensor.quant else value

    def known(self, position: int) -> Array | None:
        value = self.value(position)
        return folded(value.in_file_order()) if isinstance(value, Placed) else value

    def constant(self, position: int) -> Array:
        array = self.known(position)
        if array is None:
            raise Error(
                f"{self.node.inputs[position]!r} decides a shape, a bound or a quantisation, so it must follow from "
                "weights and shapes alone; dynfuse.onnx_backend binds such inputs when they arrive"
            )
        require(array.dtype.kind in "biuf", f"{self.node.inputs[position]!r} cannot be {array.dtype.name}")
        require(array.size <= MAX_FOLDED, f"{self.node.inputs[position]!r} is past the limit of {MAX_FOLDED} elements")
        return array

    def number(self, position: int, default: Any = None) -> Any:
        if not self.has(position):
            return default
        array = self.constant(position)
        require(array.size == 1, f"{self.node.inputs[position]!r} must be one number, not {array.shape} of them")
        return array.item()

    def integers(self, position: int, attribute: str = "") -> list[int] | None:
        """A list that older opsets keep in `attribute`, and newer ones in an input."""
        if not self.has(position):
            return None if self.get(attribute) is None else list(self[attribute])
        array = self.constant(position)
        require(array.dtype.kind in "iu" and array.ndim <= 1, f"{self.node.inputs[position]!r} must list integers")
        require(array.size <= MAX_TENSORS, f"{self.node.inputs[position]!r} is past the limit of {MAX_TENSORS} numbers")
        return list(array.ravel().tolist())

    def reduced_axes(self, rank: int) -> list[int]:
        return distinct_axes(
            self.integers(1, "axes") or ([] if self.get("noop_with_empty_axes") else range(rank)), rank
        )


def distinct_axes(axes: Sequence[int], rank: int) -> list[int]:
    normal = [normal_axis(axis, rank) for axis in axes]
    require(len(set(normal)) == len(normal), f"the axes {list(axes)} repeat")
    return normal


def constant_sources(x: Tensor) -> list[Tensor] | None:
    """`x` and all that it is computed from, producers first, if those are constants of a modest size."""
    done, pending = dict[Tensor, None](), [x]
    while pending:
        tensor = pending[-1]
        is_costly = tensor.type.size > MAX_FOLDED or isinstance(tensor.component, Conv2d | Stencil)
        if tensor.value is None and (tensor.component is None or is_costly):
            return None
        source = next((source for source in tensor.inputs if source not in done), None)
        if source is None:
            done[pending.pop()] = None
        else:
            pending.append(source)
    return list(done)


def folded(x: Tensor) -> Array | None:
    """The value of a tensor that follows from constants."""
    values: dict[Tensor, Array] = {}
    for tensor in constant_sources(x) or ():
        if tensor.component:
            values[tensor] = reference.evaluate(
                tensor.component, tensor.input_types, [values[t] for t in tensor.inputs]
            )
        elif tensor.value is not None:
            values[tensor] = tensor.value
    return values.get(x)


def as_array(value: Value) -> Value:
    """An array, if the value follows from constants."""
    array = folded(value.in_file_order()) if isinstance(value, Placed) else None
    return value if array is None else array


Translate = Callable[[Call], Value | Sequence[Value]]
Function = TypeVar("Function", bound=Translate)


@dataclass(frozen=True)
class Operator:
    translate: Translate
    deciding: tuple[int, ...] = ()  # the inputs that decide a shape, a bound or a quantisation
    outputs: int | None = 1  # how many it can give
    reads_values: bool = True  # or only its input's shape
    layout: str = "any"  # "image" needs its first input channels-last, and "same" keeps its inputs' layout
    constants_only: bool = False  # it has no kernel, and is here for exporters' arithmetic on shapes and weights
    folds: bool = True  # whether constant inputs give an array


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, **traits: Any) -> Callable[[Function], Function]:
    def enter(translate: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names, Operator(translate, **traits)))
        return translate

    return enter
