"""`dynfuse check`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from dynfuse import check as checking
from dynfuse.cli import inputs, options
from dynfuse.cli.display import print_json, progress
from dynfuse.ir.errors import require
from dynfuse.text import printable


@click.command()
@options.model
@click.argument("files", nargs=-1, type=options.PATH)
@click.option(
    "--against",
    default="reference",
    show_default=True,
    metavar="|".join([*checking.ORACLES, "FILE.npz"]),
    help="The oracle. A .npz holds arrays by tensor name, and may hold the inputs too.",
)
@click.option("--tolerance", type=click.FloatRange(0), help="For floats, as a share of a tensor's largest value.")
@click.option("--steps", type=click.IntRange(0), help="How far apart 8-bit values may be.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Of the random inputs.")
@inputs.photo_options
@options.target
@options.threads
@options.precision
@options.as_json
def check(
    model: Path,
    files: Sequence[Path],
    shapes: options.NamedShapes,
    tensors: Sequence[str],
    against: str,
    tolerance: float | None,
    steps: int | None,
    seed: int,
    target: str,
    threads: int | None,
    precision: str | None,
    as_json: bool,
    **photo_options: Any,
) -> None:
    """Compare every tensor of MODEL with an oracle, on FILES or on random inputs. A difference exits with 1."""
    is_saved = against.lower().endswith(".npz")
    require(is_saved or against in checking.ORACLES, f"--against takes {', '.join(checking.ORACLES)} or a .npz file")
    with progress(f"Loading {model.name}") as next_step:
        ports = inputs.input_ports(options.loaded(model, shapes, tensors))
        saved = inputs.read_arrays(Path(against)) if is_saved else {}
        if files:
            reader = inputs.Reader(ports, **photo_options)
            feeds = [reader.read(paths) for paths in reader.runs(files)]
        elif is_saved:
            missing = [port.name for port in ports if port.name not in saved]
            require(not missing, f"{against} lacks the inputs {missing}; add them, or give their files after the model")
            feeds = [{port.name: saved[port.name] for port in ports}]
        else:
            feeds = [inputs.random_inputs(inputs.input_ports(options.loaded_static(model, shapes, tensors)), seed)]
        for arrays in feeds:
            verdict = checking.check(
                model,
                arrays,
                saved if is_saved else against,
                outputs=tensors or None,
                target=target,
                threads=threads,
                precision=precision,
                tolerance=tolerance,
                steps=steps,
                progress=next_step,
            )
            if verdict.difference:
                break
    found = verdict.difference
    if as_json:
        print_json({"against": against, "target": target, "ok": not found, **asdict(verdict)})
    elif not found:
        click.echo(f"all {verdict.compared} tensors match {printable(against)} on {target}, fused and unfused")
    else:
        click.echo(f"the first difference from {printable(against)} is in {found.tensor!r} ({found.kind})")
        click.echo(
            f"  at index {list(found.index)}, {target} gives {found.actual:.9g} in place of {found.expected:.9g}"
        )
        click.echo(f"  {found.count} of its {found.size} values differ")
        click.echo(f"  {'only fusion triggers it' if found.only_fused else 'it happens without fusion too'}")
    if found:
        raise click.exceptions.Exit(1)
