"""Index expressions simplify as they are built. Each must keep the value and range of plain integer arithmetic."""

import math
import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from dynfuse.ir import index, reference
from dynfuse.ir.components import views
from dynfuse.ir.index import Index
from dynfuse.ir.types import TensorType
from dynfuse.ir.window import Slide

seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)

RANGES = {"a": (0, 11), "b": (-5, 4), "c": (0, 3)}
GRID = dict(zip(RANGES, np.meshgrid(*(np.arange(low, high + 1) for low, high in RANGES.values())), strict=True))
TERMS = {"quotient": np.floor_divide, "minimum": np.minimum, "maximum": np.maximum}


def value(x, variables):
    total = x.constant
    for term, factor in x.terms.items():
        operands = [value(operand, variables) for operand in term.operands]
        if term.operator == "quotient":
            assert np.min(operands[0]) >= 0, "C would round this quotient the other way"
        total = total + factor * (TERMS[term.operator](*operands) if operands else variables[term.name])
    return total


def combined(parts):
    """Strategies for (an Index, its values by NumPy)."""
    both = [(operator.add,) * 2, (operator.sub,) * 2, (index.minimum, np.minimum), (index.maximum, np.maximum)]

    def with_number(function, numbers):
        return st.builds(lambda x, n: (function(x[0], n), function(x[1], n)), parts, numbers)

    return st.one_of(
        st.builds(lambda f, x, y: (f[0](x[0], y[0]), f[1](x[1], y[1])), st.sampled_from(both), parts, parts),
        with_number(operator.mul, st.integers(-4, 12)),
        with_number(operator.add, st.integers(-9, 9)),
        with_number(operator.floordiv, st.integers(1, 12)),
        with_number(operator.mod, st.integers(1, 12)),
    )


variables = st.sampled_from([(Index.variable(name, *RANGES[name]), GRID[name]) for name in RANGES])
expressions = st.recursive(variables, combined, max_leaves=8)
shapes = st.lists(st.integers(1, 5), min_size=1, max_size=4).map(tuple)


def position_in(shape):
    return tuple(Index.variable(str(axis), 0, size - 1) for axis, size in enumerate(shape))


@seeded
@given(expressions, st.integers(1, 8))
def test_an_index_has_its_value_its_range_and_its_divisors(expression, divisor):
    x, expected = expression
    assert (value(x, GRID) == expected).all()
    assert x.low <= expected.min() and expected.max() <= x.high
    assert not x.is_multiple_of(divisor) or not (expected % divisor).any()
    if line := x.linear_in("a"):
        assert not line[0].mentions("a")
        assert (value(line[0], GRID) + line[1] * GRID["a"] == expected).all()


@seeded
@given(shapes)
def test_splitting_and_joining_cancel(shape):
    offset = Index.variable("i", 0, math.prod(shape) - 1)
    assert index.ravel(index.unravel(offset, shape), shape) == offset
    assert index.unravel(index.ravel(position_in(shape), shape), shape) == position_in(shape)


def test_a_views_source_is_what_numpy_gives():
    x = np.arange(2 * 6 * 7 * 3, dtype=np.int32).reshape(2, 6, 7, 3)
    for view in (
        views.Reshape((4, -1, 7)),
        views.Transpose((3, 0, 2, 1)),
        views.Slice((slice(1, None), slice(None, None, -2), slice(1, 6, 3), slice(-1, None))),
        views.Broadcast((2, 2, 6, 7, 3)),
        views.Patches(Slide(6, 2, 3, stride=2), Slide(7, 3, 2, dilation=4)),
    ):
        expected = reference.evaluate(view, (TensorType(x.shape, "int32"),), [x])
        grid = {str(axis): at for axis, at in enumerate(np.indices(expected.shape))}
        source = view.source(position_in(expected.shape), x.shape, expected.shape)
        assert (x[tuple(value(at, grid) for at in source)] == expected).all(), view
