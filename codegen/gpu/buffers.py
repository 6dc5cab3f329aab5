"""Local memory between two phases: a Sink for one, and a Source for the next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dynfuse.codegen import storage
from dynfuse.codegen.gpu.frame import Area, Frame
from dynfuse.codegen.gpu.narrowing import store_narrowed, whole_words, zero_filled
from dynfuse.codegen.gpu.team import Team
from dynfuse.codegen.storage import Encoding, Piece
from dynfuse.codegen.tile import Cell, Tile, Values, first_lane
from dynfuse.codegen.values import Value, splat
from dynfuse.ir.index import Index, ravel, unravel
from dynfuse.ir.types import Shape, ceil_div, round_up
from dynfuse.ir.window import Slide

BANK_BYTES = 128  # addresses this far apart cannot be reached in one cycle


@dataclass
class LocalBuffer:
    """Some channels of an area, as planes of `pitch` channels. Each plane starts in the banks that follow the last
    one's first pixel, so that threads meet no conflict whether they run along pixels or along channels.
    """

    team: Team
    frame: Frame
    shape: Shape
    area: Area
    encoding: Encoding
    width: int
    pitch: int
    slack: int  # pixels past the end, which tiles that overhang may read and then drop

    def __post_init__(self) -> None:
        self.b, self.first_channel = self.team.b, Index()
        self.planes, size = ceil_div(self.width, self.pitch), self.encoding.size
        self.plane = round_up(self.area.pixels * self.pitch, BANK_BYTES // size) + self.pitch
        if self.planes == 2 and 4 * self.pitch * size == BANK_BYTES:  # which leaves room for a pixel an odd step away
            self.plane += self.pitch
        length = (self.planes - 1) * self.plane + (self.area.pixels + self.slack) * self.pitch
        self.length = round_up(length, 16 // size)
        self.pointer = self.team.local(self.encoding.dtype, self.length, "tile")

    def fill(self, value: float) -> None:
        b, per_vector = self.b, 16 // self.encoding.size
        words = splat(b.literal(self.encoding.word(value), "int32"), 4)
        for item in self.team.share(self.length // per_vector, unroll=4):
            b.effect("store_aligned", b.address(self.pointer, item * per_vector), words, variant="word")

    def pad(self, value: float, slides: Sequence[Slide]) -> None:
        """Fill the pixels around the image that windows reach. No phase stores there, so once is enough."""
        (top, left), (height, width) = self.area.origin[1:], self.area.size[1:]
        rows, columns = ([(-slide.before, slide.before), (slide.input, slide.overhang)] for slide in slides)
        for first, count in rows:
            self._fill_strip(value, (first - top, Index()), (count, width))
        for first, count in columns:
            self._fill_strip(value, (Index(), first - left), (height, count))

    def _fill_strip(self, value: float, corner: Sequence[Index], size: Shape) -> None:
        b, sides, word = self.b, self.area.size[1:], self.b.literal(self.encoding.word(value), "int32")
        piece_bytes = math.gcd(self.pitch * self.encoding.size, 16)
        each, variant = piece_bytes // self.encoding.size, {1: "uint8", 2: "uint16"}.get(piece_bytes, "word")
        counts = self.area.size[0], *size, self.planes, self.pitch // each
        overlaps = [x for at, own, side in zip(corner, size, sides, strict=True) for x in (at + own - 1, side - 1 - at)]
        for _ in b.provided(*overlaps) if all(size) else ():
            for item in self.team.share(math.prod(counts)):
                image, down, across, plane, piece = unravel(item, counts)
                y, x = corner[0] + down, corner[1] + across
                for _ in b.provided(y, sides[0] - 1 - y, x, sides[1] - 1 - x):
                    offset = plane * self.plane + ravel((image, y, x), self.area.size) * self.pitch + piece * each
                    words = splat(word, ceil_div(piece_bytes, 4))
                    b.effect("store_aligned", b.address(self.pointer, b.let("padding", offset)), words, variant=variant)

    def _offset(self, cell: Cell) -> Index:
        channel = first_lane(cell.position[-1]) - self.first_channel
        plane = channel // self.pitch if self.planes > 1 else Index()
        pixel = self.frame.number_in(self.area, self.shape, cell.position[:-1])
        return plane * (self.plane - self.pitch) + pixel * self.pitch + channel

    def load(self, cell: Cell) -> Value:
        return storage.load(self.pointer, self._offset(cell), self.encoding, cell.lanes, cell.count)

    def words(self, cell: Cell) -> Value:
        return storage.load_words(self.pointer, self._offset(cell), cell.lanes, cell.count)

    def _piece(self, cell: Cell, value: Value) -> Piece:
        is_whole_pixel = cell.count == self.width and cell.lanes <= self.pitch
        count = cell.lanes if is_whole_pixel else cell.count
        return Piece(self._offset(cell), zero_filled(value, cell.count, cell.lanes), count)

    def prepare(self, cells: Sequence[Cell], row: Sequence[Value]) -> None:
        """Do now what can be done before `store`. A condition around a store alone needs no branch."""
        for piece in map(self._piece, cells, row):
            self.b.address(self.pointer, piece.offset)
            whole_words(piece, self.encoding)

    def store(self, tile: Tile, values: Values) -> None:
        for cells, row in zip(tile, values, strict=True):
            for piece in map(self._piece, cells, row):
                if not store_narrowed(self.pointer, self.encoding, piece):
                    storage.store(self.pointer, self.encoding, [piece])
