"""MobileNetV2's block in int8, built by hand, and dumped as NEON C and as OpenCL for a Mali GPU.

    python samples/inverted_residual_int8.py [folder]

Dumping needs no compiler and no device.
"""

import sys
from pathlib import Path

import numpy as np

import dynfuse as df

CHANNELS, WIDE = 24, 144
RELU6 = df.Quant(6 / 255, -128)  # its range is exactly 0 to 6
random = np.random.default_rng(0)
g = df.Graph()


def parameters(shape: tuple[int, ...], outputs: int) -> tuple[df.Tensor, np.ndarray]:
    """Weights with a scale for each output channel, and a bias."""
    scales = random.uniform(0.5, 1.5, outputs) / (73 * np.sqrt(np.prod(shape) / outputs))
    weights = g.constant(random.integers(-127, 128, shape, np.int8), quant=df.Quant(scales))
    return weights, random.integers(-500, 500, outputs, np.int32)


x = g.input("x", (1, 56, 56, CHANNELS), "int8", quant=df.Quant(0.03, -3))
sums = g.conv2d(x, *parameters((WIDE, 1, 1, CHANNELS), WIDE), name="expand")
y = g.activation(g.quantize(sums, RELU6, "int8"), "relu6")
sums = g.depthwise_conv2d(y, *parameters((3, 3, WIDE), WIDE), padding="same", name="filter")
y = g.activation(g.quantize(sums, RELU6, "int8"), "relu6")
sums = g.conv2d(y, *parameters((CHANNELS, 1, 1, WIDE), CHANNELS), name="project")
g.output(g.add(g.quantize(sums, df.Quant(0.04, 2), "int8"), x, quant=df.Quant(0.05, 0), name="y"))

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "build/inverted_residual")
for name, target in (("neon", "neon:cortex-a76"), ("mali", "opencl:mali-g78")):
    program = df.generate(g, target)
    program.write(folder / name)
    print(f"{target}: {len(program.kernels)} kernel(s) in {folder / name}")
    for kernel in program.kernels:
        print(*(f"  {stage}" for stage in kernel.report.stages), sep="\n")

image = random.integers(-128, 128, x.shape, np.int8)
assert np.array_equal(df.compile(g)(image), df.compile(g, fuse=False)(image))
print("On this processor, fused and unfused kernels give the same bits.")
