"""AArch64 NEON: ARMv8.0, and with the dot product, the int8 matrix product and half-precision arithmetic."""

from dynfuse.codegen.isa.c import FUSED_SCALARS, VECTOR_OPERATORS
from dynfuse.codegen.isa.table import Atom, InstructionSet, rows

_FOUR_BYTES = "uint32_t word; memcpy(&word, {a}, 4); "
_NARROWED = (
    "const int16x8_t low = vqmovn_high_s32(vqmovn_s32({a}), {b}), high = vqmovn_high_s32(vqmovn_s32({c}), {d}); "
)
_LOOKED_UP = (
    "const uint8_t *table = {a}; uint8x16_t found = vqtbl4q_u8(vld1q_u8_x4(table), (uint8x16_t){b}); "
    + "".join(
        f"found = vqtbx4q_u8(found, vld1q_u8_x4(table + {start}), (uint8x16_t){{b}} - {start}); "
        for start in (64, 128, 192)
    )
)

_BASE = {
    "splat:float32": "vdupq_n_f32({a})",
    "splat:int32": "vdupq_n_s32({a})",
    "lane_numbers": "(i32x4){{0, 1, 2, 3}}",
    "load:float32": "vld1q_f32({a})",
    "load:int32": "vld1q_s32({a})",
    "load:word": "vld1q_s8({a})",
    "load:int16": "vmovl_s16(vld1_s16({a}))",
    "load:uint16": "vmovl_u16(vld1_u16({a}))",
    "load:float16": "vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16({a})))",
    "load:uint8": _FOUR_BYTES + "vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(word)))))",
    "load:int8": _FOUR_BYTES + "vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(word)))))",
    "store:float32": "vst1q_f32({a}, {b})",
    "store:int32": "vst1q_s32({a}, {b})",
    "store:word": "vst1q_s8({a}, (int8x16_t){b})",
    "store:int16": "vst1_s16({a}, vmovn_s32({b}))",
    "store:uint16": "vst1_s16({a}, vmovn_s32({b}))",
    "store:float16": "vst1_u16({a}, vreinterpret_u16_f16(vcvt_f16_f32({b})))",
    "store_half": "vst1_s8({a}, {n} ? vget_high_s8((int8x16_t){b}) : vget_low_s8((int8x16_t){b}))",
    "store_quarter": "const int32_t word = vgetq_lane_s32({b}, {n}); memcpy({a}, &word, 4)",
    "fma:float32": "vfmaq_f32({c}, {a}, {b})",
    "fma_lane": "vfmaq_laneq_f32({c}, {b}, {a}, {n})",
    "select:float32": "vbslq_f32((uint32x4_t){a}, {b}, {c})",
    "select:int32": "vbslq_s32((uint32x4_t){a}, {b}, {c})",
    "maximum:float32": "vmaxq_f32({a}, {b})",
    "minimum:float32": "vminq_f32({a}, {b})",
    "maximum:int32": "vmaxq_s32({a}, {b})",
    "minimum:int32": "vminq_s32({a}, {b})",
    "abs:float32": "vabsq_f32({a})",
    "abs:int32": "vabsq_s32({a})",
    "floor": "vrndmq_f32({a})",
    "sqrt": "vsqrtq_f32({a})",
    "convert:int32": "vcvtq_f32_s32({a})",
    "convert:float32": "vcvtq_s32_f32({a})",
    "nearest_int": "vcvtnq_s32_f32({a})",
    "round_to_half": "vcvt_f32_f16(vcvt_f16_f32({a}))",
    "shift_right_zeros": "(uint32x4_t){a} >> (uint32x4_t){b}",
    "shift_rounding": "vrshlq_s32({a}, {b})",
    "add_saturating": "vqaddq_s32({a}, {b})",
    "high_product": "vqrdmulhq_s32({a}, {b})",
    "high_product_down": "vqdmulhq_s32({a}, {b})",
    "rotate": "vextq_s32({a}, {a}, {n})",
    "permute": "vqtbl1q_s8((int8x16_t){a}, (uint8x16_t)(({b} & 3) * 0x04040404 + 0x03020100))",
    "lookup:uint8": _LOOKED_UP + "(i32x4)found & 255",
    "lookup_bytes": _LOOKED_UP + "found",
    "straddle": "vtrn1q_s16(vrev32q_s16((int16x8_t){a}), (int16x8_t){b})",
    "pack:uint8": _NARROWED + "vqmovun_high_s16(vqmovun_s16(low), high)",
    "pack:int8": _NARROWED + "vqmovn_high_s16(vqmovn_s16(low), high)",
    **{
        f"pack_offset:{dtype}": _NARROWED + "const int16x8_t offset = (int16x8_t){e}; "
        f"v{narrow}_high_s16(v{narrow}_s16(vqaddq_s16(low, offset)), vqaddq_s16(high, offset))"
        for dtype, narrow in (("uint8", "qmovun"), ("int8", "qmovn"))
    },
    "clip_bytes:uint8": "vminq_u8(vmaxq_u8((uint8x16_t){a}, (uint8x16_t){b}), (uint8x16_t){c})",
    "clip_bytes:int8": "vminq_s8(vmaxq_s8((int8x16_t){a}, (int8x16_t){b}), (int8x16_t){c})",
    "interleave_bytes": "const uint8x16_t order = {{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}}; "
    "vqtbl1q_s8((int8x16_t){a}, order)",
    # In assembly, here and for smmla, since GCC copies the sums from register to register around the intrinsics.
    "dot_pairs_lane": '__asm__("smlal %0.4s, %1.4h, %2.h[2 * {n}]\\n\\tsmlal2 %0.4s, %1.8h, %2.h[2 * {n} + 1]" '
    ': "+&w"({c}) : "w"({b}), "x"({a})); {c}',
}

