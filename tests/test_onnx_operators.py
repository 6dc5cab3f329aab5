"""The importer's translations against ONNX Runtime: attributes, old opsets, layouts and shape arithmetic."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from onnx_builder import Builder, draw, kinds, random_step, results_of

import dynfuse as df
from dynfuse.importers.onnx import OnnxFile
from dynfuse.importers.onnx.operators import OPERATORS

TARGETS = [None, "cpu"]  # None is the NumPy reference, which is quick enough for long sweeps


def random_window(b, count):
    kernel = draw(b, 1, 3, count)
    attributes = {"kernel_shape": kernel, "strides": draw(b, 1, 3, count)}
    rule = b.rng.choice(["NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
    if rule == "NOTSET":
        return attributes | {"dilations": draw(b, 1, 2, count), "pads": b.rng.integers(0, kernel * 2).tolist()}
    return attributes | {"auto_pad": str(rule), "strides": np.minimum(attributes["strides"], kernel).tolist()}


@pytest.mark.parametrize(("target", "cases"), [(None, 150), ("cpu", 5)])
def test_convolutions(target, cases):
    b, outputs = Builder(), []
    for _ in range(cases):
        count, (groups, depth, width) = draw(b, 1, 2, 1)[0], draw(b, 1, 3, 3)
        x, window = b.input(b.random(2, groups * depth, *draw(b, 5, 8, count))), random_window(b, count)
        kernel, bias = window["kernel_shape"], b.random(groups * width)
        outputs.append(b.Conv(x, b.random(groups * width, depth, *kernel), bias, group=groups, **window))
        if "auto_pad" not in window:
            window["output_padding"] = b.rng.integers(0, window["strides"]).tolist()
        outputs.append(b.ConvTranspose(x, b.random(groups * depth, width, *kernel), bias, group=groups, **window))
    b.check(*outputs, target=target)


@pytest.mark.parametrize(("target", "cases"), [(None, 200), ("cpu", 5)])
def test_pools(target, cases):
    b, outputs = Builder(), []
    for _ in range(cases):
        count, (ceil_mode, include) = draw(b, 1, 3, 1)[0], draw(b, 0, 1, 2)
        x, window = b.input(b.random(2, 3, *draw(b, 5, 8, count))), random_window(b, count)
        ceil_mode *= "auto_pad" not in window
        outputs.append(b.MaxPool(x, ceil_mode=ceil_mode, **window))
        include *= not (ceil_mode and count == 3)
        outputs.append(b.AveragePool(x, ceil_mode=ceil_mode, count_include_pad=include, **window))
    b.check(*outputs, target=target)


def test_volume_convolutions():
    b, outputs = Builder(), []
    for groups in [1, 2, 4] * 8:
        x, window = b.input(b.random(2, 4, *draw(b, 5, 7, 3))), random_window(b, 3)
        outputs.append(
            b.Conv(x, b.random(8, 4 // groups, *window["kernel_shape"]), b.random(8), group=groups, **window)
        )
    b.check(*outputs)


def test_functions_of_constants_fold():
    b = Builder()
    x, table = b.input(b.random(3, 4)), b.random(3, 4) * 3
    count = b.Cast(b.ReduceProd(b.Shape(x), keepdims=0), to=1)
    sums = [b.CumSum(table, -1, exclusive=flags & 1, reverse=flags >> 1) for flags in range(4)]
    constants = [count, *sums, b.Sin(table), b.Cos(table), b.Round(table), b.Sign(table)]
    assert set(kinds(b.check(*(b.Add(x, constant) for constant in constants)))) == {"add"}


def test_resize_modes():
    b, outputs = Builder(19), []
    x = b.input(b.random(1, 2, 5, 8))
    rules = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    modes = [{"mode": "linear"}, {"mode": "cubic"}, *({"nearest_mode": rule} for rule in rules)]
    coordinates = ("half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel", "half_pixel_symmetric")
    for mode, name in itertools.product(modes, coordinates):
        attributes = mode | {"coordinate_transformation_mode": name}
        outputs.append(b.Resize(x, None, [1, 1, 1.7, 0.6], **attributes))
        outputs.append(b.Resize(x, None, None, [1, 2, 10, 3], **attributes))
    outputs.append(b.Resize(x, None, [1.0, 2, 3, 1], mode="linear"))
    outputs.append(b.Resize(x, None, [2.0, 2, 1, 2]))
    outputs.append(b.Resize(x, None, [1, 1, 0.6, 0.3], mode="linear", antialias=1))
    b.check(*outputs)


@pytest.mark.parametrize(("target", "chains"), [(None, 400), ("cpu", 5)])
def test_operators_follow_lazy_layouts(target, chains):
    b, outputs = Builder(), []
    for _ in range(chains):
        shape = tuple(draw(b, 1, 4, 4))
        x = b.Conv(b.input(b.random(*shape)), b.random(shape[1], shape[1], 1, 1))
        for _ in range(6):
            x, shape = random_step(b, x, shape)
        outputs.append(x)
    b.check(*outputs, target=target)


@pytest.mark.parametrize("opset", [7, 9, 10, 11, 12, 13, 18])
def test_each_opset_has_its_own_meaning(opset):
    b = Builder(opset)
    x = b.Conv(b.input(b.random(2, 3, 4, 5)), b.random(4, 3, 1, 1))

    def moved(operator, since, *operands, outputs=1, **values):
        """From opset `since`, these attributes are inputs."""
        add = getattr(b, operator)
        return (
            add(*operands, *values.values(), outputs=outputs)
            if opset >= since
            else add(*operands, outputs=outputs, **values)
        )

    outputs = [
        b.Softmax(x),
        b.Softmax(x, axis=2),
        b.LogSoftmax(x, axis=1),
        b.Clip(x),
        moved("Clip", 11, x, min=-0.5, max=0.25),
        moved("Pad", 11, x, pads=[0, 1, 2, 0, 0, 0, -1, 3], value=1.5),
        moved("Slice", 10, x, starts=[1, -3], ends=[99, -1], axes=[1, 3]),
        moved("Squeeze", 13, moved("Unsqueeze", 13, x, axes=[0, 3]), axes=[3]),
        moved("ReduceSum", 13, x, axes=[1, 2]),
        moved("ReduceMean", 18, x, axes=[3]),
        moved("ReduceMax", 18, x, axes=[0, 1]),
        *moved("Split", 13, x, outputs=2, split=[1, 1]),
        b.BatchNormalization(x, b.random(4), b.random(4), b.random(4), np.abs(b.random(4))),
        b.InstanceNormalization(x, b.random(4), b.random(4)),
        b.DepthToSpace(x, blocksize=2),
        b.Dropout(x),
        b.Tile(x, [1, 2, 1, 3]),
    ]
    for mode in ("nearest", "linear"):
        if opset < 10:
            scales = [1.0, 1.0, 2.0, 1.5]
            outputs.append(b.Upsample(x, scales, mode=mode) if opset == 9 else b.Upsample(x, scales=scales, mode=mode))
        for scales in ([1, 1, 2, 1.5], [1, 1, 0.75, 0.4]) if opset >= 10 else ():
            outputs.append(b.Resize(x, *[np.zeros(0)] * (opset > 10), scales, mode=mode))
    if opset in (11, 12):
        old = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
        outputs.append(b.Resize(x, np.zeros(0), np.zeros(0), [2, 4, 7, 3], **old))
    b.check(*outputs)


@pytest.mark.parametrize("target", TARGETS)
def test_masks_and_compound_activations(target):
    b = Builder()
    x, y = b.input(b.random(3, 5)), b.input(b.random(5))
    mask = b.And(b.Greater(x, y), b.Not(b.Less(x, 0.1)))
    compounds = (b.Ceil(x), b.Mish(x), b.Selu(x), b.Softsign(x), b.Reciprocal(x), b.Pow(x, 3.0), b.ReduceL2(x, [1]))
    bounded = b.Clip(x, b.input(np.array(-0.25, np.float32)), 0.5)
    b.check(b.Where(mask, x, y), b.Cast(mask, to=1), b.Mean(x, y, x), bounded, *compounds, target=target)


def test_shape_arithmetic_folds_away():
    b = Builder()
    x = b.input(b.random(1, 3, 4, 4), dims=["N", 3, "H", "W"])
    shape = b.Shape(x)
    doubled = b.Resize(x, None, None, b.Mul(shape, [1, 1, 2, 2]))
    half = b.Cast(b.Floor(b.Div(b.Cast(b.Gather(shape, 2), to=11), b.Cast(2, to=11))), to=7)
    rows = b.Reshape(doubled, b.Concat(b.Unsqueeze(half, [0]), b.Constant(value_ints=[-1]), axis=0))
    wanted = b.Constant(value_ints=[2, -1, -1])
    ones = b.Cast(b.ConstantOfShape(b.Shape(wanted)), to=7)
    expanded = b.Expand(rows, b.Where(b.Equal(wanted, -1), b.Add(ones, 1), wanted))
    graph = b.check(doubled, expanded, b.Range(b.Mod(half, 2), b.Size(x), 7))
    assert graph.outputs[doubled].shape == (1, 3, 8, 8)
    assert set(kinds(graph)) == {"transpose", "resize_nearest", "reshape", "broadcast"}


def test_a_network_is_turned_once():
    b = Builder()
    x = b.Div(b.Sub(b.Cast(b.input(np.ones((1, 3, 6, 6), np.uint8)), to=1), b.random(3, 1, 1)), 2.0)
    x = b.Conv(x, b.random(8, 3, 3, 3), out="stem")
    tokens = b.LayerNormalization(b.Transpose(x, perm=[0, 2, 3, 1]), b.random(8))
    x = b.Add(x, b.Transpose(b.MatMul(tokens, b.random(8, 8)), perm=[0, 3, 1, 2]))
    x = b.Conv(x, b.random(8, 1, 3, 3), group=8, out="filtered")
    graph = b.check(b.Gemm(b.Flatten(b.GlobalAveragePool(x)), b.random(5, 8), b.random(5), transB=1, out="logits"))
    expected = "transpose cast sub div conv2d layer_norm mul gemm add depthwise_conv2d mean gemm reshape"
    assert kinds(graph) == expected.split()
    named = [graph.tensors[name].component.kind for name in ("stem", "filtered", "logits")]
    assert named == ["conv2d", "depthwise_conv2d", "gemm"]


def test_a_channel_shuffle_stays_on_the_channel_axis():
    b = Builder()
    x = b.Conv(b.input(b.random(1, 3, 4, 5)), b.random(6, 3, 1, 1))
    x = b.Reshape(b.Transpose(b.Reshape(x, [1, 2, 3, 4, 5]), perm=[0, 2, 1, 3, 4]), [1, 6, 4, 5])
    graph = b.check(b.Conv(x, b.random(2, 6, 1, 1)))
    transposes = [x.component.axes for x in graph.live() if x.component and x.component.kind == "transpose"]
    assert transposes == [(0, 2, 3, 1), (0, 1, 2, 4, 3), (0, 3, 1, 2)]


def test_signals_need_no_views_between_layers():
    b = Builder()
    x = b.Relu(b.Conv(b.input(b.random(1, 3, 20)), b.random(4, 3, 3)))
    x = b.Mul(b.Add(x, b.Conv(x, b.random(4, 1, 3), group=4, pads=[1, 1])), b.random(4, 1))
    found = " ".join(kinds(b.check(b.MaxPool(x, kernel_shape=[2]))))
    assert "conv2d relu depthwise_conv2d add mul max_pool2d" in found


@pytest.mark.parametrize("target", TARGETS)
def test_known_pitfalls(target):
    b = Builder()
    ones, taps = b.input(np.ones((1, 1, 2, 2), np.float32)), np.arange(9.0).reshape(1, 1, 3, 3)
    column = b.input(np.float32([1.0, 1.1, 1.2]).reshape(1, 1, 3, 1))
    last = b.input(np.float32([0, 0, 0, 1]).reshape(1, 4, 1, 1))
    signed = b.Conv(b.input(np.float32([-2, 3]).reshape(1, 1, 1, 2)), np.ones((1, 1, 1, 1)))
    normal = b.BatchNormalization(signed, [1.0], [0.0], [0.0], [1.0], epsilon=0.0)
    expected = {
        b.Conv(ones, taps, strides=[2, 2], auto_pad="SAME_UPPER"): [8],
        b.Conv(ones, taps, strides=[2, 2], auto_pad="SAME_LOWER"): [24],
        b.Conv(column, np.ones((1, 1, 1, 1)), strides=[3, 3], auto_pad="SAME_UPPER"): [1],
        b.Conv(last, np.ones((16, 2, 1, 1)), group=2): [0] * 8 + [1] * 8,
        normal: [-2, 3],
        b.Relu(normal): [0, 3],
        b.Add(signed, b.Relu(signed)): [-2, 6],
    }
    results = results_of(b.graph(*expected), b.feeds, target)
    assert {name: result.ravel().tolist() for name, result in results.items()} == expected


def test_the_docs_list_every_operator():
    page = (Path(__file__).parents[1] / "docs" / "onnx.md").read_text()
    table = page[page.index("## Operators") : page.index("## Layouts")]
    assert set(OPERATORS) <= set(re.findall(r"\w+", table))


def test_any_tensor_can_be_asked_for_in_the_files_layout():
    b = Builder()
    inner = b.Conv(b.input(b.random(1, 3, 4, 5)), b.random(6, 3, 1, 1))
    file = OnnxFile(b.model(b.Relu(b.Sin(b.Reshape(inner, b.Shape(inner), out="same")))))
    assert file.tensor_names == [inner, "same"]
    assert file.build({}, [inner]).outputs[inner].shape == (1, 6, 4, 5)
    with pytest.raises(df.Error, match=r"no tensor 'sane'.*'same'"):
        file.build({}, ["sane"])
