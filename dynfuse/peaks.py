"""Measures the most multiplies and bytes that this device handles in a second, with kernels that do nothing else."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from dynfuse.api import compile
from dynfuse.codegen.isa import amx, instruction_set
from dynfuse.codegen.isa.table import Atom
from dynfuse.ir.graph import Graph
from dynfuse.ir.machine import Gpu
from dynfuse.ir.program import Argument, Kernel, Port, Program, Report
from dynfuse.ir.types import BYTES, Array, Quant
from dynfuse.model import Model

_SECONDS = 0.05  # for each measurement: long enough for sleeping workers to reach cores of their own
_STEPS = 20_000
_READ_BYTES = 32 << 20  # by each thread, however small its working set
_LARGEST_WORKING_SET = 256 << 20
_LINE_BYTES = 512
_GPU_STEPS, _GPU_GROUPS_PER_UNIT, _GPU_GEMM_SIZE = 256, 16, 1024


@dataclass(frozen=True)
class _Multiply:
    feature: str
    dtype: str
    vector_bytes: int
    multiplies: int
    assembly: str  # adds %2 times %3 to %0, and may spoil %1


def _x86(feature: str, dtype: str, vector_bytes: int, operand_bytes: int, assembly: str) -> _Multiply:
    return _Multiply(feature, dtype, vector_bytes, vector_bytes // operand_bytes, assembly)


_PAIRS = "vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
_MULTIPLIES = (
    _x86("avx512f", "float32", 64, 4, "vfmadd231ps %3, %2, %0"),
    _x86("fma", "float32", 32, 4, "vfmadd231ps %3, %2, %0"),
    _x86("avx512_bf16", "bfloat16", 64, 2, "vdpbf16ps %3, %2, %0"),
    _x86("avx512_vnni", "int8", 64, 1, "vpdpbusd %3, %2, %0"),
    _x86("avx_vnni", "int8", 32, 1, "%{vex%} vpdpbusd %3, %2, %0"),
    _x86("avx512bw", "int8", 64, 2, _PAIRS),
    _x86("avx2", "int8", 32, 2, _PAIRS),
    _Multiply("asimd", "float32", 16, 4, "fmla %0.4s, %2.4s, %3.4s"),
    _Multiply("asimdhp", "float16", 16, 8, "fmla %0.8h, %2.8h, %3.8h"),
    _Multiply("i8mm", "int8", 16, 32, "smmla %0.4s, %2.16b, %3.16b"),
    _Multiply("asimddp", "int8", 16, 16, "sdot %0.4s, %2.16b, %3.16b"),
    _Multiply("asimd", "int8", 16, 4, "smlal %0.4s, %2.4h, %3.4h"),
)
_PORTABLE = _Multiply("", "float32", 16, 4, "")

_C = """typedef {element} vector __attribute__((vector_size({vector_bytes}), aligned(4)));
void peak(void *const *tensors, const void *weights, void *scratch, const int32_t window[4]) {{
    const int32_t *size = tensors[1];
    for (long row = window[0]; row < window[1]; row++) {{
        const vector *data = (const vector *)tensors[0] + row * size[0];
        vector a = data[0], b = data[1], spare = a, {sums};
        {loops} {{
            {steps}
        }}
        ((float *)tensors[2])[row] = ({total})[0];
    }}
}}"""
_TILE_STEPS = 2000
_TILES = """void peak(void *const *tensors, const void *weights, void *scratch, const int32_t window[4]) {{
    static const uint8_t shapes[64] = {{{shapes}}};
    __asm__ volatile("ldtilecfg %0" :: "m"(shapes));
    __asm__ volatile("{loads}" :: "r"(tensors[0]), "r"(64LL) : "memory");
    for (long step = 0; step < (window[1] - window[0]) * *(const int32_t *)tensors[1]; step++)
        __asm__ volatile("{multiplies}");
    __asm__ volatile("tilerelease");
}}"""
_OPENCL = """kernel void peak(
    global const float4 *data, global const int *size, global float *out, global uchar *w) {{
    int item = get_global_id(0), items = get_global_size(0);
    float4 a = data[0], b = data[1], {sums};
    {loops} {{
        {steps}
    }}
    out[item] = dot({total}, a);
}}"""


class Peaks:
    """For one model's device, instruction set and threads."""

    def __init__(self, model: Model) -> None:
        self._program, self._threads = model.program, model.threads
        machine = self._program.machine
        self._gpu = machine if isinstance(machine, Gpu) else None
        self._items = self._threads
        if self._gpu:
            self._items = self._gpu.compute_units * _GPU_GROUPS_PER_UNIT * min(256, self._gpu.max_work_group)
        self._multiplies: dict[str, float] = {}
        self._bytes: dict[int, float] = {}

    def multiplies_per_second(self, dtype: str) -> float:
        """With the best instruction that takes such operands, or else with float32's."""
        dtype = "int8" if dtype in BYTES else dtype
        if dtype not in self._multiplies:
            self._multiplies[dtype] = self._gpu_multiplies(dtype) if self._gpu else self._cpu_multiplies(dtype)
        return self._multiplies[dtype]

    def bytes_per_second(self, working_set: int) -> float:
        """Reading this many bytes again and again, so from whichever cache holds them."""
        least = _LINE_BYTES * (2 if self._gpu else 8 * self._items)
        size = max(least, min(_LARGEST_WORKING_SET, 1 << max(0, working_set.bit_length() - 1)))
        if size not in self._bytes:
            self._bytes[size] = self._gpu_reading(size) if self._gpu else self._cpu_reading(size)
        return self._bytes[size]

    @cached_property
    def _instructions(self) -> list[_Multiply]:
        return [x for x in _MULTIPLIES if x.feature in self._program.required_features] or [_PORTABLE]

    def _cpu_multiplies(self, dtype: str) -> float:
        if atom := next((x for x in instruction_set(self._program.machine).tile_atoms if x.w == dtype), None):
            return self._tile_multiplies(atom)
        row = next((x for x in self._instructions if x.dtype == dtype), None)
        if row is None:
            return self.multiplies_per_second("float32")
        # Enough independent sums to hide the instruction's latency, and few enough to stay in registers.
        is_arm = "asimd" in self._program.required_features
        count, register = (24, "w") if is_arm else (24, "v") if row.vector_bytes == 64 else (12, "x")
        operands = f'"+{register}"(SUM), "=&{register}"(spare) : "{register}"(a), "{register}"(b)'
        step = f'__asm__ volatile("{row.assembly}" : {operands});' if row.assembly else "SUM = SUM * a + b;"
        loop = "for (int step = 0; step < size[1]; step++)"
        source = _source(_C, count, loop, step, element="float", vector_bytes=row.vector_bytes)
        return self._items * _STEPS * count * row.multiplies / self._least_seconds(source, 1024, 0, _STEPS)

    def _tile_multiplies(self, atom: Atom) -> float:
        """Six tiles of sums, and one for each operand."""
        source = _TILES.format(
            shapes=", ".join(map(str, amx.configuration(dict.fromkeys(range(8), (amx.TILE_ROWS, amx.TILE_WORDS))))),
            loads="; ".join(f"tileloadd (%0,%1), %%tmm{tile}" for tile in (6, 7)),
            multiplies="; ".join(f"{atom.instruction} %tmm7, %tmm6, %tmm{tile}" for tile in range(6)),
        )
        each = amx.TILE_ROWS * amx.TILE_WORDS**2 * atom.k
        return self._items * _TILE_STEPS * 6 * each / self._least_seconds(source, 1024, _TILE_STEPS, 0)

    def _cpu_reading(self, size: int) -> float:
        vector_bytes = max(x.vector_bytes for x in self._instructions)
        own = size // self._items // _LINE_BYTES * _LINE_BYTES
        passes = max(1, _READ_BYTES // own)
        loops = "for (int pass = 0; pass < size[1]; pass++) for (long i = 0; i < size[0]; i += 8)"
        source = _source(_C, 8, loops, "SUM += data[i + NUMBER];", element="uint32_t", vector_bytes=vector_bytes)
        return self._items * own * passes / self._least_seconds(source, size, own // vector_bytes, passes)

    def _gpu_multiplies(self, dtype: str) -> float:
        if dtype == "float32":
            source = _source(_OPENCL, 8, "for (int step = 0; step < size[1]; step++)", "SUM = mad(SUM, a, b);")
            return self._items * _GPU_STEPS * 8 * 4 / self._least_seconds(source, 1024, 0, _GPU_STEPS)
        return max(self.multiplies_per_second("float32"), self._gpu_gemm(dtype))

    def _gpu_gemm(self, dtype: str) -> float:
        """OpenCL C cannot name a GPU's matrix instructions, so their peak is taken from a large generated product."""
        size, graph = _GPU_GEMM_SIZE, Graph()
        rows = 64 * self._program.machine.compute_units if isinstance(self._program.machine, Gpu) else size
        stored, quant = ("int8", Quant(1.0)) if dtype == "int8" else ("float32", None)
        x = graph.input("x", (rows, size), stored, quant=quant)
        weights = np.random.default_rng(0).integers(-127, 128, (size, size)).astype(stored)
        graph.output(graph.gemm(x, graph.constant(weights, quant=quant)))
        model = compile(graph, target="opencl", precision={"float16": "f16", "bfloat16": "bf16"}.get(dtype))
        return rows * size * size / max(model.time_kernels(np.ones((rows, size), stored), repeats=5))

    def _gpu_reading(self, size: int) -> float:
        loop = "for (int step = 0, i = item; step < size[1]; step++)"
        source = _source(_OPENCL, 8, loop, "SUM += data[i & (size[0] - 1)], i += items + 64;")
        steps = max(16, size // (self._items * 128))
        return self._items * steps * 128 / self._least_seconds(source, size, size // 16, steps)

    def _least_seconds(self, function: str, nbytes: int, *sizes: int) -> float:
        data = _aligned_ones(nbytes // 4)
        ports = (
            Port("data", data.shape, "float32"),
            Port("size", (2,), "int32"),
            Port("sums", (self._items,), "float32"),
        )
        arguments = [("input", 0, False), ("input", 1, False), ("output", 0, True)]
        kernel = Kernel(
            *("peak", (), "peak", "", () if self._gpu else ("#include <stdint.h>",), function),
            tuple(Argument(s, n, port.type.nbytes, w) for (s, n, w), port in zip(arguments, ports, strict=True)),
            *(0, 0, Report((), (), 0, "float32", 0, 0, "")),
            window=(self._items, 1),
            global_size=self._items,
            local_size=min(256, self._gpu.max_work_group) if self._gpu else 0,
        )
        like, weights = self._program, np.zeros(0, np.uint8)
        program = Program(
            like.machine, ports[:2], ports[2:], (kernel,), weights, 0, (), like.flags, like.required_features
        )
        model = Model(program, self._threads)
        timed = partial(model.kernel_seconds, data, np.array(sizes, np.int32))
        return float(timed(repeats=min(1000, int(_SECONDS / timed(repeats=2).min()) + 1)).min())


def _source(outline: str, count: int, loops: str, step: str, **types: object) -> str:
    sums = [f"sum{number}" for number in range(count)]
    steps = (step.replace("SUM", name).replace("NUMBER", str(number)) for number, name in enumerate(sums))
    starts = ", ".join(f"{name} = a + {number}" for number, name in enumerate(sums))
    return outline.format(sums=starts, loops=loops, steps=" ".join(steps), total=" + ".join(sums), **types)


def _aligned_ones(count: int) -> Array:
    """A load that straddles two cache lines takes twice as long."""
    spare = np.ones(count + 16, np.float32)
    return spare[-spare.ctypes.data % 64 // 4 :][:count]
