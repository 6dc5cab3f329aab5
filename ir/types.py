"""Element types, quantisation and tensor types."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from dynfuse.ir.errors import Error, require

Array = NDArray[Any]
Shape = tuple[int, ...]

UNKNOWN = -1  # a dimension that is not known until the graph is given its inputs' shapes
MAX_ELEMENTS = 2**31 - 2**16  # kernels index with 32 bits, and a tile may overhang its tensor
MAX_RANK = 16

FLOATS = ("float32", "float16")
BYTES = ("uint8", "int8")
QUANTIZED = (*BYTES, "int16")
DTYPES = (*FLOATS, *QUANTIZED, "int32", "int64")


def dtype_name(dtype: DTypeLike) -> str:
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    require(name in DTYPES, f"dtype {name} is not supported; use one of {', '.join(DTYPES)}")
    return name


def item_size(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


def is_float(dtype: str) -> bool:
    return "float" in dtype


def integer_range(dtype: str) -> tuple[int, int]:
    limits = np.iinfo(dtype)
    return int(limits.min), int(limits.max)


def working_dtype(dtype: str) -> str:
    """The type that arithmetic on `dtype` is done in."""
    return "float32" if is_float(dtype) else "int64" if dtype == "int64" else "int32"


@dataclass(frozen=True, init=False)
class Quant:
    """real = scale * (stored - zero_point). Either may be one number, or one for each index of `axis`.

    With no `axis`, several values lie on the output-channel axis of weights, and on the last axis of other tensors.
    """

    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...]
    axis: int | None

    def __init__(self, scale: ArrayLike, zero_point: ArrayLike = 0, axis: int | None = None) -> None:
        scales, zeros = np.ravel(scale), np.ravel(zero_point)
        if not (scales.size and scales.dtype.kind in "fiu"):  # `require` would print every array, which is slow
            raise Error(f"a scale must be a number, not {scale!r}")
        bad = scales[~(np.isfinite(scales) & (scales > 0))]
        require(not bad.size, f"a scale must be positive and finite, not {bad[:1].tolist()}")
        if not (zeros.size and zeros.dtype.kind in "iu"):
            raise Error(f"a zero point must be an integer, not {zero_point!r}")
        require(
            1 in (scales.size, zeros.size) or scales.size == zeros.size,
            f"{scales.size} scales do not go with {zeros.size} zero points",
        )
        object.__setattr__(self, "scale", float(scales[0]) if scales.size == 1 else tuple(map(float, scales)))
        object.__setattr__(self, "zero_point", int(zeros[0]) if np.all(zeros == zeros[0]) else tuple(map(int, zeros)))
        object.__setattr__(self, "axis", axis if self.channels > 1 else None)

    @property
    def scales(self) -> Array:
        return np.atleast_1d(np.asarray(self.scale, np.float64))

    @property
    def zero_points(self) -> Array:
        return np.atleast_1d(np.asarray(self.zero_point, np.int64))

    @property
    def channels(self) -> int:
        return max(len(value) if isinstance(value, tuple) else 1 for value in (self.scale, self.zero_point))

    def along(self, axis: int | None) -> "Quant":
        return Quant(self.scale, self.zero_point, axis)

    def spread(self, values: Array, rank: int) -> Array:
        """Shape `values` (the scales or the zero points) to broadcast against a tensor of this rank."""
        if values.size == 1:
            return values.reshape(())
        return values.reshape(-1, *[1] * (0 if self.axis is None else rank - 1 - self.axis % rank))


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: str
    quant: Quant | None = None

    def __post_init__(self) -> None:
        require(self.rank <= MAX_RANK, f"rank {self.rank} is past the limit of {MAX_RANK}")
        require(all(size >= UNKNOWN for size in self.shape), f"shape {self.shape} has a negative size")
        elements = math.prod(max(size, 1) for size in self.shape)
        require(elements <= MAX_ELEMENTS, f"shape {self.shape} is past the limit of {MAX_ELEMENTS} elements")
        if self.quant is None:
            return
        require(not is_float(self.dtype), f"a {self.dtype} tensor cannot have a quantisation")
        low, high = integer_range(self.dtype)
        zeros = self.quant.zero_points
        require(
            low <= zeros.min() and zeros.max() <= high,
            f"zero point {self.quant.zero_point} is outside {self.dtype}'s range of {low} to {high}",
        )
        if self.quant.axis is not None:
            self.check_quant_axis(self.quant.axis)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if size == UNKNOWN else str(size) for size in self.shape)}]"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * item_size(self.dtype)

    @property
    def is_static(self) -> bool:
        return UNKNOWN not in self.shape

    @property
    def zero_point(self) -> int:
        """The one stored value that means zero."""
        zero = self.quant.zero_point if self.quant else 0
        if isinstance(zero, tuple):
            raise Error("this tensor needs one zero point, not one for each channel")
        return zero

    @property
    def scale(self) -> float:
        if self.quant is None or isinstance(self.quant.scale, tuple):
            raise Error(f"this {self} tensor needs a quantisation with one scale")
        return self.quant.scale

    def check_quant_axis(self, axis: int) -> None:
        """Refuse a per-channel quantisation that does not lie on `axis`."""
        if self.quant is None or self.quant.channels == 1:
            return
        axis = normal_axis(axis, self.rank)
        stated = axis if self.quant.axis is None else normal_axis(self.quant.axis, self.rank)
        require(stated == axis, f"per-channel scales must lie on axis {axis}, not {stated}")
        require(
            sizes_agree(self.shape[axis], self.quant.channels),
            f"{self.quant.channels} scales do not fit axis {axis} of {self}",
        )

    def with_shape(self, shape: Sequence[int]) -> "TensorType":
        return replace(self, shape=tuple(shape))


def normal_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def sizes_agree(a: int, b: int) -> bool:
    return a == b or UNKNOWN in (a, b)


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        known = set(sizes) - {1, UNKNOWN}
        require(len(known) <= 1, f"shapes {' and '.join(map(str, shapes))} do not broadcast")
        result.append(known.pop() if known else min(sizes))
    return tuple(result)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple
