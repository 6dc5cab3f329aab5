"""A contraction on tensor cores: a warp's 32 threads multiply 16 channels by 8 pixels together.

Thread 4 * g + t loads pixel g, and ends with two channels of pixels 2 * t and 2 * t + 1. The instruction does not mind
in which order it meets the reduction's elements or the channels, so the weights are packed in the order that lets a
thread load one *piece* of neighbouring input channels at a time, and end with a vector of neighbouring outputs. Every
operand is loaded in just the registers that the instruction takes, since any other order costs a move for each use.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain

import numpy as np

from dynfuse.codegen import storage
from dynfuse.codegen.bodies.contraction import ContractionBody
from dynfuse.codegen.bodies.weighted import Sums
from dynfuse.codegen.isa.table import Atom
from dynfuse.codegen.memory import FILTERS, Memory
from dynfuse.codegen.storage import Encoding, assembled, element
from dynfuse.codegen.tile import Cell, Source, Tile, Values, first_lane, lane
from dynfuse.codegen.values import Value, splat, where
from dynfuse.ir.dag import Tensor
from dynfuse.ir.index import Index, minimum
from dynfuse.ir.types import BYTES, Array, ceil_div

WARP = 32
QUAD = 4  # threads that load one pixel, and that end with the same channels
QUADS = 8


def piece_words(depth: int, span: int, taps: int, atom: Atom) -> int:
    """How many words a thread loads at once: 4, or 2 where that wastes fewer multiplies, or 0 if neither fits."""
    if depth <= 2 * atom.k:
        return 2
    fitting = [words for words in (4, 2) if depth % (words * atom.k) == 0 and span % (words * atom.k) == 0]
    return min(fitting, key=lambda words: words * ceil_div(taps * span, QUAD * words * atom.k), default=0)


def steps_of(taps: int, channels: int, piece: int) -> int:
    """A step takes a piece for each thread of a quad, and no piece runs on into the next pixel."""
    return ceil_div(taps * ceil_div(channels, piece), QUAD)


class MatrixBody(ContractionBody):
    """Cells have 2, 4 or 8 lanes, and the quads' lie side by side. The reduction comes in parts of `span` channels."""

    def __init__(self, memory: Memory, tensor: Tensor, atom: Atom, lanes: int, span: int, thread: Index) -> None:
        super().__init__(memory, tensor, atom, lanes, QUADS * lanes)
        self.span, self.thread, self.taps = span, thread, self.rows.size * self.columns.size
        self.words = piece_words(self.depth, span, self.taps, atom)
        self.piece = self.words * atom.k
        self.products = lanes // 2  # for each vector

    def steps(self, channels: int) -> int:
        return steps_of(self.taps, channels, self.piece)

    def _in_steps(self, filters: Array) -> Array:
        """(channel, tap, element) as (channel, step, thread of the quad, element of the piece)."""
        parts = []
        for first in range(0, self.depth, self.span):
            part = filters[:, :, first : first + self.span]
            part = np.pad(part, ((0, 0), (0, 0), (0, -part.shape[2] % self.piece))).reshape(len(part), -1)
            parts.append(np.pad(part, ((0, 0), (0, self.steps(self.span) * QUAD * self.piece - part.shape[1]))))
        return np.concatenate(parts, axis=1).reshape(len(filters), -1, QUAD, self.piece)

    @cached_property
    def _fragments(self) -> Value:
        """As (block, step, product, pair of words, thread, word of the pair, channel of the pair, element)."""
        filters = self.fitted_filters
        filters = Encoding(self.atom.w).encoded(filters).reshape(len(filters), self.taps, self.depth)
        steps = self._in_steps(np.pad(filters, ((0, -len(filters) % self.block), (0, 0), (0, 0))))
        split = steps.reshape(-1, QUADS, self.products, 2, steps.shape[1], QUAD, self.words // 2, 2, self.atom.k)
        packed = np.ascontiguousarray(split.transpose(0, 4, 2, 6, 1, 5, 7, 3, 8))
        return self.memory.data(packed, FILTERS, self.atom.w, key=(self.tensor, "fragments"))

    @cached_property
    def _doubled_biases(self) -> Value | None:
        if self.x.dtype in BYTES:
            return self.memory.data(np.repeat(self._first_integers, 2), "biases")
        if self.bias is None or self.bias.value is None:
            return None
        return self.memory.data(np.repeat(self.bias.value.astype(np.float32), 2), "biases")

    def _first_fragment(self, cell: Cell, product: int) -> Value:
        if (biases := self._doubled_biases) is not None:
            return storage.load(biases, (first_lane(cell.position[-1]) + 2 * product) * 2, Encoding(biases.dtype), 4, 4)
        return assembled([element(self.first_sum(cell), 2 * product + n // 2) for n in range(4)], 4)

    def start(self, tile: Tile) -> Sums:
        """For each pair of pixels, a fragment for each product: one channel of both pixels, and then the next."""
        fragments = [self._first_fragment(cell, product) for cell in tile[0] for product in range(self.products)]
        fragments += [] if self.excess is None else [splat(self.b.literal(0, "int32"), 4)]
        pairs = range(len(tile) // 2)
        return [[self.b.variable(fragment, f"sum{p}_{n}") for n, fragment in enumerate(fragments)] for p in pairs]

    def finish(self, tile: Tile, sums: Values) -> Values:
        results = []
        for p, cells in enumerate(tile):
            own = [element(fragment, p % 2 + n) for fragment in sums[p // 2] for n in (0, 2)]
            results.append([assembled(own[v * self.lanes :][: self.lanes], self.lanes) for v in range(len(cells))])
            results[-1] += [] if self.excess is None else [splat(own[-1], self.lanes)]
        return super().finish(tile, results)

    def multiply(
        self, tile: Tile, sums: Sums, source: Source, part: tuple[Index, int], steps: tuple[Index, int], unroll: int
    ) -> None:
        """These `steps` (first, count) of the `part` (first, count) of the input's channels. `tile` has this thread's
        channels at the pixels that it loads, one for each pair of its own.
        """
        first, length = part
        per_tap, each = ceil_div(length, self.piece), self.steps(self.span)
        last, own_piece = self.taps * per_tap - 1, self.b.let("in_quad", self.thread % QUAD)
        looped = 0 if steps[1] <= unroll else steps[1] - bool((last + 1) % QUAD)
        for done in chain(self.b.loop("k", 0, looped, unroll=unroll), map(Index, range(looped, steps[1]))):
            step = steps[0] + done
            piece = step * QUAD + own_piece
            is_real, piece = self.b.all_hold(last - piece), minimum(piece, last)
            tap = piece // per_tap
            channel = first + piece % per_tap * self.piece + lane(self.words) * self.atom.k
            taps = tap // self.columns.size, tap % self.columns.size
            cells = [Cell(self.input_position(own[0], taps, channel), self.words, self.words) for own in tile]
            # Zero weights would not do for a piece past the end, since zero times NaN is NaN.
            xs = [source.words(cell) if is_real is None else where(is_real, source.words(cell), 0) for cell in cells]
            self._products(tile[0], xs, first // self.span * each + step, sums)

    def _step_weights(self, cells: Sequence[Cell], step: Index, pair: int) -> list[Value]:
        weights, steps = [], ceil_div(self.depth, self.span) * self.steps(self.span)
        for cell in cells:
            block = first_lane(cell.position[-1]) // self.block
            for product in range(self.products):
                fragment = ((block * steps + step) * self.products + product) * (self.words // 2) + pair
                weights.append(
                    storage.load_words(self._fragments, (fragment * WARP + self.thread) * 4 * self.atom.k, 4, 4, "w")
                )
        if self.excess is not None:
            piece = (np.arange(self.piece) < self.depth) * (self.excess[0] if self.excess.size == 1 else 1)
            words = piece.astype(np.int8).view(np.int32)[2 * pair :][:2].repeat(2)
            weights.append(assembled([self.b.literal(word, "int32") for word in words], 4))
        return weights

    def _products(self, cells: Sequence[Cell], xs: Sequence[Value], step: Index, sums: Sums) -> None:
        pairs = [self._step_weights(cells, step, pair) for pair in range(self.words // 2)]
        for pair, weights in enumerate(pairs):
            for x, row in zip(xs, sums, strict=True):
                words = x if self.words == 2 else assembled([element(x, 2 * pair + n) for n in (0, 1)], 2)
                for total, w in zip(row, weights, strict=True):
                    self.b.assign(total, self.b.op(self.atom.op, w, words, total))
