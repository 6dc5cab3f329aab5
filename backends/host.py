"""What this computer offers: its processor's features and caches, and how many cores this process may use."""

import contextlib
import ctypes
import functools
import os
import platform
from pathlib import Path

from dynfuse.ir.machine import Cpu

_ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # Linux's numbers on x86-64

UNTESTED = frozenset({"amx_tile"})  # never run on hardware, so only a named target uses it


@functools.cache
def cpu() -> Cpu:
    """As the target "cpu" uses it."""
    sizes = _cache_sizes()
    return Cpu("cpu", _architecture(), features() - UNTESTED, sizes.get(1, Cpu.l1_bytes), sizes.get(2, Cpu.l2_bytes))


@functools.cache
def features() -> frozenset[str]:
    return _listed_features() | ({"asimd"} if _architecture() == "aarch64" else set())


def tiles_are_granted() -> bool:
    """Asks Linux to let every thread of this process use AMX. It refuses if a signal stack is too small for them."""
    return not ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA)))


def is_refused(wanted: frozenset[str]) -> bool:
    """Whether these features include tiles that the processor has, and that this process may not use."""
    return "amx_tile" in wanted & features() and not tiles_are_granted()


def _architecture() -> str:
    return _ARCHITECTURES.get(platform.machine().lower(), "any")


def _listed_features() -> frozenset[str]:
    """Linux lists a feature only if it also saves that feature's registers. Other systems get the baseline."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            label, _, value = line.partition(":")
            if label.strip() in ("flags", "Features"):
                return frozenset(value.split())
    return frozenset()


def _cache_sizes() -> dict[int, int]:
    sizes = {}
    for index in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            level, kind, size = ((index / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction":
                sizes[int(level)] = int(size.removesuffix("K")) << 10
    return sizes


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or fewer if its control groups would throttle it on that many."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([allowed, *_quotas(root)]))


def _quotas(root: Path) -> list[int]:
    """In whole cores, for this process's groups and their ancestors, in both versions of cgroups."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    quotas = []
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    quotas.append(quota // period)
    return quotas
