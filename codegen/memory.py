"""A kernel's tensors and weights. Views are resolved here, to addresses."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from dynfuse.codegen import shuffles, storage
from dynfuse.codegen.builder import LANE, Builder
from dynfuse.codegen.layout import Layout
from dynfuse.codegen.shuffles import pattern_of
from dynfuse.codegen.storage import Encoding, Piece
from dynfuse.codegen.tile import Cell, Tile, Values, first_lane, lane
from dynfuse.codegen.values import Value, clip, convert, splat, where
from dynfuse.ir.components.views import Gather, Pad
from dynfuse.ir.dag import Tensor
from dynfuse.ir.index import Index, Position, broadcast_position, clamp, minimum, ravel
from dynfuse.ir.kernel import Kind
from dynfuse.ir.types import Array, Shape, round_up, working_dtype

FILTERS = "filters"  # the label of the weights that a GPU may keep in an image
VECTOR_BYTES = 64  # each constant starts at a multiple of this, and a whole vector may be read from its last element
LARGEST_REPEATED_CONSTANT = 1 << 14  # elements
SHUFFLED_ACCESS = 0.4  # a load or a store with its shuffle, as a share of what a lane costs in a loop


class Memory:
    argument_op = "argument"  # how a tensor reaches the kernel

    def __init__(self, layout: Layout, written: Iterable[Tensor]) -> None:
        self.b, self.layout = Builder(layout.isa), layout
        self.pointers: dict[Tensor, Value] = {}  # by root, in the order of the kernel's arguments
        self._written = {layout.place(tensor).root for tensor in written}
        self._constants: dict[Hashable, Value] = {}
        self._weights = bytearray()

    @property
    def weights(self) -> Array:
        return np.frombuffer(self._weights + bytes(2 * VECTOR_BYTES * bool(self._weights)), np.uint8)

    def data(self, array: Array, label: str, dtype: str = "", key: Hashable = None) -> Value:
        """A pointer to this array among the weights. A `key` spares comparing a large one."""
        key = key or (array.dtype, array.tobytes())
        if key not in self._constants:
            base = self.b.name("(const char *)weights" if not self.b.isa.is_opencl else "weights", Kind("uint8"))
            kind = Kind(dtype or array.dtype.name, space="global")
            self._constants[key] = self.b.declare("pointer", base, kind=kind, n=len(self._weights), label=label)
            self._weights += array.tobytes().ljust(round_up(array.nbytes, VECTOR_BYTES), b"\0")
        return self._constants[key]

    def pointer(self, tensor: Tensor) -> Value:
        if tensor.value is not None:
            return self.data(tensor.value, "constants", key=tensor)
        root = self.layout.place(tensor).root
        if root not in self.pointers:
            written = root in self._written
            kind = Kind(self.layout.encoding(root).dtype, 1, "global", written)
            label = "output" if written else "input"
            self.pointers[root] = self.b.declare(self.argument_op, kind=kind, n=len(self.pointers), label=label)
        return self.pointers[root]

    def constant(self, values: Array, cell: Cell, shape: Shape, label: str = "constants") -> Value:
        """An array that broadcasts against a tensor of `shape`, at one of that tensor's cells."""
        if values.size > 1 and not _is_contiguous(ravel(broadcast_position(cell.position, values.shape), values.shape)):
            values = _repeated(values, cell.position, shape)
        pointer, encoding = self.data(values, label), Encoding(values.dtype.name)
        offset = ravel(broadcast_position(cell.position, values.shape), values.shape)
        whole = cell._replace(count=cell.lanes) if _is_contiguous(offset) else cell
        vector = self._load_vector(pointer, offset, encoding, whole)
        if vector is not None:
            return vector
        return self._by_lanes(cell, encoding.dtype, lambda: storage.load(pointer, offset, encoding, 1, 1))

    def operand(self, tensor: Tensor, cell: Cell, shape: Shape) -> Value:
        """A tensor that broadcasts against `shape`."""
        if tensor.value is not None and tensor.value.size <= LARGEST_REPEATED_CONSTANT:
            return self.constant(tensor.value, cell, shape)
        return self.load(tensor, cell.at(*broadcast_position(cell.position, tensor.type.shape)))

    def load(self, tensor: Tensor, cell: Cell) -> Value:
        if (vector := self._read(tensor, cell.position, cell)) is not None:
            return vector
        return self._by_lanes(cell, tensor.dtype, lambda: self._read(tensor, cell.position, None))

    def words(self, tensor: Tensor, cell: Cell) -> Value:
        tensor, position = self.layout.behind(tensor, cell.position)
        offset = first_lane(self.layout.offset(tensor, position))
        return storage.load_words(self.pointer(tensor), offset, cell.lanes, cell.count)

    def load_run(self, pointer: Value, offset: Index, encoding: Encoding, lanes: int, count: int) -> Value:
        """Weights that lie side by side. A GPU may keep them in an image."""
        return storage.load(pointer, offset, encoding, lanes, count, "w")

    def _by_lanes(self, cell: Cell, dtype: str, read: Callable[[], Value | None]) -> Value:
        self.b.slow_accesses += 1
        plain = Encoding(working_dtype(dtype))
        gathered = self.b.array(plain.dtype, cell.lanes, "gathered")
        for at in self.b.loop(LANE, 0, cell.count):
            value = read()
            assert value is not None
            storage.store(gathered, plain, [Piece(at, value, 1)])
        return storage.load(gathered, Index(), plain, cell.lanes, cell.lanes)

    def _load_vector(self, pointer: Value, offset: Index, encoding: Encoding, cell: Cell | None) -> Value | None:
        if cell is None or not offset.mentions(LANE):
            return storage.load(pointer, offset, encoding, 1, 1)
        if _is_contiguous(offset):
            return storage.load(pointer, first_lane(offset), encoding, cell.lanes, cell.count)
        if (pattern := pattern_of(offset, cell.count)) is None:
            return None
        vector, loads = shuffles.load(pointer, pattern, encoding, cell.lanes)
        self.b.slow_accesses += SHUFFLED_ACCESS * loads / cell.count
        return vector

    def _read(self, tensor: Tensor, position: Position, cell: Cell | None) -> Value | None:
        """A whole cell, or None if its lanes do not lie together. With no cell, `lane` is a loop's counter."""
        tensor, position = self.layout.behind(tensor, position)
        if self.layout.is_stored(tensor):
            offset = self.layout.offset(tensor, position)
            return self._load_vector(self.pointer(tensor), offset, self.layout.encoding(tensor), cell)
        component, x = tensor.component, tensor.inputs[0]
        if isinstance(component, Pad):
            shifted = tuple(at - before for at, (before, _) in zip(position, component.widths, strict=True))
            if cell and any(margin.mentions(LANE) for margin in _margins(x, shifted)):
                return self._across_edge(x, cell.at(*shifted), component.value)
            return self.padded(x, shifted, component.value, lambda inside: self._read(x, inside, cell), cell)
        assert isinstance(component, Gather)
        indices, length = tensor.inputs[1], x.type.shape[component.axis]
        index_position = component.index_position(position, indices.type.shape)
        if cell and any(at.mentions(LANE) for at in index_position):
            return None
        index = self._read(indices, index_position, None)
        assert index is not None
        chosen = self.b.index(clip(where(index < 0, index + length, index), 0, length - 1), 0, length - 1)
        return self._read(x, component.source(position, indices.type.shape, chosen), cell)

    def padded(
        self, x: Tensor, position: Position, fill: float, read: Callable[[Position], Value | None], cell: Cell | None
    ) -> Value | None:
        """`read` at the nearest position inside `x`, or `fill` if this one is outside."""
        sizes, margins = zip(position, x.type.shape, strict=True), _margins(x, position)
        if any(margin.high < 0 for margin in margins):
            return self.b.literal(fill, working_dtype(x.dtype))
        if cell and any(margin.mentions(LANE) for margin in margins):
            return None
        value = read(tuple(clamp(at, 0, size - 1) for at, size in sizes))
        if value is None or not margins:
            return value
        return where(self.b.all_hold(*margins), value, self.b.literal(fill, value.dtype))

    def _across_edge(self, x: Tensor, cell: Cell, fill: float) -> Value | None:
        """A cell whose lanes may lie partly in the padding around `x`."""
        b, margins = self.b, _margins(x, cell.position)
        filler = splat(b.literal(fill, working_dtype(x.dtype)), cell.lanes)
        if any(margin.high < 0 for margin in margins):
            return filler
        if x.dtype == "int64" or not all(margin.linear_in(LANE) for margin in margins):
            return None

        def inside(part: Cell) -> Value:
            sizes = zip(part.position, x.type.shape, strict=True)
            position = tuple(at.within(0, size - 1) for at, size in sizes)
            return self.load(x, part.at(*position))

        ends = [[margin.substituted(LANE, at) for at in (0, cell.count - 1)] for margin in margins]
        if not any(first.terms for first, _ in ends):
            kept = [n for n in range(cell.count) if all(m.substituted(LANE, n).constant >= 0 for m in margins)]
            if not kept:
                return filler
            position = tuple(at.substituted(LANE, lane(len(kept)) + kept[0]) for at in cell.position)
            found = splat(inside(Cell(position, cell.lanes, len(kept))), cell.lanes)
            lanes = range(cell.count)
            return shuffles.picked([(found, n - kept[0]) if n in kept else (filler, n) for n in lanes], cell.lanes)
        nearest, furthest = zip(*(sorted(pair, key=lambda end: end.constant) for pair in ends), strict=True)
        result, slow = b.variable(filler, "padded"), b.slow_accesses
        for _ in b.provided(*furthest, -1 - reduce(minimum, nearest)):
            b.assign(result, self._by_lanes(cell, x.dtype, lambda: self._one_padded(x, cell.position, fill)))
        b.slow_accesses = slow + SHUFFLED_ACCESS  # few cells lie across the edge
        for _ in b.provided(*nearest):
            b.assign(result, splat(inside(cell), cell.lanes))
        return result

    def _one_padded(self, x: Tensor, position: Position, fill: float) -> Value | None:
        return self.padded(x, position, fill, lambda inside: self._read(x, inside, None), None)

    def store(self, tensor: Tensor, tile: Tile, values: Values) -> None:
        pointer, encoding = self.pointer(tensor), self.layout.encoding(tensor)
        pieces, spread = [], []
        for cells, row in zip(tile, values, strict=True):
            for cell, value in zip(cells, row, strict=True):
                offset = self.layout.offset(tensor, cell.position)
                if cell.count == 1:
                    scalar = convert(storage.element(value, 0), working_dtype(tensor.dtype))
                    storage.store(pointer, encoding, [Piece(offset, scalar, 1)])
                elif _is_contiguous(offset) and encoding.dtype != "int64":
                    pieces.append(Piece(first_lane(offset), splat(value, cell.lanes), cell.count))
                else:
                    spread.append(Piece(offset, splat(value, cell.lanes), cell.count))
        for group in _side_by_side(spread):
            pieces += self._turned(pointer, encoding, group)
        if pieces:
            storage.store(pointer, encoding, pieces)

    def _turned(self, pointer: Value, encoding: Encoding, group: list[Piece]) -> list[Piece]:
        """Vectors whose lanes are apart, as runs that are whole in memory. Or it scatters them, and gives none."""
        b, (offset, first, count) = self.b, group[0]
        pattern = pattern_of(offset, count) if len(group) > 1 and encoding.dtype != "int64" else None
        if pattern:
            dense = max(pattern.steps) - min(pattern.steps) == len(group) * (count - 1)
            if dense or len(group) == first.lanes or (len(group) > 2 and b.has("store_part", first)):
                pieces = shuffles.as_pieces(pattern, [piece.value for piece in group])
                b.slow_accesses += SHUFFLED_ACCESS * (len(pieces) + len(group)) / count
                return pieces
        for piece in group:
            self._scatter(pointer, piece.offset, encoding, piece.value, piece.count)
        return []

    def _scatter(self, pointer: Value, offset: Index, encoding: Encoding, value: Value, count: int) -> None:
        self.b.slow_accesses += 1
        plain, spread = Encoding(value.dtype), self.b.array(value.dtype, value.lanes, "scattered")
        storage.store(spread, plain, [Piece(Index(), value, value.lanes)])
        for at in self.b.loop(LANE, 0, count):
            storage.store(pointer, encoding, [Piece(offset, storage.load(spread, at, plain, 1, 1), 1)])


