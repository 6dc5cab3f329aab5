"""Runs NVIDIA's kernels on any OpenCL device, with each PTX instruction replaced by its plain meaning."""

import re
from dataclasses import replace
from unittest import mock

import dynfuse as df
from dynfuse.codegen.gpu import scheduler
from dynfuse.codegen.gpu.phase import Phase
from dynfuse.codegen.gpu.planning import plans
from dynfuse.codegen.gpu.team import Team
from dynfuse.codegen.targets import named
from dynfuse.ir.index import Index, minimum
from dynfuse.ir.options import Options
from dynfuse.pipeline import build_program

H100 = replace(named("opencl:h100"), max_work_group=256)  # the most that every device takes with no register limit

MEANINGS = """
static float from_f16(int w, int n) { const ushort bits = w >> 16 * n; return vload_half(0, (const half *)&bits); }
static float from_bf16(int w, int n) { return as_float(w >> 16 * n << 16); }
static int from_s8(int w, int n) { return (char)(w >> 8 * n); }
static int from_u8(int w, int n) { return (uchar)(w >> 8 * n); }
static uint to_f16(float x) { ushort bits; vstore_half_rte(x, 0, (half *)&bits); return bits; }
static uint to_bf16(float x) { return isnan(x) ? 0x7FFF : (as_uint(x) + 0x7FFF + (as_uint(x) >> 16 & 1)) >> 16; }
static float max_NaN(float a, float b) { return isnan(a) || isnan(b) ? NAN : fmax(a, b); }
static float min_NaN(float a, float b) { return isnan(a) || isnan(b) ? NAN : fmin(a, b); }
static float fma_down(float a, float b, float c) {
    const double product = (double)a * b, sum = product + c, part = sum - product;
    const float nearest = sum;  // the rest below is exact, by Knuth's two-sum
    return (sum - nearest) + ((product - (sum - part)) + (c - part)) < 0 ? nextafter(nearest, -INFINITY) : nearest;
}

// The fragments of the PTX manual. Thread 4g + t has, of A, rows g and g + 8 in turn; of B, column g; and of the sums,
// columns 2t and 2t + 1 of rows g and g + 8. Its words of A and B cover the same part of the reduction.
#define MMA(name, T, from, from_b, k) \\
__attribute__((noinline)) T##4 name(int4 a, int2 b, T##4 c, local int *exchange) { \\
    const int thread = get_local_id(0), g = thread % 32 / 4, t = thread % 4; \\
    local int *warp = exchange + thread / 32 * 32 * 6; \\
    vstore4(a, 0, exchange + thread * 6), vstore2(b, 0, exchange + thread * 6 + 4); \\
    barrier(CLK_LOCAL_MEM_FENCE); \\
    T sums[4] = {c.s0, c.s1, c.s2, c.s3}; \\
    _Pragma("nounroll") for (int n = 0; n < 4 * 8 * k; n++) { \\
        const int own = n % 4, other = n / 4 % 4, word = n / 16 % 2, place = n / 32; \\
        const int x = warp[(4 * g + other) * 6 + 2 * word + own / 2]; \\
        sums[own] += from(x, place) * from_b(warp[(4 * (2 * t + own % 2) + other) * 6 + 4 + word], place); \\
    } \\
    barrier(CLK_LOCAL_MEM_FENCE); \\
    return vload4(0, sums); \\
}
MMA(emulated_mma_f16, float, from_f16, from_f16, 2)
MMA(emulated_mma_bf16, float, from_bf16, from_bf16, 2)
MMA(emulated_mma_s8, int, from_s8, from_s8, 4)
MMA(emulated_mma_u8, int, from_s8, from_u8, 4)
"""

INSTRUCTIONS = {
    r"\{\.reg \.f16 .*": "{0} = from_f16({2}, 0), {1} = from_f16({2}, 1)",
    r"cvt\.rn\.(b?f16)x2\.f32 .*": r"{0} = to_\1({1}) << 16 | to_\1({2})",
    r"cvt\.rn\.relu\.(b?f16)x2\.f32 .*": r"{0} = to_\1(max_NaN({1}, 0)) << 16 | to_\1(max_NaN({2}, 0))",
    r"min\.NaN\.(b?f16)x2 .*": r"{0} = to_\1(min_NaN(from_\1({1}, 1), from_\1({2}, 1))) << 16"
    r" | to_\1(min_NaN(from_\1({1}, 0), from_\1({2}, 0)))",
    r"(max|min)\.NaN\.f32 .*": r"{0} = \1_NaN({1}, {2})",
    r"dp4a\.(.)32\.s32 .*": r"{0} = {3}; for (int n = 0; n < 4; n++) {0} += from_\g<1>8({1}, n) * from_s8({2}, n)",
    r"mad\.wide\.s32 .*": "{0} = (long){1} * {2} + ({3})",
    r"fma\.rm\.f32 .*": "{0} = fma_down({1}, {2}, {3})",
    r"fma\.rn\.sat\.f32 .*": "{0} = fmin(fmax(fma({1}, {2}, {3}), 0), 1)",
    r"cvt\.rmi\.s32\.f32 .*": "{0} = convert_int_sat(floor({1}))",
    r"cvt\.rzi\.s32\.f32 .*": "{0} = convert_int_sat({1})",
    r"tanh\.approx\.f32 .*": "{0} = tanh({1})",
    r"prmt\.b32 .*": "{0} = as_int(shuffle2(as_char4({1}), as_char4({2}), "
    "convert_uchar4((int4)({3}) >> (int4)(0, 4, 8, 12) & 7)))",
    r"cvt\.pack\.sat\.u8.*": "{0} = {3} << 16 | convert_uchar_sat({1}) << 8 | convert_uchar_sat({2})",
    r"cvt\.pack\.sat\.s8.*": "{0} = {3} << 16 | (uchar)convert_char_sat({1}) << 8 | (uchar)convert_char_sat({2})",
    r"mul\.rn\.f16x2 .*": "{0} = to_f16(from_f16({1}, 1) * from_f16({2}, 1)) << 16"
    " | to_f16(from_f16({1}, 0) * from_f16({2}, 0))",
    r"ex2\.approx\.ftz\.f32 .*": "{0} = exp2({1})",
    r"rcp\.approx\.ftz\.f32 .*": "{0} = 1 / ({1})",
}


