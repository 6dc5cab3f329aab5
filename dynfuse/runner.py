"""One built program, called with the user's arrays."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from dynfuse import arrays, backends
from dynfuse.ir.errors import Error, require
from dynfuse.ir.machine import Gpu
from dynfuse.ir.program import Program
from dynfuse.ir.types import Array

if TYPE_CHECKING:
    from dynfuse.backends.opencl import OpenCLExecutable


class Runner:
    def __init__(self, program: Program, threads: int) -> None:
        self.program = program
        self.executable = backends.start(program, threads)
        self.outputs = program.outputs[: len(program.outputs) - len(program.checks)]
        self._input_types = [(port.type.shape, np.dtype(port.dtype)) for port in program.inputs]
        self._output_types = [(port.type.shape, np.dtype(port.dtype)) for port in self.outputs]

    def __call__(self, inputs: Sequence[Any], out: Any) -> list[Any]:
        """The usual call, with dense NumPy arrays of the right types, takes as few steps as it can."""
        if out is not None:
            return self._any_call(inputs, out)
        for x, (shape, dtype) in zip(inputs, self._input_types):  # noqa: B905 (Model has counted them)
            if type(x) is not np.ndarray or x.shape != shape or x.dtype != dtype:
                return self.executable.run_if_on_device(inputs) or self._any_call(inputs, out)
            flags = x.flags
            if not (flags.c_contiguous and flags.aligned):
                return self._any_call(inputs, out)
        results = [np.empty(shape, dtype) for shape, dtype in self._output_types]
        self._run([*inputs, *results])
        return results

    def time_kernels(self, inputs: Sequence[Any], repeats: int) -> Array:
        given = [arrays.dense(x.get() if arrays.is_on_device(x) else x) for x in self._checked(inputs)]
        results = [np.zeros(port.type.shape, port.dtype) for port in self.program.outputs]
        return self.executable.time_kernels([*given, *results], repeats)

    def run_kernel(self, index: int, tensors: Sequence[Array], window: Sequence[int] | None) -> None:
        kernel = self.program.kernels[index]
        rows, blocks = kernel.window
        window = (0, rows, 0, blocks) if window is None else tuple(window)
        require(
            len(window) == 4
            and all(isinstance(bound, int | np.integer) for bound in window)
            and 0 <= window[0] <= window[1] <= rows
            and 0 <= window[2] <= window[3] <= blocks,
            f"window {window} must be (first row, end row, first block, end block) within {(0, rows, 0, blocks)}",
        )
        sizes = [argument.nbytes for argument in kernel.arguments]
        require(
            all(isinstance(x, np.ndarray) and arrays.dense(x) is x and not x.dtype.hasobject for x in tensors)
            and [x.nbytes for x in tensors] == sizes,
            f"kernel {kernel.name!r} takes dense NumPy arrays of {sizes} bytes",
        )
        for tensor, argument in zip(tensors, kernel.arguments, strict=True):
            require(tensor.flags.writeable or not argument.written, f"kernel {kernel.name!r} got a read-only output")
        if window[0] < window[1] and window[2] < window[3]:
            self.executable.run_kernel(index, tensors, window)

    def _checked(self, inputs: Sequence[Any]) -> list[Any]:
        return [arrays.checked(x, "input", port) for x, port in zip(inputs, self.program.inputs, strict=True)]

    def _any_call(self, inputs: Sequence[Any], out: Any) -> list[Any]:
        inputs, wanted = self._checked(inputs), arrays.destinations(out, self.outputs)
        if any(map(arrays.is_on_device, (*inputs, *wanted))):
            return self._device_call(inputs, wanted)
        results, staged, others = [], [], list(inputs)
        for given, port, (shape, dtype) in zip(wanted, self.outputs, self._output_types, strict=True):
            if given is None:
                given = np.empty(shape, dtype)
            else:
                arrays.require_writable(given, port.name, others)
                others.append(given)
            results.append(given)
            # A run that may fail its checks must not have spoilt the caller's array by then.
            staged.append(np.empty(shape, dtype) if self.program.checks else arrays.dense(given))
        self._run([*map(arrays.dense, inputs), *staged])
        for result, written in zip(results, staged, strict=True):
            if written is not result:
                result[...] = written
        return results

    def _device_call(self, inputs: list[Any], wanted: list[Any]) -> list[Any]:
        require(isinstance(self.program.machine, Gpu), "pyopencl arrays need target='opencl'; or pass array.get()")
        on_device = all(x is None or arrays.is_on_device(x) for x in wanted)
        require(on_device, "when any array is a pyopencl array, those in out= must be too")
        inputs = [x if arrays.is_on_device(x) else arrays.dense(x) for x in inputs]
        executable = cast("OpenCLExecutable", self.executable)
        results = executable.run_on_device(inputs, wanted + [None] * len(self.program.checks))
        self._raise_failed([flag.get() for flag in results[len(wanted) :]])
        return results[: len(wanted)]

    def _run(self, ports: list[Array]) -> None:
        if self.program.checks:
            flags = [np.zeros(1, np.int32) for _ in self.program.checks]
            self.executable.run([*ports, *flags])
            self._raise_failed(flags)
        else:
            self.executable.run(ports)

    def _raise_failed(self, flags: Sequence[Array]) -> None:
        for flag, message in zip(flags, self.program.checks, strict=True):
            if flag.any():
                raise Error(message)