@dataclass(frozen=True)
class Stored:
    """A tensor in memory, as a stage's Source or Sink."""

    memory: Memory
    tensor: Tensor

    def load(self, cell: Cell) -> Value:
        return self.memory.load(self.tensor, cell)

    def words(self, cell: Cell) -> Value:
        return self.memory.words(self.tensor, cell)

    def store(self, tile: Tile, values: Values) -> None:
        self.memory.store(self.tensor, tile, values)


def _margins(x: Tensor, position: Position) -> list[Index]:
    """The distances to those of x's edges that the position may lie beyond."""
    sizes = zip(position, x.type.shape, strict=True)
    return [margin for at, size in sizes for margin in (at, size - 1 - at) if margin.low < 0]


def _side_by_side(pieces: list[Piece]) -> list[list[Piece]]:
    """Groups in which each piece lies one element past the last, of no more pieces than they have lanes."""
    groups: dict[tuple[Index, int], list[Piece]] = {}
    for piece in pieces:
        before = piece.offset - 1, piece.count
        joins = 0 < len(groups.get(before, ())) < piece.value.lanes
        groups[piece.offset, piece.count] = [*(groups.pop(before) if joins else ()), piece]
    return list(groups.values())


def _is_contiguous(offset: Index) -> bool:
    line = offset.linear_in(LANE)
    return line is not None and (line[1] == 1 or not offset.mentions(LANE))


def _repeated(values: Array, position: Position, shape: Shape) -> Array:
    """Lanes that run over several pixels meet a constant for each channel again and again, so it is kept repeated."""
    for axis in reversed(range(len(shape) - values.ndim + 1)):
        if math.prod(shape[axis:]) <= LARGEST_REPEATED_CONSTANT and _is_contiguous(
            ravel(position[axis:], shape[axis:])
        ):
            return np.broadcast_to(values, shape[axis:])
    return values
