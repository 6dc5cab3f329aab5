"""Calling a model: layouts, `out=`, DLPack, dynamic shapes, pickling and warm starts."""

import json
import pickle
import sys
from pathlib import Path

import handmade
import numpy as np
import pytest
from click.testing import CliRunner
from handmade import SHAPE, chain, chained, sample, script

import dynfuse as df
from dynfuse import model as model_module
from dynfuse import recipe
from dynfuse.cli import main


class OnlyDLPack:
    """Offers what a PyTorch tensor does, and nothing that NumPy could copy from."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.fixture(scope="module")
def model():
    return df.Model(chain(), 2)


@pytest.fixture(scope="module")
def pair():
    """2x and 3x."""
    machine = handmade.machine_of("cpu")
    arguments = [(handmade.read("input"), handmade.written("output", n)) for n in range(2)]
    kernels = [
        handmade.kernel(machine, "scale", "y[i] = x[i] * w[0]", own, weights_offset=256 * n)
        for n, own in enumerate(arguments)
    ]
    return df.Model(handmade.program(machine, kernels, outputs=("double", "triple")))


def layouts(x):
    """Writable arrays that equal `x`, none of them dense, aligned and in the processor's byte order."""
    padded = np.zeros((20, 25), np.float32)
    padded[3:15, 1:21:2] = x
    misaligned = np.frombuffer(bytearray(b"?" + x.tobytes()), np.float32, offset=1).reshape(SHAPE)
    return [np.asfortranarray(x), padded[3:15, 1:21:2], x[::-1].copy()[::-1], misaligned, x.astype(">f4")]


def residual(shape):
    g = df.Graph()
    x = g.input("x", shape)
    g.output(g.activation(x, "relu") + x, name="y")
    return g


def test_any_layout_goes_in_and_out(model):
    x = sample()
    for given, out in zip(layouts(x), layouts(sample(1)), strict=True):
        assert model(given, out=out) is out
        np.testing.assert_array_equal(out, chained(x))
        np.testing.assert_array_equal(model(given), chained(x))
    repeated = np.broadcast_to(x[0], SHAPE)
    np.testing.assert_array_equal(model(repeated), chained(repeated))


def test_results_are_the_callers_own(model):
    results = [model(sample(seed)) for seed in range(3)]
    for seed, result in enumerate(results):
        np.testing.assert_array_equal(result, chained(sample(seed)))


def test_out_may_be_a_slice_beside_the_input(model):
    both = np.zeros((12, 21), np.float32)
    both[:, :10] = sample()
    model(both[:, :10], out=both[:, 10:20])
    np.testing.assert_array_equal(both, np.hstack([sample(), chained(sample()), np.zeros((12, 1))]))


def test_several_outputs(pair):
    x, out = sample(), np.empty(SHAPE, np.float32)
    np.testing.assert_array_equal(pair(x), (2 * x, 3 * x))
    assert isinstance(pair(x), tuple) and pair(x, out=(None, out))[1] is out
    results = pair.run({"x": x}, out={"double": out})
    assert list(results) == ["double", "triple"] and results["double"] is out
    np.testing.assert_array_equal(out, 2 * x)
    with pytest.raises(df.Error, match="overlaps"):
        pair(x, out=(out, out))
    with pytest.raises(df.Error, match=r"each of \['double', 'triple'\]"):
        pair(x, out=out)


def test_dlpack_arrays_are_used_in_place():
    model = df.Model(handmade.single("cpu", "y[i] = (uintptr_t)(i ? y : x) % (1 << 24)"))
    x, out = sample(), sample(1)
    model(OnlyDLPack(x), out=OnlyDLPack(out))
    assert list(out.flat[:2]) == [x.ctypes.data % (1 << 24), out.ctypes.data % (1 << 24)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x: m(x.astype(np.float64)), "'x' takes float32, not float64"),
        (lambda m, x: m(x.view(np.int32)), "takes float32, not int32"),
        (lambda m, x: m(x.T), r"takes shape \(12, 10\), not \(10, 12\)"),
        (lambda m, x: m(x.tolist()), "not list"),
        (lambda m, x: m(None), "not NoneType"),
        (lambda m, x: m(x, x), r"each of \['x'\], but got 2"),
        (lambda m, x: m(), "but got 0"),
        (lambda m, x: m.run({"X": x}), r"no input 'X'; the inputs are \['x'\]"),
        (lambda m, x: m.run({}), r"\['x'\] are missing"),
        (lambda m, x: m.run(x), "takes a dict"),
        (lambda m, x: m(x, out=x[::-1]), "overlaps"),
        (lambda m, x: m(x, out=np.zeros(SHAPE)), "output 'y' takes float32"),
        (lambda m, x: m(x, out=np.broadcast_to(np.float32(0), SHAPE)), "read-only"),
        (lambda m, x: m(x, out={"z": x}), "no output 'z'"),
        (lambda m, x: m.time_kernels(x, repeats=0), "repeats"),
        (lambda m, x: m.queue, "only OpenCL"),
        (lambda m, x: df.Model(m.program, threads=0), "threads must be"),
        (lambda m, x: df.compile("net.onnx"), "df.load"),
        (lambda m, x: df.compile(residual((2,)), target="cuda"), "no target 'cuda'"),
    ],
)
def test_mistakes_say_what_was_expected(model, call, message):
    with pytest.raises(df.Error, match=message):
        call(model, sample())


