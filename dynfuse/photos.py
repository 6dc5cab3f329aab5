"""Photos as a model's input, label files, and masks as pictures."""

import codecs
import colorsys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dynfuse.ir.errors import Error, require
from dynfuse.ir.program import Port
from dynfuse.ir.types import BYTES, Array, integer_range, is_float

if TYPE_CHECKING:
    from PIL.Image import Image

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
MAX_LABEL_BYTES = 16 << 20


@dataclass(frozen=True)
class Normalisation:
    """(pixel / 255 - mean) / deviation, with one number for all channels or one for each."""

    mean: Sequence[float]
    deviation: Sequence[float]

    def __call__(self, pixels: Array) -> Array:
        for values in (self.mean, self.deviation):
            require(len(values) in (1, pixels.shape[-1]), f"{list(values)} does not fit {pixels.shape[-1]} channels")
        require(all(self.deviation), "a deviation cannot be 0")
        return np.asarray((pixels / 255 - self.mean) / self.deviation)


NORMALISATIONS = {
    "imagenet": Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "signed": Normalisation((0.5,), (0.5,)),
    "unit": Normalisation((0.0,), (1.0,)),
    "none": Normalisation((0.0,), (1 / 255,)),
}


def image_axes(port: Port) -> str:
    """Such as "nchw": which axis is the batch, the height, the width and the channels."""
    for axes in ("nhwc", "nchw", "hwc", "chw"):
        if len(axes) == len(port.shape) and port.shape[axes.index("c")] in MODES:
            return axes
    require(
        len(port.shape) == 3 and (port.shape[0] == 1 or isinstance(port.shape[0], str)),
        f"input {port.name!r} has shape {port.shape}, which is not a picture's; give a .npy file",
    )
    return "nhw"


def read_photo(path: Path, mode: str) -> "Image":
    """Upright, and with anything transparent on white."""
    try:
        from PIL import Image, ImageOps, UnidentifiedImageError
    except ModuleNotFoundError:
        raise Error("reading photos needs Pillow; run: pip install 'dynfuse[all]'") from None
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as stored:
            photo = ImageOps.exif_transpose(stored)
            if photo.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
                photo = Image.fromarray((np.asarray(photo).clip(0, 65535) >> 8).astype(np.uint8))
            if photo.has_transparency_data and mode != "RGBA":
                photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
            return photo.convert(mode)
    except UnidentifiedImageError:
        raise Error(f"{path}: it is not a photo that Pillow knows, nor a .npy or .npz file") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as problem:
        raise Error(f"{path}: cannot read the photo: {problem}") from None


def photo_as_input(
    path: Path, port: Port, normalisation: Normalisation | None = None, *, crop: bool = False, bgr: bool = False
) -> Array:
    """Resized, laid out and scaled for `port`. An open height or width takes the photo's own."""
    axes = image_axes(port)
    sizes = {"n": 1, "c": 1} | {axis: n for axis, n in zip(axes, port.shape, strict=True) if isinstance(n, int)}
    require(all(sizes.values()), f"input {port.name!r} has the empty shape {port.shape}")
    photo = read_photo(path, MODES[sizes["c"]])
    from PIL import Image, ImageOps

    zoom = sizes["h"] / photo.height if "h" in sizes else sizes["w"] / photo.width if "w" in sizes else 1
    size = sizes.get("w", max(round(photo.width * zoom), 1)), sizes.get("h", max(round(photo.height * zoom), 1))
    photo = (ImageOps.fit if crop else Image.Image.resize)(photo, size, Image.Resampling.BILINEAR)
    pixels = np.asarray(photo).reshape(photo.height, photo.width, -1)
    if bgr and sizes["c"] > 1:
        pixels = pixels[..., [2, 1, 0, 3][: sizes["c"]]]
    batch = np.stack([_scaled(pixels, port, normalisation, axes)] * sizes["n"])
    absent = [axis for axis in "nhwc" if axis not in axes]
    moved = batch.transpose(["nhwc".index(axis) for axis in (*absent, *axes)])
    return np.ascontiguousarray(moved[(0,) * len(absent)])


def _scaled(pixels: Array, port: Port, normalisation: Normalisation | None, axes: str) -> Array:
    """By default an 8-bit input spans its type's range, and floats follow the custom of their layout's frameworks."""
    if normalisation is None and not is_float(port.dtype):
        return np.asarray(pixels.astype(int) + (integer_range(port.dtype)[0] if port.dtype in BYTES else 0), port.dtype)
    is_pytorch_like = axes.endswith("chw") and pixels.shape[-1] == 3
    real = (normalisation or NORMALISATIONS["imagenet" if is_pytorch_like else "signed"])(pixels)
    if is_float(port.dtype):
        return real.astype(port.dtype)
    steps = real / port.quant.scales + port.quant.zero_points if port.quant else real
    return np.asarray(np.clip(np.rint(steps), *integer_range(port.dtype)), port.dtype)


def read_labels(path: Path) -> list[str]:
    """One label a line. Empty lines before the first and after the last are not classes."""
    try:
        require(path.stat().st_size <= MAX_LABEL_BYTES, f"{path}: it is past the limit of 16 MiB for labels")
        is_wide = path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes
        text = path.read_text(encoding="utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        raise Error(f"{path}: it is not UTF-8 text; save the labels as UTF-8") from None
    except OSError as problem:
        raise Error(f"{path}: cannot read it: {problem.strerror}") from None
    require(text.strip(), f"{path}: it has no labels")
    return [line.strip() for line in text.strip().split("\n")]


def labels_for(labels: Sequence[str], classes: int) -> Sequence[str]:
    """ImageNet models and label files each come with and without a leading "background"."""
    has_background = "background" in labels[0].lower() or labels[0].lower() in ("dummy", "???")
    if len(labels) == classes + 1 and has_background:
        return labels[1:]
    if (len(labels), classes) == (1000, 1001) and not has_background:
        return ["background", *labels]
    require(len(labels) == classes, f"the label file has {len(labels)} lines, but the model has {classes} classes")
    return labels


def write_mask(path: Path, mask: Array) -> None:
    """A palette PNG, whose stored values are the classes and whose colours tell them apart."""
    from PIL import Image

    require(mask.min() >= 0 and mask.max() < 256, "a picture holds classes 0 to 255; write a .npy file instead")
    picture = Image.fromarray(mask.astype(np.uint8))
    colours = [(0.0, 0.0, 0.0), *(colorsys.hsv_to_rgb(n * 0.618 % 1, 0.75, 1) for n in range(255))]
    picture.putpalette([round(255 * part) for colour in colours for part in colour])
    picture.save(path, "PNG")
