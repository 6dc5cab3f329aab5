/* Runs a program under an emulator. The weights and then every buffer come in on stdin; the buffers and then the
 * kernels' times go out on stdout.
 *
 * Arguments: threads, repeats, kernel (-1 for all), that kernel's window (four numbers), then the size of the
 * weights and of each buffer. */
#include "dynfuse_runtime.h"

#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

extern const df_program df_launches;

enum { THREADS = 1, REPEATS, KERNEL, WINDOW, WEIGHTS = WINDOW + 4, BUFFERS };

static void require(int condition, const char *action) {
    if (condition) return;
    perror(action);
    exit(1);
}

/* Memory that ends at a page which cannot be touched, so that an overrun is a crash and not a wrong answer. */
static char *guarded(size_t bytes) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), whole = (bytes + page - 1) / page * page;
    char *start = mmap(NULL, whole + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(start != MAP_FAILED, "allocating");
    require(!whole || !mprotect(start + page, whole, PROT_READ | PROT_WRITE), "allocating");
    return start + page + whole - bytes;
}

static char *received(char *memory, size_t bytes) {
    require(fread(memory, 1, bytes, stdin) == bytes, "reading");
    return memory;
}

int main(int count, char **arguments) {
    long number[count];
    for (int i = 1; i < count; i++) number[i] = atol(arguments[i]);

    void *ports[count];
    const char *weights = received(guarded((number[WEIGHTS] + 255) / 256 * 256), number[WEIGHTS]);
    for (int i = BUFFERS; i < count; i++) ports[i - BUFFERS] = received(guarded(number[i]), number[i]);
    char *workspace = guarded(df_launches.arena_bytes + number[THREADS] * df_launches.scratch_bytes);
    size_t times = number[REPEATS] * df_launches.launch_count;
    double *seconds = (double *)guarded(times * sizeof(double));

    df_call call = {&df_launches, ports, weights, workspace, df_pool_new(number[THREADS]), seconds};
    const int32_t window[4] = {number[WINDOW], number[WINDOW + 1], number[WINDOW + 2], number[WINDOW + 3]};
    if (number[KERNEL] >= 0) df_run_kernel(&call, number[KERNEL], window);
    for (int i = 0; i < number[REPEATS]; i++, call.seconds += df_launches.launch_count) df_run(&call);
    df_pool_free(call.pool);

    for (int i = BUFFERS; i < count; i++) fwrite(ports[i - BUFFERS], 1, number[i], stdout);
    fwrite(seconds, sizeof(double), times, stdout);
    return fflush(stdout) != 0;
}
