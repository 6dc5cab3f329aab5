"""`Program`: everything that a backend needs to run a graph, as plain data."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from dynfuse.ir.errors import Error
from dynfuse.ir.machine import Gpu, Machine
from dynfuse.ir.types import Array, Quant, TensorType

ALIGNMENT = 256  # of each tensor in the arena and each kernel's weights, in bytes

# Every C kernel is built with these. The numerics need integers that wrap, and no multiply-add that is not written.
C_FLAGS = ("-O2", "-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing", "-fno-math-errno")


@dataclass(frozen=True)
class Port:
    """An input or output. A str in `shape` is a dynamic dimension, which a `Program` never has."""

    name: str
    shape: tuple[int | str, ...]
    dtype: str
    quant: Quant | None = None

    @property
    def type(self) -> TensorType:
        return TensorType(tuple(int(size) for size in self.shape), self.dtype, self.quant)


@dataclass(frozen=True)
class Argument:
    """A kernel's tensor: dense, in C order. `place` is a port's number, or a byte offset into the arena."""

    space: str  # "input", "output" or "arena"
    place: int
    nbytes: int
    written: bool


@dataclass(frozen=True)
class Image:
    """An RGBA `image2d_t` argument that mirrors a dense buffer of height x width x 4 floats or halves.

    It mirrors `arguments[argument]`, or else the kernel's weights from byte `weights_offset`. The backend copies
    the buffer in before the launch (weights: once) or, if the kernel writes the image, out after it.
    """

    width: int
    height: int
    dtype: str
    argument: int | None = None
    weights_offset: int = 0
    written: bool = False


@dataclass(frozen=True)
class Report:
    """What the compiler decided for one kernel, for `explain` and `profile`."""

    stages: tuple[str, ...]  # each one's components, shapes, tile and instruction
    micro_kernels: tuple[str, ...]  # the multiply instruction of each stage that has one
    multiplies: int
    operand_dtype: str  # of most of those multiplies
    bytes_moved: int  # tensors and weights
    bytes_saved: int  # the stores and loads that fusion avoids
    stop_reason: str  # why the unit does not take in what follows it
    notes: tuple[str, ...] = ()
    tiles: tuple[tuple[str, int, int], ...] = ()  # (component, pixels, vectors) for each stage that can be steered
    seams: tuple[str, ...] = ()  # the tensors between its stages, and its last stage's result
    cycles: tuple[tuple[int, float], ...] = ()  # on a CPU, (threads, what the cost model gives the busiest of them)


@dataclass(frozen=True)
class Kernel:
    """One launch. Kernels with the same `symbol` have the same code.

    C: `void symbol(void *const *tensors, const void *weights, void *scratch, const int32_t window[4])`. The window
    is (first row, end row, first block, end block), and any part of `(0, window[0], 0, window[1])` may run alone.
    A part should have at least `minimum_workload` rows and blocks; `split_first` is the axis to divide first.
    Scratch is 64-byte aligned and private to the call.

    OpenCL: `kernel void symbol(tensor pointers..., global const uchar *weights, images...)`, in one dimension.
    """

    name: str
    components: tuple[str, ...]
    symbol: str
    heading: str  # the opening comment
    prelude: tuple[str, ...]  # includes, types and helpers; in one file with other kernels, each is needed once
    function: str
    arguments: tuple[Argument, ...]
    weights_offset: int
    weights_bytes: int
    report: Report
    scratch_bytes: int = 0
    window: tuple[int, int] = (1, 1)
    minimum_workload: tuple[int, int] = (1, 1)
    split_first: int = 0
    global_size: int = 0
    local_size: int = 0
    options: tuple[str, ...] = ()  # OpenCL build options
    images: tuple[Image, ...] = ()

    @property
    def source(self) -> str:
        """A whole file that compiles alone."""
        return "\n".join((self.heading, *self.prelude, "", self.function))


@dataclass(frozen=True, eq=False)
class Program:
    """Kernels run in order. The last `len(checks)` outputs are not the caller's: each is one int32, and if it is
    not zero after a run, that run has failed with that message.
    """

    machine: Machine
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    kernels: tuple[Kernel, ...]
    weights: Array  # bytes, to be placed at an aligned address
    arena_bytes: int
    checks: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()  # what a C compiler needs for this instruction set
    required_features: frozenset[str] = frozenset()
    relayed: tuple[Kernel, ...] = ()  # the same work in fewer launches, where a GPU can run several kernels as one

    @property
    def launches(self) -> tuple[Kernel, ...]:
        return self.relayed or self.kernels

    @property
    def scratch_bytes(self) -> int:
        """For each thread."""
        return max((kernel.scratch_bytes for kernel in self.kernels), default=0)

    def weights_of(self, kernel: Kernel) -> Array:
        return self.weights.reshape(-1).view("uint8")[kernel.weights_offset :][: kernel.weights_bytes]

    def write(self, folder: str | os.PathLike[str]) -> None:
        """Dump each kernel's source and packed weights, and a program.json of arguments, options and work sizes."""
        on_gpu = isinstance(self.machine, Gpu)
        launch = (
            ("global_size", "local_size", "options", "images")
            if on_gpu
            else ("window", "minimum_workload", "split_first", "scratch_bytes")
        )
        files, kernels = {}, []
        for number, kernel in enumerate(self.kernels):
            stem, described = f"{number:03}_{kernel.symbol}", asdict(kernel)
            source, weights = stem + (".cl" if on_gpu else ".c"), f"{stem}.weights.bin"
            files[source] = kernel.source.encode()
            files[weights] = self.weights_of(kernel).tobytes()
            keys = ("name", "components", "symbol", "arguments", *launch)
            kernels.append({key: described[key] for key in keys} | {"source": source, "weights": weights})
        summary = {
            "target": self.machine.name,
            "required_features": sorted(self.required_features),
            "flags": () if on_gpu else (*C_FLAGS, *self.flags),
            "inputs": [asdict(port) for port in self.inputs],
            "outputs": [asdict(port) for port in self.outputs],
            "checks": self.checks,
            "arena_bytes": self.arena_bytes,
            "kernels": kernels,
        }
        files["program.json"] = json.dumps(summary, indent=2, default=int).encode()
        write_files(Path(folder), files)


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    try:
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
    except OSError as error:
        raise Error(f"cannot write to {folder}: {error.strerror}; name a folder that you may write to") from error
