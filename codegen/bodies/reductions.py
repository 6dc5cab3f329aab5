"""Row reductions: a few sweeps over the reduced axes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from dynfuse.codegen import shuffles, storage
from dynfuse.codegen.approximations import exp_of_negative
from dynfuse.codegen.bodies.maps import Sinks, finish_tile
from dynfuse.codegen.bodies.stencils import lowest
from dynfuse.codegen.builder import LANE
from dynfuse.codegen.maths import KernelMaths
from dynfuse.codegen.memory import Memory
from dynfuse.codegen.storage import Encoding, Piece
from dynfuse.codegen.tile import Cell, Source, lane
from dynfuse.codegen.values import Value, as_bits, as_float, combine, convert, splat, where
from dynfuse.ir import formulas
from dynfuse.ir.components.reductions import ArgMax, Normalize, Reduce, Reduction, Softmax
from dynfuse.ir.dag import Tensor
from dynfuse.ir.index import Index, unravel
from dynfuse.ir.kernel import Kind
from dynfuse.ir.types import integer_range, is_float, round_up, working_dtype
from dynfuse.ir.units import Stage

BLOCK = 64  # vectors that are summed apart, which keeps a long float sum accurate
GROUP = 4  # vectors that are combined among themselves first, so that they need not wait for the running total
SHORT_ROW = 16  # vectors, which stay in registers from one sweep to the next
LONGEST_TURNED = 32  # elements of a row that is turned, so that each lane has a row of its own
LONGEST_STRIDED = 4  # and of one that is simply loaded with a stride
LARGEST_KEPT = 4096  # exponentials that wait on the stack for their sum

Term = Callable[[Value, Value], Value]  # of an element and its number along the row


def _in_pairs(op: str, terms: Sequence[Value]) -> Value:
    half = len(terms) // 2
    return combine(op, _in_pairs(op, terms[:half]), _in_pairs(op, terms[half:])) if half else terms[0]


@dataclass
class Row:
    """The elements that reduce to the cell `result`. They are read `lanes` at a time, or, if that is 1, in vectors
    that lie across the row like `result`'s own.
    """

    memory: Memory
    tensor: Tensor
    source: Source
    result: Cell
    lanes: int

    def __post_init__(self) -> None:
        assert isinstance(self.tensor.component, Reduction)
        self.b, self.axes, self.x = self.memory.b, self.tensor.component.axes, self.tensor.inputs[0].type
        self.length = self.tensor.component.length(self.x)
        self.width = max(self.lanes, self.result.lanes)
        is_last = self.axes == (self.x.rank - 1,)
        self.is_turned = is_last and self.lanes < self.width and LONGEST_STRIDED < self.length <= LONGEST_TURNED
        self.is_short = self.is_turned or self.length <= SHORT_ROW * self.lanes
        self.start = Index()  # of the vector whose term is being computed
        self._loaded: dict[Cell, Value] = {}

    def cell(self, start: Index, count: int) -> Cell:
        along = iter(unravel(start + lane(count), [self.x.shape[axis] for axis in self.axes]))
        position = tuple(next(along) if axis in self.axes else at for axis, at in enumerate(self.result.position))
        return Cell(position, self.lanes, count) if self.lanes > 1 else self.result.at(*position)

    def _vectors(self, start: Index, size: int) -> list[tuple[Index, int]]:
        return [(start + done, min(self.lanes, size - done)) for done in range(0, size, self.lanes)]

    def spans(self) -> Iterator[tuple[Index, int]]:
        """Each vector's start and size: in a loop, unless the row is short."""
        if self.is_short:
            return iter(self._vectors(Index(), self.length))
        return self.b.tiles("along", self.length, self.lanes, unroll=None)

    def cells(self) -> Iterator[Cell]:
        return (self.cell(start, count) for start, count in self.spans())

    def load(self, cell: Cell) -> Value:
        if not self.is_short:
            return self.source.load(cell)
        if cell not in self._loaded:
            self._loaded |= self._turned(cell) if self.is_turned else {cell: self.source.load(cell)}
        return self._loaded[cell]

    def _turned(self, cell: Cell) -> dict[Cell, Value]:
        """A vector is read from each lane's row, and they are transposed."""
        *pixel, channel = cell.position
        first = channel.constant - channel.constant % self.width
        count = min(self.width, self.length - first)
        pixels = ([at.substituted(LANE, row) for at in pixel] for row in range(cell.count))
        rows = [self.source.load(Cell((*own, lane(count) + first), self.width, count)) for own in pixels]
        columns = shuffles.transposed([splat(row, self.width) for row in rows])
        return {cell.at(*pixel, Index(first + n)): shuffles.picked(columns[n], self.width) for n in range(count)}

    def fold(self, op: str, identity: Value, term: Term) -> Value:
        """A term over the row, combined by `op`."""
        b, empty = self.b, splat(identity, self.width)

        def group(start: Index, size: int) -> Value:
            terms = [splat(self.term_at(*span, empty, term), self.width) for span in self._vectors(start, size)]
            return _in_pairs(op, terms or [empty])

        if self.is_short:
            return self.across_lanes(op, group(Index(), self.length))
        total = b.variable(empty, op)
        for first, size in b.tiles("block", self.length, BLOCK * self.lanes):
            partial = b.variable(empty, "partial") if size < self.length else total
            for start, count in b.tiles("along", size, GROUP * self.lanes):
                b.assign(partial, combine(op, partial, group(first + start, count)))
            if partial is not total:
                b.assign(total, combine(op, total, partial))
        return self.across_lanes(op, total)

    def term_at(self, start: Index, count: int, empty: Value, term: Term) -> Value:
        number, self.start = convert(self.b.scalar(start), "int32"), start
        if self.lanes == 1:
            return term(self.load(self.cell(start, 1)), number)
        numbers = self.b.op("lane_numbers", kind=Kind("int32", self.lanes), variant="int32")
        value = term(self.load(self.cell(start, count)), numbers + number)
        return value if count == self.lanes else where(numbers < count, value, empty)

    def across_lanes(self, op: str, total: Value) -> Value:
        if self.lanes == 1:
            return total
        for step in reversed(range(self.lanes.bit_length() - 1)):
            turned = self.b.op("rotate", as_bits(total), n=1 << step)
            total = combine(op, total, as_float(turned) if total.dtype == "float32" else turned)
        return storage.element(total, 0)


