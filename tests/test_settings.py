"""Each convolution setting changes the kernel and keeps the result; the configuration table; steering by name."""

import re

import numpy as np
import pytest
from comparison import check
from example import Example, floats, integers

import dynfuse as df
from dynfuse import DepthwiseConv2dSettings as Depthwise
from dynfuse import DirectConv2dSettings as Direct
from dynfuse.codegen.gpu import configuration
from dynfuse.ir.machine import Gpu

MALI = "opencl:mali-g78"
NO_IMAGE = {"export_weights_to_cl_image": False}


def add(g, settings, channels=8, dtype="float32", multiplier=1, **keywords):
    """A convolution of the kind that takes these settings."""
    make = floats if "float" in dtype else integers
    x, is_depthwise = g.given(make(0, (2, 6, 11, channels), dtype)), isinstance(settings, Depthwise)
    weights = make(1, (3, 3, channels * multiplier) if is_depthwise else (channels * multiplier, 3, 3, channels), dtype)
    method = g.depthwise_conv2d if is_depthwise else g.conv2d
    g.output(method(x, weights, padding="same", settings=settings, name=f"conv{len(g.outputs)}", **keywords))
    return g


def kernel(settings, target=MALI, **keywords):
    (only,) = df.generate(add(Example(), settings, **keywords), target).kernels
    return only


@pytest.mark.parametrize("target", ["cpu", "neon", MALI], indirect=True)
def test_any_tile_gives_the_right_result(target):
    g = Example()
    add(g, Depthwise(n0=3, m0=5, is_fma_available=False), channels=7, stride=2)
    add(g, Depthwise(n0=16, m0=8, fast_relaxed_math=True), channels=3, multiplier=3, dilation=2, dtype="float16")
    add(g, Depthwise(n0=2, m0=3), channels=5, multiplier=2, dtype="uint8")
    add(g, Direct(m0=7, n0=3, k0=2, fast_relaxed_math=True), channels=5, multiplier=2)
    add(g, Direct(m0=1, n0=8, k0=3), channels=7, dtype="int8", stride=2)
    add(g, Direct(m0=2, n0=1, k0=16), channels=19, dtype="float16", dilation=2)
    check(g, target, fuse=True, threads=())


@pytest.mark.parametrize("target", [MALI], indirect=True)
def test_images_give_the_right_result(target):
    g, both = Example(), {"export_input_to_cl_image": True, "export_weights_to_cl_image": True}
    add(g, Depthwise(**both), stride=2)
    add(g, Depthwise(n0=8, **both), dtype="float16", multiplier=4)
    add(g, Direct(export_output_to_cl_image=True, **both), channels=12)
    add(g, Direct(k0=8, export_output_to_cl_image=True, **both), dtype="float16", dilation=2)
    check(g, target, fuse=True)


@pytest.mark.parametrize("kind", [Depthwise, Direct])
def test_a_gpu_work_item_computes_m0_by_n0(kind):
    for m0, n0 in ((1, 2), (4, 2), (1, 8)):
        own = kernel(kind(m0=m0, n0=n0, **NO_IMAGE), channels=64)
        assert f"{m0} pixels x {n0} channels" in own.report.stages[0]
        sums = set(re.findall(r"float(\d*) (sum\d+_\d+) =", own.function))
        assert sum(int(lanes or 1) for lanes, _ in sums) == m0 * n0


@pytest.mark.parametrize("target", ["avx2", "neon", MALI])
@pytest.mark.parametrize(
    ("one", "other"),
    [
        (Depthwise(m0=1), Depthwise(m0=3)),
        (Depthwise(n0=4), Depthwise(n0=16)),
        (Depthwise(is_fma_available=False), Depthwise(is_fma_available=True)),
        (Direct(m0=1), Direct(m0=3)),
        (Direct(n0=4), Direct(n0=16)),
        (Direct(k0=4), Direct(k0=8)),
    ],
)
def test_a_setting_changes_the_code(target, one, other):
    assert kernel(one, target, channels=32).function != kernel(other, target, channels=32).function


def test_fma_is_used_only_where_it_is_available():
    assert "fma(" in kernel(Depthwise(is_fma_available=True), "opencl:mali-t880").function
    assert "fma(" not in kernel(Depthwise(is_fma_available=False)).function
    assert "fma(" not in kernel(Depthwise(), "opencl:mali-t880").function


def test_portable_c_fuses_a_multiply_only_on_request():
    assert "fmaf(" not in kernel(Depthwise(), "c").function
    assert "fmaf(" in kernel(Depthwise(is_fma_available=True), "c").function
    check(add(Example(), Depthwise(is_fma_available=True)), "c", fuse=True, threads=())


def test_a_cpu_kernel_says_what_became_of_a_setting():
    notes = kernel(Depthwise(n0=2, fast_relaxed_math=True, is_fma_available=True), "avx2", dtype="int8").report.notes
    assert [note.split()[0] for note in notes] == ["fast_relaxed_math:", "n0=2", "is_fma_available=True"]


