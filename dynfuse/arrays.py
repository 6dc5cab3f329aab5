"""Checks the arrays that a caller passes against a model's ports. Nothing is ever cast."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dynfuse.ir.errors import Error, require
from dynfuse.ir.program import Port
from dynfuse.ir.types import Array

_OVERLAP_EFFORT = 10_000  # NumPy's exact test can take exponential time on strange strides


def is_on_device(value: object) -> bool:
    module = sys.modules.get("pyopencl.array")
    return module is not None and isinstance(value, module.Array)


def viewed(value: Any, role: str, port: Port) -> Any:
    """A NumPy array on the same memory, or a pyopencl array as it is."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if is_on_device(value):
        return value
    try:
        if hasattr(value, "__dlpack__"):
            return np.from_dlpack(value.detach() if getattr(value, "requires_grad", False) else value)
        if role == "input" and (hasattr(value, "__array__") or hasattr(value, "__array_interface__")):
            return np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"{role} {port.name!r} takes a {port.dtype} array in the CPU's memory: {error}") from error
    raise Error(
        f"{role} {port.name!r} takes a {port.dtype} array of shape {port.shape}, not {type(value).__name__}; "
        f"make one with np.asarray(value, np.{port.dtype})"
    )


def checked(value: Any, role: str, port: Port) -> Any:
    array = viewed(value, role, port)
    if array.shape != port.shape:
        raise Error(f"{role} {port.name!r} takes shape {port.shape}, not {array.shape}")
    require_dtype(array, role, port)
    return array


def require_dtype(array: Array, role: str, port: Port) -> None:
    if array.dtype != port.dtype and array.dtype.name != port.dtype:  # the name ignores byte order
        raise Error(f"{role} {port.name!r} takes {port.dtype}, not {array.dtype}; convert it with .astype()")


def dense(array: Array) -> Array:
    """As kernels need it. It is copied only if it is not."""
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    return array.astype(array.dtype.name, order="C")


def in_order(given: Mapping[str, Any], role: str, ports: Sequence[Port], *, optional: bool = False) -> list[Any]:
    names = [port.name for port in ports]
    for name in given:
        if name not in names:
            raise Error(f"there is no {role} {name!r}; the {role}s are {names}")
    if len(given) < len(names) and not optional:
        raise Error(f"{role}s {[name for name in names if name not in given]} are missing; the {role}s are {names}")
    return [given.get(name) for name in names]


def destinations(out: Any, ports: Sequence[Port]) -> list[Any]:
    """`out=` as an array or None for each output."""
    if out is None:
        return [None] * len(ports)
    if isinstance(out, Mapping):
        out = in_order(out, "output", ports, optional=True)
    elif not isinstance(out, tuple | list):
        out = [out]
    if len(out) != len(ports):
        raise Error(f"out= needs an array for each of {[port.name for port in ports]}, but has {len(out)}")
    return [None if x is None else checked(x, "output", port) for x, port in zip(out, ports, strict=True)]


def require_writable(output: Array, name: str, others: Sequence[Array]) -> None:
    if not output.flags.writeable:
        raise Error(f"out= for {name!r} is read-only")
    for other in others:
        try:
            overlaps = np.shares_memory(output, other, max_work=_OVERLAP_EFFORT)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            overlaps = True
        require(not overlaps, f"out= for {name!r} overlaps an input or another output; give it memory of its own")
