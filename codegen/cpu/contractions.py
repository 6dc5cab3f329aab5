"""The step for convolutions and GEMMs, and the model that chooses its register tile."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from dynfuse.codegen.bodies.contraction import LONGEST_UNROLLED, ContractionBody, weight_excess
from dynfuse.codegen.bodies.outliers import OutlierBody, outlier_share
from dynfuse.codegen.bodies.pairs import (
    HalvesBody,
    NeighbourPairBody,
    PixelPairBody,
    PixelPairOutlierBody,
    StepPairBody,
)
from dynfuse.codegen.bodies.weighted import has_packed_weights
from dynfuse.codegen.cpu.rings import PixelRing, PlanarRing, QuadRing
from dynfuse.codegen.cpu.steps import VARIANT_PENALTY, Band, Chunk, Range, Step, split
from dynfuse.codegen.isa.relaxed import HALVES
from dynfuse.codegen.isa.table import Atom, InstructionSet
from dynfuse.codegen.memory import Memory
from dynfuse.codegen.tile import pixel_tile
from dynfuse.ir.index import Index
from dynfuse.ir.types import ceil_div, item_size, round_up

MULTIPLY_LATENCY, BFLOAT16_LATENCY = 4, 6  # cycles
TILE_OVERHEAD = 12  # cycles, for a loop's mispredicted end and the pipeline's refill
SHORT_STEPS, SMALL_TILE = 8, 12  # a reduction that is unrolled, and the vectors of a tile whose end is hidden
STREAM_RATE = 28  # bytes of weights that the L2 cache delivers in a cycle
MOST_PIXELS, MOST_VECTORS = 14, 6  # of a tile; with more vectors, compilers load each weight again for each pixel
LANE_SLACK = 2  # registers that GCC needs spare when x stays in them; one more if it must be in the lower half
LEAST_PREFETCHED = 16 << 10  # bytes of a step's weights
PREFETCH_STRIDES = range(4, 129)  # bytes for each step: less hides too little to matter, and more cannot be hidden

JOIN_CYCLES = 1.5  # to add up a vector whose channels have two lanes each

Choice = tuple[float, int, int, type[ContractionBody]]  # the cycles for a row, and the pixels and vectors of a tile


@dataclass(frozen=True)
class TileModel:
    """The cycles that a tile of m pixels and n vectors takes over a reduction of `steps`."""

    isa: InstructionSet
    l1_bytes: int
    atom: Atom
    words: int
    steps: int
    spare: int = 0  # vectors that ride along
    paired: bool = False  # one multiply takes two pixels
    unrolled: int = 1  # steps whose weights the compiler may load together
    aligned: bool = True  # or else a vector of weights straddles two lines

    def tile(self, m: int, n: int) -> float:
        isa, m, n = self.isa, round_up(m, 1 + self.paired), n + self.spare
        operands = n * self.unrolled + (m if self.words > 1 else 1) + (not self.atom.accumulates)
        operands += LANE_SLACK * (self.words > 1) + self.atom.planar
        spilt = max(0, m * n + operands - isa.registers)
        loads = m / self.words + n * (2 - self.aligned) + 2 * spilt
        multiplies = m * n * self.atom.issue_slots / isa.multiplies_per_cycle
        multiplies = multiplies / 2 + m / self.words / 2 if self.paired else multiplies
        step_bytes = n * isa.lanes * 4
        streamed = step_bytes / STREAM_RATE if self.steps * step_bytes > self.l1_bytes * 0.6 else 0
        latency = BFLOAT16_LATENCY if self.atom.x == "bfloat16" else MULTIPLY_LATENCY
        step = max(multiplies, loads / 2, streamed, latency) + loads / 16 + streamed / 16 + 4 * spilt
        # The end of a small tile overlaps the next one's multiplies, as both fit in the core's scheduler.
        return self.steps * step + (TILE_OVERHEAD if self.steps > SHORT_STEPS else max(0, m * n - SMALL_TILE))

    def row(self, width: int, needed: int, m: int, n: int) -> float:
        parts = [(across * along, p, v) for across, p in split(width, m) for along, v in split(needed, n)]
        return sum(count * self.tile(p, v) for count, p, v in parts) * VARIANT_PENALTY ** (len(parts) - 1)


@functools.lru_cache(4096)
def best_tile(
    model: TileModel, width: int, needed: int, pixels: tuple[int, ...], vectors: tuple[int, ...]
) -> tuple[float, int, int]:
    """The cycles for a row of `width` pixels and `needed` vectors, and the tile that takes them."""
    return min((model.row(width, needed, m, n), m, n) for m in pixels for n in vectors)


class ContractionStep(Step):
    atom: Atom
    body_kind = ContractionBody

    @property
    def _words(self) -> int:
        one_by_one = isinstance(self.ring, PlanarRing) or self.lanes == 1 or self.atom.op == "mul_add"
        return 1 if one_by_one else self.isa.words_per_load

    @property
    def _whole_rows(self) -> bool:
        return isinstance(self.ring, PixelRing) and self.ring.whole_rows

    @property
    def chunk(self) -> int:
        return self.vectors * self.lanes

    @property
    def blocks(self) -> int:
        return self.heavy.groups if self.heavy.groups > 1 else super().blocks

    def chunks(self, memory: Memory, part: Range | None) -> Iterator[Chunk]:
        if self.heavy.groups == 1:
            yield from super().chunks(memory, part)
            return
        outputs = self.channels // self.heavy.groups
        for group in memory.b.loop("group", *(part or (0, self.heavy.groups))):
            for start, count in memory.b.tiles("chunk", outputs, self.chunk):
                yield group * outputs + start, count

    @cached_property
    def _runs(self) -> tuple[int, int]:
        """How many there are, and the steps of each."""
        assert self.stage.slides
        rows, columns = self.stage.slides
        depth = self.heavy.depth
        runs, length = (rows.size, depth * columns.size) if self._whole_rows else (rows.size * columns.size, depth)
        return runs, ceil_div(length, self.atom.k)

    def choose_tile(self, multiple: int) -> None:
        best = min(self._choices(tuple(self._allowed_pixels(MOST_PIXELS, multiple))), key=lambda choice: choice[0])
        cycles, self.pixels, self.vectors, self.body_kind = best
        self._cycles = cycles * self.heavy.groups / (self.width * ceil_div(self.channels, self.lanes))
        if issubclass(self.body_kind, PixelPairBody):
            self.atom = replace(self.atom, instruction="smmla")

    def _choices(self, pixels: tuple[int, ...]) -> Iterator[Choice]:
        """The best tile for each body that can do the job."""
        outputs, wished, (runs, steps) = self.channels // self.heavy.groups, self._wished_vectors, self._runs
        needed, packed = ceil_div(outputs, self.lanes), has_packed_weights(self.heavy)
        most = min(needed, MOST_VECTORS if self.width > 1 else 2 * MULTIPLY_LATENCY)
        vectors = (min(wished, needed),) if wished else tuple(range(1, most + 1))
        unrolled = steps if steps <= LONGEST_UNROLLED and self._words == 1 else 1
        model = TileModel(self.isa, self.cpu.l1_bytes, self.atom, self._words, runs * steps, 0, False, unrolled, packed)
        pairs_pixels = self.atom.k == 4 and self._words > 1 and self.isa.row("dot_pixel_pairs", "", self.lanes)
        models = [model, *([replace(model, paired=True)] if pairs_pixels and steps % 2 == 0 else [])]
        tiles = [best_tile(each, self.width, needed, pixels, vectors) for each in models]

        if weight_excess(self.heavy, self.atom) is not None:
            share = min(outlier_share(self.heavy), 1)
            for (cycles, m, n), listing in zip(tiles, (OutlierBody, PixelPairOutlierBody), strict=False):
                yield cycles * (2 - (1 - share) ** (n * self.lanes * self.atom.k)), m, n, listing
            yield *best_tile(replace(model, spare=1), self.width, needed, pixels, vectors), ContractionBody
            return
        plain = HalvesBody if self.atom == HALVES else ContractionBody
        yield from ((*tile, kind) for tile, kind in zip(tiles, (plain, PixelPairBody), strict=False))

        gains = needed == 1 or 0 < outputs % self.lanes <= self.lanes // 2
        if gains and packed and self.atom.op != "mul_add" and not wished and self.isa.row("load_pair", "", self.lanes):
            yield from self._two_lane_choices(replace(model, unrolled=1), outputs, pixels)

    def _two_lane_choices(self, model: TileModel, outputs: int, pixels: tuple[int, ...]) -> Iterator[Choice]:
        (runs, steps), halves = self._runs, ceil_div(2 * outputs, self.lanes)
        counts = tuple(n for n in range(1, min(halves, MOST_VECTORS) + 1) if n % 2 == 0 or n == halves)
        joining = self.width * ceil_div(outputs, self.lanes) * JOIN_CYCLES
        if isinstance(self.ring, QuadRing):
            by_pairs = {ceil_div(m, 2): m for m in pixels}
            cycles, pairs, n = best_tile(model, ceil_div(self.width, 2), halves, tuple(by_pairs), counts)
            yield cycles + joining * 2 / 3, by_pairs[pairs], ceil_div(n, 2), NeighbourPairBody
        elif not isinstance(self.ring, PlanarRing) and (steps % 2 == 0 or self.atom.op == "fma"):
            in_pairs = replace(model, steps=runs * ceil_div(steps, 2))
            cycles, m, n = best_tile(in_pairs, self.width, halves, pixels, counts)
            yield cycles + joining, m, ceil_div(n, 2), StepPairBody

    def _cycles_per_vector(self) -> float:
        return self._cycles

    def begin(self, band: Band) -> None:
        words = 2 if self.body_kind is StepPairBody else self._words
        self.body = self.body_kind(band.memory, self.heavy, self.atom, self.lanes, self.chunk, words, self._whole_rows)

    def prefetch(self, start: Index, tile: Index, tiles: int, skipped: Index | int = 0) -> None:
        """Each of the `tiles` that share some weights fetches a part of those that follow, from byte `start`.
        `skipped` steps of the block come before the tile's own.

        They were last read an inference ago, so the first tile to need them would otherwise wait for each line.
        """
        stride = round_up(ceil_div(self.body.step_bytes, tiles), item_size(self.atom.w))
        if has_packed_weights(self.heavy) and self.weight_bytes >= LEAST_PREFETCHED and stride in PREFETCH_STRIDES:
            self.body.ahead = start + (tile * math.prod(self._runs) - skipped) * stride, stride

    def emit(self, band: Band, chunk: Chunk) -> None:
        body, per_row = self.body, ceil_div(self.width, self.pixels)
        unroll = ceil_div(self.wishes.depth or 1, self.atom.k * body.words)
        if math.prod(self._runs) <= SHORT_STEPS and body.words == 1 and not self.wishes.depth:
            unroll = SHORT_STEPS
        for y, x, pixels in self._tiles_of_rows(band):
            tile = pixel_tile(pixels, *chunk, self.lanes)
            following = (body.block_of(tile[0][0])[0] + 1) * body.block_bytes
            self.prefetch(following, (y - band.rows[0]) * per_row + x // self.pixels, self.rows_at_once * per_row)
            sums = body.start(tile)
            body.accumulate(tile, sums, self.source(band.memory), unroll=unroll)
            self._finish(band, tile, body.finish(tile, sums))
