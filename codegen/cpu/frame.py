"""How a unit's pixels are laid out as images of rows."""

import math
from dataclasses import dataclass

from dynfuse.codegen.bodies.weighted import has_packed_weights
from dynfuse.ir.components.contractions import Gemm
from dynfuse.ir.index import Index, Position, ravel, unravel
from dynfuse.ir.types import Shape, ceil_div
from dynfuse.ir.units import Unit

ROW_LENGTHS = range(64, 23, -1)  # long enough for a few tiles, and short enough to share among threads
UNEVEN_ROW_LENGTH = 48


@dataclass(frozen=True)
class Frame:
    """Where no stage has a window, neighbours do not matter, and each image's pixels are dealt into rows of `width`.
    Otherwise `width` is None, and the rows are the tensors' own.
    """

    images: int
    width: int | None

    @staticmethod
    def of(unit: Unit) -> "Frame":
        shape = unit.stages[-1].shape
        if any(stage.has_window for stage in unit.stages):
            return Frame(shape[0], None)
        batched = any(
            s.heavy and isinstance(s.heavy.component, Gemm) and not has_packed_weights(s.heavy) for s in unit.stages
        )
        large = len(shape) > 2 and math.prod(shape[1:-1]) >= ROW_LENGTHS[-1]
        leading = len(shape) - 2 if batched else int(large)
        images, pixels = math.prod(shape[:leading]), math.prod(shape[leading:-1])
        even = (length for length in ROW_LENGTHS if pixels % length == 0)
        return Frame(images, pixels if pixels <= ROW_LENGTHS[0] else next(even, UNEVEN_ROW_LENGTH))

    def pixels(self, shape: Shape) -> int:
        return math.prod(shape[:-1]) // self.images

    def extent(self, shape: Shape) -> tuple[int, int]:
        """Rows and columns. The last row may be short."""
        return (shape[1], shape[2]) if self.width is None else (ceil_div(self.pixels(shape), self.width), self.width)

    def pixel(self, shape: Shape, image: Index, y: Index, x: Index) -> Position:
        if self.width is None:
            return image, y, x
        return unravel(image * self.pixels(shape) + y * self.width + x, shape[:-1])

    def locate(self, shape: Shape, position: Position) -> tuple[Index, Index]:
        """The row and column of a tensor's position."""
        if self.width is None:
            return position[1], position[2]
        number = ravel(position[:-1], shape[:-1]) % self.pixels(shape)
        return number // self.width, number % self.width
