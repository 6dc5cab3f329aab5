"""Reductions and normalisations. They run on the axes where those are held."""

from collections.abc import Sequence

from dynfuse.importers.onnx.call import Call, operator
from dynfuse.importers.onnx.layout import Placed
from dynfuse.importers.onnx.operators.elementwise import along_channels, arithmetic, converted
from dynfuse.ir.errors import require
from dynfuse.ir.maths import Maths, Operand
from dynfuse.ir.types import broadcast_shapes, is_float, normal_axis

MAX_NEIGHBOURS = 64  # of a local response

# The activation before the reduction, the reduction, and the activation after it.
REDUCTIONS = {
    "ReduceL1": ("abs", "sum", None),
    "ReduceL2": ("square", "sum", "sqrt"),
    "ReduceLogSum": (None, "sum", "log"),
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


@operator("ArgMax", "ArgMin")
def argmax(call: Call) -> Placed:
    x = call.input()
    if call.node.operator == "ArgMin":  # the lowest integer has no negative, but every one has a complement
        x = x.holding(-x.tensor if is_float(x.dtype) else -x.tensor - 1)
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


def exp_below_peak(m: Maths, x: Operand) -> Operand:
    return m.where(x == 0.0, 0.0, m.exp(x))


def is_peak(m: Maths, x: Operand) -> Operand:
    return m.where(x == 0.0, 1.0, 0.0)


def log_of_sum(m: Maths, below: Operand, peaks: Operand) -> Operand:
    return m.log1p(below + (peaks - 1.0))


@operator("LogSoftmax")
def log_softmax(call: Call) -> Placed:
    """The peak's 1 stays out of the sum, where it would swallow a near-certain class's small logarithm."""
    require(is_float(call.input().dtype), f"it takes floats, not {call.input().dtype}")
    x = converted(call.input(), "float32")
    axes = _softmax_axes(call, x)
    x = arithmetic("sub", x, _reduced(x, "max", axes))
    below, peaks = (_reduced(x.holding(call.graph.map(f, x.tensor)), "sum", axes) for f in (exp_below_peak, is_peak))
    logarithm = below.holding(call.graph.map(log_of_sum, below.tensor, peaks.tensor))
    return converted(arithmetic("sub", x, logarithm), call.input().dtype)


def _normalized(call: Call, x: Placed, axes: Sequence[int]) -> Placed:
    require(axes, f"shape {x.shape} has no axes to normalise")
    return x.holding(call.graph.layer_norm(x.dense(), list(map(x.place, axes)), epsilon=call["epsilon"]))


@operator("LayerNormalization", outputs=3)
def layer_normalization(call: Call) -> list[Placed]:
    x = call.input()
    axes = range(normal_axis(call["axis"], x.rank), x.rank)
    if x.is_reordered:  # it must be read through indices anyway, and what follows will want these axes last
        x = x.arranged([*(axis for axis in x.order if axis not in axes), *(axis for axis in x.order if axis in axes)])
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
    """PyTorch writes a group norm as this between two reshapes. It is done on the image as that was held."""
    given = x = call.input()
    image = given.origin
    if image and min(x.rank, image.rank) > 2 and image.shape[0] == x.shape[0] and image.shape[1] % x.shape[1] == 0:
        x = image.reshaped((*x.shape[:2], image.shape[1] // x.shape[1], *image.shape[2:]))
    y = arithmetic("mul", _normalized(call, x, range(2, x.rank)), along_channels(call, call.value(1), x))
    return arithmetic("add", y, along_channels(call, call.value(2), x)).reshaped(given.shape)


@operator("GroupNormalization", layout="same")
def group_normalization(call: Call) -> Placed:
    """Before opset 21 the scale and the bias have a value for each group, and not for each channel."""
    x, groups = call.input(), call["num_groups"]
    require(x.rank >= 2 and groups > 0 and x.shape[1] % groups == 0, f"{groups} groups do not divide {x.shape}")
    split = x.reshaped((x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    y = _normalized(call, split, range(2, split.rank))
    y = y if call.opset < 21 else y.reshaped(x.shape)
    for position, name in ((1, "mul"), (2, "add")):
        y = arithmetic(name, y, along_channels(call, call.value(position), y))
    return y.reshaped(x.shape)


@operator("LpNormalization")
def lp_normalization(call: Call) -> Placed:
    x = call.input()
    require(is_float(x.dtype), f"it takes floats, not {x.dtype}")
    require(call["p"] in (1, 2), f"p={call['p']} must be 1 or 2")
    before, function, after = REDUCTIONS[f"ReduceL{call['p']}"]
    norm = _activated(_reduced(_activated(x, before), function, [call["axis"]]), after)
    return arithmetic("div", x, norm.holding(call.graph.map(one_for_zero, norm.tensor)))


def one_for_zero(m: Maths, x: Operand) -> Operand:
    return m.where(x == 0.0, 1.0, x)


@operator("LRN", layout="image")
def local_response_normalization(call: Call) -> Placed:
    x, size = call.input().channels_last(), call["size"]
    require(0 < size <= MAX_NEIGHBOURS and is_float(x.dtype), f"it takes floats and 1 to {MAX_NEIGHBOURS} channels")
    graph, pixels = call.graph, converted(x, "float32").dense()
    squares = graph.pad(graph.activation(pixels, "square"), [*[(0, 0)] * (x.rank - 1), ((size - 1) // 2, size // 2)])
    total, *others = (squares[(*[slice(None)] * (x.rank - 1), slice(n, n + x.shape[1]))] for n in range(size))
    spread = sum(others, total) * (call["alpha"] / size) + call["bias"]
    return converted(x.holding(pixels * graph.arithmetic("pow", spread, -call["beta"])), x.dtype)
