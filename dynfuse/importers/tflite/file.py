"""A checked TFLite file, and the walk that turns it into a graph."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from dynfuse.importers.batch import items_given
from dynfuse.importers.tflite import elementwise, layers, movement, reductions, spectra  # noqa: F401 (fill the table)
from dynfuse.importers.tflite.node import COMPLEX, TRANSLATIONS, Node
from dynfuse.importers.tflite.reader import FileTensor, Operator, read
from dynfuse.ir import reference
from dynfuse.ir.components.base import Component
from dynfuse.ir.dag import Tensor
from dynfuse.ir.errors import Error, require
from dynfuse.ir.graph import Graph
from dynfuse.ir.program import Port
from dynfuse.ir.types import DTYPES, Shape

SMALL_CONSTANT = 2**16  # elements; a result this small is computed at once, since it may decide a shape
NAMES_SHOWN = 5


class _Draft(Graph):
    """Names each component after the tensor that it leads to, and folds the arithmetic on shapes."""

    def __init__(self, reserved: set[str]) -> None:
        super().__init__()
        self.reserved, self.prefix = reserved, ""

    def free_name(self, name: str) -> str:
        while name in self.tensors or name in self.reserved:
            name += "'"
        return name

    def apply(self, component: Component, *inputs: Tensor, name: str | None = None) -> Tensor:
        result = component.result_type(*(x.type for x in inputs))
        name = f"{self.prefix}/{component.kind}"
        name = self.free_name(f"{name}_{len(self.tensors)}" if name in self.tensors else name)
        values = [x.value for x in inputs if x.value is not None]
        is_small = result.size <= max([SMALL_CONSTANT, *(value.size for value in values)])
        if len(values) < len(inputs) or not is_small or component.family.value in ("contraction", "stencil"):
            return super().apply(component, *inputs, name=name)
        value = reference.evaluate(component, tuple(x.type for x in inputs), values)
        value.flags.writeable = False
        return self.constant(value, quant=result.quant, name=name)

    def rename(self, x: Tensor, name: str) -> None:
        """A tensor that already has one of the file's names keeps it."""
        if x.name not in self.reserved:
            x.name = name


class TfliteFile:
    def __init__(self, data: bytes) -> None:
        self._subgraph = subgraph = read(data)
        for x in subgraph.inputs:
            require(x.dtype in DTYPES, f"input {x.name!r} is {x.dtype}; the dtypes are {', '.join(DTYPES)}")
        results = [x for operator in subgraph.operators for x in operator.outputs]
        self._by_name = {x.name: x for x in (*subgraph.inputs, *results, *subgraph.outputs)}
        self.inputs = [Port(x.name, x.dims, x.dtype, x.quant) for x in subgraph.inputs]
        self.output_names = list(dict.fromkeys(x.name for x in subgraph.outputs))
        self.external_files: list[Path] = []
        varying = set(subgraph.inputs)
        for operator in subgraph.operators:
            if varying.intersection(operator.inputs):
                varying.update(operator.outputs)
        self.tensor_names = [x.name for x in results if x in varying and x.dtype != COMPLEX]

    def _needed(self, outputs: Sequence[str] | None) -> tuple[list[FileTensor], list[Operator]]:
        """The tensors of these names, and the operators that lead to them."""
        names = self.output_names if outputs is None else outputs
        for name in names:
            require(name in self._by_name, f"there is no tensor named {name!r}")
            require(self._by_name[name].dtype != COMPLEX, f"{name!r} is complex, so it cannot be an output")
        wanted = [self._by_name[name] for name in names]
        needed: set[FileTensor | None] = set(wanted)
        operators = []
        for operator in reversed(self._subgraph.operators):
            if needed.intersection(operator.outputs):
                needed.update(operator.inputs)
                operators.append(operator)
        return wanted, operators[::-1]

    def check_supported(self, outputs: Sequence[str] | None = None) -> None:
        refused: dict[str, list[str]] = {}
        for operator in self._needed(outputs)[1]:
            if reason := _refusal(operator):
                refused.setdefault(reason, []).append(repr(operator.name))
        lines = [
            f"\n  {reason} ({len(names)}): {', '.join(names[:NAMES_SHOWN])}{', ...' * (len(names) > NAMES_SHOWN)}"
            for reason, names in refused.items()
        ]
        require(not lines, f"these operators are not supported; outputs= can stop before them:{''.join(lines)}")

    def build(self, shapes: Mapping[str, Shape], outputs: Sequence[str] | None = None) -> Graph:
        self.check_supported(outputs)
        wanted, operators = self._needed(outputs)
        constants = [x for x in (*wanted, *(x for op in operators for x in op.inputs)) if x and x.value is not None]
        draft = _Draft({*self._by_name, *(x.name for x in constants)})
        tensors: dict[FileTensor, Tensor] = {}
        for x in self._subgraph.inputs:
            tensors[x] = draft.input(x.name, shapes.get(x.name, x.dims), x.dtype, quant=x.quant)
            require(tensors[x].type.is_static, f"input {x.name!r} has the open shape {x.dims}; give shapes=")
        for x in constants:
            if x not in tensors and x.value is not None:
                tensors[x] = draft.constant(x.value, quant=x.quant, name=x.name)
        batch = items_given(self.inputs, shapes)
        for operator in operators:
            try:
                require(tensors.keys() >= set(filter(None, operator.inputs)), "nothing computes one of its inputs")
                node = Node(draft, operator, [tensors[x] if x else None for x in operator.inputs], batch)
                tensors.update(zip(operator.outputs, _translate(draft, node), strict=True))
            except Error as problem:
                raise Error(f"{operator.kind} {operator.name!r}: {problem}") from None
        for x in wanted:
            require(x in tensors, f"nothing computes the output {x.name!r}")
            draft.output(tensors[x], x.name)
        return draft.rewritten(lambda graph, tensor, inputs: None)


def _refusal(operator: Operator) -> str | None:
    if operator.kind not in TRANSLATIONS:
        return operator.kind
    for x in filter(None, (*operator.inputs, *operator.outputs)):
        if x.is_variable:
            return f"{operator.kind} on a variable"
        is_held = x.dtype in DTYPES or (x.dtype == COMPLEX and operator.kind in spectra.TAKES_COMPLEX)
        if not is_held or (x.dtype == "int16" and x.quant and operator.kind in layers.CONTRACTIONS):
            return f"{operator.kind} on {x.dtype}"
    return None


def _translate(draft: _Draft, node: Node) -> list[Tensor]:
    draft.prefix, declared = node.operator.name, node.operator.outputs
    made = TRANSLATIONS[node.operator.kind](node)
    results = made if isinstance(made, list) else [made]
    require(len(results) == len(declared), f"it has {len(results)} results, but the file lists {len(declared)}")
    is_complex = node.operator.kind == "RFFT2D" or (node.is_complex and node.operator.kind != "COMPLEX_ABS")
    for i, stated in enumerate(declared):
        dtype = COMPLEX if is_complex else results[i].dtype
        require(dtype == stated.dtype, f"it gives {dtype}, but the file says {stated.dtype}")
        results[i] = draft.reinterpret(results[i], stated.quant)
        draft.rename(results[i], stated.name)
    return results
