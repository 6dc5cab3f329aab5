"""`Model`: a compiled graph."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from dynfuse import arrays
from dynfuse.backends import host
from dynfuse.backends.base import WorkGroupTooLarge
from dynfuse.ir.dag import Tensor, check_shapes
from dynfuse.ir.errors import Error, require
from dynfuse.ir.machine import Gpu, Machine
from dynfuse.ir.program import Kernel, Port, Program
from dynfuse.ir.types import Array, Shape
from dynfuse.recipe import Recipe
from dynfuse.runner import Runner

if TYPE_CHECKING:
    import pyopencl

    from dynfuse.explain import Explanation

MAX_THREADS = 1024
REMEMBERED_SHAPES = 16


class Model:
    """Call it with arrays. Any number of threads may do so at once.

    `df.compile` makes one. `Model(program)` builds a `Program` just as it is, such as one from `df.generate`.
    """

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    def __init__(self, source: Recipe | Program, threads: int | None = None) -> None:
        require(
            threads is None or (isinstance(threads, int | np.integer) and 1 <= threads <= MAX_THREADS),
            f"threads must be from 1 to {MAX_THREADS}, or None for every usable core, not {threads!r}",
        )
        self.threads = host.usable_cores() if threads is None else int(threads)
        self._asked_threads = threads
        if isinstance(source, Program):
            self._source: Recipe | Program = source
            self._machine = source.machine
            self._static: Runner | None = Runner(source, self.threads)
        else:
            self._machine = source.present_machine()
            self._static = _built(source, self._machine, self.threads, None)
            self._source = source = source.detached()
        self._latest = self._static
        if self._static:
            self.inputs, self.outputs = self._static.program.inputs, self._static.outputs
        elif isinstance(source, Recipe):
            self.inputs, self.outputs = _ports(source.graph.inputs), _ports(source.graph.outputs)
            self._for_shapes = lru_cache(REMEMBERED_SHAPES)(partial(_built, source, self._machine, self.threads))

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        """One array, or a tuple if there are several outputs. `out` is arrays to write them into, in the same form."""
        runner = self._static
        if runner is None or len(inputs) != len(self.inputs):
            runner = self._runner(inputs)
        results = runner(inputs, out)
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, inputs: Mapping[str, Any], *, out: Any = None) -> dict[str, Any]:
        """Inputs, outputs and `out` by name."""
        if not isinstance(inputs, Mapping):
            raise Error(f"run takes a dict with the keys {[x.name for x in self.inputs]}; or call model(array)")
        ordered = arrays.in_order(inputs, "input", self.inputs)
        return dict(zip((port.name for port in self.outputs), self._runner(ordered)(ordered, out), strict=True))

    def time_kernels(self, *inputs: Any, repeats: int = 100) -> list[float]:
        """Each kernel's median time in seconds, measured inside whole inferences."""
        return [float(x) for x in np.median(self.kernel_seconds(*inputs, repeats=repeats), axis=0)]

    def kernel_seconds(self, *inputs: Any, repeats: int = 100) -> Array:
        """Every time that `time_kernels` takes the median of, as (repeats, kernels)."""
        require(isinstance(repeats, int) and repeats > 0, f"repeats must be a whole number from 1 up, not {repeats!r}")
        return self._runner(inputs).time_kernels(inputs, repeats)

    def run_kernel(self, kernel: Kernel | int, *tensors: Array, window: Sequence[int] | None = None) -> None:
        """Run one CPU kernel alone, in place on an array for each of its `arguments`.

        `window` is (first row, end row, first block, end block): any part of the kernel's own, which is the default.
        """
        runner = self._current()
        kernels = runner.program.kernels
        index = kernels.index(kernel) if isinstance(kernel, Kernel) and kernel in kernels else kernel
        if not (isinstance(index, int) and -len(kernels) <= index < len(kernels)):
            raise Error(f"expected one of this model's {len(kernels)} kernels, or its number")
        runner.run_kernel(index % len(kernels), tensors, window)

    def explain(self) -> "Explanation":
        """Each kernel's components, tiles and instructions, and why its fusion stops. Print it, or `.write` a page."""
        from dynfuse.explain import Explanation

        return self._source.explained(self.program) if isinstance(self._source, Recipe) else Explanation(self.program)

    def export(self, folder: str | os.PathLike[str], *, prefix: str = "model", embed_weights: bool = True) -> None:
        """Write these kernels as a C project that needs no Python. Every symbol starts with `prefix`."""
        from dynfuse.export import export

        fallback = self._source.fallback(self.program) if isinstance(self._source, Recipe) else None
        export(self.program, folder, prefix=prefix, embed_weights=embed_weights, fallback=fallback)

    @property
    def program(self) -> Program:
        """For a dynamic model, that of the latest call."""
        return self._current().program

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return self.program.kernels

    @property
    def queue(self) -> "pyopencl.CommandQueue":
        """pyopencl arrays on this queue go in and come out with no copy to the host."""
        require(isinstance(self._machine, Gpu), f"only OpenCL targets have a queue, and this is {self._machine.name!r}")
        from dynfuse.backends.opencl_device import chosen_device

        return chosen_device().queue

    def __reduce__(self) -> tuple[type["Model"], tuple[Recipe | Program, int | None]]:
        """Only the request travels, so that the model is built again for the processor that it arrives on."""
        return Model, (self._source, self._asked_threads)

    def __repr__(self) -> str:
        ins, outs = (", ".join(f"{x.name}: {x.dtype}{list(x.shape)}" for x in xs) for xs in (self.inputs, self.outputs))
        return f"<Model ({ins}) -> ({outs}) on {self._machine.name}>"

    def _current(self) -> Runner:
        if self._latest is None and isinstance(self._source, Recipe) and (shapes := self._source.default_shapes):
            self._latest = self._for_shapes(tuple(shapes.items()))
        if self._latest is None:
            raise Error("this model has dynamic dimensions, so it has no kernels until it is called; or give shapes=")
        return self._latest

    def _runner(self, inputs: Sequence[Any]) -> Runner:
        if len(inputs) != len(self.inputs):
            raise Error(f"the model takes an array for each of {[x.name for x in self.inputs]}, but got {len(inputs)}")
        if self._static:
            return self._static
        shapes = {}
        for value, port in zip(inputs, self.inputs, strict=True):
            array = arrays.viewed(value, "input", port)
            arrays.require_dtype(array, "input", port)
            shapes[port.name] = array.shape
        check_shapes({port.name: port.shape for port in self.inputs}, shapes)
        self._latest = runner = self._for_shapes(tuple(shapes.items()))
        assert runner
        return runner


def _built(recipe: Recipe, machine: Machine, threads: int, shapes: Sequence[tuple[str, Shape]] | None) -> Runner | None:
    while program := recipe.program(machine, None if shapes is None else dict(shapes)):
        try:
            return Runner(program, threads)
        except WorkGroupTooLarge as problem:
            if not isinstance(machine, Gpu) or problem.limit >= machine.max_work_group:
                raise
            machine = replace(machine, max_work_group=problem.limit)
    return None


def _ports(tensors: Mapping[str, Tensor]) -> tuple[Port, ...]:
    return tuple(Port(name, x.shape, x.dtype, x.quant) for name, x in tensors.items())
