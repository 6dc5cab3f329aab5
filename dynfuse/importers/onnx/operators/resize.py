"""Resize: the stencil where it applies, and otherwise gathers and weighted sums along one axis at a time."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from dynfuse.importers.onnx.call import Call, distinct_axes, operator
from dynfuse.importers.onnx.layout import Placed
from dynfuse.importers.onnx.operators.elementwise import arithmetic, choose, mapped
from dynfuse.importers.onnx.operators.windows import as_image, from_image
from dynfuse.ir.components.stencils import COORDINATES, NEAREST_RULES, Resize, nearest_indices
from dynfuse.ir.errors import require
from dynfuse.ir.types import Array, is_float
from dynfuse.ir.window import MAX_SPAN

CROP = "tf_crop_and_resize"
OLD_CENTRES = "tf_half_pixel_for_nn"
LARGEST_DENOMINATOR = 2048  # fractions up to it are further apart than float32 values near 1
MAX_TAPS = 64  # of a filter that antialiasing has widened


@dataclass(frozen=True)
class _Axis:
    length: int
    size: int
    scale: float
    region: tuple[float, float]

    @property
    def is_unchanged(self) -> bool:
        return (self.size, self.scale, self.region) == (self.length, 1, (0, 1))


def _coordinates(call: Call) -> str:
    """Before opset 11 there is no choice."""
    return str(call.get("coordinate_transformation_mode", "asymmetric"))


def _nearest_rule(call: Call, axis: _Axis) -> str:
    rule = call.get("nearest_mode", "floor" if axis.scale >= 1 else "ceil")
    require(rule in NEAREST_RULES, f"nearest_mode={rule!r} must be one of {', '.join(NEAREST_RULES)}")
    return str(rule)


def _as_meant(scale: float) -> float:
    """The simple fraction that a float32 was rounded from, so that whole positions stay whole."""
    simple = float(Fraction(scale).limit_denominator(LARGEST_DENOMINATOR))
    return simple if np.float32(simple) == scale else scale


def _axes(call: Call, x: Placed) -> list[_Axis]:
    listed = distinct_axes(call.get("axes") or range(x.rank), x.rank)
    lengths = np.array([x.shape[axis] for axis in listed])
    require(x.tensor.type.size, f"an empty tensor {x.shape} cannot be resized")
    cropped = _coordinates(call) == CROP and call.has(1)
    region = call.constant(1).astype(float) if cropped else np.repeat([0.0, 1.0], len(listed))
    require(region.shape == (2 * len(listed),) and np.isfinite(region).all(), f"roi must be {2 * len(listed)} numbers")
    starts, ends = region.reshape(2, -1)
    if given := call.integers(3):
        require(len(given) == len(listed), f"sizes {given} do not fit {len(listed)} axes")
        sizes, scales = np.array(given, float), given / lengths
        if (policy := call.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
            require(policy in ("not_larger", "not_smaller"), f"there is no keep_aspect_ratio_policy {policy!r}")
            scales = np.full(len(listed), scales.min() if policy == "not_larger" else scales.max())
            sizes = np.floor(lengths * scales + 0.5)
    else:
        scales = np.asarray(call.get("scales") or call.constant(1 if call.opset < 11 else 2), np.float32)
        require(scales.shape == lengths.shape, f"scales {scales.tolist()} do not fit {len(listed)} axes")
        require(np.isfinite(scales).all(), f"scales {scales.tolist()} must be finite")
        sizes = np.floor(lengths.astype(np.float32) * scales)  # in float32, where 0.7 of 10 is 7
        scales = np.array([_as_meant(scale) for scale in scales.tolist()])
    require(np.all((sizes >= 1) & (sizes <= MAX_SPAN)), f"the sizes {sizes.tolist()} must be 1 to {MAX_SPAN}")
    axes = [_Axis(length, length, 1, (0, 1)) for length in x.shape]
    for axis, size, scale, start, end in zip(listed, sizes, scales, starts, ends, strict=True):
        axes[axis] = _Axis(x.shape[axis], int(size), float(scale), (start, end))
    return axes


@operator("Resize", "Upsample", deciding=(1, 2, 3), layout="same")
def resize(call: Call) -> Placed:
    x, mode, coordinates = call.input(), call["mode"], _coordinates(call)
    require(mode in ("nearest", "linear", "cubic"), f"mode {mode!r} must be nearest, linear or cubic")
    require(coordinates in (*COORDINATES, CROP, OLD_CENTRES), f"there is no coordinate mode {coordinates!r}")
    require(mode == "nearest" or is_float(x.dtype), f"{mode} resizing takes floats, not {x.dtype}")
    axes = _axes(call, x)
    changed = [number for number, axis in enumerate(axes) if not axis.is_unchanged]
    if not changed:
        return x
    if x.rank == 4 and changed[0] == 1 and changed[-1] < 3:  # the file's own layout is NHWC
        result = _stencil(call, x.transposed((0, 3, 1, 2)), axes[1:3])
        result = result and result.transposed((0, 2, 3, 1))
    else:
        result = _stencil(call, x, axes[2:]) if x.rank in (3, 4) and changed[0] >= 2 else None
    if result:
        return result
    for number in changed:
        x = _filtered(call, x, number, axes[number])
    for number in changed if coordinates == CROP else ():
        positions = _positions(call, axes[number])
        inside = (positions >= 0) & (positions <= axes[number].length - 1)
        if not inside.all():
            fill = call.placed(np.asarray(call["extrapolation_value"]).astype(x.dtype))
            x = mapped(lambda *tensors: call.graph.map(choose, *tensors), x, fill, _along(call, inside, x, number))
    return x


def _stencil(call: Call, x: Placed, axes: list[_Axis]) -> Placed | None:
    rules = {_nearest_rule(call, axis) for axis in axes if not axis.is_unchanged}
    smoothed = call.get("antialias") and min(axis.scale for axis in axes) < 1
    if call["mode"] == "cubic" or smoothed or _coordinates(call) not in COORDINATES or len(rules) > 1:
        return None
    sizes, scales = (1, *(axis.size for axis in axes))[-2:], (1.0, *(axis.scale for axis in axes))[-2:]
    exact = all(axis.scale == axis.size / axis.length for axis in axes)
    mode = "nearest" if call["mode"] == "nearest" else "bilinear"
    stencil = Resize(sizes, mode, _coordinates(call), rules.pop(), None if exact else scales)
    return from_image(call.graph.apply(stencil, as_image(x)), x.rank)


def _positions(call: Call, axis: _Axis) -> Array:
    coordinates = _coordinates(call)
    if coordinates == CROP:
        fractions = np.linspace(*axis.region, axis.size) if axis.size > 1 else np.array([sum(axis.region) / 2])
        return np.asarray(fractions * (axis.length - 1)).round(9)
    if coordinates == OLD_CENTRES:
        return (np.arange(axis.size) + 0.5) / axis.scale
    return Resize((axis.size,), coordinates=coordinates, scales=(axis.scale,)).positions(axis.length, 0, np.float64)


def _along(call: Call, values: Array, x: Placed, number: int) -> Placed:
    return call.placed(values.astype(x.dtype).reshape(-1, *[1] * (x.rank - 1 - number)))


def _filtered(call: Call, x: Placed, number: int, axis: _Axis) -> Placed:
    def gathered(indices: Array) -> Placed:
        inside = np.clip(indices, 0, axis.length - 1).astype(np.int32)
        return Placed.of(call.graph.gather(x.dense(), inside, x.place(number)), x.order)

    positions = _positions(call, axis)
    if call["mode"] == "nearest":
        return gathered(nearest_indices(positions, _nearest_rule(call, axis)))
    density = min(axis.scale, 1) if call.get("antialias") else 1
    radius = math.ceil((2 if call["mode"] == "cubic" else 1) / density)
    require(
        2 * radius <= MAX_TAPS,
        f"antialiasing by {axis.scale} needs more than the limit of {MAX_TAPS} taps",
    )
    indices = np.floor(positions) + np.arange(1 - radius, radius + 1)[:, None]
    distances = np.abs(indices - positions) * density
    weights = _cubic(distances, call["cubic_coeff_a"]) if call["mode"] == "cubic" else np.maximum(1 - distances, 0)
    if call.get("exclude_outside"):
        weights *= (indices >= 0) & (indices < axis.length)
    weights /= np.where(weights.any(axis=0), weights.sum(axis=0), 1)
    total, *terms = (
        arithmetic("mul", gathered(tap), _along(call, weight, x, number))
        for tap, weight in zip(indices, weights, strict=True)
    )
    for term in terms:
        total = arithmetic("add", total, term)
    return total


def _cubic(distance: Array, a: float) -> Array:
    """Keys' cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))
