"""Sliding windows. Output sizes, padding, halos and ring depths all come from here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dynfuse.ir.errors import Error, require
from dynfuse.ir.index import Index
from dynfuse.ir.types import UNKNOWN, Array, ceil_div

Pair = int | Sequence[int]
Padding = str | Sequence[int]

MAX_SPAN = 2**20  # of a window, a stride or a padding


@dataclass(frozen=True)
class Slide:
    """A window along one axis of a tensor whose size is known."""

    input: int
    output: int
    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    def span(self, outputs: int = 1) -> int:
        """How many input positions `outputs` neighbouring outputs stretch over."""
        return (outputs - 1) * self.stride + (self.size - 1) * self.dilation + 1

    def source(self, output: Index, tap: Index | int = 0) -> Index:
        """The input position that an output's tap reads. It may lie in the padding."""
        return output * self.stride + tap * self.dilation - self.before

    @property
    def overhang(self) -> int:
        """Positions past the input's end that are read: with ceil rounding, more than `after`."""
        return max(0, self.span(self.output) - self.before - self.input)

    @property
    def is_padded(self) -> bool:
        return self.before > 0 or self.overhang > 0

    @property
    def is_point(self) -> bool:
        return self.size == self.stride == 1 and self.input == self.output

    @property
    def is_partition(self) -> bool:
        """Whether each input position belongs to exactly one output."""
        apart = self.output == 1 or self.span() == self.stride
        return apart and not self.is_padded and self.span(self.output) == self.input

    def taps(self) -> Array:
        """The input position of each output's each tap, which may lie outside the input."""
        starts = np.arange(self.output)[:, None] * self.stride - self.before
        return np.asarray(starts + np.arange(self.size) * self.dilation)

    def counts(self, with_padding: bool) -> Array:
        """For each output, the taps that lie in the input, or in the input and its stated padding."""
        taps = self.taps()
        low, high = (-self.before, self.input + self.after) if with_padding else (0, self.input)
        return np.asarray(((low <= taps) & (taps < high)).sum(axis=1))


@dataclass(frozen=True)
class Window:
    """How a window moves over the height and width of an NHWC tensor."""

    stride: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    padding: str | tuple[int, ...] = "valid"
    ceil_mode: bool = False

    @staticmethod
    def of(stride: Pair = 1, dilation: Pair = 1, padding: Padding = "valid", ceil_mode: bool = False) -> "Window":
        if padding_is_named := isinstance(padding, str):
            require(padding in ("valid", "same"), f'padding {padding!r} must be "valid", "same" or four numbers')
        return Window(
            integers("stride", stride, 2, least=1),
            integers("dilation", dilation, 2, least=1),
            str(padding) if padding_is_named else integers("padding (top, bottom, left, right)", padding, 4, least=0),
            bool(ceil_mode),
        )

    def slides(self, image: Sequence[int], kernel: Sequence[int]) -> tuple[Slide, Slide]:
        return self._slide(0, image[0], kernel[0]), self._slide(1, image[1], kernel[1])

    def _slide(self, axis: int, length: int, size: int) -> Slide:
        stride, dilation = self.stride[axis], self.dilation[axis]
        if UNKNOWN in (length, size):
            return Slide(length, UNKNOWN)
        span = (size - 1) * dilation + 1
        require(1 <= span <= MAX_SPAN, f"a window of {size} with dilation {dilation} must span 1 to {MAX_SPAN}")
        if self.padding == "same":
            total = max(0, (ceil_div(length, stride) - 1) * stride + span - length)
            before, after = total // 2, total - total // 2
        else:
            before, after = (0, 0) if isinstance(self.padding, str) else self.padding[2 * axis : 2 * axis + 2]
        room = length + before + after - span
        steps = ceil_div(room, stride) if self.ceil_mode and self.padding != "same" else room // stride
        require(
            steps >= 0 or length == 0,
            f"a window that spans {span} does not fit a padded {('height', 'width')[axis]} of {room + span}",
        )
        return Slide(length, max(steps + 1, 0), size, stride, dilation, before, after)


def integers(what: str, value: object, count: int, least: int) -> tuple[int, ...]:
    """`count` whole numbers, from that many or from one."""
    items: list[Any] = list(value) if isinstance(value, Sequence | np.ndarray) else [value] * count
    if len(items) != count or not all(isinstance(n, int | np.integer) and least <= n <= MAX_SPAN for n in items):
        raise Error(f"{what} must be {count} integers from {least} to {MAX_SPAN}, not {value!r}")
    return tuple(int(n) for n in items)
