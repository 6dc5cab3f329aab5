"""Writes a program as a C project: the kernels and the runtime that Python uses, behind one documented header."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import jinja2
import numpy as np

from dynfuse.backends import compiler, sources
from dynfuse.export import features
from dynfuse.ir.errors import require
from dynfuse.ir.machine import Gpu
from dynfuse.ir.program import ALIGNMENT, C_FLAGS, Kernel, Port, Program, write_files
from dynfuse.ir.types import round_up

MARK = "Written by dynfuse."  # opens each text file, so that a later export knows what it may replace

_PREFIX = re.compile(r"(?!(df|dynfuse)(_|$))[a-z]\w{0,63}", re.IGNORECASE | re.ASCII)
_C_TYPES = {"float32": "float", "float16": "uint16_t"}


def export(
    program: Program,
    folder: str | os.PathLike[str],
    *,
    prefix: str = "model",
    embed_weights: bool = True,
    fallback: Program | None = None,
) -> None:
    """Every symbol starts with `prefix`. `embed_weights` is the build's default; weights.bin is written either way.

    A `fallback` is the same graph without AMX, for where the processor lacks it or the system refuses it.
    """
    require_prefix(prefix)
    own_kernels = len(program.kernels) if fallback else None
    program = _with_fallback(program, fallback) if fallback else program
    program = replace(program, kernels=tuple(_prefixed(kernel, prefix) for kernel in program.launches), relayed=())
    texts = _project(program, prefix, embed_weights, own_kernels)
    files = {name: f"{_comment(name)}\n{text}".encode() for name, text in texts.items()}
    _replace_project(Path(folder), files | {"weights.bin": program.weights.tobytes()})


def require_prefix(prefix: str) -> None:
    require(
        isinstance(prefix, str) and _PREFIX.fullmatch(prefix),
        f"prefix {prefix!r} must be a C identifier such as 'face_detector', and not start with df_ or dynfuse_",
    )


def _prefixed(kernel: Kernel, prefix: str) -> Kernel:
    symbol = f"{prefix}_{kernel.symbol}"
    return replace(kernel, symbol=symbol, function=re.sub(rf"\b{kernel.symbol}(?=\s*\()", symbol, kernel.function))


def _with_fallback(program: Program, fallback: Program) -> Program:
    """Both sets of kernels in turn, with what the second needs of the processor. Equal weights are kept once."""
    weights, kernels = bytearray(program.weights.tobytes()), list(program.kernels)
    offsets = {program.weights_of(kernel).tobytes(): kernel.weights_offset for kernel in kernels}
    for kernel in fallback.kernels:
        if (own := fallback.weights_of(kernel).tobytes()) not in offsets:
            offsets[own] = len(weights)
            weights += own.ljust(round_up(len(own), ALIGNMENT), b"\0")
        kernels.append(replace(kernel, weights_offset=offsets[own]))
    return replace(
        program,
        kernels=tuple(kernels),
        weights=np.frombuffer(weights, np.uint8),
        arena_bytes=max(program.arena_bytes, fallback.arena_bytes),
        required_features=fallback.required_features,
    )


def _launch_tables(program: Program, own_kernels: int | None) -> str:
    """`df_launches`, and `df_fallback_launches` for any kernels after the program's own."""
    table = sources.launch_table(replace(program, kernels=program.kernels[:own_kernels]), "static")
    if own_kernels is None:
        return table
    other = sources.launch_table(replace(program, kernels=program.kernels[own_kernels:]), "static")
    return table + re.sub(r"\bdf_(launches|launch_list)\b", r"df_fallback_\1", other)


