"""A small ONNX network with something to fuse and to tune."""

import onnx
from onnx_builder import Builder


def save_block(path, *, image="image", result="result"):
    b = Builder()
    x = b.input(b.random(1, 16, 24, 24), name=image)
    wide = b.Relu(b.Conv(x, b.random(48, 16, 1, 1) / 4, out="expand"))
    filtered = b.Relu(b.Conv(wide, b.random(48, 1, 3, 3) / 3, group=48, pads=[1] * 4, out="filter"))
    onnx.save(b.model(b.Add(b.Conv(filtered, b.random(16, 48, 1, 1) / 7, out="project"), x, out=result)), path)
    return b.feeds
