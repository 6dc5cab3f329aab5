"""How exported C asks whether the processor has a feature."""

from dynfuse.ir.errors import require

_EAX, _EBX, _ECX, _EDX = range(4)
_YMM, _ZMM, _TMM = 0x06, 0xE6, 0x60000  # the registers that the system must save, as bits of XCR0

# (leaf, subleaf, register, bit, XCR0)
_CPUID = {
    "fma": (1, 0, _ECX, 12, _YMM),
    "avx": (1, 0, _ECX, 28, _YMM),
    "f16c": (1, 0, _ECX, 29, _YMM),
    "avx2": (7, 0, _EBX, 5, _YMM),
    "avx_vnni": (7, 1, _EAX, 4, _YMM),
    "avx512f": (7, 0, _EBX, 16, _ZMM),
    "avx512dq": (7, 0, _EBX, 17, _ZMM),
    "avx512bw": (7, 0, _EBX, 30, _ZMM),
    "avx512vl": (7, 0, _EBX, 31, _ZMM),
    "avx512vbmi": (7, 0, _ECX, 1, _ZMM),
    "avx512_vbmi2": (7, 0, _ECX, 6, _ZMM),
    "avx512_vnni": (7, 0, _ECX, 11, _ZMM),
    "avx512_fp16": (7, 0, _EDX, 23, _ZMM),
    "avx512_bf16": (7, 1, _EAX, 5, _ZMM),
    "amx_bf16": (7, 0, _EDX, 22, _TMM),
    "amx_tile": (7, 0, _EDX, 24, _TMM),
    "amx_int8": (7, 0, _EDX, 25, _TMM),
}

# (Linux's auxiliary vector entry, its bit, Apple's sysctl)
_ARM = {
    "asimd": ("AT_HWCAP", 1, "neon"),
    "asimdhp": ("AT_HWCAP", 10, "arm.FEAT_FP16"),
    "asimdrdm": ("AT_HWCAP", 12, "arm.FEAT_RDM"),
    "asimddp": ("AT_HWCAP", 20, "arm.FEAT_DotProd"),
    "i8mm": ("AT_HWCAP2", 13, "arm.FEAT_I8MM"),
    "bf16": ("AT_HWCAP2", 14, "arm.FEAT_BF16"),
}

PROBES = {
    **{name: "has({}, {}, {}, {}, {:#x})".format(*place) for name, place in _CPUID.items()},
    **{name: 'HAS({}, {}, "hw.optional.{}")'.format(*place) for name, place in _ARM.items()},
}


def probes(features: frozenset[str]) -> dict[str, str]:
    """A C expression for each feature, in the terms of features.c."""
    unknown = sorted(features - PROBES.keys())
    require(not unknown, f"an export cannot check for {unknown}; use a named target such as 'avx512' or 'neon'")
    return {name: PROBES[name] for name in sorted(features)}
