"""`dynfuse run`."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from dynfuse import photos
from dynfuse.api import compile
from dynfuse.cli import inputs, options
from dynfuse.cli.display import print_json, progress
from dynfuse.ir.errors import Error, require
from dynfuse.ir.program import Port
from dynfuse.ir.types import Array
from dynfuse.text import printable

FORMATS = (".npy", ".npz", ".png")
Report = dict[str, Any]


@click.command()
@options.model
@click.argument("files", nargs=-1, required=True, type=options.PATH)
@click.option("--labels", type=options.PATH, help="A text file with one class name a line.")
@click.option("--top", type=click.IntRange(1), default=5, show_default=True, help="How many classes to print.")
@click.option(
    "--output",
    "-o",
    type=options.PATH,
    help="Write a .npy, a .npz, a .png mask, or a folder of .npz files. {} stands for each input's name.",
)
@inputs.photo_options
@options.target
@options.threads
@options.fuse
@options.precision
@options.tuning
@options.as_json
def run(
    model: Path,
    files: Sequence[Path],
    shapes: options.NamedShapes,
    tensors: Sequence[str],
    labels: Path | None,
    top: int,
    output: Path | None,
    target: str,
    threads: int | None,
    fuse: bool,
    precision: str | None,
    tuning: Path | bool,
    as_json: bool,
    **photo_options: Any,
) -> None:
    """Run MODEL on photos, .npy or .npz FILES, and print the top classes or write the results."""
    names = photos.read_labels(labels) if labels else None
    for path in files:
        require(path.exists(), f"{path}: there is no such file")
    with progress(f"Compiling {model.name}"):
        graph = options.loaded(model, shapes, tensors)
        compiled = compile(graph, target=target, threads=threads, fuse=fuse, precision=precision, tuning=tuning)
    reader = inputs.Reader(compiled.inputs, **photo_options)
    runs = reader.runs(files)
    reports = []
    for paths, destination in zip(runs, _destinations(output, runs), strict=True):
        arrays = reader.read(paths)
        with progress(f"Running on {paths[0].name}"):
            try:
                results = compiled.run(arrays)
            except Error as problem:
                raise Error(f"{paths[0]}: {problem}") from None
        outputs = [_described(port, results[port.name], top, names, len(results) == 1) for port in compiled.outputs]
        if destination:
            _write(destination, results, compiled.inputs, compiled.outputs)
        reports.append({"files": list(paths), "outputs": outputs, "written": destination})
        if not as_json:
            _print(reports[-1])
    if as_json:
        print_json(reports)


def _destinations(output: Path | None, runs: Sequence[Sequence[Path]]) -> Sequence[Path | None]:
    if output is None:
        return [None] * len(runs)
    if output.is_dir() or not output.suffix:
        output /= "{}.npz"
    require(output.suffix.lower() in FORMATS, f"--output {output} must be a folder, or end in {', '.join(FORMATS)}")
    paths = [Path(str(output).replace("{}", files[0].stem)) for files in runs]
    require(
        len(set(paths)) == len(paths),
        "several results would go to one file; give the inputs different names, and --output a folder or a {}",
    )
    taken = {path.resolve() for path in paths} & {path.resolve() for files in runs for path in files}
    require(not taken, f"--output would overwrite the input {next(iter(taken), '')}")
    return paths


def _real(port: Port, array: Array) -> Array:
    if not (quant := port.quant):
        return array
    return np.asarray((array - quant.spread(quant.zero_points, array.ndim)) * quant.spread(quant.scales, array.ndim))


def _is_mask(port: Port, array: Array) -> bool:
    return array.dtype.kind in "iu" and not port.quant and array.ndim > 2 and array.squeeze().ndim == 2


def _described(port: Port, array: Array, top: int, names: Sequence[str] | None, is_alone: bool) -> Report:
    """Scores are ranked for each item of a batch, and a mask's classes by their share of its pixels."""
    report: Report = {"name": port.name, "dtype": array.dtype.name, "shape": array.shape}
    if not array.size:
        return report
    real = _real(port, array)
    report |= {"min": real.min().item(), "max": real.max().item()}
    rows = real.reshape(len(real) if real.ndim > 1 else 1, -1)
    has_scores = bool(port.quant) or array.dtype.kind == "f"
    if has_scores and rows.shape[1] > 1 and rows.shape[1] in array.shape and len(rows) <= 64:
        try:
            names = names and photos.labels_for(names, rows.shape[1])
        except Error:
            if is_alone:
                raise
            names = None  # they may be for another output
        report["top"] = [_ranked(np.arange(len(row)), row, top, names, "score") for row in rows]
    elif _is_mask(port, array):
        classes, counts = np.unique(array, return_counts=True)
        report["top"] = [_ranked(classes, counts / array.size, top, names, "share")]
    return report


def _ranked(classes: Array, values: Array, top: int, names: Sequence[str] | None, measure: str) -> list[Report]:
    best = np.argsort(-values, kind="stable")[:top]
    return [
        {"class": number, "label": names[number] if names and 0 <= number < len(names) else None, measure: value}
        for number, value in zip(classes[best].tolist(), values[best].tolist(), strict=True)
    ]


def _print(report: Report) -> None:
    click.echo(", ".join(map(printable, report["files"])))
    for output in report["outputs"]:
        if "top" not in output or len(report["outputs"]) > 1:
            span = f", from {output['min']:.6g} to {output['max']:.6g}" if "min" in output else ""
            click.echo(f"  {printable(output['name'])}: {output['dtype']}{list(output['shape'])}{span}")
        for item, ranking in enumerate(output.get("top", [])):
            if len(output["top"]) > 1:
                click.echo(f"  item {item}")
            for entry in ranking:
                value = f"{entry['score']:9.4f}" if "score" in entry else f"{entry['share']:9.1%}"
                click.echo(f"{value}  {entry['class']:4}  {printable(entry['label'] or '')}".rstrip())
    if report["written"]:
        click.echo(f"  wrote {printable(report['written'])}")


def _write(path: Path, results: Mapping[str, Array], ins: Sequence[Port], outs: Sequence[Port]) -> None:
    suffix, first = path.suffix.lower(), results[outs[0].name]
    require(
        suffix == ".npz" or len(results) == 1,
        f"a {suffix} file holds one output; write a .npz, or choose one of {list(results)} with --tensor",
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    if suffix == ".png":
        photos.write_mask(path, _mask(outs[0], first, ins[0]))
    elif suffix == ".npy":
        with path.open("wb") as file:
            np.save(file, first)
    else:
        with zipfile.ZipFile(path, "w") as archive:  # np.savez would take an output named "file" for its own argument
            for name, array in results.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def _mask(port: Port, array: Array, image: Port) -> Array:
    """Classes as they are, the best of each pixel's scores, or where a single score says yes."""
    if _is_mask(port, array):
        return array.squeeze()
    require(array.ndim in (3, 4) and len(array) == 1, f"output {port.name!r} of shape {array.shape} is not a mask")
    scores = _real(port, array)[0]
    if scores.ndim == 3:
        scores = np.moveaxis(scores, 0, -1) if photos.image_axes(image).endswith("chw") else scores
        if scores.shape[-1] > 1:
            return np.asarray(scores.argmax(-1))
    return np.asarray(scores.reshape(scores.shape[:2]) > (0 if scores.min() < 0 else 0.5))
