"""Which kernel reads what from which."""

from dynfuse.ir.dag import Tensor
from dynfuse.ir.graph import Graph
from dynfuse.ir.program import Program

Node = tuple[str, int]  # "input", "kernel" or "output", and its number
Link = tuple[Node, Node]


def links(program: Program, graph: Graph | None) -> list[Link]:
    """A kernel reads from all that wrote a place since it was last read. Only the graph can tell whether the earlier
    writers made other parts of that tensor, or older tensors that lay there.
    """
    feeders = _feeders(program, graph) if graph else set()
    found: list[Link] = []
    writers: dict[tuple[str, int], list[int]] = {}
    last_read: dict[tuple[str, int], int] = {}
    for number, kernel in enumerate(program.kernels):
        for x in sorted(kernel.arguments, key=lambda x: x.written):
            earlier = writers.setdefault(place := (x.space, x.place), [])
            if x.written:
                earlier.append(number)
                if x.space == "output" and x.place < len(program.outputs) - len(program.checks):
                    found.append((("kernel", number), ("output", x.place)))
            elif x.space == "input":
                found.append((("input", x.place), ("kernel", number)))
            else:
                sources = [n for n in earlier if n >= last_read.get(place, 0) or (n, number) in feeders] or earlier[-1:]
                last_read[place] = number
                found += [(("kernel", n), ("kernel", number)) for n in sources]
    return list(dict.fromkeys(found))


def _feeders(program: Program, graph: Graph) -> set[tuple[int, int]]:
    """Pairs of kernels with only views, or components that a rewrite took away, between them."""
    owners = {name: number for number, kernel in enumerate(program.kernels) for name in kernel.components}
    makers: dict[Tensor, set[int]] = {}
    pairs = set()
    for x in graph.live():
        makers[x] = set().union(*(makers[source] for source in x.inputs))
        if x.name in owners:
            pairs |= {(maker, owners[x.name]) for maker in makers[x]}
            makers[x] = {owners[x.name]}
    return pairs
