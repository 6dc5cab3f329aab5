"""Kernel units: what the fuser hands to a scheduler."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from dynfuse.ir.dag import Tensor
from dynfuse.ir.program import Kernel
from dynfuse.ir.types import Array, Shape
from dynfuse.ir.window import Slide


@dataclass(frozen=True, eq=False)
class Stage:
    """At most one heavy component, and maps of its shape. They share registers.

    A stage with no heavy component holds the maps that come before one, or that stand alone.
    """

    heavy: Tensor | None
    maps: tuple[Tensor, ...]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.heavy, *self.maps) if self.heavy else self.maps

    @property
    def shape(self) -> Shape:
        return self.tensors[0].type.shape

    @property
    def feed(self) -> Tensor | None:
        """The input that an earlier stage may hand over."""
        return self.heavy.inputs[0] if self.heavy and self.slides else None

    @property
    def slides(self) -> tuple[Slide, Slide] | None:
        return self.heavy.component.slides(*self.heavy.input_types) if self.heavy and self.heavy.component else None

    @property
    def is_channelwise(self) -> bool:
        return bool(self.heavy and self.heavy.component and self.heavy.component.is_channelwise)

    @property
    def has_window(self) -> bool:
        """Whether a result depends on where its pixel lies."""
        return self.is_channelwise or not all(slide.is_point and not slide.is_padded for slide in self.slides or ())

    @property
    def operands(self) -> list[Tensor]:
        """What it reads besides its feed and its own tensors."""
        read = [x for tensor in self.maps for x in tensor.inputs if x not in self.tensors]
        return read + list(self.heavy.inputs[bool(self.feed) :] if self.heavy else ())


def needs_scalars(tensors: Iterable[Tensor]) -> bool:
    """No target has vectors of int64, so computing these would slow all that shares their registers."""
    return any(x.dtype == "int64" for tensor in tensors for x in (tensor, *tensor.inputs))


@dataclass(frozen=True, eq=False)
class Unit:
    """Stages that become one kernel. Each hands its successor that one's `feed`; only `stored` reaches memory."""

    stages: tuple[Stage, ...]
    stored: frozenset[Tensor]
    stop_reason: str = ""

    @cached_property
    def shortcuts(self) -> list[tuple[Tensor, Stage]]:
        """Feeds that a stage's maps read as well, each with that stage. Only sliding by one pixel lies between them."""
        found, near = [], list[Tensor | None]()
        for stage in self.stages[1:]:
            keeps_pixels = all(slide.stride == 1 and slide.input == slide.output for slide in stage.slides or ())
            near = [*near, stage.feed] if keeps_pixels else []
            read = (x for tensor in stage.maps for x in tensor.inputs)
            found += [(x, stage) for x in read if x in near and x.type.shape == stage.shape]
        return found


@dataclass(frozen=True)
class Place:
    """Where a tensor's elements lie in a dense `root`, in elements."""

    root: Tensor
    offset: int
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Declined:
    reason: str


@dataclass(frozen=True)
class Leg:
    """A GPU kernel as a function, which can share a launch with its neighbours."""

    function: str
    local_bytes: int
    options: tuple[str, ...]  # which those neighbours must have too


@dataclass(frozen=True)
class Draft:
    """A kernel before the memory plan: its `roots` and `weights` have no addresses yet."""

    kernel: Kernel
    roots: Mapping[Tensor, bool]  # the tensor arguments, and whether each is written
    weights: Array
    leg: Leg | None = None


class Estimator(Protocol):
    def cost(self, unit: Unit) -> float | Declined:
        """In cycles, or any other measure that adds up. A unit of one stage is never declined."""
