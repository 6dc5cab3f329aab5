"""Settings objects. Fields keep the Arm Compute Library's names, and `None` means "choose for this target"."""

import math
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dynfuse.ir.components.maps import Activation
from dynfuse.ir.errors import require
from dynfuse.ir.types import QUANTIZED, Array, dtype_name, integer_range
from dynfuse.ir.weight_formats import WeightFormat
from dynfuse.ir.window import Padding, Pair, Window, integers

VECTOR_SIZES = (1, 2, 3, 4, 8, 16)
PIXEL_COUNTS = tuple(range(1, 9))
ROUNDINGS = ("double", "single", "float", "float_away", "integer")
METHODS = ("im2col", "indirect", "conv")


def _check_tile(settings: object, field: str, allowed: tuple[int, ...]) -> None:
    if (value := getattr(settings, field)) is not None:
        is_whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
        require(is_whole and value in allowed, f"{field}={value!r} must be None or one of {allowed}")
        object.__setattr__(settings, field, int(value))


def _check_flags(settings: Any) -> None:
    for field in fields(settings):
        value = getattr(settings, field.name)
        if field.type is bool or (field.type == bool | None and value is not None):
            require(isinstance(value, bool | np.bool_), f"{field.name}={value!r} must be True or False")


@dataclass(frozen=True)
class DepthwiseConv2dSettings:
    n0: int | None = None
    m0: int | None = None
    export_input_to_cl_image: bool | None = None
    export_weights_to_cl_image: bool | None = None
    fast_relaxed_math: bool = False
    is_fma_available: bool | None = None

    def __post_init__(self) -> None:
        _check_tile(self, "n0", VECTOR_SIZES)
        _check_tile(self, "m0", PIXEL_COUNTS)
        _check_flags(self)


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
        _check_tile(self, "m0", PIXEL_COUNTS)
        _check_tile(self, "n0", VECTOR_SIZES)
        _check_tile(self, "k0", VECTOR_SIZES)
        _check_flags(self)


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


@dataclass(frozen=True)
class PadStrideInfo:
    """A GEMM's window over an image. The fields mean what `conv2d`'s arguments do."""

    stride: Pair = 1
    padding: Padding = "valid"
    ceil_mode: bool = False

    def __post_init__(self) -> None:
        _check_flags(self)
        for field in ("stride", "padding"):
            object.__setattr__(self, field, getattr(self.window, field))

    @property
    def window(self) -> Window:
        return Window.of(self.stride, 1, self.padding, self.ceil_mode)


@dataclass(frozen=True)
class GemmInfo:
    """How a GEMM, or a convolution done as one, reads its operands and finishes. See docs/components.md."""

    method: str | None = None
    ps_info: PadStrideInfo | None = None
    activation_info: str | tuple[Any, ...] | None = None  # a name, or (name, a) or (name, a, b)
    output_stage: OutputStage | None = None
    negated_offsets: bool = False
    reinterpret_input_as_3d: bool = False
    depth_output_gemm3d: bool | int = False  # or the result's height
    padding_top: int = 0
    padding_left: int = 0
    padding_value: float = 0.0
    fast_mode: bool = False
    fixed_format: bool = False
    weight_format: str = "UNSPECIFIED"
    reshape_b_only_on_first_run: bool = True
    transpose_b: bool = False

    def __post_init__(self) -> None:
        _check_flags(self)
        if self.method is not None:
            require(str(self.method).lower() in METHODS, f"method={self.method!r} must be None or one of {METHODS}")
            object.__setattr__(self, "method", self.method.lower())
        for field, wanted in (("ps_info", PadStrideInfo), ("output_stage", OutputStage)):
            value = getattr(self, field)
            require(value is None or isinstance(value, wanted), f"{field} takes a df.{wanted.__name__}, not {value!r}")
        if self.activation_info is not None:
            require(
                isinstance(self.activation_info, str | tuple) and self.activation,
                f"activation_info={self.activation_info!r} must be a name, (name, a) or (name, a, b)",
            )
        integers("padding_top and padding_left", (self.padding_top, self.padding_left), 2, least=0)
        require(
            isinstance(self.depth_output_gemm3d, int | np.integer) and self.depth_output_gemm3d >= 0,
            f"depth_output_gemm3d={self.depth_output_gemm3d!r} must be True, False or the result's height",
        )
        require(isinstance(self.padding_value, Real), f"padding_value={self.padding_value!r} must be a number")
        if not self.fixed_format:
            require(self.weight_format == "UNSPECIFIED", "weight_format has no effect without fixed_format=True")
            return
        WeightFormat.named(self.weight_format)
        require(not self.transpose_b, "transpose_b cannot go with fixed_format: pack B's transpose instead")
        require(
            self.reshape_b_only_on_first_run,
            "reshape_b_only_on_first_run=False cannot go with fixed_format, under which B is never repacked",
        )

    @property
    def activation(self) -> Activation | None:
        parts = (self.activation_info,) if isinstance(self.activation_info, str) else self.activation_info
        return Activation.of(*parts) if parts and len(parts) <= 3 else None

    def given(self, *names: str) -> list[str]:
        """Those of these fields that are not at their defaults."""
        return [name for name in names if getattr(self, name) != getattr(GemmInfo, name)]


ConvSettings = DirectConv2dSettings | GemmInfo
Settings = DepthwiseConv2dSettings | ConvSettings
