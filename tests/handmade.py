"""Programs written by hand, so that the backends are tested apart from the generator."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

from dynfuse.backends import host
from dynfuse.codegen.targets import named
from dynfuse.ir.machine import Gpu
from dynfuse.ir.program import Argument, Image, Kernel, Port, Program, Report

REPORT = Report((), (), 0, "float32", 0, 0, "")
SHAPE = (12, 10)
NBYTES = 4 * SHAPE[0] * SHAPE[1]


def machine_of(target):
    return host.cpu() if target == "cpu" else named(target)


def kernel(machine, symbol, statement, arguments, *, shape=SHAPE, weights_offset=0, prelude=(), **fields):
    """Runs `statement` for each element `i`, with `x`, `y` and `z` for the tensors and `w` for the weights."""
    names = "xyz"[: len(arguments)]
    if isinstance(machine, Gpu):
        size = shape[0] * shape[1]
        images = "".join(
            f", {'write' if x.written else 'read'}_only image2d_t image{n}"
            for n, x in enumerate(fields.get("images", ()))
        )
        function = f"""__attribute__((reqd_work_group_size(8, 1, 1)))
kernel void {symbol}({", ".join(f"global float *{x}" for x in names)}, global const uchar *weights{images}) {{
    global const float *w = (global const float *)weights;
    int i = get_global_id(0);
    if (i < {size}) {{ {statement}; }}
}}"""
        fields = {"global_size": -(-size // 8) * 8, "local_size": 8} | fields
    else:
        function = f"""void {symbol}(void *const *tensors, const void *weights, void *scratch, const int *window) {{
    float {", ".join(f"*{x} = tensors[{n}]" for n, x in enumerate(names))};
    const float *w = weights;
    (void)w, (void)scratch, (void)x;
    for (int row = window[0]; row < window[1]; row++)
        for (int i = row * {shape[1]} + window[2]; i < row * {shape[1]} + window[3]; i++) {{ {statement}; }}
}}"""
        prelude, fields = ("#include <stdint.h>", *prelude), {"window": shape, "scratch_bytes": 64} | fields
    heading = f"/* {symbol} */"
    return Kernel(
        symbol, (symbol,), symbol, heading, prelude, function, arguments, weights_offset, 256, REPORT, **fields
    )


def read(space, place=0, nbytes=NBYTES):
    return Argument(space, place, nbytes, False)


def written(space, place=0, nbytes=NBYTES):
    return Argument(space, place, nbytes, True)


def program(machine, kernels, *, shape=SHAPE, outputs=("y",), arena_bytes=1024, checks=()):
    """Its weights are 2 at offset 0, and 3 at offset 256."""
    ports = [Port(name, shape, "float32") for name in outputs] + [Port("check", (1,), "int32") for _ in checks]
    weights = np.repeat(np.float32([2, 3]), 64).view(np.uint8)
    return Program(machine, (Port("x", shape, "float32"),), tuple(ports), tuple(kernels), weights, arena_bytes, checks)


def single(target, statement, *, shape=SHAPE, **fields):
    machine, nbytes = machine_of(target), 4 * shape[0] * shape[1]
    arguments = (read("input", 0, nbytes), written("output", 0, nbytes))
    return program(machine, [kernel(machine, "only", statement, arguments, shape=shape, **fields)], shape=shape)


def chain(target="cpu"):
    """Three launches of two functions. Each reads what other threads wrote. See `chained`."""
    machine, mirrored = machine_of(target), f"y[i] = x[{NBYTES // 4 - 1} - i] * w[0]"
    kernels = [
        kernel(machine, "mirror", mirrored, (read("input"), written("arena", 512))),
        kernel(machine, "mirror", mirrored, (read("arena", 512), written("arena")), weights_offset=256, split_first=1),
        kernel(machine, "add", "z[i] = x[i] + y[i]", (read("arena"), read("input"), written("output"))),
    ]
    return program(machine, kernels)


def chained(x):
    return x * np.float32(2) * np.float32(3) + x


def sample(seed=0, shape=SHAPE):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def checked(target):
    """y = 2x, which fails if x[0] is negative."""
    machine = machine_of(target)
    arguments = (read("input"), written("output"), written("output", 1, 4))
    statement = "y[i] = x[i] * w[0]; if (i == 0) z[0] = x[0] < 0"
    return program(machine, [kernel(machine, "guarded", statement, arguments)], checks=('"x" is */ negative',))


def with_images():
    """y = x + 3, through an image for the input, one for the weights and one for the output."""
    machine, width, height = machine_of("opencl"), 5, 6
    images = (
        Image(width, height, "float32", 0),
        Image(4, 2, "float32", None, 128),
        Image(width, height, "float32", 1, 0, True),
    )
    statement = (
        f"int2 at = (int2)(i % {width}, i / {width}); if (i < {width * height}) "
        "write_imagef(image2, at, read_imagef(image0, at) + read_imagef(image1, (int2)(3, 1)))"
    )
    arguments = (read("input"), written("output"))
    return program(machine, [kernel(machine, "imaged", statement, arguments, weights_offset=256, images=images)])


def script(code, timeout=120, python=(sys.executable,), **environment):
    """Run code in a new process that has this module's names. A value of None unsets that variable."""
    prologue = "import os, sys\nimport numpy as np\nimport dynfuse as df\nfrom handmade import *\n"
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parent)} | environment
    done = subprocess.run(
        [*python, "-c", prologue + textwrap.dedent(code)],
        env={name: str(value) for name, value in variables.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()
