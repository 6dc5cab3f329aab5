"""`load`: a model file as a graph. A file that the cache knows is not parsed until its graph is needed."""

import copy
import hashlib
import importlib
import os
import pickle
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

from dynfuse.backends import cache
from dynfuse.ir.components.base import Component
from dynfuse.ir.dag import Dims, Tensor, check_shapes
from dynfuse.ir.errors import Error, require
from dynfuse.ir.graph import Graph
from dynfuse.ir.program import Port
from dynfuse.ir.types import UNKNOWN, Shape, TensorType
from dynfuse.recipe import generator_version

if TYPE_CHECKING:
    import networkx as nx
    import onnx

MAX_FILE_BYTES = 2**32
LFS_POINTER = b"version https://git-lfs"
# (batch, any other open size): tried in turn until two fit, to learn an open graph's outputs.
TRIAL_SIZES = ((1, 224), (2, 256), (1, 32), (3, 3), (1, 1))


class ModelFile(Protocol):
    """What an importer offers. Making one checks the file."""

    inputs: list[Port]
    output_names: list[str]
    tensor_names: list[str]
    external_files: list[Path]

    def check_supported(self, outputs: Sequence[str] | None) -> None: ...
    def build(self, shapes: Mapping[str, Shape], outputs: Sequence[str] | None) -> Graph: ...


def load(
    source: "str | os.PathLike[str] | bytes | onnx.ModelProto",
    *,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    outputs: Sequence[str] | None = None,
) -> "LoadedGraph":
    """An ONNX or TFLite model as a graph, with the file's names, layouts and dtypes.

    `shapes` maps inputs' names to shapes. `outputs` names the tensors to compute, which may be any in the file.
    """
    require(isinstance(shapes, Mapping | None), "shapes= maps inputs' names to shapes, as in {'x': (1, 224, 224, 3)}")
    require(not isinstance(outputs, str), f"outputs= takes a list of names, such as [{outputs!r}]")
    names = None if outputs is None else list(outputs)
    require(names is None or (names and all(isinstance(x, str) for x in names)), "outputs= needs tensors' names")
    given = {name: _dims(name, shape) for name, shape in (shapes or {}).items()}
    return LoadedGraph(Source.of(source), given, None if names is None else list(dict.fromkeys(names)))


def _dims(name: str, shape: Sequence[int | str]) -> Dims:
    return Graph().input(name, shape).shape


@dataclass(frozen=True, eq=False)
class Source:
    """A model as it was when it was loaded, whatever becomes of its file."""

    data: "bytes | onnx.ModelProto"
    format: str
    label: str
    folder: Path | None = None

    @staticmethod
    def of(source: object) -> "Source":
        if isinstance(source, bytes | bytearray):
            return Source._of_bytes(bytes(source), "", "the model's bytes", None)
        if isinstance(source, str | os.PathLike):
            path = Path(source)
            try:
                require(not path.is_dir(), f"{path}: it is a folder; give the .onnx or .tflite file in it")
                require(path.stat().st_size <= MAX_FILE_BYTES, f"{path}: it is past the limit of 4 GiB")
                require(path.is_file(), f"{path}: it is not a regular file; save the model, or pass its bytes")
                return Source._of_bytes(path.read_bytes(), path.suffix.lower(), str(path), path.absolute().parent)
            except (OSError, ValueError) as problem:
                raise Error(f"{path}: cannot read it: {getattr(problem, 'strerror', problem)}") from None
        if "onnx" in sys.modules and isinstance(source, sys.modules["onnx"].ModelProto):
            return Source(copy.deepcopy(source), "onnx", "the ModelProto")
        raise Error(f"load takes a path to a .onnx or .tflite file, or a ModelProto, not {type(source).__name__}")

    @staticmethod
    def _of_bytes(data: bytes, suffix: str, label: str, folder: Path | None) -> "Source":
        is_tflite = data[4:8] == b"TFL3"
        require(data, f"{label}: the file is empty, so it is incomplete; fetch it again")
        require(
            not data.startswith(LFS_POINTER),
            f"{label}: it is a Git LFS pointer, not the model; fetch the model with `git lfs pull`",
        )
        require(not (is_tflite and suffix == ".onnx"), f"{label}: it is a TFLite model; rename it to end in .tflite")
        return Source(data, "tflite" if is_tflite or suffix == ".tflite" else "onnx", label, folder)

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except Error as problem:
            raise Error(f"{self.label}: {problem}") from None
        except MemoryError:
            raise Error(f"{self.label}: there is not enough memory for its weights and constants") from None

    @cached_property
    def sha256(self) -> str | None:
        return hashlib.sha256(self.data).hexdigest() if isinstance(self.data, bytes) else None

    @property
    def digest(self) -> str | None:
        return self.sha256 and cache.key(self.format, self.sha256)

    @cached_property
    def file(self) -> ModelFile:
        try:
            importer = importlib.import_module(f"dynfuse.importers.{self.format}")
        except ModuleNotFoundError as problem:
            raise Error(f"reading it needs the {problem.name} package; run: pip install 'dynfuse[all]'") from None
        is_tflite = self.format == "tflite"
        file: ModelFile = importer.TfliteFile(self.data) if is_tflite else importer.OnnxFile(self.data, self.folder)
        return file

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self.data, self.format, self.label, self.folder)


