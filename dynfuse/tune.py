"""Searches tiles and fusion cuts on this device.

Building costs far more than timing, so a trial changes something in every kernel at once, and each change is judged
by the time of the kernels around it. The changes that win are then built together, and must win again.
"""

import math
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import compress, product, zip_longest
from operator import or_

import networkx as nx
import numpy as np

from dynfuse.check import wrong_outputs
from dynfuse.ir import reference
from dynfuse.ir.components.base import Family
from dynfuse.ir.components.contractions import Contraction
from dynfuse.ir.components.stencils import DepthwiseConv2d
from dynfuse.ir.errors import Error, require
from dynfuse.ir.machine import Cpu, Gpu
from dynfuse.ir.options import Options
from dynfuse.ir.program import Kernel, Program
from dynfuse.ir.settings import DepthwiseConv2dSettings, DirectConv2dSettings
from dynfuse.ir.types import Array, is_float
from dynfuse.load import LoadedGraph
from dynfuse.model import Model
from dynfuse.peers import Arrays
from dynfuse.recipe import Recipe
from dynfuse.timing import interleaved, wait_until_idle
from dynfuse.tuning import Steering, Subject, Tunings

LEAST_GAIN = 0.02
_LOADS, _ROUNDS_PER_LOAD, _TURN_SECONDS = 3, 3, 0.01
_LEAST_SHARE = 0.005


@dataclass(frozen=True)
class Best:
    steering: Steering
    program: Program
    costly: tuple[Kernel, ...]  # those that are worth the compiler's time
    speedup: float = 1.0  # over where the search began
    kept: int = 0


