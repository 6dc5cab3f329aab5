"""Default settings of GPU convolutions, by GPU family and class of data type.

The Mali rows are the Arm Compute Library's choices. The others are ours.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from dynfuse.ir.components.contractions import Gemm
from dynfuse.ir.components.stencils import DepthwiseConv2d
from dynfuse.ir.dag import Tensor
from dynfuse.ir.machine import Gpu
from dynfuse.ir.settings import DepthwiseConv2dSettings, DirectConv2dSettings
from dynfuse.ir.types import BYTES, FLOATS, TensorType, item_size
from dynfuse.ir.window import Slide

BIFROST = ("g31", "g51", "g51big", "g51lit", "g52", "g52lit", "g71", "g72", "g76")
VALHALL = ("g57", "g68", "g77", "g78", "g78ae", "g310", "g510", "g610", "g615", "g710", "g715")
MOST_FLOAT_SUMS = 24  # that leave room for a window's operands and addresses in a Mali thread's 64 registers
TEXEL = 4  # elements in a pixel of an RGBA image


def family(gpu: Gpu) -> str:
    """One of "midgard", "bifrost", "valhall", "5th_gen", "nvidia", "adreno" and "generic"."""
    name, model = gpu.name.lower(), _mali_model(gpu)
    if model.startswith("t"):
        return "midgard"
    if model:
        return "bifrost" if model in BIFROST else "valhall" if model in VALHALL else "5th_gen"
    if "nvidia" in name or "cl_nv_device_attribute_query" in gpu.features:
        return "nvidia"
    return "adreno" if "adreno" in name else "generic"


def _mali_model(gpu: Gpu) -> str:
    found = re.search(r"(?:mali|immortalis)-([gt]\d+[a-z]*)", gpu.name.lower())
    return found[1] if found else ""


class Traits(NamedTuple):
    """What a GPU does well in OpenCL C itself. NVIDIA's other instructions are reached through PTX."""

    half: bool = False
    dot: bool = False  # of four bytes
    fma: bool = True
    mad: bool = False  # a multiply and an add, each rounded, in one instruction


def traits(gpu: Gpu) -> Traits:
    own = family(gpu)
    if own == "nvidia":
        return Traits()
    is_new_mali = own in ("valhall", "5th_gen") or _mali_model(gpu) in ("g52", "g52lit", "g76")
    return Traits(
        half="cl_khr_fp16" in gpu.features,
        dot=is_new_mali or any("integer_dot_product" in feature for feature in gpu.features),
        fma=own not in ("midgard", "adreno"),  # their compilers build `fma` from other instructions
        mad=own == "adreno",
    )


def dtype_class(dtype: str) -> str:
    """The table's column. Wider integers fill registers as float32 does, so they share its tiles."""
    return "int8" if dtype in BYTES else "f16" if item_size(dtype) == 2 else "f32"


@dataclass(frozen=True)
class Problem:
    """What a convolution's tile depends on."""

    pixels: int
    outputs: int
    depth: int
    pointwise: bool

    @property
    def even_step(self) -> int:
        """The longest step over input channels that leaves no remainder, and at least 4."""
        return max(math.gcd(self.depth, 16), 4)


Tile = tuple[int, int, int]  # m0, n0, k0
Chooser = Callable[[Problem], Tile]


def _mali_int8(p: Problem) -> Tile:
    return 4 if p.outputs > 16 else 1, 4, 16


def _bifrost_f32(p: Problem) -> Tile:
    return 2 if p.outputs > 16 else 1, 4, 8


def _bifrost_f16(p: Problem) -> Tile:
    return 4 if p.outputs > 16 else 1, 4, 8


def _g57_f32(p: Problem) -> Tile:
    if p.outputs <= 4:
        return 1, 1 if p.pointwise else p.outputs, 16
    return (1, 1, 16) if p.pixels == 1 else (4, 2, 8) if p.pixels < 64 else (4, 4, 4)


def _g57_f16(p: Problem) -> Tile:
    if p.outputs <= 4:
        return (2, 1, 16) if p.pointwise else (1, p.outputs, 16)
    if p.pixels < 64:
        return _g57_f32(p)
    return (4, 8, 8) if p.outputs > 16 else (8, 4, 4)


def _valhall_f32(p: Problem) -> Tile:
    if p.outputs <= 4:
        return 1, (4 if p.outputs == 4 else 1) if p.pointwise else 2, 16
    return (1, 1, 16) if p.pixels < 64 else (4, 4, 4)


def _valhall_f16(p: Problem) -> Tile:
    if p.outputs <= 4:
        return 1, 1 if p.pointwise and p.outputs < 4 else p.outputs, p.even_step
    if p.pixels < 64:
        return 1, 1, p.even_step
    if p.outputs < 16:
        return 2, 8, p.even_step
    return 6 if p.pixels // 6 > 24000 else 5, 8, 4


def _register_tile(most_pixels: int, most_outputs: int, most_depth: int) -> Chooser:
    """Up to this tile: less for a small result, which would otherwise have too few work items."""

    def choose(p: Problem) -> Tile:
        m0 = most_pixels if p.pixels >= 64 else 2 if p.pixels >= 16 else 1
        n0 = most_outputs if p.outputs % most_outputs == 0 and p.pixels >= 64 else min(p.outputs, 4)
        return m0, n0, min(p.even_step, most_depth)

    return choose


