"""Matrix products."""

from collections.abc import Sequence

from dynfuse.importers.onnx.call import Call, operator
from dynfuse.importers.onnx.layout import Placed, reinterpret, reshape
from dynfuse.importers.onnx.operators.elementwise import arithmetic
from dynfuse.ir.dag import Tensor
from dynfuse.ir.errors import require
from dynfuse.ir.types import Quant, broadcast_shapes, is_float


def multiply(call: Call, a: Placed, b: Placed, bias: Tensor | None = None, quants: Sequence[Quant] = ()) -> Placed:
    """As NumPy's matmul. `quants` are those of 8-bit operands."""
    require(a.rank and b.rank, "it cannot multiply a scalar")
    require(quants or a.dtype == b.dtype, f"{a.dtype} and {b.dtype} differ")
    rows, columns = a.with_rank(max(a.rank, 2)), b if b.rank > 1 else b.reshaped((*b.shape, 1))
    last = rows.rank - 1
    # One matrix multiplies every row alike, so the rows may stay in any order.
    rows = rows.arranged([*(axis for axis in rows.order if axis != last), last] if b.rank <= 2 else range(rows.rank))
    left, right = rows.dense(), columns.in_file_order()
    held = rows.tensor.type.shape
    if b.rank <= 2 and len(held) > 1 and held[-1] == rows.shape[-1] > 0:
        left = rows.tensor
    if quants:
        left, right = map(reinterpret, (left, right), quants)
    product = call.graph.gemm(left, right, bias)
    result = Placed(product, (*rows.shape[:-1], columns.shape[-1]), rows.order) if b.rank <= 2 else Placed.of(product)
    *batch, height, width = result.shape
    return result.reshaped([*batch, *[height] * (a.rank > 1), *[width] * (b.rank > 1)])


@operator("MatMul")
def matmul(call: Call) -> Placed:
    return multiply(call, call.input(), call.input(1))


def _swapped(x: Placed, swap: int) -> Placed:
    return x.transposed([*range(x.rank - 2), x.rank - 1, x.rank - 2]) if swap and x.rank > 1 else x


def _scaled(x: Placed, factor: float) -> Placed:
    return x if factor == 1 else x.holding(x.tensor * factor)


@operator("Gemm")
def gemm(call: Call) -> Placed:
    a, b = _swapped(call.input(), call["transA"]), _swapped(call.input(1), call["transB"])
    require(b.rank == 2, f"B must be a matrix, not {b.shape}")
    if not (call.has(2) and call["beta"]):
        return _scaled(multiply(call, a, b), call["alpha"])
    c, shape = _scaled(call.input(2), call["beta"]), (*a.shape[:-1], b.shape[1])
    require(broadcast_shapes(c.shape, shape) == shape, f"C of shape {c.shape} does not broadcast to {shape}")
    if call["alpha"] == 1 and is_float(c.dtype) and c.shape[-1:] == (c.tensor.type.size,) == shape[-1:]:
        return multiply(call, a, b, reshape(c.tensor, shape[-1:]))
    return arithmetic("add", _scaled(multiply(call, a, b), call["alpha"]), c)
