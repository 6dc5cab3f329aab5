"""`dynfuse devices`."""

from collections.abc import Callable
from functools import partial

import click

from dynfuse.backends import compiler, emulated, host, opencl_device
from dynfuse.cli import options
from dynfuse.cli.display import print_json
from dynfuse.codegen.targets import named
from dynfuse.ir.errors import Error, require
from dynfuse.ir.machine import Cpu
from dynfuse.text import printable

CPU_TARGETS = ("avx512", "avx2", "neon", "neon:cortex-a76", "c")


def _this_cpu() -> str:
    best = next(name for name in CPU_TARGETS if _lacking(name) == [])
    return f"{host.cpu().architecture} with {best}, {host.usable_cores()} threads, {compiler.native().command[0]}"


def _lacking(target: str) -> list[str]:
    machine = named(target)
    assert isinstance(machine, Cpu)
    return sorted(machine.features - host.features())


def _named_cpu(target: str) -> str:
    if not (lacking := _lacking(target)):
        return f"native, {compiler.native().command[0]}"
    require(target.startswith("neon") and host.cpu().architecture != "aarch64", f"the CPU lacks {', '.join(lacking)}")
    require(emulated.emulator(), "it runs under qemu-aarch64 here; install qemu-user")
    return f"emulated by {emulated.emulator()}, {compiler.for_aarch64().command[0]}"


def _amx() -> str:
    found = _named_cpu("amx")
    require(host.tiles_are_granted(), "Linux does not let this process use AMX")
    return f"{found}; untested, so cpu does not use it"


def _opencl() -> str:
    device = opencl_device.chosen_device()
    others = [other.name.strip() for other in opencl_device.all_devices() if other != device.device]
    kind = f"{'GPU' if device.is_gpu else 'not a GPU'}, {device.machine.compute_units} compute units"
    return f"{device.machine.name} ({kind})" + f"; also present: {', '.join(others)}" * bool(others)


def _probed(target: str, describe: Callable[[], str]) -> dict[str, object]:
    try:
        return {"target": target, "available": True, "detail": describe()}
    except Error as problem:
        return {"target": target, "available": False, "detail": str(problem)}


@click.command()
@options.as_json
def devices(as_json: bool) -> None:
    """List the targets that this machine can run, and what the others lack."""
    named_cpus = [_probed(name, partial(_named_cpu, name)) for name in CPU_TARGETS]
    rows = [_probed("cpu", _this_cpu), *named_cpus, _probed("amx", _amx), _probed("opencl", _opencl)]
    if as_json:
        print_json(rows)
        return
    for row in rows:
        click.echo(f"{row['target']:16} {'yes' if row['available'] else 'no':4} {printable(row['detail'])}")
