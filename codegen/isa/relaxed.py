"""What `fast_relaxed_math` changes on a CPU: rows that are quicker and less exact, and sums in half precision."""

import functools
from dataclasses import replace
from string import Template

from dynfuse.codegen.isa.table import Atom, InstructionSet, rows

HALVES = Atom("dot_halves", "fmla in float16", "float16", "float16", k=2)

_POWER = ("0.0780245f", "0.2260672f", "0.6958335f", "0.9999252f")  # 2**f within 1e-4, for f from 0 to 1
_SCALED = "{a} * 1.44269504f"  # exp(a) is 2 to this power


def _power(multiply_add: str, splat: str) -> str:
    """Horner's rule, where `multiply_add` has $x and $c in it."""
    terms = [f"{splat}({coefficient})" for coefficient in _POWER]
    return functools.reduce(lambda x, c: Template(multiply_add).substitute(x=x, c=c), terms)


def _x86(prefix: str, exp: str) -> dict[str, str]:
    """Its own maximum and minimum may lose a NaN."""
    extremes = {f"{op}:float32": f"{prefix}_{op[:3]}_ps({{a}}, {{b}})" for op in ("maximum", "minimum")}
    return extremes | {"exp": exp.replace("POWER", _power(f"{prefix}_fmadd_ps($x, f, $c)", f"{prefix}_set1_ps"))}


_ROWS = {
    "AVX-512": _x86(
        "_mm512",
        f"const __m512 t = {_SCALED}, f = _mm512_reduce_ps(t, _MM_FROUND_TO_NEG_INF); _mm512_scalef_ps(POWER, t)",
    ),
    "AVX2": _x86(
        "_mm256",
        f"const __m256 t = _mm256_min_ps(_mm256_max_ps({_SCALED}, _mm256_set1_ps(-127)), _mm256_set1_ps(128)); "
        "const __m256 whole = _mm256_floor_ps(t), f = t - whole; "
        "(__m256)(((i32x8)_mm256_cvttps_epi32(whole) + 127) << 23) * POWER",
    ),
    "NEON": {
        "exp": f"const f32x4 t = vminq_f32(vmaxq_f32({_SCALED}, vdupq_n_f32(-127)), vdupq_n_f32(128)); "
        "const f32x4 f = t - vrndmq_f32(t); "
        f"(f32x4)((vcvtmq_s32_f32(t) + 127) << 23) * {_power('vfmaq_f32($c, $x, f)', 'vdupq_n_f32')}"
    },
}


@functools.cache
def relaxed(isa: InstructionSet) -> InstructionSet:
    return replace(isa, vector_rows={**isa.vector_rows, **rows(_ROWS.get(isa.name, {}), functions=True)})
