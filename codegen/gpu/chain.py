"""Turns a unit's stages into phases, and lists the ways in which a work-group can run them."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dynfuse.codegen.bodies.depthwise import WIDEST_UNROLLED
from dynfuse.codegen.bodies.mma import piece_words
from dynfuse.codegen.bodies.weighted import has_packed_weights, is_batched
from dynfuse.codegen.copies import copy_stage, is_spread, spread_input
from dynfuse.codegen.gpu import configuration
from dynfuse.codegen.gpu.configuration import TEXEL
from dynfuse.codegen.gpu.contractions import ContractionPhase, MatrixPhase
from dynfuse.codegen.gpu.frame import Frame
from dynfuse.codegen.gpu.hardware import hardware
from dynfuse.codegen.gpu.phase import Phase
from dynfuse.codegen.gpu.stencils import DepthwisePhase, MapPhase, PoolPhase, ResizePhase, TotalsPhase
from dynfuse.codegen.isa.opencl import OpenCL
from dynfuse.codegen.isa.ptx import UNSIGNED_ATOMS
from dynfuse.codegen.isa.table import Atom
from dynfuse.codegen.layout import Layout
from dynfuse.codegen.steering import Wishes, wishes
from dynfuse.ir.components.base import Family
from dynfuse.ir.components.contractions import Gemm
from dynfuse.ir.components.stencils import DepthwiseConv2d
from dynfuse.ir.dag import Tensor
from dynfuse.ir.errors import require
from dynfuse.ir.machine import Gpu
from dynfuse.ir.options import Options
from dynfuse.ir.types import BYTES, integer_range, is_float
from dynfuse.ir.units import Declined, Stage, Unit, needs_scalars

HALF_RANGE = 2**-14, 65504  # at full precision
TOTALLED_PIXELS = range(16, 257)  # of a block: a smaller one would leave items small


class Routine(NamedTuple):
    """The phases before `first_chunked` make all their channels at once. The others take a chunk at a time, except
    for a tail: a last contraction, which adds each chunk to sums that stay in registers.
    """

    phases: tuple[Phase, ...]
    first_chunked: int
    has_tail: bool
    is_portable: bool  # so it may meet PoCL, which miscompiles a barrier in a branch, or in a loop that ends in none

    @property
    def chunked(self) -> tuple[Phase, ...]:
        return self.phases[self.first_chunked : len(self.phases) - self.has_tail]


@dataclass
class Chain:
    unit: Unit
    layout: Layout
    options: Options
    gpu: Gpu

    @property
    def isa(self) -> OpenCL:
        assert isinstance(self.layout.isa, OpenCL)
        return self.layout.isa

    def routines(self) -> list[Routine] | Declined:
        stages = self.unit.stages
        if refusal := next(filter(None, (self._obstacle(*pair) for pair in pairwise(stages))), None):
            return Declined(refusal)
        batched = [stage.shape for stage in stages if stage.heavy and is_batched(stage.heavy)]
        frame = Frame(_has_windows(stages), int(np.prod(batched[0][:-2])) if batched else 1)
        if frame.has_windows and batched:
            return Declined("a GEMM with a matrix for each row has no window")
        chains = [[self._phase(stage, frame, reads_local=number > 0) for number, stage in enumerate(stages)]]
        if self._can_map_in_loads(*chains[0][:2]):
            phases = [self._phase(stage, frame, reads_local=number > 0) for number, stage in enumerate(stages[1:])]
            phases[0].inner = chains[0][0]
            chains.insert(0, phases)
            if _has_operand_for_each_image(stages[0]) and frame == Frame(False):  # which is then loaded once
                phases = [self._phase(x, Frame(False, stages[0].shape[0]), x in stages[2:]) for x in stages]
                phases[1].inner = phases[0]
                chains.append(phases[1:])
        elif self._can_stage(head := chains[0][0]):
            copy, frame = (
                copy_stage(head.heavy),
                replace(frame, has_windows=frame.has_windows or head.stage.has_window),
            )
            phases = [self._phase(stage, frame, reads_local=stage is not copy) for stage in (copy, *stages)]
            phases[1].feed = copy.maps[0]
            chains.append(phases)
        routines = [routine for phases in chains for routine in _routines(_with_totals(phases), self.isa.is_portable)]
        whole = [x for x in routines if all(self._keeps(x, *shortcut) for shortcut in self.unit.shortcuts)]
        return whole or Declined("a shortcut's tensor does not stay in local memory, whole and as it would be stored")

    def _keeps(self, routine: Routine, tensor: Tensor, reader: Stage) -> bool:
        """Whether the reader's maps can take the tensor from the buffer that hands it on."""
        if reader.is_channelwise or reader.tensors[0].groups > 1 or tensor in reader.tensors[0].inputs[1:]:
            return False
        return any(
            fed.feed is tensor and (tensor.dtype in BYTES or fed.operand == self.layout.encoding(tensor))
            for fed in routine.phases[1 : routine.first_chunked + 1]
        )

    def _obstacle(self, producer: Stage, reader: Stage) -> str | None:
        assert reader.heavy and reader.feed and reader.slides
        if Family.REDUCTION in (producer.tensors[0].family, reader.heavy.family):
            return "a reduction shares its rows among threads in a way of its own"
        if needs_scalars((*producer.tensors, *reader.tensors)):
            return "int64 arithmetic has no vectors, and would slow the other stage"
        if is_spread(reader.heavy):
            return "a depth multiplier reads each channel into several lanes"
        if _repeats_feed(reader):
            return "the next stage reads each of its rows again for each matrix of a batch"
        if _reads_only_padding(reader):
            return "some of the next stage's windows hold only padding"
        before, after = (wishes(stage.tensors[0], self.options, TEXEL) for stage in (producer, reader))
        if dict(before.images).get("output") or dict(after.images).get("input"):
            return "the tensor between them is to be an image"
        return "only one of them has fast_relaxed_math" if before.relaxed != after.relaxed and producer.heavy else None

    def _can_map_in_loads(self, head: Phase, reader: Phase | None = None) -> bool:
        """Whether the first maps may skip local memory, at the price of being computed by each warp that reads them."""
        is_cheap = isinstance(head, MapPhase) and isinstance(reader, MatrixPhase) and not head.written
        return bool(is_cheap and reader and not reader.stage.has_window and head.channels % reader.least_channels == 0)

    def _can_stage(self, head: Phase) -> bool:
        """Whether a copy into local memory is worth weighing."""
        if not (hardware(self.gpu).searches_tiles and head.atom and head.slides) or needs_scalars(head.stage.tensors):
            return False
        is_plain = not (dict(head.wishes.images).get("input") or _repeats_feed(head.stage))
        return is_plain and not _reads_only_padding(head.stage)

    def _phase(self, stage: Stage, frame: Frame, reads_local: bool) -> Phase:
        phase = self._bare_phase(stage, frame, reads_local)
        phase.shortcuts = tuple(x for x, reader in self.unit.shortcuts if reader is stage)
        return phase

    def _bare_phase(self, stage: Stage, frame: Frame, reads_local: bool) -> Phase:
        heavy, written = stage.heavy, sum(self.layout.encoding(x).size for x in stage.tensors if x in self.unit.stored)
        if heavy is None:
            return MapPhase(stage, frame, self.layout, None, False, written)
        common = stage, frame, self.layout, spread_input(heavy), reads_local, written
        if heavy.family != Family.CONTRACTION and not isinstance(heavy.component, DepthwiseConv2d):
            return PoolPhase(*common) if stage.slides else ResizePhase(*common)
        stated = wishes(heavy, self.options, TEXEL)
        wished, dtype = self._completed(heavy, stated), heavy.inputs[0].dtype
        rounded = self._rounded_dtype(heavy, stated)
        are_halves = rounded == "float16" or all(self.layout.encoding(x).dtype == "float16" for x in heavy.inputs[:2])
        plain = self.isa.multiply_atom(dtype, stated.fma, in_half=stated.relaxed and are_halves)
        dot = self._with_best_sign(self.layout.isa.byte_atom, heavy, reads_local)
        if stage.is_channelwise:
            return DepthwisePhase(*common, wished, dot if self._is_dotted(stage, wished) else plain)
        atom = self._with_best_sign(self._matrix_atom(heavy, stated, rounded), heavy, reads_local)
        if atom and (phase := MatrixPhase(*common, stated, atom)).items():
            return phase
        if rounded == "float16" or heavy.inputs[1].dtype == "float16":
            plain = replace(plain, w="float16")
        depth, groups = heavy.depth, heavy.groups
        has_dot = dtype in BYTES and has_packed_weights(heavy) and (depth % 4 == 0 or (depth < 4 and groups == 1))
        return ContractionPhase(*common, wished, dot if has_dot else plain)

    def _with_best_sign(self, atom: Atom | None, heavy: Tensor, reads_local: bool) -> Atom | None:
        """A ReLU's results narrow to unsigned bytes most cheaply, and local memory may keep them so."""
        x, unsigned = heavy.inputs[0], atom and UNSIGNED_ATOMS.get(atom.op)
        if not (unsigned and reads_local and x.dtype in BYTES and self.layout.isa.row(unsigned.op, "int32", 4)):
            return atom
        return unsigned if x.type.zero_point == integer_range(x.dtype)[0] else atom

    def _is_dotted(self, stage: Stage, wished: Wishes) -> bool:
        """Whether a depthwise convolution can use the dot product."""
        heavy, slides = stage.heavy, stage.slides
        assert heavy and slides
        is_able = (
            heavy.inputs[0].dtype in BYTES and has_packed_weights(heavy) and self.layout.isa.row("pick_bytes", "", 1)
        )
        fits = heavy.type.shape[-1] % 4 == 0 and wished.channels in (None, 4) and not is_spread(heavy)
        return bool(is_able and fits and slides[1].dilation == 1 and 1 < slides[1].size <= WIDEST_UNROLLED)

    def _completed(self, heavy: Tensor, stated: Wishes) -> Wishes:
        """With the configuration table's choices where nothing was stated."""
        x, weights = heavy.inputs[:2]
        for side, tensor in (("input", x), ("weights", weights), ("output", heavy)):
            problem = dict(stated.images).get(side) and configuration.image_obstacle(self.gpu, tensor.type)
            require(not problem, f"{heavy.name!r} cannot have export_{side}_to_cl_image: {problem}")
        storage = self.layout.float_storage if x.dtype == "float32" else ""
        table = configuration.defaults(self.gpu, heavy, storage, is_fused=len(self.unit.stages) > 1)
        is_fixed = not hardware(self.gpu).searches_tiles and len(self.unit.stages) == 1
        images = {"weights": bool(table.export_weights_to_cl_image) and has_packed_weights(heavy)} | dict(stated.images)
        channels = stated.channels or (TEXEL if images.get("output") else table.n0 if is_fixed else None)
        if images.get("output"):
            is_whole = not (channels or 0) % TEXEL and not heavy.type.shape[-1] // heavy.groups % TEXEL
            require(is_whole, f"{heavy.name!r}: an output image needs n0 and each group to be a multiple of {TEXEL}")
        return replace(
            stated,
            pixels=stated.pixels or (table.m0 if is_fixed else None),
            channels=channels,
            depth=stated.depth or getattr(table, "k0", None),
            wide_loads=not hardware(self.gpu).searches_tiles,
            images=tuple(images.items()),
        )

    def _rounded_dtype(self, heavy: Tensor, stated: Wishes) -> str | None:
        """The 16-bit type that both operands may be rounded to."""
        x, weights = heavy.inputs[:2]
        if not is_float(x.dtype) or not has_packed_weights(heavy):
            return None
        storage = self.layout.float_storage
        if storage == "float16" or x.dtype == weights.dtype == "float16":
            assert weights.value is not None
            largest = max(float(weights.value.max()), -float(weights.value.min()))
            return "float16" if weights.dtype == "float16" or HALF_RANGE[0] <= largest <= HALF_RANGE[1] else None
        return "bfloat16" if storage == "bfloat16" or stated.fast_mode else None

    def _matrix_atom(self, heavy: Tensor, stated: Wishes, rounded: str | None) -> Atom | None:
        is_bytes = heavy.inputs[0].dtype in BYTES and has_packed_weights(heavy)
        atom = self.isa.matrix_atoms.get("int8" if is_bytes else rounded or "")
        if not atom or stated.depth or any(flag for _, flag in stated.images) or heavy.groups > 1:
            return None
        return atom if piece_words(heavy.depth, heavy.depth, 1, atom) else None


