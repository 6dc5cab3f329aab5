"""`dynfuse export`."""

from collections.abc import Sequence
from pathlib import Path

import click

from dynfuse import export as exporting
from dynfuse.api import generate
from dynfuse.cli import options
from dynfuse.cli.display import print_json, progress
from dynfuse.codegen.targets import fallback
from dynfuse.text import printable


@click.command()
@options.model
@click.option("--output", "-o", "folder", type=options.PATH, required=True, metavar="DIR", help="The project's folder.")
@click.option("--prefix", default="model", show_default=True, help="Starts every symbol, and names the header.")
@click.option(
    "--embed-weights/--no-embed-weights", default=True, help="Whether the build puts weights.bin in the library."
)
@options.target
@options.fuse
@options.precision
@options.tuning
@options.as_json
def export(
    model: Path,
    shapes: options.NamedShapes,
    tensors: Sequence[str],
    folder: Path,
    prefix: str,
    embed_weights: bool,
    target: str,
    fuse: bool,
    precision: str | None,
    tuning: Path | bool,
    as_json: bool,
) -> None:
    """Write MODEL as a C project that needs no Python."""
    exporting.require_prefix(prefix)
    with progress(f"Generating kernels for {model.name}"):
        graph = options.loaded_static(model, shapes, tensors)
        program, plainer = generate(graph, target, fuse=fuse, precision=precision, tuning=tuning), None
        if machine := fallback(program.machine):
            plainer = generate(graph, machine.name, fuse=fuse, precision=precision, tuning=False)
    exporting.export(program, folder, prefix=prefix, embed_weights=embed_weights, fallback=plainer)
    header, kernels, weights = folder / f"{prefix}.h", len(program.kernels), (folder / "weights.bin").stat().st_size
    if as_json:
        needs = sorted((plainer or program).required_features)
        print_json({"header": header, "target": target, "needs": needs, "kernels": kernels, "weights_bytes": weights})
    else:
        click.echo(f"wrote {kernels} kernels and {weights:,} bytes of weights to {printable(folder)}")
        click.echo(f"build them there with `make`, and see {printable(header)}")
