"""Phases that keep channels apart: maps, depthwise convolutions, pools and resizing."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product

import numpy as np

from dynfuse.codegen.bodies import stencils
from dynfuse.codegen.bodies.depthwise import DepthwiseBody, words_for
from dynfuse.codegen.bodies.weighted import Sums
from dynfuse.codegen.gpu.hardware import Numbers
from dynfuse.codegen.gpu.phase import Chunk, Item, Job, Phase, Site, Spot, Work, up
from dynfuse.codegen.isa.table import Atom
from dynfuse.codegen.memory import Memory
from dynfuse.codegen.storage import assembled
from dynfuse.codegen.tile import Cell, Source, Values, first_lane
from dynfuse.codegen.values import Value, combine, splat, where
from dynfuse.ir.components.stencils import Pool
from dynfuse.ir.dag import Tensor
from dynfuse.ir.index import Index, Position, minimum, unravel
from dynfuse.ir.types import ceil_div, working_dtype
from dynfuse.ir.window import Slide

MOST_UNROLLED = 49  # taps
MOST_SUMS = 64  # of a thread
TYPICAL_ITEM = 12  # pixels


class MapPhase(Phase):
    """Maps at the head of a unit, or just a copy."""

    unrolled_rounds = 4

    @cached_property
    def _is_planar(self) -> bool:
        return any(self.layout.stride(x, -1) not in (1, None) for x in self.image_operands)

    def items(self) -> list[Item]:
        return [Item(1, m, lanes, lanes) for m in (1, 2, 4) for lanes in self._lane_options(self.channels)[-1:]]

    def _places(self, number: Index, counts: Sequence[int]) -> Position:
        return unravel(number, counts[::-1])[::-1] if self._is_planar else unravel(number, counts)

    def work(self, item: Item, width: Numbers, span: Numbers) -> Work:
        values, operands = item.columns * item.channels, len(self.stage.operands)
        loads = values if self._is_planar else item.columns
        lines = values if self._is_planar else item.columns * self.global_lines(item, width, self.operand.size)
        return Work(2 * loads, lines * operands, 0, values * operands, places=item.columns * (1 + operands))

    def results(self, site: Site, job: Job, sums: Sums) -> None:
        return None


class StencilPhase(Phase):
    """Its items are rectangles."""

    @property
    def _slides(self) -> tuple[Slide, Slide]:
        assert self.slides
        return self.slides

    def _blocks(self, size: Sequence[Numbers]) -> Sequence[Numbers]:
        """The rows and columns of the parts of an area that no item may cross."""
        return self.block or size[1:]

    def item_counts(self, item: Item, size: Sequence[Numbers], width: Numbers) -> Sequence[Numbers]:
        axes = zip(size[1:], self._blocks(size), item[:2], strict=True)
        return size[0], *(own / block * up(block, each) for own, block, each in axes), up(width, item.channels)

    def _spots(self, site: Site, place: Sequence[Index], counts: Sequence[int]) -> list[Spot]:
        b, (image, *numbers), axes = site.team.b, place, []
        for number, block, each in zip(numbers, self._blocks(site.area.size), site.item[:2], strict=True):
            parts = ceil_div(block, each)
            first, within = b.let("block", number // parts) * block, b.let("item", number % parts) * each
            axes.append([(first + within + n, block - 1 - within - n) for n in range(each)])
        return [self._spot(site.area, (image, y, x), below, beside) for (y, below), (x, beside) in product(*axes)]

    def slack(self, item: Item, size: Sequence[Numbers]) -> Numbers:
        rows, columns = self._slides
        spare = [up(own, each) * each - own for own, each in zip(self._blocks(size), item[:2], strict=True)]
        return spare[0] * rows.stride * columns.span(size[2]) + spare[1] * columns.stride

    def _loading(self, item: Item, pixels: Numbers, width: Numbers, stride: int = 1) -> Work:
        """A narrow buffer has two pixels across the banks, so items that are an even number apart collide."""
        words = item.channels * self.operand.size / 4
        collides = self.reads_local & (width * self.operand.size < 128) & (item.columns * stride % 2 == 0)
        each = np.ceil(words / 4) + item.channels * (self.operand.size < 4) + 2 * (not self.reads_local)
        waits = 1 + (not self.reads_local) * pixels * words / 48
        lines = np.maximum(words, 1) * (1 + collides)
        if not self.reads_local:
            lines = self.global_lines(item, width, self.operand.size) * item.channels / item.lanes
        return Work(pixels * each, pixels * lines, waits, 3 * item.channels)


class _Unrolled(DepthwiseBody):
    @property
    def is_unrolled(self) -> bool:
        """So that an item's rows share their loads."""
        return self.rows.size * self.columns.size <= MOST_UNROLLED


