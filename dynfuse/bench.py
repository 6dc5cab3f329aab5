"""Time a model beside the other runtimes that can run its file."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from dynfuse.api import compile
from dynfuse.check import wrong_outputs
from dynfuse.ir import reference
from dynfuse.ir.errors import Error, require
from dynfuse.ir.types import QUANTIZED, Array, is_float
from dynfuse.load import load
from dynfuse.peers import PEERS, Arrays, Inference
from dynfuse.timing import interleaved

# How far a peer's output may be from the reference's. Fast 8-bit kernels round in their own ways: on MobileNetV2 the
# peers are up to 0.15 away. An output that has nothing to do with the input is 1 or more away.
F32_DISTANCE = 1e-3
ROUNDED_DISTANCE = 0.4


@dataclass(frozen=True)
class Entry:
    runtime: str
    seconds: float | None = None
    spread: float | None = None
    distance: float | None = None  # of its output from the reference's
    problem: str | None = None  # why it was not timed


@dataclass(frozen=True)
class Comparison:
    threads: int
    dynfuse: Entry
    peers: tuple[Entry, ...]
    fastest_peer: str | None
    speedup: float | None  # that peer's time over dynfuse's


def bench(
    path: Path,
    inputs: Arrays,
    *,
    target: str = "cpu",
    threads: int | None = None,
    fuse: bool = True,
    precision: str | None = None,
    tuning: Path | bool = True,
    peers: Collection[str] = tuple(PEERS),
    seconds: float = 3,
    progress: Callable[[str], object] = lambda step: None,
) -> Comparison:
    """Every runtime's output is checked first. A wrong peer is left out, and a wrong result of ours is an error."""
    graph = load(path, shapes={name: array.shape for name, array in inputs.items()})
    inputs = {name: inputs[name] for name in graph.inputs}
    progress(f"Compiling {path.name}")
    model = compile(graph, target=target, threads=threads, fuse=fuse, precision=precision, tuning=tuning)
    progress("Checking the outputs")
    results, expected = model.run(inputs), reference.run(graph, inputs)
    wrong = wrong_outputs(graph, results, expected, precision)
    require(not wrong, f"{path}: {wrong} differ from the reference, so nothing was timed; `dynfuse check` shows where")
    wanted = [expected[name] for name in graph.outputs]
    is_rounded = precision or any(x.dtype in (*QUANTIZED, "float16") for x in graph.live())

    entries = {"dynfuse": Entry("dynfuse", distance=distance(list(results.values()), wanted))}
    calls: dict[str, Inference] = {"dynfuse": partial(model, *inputs.values())}
    for peer in (PEERS[name] for name in peers if graph.source.format in PEERS[name].formats):
        progress(f"Starting {peer.title}")
        try:
            inference = peer.started(path, inputs, model.threads, precision)
            apart = distance(inference(), wanted)
            limit = ROUNDED_DISTANCE if is_rounded else F32_DISTANCE
            require(apart <= limit, f"its output is {apart:.2g} from the reference's, and the limit is {limit}")
            entries[peer.title], calls[peer.title] = Entry(peer.title, distance=apart), inference
        except Error as problem:
            entries[peer.title] = Entry(peer.title, problem=str(problem))

    progress("Timing")
    timings = interleaved(calls, seconds)
    for name, timing in timings.items():
        entries[name] = replace(entries[name], seconds=timing.seconds, spread=timing.spread)
    ours = timings.pop("dynfuse")
    fastest = min(timings, key=lambda name: timings[name].seconds, default=None)
    speedup = timings[fastest].seconds / ours.seconds if fastest else None
    return Comparison(model.threads, entries.pop("dynfuse"), tuple(entries.values()), fastest, speedup)


def distance(actual: Sequence[Array], expected: Sequence[Array]) -> float:
    """The worst output's error relative to its variation or, for classes, the share of them that differ."""
    require([x.shape for x in actual] == [x.shape for x in expected], "its outputs have other shapes than dynfuse's")

    def apart(a: Array, b: Array) -> float:
        if not (is_float(b.dtype.name) or b.dtype.name in QUANTIZED):
            return float(np.mean(a != b))
        finite = np.isfinite(b)
        a, b = np.where(np.isnan(a), np.inf, a)[finite].astype(np.float64), b[finite].astype(np.float64)
        variation = np.linalg.norm(b - b.sum() / max(1, b.size)) or np.linalg.norm(b) or 1
        return float(np.linalg.norm(a - b) / variation)

    return max((apart(a, b) for a, b in zip(actual, expected, strict=True) if b.size), default=0)
