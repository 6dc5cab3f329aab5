"""The CPU scheduler: rows and threads."""

from dataclasses import dataclass, replace

from dynfuse.codegen.cpu.amx import tiles_held
from dynfuse.codegen.cpu.chain import Chain
from dynfuse.codegen.cpu.enlarging import Enlargement
from dynfuse.codegen.cpu.flat import Flat
from dynfuse.codegen.cpu.frame import Frame
from dynfuse.codegen.cpu.steps import Step
from dynfuse.codegen.cpu.streaming import Stream
from dynfuse.codegen.cpu.work import THREAD_WEIGHTS
from dynfuse.codegen.drafts import Tiling, draft
from dynfuse.codegen.isa.relaxed import relaxed
from dynfuse.codegen.layout import Layout
from dynfuse.codegen.memory import Memory
from dynfuse.ir.components.base import Family
from dynfuse.ir.machine import Cpu
from dynfuse.ir.options import Options
from dynfuse.ir.types import is_float
from dynfuse.ir.units import Declined, Draft, Unit

LAUNCH_CYCLES = 5000  # for threads to meet between kernels, and to fetch what the others wrote


@dataclass
class CpuScheduler:
    cpu: Cpu
    layout: Layout
    options: Options

    def _plan(self, unit: Unit) -> Stream | Flat | Enlargement | Declined:
        plan = self._along_channels(unit)
        if not Enlargement.suits(unit, self.layout):
            return plan
        along_rows = Enlargement(unit, self.layout)
        return along_rows if isinstance(plan, Declined) or along_rows.cost < plan.cost else plan

    def _along_channels(self, unit: Unit) -> Stream | Flat | Declined:
        heavy = unit.stages[0].heavy
        if heavy is None or heavy.family == Family.REDUCTION:
            if len(unit.stages) == 1:
                return Flat(unit, self.layout)
            if heavy and not unit.stages[0].slides:
                return Declined("it reduces an axis other than the channels, so it makes no rows")
        plan = self._stream(unit, frame := Frame.of(unit))
        if isinstance(plan, Stream) and frame.width and frame.images * plan.height < max(THREAD_WEIGHTS):
            # Rows of one tile each give more threads something to do.
            narrow = self._stream(unit, replace(frame, width=max(plan.steps, key=lambda x: x.cycles_per_row).pixels))
            return narrow if isinstance(narrow, Stream) and narrow.cost < plan.cost else plan
        return plan

    def _stream(self, unit: Unit, frame: Frame) -> Stream | Declined:
        steps = Chain(unit, self.layout, self.cpu, self.options, frame).steps()
        return steps if isinstance(steps, Declined) else Stream(unit, steps, self.layout, self.cpu)

    def cost(self, unit: Unit) -> float | Declined:
        if unit.shortcuts:
            return Declined("a shortcut reads rows that have left their ring")
        plan = self._plan(unit)
        return plan if isinstance(plan, Declined) else plan.cost + LAUNCH_CYCLES * sum(THREAD_WEIGHTS.values())

    def write(self, unit: Unit) -> Draft:
        plan = self._plan(unit)
        assert not isinstance(plan, Declined)
        is_relaxed = self.options.precision == "bf16" or any(step.wishes.relaxed for step in plan.steps)
        memory = Memory(replace(self.layout, isa=relaxed(self.layout.isa)) if is_relaxed else self.layout, unit.stored)
        with tiles_held(memory, plan.steps):
            plan.emit(memory)
        tilings = {step.stage: Tiling(step.describe(), step.atom, step.pixels, step.vectors) for step in plan.steps}
        notes = [note for step in plan.steps for note in self._notes(step)]
        written = draft(unit, memory, tilings, plan.summary(), notes)
        kernel = replace(
            written.kernel,
            report=replace(written.kernel.report, cycles=tuple(plan.work.busiest(plan.part_cycles).items())),
            scratch_bytes=plan.scratch_bytes,
            window=plan.work.window,
            minimum_workload=plan.work.minimum,
            split_first=plan.work.split_first,
        )
        return replace(written, kernel=kernel)

    def _notes(self, step: Step) -> list[str]:
        notes = [f"export_{side}_to_cl_image is ignored on a CPU" for side, wanted in step.wishes.images if wanted]
        if step.wishes.relaxed:
            notes.append("fast_relaxed_math: any exponential is the shorter one")
        if (asked := step.wishes.channels) and asked % step.lanes:
            notes.append(f"n0={asked} is rounded up to whole vectors of {step.lanes}")
        if step.wishes.fma is not None and not is_float(step.heavy.dtype):
            notes.append(f"is_fma_available={step.wishes.fma} is ignored, as integer sums are exact")
        return notes + step.wishes.notes(step.atom)