@pytest.mark.parametrize("kind", [Depthwise, Direct])
def test_maths_is_strict_unless_relaxed(kind):
    assert "-cl-fast-relaxed-math" in kernel(kind(fast_relaxed_math=True)).options
    assert not [option for option in kernel(kind()).options if "math" in option]


@pytest.mark.parametrize(
    ("kind", "tensor"),
    [(Depthwise, "weights"), (Depthwise, "input"), (Direct, "weights"), (Direct, "input"), (Direct, "output")],
)
def test_an_image_flag(kind, tensor):
    settings = kind(**NO_IMAGE | {f"export_{tensor}_to_cl_image": True})
    assert not kernel(kind(**NO_IMAGE)).images
    exported = kernel(settings)
    (image,) = exported.images
    assert (image.argument is None, image.written) == (tensor == "weights", tensor == "output")
    assert ("write_image" if tensor == "output" else "read_image") in exported.function
    assert "ignored" in " ".join(kernel(settings, "neon").report.notes)
    with pytest.raises(df.Error, match="multiple of 4"):
        kernel(settings, channels=6)
    with pytest.raises(df.Error, match="float"):
        kernel(settings, dtype="int8")


def test_only_an_automatic_image_falls_back():
    assert kernel(Depthwise()).images
    assert not kernel(Depthwise(), channels=6).images
    assert not kernel(Depthwise(), "opencl:mali-g71").images


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("Mali-T880", "midgard"),
        ("Mali-G52 r1p0", "bifrost"),
        ("Mali-G78AE", "valhall"),
        ("Mali-G715-Immortalis MC11 r1p2", "valhall"),
        ("Immortalis-G720", "5th_gen"),
        ("Mali-G925", "5th_gen"),
        ("NVIDIA H100 80GB HBM3", "nvidia"),
        ("QUALCOMM Adreno(TM) 740", "adreno"),
        ("cpu-znver4", "generic"),
    ],
)
def test_a_devices_name_gives_its_family(name, family):
    assert configuration.family(Gpu(name)) == family


@pytest.mark.parametrize(
    ("gpu", "dtype", "side", "filters", "expected"),
    [
        ("t880", "uint8", 8, (32, 3, 3, 8), (4, 4, 16, False)),
        ("g78", "int8", 8, (16, 3, 3, 8), (1, 4, 16, False)),
        ("g71", "float32", 8, (32, 3, 3, 8), (2, 4, 8, False)),
        ("g76", "float16", 8, (32, 3, 3, 8), (4, 4, 8, True)),
        ("g57", "float32", 7, (8, 1, 1, 8), (4, 2, 8, True)),
        ("g57", "float32", 8, (3, 3, 3, 6), (1, 3, 16, False)),
        ("g57", "float16", 8, (4, 1, 1, 8), (2, 1, 16, True)),
        ("g57", "float16", 8, (16, 1, 1, 8), (8, 4, 4, True)),
        ("g78", "float32", 8, (4, 1, 1, 8), (1, 4, 16, True)),
        ("g78", "float32", 8, (4, 3, 3, 8), (1, 2, 16, True)),
        ("g78", "float32", 7, (32, 3, 3, 8), (1, 1, 16, True)),
        ("g720", "float32", 8, (32, 3, 3, 8), (4, 4, 4, True)),
        ("g78", "float16", 8, (3, 1, 1, 24), (1, 1, 8, True)),
        ("g78", "float16", 8, (8, 3, 3, 32), (2, 8, 16, True)),
        ("g78", "float16", 8, (16, 3, 3, 8), (5, 8, 4, True)),
        ("g78", "float16", 400, (16, 3, 3, 8), (6, 8, 4, True)),
        ("g78", "float32", 8, (1000, 3, 3, 8), (4, 4, 4, False)),
    ],
)
def test_the_direct_convolution_table_is_acls(gpu, dtype, side, filters, expected):
    g = df.Graph()
    y = g.conv2d(g.input("x", (1, side, side, filters[3]), dtype), np.ones(filters, dtype), padding="same")
    chosen = df.default_settings(y, f"opencl:mali-{gpu}")
    assert (chosen.m0, chosen.n0, chosen.k0, chosen.export_weights_to_cl_image) == expected


@pytest.mark.parametrize(
    ("gpu", "dtype", "channels", "filters", "stride", "expected"),
    [
        ("g78", "float32", 8, (3, 3, 8), 1, (4, 2, True)),
        ("g78", "float32", 8, (3, 3, 8), 2, (4, 1, True)),
        ("g78", "float32", 8, (1, 1, 8), 1, (4, 1, False)),
        ("g78", "float32", 3, (3, 9, 3), 1, (3, 1, False)),
        ("g78", "float32", 2, (3, 3, 12), 1, (2, 2, False)),
        ("g78", "float16", 8, (3, 3, 8), 1, (4, 5, True)),
        ("g77", "float16", 7, (3, 3, 7), 1, (4, 2, False)),
        ("g71", "float16", 8, (3, 3, 8), 1, (8, 5, False)),
        ("g78", "int8", 8, (3, 3, 8), 1, (4, 2, False)),
        ("g78", "int8", 2, (3, 3, 8), 1, (1, 1, False)),
    ],
)
def test_the_depthwise_table_is_acls(gpu, dtype, channels, filters, stride, expected):
    g = df.Graph()
    y = g.depthwise_conv2d(g.input("x", (1, 10, 10, channels), dtype), np.ones(filters, dtype), stride=stride)
    chosen = df.default_settings(y, f"opencl:mali-{gpu}")
    assert (chosen.n0, chosen.m0, chosen.export_weights_to_cl_image) == expected


