"""Steps: a stage with its register tile, its cost, and its loops over some rows and channels."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

from dynfuse.codegen.bodies import stencils
from dynfuse.codegen.bodies.contraction import ContractionBody, weight_excess
from dynfuse.codegen.bodies.depthwise import DepthwiseBody, weight_planes, words_for
from dynfuse.codegen.bodies.maps import Sinks, finish_tile
from dynfuse.codegen.bodies.reductions import Row, reduce_row
from dynfuse.codegen.cpu.frame import Frame
from dynfuse.codegen.cpu.rings import LaneRing, PixelRing, PlanarRing, Ring
from dynfuse.codegen.isa.table import Atom, InstructionSet
from dynfuse.codegen.memory import Memory, Stored
from dynfuse.codegen.steering import Wishes
from dynfuse.codegen.tile import Cell, Source, Tile, pixel_tile, vectors
from dynfuse.ir.dag import Tensor
from dynfuse.ir.index import Index, Position, minimum
from dynfuse.ir.types import ceil_div, item_size
from dynfuse.ir.units import Stage

MULTIPLY_LATENCY = 4  # cycles
TILE_OVERHEAD = 12  # cycles, for a loop's mispredicted end and the pipeline's refill
VARIANT_PENALTY = 1.015  # for each further copy of a tile's code: it takes cache, and time to compile
OPERATIONS_PER_MAP = 5

Range = tuple[Index, Index]
Chunk = tuple[Index, int]  # the first channel, and how many


@dataclass
class Band:
    """The rows of one image that a step is to make now, and where they go."""

    memory: Memory
    image: Index
    rows: Range
    sinks: Sinks


@dataclass(eq=False)
class Step(ABC):
    stage: Stage
    frame: Frame
    isa: InstructionSet
    lanes: int
    wishes: Wishes = field(default_factory=Wishes)
    atom: Atom | None = None
    feed: Tensor | None = None
    ring: Ring | None = None  # where the feed is, unless it is in memory
    pixels: int = 1
    vectors: int = 1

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

    @abstractmethod
    def _cycles_per_vector(self) -> float: ...

    @functools.cached_property
    def cycles_per_row(self) -> float:
        maps = (1 + OPERATIONS_PER_MAP * len(self.stage.maps)) / self.isa.operations_per_cycle
        return self.width * ceil_div(self.channels, self.lanes) * (self._cycles_per_vector() + maps)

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
        """Each tile's pixels."""
        for y, length in self._rows(band):
            for x, count in band.memory.b.tiles("x", length, self.pixels):
                yield [self.frame.pixel(self.stage.shape, band.image, y, x + p) for p in range(count)]

    def _allowed_pixels(self, most: int, multiple: int) -> list[int]:
        if self.wishes.pixels:
            return [min(self.wishes.pixels, self.width)]
        fitting = [m for m in range(1, min(most, self.width) + 1) if m % multiple == 0 or m == self.width]
        return fitting or [min(multiple, self.width)]

    @property
    def _wished_vectors(self) -> int | None:
        return self.wishes.channels and ceil_div(min(self.wishes.channels, self.channels), self.lanes)


