"""Relays: short kernels that follow each other, run as one launch. A launch costs the host more than they take.

A relay has the work-groups of all its legs. Each takes a number as it starts, which says what it is to do, and waits
until the earlier legs' groups have finished. Those took their numbers before it and are running, so no wait is endless.
OpenCL does not order memory between work-groups, so only NVIDIA, whose PTX does, has relays.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from typing import NamedTuple

from dynfuse.codegen.drafts import outline
from dynfuse.codegen.gpu.hardware import Hardware
from dynfuse.codegen.gpu.memory import DeviceMemory
from dynfuse.codegen.gpu.team import Team
from dynfuse.codegen.printer import Printer
from dynfuse.ir.program import Argument, Kernel
from dynfuse.ir.types import ceil_div
from dynfuse.ir.units import Leg

MOST_LEGS = 16  # enough to hide the next launch
MOST_TENSORS = 500  # whose pointers fit in the 4 KB that every NVIDIA driver allows a kernel's parameters


class Call(NamedTuple):
    symbol: str
    first: int  # of its groups, among the relay's
    groups: int
    threads: int
    tensors: list[int]
    weights: int


def register_limit(count: int) -> str:
    """Left to itself, NVIDIA's compiler takes registers from other work-groups."""
    return f"-cl-nv-maxrregcount={count}"


def as_leg(kernel: Kernel, memory: DeviceMemory, team: Team, options: tuple[str, ...]) -> Leg:
    """The kernel that was just printed from `memory`, printed again as a function."""
    team.join_relay("own_group", "pool")
    printer = Printer(memory.layout.isa, [*memory.b.declarations, *memory.b.body])
    return Leg(outline("leg.cl.j2").render(symbol=kernel.symbol, printer=printer), team.local_bytes, options)


def relayed(kernels: Sequence[Kernel], legs: Sequence[Leg | None], hardware: Hardware) -> tuple[Kernel, ...]:
    """All the launches, or none if they would be just the kernels."""
    launches = [run[0][0] if len(run) == 1 else _relay(run, hardware) for run in _runs(kernels, legs)]
    return tuple(launches) if len(launches) < len(kernels) else ()


def _runs(kernels: Sequence[Kernel], legs: Sequence[Leg | None]) -> Iterator[list[tuple[Kernel, Leg | None]]]:
    for are_legs, pairs in groupby(zip(kernels, legs, strict=True), lambda pair: pair[1] and [pair[1].options]):
        run = list(pairs)
        length = ceil_div(len(run), ceil_div(len(run), MOST_LEGS)) if are_legs else 1
        for first in range(0, len(run), length):
            yield from _with_few_tensors(run[first : first + length])


def _with_few_tensors(run: list[tuple[Kernel, Leg | None]]) -> list[list[tuple[Kernel, Leg | None]]]:
    if len(run) == 1 or len(_merged([x for kernel, _ in run for x in kernel.arguments])) <= MOST_TENSORS:
        return [run]
    return _with_few_tensors(run[: len(run) // 2]) + _with_few_tensors(run[len(run) // 2 :])


def _merged(arguments: Sequence[Argument]) -> list[Argument]:
    """One for each buffer."""
    found: dict[tuple[str, int], Argument] = {}
    for x in arguments:
        known = found.get((x.space, x.place), x)
        found[x.space, x.place] = replace(x, nbytes=max(x.nbytes, known.nbytes), written=x.written or known.written)
    return list(found.values())


def _relay(run: Sequence[tuple[Kernel, Leg | None]], hardware: Hardware) -> Kernel:
    kernels, legs = [kernel for kernel, _ in run], [leg for _, leg in run if leg]
    head, last, arguments = kernels[0], kernels[-1], _merged([x for kernel in kernels for x in kernel.arguments])
    buffers, counts = [(x.space, x.place) for x in arguments], [x.global_size // x.local_size for x in kernels]
    calls = [
        Call(
            kernel.symbol,
            first,
            count,
            kernel.local_size,
            [buffers.index((x.space, x.place)) for x in kernel.arguments],
            kernel.weights_offset - head.weights_offset,
        )
        for kernel, first, count in zip(kernels, accumulate(counts, initial=0), counts, strict=False)
    ]
    threads, options = max(x.local_size for x in kernels), (*legs[0].options, register_limit(hardware.leg_registers))
    functions = {x.symbol: f"{x.heading}\n{leg.function}" for x, leg in zip(kernels, legs, strict=True)}
    function = outline("relay.cl.j2").render(
        symbol="\0",
        functions=functions.values(),
        calls=calls,
        arguments=arguments,
        threads=threads,
        groups=sum(counts),
        local_bytes=max(64, *(leg.local_bytes for leg in legs)),
        options=options,
    )
    symbol = f"df_relay_{hashlib.sha256(function.encode()).hexdigest()[:10]}"
    for number, own in enumerate(functions):  # another relay in the same file may have the same leg
        function = function.replace(own, f"{symbol}_leg{number}")
    return replace(
        head,
        name=f"{head.name} to {last.name}",
        components=tuple(name for kernel in kernels for name in kernel.components),
        symbol=symbol,
        heading=f"// A relay: {len(kernels)} kernels in one launch, in which each waits for those before it.",
        prelude=tuple(dict.fromkeys(piece for kernel in kernels for piece in kernel.prelude)),
        function=function.replace("\0", symbol),
        arguments=tuple(arguments),
        weights_bytes=last.weights_offset + last.weights_bytes - head.weights_offset,
        global_size=threads * sum(counts),
        local_size=threads,
        options=options,
    )
