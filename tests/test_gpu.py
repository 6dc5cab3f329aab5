"""The GPU scheduler: what it fuses, that its other plans are right too, and NVIDIA's instructions."""

import random
import subprocess
from itertools import product
from unittest import mock

import numpy as np
import pytest
from comparison import check, differences, run
from example import Example, floats, integers
from ptx_emulation import emulated
from test_memory_safety import oclgrind_log

import dynfuse as df
from dynfuse.backends import sources
from dynfuse.codegen.gpu import scheduler
from dynfuse.codegen.gpu.planning import plans

NVIDIA, MALI = "opencl:h100", "opencl:mali-g78"


def block(precision=None, shape=(2, 9, 10, 16), wide=48, window=3, stride=1, activation="relu6", special=False):
    g, channels = Example(precision), shape[-1]
    x = g.given(floats(0, shape, special=special))
    y = g.activation(g.conv2d(x, floats(1, (wide, 1, 1, channels), scale=0.3), floats(2, (wide,))), activation)
    y = g.depthwise_conv2d(y, floats(3, (window, window, wide), scale=0.3), stride=stride, padding="same")
    y = g.conv2d(g.activation(y, activation), floats(4, (channels, 1, 1, wide), scale=0.2), floats(5, (channels,)))
    g.output(y + x if stride == 1 else y)
    return g


def quantised_block(dtype="uint8", zero_point=100):
    g = Example()
    y = g.given(integers(0, (1, 8, 7, 3), dtype), df.Quant(0.1, 7))
    for seed, shape in enumerate([(32, 3, 3, 3), (3, 3, 32), (24, 1, 1, 32)]):
        weights = g.constant(integers(seed, shape, dtype), quant=df.Quant(0.002, zero_point))
        y = (g.conv2d if len(shape) == 4 else g.depthwise_conv2d)(y, weights, padding="same")
        y = g.quantize(y, df.Quant(0.2, 3), dtype)
    g.output(y)
    return g


def stem(precision):
    g = Example(precision)
    x = g.transpose(g.given(floats(0, (1, 3, 13, 12), special=True)), (0, 2, 3, 1))
    g.output(g.conv2d(x, floats(1, (16, 3, 3, 3)), floats(2, (16,)), stride=2, padding="same"))
    return g


def squeeze_excite(precision=None):
    g = Example(precision)
    x = g.activation(g.given(floats(0, (2, 7, 6, 64))), "relu")
    y = g.activation(g.conv2d(g.mean(x, (1, 2), keepdims=True), floats(1, (8, 1, 1, 64)), floats(2, (8,))), "relu")
    g.output(g.conv2d(x * g.activation(g.conv2d(y, floats(3, (64, 1, 1, 8))), "sigmoid"), floats(4, (24, 1, 1, 64))))
    return g


def pooled_block(function="average", dtype="float32", precision=None):
    g, shape, is_real = Example(precision), (2, 14, 10, 8), dtype == "float32"
    x = g.given(floats(0, shape, special=True)) if is_real else g.given(integers(0, shape, dtype), df.Quant(0.1, 7))
    weights = floats(1, (3, 3, 8)) if is_real else g.constant(integers(1, (3, 3, 8), dtype), quant=df.Quant(0.01))
    y = g.depthwise_conv2d(x, weights, padding="same")
    y = g.activation(y, "hard_swish") if is_real else g.quantize(y, df.Quant(0.2, 3), dtype)
    g.output(y)
    g.output(g.pool2d(y, function, (7, 5), stride=(7, 5)))
    return g


def shortcut(precision=None, settings=None):
    g = Example(precision)
    x = g.conv2d(g.given(floats(0, (2, 9, 11, 8), special=True)), floats(1, (16, 3, 3, 8), scale=0.2), stride=2)
    y = g.conv2d(x := g.activation(x, "relu"), floats(2, (24, 1, 1, 16), scale=0.3), settings=settings)
    y = g.depthwise_conv2d(y, floats(3, (3, 3, 24), scale=0.3), padding="same")
    g.output(g.conv2d(y, floats(4, (16, 1, 1, 24), scale=0.3)) + x)
    return g


def any_plan(seed):
    """In place of the cheapest plan, one of the many that are possible, and always with fusion."""
    chance = random.Random(seed)

    def chosen(*arguments):
        found = [plan for plan in plans(*arguments, count=200) if plan.tiling.threads <= 128]
        return [chance.choice(found)._replace(cycles=0)] if found else []

    return mock.patch.object(scheduler, "plans", chosen)


