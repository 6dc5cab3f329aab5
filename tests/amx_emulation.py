"""Runs the `amx` target's own binaries on a processor that has all of it but the tiles, with amx_emulation.c.

`python tests/amx_emulation.py [--eager] SCRIPT ARGUMENTS...` runs a script that way, such as fuzz.py or acl_shapes.py
with `--targets amx`. With `--eager`, every contraction that can run on the tiles does, however small it is.
"""

import contextlib
import ctypes
import functools
import math
import runpy
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import comparison
import guards

from dynfuse.backends import host
from dynfuse.codegen.cpu import amx
from dynfuse.codegen.isa.amx import FEATURES
from dynfuse.codegen.targets import named

SOURCE = Path(__file__).with_suffix(".c")
NEEDS = ("gcc", *(f"cpu:{feature}" for feature in sorted(named("amx").features - FEATURES)))
HAS_TILES = host.features() >= FEATURES  # then nothing is emulated


@functools.cache
def library():
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        subprocess.run(["gcc", "-O3", "-march=native", "-shared", "-fPIC", SOURCE, "-o", file.name], check=True)
        return ctypes.CDLL(file.name)


def counter(name):
    return ctypes.c_long.in_dll(library(), f"amx_{name}").value


def _sanitized(program, *arguments):
    """With the handler built in, so that the sanitizer sees each row that a tile loads or stores."""
    first, *others = program.kernels
    first = replace(first, prelude=(SOURCE.read_text(), *first.prelude))
    return guards.run_sanitized(replace(program, kernels=(first, *others)), *arguments)


@contextlib.contextmanager
def emulated(eager=False):
    with contextlib.ExitStack() as stack:
        if eager:
            stack.enter_context(mock.patch.object(amx, "WORTHWHILE", math.inf))
        if not HAS_TILES:
            library().amx_emulate()
            stack.enter_context(mock.patch.object(host, "features", return_value=host.features() | FEATURES))
            stack.enter_context(mock.patch.object(host, "tiles_are_granted", return_value=True))
            stack.enter_context(mock.patch.object(comparison, "run_sanitized", _sanitized))
        yield
    assert HAS_TILES or counter("threads_configured") == 0, "a kernel did not release its tiles"


if __name__ == "__main__":
    is_eager = sys.argv[1] == "--eager"
    del sys.argv[: 1 + is_eager]
    with emulated(is_eager):
        runpy.run_path(sys.argv[0], run_name="__main__")
