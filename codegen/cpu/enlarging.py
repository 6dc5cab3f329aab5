"""A resize that enlarges, with its lanes along each row: for results in planes, or a reduction over the channels.

The two source rows are turned into planes once. A vector of outputs then finds its neighbours in one vector of each.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from dynfuse.codegen import storage
from dynfuse.codegen.bodies.maps import Sinks, finish_tile
from dynfuse.codegen.bodies.reductions import Row, finish_row
from dynfuse.codegen.builder import Builder
from dynfuse.codegen.cpu.steps import OPERATIONS_PER_MAP
from dynfuse.codegen.cpu.streaming import FAR_RATE
from dynfuse.codegen.cpu.work import Work
from dynfuse.codegen.drafts import bytes_of_tensors
from dynfuse.codegen.layout import Layout
from dynfuse.codegen.maths import KernelMaths
from dynfuse.codegen.memory import Memory, Stored
from dynfuse.codegen.storage import Encoding, Piece
from dynfuse.codegen.sweeps import SLOW_ACCESS
from dynfuse.codegen.tile import Cell, Tile, Values, lane
from dynfuse.codegen.values import Value, as_bits, as_float, convert, extreme, splat
from dynfuse.ir.components.base import Family
from dynfuse.ir.components.reductions import ArgMax
from dynfuse.ir.components.stencils import Resize
from dynfuse.ir.index import Index
from dynfuse.ir.kernel import Kind
from dynfuse.ir.types import BYTES, Array, ceil_div, working_dtype
from dynfuse.ir.units import Stage, Unit, needs_scalars

BLEND_OPERATIONS, REDUCTION_OPERATIONS = 14, 5  # for each vector
MOST_RANKED = 1 << 16  # channels


@dataclass(frozen=True)
class Channels:
    """One vector of pixels for each channel, between the resize and the reduction."""

    pointer: Value

    def load(self, cell: Cell) -> Value:
        offset = cell.position[-1] * cell.lanes
        return storage.load(self.pointer, offset, Encoding(self.pointer.dtype), cell.lanes, cell.lanes)

    words = load

    def store(self, tile: Tile, values: Values) -> None:
        ((cell,),), ((value,),) = tile, values
        piece = Piece(cell.position[-1] * cell.lanes, splat(value, cell.lanes), cell.lanes)
        storage.store(self.pointer, Encoding(self.pointer.dtype), [piece])


class Leader:
    """An argmax of bytes as the channels go by: the greatest key, which is a value above its channel's rank."""

    def __init__(self, b: Builder, argmax: ArgMax, lanes: int) -> None:
        self.b, self.flip = b, 0 if argmax.last else MOST_RANKED - 1
        self.key = b.variable(splat(b.literal(-(2**31), "int32"), lanes), "leader")

    def store(self, tile: Tile, values: Values) -> None:
        ((cell,),), ((value,),) = tile, values
        rank = convert(self.b.scalar(cell.position[-1]), "int32") ^ self.flip
        self.b.assign(self.key, extreme("maximum", self.key, value << 16 | rank))

    @property
    def channel(self) -> Value:
        return (self.key ^ self.flip) & MOST_RANKED - 1


