"""Streams rows through a chain of steps. Each pass makes a few rows of the last, and what they need of the others.

A step and the channelwise steps after it form a segment, which works through its channels a chunk at a time.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from dynfuse.codegen.bodies.maps import Sinks
from dynfuse.codegen.cpu.lookahead import Lookahead
from dynfuse.codegen.cpu.steps import Band, Range, Step
from dynfuse.codegen.cpu.work import FIRST_CUTS, Work
from dynfuse.codegen.drafts import bytes_of_tensors
from dynfuse.codegen.layout import Layout
from dynfuse.codegen.memory import Memory, Stored
from dynfuse.codegen.sweeps import SLOW_ACCESS
from dynfuse.codegen.values import where
from dynfuse.ir.index import Index, clamp, maximum, minimum
from dynfuse.ir.kernel import Kind
from dynfuse.ir.machine import Cpu
from dynfuse.ir.types import ceil_div, round_up
from dynfuse.ir.units import Unit

# Bytes that a core moves in a cycle without hiding them behind arithmetic, from each level of cache and from memory.
L2_RATE, FAR_RATE, MEMORY_RATE = 96, 20, 5
FAR_CACHE = 16  # a core's share of the last cache, in L2 caches
UNHIDDEN = 0.3  # of the time to fetch weights, which is done ahead
PASS_CYCLES = 40  # to enter one step's loops
EXCHANGE_RATE = 3  # from another core's cache


@dataclass
class Stream:
    unit: Unit
    steps: Sequence[Step]
    layout: Layout
    cpu: Cpu

    def __post_init__(self) -> None:
        self.frame = self.steps[0].frame
        self.height = self.frame.extent(self.steps[-1].stage.shape)[0]
        self.segments: list[list[Step]] = []
        for step in self.steps:
            if self.segments and step.stage.is_channelwise:
                self.segments[-1].append(step)
            else:
                self.segments.append([step])
        counts = {ceil_div(self.height, passes) for passes in (1, 2, 3, 4, 7, 14, 28, 56)} | {
            min(x, self.height) for x in (1, 2, 4)
        }
        self.row_multiple = max(step.row_multiple for step in self.steps)
        counts = {round_up(count, self.row_multiple) for count in counts}
        self._known_cycles: dict[tuple[int, int, int], float] = {}
        plans = (self._plan(rows, [0]) for rows in sorted(counts))
        self.rows_per_pass = min(plans, key=lambda plan: plan[0])[1]
        self.cost, _, self.work = self._plan(self.rows_per_pass, [0, *FIRST_CUTS] if min(self._window) > 1 else [0])

    @cached_property
    def _window(self) -> tuple[int, int]:
        """Threads that split the last segment's channels would each repeat the earlier segments."""
        earlier = {x for segment in self.segments[:-1] for step in segment for x in step.stage.tensors}
        return self.frame.images * self.height, self.segments[-1][0].blocks if self.unit.stored.isdisjoint(
            earlier
        ) else 1

    def _rows_needed(self, rows: int, at_edge: bool = False) -> dict[Step, int]:
        """Each step's rows, for this many of the last step's with nothing to start from. Padding is not made."""
        needed = {}
        for step in reversed(self.steps):
            needed[step] = rows
            if step.ring:
                rows = max(1, min(step.ring.rows.span(rows) - step.ring.rows.before * at_edge, step.ring.rows.input))
        return needed

    def _fresh_rows(self, step: Step) -> int:
        """How many it makes in each pass but the first."""
        later = self.steps[self.steps.index(step) + 1 :]
        return self.rows_per_pass * math.prod(x.ring.rows.stride for x in later if x.ring)

    def _carries_rows(self, step: Step, rows_per_pass: int) -> bool:
        return bool(step.ring and rows_per_pass < self.height and step.ring.rows.span() > step.ring.rows.stride)

    def _size_rings(self, rows_per_pass: int) -> None:
        needed = self._rows_needed(rows_per_pass)
        for head, *followers in self.segments:
            for step in (head, *followers):
                step.size_for(needed[step])
                if ring := step.ring:
                    reused = step is not head and not self._carries_rows(step, rows_per_pass)
                    ring.channels = min(head.chunk, ring.type.shape[-1]) if reused else ring.type.shape[-1]

    def _plan(self, rows_per_pass: int, most_cuts: Sequence[int]) -> tuple[float, int, Work]:
        """It leaves the rings sized for this plan."""
        self._size_rings(rows_per_pass)
        self.rows_per_pass = rows_per_pass
        whole = self.part_cycles(1, *self._window)

        def cycles(threads: int, rows: int, blocks: int) -> float:
            return self.part_cycles(threads, rows, blocks) + self._exchange(threads, rows, blocks)

        works = (Work.of(self._window, whole, axis, self.row_multiple, cuts) for cuts in most_cuts for axis in (0, 1))
        plans = ((work.weighted(cycles), rows_per_pass, work) for work in dict.fromkeys(works))
        return min(plans, key=lambda plan: plan[0])

    def part_cycles(self, threads: int, rows: int, blocks: int) -> float:
        if (key := (self.rows_per_pass, rows, blocks)) not in self._known_cycles:
            self._known_cycles[key] = self._cycles(*key)
        return self._known_cycles[key]

    @cached_property
    def _tensor_cycles(self) -> float:
        sizes = bytes_of_tensors(self.unit, self.layout)
        scattered = sum(x.type.size for x in self.unit.stored if self.layout.stride(x, -1) != 1)
        moving = sum(size / (L2_RATE / 2 if size <= self.cpu.l2_bytes / 4 else FAR_RATE) for size in sizes)
        return moving + sum(size * self._from_memory(size) for size in sizes) + scattered * SLOW_ACCESS

    @cached_property
    def _stored_bytes(self) -> int:
        return sum(map(self.layout.nbytes, self.unit.stored))

    @cached_property
    def _read_bytes(self) -> int:
        return sum(bytes_of_tensors(self.unit, self.layout)) - self._stored_bytes

    def _exchange(self, threads: int, rows: int, blocks: int) -> float:
        """Kernels that share out rows leave each core its own rows. Any other division crosses between cores."""
        own_rows, share = rows / self._window[0], blocks / self._window[1]
        foreign = max(0.0, own_rows - 1 / threads)
        alone = len(self.segments) == 1 and self.steps[0].stage.is_channelwise
        return foreign * (self._read_bytes * (share if alone else 1) + 2 * self._stored_bytes * share) / EXCHANGE_RATE

    def _cycles(self, rows_per_pass: int, rows: int, blocks: int) -> float:
        """For one thread's part of the window."""
        own_rows, share = min(rows, self.height), blocks / self._window[1]
        needed, images = self._rows_needed(own_rows, at_edge=2 * own_rows >= self.height), rows / own_rows
        passes = images * ceil_div(own_rows, rows_per_pass)
        rings = [buffer.nbytes for step in self.steps for buffer in step.buffers]
        resident = sum(rings) + sum(step.weight_bytes for step in self.steps)
        cycles = self._tensor_cycles * rows / self._window[0] * (share + 1) / 2
        for segment in self.segments:
            part = share if segment is self.segments[-1] else 1
            for step in segment:
                made = images * round_up(needed[step], step.row_multiple)
                if step.row_multiple > 1 and needed[step] > own_rows:  # a later window's halo splits its groups
                    made += passes * step.row_multiple
                work = made * step.cycles_per_row + passes * segment[0].blocks * PASS_CYCLES
                first_time = 1 / FAR_RATE + self._from_memory(step.weight_bytes)
                fetching = step.weight_bytes * (first_time + (passes - 1) * self._cycles_per_byte(resident))
                cycles += part * max(work + fetching * UNHIDDEN, fetching)
                private = sum(buffer.nbytes for buffer in step.buffers if buffer is not step.ring)
                if private > self.cpu.l1_bytes / 8:  # a smaller one is used again and again, and stays in L1
                    cycles += 2 * passes * private * self._cycles_per_byte(sum(rings))
                if ring := step.ring:
                    row_bytes = ring.columns.input * ring.type.shape[-1] * ring.encoding.size
                    moved = 2 * images * min(ring.rows.span(needed[step]), ring.rows.input) * row_bytes
                    cycles += (
                        part * moved * self._cycles_per_byte(sum(rings) if 2 * ring.nbytes > self.cpu.l1_bytes else 0)
                    )
        return cycles

    def _cycles_per_byte(self, resident: int) -> float:
        if resident <= self.cpu.l1_bytes * 0.75:
            return 0
        missing = min(max(resident / self.cpu.l2_bytes - 0.4, 0), 1)  # the tensors pass through the cache too
        return (1 - missing) / L2_RATE + missing / FAR_RATE + self._from_memory(resident)

    def _from_memory(self, resident: int) -> float:
        return max(0, resident - self.cpu.l2_bytes) / (resident + FAR_CACHE * self.cpu.l2_bytes) / MEMORY_RATE

    @property
    def scratch_bytes(self) -> int:
        return sum(buffer.nbytes for step in self.steps for buffer in step.buffers)

    def summary(self) -> str:
        rings = f", through {self.scratch_bytes} bytes of row rings" if self.scratch_bytes else ""
        return f"Each pass makes {self.rows_per_pass} of an image's {self.height} rows{rings}."

    def emit(self, memory: Memory) -> None:
        b, offset = memory.b, 0
        for step in self.steps:
            for buffer in step.buffers:
                buffer.place(b.name("(char *)scratch", Kind("uint8")), offset)
                offset += buffer.nbytes
        first, end = self.work.bounds(b, 0)
        self._lookahead = Lookahead(self.steps, self.layout)
        for image in b.loop("image", first // self.height, (end - 1) // self.height + 1):
            top = b.let("top", clamp(first - image * self.height, 0, self.height - 1))
            bottom = b.let("bottom", clamp(end - image * self.height, 1, self.height))
            for y in b.loop("pass_top", top - top % self.row_multiple, bottom, self.rows_per_pass):
                pass_end = b.let("pass_end", minimum(y + self.rows_per_pass, bottom))
                ranges = dict(self._ranges(memory, top, maximum(y, top) if self.row_multiple > 1 else y, pass_end))
                if self.rows_per_pass < self.height:
                    head = self.steps[0]
                    following = minimum(ranges[head][1], self.frame.extent(head.stage.shape)[0] - 1)
                    self._lookahead.start(memory, image, following, self._fresh_rows(head))
                for segment in self.segments:
                    self._emit_segment(memory, segment, image, ranges)

    def _ranges(self, memory: Memory, top: Index, first: Index, end: Index) -> Iterator[tuple[Step, Range]]:
        """The rows that each step makes in this pass. Those that the last pass made are still in their ring."""
        b, y, made = memory.b, first, first
        for step in reversed(self.steps):
            yield step, (first, end)
            if step.ring and self.frame.width is None:
                rows = step.ring.rows
                end, made = (clamp(rows.source(x - 1, rows.size - 1) + 1, 0, rows.input) for x in (end, made))
                first = maximum(rows.source(first), 0)
                if self._carries_rows(step, self.rows_per_pass):
                    kept = where(b.scalar(y) == b.scalar(top), 0, b.scalar(made))
                    first = maximum(first, b.index(kept, 0, rows.input))
                first, end = b.let("needed_from", first), b.let("needed_to", end)

    def _emit_segment(self, memory: Memory, segment: list[Step], image: Index, ranges: dict[Step, Range]) -> None:
        shared = segment is self.segments[-1] and self.work.window[1] > 1
        segment[0].begin(Band(memory, image, ranges[segment[0]], []))
        for chunk in segment[0].chunks(memory, self.work.bounds(memory.b, 1) if shared else None):
            for step in segment[1:]:
                assert step.ring
                step.ring.first_channel = chunk[0] if step.ring.channels < step.ring.type.shape[-1] else Index()
                step.expect(memory, chunk)
            for step in segment:
                memory.b.comment(", ".join(x.component.kind for x in step.stage.tensors if x.component))
                band = Band(memory, image, ranges[step], self._sinks(memory, step))
                if step is self._lookahead.carrier and self.rows_per_pass < self.height:
                    tiles = self._fresh_rows(step) * ceil_div(step.width, step.pixels) * step.blocks
                    band.before_tile = partial(self._lookahead.advance, tiles)
                step.emit(band, chunk)

    def _sinks(self, memory: Memory, step: Step) -> Sinks:
        sinks: Sinks = [(x, Stored(memory, x)) for x in step.stage.tensors if x in self.unit.stored]
        for reader in self.steps[self.steps.index(step) + 1 :][:1]:
            assert reader.feed and reader.ring
            sinks.append((reader.feed, reader.ring))
        return sinks
