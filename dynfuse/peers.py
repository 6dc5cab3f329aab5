"""Other runtimes: as oracles that follow a file to the letter, and at their fastest, to be timed."""

import importlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dynfuse.ir.errors import Error
from dynfuse.ir.types import Array

Arrays = Mapping[str, Array]
Inference = Callable[[], Sequence[Array]]  # the outputs, in the file's order


@dataclass(frozen=True)
class Peer:
    title: str
    package: str
    module: str
    formats: tuple[str, ...]
    fastest: Callable[[Any, Path, Arrays, int, str | None], Inference]
    exact: Callable[[Any, Path, Arrays, Sequence[str]], Arrays] | None = None

    def imported(self) -> Any:
        """Without the usage reports that ONNX Runtime and OpenVINO's model converter send when they are imported."""
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        converter = "openvino.tools.ovc"
        sys.modules.setdefault(converter, None)  # type: ignore[arg-type]
        try:
            return importlib.import_module(self.module)
        except ModuleNotFoundError:
            raise Error(f"{self.title} is not installed; run: pip install {self.package}") from None
        finally:
            if sys.modules[converter] is None:
                del sys.modules[converter]

    def started(self, path: Path, inputs: Arrays, threads: int, precision: str | None = None) -> Inference:
        """With its best settings for one inference at a time. It has run once."""
        with self._running(path) as module:
            inference = self.fastest(module, path, inputs, threads, precision)
            inference()
        return inference

    def tensors(self, path: Path, inputs: Arrays, names: Sequence[str]) -> Arrays:
        assert self.exact
        with self._running(path) as module:
            return self.exact(module, path, inputs, names)

    @contextmanager
    def _running(self, path: Path) -> Iterator[Any]:
        module = self.imported()
        try:
            with warnings.catch_warnings(action="ignore"):
                yield module
        except Exception as problem:  # their exceptions share no narrower base
            raise Error(f"{self.title} cannot run {path}: {problem}") from None


def _interpreter(litert: Any, path: Path, inputs: Arrays, **settings: Any) -> tuple[Any, Callable[[], None]]:
    interpreter = litert.Interpreter(model_content=path.read_bytes(), **settings)
    ports = zip(interpreter.get_input_details(), inputs.values(), strict=True)
    feeds = {port["index"]: array.view(port["dtype"]) for port, array in ports}
    for index, array in feeds.items():
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()

    def invoke() -> None:
        for index, array in feeds.items():
            interpreter.set_tensor(index, array)
        interpreter.invoke()

    return interpreter, invoke


def _exact_litert(litert: Any, path: Path, inputs: Arrays, names: Sequence[str]) -> Arrays:
    """With its reference kernels: its default ones round differently."""
    resolver = litert.OpResolverType.BUILTIN_REF
    interpreter, invoke = _interpreter(
        litert, path, inputs, experimental_op_resolver_type=resolver, experimental_preserve_all_tensors=True
    )
    invoke()
    # Where a name is repeated it belongs to an output, or else to the first tensor that has it.
    details = [*reversed(interpreter.get_tensor_details()), *interpreter.get_output_details()]
    indices = {x["name"]: x["index"] for x in details}
    return {name: interpreter.get_tensor(indices[name]) for name in names if name in indices}


def _fastest_litert(litert: Any, path: Path, inputs: Arrays, threads: int, precision: str | None) -> Inference:
    interpreter, invoke = _interpreter(litert, path, inputs, num_threads=threads)
    outputs = [port["index"] for port in interpreter.get_output_details()]

    def inference() -> list[Array]:
        invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return inference


def _session(onnxruntime: Any, model: str | bytes, **settings: Any) -> Any:
    options = onnxruntime.SessionOptions()
    for name, value in {"log_severity_level": 4, **settings}.items():
        setattr(options, name, value)
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _exact_onnxruntime(onnxruntime: Any, path: Path, inputs: Arrays, names: Sequence[str]) -> Arrays:
    """With its optimiser off, so that each node runs as the file states it."""
    import onnx

    model = onnx.load(path, "protobuf")
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = _session(onnxruntime, model.SerializeToString(), graph_optimization_level=level)
    return dict(zip(names, session.run(list(names), dict(inputs)), strict=True))


def _fastest_onnxruntime(
    onnxruntime: Any, path: Path, inputs: Arrays, threads: int, precision: str | None
) -> Inference:
    session, feeds = _session(onnxruntime, str(path), intra_op_num_threads=threads), dict(inputs)
    names = [port.name for port in session.get_outputs()]
    return lambda: session.run(names, feeds)


def _fastest_openvino(openvino: Any, path: Path, inputs: Arrays, threads: int, precision: str | None) -> Inference:
    """Left alone, it would compute in bf16 wherever the processor can."""
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({number: list(array.shape) for number, array in enumerate(inputs.values())})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    hint = (precision or "f32").removesuffix("_relaxed")
    request = core.compile_model(model, "CPU", settings | {"INFERENCE_PRECISION_HINT": hint})
    request = request.create_infer_request()
    for number, array in enumerate(inputs.values()):
        request.get_input_tensor(number).data[...] = array
    return lambda: request.infer(share_outputs=True).to_tuple()


PEERS = {
    "litert": Peer(
        "LiteRT", "ai-edge-litert", "ai_edge_litert.interpreter", ("tflite",), _fastest_litert, _exact_litert
    ),
    "onnxruntime": Peer(
        "ONNX Runtime", "onnxruntime", "onnxruntime", ("onnx",), _fastest_onnxruntime, _exact_onnxruntime
    ),
    "openvino": Peer("OpenVINO", "openvino", "openvino", ("onnx", "tflite"), _fastest_openvino),
}
