"""Programs written by hand, so that the backends are tested apart from the generator."""

import numpy as np

from dynfuse.backends import host
from dynfuse.codegen.targets import named
from dynfuse.ir.machine import Gpu
from dynfuse.ir.program import Argument, Kernel, Port, Program, Report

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
