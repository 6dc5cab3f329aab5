"""No kernel touches a byte outside its tensors.

Every comparison already runs against guard pages, and test_runtime.py has the pool under ThreadSanitizer.
"""

import signal
import sys

import numpy as np
import pytest
from comparison import check_sanitized
from example import Example, floats, integers
from guards import run_sanitized
from handmade import sample, script, single

import dynfuse as df


def ragged():
    """Every family, fused, on sizes that leave part of a tile over in each direction."""
    g = Example()
    x = g.given(floats(0, (2, 5, 7, 3)))
    y = g.activation(g.conv2d(x, floats(1, (19, 3, 3, 3), scale=0.2), stride=2, padding="same"), "relu")
    y = g.conv2d(g.depthwise_conv2d(y, floats(2, (3, 3, 19), scale=0.3), padding="same"), floats(3, (5, 1, 1, 19)))
    g.output(g.argmax(g.resize(y, (5, 3))))
    g.output(g.softmax(g.concat([g.pool2d(x, "max", 3, stride=2, padding="same"), y])))
    q = g.given(integers(4, (1, 6, 5, 7), "uint8"), df.Quant(0.02, 120))
    for method, shape in ((g.conv2d, (17, 1, 1, 7)), (g.depthwise_conv2d, (3, 3, 17)), (g.conv2d, (3, 1, 1, 17))):
        weights = g.constant(integers(5, shape, "int8"), quant=df.Quant(0.004))
        q = g.quantize(method(q, weights, padding="same"), df.Quant(0.03, 110))
    g.output(q)
    rows = g.gather(g.given(floats(6, (4, 9), "float16")), g.given(np.int32([3, -4, 1])))
    g.output(g.gemm(rows, g.given(floats(7, (9, 5), "float16"))))
    return g


@pytest.mark.needs("gcc", "setarch")
@pytest.mark.parametrize("target", ["cpu", "avx2", "c"], indirect=True)
def test_generated_c_under_sanitizers(target):
    check_sanitized(ragged(), target)


@pytest.mark.needs("gcc", "setarch")
def test_the_sanitizers_see_a_read_past_the_stated_weights():
    with pytest.raises(AssertionError, match="heap-buffer-overflow"):
        run_sanitized(single("cpu", "y[i] = w[64]"), {"x": sample()})


@pytest.mark.parametrize(("at_end", "index"), [(True, "i + 1"), (False, "i - 1")])
def test_guard_pages_stop_a_read_one_element_out(at_end, index):
    code = f"""
        from guards import guarded
        model = df.Model(single("cpu", "y[i] = x[{index}]"), 1)
        if not os.fork():
            model(guarded(sample(), {at_end}))
            os._exit(0)
        print(os.WTERMSIG(os.wait()[1]))
    """
    assert int(script(code)) == signal.SIGSEGV


def oclgrind_log(code, folder, *limits):
    log = folder / "oclgrind.log"
    script(code, python=("oclgrind", "--data-races", "--check-api", "--log", log, *limits, sys.executable))
    return log.read_text()


@pytest.mark.needs("opencl", "oclgrind")
def test_generated_opencl_under_oclgrind_on_a_device_with_low_limits(tmp_path):
    code = "from comparison import check; from test_memory_safety import ragged; check(ragged(), 'opencl', fuse=True)"
    assert oclgrind_log(code, tmp_path, "--max-wgsize", "64", "--local-mem-size", "16384") == ""


@pytest.mark.needs("opencl", "oclgrind")
def test_oclgrind_sees_a_race_and_an_overrun(tmp_path):
    log = oclgrind_log("df.Model(single('opencl', 'y[0] = x[i + 1]'))(sample())", tmp_path)
    assert "data race" in log and "Invalid read" in log
