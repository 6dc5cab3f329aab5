"""What a routine costs, for many ways of tiling it at once: each number here is an array with a row for each way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from dynfuse.codegen.gpu.buffers import BANK_BYTES
from dynfuse.codegen.gpu.chain import Routine
from dynfuse.codegen.gpu.hardware import Hardware, Numbers
from dynfuse.codegen.gpu.phase import Item, Phase, up
from dynfuse.ir.machine import Gpu
from dynfuse.ir.types import item_size

UNEVEN_PENALTY = 1.05  # for a second copy of a phase's code, which takes cache and time to compile
ROUNDS_PENALTY = 1.2  # for a lone stencil: on an H100, many short work-groups keep memory that much busier
MOST_GROUPS_ON_A_UNIT = 32
PARTS = 4  # of a unit, which each run whole warps


class Tiling(NamedTuple):
    """A work-group's share. It makes `trips` chunks of channels, or with a tail, `block` channels from all chunks."""

    images: Numbers
    rows: Numbers
    columns: Numbers
    chunk: Numbers
    trips: Numbers
    block: Numbers
    threads: Numbers
    registers: Numbers = 0  # the most that a thread may use, or 0 for what the model expects it to need

    @property
    def size(self) -> tuple[Numbers, ...]:
        return self[:3]


class Load(NamedTuple):
    """What one phase of one work-group takes."""

    busy: Numbers  # cycles of the compute unit, if it had plenty else to do
    latency: Numbers  # cycles, if it had nothing else
    registers: Numbers
    kept: Numbers  # registers that it holds through the other phases too
    local_bytes: Numbers
    threads: Numbers  # that it has work for
    is_possible: Numbers
    code: Numbers  # instructions, which are slow the first time


