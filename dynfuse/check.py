"""Compare every tensor of a compiled model with an oracle, and find the first that differs."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dynfuse.api import compile
from dynfuse.ir import reference
from dynfuse.ir.components.base import Family
from dynfuse.ir.components.quantized import Dequantize, Lookup, QuantizedArithmetic, Requantize
from dynfuse.ir.components.reductions import Softmax
from dynfuse.ir.dag import Tensor
from dynfuse.ir.errors import require
from dynfuse.ir.graph import Graph
from dynfuse.ir.types import BYTES, QUANTIZED, Array, is_float
from dynfuse.load import load
from dynfuse.model import Model
from dynfuse.peers import PEERS, Arrays

ORACLES = ("reference", *(name for name, peer in PEERS.items() if peer.exact))

# Of a tensor's largest magnitude, for each precision.
TOLERANCES = {None: 1e-4, "f16": 3e-2, "f16_relaxed": 1e-1, "bf16": 2e-1}
# Once two 8-bit networks have rounded one value differently, later layers drift apart. MobileNetV2's are within
# 8 steps of ONNX Runtime's, except for up to 4.3% of one layer's values.
DRIFT_STEPS = 8
STRAY_SHARE = 0.1


@dataclass(frozen=True)
class Difference:
    tensor: str
    kind: str  # of the component that makes it
    index: tuple[int, ...]
    actual: float
    expected: float
    count: int
    size: int
    only_fused: bool


@dataclass(frozen=True)
class Verdict:
    compared: int
    difference: Difference | None


@dataclass(frozen=True)
class Drift:
    """How far apart two correct results may be, because of roundings to 8 bits on the way. Most tensors allow none."""

    steps: int = 0
    step_size: float = 0  # of floats that were just dequantised


def drifts(graph: Graph, oracle_format: str | None) -> dict[Tensor, Drift]:
    found: dict[Tensor, Drift] = {}
    for x in graph.live():
        steps = max((found[source].steps for source in x.inputs), default=0)
        size = max((found[source].step_size for source in x.inputs), default=0)
        if x.family and x.family.is_heavy:
            steps, size = DRIFT_STEPS if steps else 0, 0
        if isinstance(x.component, Dequantize) and x.inputs[0].quant:
            size = float(x.inputs[0].quant.scales.max())
        may_round_otherwise = not is_float(x.dtype) and (
            any(is_float(source.dtype) and source.component for source in x.inputs)
            or (oracle_format == "onnx" and isinstance(x.component, Requantize | QuantizedArithmetic | Lookup))
            or (oracle_format and isinstance(x.component, Softmax))
        )
        found[x] = Drift(max(steps, 1) if may_round_otherwise else steps, size)
    return found


def mismatches(actual: Array, expected: Array, tolerance: float, drift: Drift) -> Array:
    """Which elements are too far apart. It is none if drift explains them."""
    a, b, is_stepped = actual.astype(np.float64), expected.astype(np.float64), actual.dtype.name in QUANTIZED
    if actual.dtype.kind == "f":
        finite = b[np.isfinite(b)]
        step = max((finite.max(initial=0) - finite.min(initial=0)) / 255, drift.step_size)
        tolerance = max(tolerance, 4 * float(np.finfo(actual.dtype).eps))
        allowed = tolerance * np.abs(finite).max(initial=0) + step * drift.steps
        wrong = ~np.isclose(a, b, rtol=0, atol=allowed, equal_nan=True)
    elif is_stepped:
        wrong = np.abs(a - b) > drift.steps * (1 if actual.dtype.name in BYTES else 256)
    else:
        wrong = actual != expected
    may_stray = drift.steps >= DRIFT_STEPS or (drift.steps and actual.dtype.kind != "f" and not is_stepped)
    return np.asarray(wrong & (not may_stray or wrong.sum() > STRAY_SHARE * wrong.size))


def wrong_outputs(graph: Graph, actual: Arrays, expected: Arrays, precision: str | None) -> list[str]:
    """Where two of dynfuse's own results, such as a model's and the reference's, are too far apart."""
    allowed = drifts(graph, None)
    return [
        name
        for name, x in graph.outputs.items()
        if mismatches(actual[name], expected[name], TOLERANCES[precision], allowed[x]).any()
    ]


