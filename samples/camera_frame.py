"""Fuse a camera frame's crop, resize, channel swap and normalisation into an imported model.

    python samples/camera_frame.py [mobilenetv2.onnx]

The model takes normalised RGB floats, as NCHW or NHWC. With no argument a small one is made on the spot.
Needs: pip install ".[all]"
"""

import sys

import numpy as np
import onnx

import dynfuse as df

FRAME = (1, 480, 640, 3)  # BGR bytes
MEAN, DEVIATION = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])


def small_model() -> onnx.ModelProto:
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 19]>
        small (float[1, 3, 224, 224] image) => (float[1, 16, 1, 1] scores) {
            features = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (image, weights)
            active = Relu (features)
            scores = GlobalAveragePool (active)
        }""")
    weights = np.random.default_rng(0).normal(size=(16, 3, 3, 3)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    return model


def preparation(shape: tuple[int | str, ...]) -> df.Graph:
    channels_first = shape[1] == 3
    g = df.Graph()
    square = g.input("frame", FRAME, "uint8")[:, :, 80:560, ::-1]  # the crop and the swap are only indices
    small = g.resize(square, shape[2:] if channels_first else shape[1:3])
    image = (g.cast(small, "float32") - MEAN) * (1 / DEVIATION)
    g.output(g.transpose(image, (0, 3, 1, 2)) if channels_first else image)  # this cancels the importer's transpose
    return g


network = df.load(sys.argv[1] if len(sys.argv) > 1 else small_model())
(port,) = network.inputs.values()
prepare = preparation(port.shape)

g = df.Graph()
g.output(g.call(network, g.call(prepare, g.input("frame", FRAME, "uint8"))))
model = df.compile(g)
print("The first kernel:", model.kernels[0].components)

frame = np.random.default_rng(0).integers(0, 256, FRAME, np.uint8)
in_two_steps = df.compile(network)(df.compile(prepare)(frame))
np.testing.assert_allclose(model(frame), in_two_steps, atol=1e-3)
print("Best class:", model(frame).argmax())
