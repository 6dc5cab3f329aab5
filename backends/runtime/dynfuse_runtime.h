/* Runs a launch table, on the calling thread alone or with a pool of workers.
 * With DF_NO_THREADS defined it uses neither pthreads nor malloc. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <time.h>

#include "dynfuse_launch.h"

#ifndef DF_API
#define DF_API __attribute__((visibility("default")))
#endif

typedef struct df_pool df_pool;

typedef struct {
    const df_program *program;
    void *const *ports;
    const char *weights;
    char *workspace;
    df_pool *pool;   /* or NULL */
    double *seconds; /* receives each kernel's time, unless it is NULL */
} df_call;

/* Kernels run with denormals flushed, exceptions masked and rounding to nearest. */
#if defined(__x86_64__)
enum { DF_KERNEL_FLOAT_MODE = 0x9fc0 };

static uint64_t df_swap_float_mode(uint64_t mode) {
    uint32_t old, wanted = (uint32_t)mode;
    __asm__ volatile("stmxcsr %0\n\tldmxcsr %1" : "=m"(old) : "m"(wanted) : "memory");
    return old;
}
#elif defined(__aarch64__)
enum { DF_KERNEL_FLOAT_MODE = 1 << 24 };

static uint64_t df_swap_float_mode(uint64_t mode) {
    uint64_t old;
    __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(old) : "r"(mode) : "memory");
    return old;
}
#else
enum { DF_KERNEL_FLOAT_MODE = 0 };

static uint64_t df_swap_float_mode(uint64_t mode) { return mode; }
#endif

static double df_now(void) {
#ifdef CLOCK_MONOTONIC
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
#else
    return (double)clock() / CLOCKS_PER_SEC;
#endif
}

static void df_run_part(const df_call *call, const df_launch *launch, const int32_t window[4], int thread) {
    void *tensors[launch->argument_count + 1];
    for (int i = 0; i < launch->argument_count; i++) {
        df_argument argument = launch->arguments[i];
        tensors[i] = argument.port == DF_ARENA ? call->workspace + argument.offset : call->ports[argument.port];
    }
    char *scratch = call->workspace + call->program->arena_bytes + (size_t)thread * call->program->scratch_bytes;
    launch->kernel(tensors, call->weights + launch->weights_offset, scratch, window);
}

#ifndef DF_NO_THREADS
#include "dynfuse_pool.h"
#else
static df_pool *df_pool_acquire(df_pool *pool) { return pool; }
static void df_pool_release(df_pool *pool) { (void)pool; }
static int df_pool_share(df_pool *pool, const df_call *call, const df_launch *launch) {
    (void)pool, (void)call, (void)launch;
    return 0;
}
#endif

/* One inference. While the pool is serving another call, this one stays on its own thread. */
DF_API void df_run(const df_call *call) {
    uint64_t callers_mode = df_swap_float_mode(DF_KERNEL_FLOAT_MODE);
    df_pool *pool = df_pool_acquire(call->pool);
    double start = call->seconds ? df_now() : 0;
    for (int i = 0; i < call->program->launch_count; i++) {
        const df_launch *launch = &call->program->launches[i];
        const int32_t whole[4] = {0, launch->window[0], 0, launch->window[1]};
        if (!pool || !df_pool_share(pool, call, launch)) df_run_part(call, launch, whole, 0);
        if (call->seconds) {
            double end = df_now();
            call->seconds[i] = end - start;
            start = end;
        }
    }
    if (pool) df_pool_release(pool);
    df_swap_float_mode(callers_mode);
}

/* One kernel alone, on part of its window. Here the call's ports are that kernel's own tensors. */
DF_API void df_run_kernel(const df_call *call, int index, const int32_t window[4]) {
    uint64_t callers_mode = df_swap_float_mode(DF_KERNEL_FLOAT_MODE);
    const df_launch *launch = &call->program->launches[index];
    char *scratch = call->workspace + call->program->arena_bytes;
    launch->kernel(call->ports, call->weights + launch->weights_offset, scratch, window);
    df_swap_float_mode(callers_mode);
}
