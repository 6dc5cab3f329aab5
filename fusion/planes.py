"""A quantised sum of two 8-bit tensors is a plane, rounded. Its 65,536 results are few enough to check them all, so
where some `(a * A + b * B + C) >> shift` gives each of them, that takes the place of the exact arithmetic.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dynfuse.ir import reference
from dynfuse.ir.components.maps import Activation, Arithmetic, Clamp, Map, Types
from dynfuse.ir.components.quantized import Dequantize, Quantize, QuantizedArithmetic
from dynfuse.ir.dag import Tensor
from dynfuse.ir.graph import Graph
from dynfuse.ir.maths import Maths, Operand
from dynfuse.ir.types import BYTES, Array, TensorType, integer_range

LEAST_ELEMENTS = 1 << 12  # a smaller sum takes less time than finding its plane would ever save
NUDGES = (0, 1, -1, 2, -2, 3, -3)  # tried on each slope


@dataclass(frozen=True)
class Plane(Map):
    operator: str
    result: TensorType
    slopes: tuple[int, int]
    intercept: int
    shift: int
    bounds: tuple[int, int]
    input_counts = (2, 2)

    @property
    def kind(self) -> str:
        return self.operator

    def result_type(self, *inputs: TensorType) -> TensorType:
        return self.result

    def formula(self, m: Maths, types: Types, *operands: Operand) -> Operand:
        a, b = (x * m.constant(np.asarray(slope)) for x, slope in zip(operands, self.slopes, strict=True))
        return m.clip((a + b + m.constant(np.asarray(self.intercept))) >> self.shift, *self.bounds)


def sum_to_plane(uses: Mapping[Tensor, int], graph: Graph, old: Tensor, inputs: tuple[Tensor, ...]) -> Tensor | None:
    """A fixed-point a + b, or quantize(clamp(dequantize(a) + dequantize(b))) -> a plane with the same results."""
    if old.dtype not in BYTES or old.type.size < LEAST_ELEMENTS or not (found := _sum_behind(old, inputs)):
        return None
    operator, leaves = found
    if leaves[0] is leaves[1] or not all(
        x.dtype in BYTES and x.quant and x.quant.channels == 1 for x in (old, *leaves)
    ):
        return None
    a, b = np.meshgrid(*(np.arange(256) + integer_range(x.dtype)[0] for x in leaves), indexing="ij")
    grids = dict(zip(leaves, (a, b), strict=True))

    def evaluated(step: Tensor, operands: tuple[Tensor, ...]) -> Array:
        assert step.component
        arrays = [grids[x].astype(x.dtype) if x in grids else evaluated(x, x.inputs) for x in operands]
        return reference.evaluate(step.component, tuple(x.type.with_shape(a.shape) for x in operands), arrays)

    slopes = leaves[0].type.scale / old.type.scale, leaves[1].type.scale / old.type.scale * (-1) ** (operator == "sub")
    centre = old.type.zero_point + 0.5 - sum(k * x.type.zero_point for k, x in zip(slopes, leaves, strict=True))
    results = evaluated(old, inputs).astype(np.int64)
    if not (fitted := _fit(a, b, results, slopes, centre)):
        return None
    plane = Plane(operator, old.type, *fitted, (int(results.min()), int(results.max())))
    return graph.apply(plane, *leaves, name=graph.free_name(old.name))


def _sum_behind(old: Tensor, inputs: tuple[Tensor, ...]) -> tuple[str, list[Tensor]] | None:
    """The operator, and the operands as they are stored."""
    if isinstance(old.component, QuantizedArithmetic) and old.component.operator != "mul":
        return old.component.operator, list(inputs)
    if not isinstance(old.component, Quantize):
        return None
    x = inputs[0]
    while isinstance(x.component, Clamp) or (isinstance(x.component, Activation) and x.component.as_clamp()):
        x = x.inputs[0]
    if not isinstance(x.component, Arithmetic) or x.component.operator not in ("add", "sub"):
        return None
    if not all(isinstance(y.component, Dequantize) and y.dtype == "float32" for y in x.inputs):
        return None
    return x.component.operator, [y.inputs[0] for y in x.inputs]


def _fit(
    a: Array, b: Array, results: Array, slopes: tuple[float, float], centre: float
) -> tuple[tuple[int, int], int, int] | None:
    """The slopes, the intercept and the shift."""
    real = a * slopes[0] + b * slopes[1] + centre
    shift = 31 - int(max(np.abs(real).max(), abs(centre), 256 * sum(map(abs, slopes))) + 2).bit_length()
    low, high = results.min(), results.max()
    if shift < 16:
        return None
    # Only pairs near a step can decide, so the search looks at those, and all are checked at the end.
    near = np.abs(real - np.rint(real)) < 2.0**-8
    for nudges in itertools.product(NUDGES, repeat=2):
        p, q = (round(slope * 2**shift) + nudge for slope, nudge in zip(slopes, nudges, strict=True))
        room, guess = (results[near] << shift) - a[near] * p - b[near] * q, round(centre * 2**shift)
        least = int(room[results[near] > low].max(initial=guess - 2 ** (shift - 10)))
        beyond = int((room[results[near] < high] + 2**shift).min(initial=guess + 2 ** (shift - 10)))
        intercept = (least + beyond - 1) // 2
        if least < beyond and (np.clip((a * p + b * q + intercept) >> shift, low, high) == results).all():
            return (p, q), intercept, shift
    return None
