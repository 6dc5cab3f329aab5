"""Steps: a stage with its register tile, its cost, and its loops over some rows and channels."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar

from dynfuse.codegen.bodies import stencils
from dynfuse.codegen.bodies.depthwise import DepthwiseBody, vectors_with_outliers, weight_planes, words_for
from dynfuse.codegen.bodies.maps import Sinks, finish_tile
from dynfuse.codegen.bodies.reductions import Row, finish_row
from dynfuse.codegen.cpu.frame import Frame
from dynfuse.codegen.cpu.rings import LaneRing, PlanarRing, Ring, TotalsRing
from dynfuse.codegen.isa.table import Atom, InstructionSet
from dynfuse.codegen.memory import Memory, Stored
from dynfuse.codegen.steering import Wishes
from dynfuse.codegen.storage import CACHE_LINE
from dynfuse.codegen.tile import Cell, Source, Tile, Values, pixel_tile, vectors
from dynfuse.ir.dag import Tensor
from dynfuse.ir.index import Index, Position, minimum
from dynfuse.ir.machine import Cpu
from dynfuse.ir.types import ceil_div, item_size, round_up
from dynfuse.ir.units import Stage

VARIANT_PENALTY = 1.015  # for each further copy of a tile's code: it takes cache, and time to compile
OPERATIONS_PER_MAP = 5
MOST_PREFETCHING_PIXELS, LEAST_PREFETCHED_TAPS = 256, 2048  # of an image, and bytes of its depthwise weights
FEWEST_SUMS = 6  # in a stencil's tile, to keep the multipliers busy
LONGEST_PERIOD = 7  # vectors
PACKED_VECTORS = 4  # that are narrowed to bytes together

Range = tuple[Index, Index]
Chunk = tuple[Index, int]  # the first channel, and how many


@dataclass
class Band:
    """The rows of one image that a step is to make now, and where they go."""

    memory: Memory
    image: Index
    rows: Range
    sinks: Sinks
    before_tile: Callable[[], None] = lambda: None


@dataclass(eq=False)
class Step(ABC):
    stage: Stage
    frame: Frame
    isa: InstructionSet
    cpu: Cpu
    lanes: int
    wishes: Wishes = field(default_factory=Wishes)
    atom: Atom | None = None
    feed: Tensor | None = None
    ring: Ring | None = None  # where the feed is, unless it is in memory
    pixels: int = 1
    vectors: int = 1
    rows_at_once: int = 1

    row_multiple: ClassVar[int] = 1  # it makes rows in aligned groups of this many

    @property
    def width(self) -> int:
        return self.frame.extent(self.stage.shape)[1]

    @property
    def channels(self) -> int:
        return self.stage.shape[-1]

    @property
    def heavy(self) -> Tensor:
        assert self.stage.heavy
        return self.stage.heavy

    @property
    def buffers(self) -> list[Ring]:
        """Its parts of the scratch."""
        return [self.ring] if self.ring else []

    @property
    def weight_bytes(self) -> int:
        return self.heavy.inputs[1].type.size * item_size(self.atom.w) if self.atom else 0

    @property
    def chunk(self) -> int:
        """The channels that it makes at a time, when it leads a run of channelwise steps."""
        return min(self.channels, 4 * self.lanes)

    @property
    def blocks(self) -> int:
        return ceil_div(self.channels, self.chunk)

    def chunks(self, memory: Memory, part: Range | None) -> Iterator[Chunk]:
        return memory.b.tiles("chunk", self.channels, self.chunk, part)

    @abstractmethod
    def choose_tile(self, multiple: int) -> None:
        """Tiles must start at a `multiple` of pixels."""

    def size_for(self, rows: int) -> None:
        """The most that one pass asks of it."""
        self.rows_at_once = rows
        if self.ring:
            self.ring.depth = min(self.ring.rows.span(rows), self.ring.rows.input)

    @abstractmethod
    def _cycles_per_vector(self) -> float: ...

    @functools.cached_property
    def cycles_per_row(self) -> float:
        maps = (1 + OPERATIONS_PER_MAP * len(self.stage.maps)) / self.isa.operations_per_cycle
        return self.width * ceil_div(self.channels, self.lanes) * (self._cycles_per_vector() + maps)

    def begin(self, band: Band) -> None:  # noqa: B027
        """What it does once in a pass, before its chunks."""

    def expect(self, memory: Memory, chunk: Chunk) -> None:  # noqa: B027
        """What it does before the step that leads it makes this chunk."""

    @abstractmethod
    def emit(self, band: Band, chunk: Chunk) -> None: ...

    def describe(self) -> str:
        instruction = f", {self.atom.instruction}" if self.atom else ""
        return f"{self.pixels} pixels x {self.vectors * self.lanes} channels{instruction}"

    def source(self, memory: Memory) -> Source:
        assert self.feed
        return self.ring or Stored(memory, self.feed)

    def _rows(self, band: Band) -> Iterator[tuple[Index, int]]:
        """Each row and its length."""
        b, (first, end) = band.memory.b, band.rows
        whole, rest = divmod(self.frame.pixels(self.stage.shape), self.width)
        for y in b.loop("y", first, minimum(end, whole), unroll=1):
            yield y, self.width
        for _ in b.provided(end - whole - 1, whole - first) if rest else ():
            yield Index(whole), rest

    def _pixels(self, band: Band) -> Iterator[list[Position]]:
        return (pixels for _, _, pixels in self._tiles_of_rows(band))

    def _tiles_of_rows(self, band: Band) -> Iterator[tuple[Index, Index, list[Position]]]:
        """Each tile's row, first column and pixels."""
        for y, length in self._rows(band):
            for x, count in band.memory.b.tiles("x", length, self.pixels):
                band.before_tile()
                yield y, x, [self.frame.pixel(self.stage.shape, band.image, y, x + p) for p in range(count)]

    def _finish(self, band: Band, tile: Tile, results: Values) -> None:
        """A few vectors at a time, so that each is stored before the next needs registers."""
        across = next((sink.pixel_multiple for _, sink in band.sinks if isinstance(sink, Ring)), 1)
        along = min(len(tile[0]), PACKED_VECTORS // across)
        across = PACKED_VECTORS // math.gcd(PACKED_VECTORS, along) if len(tile[0]) % along == 0 else PACKED_VECTORS
        for v in range(0, len(tile[0]), along):
            for p in range(0, len(tile), across):
                cells = [row[v : v + along] for row in tile[p : p + across]]
                values = [row[v : v + along] for row in results[p : p + across]]
                finish_tile(band.memory, self.stage, cells, values, band.sinks)

    def _allowed_pixels(self, most: int, multiple: int) -> list[int]:
        if self.wishes.pixels:
            return [min(self.wishes.pixels, self.width)]
        if isinstance(self.ring, PlanarRing) and self.ring.channels <= self.ring.k:
            most = min(most, self.isa.registers // 4)  # its taps are unrolled, and x waits in registers for the next
        fitting = [m for m in range(1, min(most, self.width) + 1) if m % multiple == 0 or m == self.width]
        return fitting or [min(multiple, self.width)]

    @property
    def _wished_vectors(self) -> int | None:
        return self.wishes.channels and ceil_div(min(self.wishes.channels, self.channels), self.lanes)


def split(total: int, size: int) -> list[tuple[int, int]]:
    """(how many, size) of the whole tiles and of the partial one."""
    return [(count, part) for count, part in ((total // size, size), (1, total % size)) if count and part]


class StencilStep(Step):
    """A depthwise convolution, a pool or a resize."""

    def choose_tile(self, multiple: int) -> None:
        stride = self.stage.slides[1].stride if self.stage.slides else 1
        if self.atom:
            multiple = math.lcm(multiple, self.atom.k // math.gcd(self.atom.k, stride))
        most = self.isa.registers * 7 // 16 if self.atom else 4
        if not self.atom and self.stage.slides and not self.ring and self.channels >= 4 * self.lanes:
            most = 2  # and four vectors, since each vector's pass over an image in memory fetches it again

        def cycles(m: int) -> float:
            parts = split(self.width, m)
            return sum(count * (max(size, FEWEST_SUMS) + 1) for count, size in parts) * VARIANT_PENALTY ** len(parts)

        self.pixels = min(self._allowed_pixels(most, multiple), key=cycles)
        self.vectors = self._wished_vectors or (1 if self.pixels >= 4 else min(4, ceil_div(self.channels, self.lanes)))

    @property
    def chunk(self) -> int:
        return max(super().chunk, self.vectors * self.lanes)

    def _cycles_per_vector(self) -> float:
        if not self.stage.slides:
            return 20 / self.isa.operations_per_cycle
        rows, columns = self.stage.slides
        if not self.atom:
            return rows.size * columns.size / (3 if isinstance(self.ring, TotalsRing) else 2)
        planes = 1.0
        if self.atom.k > 1:
            planes += vectors_with_outliers(weight_planes(self.heavy, self.atom), self.lanes).mean()
        words = len(words_for(columns, 0, self.atom.k)) if self.atom.k > 1 else columns.size
        return rows.size * words * planes * self.atom.issue_slots / self.isa.multiplies_per_cycle * 1.2

    def expect(self, memory: Memory, chunk: Chunk) -> None:
        """Each tap's weights are a cache line of their own, and a small image has too little work to hide the wait."""
        is_small = math.prod(self.stage.shape[1:-1]) <= MOST_PREFETCHING_PIXELS
        if self.atom and is_small and self.weight_bytes >= LEAST_PREFETCHED_TAPS:
            body = DepthwiseBody(memory, self.heavy, self.atom)
            for start, count in memory.b.tiles("vector", chunk[1], CACHE_LINE // 4):
                body.prefetch(pixel_tile([()], chunk[0] + start, count, self.lanes)[0][0], self.pixels)

    def emit(self, band: Band, chunk: Chunk) -> None:
        memory, source = band.memory, self.source(band.memory)
        body = self.atom and DepthwiseBody(memory, self.heavy, self.atom)
        for start, count in memory.b.tiles("vector", chunk[1], self.vectors * self.lanes):
            if body:
                body.prepare(pixel_tile([()] * self.pixels, chunk[0] + start, count, self.lanes))
            for pixels in self._pixels(band):
                tile = pixel_tile(pixels, chunk[0] + start, count, self.lanes)
                if body:
                    body.accumulate(tile, sums := body.start(tile), source)
                    results = body.finish(tile, sums)
                elif self.stage.slides:
                    results = stencils.pool(memory, self.heavy, tile, source, isinstance(self.ring, TotalsRing))
                else:
                    results = stencils.resize(memory, self.heavy, tile, source)
                self._finish(band, tile, results)


@dataclass(eq=False)
class MapStep(Step):
    """Maps at the head of a unit, or just a copy. It fills the ring `filled`, which decides which way its lanes lie."""

    filled: Ring | None = None
    across_pixels: bool = False  # a row's pixels and channels are taken as one run
    by_lines: bool = False  # a chunk is one cache line of each pixel, so that its ring stays in L1

    @property
    def chunk(self) -> int:
        if not isinstance(self.filled, LaneRing):
            return self.channels
        line = round_up(CACHE_LINE // item_size(self.filled.type.dtype), self.lanes)
        return min(super().chunk, line) if self.by_lines else super().chunk

    def choose_tile(self, multiple: int) -> None:
        self.vectors = min(4, ceil_div(self.chunk, self.lanes))
        self.pixels = min(self.width, max(multiple, 4 // self.vectors // multiple * multiple))

    def _cycles_per_vector(self) -> float:
        return 0

    @functools.cached_property
    def cycles_per_row(self) -> float:
        dense = self.across_pixels or isinstance(self.filled, PlanarRing)
        return super().cycles_per_row * (
            self.channels / (ceil_div(self.channels, self.lanes) * self.lanes) if dense else 1
        )

    @property
    def period(self) -> int:
        """The vectors of a row after which the same channels are in the same lanes again."""
        return self.channels // math.gcd(self.channels, self.lanes)

    @property
    def _run(self) -> int:
        """Where it can, a whole number of periods, so that constants for each channel are the same in every tile."""
        return self.lanes * (round_up(4, self.period) if self.period <= LONGEST_PERIOD else 4)

    def describe(self) -> str:
        if isinstance(self.filled, PlanarRing):
            return f"{self.lanes} pixels of each plane"
        return f"{self._run} elements of a row" if self.across_pixels else super().describe()

    def emit(self, band: Band, chunk: Chunk) -> None:
        for tile in self._tiles(band, chunk):
            finish_tile(band.memory, self.stage, tile, None, band.sinks)

    def _tiles(self, band: Band, chunk: Chunk) -> Iterator[Tile]:
        b, lanes = band.memory.b, self.lanes

        def cell(y: Index, x: Index, channel: Index, count: int) -> Cell:
            return Cell((*self.frame.pixel(self.stage.shape, band.image, y, x), channel), lanes, count)

        if isinstance(self.filled, PlanarRing):
            for y, length in self._rows(band):
                for first, planes in b.tiles("plane", self.channels, self.filled.k):
                    for start, size in b.tiles("x", length, lanes):
                        spans = vectors(start, size, lanes)
                        yield [[cell(y, x, first + plane, count) for x, count in spans] for plane in range(planes)]
        elif self.across_pixels:
            for y, length in self._rows(band):
                for start, size in b.tiles("element", length * self.channels, self._run):
                    spans = vectors(start, size, lanes)
                    yield [[cell(y, at // self.channels, at % self.channels, count) for at, count in spans]]
        else:
            for pixels in self._pixels(band):
                for start, count in b.tiles("vector", chunk[1], self.vectors * lanes):
                    yield pixel_tile(pixels, chunk[0] + start, count, lanes)


class ReductionStep(Step):
    """A reduction over each pixel's channels."""

    @property
    def chunk(self) -> int:
        return self.channels

    def choose_tile(self, multiple: int) -> None:
        pass

    def _cycles_per_vector(self) -> float:
        read, made = (ceil_div(x.type.shape[-1], self.lanes) for x in (self.heavy.inputs[0], self.heavy))
        return (8 * read + 16) / made

    def emit(self, band: Band, chunk: Chunk) -> None:
        for (pixel,) in self._pixels(band):
            row = Row(band.memory, self.heavy, self.source(band.memory), Cell((*pixel, Index()), 1, 1), self.lanes)
            finish_row(row, self.stage, band.sinks)
