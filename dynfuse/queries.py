"""Questions about a target that need no compiler and no device."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dynfuse.ir.dag import Tensor
from dynfuse.ir.errors import Error, require
from dynfuse.ir.graph import Graph
from dynfuse.ir.machine import Gpu, Machine
from dynfuse.ir.options import Options
from dynfuse.ir.settings import DepthwiseConv2dSettings, DirectConv2dSettings, Settings
from dynfuse.ir.types import BYTES, FLOATS, UNKNOWN
from dynfuse.load import LoadedGraph
from dynfuse.recipe import Recipe


def _machine(target: str) -> Machine:
    """The bare name "opencl" means the device that is present, as it does for `compile`."""
    recipe = Recipe(Graph(), target, Options())
    return recipe.present_machine() if target == "opencl" else recipe.machine()


def _gpu(target: str) -> Gpu:
    machine = _machine(target)
    if not isinstance(machine, Gpu):
        raise Error(f"the configuration table is for OpenCL targets such as 'opencl:mali-g78', not {target!r}")
    return machine


def gpu_family(target: str) -> str:
    """The row of the configuration table that an OpenCL target uses."""
    from dynfuse.codegen.gpu import configuration

    return configuration.family(_gpu(target))


def default_settings(result: Tensor, target: str) -> DepthwiseConv2dSettings | DirectConv2dSettings:
    """What the configuration table chooses for the convolution or GEMM that computes `result`."""
    from dynfuse.codegen.gpu import configuration
    from dynfuse.fusion.steering import steered_by

    require(isinstance(result, Tensor), f"expected a convolution's result, not {type(result).__name__}")
    gpu, tensor = _gpu(target), steered_by(result.graph, result.name)[0]
    x, weights, *_ = tensor.input_types
    require(x.dtype in (*FLOATS, *BYTES), f"the table has floats and 8-bit types, not {x.dtype}")
    require(x.is_static and weights.is_static, f"the table needs known sizes, not {x}")
    return configuration.defaults(gpu, tensor)


def weight_format(target: str = "cpu") -> str:
    """The fixed format that this target's kernels load as whole vectors."""
    from dynfuse.codegen.isa import instruction_set

    lanes = instruction_set(_machine(target)).lanes
    return "OHWI" if lanes == 1 else f"OHWIo{lanes}"


def validate(
    graph: Graph,
    target: str = "cpu",
    *,
    fuse: bool = True,
    precision: str | None = None,
    settings: Mapping[str, Any] | None = None,
    cut_after: Sequence[str] = (),
) -> list[str]:
    """What `compile` would refuse: a message for each problem, and none if it would accept the graph.

    An open batch is checked as 1. Components whose other sizes are open are not checked.
    """
    try:
        options = Options(fuse, precision, {} if settings is None else settings, cut_after)
        recipe, machine = Recipe(graph, target, options), _machine(target)
    except Error as problem:
        return [str(problem)]
    shapes = {name: x.type.shape for name, x in graph.inputs.items()}
    if not graph.is_static and not any(UNKNOWN in shape[1:] for shape in shapes.values()):
        shapes = {name: tuple(1 if size == UNKNOWN else size for size in shape) for name, shape in shapes.items()}
        try:
            recipe = replace(recipe, graph=graph.specialised(shapes))
        except Error as problem:
            return [str(problem)]
    # Generating stops at the first problem, so the components that have settings are then tried one at a time.
    first = _problems(recipe, machine)
    if recipe.graph.is_static and not first:
        return []
    return _separate_problems(recipe, machine) or first


def _problems(recipe: Recipe, machine: Machine) -> list[str]:
    try:
        recipe.program(machine)
    except Error as problem:
        return [str(problem)]
    return []


def _separate_problems(recipe: Recipe, machine: Machine) -> list[str]:
    from dynfuse.fusion.steering import steered_by

    graph, options, problems = recipe.graph, recipe.options, []
    if not isinstance(graph, LoadedGraph) or graph.is_static:
        steering: dict[Tensor, dict[str, Settings]] = {
            x: {} for x in graph.live() if getattr(x.component, "settings", None)
        }
        for name, given in options.settings.items():
            try:
                steering |= {x: {x.name: given} for x in steered_by(graph, name)}
            except Error as problem:
                problems.append(str(problem))
        for tensor, settings in steering.items():
            alone = Options(precision=options.precision, settings=settings)
            problems += _problems(replace(recipe, graph=_alone(tensor), options=alone), machine)
        unknown = [name for name in options.cut_after if name not in graph.tensors]
        problems += [f"cut_after: there is no component {name!r}" for name in unknown]
    return problems


def _alone(tensor: Tensor) -> Graph:
    """A graph of one component."""
    from dynfuse.ir import reference  # slow to import

    graph, inputs = Graph(), []
    for number, x in enumerate(tensor.inputs):
        name = f"{tensor.name}/operand{number}"
        if x.is_constant:
            inputs.append(graph.constant(reference.constant_value(x), quant=x.quant, name=name))
        else:
            inputs.append(graph.input(name, x.shape, x.dtype, quant=x.quant))
    graph.output(graph.adopt(tensor, inputs))
    return graph
