"""Local memory between two phases: a Sink for one, and a Source for the next."""

from collections.abc import Sequence
from dataclasses import dataclass

from dynfuse.codegen import storage
from dynfuse.codegen.gpu.frame import Area, Frame
from dynfuse.codegen.gpu.narrowing import store_narrowed, whole_words, zero_filled
from dynfuse.codegen.gpu.team import Team
from dynfuse.codegen.storage import Encoding, Piece
from dynfuse.codegen.tile import Cell, Tile, Values, first_lane
from dynfuse.codegen.values import Value, splat
from dynfuse.ir.index import Index
from dynfuse.ir.types import Shape, ceil_div, round_up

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
        """Stores go only to pixels inside the image, so padding that is written once stays."""
        b, per_vector = self.b, 16 // self.encoding.size
        words = splat(b.literal(self.encoding.word(value), "int32"), 4)
        for item in self.team.share(self.length // per_vector, unroll=4):
            b.effect("store_aligned", b.address(self.pointer, item * per_vector), words, variant="word")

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
