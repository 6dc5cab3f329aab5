/* The runtime's thread pool.
 *
 * The caller cuts a kernel's window into parts, keeps part 0 and leaves part i in worker i's slot. So the same rows
 * meet the same core in kernel after kernel, and a hand-over moves one cache line each way. Whoever is free may
 * claim a part that its worker has not, so a worker that is asleep or has lost its core holds nobody up. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>

#define DF_YIELD_AFTER_SECONDS 50e-6
#define DF_SLEEP_AFTER_SECONDS 500e-6 /* bridges the gap between calls made in a loop */
#define DF_STACK_BYTES (8 << 20)
#define DF_CACHE_LINE 128

enum { DF_IDLE, DF_OFFERED, DF_CLAIMED, DF_QUIT };

typedef struct {
    _Alignas(DF_CACHE_LINE) atomic_int state;
    int32_t window[4];
    const df_call *call;
    const df_launch *launch;
    _Alignas(DF_CACHE_LINE) df_pool *pool;
    pthread_t thread;
} df_slot;

struct df_pool {
    int threads; /* the caller's included */
    int started;
    unsigned generation; /* of the process in which the workers were started, or 0 */
    df_slot *slots;      /* the first is unused */
    void *allocation;
    _Alignas(DF_CACHE_LINE) atomic_uint holder; /* the generation of the call that is using the pool, or 0 */
    _Alignas(DF_CACHE_LINE) atomic_int sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
};

/* A forked child has neither its parent's workers nor its calls in progress, and tells so by this number. */
static unsigned df_generation = 1;

static void df_forked(void) { df_generation++; }

static void df_watch_forks(void) {
#ifndef _WIN32
    pthread_atfork(NULL, NULL, df_forked);
#else
    (void)df_forked;
#endif
}

/* Spins a little, and returns how long this wait has lasted. A long wait lets other threads have the core. */
static double df_spin(unsigned *spins, double *since) {
#if defined(__x86_64__)
    __asm__ volatile("pause");
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
    if (++*spins % 128) return 0;
    if (*spins == 128) *since = df_now();
    double waited = df_now() - *since;
    if (waited > DF_YIELD_AFTER_SECONDS) sched_yield();
    return waited;
}

static int df_claim(df_slot *slot) {
    int offered = DF_OFFERED;
    return atomic_load_explicit(&slot->state, memory_order_relaxed) == DF_OFFERED &&
           atomic_compare_exchange_strong(&slot->state, &offered, DF_CLAIMED);
}

static void df_wake_sleepers(df_pool *pool) {
    /* Either we see the sleeper here, or it sees its slot's new state before it waits. */
    if (!atomic_exchange(&pool->sleepers, 0)) return;
    pthread_mutex_lock(&pool->mutex);
    pthread_mutex_unlock(&pool->mutex);
    pthread_cond_broadcast(&pool->wake);
}

static void df_sleep(df_pool *pool, df_slot *slot) {
    pthread_mutex_lock(&pool->mutex);
    atomic_exchange(&pool->sleepers, 1);
    int state = atomic_load(&slot->state);
    if (state != DF_OFFERED && state != DF_QUIT) pthread_cond_wait(&pool->wake, &pool->mutex);
    pthread_mutex_unlock(&pool->mutex);
}

static void *df_work(void *argument) {
    df_slot *own = argument;
    df_pool *pool = own->pool;
    int thread = (int)(own - pool->slots);
    unsigned spins = 0;
    double since = 0;
    df_swap_float_mode(DF_KERNEL_FLOAT_MODE);
    while (atomic_load_explicit(&own->state, memory_order_relaxed) != DF_QUIT) {
        if (df_claim(own)) {
            for (df_slot *slot = own, *next; slot; slot = next) {
                df_run_part(slot->call, slot->launch, slot->window, thread);
                /* Claimed before this part is reported, so that it cannot belong to the next kernel. */
                next = slot + 1 < pool->slots + pool->threads && df_claim(slot + 1) ? slot + 1 : NULL;
                atomic_store_explicit(&slot->state, DF_IDLE, memory_order_release);
            }
            spins = 0;
        } else if (df_spin(&spins, &since) > DF_SLEEP_AFTER_SECONDS) {
            df_sleep(pool, own);
            spins = 0;
        }
    }
    return NULL;
}

