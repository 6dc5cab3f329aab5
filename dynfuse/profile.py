"""Each kernel's time beside the least that its multiplies and its bytes could take on this device."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from dynfuse.ir.program import Kernel
from dynfuse.ir.types import Array
from dynfuse.model import Model
from dynfuse.peaks import Peaks

_MOST_REPEATS = 10_000


@dataclass(frozen=True)
class KernelProfile:
    number: int
    name: str
    stages: tuple[str, ...]
    seconds: float
    share: float  # of all the kernels' time
    multiplies: int
    operand_dtype: str
    bytes_moved: int
    compute_floor_seconds: float
    memory_floor_seconds: float


@dataclass(frozen=True)
class Profile:
    target: str
    threads: int
    seconds: float
    compute_floor_seconds: float
    memory_floor_seconds: float
    peak_multiplies_per_second: dict[str, float]
    kernels: tuple[KernelProfile, ...]

    def trace(self) -> dict[str, Any]:
        """One typical inference in Chrome's trace format, which Perfetto opens. The floors lie under their kernel."""
        tracks = {
            "seconds": "Kernels",
            "compute_floor_seconds": "Compute floor",
            "memory_floor_seconds": "Memory floor",
        }
        events: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": self.target}}]
        for number, (field, title) in enumerate(tracks.items(), 1):
            track, start = {"pid": 1, "tid": number}, 0
            events.append({"ph": "M", "name": "thread_name", **track, "args": {"name": title}})
            for kernel in self.kernels:
                # In whole nanoseconds, and never past the kernel's end, since slices on a track may not overlap.
                length, shown = round(kernel.seconds * 1e9), round(getattr(kernel, field) * 1e9)
                span = {"ts": start / 1e3, "dur": max(0, min(length - 1, shown)) / 1e3}
                events.append(
                    {"ph": "X", "name": f"{kernel.number} {kernel.name}", **track, **span, "args": asdict(kernel)}
                )
                start += length
        return {"traceEvents": events, "displayTimeUnit": "ns"}


def profile(model: Model, inputs: Sequence[Array], seconds: float = 1) -> Profile:
    model(*inputs)
    start = time.perf_counter()
    model(*inputs)
    repeats = int(seconds / (time.perf_counter() - start))
    times = model.time_kernels(*inputs, repeats=min(_MOST_REPEATS, max(3, repeats)))
    program, peaks = model.program, Peaks(model)
    dtypes = sorted({x.report.operand_dtype for x in program.kernels if x.report.multiplies})
    rates = {dtype: peaks.multiplies_per_second(dtype) for dtype in dtypes}

    def memory_floor(kernel: Kernel) -> float:
        """Tensors may still be in a cache from the kernel before. Weights were last read one inference ago."""
        weights = min(kernel.weights_bytes, kernel.report.bytes_moved)
        tensors = kernel.report.bytes_moved - weights
        return weights / peaks.bytes_per_second(program.weights.nbytes) + tensors / peaks.bytes_per_second(tensors)

    kernels = tuple(
        KernelProfile(
            number=number,
            name=kernel.name,
            stages=report.stages,
            seconds=taken,
            share=taken / (sum(times) or 1),
            multiplies=report.multiplies,
            operand_dtype=report.operand_dtype,
            bytes_moved=report.bytes_moved,
            compute_floor_seconds=report.multiplies and report.multiplies / rates[report.operand_dtype],
            memory_floor_seconds=memory_floor(kernel),
        )
        for number, (kernel, taken) in enumerate(zip(program.kernels, times, strict=True))
        for report in [kernel.report]
    )
    floors = sum(x.compute_floor_seconds for x in kernels), sum(x.memory_floor_seconds for x in kernels)
    return Profile(program.machine.name, model.threads, sum(times), *floors, rates, kernels)
