"""Reductions and normalisations."""

import math

import numpy as np

from dynfuse.importers.tflite.node import Node, translates
from dynfuse.ir.dag import Tensor
from dynfuse.ir.errors import require
from dynfuse.ir.types import is_float

# On bools, which are 0 or 1, "any" is a maximum and "all" a minimum.
EXTREMES = {"REDUCE_MAX": "max", "REDUCE_MIN": "min", "REDUCE_ANY": "max", "REDUCE_ALL": "min"}


@translates("MEAN")
def _mean(node: Node) -> Tensor:
    if node.x.quant:
        node.require_bytes(node.x)
    return node.graph.mean(node.x, node.integers(1), keepdims=node["KeepDims"], quant=node.result.quant)


@translates("SUM")
def _sum(node: Node) -> Tensor:
    if node.x.quant:
        node.require_bytes(node.x)
    return node.as_result(node.graph.reduce(node.x, "sum", node.integers(1), keepdims=node["KeepDims"]))


@translates(*EXTREMES)
def _extreme(node: Node) -> Tensor:
    return node.graph.reduce(node.x, EXTREMES[node.operator.kind], node.integers(1), keepdims=node["KeepDims"])


@translates("REDUCE_PROD")
def _product(node: Node) -> Tensor:
    """Only of a constant, as when a converter counts a shape's elements."""
    values = node.constant(0)
    require(node.x.quant is None, "it takes no quantised input")
    axes = tuple({axis % values.ndim for axis in node.integers(1) if -values.ndim <= axis < values.ndim})
    with np.errstate(all="ignore"):
        return node.graph.constant(values.prod(axes, values.dtype, keepdims=bool(node["KeepDims"])))


@translates("ARG_MAX", "ARG_MIN")
def _argmax(node: Node) -> Tensor:
    g, x = node.graph, node.x
    if node.operator.kind == "ARG_MIN":
        x = -x if is_float(x.dtype) else -1 - (x if x.dtype in ("int32", "int64") else g.cast(x, "int32"))
    return g.argmax(x, node.axis(1, x.type.rank), dtype=node.result.dtype)


@translates("SOFTMAX")
def _softmax(node: Node) -> Tensor:
    if node.x.quant and node.x.dtype != node.result.dtype:
        return node.as_result(node.graph.softmax(node.real(node.x), beta=node["Beta"]))
    return node.graph.softmax(node.x, beta=node["Beta"], quant=node.result.quant)


@translates("LOG_SOFTMAX")
def _log_softmax(node: Node) -> Tensor:
    g, x = node.graph, node.real(node.x)
    below = x - g.reduce(x, "max", -1, keepdims=True)
    return node.as_result(below - g.activation(g.reduce(g.activation(below, "exp"), "sum", -1, keepdims=True), "log"))


@translates("L2_NORMALIZATION")
def _l2_normalization(node: Node) -> Tensor:
    g, x = node.graph, node.real(node.x)
    norm = g.activation(g.reduce(g.activation(x, "square"), "sum", -1, keepdims=True), "sqrt")
    return node.as_result(x / g.clamp(norm, 1e-6, math.inf))
