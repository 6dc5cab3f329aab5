"""graph -> rewrites -> kernel units -> kernels -> `Program`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from dynfuse.codegen.cpu.scheduler import CpuScheduler
from dynfuse.codegen.gpu.hardware import hardware_for
from dynfuse.codegen.gpu.scheduler import GpuScheduler
from dynfuse.codegen.isa import instruction_set
from dynfuse.codegen.layout import Layout
from dynfuse.fusion.arena import plan_arena
from dynfuse.fusion.checks import add_index_checks
from dynfuse.fusion.fuser import fuse
from dynfuse.fusion.placement import place_tensors
from dynfuse.fusion.pooling import pool_in_blocks
from dynfuse.fusion.rewrites import simplify, with_settings
from dynfuse.fusion.row_pools import pool_by_rows
from dynfuse.ir.dag import Tensor
from dynfuse.ir.errors import require
from dynfuse.ir.graph import Graph
from dynfuse.ir.machine import Gpu, Machine
from dynfuse.ir.options import Options
from dynfuse.ir.program import ALIGNMENT, Argument, Kernel, Port, Program
from dynfuse.ir.types import Array, round_up
from dynfuse.ir.units import Draft


def build_program(graph: Graph, machine: Machine, options: Options) -> Program:
    require(graph.outputs, "the graph has no output; mark one with graph.output(tensor)")
    graph, cuts = _simplified(graph, machine, options)
    checks = add_index_checks(graph)
    places = place_tensors(graph)
    ports = {
        x: (space, n)
        for space, own in (("input", graph.inputs), ("output", graph.outputs))
        for n, x in enumerate(own.values())
    }
    layout = Layout(instruction_set(machine), places, ports, options.float_storage)
    scheduler = (
        GpuScheduler(machine, layout, options, hardware_for(graph, machine, options))
        if isinstance(machine, Gpu)
        else CpuScheduler(machine, layout, options)
    )
    joins = {graph.tensors[name] for name in options.fuse_after if name in graph.tensors}
    cuts |= {graph.tensors[name] for name in options.split_after if name in graph.tensors}
    drafts = [scheduler.write(unit) for unit in fuse(graph, scheduler, places, cuts, joins, options.fuse)]
    sizes = {root: layout.nbytes(root) for draft in drafts for root in draft.roots}
    offsets, arena_bytes = plan_arena(
        {x: size for x, size in sizes.items() if x not in ports}, [d.roots for d in drafts]
    )
    homes = {root: ("arena", offset) for root, offset in offsets.items()} | ports
    kernels, weights = _linked(drafts, homes, sizes)
    return Program(
        machine,
        _ports(graph.inputs),
        _ports(graph.outputs),
        kernels,
        weights,
        arena_bytes,
        checks,
        layout.isa.flags,
        layout.isa.features,
        scheduler.relayed(kernels, drafts) if isinstance(scheduler, GpuScheduler) else (),
    )


def _simplified(graph: Graph, machine: Machine, options: Options) -> tuple[Graph, set[Tensor]]:
    """The tensors to cut after pass through the rewrites as outputs, so that none of them is merged away."""
    unknown = [name for name in options.cut_after if name not in graph.tensors]
    require(not unknown, f"cut_after: the graph has no tensor named {unknown}; see graph.tensors")
    live = {x.name for x in graph.live()}
    pins = {f"\0{name}": name for name in options.cut_after if name in live}
    graph = graph.rewritten(lambda new, old, inputs: None)
    graph.outputs |= {pin: graph.tensors[name] for pin, name in pins.items()}
    graph = simplify(with_settings(graph, options.settings), options.fuse)
    if options.fuse:
        graph = graph.rewritten(pool_in_blocks if isinstance(machine, Gpu) else pool_by_rows)
    cuts = {graph.outputs.pop(pin) for pin in pins}
    return graph, cuts


def _linked(
    drafts: Sequence[Draft], homes: Mapping[Tensor, tuple[str, int]], sizes: Mapping[Tensor, int]
) -> tuple[tuple[Kernel, ...], Array]:
    """The kernels with their addresses, and all their weights."""
    starts = np.cumsum([0, *(round_up(draft.weights.size, ALIGNMENT) for draft in drafts)]).tolist()
    weights, kernels = np.zeros(starts[-1], np.uint8), []
    for draft, start in zip(drafts, starts, strict=False):
        weights[start : start + draft.weights.size] = draft.weights
        arguments = tuple(Argument(*homes[root], sizes[root], written) for root, written in draft.roots.items())
        kernels.append(replace(draft.kernel, arguments=arguments, weights_offset=start))
    return tuple(kernels), weights


def _ports(tensors: Mapping[str, Tensor]) -> tuple[Port, ...]:
    return tuple(Port(name, x.type.shape, x.dtype, x.quant) for name, x in tensors.items())
