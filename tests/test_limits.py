"""What is past a limit is refused before anything is allocated, and what is just within one is indexed rightly."""

import time
import tracemalloc

import numpy as np
import pytest

import dynfuse as df
from dynfuse.ir.dag import MAX_TENSORS
from dynfuse.ir.types import MAX_ELEMENTS

FILTERS = np.ones((1, 3, 3, 1), np.float32)
TOO_LARGE = {
    "input": lambda g, x: g.input("large", (2**16, 2**15)),
    "rank": lambda g, x: g.reshape(x, (1,) * 16 + (64,)),
    "broadcast": lambda g, x: g.broadcast(x, (2**40, 8, 8, 1)),
    "pad": lambda g, x: g.pad(x, [(2**20, 0)] * 4),
    "resize": lambda g, x: g.resize(x, 2**16),
    "dilation": lambda g, x: g.conv2d(x, FILTERS, dilation=2**20, padding="same"),
    "padding": lambda g, x: g.conv2d(x, FILTERS, padding=(2**20 + 1, 0, 0, 0)),
    "stride": lambda g, x: g.conv2d(x, FILTERS, stride=2**31),
    "pool": lambda g, x: g.pool2d(x, "max", 2**20, stride=1, padding="same"),
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_a_size_past_its_limit_is_refused_at_once(case):
    g = df.Graph()
    x, start = g.input("x", (1, 8, 8, 1)), time.process_time()
    tracemalloc.start()
    with pytest.raises(df.Error, match=r"limit of|to 1048576"):
        TOO_LARGE[case](g, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20 and time.process_time() - start < 1


def test_the_number_of_tensors_is_limited():
    g = df.Graph()
    x = g.input("x", (1,))
    g.tensors |= dict.fromkeys(map(str, range(MAX_TENSORS)), x)
    with pytest.raises(df.Error, match=f"limit of {MAX_TENSORS}"):
        g.activation(x, "relu")


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_the_far_end_of_the_largest_tensor_is_reached(dtype):
    """Floats lie past 2**32 bytes. Strides keep the kernels to a few of the pages, and the rest are never made."""
    elements = MAX_ELEMENTS if dtype == "uint8" else 2**30 + 2**16
    image = np.zeros((1, elements >> 16, 2**12, 16), dtype)
    image[0, -1, -1, -1] = 9
    g = df.Graph()
    x = g.input("x", image.shape, dtype)
    g.output(g.conv2d(x, np.ones((1, 1, 1, 16), dtype), stride=(image.shape[1] - 1, 2**12 - 1)))
    g.output(g.reshape(x, (-1,))[:: -(2**28)])
    corners, backwards = df.compile(g)(image)
    assert corners.ravel().tolist() == [0, 0, 0, 9] and backwards.sum() == backwards[0] == 9
