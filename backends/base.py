"""What every backend can do with a program that it has built."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from dynfuse.ir.errors import Error
from dynfuse.ir.types import Array


class WorkGroupTooLarge(Error):
    """A kernel needs so many registers that the device runs at most `limit` of its work-items together."""

    limit: int


class Executable(ABC):
    """`ports` are the program's inputs and then its outputs: dense, aligned, and already checked."""

    @abstractmethod
    def run(self, ports: Sequence[Array]) -> None:
        """One inference. Any number of threads may call this at once."""

    @abstractmethod
    def time_kernels(self, ports: Sequence[Array], repeats: int) -> Array:
        """Seconds, as (repeats, kernels), from inside whole inferences."""

    def run_if_on_device(self, inputs: Sequence[Any]) -> list[Any] | None:
        """The outputs, if the inputs are device arrays that the kernels can use just as they are."""
        return None

    def run_kernel(self, index: int, tensors: Sequence[Array], window: Sequence[int]) -> None:
        """One kernel alone, on part of its window."""
        raise Error("only a CPU kernel has a window; compile for a target such as 'cpu' to run one alone")
