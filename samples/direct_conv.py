"""A grouped, dilated convolution, and the tile that the configuration table gives it on each GPU."""

import numpy as np

import dynfuse as df

for dtype in ("float32", "float16", "int8"):
    g = df.Graph()
    x = g.input("x", (1, 28, 28, 32), dtype)
    y = g.conv2d(x, np.ones((64, 3, 3, 16), dtype), groups=2, dilation=2, padding="same", name="conv")
    g.output(y)
    for gpu in ("mali-t880", "mali-g76", "mali-g78", "immortalis-g720", "adreno-740", "h100"):
        target = f"opencl:{gpu}"
        chosen = df.default_settings(y, target)
        source = "an image" if chosen.export_weights_to_cl_image else "a buffer"
        print(
            f"{dtype:8} {df.gpu_family(target):8} m0={chosen.m0} n0={chosen.n0} k0={chosen.k0:<2} weights in {source}"
        )

# Fields that are set win over the table, and the others still come from it.
program = df.generate(g, "opencl:mali-g78", settings={"conv": df.DirectConv2dSettings(m0=2)})
print(*program.kernels[0].report.stages)
assert df.compile(g)(np.ones(x.shape, np.int8)).max() == 3 * 3 * 16