def finish_row(row: Row, stage: Stage, sinks: Sinks) -> None:
    """The reduction, and the stage's maps and stores. A short row's results make one tile."""
    results = reduce_row(row)
    for group in [list(results)] if row.is_short else ([result] for result in results):
        finish_tile(row.memory, stage, [[cell for cell, _ in group]], [[value for _, value in group]], sinks)


def reduce_row(row: Row) -> Iterator[tuple[Cell, Value]]:
    """The results, which are yielded inside a loop if there is one for each element."""
    match component := row.tensor.component:
        case Reduce():
            yield row.result, _reduced(row, component.function)
        case ArgMax():
            top, none = _top(row), -1 if component.last else row.length
            found = row.fold(
                "maximum" if component.last else "minimum",
                row.b.literal(none, "int32"),
                lambda x, number: where((x == top) | (x != x) if is_float(row.x.dtype) else x == top, number, none),
            )
            yield row.result, found
        case Softmax():
            yield from _softmax(row, component) if is_float(row.x.dtype) else _byte_softmax(row, component)
        case Normalize():
            mean = _sum(row, lambda x, _: x) / float(row.length)
            variance = _sum(row, lambda x, _: (x - mean) * (x - mean)) / float(row.length)
            scale = (1.0 / row.b.op("sqrt", variance + component.epsilon)).named("scale")
            yield from ((cell, (row.load(cell) - mean) * scale) for cell in row.cells())


def _maths(row: Row, cell: Cell) -> KernelMaths:
    return KernelMaths(row.memory, cell, row.tensor.type.shape)


def _sum(row: Row, term: Term) -> Value:
    return row.fold("sum", row.b.literal(0, working_dtype(row.x.dtype)), term)


def _top(row: Row) -> Value:
    return row.fold("maximum", row.b.literal(lowest(row.x.dtype), working_dtype(row.x.dtype)), lambda x, _: x)


def _reduced(row: Row, function: str) -> Value:
    x = row.x
    if function == "max":
        return _top(row)
    if function == "min":
        highest = math.inf if is_float(x.dtype) else integer_range(x.dtype)[1]
        return row.fold("minimum", row.b.literal(highest, working_dtype(x.dtype)), lambda value, _: value)
    total = _sum(row, lambda value, _: value)
    if is_float(x.dtype):
        return total / float(row.length) if function == "mean" else total
    total -= x.zero_point * row.length
    result = _maths(row, row.result).quotient(total, row.length) if function == "mean" else total
    return formulas.wrap(result, row.tensor.dtype)  # type: ignore[no-any-return]


def _softmax(row: Row, component: Softmax) -> Iterator[tuple[Cell, Value]]:
    """A NaN makes the sum NaN, whether or not the peak saw it."""
    b, plain = row.b, Encoding("float32")
    top = row.fold("peak", b.literal(-math.inf, "float32"), lambda x, _: x)
    spacing = row.width // row.lanes
    size = round_up(row.length, row.lanes) * spacing
    keeps = not (row.is_short or b.isa.is_opencl) and size <= LARGEST_KEPT
    kept = b.declare("array", kind=Kind("float32", 1, "private", True), n=size, label="powers") if keeps else None

    def power(x: Value, _: object = None) -> Value:
        value = splat(exp_of_negative((x - top) * component.beta), row.width)
        if kept is not None:
            storage.store(kept, plain, [Piece(row.start * spacing, value, row.width)])
        return value

    share = (1.0 / _sum(row, power)).named("share")
    for start, count in row.spans():
        cell = row.cell(start, count)
        if kept is None:
            yield cell, power(row.load(cell)) * share
        else:
            yield cell, storage.load(kept, start * spacing, plain, row.width, row.width) * share


def _byte_softmax(row: Row, component: Softmax) -> Iterator[tuple[Cell, Value]]:
    top, m, table, bits = _top(row), _maths(row, row.result), component.table(row.x), component.half_bits(row.x)
    high = _sum(row, lambda x, _: m.lookup(table, top - x) >> bits)
    low = _sum(row, lambda x, _: m.lookup(table, top - x) & 2**bits - 1)
    for cell in row.cells():
        yield cell, component.share(m, row.x, m.lookup(table, top - row.load(cell)), high, low)