/* If the system refuses a thread, its parts are simply left for the others to claim. */
static void df_start_workers(df_pool *pool) {
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->wake, NULL);
    for (int i = 1; i < pool->threads; i++) {
        atomic_init(&pool->slots[i].state, DF_IDLE);
        pool->slots[i].pool = pool;
    }
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, DF_STACK_BYTES);
#ifndef _WIN32
    sigset_t all, callers; /* signals are the host program's business */
    sigfillset(&all);
    /* But for a thread's own faults: blocked, they would end the process without calling its handlers. */
    sigdelset(&all, SIGILL), sigdelset(&all, SIGSEGV), sigdelset(&all, SIGBUS), sigdelset(&all, SIGFPE);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
#endif
    for (pool->started = 1; pool->started < pool->threads; pool->started++) {
        df_slot *slot = &pool->slots[pool->started];
        if (pthread_create(&slot->thread, &attributes, df_work, slot)) break;
    }
#ifndef _WIN32
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
#endif
    pthread_attr_destroy(&attributes);
    pool->generation = df_generation;
}

static df_pool *df_pool_acquire(df_pool *pool) {
    return pool && atomic_exchange(&pool->holder, df_generation) != df_generation ? pool : NULL;
}

static void df_pool_release(df_pool *pool) { atomic_store_explicit(&pool->holder, 0, memory_order_release); }

/* Runs a kernel on several threads, or returns 0 if it is too small to be worth dividing. */
static int df_pool_share(df_pool *pool, const df_call *call, const df_launch *launch) {
    int cuts[2], spare = pool->threads;
    for (int turn = 0; turn < 2; turn++) {
        int axis = launch->split_first ^ turn, most = launch->window[axis] / launch->minimum_workload[axis];
        cuts[axis] = most < 1 ? 1 : most < spare ? most : spare;
        spare /= cuts[axis];
    }
    int parts = cuts[0] * cuts[1];
    if (parts == 1) return 0;
    if (pool->generation != df_generation) df_start_workers(pool);

    df_slot *slots = pool->slots;
    for (int i = parts - 1; i >= 0; i--) {
        int64_t row = i / cuts[1], block = i % cuts[1];
        for (int end = 0; end < 2; end++) {
            slots[i].window[end] = (int32_t)((row + end) * launch->window[0] / cuts[0]);
            slots[i].window[2 + end] = (int32_t)((block + end) * launch->window[1] / cuts[1]);
        }
        slots[i].call = call;
        slots[i].launch = launch;
        if (i) atomic_store_explicit(&slots[i].state, DF_OFFERED, memory_order_release);
    }
    df_wake_sleepers(pool);

    df_run_part(call, launch, slots[0].window, 0);
    for (int i = 1; i < parts; i++) {
        if (!df_claim(&slots[i])) continue;
        df_run_part(call, launch, slots[i].window, 0);
        atomic_store_explicit(&slots[i].state, DF_IDLE, memory_order_relaxed);
    }
    unsigned spins = 0;
    double since = 0;
    for (int i = 1; i < parts; i++)
        while (atomic_load_explicit(&slots[i].state, memory_order_acquire) != DF_IDLE) df_spin(&spins, &since);
    return 1;
}

/* Workers start when a kernel first needs them. Returns NULL if there is no memory. */
DF_API df_pool *df_pool_new(int threads) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, df_watch_forks);
    char *allocation = calloc(1, DF_CACHE_LINE + sizeof(df_pool) + (size_t)threads * sizeof(df_slot));
    if (!allocation) return NULL;
    df_pool *pool = (df_pool *)(void *)(allocation + DF_CACHE_LINE - (uintptr_t)allocation % DF_CACHE_LINE);
    pool->allocation = allocation;
    pool->slots = (df_slot *)(void *)(pool + 1);
    pool->threads = threads;
    return pool;
}

DF_API void df_pool_free(df_pool *pool) {
    if (!pool) return;
    if (pool->generation == df_generation) {
        for (int i = 1; i < pool->started; i++) atomic_store(&pool->slots[i].state, DF_QUIT);
        df_wake_sleepers(pool);
        for (int i = 1; i < pool->started; i++) pthread_join(pool->slots[i].thread, NULL);
        pthread_cond_destroy(&pool->wake);
        pthread_mutex_destroy(&pool->mutex);
    }
    free(pool->allocation);
}
