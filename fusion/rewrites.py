"""Graph rewrites. Each is a rule that `Dag.rewritten` applies to every tensor; `simplify` lists them in order."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from dynfuse.fusion.planes import sum_to_plane
from dynfuse.fusion.steering import WEIGHTED
from dynfuse.fusion.steering import with_settings as with_settings
from dynfuse.fusion.unfolding import pack_weights, unfold_image
from dynfuse.ir import reference
from dynfuse.ir.components import views
from dynfuse.ir.components.base import Component
from dynfuse.ir.components.contractions import Conv2d, Gemm
from dynfuse.ir.components.maps import Activation, Arithmetic, Cast, Clamp, Copy
from dynfuse.ir.components.quantized import Dequantize, Lookup, Quantize, Requantize
from dynfuse.ir.components.reductions import Reduce
from dynfuse.ir.components.stencils import DepthwiseConv2d, Pool
from dynfuse.ir.dag import Tensor
from dynfuse.ir.graph import Graph
from dynfuse.ir.types import BYTES, ceil_div, is_float
from dynfuse.ir.window import MAX_SPAN, Window

Inputs = tuple[Tensor, ...]
Uses = Mapping[Tensor, int]
Rewrite = Callable[[Uses, Graph, Tensor, Inputs], Tensor | None]

LARGEST_FOLDED_BROADCAST = 1 << 20  # elements; a larger one stays an index, and takes no space
DEEPEST_VIEW = 10
MOST_APPENDED = 4  # parts by which a concatenation is looked for as an earlier one's extension


def simplify(graph: Graph, fuse: bool) -> Graph:
    """With `fuse` off, no two components become one."""
    merging: list[Rewrite] = [
        pad_into_window,
        map_before_reshape,
        scale_into_weights,
        bias_into_sums,
        clamp_into_output_stage,
        sum_to_plane,
    ]
    rules: list[Rewrite] = [
        fold_constants,
        drop_idle_views,
        NestConcats(),
        image_reduction_to_pool,
        *(merging if fuse else []),
        drop_idle_taps,
        pack_weights,
        unfold_image,
        CopyDeepViews(),
    ]
    for rule in rules:
        uses = Counter([*graph.outputs.values(), *(x for tensor in graph.live() for x in tensor.inputs)])
        graph = graph.rewritten(partial(rule, uses))
    return graph


def _supersede(graph: Graph, tensor: Tensor, component: Component, *inputs: Tensor) -> Tensor:
    """A new tensor under the name of one that nothing needs any more."""
    del graph.tensors[tensor.name]
    return graph.apply(component, *inputs, name=tensor.name)


def fold_constants(uses: Uses, graph: Graph, old: Tensor, inputs: Inputs) -> Tensor | None:
    """f(constants) -> constant. An empty tensor is a constant too."""
    if old.component is None:
        return None
    known = all(x.value is not None or not x.type.size for x in inputs)
    if old.type.size and not known:
        if isinstance(old.component, views.Concat):
            return graph.adopt(old, [x for x in inputs if x.type.size])
        if isinstance(old.component, Gemm) and not inputs[0].type.size:
            return graph.broadcast(inputs[2], old.type.shape, name=graph.free_name(old.name))
        return None
    if isinstance(old.component, views.Broadcast) and old.type.size > LARGEST_FOLDED_BROADCAST:
        return None
    arrays = [
        np.empty(0)
        if x.value is None and x.type.size
        else np.empty(x.type.shape, x.dtype)
        if x.value is None
        else x.value
        for x in inputs
    ]
    value = reference.evaluate(old.component, old.input_types, arrays)
    return graph.constant(value, quant=old.quant, name=graph.free_name(old.name))


def drop_idle_views(uses: Uses, graph: Graph, old: Tensor, inputs: Inputs) -> Tensor | None:
    """transpose(transpose(x)) and reshape(reshape(x)) -> one view; a view that changes nothing -> x."""
    component = old.component
    if not isinstance(component, views.Reshape | views.Transpose | views.Pad | views.Broadcast | views.Concat):
        return None
    x = inputs[0]
    if isinstance(component, views.Transpose):
        axes = component.axes
        if isinstance(x.component, views.Transpose):
            axes, x = tuple(x.component.axes[axis] for axis in axes), x.inputs[0]
        return x if list(axes) == sorted(axes) else graph.transpose(x, axes, name=graph.free_name(old.name))
    if isinstance(component, views.Reshape) and isinstance(x.component, views.Reshape):
        x = x.inputs[0]
        return x if x.type == old.type else graph.reshape(x, old.type.shape, name=graph.free_name(old.name))
    return x if x.type == old.type else None


class NestConcats:
    """concat(a, b), concat(a, b, c) -> concat(concat(a, b), c). Each tensor has one place, so the rest were copies."""

    def __init__(self) -> None:
        self.known: dict[tuple[int, Inputs], Tensor] = {}

    def __call__(self, uses: Uses, graph: Graph, old: Tensor, inputs: Inputs) -> Tensor | None:
        if not isinstance(old.component, views.Concat):
            return None
        axis, parts = old.component.axis, inputs
        for count in range(len(inputs) - 1, max(len(inputs) - MOST_APPENDED - 1, 1), -1):
            if head := self.known.get((axis, inputs[:count])):
                parts = (head, *inputs[count:])
                break
        self.known[axis, inputs] = graph.adopt(old, parts)
        return self.known[axis, inputs]


class CopyDeepViews:
    """view(view(...(x))) -> copy(view(...)) every so often, since each view can double the length of an index."""

    def __init__(self) -> None:
        self.depths = Counter[Tensor]()

    def __call__(self, uses: Uses, graph: Graph, old: Tensor, inputs: Inputs) -> Tensor | None:
        if not isinstance(old.component, views.View) or isinstance(old.component, views.Concat):
            return None
        if (depth := 1 + sum(self.depths[x] for x in inputs)) > DEEPEST_VIEW:
            inputs = tuple(graph.apply(Copy(), x) if self.depths[x] else x for x in inputs)
            depth = 1
        self.depths[view := graph.adopt(old, inputs)] = depth
        return view


def image_reduction_to_pool(uses: Uses, graph: Graph, old: Tensor, inputs: Inputs) -> Tensor | None:
    """mean(x, axes=(1, 2)) -> a pool as large as the image, which can fuse with x's producer."""
    component = old.component
    if not isinstance(component, Reduce) or component.axes != (1, 2) or old.type.rank != 4:
        return None
    (x,) = inputs
    pool = Pool({"mean": "average"}.get(component.function, component.function), x.type.shape[1:3], Window())
    if not (is_float(x.dtype) or x.quant) or pool.validate(x.type):
        return None
    return graph.apply(pool, x, name=graph.free_name(old.name))


