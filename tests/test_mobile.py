"""Kernels for Mali and Adreno: their halves, their dot products and their loads."""

import re
import subprocess
from contextlib import nullcontext

import extensions
import numpy as np
import pytest
from comparison import check
from example import Example, floats, integers
from test_gpu import any_plan, block, quantised_block, squeeze_excite, stem
from test_memory_safety import oclgrind_log

import dynfuse as df
from dynfuse.backends import sources

MALI, MIDGARD, ADRENO = "opencl:mali-g78", "opencl:mali-t880", "opencl:adreno-740"
WITHOUT_ARM = "-Ucl_arm_integer_dot_product_accumulate_int8 -Ucl_arm_integer_dot_product_int8"


def multiplies(g, target):
    return {x for kernel in df.generate(g, target, **g.options).kernels for x in kernel.report.micro_kernels}


def odd_halves():
    """Sizes that leave part of a vector, weights that come at run time, and a single channel for each thread."""
    g, relaxed = Example(), df.DirectConv2dSettings(fast_relaxed_math=True)
    x = g.given(floats(0, (1, 5, 4, 7), "float16"))
    y = g.conv2d(x, floats(1, (6, 3, 2, 7), "float16", 0.2), floats(2, (6,), "float16"), settings=relaxed)
    settings = df.DepthwiseConv2dSettings(n0=3, fast_relaxed_math=True)
    g.output(g.depthwise_conv2d(y, g.given(floats(3, (2, 2, 6), "float16")), padding="same", settings=settings))
    g.output(z := g.gemm(g.given(floats(4, (1, 38), "float16")), floats(5, (38, 9), "float16")))
    g.steer(z, relaxed)
    return g


def classifier(dtype, depth):
    g = Example()
    if dtype == "float32":
        g.output(g.gemm(g.given(floats(0, (1, depth))), floats(1, (depth, 3))))
    else:
        weights = g.constant(integers(1, (depth, 3), dtype), quant=df.Quant(0.01, 0 if dtype == "int8" else 90))
        g.output(g.gemm(g.given(integers(0, (1, depth), dtype), df.Quant(0.1, 7)), weights))
    return g


@pytest.mark.parametrize(
    ("target", "precision", "expected"),
    [
        (MALI, "f16", "fma"),
        (MALI, "f16_relaxed", "fma in half"),
        (MIDGARD, None, "multiply, add"),
        (MIDGARD, "f16_relaxed", "multiply, add in half"),
        (ADRENO, None, "mad"),
        (ADRENO, "f16_relaxed", "mad in half"),
        ("opencl:generic", "f16_relaxed", "fma"),
    ],
)
def test_sums_are_halves_only_on_request(target, precision, expected):
    assert multiplies(block(precision), target) == {expected}


def test_relaxed_maths_does_not_round_float32_to_half():
    g = Example()
    settings = df.DirectConv2dSettings(fast_relaxed_math=True)
    g.output(g.conv2d(g.given(floats(0, (1, 4, 4, 8))), floats(1, (8, 1, 1, 8)), settings=settings))
    assert multiplies(g, MALI) == {"fma"}


def test_weights_past_the_range_of_a_half_keep_their_sums_in_float32():
    g = Example("f16_relaxed")
    g.output(g.conv2d(g.given(floats(0, (1, 4, 4, 8))), floats(1, (8, 1, 1, 8), scale=1e6)))
    assert multiplies(g, MALI) == {"fma"}


def test_a_relaxed_precision_leaves_integers_strict():
    assert not any(x.options for x in df.generate(quantised_block(), MALI, precision="f16_relaxed").kernels)


def test_halves_reach_the_multiply_without_a_conversion():
    g = Example("f16_relaxed")
    y = g.conv2d(g.given(floats(0, (1, 9, 9, 8), "float16")), floats(1, (16, 3, 3, 8)), padding="same")
    g.output(g.depthwise_conv2d(y, floats(2, (3, 3, 16)), padding="same"))
    for kernel in df.generate(g, MALI, precision="f16_relaxed").kernels:
        assert set(re.findall(r"to_half\w*\(([^)]*)", kernel.function)) == {"0.0f"}


@pytest.mark.needs("opencl")
@pytest.mark.parametrize("is_native", [False, True])
@pytest.mark.parametrize(
    ("example", "target"),
    [
        (lambda: block("f16", (1, 6, 7, 8), 24, special=True), MALI),
        (lambda: block("f16_relaxed", (1, 6, 7, 8), 24), MALI),
        (lambda: stem("f16_relaxed"), ADRENO),
        (odd_halves, MIDGARD),
    ],
)
def test_halves_are_right_with_and_without_the_extension(example, target, is_native):
    with extensions.extended(extensions.HALF) if is_native else nullcontext():
        check(example(), target, fuse=True)


