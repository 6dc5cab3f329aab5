"""int32 sums to 8 or 16 bits: by fixed point, by an integer scale and by a float scale."""

import numpy as np

import dynfuse as df

STAGES = {
    "fixed point": df.OutputStage(multiplier=2**30, shift=1, offset=128, min=10, max=200),
    "per channel": df.OutputStage(multiplier=2**30, shift=(-1, 0, 1, 2), dtype="int8"),
    "int16": df.OutputStage.from_scale(12.5, dtype="int16"),
    "integer scale": df.OutputStage(multiplier=3, shift=4, offset=100, rounding="integer"),
    "float scale": df.OutputStage(multiplier=0.25, offset=3, dtype="int8", rounding="float_away"),
}

g = df.Graph()
sums = g.input("sums", (1, 4), "int32")
for name, stage in STAGES.items():
    g.output(g.output_stage(sums, stage, bias=np.int32([0, 0, 4, 0])), name)
for name, result in df.compile(g).run({"sums": np.int32([[5, -3, -10, 1000]])}).items():
    print(f"{name:14} {result.dtype!s:6} {result[0]}")

# After a GEMM the stage runs on the sums while they are still in registers.
g = df.Graph()
sums = g.gemm(g.input("a", (8, 32), "uint8"), np.ones((32, 4), np.int8), name="product")
g.output(g.output_stage(sums, STAGES["fixed point"], name="stage"))
print("kernels:", [kernel.components for kernel in df.compile(g).kernels])
