"""Runs a program through OpenCL. At batch 1 the launches are the cost, so everything else is done beforehand."""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from ctypes import c_size_t, c_void_p
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

import numpy as np

from dynfuse.backends import sources
from dynfuse.backends.base import Executable, WorkGroupTooLarge
from dynfuse.backends.opencl_device import chosen_device, keep_after_fork, require_same_process
from dynfuse.ir.errors import Error, require
from dynfuse.ir.program import ALIGNMENT, Image, Kernel, Port, Program
from dynfuse.ir.types import Array, item_size, round_up

chosen_device()  # first, because it readies the environment for pyopencl and explains what is missing

import pyopencl as cl  # noqa: E402
import pyopencl.array  # noqa: E402

# pyopencl's own call makes an event for each launch, which costs the driver over a microsecond. This is the same
# function of the same loader, found through the module that is linked to it.
_enqueue_kernel = ctypes.CDLL(cl._cl.__file__).clEnqueueNDRangeKernel

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_READ_WRITE = cl.mem_flags.READ_WRITE


class _Launch:
    """A kernel with its arguments bound, and the copies that keep its images in step with their buffers."""

    def __init__(self, kernel: Kernel, built: cl.Program, queue: cl.CommandQueue, weights: Array) -> None:
        self.kernel = kernel
        self.handle = cl.Kernel(built, kernel.symbol)
        limit = self.handle.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, queue.device)
        # NVIDIA's driver answers 256 whatever the kernel, and those kernels have a register limit that makes them fit.
        if limit < kernel.local_size and "maxrregcount" not in "".join(kernel.options):
            problem = WorkGroupTooLarge(f"{kernel.name!r} has groups of {kernel.local_size}, but only {limit} can run")
            problem.limit = limit
            raise problem
        self.sizes = (round_up(kernel.global_size, kernel.local_size),), (kernel.local_size,)
        # In these forms ctypes has nothing left to convert, which halves what a call costs.
        global_size, local_size = (ctypes.byref(c_size_t(*size)) for size in self.sizes)
        handles = map(c_void_p.from_param, (queue.int_ptr, self.handle.int_ptr))
        self.enqueue = functools.partial(_enqueue_kernel, *handles, 1, None, global_size, local_size, 0, None, None)

        self.buffers: list[Any] = [None] * len(kernel.arguments)
        self.weights = _constant(queue.context, weights if weights.size else np.zeros(ALIGNMENT, np.uint8))
        self.images = [_image(queue.context, image, weights) for image in kernel.images]
        constants: list[Any] = [self.weights, *self.images]
        for number, value in enumerate(constants, len(kernel.arguments)):
            self.handle.set_arg(number, value)
        self.mirrors = [
            (x, image) for x, image in zip(kernel.images, self.images, strict=True) if x.argument is not None
        ]

    def bind(self, number: int, buffer: Any) -> None:
        self.handle.set_arg(number, buffer)
        self.buffers[number] = buffer

    def copy_images(self, queue: cl.CommandQueue, written: bool) -> list[cl.Event]:
        events = []
        for spec, image in self.mirrors:
            if spec.written == written and spec.argument is not None:
                buffer = self.buffers[spec.argument]
                to, source = (buffer, image) if written else (image, buffer)
                whole: dict[str, Any] = {"offset": 0, "origin": (0, 0), "region": (spec.width, spec.height)}
                events.append(cl.enqueue_copy(queue, to, source, **whole))
        return events


def _constant(context: cl.Context, data: Array) -> cl.Buffer:
    return cl.Buffer(context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=data)


def _image(context: cl.Context, image: Image, weights: Array) -> cl.Image:
    channel = cl.channel_type.HALF_FLOAT if image.dtype == "float16" else cl.channel_type.FLOAT
    layout, shape = cl.ImageFormat(cl.channel_order.RGBA, channel), (image.width, image.height)
    flags = cl.mem_flags.WRITE_ONLY if image.written else cl.mem_flags.READ_ONLY
    if image.argument is not None:
        return cl.create_image(context, flags, layout, shape)
    texels = weights[image.weights_offset :][: image.width * image.height * 4 * item_size(image.dtype)]
    return cl.create_image(context, flags | cl.mem_flags.COPY_HOST_PTR, layout, shape, hostbuf=texels)


