"""Units that are one stage with no window: maps that stand alone, and reductions."""

from collections.abc import Iterator
from dataclasses import dataclass

from dynfuse.codegen.bodies.maps import finish_tile
from dynfuse.codegen.bodies.reductions import BLOCK, Row, Term, reduce_row
from dynfuse.codegen.builder import Builder
from dynfuse.codegen.drafts import bytes_of_tensors
from dynfuse.codegen.gpu.hardware import Hardware
from dynfuse.codegen.gpu.memory import DeviceMemory
from dynfuse.codegen.gpu.team import Team, tile_at
from dynfuse.codegen.layout import Layout
from dynfuse.codegen.memory import Stored
from dynfuse.codegen.sweeps import map_sweep, memory_sinks, reduction_sweep
from dynfuse.codegen.tile import Cell
from dynfuse.codegen.values import Value, combine, splat
from dynfuse.ir.components.reductions import Reduction
from dynfuse.ir.index import Index, minimum, unravel
from dynfuse.ir.machine import Gpu
from dynfuse.ir.types import ceil_div
from dynfuse.ir.units import Unit, needs_scalars

THREADS = 256
SHORTEST_SHARE = 4  # elements of a row, for each thread


@dataclass
class SharedRow(Row):
    """A row that `count` threads reduce together. This is thread `own` of them, and they lie `step` apart."""

    team: Team
    own: Index
    count: int
    step: int

    def _turns(self, first: Index, turns: int) -> Iterator[Index]:
        for turn in self.b.loop("along", 0, turns, unroll=4):
            at = (first + turn) * self.count + self.own
            for _ in self.b.provided(self.length - 1 - at):
                yield self.b.let("at", at.within(0, self.length - 1))

    def cells(self) -> Iterator[Cell]:
        return (self.cell(at, 1) for at in self._turns(Index(), ceil_div(self.length, self.count)))

    def fold(self, op: str, identity: Value, term: Term) -> Value:
        b, empty = self.b, splat(identity, self.result.lanes)
        total = b.variable(empty, op)
        for first, turns in b.tiles("block", ceil_div(self.length, self.count), 4 * BLOCK):
            partial = b.variable(empty, "partial")
            for at in self._turns(first, turns):
                b.assign(partial, combine(op, partial, self.term_at(at, 1, empty, term)))
            b.assign(total, combine(op, total, partial))
        if self.count > 1:
            self.team.gathered(op, [total], self.team.thread - self.own * self.step, self.step, self.count)
        return total


@dataclass
class Flat:
    unit: Unit
    layout: Layout
    gpu: Gpu
    hardware: Hardware

    def __post_init__(self) -> None:
        (self.stage,) = self.unit.stages
        heavy, sizes = self.stage.heavy, [self.layout.encoding(x).size for x in self.unit.stored]
        self.threads = 1 << min(THREADS, self.gpu.max_work_group).bit_length() - 1
        self.together, wanted = 1, self.gpu.compute_units * self.hardware.threads
        if heavy:
            assert isinstance(heavy.component, Reduction)
            length, self.sweep = heavy.component.length(heavy.inputs[0].type), reduction_sweep(self.unit, 4)
            if self.sweep.length % 4:  # a partial vector would put barriers into branches
                self.sweep = reduction_sweep(self.unit, 1)
            # Along a row, neighbours read best together even when there are rows enough for every thread.
            least = self.hardware.warp // 4 if self.sweep.length == 1 else 1
            while (
                self.together < self.threads
                and 2 * self.together * SHORTEST_SHARE <= length
                and (self.together < least or self._items * self.together < wanted)
            ):
                self.together *= 2
        else:
            lanes = 1 if needs_scalars(self.stage.tensors) else min(8, 16 // max(sizes, default=4))
            self.sweep, _ = map_sweep(self.unit, self.layout, lanes)
        rates = self.hardware.memory_rate * self.gpu.compute_units
        alone = self.hardware.start + sum(bytes_of_tensors(self.unit, self.layout)) / rates
        self.groups = ceil_div(self._items, self.threads // self.together)
        self.is_leg = bool(self.hardware.leg_registers) and self.groups <= 2 * self.gpu.compute_units
        self.cycles = float(self.hardware.share_of_run(alone, self.is_leg))

    @property
    def _items(self) -> int:
        return self.sweep.rows * ceil_div(self.sweep.length, self.sweep.lanes)

    def summary(self) -> str:
        if self.stage.heavy:
            return f"{self.together} threads work together on each {self.sweep.lanes} of its rows."
        return f"Each thread makes {self.sweep.lanes} elements."

    def write(self, memory: DeviceMemory) -> Team:
        b, sweep, each = memory.b, self.sweep, self.threads // self.together
        team = Team(b, self.threads, self.groups)
        if sweep.length == 1:
            number, own = unravel(team.thread, (each, self.together))
        else:
            own, number = unravel(team.thread, (self.together, each))
        number, last = team.group * each + number, self._items - 1
        if self.stage.heavy:
            (cell,) = self._cells(b, minimum(number, last))
            source, step = Stored(memory, self.stage.heavy.inputs[0]), 1 if sweep.length == 1 else each
            row = SharedRow(memory, self.stage.heavy, source, cell, 1, team, b.let("own", own), self.together, step)
            for result, value in reduce_row(row):
                for _ in b.provided(last - number, -own if result is cell else Index()):
                    finish_tile(memory, self.stage, [[result]], [[value]], memory_sinks(self.unit, memory))
            return team
        for _ in b.provided(last - number):
            for cell in self._cells(b, number.within(0, last)):
                finish_tile(memory, self.stage, [[cell]], None, memory_sinks(self.unit, memory))
        return team

    def _cells(self, b: Builder, number: Index) -> Iterator[Cell]:
        sweep = self.sweep
        row, vector = unravel(b.let("item", number), (sweep.rows, ceil_div(sweep.length, sweep.lanes)))
        for start, size in tile_at(b, b.let("vector", vector), sweep.length, sweep.lanes):
            yield from sweep.cells(b.let("row", row), start, size)
