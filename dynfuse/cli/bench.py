"""`dynfuse bench`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from dynfuse import bench as benchmarking
from dynfuse.cli import inputs, options
from dynfuse.cli.display import print_json, print_table, progress
from dynfuse.ir.errors import require
from dynfuse.peers import PEERS
from dynfuse.text import counted, duration, printable


@click.command()
@options.model
@inputs.one_inference
@click.option("--peer", "peers", type=click.Choice(list(PEERS)), multiple=True, help="Only this runtime. Repeat it.")
@options.seconds(3, "How long to time for.")
@options.target
@options.threads
@options.fuse
@options.precision
@options.tuning
@options.as_json
def bench(
    model: Path,
    files: Sequence[Path],
    shapes: options.NamedShapes,
    tensors: Sequence[str],
    peers: Sequence[str],
    seconds: float,
    target: str,
    threads: int | None,
    fuse: bool,
    precision: str | None,
    tuning: Path | bool,
    as_json: bool,
    **photo_options: Any,
) -> None:
    """Time MODEL beside ONNX Runtime, OpenVINO and LiteRT, on FILES or on random inputs."""
    require(not tensors, "other runtimes run the whole file; `dynfuse profile --tensor` times a part of it")
    with progress(f"Loading {model.name}") as next_step:
        result = benchmarking.bench(
            model,
            inputs.loaded_with_inputs(model, shapes, tensors, files, photo_options)[1],
            target=target,
            threads=threads,
            fuse=fuse,
            precision=precision,
            tuning=tuning,
            peers=dict.fromkeys(peers or PEERS),
            seconds=seconds,
            progress=next_step,
        )
    if as_json:
        print_json({"model": model, "target": target, "precision": precision, **asdict(result)})
        return
    ours = result.dynfuse.seconds
    rows = [
        (x.runtime, duration(x.seconds), f"±{x.spread:.1%}", f"{x.seconds / ours:.2f}x", f"{x.distance:.2g}")
        for x in (result.dynfuse, *result.peers)
        if x.seconds and ours
    ]
    print_table(("Runtime", ">Time", ">Spread", ">Over dynfuse's", ">Output's distance"), rows)
    for x in result.peers:
        if x.problem:
            click.echo(f"{x.runtime} was not timed: {printable(x.problem)}")
    if result.speedup:
        on = counted(result.threads, "thread")
        click.echo(f"dynfuse runs at {result.speedup:.2f}x the speed of the fastest, {result.fastest_peer}, on {on}")
