"""The structure of a graph: tensors, the components between them, and names."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dynfuse.ir.components.base import Component, Family
from dynfuse.ir.errors import Error, require
from dynfuse.ir.types import UNKNOWN, Array, Quant, Shape, TensorType, dtype_name

if TYPE_CHECKING:
    import networkx as nx

    from dynfuse.ir.graph import Graph

MAX_TENSORS = 100_000
Dims = tuple[int | str, ...]


@dataclass(eq=False, repr=False)
class Tensor:
    """A graph input, a constant, or the result of one component."""

    graph: "Graph"
    name: str
    type: TensorType
    component: Component | None = None
    inputs: tuple["Tensor", ...] = ()
    value: Array | None = None
    dims: Dims = field(default=())

    __array_ufunc__ = None  # so that `array + tensor` comes here

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r}: {self.type}>"

    @property
    def shape(self) -> Dims:
        return self.dims or tuple("?" if size == UNKNOWN else size for size in self.type.shape)

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def quant(self) -> Quant | None:
        return self.type.quant

    @property
    def family(self) -> Family | None:
        return self.component.family if self.component else None

    @property
    def input_types(self) -> tuple[TensorType, ...]:
        return tuple(x.type for x in self.inputs)

    @property
    def groups(self) -> int:
        return self.component.groups if self.component else 1

    @property
    def depth(self) -> int:
        """How many input channels each output of a contraction sums over. It is 1 for the other families."""
        return self.inputs[0].type.shape[-1] // self.groups if self.family == Family.CONTRACTION else 1

    @property
    def is_constant(self) -> bool:
        """Whether it depends on no input."""
        pending, seen = [self], {self}
        for x in pending:
            pending += set(x.inputs) - seen
            seen.update(x.inputs)
        return all(x.component or x.value is not None for x in pending)

    def __add__(self, other: "Tensor | ArrayLike") -> "Tensor":
        return self.graph.add(self, other)

    def __radd__(self, other: ArrayLike) -> "Tensor":
        return self.graph.add(other, self)

    def __sub__(self, other: "Tensor | ArrayLike") -> "Tensor":
        return self.graph.sub(self, other)

    def __rsub__(self, other: ArrayLike) -> "Tensor":
        return self.graph.sub(other, self)

    def __mul__(self, other: "Tensor | ArrayLike") -> "Tensor":
        return self.graph.mul(self, other)

    def __rmul__(self, other: ArrayLike) -> "Tensor":
        return self.graph.mul(other, self)

    def __truediv__(self, other: "Tensor | ArrayLike") -> "Tensor":
        return self.graph.div(self, other)

    def __rtruediv__(self, other: ArrayLike) -> "Tensor":
        return self.graph.div(other, self)

    def __neg__(self) -> "Tensor":
        return self.graph.activation(self, "neg")

    def __getitem__(self, slices: slice | tuple[slice, ...]) -> "Tensor":
        return self.graph.slice(self, slices if isinstance(slices, tuple) else (slices,))


# Given the new graph, an old tensor and its inputs there: its replacement, or None to keep it as it is.
Rule = Callable[["Graph", Tensor, tuple[Tensor, ...]], Tensor | None]


class Dag:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}  # in the order made, so producers come first
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, Tensor] = {}

    def input(
        self, name: str, shape: Sequence[int | str], dtype: DTypeLike = "float32", *, quant: Quant | None = None
    ) -> Tensor:
        """A str in `shape` is a dynamic dimension. Dimensions of the same name are equal, except for "?"."""
        require(
            isinstance(shape, Sequence | np.ndarray)
            and all(isinstance(n, str) or (isinstance(n, int | np.integer) and n >= 0) for n in shape),
            f"input {name!r}: shape {shape!r} must hold sizes from 0 up, or names for dynamic dimensions",
        )
        dims = tuple(n if isinstance(n, str) else int(n) for n in shape)
        sizes = tuple(UNKNOWN if isinstance(n, str) else n for n in dims)
        tensor = self._insert(name, "input", lambda: TensorType(sizes, dtype_name(dtype), quant))
        tensor.dims = dims
        self.inputs[tensor.name] = tensor
        return tensor

    def constant(self, value: ArrayLike, *, quant: Quant | None = None, name: str | None = None) -> Tensor:
        """A copy of `value`; a read-only array is shared instead. float64 becomes float32."""
        array = np.asarray(value)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        tensor = self._insert(name, "constant", lambda: TensorType(array.shape, dtype_name(array.dtype), quant))
        tensor.value = array.astype(tensor.dtype, copy=array.flags.writeable)
        tensor.value.flags.writeable = False
        return tensor

    def apply(self, component: Component, *inputs: Tensor, name: str | None = None) -> Tensor:
        """Add a component. If it refuses its inputs, the graph is left as it was."""
        self._require_own(inputs)
        tensor = self._insert(name, component.kind, lambda: component.result_type(*(x.type for x in inputs)))
        tensor.component, tensor.inputs = component, inputs
        return tensor

    def compose(self, kind: str, name: str | None, build: Callable[[], Tensor]) -> Tensor:
        """One operator of several components: its result is `name`, and the others "name/kind".

        If any is refused, the graph is left as it was.
        """
        name, start = self._new_name(name, kind), len(self.tensors)
        try:
            result = build()
        except Error as problem:
            raise Error(f"{kind} {name!r}: {problem}") from None
        finally:
            made = self._take_since(start)
        for x in made:
            part = x.component.kind if x.component else "constant"
            x.name = name if x is result else self.free_name(f"{name}/{part}")
            self.tensors[x.name] = x
        return result

    def validate(self, component: str, /, *args: Any, **kwargs: Any) -> list[str]:
        """The problems that the method of this name would raise for these arguments. The graph does not change."""
        start, inputs, outputs = len(self.tensors), dict(self.inputs), dict(self.outputs)
        try:
            require(callable(getattr(self, component, None)), f"there is no component {component!r}")
            getattr(self, component)(*args, **kwargs)
        except Error as problem:
            return [str(problem)]
        finally:
            self._take_since(start)
            self.inputs, self.outputs = inputs, outputs
        return []

    def _take_since(self, count: int) -> list[Tensor]:
        """Remove and return all but the first `count` tensors."""
        return [self.tensors.popitem()[1] for _ in range(len(self.tensors) - count)][::-1]

    def output(self, tensor: Tensor, name: str | None = None) -> Tensor:
        self._require_own([tensor])
        name = tensor.name if name is None else name
        require(isinstance(name, str), f"an output's name must be a str, not {name!r}")
        require(name not in self.outputs, f"there is already an output named {name!r}; give another name=")
        self.outputs[name] = tensor
        return tensor

    def _require_own(self, tensors: Iterable[object]) -> None:
        for x in tensors:
            if not isinstance(x, Tensor):
                raise Error(f"expected a tensor of this graph, not {type(x).__name__}; see Graph.input and .constant")
            require(x.graph is cast("Graph", self), f"tensor {x.name!r} belongs to another graph; see Graph.call")

    def _new_name(self, name: str | None, kind: str) -> str:
        name = self.free_name(f"{kind}_{len(self.tensors)}") if name is None else name
        require(isinstance(name, str), f"a name must be a str, not {name!r}")
        require(name not in self.tensors, f"the name {name!r} is already used in this graph")
        return name

    def _insert(self, name: str | None, kind: str, infer: Callable[[], TensorType]) -> Tensor:
        name = self._new_name(name, kind)
        require(len(self.tensors) < MAX_TENSORS, f"the graph is past the limit of {MAX_TENSORS} tensors")
        try:
            self.tensors[name] = Tensor(cast("Graph", self), name, infer())
        except Error as problem:
            raise Error(f"{kind} {name!r}: {problem}") from None
        return self.tensors[name]

    def free_name(self, name: str) -> str:
        while name in self.tensors:
            name += "'"
        return name

    @property
    def is_static(self) -> bool:
        return all(x.type.is_static for x in self.inputs.values())

    def live(self) -> list[Tensor]:
        """The inputs and all that the outputs depend on, producers first."""
        needed = {*self.outputs.values(), *self.inputs.values()}
        for tensor in reversed(self.tensors.values()):
            if tensor in needed:
                needed.update(tensor.inputs)
        return [tensor for tensor in self.tensors.values() if tensor in needed]

    def dataflow(self) -> "nx.DiGraph[Tensor]":
        """The live tensors, with an edge from each to the tensors that are computed from it."""
        import networkx as nx  # here, because a warm start builds no graph and should not pay for the import

        flow: nx.DiGraph[Tensor] = nx.DiGraph()
        for tensor in self.live():
            flow.add_node(tensor)
            flow.add_edges_from((x, tensor) for x in tensor.inputs)
        return flow

    def to_networkx(self) -> "nx.DiGraph[str]":
        """Inputs and components by name, with their `kind`, `component`, `shape`, `dtype` and `outputs`."""
        import networkx as nx

        picture: nx.DiGraph[str] = nx.DiGraph()
        for x in self.tensors.values():
            if x.value is None:
                kind = x.component.kind if x.component else "input"
                outputs = [name for name, output in self.outputs.items() if output is x]
                picture.add_node(
                    x.name, kind=kind, component=x.component, shape=x.shape, dtype=x.dtype, outputs=outputs
                )
                picture.add_edges_from((source.name, x.name) for source in x.inputs if source.value is None)
        return picture

    def adopt(self, tensor: Tensor, inputs: Sequence[Tensor], name: str | None = None) -> Tensor:
        """Repeat another graph's tensor here, on new inputs."""
        name = self.free_name(tensor.name if name is None else name)
        if tensor.component:
            return self.apply(tensor.component, *inputs, name=name)
        if tensor.value is not None:
            return self.constant(tensor.value, quant=tensor.quant, name=name)
        return self.input(name, tensor.shape, tensor.dtype, quant=tensor.quant)

    def rewritten(self, rule: Rule) -> "Graph":
        """A new graph of the live tensors, with each one passed through `rule`."""
        from dynfuse.ir.graph import Graph  # Graph builds on this class

        graph, new = Graph(), dict[Tensor, Tensor]()
        for tensor in sorted(self.live(), key=lambda x: x.name not in self.inputs):
            inputs = tuple(new[x] for x in tensor.inputs)
            new[tensor] = rule(graph, tensor, inputs) or graph.adopt(tensor, inputs)
        graph.outputs = {name: new[tensor] for name, tensor in self.outputs.items()}
        return graph

    def specialised(self, shapes: Mapping[str, Shape]) -> "Graph":
        """This graph with these shapes for its inputs."""
        check_shapes({name: x.shape for name, x in self.inputs.items()}, shapes)

        def bind(graph: "Graph", x: Tensor, inputs: tuple[Tensor, ...]) -> Tensor | None:
            given = x.name in self.inputs and x.name in shapes
            return graph.input(x.name, shapes[x.name], x.dtype, quant=x.quant) if given else None

        return self.rewritten(bind)

    def call(self, other: "Dag", *tensors: Tensor, name: str | None = None) -> Any:
        """Embed another graph. The result is its output, or a tuple if it has several."""
        self._require_own(tensors)
        require(isinstance(other, Dag), f"call takes a Graph, not {type(other).__name__}")
        require(len(tensors) == len(other.inputs), f"the graph takes {list(other.inputs)}, not {len(tensors)} tensors")
        given = dict(zip(other.inputs, tensors, strict=True))
        shapes = {key: x.type.shape for key, x in given.items() if x.type.is_static}
        other = other.specialised(shapes)
        new: dict[Tensor, Tensor] = {}
        for key, x in given.items():
            wanted = other.inputs[key]
            require(
                x.dtype == wanted.dtype and x.quant in (None, wanted.quant) and x.type.rank == wanted.type.rank,
                f"input {key!r} takes {wanted.type} with {wanted.quant}, not {x.type} with {x.quant}",
            )
            new[wanted] = cast("Graph", self).reinterpret(x, wanted.quant)
        for tensor in other.live():
            if tensor not in new:
                label = tensor.name if name is None else f"{name}/{tensor.name}"
                new[tensor] = self.adopt(tensor, [new[x] for x in tensor.inputs], label)
        results = tuple(new[tensor] for tensor in other.outputs.values())
        return results[0] if len(results) == 1 else results

    def __copy__(self) -> Self:
        return cast("Self", self.rewritten(lambda graph, tensor, inputs: None))


def check_shapes(declared: Mapping[str, Dims], shapes: Mapping[str, Shape]) -> None:
    """Refuse shapes that contradict the inputs' fixed sizes or named dimensions."""
    bound: dict[int | str, int] = {}
    for name, shape in shapes.items():
        require(name in declared, f"there is no input {name!r}; the inputs are {list(declared)}")
        dims, problem = declared[name], f"input {name!r} takes shape {declared[name]}, not {tuple(shape)}"
        require(len(dims) == len(shape), problem)
        for dim, size in zip(dims, shape, strict=True):
            if dim != "?":
                wanted = bound.setdefault(dim, size) if isinstance(dim, str) else dim
                require(size == wanted, problem + (f": {dim} is already {wanted}" if isinstance(dim, str) else ""))
