"""What `make run` runs: build one MobileNetV2 block, see its kernels, check the result, and time it."""

from functools import partial
from pathlib import Path

import numpy as np

import dynfuse as df
from dynfuse.ir import reference
from dynfuse.timing import interleaved

CHANNELS, WIDE = 24, 144
SOURCE_FOLDER, LINES_SHOWN = Path("build/quickstart"), 24
random = np.random.default_rng(0)


def weights(*shape: int, summed: int) -> np.ndarray:
    return random.normal(0, summed**-0.5, shape).astype(np.float32)


g = df.Graph()
x = g.input("x", (1, 56, 56, CHANNELS))
y = g.conv2d(x, weights(WIDE, 1, 1, CHANNELS, summed=CHANNELS), name="expand")
y = g.depthwise_conv2d(g.activation(y, "relu6"), weights(3, 3, WIDE, summed=9), padding="same", name="filter")
y = g.conv2d(g.activation(y, "relu6"), weights(CHANNELS, 1, 1, WIDE, summed=WIDE), name="project")
g.output(y + x, name="y")

print("Compiling 1x1 -> depthwise 3x3 -> 1x1 -> add for this processor.\n")
models = {"fused": df.compile(g), "unfused": df.compile(g, fuse=False)}
print(models["fused"].explain())

models["fused"].program.write(SOURCE_FOLDER)
for kernel in models["fused"].kernels:
    lines = kernel.function.splitlines()
    print("", kernel.heading, *lines[:LINES_SHOWN], sep="\n")
    print(f"    ... {len(lines) - LINES_SHOWN} more lines: the whole file is in {SOURCE_FOLDER}/\n")

image = random.normal(size=x.shape).astype(np.float32)
expected = reference.run(g, {"x": image})["y"]
timings = interleaved({name: partial(model, image) for name, model in models.items()}, seconds=1)
for name, model in models.items():
    error = np.linalg.norm(model(image) - expected) / np.linalg.norm(expected)
    assert error < 1e-5, f"the {name} result is wrong"
    milliseconds = timings[name].seconds * 1e3
    print(f"{name:8} {milliseconds:7.3f} ms, error {error:.0e} against NumPy, kernels: {len(model.kernels)}")
print(f"Fused runs at {timings['unfused'].seconds / timings['fused'].seconds:.2f}x the speed of unfused.")