def pad_into_window(uses: Uses, graph: Graph, old: Tensor, inputs: Inputs) -> Tensor | None:
    """conv(pad(x)) -> conv(x) with more padding."""
    component = old.component
    if not isinstance(component, Conv2d | DepthwiseConv2d) or not isinstance(pad := inputs[0].component, views.Pad):
        return None
    batch, (top, bottom), (left, right), channels = pad.widths
    if any(batch + channels) or pad.value != inputs[0].type.zero_point:
        return None
    rows, columns = component.slides(*old.input_types)
    padding = (rows.before + top, rows.after + bottom, columns.before + left, columns.after + right)
    ceil_mode = component.window.ceil_mode and component.window.padding != "same"
    conv = replace(component, window=replace(component.window, padding=padding, ceil_mode=ceil_mode))
    return graph.apply(conv, inputs[0].inputs[0], *inputs[1:], name=graph.free_name(old.name))


def drop_idle_taps(uses: Uses, graph: Graph, old: Tensor, inputs: Inputs) -> Tensor | None:
    """conv(x, w) -> conv(x, w's inner taps), where a dilation puts the outer ones in the padding for every output."""
    conv = old.component
    if not isinstance(conv, Conv2d | DepthwiseConv2d) or conv.settings or (weights := inputs[1].value) is None:
        return None
    kept, padding = list[slice](), list[int]()
    for slide in conv.slides(*old.input_types):
        last_start = (slide.output - 1) * slide.stride - slide.before
        first = min(max(0, ceil_div(-last_start, slide.dilation)), slide.before // slide.dilation, slide.size - 1)
        end = max(min(slide.size, ceil_div(slide.input + slide.before, slide.dilation)), first + 1)
        kept.append(slice(first, end))
        reach = last_start + (end - 1) * slide.dilation + 1
        padding += slide.before - first * slide.dilation, max(0, reach - slide.input)
    inner = weights[(slice(None), *kept) if isinstance(conv, Conv2d) else tuple(kept)]
    if inner.shape == weights.shape or max(padding) > MAX_SPAN:
        return None
    conv = replace(conv, window=replace(conv.window, padding=tuple(padding), ceil_mode=False))
    if conv.result_type(inputs[0].type, inputs[1].type.with_shape(inner.shape), *old.input_types[2:]) != old.type:
        return None
    filters = graph.constant(inner, quant=inputs[1].quant)
    return graph.apply(conv, inputs[0], filters, *inputs[2:], name=graph.free_name(old.name))


def map_before_reshape(uses: Uses, graph: Graph, old: Tensor, inputs: Inputs) -> Tensor | None:
    """f(reshape(x)) -> reshape(f(x)), so that f joins x's producer."""
    component = old.component
    if not isinstance(component, Activation | Clamp | Cast | Lookup | Quantize | Dequantize | Requantize):
        return None
    x = inputs[0]
    if len(inputs) > 1 or not isinstance(x.component, views.Reshape) or uses[old.inputs[0]] > 1:
        return None
    per_channel = any(t.quant and t.quant.channels > 1 for t in (x, old))
    if per_channel or (isinstance(component, Requantize) and component.stage.channels > 1) or not x.inputs[0].component:
        return None
    return _supersede(graph, x, x.component, graph.adopt(old, x.inputs))


def scale_into_weights(uses: Uses, graph: Graph, old: Tensor, inputs: Inputs) -> Tensor | None:
    """conv(x, w, b) * s + t -> conv(x, w * s, b * s + t), for constants on the channel axis: batch normalisation."""
    component = old.component
    if (
        not isinstance(component, Arithmetic)
        or component.operator not in ("add", "sub", "mul")
        or old.dtype != "float32"
    ):
        return None
    side = int(inputs[0].value is not None and component.operator != "sub")
    conv, operand = inputs[side], inputs[1 - side].value
    if not isinstance(conv.component, WEIGHTED) or uses[old.inputs[side]] > 1 or operand is None:
        return None
    x, *parameters = conv.inputs
    arrays = [p.value.astype(np.float64) for p in parameters if p.value is not None]
    if len(arrays) < len(parameters) or conv.type != old.type or operand.size != (operand.shape or (1,))[-1]:
        return None
    channel = np.broadcast_to(operand.ravel().astype(np.float64), old.type.shape[-1:])
    weights, bias = arrays[0], arrays[1] if len(arrays) > 1 else np.zeros(channel.shape)
    with np.errstate(all="ignore"):
        if component.operator == "mul":
            weights = weights * (channel[:, None, None, None] if isinstance(conv.component, Conv2d) else channel)
        bias = {"add": bias + channel, "sub": bias - channel, "mul": bias * channel}[component.operator]
        weights, bias = weights.astype(np.float32), bias.astype(np.float32)
    if not (np.isfinite(weights).all() and np.isfinite(bias).all()):
        return None
    return _supersede(graph, conv, conv.component, x, graph.constant(weights), graph.constant(bias))


def bias_into_sums(uses: Uses, graph: Graph, old: Tensor, inputs: Inputs) -> Tensor | None:
    """output_stage(conv(x, w), bias) -> output_stage(conv(x, w, bias)), where the sums start from the bias."""
    if not isinstance(old.component, Requantize) or len(inputs) != 2 or uses[old.inputs[0]] > 1:
        return None
    sums, bias = inputs
    if not isinstance(sums.component, WEIGHTED) or len(sums.inputs) != 2 or sums.inputs[0].dtype not in BYTES:
        return None
    return graph.adopt(old, [_supersede(graph, sums, sums.component, *sums.inputs, bias)])


def clamp_into_output_stage(uses: Uses, graph: Graph, old: Tensor, inputs: Inputs) -> Tensor | None:
    """clamp(output_stage(x)) -> output_stage(x) with narrower bounds."""
    if not isinstance(old.component, Clamp) or uses[old.inputs[0]] > 1:
        return None
    (x,) = inputs
    if not isinstance(x.component, Requantize):
        return None
    low, high = (int(np.clip(bound, *old.component.bounds(x.dtype))) for bound in x.component.stage.bounds)
    if low == high == 0:  # which an output stage reads as no bounds
        return None
    return _supersede(graph, x, replace(x.component, stage=replace(x.component.stage, min=low, max=high)), *x.inputs)
