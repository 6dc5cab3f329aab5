"""How far each element of each tensor may be from the reference, given how far its inputs may be.

A tolerance of zero asks for the same value, and an infinite one for nothing. A float sum may be off by a share of the
sum of its terms' sizes. An integer may differ only where a float that it was made from is within its own tolerance of
a rounding boundary, and an argmax only where the two best values' ranges overlap.
"""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from dynfuse.ir import reference
from dynfuse.ir.components import maps, quantized, reductions, stencils, views
from dynfuse.ir.components.contractions import Contraction
from dynfuse.ir.types import BYTES, TensorType, integer_range, is_float

ULP = 2.0**-23
TINY = 2.0**-120  # denormals may be flushed
APPROXIMATION = 2e-6  # of exp, tanh and their kin: relative to the result, or absolute where it is below 1
RELAXED = 1e-3
STORAGE = {"f16": (2.0**-10, 2.0**-14, 65504), "bf16": (2.0**-8, TINY, 3.3e38)}  # relative step, least, most

EXACT_KINDS = {"copy", "clamp", "identity", "relu", "relu6", "bounded_relu", "lu_bounded_relu", "abs", "neg", "floor"}
EXACT_KINDS |= {"maximum", "minimum", "cast"}
ROUNDED_KINDS = {"add", "sub", "mul", "div", "floor_div", "prelu", "quantize", "dequantize"}
MONOTONIC = (maps.Clamp, quantized.Dequantize, quantized.Requantize, quantized.QuantizedArithmetic)


@dataclass
class Estimate:
    value: np.ndarray
    tolerance: np.ndarray
    from_integers: bool = False  # floats inside an integer operator are the same on every target

    @property
    def size(self):
        return np.nan_to_num(np.abs(self.value.astype(np.float64)), posinf=0)

    def shifted(self, sign, widening=0.0):
        dtype, distance = self.value.dtype, self.tolerance
        if dtype.kind == "f":
            distance = np.where(np.isinf(distance), 0, distance) + widening * self.size
            moved = (self.value + sign * distance).astype(np.float32)
            outward = np.nextafter(moved, np.float32(sign * np.inf))
            return np.where((distance > 0) & np.isfinite(self.value), outward, moved) if sign else moved
        moved = np.clip(self.value + sign * np.floor(distance) if sign else self.value, *integer_range(dtype))
        return np.where(distance > 0, moved.astype(dtype), self.value)


def estimates(example, results):
    """Each tensor's estimate. Where `results` has a tensor, those after it are judged from what was really computed."""
    seen = {x: results[name] for name, x in example.outputs.items()}
    settings = [*example.settings.values(), *(getattr(x.component, "settings", None) for x in example.live())]
    relaxed_anywhere = any(getattr(each, "fast_relaxed_math", False) for each in settings)
    relaxed_anywhere |= example.precision == "f16_relaxed"
    precision = example.precision and example.precision.removesuffix("_relaxed")
    passed_on, found = {}, {}
    with np.errstate(all="ignore"):
        for x in example.live():
            if x.component:
                found[x] = _computed(x, [passed_on[y] for y in x.inputs], precision, relaxed_anywhere)
            else:
                value = example.arrays[x.name] if x.value is None else x.value
                found[x] = Estimate(value, np.zeros(value.shape), not is_float(x.dtype))
            passed_on[x] = found[x] = _stored(x, found[x], precision)
            if x in seen:
                actual = replace(found[x], value=seen[x], tolerance=np.zeros(x.type.shape))
                passed_on[x] = _stored(x, actual, precision, through_views=True)
    return found


def _stored(x, estimate, precision, through_views=False):
    """A kernel may round to the storage type or keep the value in a register, and the reference may do the other."""
    if not is_float(x.dtype) or (isinstance(x.component, views.View) and not through_views):
        return estimate
    tolerance = estimate.tolerance
    for storage in {precision, "f16" if x.dtype == "float16" and x.component else None} - {None}:
        step, least, most = STORAGE[storage]
        size = estimate.size + tolerance
        tolerance = tolerance + step * np.where(size > 0, np.maximum(size, least), least * (x.dtype == "float16"))
        tolerance = np.where((size > most) | np.isinf(estimate.value), np.inf, tolerance)
    return replace(estimate, tolerance=tolerance)


