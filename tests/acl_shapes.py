"""Every shape in the Arm Compute Library's test datasets, against the reference: `python tests/acl_shapes.py`."""

import json
import math
import os
import tempfile
import time
from pathlib import Path

import click
import numpy as np
from comparison import compiled, differences, run
from example import Example, floats, integers, scales

from dynfuse import Quant

SHAPES = Path(__file__).resolve().parents[2] / "shared/data/acl-shapes.json"
KINDS = ("depthwise", "conv", "gemm", "concat")
DTYPES = ("float32", "float16", "uint8", "int8")
ZERO_POINTS = {"uint8": 121, "int8": -9}
BATCH = 8  # shapes in one graph, which share a run of the compiler


def listed(kind):
    return json.loads(SHAPES.read_text())[kind]


def multiplies(shape):
    keys = ("n", "out_h", "out_w", "kh", "kw", "c", "cout", "m", "k", "batch")
    return math.prod(shape.get(key, 1) for key in keys)


def operand(g, seed, shape, dtype, scale=0.05):
    if dtype in ZERO_POINTS:
        return g.given(integers(seed, shape, dtype), Quant(scale, ZERO_POINTS[dtype]))
    return g.given(floats(seed, shape, dtype))


def weighted(g, method, x, shape, outputs, **keywords):
    """With a bias. uint8 weights have a zero point and int8 ones a scale for each channel, as in ACL's tests."""
    spread = math.sqrt(math.prod(shape) / outputs)
    if not x.quant:
        return method(x, floats(1, shape, x.dtype, 1 / spread), floats(2, outputs, x.dtype), **keywords)
    quant = Quant(0.01, 131) if x.dtype == "uint8" else Quant(scales(3, outputs, 0.01))
    weights = g.constant(integers(1, shape, x.dtype), quant=quant)
    sums = method(x, weights, integers(2, outputs, "int32", -5000, 5000), **keywords)
    return g.quantize(sums, Quant(0.08 * spread, ZERO_POINTS[x.dtype]), x.dtype)  # few results saturate


def add(g, kind, s, dtype):
    """One shape's component, as an output named after it."""
    seed = len(g.outputs)
    if kind == "concat":
        parts = [operand(g, n, shape, dtype, 0.05 + 0.02 * (n % 2)) for n, shape in enumerate(s["shapes"])]
        y = g.concat(parts, s["axis"], quant=parts[0].quant)
    elif kind == "gemm":
        y = weighted(g, g.gemm, operand(g, seed, (s["batch"], s["m"], s["k"]), dtype), (s["k"], s["n"]), s["n"])
    else:
        x = operand(g, seed, (s["n"], s["h"], s["w"], s["c"]), dtype)
        window = {
            "stride": (s["stride_h"], s["stride_w"]),
            "dilation": (s["dilation_h"], s["dilation_w"]),
            "padding": (s["pad_top"], s["pad_bottom"], s["pad_left"], s["pad_right"]),
            "ceil_mode": s["rounding"] == "ceil",
        }
        if kind == "conv":
            y = weighted(g, g.conv2d, x, (s["cout"], s["kh"], s["kw"], s["c"]), s["cout"], **window)
        else:
            outputs = s["c"] * (1, 1, 2, 3)[(s["h"] + s["kw"] + s["pad_left"]) % 4]  # the datasets have no multiplier
            y = weighted(g, g.depthwise_conv2d, x, (s["kh"], s["kw"], outputs), outputs, **window)
        assert y.shape[1:3] == (s["out_h"], s["out_w"]), s
    g.output(y, f"{seed}: {dtype} {kind} {s}")


def problems(cases, target):
    """What is wrong with these (kind, shape, dtype), by name."""
    g = Example()
    for case in cases:
        add(g, *case)
    return differences(g, run(compiled(g, target), g))


@click.command(help=__doc__)
@click.option("--targets", default="cpu,neon,opencl", show_default=True)
@click.option("--dtypes", default=",".join(DTYPES), show_default=True)
@click.option("--kinds", default=",".join(KINDS), show_default=True)
@click.option("--most-multiplies", default=np.inf, help="Leave out larger shapes, which are slow under emulation.")
def main(targets, dtypes, kinds, most_multiplies):
    wrong = 0
    with tempfile.TemporaryDirectory() as os.environ["DYNFUSE_CACHE_DIR"]:
        for target in targets.split(","):
            for kind in kinds.split(","):
                shapes = [shape for shape in listed(kind) if multiplies(shape) <= most_multiplies]
                cases = [(kind, shape, dtype) for dtype in dtypes.split(",") for shape in shapes]
                found, start = {}, time.perf_counter()
                for first in range(0, len(cases), BATCH):
                    found |= problems(cases[first : first + BATCH], target)
                for name, problem in found.items():
                    print(f"  {name}: {problem}")
                seconds = time.perf_counter() - start
                print(f"{target} {kind}: {len(cases) - len(found)} of {len(cases)} agree ({seconds:.0f} s)", flush=True)
                wrong += len(found)
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
    main()
