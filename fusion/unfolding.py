"""Rewrites that lay out a contraction's operands: its weights, and the image behind a `GemmInfo`'s method."""

from collections.abc import Mapping

import numpy as np

from dynfuse.ir import gemm, reference
from dynfuse.ir.components import views
from dynfuse.ir.components.contractions import Contraction, Conv2d, Gemm
from dynfuse.ir.components.maps import Copy
from dynfuse.ir.dag import Tensor
from dynfuse.ir.graph import Graph
from dynfuse.ir.index import Index, ravel
from dynfuse.ir.settings import GemmInfo
from dynfuse.ir.weight_formats import WeightFormat, as_filters
from dynfuse.ir.window import Slide


def pack_weights(uses: Mapping[Tensor, int], graph: Graph, old: Tensor, inputs: tuple[Tensor, ...]) -> Tensor | None:
    """Weights that arrive at run time are copied so that output channels lie side by side, as a kernel loads them."""
    if not isinstance(old.component, Contraction):
        return None
    x, weights, *bias = inputs
    info = old.component.settings if isinstance(old.component.settings, GemmInfo) else GemmInfo()
    axis = 0 if isinstance(old.component, Conv2d) else weights.type.rank - 1
    if info.fixed_format:
        if weights.value is None:
            return None
        weights = _kept_in_format(graph, weights, WeightFormat.named(info.weight_format), is_matrix=axis > 0)
    elif info.reshape_b_only_on_first_run and (weights.value is not None or _is_adjacent_along(weights, axis)):
        return None
    else:
        order = [*(other for other in range(weights.type.rank) if other != axis), axis]
        moved = graph.transpose(gemm.on_axis(graph, weights, axis), order)
        packed = graph.apply(Copy(), moved, name=graph.free_name(f"{old.name}/pack_weights"))
        weights = graph.transpose(packed, np.argsort(order).tolist())
    return graph.adopt(old, [x, weights, *bias])


def _is_adjacent_along(x: Tensor, axis: int) -> bool:
    """Whether neighbours on this axis are neighbours in the memory behind x's views."""
    if x.type.shape[axis] == 1:
        return True
    position = tuple(Index.variable(str(number), 0, size - 1) for number, size in enumerate(x.type.shape))
    while isinstance(x.component, views.Reindex):
        position, x = x.component.source(position, x.inputs[0].type.shape, x.type.shape), x.inputs[0]
    line = ravel(position, x.type.shape).linear_in(str(axis))
    return line is not None and line[1] == 1


def _kept_in_format(graph: Graph, weights: Tensor, layout: WeightFormat, is_matrix: bool) -> Tensor:
    """Constant weights as a view of their packed bytes, which the generator then has no way to pack again."""
    filters = as_filters(np.asarray(weights.value)) if is_matrix else np.asarray(weights.value)
    packed = graph.constant(WeightFormat(layout.interleave, layout.block).pack(filters))
    view = gemm.unpacked(graph, packed, filters.shape[-4], filters.shape[-1], weights.quant)
    return gemm.as_matrix(graph, view) if is_matrix else view


def unfold_image(uses: Mapping[Tensor, int], graph: Graph, old: Tensor, inputs: tuple[Tensor, ...]) -> Tensor | None:
    """conv(x, w) -> gemm(x's patches, w), for the methods "im2col" and "indirect"."""
    conv = old.component
    if not (isinstance(conv, Conv2d) and isinstance(conv.settings, GemmInfo)) or conv.settings.method in (None, "conv"):
        return None
    x, weights, *bias = inputs
    rows, columns = conv.slides(*old.input_types)
    name = graph.free_name(f"{old.name}/{conv.settings.method}")
    patches = (_copied_patches if conv.settings.method == "im2col" else _listed_patches)(graph, x, rows, columns, name)
    matrix = gemm.as_matrix(graph, weights)
    if weights.value is not None:
        matrix = graph.constant(reference.constant_value(matrix), quant=matrix.quant)
    a = graph.reshape(patches, (*old.type.shape[:3], matrix.type.shape[0]))
    return graph.apply(Gemm(conv.settings), a, matrix, *bias, name=graph.free_name(old.name))


def _copied_patches(graph: Graph, x: Tensor, rows: Slide, columns: Slide, name: str) -> Tensor:
    if rows.is_padded or columns.is_padded:
        x = graph.pad(x, ((0, 0), (rows.before, rows.overhang), (columns.before, columns.overhang), (0, 0)))
    return graph.apply(Copy(), graph.apply(views.Patches(rows, columns), x), name=name)


def _listed_patches(graph: Graph, x: Tensor, rows: Slide, columns: Slide, name: str) -> Tensor:
    """Through a table with a pixel's number for each output and tap. Outside taps point at one more row, of padding."""
    batch, height, width, channels = x.type.shape
    down, across = rows.taps()[:, None, :, None], columns.taps()[None, :, None, :]
    inside = (down >= 0) & (down < height) & (across >= 0) & (across < width)
    pixels = graph.reshape(x, (batch, height * width, channels))
    if not inside.all():
        pixels = graph.pad(pixels, ((0, 0), (0, 1), (0, 0)))
    return graph.gather(pixels, np.where(inside, down * width + across, height * width).astype(np.int32), 1, name=name)
