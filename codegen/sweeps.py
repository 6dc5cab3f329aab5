"""Stages with no window, seen as rows of elements: maps that stand alone, and reductions over any axes."""

import math
from dataclasses import dataclass

from dynfuse.codegen.bodies.maps import Sinks, finish_tile
from dynfuse.codegen.layout import Layout
from dynfuse.codegen.memory import Memory, Stored
from dynfuse.codegen.tile import Cell, vectors
from dynfuse.ir.components.reductions import Reduction
from dynfuse.ir.index import Index, unravel
from dynfuse.ir.types import Shape, ceil_div
from dynfuse.ir.units import Unit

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


def memory_sinks(unit: Unit, memory: Memory) -> Sinks:
    return [(x, Stored(memory, x)) for x in unit.stages[-1].tensors if x in unit.stored]


def map_sweep(unit: Unit, layout: Layout, lanes: int) -> tuple[Sweep, float]:
    """The longest rows that keep loads and stores whole, and their cost in vectors."""
    (stage,) = unit.stages
    options = []
    for split in range(max(len(stage.shape), 1)):
        if split == 0 or stage.shape[split - 1] > 1:
            sweep, trial = Sweep(stage.shape, split, lanes), Memory(layout, unit.stored)
            for row in trial.b.loop("row", 0, sweep.rows):
                for start, size in trial.b.tiles("x", sweep.length, lanes):
                    finish_tile(trial, stage, [sweep.cells(row, start, size)], None, memory_sinks(unit, trial))
                    break
            slow = trial.b.slow_accesses * SLOW_ACCESS * sweep.length
            options.append((sweep, sweep.rows * (ceil_div(sweep.length, lanes) + slow + ROW_OVERHEAD)))
            if not slow:
                break
    return min(options, key=lambda option: option[1])


def reduction_sweep(unit: Unit, lanes: int) -> Sweep:
    """Over the reduction's results. Its lanes are 1 where they would better lie along the reduced axes."""
    heavy = unit.stages[0].heavy
    assert heavy and isinstance(heavy.component, Reduction)
    axes, shape = heavy.component.axes, heavy.inputs[0].type.shape
    split = max(axes, default=-1) + 1
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    wide = math.prod(shape[split:]) > 1 and all(x.dtype != "int64" for x in (heavy.inputs[0], *unit.stages[0].maps))
    return Sweep(kept, split, lanes if wide else 1)
