"""GemmInfo: three ways to reach an image, and a run-time B that is read where it lies."""

import numpy as np

import dynfuse as df

random = np.random.default_rng(0)
image = random.normal(size=(1, 14, 14, 8)).astype(np.float32)
filters = random.normal(size=(16, 3, 3, 8))

results = []
for method in ("im2col", "indirect", "conv"):
    g = df.Graph()
    info = df.GemmInfo(method=method, activation_info="relu6", padding_value=-1.0)
    g.output(g.conv2d(g.input("x", image.shape), filters, padding="same", settings=info))
    model = df.compile(g)
    results.append(model(image))
    np.testing.assert_allclose(results[-1], results[0], atol=1e-4)
    print(f"{method}: {len(model.kernels)} kernels, {model.program.arena_bytes} bytes between them")

# Ask which format the target wants, pack for it, and configure with the answer.
a, b = (random.normal(size=shape).astype(np.float32) for shape in ((20, 48), (48, 30)))
wanted = df.weight_format("cpu")
packed = df.pack_weights(b, wanted)
g = df.Graph()
info = df.GemmInfo(fixed_format=True, weight_format=wanted)
g.output(g.gemm(g.input("a", a.shape), g.input("b", packed.shape), info=info, out_channels=30))
model = df.compile(g)
np.testing.assert_allclose(model(a, packed), a @ b, atol=1e-4)
print(f"B as {wanted}, shape {packed.shape}: {len(model.kernels)} kernel")
