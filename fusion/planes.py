"""A quantised sum of two 8-bit tensors is a plane, rounded, and a change of scale is a line. Their results are few
enough to check them all, so where some `(a * A + b * B + C) >> shift` gives each, it replaces the exact arithmetic.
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
    slopes: tuple[int, ...]
    intercept: int
    shift: int
    bounds: tuple[int, int]
    input_counts = (1, 2)

    @property
    def kind(self) -> str:
        return self.operator

    def result_type(self, *inputs: TensorType) -> TensorType:
        return self.result

    def formula(self, m: Maths, types: Types, *operands: Operand) -> Operand:
        terms = (x * m.constant(np.asarray(slope)) for x, slope in zip(operands, self.slopes, strict=True))
        return m.clip(sum(terms, m.constant(np.asarray(self.intercept))) >> self.shift, *self.bounds)


def sum_to_plane(uses: Mapping[Tensor, int], graph: Graph, old: Tensor, inputs: tuple[Tensor, ...]) -> Tensor | None:
    """A fixed-point a + b, or quantize(clamp(dequantize(a) [+ dequantize(b)])) -> a plane with the same results."""
    if old.dtype not in BYTES or old.type.size < LEAST_ELEMENTS or not (found := _sum_behind(old, inputs)):
        return None
    operator, leaves = found
    per_tensor = all(x.dtype in BYTES and x.quant and x.quant.channels == 1 for x in (old, *leaves))
    if len(set(leaves)) < len(leaves) or not per_tensor:
        return None
    points = np.array(np.meshgrid(*(np.arange(256) + integer_range(x.dtype)[0] for x in leaves))).reshape(
        len(leaves), -1
    )
    given = {x: values.astype(x.dtype) for x, values in zip(leaves, points, strict=True)}

    def evaluated(step: Tensor, operands: tuple[Tensor, ...]) -> Array:
        assert step.component
        arrays = [given[x] if x in given else evaluated(x, x.inputs) for x in operands]
        return reference.evaluate(step.component, tuple(x.type.with_shape(arrays[0].shape) for x in operands), arrays)

    slopes = np.array([x.type.scale for x in leaves]) / old.type.scale * ((1, -1) if operator == "sub" else 1)
    centre = old.type.zero_point + 0.5 - float(slopes @ [x.type.zero_point for x in leaves])
    results = evaluated(old, inputs).astype(np.int64)
    if not (fitted := _fit(points, results, slopes, centre)):
        return None
    plane = Plane(operator, old.type, *fitted, (int(results.min()), int(results.max())))
    return graph.apply(plane, *leaves, name=graph.free_name(old.name))


def _sum_behind(old: Tensor, inputs: tuple[Tensor, ...]) -> tuple[str, list[Tensor]] | None:
    """The operator, and the operands as they are stored."""
    if isinstance(old.component, QuantizedArithmetic) and old.component.operator != "mul":
        return old.component.operator, list(inputs)
    if not isinstance(old.component, Quantize):
        return None
    x, operator = inputs[0], "rescale"
    while isinstance(x.component, Clamp) or (isinstance(x.component, Activation) and x.component.as_clamp()):
        x = x.inputs[0]
    terms = [x]
    if isinstance(x.component, Arithmetic) and x.component.operator in ("add", "sub"):
        operator, terms = x.component.operator, list(x.inputs)
    if not all(isinstance(y.component, Dequantize) and y.dtype == "float32" for y in terms):
        return None
    return operator, [y.inputs[0] for y in terms]


def _fit(points: Array, results: Array, slopes: Array, centre: float) -> tuple[tuple[int, ...], int, int] | None:
    """The slopes, the intercept and the shift."""
    real = (slopes[:, None] * points).sum(axis=0) + centre
    shift = 31 - int(max(np.abs(real).max(), abs(centre), 256 * np.abs(slopes).sum()) + 2).bit_length()
    low, high = results.min(), results.max()
    if shift < 16:
        return None
    # Only points near a step can decide, so the search looks at those, and all are checked at the end.
    near, guess = np.abs(real - np.rint(real)) < 2.0**-8, round(centre * 2**shift)
    close, levels = points[:, near], results[near]
    for nudges in itertools.product(NUDGES, repeat=len(slopes)):
        whole = np.rint(slopes * 2**shift).astype(np.int64) + nudges
        room = (levels << shift) - whole @ close
        least = int(room[levels > low].max(initial=guess - 2 ** (shift - 10)))
        beyond = int((room[levels < high] + 2**shift).min(initial=guess + 2 ** (shift - 10)))
        intercept = (least + beyond - 1) // 2
        if least < beyond and (np.clip((whole @ points + intercept) >> shift, low, high) == results).all():
            return tuple(whole.tolist()), intercept, shift
    return None