class _Dotted(_Unrolled):
    """Bytes lie by channel, and are turned in registers into words of four neighbouring pixels."""

    def __init__(self, memory: Memory, tensor: Tensor, atom: Atom, pixels: int) -> None:
        super().__init__(memory, tensor, atom)
        self.before, self.last = self.columns.before, self.columns.span(pixels) - 1
        self.columns = replace(self.columns, before=0)  # so that the first word starts with the first tap

    def _word(self, source: Source, first: Cell, tap_y: Index, start: int) -> Value:
        n, y, x, channel = first.position

        def picked(a: Value, b: Value, places: int) -> Value:
            return self.b.op("pick_bytes", a, b, n=places)

        def pair(column: int) -> list[Value]:
            """Two channels of both pixels in each word. Past the last tap any pixel will do."""
            columns = (x * self.columns.stride + min(column + side, self.last) - self.before for side in (0, 1))
            words = [
                source.words(Cell((n, self.rows.source(y, tap_y), at, first_lane(channel)), 1, 1)) for at in columns
            ]
            return [picked(words[0], words[1], places) for places in (0x5140, 0x7362)]

        halves = zip(pair(start), pair(start + 2), strict=True)
        return assembled([picked(*half, places) for half in halves for places in (0x5410, 0x7632)], 4)