@dataclass(frozen=True)
class _Outline:
    """What checking a file found, which is all that a warm start needs."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    external_files: tuple[Path, ...]
    external_digest: str | None


def _digest_of(files: Sequence[Path]) -> str | None:
    with suppress(OSError):
        return cache.key("weights", *(cache.key("file", path.read_bytes()) for path in files))
    return None


def _is_open(dims: Dims) -> bool:
    return any(isinstance(size, str) for size in dims)


def _fixed(ports: Sequence[Port], batch: int, other: int) -> dict[str, Shape]:
    batches = {port.shape[0] for port in ports if port.shape} - {"?"}
    return {
        port.name: tuple(
            size if isinstance(size, int) else batch if axis == 0 or size in batches else other
            for axis, size in enumerate(port.shape)
        )
        for port in ports
    }


def _with_shapes(ports: Sequence[Port], shapes: Mapping[str, Dims]) -> tuple[Port, ...]:
    """An input with open dimensions keeps its fixed ones. One with none is resized, if its operators allow it."""
    declared = {port.name: port.shape if _is_open(port.shape) else ("?",) * len(port.shape) for port in ports}
    bound: dict[int | str, int | str] = {}
    for name, shape in shapes.items():
        require(name in declared, f"shapes= names {name!r}, but the inputs are {list(declared)}")
        problem = f"input {name!r} takes shape {next(x.shape for x in ports if x.name == name)}, not {shape}"
        require(len(shape) == len(declared[name]), problem)
        for dim, size in zip(declared[name], shape, strict=True):
            require(dim == "?" or size == (bound.setdefault(dim, size) if isinstance(dim, str) else dim), problem)
    return tuple(replace(x, shape=shapes.get(x.name, tuple(bound.get(dim, dim) for dim in x.shape))) for x in ports)


class LoadedGraph(Graph):
    """`tensors`, `inputs` and `outputs` appear when they are first read.

    While it has open dimensions it holds only its inputs and outputs, and `specialised` builds it from the file.
    """

    def __init__(self, source: Source, shapes: Mapping[str, Dims], outputs: Sequence[str] | None) -> None:
        self.source, self._wanted = source, outputs
        self._as_built: list[object] | None = None
        self._request = source.digest and cache.key(
            "outline", generator_version(), source.digest, repr((sorted(shapes.items()), outputs, source.folder))
        )
        saved = cache.load(self._request) if self._request else None
        outline: _Outline | None = pickle.loads(saved) if saved else None
        if outline is None or _digest_of(outline.external_files) != outline.external_digest:
            with source.named_in_errors():
                outline = self._checked(shapes)
            if self._request:
                cache.store(self._request, pickle.dumps(outline))
        self._outline = outline

    def _checked(self, shapes: Mapping[str, Dims]) -> _Outline:
        file = self.source.file
        file.check_supported(self._wanted)
        inputs = _with_shapes(file.inputs, shapes)
        if any(_is_open(port.shape) for port in inputs):
            outputs = self._open_outputs(inputs)
        else:
            self._take_over(file.build(_fixed(inputs, 0, 0), self._wanted))
            outputs = tuple(Port(name, x.shape, x.dtype, x.quant) for name, x in self.outputs.items())
        return _Outline(inputs, outputs, tuple(file.external_files), _digest_of(file.external_files))

    def _open_outputs(self, inputs: Sequence[Port]) -> tuple[Port, ...]:
        """An output's size is open where it differs between trial shapes."""
        file, trials = self.source.file, list[tuple[int, Graph]]()
        only_batch = not any(_is_open(port.shape[1:]) for port in inputs)
        problems = []
        for batch, other in TRIAL_SIZES[:2] if only_batch else TRIAL_SIZES:
            try:
                trials += [(batch, file.build(_fixed(inputs, batch, other), self._wanted))] if len(trials) < 2 else []
            except Error as problem:
                problems.append(problem)
        if not trials and only_batch and self.source.format == "tflite":  # such a file states that it runs one item
            raise problems[0]
        if not trials:
            return tuple(Port(name, ("?",), "unknown") for name in self._wanted or file.output_names)
        batch_name = next((x.shape[0] for x in inputs if _is_open(x.shape[:1])), "?")
        batches, ports = tuple(batch for batch, _ in trials), []
        for name, x in trials[0][1].outputs.items():
            sizes = zip(*(graph.outputs[name].shape for _, graph in trials), strict=False)
            is_known = len(trials) == 2 or only_batch
            dims = (n[0] if is_known and len(set(n)) == 1 else batch_name if n == batches else "?" for n in sizes)
            ports.append(Port(name, tuple(dims), x.dtype, x.quant))
        return tuple(ports)

    def __getattr__(self, name: str) -> Any:
        if name not in ("tensors", "inputs", "outputs") or "_outline" not in vars(self):
            raise AttributeError(f"'Graph' object has no attribute {name!r}")
        self._take_over(self._built() if self.is_static else self._ports_alone())
        return vars(self)[name]

    def _built(self) -> Graph:
        with self.source.named_in_errors():
            graph = self.source.file.build(_fixed(self._outline.inputs, 0, 0), self._wanted)
            is_same = _digest_of(self._outline.external_files) == self._outline.external_digest
            require(is_same, "its weight files have changed since it was loaded; load it again")
        return graph

    def _ports_alone(self) -> Graph:
        graph = Graph()
        for port in self._outline.inputs:
            graph.input(port.name, port.shape, port.dtype, quant=port.quant)
        for port in self._outline.outputs:
            sizes = tuple(UNKNOWN if isinstance(size, str) else size for size in port.shape)
            graph.output(Tensor(graph, port.name, TensorType(sizes, port.dtype, port.quant), dims=port.shape))
        return graph

    def _take_over(self, graph: Graph) -> None:
        for tensor in (*graph.tensors.values(), *graph.outputs.values()):
            tensor.graph = self
        self.tensors, self.inputs, self.outputs = graph.tensors, graph.inputs, graph.outputs
        self._as_built = self._parts()

    def _parts(self) -> list[object]:
        inside = (part for x in self.tensors.values() for part in (x, x.type, x.component, x.inputs, x.value))
        return [*inside, *self.inputs.values(), *self.outputs, *self.outputs.values()]

    @property
    def _is_as_loaded(self) -> bool:
        return self._as_built is None or list(map(id, self._parts())) == list(map(id, self._as_built))

    @property
    def fingerprint(self) -> str | None:
        """Stands for the file, its weights, the shapes and the outputs. None once the graph has been changed."""
        if not (self.source.digest and self._is_as_loaded):
            return None
        request = [port.shape for port in self._outline.inputs], self._wanted, self._outline.external_digest
        return cache.key("graph", self.source.digest, repr(request))

    @property
    def ports(self) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
        """The inputs and the outputs as they were loaded, without building the graph."""
        return self._outline.inputs, self._outline.outputs

    @property
    def tensor_names(self) -> list[str]:
        """The file's activations: what `outputs=` can ask for."""
        with self.source.named_in_errors():
            return list(self.source.file.tensor_names)

    @property
    def default_shapes(self) -> dict[str, Shape] | None:
        """A TFLite file that leaves only its batch open states a batch of 1, for when no shape is given."""
        ports = self._outline.inputs
        has_default = self.source.format == "tflite" and not any(_is_open(port.shape[1:]) for port in ports)
        return _fixed(ports, 1, 0) if has_default and self._has_open_inputs else None

    @property
    def _has_open_inputs(self) -> bool:
        return any(_is_open(port.shape) for port in self._outline.inputs)

    @property
    def is_static(self) -> bool:
        return not self._has_open_inputs and (self._as_built is None or super().is_static)

    def _require_closed(self) -> None:
        if self._has_open_inputs:
            shapes = {port.name: port.shape for port in self._outline.inputs if _is_open(port.shape)}
            raise Error(f"{self.source.label}: this needs fixed shapes, but {shapes} is open; give df.load shapes=")

    def specialised(self, shapes: Mapping[str, Shape]) -> Graph:
        if not self._is_as_loaded:
            return super().specialised(shapes)
        check_shapes({port.name: port.shape for port in self._outline.inputs}, shapes)
        graph = copy.copy(self)
        given = {name: tuple(np.asarray(shape, int).tolist()) for name, shape in shapes.items()}
        graph._outline = replace(self._outline, inputs=_with_shapes(self._outline.inputs, given))
        return graph

    def apply(self, component: Component, *inputs: Tensor, name: str | None = None) -> Tensor:
        self._require_closed()
        return super().apply(component, *inputs, name=name)

    def live(self) -> list[Tensor]:
        self._require_closed()
        return super().live()

    def to_networkx(self) -> "nx.DiGraph[str]":
        if shapes := self.default_shapes:
            return self.specialised(shapes).to_networkx()
        self._require_closed()
        return super().to_networkx()

    def __getstate__(self) -> dict[str, Any]:
        """A graph that is just as it was loaded travels as its file."""
        if not self._is_as_loaded:
            return vars(self) | {"_as_built": []}
        state = {key: value for key, value in vars(self).items() if key not in ("tensors", "inputs", "outputs")}
        return state | {"_as_built": None}

    def __copy__(self) -> Self:
        if not self._is_as_loaded:
            return super().__copy__()
        twin = object.__new__(type(self))
        vars(twin).update(self.__getstate__())
        return twin
