"""A CPU kernel's window, and how threads share it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from dynfuse.codegen.builder import Builder
from dynfuse.ir.index import Index
from dynfuse.ir.kernel import INDEX
from dynfuse.ir.types import ceil_div

LEAST_SHARED = 24_000  # cycles of a kernel that is shared at all: a few times what it costs threads to meet
LEAST_PART = 6_000  # cycles, once they meet anyway
THREAD_WEIGHTS = {1: 1.0, 2: 2.0, 4: 1.0, 8: 1.0, 16: 4.0}  # of their times, since one plan serves them all
FIRST_CUTS = (2, 3, 4, 5, 8)  # fewer parts along the first axis leave threads over for the second

PartCycles = Callable[[int, int, int], float]  # from the threads, and a part's rows and blocks


@dataclass(frozen=True)
class Work:
    window: tuple[int, int]  # rows and blocks
    minimum: tuple[int, int]
    split_first: int

    @staticmethod
    def of(window: tuple[int, int], cycles: float, split_first: int, least_rows: int = 1, most_cuts: int = 0) -> "Work":
        """`most_cuts` limits the parts along the first axis."""
        minimum, parts = [least_rows, 1], int(cycles // LEAST_PART) if cycles >= LEAST_SHARED else 1
        if most_cuts:
            minimum[split_first] = max(minimum[split_first], window[split_first] // (most_cuts + 1) + 1)
        for axis in (split_first, 1 - split_first):
            minimum[axis] = min(window[axis], max(minimum[axis], window[axis] // parts))
            parts = max(1, parts // (window[axis] // minimum[axis]))
        return Work(window, (minimum[0], minimum[1]), split_first)

    def largest_part(self, threads: int) -> tuple[int, int]:
        """As the thread pool divides it."""
        part = list(self.window)
        for axis in (self.split_first, 1 - self.split_first):
            cuts = min(threads, self.window[axis] // self.minimum[axis])
            part[axis], threads = ceil_div(self.window[axis], cuts), threads // cuts
        return part[0], part[1]

    def evenly(self, cycles: float) -> PartCycles:
        """For work whose parts repeat nothing."""
        return lambda threads, rows, blocks: cycles * rows * blocks / math.prod(self.window)

    def busiest(self, cycles: PartCycles) -> dict[int, float]:
        """By the number of threads."""
        return {threads: cycles(threads, *self.largest_part(threads)) for threads in THREAD_WEIGHTS}

    def weighted(self, cycles: PartCycles) -> float:
        return sum(THREAD_WEIGHTS[threads] * taken for threads, taken in self.busiest(cycles).items())

    def bounds(self, b: Builder, axis: int) -> tuple[Index, Index]:
        """This call's first and end row, or block."""
        noun, size = ("row", "block")[axis], self.window[axis]
        first, end = (
            b.declare("convert", b.name(f"window[{2 * axis + side}]", INDEX), kind=INDEX, label=f"{which}_{noun}")
            for side, which in enumerate(("first", "end"))
        )
        return b.index(first, 0, size - 1), b.index(end, 1, size)
