"""Each field of GemmInfo: its result against plain NumPy, what it does to the kernels, and its refusals."""

import dataclasses

import numpy as np
import pytest
from example import Example, floats, integers
from numpy.lib.stride_tricks import sliding_window_view

import dynfuse as df
from dynfuse import GemmInfo, PadStrideInfo, Quant
from dynfuse.fusion.rewrites import simplify
from dynfuse.ir import reference
from dynfuse.ir.components.views import Gather

METHODS = ("im2col", "indirect", "conv")
IMAGE, FILTERS, BIAS = floats(0, (2, 7, 6, 5)), floats(1, (9, 3, 2, 5)), floats(2, 9)
A, B = floats(3, (6, 10)), floats(4, (10, 9))
BYTES, BYTE_FILTERS = integers(5, IMAGE.shape, "uint8"), integers(6, FILTERS.shape, "int8")
INT_BIAS, SCALES = integers(7, 9, "int32", -900, 900), np.linspace(0.01, 0.02, 9)


def convolved(x, filters, stride=(1, 1), padding=(0, 0, 0, 0), value=0, dilation=1):
    padded = np.pad(x.astype(float), ((0, 0), padding[:2], padding[2:], (0, 0)), constant_values=value)
    span = [(size - 1) * dilation + 1 for size in filters.shape[1:3]]
    windows = sliding_window_view(padded, span, (1, 2))[:, :: stride[0], :: stride[1], :, ::dilation, ::dilation]
    return np.einsum("nhwcyx,oyxc->nhwo", windows, filters.astype(float))


def cases(g):
    """(name, tensor, its value by NumPy)"""
    x, a, q = g.given(IMAGE), g.given(A), g.given(BYTES, Quant(0.5, 100))
    filters = g.constant(BYTE_FILTERS, quant=Quant(SCALES))
    for method in METHODS:
        info = GemmInfo(method=method, padding_value=-1.5 if method != "im2col" else 0)
        y = g.conv2d(x, FILTERS, BIAS, stride=(2, 1), dilation=2, padding=(2, 1, 0, 3), settings=info)
        yield method, y, convolved(IMAGE, FILTERS, (2, 1), (2, 1, 0, 3), info.padding_value, 2) + BIAS
        y = g.conv2d(q, filters, INT_BIAS, padding="same", settings=GemmInfo(method=method))
        yield f"8-bit {method}", y, convolved(BYTES - 100.0, BYTE_FILTERS, padding=(1, 1, 0, 1)) + INT_BIAS

    info = GemmInfo(method="indirect", ps_info=PadStrideInfo((1, 2), (0, 2, 0, 0)), padding_top=1, padding_left=2)
    y = g.gemm(x, g.given(FILTERS.transpose(1, 2, 3, 0).copy()), info=info)
    yield "a GEMM over an image", y, convolved(IMAGE, FILTERS, (1, 2), (1, 2, 2, 0))

    y = g.gemm(a, g.given(B.T.copy()), BIAS, info=GemmInfo(transpose_b=True, activation_info=("tanh", 2, 0.5)))
    yield "transpose_b and an activation", y, 2 * np.tanh(0.5 * (A @ B + BIAS))
    yield "repacked", g.gemm(a, B, info=GemmInfo(reshape_b_only_on_first_run=False)), A @ B

    batch = floats(8, (2, 5, 3))
    y = g.gemm(x, batch, info=GemmInfo(reinterpret_input_as_3d=True))
    yield "3-D input", y, IMAGE.reshape(2, 42, 5) @ batch
    yield "3-D output", g.gemm(a, B, info=GemmInfo(depth_output_gemm3d=2)), (A @ B).reshape(2, 3, 9)

    info = GemmInfo(fixed_format=True, weight_format="OHWIo4")
    yield "fixed format", g.gemm(a, g.given(df.pack_weights(B, "OHWIo4")), info=info, out_channels=9), A @ B
    info = GemmInfo(fixed_format=True, weight_format="OHWIo8i4")
    packed = g.constant(df.pack_weights(BYTE_FILTERS, "OHWIo8i4"), quant=Quant(SCALES))
    yield "constant fixed format", g.conv2d(q, packed, settings=info), convolved(BYTES - 100.0, BYTE_FILTERS)

    left, right = integers(9, A.shape, "int8"), integers(10, B.shape, "int8")
    info, weights = GemmInfo(negated_offsets=True), g.constant(right, quant=Quant(1, -3))
    yield "negated offsets", g.gemm(g.given(left, Quant(1, 7)), weights, info=info), (left + 7.0) @ (right - 3.0)
    y = g.conv2d(q, filters, INT_BIAS, padding=(1, 0, 0, 0), settings=info)
    yield "negated past uint8", y, convolved(BYTES + 100.0, BYTE_FILTERS, padding=(1, 0, 0, 0)) + INT_BIAS

    # The result's scale is 0.5 * 0.25 * 512 = 64, so the bound of 640 is ten steps above the offset.
    stage = df.OutputStage(2**30, 8, offset=20, rounding="single")
    info = GemmInfo(output_stage=stage, activation_info=("bounded_relu", 640))
    y = g.gemm(g.given(left, Quant(0.5)), g.constant(right, quant=Quant(0.25)), INT_BIAS, info=info)
    yield "output stage", y, np.clip(np.floor((left.astype(float) @ right + INT_BIAS) / 512 + 0.5), 0, 10) + 20


