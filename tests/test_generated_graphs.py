"""Generated graphs, seeded and quick. `python tests/fuzz.py` runs as many more as you like."""

import random

import hypothesis
import numpy as np
import pytest
from comparison import check, differences
from example import Example, floats, integers, side_by_side
from fuzz import Failure, shrunk
from graphs import build, draw_script, scripts
from hypothesis import strategies as st

import dynfuse as df
from dynfuse.fusion.rewrites import simplify
from dynfuse.ir import components, reference
from dynfuse.ir.types import DTYPES


def seeded(examples, **settings):
    return hypothesis.settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        **settings,
    )


def check_generated(target, count, precision=None):
    """One batch: shrinking by compiling is left to fuzz.py, which does it in far fewer steps."""

    @hypothesis.seed(f"{target} {precision}")
    @seeded(2, phases=[hypothesis.Phase.generate])
    @hypothesis.given(st.lists(scripts(uniform=True), min_size=count // 2, max_size=count // 2))
    def collect(drawn):
        batch.extend(drawn)

    batch = []
    collect()
    for number, lines in enumerate(batch):
        print(f"# graph {number}", *lines, sep="\n")
    check(side_by_side([build(lines, precision) for lines in batch]), target)


def test_fused_and_unfused_match_the_reference_on_any_number_of_threads(target):
    check_generated(target, 16 if target == "cpu" else 6)


@pytest.mark.parametrize("precision", ["f16", "bf16"])
def test_reduced_precision_stays_within_its_storage_error(precision):
    check_generated("cpu", 4, precision)


@seeded(150)
@hypothesis.given(scripts())
def test_rewrites_keep_a_graphs_meaning(lines):
    example = build(lines)
    assert not differences(example, reference.run(simplify(example, fuse=True), example.arrays))


def test_the_strategy_reaches_every_component_and_dtype():
    def leaves(kind):
        own = [] if kind.__abstractmethods__ or not kind.__module__.startswith("dynfuse.ir.") else [kind]
        return {*own, *(leaf for child in kind.__subclasses__() for leaf in leaves(child))}

    tensors = [x for seed in range(300) for x in build(draw_script(random.Random(seed))).live()]
    missing = leaves(components.base.Component) - {type(x.component) for x in tensors}
    assert missing == {components.maps.Copy, components.views.Patches}  # only the compiler makes these
    assert {x.dtype for x in tensors} == set(DTYPES)
    assert any(not x.type.size for x in tensors) and any(not x.type.rank for x in tensors)


def test_the_harness_notices_one_slightly_wrong_element():
    g = Example()
    wide = g.conv2d(g.given(floats(0, (1, 5, 5, 32))), floats(1, (48, 1, 1, 32), scale=0.2))
    g.output(g.depthwise_conv2d(g.activation(wide, "relu6"), floats(2, (3, 3, 48), scale=0.3)), "float")
    g.output(g.quantize(wide, df.Quant(0.05, 128)), "rounded")
    g.output(g.argmax(wide), "argmax")
    sums = g.conv2d(g.given(integers(3, (1, 5, 5, 32), "uint8")), integers(4, (8, 1, 1, 32), "int8"))
    g.output(sums, "integer")
    right = reference.run(g, g.arrays)
    assert not differences(g, right)
    for name, error in [("float", 1e-4), ("float", np.nan), ("rounded", 1), ("argmax", 1), ("integer", 1)]:
        wrong = right[name].copy()
        wrong.flat[-1] += error
        assert list(differences(g, right | {name: wrong})) == [name]


def test_a_failing_graph_shrinks_to_the_step_that_fails():
    failure = Failure("wrong", "")

    def fails(lines):
        return failure if "depthwise_conv2d" in "".join(lines) else None

    drawn = (draw_script(random.Random(seed)) for seed in range(1000))
    lines, _ = shrunk(next(lines for lines in drawn if len(lines) > 15 and fails(lines)), failure, fails, 600)
    assert [x.component.kind for x in build(lines).live() if x.component] == ["depthwise_conv2d"]