@pytest.mark.parametrize("kind", [Depthwise, Direct])
@pytest.mark.parametrize("target", [MALI, "opencl:mali-g71"])
def test_the_table_is_what_the_generator_uses(kind, target):
    (y,) = add(Example(), kind(), channels=32).outputs.values()
    chosen = df.default_settings(y, target)
    assert kernel(chosen, target, channels=32).function == kernel(kind(), target, channels=32).function


def test_the_table_refuses_what_it_has_no_entry_for():
    g = df.Graph()
    y = g.gemm(g.input("a", (4, 4), "int32"), np.ones((4, 4), np.int32))
    with pytest.raises(df.Error, match="not int32"):
        df.default_settings(y, MALI)
    with pytest.raises(df.Error, match="OpenCL targets"):
        df.gpu_family("neon")


def test_settings_by_name_win_over_the_graphs():
    steered = df.generate(add(Example(), Depthwise(m0=1)), "neon", settings={"conv0": Depthwise(m0=3)})
    assert steered.kernels[0].function == kernel(Depthwise(m0=3), "neon").function


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"conv": Direct()}, r"no component 'conv'.*\['conv0'\]"),
        ({"x0": Direct()}, "takes no settings"),
        ({"conv0": Depthwise()}, "conv2d cannot take DepthwiseConv2dSettings"),
        ({"conv0": {"m0": 2}}, "not a settings object"),
    ],
)
def test_bad_steering_is_refused(settings, message):
    with pytest.raises(df.Error, match=message):
        df.generate(add(Example(), Direct()), "c", settings=settings)


def test_an_imported_operator_is_steered_by_its_files_name(shared):
    path = shared / "models/kws_ref_model.tflite"
    first = next(name for name in df.load(path).to_networkx() if name.endswith("/conv2d")).removesuffix("/conv2d")
    graph = df.load(path, outputs=[first])
    plain, steered = (df.compile(graph, settings=x) for x in ({}, {first: df.GemmInfo(method="im2col")}))
    assert len(steered.kernels) == len(plain.kernels) + 1
    sound = integers(0, (1, *plain.inputs[0].shape[1:]), "int8")
    assert np.array_equal(steered(sound), plain(sound))


def block():
    g = Example()
    x = g.given(floats(0, (1, 56, 56, 16)))
    y = g.activation(g.conv2d(x, floats(1, (96, 1, 1, 16), scale=0.2), name="expand"), "relu6", name="relu6")
    y = g.depthwise_conv2d(y, floats(2, (3, 3, 96), scale=0.3), padding="same", name="filter")
    g.output(g.conv2d(y, floats(3, (16, 1, 1, 96), scale=0.1), name="project"))
    return g


@pytest.mark.parametrize("name", ["expand", "relu6", "filter"])
def test_cut_after_ends_a_kernel_there(name):
    assert len(df.generate(block(), "avx2").kernels) == 1
    assert df.generate(block(), "avx2", cut_after=[name]).kernels[0].components[-1] == name


def test_f16_precision_halves_what_is_stored_and_keeps_the_ports():
    g = block()
    full, half = (df.generate(g, "avx2", precision=x, cut_after=["relu6"]) for x in (None, "f16"))
    assert half.arena_bytes * 2 == full.arena_bytes
    assert (half.inputs, half.outputs) == (full.inputs, full.outputs)
    g.precision, g.cuts = "f16", ["relu6"]
    check(g, fuse=True, threads=())


def test_validate_lists_all_that_a_target_would_refuse(monkeypatch):
    monkeypatch.setenv("CC", "false")
    g = add(Example(), Depthwise(export_weights_to_cl_image=True), channels=6)
    add(add(g, Direct()), Direct(export_input_to_cl_image=True), dtype="int8")
    assert df.validate(g, target="neon") == []
    first, second, *others = df.validate(g, target=MALI)
    assert "conv0" in first and "conv2" in second and not others
    assert len(df.validate(g, MALI, settings={"conv0": Depthwise(), "other": Direct()}, cut_after=["none"])) == 3
    assert "no target 'sve'" in df.validate(g, "sve")[0]


def test_validate_checks_an_open_batch():
    g = df.Graph()
    settings = Depthwise(export_input_to_cl_image=True)
    g.output(g.depthwise_conv2d(g.input("x", ("n", 4, 4, 6)), floats(0, (3, 3, 6)), settings=settings))
    assert df.validate(g) == []
    assert len(df.validate(g, MALI)) == 1