def _reporting_errors(method: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    @functools.wraps(method)
    def reporting(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        require_same_process()
        try:
            return method(*arguments, **keywords)
        except cl.Error as error:
            raise Error(f"OpenCL failed on {chosen_device().machine.name}: {error}") from error

    return reporting


class OpenCLExecutable(Executable):
    """Calls take turns at enqueueing, and the in-order queue then keeps their use of the one arena apart."""

    @_reporting_errors
    def __init__(self, program: Program) -> None:
        keep_after_fork(self)
        self._device = device = chosen_device()
        self._program, self._queue, self._lock = program, device.queue, threading.Lock()
        missing = ", ".join(sorted(program.required_features - device.machine.features))
        require(
            not missing, f"{program.machine.name!r} needs {missing}, which {device.machine.name} lacks; use 'opencl'"
        )
        built = {
            options: device.build(sources.joined(kernels), options)
            for options, kernels in sources.by_options(program.launches).items()
        }
        self._launches = [
            _Launch(kernel, built[kernel.options], self._queue, program.weights_of(kernel))
            for kernel in program.launches
        ]
        self._ports = (*program.inputs, *program.outputs)
        # Arrays with no memory to speak of. Copying their description is several times as fast as making one anew.
        byte = cl.Buffer(device.context, _READ_WRITE, 1)
        self._blanks = [cl.array.Array(self._queue, x.type.shape, x.dtype, data=byte) for x in self._ports]
        self._is_plain = not program.checks and all(x.size for x in self._blanks)
        self._staging: dict[int, cl.Buffer] = {}
        self._bound: list[Any] = [None] * len(self._ports)
        self._users: list[list[tuple[_Launch, int]]] = [[] for _ in self._ports]

        # A buffer for each place in the arena: overlapping sub-buffers slow NVIDIA's launches, and crash its driver.
        places = sorted(
            (x.place, x.nbytes) for kernel in program.kernels for x in kernel.arguments if x.space == "arena"
        )
        arena = {place: cl.Buffer(device.context, _READ_WRITE, nbytes) for place, nbytes in dict(places).items()}
        for launch in self._launches:
            for number, argument in enumerate(launch.kernel.arguments):
                if argument.space == "arena":
                    launch.bind(number, arena[argument.place])
                else:
                    self._users[sources.port_number(program, argument)].append((launch, number))

    @_reporting_errors
    def run(self, ports: Sequence[Array]) -> None:
        with self._lock:
            uploads = self._stage(ports)
            self._launch_all()
            outputs = list(enumerate(ports))[len(self._program.inputs) :]
            copies = [cl.enqueue_copy(self._queue, x, self._bound[n], is_blocking=False) for n, x in outputs if x.size]
        for event in (*reversed(copies), *uploads):
            event.wait()

    @_reporting_errors
    def run_if_on_device(self, inputs: Sequence[Any]) -> list[Any] | None:
        """The device waits for all that comes before the first launch, so the results are described after it."""
        if not self._is_plain:
            return None
        for x, blank in zip(inputs, self._blanks):  # noqa: B905 (the outputs follow)
            is_here = type(x) is cl.array.Array and x.queue is self._queue and not x.offset
            if not (is_here and x.shape == blank.shape and x.strides == blank.strides and x.dtype == blank.dtype):
                return None
        buffers = [x.base_data for x in inputs] + [self._device.pool(x.nbytes) for x in self._blanks[len(inputs) :]]
        with self._lock:
            for number, buffer in enumerate(buffers):
                self._bind(number, buffer)
            self._launch_all()
        return [self._array(number, buffers[number]) for number in range(len(inputs), len(buffers))]

    def _array(self, number: int, buffer: Any) -> Any:
        array = cl.array.empty_like(self._blanks[number], allocator=lambda nbytes: buffer)
        array.allocator = self._device.pool
        return array

    @_reporting_errors
    def run_on_device(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """Enqueue an inference, and return its outputs as pyopencl arrays without waiting. None asks for a new one."""
        queue, first_output = self._queue, len(inputs)
        arrays = [*inputs, *outputs]
        for number, array in enumerate(arrays):
            if array is None:
                arrays[number] = cl.array.empty_like(self._blanks[number], allocator=self._device.pool)
            elif not isinstance(array, np.ndarray):
                self._admit(array, self._ports[number], arrays[:number] if number >= first_output else ())
        for flag in arrays[len(arrays) - len(self._program.checks) :]:
            cl.enqueue_copy(queue, flag.base_data, np.zeros(1, np.int32))
        with self._lock:
            staged_outputs = []
            for number, array in enumerate(arrays):
                if not array.size:
                    continue
                if isinstance(array, np.ndarray):
                    cl.enqueue_copy(queue, self._staged(number), array)
                elif not array.offset:
                    self._bind(number, array.base_data)
                elif number < first_output:  # a kernel's pointer cannot start just anywhere in a buffer
                    staging = self._staged(number)
                    cl.enqueue_copy(queue, staging, array.base_data, src_offset=array.offset, byte_count=array.nbytes)
                else:
                    staged_outputs.append((array, self._staged(number)))
            self._launch_all()
            for array, staging in staged_outputs:
                cl.enqueue_copy(queue, array.base_data, staging, dst_offset=array.offset, byte_count=array.nbytes)
        return arrays[first_output:]

    @_reporting_errors
    def time_kernels(self, ports: Sequence[Array], repeats: int) -> Array:
        if self._program.relayed:
            return self._one_by_one.time_kernels(ports, repeats)
        queue = cl.CommandQueue(self._device.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        seconds = np.zeros((repeats, len(self._launches)))
        with self._lock:
            self._stage(ports)
            self._queue.finish()
            for row in seconds:
                events = [
                    [
                        *launch.copy_images(queue, written=False),
                        cl.enqueue_nd_range_kernel(queue, launch.handle, *launch.sizes),
                        *launch.copy_images(queue, written=True),
                    ]
                    for launch in self._launches
                ]
                queue.finish()
                row[:] = [1e-9 * sum(event.profile.end - event.profile.start for event in own) for own in events]
        return seconds

    @functools.cached_property
    def _one_by_one(self) -> "OpenCLExecutable":
        return OpenCLExecutable(replace(self._program, relayed=()))

    def _admit(self, array: Any, port: Port, others: Sequence[Any]) -> None:
        """Refuse an array that kernels cannot use, or that overlaps `others`."""
        if array.queue is not self._queue:
            if array.context != self._device.context:
                raise Error(f"the array for {port.name!r} belongs to another OpenCL context; make it on model.queue")
            if array.queue != self._queue:
                raise Error(
                    f"the array for {port.name!r} is on another queue; finish that, then .with_queue(model.queue)"
                )
        if not (array.flags.c_contiguous and array.dtype.isnative):
            raise Error(f"the pyopencl array for {port.name!r} must be dense, in C order")
        for other in others:
            if array.size and getattr(other, "base_data", None) is array.base_data:
                apart = other.offset + other.nbytes <= array.offset or array.offset + array.nbytes <= other.offset
                require(apart, f"out= for {port.name!r} overlaps an input or another output; give it its own memory")

    def _stage(self, ports: Sequence[Array]) -> list[cl.Event]:
        """Bind our own buffers, and start to fill those of the inputs and the checks."""
        outputs = range(len(self._program.inputs), len(ports) - len(self._program.checks))
        buffers = {number: self._staged(number) for number, array in enumerate(ports) if array.size}
        return [
            cl.enqueue_copy(self._queue, buffer, ports[number], is_blocking=False)
            for number, buffer in buffers.items()
            if number not in outputs
        ]

    def _staged(self, number: int) -> cl.Buffer:
        if number not in self._staging:
            self._staging[number] = cl.Buffer(self._device.context, _READ_WRITE, self._ports[number].type.nbytes)
        self._bind(number, self._staging[number])
        return self._staging[number]

    def _bind(self, number: int, buffer: Any) -> None:
        if self._bound[number] is not buffer:
            self._bound[number] = None  # in case of an interruption
            for launch, position in self._users[number]:
                launch.bind(position, buffer)
            self._bound[number] = buffer

    def _launch_all(self) -> None:
        for launch in self._launches:
            if launch.mirrors:
                launch.copy_images(self._queue, written=False)
            if status := launch.enqueue():
                raise Error(f"OpenCL cannot launch {launch.kernel.name!r}: error {status}")
            if launch.mirrors:
                launch.copy_images(self._queue, written=True)
