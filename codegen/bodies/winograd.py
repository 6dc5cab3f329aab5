"""Winograd's F(2x2, 3x3): 16 multiplies for a 2x2 patch of outputs, in place of 36.

Along each axis, inputs d0..d3 and taps g0..g2 give two outputs, m0 + m1 + m2 and m1 - m2 - m3, from
    m0 = (d0 - d2) g0,  m1 = (d1 + d2) (g0 + g1 + g2) / 2,  m2 = (d2 - d1) (g0 - g1 + g2) / 2,  m3 = (d1 - d3) g2.
Neither output touches an input outside its own window. Larger forms do, and would spread a NaN.
"""

from collections.abc import Callable, Sequence

import numpy as np

from dynfuse.codegen.bodies.weighted import filters_of
from dynfuse.codegen.values import Value, multiply_add
from dynfuse.ir.components.contractions import Conv2d
from dynfuse.ir.dag import Tensor
from dynfuse.ir.graph import Graph
from dynfuse.ir.index import Index
from dynfuse.ir.window import Window

POINTS = 16
_TAPS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)


def products_of(conv: Tensor, patches: int) -> Tensor:
    """A convolution over an image with a row for each point and a column for each patch. Its taps are the points."""
    filters, graph = filters_of(conv).astype(np.float32, copy=False), Graph()
    transformed = np.kron(_TAPS, _TAPS) @ filters.reshape(len(filters), 9, -1)
    inputs = graph.input("points", (1, POINTS, patches, filters.shape[-1])), graph.constant(transformed[:, :, None])
    return graph.apply(Conv2d(Window()), *inputs)


def transformed_inputs(patch: Sequence[Sequence[Value]]) -> list[Value]:
    """The points of 4 rows of 4 inputs."""

    def along(d: Sequence[Value]) -> list[Value]:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]

    return [point for row in zip(*map(along, zip(*patch, strict=True)), strict=True) for point in along(row)]


def output(product: Callable[[Index], Value], row: Index, sign: Value, column: int) -> Value:
    """One of a patch's four. `sign` is 1 in its upper row, and -1 in its lower."""

    def down(at: int) -> Value:
        return multiply_add(product(Index(8 + at)) + product(row * 12 + at), sign, product(Index(4 + at)))

    return down(1) - down(2) - down(3) if column else down(0) + down(1) + down(2)