def _row(f32: Chooser, f16: Chooser, int8: Chooser) -> Mapping[str, Chooser]:
    return {"f32": f32, "f16": f16, "int8": int8}


# By family, or by model where one differs from its family.
DIRECT_CONV = {
    **dict.fromkeys(("midgard", "bifrost"), _row(_bifrost_f32, _bifrost_f16, _mali_int8)),
    **dict.fromkeys(("valhall", "5th_gen"), _row(_valhall_f32, _valhall_f16, _mali_int8)),
    "g57": _row(_g57_f32, _g57_f16, _mali_int8),
    "nvidia": _row(_register_tile(4, 8, 4), _register_tile(4, 8, 8), _register_tile(4, 8, 16)),
    "adreno": _row(_register_tile(4, 4, 4), _register_tile(4, 8, 4), _register_tile(4, 4, 16)),
    "generic": _row(_register_tile(4, 4, 4), _register_tile(4, 4, 4), _register_tile(4, 4, 16)),
}


def defaults(
    gpu: Gpu, tensor: Tensor, storage: str = "", is_fused: bool = False
) -> DepthwiseConv2dSettings | DirectConv2dSettings:
    """For the convolution or GEMM that computes `tensor`, with its input kept as `storage`."""
    component, (x, weights, *_) = tensor.component, tensor.input_types
    if storage in ("float16", "bfloat16"):
        x = TensorType(x.shape, "float16")
    if isinstance(component, DepthwiseConv2d):
        return depthwise(gpu, x, weights, tensor.type, component.slides(x, weights)[1])
    if isinstance(component, Gemm):
        weights = TensorType((weights.shape[-1], 1, 1, weights.shape[-2]), weights.dtype)
    settings = direct_conv(gpu, x, weights, tensor.type)
    if family(gpu) == "nvidia":
        return settings
    if x.dtype != tensor.inputs[0].dtype and weights.shape[1:3] != (1, 1):  # the column counts on sums in half
        settings = replace(settings, m0=min(settings.m0 or 1, MOST_FLOAT_SUMS // (settings.n0 or 1)))
    if is_fused:  # a long step suits the table's own tile, and leaves no room for a wider one
        return replace(settings, k0=min(settings.k0 or 1, 16 if x.dtype in BYTES else 4))
    return settings


def direct_conv(gpu: Gpu, x: TensorType, weights: TensorType, result: TensorType) -> DirectConv2dSettings:
    """Every field filled in. `weights` are (out, kh, kw, in)."""
    outputs, height, width, depth = weights.shape
    problem = Problem(math.prod(result.shape[-3:-1]), outputs, depth, height == width == 1)
    row = DIRECT_CONV.get(_mali_model(gpu)) or DIRECT_CONV[family(gpu)]
    m0, n0, k0 = row[dtype_class(x.dtype)](problem)
    return DirectConv2dSettings(
        m0=m0,
        n0=n0,
        k0=k0,
        export_input_to_cl_image=False,
        export_weights_to_cl_image=_prefers_image(gpu, weights),
        export_output_to_cl_image=False,
    )


def depthwise(
    gpu: Gpu, x: TensorType, weights: TensorType, result: TensorType, columns: Slide
) -> DepthwiseConv2dSettings:
    """Every field filled in. `weights` are (kh, kw, channels * multiplier)."""
    channels, column = result.shape[-1], dtype_class(x.dtype)
    multiplier = channels // x.shape[-1]
    image = _prefers_image(gpu, weights) and weights.shape[:2] != (1, 1) and (multiplier == 1 or multiplier % 4 == 0)
    if column == "int8":
        n0, m0 = (4, 2) if multiplier == 1 else (1, 1)
    else:
        widest = math.gcd(multiplier, 4) if multiplier > 1 else 8 if column == "f16" and not image else 4
        n0 = _shrunk(widest, channels)
        if not 1 < columns.size < 9:
            m0 = 1
        elif column == "f32" or _mali_model(gpu) == "g77":
            m0 = 2
        else:
            m0 = 5 if columns.input % 5 == 0 else 4
    return DepthwiseConv2dSettings(
        n0=n0,
        m0=m0 if columns.stride == columns.dilation == 1 else 1,  # only then do neighbours share their loads
        export_input_to_cl_image=False,
        export_weights_to_cl_image=image,
        is_fma_available=traits(gpu).fma,
    )


def _shrunk(width: int, channels: int) -> int:
    return width if width <= channels else 3 if channels == 3 else _shrunk(width // 2, channels)


def image_obstacle(gpu: Gpu, x: TensorType) -> str | None:
    """Why a tensor cannot be an image whose rows are its last axis, or None if it can."""
    width, height = x.shape[-1] // TEXEL, math.prod(x.shape[:-1])
    if "images" not in gpu.features:
        return f"{gpu.name} has no images"
    if x.dtype not in FLOATS:
        return f"an image holds float32 or float16, not {x.dtype}"
    if x.shape[-1] % TEXEL:
        return f"its last axis must be a multiple of {TEXEL}, not {x.shape[-1]}"
    if width > gpu.max_image[0] or height > gpu.max_image[1]:
        return f"a {width} x {height} image is past {gpu.name}'s limit of {gpu.max_image[0]} x {gpu.max_image[1]}"
    return None


def _prefers_image(gpu: Gpu, weights: TensorType) -> bool:
    has_fast_textures = family(gpu) not in ("midgard", "nvidia", "generic") and _mali_model(gpu) != "g71"
    return has_fast_textures and image_obstacle(gpu, weights) is None