def _plain(statement):
    instruction, operands = statement[1], re.findall(r'"=?[frl]"\(((?:[^()]|\(long\))*)\)', statement[2])
    (meaning,) = (m.expand(text) for pattern, text in INSTRUCTIONS.items() if (m := re.fullmatch(pattern, instruction)))
    return meaning.format(*operands) + ";"


def _emulated(kernel):
    helpers = [re.sub(r'__asm__ volatile\("prefetch.*?\)\);', "", x) for x in kernel.prelude if "mma.sync" not in x]
    helpers = [re.sub(r'__asm__\("(.*?)" :(.*)\);', _plain, piece) for piece in helpers]
    calls = [
        f"#define mma_{x}_{'i32' if '8' in x else 'f32'}x4(a, b, c) emulated_mma_{x}(a, b, c, exchange)"
        for x in ("f16", "bf16", "s8", "u8")
    ]
    exchange = f"    local int exchange[{6 * kernel.local_size}];\n"
    function = re.sub(r"^(?=    \w.*;$)", exchange, kernel.function, count=1, flags=re.MULTILINE)
    return replace(kernel, prelude=(helpers[0], MEANINGS, *calls, *helpers[1:]), function=function, options=())


def _share_with_no_idle_warp(team, count, together=1, unroll=1, share=Team.share):
    if together == 1:
        yield from share(team, count)
        return
    workers = team.threads // together
    for turn in team.b.loop("round", 0, -(-count // workers), unroll=1):
        yield minimum(turn * workers + team.thread // together, count - 1)


def _job_with_no_idle_warp(phase, site, chunk, resident_job=Phase.resident_job):
    job, busy = resident_job(phase, site, chunk)
    return job, Index() if phase.together > 1 else busy


def emulated(graph, **options):
    """The exchange between a warp's threads takes barriers here, so idle warps repeat another's work instead."""
    with (
        mock.patch.object(Team, "share", _share_with_no_idle_warp),
        mock.patch.object(Phase, "resident_job", _job_with_no_idle_warp),
    ):
        program = build_program(graph, H100, Options(**options))
    kernels = tuple(map(_emulated, program.kernels))
    return df.Model(replace(program, kernels=kernels, relayed=(), required_features=frozenset()))


def _emulated_relay(kernel):
    """Its counters lie in the zeros that end its weights."""
    meanings = {
        r"\{\.global": f"counters = (ulong)(weights + {kernel.weights_bytes - 8});",
        "atom.global.inc": "turn = atomic_inc(COUNTER(0)); if (turn == LAST) atomic_xchg(COUNTER(0), 0);",
        "ld.acquire": "finished = atomic_add(COUNTER(1), 0);",
        "red.release": "if (atomic_inc(COUNTER(1)) == LAST) atomic_xchg(COUNTER(1), 0);",
    }
    function = kernel.function
    for instruction, meaning in meanings.items():
        function = re.sub(rf'__asm__( volatile)?\("{instruction}.*', meaning, function)
    last = re.search(r'"r"\((\d+)\)', kernel.function)[1]
    macros = f"#define COUNTER(n) ((volatile global int *)counters + n)\n#undef LAST\n#define LAST {last}\n"
    return replace(_emulated(kernel), function=macros + function)


def emulated_relays(graph, **options):
    """For float32, which has no tensor cores. Only on NVIDIA may threads leave before a barrier, so none is spare."""

    def full(*arguments):
        return [x._replace(tiling=x.tiling._replace(threads=H100.max_work_group)) for x in plans(*arguments)]

    with mock.patch.object(scheduler, "plans", full):
        program = build_program(graph, H100, Options(**options))
    relayed = tuple((_emulated_relay if "relay" in x.symbol else _emulated)(x) for x in program.relayed)
    kernels = tuple(map(_emulated, program.kernels))
    return df.Model(replace(program, kernels=kernels, relayed=relayed, required_features=frozenset()))
