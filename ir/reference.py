"""What each component means, in NumPy. It folds constants and checks kernels; it never stands in for one.

Floats are summed in float64 and integers in int64. Only elementwise formulas are shared with the generator.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import singledispatch

import numpy as np

from dynfuse.ir.components import views
from dynfuse.ir.components.base import Component
from dynfuse.ir.components.contractions import Conv2d, Gemm
from dynfuse.ir.components.maps import Map, Types
from dynfuse.ir.components.reductions import ArgMax, Normalize, Reduce, Softmax
from dynfuse.ir.components.stencils import DepthwiseConv2d, Pool, Resize
from dynfuse.ir.dag import Dag, Tensor
from dynfuse.ir.errors import require
from dynfuse.ir.maths import NumpyMaths
from dynfuse.ir.types import BYTES, Array, TensorType, integer_range, is_float, working_dtype
from dynfuse.ir.window import Slide

MATHS = NumpyMaths()


def run(graph: Dag, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """The graph's outputs by name."""
    if not graph.is_static:
        graph = graph.specialised({name: array.shape for name, array in inputs.items()})
    values = trace(graph, inputs)
    return {name: values[tensor] for name, tensor in graph.outputs.items()}


def trace(graph: Dag, inputs: Mapping[str, Array]) -> dict[Tensor, Array]:
    """The value of every live tensor."""
    values: dict[Tensor, Array] = {}
    for tensor in graph.live():
        if tensor.component:
            values[tensor] = evaluate(tensor.component, tensor.input_types, [values[x] for x in tensor.inputs])
        else:
            values[tensor] = np.asarray(inputs[tensor.name]) if tensor.value is None else tensor.value
    return values


def constant_value(x: Tensor) -> Array:
    """The value of a tensor that depends on no input."""
    if x.component is None:
        return np.asarray(x.value)
    return evaluate(x.component, x.input_types, [constant_value(source) for source in x.inputs])


def evaluate(component: Component, types: Types, arrays: Sequence[Array]) -> Array:
    result = component.result_type(*types)
    if not result.size:
        return np.empty(result.shape, result.dtype)
    with np.errstate(all="ignore"):
        return np.array(np.broadcast_to(_compute(component, types, *arrays), result.shape)).astype(
            result.dtype, copy=False
        )


def tabulate(x: TensorType, steps: Sequence[Component]) -> Array:
    """The result of a chain of maps for each value of an 8-bit type, lowest first."""
    low, high = integer_range(x.dtype)
    values, x = np.arange(low, high + 1).astype(x.dtype), x.with_shape((256,))
    for step in steps:
        values, x = evaluate(step, (x,), [values]), step.result_type(x)
    return values


def check_indices(indices: Array, length: int) -> None:
    bad = indices[(indices < -length) | (indices >= length)]
    require(not bad.size, f"gather: index {bad[:1].tolist()} is out of range for an axis of {length}")


@singledispatch
def _compute(component: Component, types: Types, *arrays: Array) -> Array:
    raise NotImplementedError(component)


@_compute.register
def _map(component: Map, types: Types, *arrays: Array) -> Array:
    operands = (array.astype(working_dtype(x.dtype)) for array, x in zip(arrays, types, strict=True))
    return np.asarray(component.formula(MATHS, types, *operands))


def _centred(array: Array, x: TensorType, channel_axis: int = -1) -> Array:
    """Without its zero point, in a type that sums exactly. float64 does so for 8-bit products, and is faster."""
    wide = array.astype(np.float64 if is_float(x.dtype) or x.dtype in BYTES else np.int64)
    return wide - x.quant.along(channel_axis).spread(x.quant.zero_points, x.rank) if x.quant else wide


def _with_bias(sums: Array, x: TensorType, bias: Sequence[Array]) -> Array:
    if is_float(x.dtype):
        return sums + bias[0] if bias else sums
    sums = sums.astype(np.int64)
    return np.asarray(MATHS.add_saturating(sums.astype(np.int32), bias[0])) if bias else sums


def _taps(image: Array, rows: Slide, columns: Slide, fill: float) -> Iterator[tuple[int, int, Array]]:
    """For each tap of the window, the input that it meets at every output."""
    widths = ((0, 0), (rows.before, rows.overhang), (columns.before, columns.overhang), (0, 0))
    padded = np.pad(image, widths, constant_values=fill)
    for y, x in np.ndindex(rows.size, columns.size):
        shifted = padded[:, y * rows.dilation :: rows.stride, x * columns.dilation :: columns.stride]
        yield y, x, shifted[:, : rows.output, : columns.output]


@_compute.register
def _conv(component: Conv2d, types: Types, *arrays: Array) -> Array:
    filters = np.split(_centred(arrays[1], types[1], 0), component.groups)
    images = np.split(_centred(arrays[0], types[0]), component.groups, axis=3)
    sums = [
        sum(tap @ weights[:, y, x].T for y, x, tap in _taps(image, *component.slides(*types), 0))
        for image, weights in zip(images, filters, strict=True)
    ]
    return _with_bias(np.concatenate(sums, axis=3), types[0], arrays[2:])


