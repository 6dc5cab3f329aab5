"""Between a depthwise convolution and a pool over blocks: each item's total, in place of its pixels."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from dynfuse.codegen.gpu.buffers import LocalBuffer
from dynfuse.codegen.gpu.frame import Area
from dynfuse.codegen.tile import Cell, Tile, Values
from dynfuse.codegen.values import Value, combine, where
from dynfuse.ir.index import Index
from dynfuse.ir.types import Shape, ceil_div


@dataclass
class Totals(LocalBuffer):
    """It takes items of `item` pixels, none of which crosses a `block`, and gives the totals of an `area` of blocks."""

    empty: float
    combination: str
    block: Shape
    item: Shape

    def __post_init__(self) -> None:
        self.parts = (1, *map(ceil_div, self.block, self.item))  # of a block, along each axis
        self.area = Area(*(tuple(map(operator.mul, own, self.parts)) for own in self.area))
        super().__post_init__()

    def _combined(self, values: Iterable[Value]) -> Value:
        return reduce(partial(combine, self.combination), values)

    def _of_those_inside(self, values: Sequence[Value], room: Index) -> Value:
        """The first is inside its block, and so are `room` more."""
        tests = (self.b.all_hold(room - n) for n in range(min(len(values), room.high + 1)))
        return self._combined(
            x if test is None else where(test, x, self.empty) for x, test in zip(values, tests, strict=False)
        )

    def store(self, tile: Tile, values: Values) -> None:
        for v, cell in enumerate(tile[0]):
            (image, *pixel, channel), (rows, columns) = cell.position, self.item
            axes = list(zip(pixel, self.block, self.item, self.parts[1:], strict=True))
            places = (at // block * parts + at % block // item for at, block, item, parts in axes)
            down, across = (block - 1 - at % block for at, block, _, _ in axes)
            by_row = [[own[v] for own in values[y * columns :][:columns]] for y in range(rows)]
            total = self._of_those_inside([self._of_those_inside(row, across) for row in by_row], down)
            super().store([[cell.at(image, *places, channel)]], [[total]])

    def load(self, cell: Cell) -> Value:
        (image, y, x, channel), (_, down, across), part = cell.position, self.parts, super().load
        return self._combined(
            part(cell.at(image, y * down + n, x * across + m, channel)) for n, m in np.ndindex(down, across)
        )
