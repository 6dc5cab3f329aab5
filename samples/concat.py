"""A concatenation that requantises and costs no kernel, and a write at a width offset."""

import numpy as np

import dynfuse as df

g = df.Graph()
x = g.input("x", (1, 8, 8, 4), "uint8", quant=df.Quant(0.1))
weights = g.constant(np.ones((6, 1, 1, 4), np.int8), quant=df.Quant(1.0))
summed = g.quantize(g.conv2d(x, weights, name="conv"), df.Quant(0.5, 128))
pooled = g.pool2d(x, "max", 3, stride=1, padding="same", name="pool")
g.output(g.concat([summed, pooled], quant=df.Quant(0.2)))

model = df.compile(g)
for kernel in model.kernels:  # one for each branch, which stores into its own slice
    print(kernel.components)

wide = np.zeros((1, 8, 8, 14), np.uint8)
model(np.full(x.shape, 10, np.uint8), out=wide[..., 3:13])
print(wide[0, 0, 0])
assert wide[0, 0, 0].tolist() == [0] * 3 + [20] * 6 + [5] * 4 + [0]
