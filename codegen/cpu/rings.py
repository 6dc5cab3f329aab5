"""Rings: the few rows of a tensor that its reader's window still needs, laid out as that reader's atom wants them.

A ring holds its padding, so a body never tests for an edge. Rows outside the image are one shared row of padding.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import NamedTuple

from dynfuse.codegen import storage
from dynfuse.codegen.cpu.frame import Frame
from dynfuse.codegen.storage import CACHE_LINE, Encoding, Piece
from dynfuse.codegen.tile import Cell, Tile, Values, first_lane
from dynfuse.codegen.values import Value, combine, splat, where
from dynfuse.ir.index import Index, Position
from dynfuse.ir.kernel import Kind
from dynfuse.ir.types import BYTES, TensorType, ceil_div, integer_range, is_float, item_size, round_up, working_dtype
from dynfuse.ir.window import Slide

ALIASING_PITCH = 1024  # bytes; pixels or rows this far apart would fight over a few sets of the L1 cache


class Lines(NamedTuple):
    """A ring's bytes are [plane][slot][line], and each line has padding before `start` and from `end`."""

    planes: int
    per_slot: int
    size: int
    start: int
    end: int


@dataclass
class Ring(ABC):
    type: TensorType
    frame: Frame
    rows: Slide
    columns: Slide
    encoding: Encoding
    k: int  # elements to a word, for the reader's atom
    lanes: int
    padding: float
    depth: int = 1  # rows
    channels: int = 0  # that it holds at once, from `first_channel`
    first_channel: Index = field(default_factory=Index)
    pointer: Value = field(init=False)

    @property
    @abstractmethod
    def _lines(self) -> Lines: ...

    @property
    def pixel_multiple(self) -> int:
        """A tile is stored from a multiple of this many columns."""
        return 1

    @property
    def can_hold_image(self) -> bool:
        return self.rows.input >= self.rows.before + self.rows.overhang - 2

    @property
    def _holds_image(self) -> bool:
        """Then its padding rows are real ones, and nothing wraps round."""
        return self.depth >= self.rows.input and self.can_hold_image

    @property
    def row_bytes(self) -> int:
        return self._lines.per_slot * self._lines.size

    @property
    def _slots(self) -> int:
        if self._holds_image:
            return self.rows.before + self.rows.input + self.rows.overhang
        return self.depth + self.rows.is_padded

    @property
    def _padded_width(self) -> int:
        return self.columns.before + self.columns.input + self.columns.overhang

    @property
    def nbytes(self) -> int:
        """With a line to spare, since a word may be read past a row's end, to meet weights of zero."""
        lines = self._lines
        return round_up(lines.planes * self._slots * lines.per_slot * lines.size, CACHE_LINE) + CACHE_LINE

    @property
    def _pointer_dtype(self) -> str:
        return self.encoding.dtype if self.k == 1 else "int32"

    def place(self, scratch: Value, offset: int) -> None:
        b, lines, slots = scratch.builder, self._lines, self._slots
        self.pointer = b.declare(
            "pointer", scratch, kind=Kind(self._pointer_dtype, 1, "global", True), n=offset, label="ring"
        )
        if lines.start or lines.end < lines.size:
            for line in b.loop("line", 0, lines.planes * slots * lines.per_slot):
                self._pad(line * lines.size, lines.start)
                self._pad(line * lines.size + lines.end, lines.size - lines.end)
        above, below = (self.rows.before, self.rows.overhang) if self._holds_image else (0, slots - self.depth)
        slot = lines.per_slot * lines.size
        for plane in b.loop("plane", 0, lines.planes) if above or below else ():
            self._pad(plane * slots * slot, above * slot)
            self._pad((plane * slots + slots - below) * slot, below * slot)

    def _pad(self, start: Index, nbytes: int) -> None:
        """In whole vectors. They may run on into what follows, which has not been stored yet."""
        b, is_long = self.pointer.builder, self.encoding.dtype == "int64"
        size, word = 4 * self.lanes, splat(b.literal(self.encoding.word(self.padding), "int32"), self.lanes)
        if is_long:
            size, word = 8, b.literal(self.padding, "int64")
        for at in b.loop("padded", 0, ceil_div(nbytes, size)):
            address = b.address(self.pointer, (start + at * size) // item_size(self._pointer_dtype))
            b.effect("store", address, word, variant="int64" if is_long else "word")

    def _locate(self, position: Position) -> tuple[Index, Index]:
        """The slot and the column."""
        b, (y, x) = self.pointer.builder, self.frame.locate(self.type.shape, position)
        if self._holds_image:
            return y + self.rows.before, x
        inside = b.all_hold(y, self.rows.input - 1 - y)
        if inside is None:
            return y % self.depth, x
        return b.index(where(inside, b.scalar(y % self.depth), self.depth).named("slot"), 0, self.depth), x

    @abstractmethod
    def _offset(self, cell: Cell) -> Index: ...

    def _count(self, cell: Cell) -> int:
        """How many of the cell's lanes are moved."""
        return cell.count

    def address(self, position: Position) -> Value:
        return self.pointer.builder.address(self.pointer, self._offset(Cell(position, 1, 1)))

    def load(self, cell: Cell) -> Value:
        value = storage.load(self.pointer, self._offset(cell), self.encoding, cell.lanes, self._count(cell), "x")
        return value.within(*integer_range(self.type.dtype)) if self.type.dtype in BYTES else value

    def words(self, cell: Cell) -> Value:
        return storage.load_words(self.pointer, self._offset(cell), cell.lanes, self._count(cell), "x")

    def store(self, tile: Tile, values: Values) -> None:
        """Each `k` rows of the tile become one row of words."""
        padding = self.pointer.builder.literal(self.padding, working_dtype(self.type.dtype))
        for first in range(0, len(tile), self.k):
            for v, cell in enumerate(tile[first]):
                own = [row[v] for row in values[first : first + self.k]]
                filled = [splat(value, cell.lanes) for value in (*own, *[padding] * (self.k - len(own)))]
                word = filled[0] if self.k == 1 else storage.interleaved(filled, self.encoding)
                piece = Piece(self._offset(cell), word, self._count(cell))
                storage.store(self.pointer, Encoding(self._pointer_dtype), [piece])


@dataclass
class PixelRing(Ring):
    """[row][column][channel], for contractions and reductions. With `whole_rows`, pixels have no gaps between them."""

    whole_rows: bool = False

    @property
    def pitch(self) -> int:
        return self.channels if self.whole_rows else self._staggered(round_up(self.channels, self.k))

    @property
    def _row_pitch(self) -> int:
        return self._staggered(round_up(self._padded_width * self.pitch, CACHE_LINE // self.encoding.size))

    def _staggered(self, pitch: int) -> int:
        return pitch + CACHE_LINE // self.encoding.size * (pitch * self.encoding.size % ALIASING_PITCH == 0)

    @property
    def _lines(self) -> Lines:
        """A float's gap between pixels meets a weight of zero, and so must not be left holding a NaN."""
        size, pixel, columns = self._row_pitch * self.encoding.size, self.pitch * self.encoding.size, self.columns
        if self.channels % self.k and is_float(self.encoding.dtype):
            return Lines(1, 1, size, 0, 0)
        return Lines(
            1, 1, size, columns.before * pixel, (columns.before + columns.input) * pixel if columns.overhang else size
        )

    @property
    def _pointer_dtype(self) -> str:
        return self.encoding.dtype

    def _offset(self, cell: Cell) -> Index:
        slot, x = self._locate(cell.position)
        return first_lane(slot * self._row_pitch + (x + self.columns.before) * self.pitch + cell.position[-1])

    def store(self, tile: Tile, values: Values) -> None:
        pairs = (pair for cells, row in zip(tile, values, strict=True) for pair in zip(cells, row, strict=True))
        pieces = [Piece(self._offset(cell), splat(value, cell.lanes), cell.count) for cell, value in pairs]
        storage.store(self.pointer, self.encoding, pieces)


class QuadRing(Ring):
    """[row][column / 4][channel / 4][column % 4][4], for bytes that a stencil makes and a contraction reads.

    Four pixels' vectors are in this order as soon as they are packed, so they are stored whole.
    """

    @property
    def _group_words(self) -> int:
        return round_up(self.channels, self.lanes)

    @property
    def _lines(self) -> Lines:
        size = ceil_div(self.columns.input, 4) * self._group_words * 4
        return Lines(1, 1, size, 0, size)

    def _offset(self, cell: Cell) -> Index:
        slot, x = self._locate(cell.position)
        group = slot * ceil_div(self.columns.input, 4) + x // 4
        return group * self._group_words + first_lane(cell.position[-1]) // 4 * 4 + x % 4

    def store(self, tile: Tile, values: Values) -> None:
        for first in range(0, len(tile), 4):
            for v, cell in enumerate(tile[first]):
                own = [splat(row[v] + self.encoding.offset, cell.lanes) for row in values[first : first + 4]]
                piece = Piece(self._offset(cell), storage.packed_bytes(own, self.encoding.dtype), cell.lanes)
                storage.store(self.pointer, Encoding("int32"), [piece])

    @property
    def pixel_multiple(self) -> int:
        return 4


class LaneRing(Ring):
    """[vector][row][column / k][lane][k], for stencils. A tile starts at a multiple of `k` columns."""

    @property
    def pixel_multiple(self) -> int:
        return self.k

    @property
    def _left(self) -> int:
        return ceil_div(self.columns.before, self.k)

    @property
    def _row_words(self) -> int:
        return self._left + ceil_div(self.columns.input + self.columns.overhang, self.k)

    @property
    def _lines(self) -> Lines:
        words = self._row_words, self._left, self._left + ceil_div(self.columns.input, self.k)
        return Lines(
            ceil_div(self.channels, self.lanes),
            1,
            *(max(4, self.encoding.size) * self.lanes * count for count in words),
        )

    def _offset(self, cell: Cell) -> Index:
        slot, x = self._locate(cell.position)
        vector = (first_lane(cell.position[-1]) - self.first_channel) // self.lanes
        return ((vector * self._slots + slot) * self._row_words + self._left + x // self.k) * self.lanes

    def _count(self, cell: Cell) -> int:
        return cell.lanes


@dataclass
class TotalsRing(LaneRing):
    """For a pool over whole rows. It is one column wide, and holds each row's running sum or maximum.

    Each pixel must be stored just once. Loading a total clears it.
    """

    combination: str = "sum"

    @property
    def _lines(self) -> Lines:
        return super()._lines._replace(end=0)

    def _locate(self, position: Position) -> tuple[Index, Index]:
        return super()._locate(position)[0], Index()

    def _total(self, cell: Cell) -> Value:
        return storage.load(self.pointer, self._offset(cell), self.encoding, cell.lanes, cell.lanes, "total")

    def load(self, cell: Cell) -> Value:
        total = self._total(cell)
        super().store([[cell]], [[total.builder.literal(self.padding, total.dtype)]])
        return total

    def store(self, tile: Tile, values: Values) -> None:
        combined = partial(combine, self.combination)
        for cell, column in zip(tile[0], zip(*values, strict=True), strict=True):
            super().store([[cell]], [[combined(self._total(cell), reduce(combined, column))]])


class PlanarRing(Ring):
    """[row][channel / k][column][k], for a contraction whose input comes in planes, as NCHW does.

    It is stored in tiles that have a row of vectors for each channel.
    """

    @property
    def _left(self) -> int:
        """Whole vectors, since a store that straddles two cache lines takes several times as long."""
        return round_up(self.columns.before, self.lanes)

    @property
    def _line_words(self) -> int:
        return self._left + round_up(self.columns.input + self.columns.overhang, self.lanes)

    @property
    def _lines(self) -> Lines:
        words = self._line_words, self._left, self._left + self.columns.input
        return Lines(1, ceil_div(self.channels, self.k), *(max(4, self.encoding.size) * count for count in words))

    def _offset(self, cell: Cell) -> Index:
        slot, x = self._locate(cell.position)
        plane = slot * ceil_div(self.channels, self.k) + cell.position[-1] // self.k
        return first_lane(plane * self._line_words + self._left + x)
