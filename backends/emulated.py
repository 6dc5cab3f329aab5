"""Runs an AArch64 program under qemu, to check its results on another kind of processor."""

import io
import shutil
import subprocess
from collections.abc import Sequence

import numpy as np

from dynfuse.backends import cache, compiler
from dynfuse.backends.base import Executable
from dynfuse.ir.errors import Error
from dynfuse.ir.program import Program
from dynfuse.ir.types import Array

# The first core that has all of a program's features is emulated, so that a stray instruction is a crash.
_BASELINE = frozenset({"fp", "asimd", "crc32", "aes"})
_CORES = {"cortex-a72": _BASELINE, "cortex-a76": _BASELINE | {"asimddp", "asimdhp", "fphp", "asimdrdm", "atomics"}}


def emulator() -> str | None:
    return shutil.which("qemu-aarch64") or shutil.which("qemu-aarch64-static")


def emulated_core(features: frozenset[str]) -> str:
    return next((core for core, offered in _CORES.items() if features <= offered), "max")


class EmulatedExecutable(Executable):
    """Each call is a process of its own, so calls share nothing."""

    def __init__(self, program: Program, threads: int) -> None:
        qemu = emulator()
        if qemu is None:
            raise Error("NEON on this processor runs under qemu-aarch64; install qemu-user, or use target='cpu'")
        found = compiler.for_aarch64()
        main = {"main.o": compiler.runtime_object(found, "emulated_main.c")}
        binary = compiler.program_binary(found, program, ["-static", "-s", "-pthread"], main)
        try:
            path = cache.folder_for(self) / "program"
            path.write_bytes(binary)
            path.chmod(0o700)
        except OSError as error:
            raise Error(f"cannot save the program for qemu: {error}; set TMPDIR to a folder with space") from error
        self._command = [qemu, "-cpu", emulated_core(program.required_features), str(path), str(threads)]
        self._program = program

    def run(self, ports: Sequence[Array]) -> None:
        self.time_kernels(ports, 1)

    def time_kernels(self, ports: Sequence[Array], repeats: int) -> Array:
        written = [number >= len(self._program.inputs) for number in range(len(ports))]
        seconds = self._exchange([repeats, -1, 0, 0, 0, 0], ports, written)
        return np.frombuffer(seconds, np.float64).reshape(repeats, len(self._program.kernels))

    def run_kernel(self, index: int, tensors: Sequence[Array], window: Sequence[int]) -> None:
        self._exchange([0, index, *window], tensors, [x.written for x in self._program.kernels[index].arguments])

    def _exchange(self, request: Sequence[int], arrays: Sequence[Array], written: Sequence[bool]) -> bytes:
        sent = [self._program.weights, *arrays]
        command = [*self._command, *map(str, request), *(str(array.nbytes) for array in sent)]
        done = subprocess.run(command, input=b"".join(array.tobytes() for array in sent), capture_output=True)
        if done.returncode:
            raise Error(f"the program failed under qemu ({done.returncode}): {done.stderr.decode(errors='replace')}")
        reply = io.BytesIO(done.stdout)
        for array, is_written in zip(arrays, written, strict=True):
            data = reply.read(array.nbytes)
            if is_written:
                array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)
        return reply.read()