@pytest.fixture(scope="module")
def every_field():
    g, expected = Example(), {}
    for name, tensor, expected[name] in cases(g):
        g.output(tensor, name)
    return g, expected


def assert_all_right(results, expected):
    for name, wanted in expected.items():
        tolerance = 2e-5 if results[name].dtype.kind == "f" else 0
        assert results[name].shape == wanted.shape, name
        np.testing.assert_allclose(results[name], wanted, rtol=0, atol=tolerance, err_msg=name)


def test_it_has_acls_fifteen_fields():
    assert len(dataclasses.fields(GemmInfo)) == 15


@pytest.mark.parametrize("fuse", [True, False])
def test_the_lowered_graph_means_the_same(every_field, fuse):
    g, expected = every_field
    assert_all_right(reference.run(g, g.arrays), expected)
    assert_all_right(reference.run(simplify(g, fuse), g.arrays), expected)


@pytest.mark.parametrize("target", ["cpu", "neon:cortex-a76", "opencl"], indirect=True)
def test_every_field_gives_the_right_result(every_field, target):
    g, expected = every_field
    assert_all_right(df.compile(g, target=target).run(g.arrays), expected)


def convolution(settings=None):
    g = df.Graph()
    g.output(g.conv2d(g.input("x", IMAGE.shape), FILTERS, padding="same", settings=settings, name="conv"))
    return g


def product(b, info=None, **keywords):
    g = df.Graph()
    g.output(g.gemm(g.input("a", A.shape), b(g) if callable(b) else b, info=info, name="product", **keywords))
    return g


@pytest.mark.parametrize("target", ["neon", "opencl:mali-g78"])
def test_the_methods_are_three_ways_to_reach_the_input(target):
    im2col, indirect, conv = (df.generate(convolution(GemmInfo(method=method)), target) for method in METHODS)
    assert [len(program.kernels) for program in (im2col, indirect, conv)] == [2, 1, 1]
    assert im2col.kernels[0].arguments[-1].nbytes == IMAGE.nbytes * 3 * 2
    assert indirect.arena_bytes == conv.arena_bytes == 0
    assert indirect.kernels[0].function != conv.kernels[0].function
    steered = df.generate(convolution(), target, settings={"conv": GemmInfo(method="indirect")})
    assert steered.kernels[0].function == indirect.kernels[0].function


def test_outside_taps_point_at_the_pad_row():
    lowered = simplify(convolution(GemmInfo(method="indirect")), True)
    ((pixels, table),) = [x.inputs for x in lowered.live() if isinstance(x.component, Gather)]
    assert pixels.shape == (2, 43, 5)
    assert table.value[0, 5].tolist() == [[42, 42], [5, 42], [11, 42]]


