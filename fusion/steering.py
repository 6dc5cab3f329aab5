"""`settings=`: gives a graph's components settings by name."""

import difflib
from collections.abc import Mapping
from dataclasses import fields, replace

from dynfuse.ir import gemm, reference
from dynfuse.ir.components.contractions import Conv2d, Gemm
from dynfuse.ir.components.stencils import DepthwiseConv2d
from dynfuse.ir.dag import Tensor
from dynfuse.ir.errors import Error, require
from dynfuse.ir.graph import Graph
from dynfuse.ir.settings import DepthwiseConv2dSettings, GemmInfo, Settings
from dynfuse.ir.weight_formats import WeightFormat, as_filters

WEIGHTED = (Conv2d, DepthwiseConv2d, Gemm)
KERNEL_FIELDS = ("method", "fast_mode", "reshape_b_only_on_first_run")  # of a GemmInfo; the others shape the graph


def with_settings(graph: Graph, settings: Mapping[str, Settings]) -> Graph:
    chosen: dict[Tensor, Settings] = {}
    for name, given in settings.items():
        for tensor in steered_by(graph, name):
            require(tensor not in chosen, f"settings: {tensor.name!r} is named twice, once as {name!r}")
            chosen[tensor] = given

    def steer(new: Graph, old: Tensor, inputs: tuple[Tensor, ...]) -> Tensor | None:
        if old not in chosen:
            return None
        return new.compose("settings for", new.free_name(old.name), lambda: _steered(new, old, inputs, chosen[old]))

    return graph.rewritten(steer) if settings else graph


def steered_by(graph: Graph, name: str) -> list[Tensor]:
    """The component of this name or, where the name is on an operator's last component, the `name/...` before it."""
    if name not in graph.tensors and name not in graph.outputs:
        names = [x.name for x in graph.tensors.values() if isinstance(x.component, WEIGHTED)]
        closest = difflib.get_close_matches(str(name), names, n=3, cutoff=0)
        raise Error(f"settings: there is no component {name!r}; the closest that take settings are {closest}")
    last = graph.tensors.get(name) or graph.outputs[name]
    found, parts = [], [last]
    for tensor in parts:
        if isinstance(tensor.component, WEIGHTED):
            found.append(tensor)
        else:
            parts += [x for x in dict.fromkeys(tensor.inputs) if x.name.startswith(f"{last.name}/") and x not in parts]
    require(found, f"settings: {name!r} is not a convolution or a GEMM, so it takes no settings")
    return found


def _steered(graph: Graph, old: Tensor, inputs: tuple[Tensor, ...], given: Settings) -> Tensor:
    component = old.component
    assert isinstance(component, WEIGHTED)
    problem = f"a {component.kind} cannot take {type(given).__name__}"
    if isinstance(component, DepthwiseConv2d) or isinstance(given, DepthwiseConv2dSettings):
        if not (isinstance(component, DepthwiseConv2d) and isinstance(given, DepthwiseConv2dSettings)):
            raise Error(problem)
        return graph.apply(replace(component, settings=given), *inputs)
    if not isinstance(given, GemmInfo):
        return graph.apply(replace(component, settings=given), *inputs)
    gemm.check_method(component, given)
    if isinstance(component.settings, GemmInfo):
        return graph.apply(replace(component, settings=_revised(component.settings, given)), *inputs)
    x, weights, *bias = inputs
    if given.fixed_format:
        weights = _packed(graph, weights, given, isinstance(component, Gemm))
    outputs = old.type.shape[-1]
    if isinstance(component, Gemm):
        result = gemm.gemm(graph, given, x, weights, *bias, outputs=outputs)
    else:
        result = gemm.conv2d(graph, component, given, x, weights, *bias, outputs=outputs)
    require(
        result.type == old.type,
        f"the result would change from {old.type} to {result.type}; give this GemmInfo when the graph is built",
    )
    return result


def _revised(built: GemmInfo, given: GemmInfo) -> GemmInfo:
    """What the first GemmInfo added to the graph is still there, so only its choice of kernel can change."""
    for field in given.given(*(field.name for field in fields(GemmInfo) if field.name not in KERNEL_FIELDS)):
        require(
            getattr(given, field) == getattr(built, field),
            f"it was built with another {field}; only {', '.join(KERNEL_FIELDS)} can be changed afterwards",
        )
    return replace(built, **{field: getattr(given, field) for field in KERNEL_FIELDS})


def _packed(graph: Graph, weights: Tensor, info: GemmInfo, is_matrix: bool) -> Tensor:
    require(weights.is_constant, "fixed_format changes run-time weights' shape; give it when the graph is built")
    value = reference.constant_value(weights)
    packed = WeightFormat.named(info.weight_format).pack(as_filters(value) if is_matrix else value)
    return graph.constant(packed, quant=weights.quant and weights.quant.along(None))
