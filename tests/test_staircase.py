"""The shortcuts for quantised arithmetic give the exact results, above all on both sides of every step."""

import numpy as np
import pytest
from comparison import check
from example import Example, integers

import dynfuse as df
from dynfuse.codegen import staircase
from dynfuse.ir.maths import NumpyMaths

EXACT = NumpyMaths().scale_fixed


def scaling(seed, channels):
    random = np.random.default_rng(seed)
    return random.integers(2**30, 2**31, channels), random.integers(0, 11, channels)


def along(lines, x):
    """As a kernel does it. These products and sums are exact in float64, or too far from a whole number to matter."""
    real, intercept = x.astype(np.float32).astype(np.float64), lines.intercept
    if lines.negative_intercept is not None:
        intercept = np.where(x < 0, lines.negative_intercept, intercept)
    if lines.slope_rest is not None:
        intercept = (real * lines.slope_rest + intercept).astype(np.float32)
    return np.floor(real * lines.slope + intercept)


@pytest.mark.parametrize("rounding", ["double", "single"])
@pytest.mark.parametrize("bounds", [(0, 255), (-131, 124)])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_fitted_line_is_the_scaling_at_every_input(rounding, bounds, channels):
    x, fitted = np.arange(-(2**18), 2**19 + 1)[:, None], 0
    for seed in range(6):
        multiplier, shift = scaling(seed, channels)
        if lines := staircase.fit(multiplier, shift, rounding, bounds, x[0], x[-1]):
            np.testing.assert_array_equal(
                np.clip(along(lines, x), *bounds), EXACT(x, multiplier, shift, rounding, bounds)
            )
            fitted += 1
    assert fitted >= 4


@pytest.mark.parametrize(("multiplier", "shift"), [(-(2**30), 3), (2**30 + 1, -2), (2**30 + 1, 30)])
def test_what_is_no_gentle_staircase_has_no_line(multiplier, shift):
    ends = np.array([-(2**31)]), np.array([2**31 - 1])
    assert staircase.fit(np.array([multiplier]), np.array([shift]), "double", (-128, 127), *ends) is None


def around_steps(multiplier, shift):
    """For each channel: the inputs beside each tie from -300 to 300, and the ends of int32."""
    ties = (np.arange(-300, 301)[:, None] + 0.5) * np.ldexp(1 / multiplier, 31 + shift)
    near = np.concatenate([ties + step for step in range(-2, 3)] + [ties[:1] * 0 + end for end in (-(2**31), 2**31)])
    return np.clip(near, -(2**31), 2**31 - 1).astype(np.int32)


@pytest.mark.parametrize("target", ["cpu", "avx2", "c", "neon"], indirect=True)
def test_output_stages_are_exact_beside_every_step(target):
    g = Example()
    shifts = [np.arange(19) % 11, np.arange(19) + 4, np.arange(19) % 7 - 3, np.arange(19) + 13, np.array([7])]
    for seed, shift in enumerate(shifts):
        multiplier = scaling(seed, len(shift))[0]
        multiplier[1:3] = (2**30, 2**31 - 1)[: len(shift) - 1]
        x = g.given(around_steps(multiplier, shift))
        for rounding, dtype, offset in (("double", "uint8", 0), ("double", "int8", 5), ("single", "uint8", 130)):
            g.output(g.output_stage(x, df.OutputStage(multiplier, shift, offset, dtype=dtype, rounding=rounding)))
    check(g, target, fuse=True, threads=())


@pytest.mark.parametrize("target", ["cpu", "avx2", "neon"], indirect=True)
def test_quantised_sums_are_exact_for_every_pair(target):
    g, random = Example(), np.random.default_rng(0)
    pairs = np.meshgrid(*[np.arange(256, dtype=np.uint8)] * 2)
    for scales in [*random.uniform(0.02, 0.1, (4, 3)), (0.5, 0.25, 1.0), (1.0, 1.0, 0.004)]:
        *quants, result = (df.Quant(scale, int(random.integers(90, 160))) for scale in scales)
        a, b = map(g.given, pairs, quants)
        g.output(g.add(a, b, quant=result))
        g.output(g.sub(a, b, quant=result))
        g.output(g.quantize(g.activation(g.dequantize(a) + g.dequantize(b), "relu"), result, "uint8"))
        g.output(g.quantize(g.dequantize(a), df.Quant(result.scale, -9), "int8"))
    check(g, target, fuse=True, threads=())


@pytest.mark.parametrize("target", ["cpu", "avx2", "neon", "neon:cortex-a76", "neon:neoverse-n2"], indirect=True)
def test_weights_that_overflow_int8_and_biases_that_saturate(target):
    """A few extreme weights are listed apart. Many take a vector of sums instead."""
    g = Example()
    x = g.given(integers(0, (1, 5, 9, 24), "uint8"), df.Quant(0.1, 7))
    for zero, extremes in ((120, 3), (140, 3), (0, 3), (100, 500)):

        def weights(*shape):
            values = np.clip(zero + integers(zero, shape, "int32", -60, 60), 0, 255).astype(np.uint8)  # noqa: B023
            values.flat[integers(1, extremes, "int32", 0, values.size - 1)] = 255 if zero < 128 else 0  # noqa: B023
            return g.constant(values, quant=df.Quant(0.01, zero))  # noqa: B023

        g.output(g.conv2d(x, weights(40, 1, 1, 24), integers(2, 40, "int32")))
        g.output(g.conv2d(x, weights(18, 3, 2, 8), groups=3, padding="same"))
        g.output(g.depthwise_conv2d(x, weights(3, 3, 24), integers(3, 24, "int32"), padding="same"))
    check(g, target, fuse=True, threads=(3,))
