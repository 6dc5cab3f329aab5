"""Runs in integers what a model wrote in floats between DequantizeLinear and QuantizeLinear.

Each Dequantize sinks through the operators that have an integer form, until a Quantize meets it and the two become
an output stage, a table or nothing. What it cannot pass stays in floats.
"""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dynfuse.importers.onnx.call import folded
from dynfuse.ir import reference
from dynfuse.ir.components import views
from dynfuse.ir.components.base import Component
from dynfuse.ir.components.contractions import Conv2d, Gemm
from dynfuse.ir.components.maps import Activation, Arithmetic, Clamp, Custom, Map
from dynfuse.ir.components.quantized import Dequantize, Lookup, Quantize
from dynfuse.ir.components.reductions import Reduce
from dynfuse.ir.components.stencils import DepthwiseConv2d, Pool, Resize
from dynfuse.ir.dag import Tensor
from dynfuse.ir.graph import Graph
from dynfuse.ir.settings import OutputStage
from dynfuse.ir.types import BYTES, Array, Quant, TensorType, integer_range

MAX_PRODUCTS = 2**31 // 255**2  # in a sum that cannot leave int32
MAX_ADDENDS = 2**31 // 256 - 1
SCALE_TOLERANCE = 1e-6  # a file holds a bias's scale as a rounded float32 product

Inputs = tuple[Tensor, ...]


def in_integers(graph: Graph) -> Graph:
    if any(isinstance(x.component, Dequantize) for x in graph.tensors.values()):
        graph = graph.rewritten(_rewrite)
        graph = copy.copy(graph).rewritten(_Tabulator())
    return copy.copy(graph)  # which leaves out the tensors that are no longer used


def _rewrite(graph: Graph, old: Tensor, inputs: Inputs) -> Tensor | None:
    component, name = old.component, graph.free_name(old.name)
    if isinstance(component, Quantize):
        return _quantize(graph, component, inputs[0], name)
    if component is None or not (x := _stored(inputs[0])):
        return None
    if isinstance(component, Conv2d | DepthwiseConv2d | Gemm):
        return _contract(graph, component, x, inputs, name)
    result = _select(graph, component, x, inputs, name) or _average(graph, component, x, name)
    return _real(result, old.dtype) if result else None


def _stored(x: Tensor) -> Tensor | None:
    """The 8-bit activation with one scale that `x` dequantises."""
    if not isinstance(x.component, Dequantize):
        return None
    (source,) = x.inputs
    return source if source.dtype in BYTES and source.value is None and _quant(source).channels == 1 else None


def _quant(x: Tensor) -> Quant:
    assert x.quant
    return x.quant


def _real(x: Tensor, dtype: str) -> Tensor:
    return x.graph.dequantize(x, dtype, name=x.graph.free_name(f"{x.name}/dequantize"))


def _select(graph: Graph, component: Component, x: Tensor, inputs: Inputs, name: str) -> Tensor | None:
    """select(dequantize(x)) -> dequantize(select(x)), for operators whose results are some of their inputs."""
    match component:
        case views.Pad(value=0):
            return graph.apply(replace(component, value=x.type.zero_point), x, name=name)
        case views.Concat():
            parts = [part for part in map(_stored, inputs) if part and (part.dtype, part.quant) == (x.dtype, x.quant)]
            return graph.apply(component, *parts, name=name) if len(parts) == len(inputs) else None
        case views.Reindex() | views.Gather() | Pool(function="max") | Resize(mode="nearest"):
            return graph.apply(component, x, *inputs[1:], name=name)
    return None


def _average(graph: Graph, component: Component, x: Tensor, name: str) -> Tensor | None:
    """mean(dequantize(x)) -> dequantize(sum(x)), with the count in the scale."""
    if isinstance(component, Reduce) and component.function == "mean":
        count = component.length(x.type)
    elif isinstance(component, Pool) and component.function == "average":
        count = math.prod(component.size)
        if any(np.any(slide.counts(component.count_padding) != slide.size) for slide in component.slides(x.type)):
            return None
    else:
        return None
    if not 0 < count <= MAX_ADDENDS:
        return None
    sums = graph.apply(replace(component, function="sum"), x, name=name)
    return graph.reinterpret(sums, Quant(x.type.scale / count), name=graph.free_name(f"{name}/mean"))


