"""What the CPU scheduler makes of networks: lost fusion, or a lost fast path, fails here though results stay right."""

import numpy as np
import pytest
from comparison import check
from example import Example, floats, integers, side_by_side

import dynfuse as df

MOBILENETS = (
    "mobilenetv2_100.onnx",
    "mobilenetv2_100_qdq.onnx",
    "tf2_mobilenet_v2_1.0_224_ptq.tflite",
    "mobilenet_v2_1.0_224_quant.tflite",
)
CPUS = ("avx512", "avx2", "neon:cortex-a76")


def workspace(program):
    return program.arena_bytes + program.scratch_bytes


def names(graph, target):
    return [kernel.name for kernel in df.generate(graph, target).kernels]


def image(*shape):
    g = Example()
    return g, g.given(floats(0, (1, *shape)))


@pytest.mark.parametrize("file", MOBILENETS)
def test_mobilenet_is_few_kernels_in_little_memory(shared, file):
    graph = df.load(shared / "models" / file)
    graph = graph.specialised({name: (1, *x.shape[1:]) for name, x in graph.inputs.items()})
    fused, unfused = (df.generate(graph, "avx512", fuse=fuse) for fuse in (True, False))
    assert len(fused.kernels) <= 25
    assert 3 * workspace(fused) <= workspace(unfused)
    for kernel in fused.kernels:
        if kernel.report.multiplies > 10**7:
            assert np.prod(np.floor_divide(kernel.window, kernel.minimum_workload)) >= 7, kernel.heading
    alone, busiest = (sum(dict(kernel.report.cycles)[threads] for kernel in fused.kernels) for threads in (1, 16))
    assert 9 * busiest < alone <= 16 * busiest


@pytest.mark.parametrize("target", CPUS)
def test_an_inverted_residual_is_one_kernel_whose_wide_tensors_are_never_whole(target):
    g, x = image(56, 56, 24)
    wide = g.activation(g.conv2d(x, floats(1, (144, 1, 1, 24))), "relu6")
    wide = g.activation(g.depthwise_conv2d(wide, floats(2, (3, 3, 144)), padding="same"), "relu6")
    g.output(g.conv2d(wide, floats(3, (24, 1, 1, 144))) + x)
    program = df.generate(g, target)
    assert len(program.kernels) == 1
    assert program.arena_bytes == 0 and program.scratch_bytes < wide.type.size * 4 / 4


def test_a_large_image_streams_too():
    g = df.Graph()
    wide = g.conv2d(g.input("x", (1, 1080, 1920, 16)), floats(1, (96, 1, 1, 16)))
    g.output(g.conv2d(g.depthwise_conv2d(wide, floats(2, (3, 3, 96)), stride=2), floats(3, (24, 1, 1, 96))))
    assert workspace(df.generate(g, "avx512")) < wide.type.size * 4 / 100


@pytest.mark.parametrize("target", CPUS)
def test_any_windows_fuse_by_the_same_rule(target):
    g, x = image(64, 64, 32)
    g.output(g.depthwise_conv2d(g.depthwise_conv2d(x, floats(1, (3, 3, 32))), floats(2, (5, 5, 32)), padding="same"))
    assert names(g, target) == ["depthwise_conv2d_depthwise_conv2d"]
    g, x = image(64, 64, 8)
    g.output(g.pool2d(g.conv2d(x, floats(1, (32, 3, 3, 8)), padding="same"), "max", 3, stride=2))
    assert names(g, target) == ["conv2d_max_pool2d"]


def test_bytes_are_stored_rather_than_the_floats_that_they_stand_for():
    g = Example()
    x = g.given(integers(0, (1, 28, 28, 32), "uint8"), df.Quant(0.1, 3))
    y = g.quantize(
        g.depthwise_conv2d(x, g.constant(integers(1, (3, 3, 32), "int8"), quant=df.Quant(0.01))), x.quant, "uint8"
    )
    g.output(g.dequantize(y) * g.reduce(g.dequantize(g.pool2d(y, "max", 2)), "mean", (1, 2), keepdims=True))
    assert y.type.size <= df.generate(g, "avx512").arena_bytes < 2 * y.type.size


def test_a_widening_map_that_moved_to_its_reader_may_lie_before_a_shortcut():
    g = Example()
    narrow = g.pool2d(g.given(integers(0, (1, 8, 8, 16), "uint8"), df.Quant(0.1, 3)), "max", 2)
    wide, shortcut = g.dequantize(narrow), g.conv2d(g.given(floats(1, (1, 4, 4, 16))), floats(2, (16, 1, 1, 16)))
    gated = wide * g.dequantize(g.pool2d(narrow, "max", 4))
    g.output(g.conv2d(gated, floats(3, (16, 1, 1, 16))) + shortcut)
    check(g, "cpu", fuse=True)


