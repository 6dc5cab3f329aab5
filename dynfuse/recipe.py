"""From a graph, a target and options to a `Program`, through the cache."""

import copy
import functools
import os
import pickle
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self, cast

import numpy as np

import dynfuse.ir
from dynfuse.backends import cache, host
from dynfuse.ir.errors import Error, require
from dynfuse.ir.graph import Graph
from dynfuse.ir.machine import Gpu, Machine
from dynfuse.ir.options import Options
from dynfuse.ir.program import Program
from dynfuse.ir.types import Shape
from dynfuse.tuning import Result, Subject, Tunings

if TYPE_CHECKING:
    from dynfuse.explain import Explanation
    from dynfuse.load import LoadedGraph

_SIZE_BYTES = 8


@dataclass(frozen=True)
class Recipe:
    """What the user asked for. It says nothing of this computer, so it can be sent to another."""

    graph: Graph
    target: str
    options: Options
    tunings: Tunings = field(default_factory=Tunings)

    def __post_init__(self) -> None:
        if not isinstance(self.graph, Graph):
            raise Error(f"expected a Graph, not {type(self.graph).__name__}; df.load(path) makes one from a file")
        require(isinstance(self.target, str), f"target must be a name such as 'cpu' or 'opencl', not {self.target!r}")

    @property
    def fingerprint(self) -> object:
        """Identifies a graph that is just as it was loaded, without building it. Others have None."""
        return getattr(self.graph, "fingerprint", None)

    @property
    def default_shapes(self) -> Mapping[str, Shape] | None:
        """The shapes that a dynamic graph's file suggests, for when its kernels are wanted before any call."""
        return getattr(self.graph, "default_shapes", None)

    def detached(self) -> Self:
        """Unaffected by what is added to the graph later."""
        return replace(self, graph=copy.copy(self.graph))

    def machine(self) -> Machine:
        """Needs no device."""
        from dynfuse.codegen.targets import named

        return host.cpu() if self.target == "cpu" else named(self.target)

    def present_machine(self) -> Machine:
        """Fitted to the OpenCL device, if the target is one, and without AMX if Linux refuses it."""
        from dynfuse.codegen.targets import fallback

        machine = self.machine()
        if (plainer := fallback(machine)) and host.is_refused(machine.features):
            warnings.warn(f"Linux does not let this process use AMX, so the target is {plainer.name!r}", stacklevel=1)
            return plainer
        if not isinstance(machine, Gpu):
            return machine
        from dynfuse.backends.opencl_device import chosen_device

        device = chosen_device()
        return device.machine if self.target == "opencl" else device.limited(machine)

    def program(self, machine: Machine, shapes: Mapping[str, Shape] | None = None) -> Program | None:
        """None if the graph is dynamic and there are no `shapes`."""
        tuned = self.tuned(machine, shapes)
        if tuned is None:
            if self.tunings.given and (shapes or self.graph.is_static):
                wanted = "this model file with these shapes, outputs and precision, fused, on this kind of device"
                warnings.warn(f"{self.tunings.given[0].file} has no result for {wanted}", stacklevel=1)
            return self._generated(machine, shapes, self.options)
        try:
            return self._generated(machine, shapes, tuned.steering.under(self.options))
        except Error as problem:  # another release may have tuned it, and a model must not stop working for that
            program = self._generated(machine, shapes, self.options)
            warnings.warn(f"{tuned.file} is passed over, so tune the model again: {problem}", stacklevel=1)
            return program

    def tuned(self, machine: Machine, shapes: Mapping[str, Shape] | None) -> Result | None:
        """Only a graph that is just as it was loaded can have been tuned."""
        if self.fingerprint is None or not self.options.fuse or not (shapes or self.graph.is_static):
            return None
        graph = cast("LoadedGraph", self.graph)
        results = list(self.tunings.results(graph))
        subject = Subject.of(graph, shapes, machine, self.options.precision) if results else None
        return next((result for result in results if result.subject == subject), None)

    def fallback(self, program: Program) -> Program | None:
        """What an export of `program` runs where it may not use AMX."""
        from dynfuse.codegen.targets import fallback

        machine, shapes = fallback(program.machine), {port.name: port.type.shape for port in program.inputs}
        return self._generated(machine, shapes, self.options) if machine else None

    def explained(self, program: Program) -> "Explanation":
        from dynfuse.explain import Explanation

        shapes = {port.name: port.type.shape for port in program.inputs}
        tuned = self.tuned(program.machine, shapes)
        return Explanation(program, self.graph.specialised(shapes), tuned.file if tuned else None)

    def _generated(self, machine: Machine, shapes: Mapping[str, Shape] | None, options: Options) -> Program | None:
        name = None
        if self.fingerprint is not None:
            identity = (self.fingerprint, shapes, options, _described(machine), np.__version__)
            name = cache.key("program", generator_version(), repr(identity))
            if saved := cache.load(name):
                return _unpacked(saved)
        if shapes is None and not self.graph.is_static:
            return None
        from dynfuse.pipeline import build_program  # slow to import, and a warm start has no need of it

        program = build_program(self.graph if shapes is None else self.graph.specialised(shapes), machine, options)
        if name:
            cache.store(name, _packed(program))
        return program


def _packed(program: Program) -> bytes:
    """The weights come first and as they are, so that reading them back takes no copy."""
    rest = pickle.dumps(replace(program, weights=program.weights[:0]), pickle.HIGHEST_PROTOCOL)
    return b"".join((program.weights.data, rest, program.weights.nbytes.to_bytes(_SIZE_BYTES)))


def _unpacked(entry: memoryview) -> Program:
    size = int.from_bytes(entry[-_SIZE_BYTES:])
    rest: Program = pickle.loads(entry[size:])
    return replace(rest, weights=np.frombuffer(entry[:size], np.uint8))


def _described(machine: Machine) -> list[object]:
    """The same in every process, which a set's repr is not."""
    values = (getattr(machine, x.name) for x in fields(machine))
    return [sorted(value) if isinstance(value, frozenset) else value for value in values]


@functools.cache
def generator_version() -> str:
    """A hash of every source file that can change a `Program`."""
    package, beside = Path(__file__).parent, Path(dynfuse.ir.__file__).parent.parent
    contents: list[bytes] = []
    # In a checkout the layers lie beside this package. Once it is installed, they are inside it.
    for root in [package] if package == beside else [package, *(beside / x for x in ("ir", "fusion", "codegen"))]:
        for folder, folders, files in os.walk(root):
            folders[:] = sorted(set(folders) - {"__pycache__"})
            for name in sorted(name for name in files if not name.startswith(".")):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    contents.append(file.read())
    return cache.key("generator", *contents)
