"""Operators whose results are known while importing: constants, and exporters' arithmetic and branches on shapes."""

import math

import numpy as np

from dynfuse.importers.onnx.call import MAX_FOLDED, Call, Value, operator
from dynfuse.ir.errors import require
from dynfuse.ir.types import Array, TensorType, normal_axis

FUNCTIONS: dict[str, np.ufunc] = {"Cos": np.cos, "Sin": np.sin}
LITERALS = {
    "value": None,
    "value_float": "float32",
    "value_floats": "float32",
    "value_int": "int64",
    "value_ints": "int64",
}


@operator("Constant")
def constant(call: Call) -> Array:
    given = list(call.node.attributes)
    require(len(given) == 1 and given[0] in LITERALS, f"it needs one of {', '.join(LITERALS)}, not {given}")
    return np.asarray(call[given[0]], LITERALS[given[0]])


@operator("Shape", reads_values=False)
def shape(call: Call) -> Array:
    return np.array(call.value(0).shape[call.get("start") : call.get("end")], np.int64)


@operator("Size", reads_values=False)
def size(call: Call) -> Array:
    return np.array(math.prod(call.value(0).shape), np.int64)


@operator("ConstantOfShape", deciding=(0,))
def constant_of_shape(call: Call) -> Array:
    value = call.get("value", np.zeros((), np.float32))
    return np.broadcast_to(value.reshape(()), TensorType(tuple(call.integers(0) or ()), "float32").shape)


@operator("Range", deciding=(0, 1, 2))
def arange(call: Call) -> Array:
    dtype = call.constant(0).dtype
    require(all(call.constant(position).dtype.kind in "if" for position in range(3)), "it takes signed numbers")
    start, limit, step = (call.number(position) for position in range(3))
    require(
        step and -math.inf < (limit - start) / step <= MAX_FOLDED,
        f"{start} to {limit} in steps of {step} must be at most {MAX_FOLDED} numbers",
    )
    return np.asarray(start + np.arange(max(math.ceil((limit - start) / step), 0)) * step, dtype)


@operator("If", deciding=(0,), outputs=None, folds=False)
def branch(call: Call) -> list[Value]:
    results = call.follow(call["then_branch" if call.number(0) else "else_branch"])
    require(len(results) == len(call.node.outputs), f"its branch gives {len(results)} outputs")
    return results


def _numbers(call: Call) -> Array:
    array = call.constant(0)
    require(array.dtype != bool, "it takes numbers")
    return array


@operator(*FUNCTIONS, constants_only=True)
def function(call: Call) -> Array:
    x = _numbers(call)
    return np.asarray(FUNCTIONS[call.node.operator](x), x.dtype)


@operator("ReduceProd", constants_only=True)
def product(call: Call) -> Array:
    x = _numbers(call)
    return np.asarray(x.prod(tuple(call.reduced_axes(x.ndim)), x.dtype, keepdims=bool(call["keepdims"])))


@operator("CumSum", constants_only=True)
def running_sum(call: Call) -> Array:
    x = _numbers(call)
    axis = normal_axis(call.number(1, 0), x.ndim)
    sums = np.flip(np.flip(x, axis).cumsum(axis, x.dtype), axis) if call["reverse"] else x.cumsum(axis, x.dtype)
    return np.asarray(sums - x if call["exclusive"] else sums)
