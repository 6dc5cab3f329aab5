"""Views, transpositions and short rows whose lanes are not neighbours in memory."""

import pytest
from comparison import check
from example import Example, floats, integers, side_by_side

import dynfuse as df


def transposes():
    g = Example()
    for x in (floats(0, (2, 5, 7, 19)), integers(1, (1, 6, 7, 3), "uint8"), floats(2, (1, 3, 5, 9), "float16")):
        x = g.given(x)
        g.output(g.transpose(x, (0, 3, 1, 2)))
        g.output(g.transpose(g.activation(x, "neg"), (0, 2, 3, 1)))
    return g


def strided_views():
    g = Example()
    for x in (floats(0, (3, 64)), integers(1, (2, 58), "int8")):
        x, (rows, length) = g.given(x), x.shape
        g.output(-x[:, ::2])
        g.output(-x[:, ::-1])
        g.output(-g.reshape(g.transpose(g.reshape(x, (rows, 2, -1)), (0, 2, 1)), (rows, length))[:, 2:])
    return g


def padded_lanes():
    g = Example()
    for length, widths in ((5, (2, 3)), (24, (0, 4)), (150, (37, 100))):
        g.output(-g.pad(g.given(floats(length, (3, length))), ((0, 0), widths), 1.5))
    return g


def short_rows():
    g = Example()
    g.output(g.argmax(g.given(integers(0, (2, 19, 21), "uint8", 0, 9))))
    g.output(g.argmax(g.given(floats(1, (35, 7), special=True)), last=True))
    g.output(g.softmax(g.given(floats(2, (37, 2), special=True))))
    g.output(g.softmax(g.given(integers(3, (18, 2), "int8"), df.Quant(0.05, 3))))
    g.output(g.layer_norm(g.given(floats(4, (20, 7)))))
    return g


def long_softmaxes():
    g = Example()
    for shape, axis in (((2, 300), 1), ((2, 4100), 1), ((19, 5), 0)):
        g.output(g.softmax(g.given(floats(0, shape, scale=5)), axis))
    return g


@pytest.mark.parametrize("target", ["cpu", "avx2", "neon", "opencl"], indirect=True)
def test_they_match_the_reference(target):
    cases = (transposes, strided_views, padded_lanes, short_rows, long_softmaxes)
    check(side_by_side([case() for case in cases]), target, fuse=True, threads=(3,))


@pytest.mark.parametrize("target", ["avx512", "neon"])
def test_nothing_goes_lane_by_lane(target):
    g = df.Graph()
    x = g.input("x", (1, 16, 16, 32))
    g.output(g.transpose(x, (0, 3, 1, 2)))
    g.output(g.softmax(g.reshape(x, (-1, 2))))
    g.output(-x[:, :, :, ::2])
    for kernel in df.generate(g, target).kernels:
        assert "DF_SHUFFLE" in kernel.function and "lane <" not in kernel.function
