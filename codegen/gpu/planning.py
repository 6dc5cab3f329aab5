"""Lists the tilings that are worth weighing, and picks the cheapest."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from dynfuse.codegen.gpu.chain import Routine
from dynfuse.codegen.gpu.costs import Costs, Tiling
from dynfuse.codegen.gpu.hardware import Hardware
from dynfuse.codegen.gpu.phase import Item
from dynfuse.ir.machine import Gpu
from dynfuse.ir.types import Array, Shape, ceil_div, round_up

SIDES = (1, 2, 4, 7, 8, 14, 16, 28, 32, 64)
RUNS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 512)  # of pixels, where there are no windows
CHUNKS = (4, 8, 16, 32, 48, 64, 96, 128, 256)
MOST_SHARES = 16  # work-groups that repeat the same earlier phases, each for other channels
SAMPLE = 200
GOLDEN_RATIO = (1 + 5**0.5) / 2  # whose multiples spread evenly


class Plan(NamedTuple):
    cycles: float
    routine: Routine
    tiling: Tiling
    items: tuple[Item, ...]
    is_leg: bool


def _sides(length: int, multiple: int = 1) -> list[int]:
    """Evened out, so that the last tile is nearly as full as the others."""
    return sorted({min(round_up(ceil_div(length, ceil_div(length, side)), multiple), length) for side in SIDES})


def _sizes(routine: Routine) -> Sequence[Shape]:
    last = routine.phases[-1]
    (images, height, width), multiple = last.extent, last.wishes.pixels or 1
    if not last.frame.has_windows:
        evened = (round_up(ceil_div(width, ceil_div(width, run)), min(run, 8)) for run in RUNS)
        return [(1, 1, run) for run in sorted({min(round_up(run, multiple), width) for run in evened})]
    rectangles = product(_sides(height), _sides(width, multiple))
    sizes = [(1, y, x) for y, x in rectangles if (y <= x or x == width) and (x <= 8 * y or y == height)]
    return sizes + [
        (count, height, width) for count in (2, 4, 8, 16) if count <= images and count * height * width <= 256
    ]


def _chunks(routine: Routine) -> list[int]:
    """Near each usual size: a divisor of the channels if there is one."""
    channels = routine.chunked[0].channels
    fixed = [
        phase.channels // phase.groups if phase.groups > 1 else phase.wishes.channels or 1 for phase in routine.chunked
    ]
    grain = math.lcm(*fixed)
    divisors = [size for size in range(grain, min(channels, 1 << 10), grain) if channels % size == 0 and size % 4 == 0]
    chunks = {channels} if channels <= 2 * CHUNKS[-1] else set()
    for usual in CHUNKS:
        near = [size for size in divisors if 0.7 * usual < size < 1.3 * usual]
        best = max(near, key=lambda size: (math.gcd(size, 32), -abs(size - usual)), default=round_up(usual, grain))
        chunks |= {min(best, channels), min(round_up(usual, grain), channels) if usual == 32 else min(best, channels)}
    return sorted(chunks)


def _shares(routine: Routine, chunk: int) -> list[tuple[int, int]]:
    """(trips, block) for each way to share the last phase's channels among work-groups."""
    chunks, last = ceil_div(routine.chunked[0].channels, chunk), routine.phases[-1].channels
    if routine.has_tail:
        blocks = [last // count for count in range(1, 4 * MOST_SHARES) if last % count == 0]
        return [(chunks, block) for block in blocks if block == last or (block % 8 == 0 and 16 <= block <= 256)][:5]
    is_even = last % chunk == 0  # or else the last work-group takes a branch of its own
    counts = {chunks} if is_even or not routine.is_portable or len(routine.chunked) == 1 else set()
    if routine.first_chunked or not counts:
        counts |= {count for count in range(1, MOST_SHARES + 1) if count == 1 or (is_even and chunks % count == 0)}
    return [(chunks // count, 0) for count in sorted(counts)]


def _tilings(routine: Routine, gpu: Gpu, hardware: Hardware) -> Array:
    """A row for each."""
    threads = [size for size in hardware.group_sizes if size <= gpu.max_work_group] or [gpu.max_work_group]
    channels = [(chunk, *share) for chunk in _chunks(routine) for share in _shares(routine, chunk)]
    table = np.array(
        [(*size, *own, count, 0) for size, own, count in product(_sizes(routine), channels, threads)], np.float64
    )
    fits = Costs(routine, Tiling(*table.T), gpu, hardware, 0).buffer_bytes <= gpu.local_bytes
    return np.asarray(table[fits])


def _weighed(routine: Routine, table: Array, gpu: Gpu, hardware: Hardware, traffic: int, count: int) -> list[Plan]:
    costs = Costs(routine, Tiling(*table.T[:, :, None]), gpu, hardware, traffic)
    items = costs.best_items()
    alone, fitted, is_leg = costs.total(items)
    cycles = hardware.share_of_run(alone, is_leg)
    return [
        Plan(
            float(cycles[row, 0]),
            routine,
            Tiling(*(int(field[row, 0]) for field in fitted)),
            tuple(Item(*(int(field[row, 0]) for field in item)) for item in items),
            bool(is_leg[row, 0]),
        )
        for row in np.argsort(cycles[:, 0], kind="stable")[:count]
        if np.isfinite(cycles[row, 0])
    ]


def plans(routines: Sequence[Routine], gpu: Gpu, hardware: Hardware, traffic: int, count: int = 1) -> list[Plan]:
    """The best few of each routine, cheapest first. Of many tilings a sample is weighed, and then those that have the
    size or the channels of the sample's best.
    """
    found = []
    for routine in routines:
        table = _tilings(routine, gpu, hardware)
        rows = table[np.argsort(np.arange(len(table)) * GOLDEN_RATIO % 1)[:SAMPLE]]
        for _ in range(2 * (len(table) > SAMPLE)):
            best = [plan.tiling for plan in _weighed(routine, rows, gpu, hardware, traffic, 3)]
            is_like = [(table[:, part] == x[part]).all(axis=1) for x in best for part in (slice(3), slice(3, 6))]
            rows = table[np.any(is_like, axis=0)] if best else table
        found += _weighed(routine, rows, gpu, hardware, traffic, count) if len(rows) else []
    return sorted(found, key=lambda plan: plan.cycles)
