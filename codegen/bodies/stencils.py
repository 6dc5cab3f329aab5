"""Pools and resizing, and the padding that each windowed component expects of its source."""

import math
from collections.abc import Iterator

import numpy as np

from dynfuse.codegen import storage
from dynfuse.codegen.builder import Builder
from dynfuse.codegen.maths import KernelMaths
from dynfuse.codegen.memory import Memory
from dynfuse.codegen.storage import Encoding
from dynfuse.codegen.tile import Cell, Source, Tile, Values
from dynfuse.codegen.values import Value, combine, convert, splat, where
from dynfuse.ir.components.stencils import Pool, Resize
from dynfuse.ir.dag import Tensor
from dynfuse.ir.index import Index
from dynfuse.ir.types import Array, integer_range, is_float, working_dtype

LONGEST_UNROLLED = 3  # taps along one axis


def lowest(dtype: str) -> float:
    return -math.inf if is_float(dtype) else integer_range(dtype)[0]


def padding_of(tensor: Tensor) -> float:
    x = tensor.inputs[0].type
    if isinstance(tensor.component, Pool) and tensor.component.function == "max":
        return lowest(x.dtype)
    return x.zero_point if not x.quant or x.quant.channels == 1 else 0


def _taps(b: Builder, label: str, count: int) -> Iterator[Index]:
    return map(Index, range(count)) if count <= LONGEST_UNROLLED else b.loop(label, 0, count)


def pooling(component: Pool, dtype: str) -> tuple[float, str]:
    """What a total starts from, and the way to `combine` it with a value."""
    return (lowest(dtype), "maximum") if component.function == "max" else (0, "sum")


def pool(memory: Memory, tensor: Tensor, tile: Tile, source: Source, from_totals: bool = False) -> Values:
    """With `from_totals`, the source has already pooled each row into its first column."""
    b, component, x = memory.b, tensor.component, tensor.inputs[0].type
    assert isinstance(component, Pool)
    (rows, columns), largest = component.slides(x), component.function == "max"
    cells, (first, combination) = [cell for cells in tile for cell in cells], pooling(component, x.dtype)
    start = b.literal(first, working_dtype(x.dtype))

    def fresh(label: str) -> list[Value]:
        return [b.variable(splat(start, cell.lanes), label) for cell in cells]

    def include(total: Value, value: Value) -> None:
        b.assign(total, combine(combination, total, value))

    totals = fresh("pooled")
    for tap_y in _taps(b, "tap_y", rows.size):
        by_rows = rows.size > LONGEST_UNROLLED and not (largest or from_totals)  # a long float sum would lose digits
        partials = fresh("row") if by_rows else totals
        for tap_x in _taps(b, "tap_x", 1 if from_totals else columns.size):
            for cell, part in zip(cells, partials, strict=True):
                n, y, column, channel = cell.position
                include(part, source.load(cell.at(n, rows.source(y, tap_y), columns.source(column, tap_x), channel)))
        for total, part in zip(totals, partials, strict=True) if by_rows else ():
            include(total, part)
    results = iter([pooled(memory, tensor, cell, total) for cell, total in zip(cells, totals, strict=True)])
    return [[next(results) for _ in cells] for cells in tile]


def pooled(memory: Memory, tensor: Tensor, cell: Cell, total: Value) -> Value:
    """A pool's result, from the maximum or the sum of its whole window's stored values."""
    component, x = tensor.component, tensor.inputs[0].type
    assert isinstance(component, Pool)
    if component.function == "max":
        return total if is_float(x.dtype) else total.within(*integer_range(x.dtype))
    rows, columns = component.slides(x)
    area, m = rows.size * columns.size, KernelMaths(memory, cell, tensor.type.shape)
    if not is_float(x.dtype):
        low, high = integer_range(x.dtype)
        total = total.within(area * low, area * high) - area * x.zero_point
    if component.function == "sum":
        return total
    counts = [slide.counts(component.count_padding) for slide in (rows, columns)]
    if all((along == along[0]).all() for along in counts):
        count = m.value(max(int(counts[0][0] * counts[1][0]), 1))
    else:
        count = m.maximum(m.constant(counts[0][:, None, None], "rows") * m.constant(counts[1][:, None], "columns"), 1)
    if is_float(x.dtype):
        return total / convert(count, "float32")
    total += count * x.zero_point
    size = m.quotient(abs(total) + (count >> 1 if count.number is None else count.number // 2), count)
    return where(total < 0, -size, size).within(*integer_range(x.dtype))


def resize(memory: Memory, tensor: Tensor, tile: Tile, source: Source) -> Values:
    component, x = tensor.component, tensor.inputs[0].type
    assert isinstance(component, Resize)
    samples = [component.samples(x, axis) for axis in (0, 1)]

    def entry(table: Array, at: Index, label: str) -> Value:
        table = table.astype(np.float32 if table.dtype.kind == "f" else np.int32)
        return storage.load(memory.data(table, label), at, Encoding(table.dtype.name), 1, 1)

    def neighbour(axis: int, side: int, at: Index) -> Index:
        found = entry(samples[axis][side], at, ("source_rows", "source_columns")[axis])
        return memory.b.index(found, 0, x.shape[1 + axis] - 1)

    def resized(cell: Cell) -> Value:
        n, y, column, channel = cell.position
        sides = (0,) if component.mode == "nearest" else (0, 1)
        corners = [
            source.load(cell.at(n, neighbour(0, down, y), neighbour(1, right, column), channel))
            for right in sides
            for down in sides
        ]
        if component.mode == "nearest":
            return corners[0]
        shares = entry(samples[0][2], y, "row_shares"), entry(samples[1][2], column, "column_shares")
        blended: Value = component.blend(KernelMaths(memory, cell, tensor.type.shape), x.dtype, [*corners], *shares)
        return blended

    return [[resized(cell) for cell in cells] for cells in tile]
