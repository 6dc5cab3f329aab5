"""Stages with no window, seen as rows of elements: maps that stand alone, and reductions over any axes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from dynfuse.codegen.bodies.maps import Sinks, finish_tile
from dynfuse.codegen.bodies.reductions import LONGEST_TURNED
from dynfuse.codegen.builder import Builder
from dynfuse.codegen.layout import Layout
from dynfuse.codegen.memory import Memory, Stored
from dynfuse.codegen.tile import Cell, Tile, lane, vectors
from dynfuse.ir.components.reductions import Reduction
from dynfuse.ir.dag import Tensor
from dynfuse.ir.index import Index, unravel
from dynfuse.ir.types import Shape, ceil_div
from dynfuse.ir.units import Unit, needs_scalars

SLOW_ACCESS = 1.5  # for each lane that is moved alone, against a whole vector's work
ROW_OVERHEAD = 2


@dataclass(frozen=True)
class Sweep:
    """The axes of `shape` from `split` on are one row, along which the lanes lie."""

    shape: Shape
    split: int
    lanes: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[: self.split])

    @property
    def length(self) -> int:
        return math.prod(self.shape[self.split :])

    def cells(self, row: Index, start: Index, size: int) -> list[Cell]:
        outer = unravel(row, self.shape[: self.split])
        spans = vectors(start, size, self.lanes)
        return [Cell((*outer, *unravel(at, self.shape[self.split :])), self.lanes, count) for at, count in spans]

    def tiles(self, b: Builder, row: Index, start: Index, size: int) -> Iterator[Tile]:
        yield [self.cells(row, start, size)]


@dataclass(frozen=True)
class TurningSweep(Sweep):
    """For a transposition, in square tiles. Their lanes lie along the axes `along`, and their rows go `down` others.

    A row of the sweep is a band of tiles across the shorter of the two, so that it keeps to few lines of memory.
    """

    along: tuple[int, ...]
    down: tuple[int, ...]

    def _sizes(self, axes: Sequence[int]) -> list[int]:
        return [self.shape[axis] for axis in axes]

    @property
    def _others(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in self.along + self.down]

    @property
    def _extents(self) -> tuple[int, int]:
        return math.prod(self._sizes(self.down)), math.prod(self._sizes(self.along))

    @property
    def rows(self) -> int:
        return math.prod(self._sizes(self._others)) * ceil_div(max(self._extents), self.lanes)

    @property
    def length(self) -> int:
        return min(self._extents)

    def tiles(self, b: Builder, row: Index, start: Index, size: int) -> Iterator[Tile]:
        def cell(y: Index, x: Index, count: int) -> Cell:
            at: dict[int, Index] = {}
            for axes, index in ((self._others, row // bands), (self.down, y), (self.along, x)):
                at.update(zip(axes, unravel(index, self._sizes(axes)), strict=True))
            return Cell(tuple(at[axis] for axis in sorted(at)), self.lanes, count)

        height, width = self._extents
        bands = ceil_div(max(height, width), self.lanes)
        number = b.let("band", row % bands)
        for band in b.tiles("band", max(height, width), self.lanes, (number, number + 1)):
            for done, count in b.tiles("x", size, self.lanes):
                (top, rows), (left, columns) = (band, (start + done, count))[:: 1 if height > width else -1]
                yield [[cell(top + y, left + lane(columns), columns)] for y in range(rows)]


def memory_sinks(unit: Unit, memory: Memory) -> Sinks:
    return [(x, Stored(memory, x)) for x in unit.stages[-1].tensors if x in unit.stored]


def map_sweep(unit: Unit, layout: Layout, lanes: int, may_turn: bool = False, together: int = 1) -> tuple[Sweep, float]:
    """The longest rows that keep loads and stores whole, and their cost in vectors. A tile is `together` of them."""
    shape = unit.stages[0].shape
    plain = [Sweep(shape, split, lanes) for split in range(max(len(shape), 1)) if not split or shape[split - 1] > 1]
    options = []
    for sweep in [*plain, *(_turning_sweeps(unit, layout, lanes) if may_turn and lanes > 1 else ())]:
        cost, is_whole = _tile_cost(sweep, unit, layout, together)
        options.append((sweep, sweep.rows * (ceil_div(sweep.length, lanes) * cost + ROW_OVERHEAD)))
        if is_whole:
            break
    return min(options, key=lambda option: option[1])


def _tile_cost(sweep: Sweep, unit: Unit, layout: Layout, together: int) -> tuple[float, bool]:
    """From a trial of the first one: each column's cost in vectors, and whether all its loads and stores are whole."""
    trial = Memory(layout, unit.stored)
    for row in trial.b.loop("row", 0, sweep.rows):
        for start, size in trial.b.tiles("x", sweep.length, together * sweep.lanes):
            for tile in sweep.tiles(trial.b, row, start, size):
                finish_tile(trial, unit.stages[0], tile, None, memory_sinks(unit, trial))
                slow = trial.b.slow_accesses
                return len(tile) + slow * SLOW_ACCESS * tile[0][0].count / len(tile[0]), not slow
    return 0, True


def _turning_sweeps(unit: Unit, layout: Layout, lanes: int) -> Iterator[Sweep]:
    """Lanes that are neighbours in an operand, in tiles whose rows are neighbours in the result."""
    (stage,) = unit.stages
    written = _dense_axes(next(x for x in reversed(stage.tensors) if x in unit.stored), layout)
    for x in stage.operands:
        read = _dense_axes(x, layout) if x.type.shape == stage.shape else []
        if read and written and read[0] != written[0]:
            along = list(takewhile(written[0].__ne__, read))
            down = written[: min(map(written.index, set(along) & set(written)), default=None)]
            yield TurningSweep(stage.shape, 0, lanes, tuple(along[::-1]), tuple(down[::-1]))


def _dense_axes(x: Tensor, layout: Layout) -> list[int]:
    """The axes that fill a run of memory with no gaps, innermost first."""
    by_stride = {layout.stride(x, axis): axis for axis, size in enumerate(x.type.shape) if size > 1}
    axes, run = [], 1
    while run in by_stride:
        axes.append(by_stride[run])
        run *= x.type.shape[axes[-1]]
    return axes


def reduction_sweep(unit: Unit, lanes: int, may_turn: bool = False) -> Sweep:
    """Over the reduction's results. Its lanes are 1 where they would better lie along the reduced axes."""
    heavy = unit.stages[0].heavy
    assert heavy and isinstance(heavy.component, Reduction)
    axes, shape = heavy.component.axes, heavy.inputs[0].type.shape
    split = max(axes, default=-1) + 1
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    if may_turn and axes == (len(shape) - 1,) and math.prod(kept) >= lanes:
        # Rows this short would spend most of their time in combining one vector's lanes.
        folds = heavy.type.size < heavy.inputs[0].type.size
        split *= shape[-1] > min(2 * lanes if folds else lanes // 2, LONGEST_TURNED)
    wide = math.prod(kept[split:]) > 1 and heavy.inputs[0].dtype != "int64" and not needs_scalars(unit.stages[0].maps)
    return Sweep(kept, split if wide else max(axes, default=-1) + 1, lanes if wide else 1)
