"""Phases for convolutions and GEMMs: in each thread's registers, or on a warp's tensor cores."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from dynfuse.codegen.bodies.contraction import ContractionBody
from dynfuse.codegen.bodies.mma import QUAD, QUADS, WARP, MatrixBody, piece_words, steps_of
from dynfuse.codegen.bodies.weighted import Sums
from dynfuse.codegen.gpu.hardware import Numbers
from dynfuse.codegen.gpu.memory import DeviceMemory
from dynfuse.codegen.gpu.phase import Chunk, Item, Job, Phase, Site, Spot, Vector, Work, divides, up
from dynfuse.codegen.isa.table import Atom
from dynfuse.codegen.tile import Tile, Values, lane
from dynfuse.ir.index import Index, minimum, unravel
from dynfuse.ir.types import ceil_div, item_size, round_up

LOADS_IN_FLIGHT = 96  # registers, that unrolling may fill with loads which are yet to arrive


class ContractionPhase(Phase):
    atom: Atom
    plane_bytes = 16

    @cached_property
    def _is_in_pieces(self) -> bool:
        """Whether a pixel's channels lie side by side in global memory, in whole words."""
        read = self.inner.image_operands if self.inner else self.heavy.inputs[:1]
        return self.depth % (2 * self.atom.k) == 0 and all(self.layout.stride(x, -1) == 1 for x in read)

    @property
    def taps(self) -> int:
        assert self.slides
        return self.slides[0].size * self.slides[1].size

    @property
    def _words(self) -> int:
        return self._lanes_of(ceil_div(self.wishes.depth or 1, self.atom.k))

    def grain(self, item: Item, span: int) -> int:
        return self._words * self.atom.k

    @property
    def least_channels(self) -> int:
        return self.atom.k

    def takes_parts_of(self, span: Numbers) -> Numbers:
        return span % (self._words * self.atom.k) == 0

    def _splits(self, steps: float, most: int) -> list[int]:
        return [split for split in range(1, most + 1) if split == 1 or (steps % split == 0 and steps >= 2 * split)]

    def items(self) -> list[Item]:
        wished = self.wishes
        widths = [wished.channels] if wished.channels else self._lane_options(self.channels // self.groups)
        pixels = [wished.pixels] if wished.pixels else [m for m in (1, 2, 4, 8) if m <= math.prod(self.extent)]
        splits = self._splits(self.depth / (self._words * self.atom.k), 32)
        items = [Item(1, m, n, self._lanes_of(n), split) for m in pixels for n in widths for split in splits]
        return [item for item in items if item.split == 1 or item.columns * item.channels <= 16]

    def _unroll(self, item: Item) -> Numbers:
        return np.clip(LOADS_IN_FLIGHT // (2 * self._words * (item.columns + item.channels)), 1, 8)

    def work(self, item: Item, width: Numbers, span: Numbers) -> Work:
        m, n, words = item.columns, item.channels, self._words
        steps = self.taps * np.ceil(span / self.atom.k) / item.split
        narrow = self.atom.k == 1 and self.operand.size < 4
        weight_words = n * item_size(self.atom.w) * self.atom.k / 4
        across = np.minimum(np.ceil(width / n), 32)  # of a warp's threads, those with weights of their own
        each = m * n * self.atom.issue_slots + m * (1 / words + narrow) + np.ceil(weight_words / 4) + n * narrow
        x_lines = np.maximum(1, 32 / across * (words / 32 if self.reads_local else 0.5)) / words
        lines = m * x_lines + np.maximum(1, weight_words * across / 32)
        waits = np.ceil(steps / words / self._unroll(item))
        return Work(
            steps * each, steps * lines, waits, m * n + words * (m + n), places=m * (1 if self.reads_local else 3)
        )

    def _tile(self, job: Job) -> Tile:
        return job._replace(spots=job.loaded or job.spots).tile(near=not self.reads_local)

    @cached_property
    def _bodies(self) -> dict[DeviceMemory, ContractionBody]:
        return {}

    def _body(self, site: Site) -> ContractionBody:
        """It is kept, since it packs the weights."""
        site.memory.filters_in_image = dict(self.wishes.images).get("weights", False)
        if site.memory not in self._bodies:
            self._bodies[site.memory] = self._new_body(site)
        return self._bodies[site.memory]

    def _new_body(self, site: Site) -> ContractionBody:
        is_by_channel = self.wishes.wide_loads and site.item.lanes == 1
        block = 1 if is_by_channel else round_up(self.channels // self.groups, site.item.lanes)
        return ContractionBody(site.memory, self.heavy, self.atom, site.item.lanes, block, self._words)

    def start(self, site: Site, job: Job) -> Sums:
        b, body = site.team.b, self._body(site)
        sums = body.start(job.tile(near=True))
        for _ in b.provided(job.share - 1):  # the bias counts once
            for total in (total for row in sums for total in row):
                b.assign(total, b.op("splat", b.literal(0, total.dtype), kind=total.kind))
        return sums

    def accumulate(self, site: Site, job: Job, sums: Sums, part: Chunk | None) -> None:
        if site.item.split > 1:
            part = job.share * (self.depth // site.item.split), self.depth // site.item.split
        self._body(site).accumulate(self._tile(job), sums, site.source, part, int(self._unroll(site.item)))

    def results(self, site: Site, job: Job, sums: Sums) -> Values:
        return self._body(site).finish(job.tile(near=True), sums)


class MatrixPhase(ContractionPhase):
    """An item is a warp's, and says what each of its threads holds."""

    together = WARP
    plane_bytes = 32
    stored_bytes = 32
    unrolled_rounds = 4

    @cached_property
    def _words(self) -> int:
        return piece_words(self.depth, self.depth, self.taps, self.atom)

    def grain(self, item: Item, span: int) -> int:
        piece = piece_words(self.depth, span, self.taps, self.atom) * self.atom.k
        return QUAD * piece if span % (QUAD * piece) == 0 else piece

    @property
    def least_channels(self) -> int:
        return 2 * self.atom.k

    def takes_parts_of(self, span: Numbers) -> Numbers:
        return span % (2 * self.atom.k) == 0

    def items(self) -> list[Item]:
        wished, pixels = self.wishes, math.prod(self.extent)
        shapes = [
            (n, lanes)
            for n in (2, 4, 6, 8, 10, 12, 16)
            for lanes in [math.gcd(n, self.channels, 8)]
            if lanes > 1 and QUADS * (n - lanes) < self.channels and wished.channels in (None, n)
        ]
        heights = [
            m for m in (2, 4, 6, 8, 14, 16) if wished.pixels == m or (not wished.pixels and QUAD * (m - 2) < pixels)
        ]
        splits = self._splits(steps_of(self.taps, self.depth, self._words * self.atom.k), 16)
        items = [Item(1, m, n, lanes, split) for m in heights for n, lanes in shapes for split in splits]
        if self.frame.has_windows and not wished.pixels and self.extent[2] > QUADS:
            items += [Item(rows, 2, n, lanes) for rows in (2, 3, 4, 5, 8) for n, lanes in shapes]
        return [x for x in items if x.rows * x.columns * x.channels <= (128 if x.split == 1 else 32)]

    def item_counts(self, item: Item, size: Sequence[Numbers], width: Numbers) -> Sequence[Numbers]:
        """With several rows an item is a rectangle. That may overhang, but its addresses are far cheaper."""
        rectangles = size[0] * up(size[1], item.rows) * up(size[2], QUADS)
        runs = up(math.prod(size), QUAD * item.columns)
        return np.where(item.rows > 1, rectangles, runs), up(width, QUADS * item.channels)

    def is_even(self, item: Item, width: Numbers) -> Numbers:
        return True

    def global_lines(self, item: Item, width: Numbers, size: int) -> Numbers:
        return np.maximum(item.lanes * size / 4, min(QUAD, self.channels * size / 16))

    def can_start_at(self, item: Item, chunk: Numbers) -> Numbers:
        return divides(QUADS * item.lanes, chunk)

    @property
    def _operands(self) -> int:
        """That it loads for each pixel."""
        return max(1, len(self.inner.pixel_operands)) if self.inner else 1

    def _unroll(self, item: Item) -> Numbers:
        loaded = item.rows * item.columns // 2 * self._operands
        return np.clip(LOADS_IN_FLIGHT // (self._words * (loaded + item.channels)), 1, 8)

    def work(self, item: Item, width: Numbers, span: Numbers) -> Work:
        loaded, blocks = item.rows * item.columns / 2, item.channels / 2
        pairs = np.ceil(self.taps * np.ceil(span / (2 * self.atom.k)) / QUAD) / item.split  # of words, for each pixel
        steps, products = pairs * 2 / self._words, pairs * loaded * blocks
        is_whole = self._is_in_pieces
        addressing: float = 1 if self.reads_local else 80 if not is_whole else 1 if self.taps == 1 else 5
        scattered = 0 if self.reads_local else min(8, self.depth * self.operand.size / 16) * (1 if is_whole else 4)
        operands, shared = self._operands, len(self.inner.stage.operands) - self._operands if self.inner else 0
        if self.inner:
            addressing = self._words * self.atom.k * (self.inner.finishing.instructions + 0.5)
        return Work(
            steps * loaded * addressing + (pairs + 1) * blocks + products,
            loaded * (np.maximum(2 * pairs, steps * scattered) + 2 * pairs * (operands - 1))
            + (4 * pairs + 1) * blocks
            + 2 * pairs * shared,
            np.ceil(steps / self._unroll(item)),
            2 * loaded * item.channels
            + np.minimum(steps, 2) * self._words * (loaded * (2 * operands - 1) + item.channels),
            products,
            places=np.where(
                item.rows > 1,
                3 + loaded * 0.6,
                loaded * (4 if self.frame.has_windows and (self.taps > 1 or not self.reads_local) else 2),
            ),
        )

    def _jobs(self, site: Site, chunk: Chunk, number: Index) -> Iterator[Job]:
        b, item, thread = site.team.b, site.item, site.team.in_warp
        down, across = (b.let("item", at) for at in unravel(number, self._counts(site, chunk)))
        quad, own = b.let("own_quad", thread // QUAD), b.let("in_quad", thread % QUAD)
        # Which pixel each column of a product is. Those that are stored at once, or else loaded, are best neighbours.
        held = (own, own + QUAD) if site.fills_local else (own * 2, own * 2 + 1)
        loaded = b.let("loaded", quad // 2 + quad % 2 * QUAD) if site.fills_local else quad
        count, last = item.channels // item.lanes, chunk[1] // item.lanes - 1
        places = [(across * count + n) * QUADS + quad for n in range(count)]
        yield Job(
            self._in_products(site, down, held),
            [
                Vector(chunk[0] + minimum(at, last) * item.lanes + lane(item.lanes), item.lanes, (last - at,))
                for at in places
            ],
            item.lanes,
            loaded=self._in_products(site, down, [loaded]),
        )

    def _in_products(self, site: Site, number: Index, columns: Sequence[Index]) -> list[Spot]:
        """These pixels of each of an item's products."""
        area, item, (images, height, width) = site.area, site.item, site.area.size
        if item.rows == 1:
            firsts = [(number * (item.columns // 2) + n) * QUADS for n in range(item.columns // 2)]
            return [self._numbered_spot(area, first + at) for first in firsts for at in columns]
        counts = images, ceil_div(height, item.rows), ceil_div(width, QUADS)
        image, down, across = (site.team.b.let("item", at) for at in unravel(number, counts))
        places = [(down * item.rows + n, across * QUADS + at) for n in range(item.rows) for at in columns]
        return [
            self._spot(area, (image, minimum(y, height - 1), minimum(x, width - 1)), height - 1 - y, width - 1 - x)
            for y, x in places
        ]

    def _new_body(self, site: Site) -> MatrixBody:
        return MatrixBody(site.memory, self.heavy, self.atom, site.item.lanes, site.span, site.team.in_warp)

    def accumulate(self, site: Site, job: Job, sums: Sums, part: Chunk | None) -> None:
        body, part = self._body(site), part or (Index(), self.depth)
        assert isinstance(body, MatrixBody)
        steps, rest = divmod(body.steps(part[1]), site.item.split)
        assert not rest
        body.multiply(
            self._tile(job), sums, site.source, part, (job.share * steps, steps), int(self._unroll(site.item))
        )