@pytest.mark.parametrize("target", [NVIDIA, MALI, "opencl:adreno-740"])
def test_a_block_is_one_kernel_within_the_devices_limits(target):
    program = df.generate(block(shape=(8, 56, 56, 24), wide=144, stride=2), target, precision="f16")
    (kernel,) = program.kernels
    assert len(kernel.report.stages) == 3 and program.arena_bytes == 0
    assert kernel.local_size <= program.machine.max_work_group
    assert kernel.report.micro_kernels.count("mma.sync f16") == (2 if target == NVIDIA else 0)


def test_float32_never_goes_to_tensor_cores():
    assert not any("mma" in kernel.source for kernel in df.generate(block(), NVIDIA).kernels)


@pytest.mark.parametrize("scale", [1e5, 1e-8])
def test_weights_past_the_range_of_a_half_are_not_rounded_to_one(scale):
    g = Example("f16")
    g.output(g.conv2d(g.given(floats(0, (1, 4, 4, 16), scale=1e-3)), floats(1, (16, 1, 1, 16), scale=scale)))
    assert df.generate(g, NVIDIA, precision="f16").kernels[0].report.micro_kernels == ("fma",)


@pytest.mark.needs("opencl")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("example", [lambda: block(window=5, stride=2), quantised_block, squeeze_excite])
def test_any_plan_is_right(example, seed):
    with any_plan(seed):
        check(example(), "opencl", fuse=True)


@pytest.mark.needs("opencl")
@pytest.mark.parametrize(
    ("seed", "case"), list(enumerate(product(["average", "max"], ["float32", "int8", "float32", "int8"])))
)
def test_a_pool_takes_each_items_total_from_a_depthwise_convolution(seed, case):
    g = pooled_block(*case)
    with any_plan(seed):
        model = df.compile(g, target="opencl")
    assert len(model.kernels) == 1
    assert not differences(g, run(model, g))


@pytest.mark.needs("opencl")
@pytest.mark.parametrize("seed", range(3))
def test_a_shortcut_may_start_inside_a_kernel(seed):
    g = shortcut()
    with any_plan(seed):
        model = df.compile(g, target="opencl")
    assert len(model.kernels) == 1
    assert not differences(g, run(model, g))


def test_a_shortcut_does_not_read_what_was_rounded_for_a_multiply():
    with any_plan(0):
        assert len(df.generate(shortcut(), NVIDIA).kernels) == 1
        assert len(df.generate(shortcut(settings=df.GemmInfo(fast_mode=True)), NVIDIA).kernels) == 2


NVIDIA_EXAMPLES = {
    "shortcut": lambda: shortcut("f16"),
    "block": lambda: block("f16", (1, 5, 6, 16), 32, special=True),
    "bf16": lambda: block("bf16", (1, 5, 6, 8), 16, stride=2, activation="silu"),
    "stem": lambda: stem("f16"),
    "uint8": quantised_block,
    "squeeze": lambda: squeeze_excite("f16"),
    "int8": lambda: quantised_block("int8", 0),
}


@pytest.mark.needs("opencl")
@pytest.mark.parametrize("name", NVIDIA_EXAMPLES)
def test_nvidias_kernels_with_their_instructions_emulated(name):
    g = NVIDIA_EXAMPLES[name]()
    model = emulated(g, **g.options)
    assert any("mma.sync" in x for kernel in model.kernels for x in kernel.report.micro_kernels)
    assert not differences(g, run(model, g))


GATES = {
    "silu": ("swish", lambda g, x: g.activation(x, "silu")),
    "x * sigmoid": ("swish", lambda g, x: x * g.activation(x, "sigmoid")),
    "hard_swish": ("saturated_fma", lambda g, x: g.activation(x, "hard_swish")),
    "x * hard_sigmoid": ("saturated_fma", lambda g, x: g.activation(x, "hard_sigmoid", a=0.2) * x),
    "sigmoid": ("sigmoid", lambda g, x: g.activation(x, "sigmoid")),
    "another's gate": ("sigmoid", lambda g, x: g.activation(x, "abs") * g.activation(x, "sigmoid")),
}


