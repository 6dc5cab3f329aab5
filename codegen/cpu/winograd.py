"""The step for dense 3x3 float convolutions. A pass transforms its inputs once, and each chunk of channels then takes
a matrix product for each point, and transforms those back.
"""

import functools
import math
from collections.abc import Callable
from itertools import chain

from dynfuse.codegen.bodies import winograd
from dynfuse.codegen.bodies.contraction import ContractionBody
from dynfuse.codegen.bodies.maps import finish_tile
from dynfuse.codegen.bodies.weighted import WeightedSum, has_packed_weights
from dynfuse.codegen.bodies.winograd import POINTS
from dynfuse.codegen.cpu.contractions import MOST_PIXELS, MOST_VECTORS, ContractionStep, TileModel, best_tile
from dynfuse.codegen.cpu.frame import Frame
from dynfuse.codegen.cpu.rings import PixelRing, Ring
from dynfuse.codegen.cpu.steps import Band, Chunk
from dynfuse.codegen.isa.table import Atom
from dynfuse.codegen.steering import Wishes
from dynfuse.codegen.storage import Encoding, element
from dynfuse.codegen.tile import Cell, lane, pixel_tile
from dynfuse.codegen.values import Value, convert, multiply_add, splat, where
from dynfuse.ir.components.contractions import Conv2d
from dynfuse.ir.index import Index, minimum
from dynfuse.ir.types import TensorType, ceil_div, round_up
from dynfuse.ir.units import Stage
from dynfuse.ir.window import Slide

LEAST_CHANNELS = 16  # in and out; with fewer, the transforms cost what the products save
LEAST_SIZE = 6  # of the image; a smaller one waits for its weights, which grow by 16 / 9
INPUT_CYCLES, OUTPUT_CYCLES = 30, 24  # to transform one vector of a patch


