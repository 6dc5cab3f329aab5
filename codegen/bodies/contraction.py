"""Convolutions and GEMMs. The reduction is a series of runs, each of input elements that lie side by side."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from dynfuse.codegen import storage
from dynfuse.codegen.bodies.weighted import Sums, WeightedSum, has_packed_weights, weight_zero_points
from dynfuse.codegen.isa.table import Atom
from dynfuse.codegen.memory import FILTERS, Memory
from dynfuse.codegen.storage import CACHE_LINE, Encoding
from dynfuse.codegen.tile import Cell, Source, Tile, Values, first_lane, lane
from dynfuse.codegen.values import Value
from dynfuse.ir.components.contractions import Contraction, Gemm
from dynfuse.ir.dag import Tensor
from dynfuse.ir.index import Index, Position, broadcast_position
from dynfuse.ir.types import Array, ceil_div, integer_range, item_size, round_up

LONGEST_UNROLLED = 3  # steps of a run, or taps of a row

Tap = tuple[Index, Index]


def weight_excess(tensor: Tensor, atom: Atom) -> Array | None:
    """What is added to each channel's centred weights to fit the atom's bytes, or None if they fit as they are.

    sum(x * w) is then sum(x * (w + excess)) - sum(x * excess), and the last is one more vector of sums.
    """
    if atom.w != "int8" or not has_packed_weights(tensor):
        return None
    excess = weight_zero_points(tensor) - (integer_range(tensor.inputs[1].dtype)[0] + 128)
    return excess if excess.any() else None


class ContractionBody(WeightedSum):
    """`block` channels' weights are interleaved, and x is loaded `words` at a time. With `whole_rows`, a run is a
    whole row of the window, and the source lets it run on from one pixel into the next.
    """

    def __init__(
        self,
        memory: Memory,
        tensor: Tensor,
        atom: Atom,
        lanes: int,
        block: int,
        words: int = 1,
        whole_rows: bool = False,
    ) -> None:
        super().__init__(memory, tensor, atom)
        assert isinstance(tensor.component, Contraction)
        self.component, self.lanes, self.block, self.words = tensor.component, lanes, block, words
        self.group_outputs, self.depth = tensor.type.shape[-1] // tensor.groups, tensor.depth
        self.runs_per_row = 1 if whole_rows else self.columns.size
        self.run_length = self.depth * (self.columns.size if whole_rows else 1)
        self.run_steps = ceil_div(self.run_length, atom.k)
        self.step_lanes = block + (0 if self.excess is None else lanes)
        self.ahead: tuple[Index, int] | None = None  # what to prefetch: the first byte, and the bytes for each step

    @cached_property
    def excess(self) -> Array | None:
        return weight_excess(self.tensor, self.atom)

    @property
    def fitted_filters(self) -> Array:
        """With the excess, if there is one."""
        return self.filters if self.excess is None else self.filters + self.excess[:, None, None, None]

    def blocked(self, filters: Array) -> Array:
        """As (block, channel of the block, run, element of the run), filled out with zeros."""
        groups, runs = self.component.groups, self.rows.size * self.runs_per_row
        filters = Encoding(self.atom.w).encoded(filters).reshape(groups, self.group_outputs, runs, self.run_length)
        spare = -self.group_outputs % self.block, -self.run_length % self.atom.k
        blocks = np.pad(filters, ((0, 0), (0, spare[0]), (0, 0), (0, spare[1])))
        return blocks.reshape(-1, self.block, *blocks.shape[2:])

    def blocks(self) -> Array:
        """The weights, `blocked`, with a vector more in each block if there is an excess."""
        blocks = self.blocked(self.fitted_filters)
        if self.excess is None:
            return blocks
        blocks = np.pad(blocks, ((0, 0), (0, self.lanes), (0, 0), (0, 0)))
        blocks[:, self.block :, :, : self.run_length] = self.excess[0] if self.excess.size == 1 else 1
        return blocks

    def interleaved(self, blocks: Array) -> Array:
        """As (block, step, vector, lane, k)."""
        split = blocks.reshape(len(blocks), -1, self.lanes, blocks[0, 0].size // self.atom.k, self.atom.k)
        return np.ascontiguousarray(split.transpose((0, 3, 1, 4, 2) if self.atom.planar else (0, 3, 1, 2, 4)))

    @cached_property
    def _packed_weights(self) -> Value:
        return self.memory.data(self.interleaved(self.blocks()), FILTERS, self.atom.w, key=(self.tensor, "packed"))

    @property
    def block_bytes(self) -> int:
        return self.rows.size * self.runs_per_row * self.run_steps * self.step_bytes

    @property
    def step_bytes(self) -> int:
        return self.step_lanes * self.atom.k * item_size(self.atom.w)

    def start(self, tile: Tile) -> Sums:
        sums = super().start(tile)
        for p, row in enumerate(sums if self.excess is not None else ()):
            row.append(self.b.variable(row[0] & 0, f"excess{p}"))
        return sums

    def finish(self, tile: Tile, sums: Values) -> Values:
        if (excess := self.excess) is not None:
            sums = [
                [
                    total - (row[-1] if excess.size == 1 else row[-1] * self.maths(cell).constant(excess, "excesses"))
                    for cell, total in zip(cells, row, strict=False)
                ]
                for cells, row in zip(tile, sums, strict=True)
            ]
        return super().finish(tile, sums)

    def accumulate(
        self, tile: Tile, sums: Sums, source: Source, part: tuple[Index, int] | None = None, unroll: int = 1
    ) -> None:
        """Over the whole reduction, or over the `part` (first, count) of the input's channels."""
        first, length = part or (Index(), self.run_length)
        with self.running(sums) as running:
            for y in self.b.loop("tap_y", 0, self.rows.size, unroll=1):
                for x in self._counted("tap_x", self.runs_per_row, length <= self.atom.k * self.words):
                    self.run(tile, running, source, (y, x), (first, length), unroll)

    def run(self, tile: Tile, sums: Sums, source: Source, tap: Tap, part: tuple[Index, int], unroll: int = 1) -> None:
        for done, count in self._loads(ceil_div(part[1], self.atom.k), unroll):
            self.step(tile, sums, source, tap, part[0] // self.atom.k + done, count)

    def _counted(self, label: str, count: int, short: bool) -> Iterator[Index]:
        return (
            map(Index, range(count)) if short and count <= LONGEST_UNROLLED else self.b.loop(label, 0, count, unroll=1)
        )

    def _loads(self, steps: int, unroll: int) -> Iterator[tuple[Index, int]]:
        if steps > LONGEST_UNROLLED:
            return self.b.tiles("k", steps, self.words, unroll=unroll)
        return ((Index(done), min(self.words, steps - done)) for done in range(0, steps, self.words))

    def step(self, tile: Tile, sums: Sums, source: Source, tap: Tap, first: Index, count: int) -> None:
        """`count` steps of one run, with x loaded once for all of them."""
        self.prefetch(tap, first, count)
        for done in range(count):
            if self.step_lanes == 1 and self.packed and count > 1:  # a channel's steps then lie side by side
                runs = (self.load_weights(self.weight_index(cell, tap, first)[0], count) for cell in tile[0])
                weights = [storage.element(run, done) for run in runs]
            else:
                weights = self._weights(tile[0], tap, first + done)
            self.add_step(tile, sums, source, weights, tap, first, count, done)

    def prefetch(self, tap: Tap, first: Index, count: int) -> None:
        if self.ahead:
            start, stride = self.ahead
            number = (tap[0] * self.runs_per_row + tap[1]) * self.run_steps + first
            for line in range(0, stride * count, CACHE_LINE):
                offset = (start + number * stride + line) // item_size(self.atom.w)
                self.b.effect("prefetch", self.b.address(self._packed_weights, offset, "next_filters"))

    def add_step(
        self,
        tile: Tile,
        sums: Sums,
        source: Source,
        weights: Sequence[Value],
        tap: Tap,
        first: Index,
        count: int = 1,
        which: int = 0,
    ) -> None:
        """One step's weights by x, which is one of the `count` steps that are loaded from `first`."""
        k, lanes = self.atom.k, self.words if count > 1 else 1
        for cells, row in zip(tile, sums, strict=True):
            cell = Cell(self.input_position(cells[0], tap, (first + lane(count)) * k), lanes, count)
            x = self.centred(source.load(cell)) if k == 1 else source.words(cell)
            for total, w in zip(row, weights, strict=True):
                self.add_product(total, x, w, which if x.lanes > 1 else None)

    def input_position(self, output: Cell, tap: Tap, channel: Index) -> Position:
        if isinstance(self.component, Gemm):
            return (*broadcast_position(output.position[:-1], self.x.type.shape[:-1]), channel)
        n, y, x, own = output.position
        group = first_lane(own) // self.group_outputs if self.component.groups > 1 else 0
        return n, self.rows.source(y, tap[0]), self.columns.source(x, tap[1]), channel + group * self.depth

    def block_of(self, cell: Cell) -> tuple[Index, Index]:
        """Which block holds this cell's weights, and its lane there."""
        own, padded = first_lane(cell.position[-1]), round_up(self.group_outputs, self.block)
        if self.component.groups > 1:
            own += own // self.group_outputs * (padded - self.group_outputs)
        block = own // self.block if padded * self.component.groups > self.block else Index()
        return block, own - block * self.block

    def weight_index(self, cell: Cell, tap: Tap, step: Index) -> tuple[Index, Index]:
        """Which step holds this cell's weights, counted through all blocks, and its lane there."""
        block, within = self.block_of(cell)
        run = (block * self.rows.size + tap[0]) * self.runs_per_row + tap[1]
        return run * self.run_steps + step, within

    def _weights(self, cells: Sequence[Cell], tap: Tap, step: Index) -> list[Value]:
        if not self.packed:
            return [self.unpacked_weight(cell, self._weight_position(cell, tap, step)) for cell in cells]
        places = [self.weight_index(cell, tap, step) for cell in cells]
        if self.excess is not None:
            places.append((places[0][0], Index(self.block)))
        return [self.load_weights(row * self.step_lanes + within) for row, within in places]

    def load_weights(self, offset: Index, steps: int = 0) -> Value:
        """A vector of channels, or with `steps`, that many of one channel."""
        lanes, count = (self.words, steps) if steps else (self.lanes, self.lanes)
        if self.atom.k == 1:
            return self.memory.load_run(self._packed_weights, offset, Encoding(self.atom.w), lanes, count)
        return storage.load_words(self._packed_weights, offset * self.atom.k, lanes, count, "w")

    def _weight_position(self, cell: Cell, tap: Tap, channel: Index) -> Position:
        own = self.component.weight_position(cell.position[-1], *tap, channel)
        if isinstance(self.component, Gemm):
            return (*broadcast_position(cell.position[:-2], self.weights.type.shape[:-2]), *own)
        return own
