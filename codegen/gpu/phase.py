"""A phase: one stage's work in a work-group, dealt out to its threads as items."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dynfuse.codegen.bodies.maps import Sinks, finish_tile
from dynfuse.codegen.bodies.weighted import Sums
from dynfuse.codegen.gpu.buffers import LocalBuffer
from dynfuse.codegen.gpu.finishing import Finishing, finishing
from dynfuse.codegen.gpu.frame import Area, Frame
from dynfuse.codegen.gpu.gates import shortened
from dynfuse.codegen.gpu.hardware import Numbers
from dynfuse.codegen.gpu.memory import DeviceMemory
from dynfuse.codegen.gpu.team import Team, tile_at
from dynfuse.codegen.gpu.totals import Totals
from dynfuse.codegen.isa.table import Atom
from dynfuse.codegen.layout import Layout
from dynfuse.codegen.steering import Wishes
from dynfuse.codegen.storage import Encoding, operand_encoding
from dynfuse.codegen.tile import Cell, Sink, Source, Tile, Values, vectors
from dynfuse.ir.dag import Tensor
from dynfuse.ir.index import Index, Position, clamp, minimum, unravel
from dynfuse.ir.settings import VECTOR_SIZES
from dynfuse.ir.types import Shape, ceil_div, is_float
from dynfuse.ir.units import Stage, needs_scalars
from dynfuse.ir.window import Slide

Chunk = tuple[Index, int]  # the first channel, and how many


def up(a: Numbers, b: Numbers) -> Numbers:
    """a / b, rounded up. On arrays this is several times as fast as `//` or `%`."""
    return np.ceil(a / b)


def divides(b: Numbers, a: Numbers) -> Numbers:
    return up(a, b) * b == a


class Item(NamedTuple):
    """What a thread computes at once: pixels, and channels in vectors of `lanes`. `split` threads share its sums."""

    rows: Numbers
    columns: Numbers
    channels: Numbers
    lanes: Numbers
    split: Numbers = 1


class Work(NamedTuple):
    """What a warp does for one item each, up to the sums."""

    instructions: Numbers
    lines: Numbers  # of 128 bytes, that it loads
    waits: Numbers  # for global memory, one after another
    registers: Numbers
    products: Numbers = 0  # on tensor cores
    places: Numbers = 2  # addresses that it works out one by one
    repeats: Numbers = 0  # further lines, if threads that load the same words did not share them


class Spot(NamedTuple):
    """A pixel of an item. It exists if no margin is negative, and `near` is one that always does."""

    pixel: Position
    near: Position
    margins: tuple[Index, ...]


class Vector(NamedTuple):
    channel: Index
    count: int  # type: ignore[assignment]
    margins: tuple[Index, ...] = ()


class Job(NamedTuple):
    """An item with its place. `share` says which part of a split sum this thread takes."""

    spots: Sequence[Spot]
    vectors: Sequence[Vector]
    lanes: int
    share: Index = Index()
    loaded: Sequence[Spot] = ()  # the pixels whose input this thread loads, if they are not its own

    def tile(self, near: bool) -> Tile:
        pixels = (spot.near if near else spot.pixel for spot in self.spots)
        return [[Cell((*pixel, x.channel), self.lanes, x.count) for x in self.vectors] for pixel in pixels]


@dataclass
class Site:
    """Where a phase is being written. `span` is how many input channels it takes at a time."""

    memory: DeviceMemory
    team: Team
    area: Area
    item: Item
    source: Source
    sinks: Sinks
    span: int

    @property
    def fills_local(self) -> bool:
        return any(isinstance(sink, LocalBuffer) for _, sink in self.sinks)


@dataclass(eq=False)
class Phase(ABC):
    stage: Stage
    frame: Frame
    layout: Layout
    feed: Tensor | None
    reads_local: bool
    written: int  # bytes that go to global memory, for each result
    wishes: Wishes = field(default_factory=Wishes)
    atom: Atom | None = None
    inner: "Phase | None" = None  # maps that it computes as it loads its feed
    shortcuts: tuple[Tensor, ...] = ()  # operands that it finds in local memory
    block: Shape = ()  # of the pool that follows, if it is handed each item's total and not its pixels

    together = 1  # threads that work on one item
    plane_bytes = 64  # of a pixel in the local buffer that it reads best, or more if its loads are wider
    stored_bytes = 0  # of a pixel, if its threads store just that many at once
    unrolled_rounds = 1
    reads_totals = False

    @cached_property
    def signature(self) -> Hashable:
        """All that its costs depend on."""
        read = [(x.type.shape, self.layout.stride(x, -1)) for x in (self.feed, *self.stage.operands) if x]
        kept = self.operand, self.written, self.atom, self.wishes, self.block, len(self.shortcuts)
        return type(self), self.stage.shape, self.slides, self.groups, self.finishing, *read, *kept

    @cached_property
    def slides(self) -> tuple[Slide, Slide] | None:
        return self.stage.slides

    @property
    def heavy(self) -> Tensor:
        assert self.stage.heavy
        return self.stage.heavy

    @property
    def channels(self) -> int:
        return self.stage.shape[-1]

    @property
    def groups(self) -> int:
        return self.stage.tensors[0].groups

    @property
    def depth(self) -> int:
        return self.stage.tensors[0].depth

    @property
    def extent(self) -> Shape:
        return self.frame.extent(self.stage.shape)

    @cached_property
    def operand(self) -> Encoding:
        """How it wants its feed kept."""
        dtype = (self.feed or self.stage.tensors[0].inputs[0]).dtype
        if self.atom and self.atom.k > 1:
            return operand_encoding(self.atom, dtype)
        return Encoding(self.layout.float_storage if dtype == "float32" else dtype)

    @cached_property
    def image_operands(self) -> list[Tensor]:
        """What its maps read anew for each pixel."""
        return [x for x in self.stage.operands if x.type.shape == self.stage.shape and x not in self.shortcuts]

    @cached_property
    def pixel_operands(self) -> list[Tensor]:
        """Those of its operands that differ among a work-group's pixels."""
        images, is_by_image = self.stage.shape[0], self.frame.has_windows or self.frame.matrices > 1
        alike = (self.channels, images * self.channels if is_by_image else 0)
        return [x for x in self.stage.operands if x.type.size not in alike]

    @property
    def least_channels(self) -> int:
        """That it reads of a pixel, even if there are fewer."""
        return 1

    def global_lines(self, item: Item, width: Numbers, size: int) -> Numbers:
        """How many cache lines a warp touches, to load or store one vector each of elements of this `size`."""
        return np.maximum(item.lanes * size / 4, 32 * item.lanes / np.minimum(width, 32 * item.lanes))

    def takes_parts_of(self, span: Numbers) -> Numbers:
        """Whether it can add up its feed's channels this many at a time."""
        return False

    @cached_property
    def finishing(self) -> Finishing:
        return finishing(self.stage, self.layout, self.operand)

    @cached_property
    def options(self) -> Item:
        """Every item that it could use, as arrays."""
        items = self.items()
        wide = [item for item in items if item.lanes >= 4 and self.wishes.wide_loads]
        return Item(*np.array(wide or items, np.float32).T)

    @abstractmethod
    def items(self) -> list[Item]: ...

    @abstractmethod
    def work(self, item: Item, width: Numbers, span: Numbers) -> Work:
        """For `width` of its channels, from `span` of its feed's."""

    def item_counts(self, item: Item, size: Sequence[Numbers], width: Numbers) -> Sequence[Numbers]:
        """Along each axis that items are numbered on. The channels come last."""
        return up(math.prod(size), item.columns), self._channel_tiles(item, width)

    def _channel_tiles(self, item: Item, width: Numbers) -> Numbers:
        if self.groups == 1:
            return up(width, item.channels)
        outputs = self.channels // self.groups
        return width / outputs * up(outputs, item.channels)

    def is_even(self, item: Item, width: Numbers) -> Numbers:
        """Whether all items run the same code."""
        return divides(item.channels, width if self.groups == 1 else self.channels // self.groups)

    def can_start_at(self, item: Item, chunk: Numbers) -> Numbers:
        return divides(item.channels, chunk) | (self.groups > 1)

    def grain(self, item: Item, span: int) -> int:
        """How many of its feed's channels it loads at once."""
        return int(item.lanes)

    def fed_size(self, size: Sequence[Numbers]) -> Sequence[Numbers]:
        """Of the feed's area, for one of this size."""
        if not (self.frame.has_windows and self.slides):
            return size
        return size[0], *(slide.span(own) for slide, own in zip(self.slides, size[1:], strict=True))

    def fed_origin(self, origin: Position) -> Position:
        if not (self.frame.has_windows and self.slides):
            return origin
        return origin[0], *(slide.source(own) for slide, own in zip(self.slides, origin[1:], strict=True))

    def slack(self, item: Item, size: Sequence[Numbers]) -> Numbers:
        """How many pixels it may read past the end of the feed's area."""
        return 0

    def describe(self, item: Item) -> str:
        pixels = f"{item.rows}x{item.columns}" if item.rows > 1 else item.columns
        split = f", each sum split among {item.split}" if item.split > 1 else ""
        return f"{pixels} pixels x {item.channels} channels{split}" + (
            f", {self.atom.instruction}" if self.atom else ""
        )

    # Writing

    def emit(self, site: Site, chunk: Chunk) -> None:
        if site.item.split > 1:
            job, busy = self.resident_job(site, chunk)
            sums = self.start(site, job)
            for _ in site.team.b.provided(busy):
                self.accumulate(site, job, sums, None)
            each = self._count(site, chunk) * self.together
            totals = [total for row in sums for total in row]
            site.team.gathered(
                self.combination, totals, site.team.thread, each, site.item.split, each - 1 - site.team.thread
            )
            for _ in site.team.b.provided(each - 1 - site.team.thread):
                self.finish(site, job, sums)
            return
        for number in site.team.share(self._count(site, chunk), self.together, self.unrolled_rounds):
            for job in self._jobs(site, chunk, number):
                self.accumulate(site, job, sums := self.start(site, job), None)
                self.finish(site, job, sums)

    def _count(self, site: Site, chunk: Chunk) -> int:
        return math.prod(self._counts(site, chunk))

    def _counts(self, site: Site, chunk: Chunk) -> list[int]:
        return [int(count) for count in self.item_counts(site.item, site.area.size, chunk[1])]

    def resident_job(self, site: Site, chunk: Chunk) -> tuple[Job, Index]:
        """This thread's only job, whose sums outlive a barrier, and a margin that is negative if it has none."""
        count, worker = self._count(site, chunk), site.team.thread // self.together
        (job,) = self._jobs(site, chunk, worker % count)
        share = site.team.b.let("share", minimum(worker // count, site.item.split - 1))
        return job._replace(share=share), count * site.item.split - 1 - worker

    def _jobs(self, site: Site, chunk: Chunk, number: Index) -> Iterator[Job]:
        """One, or two under conditions if the channels end in a partial item."""
        b, item = site.team.b, site.item
        counts = self._counts(site, chunk)
        *place, tile = (b.let("item", at) for at in self._places(number, counts))
        spots = self._spots(site, place, counts)
        run = chunk[1] if self.groups == 1 else self.channels // self.groups
        group, tile = unravel(tile, (chunk[1] // run, ceil_div(run, item.channels)))
        for start, count in tile_at(b, tile, run, item.channels):
            first = chunk[0] + b.let("group", group) * run + start
            yield Job(spots, [Vector(*x) for x in vectors(first, count, item.lanes)], item.lanes)

    def _places(self, number: Index, counts: Sequence[int]) -> Position:
        return unravel(number, counts)

    def _spots(self, site: Site, place: Sequence[Index], counts: Sequence[int]) -> list[Spot]:
        """Neighbouring threads take neighbouring pixels."""
        return [self._numbered_spot(site.area, place[0] + n * counts[0]) for n in range(site.item.columns)]

    def _numbered_spot(self, area: Area, number: Index) -> Spot:
        last = area.pixels - 1
        return self._spot(area, unravel(minimum(number, last), area.size), last - number)

    def _spot(self, area: Area, within: Position, *margins: Index) -> Spot:
        spot = [(first + at, size) for first, at, size in zip(area.origin, within, self.extent, strict=True)]
        pixel, near = tuple(at for at, _ in spot), tuple(clamp(at, 0, size - 1) for at, size in spot)
        margins += tuple(margin for at, size in spot for margin in (at, size - 1 - at))
        return Spot(self.frame.pixel(self.stage.shape, pixel), self.frame.pixel(self.stage.shape, near), margins)

    combination = "sum"  # of a split item's parts

    def start(self, site: Site, job: Job) -> Sums:
        return []

    def accumulate(self, site: Site, job: Job, sums: Sums, part: Chunk | None) -> None:  # noqa: B027
        """Over all of the feed's channels, or this `part`."""

    @abstractmethod
    def results(self, site: Site, job: Job, sums: Sums) -> Values | None: ...

    def finish(self, site: Site, job: Job, sums: Sums) -> None:
        """Maps read their operands at pixels that exist, so that only the stores need conditions."""
        sinks: Sinks = [(tensor, Guarded(site.team, sink, job)) for tensor, sink in site.sinks]
        finish_tile(site.memory, self.stage, job.tile(near=True), self.results(site, job, sums), sinks)

    def _lanes_of(self, count: int) -> int:
        """Of the vectors that hold this many elements."""
        return 1 if needs_scalars(self.stage.tensors) else count if count in VECTOR_SIZES else math.gcd(count, 4)

    def _lane_options(self, channels: int) -> list[int]:
        """Widths of at most 16 bytes, that leave no partial vector unless there is only one."""
        if needs_scalars(self.stage.tensors):
            return [1]
        widest = 8 if is_float(self.stage.tensors[0].dtype) or self.atom else 16
        even = [lanes for lanes in (1, 2, 4, 8, 16) if channels % lanes == 0 and lanes <= widest]
        return [*even[-3:], *(lanes for lanes in (4, 8) if lanes // 2 < channels < lanes)]


@dataclass(frozen=True)
class Guarded:
    """Passes on the cells of a job that exist."""

    team: Team
    sink: Sink
    job: Job

    def store(self, tile: Tile, values: Values) -> None:
        b = self.team.b
        tile, values = self.job.tile(near=False), [[shortened(value) for value in row] for row in values]
        if isinstance(self.sink, Totals):
            for _ in b.provided(*self.job.spots[0].margins):
                self.sink.store(tile, values)
            return
        for spot, cells, row in zip(self.job.spots, tile, values, strict=True):
            if isinstance(self.sink, LocalBuffer):
                self.sink.prepare(cells, row)
            for _ in b.provided(*spot.margins):
                for vector, cell, value in zip(self.job.vectors, cells, row, strict=True):
                    for _ in b.provided(*vector.margins):
                        self.sink.store([[cell]], [[value]])
