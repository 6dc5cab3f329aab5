"""Reductions and normalisations. They run on the axes where those are held."""

from collections.abc import Sequence

from dynfuse.importers.onnx.call import Call, operator
from dynfuse.importers.onnx.layout import Placed
from dynfuse.importers.onnx.operators.elementwise import along_channels, arithmetic, converted
from dynfuse.ir.errors import require
from dynfuse.ir.types import broadcast_shapes, normal_axis

# The activation before the reduction, the reduction, and the activation after it.
REDUCTIONS = {
    "ReduceL1": ("abs", "sum", None),
    "ReduceL2": ("square", "sum", "sqrt"),
    "ReduceMax": (None, "max", None),
    "ReduceMean": (None, "mean", None),
    "ReduceMin": (None, "min", None),
    "ReduceSum": (None, "sum", None),
    "ReduceSumSquare": ("square", "sum", None),
}


def _activated(x: Placed, function: str | None) -> Placed:
    return x.holding(x.tensor.graph.activation(x.tensor, function)) if function else x


def _reduced(x: Placed, function: str, axes: Sequence[int]) -> Placed:
    if not axes:
        return x
    return Placed.of(x.tensor.graph.reduce(x.dense(), function, list(map(x.place, axes)), keepdims=True), x.order)


def _kept(call: Call, x: Placed, axes: Sequence[int]) -> Placed:
    return x if call["keepdims"] else x.reshaped([size for axis, size in enumerate(x.shape) if axis not in axes])


@operator(*REDUCTIONS, deciding=(1,))
def reduce(call: Call) -> Placed:
    x, (before, function, after) = call.input(), REDUCTIONS[call.node.operator]
    axes = call.reduced_axes(x.rank)
    return _kept(call, _activated(_reduced(_activated(x, before), function, axes), after), axes)


@operator("GlobalAveragePool", "GlobalMaxPool", layout="image")
def global_pool(call: Call) -> Placed:
    x = call.input().channels_last()
    return _reduced(x, "max" if call.node.operator == "GlobalMaxPool" else "mean", range(2, x.rank))


@operator("ArgMax")
def argmax(call: Call) -> Placed:
    x = call.input()
    axis = normal_axis(call["axis"], x.rank)
    result = call.graph.argmax(x.dense(), x.place(axis), keepdims=True, last=bool(call.get("select_last_index")))
    return _kept(call, Placed.of(result, x.order), [axis])


def _softmax_axes(call: Call, x: Placed) -> Sequence[int]:
    """Before opset 13, the input is seen as a matrix that is split at `axis`."""
    axis = normal_axis(call["axis"], x.rank)
    axes = range(axis, x.rank) if call.opset < 13 else [axis]
    return [own for own in axes if x.shape[own] != 1] or [axis]


@operator("Softmax")
def softmax(call: Call) -> Placed:
    x = call.input()
    return x.holding(call.graph.softmax(x.dense(), list(map(x.place, _softmax_axes(call, x)))))


@operator("LogSoftmax")
def log_softmax(call: Call) -> Placed:
    x = call.input()
    axes = _softmax_axes(call, x)
    x = arithmetic("sub", x, _reduced(x, "max", axes))
    return arithmetic("sub", x, _activated(_reduced(_activated(x, "exp"), "sum", axes), "log"))


def _normalized(call: Call, x: Placed, axes: Sequence[int]) -> Placed:
    require(axes, f"shape {x.shape} has no axes to normalise")
    return x.holding(call.graph.layer_norm(x.dense(), list(map(x.place, axes)), epsilon=call["epsilon"]))


@operator("LayerNormalization", outputs=3)
def layer_normalization(call: Call) -> list[Placed]:
    x = call.input()
    axes = range(normal_axis(call["axis"], x.rank), x.rank)
    y = _normalized(call, x, axes)
    for position, name in ((1, "mul"), (2, "add"))[: 1 + call.has(2)]:
        parameter = call.input(position)
        require(broadcast_shapes(x.shape, parameter.shape) == x.shape, f"{parameter.shape} does not fit {x.shape}")
        y = arithmetic(name, y, parameter)
    if not (call.wants(1) or call.wants(2)):
        return [y]
    x = converted(x, "float32")
    mean = _reduced(x, "mean", axes)
    variance = _reduced(_activated(arithmetic("sub", x, mean), "square"), "mean", axes)
    return [y, mean, _activated(variance.holding(variance.tensor + call["epsilon"]), "rsqrt")]


@operator("InstanceNormalization", layout="same")
def instance_normalization(call: Call) -> Placed:
    x = call.input()
    y = arithmetic("mul", _normalized(call, x, range(2, x.rank)), along_channels(call, call.value(1), x))
    return arithmetic("add", y, along_channels(call, call.value(2), x))
