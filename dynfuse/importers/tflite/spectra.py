"""The Fourier transform at the front of audio models, as a matrix product.

Graphs have no complex type, so a complex tensor is held as floats whose last axis alternates real and imaginary parts.
"""

import numpy as np

from dynfuse.importers.tflite.node import COMPLEX, Node, translates
from dynfuse.ir.dag import Tensor
from dynfuse.ir.errors import require

TAKES_COMPLEX = ("RFFT2D", "COMPLEX_ABS", "RESHAPE", "SQUEEZE")
MAX_FFT_LENGTH = 4096  # the matrix grows with its square


@translates("RFFT2D")
def _rfft(node: Node) -> Tensor:
    g, x, (height, length) = node.graph, node.x, node.integers(1, 2)
    require(x.dtype == "float32" and x.type.rank >= 2 and x.type.size, f"it takes rows of floats, not {x.type}")
    require(height == 1 and 0 < length <= MAX_FFT_LENGTH, f"it must transform one row of at most {MAX_FFT_LENGTH}")
    taps = min(length, x.type.shape[-1])
    rows = g.reshape(g.slice(x, [*[slice(None)] * (x.type.rank - 2), slice(1), slice(taps)]), (-1, taps))
    basis = np.fft.rfft(np.eye(taps), length).astype(np.complex64).view(np.float32)
    return g.reshape(g.gemm(rows, basis), (*x.type.shape[:-2], 1, basis.shape[1]))


@translates("COMPLEX_ABS")
def _magnitude(node: Node) -> Tensor:
    require(node.is_complex, f"it takes {COMPLEX}")
    g, leading = node.graph, [slice(None)] * (node.x.type.rank - 1)
    real, imaginary = (g.slice(node.x, [*leading, slice(start, None, 2)]) for start in (0, 1))
    return g.activation(real * real + imaginary * imaginary, "sqrt")
