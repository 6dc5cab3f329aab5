"""A GPU kernel's parameters: tensors, weights, and the images that stand in for either."""

import math
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from dynfuse.codegen import storage
from dynfuse.codegen.bodies.maps import mapped
from dynfuse.codegen.builder import LANE
from dynfuse.codegen.gpu.configuration import TEXEL
from dynfuse.codegen.gpu.narrowing import SIGN_BITS, narrowed, store_narrowed, zero_filled
from dynfuse.codegen.gpu.team import Team
from dynfuse.codegen.layout import Layout
from dynfuse.codegen.memory import FILTERS, Memory
from dynfuse.codegen.storage import Encoding, Piece, assembled, element
from dynfuse.codegen.tile import Cell, Source, Tile, Values, first_lane, lane
from dynfuse.codegen.values import Value, splat, where
from dynfuse.ir.dag import Tensor
from dynfuse.ir.errors import require
from dynfuse.ir.index import Index
from dynfuse.ir.kernel import INDEX, Kind
from dynfuse.ir.machine import Gpu
from dynfuse.ir.program import Image
from dynfuse.ir.types import FLOATS, Array, Shape, ceil_div, is_float, working_dtype
from dynfuse.ir.units import Stage

AFTER_TENSORS = 1 << 20  # the weights' place among the parameters, which the images follow
CACHE_LINE = 128  # bytes
WEIGHT_IMAGE_WIDTH = 1024  # texels; a power of two makes coordinates cheap