@dataclass
class Enlargement:
    unit: Unit
    layout: Layout
    steps = ()

    @staticmethod
    def suits(unit: Unit, layout: Layout) -> bool:
        (resize, *rest), lanes = (stage.heavy for stage in unit.stages), layout.isa.lanes
        if not (resize and isinstance(resize.component, Resize) and layout.isa.row("permute", "int32", lanes)):
            return False
        left, right, _ = resize.component.samples(resize.inputs[0].type, 1)
        return (
            [x and x.family for x in rest] in ([], [Family.REDUCTION])
            and not needs_scalars([resize, *(x for stage in unit.stages for x in stage.maps)])
            and bool((right - np.repeat(left[::lanes], lanes)[: len(left)]).max() < lanes)
        )

    def __post_init__(self) -> None:
        heavy, self.lanes = self.unit.stages[0].heavy, self.layout.isa.lanes
        assert heavy and isinstance(heavy.component, Resize)
        self.heavy, self.resize, self.x = heavy, heavy.component, heavy.inputs[0]
        images, self.height, self.width, self.channels = heavy.type.shape
        self.sides = 1 if self.resize.mode == "nearest" else 2
        self.pitch = self.x.type.shape[2] + self.lanes
        self.planes_bytes = 4 * self.sides * self.channels * self.pitch
        self.scratch_bytes = self.planes_bytes + 4 * self.channels * self.lanes
        self.work = Work.of((images * self.height, 1), cycles := self._cycles(), split_first=0)
        self.part_cycles = self.work.evenly(cycles)
        self.cost = self.work.weighted(self.part_cycles)

    def _cycles(self) -> float:
        stages, pixels = self.unit.stages, self.heavy.type.size // self.channels
        operations = BLEND_OPERATIONS + REDUCTION_OPERATIONS * (len(stages) - 1)
        operations += OPERATIONS_PER_MAP * len(stages[0].maps)
        vectors = pixels // self.width * ceil_div(self.width, self.lanes) * self.channels
        images = (x for stage in stages for x in stage.operands if x.type.shape[-2:-1] == (self.width,))
        scattered = [x for x in (*self.unit.stored, *images) if x is not self.x and self.layout.stride(x, -2) != 1]
        one_by_one = self.sides * self.x.type.size + sum(x.type.size for x in scattered)
        moving = sum(bytes_of_tensors(self.unit, self.layout)) / FAR_RATE
        return vectors * operations / self.layout.isa.operations_per_cycle + one_by_one * SLOW_ACCESS + moving

    def summary(self) -> str:
        return f"It makes {self.lanes} pixels of one channel at a time, from source rows that it keeps as planes."

    def emit(self, memory: Memory) -> None:
        blends_floats = self.sides == 2 and self.x.dtype == "uint8"
        planes = _scratch(memory, "float32" if blends_floats else working_dtype(self.x.dtype), 0, "planes")
        for image, y, down in self._rows(memory, planes):
            for start, count in memory.b.tiles("x", self.width, self.lanes):
                pixels = Cell((image, y, start + lane(count), Index()), self.lanes, count)
                self._emit_pixels(memory, pixels, self._blender(memory, planes, start, down))

    def _emit_pixels(self, memory: Memory, pixels: Cell, blend: Callable[[Cell], Value]) -> None:
        resizing, last = self.unit.stages[0], self.unit.stages[-1]

        def sinks(stage: Stage) -> Sinks:
            return [(x, Stored(memory, x)) for x in stage.tensors if x in self.unit.stored]

        def resize_into(further: Sinks) -> None:
            for channel in memory.b.loop("channel", 0, self.channels):
                cell = pixels.at(*pixels.position[:3], channel)
                finish_tile(memory, resizing, [[cell]], [[blend(cell)]], [*sinks(resizing), *further])

        reduction, feed = last.tensors[0], last.feed
        if feed is None:
            resize_into([])
        elif isinstance(reduction.component, ArgMax) and feed.dtype in BYTES and self.channels <= MOST_RANKED:
            resize_into([(feed, leader := Leader(memory.b, reduction.component, self.lanes))])
            finish_tile(memory, last, [[pixels]], [[leader.channel]], sinks(last))
        else:
            channels = Channels(_scratch(memory, working_dtype(feed.dtype), self.planes_bytes, "channels"))
            resize_into([(feed, channels)])
            row = Row(memory, reduction, channels, pixels, 1)
            row.is_turned = False  # each lane has a pixel of its own already
            finish_row(row, last, sinks(last))

    def _rows(self, memory: Memory, planes: Value) -> Iterator[tuple[Index, Index, Value]]:
        """Each image, row and the lower source row's share, with the source rows in `planes`."""
        b, (first, end) = memory.b, self.work.bounds(memory.b, 0)
        *sources, shares = self.resize.samples(self.x.type, 0)
        changes = np.count_nonzero(np.diff(sources, prepend=-1), axis=0)
        for row in b.loop("row", first, end):
            image, y = row // self.height, row % self.height
            is_new = convert((_entry(memory, changes, y, "changes") != 0) | (b.scalar(row - first) == 0), "int32")
            for _ in b.provided(b.index(is_new, 0, 1) - 1):
                for side in range(self.sides):
                    source = b.index(_entry(memory, sources[side], y, "source_rows"), 0, self.x.type.shape[1] - 1)
                    for x in b.loop("x", 0, self.x.type.shape[2]):
                        for channel in b.loop("channel", 0, self.channels):
                            value = convert(memory.load(self.x, Cell((image, source, x, channel), 1, 1)), planes.dtype)
                            offset = (channel * self.sides + side) * self.pitch + x
                            storage.store(planes, Encoding(planes.dtype), [Piece(offset, value, 1)])
            yield image, y, _entry(memory, shares, y, "row_shares")

    def _blender(self, memory: Memory, planes: Value, start: Index, down: Value) -> Callable[[Cell], Value]:
        *sources, shares = self.resize.samples(self.x.type, 1)
        leftmost = _entry(memory, sources[0], start, "source_columns")
        places = [_entry(memory, table, start, "source_columns", self.lanes) - leftmost for table in sources]
        right = _entry(memory, shares, start, "column_shares", self.lanes)
        column = memory.b.index(leftmost, 0, self.x.type.shape[2] - 1)

        def blend(cell: Cell) -> Value:
            offsets = ((cell.position[-1] * self.sides + side) * self.pitch + column for side in range(self.sides))
            rows = [storage.load(planes, at, Encoding(planes.dtype), self.lanes, self.lanes) for at in offsets]
            corners = [_permuted(row, place) for place in places[: self.sides] for row in rows]
            if self.sides == 1:
                return corners[0]
            m = KernelMaths(memory, cell, self.heavy.type.shape)
            return m.value(self.resize.blend(m, self.x.dtype, [*corners], down, right))

        return blend


def _scratch(memory: Memory, dtype: str, offset: int, label: str) -> Value:
    base = memory.b.name("(char *)scratch", Kind("uint8"))
    return memory.b.declare("pointer", base, kind=Kind(dtype, 1, "global", True), n=offset, label=label)


def _permuted(x: Value, places: Value) -> Value:
    moved = x.builder.op("permute", as_bits(x), places)
    return as_float(moved) if x.dtype == "float32" else moved


def _entry(memory: Memory, table: Array, at: Index, label: str, lanes: int = 1) -> Value:
    table = table.astype(np.float32 if table.dtype.kind == "f" else np.int32)
    return storage.load(memory.data(table, label), at, Encoding(table.dtype.name), lanes, lanes)
