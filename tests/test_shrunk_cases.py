"""Graphs that once failed, as tests/fuzz.py shrank them."""

import pytest
from comparison import check, check_sanitized
from example import Example, floats, integers, side_by_side

import dynfuse as df

CASES = []


def case(build):
    CASES.append(g := Example())
    build(g)


@case
def a_scalar_condition_chooses_between_vectors(g):
    formula = lambda m, x, gate: m.where(gate > 0, x * m.tanh(gate), -x)  # noqa: E731
    g.output(g.map(formula, g.given(floats(0, (3, 40))), g.given(floats(1, (3, 1)))))


@case
def int64_padding_fills_both_halves(g):
    x = g.given(integers(0, (1, 1, 3, 4), "int64", -9, 9))
    g.output(g.conv2d(x, integers(1, (5, 3, 7, 4), "int64", -9, 9), padding="same"))


@case
def maps_lead_a_reduction_of_rank_one(g):
    g.output(g.argmax(g.activation(g.given(floats(0, (2,), "float16")), "hard_sigmoid"), 0, dtype="int32"))


@case
def an_argmax_across_lanes_is_cast_from_int64(g):
    g.output(g.cast(g.argmax(g.given(integers(0, (8, 19, 32), "uint8")), 1), "uint8", saturate=True))


@case
def a_branch_with_a_barrier_on_pocl(g):
    g.output(g.pool2d(g.resize(g.given(floats(0, (1, 5, 16, 31))), (5, 3)), "sum", (5, 2), stride=1))


@case
def two_branches_with_barriers_on_pocl(g):
    x = g.given(integers(0, (1, 10, 8, 4), "int8"), df.Quant(0.015625))
    y = g.conv2d(x, g.given(integers(1, (31, 1, 1, 4), "int8"), df.Quant(0.004)))
    filters = g.given(integers(2, (3, 3, 31), "int8"), df.Quant(0.004, -125))
    g.output(g.depthwise_conv2d(g.quantize(y, df.Quant(0.02, -128), "int8"), filters, stride=2, padding="same"))


@case
def views_may_be_stacked_to_any_depth(g):
    x = g.given(floats(0, (6, 10, 14)))
    for step in range(18):
        x = g.reshape(g.transpose(x, (2, 0, 1)), [(6, 10, 14), (15, 8, 7), (21, 5, 8)][step % 3])
    g.output(x)


@case
def int64_products_have_no_vectors(g):
    x = g.given(integers(0, (4, 9, 32), "int64"))
    g.output(g.arithmetic("floor_div", g.gemm(x, g.transpose(x, (0, 2, 1))), g.constant(integers(1, 9, "int64"))))


@case
def wide_halves_at_any_alignment_on_pocl(g):
    x = g.given(floats(0, (1, 28, 19, 65), "float16"))
    g.output(g.conv2d(x, floats(1, (65, 1, 1, 65), scale=0.1), settings=df.DirectConv2dSettings(n0=8)) + x)


@case
def an_image_mirrors_part_of_the_arena(g):
    x = g.activation(g.given(floats(0, (1, 2, 3, 8))), "tanh")
    g.cut(x)
    settings = df.DirectConv2dSettings(export_input_to_cl_image=True, export_output_to_cl_image=True)
    g.output(g.softmax(g.conv2d(x, floats(1, (8, 3, 3, 8)), padding="same", settings=settings), 1))


@pytest.mark.parametrize("target", ["cpu", "avx2", "neon", "opencl", "opencl:mali-g78"], indirect=True)
def test_they_match_the_reference(target):
    check(side_by_side(CASES), target, fuse=True, threads=(3,))


@pytest.mark.needs("gcc", "setarch")
def test_they_do_not_depend_on_what_memory_held():
    check_sanitized(side_by_side(CASES), "c")
