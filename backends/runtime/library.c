/* The runtime as a shared library, which a Python process loads once for all its models. */
#include "dynfuse_runtime.h"

/* As df_run, but it first takes the ports from NumPy arrays, which costs Python more than a small kernel does.
 * `arrays` are a tuple's items, and each array has its data pointer `data_offset` bytes in. */
typedef struct {
    df_call call;
    const char *const *arrays;
    size_t count, data_offset;
} df_array_call;

DF_API void df_run_arrays(const df_array_call *given) {
    void *ports[given->count + 1];
    for (size_t i = 0; i < given->count; i++) ports[i] = *(void *const *)(given->arrays[i] + given->data_offset);
    df_call call = given->call;
    call.ports = ports;
    df_run(&call);
}
