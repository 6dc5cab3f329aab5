"""Settings objects. Fields keep the Arm Compute Library's names, and `None` means "choose for this target"."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dynfuse.ir.errors import require
from dynfuse.ir.types import QUANTIZED, Array, dtype_name, integer_range

VECTOR_SIZES = (1, 2, 3, 4, 8, 16)
PIXEL_COUNTS = tuple(range(1, 9))
ROUNDINGS = ("double", "single", "float", "float_away", "integer")


def _check_tile(field: str, value: int | None, allowed: tuple[int, ...]) -> None:
    require(value is None or value in allowed, f"{field}={value!r} must be None or one of {allowed}")


@dataclass(frozen=True)
class DepthwiseConv2dSettings:
    n0: int | None = None
    m0: int | None = None
    export_input_to_cl_image: bool | None = None
    export_weights_to_cl_image: bool | None = None
    fast_relaxed_math: bool = False
    is_fma_available: bool | None = None

    def __post_init__(self) -> None:
        _check_tile("n0", self.n0, VECTOR_SIZES)
        _check_tile("m0", self.m0, PIXEL_COUNTS)


@dataclass(frozen=True)
class DirectConv2dSettings:
    m0: int | None = None
    n0: int | None = None
    k0: int | None = None
    export_input_to_cl_image: bool | None = None
    export_weights_to_cl_image: bool | None = None
    export_output_to_cl_image: bool | None = None
    fast_relaxed_math: bool = False

    def __post_init__(self) -> None:
        _check_tile("m0", self.m0, PIXEL_COUNTS)
        _check_tile("n0", self.n0, VECTOR_SIZES)
        _check_tile("k0", self.k0, VECTOR_SIZES)


@dataclass(frozen=True)
class OutputStage:
    """Scales int32 sums down to 8 or 16 bits. `multiplier` and `shift` may have one value for each channel.

    An integer multiplier stands for `multiplier / 2**31`, and a positive shift moves right. `min = max = 0` does
    not clamp. The roundings are in docs/numerics.md.
    """

    multiplier: Any
    shift: Any = 0
    offset: int = 0
    min: int = 0
    max: int = 0
    dtype: str = "uint8"
    rounding: str = "double"

    def __post_init__(self) -> None:
        multipliers, shifts = np.ravel(self.multiplier), np.ravel(self.shift)
        object.__setattr__(self, "dtype", dtype_name(self.dtype))
        require(self.dtype in QUANTIZED, f"an output stage gives {', '.join(QUANTIZED)}, not {self.dtype}")
        require(self.rounding in ROUNDINGS, f"rounding {self.rounding!r} must be one of {', '.join(ROUNDINGS)}")
        if multipliers.dtype.kind == "f":
            require(self.rounding.startswith("float"), f"{self.rounding} rounding needs an integer multiplier")
            require(np.all(np.abs(multipliers) <= np.finfo(np.float32).max), "a multiplier must be a finite float32")
        else:
            require(_fits_int32(multipliers), f"multiplier {self.multiplier!r} must be an int32")
        least = 0 if self.rounding == "integer" else -31
        require(_fits_int32(shifts) and shifts.min() >= least, f"shift {self.shift!r} must be an integer >= {least}")
        require(
            1 in (multipliers.size, shifts.size) or multipliers.size == shifts.size,
            f"{multipliers.size} multipliers do not go with {shifts.size} shifts",
        )
        for field in ("offset", "min", "max"):
            value = getattr(self, field)
            require(np.ndim(value) == 0 and _fits_int32(np.ravel(value)), f"{field}={value!r} must be an int32")
            object.__setattr__(self, field, int(value))
        low, high = integer_range(self.dtype)
        require(
            low <= self.min <= self.max <= high,
            f"min={self.min} and max={self.max} must be in order and within {self.dtype}'s {low} to {high}",
        )
        require(
            self.rounding == "integer" or abs(self.offset) < 2**23, f"offset={self.offset} must be smaller than 2**23"
        )
        for field, values in (("multiplier", multipliers), ("shift", shifts)):
            object.__setattr__(self, field, values.item() if values.size == 1 else tuple(values.tolist()))

    @staticmethod
    def from_scale(scale: ArrayLike, offset: int = 0, dtype: str = "uint8", rounding: str = "double") -> "OutputStage":
        """The stage that multiplies by a real `scale`."""
        require(rounding != "integer", "integer rounding takes its multiplier and shift as given")
        if rounding.startswith("float"):
            return OutputStage(np.asarray(scale, np.float32), 0, offset, dtype=dtype, rounding=rounding)
        multipliers, shifts = zip(*map(fixed_point, np.ravel(scale).tolist()), strict=True)
        return OutputStage(multipliers, shifts, offset, dtype=dtype, rounding=rounding)

    @property
    def bounds(self) -> tuple[int, int]:
        return integer_range(self.dtype) if self.min == self.max == 0 else (self.min, self.max)

    @property
    def channels(self) -> int:
        return max(int(np.size(self.multiplier)), int(np.size(self.shift)))

    @property
    def float_scale(self) -> Array:
        multiplier = np.asarray(self.multiplier)
        fraction_bits = 0 if multiplier.dtype.kind == "f" else 31
        return np.asarray(np.ldexp(multiplier.astype(np.float64), -fraction_bits - np.asarray(self.shift)), np.float32)


def fixed_point(scale: float) -> tuple[int, int]:
    """(multiplier, right shift) with scale = multiplier / 2**31 / 2**shift."""
    fraction, exponent = math.frexp(scale)
    multiplier = math.floor(fraction * 2**31 + 0.5)
    return (multiplier // 2, -exponent - 1) if multiplier == 2**31 else (multiplier, -exponent)


def _fits_int32(values: Array) -> bool:
    return bool(values.size and values.dtype.kind in "iu" and values.min() >= -(2**31) and values.max() < 2**31)


ConvSettings = DirectConv2dSettings
Settings = DepthwiseConv2dSettings | ConvSettings