@pytest.mark.parametrize("target", ["avx2", "neon", "opencl:mali-g78"])
def test_b_is_packed_once_every_time_or_never(target):
    def kernels(*arguments, **keywords):
        return len(df.generate(product(*arguments, **keywords), target).kernels)

    assert kernels(B) == 1
    assert kernels(B, GemmInfo(reshape_b_only_on_first_run=False)) == 2
    assert kernels(lambda g: g.input("b", B.T.shape), GemmInfo(transpose_b=True)) == 2
    info = GemmInfo(fixed_format=True, weight_format=df.weight_format(target))
    packed = df.pack_weights(B, info.weight_format)
    assert kernels(lambda g: g.input("b", packed.shape), info, out_channels=9) == 1


def test_constant_weights_stay_in_their_fixed_format():
    info, packed = GemmInfo(fixed_format=True, weight_format="OHWIo4i2"), df.pack_weights(B, "OHWIo4i2")
    assert packed.tobytes() not in df.generate(product(B), "neon").weights.tobytes()
    assert packed.tobytes() in df.generate(product(packed, info, out_channels=9), "neon").weights.tobytes()
    assert packed.tobytes() in df.generate(product(B), "neon", settings={"product": info}).weights.tobytes()


def test_each_target_wants_its_own_vector_width():
    assert [df.weight_format(target) for target in ("neon", "avx2", "avx512")] == ["OHWIo4", "OHWIo8", "OHWIo16"]


