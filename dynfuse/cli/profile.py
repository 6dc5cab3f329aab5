"""`dynfuse profile`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from dynfuse import profile as profiling
from dynfuse.api import compile
from dynfuse.cli import inputs, options
from dynfuse.cli.display import print_json, print_table, progress
from dynfuse.text import duration, printable


@click.command()
@options.model
@inputs.one_inference
@click.option("--trace", "--output", "-o", type=options.PATH, help="Write a .json trace that Perfetto opens.")
@click.option("--stages", is_flag=True, help="Show each kernel's stages, shapes and tiles in place of its name.")
@options.seconds(1, "How long to time the model for.")
@options.target
@options.threads
@options.fuse
@options.precision
@options.tuning
@options.as_json
def profile(
    model: Path,
    files: Sequence[Path],
    shapes: options.NamedShapes,
    tensors: Sequence[str],
    trace: Path | None,
    stages: bool,
    seconds: float,
    target: str,
    threads: int | None,
    fuse: bool,
    precision: str | None,
    tuning: Path | bool,
    as_json: bool,
    **photo_options: Any,
) -> None:
    """Time each of MODEL's kernels beside its compute and memory floors, on FILES or on random inputs."""
    options.require_apart(trace, model, *files)
    with progress(f"Compiling {model.name}") as next_step:
        graph, arrays = inputs.loaded_with_inputs(model, shapes, tensors, files, photo_options)
        compiled = compile(graph, target=target, threads=threads, fuse=fuse, precision=precision, tuning=tuning)
        next_step("Timing the kernels and the device's peaks")
        result = profiling.profile(compiled, [arrays[port.name] for port in compiled.inputs], seconds)
    if trace:
        trace.write_text(json.dumps(result.trace()))
    if as_json:
        print_json(asdict(result))
        return
    print_profile(result, stages=stages)
    if trace:
        click.echo(f"wrote {printable(trace)}")


def print_profile(result: profiling.Profile, title: str | None = None, *, stages: bool = True) -> None:
    def measures(x: profiling.Profile | profiling.KernelProfile, share: float) -> list[str]:
        floors = x.compute_floor_seconds, x.memory_floor_seconds
        beside = (f"{duration(floor)} {floor / x.seconds:4.0%}" if floor and x.seconds else "" for floor in floors)
        return [duration(x.seconds), f"{share:.1%}", *beside]

    rows = [(x.number, *measures(x, x.share), x.stages if stages else x.name) for x in result.kernels]
    headings = (">#", ">Time", ">Share", ">Compute floor", ">Memory floor", "Kernel")
    print_table(headings, [*rows, ("", *measures(result, 1), "all")], title)
    peaks = (f", peak {rate / 1e9:.0f} GMAC/s in {dtype}" for dtype, rate in result.peak_multiplies_per_second.items())
    click.echo(f"{printable(result.target)}, threads: {result.threads}{''.join(peaks)}")