@pytest.mark.needs("opencl")
@pytest.mark.parametrize("is_native", [False, True])
@pytest.mark.parametrize(("precision", "expected"), [("f16", 2055), ("f16_relaxed", 2048)])
def test_a_half_sum_loses_what_a_half_cannot_hold(precision, expected, is_native):
    g = df.Graph()
    g.output(g.conv2d(g.input("x", (1, 1, 1, 8)), np.ones((4, 1, 1, 8), np.float32)))
    with extensions.extended(extensions.HALF) if is_native else nullcontext():
        result = df.compile(g, target=MALI, precision=precision)(np.float32([[[[2048, *[1] * 7]]]]))
    assert (result == expected).all()


@pytest.mark.parametrize(("target", "is_dotted"), [(MALI, True), ("opencl:mali-g76", True), ("opencl:mali-g72", False)])
def test_depthwise_filters_use_the_dot_product_where_there_is_one(target, is_dotted):
    assert (multiplies(quantised_block(), target) == {"dot product"}) == is_dotted


@pytest.mark.needs("opencl")
@pytest.mark.parametrize("target", [MALI, MIDGARD])
def test_bytes_are_exact(target):
    check(quantised_block(), target)


@pytest.mark.needs("opencl")
@pytest.mark.parametrize(("dtype", "depth"), [("float32", 44), ("float32", 43), ("int8", 88), ("uint8", 88)])
def test_a_thread_with_one_channel_is_right(dtype, depth):
    g = classifier(dtype, depth)
    g.steer(g.outputs[next(iter(g.outputs))], df.DirectConv2dSettings(n0=1, k0=16))
    check(g, MALI, fuse=True)


@pytest.mark.parametrize(("target", "precision"), [(MALI, None), ("opencl:mali-g72", "f16"), (ADRENO, "f16_relaxed")])
def test_a_fused_kernel_moves_whole_vectors(target, precision):
    g = block(precision, (1, 7, 7, 160), 960)
    fused = [x for x in df.generate(g, target, precision=precision).kernels if len(x.report.stages) > 1]
    widths = [int(n) for kernel in fused for n in re.findall(r"(?:load|store)\w*x(\d+)_global", kernel.function)]
    assert min(widths) >= 4 and not any(re.search(r"\*\(global", kernel.function) for kernel in fused)


@pytest.mark.parametrize("in_image", [False, True])
def test_a_thread_with_one_channel_loads_its_weights_along_the_sum(in_image):
    g = Example()
    settings = df.DirectConv2dSettings(n0=1, k0=16, export_weights_to_cl_image=in_image)
    g.output(g.conv2d(g.given(floats(0, (1, 7, 7, 64))), floats(1, (40, 1, 1, 64)), settings=settings))
    source = df.generate(g, MALI).kernels[0].function
    assert source.count("fma(") == 16
    assert source.count("read_imagef(" if in_image else "x16_global(filters") == (4 if in_image else 1)


def test_the_loop_of_a_sum_divides_nothing_to_find_its_texels():
    g = Example()
    g.output(g.conv2d(g.given(floats(0, (1, 14, 14, 96))), floats(1, (576, 1, 1, 96))))
    loop = re.search(r"for \(int k .*?}", df.generate(g, MALI).kernels[0].function, re.DOTALL)[0]
    assert "read_imagef" in loop and " / " not in loop


@pytest.mark.needs("clang")
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-cl-std=CL1.2", {"read_imageh", "arm_dot_acc"}),
        ("-cl-std=CL1.2 -DDF_NO_HALF -DDF_NO_DOT", set()),
        (f"-cl-std=CL3.0 {WITHOUT_ARM}", {"read_imageh", "dot_4x8packed_ss_int"}),
    ],
)
def test_every_form_compiles_against_the_standard_header(flags, expected):
    examples = block("f16_relaxed"), squeeze_excite("f16_relaxed"), odd_halves(), quantised_block()
    kernels = [kernel for g in examples for kernel in df.generate(g, ADRENO, **g.options).kernels]
    command = [
        "clang",
        "-x",
        "cl",
        *flags.split(),
        "-target",
        "spir",
        "-Werror",
        "-O0",
        "-S",
        "-emit-llvm",
        "-o",
        "-",
        "-",
    ]
    command += ["-cl-no-stdinc", "-Xclang", "-finclude-default-header"]
    built = subprocess.run(command, input=sources.joined(kernels), text=True, capture_output=True)
    assert built.returncode == 0, built.stderr
    assert set(re.findall("read_imageh|arm_dot_acc|dot_4x8packed_ss_int", built.stdout)) == expected


def half_sums_in_any_plan():
    with any_plan(1):
        check(block("f16_relaxed", (1, 5, 6, 8), 16), MALI, fuse=True)
    check(odd_halves(), ADRENO, fuse=True)


@pytest.mark.needs("opencl", "oclgrind")
def test_half_sums_are_clean_under_oclgrind(tmp_path):
    assert oclgrind_log("import test_mobile; test_mobile.half_sums_in_any_plan()", tmp_path) == ""
