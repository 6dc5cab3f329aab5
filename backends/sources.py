"""Arranges a program's kernels into source files, and writes its launch table in C."""

import functools
from collections.abc import Iterable, Sequence
from pathlib import Path

from dynfuse.ir.program import ALIGNMENT, Argument, Kernel, Program
from dynfuse.ir.types import round_up


@functools.cache
def runtime_files() -> dict[str, str]:
    return {path.name: path.read_text() for path in sorted((Path(__file__).parent / "runtime").glob("*.[ch]"))}


def distinct(kernels: Iterable[Kernel]) -> list[Kernel]:
    """The first kernel with each symbol."""
    first: dict[str, Kernel] = {}
    for kernel in kernels:
        first.setdefault(kernel.symbol, kernel)
    return list(first.values())


def joined(kernels: Iterable[Kernel]) -> str:
    """One file, with each piece of prelude and each function once."""
    kernels = distinct(kernels)
    prelude = dict.fromkeys(piece for kernel in kernels for piece in kernel.prelude)
    return "\n".join((*prelude, *(f"\n{kernel.heading}\n{kernel.function}" for kernel in kernels), ""))


def by_options(kernels: Iterable[Kernel]) -> dict[tuple[str, ...], list[Kernel]]:
    """OpenCL kernels that can be built as one program."""
    groups: dict[tuple[str, ...], list[Kernel]] = {}
    for kernel in kernels:
        groups.setdefault(kernel.options, []).append(kernel)
    return groups


def balanced(kernels: Sequence[Kernel], count: int) -> list[list[Kernel]]:
    """At most `count` groups that should take about as long as each other to compile."""
    groups: list[list[Kernel]] = [[] for _ in range(count)]
    lengths = [0] * count
    for kernel in sorted(distinct(kernels), key=lambda kernel: -len(kernel.function)):
        shortest = lengths.index(min(lengths))
        groups[shortest].append(kernel)
        lengths[shortest] += len(kernel.function)
    return [group for group in groups if group]


def port_number(program: Program, argument: Argument) -> int:
    """Backends number the inputs and then the outputs in one sequence."""
    return argument.place + (len(program.inputs) if argument.space == "output" else 0)


def workspace_parts(program: Program) -> tuple[int, int]:
    """The bytes that a call's workspace has for the arena, and after that for each thread's scratch."""
    return round_up(program.arena_bytes, ALIGNMENT), round_up(program.scratch_bytes, ALIGNMENT)


def launch_table(program: Program, qualifier: str = '__attribute__((visibility("default")))') -> str:
    """C that defines `df_launches`."""

    def spelt(argument: Argument) -> str:
        in_arena = argument.space == "arena"
        return f"{{DF_ARENA, {argument.place}}}" if in_arena else f"{{{port_number(program, argument)}, 0}}"

    lines = ['#include "dynfuse_launch.h"', ""]
    lines += [f"df_kernel {kernel.symbol};" for kernel in distinct(program.kernels)]
    if program.kernels:
        lines += ["", "static const df_launch df_launch_list[] = {"]
        for kernel in program.kernels:
            rows, blocks = (max(1, least) for least in kernel.minimum_workload)
            lines += [
                f"    {{{kernel.symbol}, (const df_argument[]){{{', '.join(map(spelt, kernel.arguments))}}},",
                f"     .argument_count = {len(kernel.arguments)}, .weights_offset = {kernel.weights_offset},"
                f" .window = {{{kernel.window[0]}, {kernel.window[1]}}}, .minimum_workload = {{{rows}, {blocks}}},"
                f" .split_first = {kernel.split_first}}},",
            ]
        lines += ["};"]
    launches = "df_launch_list" if program.kernels else "NULL"
    arena, scratch = workspace_parts(program)
    table = f"{qualifier} const df_program df_launches = {{{launches}, {len(program.kernels)}, {arena}, {scratch}}};"
    return "\n".join((*lines, "", table, ""))