def check(
    path: Path,
    inputs: Arrays,
    against: str | Arrays = "reference",
    *,
    outputs: Sequence[str] | None = None,
    target: str = "cpu",
    threads: int | None = None,
    precision: str | None = None,
    tolerance: float | None = None,
    steps: int | None = None,
    progress: Callable[[str], object] = lambda step: None,
) -> Verdict:
    """`against` is one of `ORACLES`, or arrays by tensor name.

    Asking for a tensor keeps it out of a fused kernel. So every tensor is compared unfused, and then the fused
    model's outputs and the tensors between its kernels.
    """
    shapes = {name: array.shape for name, array in inputs.items()}
    graph = load(path, shapes=shapes, outputs=outputs)
    inputs = {name: inputs[name] for name in graph.inputs}
    names = list(dict.fromkeys([*graph.tensor_names, *graph.outputs]))
    if outputs:
        names = [name for name in names if name in graph.tensors or name in graph.outputs]
    if not isinstance(against, str):
        known = ", ".join(map(repr, graph.outputs))
        names = [name for name in names if name in against]
        require(names, f"none of the saved arrays has a tensor's name, such as {known}")
    whole = load(path, shapes=shapes, outputs=names)

    progress("Running the oracle")
    if not isinstance(against, str):
        expected = against
    elif against == "reference":
        expected = reference.run(whole, inputs)
    else:
        (file_format,) = PEERS[against].formats
        require(file_format == graph.source.format, f"{against} runs {file_format} files, and {path} is not one")
        expected = PEERS[against].tensors(path, inputs, names)
    names = [name for name in names if name in expected]
    allowed = drifts(whole, None if against == "reference" else graph.source.format)

    def built(wanted: Sequence[str], fuse: bool) -> Model:
        progress(f"Compiling {len(wanted)} outputs, {'fused' if fuse else 'unfused'}")
        part = load(path, shapes=shapes, outputs=wanted)
        return compile(part, target=target, threads=threads, fuse=fuse, precision=precision)

    def first_difference(model: Model, only_fused: bool) -> Difference | None:
        results = model.run(inputs)
        for name in (name for name in names if name in results):
            x, actual, wanted = whole.outputs[name], results[name], np.asarray(expected[name])
            require(actual.shape == wanted.shape, f"{name!r} has shape {actual.shape}, but should be {wanted.shape}")
            limit = TOLERANCES[precision] if tolerance is None else tolerance
            wrong = mismatches(actual, wanted, limit, allowed[x] if steps is None else replace(allowed[x], steps=steps))
            if wrong.any():
                at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
                values = actual[at].item(), wanted[at].item()
                return Difference(name, _kind(x, names), at, *values, int(wrong.sum()), wrong.size, only_fused)
        return None

    if found := first_difference(built(names, False), only_fused=False):
        return Verdict(len(names), found)
    fused = built(list(graph.outputs), True)
    kernels = [[name for name in kernel.components if name in names] for kernel in fused.kernels]
    between = list(dict.fromkeys([*(kernel[-1] for kernel in kernels if kernel), *graph.outputs]))
    found = first_difference(fused, True)
    if len(between) > len(graph.outputs):
        found = first_difference(built(between, True), True) or found
    if found:  # the fault may lie earlier in that kernel
        inside = next((kernel[: kernel.index(found.tensor)] for kernel in kernels if found.tensor in kernel), [])
        found = next(filter(None, (first_difference(built([name], True), True) for name in inside)), found)
    return Verdict(len(names), found)


def _kind(x: Tensor, named: Collection[str]) -> str:
    """The heaviest of the components that together make one of the file's tensors."""
    chain = [x]
    while x.family and not x.family.is_heavy and (x := x.inputs[0]).name not in named:
        chain.append(x)
    components = [x.component for x in chain if x.component]
    return max(components, key=lambda c: (c.family.is_heavy, c.family is Family.MAP)).kind if components else "constant"
