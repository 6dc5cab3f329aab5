"""A CPU kernel's window, and how threads share it."""

import math
from dataclasses import dataclass

from dynfuse.codegen.builder import Builder
from dynfuse.ir.index import Index
from dynfuse.ir.kernel import INDEX
from dynfuse.ir.types import ceil_div

LEAST_CYCLES = 12_000  # of a thread's part: a few times what it costs to hand it over
THREAD_WEIGHTS = {1: 1.0, 2: 2.0, 4: 0.5, 16: 0.25}  # one plan serves every thread count


@dataclass(frozen=True)
class Work:
    window: tuple[int, int]  # rows and blocks
    minimum: tuple[int, int]
    split_first: int

    @staticmethod
    def of(window: tuple[int, int], cycles: float, split_first: int, least_rows: int = 1) -> "Work":
        minimum, parts = [least_rows, 1], max(1, int(cycles // LEAST_CYCLES))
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

    def weighted(self, cycles: float) -> float:
        """The cost of work that divides evenly."""
        parts = ((weight, self.largest_part(threads)) for threads, weight in THREAD_WEIGHTS.items())
        return sum(weight * cycles * math.prod(part) / math.prod(self.window) for weight, part in parts)

    def bounds(self, b: Builder, axis: int) -> tuple[Index, Index]:
        """This call's first and end row, or block."""
        noun, size = ("row", "block")[axis], self.window[axis]
        first, end = (
            b.declare("convert", b.name(f"window[{2 * axis + side}]", INDEX), kind=INDEX, label=f"{which}_{noun}")
            for side, which in enumerate(("first", "end"))
        )
        return b.index(first, 0, size - 1), b.index(end, 1, size)
