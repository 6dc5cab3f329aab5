"""Contractions whose sums are held in pairs until they finish: of pixels, of steps, or of half-precision numbers."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from dynfuse.codegen import shuffles
from dynfuse.codegen.bodies.contraction import ContractionBody, Tap
from dynfuse.codegen.bodies.outliers import OutlierBody
from dynfuse.codegen.bodies.weighted import Sums
from dynfuse.codegen.memory import FILTERS
from dynfuse.codegen.tile import Cell, Source, Tile, Values, lane
from dynfuse.codegen.values import Value, as_float, splat
from dynfuse.ir.index import Index
from dynfuse.ir.kernel import Kind
from dynfuse.ir.types import ceil_div, round_up


class PixelPairBody(ContractionBody):
    """For a multiply of 2 pixels by 2 channels over two steps, as Arm's smmla is. A run has an even number of steps.

    Of two pixels' sums, the first holds a vector's lower channels for both pixels, and the second its upper ones.
    """

    @cached_property
    def _packed_weights(self) -> Value:
        """Of two steps, likewise, the first holds the lower channels for both steps."""
        packed = self.interleaved(self.blocks())
        split = packed.reshape(len(packed), -1, 2, packed.shape[2], 2, 2, self.atom.k)
        paired = np.ascontiguousarray(split.transpose(0, 1, 4, 3, 5, 2, 6))
        return self.memory.data(paired, FILTERS, self.atom.w, key=(self.tensor, "packed"))

    def accumulate(
        self, tile: Tile, sums: Sums, source: Source, part: tuple[Index, int] | None = None, unroll: int = 1
    ) -> None:
        if len(tile) % 2:
            tile, sums = [*tile, tile[-1]], [*sums, [self.b.variable(total, "spare") for total in sums[-1]]]
        self._swap_halves(sums)
        super().accumulate(tile, sums, source, part, unroll)
        self._swap_halves(sums)

    def _swap_halves(self, sums: Sums) -> None:
        for upper, lower in zip(sums[::2], sums[1::2], strict=True):
            for pair in zip(upper, lower, strict=True):
                halves = [self.b.op("join_halves", *pair, n=half) for half in (1, 2)]
                for total, value in zip(pair, halves, strict=True):
                    self.b.assign(total, value)

    def step(self, tile: Tile, sums: Sums, source: Source, tap: Tap, first: Index, count: int) -> None:
        self.prefetch(tap, first, count)
        channels = (first + lane(count)) * self.atom.k
        words = [source.words(Cell(self.input_position(cells[0], tap, channels), self.words, count)) for cells in tile]
        pairs = list(zip(words[::2], words[1::2], strict=True))
        joined = [[self.b.op("join_halves", *pair, n=half + 1) for pair in pairs] for half in range(count // 2)]
        for done in range(count):
            for v, w in enumerate(self._weights(tile[0], tap, first + done)):
                for x, row in zip(joined[done // 2], sums[done % 2 :: 2], strict=True):
                    self.b.assign(row[v], self.b.op("dot_pixel_pairs", x, w, row[v]))


class PixelPairOutlierBody(OutlierBody, PixelPairBody):
    """The outliers' steps come after the sums are apart again."""


class _TwoLaneBody(ContractionBody):
    """Each channel takes two lanes, and x is two neighbouring words, repeated.

    Channels then come in half vectors, so 24 of them waste no lanes of 16, and one load of x serves twice the lanes.
    """

    def _zeros(self, tile: Tile) -> Sums:
        zero = splat(self.b.literal(0, self.atom.sums), self.lanes)
        halves = ceil_div(2 * sum(cell.count for cell in tile[0]), self.lanes)
        return [[self.b.variable(zero, f"sum{p}_{half}") for half in range(halves)] for p in range(len(tile))]

    def _add_pairs(self, tile: Tile, sums: Sums, source: Source, tap: Tap, first: Index, words: int = 2) -> None:
        start = self.weight_index(tile[0][0], tap, first)[0] * self.step_lanes
        weights = [self.load_weights(start + half * self.lanes) for half in range(len(sums[0]))]
        for cells, row in zip(tile, sums, strict=True):
            x = source.words(Cell(self.input_position(cells[0], tap, first * self.atom.k), 1, 1))
            x = (
                self.b.op("load_pair", *x.inputs, kind=Kind("int32", self.lanes))
                if words == 2
                else splat(x, self.lanes)
            )
            for total, w in zip(row, weights, strict=True):
                self.add_product(total, as_float(x) if self.atom.k == 1 else x, w)

    def _side(self, row: Sequence[Value], vector: int, side: int) -> Value:
        """The first or the second lane of each of a vector's channels."""
        lanes = [(half, at) for half in row[2 * vector : 2 * vector + 2] for at in range(self.lanes)]
        return shuffles.picked(lanes[side::2], self.lanes)


