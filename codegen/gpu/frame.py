"""How a unit's pixels are laid out as images of rows, and the part of them that a work-group covers."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from dynfuse.ir.index import Index, Position, ravel, unravel
from dynfuse.ir.types import Shape


class Area(NamedTuple):
    """Images, rows and columns. It may reach past its tensor on any side."""

    origin: Position
    size: Shape

    @property
    def pixels(self) -> int:
        return math.prod(self.size)


@dataclass(frozen=True)
class Frame:
    """Without windows neighbours do not matter, and the pixels are one row for each of `matrices`."""

    has_windows: bool
    matrices: int = 1

    def extent(self, shape: Shape) -> Shape:
        return shape[:3] if self.has_windows else (self.matrices, 1, math.prod(shape[:-1]) // self.matrices)

    def pixel(self, shape: Shape, spot: Position) -> Position:
        return spot if self.has_windows else unravel(ravel(spot, self.extent(shape)), shape[:-1])

    def number_in(self, area: Area, shape: Shape, pixel: Position) -> Index:
        if self.has_windows:
            return ravel([at - first for at, first in zip(pixel, area.origin, strict=True)], area.size)
        return ravel(pixel, shape[:-1]) - ravel(area.origin, self.extent(shape))
