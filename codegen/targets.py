"""Named targets. Each means the same machine on every host."""

import re

from dynfuse.ir.errors import Error
from dynfuse.ir.machine import Cpu, Gpu, Machine

_AVX2 = frozenset({"avx2", "fma", "f16c"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512vl", "avx512dq"}
_ICELAKE = _AVX512 | {"avx512_vnni", "avx512vbmi", "avx512_vbmi2"}
_AMX = _ICELAKE | {"avx512_bf16", "amx_tile", "amx_int8", "amx_bf16"}
_ARMV8 = frozenset({"asimd"})
_ARMV82 = _ARMV8 | {"asimddp", "asimdhp"}
_ARMV9 = _ARMV82 | {"i8mm"}

# name: (features, L1 and L2 in KiB)
_CPUS = {
    "avx2": (_AVX2, 32, 512),
    "avx2:haswell": (_AVX2, 32, 256),
    "avx2:zen3": (_AVX2, 32, 512),
    "avx2:alderlake": (_AVX2 | {"avx_vnni"}, 48, 1280),
    "avx512": (_AVX512 | {"avx512_vnni"}, 32, 1024),
    "avx512:skylake": (_AVX512, 32, 1024),
    "avx512:cascadelake": (_AVX512 | {"avx512_vnni"}, 32, 1024),
    "avx512:icelake": (_ICELAKE, 48, 1280),
    "avx512:sapphirerapids": (_ICELAKE | {"avx512_bf16", "amx_bf16"}, 48, 2048),
    "avx512:zen4": (_ICELAKE | {"avx512_bf16"}, 32, 1024),
    "avx512:zen5": (_ICELAKE | {"avx512_bf16"}, 48, 1024),
    "amx": (_AMX, 48, 2048),
    "neon": (_ARMV8, 32, 512),
    **{f"neon:cortex-{core}": (_ARMV8, 32, 512) for core in ("a35", "a53", "a57", "a72", "a73")},
    "neon:cortex-a55": (_ARMV82, 32, 128),
    **{f"neon:cortex-{core}": (_ARMV82, 64, 512) for core in ("a75", "a76", "a77", "a78", "x1")},
    **{f"neon:cortex-{core}": (_ARMV9, 64, 512) for core in ("a510", "a710", "a715", "a720", "x2", "x3")},
    "neon:neoverse-n1": (_ARMV82, 64, 1024),
    **{f"neon:neoverse-{core}": (_ARMV9, 64, 1024) for core in ("n2", "v1", "v2")},
    "neon:apple-m1": (_ARMV82, 128, 3072),
}

_MOBILE = frozenset({"images", "cl_khr_fp16"})
_CUDA = (61, 70, 75, 80, 90)
# name: (compute capability, multiprocessors)
_NVIDIA = {
    "nvidia": (80, 108),
    "t4": (75, 40),
    "a100": (80, 108),
    "orin": (80, 16),
    "h100": (90, 132),
    "h200": (90, 132),
}


def fallback(machine: Machine) -> Machine | None:
    """What takes the place of a machine with AMX, in a process that may not use it."""
    return named("avx512:sapphirerapids") if "amx_tile" in machine.features else None


def named(target: str) -> Machine:
    name = str(target).lower()
    if name == "c":
        return Cpu("c", "any")
    if name in _CPUS:
        features, l1, l2 = _CPUS[name]
        return Cpu(name, "aarch64" if "asimd" in features else "x86_64", features, l1 << 10, l2 << 10)
    kind, _, device = name.partition(":")
    if kind == "opencl":
        if device in ("", "generic"):
            return Gpu("generic", frozenset({"images"}))
        if (card := device.removeprefix("nvidia-")) in _NVIDIA:
            capability, units = _NVIDIA[card]
            features = frozenset({"images", *(f"sm_{level}" for level in _CUDA if level <= capability)})
            return Gpu(f"NVIDIA {card.upper()}", features, 48 << 10, 1024, units, (32768, 32768))
        if re.fullmatch(r"(mali|immortalis)-[gt]\d+[a-z]*|adreno(-?\d+)?", device):
            return Gpu(device.title(), _MOBILE)
    gpus = ", ".join(f"opencl:{gpu}" for gpu in ("mali-g78 (or any Mali)", "adreno-740 (or any Adreno)", *_NVIDIA))
    raise Error(f"there is no target {target!r}; use cpu, c, {', '.join(_CPUS)}, opencl, {gpus}")
