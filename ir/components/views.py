"""Views: each output element is some input element. They become indices, and cost no kernel."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from dynfuse.ir.components.base import Component, Family
from dynfuse.ir.errors import require
from dynfuse.ir.index import Index, Position, broadcast_position, ravel, unravel
from dynfuse.ir.types import UNKNOWN, Quant, Shape, TensorType, broadcast_shapes, normal_axis, sizes_agree
from dynfuse.ir.window import Slide


class View(Component):
    family = Family.VIEW


class Reindex(View):
    """A view of one tensor through a fixed change of position."""

    @abstractmethod
    def source(self, position: Position, x: Shape, result: Shape) -> Position:
        """Where in `x` the result's `position` lies."""


def _reshaped(x: TensorType, shape: Sequence[int]) -> TensorType:
    """x's type with another shape. Per-channel scales survive only on an unchanged last axis."""
    if x.quant and x.quant.channels > 1:
        x.check_quant_axis(-1)
        require(shape and shape[-1] == x.shape[-1], "it cannot change an axis that has per-channel scales")
        return TensorType(tuple(shape), x.dtype, x.quant.along(-1))
    return x.with_shape(shape)


def _unless_unknown(size: int, result: int) -> int:
    return UNKNOWN if size == UNKNOWN else result


@dataclass(frozen=True)
class Reshape(Reindex):
    """One size may be -1, for what is left."""

    shape: Shape
    kind = "reshape"

    def result_type(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require(self.shape.count(-1) <= 1 and min(self.shape, default=0) >= -1, f"{self.shape} is not a shape")
        if not x.is_static:
            return _reshaped(x, self.shape)
        known = math.prod(size for size in self.shape if size != -1)
        shape = [x.size // max(known, 1) if size == -1 else size for size in self.shape]
        require(math.prod(shape) == x.size, f"{x.shape} has {x.size} elements, which do not fill {self.shape}")
        return _reshaped(x, shape)

    def source(self, position: Position, x: Shape, result: Shape) -> Position:
        return unravel(ravel(position, result), x)


@dataclass(frozen=True)
class DropAxes(Reshape):
    """Removes axes of size 1, whatever the other sizes turn out to be."""

    axes: tuple[int, ...] = ()

    def result_type(self, *inputs: TensorType) -> TensorType:
        return _reshaped(inputs[0], [size for axis, size in enumerate(inputs[0].shape) if axis not in self.axes])


@dataclass(frozen=True)
class Reinterpret(Reindex):
    """The same stored values under another quantisation, or none."""

    quant: Quant | None
    kind = "reinterpret"

    def result_type(self, *inputs: TensorType) -> TensorType:
        return TensorType(inputs[0].shape, inputs[0].dtype, self.quant)

    def source(self, position: Position, x: Shape, result: Shape) -> Position:
        return position


@dataclass(frozen=True)
class Transpose(Reindex):
    axes: tuple[int, ...]
    kind = "transpose"

    def result_type(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require(sorted(self.axes) == list(range(x.rank)), f"{self.axes} is not an order of {x.rank} axes")
        quant = x.quant
        if quant and quant.channels > 1:
            quant = quant.along(self.axes.index(normal_axis(-1 if quant.axis is None else quant.axis, x.rank)))
        return TensorType(tuple(x.shape[axis] for axis in self.axes), x.dtype, quant)

    def source(self, position: Position, x: Shape, result: Shape) -> Position:
        return tuple(position[self.axes.index(axis)] for axis in range(len(x)))


@dataclass(frozen=True)
class Slice(Reindex):
    """One Python slice for each axis."""

    slices: tuple[slice, ...]
    kind = "slice"

    def result_type(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require(len(self.slices) == x.rank, f"{len(self.slices)} slices do not fit {x}")
        require(all(part.step != 0 for part in self.slices), "a step cannot be 0")
        require(not x.quant or x.quant.channels == 1 or self.slices[-1].step in (None, 1), "it cannot reorder scales")
        sizes = [_unless_unknown(size, len(range(size)[part])) for size, part in zip(x.shape, self.slices, strict=True)]
        return _reshaped(x, sizes)

    def source(self, position: Position, x: Shape, result: Shape) -> Position:
        ranges = [range(size)[part] for size, part in zip(x, self.slices, strict=True)]
        return tuple(
            at * (kept.step if len(kept) > 1 else 1) + kept.start for at, kept in zip(position, ranges, strict=True)
        )


@dataclass(frozen=True)
class Broadcast(Reindex):
    shape: Shape
    kind = "broadcast"

    def result_type(self, *inputs: TensorType) -> TensorType:
        return _reshaped(inputs[0], broadcast_shapes(inputs[0].shape, self.shape))

    def source(self, position: Position, x: Shape, result: Shape) -> Position:
        return broadcast_position(position, x)


@dataclass(frozen=True)
class Patches(Reindex):
    """Each window over an image that is already padded: (batch, output row, output column, kh, kw, channels)."""

    rows: Slide
    columns: Slide
    kind = "patches"

    def result_type(self, *inputs: TensorType) -> TensorType:
        (x,), rows, columns = inputs, self.rows, self.columns
        return _reshaped(x, (x.shape[0], rows.output, columns.output, rows.size, columns.size, x.shape[3]))

    def source(self, position: Position, x: Shape, result: Shape) -> Position:
        batch, row, column, down, across, channel = position
        return (
            batch,
            row * self.rows.stride + down * self.rows.dilation,
            column * self.columns.stride + across * self.columns.dilation,
            channel,
        )


@dataclass(frozen=True)
class Pad(View):
    """Surrounds a tensor with a stored value. `widths` has (before, after) for each axis."""

    widths: tuple[tuple[int, int], ...]
    value: float = 0
    kind = "pad"

    def result_type(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require(
            len(self.widths) == x.rank and all(min(pair) >= 0 for pair in self.widths),
            f"{self.widths} must be a (before, after) of at least 0 for each of {x.rank} axes",
        )
        return _reshaped(x, [_unless_unknown(n, n + sum(pair)) for n, pair in zip(x.shape, self.widths, strict=True)])


@dataclass(frozen=True)
class Gather(View):
    """Takes (x, indices) along an axis. Negative indices count from the end."""

    axis: int
    kind = "gather"
    input_counts = (2, 2)

    def result_type(self, *inputs: TensorType) -> TensorType:
        x, indices = inputs
        require(indices.dtype in ("int32", "int64"), f"indices must be int32 or int64, not {indices.dtype}")
        require(x.shape[self.axis] or not indices.size, "an empty axis has nothing to gather")
        require(not x.quant or x.quant.channels == 1 or self.axis < x.rank - 1, "it cannot reorder scales")
        return _reshaped(x, (*x.shape[: self.axis], *indices.shape, *x.shape[self.axis + 1 :]))

    def index_position(self, position: Position, indices: Shape) -> Position:
        return position[self.axis : self.axis + len(indices)]

    def source(self, position: Position, indices: Shape, index: Index) -> Position:
        return (*position[: self.axis], index, *position[self.axis + len(indices) :])


@dataclass(frozen=True)
class Concat(View):
    """Its inputs are stored straight into their slices of the result."""

    axis: int
    kind = "concat"
    input_counts = (1, math.inf)

    def result_type(self, *inputs: TensorType) -> TensorType:
        first = inputs[0]
        for x in inputs[1:]:
            require(x.dtype == first.dtype, f"{first.dtype} and {x.dtype} differ; cast or quantize one of them")
            require(x.quant == first.quant, "the inputs' quantisations differ; give the result's quant=")
            require(
                x.rank == first.rank
                and all(axis == self.axis or sizes_agree(first.shape[axis], n) for axis, n in enumerate(x.shape)),
                f"{first.shape} and {x.shape} differ on an axis other than {self.axis}",
            )
        shape = [max(sizes) for sizes in zip(*(x.shape for x in inputs), strict=True)]
        lengths = [x.shape[self.axis] for x in inputs]
        shape[self.axis] = _unless_unknown(min(lengths), sum(lengths))
        return _reshaped(first, shape)
