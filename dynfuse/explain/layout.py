"""Places a box for each kernel and port. Graphviz sees only their sizes, so no name is ever parsed."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from dynfuse.explain.links import Link, Node
from dynfuse.ir.errors import Error
from dynfuse.ir.program import Program
from dynfuse.text import printable, shortened

_COLUMNS = 60
_CHARACTER, _LINE, _MARGIN = 6.7, 15, 8  # in pixels, for an 11-pixel monospaced font
_PER_INCH = 72


@dataclass(frozen=True)
class Box:
    kind: str
    number: int
    lines: list[str]
    left: float
    top: float
    width: float
    height: float


@dataclass(frozen=True)
class Layout:
    width: float
    height: float
    boxes: list[Box]
    curves: list[str]  # SVG paths
    line_height: int = _LINE
    margin: int = _MARGIN


def laid_out(program: Program, links: Sequence[Link]) -> Layout:
    try:
        import pygraphviz  # type: ignore[import-untyped]
    except ModuleNotFoundError:
        raise Error("pictures need the pygraphviz package; run: pip install 'dynfuse[all]'") from None
    labels = _labels(program)
    sizes = {x: (max(map(len, y)) * _CHARACTER + 2 * _MARGIN, len(y) * _LINE + _MARGIN) for x, y in labels.items()}
    numbers = {node: number for number, node in enumerate(labels)}
    graph = pygraphviz.AGraph(directed=True, ranksep=0.3)
    graph.node_attr.update(label="", shape="box", fixedsize=True)
    for node, (width, height) in sizes.items():
        graph.add_node(numbers[node], width=width / _PER_INCH, height=height / _PER_INCH)
    graph.add_edges_from([(numbers[source], numbers[reader]) for source, reader in links], arrowhead="none")
    graph.layout("dot")
    _, _, whole_width, whole_height = map(float, (graph.graph_attr["bb"] or "0,0,0,0").split(","))

    def point(text: str) -> tuple[float, float]:
        x, y = map(float, text.split(","))
        return round(x, 1), round(whole_height - y, 1)

    boxes = []
    for node, (width, height) in sizes.items():
        x, y = point(graph.get_node(numbers[node]).attr["pos"])
        boxes.append(Box(*node, labels[node], *(round(v, 1) for v in (x - width / 2, y - height / 2, width, height))))
    splines = (["{},{}".format(*point(text)) for text in edge.attr["pos"].split()] for edge in graph.edges())
    return Layout(whole_width, whole_height, boxes, [f"M{first} C{' '.join(rest)}" for first, *rest in splines])


def _labels(program: Program) -> dict[Node, list[str]]:
    outputs = program.outputs[: len(program.outputs) - len(program.checks)]
    labels: dict[Node, list[str]] = {}
    for kind, ports in (("input", program.inputs), ("output", outputs)):
        for number, port in enumerate(ports):
            labels[kind, number] = [f"{shortened(port.name)}: {port.dtype}{list(port.shape)}"]
    for number, kernel in enumerate(program.kernels):
        stages = (_wrapped(printable(stage)) for stage in kernel.report.stages)
        labels["kernel", number] = [f"{number}  {shortened(kernel.name)}", *(x for lines in stages for x in lines)]
    return labels


def _wrapped(stage: str) -> list[str]:
    what, _, how = stage.partition(": ")
    details = (f"  {line}" for part in how.split("; ") for line in textwrap.wrap(part, _COLUMNS))
    return [*textwrap.wrap(what, _COLUMNS), *details]