def _project(program: Program, prefix: str, embed_weights: bool, own_kernels: int | None) -> dict[str, str]:
    runtime, visible = sources.runtime_files(), len(program.outputs) - len(program.checks)
    facts = {
        "program": program,
        "prefix": prefix,
        "PREFIX": prefix.upper(),
        "embed_weights": embed_weights,
        "alignment": ALIGNMENT,
        "ports": [_port(x, "input", n) for n, x in enumerate(program.inputs)]
        + [_port(x, "output", n) for n, x in enumerate(program.outputs[:visible])],
        "flags": " ".join(C_FLAGS),
        "opencl": isinstance(program.machine, Gpu),
    }
    templates = {f"{prefix}.h": "model.h", **{x: x for x in ("Makefile", "CMakeLists.txt", "run.c", "weights.c")}}
    templates["dynfuse_embed.h"] = "dynfuse_embed.h"
    if isinstance(program.machine, Gpu):
        groups = sources.by_options(program.kernels)
        kernels = {f"kernels/kernels{n}.cl": sources.joined(group) for n, group in enumerate(groups.values())}
        copied = {}
        templates |= {x: x for x in ("opencl.c", "dynfuse_opencl.h", "dynfuse_opencl_api.h")}
        facts |= {"option_sets": list(groups), **_opencl_buffers(program)}
    else:
        kernels = {f"kernels/{kernel.symbol}.c": f"{kernel.source}\n" for kernel in sources.distinct(program.kernels)}
        copied = {name: text for name, text in runtime.items() if name.endswith(".h")}
        templates |= {x: x for x in ("serial.c", "parallel.c", "dynfuse_model.h", "features.c")}
        facts |= {
            "table": _launch_tables(program, own_kernels),
            "has_fallback": own_kernels is not None,
            "tile_probes": [probe for name, probe in features.PROBES.items() if name.startswith("amx_")],
            "workspace": sources.workspace_parts(program),
            "architecture": program.machine.architecture,
            "features": features.probes(program.required_features),
            "zig_flags": compiler.zig_flags(program.flags),
        }
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["c_string"] = c_string
    rendered = {
        name: environment.get_template(f"{template}.j2").render(facts, kernel_files=list(kernels))
        for name, template in templates.items()
    }
    return rendered | copied | kernels


def _opencl_buffers(program: Program) -> dict[str, object]:
    """One for each port and then for each place in the arena, since overlapping sub-buffers crash NVIDIA's driver."""
    ports = [port.type.nbytes for port in (*program.inputs, *program.outputs)]
    places = dict(sorted((x.place, x.nbytes) for k in program.kernels for x in k.arguments if x.space == "arena"))
    numbers = {place: number for number, place in enumerate(places, len(ports))}

    def buffer_numbers(kernel: Kernel) -> list[int]:
        return [numbers[x.place] if x.space == "arena" else sources.port_number(program, x) for x in kernel.arguments]

    return {"buffer_bytes": [*ports, *places.values()], "buffer_numbers": buffer_numbers}


def _port(port: Port, role: str, number: int) -> dict[str, object]:
    element = _C_TYPES.get(port.dtype, f"{port.dtype}_t")
    description = f"{c_string(port.name)}: {port.type}"
    if port.quant and port.quant.channels == 1:
        description += f", real = {port.quant.scale!r} * (stored - {port.quant.zero_point})"
    return {
        "variable": f"{role}{number}",
        "type": f"const {element}" if role == "input" else element,
        "is_input": role == "input",
        "nbytes": port.type.nbytes,
        "description": description,
    }


def c_string(text: str) -> str:
    """A literal that is also safe inside a comment."""
    data = text.encode(errors="backslashreplace")
    return '"' + re.sub(rb'[^ -~]|["\\?*]', lambda match: b"\\%03o" % match[0][0], data).decode() + '"'


def _comment(name: str) -> str:
    return f"/* {MARK} */" if name.endswith((".c", ".h", ".cl")) else f"# {MARK}"


def _is_ours(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return MARK.encode() in file.readline(80)
    except OSError:
        return False


def _replace_project(folder: Path, files: Mapping[str, bytes]) -> None:
    for name in files:
        witness = folder / ("weights.c" if name == "weights.bin" else name)
        require(
            not os.path.exists(folder / name) or _is_ours(witness),
            f"{folder / name} is not from an earlier export, and would be lost; export to another folder",
        )
    write_files(folder, dict(files))
    for path in (folder / "kernels").glob("*"):
        if f"kernels/{path.name}" not in files and _is_ours(path):
            path.unlink()
