"""Fixed layouts of weights, named `OHWIo<P>i<Q>` as in the Arm Compute Library."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dynfuse.ir.errors import Error, require
from dynfuse.ir.types import Array, ceil_div

PACKED_RANK = 6
# For each block of input channels, the numbers of output channels that may be interleaved.
_INTERLEAVES = {
    1: (1, 2, 4, 8, 16, 32, 64, 128),
    2: (4, 8, 16, 32, 64),
    4: (4, 8, 16, 32, 64),
    8: (2, 4, 8, 16, 32, 64),
}


@dataclass(frozen=True)
class WeightFormat:
    """Weight (o, h, w, i) lies at `[o // P, h, w, i // Q, o % P, i % Q]`, for P = `interleave` and Q = `block`."""

    interleave: int = 1
    block: int = 1
    bf16: bool = False

    @staticmethod
    def named(name: str) -> "WeightFormat":
        require(
            name not in ("ANY", "UNSPECIFIED"),
            f"weight_format={name!r} is not a layout; df.weight_format(target) gives the one that a target wants",
        )
        if found := re.fullmatch(r"OHWI(?:o([0-9]{1,3}))?(?:i([0-9]))?(_bf16)?", str(name)):
            layout = WeightFormat(int(found[1] or 1), int(found[2] or 1), bool(found[3]))
            if layout.interleave in _INTERLEAVES.get(layout.block, ()) and (layout.block in (2, 4) or not layout.bf16):
                return layout
        raise Error(
            f"there is no weight format {name!r}; use OHWI, OHWIo2 to OHWIo128, OHWIo2i8 to OHWIo64i8, "
            "or OHWIo4 to OHWIo64 with i2, i4, i2_bf16 or i4_bf16"
        )

    def pack(self, weights: Array) -> Array:
        """From (..., O, H, W, I), padded with zeros. bf16 values are held as int16 bit patterns."""
        *leading, outputs, height, width, depth = weights.shape
        panels, blocks = ceil_div(outputs, self.interleave), ceil_div(depth, self.block)
        widths = [(0, -outputs % self.interleave), (0, 0), (0, 0), (0, -depth % self.block)]
        padded = np.pad(weights, [(0, 0)] * len(leading) + widths)
        split = padded.reshape(*leading, panels, self.interleave, height, width, blocks, self.block)
        packed = np.ascontiguousarray(np.moveaxis(split, -5, -2))
        return _to_bf16(packed) if self.bf16 else packed


def pack_weights(weights: ArrayLike, weight_format: str) -> Array:
    """A GEMM's (k, n) or a convolution's (out, kh, kw, in), laid out for `GemmInfo(fixed_format=True)`.

    A batch of matrices is (batch, k, n). float64 becomes float32.
    """
    array = np.asarray(weights)
    require(array.ndim in (2, 3, 4), f"weights must be (k, n), (batch, k, n) or (out, kh, kw, in), not {array.shape}")
    array = array.astype(np.float32) if array.dtype == np.float64 else array
    return WeightFormat.named(weight_format).pack(array if array.ndim == 4 else as_filters(array))


def as_filters(matrices: Array) -> Array:
    """(..., k, n) as 1x1 filters, (..., n, 1, 1, k)."""
    return matrices.swapaxes(-1, -2)[..., None, None, :]


def _to_bf16(values: Array) -> Array:
    """Rounded to nearest, ties to even."""
    require(values.dtype == np.float32, f"a _bf16 format packs float32 weights, not {values.dtype}")
    bits = np.where(np.isnan(values), np.float32("nan"), values).view(np.uint32)
    return np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(np.int16)


def from_bf16(patterns: Array) -> Array:
    return (patterns.astype(np.int32) << 16).view(np.float32)
