"""`dynfuse explain`."""

from collections.abc import Sequence
from pathlib import Path

import click

from dynfuse.cli import options
from dynfuse.cli.display import print_json, progress
from dynfuse.ir.options import Options
from dynfuse.recipe import Recipe
from dynfuse.text import printable
from dynfuse.tuning import Tunings


@click.command()
@options.model
@click.option(
    "--output", "-o", "outputs", type=options.PATH, multiple=True, help="Write a .html page or a .svg picture instead."
)
@options.target
@options.fuse
@options.precision
@options.tuning
@options.as_json
def explain(
    model: Path,
    shapes: options.NamedShapes,
    tensors: Sequence[str],
    outputs: Sequence[Path],
    target: str,
    fuse: bool,
    precision: str | None,
    tuning: Path | bool,
    as_json: bool,
) -> None:
    """Show MODEL's kernels, and why each fusion stops where it does. It needs no compiler and no device."""
    with progress(f"Generating kernels for {model.name}"):
        graph = options.loaded_static(model, shapes, tensors)
        recipe = Recipe(graph, target, Options(fuse=fuse, precision=precision), Tunings.of(tuning))
        program = recipe.program(recipe.machine())
        assert program
        explanation = recipe.explained(program)
    for path in outputs:
        options.require_apart(path, model)
        explanation.write(path)
    if as_json:
        print_json(explanation.as_dict())
    else:
        click.echo("\n".join(f"wrote {printable(path)}" for path in outputs) or explanation)
