"""Quantize with no division, which takes a core 5 to 20 times as long as a multiply-add."""

import numpy as np

from dynfuse.codegen.maths import KernelMaths
from dynfuse.codegen.values import Value, alike, clip, multiply_add
from dynfuse.ir.components.quantized import SATURATED_STEPS, Quantize
from dynfuse.ir.formulas import confine

SAFE_SCALES = 2.0**-60, 2.0**60  # nothing below can overflow, or be flushed to zero where it matters
WIDEST_RATIO = 2**12  # between channels' scales, so that one bound keeps every quotient within int32


def can_multiply(component: Quantize, x: Value) -> bool:
    least, most = component.quant.scales.min(), component.quant.scales.max()
    is_safe = SAFE_SCALES[0] <= least and most <= min(SAFE_SCALES[1], least * WIDEST_RATIO)
    return bool(is_safe and not x.builder.isa.is_opencl and x.lanes > 1 and x.builder.has("fma", x))


def quantized(m: KernelMaths, component: Quantize, x: Value, rank: int) -> Value:
    """A product with the reciprocal, corrected once by its exact remainder, is the correctly rounded quotient."""
    scales = component.quant.spread(component.quant.scales, rank).astype(np.float32)
    bound, reciprocals = float(scales.max()) * SATURATED_STEPS, m.constant(np.float32(1) / scales, "reciprocals")
    if x.builder.has("raise_to", x):  # which passes over a NaN in its second operand
        x = clip(x.builder.op("raise_to", *alike(-bound, x)), None, bound)
    else:
        x = confine(m, x, -bound, bound)
    guess = x * reciprocals
    remainder = multiply_add(guess, m.constant(-scales, "negated_scales"), x)
    result: Value = component.stored(m, multiply_add(remainder, reciprocals, guess), rank)
    return result
