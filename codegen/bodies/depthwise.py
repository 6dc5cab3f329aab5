"""Depthwise convolution. With a dot-product atom, a word of the source holds `k` neighbouring pixels of a channel."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from dynfuse.codegen import storage
from dynfuse.codegen.bodies.weighted import Sums, WeightedSum, byte_planes, filters_of
from dynfuse.codegen.isa.table import Atom
from dynfuse.codegen.memory import FILTERS
from dynfuse.codegen.storage import Encoding
from dynfuse.codegen.tile import Cell, Source, Tile, first_lane
from dynfuse.codegen.values import Value
from dynfuse.ir.dag import Tensor
from dynfuse.ir.index import Index
from dynfuse.ir.types import Array
from dynfuse.ir.window import Slide

WIDEST_UNROLLED = 11  # taps of a row
MOST_UNROLLED = 9  # taps of the window, past which its rows are a loop

Taps = tuple[int | None, ...]  # which tap of a row meets each element of a word


def weight_planes(tensor: Tensor, atom: Atom) -> list[Array]:
    """Centred weights (channel, kh, kw) as a sum of arrays that each fit the atom. A zero point can need two."""
    weights = filters_of(tensor)[..., 0]
    return byte_planes(weights) if atom.k > 1 and atom.w == "int8" else [weights]


def vectors_with_outliers(planes: Sequence[Array], lanes: int) -> Array:
    """For each vector of channels, whether it needs more than the first plane."""
    channels = np.any(planes[1:], axis=(0, 2, 3)) if planes[1:] else np.zeros(len(planes[0]), bool)
    return np.asarray(np.pad(channels, (0, -len(channels) % lanes)).reshape(-1, lanes).any(axis=1))


def words_for(columns: Slide, pixel: int, k: int) -> list[tuple[int, Taps]]:
    """The words that hold an output's taps, each with its first column. They straddle two only if they are fewer so."""

    def from_multiples_of(step: int) -> list[tuple[int, Taps]]:
        taps = {pixel * columns.stride - columns.before + tap * columns.dilation: tap for tap in range(columns.size)}
        words = []
        while taps:
            first = min(taps)
            starts = (first - first % k, first - first % step)
            start = max(starts, key=lambda start: sum(start + at in taps for at in range(k)))
            words.append((start, tuple(taps.pop(start + at, None) for at in range(k))))
        return words

    return min(from_multiples_of(k), from_multiples_of(max(k // 2, 1)), key=len)


class DepthwiseBody(WeightedSum):
    """The source has a channel for each output channel. A tile is part of a row, and its input starts on a word."""

    @cached_property
    def _planes(self) -> list[Array]:
        return weight_planes(self.tensor, self.atom)

    @cached_property
    def _tables(self) -> dict[tuple[Taps, int], Value]:
        return {}

    @property
    def is_unrolled(self) -> bool:
        return self.rows.size * self.columns.size <= MOST_UNROLLED

    def prepare(self, tile: Tile) -> None:
        """Load the weights here, outside the loops over pixels, if they are few enough to stay in registers."""
        if self.is_unrolled:
            for cell in tile[0]:
                for pixel in range(len(tile)):
                    for _, taps in words_for(self.columns, pixel, self.atom.k):
                        for y in range(self.rows.size):
                            self._weights(cell, Index(y), taps, 0)

    def prefetch(self, cell: Cell, pixels: int) -> None:
        """The weights that a tile of so many pixels will load for this cell's channels."""
        if self.packed and self.columns.size <= WIDEST_UNROLLED:
            words = dict.fromkeys(taps for p in range(pixels) for _, taps in words_for(self.columns, p, self.atom.k))
            for y in self.b.loop("tap_y", 0, self.rows.size):
                for taps in words:
                    self.b.effect("prefetch", self._weights(cell, y, taps, 0).inputs[0])

    def accumulate(self, tile: Tile, sums: Sums, source: Source) -> None:
        with self.running(sums) as running:
            self._add_window(tile, running, source)

    def _add_window(self, tile: Tile, sums: Sums, source: Source) -> None:
        for y in self._tap_rows(self.is_unrolled):
            if self.columns.size <= WIDEST_UNROLLED:
                for v in range(len(tile[0])):
                    self._row(tile, sums, source, y, v, 0)
                continue
            for x in self.b.loop("tap_x", 0, self.columns.size):
                for cells, row in zip(tile, sums, strict=True):
                    for cell, total in zip(cells, row, strict=True):
                        n, own_y, own_x, channel = cell.position
                        pixel = source.load(
                            cell.at(n, self.rows.source(own_y, y), self.columns.source(own_x, x), channel)
                        )
                        self.add_product(total, self.centred(pixel), self.tap_weight(cell, y, x))
        if self.atom.k > 1 and len(self._planes) > 1:
            self._add_outliers(tile, sums, source)

    def _tap_rows(self, unrolled: bool) -> Iterator[Index]:
        return map(Index, range(self.rows.size)) if unrolled else self.b.loop("tap_y", 0, self.rows.size, unroll=1)

    def _add_outliers(self, tile: Tile, sums: Sums, source: Source) -> None:
        """Few vectors hold a weight that does not fit int8, and the others pass this by."""
        for v, cell in enumerate(tile[0]):
            flags = vectors_with_outliers(self._planes, cell.lanes).astype(np.int32)
            at = first_lane(cell.position[-1]) // cell.lanes
            flag = storage.load(self.memory.data(flags, "has_outliers"), at, Encoding("int32"), 1, 1)
            for _ in self.b.provided(self.b.index(flag, int(flags.min()), 1) - 1):
                for y in self._tap_rows(unrolled=False):
                    for plane in range(1, len(self._planes)):
                        self._row(tile, sums, source, y, v, plane)

    def _row(self, tile: Tile, sums: Sums, source: Source, y: Index, v: int, plane: int) -> None:
        """From left to right, so that each word is loaded once and is soon done with."""
        uses = [(*word, p) for p in range(len(tile)) for word in words_for(self.columns, p, self.atom.k)]
        for start, taps, p in sorted(uses, key=lambda use: use[0]):
            word = self._word(source, tile[0][v], y, start)
            if None in taps and self.atom.sums == "float32":  # a weight of zero would not keep a NaN out
                word &= 0xFFFF if taps[1] is None else -0x10000
            self.add_product(sums[p][v], word, self._weights(tile[0][v], y, taps, plane))

    def _word(self, source: Source, first: Cell, tap_y: Index, start: int) -> Value:
        (n, y, x, channel), k = first.position, self.atom.k

        def at(column: int) -> Cell:
            return first.at(n, self.rows.source(y, tap_y), x * self.columns.stride + column, channel)

        if k == 1:
            return self.centred(source.load(at(start)))
        if start % k == 0:
            return source.words(at(start))
        return storage.straddle(source.words(at(start - k // 2)), source.words(at(start + k // 2)))

    def tap_weight(self, cell: Cell, y: Index, x: Index) -> Value:
        channel = cell.position[-1]
        if not self.packed:
            return self.unpacked_weight(cell, (y, x, channel))
        return self.memory.constant(self._tap_weights, cell.at(y, x, channel), self._tap_weights.shape, FILTERS)

    @cached_property
    def _tap_weights(self) -> Array:
        return np.ascontiguousarray(Encoding(self.atom.w).encoded(self._planes[0].transpose(1, 2, 0)))

    def _weights(self, cell: Cell, y: Index, taps: Taps, plane: int) -> Value:
        if self.atom.k == 1:
            return self.tap_weight(cell, y, Index(taps[0] or 0)).named("w")
        if (taps, plane) not in self._tables:
            self._tables[taps, plane] = self.memory.data(self._words(self._planes[plane], taps), FILTERS)
        offset = y * self.tensor.type.shape[-1] + first_lane(cell.position[-1])
        return storage.load_words(self._tables[taps, plane], offset, cell.lanes, cell.lanes, "w")

    def _words(self, plane: Array, taps: Taps) -> Array:
        """As (kh, channel)."""
        columns = [np.zeros_like(plane[:, :, 0].T) if tap is None else plane[:, :, tap].T for tap in taps]
        return np.ascontiguousarray(Encoding(self.atom.w).encoded(np.stack(columns, axis=-1))).view(np.int32)
