"""Your own elementwise operator, written once. It fuses on every target as the built-in ones do."""

import numpy as np

import dynfuse as df


def mish(m, x):
    """`x` is a kernel's vector here, so the formula uses operators and `m`'s functions, and `m.where` for `if`."""
    return x * m.tanh(m.log1p(m.exp(m.minimum(x, 20.0))))


g = df.Graph()
x = g.input("x", (1, 8, 8, 16))
g.output(g.map(mish, g.depthwise_conv2d(x, np.full((1, 1, 16), 2.0), name="double"), name="mish"))

image = np.random.default_rng(0).normal(size=x.shape).astype(np.float32)
np.testing.assert_allclose(df.compile(g)(image), 2 * image * np.tanh(np.logaddexp(0, 2 * image)), atol=1e-5)
for target in ("avx2", "neon", "opencl:mali-g78"):
    print(target, [kernel.components for kernel in df.generate(g, target).kernels])
