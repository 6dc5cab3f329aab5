"""Short kernels that share a launch on NVIDIA."""

import subprocess
from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
from comparison import check, differences, run
from example import Example, floats
from ptx_emulation import emulated_relays

import dynfuse as df
from dynfuse.codegen.gpu.relays import MOST_LEGS
from dynfuse.export import export

NVIDIA = "opencl:h100"


def layers(count, precision=None, shape=(1, 6, 7, 16), settings=None):
    """A softmax between convolutions keeps them apart, and the arena's places are used again and again."""
    g, channels = Example(precision), shape[-1]
    y = first = g.given(floats(0, shape))
    for n in range(count):
        weights = floats(n + 1, (channels, 3, 3, channels), scale=0.05)
        y = g.softmax(g.conv2d(y, weights, padding="same", settings=settings if n == 1 else None) + first)
    g.output(y)
    return g


def test_short_kernels_share_a_few_launches():
    program = df.generate(layers(MOST_LEGS), NVIDIA)
    assert (len(program.kernels), len(program.launches)) == (2 * MOST_LEGS, 2)
    assert sum((x.components for x in program.launches), ()) == sum((x.components for x in program.kernels), ())


@pytest.mark.parametrize(("target", "fuse"), [(NVIDIA, False), ("opencl:mali-g78", True), ("avx2", True)])
def test_elsewhere_each_kernel_is_a_launch(target, fuse):
    program = df.generate(layers(2), target, fuse=fuse)
    assert program.launches == program.kernels


def test_a_kernel_that_fills_the_gpu_has_its_own_launch():
    assert not df.generate(layers(2, shape=(64, 56, 56, 16)), NVIDIA).relayed


def test_a_relays_parameters_fit_in_4_kb():
    g = df.Graph()
    g.output(reduce(g.add, [g.input(f"x{n}", (4,), "float32") for n in range(520)]))
    program = df.generate(g, NVIDIA)
    assert program.relayed and all(8 * (len(x.arguments) + 1) <= 4096 for x in program.launches)
    assert sum((x.components for x in program.launches), ()) == sum((x.components for x in program.kernels), ())


def test_relaxed_maths_does_not_reach_a_neighbour():
    program = df.generate(layers(3, settings=df.DirectConv2dSettings(fast_relaxed_math=True)), NVIDIA)
    assert ["-cl-fast-relaxed-math" in x.options for x in program.launches] == [False, True, False]
    assert program.launches[1] == program.kernels[2]


@pytest.mark.needs("opencl")
def test_a_relay_is_right_each_time_with_its_instructions_emulated():
    g = layers(2)
    model = emulated_relays(g)
    assert len(model.program.launches) == 1
    for seed in range(3):
        g.arrays = {name: floats(seed, x.shape) for name, x in g.arrays.items()}
        assert not differences(g, run(model, g))
    assert len(model.time_kernels(*g.arrays.values(), repeats=1)) == len(model.kernels) == 4


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "f16"])
def test_relays_give_the_bits_of_their_kernels_each_time(precision):
    g = layers(MOST_LEGS, precision, (1, 14, 14, 32))
    model = df.compile(g, target="opencl", precision=precision)
    one_by_one = df.Model(replace(model.program, relayed=()))
    assert model.program.relayed or "sm_75" not in model.program.machine.features
    for seed in range(500):
        x = floats(seed, model.inputs[0].shape)
        assert np.array_equal(model(x), one_by_one(x))
    check(layers(3, precision), "opencl")


@pytest.mark.gpu
def test_an_exported_project_runs_its_relays(tmp_path):
    g = layers(3)
    model, (x,) = df.compile(g, target="opencl"), g.arrays.values()
    model.export(tmp_path)
    x.tofile(tmp_path / "x.bin")
    subprocess.run("make -s && ./run x.bin y.bin", shell=True, check=True, cwd=tmp_path)
    assert np.array_equal(np.fromfile(tmp_path / "y.bin", np.float32), model(x).ravel())


def test_an_export_holds_the_relays_and_not_their_kernels(tmp_path):
    export(df.generate(layers(2), NVIDIA), tmp_path)
    assert (tmp_path / "kernels" / "kernels0.cl").read_text().count("kernel void model_df_relay_") == 1
    assert ".launch_count = 1," in (tmp_path / "opencl.c").read_text()
