"""Checks that must wait for run time. Each becomes a hidden output, so kernels and backends need nothing for them."""

from dynfuse.ir.components.views import Gather
from dynfuse.ir.graph import Graph
from dynfuse.ir.maths import Maths, Operand


def add_index_checks(graph: Graph) -> tuple[str, ...]:
    """Add an output for each gather with run-time indices, and return their messages. The gather itself clamps."""
    messages = []
    for tensor in graph.live():
        if isinstance(tensor.component, Gather) and tensor.inputs[1].value is None:
            length = tensor.inputs[0].type.shape[tensor.component.axis]

            def out_of_range(m: Maths, index: Operand, length: int = length) -> Operand:
                return m.where((index < -length) | (index >= length), 1, 0)

            flags = graph.cast(graph.map(out_of_range, tensor.inputs[1]), "int32")
            name = f"{tensor.name} is in range"
            while name in graph.outputs:
                name += "'"
            graph.output(graph.reduce(graph.reshape(flags, (-1,)), "max", keepdims=True), name)
            messages.append(f"gather {tensor.name!r}: an index is out of range, which is {-length} to {length - 1}")
    return tuple(messages)
