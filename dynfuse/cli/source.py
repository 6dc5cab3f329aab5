"""`dynfuse source`."""

from collections.abc import Sequence
from pathlib import Path

import click

from dynfuse.api import generate
from dynfuse.cli import options
from dynfuse.cli.display import print_json, progress
from dynfuse.ir.errors import require
from dynfuse.text import printable


@click.command()
@options.model
@click.option("--kernel", "-k", metavar="NUMBER|NAME", help="Only this kernel, or the one that holds this tensor.")
@click.option("--output", "-o", type=options.PATH, help="Write every kernel and its packed weights into this folder.")
@options.target
@options.fuse
@options.precision
@options.tuning
@options.as_json
def source(
    model: Path,
    shapes: options.NamedShapes,
    tensors: Sequence[str],
    kernel: str | None,
    output: Path | None,
    target: str,
    fuse: bool,
    precision: str | None,
    tuning: Path | bool,
    as_json: bool,
) -> None:
    """Print the C or OpenCL that is generated for MODEL. It needs no compiler and no device."""
    require(kernel is None or output is None, "--output writes every kernel; to save one, redirect --kernel's output")
    with progress(f"Generating kernels for {model.name}"):
        program = generate(
            options.loaded_static(model, shapes, tensors), target, fuse=fuse, precision=precision, tuning=tuning
        )
    chosen = list(enumerate(program.kernels))
    if kernel is not None:
        by_number = [(number, x) for number, x in chosen if kernel == str(number)]
        chosen = by_number or [(number, x) for number, x in chosen if kernel in (x.name, *x.components)]
        require(chosen, f"no kernel is or holds {kernel!r}; they are numbered from 0 to {len(program.kernels) - 1}")
    if output:
        program.write(output)
    if as_json:
        kernels = [{"number": n, "name": x.name, "components": x.components, "source": x.source} for n, x in chosen]
        print_json({"target": program.machine.name, "kernels": kernels, "written": output})
    elif output:
        click.echo(f"wrote {len(chosen)} kernels to {printable(output)}")
    else:
        click.echo("\n\n".join(x.source.rstrip() for _, x in chosen))