def test_a_dynamic_model_builds_each_shape_once_within_a_bound(monkeypatch):
    built, program = [], recipe.Recipe.program

    def noting(self, machine, shapes=None):
        built.extend(shape[0] for shape in (shapes or {}).values())
        return program(self, machine, shapes)

    monkeypatch.setattr(recipe.Recipe, "program", noting)
    monkeypatch.setattr(model_module, "REMEMBERED_SHAPES", 2)
    graph = residual(("n", 3))
    model = df.compile(graph, target="c")
    graph.output(graph.inputs["x"], name="added later")
    assert model.inputs[0].shape == ("n", 3)
    with pytest.raises(df.Error, match="dynamic dimensions"):
        model.kernels  # noqa: B018
    for rows in (1, 4, 1, 0, 1, 4):
        x = sample(rows, (rows, 3))
        np.testing.assert_array_equal(model(x), np.maximum(x, 0) + x)
        assert model.program.inputs[0].shape == (rows, 3)
    with pytest.raises(df.Error, match=r"takes shape \('n', 3\), not \(2, 4\)"):
        model(sample(0, (2, 4)))
    with pytest.raises(df.Error, match="not float64"):
        model(np.zeros((9, 3)))
    assert built == [1, 4, 0, 4]
    with pytest.raises(df.Error, match="dynamic dimensions"):
        df.generate(graph, "c")


@pytest.mark.needs("opencl")
def test_kernels_are_generated_again_for_a_lower_work_group_limit(monkeypatch):
    import pyopencl as cl

    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda *arguments: 16)
    model, x = df.compile(residual((50, 100)), target="opencl"), sample(0, (50, 100))
    assert all(kernel.local_size <= 16 for kernel in model.kernels) and model.program.machine.max_work_group == 16
    np.testing.assert_array_equal(model(x), np.maximum(x, 0) + x)


def test_generate_needs_neither_compiler_nor_device(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "no-such-cc")
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    for name in ("cpu", "neon", "opencl"):
        assert len(df.generate(residual(SHAPE), name).kernels) == 1


def test_a_pickled_model_is_compiled_again_where_it_arrives(monkeypatch):
    model, x = df.compile(residual(SHAPE)), sample()
    sent = pickle.dumps(model)
    plain = df.ir.machine.Cpu("cpu", model.program.machine.architecture, model.program.machine.features & {"asimd"})
    monkeypatch.setattr(recipe.host, "cpu", lambda: plain)
    monkeypatch.setattr(recipe.host, "usable_cores", lambda: 3)
    arrived = pickle.loads(sent)
    assert (arrived.program.machine, arrived.threads) == (plain, 3)
    np.testing.assert_array_equal(arrived(x), model(x))


def test_a_warm_start_imports_no_generator_and_runs_no_compiler(shared):
    start = f"""
        model = df.compile(df.load({str(shared / "models/kws_ref_model.tflite")!r}))
        print(model(np.ones(model.program.inputs[0].shape, np.int8)))
    """
    forbid = """
        import subprocess
        subprocess.Popen = None
        sys.modules.update(dict.fromkeys(["onnx", "tflite", "networkx", "jinja2", "dynfuse.pipeline"]))
    """
    assert script(start, PYTHONHASHSEED=1) == script(forbid + start, PYTHONHASHSEED=2)


def test_programs_are_keyed_on_options_target_and_the_generator(shared, monkeypatch):
    graph, stored = df.load(shared / "models/kws_ref_model.tflite"), {}
    monkeypatch.setattr(recipe.cache, "load", stored.get)
    monkeypatch.setattr(recipe.cache, "store", stored.__setitem__)
    monkeypatch.setattr("dynfuse.pipeline.build_program", lambda *arguments: chain())
    for name, options in [("c", {}), ("c", {}), ("avx2", {}), ("c", {"fuse": False}), ("c", {"precision": "f16"})]:
        df.generate(graph, name, **options)
    monkeypatch.setattr(recipe, "generator_version", lambda: "upgraded")
    df.generate(graph, "c")
    assert len(stored) == 5


def test_the_cache_command(tmp_path, monkeypatch):
    monkeypatch.setenv("DYNFUSE_CACHE_DIR", str(tmp_path))
    df.Model(chain())
    shown = json.loads(CliRunner().invoke(main, ["cache", "--json"]).output)
    assert shown["entries"] >= 1 and shown["bytes"] == sum(x.stat().st_size for x in Path(shown["folder"]).iterdir())
    assert f"removed {shown['entries']} entries" in CliRunner().invoke(main, ["cache", "clear"]).output
    assert not list(Path(shown["folder"]).iterdir())
