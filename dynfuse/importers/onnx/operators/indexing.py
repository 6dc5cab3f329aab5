"""Operators that pick or replace elements by their coordinates."""

import math

import numpy as np

from dynfuse.importers.onnx.call import MAX_FOLDED, Call, operator
from dynfuse.importers.onnx.layout import Placed, reshape
from dynfuse.ir import composites, reference
from dynfuse.ir.dag import Tensor
from dynfuse.ir.errors import require
from dynfuse.ir.maths import Maths, Operand
from dynfuse.ir.types import normal_axis


def from_start(m: Maths, index: Operand, length: Operand) -> Operand:
    return m.where(index < 0, index + length, index)


def _indices(call: Call) -> Tensor:
    indices = call.input(1)
    require(indices.dtype in ("int32", "int64"), f"indices must be int32 or int64, not {indices.dtype}")
    require(max(indices.shape, default=0) <= MAX_FOLDED, f"the indices are past the limit of {MAX_FOLDED}")
    return indices.in_file_order()


def _own_place(like: Tensor, axis: int) -> Tensor:
    """Each element's index along an axis."""
    shape = like.type.shape
    return like.graph.constant(np.arange(shape[axis], dtype=like.dtype).reshape(-1, *[1] * (len(shape) - axis - 1)))


@operator("GatherElements")
def gather_elements(call: Call) -> Placed:
    x, indices = call.input().in_file_order(), _indices(call)
    require(x.type.rank == indices.type.rank, f"the ranks of {x.shape} and {indices.shape} differ")
    coordinates, axis = [_own_place(indices, n) for n in range(x.type.rank)], normal_axis(call["axis"], x.type.rank)
    coordinates[axis] = call.graph.map(from_start, indices, x.type.shape[axis])
    return Placed.of(composites.gather_points(call.graph, x, coordinates))


@operator("GatherND")
def gather_nd(call: Call) -> Placed:
    x, points, batch = call.input().in_file_order(), _indices(call), call.get("batch_dims", 0)
    require(
        0 <= batch < points.type.rank and 0 < points.type.shape[-1] <= x.type.rank - batch,
        f"{points.type} cannot index {x.type} with batch_dims={batch}",
    )
    given = zip(composites.coordinates_in(call.graph, points), x.type.shape[batch:], strict=False)
    coordinates = [call.graph.map(from_start, index, length) for index, length in given]
    batches = [_own_place(coordinates[0], axis) for axis in range(batch)]
    return Placed.of(composites.gather_points(call.graph, x, [*batches, *coordinates]))


@operator("ScatterND", deciding=(1,))
def scatter_nd(call: Call) -> Placed:
    """An assignment to a slice, as exporters write it: a gather from the old rows and the new ones."""
    x, points, updates = call.input(), call.constant(1), call.input(2)
    require(call.get("reduction", "none") == "none", f"reduction={call.get('reduction')!r} is not supported")
    depth = points.shape[-1] if points.ndim and points.dtype.kind == "i" else 0
    require(0 < depth <= x.rank, f"{points.dtype}{list(points.shape)} cannot index {x.shape}")
    lengths, rest = x.shape[:depth], x.shape[depth:]
    require(updates.shape == (*points.shape[:-1], *rest), f"updates of shape {updates.shape} do not fit the indices")
    require(math.prod(lengths) <= MAX_FOLDED, f"it is past the limit of {MAX_FOLDED} elements")
    coordinates = points.reshape(-1, depth).T
    for index, length in zip(coordinates, lengths, strict=True):
        reference.check_indices(index, length)
    sources = np.arange(math.prod(lengths), dtype=np.int32).reshape(lengths)
    sources[tuple(coordinates)] = sources.size + np.arange(coordinates.shape[1])
    parts = (x, sources.size), (updates, coordinates.shape[1])
    rows = call.graph.concat([reshape(part.in_file_order(), (count, *rest)) for part, count in parts], 0)
    return Placed.of(call.graph.gather(rows, sources))