def whole_image_pools():
    g, quant = Example(), df.Quant(0.1, 3)
    for seed, (size, function) in enumerate((((23, 19), "average"), ((5, 9), "max"), ((21, 20), "max"))):
        x = g.depthwise_conv2d(g.given(floats(seed, (2, *size, 70))), floats(1, (3, 3, 70)), padding="same")
        g.output(x * g.pool2d(x, function, size))
    x = g.given(integers(3, (2, 22, 25, 8), "uint8"), quant)
    x = g.quantize(g.conv2d(x, g.constant(integers(4, (40, 1, 1, 8), "int8"), quant=df.Quant(0.002))), quant, "uint8")
    g.output(g.reduce(x, "sum", (1, 2), keepdims=True))
    g.output(g.pool2d(g.activation(g.given(floats(5, (1, 12, 7, 20))), "tanh"), "average", (3, 7)))
    return g


@pytest.mark.parametrize("target", CPUS)
def test_a_large_image_is_pooled_by_rows_in_the_kernel_that_makes_it(target):
    g, x = image(56, 56, 96)
    x = g.depthwise_conv2d(x, floats(1, (3, 3, 96)), padding="same")
    g.output(x * g.reduce(x, "mean", (1, 2), keepdims=True))
    first = df.generate(g, target).kernels[0]
    assert "average_pool2d 1x56" in first.heading and first.window[0] == 56


@pytest.mark.parametrize("target", CPUS[:2])
def test_shuffled_channels_and_constants_for_each_channel_move_in_whole_vectors(target):
    g, x = image(14, 14, 96)
    shuffled = g.reshape(g.transpose(g.reshape(x, (1, 14, 14, 2, 48)), (0, 1, 2, 4, 3)), x.shape)
    g.output(g.concat([shuffled[:, :, :, :48], g.given(floats(1, (1, 14, 14, 48)))]))
    for channels in (24, 200):
        x = g.given(floats(2, (1, 56, 56, channels)))
        g.output(g.conv2d(g.activation(x * floats(3, channels), "relu"), floats(4, (32, 1, 1, channels))))
    assert not any("gathered" in kernel.function for kernel in df.generate(g, target).kernels)


def dense_convolutions():
    g = Example()
    for seed, (shape, outputs, padding) in enumerate((((2, 7, 9, 17), 35, "same"), ((1, 16, 12, 16), 16, "valid"))):
        x = g.given(floats(seed, shape))
        for _ in range(2):
            weights = floats(seed, (outputs, 3, 3, x.shape[-1]), scale=0.1)
            x = g.activation(g.conv2d(x, weights, floats(3, outputs), padding=padding), "relu")
        g.output(x)
    x = floats(4, (1, 16, 9, 8))
    x[0, 5, 4, 3] = np.nan
    g.output(g.conv2d(g.transpose(g.given(x), (0, 2, 3, 1)), floats(5, (16, 3, 3, 16)), padding=(0, 2, 1, 0)))
    return g


def narrow_convolutions():
    g = Example()
    x = floats(0, (2, 5, 14, 9))
    x[0, 2, 6, 0] = np.nan
    g.output(g.conv2d(g.given(x), floats(1, (1, 3, 3, 9)), floats(2, 1), padding="same", stride=(1, 2)))
    x = g.given(integers(3, (1, 4, 17, 21), "int8"), df.Quant(0.1, -7))
    g.output(g.conv2d(x, integers(4, (3, 5, 5, 21), "int8"), integers(5, 3, "int32"), padding="same"))
    return g


def half_vectors():
    g, quant, x = Example(), df.Quant(0.1, 3), floats(0, (1, 9, 31, 3))
    x[0, 4, 8, 2], x[0, 1, 21, 0] = np.inf, np.nan
    g.output(g.conv2d(g.given(x), floats(1, (7, 3, 3, 3)), floats(2, 7), padding="same", stride=2))
    for width, outputs in ((27, 24), (8, 37)):
        x = g.given(integers(3, (1, 5, width, 72), "uint8"), quant)
        x = g.depthwise_conv2d(x, g.constant(integers(4, (3, 3, 72), "int8"), quant=df.Quant(0.002)), padding="same")
        g.output(g.conv2d(g.quantize(x, quant, "uint8"), integers(5, (outputs, 1, 1, 72), "int8")))
    return g