class StepPairBody(_TwoLaneBody):
    """A channel's lanes are for the even and the odd steps of a run. Only a run of floats may have one left over.

    Both lanes then take half of its weight, since a weight of zero would turn an infinity into NaN.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.run_steps = round_up(self.run_steps, 2)

    @cached_property
    def _packed_weights(self) -> Value:
        blocks = self.blocks()
        if blocks.shape[-1] < self.run_steps:
            blocks = np.concatenate([blocks[..., :-1], *[blocks[..., -1:] / 2] * 2], axis=-1)
        packed = self.interleaved(blocks)
        paired = np.ascontiguousarray(packed.reshape(len(packed), -1, 2, self.block, self.atom.k).swapaxes(2, 3))
        return self.memory.data(paired, FILTERS, self.atom.w, key=(self.tensor, "packed"))

    def start(self, tile: Tile) -> Sums:
        return self._zeros(tile)

    def step(self, tile: Tile, sums: Sums, source: Source, tap: Tap, first: Index, count: int) -> None:
        self.prefetch(tap, first, count)
        self._add_pairs(tile, sums, source, tap, first, count)

    def finish(self, tile: Tile, sums: Values) -> Values:
        totals = [
            [self._side(row, v, 0) + self._side(row, v, 1) + self.first_sum(cell) for v, cell in enumerate(cells)]
            for cells, row in zip(tile, sums, strict=True)
        ]
        return super().finish(tile, totals)


class NeighbourPairBody(_TwoLaneBody):
    """A channel's lanes are for two pixels, whose words the source keeps side by side. A tile starts on such a pair."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.step_lanes *= 2

    @cached_property
    def _packed_weights(self) -> Value:
        packed = self.interleaved(self.blocks())
        doubled = packed.reshape(len(packed), -1, self.block, self.atom.k).repeat(2, axis=2)
        return self.memory.data(doubled, FILTERS, self.atom.w, key=(self.tensor, "packed"))

    def start(self, tile: Tile) -> Sums:
        return self._zeros(tile[::2])

    def step(self, tile: Tile, sums: Sums, source: Source, tap: Tap, first: Index, count: int) -> None:
        self.prefetch(tap, first, count)
        self._add_pairs(tile[::2], sums, source, tap, first)

    def finish(self, tile: Tile, sums: Values) -> Values:
        totals = [
            [self._side(sums[p // 2], v, p % 2) + self.first_sum(cell) for v, cell in enumerate(cells)]
            for p, cells in enumerate(tile)
        ]
        return super().finish(tile, totals)


class HalvesBody(ContractionBody):
    """Each lane holds two float16 sums, of the even and of the odd products. Only relaxed maths allows it."""

    def start(self, tile: Tile) -> Sums:
        zero = splat(self.b.literal(0, "float32"), self.lanes)
        return [[self.b.variable(zero, f"sum{p}_{v}") for v in range(len(cells))] for p, cells in enumerate(tile)]

    def finish(self, tile: Tile, sums: Values) -> Values:
        return [
            [self.b.op("add_halves", total) + self.first_sum(cell) for cell, total in zip(cells, row, strict=True)]
            for cells, row in zip(tile, sums, strict=True)
        ]