@_compute.register
def _gemm(component: Gemm, types: Types, *arrays: Array) -> Array:
    return _with_bias(_centred(arrays[0], types[0]) @ _centred(arrays[1], types[1]), types[0], arrays[2:])


@_compute.register
def _depthwise(component: DepthwiseConv2d, types: Types, *arrays: Array) -> Array:
    weights = _centred(arrays[1], types[1])
    image = _centred(arrays[0], types[0]).repeat(weights.shape[2] // arrays[0].shape[3], axis=3)
    sums = sum(tap * weights[y, x] for y, x, tap in _taps(image, *component.slides(*types), 0))
    return _with_bias(np.asarray(sums), types[0], arrays[2:])


@_compute.register
def _pool(component: Pool, types: Types, *arrays: Array) -> Array:
    (x,), (rows, columns) = types, component.slides(*types)
    if component.function == "max":
        lowest = -np.inf if is_float(x.dtype) else integer_range(x.dtype)[0]
        return np.asarray(np.max([tap for _, _, tap in _taps(arrays[0], rows, columns, lowest)], axis=0))
    sums = np.asarray(sum(tap for _, _, tap in _taps(_centred(arrays[0], x), rows, columns, 0)))
    if component.function == "sum":
        return sums
    counts = np.outer(rows.counts(component.count_padding), columns.counts(component.count_padding))[..., None]
    counts = np.maximum(counts, 1)  # a window wholly in the padding averages to zero
    if is_float(x.dtype):
        return np.asarray(sums / counts)
    sums += counts * x.zero_point
    return np.asarray(np.sign(sums) * ((np.abs(sums) + counts // 2) // counts))


@_compute.register
def _resize(component: Resize, types: Types, *arrays: Array) -> Array:
    (x,) = types
    (top, bottom, down), (left, right, across) = component.samples(x, 0), component.samples(x, 1)
    image = arrays[0].astype(working_dtype(x.dtype))
    if component.mode == "nearest":
        return image[:, top][:, :, left]
    corners = [image[:, rows][:, :, columns] for columns in (left, right) for rows in (top, bottom)]
    weights = MATHS.constant(down[:, None, None]), MATHS.constant(across[:, None])
    return np.asarray(component.blend(MATHS, x.dtype, corners, *weights))


@_compute.register
def _reduce(component: Reduce, types: Types, *arrays: Array) -> Array:
    (x,), (array,) = types, arrays
    if component.function in ("max", "min"):
        low, high = (-np.inf, np.inf) if is_float(x.dtype) else integer_range(x.dtype)
        extreme, initial = (np.maximum, low) if component.function == "max" else (np.minimum, high)
        return np.asarray(extreme.reduce(array, component.axes, keepdims=True, initial=initial))
    sums = _centred(array, x).sum(component.axes, keepdims=True)
    if is_float(x.dtype):
        return np.asarray(sums / component.length(x) if component.function == "mean" else sums)
    sums = sums.astype(np.int64).astype(working_dtype(x.dtype))
    return np.asarray(MATHS.quotient(sums, component.length(x)) if component.function == "mean" else sums)


@_compute.register
def _argmax(component: ArgMax, types: Types, *arrays: Array) -> Array:
    (axis,), (array,) = component.axes, arrays
    if component.last:
        return np.asarray(array.shape[axis] - 1 - np.flip(array, axis).argmax(axis, keepdims=True))
    return np.asarray(array.argmax(axis, keepdims=True))


@_compute.register
def _softmax(component: Softmax, types: Types, *arrays: Array) -> Array:
    (x,), axes = types, component.axes
    wide = arrays[0].astype(np.float64)
    below = wide.max(axes, keepdims=True) - wide
    if is_float(x.dtype):
        powers = np.exp(-below * component.beta)
        return np.asarray(powers / powers.sum(axes, keepdims=True))
    entries = component.table(x)[below.astype(int)]
    high, low = (half.sum(axes, keepdims=True) for half in np.divmod(entries, 2 ** component.half_bits(x)))
    return np.asarray(component.share(MATHS, x, entries, high, low))


@_compute.register
def _normalize(component: Normalize, types: Types, *arrays: Array) -> Array:
    wide, axes = arrays[0].astype(np.float64), component.axes
    return np.asarray(
        (wide - wide.mean(axes, keepdims=True)) / np.sqrt(wide.var(axes, keepdims=True) + component.epsilon)
    )


@_compute.register
def _view(component: views.View, types: Types, *arrays: Array) -> Array:
    array = arrays[0]
    match component:
        case views.Reshape():
            return array.reshape(component.result_type(*types).shape)
        case views.Transpose(axes):
            return array.transpose(axes)
        case views.Slice(slices):
            return np.asarray(array[slices])
        case views.Patches(rows, columns):
            down, across = rows.taps() + rows.before, columns.taps() + columns.before
            return array[:, down[:, None, :, None], across[None, :, None, :]]
        case views.Pad(widths, value):
            return np.pad(array, widths, constant_values=value) if widths else array
        case views.Concat(axis):
            return np.concatenate(arrays, axis)
        case views.Gather(axis):
            check_indices(arrays[1], array.shape[axis])
            return np.asarray(array.take(arrays[1], axis))
    return array  # a broadcast or a reinterpretation
