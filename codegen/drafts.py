"""From a unit and its IR to a kernel's source and report."""

import functools
import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2

from dynfuse.codegen.isa.table import Atom
from dynfuse.codegen.layout import Layout
from dynfuse.codegen.memory import Memory
from dynfuse.codegen.printer import Printer
from dynfuse.ir.components.base import Family
from dynfuse.ir.components.stencils import DepthwiseConv2d
from dynfuse.ir.dag import Tensor
from dynfuse.ir.program import Kernel, Report
from dynfuse.ir.units import Draft, Stage, Unit

LONGEST_NAME = 60  # characters of a kernel's name, or of a tensor's in a comment


class Tiling(NamedTuple):
    text: str
    atom: Atom | None
    pixels: int
    vectors: int


@functools.cache
def _outlines() -> jinja2.Environment:
    loader = jinja2.PackageLoader("dynfuse.codegen")
    return jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)


def outline(name: str) -> jinja2.Template:
    return _outlines().get_template(name)


def bytes_of_tensors(unit: Unit, layout: Layout) -> list[int]:
    """The size of each tensor that the unit reads or writes, weights aside."""
    own = {x for stage in unit.stages for x in stage.tensors}
    read = {x for tensor in own for x in tensor.inputs if x not in own and x.value is None}
    sources = (min(x, layout.source_of(x), key=lambda x: x.type.size) for x in read)
    return sorted(layout.nbytes(x) for x in (*sources, *unit.stored))


def multiplies_of(stage: Stage) -> int:
    heavy = stage.heavy
    if not heavy or not (heavy.family == Family.CONTRACTION or isinstance(heavy.component, DepthwiseConv2d)):
        return 0
    assert stage.slides
    return heavy.type.size * stage.slides[0].size * stage.slides[1].size * heavy.depth


def _kinds(tensors: Sequence[Tensor]) -> list[str]:
    return [x.component.kind for x in tensors if x.component]


def _describe(stage: Stage, tiling: Tiling | None) -> str:
    kinds, window = _kinds(stage.tensors), ""
    if stage.slides and stage.heavy and stage.heavy.family != Family.REDUCTION and stage.heavy.inputs[0].type.rank == 4:
        rows, columns = stage.slides
        strided = f" stride {rows.stride}x{columns.stride}" if max(rows.stride, columns.stride) > 1 else ""
        window = f" {rows.size}x{columns.size}{strided}"
    shapes = f"{stage.tensors[0].inputs[0].type} -> {stage.tensors[-1].type}"
    return f"{' + '.join([kinds[0] + window, *kinds[1:]])}: {shapes}" + (f"; {tiling.text}" if tiling else "")


def _quoted(name: str) -> str:
    """Nothing in it can end a comment or its line: not even `??/`, which old compilers read as a backslash."""
    return ascii(name[-LONGEST_NAME:]).replace("??", "?\\x3f").replace("*/", "*\\x2f")


def draft(
    unit: Unit, memory: Memory, tilings: Mapping[Stage, Tiling], summary: str, notes: Sequence[str], **fields: Any
) -> Draft:
    isa, layout, b = memory.layout.isa, memory.layout, memory.b
    printer = Printer(isa, [*b.declarations, *b.body])
    tensors = [x for stage in unit.stages for x in stage.tensors]
    name = "_".join(_kinds([stage.tensors[0] for stage in unit.stages] if unit.stages[-1].heavy else tensors))[
        :LONGEST_NAME
    ]
    language = "cl" if isa.is_opencl else "c"
    template = outline(f"kernel.{language}.j2")
    function = template.render(symbol="\0", printer=printer, **fields)
    prelude = (outline(f"prelude.{language}.j2").render(isa=isa), *printer.helpers.values())
    symbol = f"df_{name}_{hashlib.sha256(repr((function, prelude)).encode()).hexdigest()[:10]}"

    stages = [_describe(stage, tilings.get(stage)) for stage in unit.stages]
    named = zip(stages, ([_quoted(x.name) for x in stage.tensors] for stage in unit.stages), strict=True)
    heading = outline("heading.j2").render(isa=isa, stages=named, summary=summary, notes=notes)
    atoms = {stage: tiling.atom for stage, tiling in tilings.items() if tiling.atom}
    operands = Counter[str]()
    for stage, atom in atoms.items():
        operands[atom.x if "float" in atom.x else stage.tensors[0].inputs[0].dtype] += multiplies_of(stage)
    weights = memory.weights
    report = Report(
        stages=tuple(stages),
        micro_kernels=tuple(atom.instruction for atom in atoms.values()),
        multiplies=operands.total(),
        operand_dtype=operands.most_common(1)[0][0] if operands else tensors[0].dtype,
        bytes_moved=sum(bytes_of_tensors(unit, layout)) + weights.size,
        bytes_saved=sum(
            layout.nbytes(x) * (1 if x in unit.stored else 2) for x in tensors if any(x in y.inputs for y in tensors)
        ),
        stop_reason=unit.stop_reason,
        notes=tuple(notes),
        tiles=tuple((stage.tensors[0].name, tilings[stage].pixels, tilings[stage].vectors) for stage in atoms),
        seams=(*(stage.feed.name for stage in unit.stages[1:] if stage.feed), tensors[-1].name),
    )
    components = tuple(x.name for x in tensors)
    kernel = Kernel(
        name, components, symbol, heading, prelude, function.replace("\0", symbol), (), 0, weights.size, report
    )
    return Draft(kernel, {root: pointer.kind.writable for root, pointer in memory.pointers.items()}, weights)
