"""Contractions whose weights, less their zero point, nearly all fit int8.

A trained uint8 tensor reaches 0 and 255 only at its rare extremes. Those weights are clipped, and what they lost is
added by a short list of extra steps.
"""

from functools import cached_property

import numpy as np

from dynfuse.codegen import storage
from dynfuse.codegen.bodies.contraction import ContractionBody
from dynfuse.codegen.bodies.weighted import Sums, byte_planes, filters_of
from dynfuse.codegen.storage import Encoding
from dynfuse.codegen.tile import Source, Tile
from dynfuse.ir.dag import Tensor
from dynfuse.ir.index import Index, unravel
from dynfuse.ir.types import Array


def outlier_share(tensor: Tensor) -> float:
    """How many extra planes' worth of weights are needed, on average for each weight."""
    planes = byte_planes(filters_of(tensor))
    return float(sum(map(np.count_nonzero, planes[1:]))) / planes[0].size


class OutlierBody(ContractionBody):
    @cached_property
    def excess(self) -> None:
        return None

    @cached_property
    def _planes(self) -> list[Array]:
        return byte_planes(self.filters)

    def blocks(self) -> Array:
        return self.blocked(self._planes[0])

    @cached_property
    def _extras(self) -> tuple[Array, Array, Array]:
        """Where each block's extra steps start, which step each one repeats, and its weights."""
        rests = np.stack([self.interleaved(self.blocked(plane)) for plane in self._planes[1:]], axis=2)
        block, step, plane = np.nonzero(rests.any(axis=(3, 4, 5)))
        starts = np.searchsorted(block, np.arange(len(rests) + 1))
        return starts.astype(np.int32), step.astype(np.int32), rests[block, step, plane]

    def accumulate(
        self, tile: Tile, sums: Sums, source: Source, part: tuple[Index, int] | None = None, unroll: int = 1
    ) -> None:
        assert part is None
        super().accumulate(tile, sums, source, part, unroll)
        if len(self._planes) == 1:
            return
        starts, steps, weights = self._extras
        shape = self.rows.size, self.runs_per_row, self.run_steps

        def entry(table: Array, at: Index, label: str) -> Index:
            found = storage.load(self.memory.data(table, label), at, Encoding("int32"), 1, 1)
            return self.b.index(found, int(table.min()), int(table.max()))

        block, pointer = self.block_of(tile[0][0])[0], self.memory.data(weights, "outliers")
        first, end = (entry(starts, block + side, "first_outliers") for side in (0, 1))
        for extra in self.b.loop("extra", first, end, unroll=1):
            y, x, step = unravel(entry(steps, extra, "outlier_steps"), shape)
            offsets = ((extra * self.block + v * self.lanes) * self.atom.k for v in range(len(tile[0])))
            vectors = [storage.load_words(pointer, offset, self.lanes, self.lanes, "w") for offset in offsets]
            self.add_step(tile, sums, source, vectors, (y, x), step)
