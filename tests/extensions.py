"""Gives PoCL the extensions of a mobile GPU, so that the forms of a kernel that use them can run on a processor.

Its compiler is clang, which has the `half` type and its arithmetic once the extension is declared. Only the built-in
functions are missing.
"""

import functools
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest

from dynfuse.backends import opencl
from dynfuse.backends.opencl_device import Device, all_devices

HALF = """
#undef DF_NO_HALF
#ifndef cl_khr_fp16
#define cl_khr_fp16 1
#pragma OPENCL EXTENSION cl_khr_fp16 : begin
#pragma OPENCL EXTENSION cl_khr_fp16 : end
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define BUILT_IN static inline __attribute__((overloadable))
#define EACH(n) for (int i = 0; i < n; i++)
#define MOVES(n, space) \\
BUILT_IN half##n vload##n(size_t at, space const half *p) { half##n x; EACH(n) x[i] = p[at * n + i]; return x; } \\
BUILT_IN void vstore##n(half##n x, size_t at, space half *p) { EACH(n) p[at * n + i] = x[i]; }
#define VECTOR(n) \\
typedef half half##n __attribute__((ext_vector_type(n))); \\
BUILT_IN float##n convert_float##n(half##n x) { return __builtin_convertvector(x, float##n); } \\
BUILT_IN half##n convert_half##n##_rte(float##n x) { return __builtin_convertvector(x, half##n); } \\
BUILT_IN half##n fma(half##n a, half##n b, half##n c) { EACH(n) c[i] = fma(a[i], b[i], c[i]); return c; } \\
BUILT_IN half##n mad(half##n a, half##n b, half##n c) { return a * b + c; } \\
MOVES(n, global) MOVES(n, local)
BUILT_IN float convert_float(half x) { return x; }
BUILT_IN half convert_half_rte(float x) { return x; }
BUILT_IN half fma(half a, half b, half c) { return (float)a * (float)b + (float)c; }
BUILT_IN half mad(half a, half b, half c) { return a * b + c; }
VECTOR(2) VECTOR(3) VECTOR(4) VECTOR(8) VECTOR(16)
BUILT_IN half4 read_imageh(read_only image2d_t image, int2 at) {
    return convert_half4_rte(get_image_channel_data_type(image) == CLK_HALF_FLOAT ? read_imagef(image, at) : NAN);
}
#endif
"""

_SUM = "a.s0 * b.s0 + a.s1 * b.s1 + a.s2 * b.s2 + a.s3 * b.s3"
DOTS = {
    macro: f"#undef DF_NO_DOT\n#define {macro} 1\nstatic int {function}\n"
    for macro, function in {
        "cl_arm_integer_dot_product_accumulate_int8": f"arm_dot_acc(char4 a, char4 b, int c) {{ return c + {_SUM}; }}",
        "cl_arm_integer_dot_product_int8": f"arm_dot(char4 a, char4 b) {{ return {_SUM}; }}",
        "__opencl_c_integer_dot_product_input_4x8bit_packed": "dot_4x8packed_ss_int(uint x, uint y) "
        f"{{ const char4 a = as_char4(x), b = as_char4(y); return {_SUM}; }}",
    }.items()
}


@functools.cache
def _pocl():
    found = [x for x in all_devices() if x.platform.name == "Portable Computing Language"]
    return Device(found[0]) if found else pytest.skip("PoCL is not installed")


@contextmanager
def extended(*extensions):
    """Programs that start inside run on PoCL, with these texts before their source."""
    start = opencl.OpenCLExecutable.__init__

    def started(executable, program):
        kernels = tuple(replace(x, prelude=(*extensions, *x.prelude)) for x in program.kernels)
        start(executable, replace(program, kernels=kernels))

    with (
        mock.patch.object(opencl, "chosen_device", _pocl),
        mock.patch.object(opencl.OpenCLExecutable, "__init__", started),
    ):
        yield