@dataclass
class Costs:
    routine: Routine
    tiling: Tiling
    gpu: Gpu
    hardware: Hardware
    traffic: int  # bytes of the tensors that the unit reads and writes

    def _overlapped(self, *times: Numbers) -> Numbers:
        return sum(time**self.hardware.overlap for time in times) ** (1 / self.hardware.overlap)

    @cached_property
    def sizes(self) -> list[tuple[Numbers, ...]]:
        """Of the area that each phase computes. Where one work-group spans an axis, its padding is left out."""
        phases, sizes = self.routine.phases, [self.tiling.size]
        spans = [size >= extent for size, extent in zip(sizes[0], phases[-1].extent, strict=True)]
        for producer, reader in zip(phases[-2::-1], phases[:0:-1], strict=True):
            fed = zip(reader.fed_size(sizes[0]), spans, producer.extent, strict=True)
            sizes.insert(0, tuple(np.where(is_whole, np.minimum(size, extent), size) for size, is_whole, extent in fed))
        return sizes

    def _is_tail(self, number: int) -> bool:
        return self.routine.has_tail and number == len(self.routine.phases) - 1

    def width(self, number: int) -> Numbers:
        if number < self.routine.first_chunked:
            return self.routine.phases[number].channels
        return self.tiling.block if self._is_tail(number) else self.tiling.chunk

    def span(self, number: int) -> Numbers:
        return self.tiling.chunk if self._is_tail(number) else self.routine.phases[number].depth

    @cached_property
    def groups(self) -> Numbers:
        last, tiling = self.routine.phases[-1], self.tiling
        blocks = up(last.channels, tiling.block if self.routine.has_tail else tiling.chunk * tiling.trips)
        return math.prod(up(extent, size) for extent, size in zip(last.extent, tiling.size, strict=True)) * blocks

    def _pixel_bytes(self, number: int) -> Numbers:
        """In the buffer that this phase reads."""
        return up(self.width(number - 1) * self.routine.phases[number].operand.size, 8) * 8

    @cached_property
    def buffer_bytes(self) -> Numbers:
        """At most, since each plane may be padded."""
        total = 0 * self.tiling.threads
        for number, phase in enumerate(self.routine.phases[1:], 1):
            if phase.reads_totals:  # whose size follows from the producer's item
                continue
            pixels, each = math.prod(phase.fed_size(self.sizes[number])), self._pixel_bytes(number)
            total = total + pixels * each + up(each, min(32, phase.plane_bytes)) * (BANK_BYTES + 64)
        return total

    def _ending(self, number: int, item: Item) -> tuple[Numbers, Numbers]:
        """The instructions and lines of an item's maps and stores."""
        phase, reader = self.routine.phases[number], self.routine.phases[number + 1 : number + 2]
        pixels, constants = item.rows * item.columns, phase.finishing.constants * item.channels
        vectors = pixels * item.channels / item.lanes
        tensors = bool(phase.written) + len(phase.image_operands) * bool(phase.stage.heavy)
        each = tensors * phase.global_lines(item, self.width(number), phase.written or phase.operand.size)
        handed = (
            item.lanes / pixels if phase.block else sum(np.maximum(1, item.lanes * x.operand.size / 4) for x in reader)
        )
        each = each * self.hardware.global_line + handed
        instructions = pixels * item.channels * (phase.finishing.instructions + 0.5) + vectors + pixels + constants / 2
        return instructions, vectors * each + constants

    def _is_possible(self, number: int, item: Item, rounds: Numbers, is_even: Numbers) -> Numbers:
        """Sums that outlive a barrier need one round of items that are all alike."""
        phase, width, is_split = self.routine.phases[number], self.width(number), item.split > 1
        can_start = (width >= phase.channels) | phase.can_start_at(item, width)
        can_stay, all_alike = (rounds == 1) & is_even, phase.channels % width == 0
        if self._is_tail(number):
            takes_chunks = (self.tiling.trips == 1) | phase.takes_parts_of(self.tiling.chunk)
            return can_start & can_stay & all_alike & ~is_split & takes_chunks
        return can_start & (~is_split | (can_stay & (all_alike | (not self.routine.is_portable))))

    def _own_local_bytes(self, number: int, item: Item) -> Numbers:
        """For split sums, which a partial chunk has again, for reads past its buffer's end, and for its totals."""
        phase = self.routine.phases[number]
        partials = self.tiling.threads * item.rows * item.columns * (item.channels + 2) * 4 + 64
        slack = phase.slack(item, self.sizes[number]) * self._pixel_bytes(number) if number else 0
        totals = math.prod(phase.item_counts(item, self.sizes[number], self.width(number))) * item.channels * 4 + 64
        return (
            (item.split > 1) * partials * (1 + (phase.channels % self.width(number) > 0))
            + slack
            + bool(phase.block) * totals
        )

    def load(self, number: int, item: Item) -> Load:
        phase, tiling, hw, is_tail = self.routine.phases[number], self.tiling, self.hardware, self._is_tail(number)
        width, calls = self.width(number), tiling.trips if number >= self.routine.first_chunked else 1
        work, (ending, ending_lines) = phase.work(item, width, self.span(number)), self._ending(number, item)
        workers = math.prod(phase.item_counts(item, self.sizes[number], width)) * phase.together * item.split
        sums, is_split, rounds = item.rows * item.columns * item.channels, item.split > 1, up(workers, tiling.threads)
        ends = (1 if is_tail else calls) / item.split

        # Where the rounds are unrolled, the compiler works out the addresses once, before the loop over chunks.
        is_hoisted = (rounds <= phase.unrolled_rounds) & (calls > 1)
        placing = (hw.item_instructions + hw.place_instructions * work.places) * np.where(is_hoisted, 1, calls)
        instructions = calls * (work.instructions + is_split * (sums + hw.item_instructions)) + ends * ending + placing
        lines = work.lines * (1 if phase.reads_local else hw.global_line) + is_split * 2 * sums
        lines = lines + work.repeats * hw.repeat
        busy = up(workers, hw.warp) * self._overlapped(
            instructions * hw.issue,
            (calls * lines + ends * ending_lines) * hw.line,
            calls * work.products * hw.matrix,
            ends * sums * phase.finishing.special_functions * hw.special,
        )

        serial = instructions + is_split * calls * (ending + item.split * sums * 1.3)
        waits = calls * work.waits + (1 if is_tail else calls) * bool(phase.image_operands)
        each = serial * hw.instruction_latency + waits * hw.load_latency + calls * work.products * hw.matrix_latency
        latency = rounds * each + calls * (phase.reads_local + is_split) * hw.barrier

        is_even = phase.is_even(item, width) & phase.is_even(item, phase.channels % width)
        penalty, step = (
            np.where(is_even & (phase.channels % width == 0), 1, UNEVEN_PENALTY),
            max(hw.warp, phase.together),
        )
        if len(self.routine.phases) == 1 and phase.stage.is_channelwise:
            penalty = penalty * np.where(rounds > 1, ROUNDS_PENALTY, 1)
        return Load(
            busy=busy * penalty,
            latency=latency * penalty,
            registers=work.registers - is_tail * sums,
            kept=sums if is_tail else is_hoisted * rounds * work.places * hw.place_registers,
            local_bytes=self._own_local_bytes(number, item),
            threads=up(up(workers, rounds), step) * step,
            is_possible=self._is_possible(number, item, rounds, is_even),
            code=(work.instructions / np.maximum(1, work.waits) + ending) * np.minimum(rounds, phase.unrolled_rounds),
        )

    def _wanted(self, registers: Numbers) -> Numbers:
        return registers * self.hardware.register_factor + self.hardware.spare_registers

    def _allowed(self, resident: Numbers, threads: Numbers) -> Numbers:
        """Registers for each thread."""
        hw = self.hardware
        share = hw.registers / (up(resident * threads, PARTS * hw.warp) * PARTS * hw.warp)
        return np.where(
            self.tiling.registers > 0,
            self.tiling.registers,
            np.minimum(np.floor(share / 8) * 8, hw.registers_per_thread),
        )

    def resident(self, registers: Numbers, local_bytes: Numbers, threads: Numbers) -> Numbers:
        """How many work-groups share a compute unit."""
        hw = self.hardware
        wanted = np.minimum(self._wanted(registers), hw.registers_per_thread)
        registers = np.where(self.tiling.registers > 0, np.minimum(self.tiling.registers, 1.3 * wanted), wanted)
        limits = hw.registers / (registers * threads), hw.local_bytes / (local_bytes + 1024), hw.threads / threads
        fitting = np.floor(np.minimum(np.minimum(limits[0], limits[1]), np.minimum(limits[2], MOST_GROUPS_ON_A_UNIT)))
        return np.maximum(1, np.minimum(fitting, up(self.groups, self.gpu.compute_units)))

    def turn(self, load: Load, resident: Numbers, registers: Numbers, threads: Numbers) -> Numbers:
        """A phase's cycles, for each work-group of those that take turns on a unit."""
        spilling = np.maximum(1, self._wanted(registers) / self._allowed(resident, threads)) ** self.hardware.spilling
        warps = resident * threads / self.hardware.warp
        uneven = (up(warps, PARTS) * PARTS / warps) ** self.hardware.uneven_parts
        alone = np.where(resident > 1, 1, self.hardware.alone)
        return spilling * alone * self._overlapped(uneven * load.busy, load.latency / resident)

    def best_items(self) -> list[Item]:
        """The last phase chooses first, since the others have to make room for a tail's sums."""
        items: list[Item] = []
        local_bytes, kept = self.buffer_bytes, 0
        for number, phase in reversed(list(enumerate(self.routine.phases))):
            load = self.load(number, phase.options)
            registers = load.registers + load.kept + kept
            resident = self.resident(registers, local_bytes + load.local_bytes, self.tiling.threads)
            is_possible = load.is_possible & (local_bytes + load.local_bytes <= self.gpu.local_bytes)
            times = np.where(is_possible, self.turn(load, resident, registers, self.tiling.threads), np.inf)
            best = np.argmin(times, axis=1, keepdims=True)
            items.insert(0, Item(*(field[best] for field in phase.options)))
            more = [np.take_along_axis(np.broadcast_to(x, times.shape), best, 1) for x in (load.local_bytes, load.kept)]
            local_bytes, kept = local_bytes + more[0], kept + more[1]
        return items

    def _fetched_bytes(self, number: int, phase: Phase) -> Numbers:
        """What a work-group brings into its unit's cache for this phase."""
        channels = self.width(number) * (self.tiling.trips if phase in self.routine.chunked else 1)
        pixels, weights = math.prod(self.sizes[number]), phase.heavy.inputs[1].type.size if phase.atom else 0
        sector = self.hardware.sector
        fetched = (
            pixels * len(phase.image_operands) * (channels * phase.operand.size + sector * (channels < phase.channels))
        )
        fetched = fetched + pixels * bool(phase.written) * (
            channels * phase.written + sector * (channels < phase.channels)
        )
        if phase.atom:
            whole = weights * item_size(phase.atom.w)  # small weights stay there from one work-group to the next
            shared = np.minimum(1, 1 / up(self.groups, self.gpu.compute_units) + whole / self.hardware.local_bytes)
            fetched = fetched + whole * channels / phase.channels * shared
        if phase.feed and not phase.reads_local:
            depth = channels if phase.stage.is_channelwise else phase.feed.type.shape[-1]
            pixel = depth * phase.operand.size + sector * (depth < phase.feed.type.shape[-1])
            area = phase.fed_size(self.sizes[number])
            fetched = fetched + math.prod(area) * pixel * (
                1 + (phase.slides is not None and not phase.frame.has_windows and phase.slides[0].size > 1)
            )
        return fetched

    def total(self, items: Sequence[Item]) -> tuple[Numbers, Tiling, Numbers]:
        """The kernel's cycles, the tiling with just the threads and registers that it needs, and whether it can be a
        leg of a relay. That has room for one work-group on each unit, and a word of local memory is its own.
        """
        hw, loads = self.hardware, [self.load(number, item) for number, item in enumerate(items)]
        registers = reduce(np.maximum, (load.registers for load in loads)) + sum(load.kept for load in loads)
        threads = np.minimum(np.maximum.reduce([load.threads for load in loads]), self.tiling.threads)
        local_bytes = self.buffer_bytes + sum(load.local_bytes for load in loads)
        resident, each_unit = self.resident(registers, local_bytes, threads), up(self.groups, self.gpu.compute_units)
        last_wave = hw.last_wave * (up(each_unit, resident) * resident - each_unit)
        turns = sum(self.turn(load, resident, registers, threads) for load in loads) + hw.group_start / resident
        fetched = sum(self._fetched_bytes(number, phase) for number, phase in enumerate(self.routine.phases))
        from_memory = max(0, self.traffic - hw.cache_bytes / 2) / (hw.memory_rate * self.gpu.compute_units)
        fetching = self._overlapped(
            self.groups * fetched / self.gpu.compute_units / hw.cache_rate, each_unit * fetched / hw.unit_rate
        )
        cycles = self._overlapped((each_unit + last_wave) * turns, fetching, from_memory)
        cycles = cycles + hw.dispatch * self.groups / self.gpu.compute_units
        is_possible = np.logical_and.reduce([local_bytes <= self.gpu.local_bytes, *(x.is_possible for x in loads)])
        fitted = self.tiling._replace(threads=threads, registers=self._allowed(resident, threads))
        code = sum(load.code for load in loads)
        is_small = (self._wanted(registers) <= hw.leg_registers) & (local_bytes + 64 < self.gpu.local_bytes)
        is_leg = is_small & (each_unit == 1)
        return np.where(is_possible, cycles + hw.start + code * hw.code, np.inf), fitted, is_leg
