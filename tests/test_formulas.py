"""Elementwise formulas are shared by the reference and the generator, so here both meet oracles that share nothing."""

import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
from example import Example, floats, integers
from scipy import special

import dynfuse as df
from dynfuse import OutputStage, Quant
from dynfuse.ir import formulas, reference
from dynfuse.ir.settings import fixed_point

RUNNERS = ["reference", "cpu", "neon", "opencl"]

# name: (a, b, f)
ACTIVATIONS = {
    "identity": (None, None, lambda x: x),
    "linear": (0.5, -2, lambda x: 0.5 * x - 2),
    "relu": (None, None, lambda x: np.maximum(x, 0)),
    "bounded_relu": (3, None, lambda x: np.clip(x, 0, 3)),
    "lu_bounded_relu": (3, -1, lambda x: np.clip(x, -1, 3)),
    "leaky_relu": (0.25, None, lambda x: np.where(x > 0, x, 0.25 * x)),
    "logistic": (None, None, special.expit),
    "tanh": (2, 0.5, lambda x: 2 * np.tanh(0.5 * x)),
    "soft_relu": (None, None, lambda x: np.logaddexp(x, 0)),
    "elu": (1.5, None, lambda x: np.where(x >= 0, x, 1.5 * np.expm1(x))),
    "abs": (None, None, np.abs),
    "square": (None, None, lambda x: np.square(x).astype(np.float32)),
    "sqrt": (None, None, np.sqrt),
    "hard_swish": (None, None, lambda x: x * np.clip(x + 3, 0, 6) / 6),
    "swish": (1.5, None, lambda x: x * special.expit(1.5 * x)),
    "gelu": (None, None, lambda x: x * special.ndtr(x)),
    "relu6": (None, None, lambda x: np.clip(x, 0, 6)),
    "gelu_tanh": (None, None, lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
    "hard_sigmoid": (0.2, 0.5, lambda x: np.clip(0.2 * x + 0.5, 0, 1)),
    "neg": (None, None, np.negative),
    "exp": (None, None, lambda x: np.exp(x).astype(np.float32)),
    "log": (None, None, np.log),
    "erf": (None, None, special.erf),
    "floor": (None, None, np.floor),
    "rsqrt": (None, None, lambda x: 1 / np.sqrt(x)),
}

# acc, bias, multiplier, shift, offset, min, max, result: the worked examples in docs/numerics.md
WORKED = [
    (5, 0, 2**30, 1, 0, 0, 255, 2),
    (-3, 0, 2**30, 0, 128, 0, 255, 127),
    (-10, 4, 2**30, 1, 128, 0, 255, 126),
    (100, -3, 1610612736, -2, -100, 0, 255, 191),
    (100000, 0, 1717986918, 3, 10, 0, 255, 255),
    (-2000, 0, 1717986918, 3, 128, 10, 200, 10),
]


@pytest.fixture(params=RUNNERS)
def run(request, need):
    need(*{"neon": ["qemu"], "opencl": ["opencl"]}.get(request.param, []))
    if request.param == "reference":
        return lambda g: reference.run(g, g.arrays)
    return lambda g: df.compile(g, target=request.param).run(g.arrays)


def test_every_activation_over_the_whole_range(run):
    assert set(ACTIVATIONS) == set(formulas.ACTIVATIONS)
    far = np.geomspace(1e-30, 1e30, 61)
    values = np.concatenate([np.linspace(-12, 12, 385), far, -far, [-104, -90, 88, 90, np.nan]]).astype(np.float32)
    g = Example()
    x = g.given(values)
    for name, (a, b, _) in ACTIVATIONS.items():
        g.output(g.activation(x, name.upper(), a, b), name)
    for name, result in run(g).items():
        with np.errstate(all="ignore"):
            expected = ACTIVATIONS[name][2](values.astype(np.float64))
        np.testing.assert_allclose(result, expected, rtol=3e-6, atol=3e-7, err_msg=name)


def saturated(x):
    return min(max(x, -(2**31)), 2**31 - 1)


def away(x):
    return int(math.copysign(math.floor(abs(x) + Fraction(1, 2)), x))


def by_hand(stage, acc, bias, channel):
    """In Python's exact integers and fractions."""
    multiplier, shift = (np.broadcast_to(x, 5)[channel].item() for x in (stage.multiplier, stage.shift))
    x = saturated(acc + bias)
    if stage.rounding == "integer":
        result = saturated(saturated(x + stage.offset) * multiplier) >> shift
    elif stage.rounding == "float":
        result = round(float(np.float32(x) * np.float32(multiplier))) + stage.offset
    elif stage.rounding == "float_away":
        result = away(Fraction(float(np.float32(x) * np.float32(multiplier) + np.float32(stage.offset))))
    else:
        product, right = saturated(x << max(-shift, 0)) * multiplier, max(shift, 0)
        once = (product + 2 ** (30 + right)) >> (31 + right)
        twice = away(Fraction(saturated((product + 2**30) >> 31), 2**right))
        result = (twice if stage.rounding == "double" else once) + stage.offset
    return min(max(result, stage.bounds[0]), stage.bounds[1])


def test_every_kind_of_output_stage_is_exact(run):
    per_channel = (2**30, 1583594044, 2**31 - 1, -(2**31), 1717986918), (1, 9, -3, 0, 40)
    stages = [
        OutputStage(*per_channel, offset=100),
        OutputStage(*per_channel, offset=-7, min=-100, max=90, dtype="int8", rounding="single"),
        OutputStage(1717986918, 3, dtype="int16"),
        OutputStage((3, -2, 100, 1, 0), (4, 3, 20, 0, 1), offset=-250, min=5, max=250, rounding="integer"),
        OutputStage((0.5, 0.25, 3.0, 1e-3, -0.125), offset=3, dtype="int8", rounding="float"),
        OutputStage((0.5, 0.25, 3.0, 1e-3, -0.125), offset=3, dtype="int8", rounding="float_away"),
    ]
    sums = np.concatenate([integers(n, (40, 5), "int32", -(2**n), 2**n - 1) for n in (4, 9, 16, 31)])
    bias = np.int32([0, 7, -5, 2**31 - 1, -3])
    g = Example()
    x = g.given(sums)
    for number, stage in enumerate(stages):
        g.output(g.output_stage(x, stage, bias), f"stage {number}")
    worked = g.given(np.int32([[row[0]] for row in WORKED]))
    for number, (_, addend, *fields, _) in enumerate(WORKED):
        g.output(g.output_stage(worked, OutputStage(*fields), np.int32([addend])), f"worked {number}")
    results = run(g)
    assert [results[f"worked {n}"][n, 0] for n in range(len(WORKED))] == [row[-1] for row in WORKED]
    for number, stage in enumerate(stages):
        expected = [[by_hand(stage, acc, int(bias[c]), c) for c, acc in enumerate(row)] for row in sums.tolist()]
        assert results[f"stage {number}"].dtype == stage.dtype
        assert results[f"stage {number}"].tolist() == expected, stage


def test_real_multipliers_are_derived_in_float64():
    expected = {0.25: (2**30, 1), 1.0: (2**30, -1), 3.0: (1610612736, -2), 0.1: (1717986918, 3), 1 - 1e-12: (2**30, -1)}
    assert {scale: fixed_point(scale) for scale in expected} == expected


def softsign(m, x):
    return x / (1 + m.abs(x))


def gated(m, x, gate):
    return m.where(gate > 0, x * m.tanh(gate), -x)


def test_arithmetic_casts_and_users_formulas(run):
    a, b = floats(0, (3, 1, 7)), floats(1, (4, 1))
    wide, far = np.int32([-300, -129, -1, 0, 127, 128, 256]), np.float32([-1e20, -128.9, -0.9, 2.5, 127.9, 300, np.nan])
    g = Example()
    x, y, whole, real = (g.given(array) for array in (a, b, wide, far))
    expected = {
        x + y: a + b,
        1 - x - y: 1 - a - b,
        x * y: a * b,
        x / y: a / b,
        g.map(gated, x, y): np.where(b > 0, a * np.tanh(b), -a),
        g.map(softsign, x): a / (1 + np.abs(a)),
        g.clamp(x, -0.5, 0.25): a.clip(-0.5, 0.25),
        g.cast(x, "float16"): a.astype(np.float16),
        g.cast(whole, "uint8"): wide.astype(np.uint8),
        g.cast(whole, "int8", saturate=True): wide.clip(-128, 127).astype(np.int8),
        g.cast(real, "int8"): np.int8([-128, -128, 0, 2, 127, 127, 0]),
        g.div(whole, 7): np.trunc(wide / 7).astype(np.int32),
        g.map(lambda m, n: (n >> 1) ^ 5, whole): (wide >> 1) ^ 5,
    }
    for tensor in expected:
        g.output(tensor)
    for result, wanted in zip(run(g).values(), expected.values(), strict=True):
        assert result.dtype == wanted.dtype
        np.testing.assert_allclose(result, wanted, rtol=2e-6)


def test_a_quantised_activation_is_the_rounded_real_one():
    g, stored = Example(), np.arange(-128, 128).astype(np.int8)
    x = g.given(stored, Quant(0.05, -10))
    g.output(g.activation(x, "swish", quant=Quant(0.03, -100)), "swish")
    g.output(g.activation(x, "relu6"), "relu6")
    results, real = reference.run(g, g.arrays), (stored + 10.0) * 0.05
    assert np.abs(results["swish"] - np.clip(real * special.expit(real) / 0.03 - 100, -128, 127)).max() < 0.501
    assert np.array_equal(results["relu6"], stored.clip(-10, 110))


@pytest.mark.parametrize("target", ["avx2", "neon", "opencl:mali-g78"])
def test_a_users_formula_fuses_like_a_built_in_one(target):
    g = df.Graph()
    x = g.input("x", (1, 8, 8, 8))
    y = g.map(softsign, g.conv2d(x, floats(0, (8, 1, 1, 8)), name="conv"), name="softsign")
    g.output(g.map(gated, y, x, name="gated"))
    assert [kernel.components for kernel in df.generate(g, target).kernels] == [("conv", "softsign", "gated")]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda m, x: x if x > 0 else 0, "use m.where"),
        (lambda m, x: max(x, 0), "use m.where"),
        (lambda m, x: np.sin(x), "only operators and m's functions"),
        (lambda m, x: math.exp(x), "only operators and m's functions"),
        (lambda m, x: m.sin(x), "there is no m.sin"),
        (lambda x: x, "takes m and each operand"),
        (lambda m, x: (x, x), "one value"),
    ],
)
def test_a_formula_that_no_kernel_could_compute_is_refused_at_once(formula, message):
    g = df.Graph()
    with pytest.raises(df.Error, match=message):
        g.map(formula, g.input("x", (4,)))


def test_a_formula_is_recorded_when_it_is_added():
    g, table = df.Graph(), np.arange(3, dtype=np.float32)
    x = g.input("x", (3,))
    for k in (1.0, 2.0, 3.0):
        g.output(g.map(lambda m, x: x * k + m.constant(table) + 2**x, x))  # noqa: B023
    table[:] = 7
    results = pickle.loads(pickle.dumps(df.compile(g)))(np.full(3, 2, np.float32))
    np.testing.assert_allclose(results, [[6, 7, 8], [8, 9, 10], [10, 11, 12]], rtol=1e-6)