def test_channels_that_fill_half_a_vector_take_two_lanes_each():
    assert all("load_pair" in kernel.function for kernel in df.generate(half_vectors(), "avx512").kernels)


def narrow_images():
    g = Example()
    for seed, size in enumerate(((3, 3), (7, 2))):
        x = g.conv2d(g.given(floats(seed, (2, *size, 130))), floats(1, (128, 3, 3, 130), scale=0.1), padding="same")
        g.output(g.depthwise_conv2d(x, floats(2, (3, 3, 128)), padding="same"))
    return g


def enlargements():
    g = Example()
    for dtype, mode, last in (("uint8", "bilinear", False), ("int8", "nearest", True), ("float32", "bilinear", False)):
        data = floats(0, (2, 4, 6, 5)) if dtype == "float32" else integers(0, (2, 4, 6, 5), dtype, 0, 9)
        g.output(g.argmax(g.resize(g.given(data), (21, 53), mode=mode), last=last))
        g.output(g.transpose(g.resize(g.given(data), (19, 40), mode=mode), (0, 3, 1, 2)))
    return g


@pytest.mark.parametrize("target", CPUS)
def test_dense_and_narrow_convolutions_and_enlargements_take_their_own_paths(target):
    stages = [stage for kernel in df.generate(dense_convolutions(), target).kernels for stage in kernel.report.stages]
    assert len(stages) == 5 and all("Winograd" in stage for stage in stages)
    assert "elements of the window" in df.generate(narrow_convolutions(), target).kernels[0].heading
    assert "rows of" in "".join(kernel.heading for kernel in df.generate(narrow_images(), target).kernels)
    kernels = df.generate(enlargements(), target).kernels
    assert len(kernels) == 6 and all("planes" in kernel.heading for kernel in kernels)


@pytest.mark.parametrize("target", ["cpu", "avx2", "c", "neon"], indirect=True)
def test_those_paths_match_the_reference(target):
    check(
        side_by_side(
            [
                dense_convolutions(),
                narrow_convolutions(),
                half_vectors(),
                narrow_images(),
                enlargements(),
                whole_image_pools(),
            ]
        ),
        target,
        fuse=True,
    )


def relaxable(is_relaxed):
    g = Example()
    x, settings = g.given(floats(0, (1, 6, 7, 19), "float16")), df.DirectConv2dSettings(fast_relaxed_math=is_relaxed)
    g.output(g.activation(g.conv2d(x, floats(1, (21, 3, 3, 19), scale=0.1), floats(2, 21), settings=settings), "swish"))
    return g


@pytest.mark.parametrize("target", ["avx2", "avx512", "neon:cortex-a76"], indirect=True)
def test_relaxed_maths_is_shorter_and_near(target):
    (strict,), (relaxed,) = (df.generate(relaxable(is_relaxed), target).kernels for is_relaxed in (False, True))
    assert "exp_f32" in relaxed.function and "exp_f32" not in strict.function
    assert ("dot_halves" in relaxed.function) == target.startswith("neon") and "dot_halves" not in strict.function
    check(relaxable(True), target, fuse=True, threads=())


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("avx512", "vpdpbusd"),
        ("avx2", "vpmaddwd"),
        ("neon", "smlal"),
        ("neon:cortex-a76", "sdot"),
        ("neon:cortex-x2", "smmla"),
    ],
)
def test_bytes_are_multiplied_by_the_best_instruction(target, instruction):
    g = Example()
    g.output(g.conv2d(g.given(integers(0, (1, 8, 8, 64), "int8")), integers(1, (32, 1, 1, 64), "int8")))
    assert df.generate(g, target).kernels[0].report.micro_kernels == (instruction,)


@pytest.mark.parametrize("target", ["cpu", "avx2", "c", "neon"], indirect=True)
def test_winograd_keeps_an_infinity_and_does_not_overflow(target):
    g, x = df.Graph(), np.ones((2, 16, 16, 16), np.float32)
    g.output(g.conv2d(g.input("x", x.shape), np.full((20, 3, 3, 16), 0.001), padding="same"))
    x[0, 5, 5], x[1] = np.inf, 2e38
    model = df.compile(g, target=target)
    y = model(x)
    assert "Winograd" in model.kernels[0].heading
    assert np.isposinf(y[0, 4:7, 4:7]).all() and np.isfinite(y).sum() == y.size - 9 * 20
    np.testing.assert_allclose(y[1, 1:-1, 1:-1], 2.88e37, rtol=1e-5)
