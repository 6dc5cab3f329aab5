"""The step for a contraction on an image so narrow that one row is too few pixels to pay for loading the weights."""

from collections.abc import Iterator
from dataclasses import replace

from dynfuse.codegen.bodies.contraction import ContractionBody
from dynfuse.codegen.cpu.contractions import MOST_PIXELS, ContractionStep
from dynfuse.codegen.cpu.frame import Frame
from dynfuse.codegen.cpu.steps import Band, Step
from dynfuse.codegen.tile import Tile, Values
from dynfuse.ir.index import Index, Position, maximum
from dynfuse.ir.types import ceil_div

WIDEST = 4  # pixels of a row
WORTHWHILE = 0.95  # of the cycles, since the rows that are left over take a second copy of the code


class StackedStep(ContractionStep):
    """A tile is `stack` whole rows. Those that are left over go one at a time."""

    stack = 1

    @staticmethod
    def suits(step: Step) -> bool:
        is_steered = step.wishes.pixels or step.wishes.channels
        return type(step) is ContractionStep and not (step.frame.width or is_steered) and step.width <= WIDEST

    def choose_tile(self, multiple: int) -> None:
        super().choose_tile(multiple)
        height, per_vector = self.stage.shape[1], self.heavy.groups / (self.width * ceil_div(self.channels, self.lanes))
        least = self._alone = self._stacked = self._cycles
        for stack in range(2, min(height, MOST_PIXELS // self.width) + 1):
            twin = replace(self, frame=Frame(self.frame.images, stack * self.width))
            for cycles, _, vectors, kind in twin._choices((twin.width,)):
                single = replace(self, wishes=replace(self.wishes, channels=vectors * self.lanes))
                alone, stacked = (
                    min(x[0] for x in single._choices((self.width,))) * per_vector,
                    cycles * per_vector / stack,
                )
                mean = (stacked * (height - height % stack) + alone * (height % stack)) / height
                if kind is self.body_kind is ContractionBody and mean < least * WORTHWHILE:
                    least, self._alone, self._stacked = mean, alone, stacked
                    self.stack, self.pixels, self.vectors = stack, self.width, vectors

    def size_for(self, rows: int) -> None:
        super().size_for(rows)
        self._cycles = self._stacked + (self._alone - self._stacked) * (rows % self.stack) / rows
        vars(self).pop("cycles_per_row", None)

    def describe(self) -> str:
        return f"{self.stack} rows of " * (self.stack > 1) + super().describe()

    def _tiles_of_rows(self, band: Band) -> Iterator[tuple[Index, Index, list[Position]]]:
        b, (first, end) = band.memory.b, band.rows
        if self.stack > 1:
            for y in b.loop("y", first, end - self.stack + 1, self.stack, unroll=1):
                band.before_tile()
                yield (
                    y,
                    Index(),
                    [(band.image, y + row, Index(x)) for row in range(self.stack) for x in range(self.width)],
                )
            stacked = maximum(end - first, 0) // self.stack * self.stack
            band = replace(band, rows=(b.let("left_over", first + stacked), end))
        yield from super()._tiles_of_rows(band)

    def _finish(self, band: Band, tile: Tile, results: Values) -> None:
        for first in range(0, len(tile), self.pixels):
            super()._finish(band, tile[first : first + self.pixels], results[first : first + self.pixels])
