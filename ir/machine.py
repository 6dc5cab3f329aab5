"""What the generator knows about the processor that it writes for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cpu:
    """`architecture` is "x86_64", "aarch64" or "any". Features have Linux's names, as in /proc/cpuinfo."""

    name: str
    architecture: str
    features: frozenset[str] = frozenset()
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10


@dataclass(frozen=True)
class Gpu:
    """An OpenCL device. `features` are its extensions, "images", and on NVIDIA each "sm_NN" that it runs."""

    name: str
    features: frozenset[str] = frozenset()
    local_bytes: int = 32 << 10
    max_work_group: int = 256
    compute_units: int = 8
    max_image: tuple[int, int] = (8192, 8192)


Machine = Cpu | Gpu
