"""What every component states: its family, its result type and the input that an output needs."""

import enum
from abc import ABC, abstractmethod
from typing import ClassVar

from dynfuse.ir.errors import Error, require
from dynfuse.ir.types import TensorType
from dynfuse.ir.window import Slide


class Family(enum.Enum):
    MAP = "map"
    STENCIL = "stencil"
    CONTRACTION = "contraction"
    REDUCTION = "row reduction"
    VIEW = "view"

    @property
    def is_heavy(self) -> bool:
        return self not in (Family.MAP, Family.VIEW)


class Component(ABC):
    """An operator and its parameters. Subclasses are frozen dataclasses."""

    family: ClassVar[Family]
    input_counts: ClassVar[tuple[int, float]] = (1, 1)  # the fewest and the most
    groups: int = 1  # into which a contraction divides its channels

    @property
    @abstractmethod
    def kind(self) -> str:
        """The operator's short name."""

    @abstractmethod
    def result_type(self, *inputs: TensorType) -> TensorType:
        """Raises `Error` if the inputs do not suit this component."""

    def validate(self, *inputs: TensorType) -> list[str]:
        """The problems with these inputs. It raises nothing and changes nothing."""
        fewest, most = self.input_counts
        if not fewest <= len(inputs) <= most:
            return [f"{self.kind} cannot take {len(inputs)} inputs"]
        try:
            self.result_type(*inputs)
        except Error as problem:
            return [str(problem)]
        return []

    def slides(self, *inputs: TensorType) -> tuple[Slide, Slide] | None:
        """The rows and columns of the first input that each output reads, if they form a regular window."""
        return None

    @property
    def is_channelwise(self) -> bool:
        """Whether an output channel reads only the same channel of the first input."""
        return False


def require_image(x: TensorType) -> None:
    require(x.rank == 4, f"the input must be (batch, height, width, channels), not {x}")


def pointwise(x: TensorType) -> tuple[Slide, Slide]:
    """The window of a component that reads one pixel for each pixel."""
    height, width = (1, 1, *x.shape[:-1])[-2:]
    return Slide(height, height), Slide(width, width)
