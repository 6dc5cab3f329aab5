"""dynfuse beside torch.compile on an NVIDIA GPU: the table of docs/performance.md.

    pip install torch torchvision timm onnxscript onnxruntime
    python benchmarks/gpu.py [--int8 MOBILENET.tflite] [--also TIMM_NETWORK] [--kernels] [PATTERN]

Each case compiles in a process of its own. When all have, they are timed one at a time.
"""

import math
import multiprocessing
import re
import statistics
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np

import dynfuse as df
from dynfuse.profile import profile
from dynfuse.timing import interleaved

NETWORKS = ("mobilenetv2_100", "mobilenetv3_large_100", "efficientnet_b0")
DEPTHWISE_SHAPE = (56, 56, 144)


@dataclass(frozen=True)
class Case:
    name: str  # of a timm network, or "depthwise"
    batch: int
    precision: str = "f16"
    window: int = 0

    def __str__(self):
        window = f" {self.window}x{self.window}" * bool(self.window)
        return f"{self.name}{window}, batch {self.batch}, {self.precision}"


CASES = [
    *(Case(name, batch) for batch in (64, 1) for name in NETWORKS),
    *(Case("depthwise", 64, window=window) for window in (3, 5, 7)),
    Case(NETWORKS[0], 64, "f32"),
    Case("resnet18", 64),
]


def network(case, folder):
    """(module, graph, input). The weights are seeded and random, which no time depends on."""
    import export_models
    import torch

    images = export_models.calibration_images(None, export_models.SIZE)
    module = export_models.with_random_weights(export_models.timm.create_model, case.name, images)
    torch.onnx.export(module, (torch.from_numpy(images[:1]),), folder / "model.onnx", input_names=["x"], verbose=False)
    x = np.random.default_rng(1).standard_normal((case.batch, *images.shape[1:]), np.float32)
    return module, df.load(folder / "model.onnx", shapes={"x": x.shape}), x


def depthwise(case):
    """The same, for one layer from an NHWC half tensor to another."""
    import torch

    channels, size = DEPTHWISE_SHAPE[-1], case.window
    conv = torch.nn.Conv2d(channels, channels, size, padding=size // 2, groups=channels)
    weights, bias = (x.detach().numpy().astype(np.float16) for x in (conv.weight[:, 0].permute(1, 2, 0), conv.bias))
    x, graph = np.random.default_rng(1).standard_normal((case.batch, *DEPTHWISE_SHAPE)).astype(np.float16), df.Graph()
    filtered = graph.depthwise_conv2d(graph.input("x", x.shape, "float16"), weights, bias, padding="same")
    graph.output(graph.activation(filtered, "relu6"))
    return torch.nn.Sequential(conv, torch.nn.ReLU6()).eval(), graph, x


def replayed(call):
    """(a function that runs `call` as a CUDA graph and waits for it, its result)."""
    import torch

    with torch.no_grad():
        for _ in range(3):
            call()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = call()

    def replay(call=call):  # which keeps the graph's tensors alive
        graph.replay()
        torch.cuda.synchronize()

    replay()
    return replay, result


def peers(case, module, x):
    """(their calls, the peer's result, the float32 result)."""
    import torch
    import torch._inductor.config

    torch._inductor.config.freezing = torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    given, dtype = torch.from_numpy(x).cuda(), torch.float16 if case.precision == "f16" else torch.float32
    given, module = given.permute(0, 3, 1, 2) if case.window else given, module.cuda()
    with torch.no_grad():
        exact = module(given.float())
    module = module.to(dtype, memory_format=torch.channels_last)
    compiled = torch.compile(lambda x: module(x.to(dtype, memory_format=torch.channels_last)).to(x.dtype))
    calls = {}
    calls["peer"], result = replayed(lambda: compiled(given))
    if case.window:
        calls["copy"], _ = replayed(given.clone)
    return calls, *((y.permute(0, 2, 3, 1) if case.window else y).cpu().numpy() for y in (result, exact))


def on_device(model, x):
    import pyopencl.array

    queue = model.queue
    given = pyopencl.array.to_device(queue, x)

    def call():
        model(given)
        queue.finish()

    return call


def error(result, exact):
    return float(np.linalg.norm(result.astype(np.float32) - exact) / np.linalg.norm(exact))


def prepared(case, int8):
    with tempfile.TemporaryDirectory() as folder:
        module, graph, x = depthwise(case) if case.window else network(case, Path(folder))
        model = df.compile(graph, target="opencl", precision=None if case.precision == "f32" else case.precision)
    calls, theirs, exact = peers(case, module, x)
    calls["ours"], notes = on_device(model, x), []
    if int8 and case == CASES[0]:
        ((name, port),) = df.load(int8).inputs.items()
        photos = np.random.default_rng(1).integers(0, 256, (case.batch, *port.shape[1:])).astype(port.dtype)
        quantised, on_cpu = (
            df.compile(df.load(int8, shapes={name: photos.shape}), target=x) for x in ("opencl", "cpu")
        )
        notes.append(f"int8 {'equals' if np.array_equal(quantised(photos), on_cpu(photos)) else 'DIFFERS FROM'} cpu")
        calls["our int8"] = on_device(quantised, photos)
    return model, x, calls, [f"errors {error(model(x), exact):.1e} and the peer's {error(theirs, exact):.1e}", *notes]


def run(case, int8, shows_kernels, ready, turn):
    try:
        model, x, calls, notes = prepared(case, int8)
    except Exception:
        return math.nan, f"{case}: {traceback.format_exc()}"
    finally:
        ready.wait()
    with turn:
        seconds = {name: timing.seconds for name, timing in interleaved(calls, 1).items()}
        kernels = profile(model, [x], 0.1).kernels if shows_kernels else ()
    ratio, times = seconds["peer"] / seconds["ours"], ", ".join(f"{name} {1e6 * x:.0f}" for name, x in seconds.items())
    counts = f"{len(model.kernels)} kernels in {len(model.program.launches)} launches"
    lines = [f"{case}: {ratio:.2f}x; µs: {times}; {counts}; {'; '.join(notes)}"]
    for kernel in kernels:
        taken, memory, compute = 1e6 * np.array(
            [kernel.seconds, kernel.memory_floor_seconds, kernel.compute_floor_seconds]
        )
        lines.append(f"    {taken:6.1f} µs; floors: memory {memory:5.1f}, compute {compute:5.1f}; {kernel.name}")
    return ratio, "\n".join(lines)


@click.command(help=__doc__)
@click.argument("pattern", default="")
@click.option("--int8", type=click.Path(exists=True), help="A quantised MobileNetV2, to time beside our f16.")
@click.option("--also", multiple=True, help="Another timm network, to time in f16 at both batch sizes.")
@click.option("--kernels", is_flag=True, help="Show each kernel's time beside its floors.")
def main(pattern, int8, also, kernels):
    known = [*CASES, *(Case(name, batch) for name in also for batch in (64, 1))]
    cases, context = [case for case in known if re.search(pattern, str(case))], multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        shared = manager.Barrier(len(cases)), manager.Lock()
        futures = {case: pool.submit(run, case, int8, kernels, *shared) for case in cases}
        results = {case: future.result() for case, future in futures.items()}
    click.echo("\n".join(text for _, text in results.values()))
    for batch in (64, 1):
        ratios = [results[case][0] for name in NETWORKS if (case := Case(name, batch)) in results]
        if ratios:
            click.echo(f"Geometric mean at batch {batch}: {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