class Search:
    """`best` is always checked and confirmed, so `step` may be interrupted anywhere."""

    def __init__(
        self, graph: LoadedGraph, inputs: Arrays, target: str, threads: int | None, precision: str | None
    ) -> None:
        recipe = Recipe(graph, target, Options(precision=precision))
        model = Model(recipe, threads)
        self._graph, self._inputs, self._precision, self._threads = graph, inputs, precision, model.threads
        self._recipe, self._machine = replace(recipe, tunings=Tunings.of(False)), model.program.machine
        self._arrays = [inputs[port.name] for port in model.inputs]
        self._expected = model.run(inputs)
        wrong = wrong_outputs(graph, self._expected, reference.run(graph, inputs), precision)
        require(not wrong, f"{wrong} differ from the reference before any tuning; `dynfuse check` shows where")
        self._random, self._tried = random.Random(), list[Steering]()
        self.subject = Subject.of(graph, None, recipe.present_machine(), precision)
        earlier = recipe.tuned(recipe.present_machine(), None)
        steering = earlier.steering if earlier and self._suits(earlier.steering) else Steering()
        self.best = Best(steering, model.program, self._costly(model.program))
        self.wrong: list[Steering] = []

    @property
    def tried(self) -> int:
        return len(self._tried)

    def step(self) -> bool:
        """One trial. False if there is nothing left to try."""
        best, changes = self.best, list(self._next_changes())
        if not changes:
            return False
        changes, program = self._built(changes)
        if not program:
            return True
        regions = _changed_regions(best.program, program)
        before, after = self._timed(best.program, program) if regions else (np.zeros(0), np.zeros(0))
        won = {name for x in regions if is_win(*x.seconds(before, after)) for name in x.names}
        self._tried += changes
        if winners := [change for change in changes if change.names & won]:
            self._confirm(winners)
        return True

    def _confirm(self, changes: list[Steering]) -> None:
        """On fresh timings, since among many changes a few will have won by luck."""
        best, (changes, program) = self.best, self._built(changes)
        if not program or not (regions := _changed_regions(best.program, program)):
            return
        before, after = self._timed(best.program, program)
        whole = float(np.median(before.sum(axis=1) / after.sum(axis=1)))
        if best.program.relayed or program.relayed:  # whose kernels take less together than one by one
            whole = self._call_speedup(best.program, program)
        if whole > 1 and is_win(*np.sum([x.seconds(before, after) for x in regions], axis=0)):
            self.best = Best(
                self._with(changes), program, self._costly(program), best.speedup * whole, best.kept + len(changes)
            )

    def _built(self, changes: list[Steering]) -> tuple[list[Steering], Program | None]:
        """As many of the changes as the generator takes, and their program, whose results are right."""
        while changes:
            try:
                model = Model(self._steered(self._with(changes)), self._threads)
            except Error as problem:
                refused = [x for x in changes if any(repr(name) in str(problem) for name in x.names)]
            else:
                if self._is_right(model.run(self._inputs)):
                    return changes, model.program
                refused = []
                self.wrong += changes * (len(changes) == 1)
            if refused or len(changes) == 1:
                self._tried += refused or changes
                changes = [x for x in changes if refused and x not in refused]
            else:
                changes = self._random.sample(changes, len(changes) // 2)
        return [], None

    def _with(self, changes: Sequence[Steering]) -> Steering:
        """Every other cut is held in place. Otherwise one change would make the fuser move them all."""
        seams = [kernel.report.seams for kernel in self.best.program.kernels]
        ends = frozenset(name for own in seams for name in own[-1:])
        held = Steering(cut_after=ends, fuse_after=frozenset(name for own in seams for name in own[:-1]))
        return reduce(or_, changes, self.best.steering | held)

    def _steered(self, steering: Steering) -> Recipe:
        return replace(self._recipe, options=steering.under(self._recipe.options))

    def _suits(self, steering: Steering) -> bool:
        try:
            return bool(self._steered(steering).program(self._machine))
        except Error:
            return False

    def _is_right(self, results: Arrays) -> bool:
        """Only sums of floats may round in another way."""
        if any(x.family in (Family.CONTRACTION, Family.STENCIL) and is_float(x.dtype) for x in self._graph.live()):
            return not wrong_outputs(self._graph, results, self._expected, self._precision)
        return all(np.array_equal(results[name], x, equal_nan=True) for name, x in self._expected.items())

    def _timed(self, *programs: Program) -> list[Array]:
        """Each one's seconds, as (rounds, kernels). Where a program lands in memory is part of the noise."""
        rounds: list[list[Array]] = [[] for _ in programs]
        for _ in range(_LOADS):
            turns = [(Model(x, self._threads), own) for x, own in zip(programs, rounds, strict=True)]
            wait_until_idle()
            for _ in range(_ROUNDS_PER_LOAD):
                for model, own in turns:
                    own.append(self._turn(model))
                turns.reverse()
        return [np.array(own) for own in rounds]

    def _call_speedup(self, *programs: Program) -> float:
        calls = {n: partial(Model(x, self._threads), *self._arrays) for n, x in enumerate(programs)}
        before, after = interleaved(calls, 2 * _LOADS * _ROUNDS_PER_LOAD * _TURN_SECONDS).values()
        return before.seconds / after.seconds

    def _turn(self, model: Model) -> Array:
        start = time.perf_counter()
        model.kernel_seconds(*self._arrays, repeats=2)
        repeats = math.ceil(2 * _TURN_SECONDS / (time.perf_counter() - start))
        return np.array(model.time_kernels(*self._arrays, repeats=max(3, repeats)))

    def _costly(self, program: Program) -> tuple[Kernel, ...]:
        seconds = self._turn(Model(program, self._threads))
        return tuple(compress(program.kernels, seconds >= _LEAST_SHARE * seconds.sum()))

    def _next_changes(self) -> Iterator[Steering]:
        """At random, so that another run explores elsewhere, but the likelier changes tend to come first."""
        kernels, is_taken = self.best.program.kernels, False
        for kernel, following in zip_longest(kernels, kernels[1:]):
            offered = self._changes(kernel, following) if kernel in self.best.costly and not is_taken else ()
            untried = [(change, weight) for change, weight in offered if change not in self._tried]
            chosen = self._random.choices(*zip(*untried, strict=True)) if untried else []
            is_taken = any(change.fuse_after for change in chosen)
            yield from chosen

    def _changes(self, kernel: Kernel, following: Kernel | None) -> Iterator[tuple[Steering, float]]:
        inside, end = kernel.report.seams[:-1], frozenset(kernel.report.seams[-1:])
        for name in inside:
            yield Steering(cut_after=frozenset([name])), 1
        if following:
            yield Steering(fuse_after=end), 1
            for name in (*inside[-1:], *following.report.seams[:-1][:1]):  # the cut moves by one stage
                yield Steering(cut_after=frozenset([name]), fuse_after=end), 1
        for name, *tile in kernel.report.tiles:
            if isinstance(self._machine, Gpu):
                yield from ((Steering(settings={name: x}), 0.3) for x in self._gpu_settings(name))
            else:
                yield from ((Steering(tiles={name: x}), weight) for x, weight in _cpu_tiles(self._machine, *tile))

    def _gpu_settings(self, name: str) -> list[DepthwiseConv2dSettings | DirectConv2dSettings]:
        component = self._graph.tensors[name].component if name in self._graph.tensors else None
        if isinstance(component, DepthwiseConv2d):
            return [DepthwiseConv2dSettings(m0=m0, n0=n0) for m0, n0 in product((1, 2, 4), (2, 4, 8, 16))]
        tiles = product((1, 2, 4, 8), (2, 4, 8), (4, 8, 16)) if isinstance(component, Contraction) else ()
        return [DirectConv2dSettings(*tile) for tile in tiles]


def is_win(before: Array, after: Array) -> bool:
    """Faster in every round but one, and by more than twice the rounds' scatter."""
    gains = 1 - after / before
    gain = np.median(gains)
    return bool(np.sum(gains <= 0) <= 1 and gain > max(LEAST_GAIN, 2 * np.median(np.abs(gains - gain))))


def _cpu_tiles(machine: Cpu, pixels: int, vectors: int) -> Iterator[tuple[tuple[int, int], float]]:
    """Those that fit the registers and hold about as many sums, the nearest weighing most."""
    registers = 32 if machine.features & {"avx512f", "asimd"} else 16
    for tile in product(range(1, 17), range(1, 7)):
        growth = math.prod(tile) / (pixels * vectors)
        if tile != (pixels, vectors) and (tile[0] + 1) * tile[1] < registers and 0.5 <= growth <= 2:
            yield tile, 1 / (abs(tile[0] - pixels) + abs(tile[1] - vectors)) ** 1.5


@dataclass(frozen=True)
class _Region:
    """The kernels of two programs that compute the same components."""

    names: set[str]
    old: list[int]
    new: list[int]

    def seconds(self, before: Array, after: Array) -> tuple[Array, Array]:
        return before[:, self.old].sum(axis=1), after[:, self.new].sum(axis=1)


def _changed_regions(old: Program, new: Program) -> list[_Region]:
    holds: nx.Graph[object] = nx.Graph()
    for side, program in enumerate((old, new)):
        holds.add_edges_from(((side, n), name) for n, x in enumerate(program.kernels) for name in x.components)
    regions = []
    for part in nx.connected_components(holds):
        olds, news = (sorted(x[1] for x in part if isinstance(x, tuple) and x[0] == side) for side in (0, 1))
        if olds and [old.kernels[n].function for n in olds] != [new.kernels[n].function for n in news]:
            regions.append(_Region({x for x in part if isinstance(x, str)}, olds, news))
    return regions