class DepthwisePhase(StencilPhase):
    atom: Atom

    def items(self) -> list[Item]:
        (rows, columns), wished = self._slides, self.wishes
        widths = [wished.channels] if wished.channels else [4] if self.atom.k > 1 else self._lane_options(self.channels)
        if wished.pixels:
            return [Item(1, wished.pixels, n, self._lanes_of(n)) for n in widths]
        most = min(MOST_SUMS, 2000 // (rows.size * columns.size))
        shapes = [
            (y, x) for y in (1, 2, 4, 7) for x in (1, 2, 3, 4, 5, 7, 8) if y <= rows.output and x <= columns.output
        ]
        return [Item(y, x, n, self._lanes_of(n)) for y, x in shapes for n in widths if y * x * n <= most or y * x == 1]

    def work(self, item: Item, width: Numbers, span: Numbers) -> Work:
        (rows, columns), n = self._slides, item.channels
        down, across = (np.minimum(s.span(m), m * s.size) for s, m in ((rows, item.rows), (columns, item.columns)))
        taps, sums = rows.size * columns.size, item.rows * item.columns * n
        loading = self._loading(item, down * across, width, columns.stride)
        if self.atom.k > 1:
            taps = rows.size * len(words_for(replace(columns, before=0), 0, self.atom.k))
        weight_loads = taps * np.ceil(n / 4) * (1 + (self.atom.k > 1))
        weight_lines = taps * np.maximum(1, n * np.minimum(width / n, 32) / 32)
        return Work(
            loading.instructions + sums * taps * (2 if self.atom.sums == "int32" else 1) + weight_loads,
            loading.lines + weight_lines,
            loading.waits,
            sums + np.minimum(item.rows, rows.size) * columns.size * n + across * n / 2,
            repeats=(taps + 1) * n - weight_lines,
        )

    def _body(self, site: Site) -> DepthwiseBody:
        if self.atom.k > 1:
            return _Dotted(site.memory, self.heavy, self.atom, site.item.columns)
        site.memory.filters_in_image = dict(self.wishes.images).get("weights", False)
        return _Unrolled(site.memory, self.heavy, self.atom)

    def start(self, site: Site, job: Job) -> Sums:
        return self._body(site).start(job.tile(near=True))

    def accumulate(self, site: Site, job: Job, sums: Sums, part: Chunk | None) -> None:
        body, tile, columns = self._body(site), job.tile(near=False), site.item.columns
        for first in range(0, len(tile), columns):
            body.accumulate(tile[first : first + columns], sums[first : first + columns], site.source)

    def results(self, site: Site, job: Job, sums: Sums) -> Values:
        return self._body(site).finish(job.tile(near=True), sums)


class PoolPhase(StencilPhase):
    """A large window may be split: each thread then takes every `split`th tap."""

    @property
    def _taps(self) -> int:
        return self._slides[0].size * self._slides[1].size

    @property
    def pooling(self) -> tuple[float, str]:
        assert isinstance(self.heavy.component, Pool)
        return stencils.pooling(self.heavy.component, self.heavy.inputs[0].dtype)

    @property
    def combination(self) -> str:  # type: ignore[override]
        return self.pooling[1]

    def items(self) -> list[Item]:
        splits = [split for split in (1, 2, 4, 7, 8, 16, 32, 64, 128) if split == 1 or 4 * split <= self._taps]
        return [Item(1, 1, n, n, split) for n in self._lane_options(self.channels) for split in splits]

    def work(self, item: Item, width: Numbers, span: Numbers) -> Work:
        taps = np.ceil(self._taps / item.split)
        loading = self._loading(item, taps, width)
        waits, each = 0 if self.reads_local else np.ceil(taps / 8), item.channels + np.where(item.split > 1, 5, 1)
        return loading._replace(instructions=loading.instructions + taps * each, waits=waits)

    def start(self, site: Site, job: Job) -> Sums:
        if site.item.split == 1:
            return []
        b = site.team.b
        empty = b.literal(self.pooling[0], working_dtype(self.heavy.inputs[0].dtype))
        return [[b.variable(splat(empty, job.lanes), "pooled")]]

    def accumulate(self, site: Site, job: Job, sums: Sums, part: Chunk | None) -> None:
        if not sums:
            return
        b, (rows, columns), ((cell,),), ((total,),) = site.team.b, self._slides, job.tile(near=True), sums
        n, y, x, channel = cell.position
        for turn in b.loop("turn", 0, ceil_div(self._taps, site.item.split), unroll=8):
            tap = turn * site.item.split + job.share
            down, across = unravel(minimum(tap, self._taps - 1), (rows.size, columns.size))
            value = site.source.load(cell.at(n, rows.source(y, down), columns.source(x, across), channel))
            is_real = b.all_hold(self._taps - 1 - tap)
            value = value if is_real is None else where(is_real, value, total.inputs[0])
            b.assign(total, combine(self.combination, total, value))

    def results(self, site: Site, job: Job, sums: Sums) -> Values:
        tile = job.tile(near=True)
        if sums:
            return [[stencils.pooled(site.memory, self.heavy, tile[0][0], sums[0][0])]]
        return stencils.pool(site.memory, self.heavy, tile, site.source)


class TotalsPhase(PoolPhase):
    """A pool whose producer has done most of its work."""

    reads_totals = True

    def items(self) -> list[Item]:
        return [item for item in super().items() if item.split == 1]

    def work(self, item: Item, width: Numbers, span: Numbers) -> Work:
        parts = np.ceil(self._taps / TYPICAL_ITEM)
        return Work(parts * (1 + item.channels), parts * item.channels, 0, 2 * item.channels)

    def results(self, site: Site, job: Job, sums: Sums) -> Values:
        ((cell,),) = job.tile(near=True)
        return [[stencils.pooled(site.memory, self.heavy, cell, site.source.load(cell))]]


class ResizePhase(StencilPhase):
    def items(self) -> list[Item]:
        return [Item(1, 1, n, n) for n in self._lane_options(self.channels)]

    def work(self, item: Item, width: Numbers, span: Numbers) -> Work:
        loading = self._loading(item, 4, width)
        return loading._replace(instructions=loading.instructions + 11 * item.channels + 20, waits=2)

    def results(self, site: Site, job: Job, sums: Sums) -> Values:
        return stencils.resize(site.memory, self.heavy, job.tile(near=True), site.source)
