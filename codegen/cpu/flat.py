"""The loops of a unit that is one stage with no window."""

from dataclasses import dataclass

from dynfuse.codegen.bodies.maps import finish_tile
from dynfuse.codegen.bodies.reductions import Row, finish_row
from dynfuse.codegen.cpu.chain import lanes_for
from dynfuse.codegen.cpu.steps import OPERATIONS_PER_MAP
from dynfuse.codegen.cpu.streaming import FAR_RATE
from dynfuse.codegen.cpu.work import Work
from dynfuse.codegen.drafts import bytes_of_tensors
from dynfuse.codegen.layout import Layout
from dynfuse.codegen.memory import Memory, Stored
from dynfuse.codegen.sweeps import map_sweep, memory_sinks, reduction_sweep
from dynfuse.ir.types import ceil_div
from dynfuse.ir.units import Unit


@dataclass
class Flat:
    unit: Unit
    layout: Layout
    scratch_bytes = 0
    steps = ()

    def __post_init__(self) -> None:
        (self.stage,) = self.unit.stages
        self.lanes, heavy = lanes_for(self.stage, self.layout), self.stage.heavy
        together = 1 if heavy or self.lanes == 1 else 4
        if heavy:
            self.sweep = reduction_sweep(self.unit, self.lanes, may_turn=True)
            vectors = 4 * heavy.inputs[0].type.size / self.lanes + 8 * self.sweep.rows
        else:
            self.sweep, vectors = map_sweep(self.unit, self.layout, self.lanes, may_turn=True, together=together)
        self.block = self.sweep.lanes * together
        operations = vectors * (2 + OPERATIONS_PER_MAP * len(self.stage.maps))
        cycles = (
            operations / self.layout.isa.operations_per_cycle + sum(bytes_of_tensors(self.unit, self.layout)) / FAR_RATE
        )
        window = self.sweep.rows, ceil_div(self.sweep.length, self.block)
        self.work = Work.of(window, cycles, split_first=int(window[0] < min(window[1], 32)))
        self.part_cycles = self.work.evenly(cycles)
        self.cost = self.work.weighted(self.part_cycles)

    def summary(self) -> str:
        return f"It works through {self.sweep.rows} rows of {self.sweep.length} results, {self.block} at a time."

    def emit(self, memory: Memory) -> None:
        b, heavy, sinks = memory.b, self.stage.heavy, memory_sinks(self.unit, memory)
        blocks = self.work.bounds(b, 1)
        for row in b.loop("row", *self.work.bounds(b, 0)):
            for start, size in b.tiles("block", self.sweep.length, self.block, blocks, unroll=None):
                for tile in self.sweep.tiles(b, row, start, size):
                    if heavy is None:
                        finish_tile(memory, self.stage, tile, None, sinks)
                        continue
                    along = self.lanes if self.sweep.length == 1 else 1
                    finish_row(
                        Row(memory, heavy, Stored(memory, heavy.inputs[0]), tile[0][0], along), self.stage, sinks
                    )
