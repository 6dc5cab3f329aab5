"""What the cost model assumes of a GPU. Times are in cycles, and rates are for one compute unit."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dynfuse.codegen.gpu.configuration import family
from dynfuse.ir.components.base import Family
from dynfuse.ir.graph import Graph
from dynfuse.ir.machine import Gpu
from dynfuse.ir.options import Options

SHORT_LAYER = 1 << 14  # results for each compute unit, which take about as long as a launch

Numbers = Any  # a number, or an array with one for each plan that is being weighed


@dataclass(frozen=True)
class Hardware:
    warp: int  # threads that run in step
    group_sizes: tuple[int, ...]
    threads: int  # that can be resident
    registers: int
    registers_per_thread: int
    local_bytes: int
    searches_tiles: bool  # or else a lone convolution's tile comes from the configuration table
    issue: float  # for a warp's instruction
    line: float  # for 128 bytes from the first cache or from local memory
    matrix: float  # for a tensor-core product
    cache_rate: float  # bytes in a cycle, from the cache that all units share
    memory_rate: float
    cache_bytes: int
    instruction_latency: float  # between one thread's instructions
    load_latency: float
    barrier: float
    start: float  # before a kernel does anything
    launch: float  # that the host takes for each kernel
    leg_registers: int = 0  # for each thread of a relay, or 0 if there are no relays
    leg_saving: int = 0  # of `start`, for a kernel that is a leg of one
    group_start: float = 500
    dispatch: float = 100
    item_instructions: float = 20  # to find an item's place
    place_instructions: float = 8  # for each address
    place_registers: float = 1.0
    spare_registers: float = 28  # for indices and pointers
    register_factor: float = 1.0
    spilling: float = 2.0  # the power of a shortage of registers that it slows a phase by
    global_line: float = 1.2  # how much dearer a line of the cache is than one of local memory
    repeat: float = 0.0  # of a line's time, for one that several threads load alike
    sector: float = 24  # bytes that are moved in vain, for each pixel of which only some channels are wanted
    unit_rate: float = 60  # the most bytes in a cycle that one unit can fetch
    matrix_latency: float = 8
    code: float = 0.5  # to fetch an instruction for the first time
    special: float = 1.5  # for a warp's exponential or reciprocal
    alone: float = 1.09  # how much slower a work-group is with no other to fill its waits at barriers
    uneven_parts: float = 0.0  # the power of the busiest part's excess of warps that it slows a phase by
    last_wave: float = 0.4  # how much of its empty places a last, partial wave of work-groups pays for
    overlap: float = 2.0  # the norm that combines times which partly overlap

    def share_of_run(self, cycles: Numbers, is_leg: Numbers) -> Numbers:
        """The host launches the next kernels while one runs, so the longer of the two counts most."""
        return np.where(is_leg, cycles - self.leg_saving, np.maximum(cycles, 0.8 * self.launch + 0.2 * cycles))


# From fits to kernels timed on an H100, by `benchmarks/gpu_costs.py`.
NVIDIA = Hardware(
    warp=32,
    group_sizes=(64, 128, 256, 512),
    threads=2048,
    registers=65536,
    registers_per_thread=248,
    local_bytes=200 << 10,
    searches_tiles=True,
    issue=0.155,
    line=0.797,
    matrix=0.691,
    cache_rate=110,
    memory_rate=12.8,
    cache_bytes=24 << 20,
    instruction_latency=1.3,
    load_latency=480,
    barrier=46.9,
    start=7000,
    launch=9600,
    leg_registers=128,
    leg_saving=1500,
    group_start=196,
    dispatch=28.9,
    item_instructions=9.69,
    place_instructions=3.85,
    place_registers=0.908,
    spare_registers=28.5,
    register_factor=0.884,
    spilling=0.9,
    global_line=0.963,
    repeat=1.0,
    sector=26.2,
    unit_rate=170,
    matrix_latency=3.73,
    code=0.49,
    uneven_parts=0.4,
    last_wave=0.329,
    special=0.947,
    overlap=1.52,
)

# From the published shape of a Mali Valhall core. We have none to time.
MOBILE = Hardware(
    warp=16,
    group_sizes=(64, 128, 256),
    threads=1024,
    registers=32768,
    registers_per_thread=64,
    local_bytes=32 << 10,
    searches_tiles=False,
    issue=0.5,
    line=2.0,
    matrix=0,
    cache_rate=16,
    memory_rate=3,
    cache_bytes=1 << 20,
    instruction_latency=4,
    load_latency=300,
    barrier=100,
    start=8000,
    launch=16000,
    spare_registers=12,
)


def hardware(gpu: Gpu) -> Hardware:
    return NVIDIA if family(gpu) == "nvidia" else MOBILE


def hardware_for(graph: Graph, gpu: Gpu, options: Options) -> Hardware:
    """Where the layers are large, the host runs ahead of them, and relays would only hold them to fewer registers."""
    own, sizes = hardware(gpu), [x.type.size for x in graph.live() if x.family not in (None, Family.MAP, Family.VIEW)]
    if own.leg_registers and sum(sizes) > len(sizes) * gpu.compute_units * SHORT_LAYER:
        return replace(own, leg_registers=0, launch=0)
    return own if "sm_75" in gpu.features and options.fuse else replace(own, leg_registers=0)