class DeviceMemory(Memory):
    argument_op = "parameter"

    def __init__(self, layout: Layout, written: Iterable[Tensor], gpu: Gpu) -> None:
        super().__init__(layout, written)
        self.gpu = gpu
        self.images: dict[Value, tuple[Value, Image]] = {}  # by the pointer that each stands in for
        self.kept: dict[Tensor, Source] = {}  # operands that lie in local memory
        self.filters_in_image = False  # for the body that is being written
        self._all_weights = self.b.declare(
            "parameter", kind=Kind("uint8", space="global"), n=AFTER_TENSORS, label="weights"
        )

    def operand(self, tensor: Tensor, cell: Cell, shape: Shape) -> Value:
        return self.kept[tensor].load(cell) if tensor in self.kept else super().operand(tensor, cell, shape)

    def data(self, array: Array, label: str, dtype: str = "", key: Hashable = None) -> Value:
        if not (self.filters_in_image and label == FILTERS):
            return super().data(array, label, dtype, key)
        texels = ceil_div(array.size, TEXEL) + 4  # a whole vector may be read from the last element
        width = min(texels, WEIGHT_IMAGE_WIDTH if texels <= WEIGHT_IMAGE_WIDTH**2 else self.gpu.max_image[0])
        for step in (math.prod(array.shape[axis:]) for axis in (1, 2)):  # with a row for each, no coordinate is divided
            if step % TEXEL == 0 and texels / self.gpu.max_image[1] <= step // TEXEL <= self.gpu.max_image[0]:
                width = step // TEXEL
        height = ceil_div(texels, width)
        pointer = super().data(np.pad(array.ravel(), (0, width * height * TEXEL - array.size)), label, dtype, key)
        self._add_image(pointer, Image(width, height, pointer.dtype, weights_offset=int(pointer.n)), "the weights")
        return pointer

    @contextmanager
    def prefetching_weights(self, team: Team) -> Iterator[None]:
        """Each thread asks now for a line of the weights that are added inside, to spare a wait for main memory."""
        b, count = self.b, self.b.name("the weights' cache lines", INDEX)
        if b.has("prefetch", Kind("uint8")):
            line = team.group * team.threads + team.thread
            for _ in b.provided(b.index(count, 0, 2**24) - 1 - line):
                b.effect("prefetch", b.address(self._all_weights, line * CACHE_LINE, "ahead"))
        yield
        count.n = str(ceil_div(self.weights.size, CACHE_LINE))

    def export(self, tensor: Tensor, what: str, written: bool = False) -> None:
        """From now on, reach the memory behind this tensor through an image."""
        source = self.layout.source_of(tensor)
        while not self.layout.is_stored(source):
            source = self.layout.source_of(source.inputs[0])
        root, dtype = self.layout.place(source).root, self.layout.encoding(source).dtype
        require(dtype in FLOATS, f"{what}: an image holds float32 or float16, not {dtype}")
        require(root.type.size % TEXEL == 0, f"{what}: it lies in {root.type}, whose size is not a multiple of {TEXEL}")
        is_whole = root.type.size == tensor.type.size and self.layout.stride(tensor, -1) == 1
        require(is_whole or not written, f"{what}: it is stored into a part of {root.type}, or in another order")
        pointer, texels = self.pointer(root), root.type.size // TEXEL
        widths = (root.type.shape[-1] // TEXEL, *range(min(texels, self.gpu.max_image[0]), 0, -1))
        width = next(width for width in widths if 0 < width <= self.gpu.max_image[0] and texels % width == 0)
        argument, offset = (None, int(pointer.n)) if root.value is not None else (int(pointer.n), 0)
        self._add_image(pointer, Image(width, texels // width, dtype, argument, offset, written), what)

    def _add_image(self, pointer: Value, image: Image, what: str) -> None:
        require(image.height <= self.gpu.max_image[1], f"{what}: its {image.height} rows are more than an image holds")
        if pointer not in self.images:
            kind, place = Kind("float32", 1, "image", image.written), AFTER_TENSORS + 1 + len(self.images)
            self.images[pointer] = (
                self.b.declare("parameter", kind=kind, n=place, label=f"{pointer.label}_image"),
                image,
            )

    def _texel(self, pointer: Value, offset: Index) -> tuple[Value, Value, Value]:
        handle, image = self.images[pointer]
        return handle, self.b.scalar(offset // TEXEL % image.width), self.b.scalar(offset // TEXEL // image.width)

    def load_run(self, pointer: Value, offset: Index, encoding: Encoding, lanes: int, count: int) -> Value:
        if pointer not in self.images:
            return super().load_run(pointer, offset, encoding, lanes, count)
        elements = []
        for at in (offset + number for number in range(count)):
            texel = self.b.op("read_image", *self._texel(pointer, at), kind=Kind("float32", TEXEL), variant="float32")
            within = at % TEXEL
            chosen = element(texel, within.low)
            for other in range(within.low + 1, within.high + 1):
                chosen = where(self.b.scalar(within) == other, element(texel, other), chosen)
            elements.append(chosen)
        return assembled(elements, lanes) if lanes > 1 else elements[0]

    def _load_vector(self, pointer: Value, offset: Index, encoding: Encoding, cell: Cell | None) -> Value | None:
        if pointer not in self.images:
            return super()._load_vector(pointer, offset, encoding, cell)
        if cell is None or not offset.mentions(LANE):
            return self.load_run(pointer, offset, encoding, 1, 1)
        line = offset.linear_in(LANE)
        return self.load_run(pointer, line[0], encoding, cell.lanes, cell.count) if line and line[1] == 1 else None

    def store(self, tensor: Tensor, tile: Tile, values: Values) -> None:
        pointer = self.pointer(tensor)
        if pointer in self.images and self.images[pointer][1].written:
            return self._write_image(tensor, pointer, tile, values)
        for cells, row in zip(tile, values, strict=True):
            for cell, value in zip(cells, row, strict=True):
                start, step = self.layout.offset(tensor, cell.position).linear_in(LANE) or (Index(), 0)
                piece = Piece(start, splat(value, cell.lanes), cell.count)
                if step != 1 or not store_narrowed(pointer, self.layout.encoding(tensor), piece):
                    super().store(tensor, [[cell]], [[value]])

    def _write_image(self, tensor: Tensor, pointer: Value, tile: Tile, values: Values) -> None:
        for cells, row in zip(tile, values, strict=True):
            for cell, value in zip(cells, row, strict=True):
                offset = first_lane(self.layout.offset(tensor, cell.position))
                # An image may round to half either way.
                exact = storage.rounded_to_half(value) if pointer.dtype == "float16" else value
                for first in range(0, cell.count, TEXEL):
                    texel = assembled([element(exact, first + n) for n in range(TEXEL)], TEXEL)
                    self.b.effect("write_image", *self._texel(pointer, offset + first), texel)


@dataclass(frozen=True)
class Padded:
    """A tensor in global memory as a Source. Its `words` are in the `operand` encoding."""

    memory: DeviceMemory
    tensor: Tensor
    padding: float
    operand: Encoding

    def _direct(self, cell: Cell, step: int, size: int) -> tuple[Value, Index, Encoding, Value | None] | None:
        """(pointer, offset, encoding, whether it is inside), if the cell is `size` aligned neighbours in a buffer."""
        memory, layout = self.memory, self.memory.layout
        source, position = layout.behind(self.tensor, cell.position)
        if not layout.is_stored(source) or memory.pointer(source) in memory.images or size & (size - 1):
            return None
        line = layout.offset(source, position).linear_in(LANE)
        if not line or (line[1] != step and cell.count > 1) or not line[0].is_multiple_of(size):
            return None
        pixel = zip(cell.position[:-1], self.tensor.type.shape, strict=False)
        inside = memory.b.all_hold(*(margin for at, length in pixel for margin in (at, length - 1 - at)))
        return memory.pointer(source), line[0], layout.encoding(source), inside

    def _load_where(self, pointer: Value, offset: Index, inside: Value, fill: int, kind: Kind, variant: str) -> Value:
        b = self.memory.b
        return b.op(
            "load_where", b.address(pointer, offset), inside, b.literal(fill, "int32"), kind=kind, variant=variant
        )

    def load(self, cell: Cell) -> Value:
        memory = self.memory
        if cell.count == cell.lanes and (direct := self._direct(cell, 1, cell.lanes)):
            pointer, offset, encoding, inside = direct
            if inside is not None and memory.b.has("load_where", Kind(encoding.dtype, cell.lanes)):
                kind = Kind(working_dtype(encoding.dtype), cell.lanes)
                value = self._load_where(pointer, offset, inside, encoding.word(self.padding), kind, encoding.dtype)
                return value - encoding.offset if encoding.offset else value
        *pixel, channel = cell.position
        position = (*pixel, channel.within(0, self.tensor.type.shape[-1] - 1))
        found = memory.padded(
            self.tensor, position, self.padding, lambda at: memory.load(self.tensor, cell.at(*at)), None
        )
        assert found is not None
        return found

    def words(self, cell: Cell) -> Value:
        k = 4 // self.operand.size
        count = min(cell.count * k, self.tensor.type.shape[-1])
        if count == cell.lanes * k and (direct := self._direct(cell, k, count)):
            pointer, offset, encoding, inside = direct
            if encoding == self.operand or not is_float(self.tensor.dtype):
                if inside is None:
                    words = storage.load_words(pointer, offset, cell.lanes, cell.lanes)
                else:
                    kind = Kind("int32", cell.lanes)
                    words = self._load_where(pointer, offset, inside, encoding.word(self.padding), kind, "word")
                return words if encoding == self.operand else words ^ SIGN_BITS
        *pixel, channel = cell.position
        run = self.load(Cell((*pixel, first_lane(channel) + lane(count)), cell.lanes * k, count))
        return narrowed(zero_filled(run, count, cell.lanes * k), self.operand)


@dataclass(frozen=True)
class Mapped(Padded):
    """The result of a stage of maps, computed wherever it is loaded. Its reader has no padding."""

    stage: Stage

    def _direct(self, cell: Cell, step: int, size: int) -> None:
        return None

    def load(self, cell: Cell) -> Value:
        return mapped(self.memory, self.stage, cell, {})[self.tensor]
