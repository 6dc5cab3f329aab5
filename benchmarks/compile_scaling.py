"""Compile time and memory against a graph's length: `python benchmarks/compile_scaling.py 1 10`.

Each length is that many MobileNetV2 bodies in a row. Every body has its own widths, so that no two share a kernel.
"""

import multiprocessing
import os
import resource
import tempfile
import time

import click
import numpy as np

import dynfuse as df

# (channels, blocks, stride)
STAGES = ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))


def bodies(count: int) -> df.Graph:
    g, random = df.Graph(), np.random.default_rng(0)

    def weights(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32)

    def pointwise(x: df.Tensor, channels: int) -> df.Tensor:
        return g.conv2d(x, weights(channels, 1, 1, x.type.shape[3]), weights(channels))

    x = g.input("x", (1, 112, 112, 32))
    for body in range(count):
        for channels, blocks, stride in STAGES:
            for block in range(blocks):
                width = 6 * x.type.shape[3] + 16 * body
                y = g.activation(pointwise(x, width), "relu6")
                y = g.depthwise_conv2d(y, weights(3, 3, width), stride=1 if block else stride, padding="same")
                y = pointwise(g.activation(y, "relu6"), channels)
                x = x + y if block else y
        x = g.resize(pointwise(x, 32), 112, "nearest")
    g.output(x)
    return g


def measure(count: int, target: str) -> None:
    def seconds() -> float:
        return time.process_time() + sum(os.times()[2:4])

    with tempfile.TemporaryDirectory() as os.environ["DYNFUSE_CACHE_DIR"]:
        graph, start = bodies(count), seconds()
        program, generated = df.generate(graph, target), seconds()
        df.Model(program)
        built = seconds()
    ours, compilers = (
        resource.getrusage(who).ru_maxrss >> 10 for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    times = f"{generated - start:.1f} | {built - generated:.1f}"
    click.echo(f"| {count} | {len(program.kernels)} | {times} | {ours} | {compilers} |")


@click.command(help=__doc__)
@click.argument("lengths", type=int, nargs=-1, required=True)
@click.option("--target", default="cpu")
def main(lengths: tuple[int, ...], target: str) -> None:
    click.echo(
        "| Bodies | Kernels | Generating, CPU s | Compiling, CPU s | Process, MiB | Compiler, MiB |\n"
        + "|---" * 6
        + "|"
    )
    for count in lengths:
        process = multiprocessing.Process(target=measure, args=(count, target))  # for a peak of memory of its own
        process.start()
        process.join()


if __name__ == "__main__":
    main()