def _contract(graph: Graph, component: Component, x: Tensor, inputs: Inputs, name: str) -> Tensor | None:
    """conv(dequantize(x), dequantize(w), bias) -> dequantize(conv(x, w, bias))."""
    shape = inputs[1].type.shape
    axis = 0 if isinstance(component, Conv2d) else len(shape) - 1
    products = shape[-2] if isinstance(component, Gemm) else math.prod(shape) // shape[axis]
    weights = _stored(inputs[1]) or _constant_integers(inputs[1], axis)
    if weights is None or weights.dtype not in BYTES or products > MAX_PRODUCTS:
        return None
    bias = _constant_integers(inputs[2], 0) if inputs[2:] else None
    if (
        bias
        and (bias.dtype, _quant(bias).zero_point) == ("int32", 0)
        and np.allclose(_quant(bias).scales, x.type.scale * _quant(weights).scales, SCALE_TOLERANCE, 0)
    ):
        plain = graph.constant(np.asarray(bias.value))
        return _real(graph.apply(component, x, weights, plain, name=name), inputs[0].dtype)
    result = _real(graph.apply(component, x, weights, name=name), inputs[0].dtype)
    return graph.add(result, inputs[2], name=graph.free_name(f"{name}/add")) if inputs[2:] else result


def _constant_integers(x: Tensor, axis: int) -> Tensor | None:
    """The quantised constant that `x` is views of, if it has at most one scale for each index of `axis`."""
    steps = []
    while isinstance(x.component, views.Reindex | views.Gather | views.Pad):
        steps.append(x)
        x = x.inputs[0]
    if not isinstance(x.component, Dequantize) or (stored := x.inputs[0]).value is None or not stored.type.size:
        return None
    # The values and their channel numbers go through the views alike. Padding gets channel 0, and the others count on.
    quant, values = _quant(stored), stored.value
    channels = np.broadcast_to(
        quant.spread(np.arange(1, quant.channels + 1, dtype=np.int32), values.ndim), values.shape
    )
    for step in reversed(steps):
        indices = [source.value for source in step.inputs[1:] if source.value is not None]
        if len(indices) < len(step.inputs) - 1 or (isinstance(step.component, views.Pad) and step.component.value):
            return None
        assert step.component
        types = TensorType(values.shape, "int32"), *step.input_types[1:]
        values, channels = (
            reference.evaluate(step.component, types, [array, *indices]) for array in (values, channels)
        )
    others = tuple(other for other in range(values.ndim) if other != axis)
    owners = channels.max(others, keepdims=True, initial=1)
    if not values.size or np.any((channels != owners) & (channels != 0)):
        return None
    scales, zeros = (np.broadcast_to(array, quant.channels)[owners - 1] for array in (quant.scales, quant.zero_points))
    values = np.where(channels == 0, zeros, values).astype(stored.dtype)
    return x.graph.constant(values, quant=Quant(scales, zeros, axis) if quant.channels > 1 else quant)


def _as_clamp(component: Component | None) -> Clamp | None:
    if isinstance(component, Activation):
        return component.as_clamp()
    return component if isinstance(component, Clamp) else None


def _quantize(graph: Graph, quantize: Quantize, x: Tensor, name: str) -> Tensor | None:
    if quantize.quant.channels > 1:
        return None
    if isinstance(x.component, views.Concat):
        parts = []
        for number, part in enumerate(x.inputs):
            label = graph.free_name(f"{name}/{number}")
            parts.append(_met(graph, quantize, part, label) or graph.apply(quantize, part, name=label))
        return graph.apply(x.component, *parts, name=name)
    return _met(graph, quantize, x, name)


def _met(graph: Graph, quantize: Quantize, x: Tensor, name: str) -> Tensor | None:
    """quantize(views and clamps(dequantize(q) + bias)) -> views(output stage(q)), or views(clamp(q))."""
    moves: list[Tensor] = []
    bounds = np.array([-np.inf, np.inf], np.float32)
    while (clamp := _as_clamp(x.component)) or isinstance(x.component, views.Reindex):
        if clamp:
            inner = [-np.inf if clamp.low is None else clamp.low, np.inf if clamp.high is None else clamp.high]
            bounds = np.clip(np.array(inner, np.float32), *bounds)
        else:
            moves.append(x)
        x = x.inputs[0]
    low, high = reference.evaluate(quantize, (TensorType((2,), "float32"),), [bounds]).tolist()
    label = graph.free_name(f"{name}/output_stage") if moves else name
    result = _output_stage(graph, quantize, x, low, high, label) if low < high else None
    if result is None:
        result = _stored(x)
        if result is None or (result.dtype, result.quant) != (quantize.dtype, quantize.quant):
            return None
        if (low, high) != integer_range(result.dtype):
            result = graph.apply(Clamp(low, high), result, name=label)
    for move in reversed(moves):
        assert move.component
        result = graph.apply(move.component, result, name=name if move is moves[0] else None)
    return result


