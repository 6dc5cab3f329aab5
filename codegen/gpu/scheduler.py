"""The GPU scheduler: tiles and work-groups."""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from dynfuse.codegen.drafts import Tiling, bytes_of_tensors, draft
from dynfuse.codegen.gpu.chain import Chain, Routine
from dynfuse.codegen.gpu.configuration import TEXEL
from dynfuse.codegen.gpu.flat import Flat
from dynfuse.codegen.gpu.group import Group
from dynfuse.codegen.gpu.hardware import Hardware
from dynfuse.codegen.gpu.memory import DeviceMemory
from dynfuse.codegen.gpu.planning import Plan, plans
from dynfuse.codegen.gpu.relays import as_leg, register_limit, relayed
from dynfuse.codegen.isa.opencl import OpenCL
from dynfuse.codegen.layout import Layout
from dynfuse.ir.components.base import Family
from dynfuse.ir.machine import Gpu
from dynfuse.ir.options import Options
from dynfuse.ir.program import Kernel
from dynfuse.ir.types import ceil_div, is_float
from dynfuse.ir.units import Declined, Draft, Stage, Unit


@dataclass
class GpuScheduler:
    gpu: Gpu
    layout: Layout
    options: Options
    hardware: Hardware
    _plans: dict[tuple[Stage, ...], Plan | Flat | Declined] = field(default_factory=dict)
    _alike: dict[Hashable, tuple[Plan, int] | None] = field(default_factory=dict)

    def _layout(self, unit: Unit) -> Layout:
        """Floats that are kept in 16 bits need no division to the last of 24."""
        tensors = [x for stage in unit.stages for tensor in stage.tensors for x in (tensor, *tensor.inputs)]
        if self.options.precision is None or not all(is_float(x.dtype) for x in tensors):
            return self.layout
        assert isinstance(self.layout.isa, OpenCL)
        return replace(self.layout, isa=self.layout.isa.approximate)

    def routines(self, unit: Unit) -> list[Routine] | Declined:
        return Chain(unit, self._layout(unit), self.options, self.gpu).routines()

    def traffic(self, unit: Unit) -> int:
        return sum(bytes_of_tensors(unit, self.layout))

    def _new_plan(self, unit: Unit) -> Plan | Flat | Declined:
        heavy = unit.stages[0].heavy
        if len(unit.stages) == 1 and (heavy is None or heavy.family == Family.REDUCTION):
            return Flat(unit, self._layout(unit), self.gpu, self.hardware)
        routines = self.routines(unit)
        if isinstance(routines, Declined):
            return routines
        traffic = self.traffic(unit)
        key = traffic, *((len(x.phases), *x[1:]) for x in routines), *(phase.signature for phase in routines[-1].phases)
        if key not in self._alike:  # networks repeat their blocks
            found = plans(routines, self.gpu, self.hardware, traffic)
            self._alike[key] = (found[0], routines.index(found[0].routine)) if found else None
        if known := self._alike[key]:
            return known[0]._replace(routine=routines[known[1]])
        return Declined("what its stages hand on does not fit in local memory")

    def plan(self, unit: Unit) -> Plan | Flat | Declined:
        if unit.stages not in self._plans:
            self._plans[unit.stages] = self._new_plan(unit)
        return self._plans[unit.stages]

    def cost(self, unit: Unit) -> float | Declined:
        plan = self.plan(unit)
        return plan if isinstance(plan, Declined) else plan.cycles

    def write(self, unit: Unit) -> Draft:
        plan = self.plan(unit)
        assert not isinstance(plan, Declined)
        return self.written(unit, plan)

    def written(self, unit: Unit, plan: Plan | Flat) -> Draft:
        memory, tilings, notes = DeviceMemory(self._layout(unit), unit.stored, self.gpu), {}, []
        maths: tuple[str, ...] = ()
        limits: tuple[str, ...] = ()
        if isinstance(plan, Flat):
            team, summary = plan.write(memory), plan.summary()
        else:
            group = Group(unit, plan, memory)
            team, is_cold = group.team, self.traffic(unit) > self.hardware.cache_bytes / 16
            with memory.prefetching_weights(team) if is_cold else nullcontext():  # large tensors push the weights out
                group.write()
            summary = group.summary()
            for phase, item in zip(plan.routine.phases, plan.items, strict=True):
                tilings[phase.stage] = Tiling(
                    phase.describe(item), phase.atom, item.columns, ceil_div(item.channels, TEXEL)
                )
                notes += phase.wishes.notes(phase.atom)
                if phase.wishes.relaxed:
                    maths = ("-cl-fast-relaxed-math",)
            if "sm_61" in self.gpu.features:
                limits = (register_limit(plan.tiling.registers),)
        options = maths + limits
        assert team.local_bytes <= self.gpu.local_bytes
        written = draft(unit, memory, tilings, summary, notes, threads=team.threads, options=options)
        kernel = replace(
            written.kernel,
            global_size=team.threads * team.groups,
            local_size=team.threads,
            options=options,
            images=tuple(image for _, image in memory.images.values()),
        )
        leg = as_leg(kernel, memory, team, maths) if plan.is_leg and not kernel.images else None
        return replace(written, kernel=kernel, leg=leg)

    def relayed(self, kernels: Sequence[Kernel], drafts: Sequence[Draft]) -> tuple[Kernel, ...]:
        return relayed(kernels, [draft.leg for draft in drafts], self.hardware)
