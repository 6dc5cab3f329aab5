"""Tensors, components, graphs, kernel units, the kernel IR and `Program`: the data that the other layers share."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """`import dynfuse` is enough for `dynfuse.ir.reference`, though a warm start leaves it out."""
    if name != "reference":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