def _output_stage(graph: Graph, quantize: Quantize, x: Tensor, low: int, high: int, name: str) -> Tensor | None:
    addend = None
    if x.component == Arithmetic("add"):
        x, addend = x.inputs if _is_real_sums(x.inputs[0]) else x.inputs[::-1]
        if addend.type.rank > x.type.rank:
            return None
    if not _is_real_sums(x):
        return None
    (sums,) = x.inputs
    scales, result = _quant(sums).scales, TensorType((), quantize.dtype, quantize.quant)
    ratios, bias = scales / result.scale, None
    if ratios.max() > np.finfo(np.float32).max:
        return None
    if addend:
        real = folded(addend) if addend.type.shape[-1:] == sums.type.shape[-1:] == (addend.type.size,) else None
        # Rounding a bias to the sums' scale costs less than half a step of the result only if that scale is finer.
        if real is None or ratios.max() > 1 or not np.all(np.abs(real / scales) < 2**30):
            return None
        bias = np.rint(real.ravel() / scales).astype(np.int32)
    if isinstance(sums.component, views.Reinterpret) and _is_sums(sums.inputs[0]):
        (sums,) = sums.inputs
    stage = OutputStage.from_scale(ratios, result.zero_point, result.dtype, "float")
    if (low, high) != integer_range(result.dtype):
        stage = replace(stage, min=low, max=high)
    return graph.output_stage(sums, stage, bias, quant=result.quant, name=name)


def _is_sums(x: Tensor) -> bool:
    return x.dtype == "int32" and x.quant is not None and x.quant.zero_point == 0 and x.quant.axis is None


def _is_real_sums(x: Tensor) -> bool:
    return isinstance(x.component, Dequantize) and x.inputs[0].value is None and _is_sums(x.inputs[0])


@dataclass(frozen=True)
class _Table:
    """A tensor as a function of one 8-bit tensor. `function` names its costliest step, if it has one."""

    source: Tensor
    values: Array
    function: str | None = None


class _Tabulator:
    """quantize(maps(dequantize(x))) -> table[x], where the maps cost more than a look-up does."""

    def __init__(self) -> None:
        self.tables: dict[Tensor, _Table] = {}

    def __call__(self, graph: Graph, old: Tensor, inputs: Inputs) -> Tensor:
        table = self._table(old, inputs)
        if table and table.function and isinstance(old.component, Quantize) and old.dtype in BYTES:
            lookup = Lookup(table.values, old.quant, table.function)
            new = graph.apply(lookup, table.source, name=graph.free_name(old.name))
        else:
            new = graph.adopt(old, inputs)
        if table:
            self.tables[new] = table
        return new

    def _table(self, old: Tensor, inputs: Inputs) -> _Table | None:
        component = old.component
        if not isinstance(component, Map) or any(x.quant and x.quant.channels > 1 for x in (old, *inputs)):
            return None
        if isinstance(component, Dequantize) and inputs[0].dtype in BYTES and inputs[0].value is None:
            whole = _Table(inputs[0], reference.tabulate(inputs[0].type, []))
            self.tables.setdefault(inputs[0], whole)
        tables = [self.tables[x] for x in inputs if x in self.tables]
        if len({table.source for table in tables}) != 1 or tables[0].source.type.shape != old.type.shape:
            return None
        arrays: list[Any] = [self.tables[x].values if x in self.tables else _scalar(x) for x in inputs]
        if any(array is None for array in arrays):
            return None
        types = tuple(x.type.with_shape(array.shape) for x, array in zip(inputs, arrays, strict=True))
        costly = isinstance(component, Activation | Custom) and not _as_clamp(component)
        function = next((table.function for table in tables if table.function), component.kind if costly else None)
        return _Table(tables[0].source, reference.evaluate(component, types, arrays), function)


def _scalar(x: Tensor) -> Array | None:
    value = folded(x) if x.type.size == 1 else None
    return None if value is None else value.reshape(())
