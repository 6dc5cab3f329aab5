"""Row reductions: a few sweeps over the reduced axes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dynfuse.codegen import storage
from dynfuse.codegen.bodies.stencils import lowest
from dynfuse.codegen.maths import KernelMaths
from dynfuse.codegen.memory import Memory
from dynfuse.codegen.tile import Cell, Source, lane
from dynfuse.codegen.values import Value, as_bits, as_float, convert, extreme, splat, where
from dynfuse.ir import formulas
from dynfuse.ir.components.reductions import ArgMax, Normalize, Reduce, Reduction, Softmax
from dynfuse.ir.dag import Tensor
from dynfuse.ir.index import Index, unravel
from dynfuse.ir.kernel import Kind
from dynfuse.ir.types import integer_range, is_float, working_dtype

BLOCK = 32  # vectors that are summed apart, which keeps a long float sum accurate

Term = Callable[[Value, Value], Value]  # of an element and its number along the row


def combine(op: str, a: Value, b: Value) -> Value:
    return a + b if op == "sum" else extreme(op, a, b)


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

    def cell(self, start: Index, count: int) -> Cell:
        along = iter(unravel(start + lane(count), [self.x.shape[axis] for axis in self.axes]))
        position = tuple(next(along) if axis in self.axes else at for axis, at in enumerate(self.result.position))
        return Cell(position, self.lanes, count) if self.lanes > 1 else self.result.at(*position)

    def cells(self) -> Iterator[Cell]:
        for start, count in self.b.tiles("along", self.length, self.lanes, unroll=None):
            yield self.cell(start, count)

    def fold(self, op: str, identity: Value, term: Term) -> Value:
        """The "sum", "maximum" or "minimum" of a term over the row."""
        b, empty = self.b, splat(identity, max(self.lanes, self.result.lanes))
        total = b.variable(empty, op)
        for first, size in b.tiles("block", self.length, BLOCK * self.lanes):
            partial = b.variable(empty, "partial") if size < self.length else total
            for start, count in b.tiles("along", size, self.lanes, unroll=None):
                b.assign(partial, combine(op, partial, self.term_at(first + start, count, empty, term)))
            if partial is not total:
                b.assign(total, combine(op, total, partial))
        return self.across_lanes(op, total)

    def term_at(self, start: Index, count: int, empty: Value, term: Term) -> Value:
        number = convert(self.b.scalar(start), "int32")
        if self.lanes == 1:
            return term(self.source.load(self.cell(start, 1)), number)
        numbers = self.b.op("lane_numbers", kind=Kind("int32", self.lanes), variant="int32")
        value = term(self.source.load(self.cell(start, count)), numbers + number)
        return value if count == self.lanes else where(numbers < count, value, empty)

    def across_lanes(self, op: str, total: Value) -> Value:
        if self.lanes == 1:
            return total
        for step in reversed(range(self.lanes.bit_length() - 1)):
            turned = self.b.op("rotate", as_bits(total), n=1 << step)
            total = combine(op, total, as_float(turned) if total.dtype == "float32" else turned)
        return storage.element(total, 0)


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
            yield from ((cell, (row.source.load(cell) - mean) * scale) for cell in row.cells())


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
    top, m = _top(row), _maths(row, row.result)
    share = (1.0 / _sum(row, lambda x, _: m.exp((x - top) * component.beta))).named("share")
    yield from ((cell, m.exp((row.source.load(cell) - top) * component.beta) * share) for cell in row.cells())


def _byte_softmax(row: Row, component: Softmax) -> Iterator[tuple[Cell, Value]]:
    top, m, table, bits = _top(row), _maths(row, row.result), component.table(row.x), component.half_bits(row.x)
    high = _sum(row, lambda x, _: m.lookup(table, top - x) >> bits)
    low = _sum(row, lambda x, _: m.lookup(table, top - x) & 2**bits - 1)
    for cell in row.cells():
        yield cell, component.share(m, row.x, m.lookup(table, top - row.source.load(cell)), high, low)
