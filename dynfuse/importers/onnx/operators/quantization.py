"""Operators into, out of and on 8-bit integers."""

from collections.abc import Callable, Sequence

import numpy as np

from dynfuse.importers.onnx.call import Call, operator
from dynfuse.importers.onnx.layout import Placed, reinterpret
from dynfuse.importers.onnx.operators.elementwise import arithmetic, converted
from dynfuse.importers.onnx.operators.products import multiply
from dynfuse.importers.onnx.operators.windows import convolve
from dynfuse.importers.onnx.reading import dtype_of
from dynfuse.ir.errors import Error, require
from dynfuse.ir.formulas import confine
from dynfuse.ir.maths import Maths, Operand
from dynfuse.ir.types import BYTES, Array, Quant, ceil_div, is_float, normal_axis


def _quant(call: Call, scale: int | None, zero_point: int, axis: int | None = None) -> Quant:
    """From the inputs at these positions."""
    scales = np.ones(1) if scale is None else call.constant(scale)
    zeros = call.constant(zero_point) if call.has(zero_point) else np.zeros(1, np.int32)
    try:
        require(all(array.shape[-1:] in ((), (array.size,)) for array in (scales, zeros)), "it must be a vector")
        require(np.can_cast(zeros.dtype, np.int32), f"a zero point cannot be {zeros.dtype}")
        return Quant(scales, zeros, axis)
    except Error as problem:
        raise Error(f"the quantisation in {call.node.inputs[scale or zero_point]!r}: {problem}") from None


def _linear_quant(call: Call, x: Placed) -> tuple[Placed, Quant]:
    """The quantisation of a QuantizeLinear or DequantizeLinear, and `x` held so that it applies."""
    if call.constant(1).size == 1:
        return x, _quant(call, 1, 2)
    return x.holding(x.dense()), _quant(call, 1, 2, x.place(call.get("axis", 1)))


@operator("QuantizeLinear", deciding=(1, 2), layout="same")
def quantize_linear(call: Call) -> Placed:
    require(not call.get("block_size"), "quantising in blocks is not supported")
    dtype = call.constant(2).dtype if call.has(2) else dtype_of(call.get("output_dtype") or 2)
    x = call.input()
    x, quant = _linear_quant(call, x if is_float(x.dtype) else converted(x, "float32"))
    result = call.graph.quantize(x.tensor, quant, dtype)
    return x.holding(result if quant.channels == 1 else reinterpret(result, None))


@operator("DequantizeLinear", deciding=(1, 2), layout="same", folds=False)
def dequantize_linear(call: Call) -> Placed:
    """Weights are not folded, so that the operators that read them can run in integers."""
    dtype = (dtype_of(call["output_dtype"]) if call.get("output_dtype") else call.constant(1).dtype).name
    x = call.input()
    require(not is_float(x.dtype), f"it takes integers, not {x.dtype}")
    if call.get("block_size"):
        x = converted(x, "float32")
        x = arithmetic("sub", x, _blocks(call, call.constant(2), x)) if call.has(2) else x
        return converted(arithmetic("mul", x, _blocks(call, call.constant(1), x)), dtype)
    x, quant = _linear_quant(call, x)
    return x.holding(call.graph.dequantize(reinterpret(x.tensor, quant), dtype))


def _blocks(call: Call, values: Array, x: Placed) -> Placed:
    """A value for each element of `x`, from one for each block."""
    axis, block = normal_axis(call["axis"], x.rank), call["block_size"]
    shape = (*x.shape[:axis], ceil_div(x.shape[axis], block), *x.shape[axis + 1 :])
    require(values.shape == shape, f"blocks of {block} need parameters of shape {shape}, not {values.shape}")
    owners = np.arange(x.shape[axis]) // block
    return Placed.of(call.graph.gather(values.astype(np.float32), owners, axis))


def _bytes(call: Call, *positions: int) -> list[Placed]:
    operands = [call.input(position) for position in positions]
    require(all(x.dtype in BYTES for x in operands), f"it takes uint8 or int8, not {[x.dtype for x in operands]}")
    return operands


def _requantized(call: Call, sums: Placed) -> Placed:
    quant = _quant(call, 6, 7)
    require(quant.channels == 1, "the result needs one scale and zero point")
    return sums.holding(call.graph.quantize(sums.tensor, quant, call.constant(7).dtype, rounding="float"))


def _plain(sums: Placed) -> Placed:
    return sums.holding(reinterpret(sums.tensor, None))


@operator("QLinearConv", deciding=(1, 2, 4, 5, 6, 7), layout="image")
def qlinear_conv(call: Call) -> Placed:
    (x, weights), bias = _bytes(call, 0, 3), call.input(8).in_file_order() if call.has(8) else None
    return _requantized(call, convolve(call, x, weights, bias, (_quant(call, 1, 2), _quant(call, 4, 5, 0))))


def _integer_product(call: Call, product: Callable[[Placed, Placed, Sequence[Quant]], Placed], axis: int) -> Placed:
    """A zero point that arrives at run time is taken off the sums: the product of ones gives its share of each."""
    (x, weights), own = _bytes(call, 0, 1), _quant(call, None, 3, axis)
    if not call.has(2) or call.known(2) is not None:
        return _plain(product(x, weights, (_quant(call, None, 2), own)))
    zero = converted(call.input(2), "int32").reshaped(())
    ones = Placed.of(call.graph.broadcast(call.graph.constant(np.ones((), x.dtype)), x.held_shape), x.order)
    sums, shares = (_plain(product(operand, weights, (Quant(1), own))) for operand in (x, ones))
    return arithmetic("sub", sums, arithmetic("mul", shares, zero))


@operator("ConvInteger", deciding=(3,), layout="image")
def conv_integer(call: Call) -> Placed:
    return _integer_product(call, lambda x, weights, quants: convolve(call, x, weights, None, quants), 0)


@operator("QLinearMatMul", deciding=(1, 2, 4, 5, 6, 7))
def qlinear_matmul(call: Call) -> Placed:
    a, b = _bytes(call, 0, 3)
    return _requantized(call, multiply(call, a, b, None, (_quant(call, 1, 2), _quant(call, 4, 5, -1))))


@operator("MatMulInteger", deciding=(3,))
def matmul_integer(call: Call) -> Placed:
    return _integer_product(call, lambda a, b, quants: multiply(call, a, b, None, quants), -1)


def steps_of(m: Maths, x: Operand, scale: Operand, zero: Operand) -> Operand:
    return m.clip(m.nearest_int(confine(m, x / scale, -512, 512)) + m.convert(zero, "int32"), 0, 255)


def step_size(m: Maths, low: Operand, high: Operand) -> Operand:
    return m.where(high == low, 1.0, (high - low) / 255.0)


@operator("DynamicQuantizeLinear", layout="same", outputs=3)
def dynamic_quantize_linear(call: Call) -> list[Placed]:
    graph, x = call.graph, call.input()
    require(x.dtype == "float32", f"it takes float32, not {x.dtype}")
    low, high = graph.clamp(graph.reduce(x.tensor, "min"), high=0), graph.clamp(graph.reduce(x.tensor, "max"), low=0)
    scale = graph.map(step_size, low, high)
    zero = graph.map(steps_of, -low, scale, 0)
    stored = graph.cast(graph.map(steps_of, x.tensor, scale, zero), "uint8")
    return [x.holding(stored), Placed.of(scale), Placed.of(graph.cast(zero, "uint8"))]
