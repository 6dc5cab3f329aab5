"""Lazy layouts: a tensor keeps the order of axes that its producer gave it until a consumer needs another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dynfuse.ir.components import views
from dynfuse.ir.dag import Tensor
from dynfuse.ir.errors import require
from dynfuse.ir.types import Quant, Shape, TensorType, broadcast_shapes, normal_axis

Order = tuple[int, ...]


@dataclass(frozen=True)
class Placed:
    """A tensor of the file, with the file's `shape`.

    `tensor` holds its elements with the axes in `order`, under any shape: so a reshape, like a transpose, adds no
    view until one is needed, and the maps that follow it stay next to their producer.
    """

    tensor: Tensor
    shape: Shape
    order: Order
    origin: "Placed | None" = None  # what it is a reshape of, if that took a transposition that a later one may undo

    @staticmethod
    def of(tensor: Tensor, order: Sequence[int] | None = None) -> "Placed":
        """From a tensor whose axis i is the file's axis `order[i]`."""
        sizes = tensor.type.shape
        order = tuple(range(len(sizes)) if order is None else order)
        return Placed(tensor, tuple(sizes[order.index(axis)] for axis in range(len(sizes))), order)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> str:
        return self.tensor.dtype

    @property
    def held_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.order)

    @property
    def is_reordered(self) -> bool:
        """Whether its tensor is a transposition, so that `order` is not how its elements lie in memory."""
        x = self.tensor
        while isinstance(x.component, views.Reshape):
            (x,) = x.inputs
        return isinstance(x.component, views.Transpose) and x.inputs[0].component is not None

    def dense(self) -> Tensor:
        """The tensor with one axis for each entry of `order`."""
        return reshape(self.tensor, self.held_shape)

    def in_file_order(self) -> Tensor:
        return self.arranged(range(self.rank)).dense()

    def place(self, axis: int) -> int:
        """Where `dense` has the file's axis."""
        return self.order.index(normal_axis(axis, self.rank))

    def holding(self, tensor: Tensor) -> "Placed":
        """The result of a map of `self.tensor`."""
        return replace(self, tensor=tensor, origin=None)

    def arranged(self, order: Sequence[int]) -> "Placed":
        """The same value, held in another order."""
        order = tuple(order)
        if self._long_axes(order) == self._long_axes(self.order):
            return replace(self, order=order)
        return Placed.of(transpose(self.dense(), [self.order.index(axis) for axis in order]), order)

    def channels_last(self) -> "Placed":
        require(self.rank >= 2, f"it takes (batch, channels, ...), not {self.shape}")
        return self.arranged(channels_last(self.rank))

    def transposed(self, axes: Sequence[int]) -> "Placed":
        require(sorted(axes) == list(range(self.rank)), f"{list(axes)} is not an order of {self.rank} axes")
        return Placed(self.tensor, tuple(self.shape[axis] for axis in axes), tuple(map(list(axes).index, self.order)))

    def reshaped(self, shape: Sequence[int]) -> "Placed":
        """Axes that are split or merged stay where they are held. Axes of size 1 go first."""
        shape, size = TensorType(tuple(shape), self.dtype).shape, self.tensor.type.size
        require(
            min(shape, default=0) >= 0 and math.prod(shape) == size,
            f"{self.shape} has {size} elements, which do not fill {shape}",
        )
        if shape == self.shape:
            return self
        if self.origin:
            return self.origin.reshaped(shape)
        if not size:
            return Placed(self.tensor, shape, tuple(range(len(shape))))
        runs = sorted(_runs(self.shape, shape), key=lambda run: min(map(self.order.index, run[0])))
        source = self.arranged([*_unit_axes(self.shape), *(axis for old, _ in runs for axis in old)])
        order = (*_unit_axes(shape), *(axis for _, new in runs for axis in new))
        return Placed(source.tensor, shape, order, None if source.tensor is self.tensor else self)

    def with_rank(self, rank: int) -> "Placed":
        """With leading axes of size 1, as broadcasting adds them."""
        extra = rank - self.rank
        return Placed(self.tensor, (1,) * extra + self.shape, (*range(extra), *(axis + extra for axis in self.order)))

    def _long_axes(self, order: Order) -> list[int]:
        return [axis for axis in order if self.shape[axis] != 1]


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def _unit_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size == 1]


def _runs(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of old axes and of new ones that hold the same elements, axes of size 1 aside."""
    ends = [{math.prod(shape[: axis + 1]): axis for axis in reversed(range(len(shape)))} for shape in (old, new)]
    runs, start = [], 1
    for end in sorted(ends[0].keys() & ends[1].keys() - {1}):
        before, after = ([axis for reach, axis in sorted(side.items()) if start < reach <= end] for side in ends)
        runs.append((before, after))
        start = end
    return runs


def leader(operands: Sequence[Placed]) -> Placed:
    """The operand whose layout the others follow: the largest that is computed."""

    def rank(x: Placed) -> tuple[int, ...]:
        return x.tensor.value is None, x.tensor.type.size, x.tensor.component is not None, not x.is_reordered

    return max(operands, key=rank)


def aligned(operands: Sequence[Placed]) -> tuple[list[Tensor], Shape, Order]:
    """Tensors that broadcast as the operands do, and the shape and the order of an elementwise result."""
    shape = broadcast_shapes(*(x.shape for x in operands))
    operands = [x.with_rank(len(shape)) for x in operands]
    lead = leader(operands)
    held, long_axes = lead.tensor.type.shape, [axis for axis in lead.order if shape[axis] != 1]

    def fitted(x: Placed) -> Shape | None:
        """A shape for x that broadcasts against the leader's tensor as it is."""
        if x.shape == shape:
            return held
        if x.tensor.type.size == 1:
            return ()
        if [size for size in held if size != 1] != [shape[axis] for axis in long_axes]:
            return None
        sizes = (x.shape[axis] for axis in long_axes)
        return tuple(1 if size == 1 else next(sizes) for size in held)

    operands = [x.arranged(lead.order) for x in operands]
    shapes = [fit for x in operands if lead.shape == shape and (fit := fitted(x)) is not None]
    if len(shapes) < len(operands):
        shapes = [x.held_shape for x in operands]
    tensors = []
    for x, fit in zip(operands, shapes, strict=True):
        while x.tensor.value is not None and fit[:1] == (1,):  # a per-channel constant becomes a vector
            fit = fit[1:]
        tensors.append(reshape(x.tensor, fit))
    return tensors, shape, lead.order


def reshape(x: Tensor, shape: Shape) -> Tensor:
    while x.type.shape != shape and isinstance(x.component, views.Reshape):
        (x,) = x.inputs
    if x.type.shape == shape:
        return x
    return x.graph.reshape(x, shape) if x.value is None or x.quant else x.graph.constant(x.value.reshape(shape))


def transpose(x: Tensor, axes: Sequence[int]) -> Tensor:
    if isinstance(x.component, views.Transpose):
        axes, x = [x.component.axes[axis] for axis in axes], x.inputs[0]
    if list(axes) == sorted(axes):
        return x
    return x.graph.transpose(x, axes) if x.value is None or x.quant else x.graph.constant(x.value.transpose(axes))


def reinterpret(x: Tensor, quant: Quant | None) -> Tensor:
    while x.quant != quant and isinstance(x.component, views.Reinterpret):
        (x,) = x.inputs
    return x.graph.reinterpret(x, quant) if x.value is None else x.graph.constant(x.value, quant=quant)
