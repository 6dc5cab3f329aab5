"""Writes a plan: one work-group's phases, with the buffers, loops and barriers between them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from dynfuse.codegen.bodies.maps import Sinks
from dynfuse.codegen.bodies.stencils import padding_of
from dynfuse.codegen.bodies.weighted import has_packed_weights
from dynfuse.codegen.gpu.buffers import LocalBuffer
from dynfuse.codegen.gpu.contractions import MatrixPhase
from dynfuse.codegen.gpu.frame import Area
from dynfuse.codegen.gpu.memory import DeviceMemory, Mapped, Padded
from dynfuse.codegen.gpu.phase import Chunk, Phase, Site
from dynfuse.codegen.gpu.planning import Plan
from dynfuse.codegen.gpu.stencils import TotalsPhase
from dynfuse.codegen.gpu.team import Team, tile_at
from dynfuse.codegen.gpu.totals import Totals
from dynfuse.codegen.memory import Stored
from dynfuse.codegen.storage import Encoding
from dynfuse.codegen.tile import Source, Tile, Values
from dynfuse.ir.index import Index, unravel
from dynfuse.ir.types import BYTES, ceil_div, working_dtype
from dynfuse.ir.units import Unit


@dataclass(frozen=True)
class _Once(Stored):
    """For a tensor that several work-groups compute alike: only the first of them stores it."""

    number: Index

    def store(self, tile: Tile, values: Values) -> None:
        for _ in self.memory.b.provided(-self.number):
            super().store(tile, values)


class Group:
    def __init__(self, unit: Unit, plan: Plan, memory: DeviceMemory) -> None:
        self.unit, self.plan, self.memory, self.b = unit, plan, memory, memory.b
        self.routine, self.tiling, self.phases = plan.routine, plan.tiling, plan.routine.phases
        last, tiling = self.phases[-1], plan.tiling
        self.own_channels = tiling.block if self.routine.has_tail else tiling.chunk * tiling.trips
        counts = [*map(ceil_div, last.extent, tiling.size), ceil_div(last.channels, self.own_channels)]
        self.team = Team(self.b, tiling.threads, math.prod(counts))
        labels = ("image", "down", "across", "share")
        *place, self.share = map(self.b.let, labels, unravel(self.team.group, counts))
        self.area = Area(tuple(at * size for at, size in zip(place, tiling.size, strict=True)), tiling.size)
        self.buffers: dict[Phase, LocalBuffer] = {}  # by the phase that fills each

    def summary(self) -> str:
        tiling = self.tiling
        pixels = (
            "x".join(map(str, tiling.size[tiling.images == 1 :]))
            if self.phases[0].frame.has_windows
            else tiling.columns
        )
        channels = min(self.own_channels, self.phases[-1].channels)
        text = f"Each group of {tiling.threads} threads makes {pixels} pixels of {channels} channels"
        if self.buffers:
            text += f", through {self.team.local_bytes} bytes of local memory, {tiling.chunk} channels at a time"
        return text + "."

    def write(self) -> None:
        self._export_images()
        sites, routine, tiling = self._sites(), self.routine, self.tiling
        self._fill_padding()
        for phase in self.phases[: routine.first_chunked]:
            self._run(phase, sites[phase], (Index(), phase.channels))
        tail = self.phases[-1] if routine.has_tail else None
        if tail:
            job, busy = tail.resident_job(sites[tail], (self.share * tiling.block, tiling.block))
            sums = tail.start(sites[tail], job)
        for chunk in self._chunks():
            for phase in routine.chunked:
                self._run(phase, sites[phase], chunk)
            if tail:
                self.b.comment(self._title(tail))
                for _ in self.b.provided(busy):
                    tail.accumulate(sites[tail], job, sums, chunk)
            if tiling.trips > 1 and self._ends_with_barrier(sites):
                self.team.barrier()
        if tail:
            for _ in self.b.provided(busy):
                tail.finish(sites[tail], job, sums)

    def _chunks(self) -> Iterator[Chunk]:
        channels, size, trips = self.routine.chunked[0].channels, self.tiling.chunk, self.tiling.trips
        if trips * size >= channels:
            return self.b.tiles("chunk", channels, size)
        if trips == 1:
            return tile_at(self.b, self.share, channels, size)
        return (((self.share * trips + trip) * size, size) for trip in self.b.loop("chunk", 0, trips, unroll=1))

    def _ends_with_barrier(self, sites: dict[Phase, Site]) -> bool:
        """The next chunk must not write what this one still reads, which any second barrier in the loop prevents."""
        barriers = sum((phase in self.buffers) + (sites[phase].item.split > 1) for phase in self.routine.chunked)
        return barriers == 1 or (barriers > 1 and self.routine.is_portable)

    def _title(self, phase: Phase) -> str:
        component = phase.stage.tensors[0].component
        assert component
        number = self.unit.stages.index(phase.stage) + 1 if phase.stage in self.unit.stages else 0
        return f"{number}. {component.kind}" if number else "The input, into local memory"

    def _run(self, phase: Phase, site: Site, chunk: Chunk) -> None:
        if len(self.phases) > 1:
            self.b.comment(self._title(phase))
        if buffer := self.buffers.get(phase):
            buffer.first_channel = chunk[0]
        phase.emit(site, chunk)
        if buffer:
            self.team.barrier()

    def _export_images(self) -> None:
        for phase in self.phases:
            for side in (side for side, wanted in phase.wishes.images if wanted):
                what = f"{phase.heavy.name!r} cannot have export_{side}_to_cl_image"
                if side == "output":
                    for tensor in (x for x in phase.stage.tensors if x in self.unit.stored):
                        self.memory.export(tensor, what, written=True)
                elif side == "input" or not has_packed_weights(phase.heavy):
                    self.memory.export(phase.heavy.inputs[side == "weights"], what)

    def _sites(self) -> dict[Phase, Site]:
        sites, area = {}, self.area
        for number, phase in reversed(list(enumerate(self.phases))):
            item, is_tail = self.plan.items[number], self.routine.has_tail and phase is self.phases[-1]
            span = self.tiling.chunk if is_tail else phase.depth
            fed = Area(phase.fed_origin(area.origin), tuple(phase.fed_size(area.size)))
            source: Source = Stored(self.memory, phase.stage.tensors[0].inputs[0])
            if number:
                source = self.buffers[self.phases[number - 1]] = self._buffer(number, fed, area, span)
                self.memory.kept |= {x: source for x, _ in self.unit.shortcuts if x is phase.feed}
            elif phase.feed and phase.inner:
                source = Mapped(self.memory, phase.feed, 0, phase.operand, phase.inner.stage)
            elif phase.feed:
                source = Padded(self.memory, phase.feed, padding_of(phase.heavy), phase.operand)
            sites[phase] = Site(self.memory, self.team, area, item, source, self._sinks(phase), span)
            area = _without_padding(fed, self.phases[number - 1].extent)
        return sites

    def _sinks(self, phase: Phase) -> Sinks:
        is_repeated = phase is not self.phases[-1] and (self.routine.has_tail or phase not in self.routine.chunked)
        number = self.share if is_repeated else Index()
        sinks: Sinks = [(x, _Once(self.memory, x, number)) for x in phase.stage.tensors if x in self.unit.stored]
        if phase in self.buffers:
            feed = self.phases[self.phases.index(phase) + 1].feed
            assert feed
            sinks.append((feed, self.buffers[phase]))
        return sinks

    def _buffer(self, number: int, fed: Area, area: Area, span: int) -> LocalBuffer:
        (producer, reader), (made, read) = (
            self.phases[number - 1 : number + 1],
            self.plan.items[number - 1 : number + 1],
        )
        width = self.tiling.chunk if producer in self.routine.chunked else producer.channels
        if isinstance(reader, TotalsPhase):
            plain = Encoding(working_dtype(reader.heavy.inputs[0].dtype))
            place = self.team, reader.frame, reader.stage.shape, area, plain, width, width, 0
            return Totals(*place, *reader.pooling, producer.block, made[:2])
        grain, encoding = reader.grain(read, span), reader.operand
        plane_bytes = (reader.stage.is_channelwise and producer.stored_bytes) or reader.plane_bytes
        plane = max(plane_bytes // encoding.size, grain, made.lanes)
        later = (item.lanes for x, item in zip(self.phases, self.plan.items, strict=True) if reader.feed in x.shortcuts)
        is_whole = not (plane % math.lcm(grain, made.lanes, *later) or width % plane)
        is_aligned = is_whole and producer.groups == reader.groups == 1
        pitch = plane if is_aligned else max(width, reader.least_channels)
        slack = int(reader.slack(read, area.size))
        return LocalBuffer(self.team, reader.frame, producer.stage.shape, fed, encoding, width, pitch, slack)

    def _fill_padding(self) -> None:
        is_filled = False
        for producer, buffer in self.buffers.items():
            number = self.phases.index(producer)
            reader, lanes = self.phases[number + 1], self.plan.items[number].lanes
            # Tensor cores give the spare bytes of a pixel weights of zero.
            has_gaps = buffer.pitch > buffer.width and lanes != buffer.pitch
            if has_gaps and not (isinstance(reader, MatrixPhase) and buffer.encoding.dtype in BYTES):
                buffer.fill(padding_of(reader.heavy))
                is_filled = True
            elif reader.frame.has_windows and reader.slides:
                buffer.pad(padding_of(reader.heavy), reader.slides)
        if is_filled:
            self.team.barrier()


def _without_padding(area: Area, extent: tuple[int, ...]) -> Area:
    """On the axes where all work-groups have the same area."""
    origin, size = list(area.origin), list(area.size)
    for axis, first in enumerate(area.origin):
        if not first.terms:
            origin[axis] = Index(max(first.constant, 0))
            size[axis] = min(first.constant + size[axis], extent[axis]) - origin[axis].constant
    return Area(tuple(origin), tuple(size))
