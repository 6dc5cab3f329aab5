"""A model's inputs, from photos, .npy and .npz files, or made up."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tokenize import TokenError
from typing import Any

import click
import numpy as np

from dynfuse import photos
from dynfuse.cli import options
from dynfuse.cli.options import together
from dynfuse.ir.dag import check_shapes
from dynfuse.ir.errors import Error, require
from dynfuse.ir.graph import Graph
from dynfuse.ir.program import Port
from dynfuse.ir.types import QUANTIZED, Array, integer_range, is_float
from dynfuse.load import LoadedGraph


def _numbers(text: str) -> tuple[float, ...]:
    return tuple(map(float, text.split(",")))


# A command takes these as `**photo_options`, and hands them to `Reader`.
photo_options = together(
    click.option(
        "--normalize",
        type=click.Choice(list(photos.NORMALISATIONS)),
        help="Scale pixels by ImageNet's mean and deviation, to -1..1, to 0..1, or not at all.  "
        "[default: imagenet for NCHW floats, signed for other floats, the type's whole range for 8 bits]",
    ),
    click.option("--mean", type=_numbers, metavar="R,G,B", help="Subtract this from pixels in 0..1."),
    click.option("--std", type=_numbers, metavar="R,G,B", help="Then divide by this."),
    click.option("--crop", is_flag=True, help="Cut the photo to the model's proportions instead of stretching it."),
    click.option("--bgr", is_flag=True, help="Put the blue channel first."),
)
# A command takes `files` and `**photo_options`, and hands them to `loaded_with_inputs`.
one_inference = together(click.argument("files", nargs=-1, type=options.PATH), photo_options)


@dataclass(frozen=True)
class Reader:
    ports: Sequence[Port]
    normalize: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    crop: bool = False
    bgr: bool = False

    def runs(self, paths: Sequence[Path]) -> list[Sequence[Path]]:
        """The files of each inference: one .npz, or one file for each input."""
        if all(path.suffix.lower() == ".npz" for path in paths) or len(self.ports) == 1:
            return [[path] for path in paths]
        names = [port.name for port in self.ports]
        require(len(paths) == len(names), f"the model takes {names}: give a file for each in that order, or a .npz")
        return [paths]

    def read(self, paths: Sequence[Path]) -> dict[str, Array]:
        if paths[0].suffix.lower() != ".npz" or len(paths) > 1:
            return {port.name: self._one(path, port) for path, port in zip(paths, self.ports, strict=True)}
        arrays, names = read_arrays(paths[0]), [port.name for port in self.ports]
        if len(arrays) == len(names) == 1:
            return {names[0]: next(iter(arrays.values()))}
        require(arrays.keys() >= set(names), f"{paths[0]}: it holds {list(arrays)}, but the model takes {names}")
        return {name: arrays[name] for name in names}

    def _one(self, path: Path, port: Port) -> Array:
        if path.suffix.lower() in (".npy", ".npz"):
            arrays = list(read_arrays(path).values())
            require(len(arrays) == 1, f"{path}: it must hold one array, for input {port.name!r}")
            return arrays[0]
        return photos.photo_as_input(path, port, self._normalisation(), crop=self.crop, bgr=self.bgr)

    def _normalisation(self) -> photos.Normalisation | None:
        if not (self.normalize or self.mean or self.std):
            return None
        named = photos.NORMALISATIONS[self.normalize or "unit"]
        return replace(named, mean=self.mean or named.mean, deviation=self.std or named.deviation)


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        stored = np.load(path, allow_pickle=False)
        if isinstance(stored, np.ndarray):
            return {path.stem: stored}
        with stored:
            return {name: np.asarray(array) for name, array in stored.items()}
    except OSError as problem:
        raise Error(f"{path}: cannot read it: {problem.strerror}") from None
    except (ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error):
        raise Error(f"{path}: it is incomplete, or is not a .npy or .npz file of numbers") from None


def loaded_with_inputs(
    model: Path,
    shapes: options.NamedShapes,
    tensors: Sequence[str],
    files: Sequence[Path],
    photo_options: Mapping[str, Any],
) -> tuple[LoadedGraph, dict[str, Array]]:
    """A static graph and the arrays of one inference, which are random if there are no files."""
    if not files:
        graph = options.loaded_static(model, shapes, tensors)
        return graph, random_inputs(input_ports(graph))
    reader = Reader(input_ports(options.loaded(model, shapes, tensors)), **photo_options)
    runs = reader.runs(files)
    require(len(runs) == 1, f"give the files of one inference, not of {len(runs)}")
    arrays = reader.read(runs[0])
    check_shapes({port.name: port.shape for port in reader.ports}, {name: x.shape for name, x in arrays.items()})
    return options.loaded(model, [(name, x.shape) for name, x in arrays.items()], tensors), arrays


def input_ports(graph: Graph) -> list[Port]:
    return [Port(name, x.shape, x.dtype, x.quant) for name, x in graph.inputs.items()]


def random_inputs(ports: Sequence[Port], seed: int = 0) -> dict[str, Array]:
    """For static ports. Wide integers are often indices, so they are only 0 or 1."""
    generator = np.random.default_rng(seed)

    def values(port: Port) -> Array:
        if is_float(port.dtype):
            return generator.uniform(-1, 1, port.type.shape)
        low, high = integer_range(port.dtype) if port.dtype in QUANTIZED else (0, 1)
        return generator.integers(low, high + 1, port.type.shape)

    return {port.name: np.asarray(values(port), port.dtype) for port in ports}
