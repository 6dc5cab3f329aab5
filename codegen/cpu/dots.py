"""The step for a convolution with too few output channels to fill a vector, such as a mask's or a picture's.

Its lanes lie along each row of the window instead, and are added together at the end.
"""

import numpy as np

from dynfuse.codegen import storage
from dynfuse.codegen.bodies.contraction import weight_excess
from dynfuse.codegen.bodies.weighted import Sums, WeightedSum, has_packed_weights
from dynfuse.codegen.cpu.steps import Band, Chunk, Step
from dynfuse.codegen.isa.table import Atom
from dynfuse.codegen.memory import FILTERS
from dynfuse.codegen.steering import Wishes
from dynfuse.codegen.storage import Encoding
from dynfuse.codegen.tile import Cell, Source, lane, pixel_tile
from dynfuse.codegen.values import Value, as_bits, as_float, splat, where
from dynfuse.ir.components.contractions import Conv2d
from dynfuse.ir.dag import Tensor
from dynfuse.ir.index import Position
from dynfuse.ir.kernel import Kind
from dynfuse.ir.types import ceil_div
from dynfuse.ir.units import Stage

SUMS = 12  # in a tile
FOLD_CYCLES = 4  # to add a vector's lanes together


def _cycles(conv: Tensor, atom: Atom, lanes: int) -> float:
    """For each pixel. Every multiply has a load of its own, which is seldom aligned."""
    outputs, rows, columns, depth = conv.inputs[1].type.shape
    return rows * ceil_div(columns * depth, lanes * atom.k) * (1 + outputs) / 2 + outputs * FOLD_CYCLES


class DotStep(Step):
    """Its ring has no gaps between pixels."""

    atom: Atom

    @staticmethod
    def suits(stage: Stage, atom: Atom | None, wishes: Wishes, lanes: int) -> bool:
        conv = stage.heavy
        if not (conv and isinstance(conv.component, Conv2d) and conv.component.groups == 1 and stage.slides and atom):
            return False
        outputs, rows, columns, depth = conv.inputs[1].type.shape
        return (
            (atom.op == "fma" or (atom.sums == "int32" and atom.k > 1 and not atom.planar))
            and has_packed_weights(conv)
            and weight_excess(conv, atom) is None
            and not (wishes.pixels or wishes.channels or wishes.depth)
            and stage.slides[1].dilation == 1
            and 2 * outputs < lanes
            and 2 * _cycles(conv, atom, lanes) < rows * ceil_div(columns * depth, atom.k)
        )

    def choose_tile(self, multiple: int) -> None:
        self.pixels = self._allowed_pixels(SUMS // self.channels, multiple)[-1]

    def _cycles_per_vector(self) -> float:
        return _cycles(self.heavy, self.atom, self.lanes)

    def describe(self) -> str:
        return f"{self.pixels} pixels x {self.lanes * self.atom.k} elements of the window, {self.atom.instruction}"

    def emit(self, band: Band, chunk: Chunk) -> None:
        b, body = band.memory.b, WeightedSum(band.memory, self.heavy, self.atom)
        zero = splat(b.literal(0, self.atom.sums), self.lanes)
        for pixels in self._pixels(band):
            sums = [[b.variable(zero, f"sum{p}_{c}") for c in range(self.channels)] for p in range(len(pixels))]
            self._accumulate(body, self.source(band.memory), pixels, sums)
            tile = pixel_tile(pixels, *chunk, self.lanes)
            totals = [
                [storage.assembled([_folded(total) for total in row], self.lanes) + body.first_sum(cell)]
                for (cell,), row in zip(tile, sums, strict=True)
            ]
            self._finish(band, tile, body.finish(tile, totals))

    def _accumulate(self, body: WeightedSum, source: Source, pixels: list[Position], sums: Sums) -> None:
        b, k, size = body.b, self.atom.k, self.lanes * self.atom.k
        filters = Encoding(self.atom.w).encoded(body.filters).reshape(self.channels, body.rows.size, -1)
        length, filters = filters.shape[-1], np.pad(filters, ((0, 0), (0, 0), (0, -filters.shape[-1] % size)))
        pointer = body.memory.data(filters, FILTERS)
        for tap_y in b.loop("tap_y", 0, body.rows.size, unroll=1):
            for start, count in b.tiles("k", length, size):
                offsets = [(c * body.rows.size + tap_y) * filters.shape[-1] + start for c in range(self.channels)]
                if k == 1:
                    weights = [storage.load(pointer, at, Encoding("float32"), size, size, "w") for at in offsets]
                else:
                    weights = [storage.load_words(pointer, at, self.lanes, self.lanes, "w") for at in offsets]
                for (n, y, x), row in zip(pixels, sums, strict=True):
                    position = n, body.rows.source(y, tap_y), body.columns.source(x), start + lane(self.lanes) * k
                    cell = Cell(position, self.lanes, self.lanes)
                    loaded = source.words(cell) if k > 1 else _first_lanes(source.load(cell), count)
                    for total, w in zip(row, weights, strict=True):
                        body.add_product(total, loaded, w)


def _first_lanes(x: Value, count: int) -> Value:
    """The others are outside the window, and a weight of zero would not keep a NaN out."""
    numbers = x.builder.op("lane_numbers", kind=Kind("int32", x.lanes), variant="int32")
    return x if count == x.lanes else where(numbers < count, x, 0.0)


def _folded(total: Value) -> Value:
    for step in reversed(range(total.lanes.bit_length() - 1)):
        turned = total.builder.op("rotate", as_bits(total), n=1 << step)
        total += as_float(turned) if total.dtype == "float32" else turned
    return storage.element(total, 0)
