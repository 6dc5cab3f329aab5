"""A depthwise convolution with an awkward window, and what its settings do to the kernel."""

import numpy as np

import dynfuse as df

random = np.random.default_rng(0)
image = random.normal(size=(2, 31, 33, 8)).astype(np.float32)
weights = random.normal(size=(3, 5, 16))  # 16 filters for 8 channels: a depth multiplier of 2


def graph(settings: df.DepthwiseConv2dSettings | None) -> df.Graph:
    g = df.Graph()
    x = g.input("x", image.shape)
    window = {"stride": (2, 1), "dilation": (1, 2), "padding": (1, 0, 4, 3), "ceil_mode": True}
    g.output(g.depthwise_conv2d(x, weights, settings=settings, **window))
    return g


expected = df.compile(graph(None))(image)
for settings in (
    df.DepthwiseConv2dSettings(n0=2, m0=1, is_fma_available=False),
    df.DepthwiseConv2dSettings(n0=4, m0=4, export_weights_to_cl_image=True, fast_relaxed_math=True),
):
    np.testing.assert_allclose(df.compile(graph(settings))(image), expected, atol=1e-5)
    (kernel,) = df.generate(graph(settings), "opencl:mali-g78").kernels
    print(*kernel.report.stages)
    print(f"  {kernel.global_size} work items, {len(kernel.images)} images, build options {kernel.options}")