class WinogradStep(ContractionStep):
    row_multiple = 2
    patches = 1  # in a tile of products

    @staticmethod
    def suits(stage: Stage, atom: Atom | None, wishes: Wishes) -> bool:
        conv = stage.heavy
        if not (conv and isinstance(conv.component, Conv2d) and conv.component.groups == 1 and stage.slides):
            return False
        weights = conv.inputs[1]
        return (
            bool(atom and atom.x == "float32" and has_packed_weights(conv))
            and not (wishes.pixels or wishes.channels or wishes.depth)
            and all((x.size, x.stride, x.dilation) == (3, 1, 1) and x.output >= LEAST_SIZE for x in stage.slides)
            and min(weights.type.shape[::3]) >= LEAST_CHANNELS
        )

    @property
    def _depth(self) -> int:
        return self.heavy.inputs[0].type.shape[-1]

    @functools.cached_property
    def _runs(self) -> tuple[int, int]:
        return 1, self._depth

    @property
    def _per_row(self) -> int:
        return ceil_div(self.width, 2)

    @property
    def weight_bytes(self) -> int:
        return super().weight_bytes * POINTS // 9

    @property
    def buffers(self) -> list[Ring]:
        return [*super().buffers, self.inputs, self.products]

    def size_for(self, rows: int) -> None:
        """With a row of patches to spare, since a pass may start on the lower row of one."""
        super().size_for(rows)
        self.capacity = round_up(min(rows // 2 + 1, ceil_div(self.stage.shape[1], 2)) * self._per_row, self.patches)
        kind = TensorType((1, POINTS, self.capacity, self._depth), "float32")
        slides = Slide(POINTS, POINTS), Slide(self.capacity, self.capacity)
        self.inputs, self.products = (
            PixelRing(kind, Frame(1, None), *slides, Encoding("float32"), 1, self.lanes, 0, POINTS, channels)
            for channels in (self._depth, self.chunk)
        )

    def choose_tile(self, multiple: int) -> None:
        """The last tile of products is a whole one too, so it should not have much to spare."""
        needed, run = ceil_div(self.channels, self.lanes), self._per_row * ceil_div(MOST_PIXELS, self._per_row)
        model = TileModel(self.isa, self.cpu.l1_bytes, self.atom, self._words, self._depth)
        vectors = tuple(range(1, min(needed, MOST_VECTORS) + 1))
        tiles = (best_tile(model, round_up(run, m), needed, (m,), vectors) for m in range(1, MOST_PIXELS + 1))
        cycles, self.patches, self.vectors = min(tiles)
        self.pixels = min(max(2, multiple), self.width)
        transforms = INPUT_CYCLES * ceil_div(self._depth, self.lanes) / needed + OUTPUT_CYCLES
        self._cycles = (POINTS * cycles / run / needed + transforms) * self._per_row / 2 / self.width

    def describe(self) -> str:
        return f"Winograd, {self.patches} patches x {self.chunk} channels, {self.atom.instruction}"

    def _patch_rows(self, band: Band) -> tuple[Index, Index]:
        return band.rows[0] // 2, (band.rows[1] + 1) // 2

    def begin(self, band: Band) -> None:
        """A row or column that the pass does not need may be stale. It reaches only outputs that are not made."""
        assert self.stage.slides
        b, source, inputs = band.memory.b, self.source(band.memory), self.inputs
        first, end = self._patch_rows(band)
        products = winograd.products_of(self.heavy, self.capacity)
        self.body = ContractionBody(band.memory, products, self.atom, self.lanes, self.chunk, self._words)
        self.direct = ContractionBody(band.memory, self.heavy, self.atom, self.lanes, self.chunk)

        def taps(slide: Slide, patch: Index) -> list[Index]:
            return [minimum(slide.source(2 * patch, tap), slide.source(Index(slide.output - 1), 2)) for tap in range(4)]

        b.comment("Winograd's transform of the input")
        for y in b.loop("y", first, end, unroll=1):
            for x in b.loop("x", 0, self._per_row, unroll=1):
                rows, columns = taps(self.stage.slides[0], y), taps(self.stage.slides[1], x)
                for start, count in b.tiles("vector", self._depth, self.lanes):
                    cell, channel = Cell((), self.lanes, count), start + lane(count)
                    patch = [[source.load(cell.at(band.image, row, at, channel)) for at in columns] for row in rows]
                    number = (y - first) * self._per_row + x
                    tile = [[cell.at(Index(), Index(point), number, channel)] for point in range(POINTS)]
                    inputs.store(tile, [[value] for value in winograd.transformed_inputs(patch)])

    def emit(self, band: Band, chunk: Chunk) -> None:
        self._multiply(band, chunk)
        b, bias = band.memory.b, WeightedSum(band.memory, self.heavy, self.atom)
        products, first = self.products, self._patch_rows(band)[0]

        def result(cell: Cell, column: int) -> Value:
            _, y, x, channel = cell.position
            number, sign = (y // 2 - first) * self._per_row + x // 2, convert(b.scalar(1 - y % 2 * 2), "float32")

            def product(point: Index) -> Value:
                return products.load(Cell((Index(), point, number, channel - chunk[0]), cell.lanes, cell.lanes))

            return winograd.output(product, y % 2, sign, column % 2) + bias.first_sum(cell)

        probe = b.variable(splat(b.literal(0, "float32"), self.lanes), "probe")
        for pixels in self._pixels(band):
            tile = pixel_tile(pixels, *chunk, self.lanes)
            results = [[result(cell, column) for cell in cells] for column, cells in enumerate(tile)]
            b.assign(probe, multiply_add(functools.reduce(Value.__add__, chain(*results)), 0.0, probe))
            finish_tile(band.memory, self.stage, tile, results, band.sinks)
        total = functools.reduce(Value.__add__, (element(probe, n) for n in range(self.lanes)))
        for _ in b.provided(b.index(total != total, 0, 1) - 1):
            self._directly(band, chunk, result)

    def _directly(self, band: Band, chunk: Chunk, result: Callable[[Cell, int], Value]) -> None:
        """The transforms turn an infinity into NaN, and can overflow where the plain sum does not. Finite
        results stay as they are, or else they would depend on how threads share the rows.
        """
        band.memory.b.comment("Results that are not finite are made again, by the plain sum")
        for pixels in self._pixels(band):
            tile = pixel_tile(pixels, *chunk, self.lanes)
            self.direct.accumulate(tile, sums := self.direct.start(tile), self.source(band.memory))
            results = [
                [
                    where(abs(x := result(cell, column)) < math.inf, x, plain)
                    for cell, plain in zip(cells, row, strict=True)
                ]
                for column, (cells, row) in enumerate(zip(tile, self.direct.finish(tile, sums), strict=True))
            ]
            finish_tile(band.memory, self.stage, tile, results, band.sinks)

    def _multiply(self, band: Band, chunk: Chunk) -> None:
        b, body, inputs, products = band.memory.b, self.body, self.inputs, self.products
        (first, end), most = self._patch_rows(band), self.capacity // self.patches
        usual = ceil_div(ceil_div(self.rows_at_once, 2) * self._per_row, self.patches)
        tiles = minimum(((end - first) * self._per_row + self.patches - 1) // self.patches, most)
        for point in b.loop("point", 0, POINTS, unroll=1):
            for number in b.loop("tile", 0, tiles, unroll=1):
                patches = [number * self.patches + p for p in range(self.patches)]
                tile = pixel_tile([(Index(), Index(), patch) for patch in patches], *chunk, self.lanes)
                following = body.weight_index(tile[0][0], (point + 1, Index()), Index())[0] * body.step_bytes
                self.prefetch(following, number, usual, skipped=point * self._depth)
                body.run(tile, sums := body.start(tile), inputs, (point, Index()), (Index(), self._depth))
                whole = round_up(chunk[1], self.lanes)
                products.store(
                    pixel_tile([(Index(), point, patch) for patch in patches], Index(), whole, self.lanes), sums
                )
