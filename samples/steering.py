"""Compose graphs with `call`, look at the result with networkx, and steer its kernels by name."""

import networkx as nx
import numpy as np

import dynfuse as df

random = np.random.default_rng(0)
block = df.Graph()
y = block.depthwise_conv2d(block.input("x", (1, 56, 56, 32)), random.random((3, 3, 32)), padding="same", name="filter")
block.output(block.conv2d(y, random.random((32, 1, 1, 32)) / 64, name="mix"))

g = df.Graph()
x = g.input("x", (1, 56, 56, 32))
g.output(g.add(g.call(block, x, name="block"), x, name="skip"))
print(" -> ".join(nx.dag_longest_path(g.to_networkx())))

free = df.compile(g)
steered = df.compile(g, cut_after=["block/filter"], settings={"block/mix": df.DirectConv2dSettings(m0=2, n0=16)})
for model in (free, steered):
    print([kernel.components for kernel in model.kernels])
print(*steered.kernels[-1].report.stages)

image = random.random(x.shape, np.float32)
np.testing.assert_allclose(free(image), steered(image), rtol=1e-5)
