"""`compile` and `generate`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from dynfuse.ir.errors import Error
from dynfuse.ir.graph import Graph
from dynfuse.ir.options import Options
from dynfuse.ir.program import Program
from dynfuse.model import Model
from dynfuse.recipe import Recipe
from dynfuse.tuning import Tunings


def compile(
    graph: Graph,
    *,
    target: str = "cpu",
    threads: int | None = None,
    fuse: bool = True,
    precision: str | None = None,
    settings: Mapping[str, Any] | None = None,
    cut_after: Sequence[str] = (),
    tuning: str | os.PathLike[str] | bool = True,
) -> Model:
    """Generate a graph's kernels and build them. A graph with dynamic dimensions is built when each shape first comes.

    `threads` is every core that the process may use, unless given. `precision` is None, "f16", "f16_relaxed" or "bf16".
    `fuse=False` gives one kernel for each component. `settings` and `cut_after` steer components by name.
    `tuning` is a file from `dynfuse tune`, True to look for one, or False to use none.
    """
    return Model(Recipe(graph, target, _options(fuse, precision, settings, cut_after), Tunings.of(tuning)), threads)


def generate(
    graph: Graph,
    target: str = "cpu",
    *,
    fuse: bool = True,
    precision: str | None = None,
    settings: Mapping[str, Any] | None = None,
    cut_after: Sequence[str] = (),
    tuning: str | os.PathLike[str] | bool = True,
) -> Program:
    """The program that `compile` would build, with no need of a compiler or a device."""
    recipe = Recipe(graph, target, _options(fuse, precision, settings, cut_after), Tunings.of(tuning))
    program = recipe.program(recipe.machine(), recipe.default_shapes)
    if program is None:
        dynamic = {name: x.shape for name, x in graph.inputs.items() if not x.type.is_static}
        raise Error(f"these inputs have dynamic dimensions: {dynamic}; fix them with shapes= or graph.specialised()")
    return program


def _options(fuse: bool, precision: str | None, settings: Any, cut_after: Any) -> Options:
    return Options(fuse=fuse, precision=precision, settings={} if settings is None else settings, cut_after=cut_after)
