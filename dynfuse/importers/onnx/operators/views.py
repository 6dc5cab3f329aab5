"""Operators that only move elements."""

import math
from collections.abc import Mapping
from itertools import accumulate, pairwise

from dynfuse.importers.batch import keeping_batch
from dynfuse.importers.onnx.call import Call, distinct_axes, operator
from dynfuse.importers.onnx.layout import Placed, channels_last, leader, reshape
from dynfuse.ir import composites, reference
from dynfuse.ir.errors import require
from dynfuse.ir.types import broadcast_shapes, ceil_div, normal_axis


def sliced(x: Placed, slices: Mapping[int, slice]) -> Placed:
    """`slices` is keyed by the file's axes."""
    if all(range(x.shape[axis])[part] == range(x.shape[axis]) for axis, part in slices.items()):
        return x
    return Placed.of(x.dense()[tuple(slices.get(axis, slice(None)) for axis in x.order)], x.order)


@operator("Reshape", deciding=(1,))
def reshape_to(call: Call) -> Placed:
    x, shape = call.input(), call.integers(1) or []
    if not call.get("allowzero"):
        require(0 not in shape[x.rank :], f"{shape} copies a size from an axis that {x.shape} lacks")
        shape = [size or x.shape[axis] for axis, size in enumerate(shape)]
    if shape.count(-1) == 1 and (rest := -math.prod(shape)) > 0:
        shape[shape.index(-1)] = math.prod(x.shape) // rest
    return x.reshaped(keeping_batch(shape, x.shape, call.batch))


