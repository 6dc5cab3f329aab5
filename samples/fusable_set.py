"""Pooling, resizing, arithmetic, casts and softmax in one graph, in float32 and in half precision."""

import numpy as np

import dynfuse as df

random = np.random.default_rng(0)
g = df.Graph()
x = g.input("x", (1, 32, 32, 16), "uint8")
y = g.pool2d((g.cast(x, "float32") - 128) / 64, "average", 2)
y = g.activation(g.conv2d(y, random.normal(size=(16, 1, 1, 16))), "hard_swish")
y = g.clamp(g.resize(y, (24, 24), "bilinear") * random.random(16), -4, 4)
g.output(g.reshape(g.softmax(y), (576, 16)))

image = random.integers(0, 256, x.shape, np.uint8)
full, half = df.compile(g), df.compile(g, precision="f16")
for kernel in full.kernels:
    print(kernel.components)
difference = np.abs(full(image) - half(image)).max()
print(f"precision='f16' moves a probability by at most {difference:.1e}")
assert difference < 0.01
