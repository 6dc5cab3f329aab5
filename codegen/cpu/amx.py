"""The step for contractions on AMX, and the choice between it and the vector units.

A band is cut into strips of evenly spaced pixels, each of which fills a tile's rows. Sums leave their tiles through a
small buffer. The output stage reads it only after the next two strips' multiplies have been issued, so that the
stores have landed and the two units work side by side.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

from dynfuse.codegen.bodies.amx import SIDE, AmxBody, Rows, Spans, Weights, configuration
from dynfuse.codegen.bodies.contraction import weight_excess
from dynfuse.codegen.bodies.weighted import has_packed_weights
from dynfuse.codegen.cpu.contractions import STREAM_RATE, ContractionStep
from dynfuse.codegen.cpu.frame import Frame
from dynfuse.codegen.cpu.rings import PixelRing, Ring
from dynfuse.codegen.cpu.steps import Band, Chunk, Step, split
from dynfuse.codegen.isa import amx
from dynfuse.codegen.isa.table import Atom
from dynfuse.codegen.layout import Layout
from dynfuse.codegen.memory import Memory
from dynfuse.codegen.storage import Encoding
from dynfuse.codegen.tile import Cell, lane, pixel_tile
from dynfuse.codegen.values import Value, splat
from dynfuse.ir.components.base import Family
from dynfuse.ir.index import Index, Position, maximum, minimum, unravel
from dynfuse.ir.options import Options
from dynfuse.ir.types import BYTES, TensorType, ceil_div, is_float, item_size, round_up
from dynfuse.ir.window import Slide

WORTHWHILE = 0.8  # of the vector units' cycles: their model has been measured, and this one has not
RELOAD_CYCLES = 0.5  # to load a vector of sums and add its bias
ORDERING_CYCLES = 0.5  # for each vector of the input, to store it with a pixel's channels in order
TURNING_CYCLES = 2  # for each element of an input that comes in planes
AMPLE_PIXELS = 112  # in a pass: more would save less than their larger rings cost
TALLEST_HELD = 32  # rows of a narrow image that its ring holds whole, so that a strip can take several
FINISHED_PIXELS = 4  # in a tile of the output stage

Finisher = Callable[[list[Position], list[Position]], None]  # takes pixels, and their places among the stored sums


class Pitches(NamedTuple):
    """Elements from one pixel of the input to the next, and from one row to the next if that never varies."""

    pixel: int
    row: int | None = None


class Strips(NamedTuple):
    """Each has `columns` pixels of `rows` rows. Those rows lie `gap` apart in the tile, and any between is unused."""

    columns: int
    rows: int = 1
    gap: int = 0

    @property
    def height(self) -> int:
        return (self.rows - 1) * self.gap + self.columns


class Strip(NamedTuple):
    """Where it starts, and where its tile does: earlier, if that would otherwise run past the image."""

    y: Index
    x: Index
    tile_y: Index
    tile_x: Index


@dataclass(eq=False)
class AmxStep(ContractionStep):
    in_memory: Pitches | None = None  # unless the feed's pixels are unevenly spaced there
    configures: bool = True  # in each pass, because another step shapes the tiles differently

    @property
    def _pitches(self) -> Pitches:
        if ring := self.ring:
            can_be_whole = ring.rows.input <= TALLEST_HELD and ring.can_hold_image
            pixel = ring.pitch if isinstance(ring, PixelRing) else ring.k  # a single plane
            return Pitches(pixel, ring.row_bytes // ring.encoding.size if can_be_whole else None)
        return self.in_memory or Pitches(round_up(self.heavy.depth, self.atom.k))

    @cached_property
    def _row_run_pitch(self) -> int | None:
        """The pitch, if a window's row is one run and takes fewer loads that way."""
        assert self.stage.slides
        columns, pitch, depth, k = self.stage.slides[1], self._pitches.pixel, self.heavy.depth, self.atom.k
        if self.heavy.groups > 1 or columns.dilation > 1 or pitch not in (depth, round_up(depth, k)):
            return None
        whole, apart = (Spans.of(ceil_div(length, k), self.atom) for length in (pitch * columns.size, depth))
        return pitch if whole.count < apart.count * columns.size else None

    @cached_property
    def _spans(self) -> Spans:
        assert self.stage.slides
        length = self._row_run_pitch * self.stage.slides[1].size if self._row_run_pitch else self.heavy.depth
        return Spans.of(ceil_div(length, self.atom.k), self.atom)

    @cached_property
    def _runs(self) -> tuple[int, int]:
        assert self.stage.slides
        rows, columns = self.stage.slides
        return rows.size * (1 if self._row_run_pitch else columns.size), self._spans.count * self._spans.words

    @cached_property
    def _has_excess(self) -> bool:
        return weight_excess(self.heavy, self.atom) is not None

    @property
    def _height(self) -> int:
        return self.frame.extent(self.stage.shape)[0]

    @property
    def _per_row(self) -> int:
        return ceil_div(self.width, self.strips.columns)

    @property
    def tile_shape(self) -> tuple[int, int]:
        """The rows and words of x's tiles, which settle the rest."""
        return self.strips.height, self._spans.words

    def choose_tile(self, multiple: int) -> None:
        per_row = ceil_div(self.width, amx.TILE_ROWS)
        columns = min(self.width, round_up(ceil_div(self.width, per_row), max(multiple, SIDE)))
        self.strips = self._stacked(columns)
        self.pixels = min(self.width, SIDE * columns)
        self.vectors = min(SIDE, ceil_div(self.channels // self.heavy.groups, self.lanes))
        self.size_for(self._height)

    def _stacked(self, columns: int) -> Strips:
        """A narrow image's next row can go in the same tile, if it starts a whole number of pixels on."""
        assert self.stage.slides
        (down, across), (pixel, row) = self.stage.slides, self._pitches
        if row is None or pixel <= 0 or columns < self.width:
            return Strips(columns)
        gap, rest = divmod(row * down.stride, pixel * across.stride)
        if rest or gap < columns:
            return Strips(columns)
        return Strips(columns, min(self._height, (amx.TILE_ROWS - columns) // gap + 1), gap)

    def size_for(self, rows: int) -> None:
        super().size_for(rows)
        if self.ring and self.strips.rows > 1:
            self.ring.depth = self.ring.rows.input
        self.sums = self._buffer((1, SIDE, amx.TILE_ROWS, self.chunk), Frame(1, None), SIDE)
        self.excesses = self._buffer((*self.stage.shape[:-1], 1), self.frame, rows)
        vars(self).pop("cycles_per_row", None)  # few rows leave tiles idle

    def _buffer(self, shape: tuple[int, ...], frame: Frame, depth: int) -> PixelRing:
        rows, columns = (Slide(size, size) for size in frame.extent(shape))
        kind, encoding = TensorType(shape, self.atom.sums), Encoding(self.atom.sums)
        return PixelRing(kind, frame, rows, columns, encoding, 1, self.lanes, 0, min(depth, rows.input), shape[-1])

    @property
    def buffers(self) -> list[Ring]:
        return [*super().buffers, self.sums, *[self.excesses] * self._has_excess]

    def _chunk_cycles(self, strips: int, vectors: int) -> float:
        """Weights come from L2 for the first strips, and for all if they are too many for L1."""
        loads, span_bytes = self._runs[0] * self._spans.count, vectors * self._spans.words * self.lanes * 4

        def block(size: int, streamed: bool) -> float:
            span = max(size * vectors * amx.MULTIPLY_CYCLES, amx.MULTIPLY_LATENCY, streamed * span_bytes / STREAM_RATE)
            return loads * span + amx.MULTIPLY_LATENCY + size * vectors * amx.STORE_CYCLES

        streams = loads * span_bytes > self.cpu.l1_bytes * 0.6
        first = block(min(SIDE, strips), True) - block(min(SIDE, strips), streams) + amx.LOAD_LATENCY
        return first + sum(count * block(size, streams) for count, size in split(strips, SIDE))

    def _cycles_per_vector(self) -> float:
        rows = min(self.rows_at_once, self._height, ceil_div(AMPLE_PIXELS, self.width))
        strips, needed = self._strips_in(rows), ceil_div(self.channels // self.heavy.groups, self.lanes)
        cycles = self.heavy.groups * sum(
            count * self._chunk_cycles(strips, size) for count, size in split(needed, SIDE)
        )
        cycles += self._has_excess * (self._chunk_cycles(strips, 1) + rows * self.width)
        cycles += self.configures * amx.CONFIGURE_LATENCY
        made = rows * self.width * ceil_div(self.channels, self.lanes)
        return cycles / made + RELOAD_CYCLES * (1 + self._has_excess)

    def _strips_in(self, rows: int) -> int:
        return ceil_div(rows, self.strips.rows) * self._per_row

    def layout_cycles(self, layout: Layout) -> float:
        """What a row costs the step before, which has quicker layouts for the vector units."""
        feed = image = self.heavy.inputs[0]
        while image.family == Family.MAP:
            image = max(image.inputs, key=lambda x: x.type.size)
        is_turned = layout.stride(image, -1) != 1 and feed.type.shape[-1] > self.atom.k
        elements = feed.type.size / (self.frame.images * self._height)
        return elements * (TURNING_CYCLES if is_turned else ORDERING_CYCLES / self.lanes)

    def describe(self) -> str:
        strips, words = min(SIDE, self._strips_in(self.rows_at_once)), self._spans.words
        tile = f"{self.strips.rows * self.strips.columns} pixels x {self.lanes} channels"
        return f"{strips} x {self.vectors} tiles of {tile}, {words * self.atom.k} deep, {self.atom.instruction}"

    def configure(self, memory: Memory) -> None:
        """From the weights: a record that had just been stored would be slow to load."""
        memory.b.effect("configure_tiles", memory.data(configuration(*self.tile_shape), "tile_shapes"))

    def begin(self, band: Band) -> None:
        self.tiled = AmxBody(band.memory, self.heavy, self.atom, self.lanes, self.chunk, self._row_run_pitch)
        self.body = self.tiled
        if self.configures:
            self.configure(band.memory)
        if self._has_excess:
            band.memory.b.comment("each pixel's sum of inputs, for the weights' zero point")
            self._sweep(band, None, self.tiled.excess_weights, self._keep_excesses)

    def emit(self, band: Band, chunk: Chunk) -> None:
        (cells,) = pixel_tile([()], *chunk, self.lanes)
        self._sweep(band, cells[0], self.tiled.weights_of(cells), partial(self._finish_pixels, band, chunk))

    def _keep_excesses(self, pixels: list[Position], places: list[Position]) -> None:
        totals = [[self.sums.load(Cell((*place, Index()), 1, 1))] for place in places]
        self.excesses.store([[Cell((*pixel, Index()), 1, 1)] for pixel in pixels], totals)

    def _finish_pixels(self, band: Band, chunk: Chunk, pixels: list[Position], places: list[Position]) -> None:
        tile, sums = pixel_tile(pixels, *chunk, self.lanes), []
        for pixel, place, cells in zip(pixels, places, tile, strict=True):
            stored = (Cell((*place, v * self.lanes + lane(self.lanes)), self.lanes, self.lanes) for v in range(SIDE))
            row = [self.sums.load(at) + self.body.first_sum(cell) for cell, at in zip(cells, stored, strict=False)]
            if self._has_excess:
                row.append(splat(self.excesses.load(Cell((*pixel, Index()), 1, 1)), self.lanes))
            sums.append(row)
        self._finish(band, tile, self.body.finish(tile, sums))

    def _sweep(self, band: Band, channels: Cell | None, weights: Weights, finisher: Finisher) -> None:
        """Each turn multiplies two strips, finishes the two before them, and then stores its own sums."""
        b, body, (first, end) = band.memory.b, self.tiled, band.rows
        whole, rest = divmod(self.frame.pixels(self.stage.shape), self.width)
        count = (end - first + self.strips.rows - 1) // self.strips.rows * self._per_row
        if rest:
            count = minimum(count, (whole - first) * self._per_row + ceil_div(rest, self.strips.columns))
        most = self._strips_in(self.rows_at_once)
        count, stored = b.let("strips", count.within(count.low, most)), Rows(self.sums.address, 4 * self.sums.pitch)
        body.hold(weights)
        for at in b.loop("strip", 0, count + SIDE, SIDE, unroll=1):
            if channels:
                following = (body.block_of(channels)[0] + 1) * body.block_bytes
                self.prefetch(following, at // SIDE, ceil_div(most, SIDE))
            for size in range(min(SIDE, most), 0, -1):
                for _ in b.provided(count - at - size, *[at + size - count] * (size < SIDE)):
                    starts = [self._first_cell(band, self._strip(band, at + n), channels) for n in range(size)]
                    body.multiply(starts, self._inputs(band.memory), weights)
                    band.before_tile()
            for done in b.loop("finished", maximum(at - SIDE, 0), minimum(at, count), unroll=1):
                self._finish_strip(band, done, finisher)
            for strip in range(min(SIDE, most)):
                for _ in b.provided(count - at - strip - 1):
                    body.store(strip, weights.vectors, stored)

    def _strip(self, band: Band, number: Index) -> Strip:
        """`number` counts from the band's first, and is one of its own."""
        b, (columns, rows, _) = band.memory.b, self.strips
        y = b.let("strip_y", (band.rows[0] + number // self._per_row * rows).within(0, self._height - 1))
        column = b.let("in_row", number % self._per_row)
        length = Index(self.width)
        if not self.ring:
            length = minimum(length, self.frame.pixels(self.stage.shape) - y * self.width)
        return Strip(y, column * columns, minimum(y, self._height - rows), minimum(column * columns, length - columns))

    def _first_cell(self, band: Band, strip: Strip, channels: Cell | None) -> Cell:
        pixel = self.frame.pixel(self.stage.shape, band.image, strip.tile_y, strip.tile_x)
        return Cell((*pixel, channels.position[-1] if channels else Index()), 1, 1)

    def _inputs(self, memory: Memory) -> Rows:
        def in_memory(position: Position) -> Value:
            tensor, position = memory.layout.behind(self.heavy.inputs[0], position)
            return memory.b.address(memory.pointer(tensor), memory.layout.offset(tensor, position))

        assert self.stage.slides
        stride = self._pitches.pixel * self.stage.slides[1].stride * item_size(self.atom.x)
        return Rows(self.ring.address if self.ring else in_memory, stride)

    def _finish_strip(self, band: Band, number: Index, finisher: Finisher) -> None:
        b, strip, (columns, rows, gap) = band.memory.b, self._strip(band, number), self.strips
        size = FINISHED_PIXELS if self._per_row == 1 or columns % FINISHED_PIXELS == 0 else SIDE
        part = strip.x // size, strip.x // size + ceil_div(columns, size)
        end = minimum(strip.y + rows, band.rows[1]) if rows > 1 else strip.y + 1
        for y, length in self._rows(replace(band, rows=(strip.y, end))):
            for x, count in b.tiles("x", length, size, part):
                row = (y - strip.tile_y) * gap + x - strip.tile_x
                pixels = [self.frame.pixel(self.stage.shape, band.image, y, x + p) for p in range(count)]
                finisher(pixels, [(Index(), number % SIDE, row + p) for p in range(count)])


def on_quicker_unit(step: Step, layout: Layout, options: Options) -> Step:
    """This step of the vector units', or one that does its work on AMX."""
    atom = _tile_atom(step, layout, options)
    if atom is None:
        return step
    rival = replace(step)
    tiled = AmxStep(step.stage, step.frame, step.isa, step.cpu, step.lanes, step.wishes, atom, step.feed)
    tiled.in_memory = _pitches_in_memory(step, layout)
    trial = replace(tiled)  # since both will choose again, when they have rings
    for each in (rival, trial):
        each.choose_tile(1)
    return tiled if trial.cycles_per_row + trial.layout_cycles(layout) < WORTHWHILE * rival.cycles_per_row else step


def _tile_atom(step: Step, layout: Layout, options: Options) -> Atom | None:
    heavy, wishes, atoms = step.heavy, step.wishes, {atom.x: atom for atom in step.isa.tile_atoms}
    if not atoms or heavy.family != Family.CONTRACTION or step.lanes == 1 or not has_packed_weights(heavy):
        return None
    if wishes.pixels or wishes.channels or wishes.depth:
        return None
    feed, groups = heavy.inputs[0], heavy.groups
    if feed.dtype in BYTES:
        atom = atoms[layout.encoding(layout.source_of(feed)).dtype]
        return atom if groups == 1 or weight_excess(heavy, atom) is None else None
    atom = atoms["bfloat16"]
    rounded = is_float(feed.dtype) and (wishes.fast_mode or options.precision == "bf16")
    return atom if rounded and (groups == 1 or heavy.depth % atom.k == 0) else None


def _pitches_in_memory(step: Step, layout: Layout) -> Pitches | None:
    feed = step.heavy.inputs[0]
    if step.frame.width is None:
        pixel = layout.stride(feed, -2)
        return None if pixel is None else Pitches(pixel, layout.stride(feed, -3))
    number = Index.variable("pixel", 0, feed.type.size // feed.type.shape[-1] - 1)
    channel = Index.variable("channel", 0, feed.type.shape[-1] - 1)
    source, position = layout.behind(feed, (*unravel(number, feed.type.shape[:-1]), channel))
    line = layout.offset(source, position).linear_in("pixel") if layout.is_stored(source) else None
    return Pitches(line[1]) if line else None


def share_tiles(steps: Sequence[Step]) -> None:
    """If a kernel's steps all shape the tiles alike, it does so once."""
    tiled = [step for step in steps if isinstance(step, AmxStep)]
    for step in tiled:
        step.configures = any(other.tile_shape != step.tile_shape for other in tiled)


@contextmanager
def tiles_held(memory: Memory, steps: Sequence[Step]) -> Iterator[None]:
    """Around a kernel. Tiles that were not released would be saved at each switch of threads, and keep a core awake."""
    tiled = [step for step in steps if isinstance(step, AmxStep)]
    if tiled and not tiled[0].configures:
        tiled[0].configure(memory)
    yield
    if tiled:
        memory.b.effect("release_tiles")
