"""Operators that move stored values, or make constants from shapes."""

import math
from collections.abc import Sequence

import numpy as np

from dynfuse.importers.batch import keeping_batch
from dynfuse.importers.tflite import fixed_point
from dynfuse.importers.tflite.node import Node, translates
from dynfuse.ir import composites
from dynfuse.ir.dag import Tensor
from dynfuse.ir.errors import require
from dynfuse.ir.types import MAX_RANK, normal_axis

MAX_RANGE = 2**24


def _along(x: Tensor, axis: int, part: slice) -> Tensor:
    return x[(*[slice(None)] * axis, part)]


def _reshaped(node: Node, x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if x.type.shape == tuple(shape) else node.graph.reshape(x, shape)


@translates("DENSIFY")  # the reader has already made its input dense
def _identity(node: Node) -> Tensor:
    return node.x


@translates("RESHAPE")
def _reshape(node: Node) -> Tensor:
    if (given := node.optional(1)) and given.type.rank == 1:
        shape = node.integers(1)
    else:
        shape = [] if node["NewShape"] in (0, [0]) else node["NewShape"]  # old files spell a scalar's shape as [0]
    require(len(shape) <= MAX_RANK, f"rank {len(shape)} is past the limit of {MAX_RANK}")
    if node.is_complex:
        shape = [*shape[:-1], max(2 * math.prod(shape[-1:]), -1)]
    return _reshaped(node, node.x, keeping_batch(shape, node.x.type.shape, node.batch))


@translates("SQUEEZE")
def _squeeze(node: Node) -> Tensor:
    shape = node.x.type.shape
    axes = {normal_axis(axis, len(shape)) for axis in node["SqueezeDims"] or []}
    require(all(shape[axis] == 1 for axis in axes), f"axes {sorted(axes)} of {shape} are not all of size 1")
    return _reshaped(node, node.x, [n for axis, n in enumerate(shape) if (axis not in axes if axes else n != 1)])


@translates("EXPAND_DIMS")
def _expand_dims(node: Node) -> Tensor:
    shape, axis = node.x.type.shape, node.axis(1, node.x.type.rank + 1)
    return node.graph.reshape(node.x, (*shape[:axis], 1, *shape[axis:]))


@translates("TRANSPOSE")
def _transpose(node: Node) -> Tensor:
    return node.graph.transpose(node.x, node.integers(1, node.x.type.rank))


@translates("SLICE")
def _slice(node: Node) -> Tensor:
    shape, parts = node.x.type.shape, []
    for length, begin, size in zip(shape, node.integers(1, len(shape)), node.integers(2, len(shape)), strict=True):
        end = length if size == -1 else begin + size
        require(0 <= begin <= end <= length, f"{size} elements from {begin} do not lie in an axis of {length}")
        parts.append(slice(begin, end))
    return node.graph.slice(node.x, parts)


@translates("STRIDED_SLICE")
def _strided_slice(node: Node) -> Tensor:
    begins, lengths = node.integers(1), node.x.type.shape
    ends, steps = node.integers(2, len(begins)), node.integers(3, len(begins))
    masks = ("BeginMask", "EndMask", "EllipsisMask", "NewAxisMask", "ShrinkAxisMask")
    flags = [[node[mask] >> i & 1 for mask in masks] for i in range(len(begins))]
    spare = len(lengths) - sum(not (ellipsis or new) for _, _, ellipsis, new, _ in flags)
    require(spare >= 0 and all(steps), f"begins {begins} and strides {steps} do not fit {node.x.type}")
    parts: list[slice] = []
    shape: list[int] = []
    for begin, end, step, (no_begin, no_end, ellipsis, new, shrink) in zip(begins, ends, steps, flags, strict=True):
        if ellipsis:
            shape += lengths[len(parts) : len(parts) + spare]
            parts, spare = parts + [slice(None)] * spare, 0
        elif new:
            shape.append(1)
        elif shrink:
            at = 0 if no_begin else normal_axis(begin, lengths[len(parts)])
            parts.append(slice(at, at + 1))
        else:
            length = lengths[len(parts)]
            start = None if no_begin else begin
            stop = end + slice(start, None, step).indices(length)[0] if node["Offset"] else end
            parts.append(slice(start, None if no_end else stop, step))
            shape.append(len(range(length)[parts[-1]]))
    return _reshaped(node, node.graph.slice(node.x, parts), [*shape, *lengths[len(parts) :]])


@translates("REVERSE_V2")
def _reverse(node: Node) -> Tensor:
    axes = {normal_axis(axis, node.x.type.rank) for axis in node.integers(1)}
    return node.graph.slice(node.x, [slice(None, None, -1 if i in axes else 1) for i in range(node.x.type.rank)])


def _pieces(x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    length = x.type.shape[axis]
    require(sum(sizes) == length and min(sizes, default=0) >= 0, f"pieces of {sizes} do not fill an axis of {length}")
    ends = np.cumsum(sizes).tolist()
    return [_along(x, axis, slice(end - size, end)) for size, end in zip(sizes, ends, strict=True)]


@translates("SPLIT")
def _split(node: Node) -> list[Tensor]:
    x, count = node.input(1), len(node.operator.outputs)
    axis = node.axis(0, x.type.rank)
    return _pieces(x, axis, [x.type.shape[axis] // count] * count)


@translates("SPLIT_V")
def _split_v(node: Node) -> list[Tensor]:
    sizes, axis = node.integers(1, len(node.operator.outputs)), node.axis(2, node.x.type.rank)
    return _pieces(node.x, axis, [node.x.type.shape[axis] - sum(sizes) - 1 if n == -1 else n for n in sizes])


@translates("UNPACK")
def _unpack(node: Node) -> list[Tensor]:
    shape, axis = node.x.type.shape, normal_axis(node["Axis"], node.x.type.rank)
    pieces = _pieces(node.x, axis, [1] * len(node.operator.outputs))
    return [node.graph.reshape(piece, shape[:axis] + shape[axis + 1 :]) for piece in pieces]


@translates("PACK")
def _pack(node: Node) -> Tensor:
    g, shape, axis = node.graph, node.x.type.shape, normal_axis(node["Axis"], node.x.type.rank + 1)
    require(all(x.type.shape == shape for x in node.all_inputs()), "its inputs' shapes differ")
    parts = [g.reinterpret(x, node.result.quant) for x in node.all_inputs()]
    return g.concat([g.reshape(x, (*shape[:axis], 1, *shape[axis:])) for x in parts], axis)


@translates("CONCATENATION")
def _concatenation(node: Node) -> Tensor:
    parts = [fixed_point.rescaled_for_concat(node, x) if x.quant != node.result.quant else x for x in node.all_inputs()]
    return node.activated(node.graph.concat(parts, node["Axis"]))


@translates("PAD", "PADV2")
def _pad(node: Node) -> Tensor:
    g, widths = node.graph, node.pairs(1, node.x.type.rank)
    if node.optional(2) is None:
        return g.pad(g.reinterpret(node.x, node.result.quant), widths)
    require(node.constant(2).size == 1, "it pads with one value")
    value = node.real(node.input(2)).value
    assert value is not None
    return g.pad(node.x, widths, value.item())


@translates("MIRROR_PAD")
def _mirror_pad(node: Node) -> Tensor:
    widths = node.pairs(1, node.x.type.rank)
    return composites.pad_from_inside(node.graph, node.x, widths, "symmetric" if node["Mode"] else "reflect")


@translates("TILE")
def _tile(node: Node) -> Tensor:
    g, x = node.graph, node.x
    for axis, count in enumerate(node.integers(1, x.type.rank)):
        if count != 1:
            before, after = x.type.shape[:axis], x.type.shape[axis:]
            x = g.broadcast(g.reshape(x, (*before, 1, *after)), (*before, count, *after))
            x = g.reshape(x, (*before, count * after[0], *after[1:]))
    return x


@translates("BROADCAST_TO")
def _broadcast_to(node: Node) -> Tensor:
    return node.graph.broadcast(node.x, node.integers(1))


@translates("DEPTH_TO_SPACE")
def _depth_to_space(node: Node) -> Tensor:
    return composites.depth_to_space(node.graph, node.x, node["BlockSize"])


@translates("SPACE_TO_DEPTH")
def _space_to_depth(node: Node) -> Tensor:
    return composites.space_to_depth(node.graph, node.x, node["BlockSize"])


def _blocks(node: Node) -> tuple[Tensor, list[int], list[tuple[int, int]]]:
    """The image, block and margins of a move between space and batch. A sequence is an image one pixel wide."""
    x = node.x
    require(x.type.rank in (3, 4), f"it takes 3 or 4 axes, not {x.type}")
    block, margins = node.integers(1, x.type.rank - 2), node.pairs(2, x.type.rank - 2)
    require(min(block) >= 1 and np.min(margins) >= 0, f"block {block} with margins {margins} is not valid")
    if x.type.rank == 4:
        return x, block, margins
    return node.graph.reshape(x, (*x.type.shape[:2], 1, x.type.shape[2])), [*block, 1], [*margins, (0, 0)]


def _like_input(node: Node, image: Tensor) -> Tensor:
    batch, height, _, channels = image.type.shape
    return image if node.x.type.rank == 4 else node.graph.reshape(image, (batch, height, channels))


@translates("SPACE_TO_BATCH_ND")
def _space_to_batch(node: Node) -> Tensor:
    g, (x, (rows, columns), margins) = node.graph, _blocks(node)
    x = g.pad(x, [(0, 0), *margins, (0, 0)])
    batch, height, width, channels = x.type.shape
    x = g.transpose(
        g.reshape(x, (batch, height // rows, rows, width // columns, columns, channels)), (2, 4, 0, 1, 3, 5)
    )
    return _like_input(node, g.reshape(x, (batch * rows * columns, height // rows, width // columns, channels)))


@translates("BATCH_TO_SPACE_ND")
def _batch_to_space(node: Node) -> Tensor:
    g, (x, (rows, columns), ((top, bottom), (left, right))) = node.graph, _blocks(node)
    batch, height, width, channels = x.type.shape
    x = g.transpose(g.reshape(x, (rows, columns, -1, height, width, channels)), (2, 3, 0, 4, 1, 5))
    x = g.reshape(x, (batch // (rows * columns), height * rows, width * columns, channels))
    return _like_input(node, x[:, top : -bottom or None, left : -right or None])


@translates("GATHER")
def _gather(node: Node) -> Tensor:
    g, x, indices = node.graph, node.x, node.input(1)
    indices = g.cast(indices, "int32") if indices.dtype == "int16" else indices
    shape, axis = x.type.shape, normal_axis(node["Axis"], x.type.rank)
    batch = node["BatchDims"] + indices.type.rank * (node["BatchDims"] < 0)
    if batch == 0:
        return g.gather(x, indices, axis)
    require(0 < batch <= axis and indices.type.shape[:batch] == shape[:batch], f"batch_dims={batch} does not fit")
    # Each (batch, outer) row gathers from its own run of the flattened leading axes.
    rows, picks = math.prod(shape[:axis]), indices.type.shape[batch:]
    require(rows <= MAX_RANGE, f"{rows} batches are past the limit of {MAX_RANGE}")
    starts = (np.arange(rows) * shape[axis]).reshape(*shape[:axis], *[1] * len(picks)).astype(indices.dtype)
    indices = g.reshape(indices, (*shape[:batch], *[1] * (axis - batch), *picks))
    flat = g.map(composites.flat_index, g.constant(starts), indices, shape[axis], 1, rows * shape[axis])
    return g.gather(g.reshape(x, (rows * shape[axis], *shape[axis + 1 :])), flat)


@translates("GATHER_ND")
def _gather_nd(node: Node) -> Tensor:
    g, x, indices = node.graph, node.x, node.input(1)
    require(indices.type.rank and 1 <= indices.type.shape[-1] <= x.type.rank, f"{indices.type} cannot index {x.type}")
    indices = g.cast(indices, "int32") if indices.dtype == "int16" else indices
    return composites.gather_points(g, x, composites.coordinates_in(g, indices))


@translates("EMBEDDING_LOOKUP")
def _embedding_lookup(node: Node) -> Tensor:
    table = node.input(1)
    return node.graph.gather(table if table.dtype == node.result.dtype else node.real(table), node.x)


@translates("SHAPE")
def _shape(node: Node) -> Tensor:
    require(node.result.dtype in ("int32", "int64"), f"it gives int32 or int64, not {node.result.dtype}")
    return node.graph.constant(np.array(node.x.type.shape, node.result.dtype))


@translates("RANK")
def _rank(node: Node) -> Tensor:
    return node.graph.constant(np.int32(node.x.type.rank))


@translates("FILL")
def _fill(node: Node) -> Tensor:
    return node.graph.broadcast(node.input(1), node.integers(0))


@translates("ZEROS_LIKE")
def _zeros_like(node: Node) -> Tensor:
    return node.graph.broadcast(node.graph.constant(np.zeros((), node.x.dtype)), node.x.type.shape)


@translates("RANGE")
def _range(node: Node) -> Tensor:
    require(all(node.constant(i).size == 1 for i in range(3)), "its start, limit and step must be single numbers")
    start, limit, step = (node.constant(i).item() for i in range(3))
    require(step and 0 <= (limit - start) / step <= MAX_RANGE, f"{start} to {limit} by {step} is not a usable range")
    return node.graph.constant(np.arange(start, limit, step).astype(node.x.dtype))
