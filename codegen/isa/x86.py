"""AVX2 and AVX-512, with the rows that each further feature adds."""

from dynfuse.codegen.isa import amx
from dynfuse.codegen.isa.c import FUSED_SCALARS, VECTOR_OPERATORS
from dynfuse.codegen.isa.table import Atom, InstructionSet, rows

AVX2_FEATURES = frozenset({"avx2", "fma", "f16c"})
AVX512_FEATURES = AVX2_FEATURES | {"avx512f", "avx512bw", "avx512vl", "avx512dq"}

_NEAREST = "_MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC"
_DOWN = "_MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC"
_EIGHT = "_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)"
_UPPER_HALF = "_mm256_extracti128_si256({b}, 1)"
_ORDER_512 = "_mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15)"
_ALTERNATE = ", ".join(str(at // 2 + at % 2 * 16) for at in reversed(range(32)))
_INTERLEAVE = "_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15)"


def _high_product(nudge: str, merge: str) -> str:
    """Even and odd lanes multiply apart, in 64 bits."""
    return (
        f"const $V nudge = $_set1_epi64$X({nudge}); "
        "const $V even = $_add_epi64($_mul_epi32({a}, {b}), nudge); "
        "const $V odd = $_add_epi64($_mul_epi32($_srli_epi64({a}, 32), $_srli_epi64({b}, 32)), nudge); " + merge
    )


# $ is the intrinsics' prefix, $V their integer vector, $S its suffix, $H the half-width integer load, and $B what
# repeats 16 bytes.
_BOTH = {
    "splat:float32": "$_set1_ps({a})",
    "splat:int32": "$_set1_epi32({a})",
    "load:float32": "$_loadu_ps({a})",
    "load_pair": "int64_t pair; memcpy(&pair, {a}, 8); $_set1_epi64$X(pair)",
    "load:int32": "$_loadu_$S({a})",
    "load:word": "$_loadu_$S({a})",
    "load:int16": "$_cvtepi16_epi32($H({a}))",
    "load:uint16": "$_cvtepu16_epi32($H({a}))",
    "load:float16": "$_cvtph_ps($H({a}))",
    "store:float32": "$_storeu_ps({a}, {b})",
    "store:int32": "$_storeu_$S({a}, {b})",
    "store:word": "$_storeu_$S({a}, {b})",
    "fma:float32": "$_fmadd_ps({a}, {b}, {c})",
    "raise_to": "$_max_ps({b}, {a})",
    "lower_to": "$_min_ps({b}, {a})",
    "maximum:int32": "$_max_epi32({a}, {b})",
    "minimum:int32": "$_min_epi32({a}, {b})",
    "abs:int32": "$_abs_epi32({a})",
    "sqrt": "$_sqrt_ps({a})",
    "convert:int32": "$_cvtepi32_ps({a})",
    "convert:float32": "$_cvttps_epi32({a})",
    "nearest_int": "$_cvtps_epi32({a})",
    "round_to_half": f"$_cvtph_ps($_cvtps_ph({{a}}, {_NEAREST}))",
    "shift_right_zeros": "$_srlv_epi32({a}, {b})",
    "pack:uint8": "$_packus_epi16($_packs_epi32({a}, {b}), $_packs_epi32({c}, {d}))",
    "pack:int8": "$_packs_epi16($_packs_epi32({a}, {b}), $_packs_epi32({c}, {d}))",
    **{
        f"pack_offset:{dtype}": f"const $V offset = {{e}}; $_{pack}_epi16("
        "$_adds_epi16($_packs_epi32({a}, {b}), offset), $_adds_epi16($_packs_epi32({c}, {d}), offset))"
        for dtype, pack in (("uint8", "packus"), ("int8", "packs"))
    },
    "clip_bytes:uint8": "$_min_epu8($_max_epu8({a}, {b}), {c})",
    "clip_bytes:int8": "$_min_epi8($_max_epi8({a}, {b}), {c})",
    # Each part of the table in turn. Adding with saturation sets the top bit of any other index, which then gives zero.
    "lookup_bytes": "const __m128i *table = {a}; $V found = $_setzero_$S(), index = {b}; "
    + "".join(
        f"found |= $_shuffle_epi8($B(table[{part}]), $_adds_epu8(index, $_set1_epi8(112))); "
        "index = $_sub_epi8(index, $_set1_epi8(16)); "
        for part in range(16)
    )
    + "found",
    # In assembly, since the compiler would regroup a tile's additions, and then spill them.
    "dot_pairs": '__asm__("vpaddd %1, %0, %0" : "+v"(c) : "v"($_madd_epi16({a}, {b}))); c',
}

_AVX2 = {
    "lane_numbers": _EIGHT,
    "load:uint8": "_mm256_cvtepu8_epi32(_mm_loadl_epi64({a}))",
    "load:int8": "_mm256_cvtepi8_epi32(_mm_loadl_epi64({a}))",
    **{
        f"store:{dtype}": f"_mm_storeu_si128({{a}}, _mm_{pack}_epi32(_mm256_castsi256_si128({{b}}), {_UPPER_HALF}))"
        for dtype, pack in (("int16", "packs"), ("uint16", "packus"))
    },
    "store:float16": f"_mm_storeu_si128({{a}}, _mm256_cvtps_ph({{b}}, {_NEAREST}))",
    "select:float32": "_mm256_blendv_ps({c}, {b}, (__m256){a})",
    "select:int32": "_mm256_blendv_epi8({c}, {b}, (__m256i){a})",
    "floor": "_mm256_floor_ps({a})",
    "lookup:int32": "_mm256_i32gather_epi32({a}, {b}, 4)",
    "lookup:float32": "_mm256_i32gather_ps({a}, {b}, 4)",
    "rotate": f"_mm256_permutevar8x32_epi32({{a}}, _mm256_add_epi32({_EIGHT}, _mm256_set1_epi32({{n}})))",
    "permute": "_mm256_permutevar8x32_epi32({a}, {b})",
    "lookup:uint8": "_mm256_and_si256(_mm256_i32gather_epi32({a}, {b}, 1), _mm256_set1_epi32(255))",
    "order_bytes": "_mm256_permutevar8x32_epi32({a}, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))",
    "interleave_bytes": f"_mm256_shuffle_epi8({{a}}, _mm256_broadcastsi128_si256({_INTERLEAVE}))",
    "store_half": "_mm_storeu_si128({a}, _mm256_extracti128_si256({b}, {n}))",
    "store_quarter": "const __m128i half = _mm256_extracti128_si256({b}, {n} / 2); "
    "_mm_storel_epi64({a}, _mm_srli_si128(half, {n} % 2 * 8))",
    **{
        op: _high_product(nudge, "_mm256_blend_epi32(_mm256_srli_epi64(even, 31), _mm256_add_epi64(odd, odd), 0xaa)")
        for op, nudge in (("high_product", "1 << 30"), ("high_product_down", "0"))
    },
}

_PART = "(1 << {n}) - 1"
# Where GCC sees that only a load's first lanes are used, it drops the mask, and so reads past the tensor's end.
_HIDDEN_PART = f'__mmask16 part = {_PART}; __asm__("" : "+k"(part)); '
_AVX512 = {
    "lane_numbers": "_mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)",
    "load:uint8": "_mm512_cvtepu8_epi32(_mm_loadu_si128({a}))",
    "load:int8": "_mm512_cvtepi8_epi32(_mm_loadu_si128({a}))",
    "load_part:float32": _HIDDEN_PART + "_mm512_maskz_loadu_ps(part, {a})",
    "load_part:int32": _HIDDEN_PART + "_mm512_maskz_loadu_epi32(part, {a})",
    "load_part:uint8": _HIDDEN_PART + "_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(part, {a}))",
    "load_part:int8": _HIDDEN_PART + "_mm512_cvtepi8_epi32(_mm_maskz_loadu_epi8(part, {a}))",
    "load_part:int16": _HIDDEN_PART + "_mm512_cvtepi16_epi32(_mm256_maskz_loadu_epi16(part, {a}))",
    "load_part:uint16": _HIDDEN_PART + "_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(part, {a}))",
    "load_part:float16": _HIDDEN_PART + "_mm512_cvtph_ps(_mm256_maskz_loadu_epi16(part, {a}))",
    **{f"store:{dtype}": "_mm256_storeu_si256({a}, _mm512_cvtepi32_epi16({b}))" for dtype in ("int16", "uint16")},
    "store:float16": f"_mm256_storeu_si256({{a}}, _mm512_cvtps_ph({{b}}, {_NEAREST}))",
    "store_part:float32": f"_mm512_mask_storeu_ps({{a}}, {_PART}, {{b}})",
    **{f"store_part:{dtype}": f"_mm512_mask_storeu_epi32({{a}}, {_PART}, {{b}})" for dtype in ("int32", "word")},
    **{
        f"store_part:{dtype}": f"_mm256_mask_storeu_epi16({{a}}, {_PART}, _mm512_cvtepi32_epi16({{b}}))"
        for dtype in ("int16", "uint16")
    },
    "store_part:float16": f"_mm256_mask_storeu_epi16({{a}}, {_PART}, _mm512_cvtps_ph({{b}}, {_NEAREST}))",
    **{
        f"{op}:float32": f"_mm512_cmp_ps_mask({{a}}, {{b}}, _CMP_{test})"
        for op, test in (("less", "LT_OQ"), ("at_most", "LE_OQ"), ("equal", "EQ_OQ"), ("unequal", "NEQ_UQ"))
    },
    **{
        f"{op}:int32": f"_mm512_cmp{test}_epi32_mask({{a}}, {{b}})"
        for op, test in (("less", "lt"), ("at_most", "le"), ("equal", "eq"), ("unequal", "neq"))
    },
    "select:float32": "_mm512_mask_blend_ps({a}, {c}, {b})",
    "select:int32": "_mm512_mask_blend_epi32({a}, {c}, {b})",
    "floor": f"_mm512_roundscale_ps({{a}}, {_DOWN})",
    "scale_by_power": "_mm512_scalef_ps({a}, {b})",
    "floor_of_fma": f"_mm512_cvt_roundps_epi32(_mm512_fmadd_round_ps({{a}}, {{b}}, {{c}}, {_DOWN}), {_DOWN})",
    "lookup:int32": "_mm512_i32gather_epi32({b}, {a}, 4)",
    "lookup:float32": "_mm512_i32gather_ps({b}, {a}, 4)",
    "rotate": "_mm512_alignr_epi32({a}, {a}, {n})",
    "permute": "_mm512_permutexvar_epi32({b}, {a})",
    "lookup:uint8": "_mm512_and_si512(_mm512_i32gather_epi32({b}, {a}, 1), _mm512_set1_epi32(255))",
    "order_bytes": f"_mm512_permutexvar_epi32({_ORDER_512}, {{a}})",
    "interleave_bytes": f"_mm512_shuffle_epi8({{a}}, _mm512_broadcast_i32x4({_INTERLEAVE}))",
    "store_half": "_mm256_storeu_si256({a}, _mm512_extracti64x4_epi64({b}, {n}))",
    "store_quarter": "_mm_storeu_si128({a}, _mm512_extracti32x4_epi32({b}, {n}))",
    "store_bytes": "_mm_mask_storeu_epi8({a}, (1 << {n} % 16) - 1, _mm512_extracti32x4_epi32({b}, {n} / 16))",
    **{
        op: _high_product(
            nudge, "_mm512_mask_blend_epi32(0xaaaa, _mm512_srli_epi64(even, 31), _mm512_add_epi64(odd, odd))"
        )
        for op, nudge in (("high_product", "1 << 30"), ("high_product_down", "0"))
    },
}

_EXTENSIONS = {
    "avx_vnni": {"dot_bytes": "_mm256_dpbusd_avx_epi32({c}, {a}, {b})"},
    "avx512_vnni": {"dot_bytes": "_mm512_dpbusd_epi32({c}, {a}, {b})"},
    "avx512vbmi": {
        "lookup:uint8": "const __m512i *table = {a}; "
        "const __m512i low = _mm512_maskz_permutex2var_epi8(0x1111111111111111, table[0], {b}, table[1]); "
        "const __m512i high = _mm512_maskz_permutex2var_epi8(0x1111111111111111, table[2], {b}, table[3]); "
        "_mm512_mask_blend_epi32(_mm512_test_epi32_mask({b}, _mm512_set1_epi32(128)), low, high)",
        "lookup_bytes": "const __m512i *table = {a}; "
        "const __m512i low = _mm512_permutex2var_epi8(table[0], {b}, table[1]); "
        "const __m512i high = _mm512_permutex2var_epi8(table[2], {b}, table[3]); "
        "_mm512_mask_blend_epi8(_mm512_movepi8_mask({b}), low, high)",
    },
    "avx512_vbmi2": {"straddle": "_mm512_shrdi_epi32({a}, {b}, 16)"},
    "avx512_bf16": {
        "dot_bfloat16": '__asm__("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b)); c',  # GCC copies for each cast
        "pack_bfloat16": "_mm512_cvtne2ps_pbh({b}, {a})",
        "interleave_bfloat16": f"const __m512i order = _mm512_set_epi16({_ALTERNATE}); "
        "_mm512_permutexvar_epi16(order, (__m512i)_mm512_cvtne2ps_pbh({b}, {a}))",
        "store:bfloat16": "_mm256_storeu_si256({a}, (__m256i)_mm512_cvtneps_pbh({b}))",
        "store_part:bfloat16": f"_mm256_mask_storeu_epi16({{a}}, {_PART}, (__m256i)_mm512_cvtneps_pbh({{b}}))",
    },
}

VNNI = Atom("dot_bytes", "vpdpbusd", "uint8", "int8", k=4)
PAIRS = Atom("dot_pairs", "vpmaddwd", "int16", "int16", k=2, accumulates=False)  # vpmaddubsw would saturate
BFLOAT16 = Atom("dot_bfloat16", "vdpbf16ps", "bfloat16", "bfloat16", k=2)  # on cores with AMX, no quicker than fma

_PREAMBLE = """#include <immintrin.h>

#define DF_TARGET __attribute__((target("{target}")))
typedef __m{bits} f32x{lanes};
typedef int32_t i32x{lanes} __attribute__((vector_size({size})));
typedef {mask} maskx{lanes};"""


def x86(present: frozenset[str]) -> InstructionSet:
    wide = present >= AVX512_FEATURES
    bits, lanes = (512, 16) if wide else (256, 8)
    extensions = [name for name in _EXTENSIONS if name in present and name.startswith("avx512") == wide]
    features = (AVX512_FEATURES if wide else AVX2_FEATURES).union(extensions)
    texts = _BOTH | (_AVX512 if wide else _AVX2)
    for name in extensions:
        texts |= _EXTENSIONS[name]
    half_load = "_mm256_loadu_si256" if wide else "_mm_loadu_si128"
    repeat = "_mm512_broadcast_i32x4" if wide else "_mm256_broadcastsi128_si256"
    spellings = {
        "$V": f"__m{bits}i",
        "$S": f"si{bits}",
        "$H": half_load,
        "$B": repeat,
        "$X": "" if wide else "x",
        "$": f"_mm{bits}",
    }
    for mark, spelling in spellings.items():
        texts = {key: text.replace(mark, spelling) for key, text in texts.items()}
    options = sorted(feature.replace("_", "") for feature in features)
    has_tiles = wide and present >= amx.FEATURES  # its rows are assembly, which needs no option
    return InstructionSet(
        name="AVX-512" if wide else "AVX2",
        lanes=lanes,
        registers=32 if wide else 16,
        scalar_rows=FUSED_SCALARS | amx.ROWS if has_tiles else FUSED_SCALARS,
        vector_rows=VECTOR_OPERATORS | rows(texts, functions=True),
        preamble=_PREAMBLE.format(
            target=",".join(options), bits=bits, lanes=lanes, size=bits // 8, mask="__mmask16" if wide else "i32x8"
        ),
        byte_atom=VNNI if "dot_bytes" in texts else PAIRS,
        bfloat16_atom=BFLOAT16 if "dot_bfloat16" in texts and "amx_bf16" not in present else None,
        tile_atoms=amx.ATOMS if has_tiles else (),
        integer_vector=f"__m{bits}i",
        flags=tuple(f"-m{option}" for option in options),
        features=features | amx.FEATURES if has_tiles else features,
    )
