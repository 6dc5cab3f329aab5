/* The launch table: which kernels run, in which order, and on what. */
#ifndef DYNFUSE_LAUNCH_H
#define DYNFUSE_LAUNCH_H

#include <stddef.h>
#include <stdint.h>

/* `window` is (first row, end row, first block, end block). */
typedef void df_kernel(void *const *tensors, const void *weights, void *scratch, const int32_t window[4]);

enum { DF_ARENA = -1 };

typedef struct {
    int port; /* counting the inputs and then the outputs, or DF_ARENA */
    size_t offset;
} df_argument;

typedef struct {
    df_kernel *kernel;
    const df_argument *arguments;
    int argument_count;
    size_t weights_offset;
    int32_t window[2], minimum_workload[2];
    int split_first;
} df_launch;

/* A call's workspace holds the arena and then each thread's scratch. */
typedef struct {
    const df_launch *launches;
    int launch_count;
    size_t arena_bytes, scratch_bytes;
} df_program;

#endif
