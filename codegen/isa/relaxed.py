"""What `fast_relaxed_math` changes on a CPU: a shorter exponential, and sums in half precision."""

import functools
from dataclasses import replace
from string import Template

from dynfuse.codegen.isa.table import Atom, InstructionSet, rows

HALVES = Atom("dot_halves", "fmla in float16", "float16", "float16", k=2)

_POWER = ("0.07706704f", "0.22764499f", "0.69511679f", "1.0f")  # 2**f within 1e-4, for f from 0 to 1
_SCALED = "{a} * 1.44269504f"  # exp(a) is 2 to this power


def _power(multiply_add: str, splat: str) -> str:
    """Horner's rule, where `multiply_add` has $x and $c in it."""
    terms = [f"{splat}({coefficient})" for coefficient in _POWER]
    return functools.reduce(lambda x, c: Template(multiply_add).substitute(x=x, c=c), terms)


_EXP = {
    "AVX-512": f"const __m512 t = {_SCALED}, f = _mm512_reduce_ps(t, _MM_FROUND_TO_NEG_INF); "
    f"_mm512_scalef_ps({_power('_mm512_fmadd_ps($x, f, $c)', '_mm512_set1_ps')}, t)",
    "AVX2": f"const __m256 t = _mm256_min_ps(_mm256_set1_ps(128), _mm256_max_ps(_mm256_set1_ps(-127), {_SCALED})); "
    "const __m256 whole = _mm256_floor_ps(t), f = t - whole; (__m256)(((i32x8)_mm256_cvttps_epi32(whole) + 127) << 23)"
    f" * {_power('_mm256_fmadd_ps($x, f, $c)', '_mm256_set1_ps')}",
    "NEON": f"const f32x4 t = vminq_f32(vmaxq_f32({_SCALED}, vdupq_n_f32(-127)), vdupq_n_f32(128)); "
    "const f32x4 f = t - vrndmq_f32(t); "
    f"(f32x4)((vcvtmq_s32_f32(t) + 127) << 23) * {_power('vfmaq_f32($c, $x, f)', 'vdupq_n_f32')}",
}


@functools.cache
def relaxed(isa: InstructionSet) -> InstructionSet:
    """It still keeps NaN and infinity, and errs far less than bfloat16 does, so that precision uses it too."""
    extra = rows({"exp": _EXP[isa.name]} if isa.name in _EXP else {}, functions=True)
    return replace(isa, vector_rows={**isa.vector_rows, **extra})
