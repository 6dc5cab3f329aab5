"""Groups a graph into kernel units, seeing only families, windows and the scheduler's costs.

Maps first join a heavy component to form stages. Stages that feed each other then form chains, and each chain is
cut where the sum of its units' costs is least.
"""

import enum
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import networkx as nx

from dynfuse.ir.components.base import Family
from dynfuse.ir.dag import Tensor
from dynfuse.ir.graph import Graph
from dynfuse.ir.types import item_size
from dynfuse.ir.units import Declined, Estimator, Stage, Unit, needs_scalars

Tensors = Collection[Tensor]

UNWANTED_CUT = 1e12  # more than any kernel costs
MAX_STAGES = 5  # longer units recompute more halo than they save, and take longer to compile
MAX_MAPS = 48  # each is unrolled over a whole tile


class Stop(enum.StrEnum):
    """Why a unit does not take in what follows it. A scheduler may decline with reasons of its own."""

    OFF = "fusion is off"
    ASKED = "cut_after= asks for a cut here"
    END = "its results are the graph's outputs"
    NO_WINDOW = "what follows reads it through a view, as weights, or with no regular window"
    BRANCH = "its result has other readers, and overlapping windows would store it twice"
    OPERAND = "what follows has another operand that needs this unit to finish first"
    TAKEN = "what follows is fused with another producer"
    LENGTH = f"a unit has at most {MAX_STAGES} stages"
    COST = "separate kernels are estimated to be faster"


def fuse(
    graph: Graph, estimator: Estimator, placed: Tensors, cuts: Tensors, joins: Tensors, enabled: bool
) -> list[Unit]:
    """The units, in an order that they can run in. `placed` tensors must reach memory. A unit always ends at `cuts`,
    and never at `joins` for cost alone.
    """
    return _Fuser(graph, estimator, placed, cuts, joins, enabled).units()


class _Groups:
    """The dataflow graph with each group of tensors contracted to one node, named by its first tensor."""

    def __init__(self, flow: "nx.DiGraph[Tensor]") -> None:
        self.flow = flow.copy()
        self.members = {tensor: [tensor] for tensor in flow}
        self.leader = {tensor: tensor for tensor in flow}
        self.order = {tensor: rank for rank, tensor in enumerate(flow)}
        self.straddled = bytearray(len(flow))  # whether a group has members both up to this rank and past it

    def reaches(self, source: Tensor, target: Tensor) -> bool:
        """No path comes back over a rank that no group straddles, so the search ends at the first past the target."""
        source, target = self.leader[source], self.leader[target]
        last = self.straddled.index(0, self.order[target])
        before = nx.subgraph_view(self.flow, filter_node=lambda x: self.order[x] <= last)
        return self.order[source] <= last and nx.has_path(before, source, target)

    def has_detour(self, source: Tensor, target: Tensor) -> bool:
        """Whether a path leads from one group to the other through a third, so that merging makes a cycle."""
        source, target = self.leader[source], self.leader[target]
        others = [x for x in self.flow.predecessors(target) if x is not source and self.flow.in_degree(x)]
        return any(self.reaches(source, x) for x in others)

    def merge(self, kept: Tensor, other: Tensor) -> None:
        kept, other = self.leader[kept], self.leader[other]
        self.flow.add_edges_from((x, kept) for x in list(self.flow.predecessors(other)) if x is not kept)
        self.flow.add_edges_from((kept, x) for x in list(self.flow.successors(other)) if x is not kept)
        self.flow.remove_node(other)
        first, last = sorted((self.order[kept], self.order[other]))
        self.straddled[first:last] = b"\1" * (last - first)
        self.leader.update(dict.fromkeys(self.members[other], kept))
        self.members[kept] += self.members.pop(other)

    def move(self, tensor: Tensor, reader: Tensor) -> None:
        """Into a group that its own already feeds."""
        self.of(tensor).remove(tensor)
        self.of(reader).append(tensor)
        self.leader[tensor] = self.leader[reader]

    def of(self, tensor: Tensor) -> list[Tensor]:
        return self.members[self.leader[tensor]]


