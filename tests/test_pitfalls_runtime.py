"""Faults of other engines' runtimes, on generated kernels. test_runtime.py and test_cache.py have the rest."""

import ctypes
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from comparison import check, compiled, finely_split
from example import Example, floats
from handmade import script

import dynfuse as df
from dynfuse.backends import cache, host

cpu_and_opencl = pytest.mark.parametrize("target", ["cpu", "opencl"], indirect=True)


def block():
    """Two kernels, with an arena between them and a fused pair's scratch."""
    g = Example()
    wide = g.conv2d(g.given(floats(0, (1, 6, 6, 4))), floats(1, (8, 1, 1, 4)))
    g.cut(y := g.depthwise_conv2d(wide, floats(2, (3, 3, 8)), padding="same"))
    g.output(g.activation(y, "relu"))
    return g


@cpu_and_opencl
def test_concurrent_calls_equal_serial_ones(target):
    model = df.Model(finely_split(compiled(block(), target).program), 2)
    inputs = [np.full((1, 6, 6, 4), number, np.float32) for number in range(8)]
    serial = [model(x) for x in inputs]
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda x, y: all(np.array_equal(model(x), y) for _ in range(200)), inputs, serial))


def test_threads_may_bring_new_shapes_at_once():
    g = df.Graph()
    g.output(g.activation(g.input("x", ("n",)), "relu"))
    model = df.compile(g, target="c")
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda n: model(np.ones(n, np.float32)).sum(), [1, 2] * 3)) == [1, 2] * 3


def test_denormal_weights_are_flushed_on_every_thread():
    """Flushing is what keeps them fast, and it shows in the results."""
    g = Example()
    g.output(g.conv2d(x := g.given(np.ones((1, 56, 56, 16), np.float32)), np.full((16, 1, 1, 16), 1e-40, np.float32)))
    program = finely_split(compiled(g, "cpu").program)
    for threads in (1, 4):
        assert not df.Model(program, threads)(g.arrays[x.name]).view(np.int32).any()
        assert np.float32(1e-38) * np.float32(0.1) != 0


def test_the_callers_rounding_mode_neither_counts_nor_changes():
    libm, g = ctypes.CDLL("libm.so.6"), block()
    towards_zero = {"x86_64": 0xC00, "aarch64": 0xC00000}[host.cpu().architecture]
    model = compiled(g, "cpu")
    usual = model(*g.arrays.values())
    assert libm.fesetround(towards_zero) == 0
    try:
        result, kept = model(*g.arrays.values()), np.float32(1) / np.float32(3)
    finally:
        libm.fesetround(0)
    np.testing.assert_array_equal(result, usual)
    assert kept < np.float32(1) / np.float32(3)


@pytest.mark.needs("opencl")
def test_opencl_leaves_the_callers_denormals_alone():
    check(block(), "opencl", fuse=True)
    assert np.float32(1e-38) * np.float32(0.1) != 0


@pytest.mark.needs("opencl")
def test_a_tensor_too_wide_for_an_image_and_a_size_that_no_group_divides():
    g = Example()
    g.output(g.depthwise_conv2d(g.given(floats(0, (1, 2, 9072, 16))), floats(1, (3, 3, 16)), padding="same"))
    g.output(g.conv2d(g.given(floats(2, (1, 1, 2, 40_000))), floats(3, (4, 1, 1, 40_000))))
    g.output(g.conv2d(g.given(floats(4, (1, 217, 217, 1))), floats(5, (4, 3, 3, 1)), padding="same"))
    check(g, "opencl:mali-g78", fuse=True)


@pytest.mark.needs("cpu:avx2", "cpu:fma")
def test_each_instruction_set_has_its_own_cache_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("DYNFUSE_CACHE_DIR", str(tmp_path))
    for target in ("avx2", "c", "avx2"):
        compiled(block(), target)
    assert sum(path.name.startswith("binary") for path in cache.entries()) == 2


def test_a_process_killed_while_it_writes_an_entry_harms_nobody(tmp_path):
    dying = """
        import signal
        from dynfuse.backends import cache
        cache._checksum = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
        if not os.fork():
            df.Model(chain())
            os._exit(0)
        print(os.WTERMSIG(os.wait()[1]))
    """
    assert int(script(dying, DYNFUSE_CACHE_DIR=tmp_path)) == signal.SIGKILL
    assert len(list((tmp_path / "entries").iterdir())) == 1
    script("assert np.array_equal(df.Model(chain())(sample()), chained(sample()))", DYNFUSE_CACHE_DIR=tmp_path)


def test_with_no_room_anywhere_the_error_says_so(tmp_path):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        try:
            df.Model(chain())
        except df.Error as problem:
            print(problem)
    """
    assert "TMPDIR" in script(code, DYNFUSE_CACHE_DIR=tmp_path / "cache", TMPDIR=tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["cache", "entries"]


def test_an_entry_too_large_for_the_cache_evicts_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("DYNFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 100)
    cache.store(small := cache.key("test", "small"), b"kept")
    cache.store(cache.key("test", "large"), bytes(200))
    assert cache.load(small) == b"kept"


def test_a_badly_quoted_compiler_is_an_error(monkeypatch):
    monkeypatch.setenv("CC", "gcc '-O1")
    with pytest.raises(df.Error, match="CC is"):
        compiled(block(), "c")


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "m.onnx")
    with pytest.raises(df.Error, match=r"m\.onnx: it is not a regular file"):
        df.load(tmp_path / "m.onnx")