@pytest.mark.needs("opencl")
@pytest.mark.parametrize("on", ["emulation", pytest.param("card", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", GATES)
def test_gates_take_their_short_forms_over_the_whole_range(name, on):
    g, (row, gated) = Example("f16"), GATES[name]
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    g.output(gated(g, g.depthwise_conv2d(g.given(halves.reshape(1, 64, 128, 8)), np.ones((1, 1, 8), np.float32))))
    assert f"fast_{row}_f32" in df.generate(g, NVIDIA, **g.options).kernels[0].function
    model = emulated(g, **g.options) if on == "emulation" else df.compile(g, target="opencl", **g.options)
    assert not differences(g, run(model, g))


@pytest.mark.needs("opencl")
def test_a_split_sum_counts_the_steps_of_pixels_that_do_not_fill_a_piece():
    g = Example("f16")
    g.output(g.conv2d(g.given(floats(0, (1, 7, 7, 3))), floats(1, (16, 7, 7, 3))))
    assert not differences(g, run(emulated(g, **g.options), g))


@pytest.mark.needs("opencl")
def test_maps_may_be_computed_in_the_loads_of_tensor_cores():
    def inside_loads(routines, *arguments):
        return [
            plan._replace(cycles=0)
            for plan in plans([x for x in routines if x.phases[0].inner] or routines, *arguments)
        ]

    g = squeeze_excite("f16")
    with mock.patch.object(scheduler, "plans", inside_loads):
        model = emulated(g, **g.options)
    assert model.kernels[-1].name == "mul_conv2d" and "local memory" not in model.kernels[-1].heading
    assert not differences(g, run(model, g))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", NVIDIA_EXAMPLES)
def test_any_plan_is_right_on_this_gpu(name, seed):
    with any_plan(seed):
        check(NVIDIA_EXAMPLES[name](), "opencl", fuse=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "activation"), [("f16", "relu6"), ("f16", "silu"), (None, "hard_swish")])
def test_a_large_block_on_this_gpu(precision, activation):
    check(block(precision, (16, 28, 28, 32), 192, activation=activation, special=True), "opencl", fuse=True)


@pytest.mark.needs("clang")
@pytest.mark.parametrize("target", [MALI, "opencl:mali-t880", "opencl:adreno-740", NVIDIA, "opencl:t4"])
def test_kernels_are_opencl_c_1_2(target):
    examples = block("f16"), block(), quantised_block(), squeeze_excite("bf16"), stem("f16")
    kernels = [kernel for g in examples for kernel in df.generate(g, target, **g.options).launches]
    triple = "spir" if "mali" in target or "adreno" in target else "nvptx64-nvidia-nvcl"
    command = ["clang", "-x", "cl", "-cl-std=CL1.2", "-target", triple, "-fsyntax-only", "-Werror", "-"]
    command += ["-cl-no-stdinc", "-Xclang", "-finclude-default-header"]  # its built-in table lacks some functions
    built = subprocess.run(command, input=sources.joined(kernels), text=True, capture_output=True)
    assert built.returncode == 0, built.stderr


@pytest.mark.needs("opencl")
def test_an_nvidia_target_runs_on_the_device_that_is_present():
    g = block("f16")
    assert np.allclose(
        *(df.compile(g, target=x, precision="f16")(*g.arrays.values()) for x in (NVIDIA, "cpu")), atol=0.05
    )


@pytest.mark.needs("opencl", "oclgrind")
def test_mobile_kernels_are_clean_under_oclgrind(tmp_path):
    code = (
        "import test_gpu as t\n"
        "with t.any_plan(0):\n"
        "    t.check(t.block('f16', (1, 6, 7, 8), 24, stride=2), t.MALI, fuse=True)\n"
        "    t.check(t.squeeze_excite(), 'opencl:adreno-740', fuse=True)\n"
        "    t.check(t.pooled_block(), t.MALI, fuse=True)\n"
        "t.check(t.quantised_block(), t.MALI, fuse=True)"
    )
    assert oclgrind_log(code, tmp_path) == ""


@pytest.mark.needs("opencl")
@pytest.mark.parametrize("function", ["average", "max"])
def test_a_large_image_is_pooled_in_blocks(function):
    g = Example()
    g.output(g.pool2d(g.given(floats(0, (2, 14, 24, 8), special=True)), function, (14, 24)))
    assert "7x8 stride 7x8" in df.generate(g, MALI).kernels[0].report.stages[0]
    check(g, "opencl")
