"""What convolutions, depthwise ones too, and GEMMs share: weights, zero points and the bias."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain

import numpy as np

from dynfuse.codegen.bodies.halves import as_halves
from dynfuse.codegen.isa.table import Atom
from dynfuse.codegen.maths import KernelMaths
from dynfuse.codegen.memory import Memory
from dynfuse.codegen.scaling import LEAST, MOST
from dynfuse.codegen.storage import operand_encoding
from dynfuse.codegen.tile import Cell, Tile, Values
from dynfuse.codegen.values import Value, alike, convert, splat
from dynfuse.ir.components.contractions import Conv2d, Gemm
from dynfuse.ir.dag import Tensor
from dynfuse.ir.index import Position
from dynfuse.ir.types import BYTES, Array, integer_range, is_float

Sums = list[list[Value]]


def is_batched(tensor: Tensor) -> bool:
    """Whether it is a GEMM with more than one matrix of weights."""
    return isinstance(tensor.component, Gemm) and max(tensor.inputs[1].type.shape[:-2], default=1) > 1


def has_packed_weights(tensor: Tensor) -> bool:
    """Whether its weights are known now and shared by the whole batch. Others are read where they lie."""
    return tensor.inputs[1].value is not None and not is_batched(tensor)


def weight_zero_points(tensor: Tensor) -> Array:
    quant = tensor.inputs[1].quant
    return quant.zero_points if quant else np.zeros(1, np.int64)


def filters_of(tensor: Tensor) -> Array:
    """Packed weights as (out, kh, kw, depth), without their zero points."""
    array = tensor.inputs[1].value
    assert array is not None
    if isinstance(tensor.component, Gemm):
        array = array.reshape(array.shape[-2:]).T[:, None, None]
    elif not isinstance(tensor.component, Conv2d):
        array = array.transpose(2, 0, 1)[..., None]
    if array.dtype.name not in BYTES:
        return array
    return array - weight_zero_points(tensor).astype(np.int16)[:, None, None, None]


def byte_planes(weights: Array) -> list[Array]:
    """Arrays that each fit int8, and whose sum is `weights`."""
    planes = [np.clip(weights, *integer_range("int8"))]
    while (weights := weights - planes[-1]).any():
        planes.append(np.clip(weights, *integer_range("int8")))
    return planes


class WeightedSum:
    """`start`, then any number of `accumulate`s, then `finish`.

    With packed weights, sum((x - zero) * w) is sum(x * w) - zero * sum(w), and the second term joins the bias.
    """

    def __init__(self, memory: Memory, tensor: Tensor, atom: Atom) -> None:
        self.memory, self.b, self.tensor, self.atom = memory, memory.b, tensor, atom
        self.x, self.weights, *bias = tensor.inputs
        self.bias = bias[0] if bias else None
        self.packed = has_packed_weights(tensor)
        assert tensor.component
        slides = tensor.component.slides(*tensor.input_types)
        assert slides
        self.rows, self.columns = slides

    @cached_property
    def filters(self) -> Array:
        return filters_of(self.tensor)

    @cached_property
    def _unsaturated_reach(self) -> tuple[Array, Array] | None:
        """Each channel's least and greatest 8-bit sum with its bias, if that is known."""
        if self.x.dtype not in BYTES or not self.packed or (self.bias and self.bias.value is None):
            return None
        low, high = (end - self.x.type.zero_point for end in integer_range(self.x.dtype))
        up, down = (part(self.filters, 0).sum(axis=(1, 2, 3), dtype=np.int64) for part in (np.maximum, np.minimum))
        bias = self.bias.value if self.bias and self.bias.value is not None else 0
        return low * up + high * down + bias, high * up + low * down + bias

    @cached_property
    def _reach(self) -> tuple[Array, Array] | None:
        """The same, if it cannot saturate."""
        reach = self._unsaturated_reach
        return reach if reach and reach[0].min() >= LEAST and reach[1].max() <= MOST else None

    @property
    def _starts_from_bias(self) -> bool:
        return is_float(self.x.dtype) or self._reach is not None

    @cached_property
    def _first_integers(self) -> Array:
        first = np.zeros(self.tensor.type.shape[-1], np.int64)
        if self.packed:
            zero = self.x.type.zero_point + operand_encoding(self.atom, self.x.dtype).offset
            first -= zero * self.filters.sum(axis=(1, 2, 3), dtype=np.int64)
        if self.bias and self.bias.value is not None and self._starts_from_bias:
            first += self.bias.value
        return first.astype(np.int32)

    def maths(self, cell: Cell) -> KernelMaths:
        return KernelMaths(self.memory, cell, self.tensor.type.shape)

    def first_sum(self, cell: Cell) -> Value:
        if self.x.dtype in BYTES:
            return self.maths(cell).constant(self._first_integers, "biases")
        return self._bias(cell) if self.bias else self.b.literal(0, self.atom.sums)

    def _bias(self, cell: Cell) -> Value:
        assert self.bias
        if self.bias.value is not None:
            return self.maths(cell).constant(self.bias.value, "biases")
        return self.memory.load(self.bias, cell.at(cell.position[-1]))

    def start(self, tile: Tile) -> Sums:
        return [
            [self.b.variable(splat(self.first_sum(cell), cell.lanes), f"sum{p}_{v}") for v, cell in enumerate(cells)]
            for p, cells in enumerate(tile)
        ]

    @contextmanager
    def running(self, sums: Sums) -> Iterator[Sums]:
        """What products are added to. An atom that sums in half gets sums of its own, which then join these."""
        if (self.atom.x, self.atom.k) != ("float16", 1):
            yield sums
            return
        b, zero = self.b, self.b.literal(0, "float32")
        parts = [[b.variable(as_halves(splat(zero, x.lanes)), f"half_{x.label}") for x in row] for row in sums]
        yield parts
        for total, part in zip(chain(*sums), chain(*parts), strict=True):
            b.assign(total, total + convert(part, "float32"))

    def finish(self, tile: Tile, sums: Values) -> Values:
        return [
            [self._finished(cell, total) for cell, total in zip(cells, row, strict=False)]
            for cells, row in zip(tile, sums, strict=True)
        ]

    def _finished(self, cell: Cell, total: Value) -> Value:
        if self.bias and not self._starts_from_bias:
            return self._with_saturating_bias(cell, total)
        if self._reach:
            total.within(int(self._reach[0].min()), int(self._reach[1].max())).reach = self._reach
        return total

    def _with_saturating_bias(self, cell: Cell, total: Value) -> Value:
        """Dead channels have tiny scales and so huge biases. A known bias leaves a known room for the sum."""
        assert self.bias
        m, reach = self.maths(cell), self._unsaturated_reach
        if not reach or self.bias.value is None or self.b.has("add_saturating", total):
            return m.add_saturating(total, self._bias(cell))
        bias = self.bias.value.astype(np.int64)
        if reach[0].min() < LEAST:
            total = m.maximum(total, m.constant(np.maximum(LEAST - bias, LEAST), "least_sums"))
        if reach[1].max() > MOST:
            total = m.minimum(total, m.constant(np.minimum(MOST - bias, MOST), "greatest_sums"))
        return total + self._bias(cell)

    def unpacked_weight(self, cell: Cell, position: Position) -> Value:
        """The weights at this position of their own tensor, for the output's `cell`."""
        weight, zeros = self.memory.load(self.weights, cell.at(*position)), weight_zero_points(self.tensor)
        if not zeros.any():
            return weight
        return weight - (int(zeros[0]) if zeros.size == 1 else self.maths(cell).constant(zeros, "zero_points"))

    def centred(self, x: Value) -> Value:
        zero = self.x.type.zero_point
        return x - zero if zero and not self.packed else x

    def add_product(self, total: Value, x: Value, w: Value, lane: int | None = None) -> None:
        """total += x * w. With a `lane`, x is that lane of the vector."""
        if total.dtype == "float16":
            x, w = as_halves(x), as_halves(w, from_half_image=self.packed)
        b, op, w = self.b, self.atom.op, splat(w, total.lanes)
        by_lane = total.lanes > 1 and b.has(f"{op}_lane", total)
        if by_lane and (lane is not None or not b.has(op, total)):
            b.assign(total, b.op(f"{op}_lane", splat(x, total.lanes), w, total, n=lane or 0))
            return
        if lane is not None:
            x = b.op("element", x, kind=x.kind._replace(lanes=1), n=lane)
        x = splat(x, total.lanes)
        if b.has(op, total):
            b.assign(total, b.op(op, x, w, total))
        else:
            x, w = alike(x, w)
            b.assign(total, total + x * w)
