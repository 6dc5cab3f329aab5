"""Times each component alone from Python, small and large, beside ONNX Runtime or NumPy.

python benchmarks/components.py [--only conv] [--threads 1]

Each runtime gets the layout that it prefers: NHWC here and NCHW in ONNX Runtime. Results are compared before timing.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import click
import numpy as np
from onnx import helper, numpy_helper

import dynfuse as df
from dynfuse.timing import interleaved

SIZES = {"small": (8, 16), "large": (56, 128)}  # an image's side and channels
random = np.random.default_rng(0)


@dataclass(frozen=True)
class Node:
    """One ONNX operator. `constants` follow the case's inputs."""

    operator: str
    constants: tuple[Any, ...] = ()
    attributes: dict[str, Any] | None = None
    channels_first: bool = False


@dataclass(frozen=True)
class Case:
    name: str
    inputs: tuple[np.ndarray, ...]
    build: Callable[..., df.Tensor]  # of the graph and the inputs
    peer: Node | Callable[..., np.ndarray]
    quant: df.Quant | None = None


def floats(*shape: int) -> np.ndarray:
    return random.normal(size=shape).astype(np.float32)


def convolution(name: str, x: np.ndarray, size: int, stride: int = 1, groups: int = 1) -> Iterator[Case]:
    """In float32 and in 8 bits."""
    channels = x.shape[-1]
    window = {"stride": stride, "padding": (size // 2,) * 4}
    attributes = {"strides": [stride] * 2, "pads": [size // 2] * 4, "group": groups}

    def build(g: df.Graph, x: df.Tensor, weights: np.ndarray, quant: df.Quant | None = None) -> df.Tensor:
        if groups == channels:
            return g.depthwise_conv2d(x, g.constant(weights[..., 0].transpose(1, 2, 0), quant=quant), **window)
        return g.conv2d(x, g.constant(weights, quant=quant), groups=groups, **window)

    real = floats(channels, size, size, channels // groups) / size / np.float32((channels // groups) ** 0.5)
    yield Case(name, (x,), partial(build, weights=real), Node("Conv", (real.transpose(0, 3, 1, 2),), attributes, True))

    whole = random.integers(-63, 64, real.shape, np.int8)  # without VNNI, ONNX Runtime saturates on larger weights
    quant, scale = df.Quant(2.0**-5, 128), np.float32(2.0**-10)
    data = np.float32(quant.scale), np.uint8(128)
    yield Case(
        f"{name} uint8",
        (random.integers(0, 256, x.shape, np.uint8),),
        lambda g, x: g.quantize(build(g, x, whole, df.Quant(scale)), quant, rounding="float"),
        Node("QLinearConv", (*data, whole.transpose(0, 3, 1, 2), scale, np.int8(0), *data), attributes, True),
        quant,
    )


def cases(side: int, channels: int) -> Iterator[Case]:
    x, other = floats(1, side, side, channels), floats(1, side, side, channels)
    yield from convolution("depthwise 3x3", x, 3, groups=channels)
    yield from convolution("depthwise 5x5 stride 2", x, 5, 2, channels)
    yield from convolution("conv 1x1", x, 1)
    yield from convolution("conv 3x3", x, 3)
    yield from convolution("conv 3x3 in 4 groups", x, 3, groups=4)

    size = 2 * channels if side < 10 else 4 * channels
    a, b, batch = floats(size, size), floats(size, size) / size, floats(8, size // 4, size // 4)
    yield Case("gemm, constant B", (a,), lambda g, a: g.gemm(a, b), Node("MatMul", (b,)))
    yield Case("gemm, one row", (a[:1],), lambda g, a: g.gemm(a, b), Node("MatMul", (b,)))
    yield Case("gemm, run-time B", (a, b), lambda g, a, b: g.gemm(a, b), Node("MatMul"))
    yield Case("gemm, batched", (batch, batch), lambda g, a, b: g.gemm(a, b), Node("MatMul"))
    whole_a, whole_b = random.integers(0, 256, a.shape, np.uint8), random.integers(-63, 64, b.shape, np.int8)
    yield Case("gemm uint8", (whole_a,), lambda g, a: g.gemm(a, whole_b), Node("MatMulInteger", (whole_b,)))

    yield Case(
        "output stage",
        (random.integers(-(2**16), 2**16, x.shape, np.int32),),
        lambda g, sums: g.output_stage(sums, df.OutputStage(2**30, 8, 128)),
        lambda sums: np.clip(np.rint(sums.astype(np.float32) / 512) + 128, 0, 255).astype(np.uint8),
    )
    yield Case("concat", (x, other), lambda g, *parts: g.concat(parts), Node("Concat", (), {"axis": -1}))
    for function, operator in (("relu", "Relu"), ("sigmoid", "Sigmoid"), ("tanh", "Tanh"), ("gelu", "Gelu")):
        yield Case(function, (x,), partial(df.Graph.activation, function=function), Node(operator))
    for function, operator in (("hard_swish", "HardSwish"), ("elu", "Elu"), ("soft_relu", "Softplus")):
        yield Case(function, (x,), partial(df.Graph.activation, function=function), Node(operator))
    yield Case("add", (x, other), df.Graph.add, Node("Add"))
    yield Case("div, broadcast", (x, floats(channels) + 9), df.Graph.div, Node("Div"))
    yield Case("clamp", (x,), lambda g, x: g.clamp(x, -1, 1), Node("Clip", (np.float32(-1), np.float32(1))))
    yield Case("cast to float16", (x,), lambda g, x: g.cast(x, "float16"), Node("Cast", (), {"to": 10}))
    yield Case("own formula", (x,), lambda g, x: g.map(lambda m, x: x / (1 + m.abs(x)), x), lambda x: x / (1 + abs(x)))
    for function in ("max", "average"):
        peer = Node(f"{function.title()}Pool", (), {"kernel_shape": [3, 3], "strides": [2, 2]}, True)
        yield Case(f"{function} pool 3x3", (x,), partial(df.Graph.pool2d, function=function, size=3, stride=2), peer)
    yield Case(
        "global mean", (x,), lambda g, x: g.mean(x, (1, 2), keepdims=True), Node("GlobalAveragePool", (), {}, True)
    )
    for mode in ("nearest", "bilinear"):
        peer = Node("Resize", (None, np.float32([1, 1, 2, 2])), {"mode": mode.removeprefix("bi")}, True)
        yield Case(f"resize {mode}", (x,), partial(df.Graph.resize, size=2 * side, mode=mode), peer)
    order = (0, 3, 1, 2)
    yield Case("transpose", (x,), lambda g, x: g.transpose(x, order), Node("Transpose", (), {"perm": order}))
    yield Case("reshape", (x,), lambda g, x: g.reshape(x, (-1,)), Node("Reshape", (np.int64([-1]),)))
    yield Case("softmax", (x,), df.Graph.softmax, Node("Softmax"))


def in_onnx_runtime(node: Node, inputs: tuple[np.ndarray, ...], threads: int) -> Callable[[], np.ndarray]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    feeds = {f"x{n}": x.transpose(0, 3, 1, 2).copy() if node.channels_first else x for n, x in enumerate(inputs)}
    constants = {f"c{n}" if x is not None else "": x for n, x in enumerate(node.constants)}
    graph = helper.make_graph(
        [helper.make_node(node.operator, [*feeds, *constants], ["y"], **node.attributes or {})],
        "alone",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(np.array(x), name) for name, x in constants.items() if name],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, feeds)[0]


def measured(case: Case, threads: int, seconds: float) -> tuple[float, float]:
    """Our time and the peer's."""
    g = df.Graph()
    g.output(case.build(g, *(g.input(f"x{n}", x.shape, x.dtype, quant=case.quant) for n, x in enumerate(case.inputs))))
    ours = partial(df.compile(g, threads=threads), *case.inputs)
    is_node = isinstance(case.peer, Node)
    theirs = in_onnx_runtime(case.peer, case.inputs, threads) if is_node else partial(case.peer, *case.inputs)
    expected = theirs().transpose(0, 2, 3, 1) if is_node and case.peer.channels_first else theirs()
    tolerance = 1e-3 if expected.dtype.kind == "f" else 1
    np.testing.assert_allclose(ours().astype(float), expected, atol=tolerance, err_msg=case.name)
    timings = interleaved({"ours": ours, "theirs": theirs}, seconds)
    return timings["ours"].seconds, timings["theirs"].seconds


@click.command(help=__doc__)
@click.option("--only", default="", help="Only components whose names hold this text.")
@click.option("--threads", default=1, show_default=True)
@click.option("--seconds", default=0.5, show_default=True, help="For each component at each size.")
def main(only: str, threads: int, seconds: float) -> None:
    print("| Component | Size | dynfuse, µs | Peer, µs | Peer | Speed-up |\n|---|---|---|---|---|---|")
    speed_ups = {}
    for size, (side, channels) in SIZES.items():
        for case in cases(side, channels):
            if only in case.name:
                ours, theirs = measured(case, threads, seconds)
                peer = "ONNX Runtime" if isinstance(case.peer, Node) else "NumPy"
                speed_ups[f"{case.name} ({size})"] = theirs / ours
                row = (case.name, size, f"{ours * 1e6:.1f}", f"{theirs * 1e6:.1f}", peer, f"{theirs / ours:.2f}")
                print("|", " | ".join(row), "|", flush=True)
    slower = sorted((name for name in speed_ups if speed_ups[name] < 1), key=speed_ups.__getitem__)
    print(f"\nSlower than the peer in {len(slower)} of {len(speed_ups)} cases, worst first:", "; ".join(slower))


if __name__ == "__main__":
    main()
