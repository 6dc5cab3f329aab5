"""Concatenation, and the life cycle of a CPU kernel."""

from itertools import pairwise

import numpy as np
import pytest
from comparison import check
from example import Example, floats, integers

import dynfuse as df
from dynfuse import Quant


def branches(axis):
    g = Example()
    x = g.given(floats(0, (2, 5, 6, 7)))
    g.output(g.concat([g.conv2d(x, floats(1, (7, 1, 1, 7))), g.depthwise_conv2d(x, floats(2, (1, 1, 7)))], axis))
    return g


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("target", ["avx2", "neon", "opencl:mali-g78"])
def test_producers_store_straight_into_their_slices(target, axis):
    program = df.generate(branches(axis), target)
    assert len(program.kernels) == 2
    assert program.arena_bytes == 0


@pytest.mark.parametrize("target", ["cpu", "neon", "opencl"], indirect=True)
def test_any_axis_and_dtype(target):
    g = branches(2)
    for axis, dtype in enumerate(("int64", "int16", "float16")):
        x = g.given(integers(axis, (2, 3, 5), "int8").astype(dtype))
        g.output(g.concat([x, g.concat([x + x, x[:, ::-1]], axis)], axis))
    check(g, target, fuse=True, threads=(3,))


@pytest.mark.parametrize("target", ["cpu", "neon", "opencl"], indirect=True)
def test_inputs_are_requantised_with_ties_away_wherever_they_lie(target):
    g = Example()
    parts = [g.given(np.full((2, 19), 5, np.uint8), Quant(0.5)), g.given(np.uint8([[138], [255]]), Quant(3, 128))]
    g.output(g.concat([*parts, g.given(np.uint8([[7], [8]]), Quant(1))], quant=Quant(1)))
    assert df.compile(g, target=target)(*g.arrays.values()).tolist() == [[3] * 19 + [30, 7], [3] * 19 + [255, 8]]
    with pytest.raises(df.Error, match="quantisations differ"):
        g.concat(parts)


def test_out_on_a_slice_writes_at_a_width_offset():
    g = df.Graph()
    g.output(g.concat([g.input("x", (3, 4))]))
    x, wide = floats(0, (3, 4)), np.full((3, 9), 7, np.float32)
    df.compile(g)(x, out=wide[:, 2:6])
    assert np.array_equal(wide, np.pad(x, ((0, 0), (2, 3)), constant_values=7))


@pytest.mark.parametrize("target", ["cpu", "neon"], indirect=True)
def test_the_parts_of_a_kernels_window_equal_the_whole(target):
    g, image = df.Graph(), floats(0, (1, 9, 7, 24))
    g.output(g.conv2d(g.input("x", image.shape), floats(1, (150, 3, 3, 24)), padding="same"))
    model = df.compile(g, target=target)
    (kernel,), whole = model.kernels, model(image)
    assert kernel.name and min(kernel.minimum_workload) >= 1 and kernel.report.micro_kernels
    rows, blocks = (sorted({0, size // 3, size}) for size in kernel.window)
    assert len(rows) + len(blocks) > 4
    written = np.zeros(whole.shape, int)
    for window in ((*row, *block) for row in pairwise(rows) for block in pairwise(blocks)):
        part = np.full_like(whole, np.nan)
        model.run_kernel(kernel, *(part if x.written else image for x in kernel.arguments), window=window)
        touched = ~np.isnan(part)
        assert np.array_equal(part[touched], whole[touched])
        written += touched
    assert (written == 1).all()


def test_the_micro_kernel_follows_the_instruction_set():
    g = df.Graph()
    g.output(g.conv2d(g.input("x", (1, 8, 8, 32), "int8"), integers(0, (32, 1, 1, 32), "int8")))
    chosen = [df.generate(g, x).kernels[0].report.micro_kernels for x in ("neon", "neon:cortex-a76", "avx2", "avx512")]
    assert len(set(chosen)) == 4


def test_growing_concatenations_share_one_tensor():
    g = Example()
    parts = [g.conv2d(g.given(floats(0, (1, 5, 6, 3))), floats(1, (8, 1, 1, 3)))]
    for layer in range(1, 5):
        parts.append(g.conv2d(g.concat(parts), floats(layer, (8, 1, 1, 8 * layer), scale=0.3)))
    g.output(g.concat(parts))
    program = df.generate(g, "avx2")
    assert program.arena_bytes == 0 and not any("copy" in kernel.name for kernel in program.kernels)
    check(g, fuse=True, threads=())