_DOT = {
    "dot_bytes": "vdotq_s32({c}, (int8x16_t){a}, (int8x16_t){b})",
    "dot_bytes_lane": "vdotq_laneq_s32({c}, (int8x16_t){b}, (int8x16_t){a}, {n})",
}

_MATRIX = {
    "dot_pixel_pairs": '__asm__("smmla %0.4s, %1.16b, %2.16b" : "+w"({c}) : "w"({a}), "w"({b})); {c}',
    "join_halves": "vzip{n}q_s64((int64x2_t){a}, (int64x2_t){b})",
}

_HALVES = {
    "dot_halves": "vfmaq_f16((float16x8_t){c}, (float16x8_t){a}, (float16x8_t){b})",
    "add_halves": "const float16x8_t sums = (float16x8_t){a}; "
    "vpaddq_f32(vcvt_f32_f16(vget_low_f16(sums)), vcvt_high_f32_f16(sums))",
}

# feature: (the compiler's name for it, its rows)
_EXTENSIONS = {"asimddp": ("dotprod", _DOT), "i8mm": ("i8mm", _MATRIX), "asimdhp": ("fp16", _HALVES)}

SDOT = Atom("dot_bytes", "sdot", "int8", "int8", k=4)
SMLAL = Atom("dot_pairs", "smlal", "int16", "int16", k=2, issue_slots=2, planar=True)

# GCC's first scheduling pass moves a tile's loads to the top of its loop, and then spills them.
_PREAMBLE = """#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC target("arch={architecture}")
#pragma GCC optimize("no-schedule-insns", "no-tree-ter", "fp-contract=off", "wrapv", "no-strict-aliasing")
#endif
#include <arm_neon.h>

#define DF_TARGET
typedef float32x4_t f32x4;
typedef int32x4_t i32x4;
typedef int32x4_t maskx4;"""


def neon(present: frozenset[str]) -> InstructionSet:
    extensions = [name for name in _EXTENSIONS if {name, "asimddp"} <= present]
    architecture = "+".join(["armv8.2-a" if extensions else "armv8-a", *(_EXTENSIONS[name][0] for name in extensions)])
    texts = _BASE | {key: text for name in extensions for key, text in _EXTENSIONS[name][1].items()}
    return InstructionSet(
        name="NEON",
        lanes=4,
        registers=32,
        scalar_rows=FUSED_SCALARS,
        vector_rows=VECTOR_OPERATORS | rows(texts, functions=True),
        preamble=_PREAMBLE.format(architecture=architecture),
        byte_atom=SDOT if extensions else SMLAL,
        words_per_load=4,
        operations_per_cycle=2,
        flags=(f"-march={architecture}",) if extensions else (),
        features=frozenset({"asimd", *extensions}),
    )
