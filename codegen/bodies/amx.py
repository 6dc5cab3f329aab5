"""A contraction in AMX's tile registers: up to two strips of 16 pixels by two vectors of channels.

A row of a tile of weights is one step's vector, just as VNNI reads it, so they are packed alike. Every load of x takes
the same number of words, since a change of shape would clear all the tiles.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dynfuse.codegen.bodies.contraction import ContractionBody, Tap
from dynfuse.codegen.isa import amx
from dynfuse.codegen.isa.table import Atom
from dynfuse.codegen.memory import Memory
from dynfuse.codegen.tile import Cell
from dynfuse.codegen.values import Value
from dynfuse.ir.dag import Tensor
from dynfuse.ir.index import Index, Position, minimum
from dynfuse.ir.types import Array, ceil_div

SIDE = 2  # strips, and vectors: four tiles of sums hide the multiply's latency, and leave two for each operand
X_TILES, W_TILES = (4, 5), (6, 7)


def sums_tile(strip: int, vector: int) -> int:
    return strip * SIDE + vector


class Spans(NamedTuple):
    """How a run is loaded. If they come to more than the run, the last span starts early, and meets zeros."""

    count: int  # type: ignore[assignment]
    words: int

    @staticmethod
    def of(steps: int, atom: Atom) -> "Spans":
        """Floats may not overlap, as infinity times zero is NaN."""
        count = ceil_div(steps, amx.TILE_WORDS)
        while atom.sums == "float32" and steps % count:
            count += 1
        return Spans(count, ceil_div(steps, count))


def configuration(rows: int, words: int) -> Array:
    sums = dict.fromkeys(range(SIDE * SIDE), (rows, amx.TILE_WORDS))
    operands = dict.fromkeys(X_TILES, (rows, words)) | dict.fromkeys(W_TILES, (words, amx.TILE_WORDS))
    return amx.configuration(sums | operands)


class Rows(NamedTuple):
    """Memory as a tile sees it."""

    address: Callable[[Position], Value]
    stride: int  # bytes


class Weights(NamedTuple):
    """Some vectors of packed weights, in a block that has `step_lanes` for each step."""

    pointer: Value
    first: Index  # lane
    step_lanes: int
    vectors: int


class AmxBody(ContractionBody):
    """With a `pitch`, a run is a whole row of the window, whose pixels lie that many elements apart."""

    def __init__(self, memory: Memory, tensor: Tensor, atom: Atom, lanes: int, block: int, pitch: int | None) -> None:
        super().__init__(memory, tensor, atom, lanes, block, whole_rows=pitch is not None)
        self.pitch = pitch or self.depth
        self.run_length = self.run_length // self.depth * self.pitch
        self.run_words = ceil_div(self.run_length, atom.k)
        self.spans = Spans.of(self.run_words, atom)
        self.run_steps, self.step_lanes = self.spans.count * self.spans.words, block

    def blocked(self, filters: Array) -> Array:
        blocks = super().blocked(np.pad(filters, ((0, 0), (0, 0), (0, 0), (0, self.pitch - self.depth))))
        last, overlap = self.run_steps - self.spans.words, self.run_steps - self.run_words
        return np.insert(blocks, [last * self.atom.k] * (overlap * self.atom.k), 0, axis=3) if overlap else blocks

    def blocks(self) -> Array:
        return self.blocked(self.fitted_filters)

    def weights_of(self, cells: Sequence[Cell]) -> Weights:
        step, within = self.weight_index(cells[0], (Index(), Index()), Index())
        return Weights(self._packed_weights, step * self.step_lanes + within, self.step_lanes, len(cells))

    @cached_property
    def excess_weights(self) -> Weights:
        """Their first lane sums to what `finish` takes last in each pixel's row. No tile is free for it to ride in."""
        assert self.excess is not None
        filters = np.broadcast_to(self.excess[0] if self.excess.size == 1 else 1, self.filters.shape)
        packed = self.interleaved(self.blocked(filters)[:1, : self.lanes])
        return Weights(self.memory.data(packed, "excess_filters"), Index(), self.lanes, 1)

    @property
    def _is_one_span(self) -> bool:
        return self.rows.size * self.runs_per_row * self.spans.count == 1

    def hold(self, weights: Weights) -> None:
        """Weights that fit in their tiles are loaded once, for all the strips that follow."""
        for vector in range(weights.vectors) if self._is_one_span else ():
            self._load_weights(weights, vector, Index())

    def multiply(self, strips: Sequence[Cell], x: Rows, weights: Weights) -> None:
        """The whole reduction, for strips that start at these cells of the output. Their sums start from zero."""
        for strip in range(len(strips)):
            for vector in range(weights.vectors):
                self.b.effect("zero_tile", n=sums_tile(strip, vector))
        for tap_y in self.b.loop("tap_y", 0, self.rows.size, unroll=1):
            for tap_x in self._counted("tap_x", self.runs_per_row, self.spans.count == 1):
                for span in self._counted("span", self.spans.count, short=True):
                    self._span(strips, x, weights, (tap_y, tap_x), span * self.spans.words)

    def _span(self, strips: Sequence[Cell], x: Rows, weights: Weights, tap: Tap, first: Index) -> None:
        """Tiles are not renamed, so each load comes as late as it can, when the multiplies that read its tile end."""
        b, channel = self.b, minimum(first, self.run_words - self.spans.words) * self.atom.k
        step = (tap[0] * self.runs_per_row + tap[1]) * self.run_steps + first
        for strip, cell in enumerate(strips):
            address = x.address(self.input_position(cell, tap, channel))
            b.effect("load_tile", address, b.literal(x.stride, "int64"), n=X_TILES[strip])
            for vector in range(weights.vectors):
                if strip == 0 and not self._is_one_span:
                    self._load_weights(weights, vector, step)
                operands = (b.literal(tile, "int32") for tile in (X_TILES[strip], W_TILES[vector]))
                b.effect(self.atom.op, *operands, n=sums_tile(strip, vector))
        self.prefetch(tap, first, self.spans.words)

    def _load_weights(self, weights: Weights, vector: int, step: Index) -> None:
        offset = (weights.first + step * weights.step_lanes + vector * self.lanes) * self.atom.k
        stride = self.b.literal(4 * weights.step_lanes, "int64")
        self.b.effect("load_tile", self.b.address(weights.pointer, offset), stride, n=W_TILES[vector])

    def store(self, strip: int, vectors: int, sums: Rows) -> None:
        """To the image `sums`, which has a row for each strip."""
        for vector in range(vectors):
            address = sums.address((Index(), Index(strip), Index(), Index(vector * self.lanes)))
            self.b.effect("store_tile", address, self.b.literal(sums.stride, "int64"), n=sums_tile(strip, vector))
