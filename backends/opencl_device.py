"""Chooses the OpenCL device, describes it to the generator, and builds source for it."""

import ctypes
import functools
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from dynfuse.backends import cache
from dynfuse.ir.errors import Error, require
from dynfuse.ir.machine import Gpu

if TYPE_CHECKING:
    import pyopencl as cl

_NVIDIA_LEVELS = (61, 70, 75, 80, 90)
_PROBE = "kernel void probe(global int *x) { x[0] = 1; }"
_ADVICE = "install your GPU's OpenCL driver, or PoCL to run on the processor (on Debian, pocl-opencl-icd)"
_LOG_CHARACTERS = 4000

_choosing = threading.Lock()
_owner: int | None = None  # the process that started OpenCL
_holders: weakref.WeakSet[object] = weakref.WeakSet()


def keep_after_fork(holder: object) -> None:
    """A forked child never releases this one's OpenCL objects: they are its parent's, and the driver may crash."""
    _holders.add(holder)


def _never_release() -> None:
    for holder in _holders:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_never_release)


class Device:
    """All models share one in-order queue, so that one's results can go straight into another."""

    def __init__(self, device: "cl.Device") -> None:
        import pyopencl as cl
        import pyopencl.tools

        keep_after_fork(self)
        self.device = device
        self.is_gpu = bool(device.type & cl.device_type.GPU)
        self.context = cl.Context([device])
        self.queue = cl.CommandQueue(self.context)
        self.pool = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(self.queue))
        self.machine = described(device)
        exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-w"]  # compilers print their warnings straight to the user's terminal
        self._options += ["-cl-fp32-correctly-rounded-divide-sqrt", "-DDF_ROUNDS_QUOTIENTS=1"] if exact else []
        if "integer_dot_product" not in device.extensions:  # some compilers announce extensions that their device lacks
            self._options.append("-DDF_NO_DOT")
        if not (self.is_gpu and "cl_khr_fp16" in device.extensions):  # a processor gains nothing from the half type
            self._options.append("-DDF_NO_HALF")

    def limited(self, wanted: Gpu) -> Gpu:
        """Another GPU, with its limits lowered to this device's."""
        real = self.machine
        return replace(
            wanted,
            local_bytes=min(wanted.local_bytes, real.local_bytes),
            max_work_group=min(wanted.max_work_group, real.max_work_group),
            max_image=(min(wanted.max_image[0], real.max_image[0]), min(wanted.max_image[1], real.max_image[1])),
            features=wanted.features - ({"images", *(f"sm_{level}" for level in _NVIDIA_LEVELS)} - real.features),
        )

    def build(self, source: str, options: Sequence[str] = ()) -> "cl.Program":
        """Drivers keep their own caches of binaries, and pyopencl's has no bound."""
        import pyopencl as cl

        program = cl.Program(self.context, source)
        try:
            with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                program.build([*self._options, *options], cache_dir=cast("str", False))
        except cl.Error as error:
            raise Error(f"{self.machine.name} cannot build the kernels: {str(error)[:_LOG_CHARACTERS]}") from None
        return program


def described(device: "cl.Device") -> Gpu:
    features = set(device.extensions.split())
    if "cl_nv_device_attribute_query" in features:
        capability = 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv
        features |= {f"sm_{level}" for level in _NVIDIA_LEVELS if level <= capability}
    if device.image_support:
        features.add("images")
    return Gpu(
        device.name.strip(),
        frozenset(features),
        device.local_mem_size,
        min(device.max_work_group_size, device.max_work_item_sizes[0]),
        device.max_compute_units,
        (device.image2d_max_width, device.image2d_max_height) if device.image_support else (0, 0),
    )


def chosen_device() -> Device:
    """The first device that can build a kernel, GPUs first."""
    require_same_process()
    with _choosing:
        return _choose()


def require_same_process() -> None:
    require(
        _owner in (None, os.getpid()),
        "OpenCL does not work in a process forked after it was used; "
        "start workers with multiprocessing's 'spawn' method, or use target='cpu'",
    )


def all_devices() -> list["cl.Device"]:
    global _owner
    require_same_process()
    _avoid_unwritable_caches()
    try:
        import pyopencl as cl
    except ImportError as error:
        raise Error("OpenCL targets need pyopencl; run: pip install 'dynfuse[all]'") from error
    _owner = os.getpid()
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # this is how the loader says that there are none
        return []
    devices = []
    for platform in platforms:
        try:
            devices += platform.get_devices()
        except cl.Error:  # a driver without its hardware
            continue
    return sorted(devices, key=lambda x: (not x.type & cl.device_type.GPU, bool(x.type & cl.device_type.CPU)))


@functools.cache
def _choose() -> Device:
    devices, problems = all_devices(), []
    import pyopencl as cl

    for candidate in devices:
        try:
            device = Device(candidate)
            device.build(_PROBE)  # PoCL lists a processor that is newer than its LLVM, but cannot compile for it
            return device
        except (Error, cl.Error) as problem:
            problems.append(f"\n{problem}")
    raise Error(f"there is no OpenCL device that works; {_ADVICE}{''.join(problems)}")


def _avoid_unwritable_caches() -> None:
    """pyopencl and PoCL both fail if they cannot write to the user's cache folder."""
    try:
        usual = cache.users_caches()
        usual.mkdir(0o700, parents=True, exist_ok=True)
        if os.access(usual, os.W_OK) and (os.environ.get("HOME") or os.environ.get("XDG_CACHE_HOME")):
            return
    except (OSError, RuntimeError):
        pass
    os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
    os.environ.setdefault("POCL_CACHE_DIR", str(cache.temporary_folder() / "pocl"))
