"""Compile, cache, allocate, launch and time: on this processor, under qemu, or through OpenCL."""

from dynfuse.backends import host
from dynfuse.backends.base import Executable
from dynfuse.ir.errors import Error, require
from dynfuse.ir.machine import Gpu
from dynfuse.ir.program import Program


def start(program: Program, threads: int) -> Executable:
    """Build a program on the backend that can run it here. Each backend is imported only if it is used."""
    machine, here = program.machine, host.cpu()
    if isinstance(machine, Gpu):
        from dynfuse.backends.opencl import OpenCLExecutable

        return OpenCLExecutable(program)
    if machine.architecture in ("any", here.architecture):
        from dynfuse.backends.native import NativeExecutable

        missing = ", ".join(sorted(program.required_features - host.features()))
        require(not missing, f"target {machine.name!r} needs {missing}, which this processor lacks; use target='cpu'")
        refused = host.is_refused(program.required_features)
        require(not refused, "Linux does not let this process use AMX; use target='avx512:sapphirerapids'")
        return NativeExecutable(program, threads)
    if machine.architecture == "aarch64":
        from dynfuse.backends.emulated import EmulatedExecutable

        return EmulatedExecutable(program, threads)
    raise Error(f"target {machine.name!r} needs an {machine.architecture} processor; use target='cpu'")
