"""The arguments and options that commands share, and the graph that they describe."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from dynfuse.ir.errors import require
from dynfuse.ir.options import PRECISIONS
from dynfuse.ir.types import Shape
from dynfuse.load import LoadedGraph, load

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
NamedShapes = Sequence[tuple[str | None, Shape]]
PATH = click.Path(path_type=Path, readable=False)  # whatever opens it says what is wrong


def together(*decorators: Decorator) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _named_shape(text: str) -> tuple[str | None, Shape]:
    name, _, sizes = text.rpartition("=")
    if not re.fullmatch(r"\d+(\s*[x,]\s*\d+)*", sizes := sizes.strip("()[] ")):
        raise ValueError(f"{text!r} must look like 1x3x224x224 or image=1x3x224x224")
    return name or None, tuple(map(int, re.findall(r"\d+", sizes)))


# A command takes `model`, `shapes` and `tensors`, and hands them to `loaded` or `loaded_static`.
model = together(
    click.argument("model", type=PATH),
    click.option(
        "--shape",
        "shapes",
        type=_named_shape,
        multiple=True,
        metavar="[NAME=]1x3x224x224",
        help="An input's shape. Repeat it for several inputs.",
    ),
    click.option(
        "--tensor",
        "tensors",
        multiple=True,
        metavar="NAME",
        help="Compute this tensor in place of the model's outputs.",
    ),
)
target = click.option(
    "--target", "-t", default="cpu", show_default=True, help="Such as avx2, neon:cortex-a76 or opencl: see `devices`."
)
threads = click.option("--threads", type=click.IntRange(1), help="CPU threads.  [default: every usable core]")
fuse = click.option("--fuse/--no-fuse", default=True, help="--no-fuse gives one kernel for each component.")
precision = click.option(
    "--precision",
    type=click.Choice([name for name in PRECISIONS if name]),
    help="Keep float tensors in 16 bits. f16_relaxed also lets sums be halves.",
)


def _tuning_choice(context: click.Context, option: click.Parameter, value: Path | bool | None) -> None:
    context.params["tuning"] = value if isinstance(value, Path) else not value and context.params.get("tuning", True)


_SHARED: dict[str, Any] = {"callback": _tuning_choice, "expose_value": False}
# A command takes `tuning`, which is a path, True or False.
tuning = together(
    click.option("--tuning", "file", type=PATH, help="Use this file from `tune`.  [default: look for one]", **_SHARED),
    click.option("--no-tuning", is_flag=True, help="Use no tuning file.", **_SHARED),
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")


def seconds(default: float, meaning: str) -> Decorator:
    def checked(text: str) -> float:
        if not 0 < float(text) < math.inf:
            raise ValueError(f"{text} must be a number above 0")
        return float(text)

    return click.option("--seconds", type=checked, metavar="N", default=default, show_default=True, help=meaning)


def require_apart(output: Path | None, *inputs: Path) -> None:
    is_taken = output and output.resolve() in [path.resolve() for path in inputs]
    require(not is_taken, f"writing {output} would overwrite an input; name another file")


def loaded(model: Path, shapes: NamedShapes, tensors: Sequence[str]) -> LoadedGraph:
    named = {name: shape for name, shape in shapes if name is not None}
    if unnamed := [shape for name, shape in shapes if name is None]:
        inputs = list(load(model, outputs=tensors or None).inputs)
        require(len(inputs) == len(shapes) == 1, f"give each --shape as NAME=SHAPE; the inputs are {inputs}")
        named = {inputs[0]: unnamed[0]}
    return load(model, shapes=named, outputs=tensors or None)


def loaded_static(model: Path, shapes: NamedShapes, tensors: Sequence[str]) -> LoadedGraph:
    """An open batch becomes 1, and any other open dimension is an error."""
    graph = loaded(model, shapes, tensors)
    if graph.is_static:
        return graph
    for name, x in graph.inputs.items():
        is_closed = all(isinstance(size, int) for size in x.shape[1:])
        require(is_closed, f"input {name!r} has the open shape {x.shape}; give its sizes, as in --shape NAME=1x3x64x64")
    fixed = {name: [1 if isinstance(size, str) else size for size in x.shape] for name, x in graph.inputs.items()}
    return load(model, shapes=fixed, outputs=tensors or None)
