"""Turns a unit's stages into steps: each one's atom, its tile, and the ring that feeds it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from dynfuse.codegen.bodies.depthwise import WIDEST_UNROLLED
from dynfuse.codegen.bodies.stencils import padding_of, pooling
from dynfuse.codegen.bodies.weighted import has_packed_weights
from dynfuse.codegen.copies import copy_stage, is_spread
from dynfuse.codegen.cpu.amx import AmxStep, on_quicker_unit, share_tiles
from dynfuse.codegen.cpu.contractions import ContractionStep
from dynfuse.codegen.cpu.dots import DotStep
from dynfuse.codegen.cpu.frame import Frame
from dynfuse.codegen.cpu.rings import LaneRing, PixelRing, PlanarRing, QuadRing, Ring, TotalsRing
from dynfuse.codegen.cpu.stacking import StackedStep
from dynfuse.codegen.cpu.steps import FEWEST_SUMS, LONGEST_PERIOD, MapStep, ReductionStep, StencilStep, Step
from dynfuse.codegen.cpu.winograd import WinogradStep
from dynfuse.codegen.isa.relaxed import HALVES
from dynfuse.codegen.isa.table import Atom, plain_atom
from dynfuse.codegen.layout import Layout
from dynfuse.codegen.steering import Wishes, wishes
from dynfuse.codegen.storage import Encoding, operand_encoding
from dynfuse.ir.components.base import Family
from dynfuse.ir.components.stencils import DepthwiseConv2d, Pool
from dynfuse.ir.dag import Tensor
from dynfuse.ir.machine import Cpu
from dynfuse.ir.options import Options
from dynfuse.ir.types import BYTES, is_float, working_dtype
from dynfuse.ir.units import Declined, Stage, Unit, needs_scalars
from dynfuse.ir.window import Slide

_STEPS: dict[Family, Callable[..., Step]] = {
    Family.CONTRACTION: ContractionStep,
    Family.STENCIL: StencilStep,
    Family.REDUCTION: ReductionStep,
}
_PLAIN = (ContractionStep, StackedStep)


def lanes_for(stage: Stage, layout: Layout) -> int:
    """A reduction to one number reads vectors, whatever is done with that number."""
    heavy = stage.heavy
    folds = heavy and heavy.family == Family.REDUCTION and heavy.type.size < heavy.inputs[0].type.size
    scalar = heavy.inputs[0].dtype == "int64" if heavy and folds else needs_scalars(stage.tensors)
    return 1 if scalar else layout.isa.lanes


@dataclass
class Chain:
    unit: Unit
    layout: Layout
    cpu: Cpu
    options: Options
    frame: Frame

    def steps(self) -> list[Step] | Declined:
        steps = [self._step(stage) for stage in self.unit.stages]
        if refusal := next(filter(None, (self._obstacle(*pair) for pair in pairwise(steps))), None):
            return Declined(refusal)
        head = steps[0]
        if head.feed and not self._reads_memory(head):
            steps.insert(0, self._step(copy_stage(head.heavy)))
            head.feed = steps[0].stage.maps[0]
        for producer, reader in pairwise(steps):
            reader.ring = self._ring(producer, reader)
        for step, ring in zip(steps, [*(reader.ring for reader in steps[1:]), None], strict=True):
            multiple = max(ring.pixel_multiple if ring else 1, 4 if isinstance(step.ring, QuadRing) else 1)
            step.choose_tile(multiple)
            if step.pixels % multiple and step.pixels < step.width:
                return Declined(f"its tile of {step.pixels} pixels does not fill the next stage's words of {multiple}")
        share_tiles(steps)
        return steps

    def _step(self, stage: Stage) -> Step:
        isa, lanes, heavy = self.layout.isa, lanes_for(stage, self.layout), stage.heavy
        if heavy is None:
            return MapStep(stage, self.frame, isa, self.cpu, lanes)
        assert heavy.family
        wished = wishes(heavy, self.options, lanes)
        atom = self._atom(stage, wished)
        kind = WinogradStep if WinogradStep.suits(stage, atom, wished) else _STEPS[heavy.family]
        kind = DotStep if DotStep.suits(stage, atom, wished, lanes) else kind
        step = kind(*(parts := (stage, self.frame, isa, self.cpu, lanes, wished, atom, heavy.inputs[0])))
        step = on_quicker_unit(step, self.layout, self.options)
        return StackedStep(*parts) if StackedStep.suits(step) else step

    def _atom(self, stage: Stage, wished: Wishes) -> Atom | None:
        heavy, isa = stage.heavy, self.layout.isa
        assert heavy
        depthwise = isinstance(heavy.component, DepthwiseConv2d)
        if not (depthwise or heavy.family == Family.CONTRACTION):
            return None
        assert stage.slides
        dtype, columns = heavy.inputs[0].dtype, stage.slides[1]
        rounded = is_float(dtype) and (wished.fast_mode or self.options.precision == "bf16")
        dot = isa.byte_atom if dtype in BYTES else isa.bfloat16_atom if rounded else None
        in_halves = dtype == "float16" or (dtype == "float32" and self.options.float_storage == "float16")
        if in_halves and wished.relaxed and not depthwise and isa.row(HALVES.op, "", isa.lanes):
            dot = HALVES
        if dot and has_packed_weights(heavy):
            groups = heavy.groups
            if depthwise:
                aligned = (wished.pixels or dot.k) * columns.stride % dot.k == 0
                usable = aligned and not dot.planar and columns.size <= WIDEST_UNROLLED
            else:
                usable = groups == 1 or dtype in BYTES or heavy.inputs[1].type.shape[3] % dot.k == 0
            if usable:
                return dot
        has_fma = isa.row("fma", "float32", 1) is not None
        if wished.fma and not has_fma and is_float(dtype):
            return Atom("library_fma", "fmaf", "float32", "float32")
        return plain_atom(working_dtype(dtype), has_fma if wished.fma is None else wished.fma)

    def _obstacle(self, producer: Step, reader: Step) -> str | None:
        assert reader.feed
        if producer.lanes != reader.lanes or producer.lanes != self.layout.isa.lanes or reader.feed.dtype == "int64":
            return "int64 arithmetic has no vectors, and would slow the other stage"
        if reader.stage.is_channelwise:
            if isinstance(producer, ReductionStep):
                return "a reduction makes one pixel at a time, and a stencil's ring takes several"
            if is_spread(reader.heavy):
                return "a depth multiplier reads each channel into several lanes"
            groups = producer.stage.tensors[0].groups
            if groups > 1 and producer.channels // groups % producer.lanes:
                return "its groups do not fill whole vectors"
        elif math.prod(reader.feed.type.shape[:-1]) != math.prod(reader.stage.shape[:-1]) and self.frame.width:
            return "the next stage reads each of its rows again for each matrix of a batch"
        return None

    def _reads_memory(self, step: Step) -> bool:
        """Whether the first step can use its feed where it lies. If not, a copy fills a ring for it."""
        feed, atom, slides = step.feed, step.atom, step.stage.slides
        assert feed
        if slides is None or isinstance(step, ReductionStep):
            return True
        if any(slide.is_padded for slide in slides) or is_spread(step.heavy) or isinstance(step, DotStep):
            return False
        if isinstance(step, AmxStep) and step.in_memory is None:
            return False
        side_by_side, encoding = self.layout.stride(feed, -1) == 1, self.layout.encoding(self.layout.source_of(feed))
        if isinstance(step, StencilStep):
            return not atom or (atom.k == 1 and side_by_side)
        assert atom
        if math.prod(feed.type.shape[:-1]) != math.prod(step.stage.shape[:-1]) and self.frame.width:
            return True
        depth = feed.type.shape[-1] // step.heavy.groups
        return side_by_side and encoding == operand_encoding(atom, feed.dtype) and depth % atom.k == 0

    def _ring(self, producer: Step, reader: Step) -> Ring:
        feed, atom, slides = reader.feed, reader.atom, reader.stage.slides
        assert feed and slides
        if self.frame.width:
            rows, columns = (Slide(size, size) for size in self.frame.extent(feed.type.shape))
        else:
            rows, columns = slides
        encoding = operand_encoding(atom, feed.dtype) if atom else Encoding(working_dtype(feed.dtype))
        k, channels = atom.k if atom else 1, feed.type.shape[-1]
        padding = padding_of(reader.heavy)
        common = (feed.type, self.frame, rows, columns, encoding, k, reader.lanes, padding)
        ring: Ring
        if isinstance(pool := reader.heavy.component, Pool) and self._pools_whole_rows(producer, reader):
            start, combination = pooling(pool, feed.dtype)
            ring = TotalsRing(
                *common[:3], Slide(1, 1), *common[4:-1], start, channels=channels, combination=combination
            )
        elif reader.stage.is_channelwise:
            ring = LaneRing(*common, channels=channels)
        elif (
            isinstance(producer, MapStep)
            and (type(reader) in _PLAIN or (isinstance(reader, AmxStep) and channels <= k))
            and self._comes_in_planes(producer, reader)
        ):
            ring = PlanarRing(*common, channels=channels)
        elif self._passes_quads(producer, reader):
            ring = QuadRing(*common, channels=channels)
        else:
            ring = PixelRing(*common, channels=channels, whole_rows=_takes_whole_rows(reader))
            if isinstance(producer, MapStep) and channels % producer.lanes and ring.pitch == channels:
                producer.across_pixels = self._runs_on(producer) or channels < producer.lanes / 4
        if isinstance(producer, MapStep):
            producer.filled = ring
            is_near = self.layout.nbytes(feed) <= self.cpu.l2_bytes / 2  # or else short runs would wait for memory
            producer.by_lines = is_near and bool(atom) and reader.width >= FEWEST_SUMS and not reader.wishes.channels
        return ring

    def _pools_whole_rows(self, producer: Step, reader: Step) -> bool:
        """And only after a step that stores each pixel once, in tiles that lie along a row."""
        assert reader.stage.slides
        rows, columns = reader.stage.slides
        is_whole = (
            all(x.is_partition and x.dilation == 1 for x in (rows, columns)) and columns.size == columns.input > 1
        )
        return is_whole and type(producer) in (StencilStep, MapStep, AmxStep, *_PLAIN)

    def _passes_quads(self, producer: Step, reader: Step) -> bool:
        """Only where packing leaves bytes out of order, and both tiles are free to hold whole groups of pixels."""
        slides = reader.stage.slides or ()
        return bool(
            isinstance(producer, StencilStep)
            and type(reader) in _PLAIN
            and reader.atom
            and reader.atom.k == 4
            and self.layout.isa.row("order_bytes", "int32", reader.lanes)
            and all(slide.is_point and not slide.is_padded for slide in slides)
            and reader.heavy.groups == 1
            and not (producer.wishes.pixels or reader.wishes.pixels)
        )

    def _runs_on(self, step: MapStep) -> bool:
        """Whether each operand's next pixel follows straight on. Small constants do, if their period is short."""
        varying = (x for x in step.stage.operands if x.value is None and x.type.size > 1)
        by_channel = any(x.value is not None and x.type.size > 1 for x in step.stage.operands)
        if by_channel and step.period > LONGEST_PERIOD:
            return False
        return len(step.stage.shape) > 1 and all(
            x.type.shape[-2:] == step.stage.shape[-2:]
            and (self.layout.stride(x, -1), self.layout.stride(x, -2)) == (1, step.channels)
            for x in (*varying, *_images(step.stage))
        )

    def _comes_in_planes(self, producer: Step, reader: Step) -> bool:
        images, groups = _images(producer.stage), reader.heavy.groups
        whole_words = groups == 1 or (reader.atom and producer.channels // groups % reader.atom.k == 0)
        in_planes = all(self.layout.stride(x, -2) == 1 and self.layout.stride(x, -1) != 1 for x in images)
        return bool(images and whole_words and in_planes and producer.width > 1)


def _takes_whole_rows(reader: Step) -> bool:
    """Whether a row of its window is better as one run, because a pixel's channels do not fill its words or pairs."""
    atom, heavy, slides = reader.atom, reader.heavy, reader.stage.slides
    if isinstance(reader, DotStep):
        return True
    if not (atom and slides and heavy.groups == 1 and slides[1].dilation == 1):
        return False
    if heavy.inputs[0].dtype in BYTES:
        return heavy.depth % atom.k != 0
    in_pairs = atom.op == "fma" and type(reader) in _PLAIN and 2 * reader.channels <= reader.lanes
    return in_pairs and has_packed_weights(heavy) and heavy.depth % 2 == 1


def _images(stage: Stage) -> list[Tensor]:
    """Its operands that vary from pixel to pixel."""
    return [x for x in stage.operands if x.type.rank > 1 and x.type.shape[-2] > 1]
