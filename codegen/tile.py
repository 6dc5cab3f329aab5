"""Tiles, and the two ends that a body loads from and stores to."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from dynfuse.codegen.builder import LANE
from dynfuse.codegen.values import Value
from dynfuse.ir.index import Index, Position


class Cell(NamedTuple):
    """One vector of a tensor. Its position mentions the variable `lane`, which runs over the first `count` lanes."""

    position: Position
    lanes: int
    count: int  # type: ignore[assignment]

    def at(self, *position: Index) -> "Cell":
        return Cell(position, self.lanes, self.count)


Tile = Sequence[Sequence[Cell]]  # for each pixel, its vectors
Values = Sequence[Sequence[Value]]


def lane(count: int) -> Index:
    return Index.variable(LANE, 0, count - 1)


def first_lane(index: Index) -> Index:
    line = index.linear_in(LANE)
    assert line, "lanes do not lie side by side here"
    return line[0]


def vectors(start: Index, length: int, lanes: int) -> list[tuple[Index, int]]:
    """The index and lane count of each vector that covers a run."""
    counts = [min(lanes, length - done) for done in range(0, length, lanes)]
    return [(start + number * lanes + lane(count), count) for number, count in enumerate(counts)]


def pixel_tile(pixels: Sequence[Position], start: Index, channels: int, lanes: int) -> Tile:
    spans = vectors(start, channels, lanes)
    return [[Cell((*pixel, channel), lanes, count) for channel, count in spans] for pixel in pixels]


class Source(Protocol):
    """A stage's first input. Positions outside the image hold its padding."""

    def load(self, cell: Cell) -> Value:
        """In the working type. It is a scalar if the lanes are all the same."""

    def words(self, cell: Cell) -> Value:
        """As the stage's atom takes them: each lane is a word of `k` neighbours, and the position is the first's."""


class Sink(Protocol):
    def store(self, tile: Tile, values: Values) -> None: ...
