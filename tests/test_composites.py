"""Composites against their definitions, written as plain loops."""

import numpy as np
import pytest

import dynfuse as df
from dynfuse.ir import composites, reference


def scattered(x, weights, stride, dilation, crop, size, groups):
    result = np.zeros((len(x), *size, len(weights)))
    for row, column, *tap in np.ndindex(*x.shape[1:3], *weights.shape[1:3]):
        at = np.array([row, column]) * stride + np.array(tap) * dilation - crop
        if np.all((at >= 0) & (at < size)):
            parts = zip(np.split(x[:, row, column], groups, 1), np.split(weights[:, *tap], groups), strict=True)
            result[:, *at] += np.concatenate([pixels @ filters.T for pixels, filters in parts], axis=1)
    return result


@pytest.mark.parametrize("quantised", [False, True])
def test_transposed_convolution_scatters_each_pixel(quantised):
    rng = np.random.default_rng(0)
    for _ in range(100):
        groups, depth, width = rng.integers(1, 4, 3).tolist()
        stride, dilation, kernel, image = rng.integers(1, 5, (4, 2))
        crop, size = rng.integers(-2, 5, 2), rng.integers(1, 14, 2)
        x = rng.integers(0, 100, (2, *image, groups * depth))
        weights = rng.integers(-100, 100, (groups * width, *kernel, depth))
        bias, scales = rng.integers(-99, 99, len(weights)), rng.uniform(1, 2, len(weights))
        g = df.Graph()
        if quantised:
            source = g.input("x", x.shape, "uint8", quant=df.Quant(1.0, 7))
            operands = g.constant((weights + 3).astype("int8"), quant=df.Quant(scales, 3)), bias.astype("int32")
        else:
            source, operands = g.input("x", x.shape), (weights.astype("float32"), bias.astype("float32"))
        geometry = {"stride": stride, "dilation": dilation, "crop": crop, "size": size, "groups": groups}
        y = g.output(composites.conv_transpose2d(g, source, *operands, **geometry), "y")
        result = reference.run(g, {"x": (x + source.type.zero_point).astype(source.dtype)})["y"]
        np.testing.assert_array_equal(result, scattered(x, weights, **geometry) + bias)
        assert y.quant == (df.Quant(scales) if quantised else None)


def test_space_to_depth_undoes_depth_to_space():
    x = np.arange(2 * 3 * 12, dtype="float32").reshape(1, 2, 3, 12)
    g = df.Graph()
    spread = g.output(composites.depth_to_space(g, g.input("x", x.shape), 2), "spread")
    g.output(composites.space_to_depth(g, spread, 2), "back")
    result = reference.run(g, {"x": x})
    np.testing.assert_array_equal(result["spread"][0, 1, 0], x[0, 0, 0, 6:9])
    np.testing.assert_array_equal(result["back"], x)


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "edge", "wrap"])
def test_padding_from_inside(mode):
    x, widths = np.arange(12, dtype="float32").reshape(3, 4), [(1, 2), (0, 3)]
    g = df.Graph()
    g.output(composites.pad_from_inside(g, g.input("x", x.shape), widths, mode), "y")
    np.testing.assert_array_equal(reference.run(g, {"x": x})["y"], np.pad(x, widths, mode))