def _split(total: int, size: int) -> list[tuple[int, int]]:
    """(how many, size) of the whole tiles and of the partial one."""
    return [(count, part) for count, part in ((total // size, size), (1, total % size)) if count and part]


class ContractionStep(Step):
    atom: Atom

    @property
    def _groups(self) -> int:
        return getattr(self.heavy.component, "groups", 1)

    @property
    def _words(self) -> int:
        return (
            1
            if isinstance(self.ring, PlanarRing) or self.lanes == 1 or self.atom.op == "mul_add"
            else self.isa.words_per_load
        )

    @property
    def _whole_rows(self) -> bool:
        return isinstance(self.ring, PixelRing) and self.ring.whole_rows

    @property
    def chunk(self) -> int:
        return self.vectors * self.lanes

    @property
    def blocks(self) -> int:
        return self._groups if self._groups > 1 else super().blocks

    def chunks(self, memory: Memory, part: Range | None) -> Iterator[Chunk]:
        if self._groups == 1:
            yield from super().chunks(memory, part)
            return
        outputs = self.channels // self._groups
        for group in memory.b.loop("group", *(part or (0, self._groups))):
            for start, count in memory.b.tiles("chunk", outputs, self.chunk):
                yield group * outputs + start, count

    def choose_tile(self, multiple: int) -> None:
        assert self.stage.slides
        rows, columns = self.stage.slides
        depth = self.heavy.inputs[0].type.shape[-1] // self._groups
        runs, length = (rows.size, depth * columns.size) if self._whole_rows else (rows.size * columns.size, depth)
        needed = ceil_div(self.channels // self._groups, self.lanes)
        cycles, self.pixels, self.vectors = _best_tile(
            self.isa,
            self.atom,
            self._words,
            int(weight_excess(self.heavy, self.atom) is not None),
            (self.width, needed, runs * ceil_div(length, self.atom.k)),
            tuple(self._allowed_pixels(14, multiple)),
            (min(self._wished_vectors, needed),) if self._wished_vectors else tuple(range(1, min(needed, 8) + 1)),
        )
        self._cycles = cycles * self._groups / (self.width * ceil_div(self.channels, self.lanes))

    def _cycles_per_vector(self) -> float:
        return self._cycles

    def emit(self, band: Band, chunk: Chunk) -> None:
        body = ContractionBody(
            band.memory, self.heavy, self.atom, self.lanes, self.chunk, self._words, self._whole_rows
        )
        unroll = ceil_div(self.wishes.depth or 1, self.atom.k * self._words)
        for pixels in self._pixels(band):
            tile = pixel_tile(pixels, *chunk, self.lanes)
            sums = body.start(tile)
            body.accumulate(tile, sums, self.source(band.memory), unroll=unroll)
            finish_tile(band.memory, self.stage, tile, body.finish(tile, sums), band.sinks)


@functools.lru_cache(4096)
def _best_tile(
    isa: InstructionSet,
    atom: Atom,
    words: int,
    spare: int,
    problem: tuple[int, int, int],
    pixels: tuple[int, ...],
    vectors: tuple[int, ...],
) -> tuple[float, int, int]:
    """The cycles for a row of (pixels, vectors, steps), and the tile that takes them. `spare` vectors ride along."""
    width, needed, steps = problem

    def overflow(m: int, n: int) -> int:
        operands = n + spare + (m if words > 1 else 1) + (not atom.accumulates)
        return max(0, m * (n + spare) + operands - isa.registers)

    def tile(m: int, n: int) -> float:
        loads = m / words + n + spare + 2 * overflow(m, n)
        multiplies = m * (n + spare) * atom.issue_slots / isa.multiplies_per_cycle
        return steps * (max(multiplies, loads / 2, MULTIPLY_LATENCY) + loads / 16 + 4 * overflow(m, n)) + TILE_OVERHEAD

    def row(m: int, n: int) -> float:
        parts = [(across * along, p, v) for across, p in _split(width, m) for along, v in _split(needed, n)]
        return sum(count * tile(p, v) for count, p, v in parts) * VARIANT_PENALTY ** (len(parts) - 1)

    return min((row(m, n), m, n) for m in pixels for n in vectors)


class StencilStep(Step):
    """A depthwise convolution, a pool or a resize."""

    def choose_tile(self, multiple: int) -> None:
        stride = self.stage.slides[1].stride if self.stage.slides else 1
        if self.atom:
            multiple = math.lcm(multiple, self.atom.k // math.gcd(self.atom.k, stride))
        most = self.isa.registers * 7 // 16 if self.atom else 4

        def cycles(m: int) -> float:
            """Too few sums at once leave the multipliers waiting."""
            parts = _split(self.width, m)
            return sum(count * (max(size, 6) + 1) for count, size in parts) * VARIANT_PENALTY ** len(parts)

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
            return rows.size * columns.size / 2
        planes = len(weight_planes(self.heavy, self.atom)) if self.atom.k > 1 else 1
        words = len(words_for(columns, 0, self.atom.k)) if self.atom.k > 1 else columns.size
        return rows.size * words * planes * self.atom.issue_slots / self.isa.multiplies_per_cycle * 1.2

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
                else:
                    results = (stencils.pool if self.stage.slides else stencils.resize)(
                        memory, self.heavy, tile, source
                    )
                finish_tile(memory, self.stage, tile, results, band.sinks)


@dataclass(eq=False)
class MapStep(Step):
    """Maps at the head of a unit, or just a copy. It fills the ring `filled`, which decides which way its lanes lie."""

    filled: Ring | None = None
    across_pixels: bool = False  # a row's pixels and channels are taken as one run

    @property
    def chunk(self) -> int:
        return super().chunk if isinstance(self.filled, LaneRing) else self.channels

    def choose_tile(self, multiple: int) -> None:
        self.vectors = min(4, ceil_div(self.channels, self.lanes))
        self.pixels = min(self.width, max(multiple, 4 // self.vectors // multiple * multiple))

    def _cycles_per_vector(self) -> float:
        return 0

    @functools.cached_property
    def cycles_per_row(self) -> float:
        dense = self.across_pixels or isinstance(self.filled, PlanarRing)
        return super().cycles_per_row * (
            self.channels / (ceil_div(self.channels, self.lanes) * self.lanes) if dense else 1
        )

    def describe(self) -> str:
        if isinstance(self.filled, PlanarRing):
            return f"{self.lanes} pixels of each plane"
        return f"{4 * self.lanes} elements of a row" if self.across_pixels else super().describe()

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
                for start, size in b.tiles("element", length * self.channels, 4 * lanes):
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
            for cell, value in reduce_row(row):
                finish_tile(band.memory, self.stage, [[cell]], [[value]], band.sinks)
