"""Runs a program on this processor: one native call for each inference, with the GIL released."""

import _ctypes
import contextlib
import ctypes
import functools
import mmap
import sys
import tempfile
import weakref
from collections.abc import Sequence
from ctypes import c_int, c_int32, c_void_p

import numpy as np

from dynfuse.backends import cache, compiler, sources
from dynfuse.backends.base import Executable
from dynfuse.ir.errors import Error
from dynfuse.ir.program import Program
from dynfuse.ir.types import Array, round_up

_HUGE_PAGE = 2 << 20
_WORTH_A_HUGE_PAGE = 256 << 10

# NumPy's C interface fixes an array's data pointer just after the object header. `array.ctypes.data` gives the same
# number, but costs a microsecond.
_DATA_POINTER = object.__basicsize__
_TUPLE_ITEMS = tuple.__basicsize__


class _Call(ctypes.Structure):
    """The runtime's `df_array_call`, which starts with a `df_call`."""

    _fields_ = (
        *((name, c_void_p) for name in ("program", "ports", "weights", "workspace", "pool", "seconds", "arrays")),
        *((name, ctypes.c_size_t) for name in ("count", "data_offset")),
    )


class _Context:
    """The memory that one call in progress needs."""

    def __init__(self, program: Program, threads: int, table: int, weights: Array, pool: int | None) -> None:
        arena, scratch = sources.workspace_parts(program)
        self.workspace = paged(arena + threads * scratch)
        self.ports = (c_void_p * (len(program.inputs) + len(program.outputs)))()
        self.call = _Call(table, ctypes.addressof(self.ports), weights.ctypes.data, self.workspace.ctypes.data, pool)
        self.call.count, self.call.data_offset = len(self.ports), _DATA_POINTER
        self.reference = ctypes.byref(self.call)


class NativeExecutable(Executable):
    def __init__(self, program: Program, threads: int) -> None:
        found = compiler.native()
        self._runtime = _runtime(found)
        library = _load(compiler.program_binary(found, program, ["-shared"]))
        pool = self._runtime.df_pool_new(threads) if threads > 1 else None
        # At exit, a daemon thread may still be inside a kernel.
        weakref.finalize(self, _release, self._runtime, pool, library).atexit = False

        weights = paged(program.weights.nbytes)
        weights[:] = program.weights.reshape(-1).view(np.uint8)
        table = ctypes.addressof(c_int.in_dll(library, "df_launches"))
        self._new_context = functools.partial(_Context, program, threads, table, weights, pool)
        self._idle = [self._new_context()]  # popping and appending are atomic, so there is no lock to survive a fork
        self._kernel_count = len(program.kernels)
        self._df_run, self._df_run_arrays = self._runtime.df_run, self._runtime.df_run_arrays

    def run(self, ports: Sequence[Array]) -> None:
        try:  # `_context`, without the cost of a call
            context = self._idle.pop()
        except IndexError:
            context = self._new_context()
        arrays = tuple(ports)
        context.call.arrays = id(arrays) + _TUPLE_ITEMS
        self._df_run_arrays(context.reference)
        self._idle.append(context)

    def time_kernels(self, ports: Sequence[Array], repeats: int) -> Array:
        context, seconds = self._context(), np.zeros((repeats, self._kernel_count))
        context.ports[:] = [array.ctypes.data for array in ports]
        for row in seconds:
            context.call.seconds = row.ctypes.data
            self._df_run(context.reference)
        context.call.seconds = None
        self._idle.append(context)
        return seconds

    def run_kernel(self, index: int, tensors: Sequence[Array], window: Sequence[int]) -> None:
        context = self._context()
        pointers = (c_void_p * len(tensors))(*(array.ctypes.data for array in tensors))
        call = _Call.from_buffer_copy(context.call)
        call.ports = ctypes.addressof(pointers)
        self._runtime.df_run_kernel(ctypes.byref(call), index, (c_int32 * 4)(*window))
        self._idle.append(context)

    def _context(self) -> _Context:
        try:
            return self._idle.pop()
        except IndexError:
            return self._new_context()


def paged(nbytes: int) -> Array:
    """Private, page-aligned memory, in huge pages if it is large and the system has them."""
    page = _HUGE_PAGE if nbytes >= _WORTH_A_HUGE_PAGE else mmap.PAGESIZE
    try:
        mapping = mmap.mmap(-1, round_up(nbytes, page) + page, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise Error(f"cannot allocate {nbytes} bytes for this model: {error.strerror}; try a smaller shape") from error
    if page == _HUGE_PAGE and sys.platform == "linux":
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    return memory[-memory.ctypes.data % page :][:nbytes]


@functools.cache
def _runtime(found: compiler.Compiler) -> ctypes.CDLL:
    """Never unloaded, since it has a handler for forks."""
    runtime = _load(compiler.runtime_library(found))
    runtime.df_run.restype = runtime.df_run_kernel.restype = runtime.df_pool_free.restype = None
    runtime.df_run_arrays.restype = None
    runtime.df_pool_new.restype = c_void_p
    return runtime


def _load(binary: bytes) -> ctypes.CDLL:
    """From a copy, so that nothing done to the cache can reach code that is running."""
    for folder in (tempfile.gettempdir, cache.folder):  # either may be full, or mounted without the right to execute
        try:
            with tempfile.NamedTemporaryFile(prefix="dynfuse-", suffix=".so", dir=folder()) as file:
                file.write(binary)
                file.flush()
                return ctypes.CDLL(file.name)
        except OSError as error:
            problem = str(error)
    raise Error(f"cannot load the compiled kernels: {problem}; set TMPDIR to a folder that may hold programs")


def _release(runtime: ctypes.CDLL, pool: int | None, library: ctypes.CDLL) -> None:
    runtime.df_pool_free(c_void_p(pool))
    _ctypes.dlclose(library._handle)