def _reads_only_padding(stage: Stage) -> bool:
    """In some of its windows."""
    return any(max(slide.before, slide.overhang) >= slide.span() for slide in stage.slides or ())


def _repeats_feed(stage: Stage) -> bool:
    return bool(
        stage.feed and isinstance(stage.tensors[0].component, Gemm) and stage.feed.type.shape[:-1] != stage.shape[:-1]
    )


def _has_windows(stages: tuple[Stage, ...]) -> bool:
    """A first contraction reads global memory, wherever its pixels lie."""
    return stages[0].is_channelwise or any(stage.has_window for stage in stages[1:])


def _has_operand_for_each_image(stage: Stage) -> bool:
    own = stage.shape[0], 1, 1, stage.shape[-1]
    return (
        len(stage.shape) == 4 and own[0] > 1 and own != stage.shape and any(x.type.shape == own for x in stage.operands)
    )


def _with_totals(phases: list[Phase]) -> tuple[Phase, ...]:
    for number, (producer, pool) in enumerate(pairwise(phases), 1):
        block = tuple(slide.size for slide in pool.slides or () if slide.is_partition and slide.dilation == 1)
        is_fit = len(block) == 2 and math.prod(block) in TOTALLED_PIXELS
        if is_fit and isinstance(producer, DepthwisePhase) and isinstance(pool, PoolPhase):
            producer.block = block
            phases[number] = TotalsPhase(pool.stage, pool.frame, pool.layout, pool.feed, True, pool.written)
    return tuple(phases)


def _routines(phases: tuple[Phase, ...], is_portable: bool) -> list[Routine]:
    heads = [number for number, phase in enumerate(phases) if number == 0 or not phase.stage.is_channelwise]
    routines = [Routine(phases, heads[-1], False, is_portable)]
    if len(phases) > 1 and heads[-1] == len(phases) - 1 and phases[-1].groups == 1:
        routines.append(Routine(phases, heads[-2], True, is_portable))
    return routines
