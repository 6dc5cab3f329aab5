"""Memory that tells when a kernel strays: pages that cannot be touched, and AddressSanitizer."""

import ctypes
import mmap
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from dynfuse.backends import sources
from dynfuse.ir.program import ALIGNMENT, C_FLAGS
from dynfuse.ir.types import round_up

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded(array, at_end=True):
    """A copy that ends, or starts, where a forbidden page does."""
    page, inside = mmap.PAGESIZE, round_up(array.nbytes, mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * page, flags=mmap.MAP_PRIVATE), np.uint8)
    for offset in (0, page + inside):
        assert _mprotect(memory.ctypes.data + offset, page, 0) == 0
    start = page + (inside - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


DRIVER = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "dynfuse_launch.h"

typedef struct { size_t offset, bytes, alignment; int written; } span;
static char *memory;

static void *own(span from) {
    void *copy;
    if (posix_memalign(&copy, from.alignment, from.bytes)) abort();
    return memcpy(copy, memory + from.offset, from.bytes);
}

/* Each quarter of the window is a call of its own. The last two spans are the weights and the scratch. */
static void launch(df_kernel *kernel, int rows, int blocks, int count, const span *spans) {
    const int32_t cuts[2][3] = {{0, rows / 2, rows}, {0, blocks / 2, blocks}};
    for (int part = 0; part < 4; part++) {
        const int32_t *down = cuts[0] + part / 2, *across = cuts[1] + part %% 2;
        const int32_t window[4] = {down[0], down[1], across[0], across[1]};
        if (down[0] == down[1] || across[0] == across[1]) continue;
        void *copies[count];
        for (int i = 0; i < count; i++) copies[i] = own(spans[i]);
        kernel(copies, copies[count - 2], copies[count - 1], window);
        for (int i = 0; i < count; i++) {
            if (spans[i].written) memcpy(memory + spans[i].offset, copies[i], spans[i].bytes);
            else if (i < count - 1 && memcmp(memory + spans[i].offset, copies[i], spans[i].bytes)) abort();
            free(copies[i]);
        }
    }
}

int main(void) {
    size_t bytes = %d;
    memory = malloc(bytes);
    if (fread(memory, 1, bytes, stdin) != bytes) abort();
    %s
    fwrite(memory, 1, bytes, stdout);
}
"""


def run_sanitized(program, arrays, compiler="gcc"):
    """The outputs by name, from under AddressSanitizer and UBSan.

    Each tensor, the weights and the scratch is an allocation of exactly its stated size. The scratch and the arena
    start as NaN, so that a result which depends on them is wrong.
    """
    ports = (*program.inputs, *program.outputs)
    parts = [arrays[port.name].tobytes() for port in program.inputs]
    parts += [b"\xff" * port.type.nbytes for port in program.outputs]
    parts += [b"\xff" * program.arena_bytes, program.weights.tobytes(), b"\xff" * program.scratch_bytes]
    *starts, arena, weights, scratch, total = np.cumsum([0, *map(len, parts)]).tolist()
    calls = []
    for kernel in program.kernels:
        spans = [
            (arena + x.place, x.nbytes, ALIGNMENT, x.written)
            if x.space == "arena"
            else (starts[sources.port_number(program, x)], x.nbytes, 8, x.written)
            for x in kernel.arguments
        ]
        spans += [(weights + kernel.weights_offset, kernel.weights_bytes, ALIGNMENT, 0)]
        spans += [(scratch, kernel.scratch_bytes, 64, 0)]
        listed = ", ".join("{{{}, {}, {}, {:d}}}".format(*span) for span in spans)
        calls.append(f"df_kernel {kernel.symbol};")
        calls.append(
            f"launch({kernel.symbol}, {kernel.window[0]}, {kernel.window[1]}, {len(spans)}, (span[]){{{listed}}});"
        )
    files = {"main.c": DRIVER % (total, "\n    ".join(calls)), "kernels.c": sources.joined(program.kernels)}
    flags = [*C_FLAGS, *program.flags, "-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    with tempfile.TemporaryDirectory() as folder:
        for name, text in (sources.runtime_files() | files).items():
            Path(folder, name).write_text(text)
        subprocess.run([compiler, *flags, *files, "-lm"], cwd=folder, check=True)
        # Sanitizers need fixed address ranges, which the widest address randomisation can take.
        done = subprocess.run(["setarch", "-R", "./a.out"], cwd=folder, input=b"".join(parts), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[:2000] or "a kernel wrote to a tensor that it only reads"
    outputs = list(zip(ports, starts, strict=True))[len(program.inputs) :]
    return {x.name: np.frombuffer(done.stdout, x.dtype, x.type.size, at).reshape(x.shape) for x, at in outputs}
