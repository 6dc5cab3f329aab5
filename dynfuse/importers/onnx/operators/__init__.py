"""ONNX's operators. Importing a module enters its operators in the table."""

from dynfuse.importers.onnx.call import OPERATORS
from dynfuse.importers.onnx.operators import (
    constants,
    elementwise,
    indexing,
    products,
    quantization,
    recurrent,
    reductions,
    resize,
    views,
    windows,
)

__all__ = [
    "OPERATORS",
    "constants",
    "elementwise",
    "indexing",
    "products",
    "quantization",
    "recurrent",
    "reductions",
    "resize",
    "views",
    "windows",
]