@operator("Flatten")
def flatten(call: Call) -> Placed:
    x, axis = call.input(), call["axis"]
    require(abs(axis) <= x.rank, f"axis {axis} is out of range for rank {x.rank}")
    return x.reshaped((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze", deciding=(1,))
def squeeze(call: Call) -> Placed:
    x, given = call.input(), call.integers(1, "axes")
    axes = distinct_axes(given, x.rank) if given else [axis for axis, size in enumerate(x.shape) if size == 1]
    require(all(x.shape[axis] == 1 for axis in axes), f"the axes {axes} of {x.shape} are not all of size 1")
    return x.reshaped([size for axis, size in enumerate(x.shape) if axis not in axes])


@operator("Unsqueeze", deciding=(1,))
def unsqueeze(call: Call) -> Placed:
    x, given = call.input(), call.integers(1, "axes") or []
    shape = list(x.shape)
    for axis in sorted(distinct_axes(given, x.rank + len(given))):
        shape.insert(axis, 1)
    return x.reshaped(shape)


@operator("Transpose")
def transpose(call: Call) -> Placed:
    x = call.input()
    return x.transposed(call.get("perm") or range(x.rank)[::-1])


@operator("Concat", layout="same")
def concat(call: Call) -> Placed:
    parts = call.inputs()
    parts = [x for x in parts if x.shape != (0,)] or parts  # PyTorch joins an empty vector to anything
    require(len({x.rank for x in parts}) == 1, f"the ranks of {[x.shape for x in parts]} differ")
    lead = leader(parts)
    axis, tensors = lead.place(call["axis"]), [x.arranged(lead.order).dense() for x in parts]
    return Placed.of(call.graph.concat(tensors, axis), lead.order) if len(parts) > 1 else lead


@operator("Split", deciding=(1,), outputs=None)
def split(call: Call) -> list[Placed]:
    x, count = call.input(), len(call.node.outputs)
    axis = normal_axis(call["axis"], x.rank)
    length, share = x.shape[axis], ceil_div(x.shape[axis], count)
    sizes = call.integers(1, "split") or [min(share, max(length - share * part, 0)) for part in range(count)]
    require(
        len(sizes) == call.get("num_outputs", count) == count and min(sizes) >= 0 and sum(sizes) == length,
        f"{sizes} does not split an axis of {length} into {count} outputs",
    )
    return [sliced(x, {axis: slice(*ends)}) for ends in pairwise(accumulate(sizes, initial=0))]


@operator("Slice", deciding=(1, 2, 3, 4), layout="same")
def strided_slice(call: Call) -> Placed:
    x, starts, ends = call.input(), call.integers(1, "starts") or [], call.integers(2, "ends") or []
    axes = distinct_axes(call.integers(3, "axes") or range(len(starts)), x.rank)
    steps = call.integers(4) or [1] * len(starts)
    require(len(starts) == len(ends) == len(axes) == len(steps), "its starts, ends, axes and steps differ in length")
    require(all(steps), "a step cannot be 0")
    slices = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Going backwards from before the start, ONNX begins at the first element, where Python takes nothing.
        kept = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        step = step if len(kept) > 1 else 1
        stop = kept.start + len(kept) * step
        slices[axis] = slice(kept.start, stop if stop >= 0 else None, step) if kept else slice(0, 0)
    return sliced(x, slices)


@operator("Pad", deciding=(1, 2, 3), layout="same")
def pad(call: Call) -> Placed:
    x, pads, mode = call.input(), call.integers(1, "pads") or [], call["mode"]
    axes = distinct_axes(call.integers(3) or range(x.rank), x.rank)
    require(len(pads) == 2 * len(axes), f"{len(pads)} pads do not fit {len(axes)} axes")
    pairs = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    require(all(x.shape[axis] + sum(pair) >= 0 for axis, pair in pairs.items()), f"{pads} crop more than {x.shape}")
    # Negative pads crop first. A crop that goes past the far end eats into that end's padding.
    crops, widths = {}, dict.fromkeys(range(x.rank), (0, 0))
    for axis, (before, after) in pairs.items():
        crops[axis] = slice(max(-before, 0), max(x.shape[axis] + min(after, 0), 0))
        total = x.shape[axis] + before + after - len(range(x.shape[axis])[crops[axis]])
        widths[axis] = min(max(before, 0), total), total - min(max(before, 0), total)
    x = sliced(x, crops)
    held = [widths[axis] for axis in x.order]
    if not any(map(any, held)):
        return x
    if mode == "constant":
        return Placed.of(call.graph.pad(x.dense(), held, call.number(2, call.get("value", 0))), x.order)
    return Placed.of(composites.pad_from_inside(call.graph, x.dense(), held, mode), x.order)


@operator("Gather")
def gather(call: Call) -> Placed:
    x, indices, known = call.input(), call.input(1), call.known(1)
    axis = normal_axis(call["axis"], x.rank)
    if known is not None and known.size == 1 and known.dtype.kind == "i":
        reference.check_indices(known.ravel(), x.shape[axis])
        index = known.item() % x.shape[axis]
        shape = (*x.shape[:axis], *known.shape, *x.shape[axis + 1 :])
        return sliced(x, {axis: slice(index, index + 1)}).reshaped(shape)
    order: list[int] = []
    for own in x.order:
        order += range(axis, axis + indices.rank) if own == axis else [own if own < axis else own + indices.rank - 1]
    return Placed.of(call.graph.gather(x.dense(), indices.in_file_order(), x.place(axis)), order)


@operator("Expand", deciding=(1,))
def expand(call: Call) -> Placed:
    x, given = call.input(), tuple(call.integers(1) or ())
    require(min(given, default=0) >= 0, f"{given} has a negative size")
    shape = broadcast_shapes(x.shape, given)
    x = x.with_rank(len(shape))
    if x.shape == shape:
        return x
    return Placed.of(call.graph.broadcast(x.dense(), [shape[axis] for axis in x.order]), x.order)


@operator("Tile", deciding=(1,))
def tile(call: Call) -> Placed:
    x, repeats = call.input(), call.integers(1) or []
    require(len(repeats) == x.rank, f"{repeats} must hold one count for each axis of {x.shape}")
    for axis, count in enumerate(repeats):
        if count != 1:
            place = x.place(axis)
            outer, (length, *inner) = x.held_shape[:place], x.held_shape[place:]
            copies = call.graph.broadcast(reshape(x.tensor, (*outer, 1, length, *inner)), (count, length, *inner))
            x = Placed.of(reshape(copies, (*outer, count * length, *inner)), x.order)
    return x


@operator("DepthToSpace", layout="image")
def depth_to_space(call: Call) -> Placed:
    x, mode = call.input().channels_last().dense(), call.get("mode", "DCR")
    require(mode in ("DCR", "CRD"), f"mode {mode!r} must be DCR or CRD")
    result = composites.depth_to_space(call.graph, x, call["blocksize"], blocks_first=mode == "DCR")
    return Placed.of(result, channels_last(4))


@operator("SpaceToDepth", layout="image")
def space_to_depth(call: Call) -> Placed:
    x, mode = call.input().channels_last().dense(), call.get("mode", "DCR")
    require(mode == "DCR", f"mode {mode!r} is not supported; DCR is")
    return Placed.of(composites.space_to_depth(call.graph, x, call["blocksize"]), channels_last(4))