class _Fuser:
    def __init__(
        self, graph: Graph, estimator: Estimator, placed: Tensors, cuts: Tensors, joins: Tensors, enabled: bool
    ) -> None:
        self.estimator, self.placed, self.cuts, self.joins, self.enabled = estimator, placed, cuts, joins, enabled
        self.flow = graph.dataflow()
        self.groups = _Groups(self.flow)
        self.order = self.groups.order

    def units(self) -> list[Unit]:
        computed = [tensor for tensor in self.flow if tensor.family not in (None, Family.VIEW)]
        for tensor in computed:
            if self.enabled and tensor.family == Family.MAP:
                self._join_producers(tensor)
        for tensor in computed if self.enabled else ():
            self._widen_late(tensor)
        stages = [self._stage(self.groups.of(x)) for x in computed if self.groups.leader[x] is x]
        by_leader = {}
        for chain in self._chains(stages):
            for unit in self._cheapest_units(chain):
                for earlier, later in pairwise(unit.stages):
                    self.groups.merge(earlier.tensors[0], later.tensors[0])
                by_leader[self.groups.leader[unit.stages[0].tensors[0]]] = unit
        latest = {leader: max(map(self.order.__getitem__, group)) for leader, group in self.groups.members.items()}
        ordered = nx.lexicographical_topological_sort(self.groups.flow, key=latest.__getitem__)
        return [by_leader[leader] for leader in ordered if leader in by_leader]

    def _join_producers(self, tensor: Tensor) -> None:
        """Put a map in its producers' stages, trying the latest heavy one first."""
        producers = [x for x in tensor.inputs if x.family not in (None, Family.VIEW)]
        for x in sorted(producers, key=lambda x: (self._stage(self.groups.of(x)).heavy is None, -self.order[x])):
            theirs, ours = self.groups.of(x), self.groups.of(tensor)
            if theirs is not ours and self._can_share_registers(theirs, ours):
                self.groups.merge(x, tensor)

    def _widen_late(self, tensor: Tensor) -> None:
        """A map that only makes its input's elements larger moves to the stage that reads it, so less is stored."""
        if tensor.family != Family.MAP or len(tensor.inputs) > 1 or tensor in self.placed or tensor in self.cuts:
            return
        (x,), own, readers = tensor.inputs, self.groups.of(tensor), list(self.flow.successors(tensor))
        if x not in own or x in self.cuts or item_size(x.dtype) >= item_size(tensor.dtype) or not readers:
            return
        theirs = self.groups.of(readers[0])
        fits = theirs is not own and theirs[0].type.shape == tensor.type.shape and len(theirs) < MAX_MAPS
        if fits and not needs_scalars([tensor]) and all(y.family == Family.MAP and y in theirs for y in readers):
            self.groups.move(tensor, readers[0])

    def _can_share_registers(self, a: list[Tensor], b: list[Tensor]) -> bool:
        both = a + b
        heavy = [x for x in both if x.family != Family.MAP]
        crossing = [x for readers, group in ((a, b), (b, a)) for reader in readers for x in reader.inputs if x in group]
        return (
            a[0].type.shape == b[0].type.shape
            and len(heavy) <= 1
            and len(both) <= MAX_MAPS
            and not any(x in both for tensor in heavy for x in tensor.inputs)
            and not any(x in self.cuts for x in crossing)
            and not (heavy and needs_scalars(both) != needs_scalars(heavy))
            and not (self.groups.has_detour(a[0], b[0]) or self.groups.has_detour(b[0], a[0]))
        )

    def _stage(self, group: list[Tensor]) -> Stage:
        maps = sorted((x for x in group if x.family == Family.MAP), key=self.order.__getitem__)
        return Stage(next((x for x in group if x.family != Family.MAP), None), tuple(maps))

    def _chains(self, stages: list[Stage]) -> Iterator[list[Stage]]:
        stage_of = {tensor: stage for stage in stages for tensor in stage.tensors}
        following: dict[Stage, Stage] = {}
        for stage in stages:
            if self.enabled and stage.feed in stage_of and stage.feed not in self.cuts:
                following.setdefault(stage_of[stage.feed], stage)
        fed = set(following.values())
        for stage in stages:
            if stage not in fed:
                chain = [stage]
                while chain[-1] in following:
                    chain.append(following[chain[-1]])
                yield chain

    def _cheapest_units(self, chain: list[Stage]) -> list[Unit]:
        best: list[tuple[float, list[Unit]]] = [(0.0, [])]
        refusals: dict[tuple[int, int], str] = {}
        for end in range(1, len(chain) + 1):
            options = []
            for start in range(max(0, end - MAX_STAGES), end):
                unit = self._unit(chain[start:end])
                cost = self._obstacle(unit) or self.estimator.cost(unit)
                if isinstance(cost, Declined):
                    refusals[start, end] = cost.reason
                else:
                    cost += UNWANTED_CUT * (chain[start].feed in self.joins)
                    options.append((best[start][0] + cost, [*best[start][1], unit]))
            best.append(min(options, key=lambda option: option[0]))
        units, start = [], 0
        for unit in best[-1][1]:
            end = start + len(unit.stages)
            if end == len(chain):
                reason: str = self._why_chain_ends(unit)
            else:
                reason = refusals.get((start, end + 1), Stop.LENGTH if len(unit.stages) == MAX_STAGES else Stop.COST)
            units.append(replace(unit, stop_reason=str(reason)))
            start = end
        return units

    def _unit(self, stages: Sequence[Stage]) -> Unit:
        inside = {tensor for stage in stages for tensor in stage.tensors}
        stored = (x for x in inside if x in self.placed or any(y not in inside for y in self.flow.successors(x)))
        return Unit(tuple(stages), frozenset(stored))

    def _obstacle(self, unit: Unit) -> Declined | None:
        first, shortcuts, storing = unit.stages[0].tensors[0], unit.shortcuts, False
        for earlier, later in pairwise(unit.stages):
            outside = (x for x in later.operands if x.component and (x, later) not in shortcuts)
            if any(self.groups.reaches(first, x) for x in outside):
                return Declined(Stop.OPERAND)
            storing = storing or not unit.stored.isdisjoint(earlier.tensors)
            if storing and not all(slide.is_partition for slide in later.slides or ()):
                return Declined(Stop.BRANCH)
        return None

    def _why_chain_ends(self, unit: Unit) -> Stop:
        tensors = unit.stages[-1].tensors
        readers = [y for x in tensors for y in self.flow.successors(x) if y not in tensors]
        if not self.enabled:
            return Stop.OFF
        if any(x in self.cuts for x in tensors):
            return Stop.ASKED
        if all(y in self.placed and y.family == Family.VIEW and not self.flow.out_degree(y) for y in readers):
            return Stop.END
        return Stop.TAKEN if any(y.family == Family.MAP for y in readers) else Stop.NO_WINDOW
