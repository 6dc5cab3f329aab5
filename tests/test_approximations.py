"""Each approximated function against float64. `python tests/test_approximations.py TARGET` prints a finer sweep."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import special

import dynfuse as df

SMALLEST = 2.0**-118  # results below it, or their factors, may be flushed to zero

# name: (the formula, or None for the activation of that name; its meaning)
FUNCTIONS = {
    "exp": (None, np.exp),
    "expm1": (lambda m, x: m.expm1(x), np.expm1),
    "log": (None, np.log),
    "log1p": (lambda m, x: m.log1p(x), np.log1p),
    "tanh": (None, np.tanh),
    "erf": (None, special.erf),
    "erfc": (lambda m, x: m.erfc(x), special.erfc),
    "logistic": (None, special.expit),
    "soft_relu": (None, lambda x: np.logaddexp(x, 0)),
    "elu": (None, lambda x: np.where(x >= 0, x, np.expm1(x))),
    "swish": (None, lambda x: x * special.expit(x)),
    "gelu": (None, lambda x: x * special.ndtr(x)),
    "gelu_tanh": (None, lambda x: x * special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3))),
}


def documented_bounds():
    """In ulps, from the table in the manual."""
    page = (Path(__file__).parents[1] / "docs/numerics.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| ([\d.]+) \|", page, re.MULTILINE)
    return {name: float(bound) for name, bound in rows}


def ulps(actual, exact):
    with np.errstate(all="ignore"):
        rounded = exact.astype(np.float32)
        error = np.abs(actual - exact) / np.spacing(np.abs(rounded)).astype(np.float64)
    same = (actual == rounded) | (np.isnan(actual) & np.isnan(exact)) | (np.abs(actual - exact) < SMALLEST)
    return np.where(same, 0, np.nan_to_num(error, nan=np.inf))


def errors(target, step):
    """The greatest in ulps, over every `step`th normal float of each sign. Those that grow in a tail are scaled."""
    sizes = np.arange(0x00800000, 0x7F800000, step, dtype=np.int32).view(np.float32)
    x, random = np.concatenate([sizes, -sizes]), np.random.default_rng(0)
    base = np.where(random.random(x.size) < 0.5, np.abs(x), random.uniform(0, 4, x.size)).astype(np.float32)
    exponent = (random.uniform(-1, 1, x.size) * 10 ** random.uniform(-1, 2, x.size)).astype(np.float32)
    g = df.Graph()
    given = g.input("x", x.shape)
    for name, (formula, _) in FUNCTIONS.items():
        g.output(g.map(formula, given) if formula else g.activation(given, name), name)
    g.output(g.arithmetic("pow", g.input("base", x.shape), g.input("exponent", x.shape)), "pow")
    results, wide = df.compile(g, target=target).run({"x": x, "base": base, "exponent": exponent}), x.astype(np.float64)
    below = np.minimum(wide, 0)
    growth = {"erfc": np.maximum(wide, 0) ** 2, "gelu": below**2, "gelu_tanh": -(below**3) / 4, "pow": np.abs(exponent)}
    with np.errstate(all="ignore"):
        exact = {name: meaning(wide) for name, (_, meaning) in FUNCTIONS.items()}
        exact["pow"] = base.astype(np.float64) ** exponent
        return {name: (ulps(results[name], exact[name]) / (1 + growth.get(name, 0))).max() for name in exact}


def test_each_function_is_within_its_documented_bound(target):
    bounds, measured = documented_bounds(), errors(target, 65_521)
    assert set(bounds) == set(measured)
    assert {name: error for name, error in measured.items() if not error <= bounds[name]} == {}


@pytest.mark.parametrize("target", ["cpu", "neon", "opencl"], indirect=True)
def test_pow_has_the_special_values_of_c(target):
    values = np.float32([0, 0.5, 1, 1.5, 2, 3, 2**24 + 2, 1e30, np.inf])
    x, y = np.meshgrid(*[np.concatenate([values, -values, np.float32([np.nan])])] * 2)
    g = df.Graph()
    g.output(g.arithmetic("pow", g.input("x", x.shape), g.input("y", y.shape)))
    with np.errstate(all="ignore"):
        expected = np.float32(np.power(np.float64(x), np.float64(y)))
    result = df.compile(g, target=target)(x, y)
    np.testing.assert_allclose(result, expected, rtol=2e-6, atol=SMALLEST)
    assert np.array_equal(np.signbit(result[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("target", ["cpu", "avx2", "neon"], indirect=True)
def test_quantize_rounds_as_a_division_would_beside_every_tie(target):
    random = np.random.default_rng(0)
    scales = np.float32([*2 ** random.uniform(-8, 0, 2040), *(1 - np.arange(8) * 2.0**-24)])
    ties = ((np.arange(-130, 130)[:, None] + 0.5) * scales).astype(np.float32)
    near = [(ties.view(np.int32) + step).view(np.float32) for step in range(-2, 3)]
    x = np.concatenate([*near, np.float32([[np.inf], [-np.inf], [np.nan], [3e38], [-3e38], [0]]).repeat(2048, 1)])
    g = df.Graph()
    g.output(g.quantize(g.input("x", x.shape), df.Quant(scales, 0, axis=1), "int8"))
    model = df.compile(g, target=target)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(model(x), np.nan_to_num(np.rint(x / scales), nan=-128).clip(-128, 127))
    assert "reciprocals" in model.kernels[0].function


if __name__ == "__main__":
    for name in sys.argv[1:] or ["cpu"]:
        print(name, {function: round(float(error), 2) for function, error in errors(name, 499).items()})