def _computed(x, inputs, precision, relaxed):
    component, types = x.component, x.input_types
    value = reference.evaluate(component, types, [each.value for each in inputs])
    from_integers = all(each.from_integers for each in inputs) and (
        x.component.kind in EXACT_KINDS | ROUNDED_KINDS or isinstance(component, views.View)
    )
    exact = not any(is_float(y.dtype) for y in (x, *x.inputs)) or (from_integers and not relaxed)
    if not value.size or (exact and not any(each.tolerance.any() for each in inputs)):
        return Estimate(value, np.zeros(value.shape), from_integers or not is_float(x.dtype))
    halves = precision == "f16" or any(y.dtype == "float16" for y in (x, *x.inputs))
    ulp = (2.0**-10 if halves else 4 * ULP) if relaxed else ULP
    function = getattr(component, "function", None)
    if isinstance(component, views.View):
        tolerance = _through_view(x, inputs)
    elif isinstance(component, maps.Map):
        tolerance = _through_map(x, value, inputs, 0 if exact else ulp, RELAXED if relaxed else APPROXIMATION)
    elif isinstance(component, Contraction | stencils.DepthwiseConv2d):
        tolerance = _through_products(x, inputs, ulp)
    elif isinstance(component, reductions.ArgMax):
        tolerance = _through_argmax(component.axes, *inputs)
    elif isinstance(component, reductions.Softmax | reductions.Normalize):
        tolerance = _through_row(x, value, *inputs, ulp, RELAXED if relaxed else APPROXIMATION)
    elif function in ("max", "min") or getattr(component, "mode", None) == "nearest":
        tolerance = _spread(x, value, inputs, 0) + np.where(_reached(x, np.isinf(inputs[0].tolerance)), np.inf, 0)
    else:
        tolerance = _through_sum(x, *inputs, ulp)
    tolerance = np.where(np.isnan(tolerance), np.inf, np.broadcast_to(tolerance, value.shape))
    if relaxed and is_float(x.dtype):  # relaxed maths promises nothing of NaN and infinity
        tolerance = np.where(np.isfinite(value), tolerance, np.inf)
    return Estimate(value, tolerance, from_integers or not is_float(x.dtype))


def _in_floats(component, arrays):
    """The component's result on real arrays of any size of value."""
    types = [TensorType(np.shape(array), "float32") for array in arrays]
    return reference.evaluate(component, types, [np.asarray(array, np.float32) for array in arrays]).astype(np.float64)


def _reached(x, marked):
    """The outputs of a stencil or reduction that read a marked input."""
    component = replace(x.component, function="max") if hasattr(x.component, "function") else x.component
    return np.isnan(_in_floats(component, [np.where(marked, np.nan, 0)]))


def _distance(a, b):
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    apart = np.abs(a.astype(np.float64) - b.astype(np.float64))
    return np.where(same, 0, np.where(np.isnan(apart), np.inf, apart if a.dtype.kind == "f" else np.maximum(apart, 1)))


def _spread(x, value, inputs, widening):
    """The furthest that the result moves at the ends and the middle of each input's range."""
    choices = [
        [each.shifted(sign, widening) for sign in (-1, 0, 1)]
        if each.tolerance.any() or (widening and each.value.dtype.kind == "f")
        else [each.value]
        for each in inputs
    ]
    corners = (reference.evaluate(x.component, x.input_types, arrays) for arrays in itertools.product(*choices))
    return np.max([_distance(corner, value) for corner in corners], axis=0)


def _through_view(x, inputs):
    component = x.component
    if isinstance(component, views.Gather):
        taken = inputs[0].tolerance.take(inputs[1].value, component.axis)
        return np.inf if inputs[1].tolerance.any() else taken
    if isinstance(component, views.Reinterpret):
        return inputs[0].tolerance
    plain = replace(component, value=0) if isinstance(component, views.Pad) else component
    return _in_floats(plain, [each.tolerance for each in inputs])


def _through_map(x, value, inputs, ulp, approximation):
    kind = x.component.kind
    inexact = ulp and kind not in EXACT_KINDS
    tolerance = _spread(x, value, inputs, 4 * ulp if inexact else 0)
    if inexact and is_float(x.dtype):
        size = Estimate(value, tolerance).size
        tolerance = tolerance + 2 * ulp * size + TINY
        if kind not in ROUNDED_KINDS:
            tolerance += max(approximation, 4 * ulp) * (size + (kind not in ("exp", "pow", "square", "sqrt", "rsqrt")))
    for each in inputs:
        monotonic = each.value.dtype.kind == "f" or isinstance(x.component, MONOTONIC)
        tolerance = np.where(each.tolerance > (1e300 if monotonic else 1), np.inf, tolerance)
    if kind in ("div", "floor_div", "pow", "rsqrt", "log"):  # a pole may lie between the ends of a range
        pole = inputs[kind in ("div", "floor_div")]
        tolerance = np.where((pole.size <= pole.tolerance) & (pole.tolerance > 0), np.inf, tolerance)
        if kind == "pow":
            tolerance = np.where((pole.value < 0) & (inputs[1].tolerance > 0), np.inf, tolerance)
    return tolerance