def test_the_packed_layout_is_acls():
    packed = df.pack_weights(FILTERS, "OHWIo4i2")
    assert packed.shape == (3, 3, 2, 3, 4, 2)
    for o, h, w, i in np.ndindex(FILTERS.shape):
        assert packed[o // 4, h, w, i // 2, o % 4, i % 2] == FILTERS[o, h, w, i]
    assert np.count_nonzero(packed) == FILTERS.size


def test_a_bf16_format_rounds_the_weights_to_even():
    b = np.float32([[1 + 2**-8, 1 + 3 * 2**-8, -2.5, np.inf, np.nan]])
    info, g = GemmInfo(fixed_format=True, weight_format="OHWIo4i2_bf16"), df.Graph()
    g.output(g.gemm(g.input("a", (1, 1)), df.pack_weights(b, info.weight_format), info=info, out_channels=5), "y")
    np.testing.assert_array_equal(df.compile(g)(np.ones((1, 1), np.float32)), [[1, 1 + 2**-6, -2.5, np.inf, np.nan]])


def test_fast_mode_uses_bf16_only_where_the_target_has_it():
    b = floats(0, (10, 64))
    fast, plain = (df.generate(product(b, GemmInfo(fast_mode=on)), "avx512:zen4").kernels[0] for on in (True, False))
    assert fast.report.micro_kernels != plain.report.micro_kernels
    assert "bf16" in " ".join(fast.report.notes)
    without = df.generate(product(b, GemmInfo(fast_mode=True)), "avx2").kernels[0]
    assert without.function == df.generate(product(b), "avx2").kernels[0].function
    assert "fast_mode" in " ".join(without.report.notes)
    error = np.abs(df.compile(product(b, GemmInfo(fast_mode=True)))(A) - A @ b)
    assert (error <= 2**-7 * (np.abs(A) @ np.abs(b))).all()


def test_the_tail_fuses_and_the_result_keeps_the_name():
    g = product(B, GemmInfo(activation_info="gelu"))
    assert list(g.outputs) == ["product"]
    (kernel,) = df.generate(g, "neon").kernels
    assert kernel.components == ("product/gemm", "product")
    repacked = df.generate(g, "neon", settings={"product": GemmInfo(reshape_b_only_on_first_run=False)})
    assert repacked.kernels[1].components == kernel.components


def test_a_dynamic_image_takes_a_method_and_a_padding_value():
    g = df.Graph()
    info = GemmInfo(method="indirect", padding_value=2)
    g.output(g.conv2d(g.input("x", ("n", "h", "w", 5)), FILTERS, padding=(1, 1, 1, 0), settings=info))
    expected = convolved(IMAGE, FILTERS, padding=(1, 1, 1, 0), value=2)
    np.testing.assert_allclose(df.compile(g)(IMAGE), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"method": "winograd"}, "must be None or one of"),
        ({"ps_info": (2, 2)}, "PadStrideInfo"),
        ({"output_stage": 3}, "OutputStage"),
        ({"activation_info": "mish"}, "no activation 'mish'"),
        ({"activation_info": ("relu", 1, 2, 3)}, "must be a name"),
        ({"activation_info": "bounded_relu"}, "needs its bound"),
        ({"padding_top": -1}, "padding_top"),
        ({"padding_value": "0"}, "must be a number"),
        ({"transpose_b": "no"}, "True or False"),
        ({"depth_output_gemm3d": -2}, "height"),
        ({"weight_format": "OHWIo4"}, "without fixed_format"),
        ({"fixed_format": True, "weight_format": "ANY"}, "df.weight_format"),
        ({"fixed_format": True, "weight_format": "OHWIo6"}, "no weight format"),
        ({"fixed_format": True, "weight_format": "OHWIo4_bf16"}, "no weight format"),
        ({"fixed_format": True, "weight_format": "OHWIo4", "transpose_b": True}, "transpose_b"),
        ({"fixed_format": True, "weight_format": "OHWIo4", "reshape_b_only_on_first_run": False}, "never repacked"),
        ({"padding_left": 1}, "padding_left would have no effect"),
        ({"ps_info": PadStrideInfo(2)}, "ps_info would have no effect"),
        ({"method": "conv"}, r"B must be \(kh, kw, in, out\)"),
        ({"negated_offsets": True}, "neither operand"),
        ({"output_stage": df.OutputStage(1)}, "needs int32 sums"),
        ({"reinterpret_input_as_3d": True}, "needs A as"),
        ({"depth_output_gemm3d": True}, "give the height"),
        ({"depth_output_gemm3d": 4}, "does not divide"),
        ({"transpose_b": True}, "inner sizes"),
        ({"fixed_format": True, "weight_format": "OHWIo4"}, "df.pack_weights"),
    ],
)
def test_a_gemm_refuses_what_it_cannot_honour(fields, message):
    with pytest.raises(df.Error, match=message):
        product(B, GemmInfo(**fields))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"settings": GemmInfo(transpose_b=True)}, "transpose_b has no effect"),
        ({"settings": GemmInfo(padding_value=1)}, "no tap lies outside"),
        ({"settings": GemmInfo(ps_info=PadStrideInfo(2)), "stride": 3}, "contradicts"),
        ({"settings": GemmInfo(padding_top=2), "padding": (1, 1, 1, 1)}, "contradict"),
        ({"settings": GemmInfo(padding_top=2), "padding": "same"}, "contradict"),
        ({"settings": GemmInfo(depth_output_gemm3d=3)}, "height of 5"),
        ({"settings": GemmInfo(method="im2col"), "groups": 3}, "needs groups=1"),
        ({"out_channels": 9}, "only for a fixed_format"),
    ],
)
def test_a_convolution_refuses_what_it_cannot_honour(keywords, message):
    g = df.Graph()
    x, filters = g.input("x", IMAGE.shape), g.constant(FILTERS)
    with pytest.raises(df.Error, match=message):
        g.conv2d(x, filters, **keywords)
    assert list(g.tensors.values()) == [x, filters]


@pytest.mark.parametrize(
    ("built", "given", "message"),
    [
        (None, GemmInfo(depth_output_gemm3d=2), "the result would change"),
        (None, GemmInfo(method="indirect"), "needs a convolution"),
        (GemmInfo(activation_info="relu"), GemmInfo(activation_info="gelu"), "built with another activation_info"),
    ],
)
def test_steering_keeps_what_the_graph_was_built_to_give(built, given, message):
    with pytest.raises(df.Error, match=message):
        df.generate(product(B, built), "c", settings={"product": given})
