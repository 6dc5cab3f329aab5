"""Fetches the rows that a kernel's next pass will copy, while this pass multiplies.

A copy has no arithmetic to hide its loads behind, and its few rows are over before the hardware's prefetcher starts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dynfuse.codegen.cpu.contractions import ContractionStep
from dynfuse.codegen.cpu.steps import MapStep, Step
from dynfuse.codegen.layout import Layout
from dynfuse.codegen.memory import Memory
from dynfuse.codegen.storage import CACHE_LINE
from dynfuse.codegen.values import Value
from dynfuse.ir.dag import Tensor
from dynfuse.ir.index import Index
from dynfuse.ir.types import ceil_div

MOST_LINES = 128  # for each tile; with more, there is too little arithmetic to hide them
LEAST_SHARE = 4  # a tensor under this fraction of the L2 cache is still there from the kernel before


@dataclass
class _Run:
    """A tensor's rows, as `planes` runs of memory that lie `apart` elements from each other."""

    tensor: Tensor
    planes: int
    apart: int
    per_row: int  # elements


class Lookahead:
    """Each tile of the `carrier`, the step that multiplies for longest, takes an equal share."""

    def __init__(self, steps: Sequence[Step], layout: Layout) -> None:
        self.head, self.layout = steps[0], layout
        multiplying = (step for step in steps if isinstance(step, ContractionStep))
        self.carrier = max(multiplying, key=lambda step: step.cycles_per_row * step.rows_at_once, default=None)
        self.runs = list(self._runs()) if self.carrier and isinstance(self.head, MapStep) else []
        self._cursors: list[tuple[_Run, Value, Value]] = []

    def _runs(self) -> Iterator[_Run]:
        layout, head = self.layout, self.head
        for x in head.stage.operands:
            if x.type.shape != head.stage.shape or x.type.rank < 2 or x.value is not None:
                continue
            if layout.nbytes(x) * LEAST_SHARE < head.cpu.l2_bytes:
                continue
            pixel, channel = layout.stride(x, -2), layout.stride(x, -1)
            if pixel and channel == 1 and 0 < pixel < 2 * head.channels:
                yield _Run(x, 1, 0, head.width * pixel)
            elif channel and pixel == 1:
                yield _Run(x, head.channels, channel, head.width)

    def start(self, memory: Memory, image: Index, row: Index, rows: int) -> None:
        """The next pass copies `rows` from `row`, which is inside the image."""
        b, self._memory, self._rows, self._cursors = memory.b, memory, rows, []
        for run in self.runs:
            pixel = self.head.frame.pixel(run.tensor.type.shape, image, row, Index())
            source, position = self.layout.behind(run.tensor, (*pixel, Index()))
            cursor = b.variable(b.scalar(self.layout.offset(source, position)), "ahead")
            self._cursors.append((run, memory.pointer(source), cursor))

    def advance(self, tiles: int) -> None:
        """By one of the pass's `tiles`."""
        b = self._memory.b
        for run, pointer, cursor in self._cursors:
            line = CACHE_LINE // self.layout.encoding(self.layout.source_of(run.tensor)).size
            share = ceil_div(self._rows * run.per_row, tiles)
            if ceil_div(share, line) * run.planes <= MOST_LINES:
                at = b.op("offset", pointer, cursor, kind=pointer.kind, label="next_rows")
                for plane in range(run.planes):
                    for offset in range(0, share, line):
                        b.effect("prefetch", b.address(at, Index(plane * run.apart + offset)))
                b.assign(cursor, cursor + share)
