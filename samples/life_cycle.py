"""Validate, configure, and run one kernel on parts of its window."""

import numpy as np

import dynfuse as df

g = df.Graph()
x = g.input("x", (1, 32, 32, 6))
print(g.validate("depthwise_conv2d", x, np.ones((3, 3, 8))))  # nothing is raised, and nothing is added

settings = df.DepthwiseConv2dSettings(export_weights_to_cl_image=True)
g.output(g.depthwise_conv2d(x, np.ones((3, 3, 6)), settings=settings, name="blur"))
for target in ("neon", "opencl:mali-g78"):
    print(target, df.validate(g, target=target))

model = df.compile(g)
(kernel,) = model.kernels
print(kernel.name, kernel.window, kernel.minimum_workload, kernel.report.micro_kernels)

image = np.random.default_rng(0).random(x.shape, np.float32)
result = np.zeros(model.outputs[0].shape, np.float32)
tensors = [result if argument.written else image for argument in kernel.arguments]
rows, blocks = kernel.window
for first, end in ((rows // 3, rows), (0, rows // 3)):
    model.run_kernel(kernel, *tensors, window=(first, end, 0, blocks))
assert np.array_equal(result, model(image))