def _rounding(terms, ulp):
    """Of a sum of this many terms in any order, as a share of the sum of their sizes."""
    return (4 + math.sqrt(terms)) * ulp


def _through_products(x, inputs, ulp):
    data, weights, *bias = inputs
    if not is_float(x.dtype):
        if x.inputs[0].dtype not in BYTES:
            return np.inf
        sizes = [np.full(each.value.shape, 255.0) for each in (data, weights)]
        moved = _in_floats(x.component, [data.tolerance, sizes[1]]) + _in_floats(
            x.component, [sizes[0], weights.tolerance]
        )
        return moved + sum(each.tolerance for each in bias)
    if not np.isfinite(weights.value).all():  # padding times such a weight may or may not be computed
        return np.inf
    w = x.inputs[1].type
    if getattr(x.component.settings, "fast_mode", False):  # the operands may be rounded to bf16
        data, weights = (replace(each, tolerance=each.tolerance + 2.0**-8 * each.size) for each in (data, weights))
    terms = w.shape[-2] if x.component.kind == "gemm" else w.size / x.type.shape[-1]
    doubt = np.where(np.isinf(data.value), np.inf, data.tolerance)
    total = _in_floats(x.component, [data.size, weights.size, *(each.size for each in bias)])
    moved = _in_floats(x.component, [doubt, weights.size + weights.tolerance, *(each.tolerance for each in bias)])
    return moved + _in_floats(x.component, [data.size, weights.tolerance]) + _rounding(terms, ulp) * total + TINY


def _through_sum(x, data, ulp):
    """Sums, means and blends, whose weights are positive."""
    component = x.component
    if not is_float(x.dtype):
        if not x.inputs[0].quant:
            return np.where(_reached(x, data.tolerance > 0), np.inf, 0)  # they may wrap
        if isinstance(component, stencils.Resize):
            return 2 * data.tolerance.max(axis=(1, 2), keepdims=True)
        return np.ceil(_in_floats(component, [data.tolerance]))
    if isinstance(component, stencils.Resize):  # a + (b - a) * t is as good, and errs by a share of either corner
        terms, total = 4, _in_floats(component, [data.size]) + data.size.max(axis=(1, 2), keepdims=True)
    else:
        terms = (
            math.prod(component.size) if isinstance(component, stencils.Pool) else component.length(x.inputs[0].type)
        )
        total = _in_floats(component, [data.size])
    doubt = np.where(np.isinf(data.value), np.inf, data.tolerance)
    return _in_floats(component, [doubt]) + _rounding(terms, ulp) * total + TINY


def _through_argmax(axes, data):
    value, tolerance = data.value.astype(np.float64), data.tolerance
    rivals = value + tolerance >= (value - tolerance).max(axes, keepdims=True)
    unsure = (rivals.sum(axes, keepdims=True) > 1) & (rivals & (tolerance > 0)).any(axes, keepdims=True)
    return np.where(unsure | np.isinf(tolerance).any(axes, keepdims=True), np.inf, 0)


def _through_row(x, value, data, ulp, approximation):
    component, axes = x.component, x.component.axes
    doubt = data.tolerance.max(axes, keepdims=True)
    if not is_float(x.dtype):
        return np.where(doubt > 0, np.inf, 0)
    size, rounding = Estimate(value, doubt).size, _rounding(component.length(x.type), ulp)
    largest = data.size.max(axes, keepdims=True)
    if isinstance(component, reductions.Softmax):
        growth = np.expm1(2 * component.beta * (doubt + 2 * ulp * largest))
        return (size + 2.0**-24) * (growth + rounding + 2 * approximation) + TINY
    wide = data.value.astype(np.float64)
    share = (doubt + rounding * largest) / np.sqrt(np.nan_to_num(wide.var(axes, keepdims=True)) + component.epsilon)
    share = np.where(np.isinf(wide).any(axes, keepdims=True) | (largest > 1e18), np.inf, share)
    return np.where(share < 0.2, 3 * share * (1 + size) + (rounding + approximation) * size, np.inf)
