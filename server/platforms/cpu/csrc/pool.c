// The thread pool, which runs a list of kernel calls in order.
//
// There is no coordinator and no barrier. Threads claim tasks from a shared counter, and the thread
// that finishes a call's last task starts the next call. So a descheduled thread delays only the
// tasks that it has claimed.

#define _GNU_SOURCE
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "kernel.h"

// Spin for longer than the gap between two kernels, and then sleep. Sleeping frees the core for the
// front process between steps, or for one of our threads that another program has displaced.
enum { SPIN_NANOSECONDS = 50000 };

struct pool {
    _Alignas(64) _Atomic i64 unclaimed;  // tasks of the current call
    _Atomic i64 max_claim;
    _Atomic bool finished;  // every call in the list has run
    _Atomic bool closing;
    _Alignas(64) _Atomic i64 unfinished;
    _Alignas(64) _Atomic uint32_t futex;  // incremented by each wake-up
    _Atomic i64 sleepers;

    // These change only while no task is claimed, so a thread with a task may read them freely.
    _Alignas(64) const struct call *call, *end;
    struct launch launch;
    i64 tasks;

    pthread_mutex_t run_lock;  // one list of calls runs at a time
    i64 threads;               // including the calling thread
    pthread_t workers[];
};

static pthread_key_t scratch_key;  // frees a thread's scratch memory when the thread exits
static bool has_scratch_key;

__attribute__((constructor)) static void create_scratch_key(void) {
    has_scratch_key = !pthread_key_create(&scratch_key, free);
}

void *thread_scratch(i64 bytes) {
    static _Thread_local i64 capacity;
    if (!has_scratch_key) return NULL;
    void *scratch = pthread_getspecific(scratch_key);
    if (bytes <= capacity) return scratch;
    void *larger = aligned_alloc(64, ceil_div(bytes, 64) * 64);
    if (!larger || pthread_setspecific(scratch_key, larger)) {
        free(larger);
        return NULL;
    }
    free(scratch);
    capacity = bytes;
    return larger;
}

static i64 nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static void cpu_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void wake(struct pool *pool, i64 threads) {
    if (pool->sleepers) {
        pool->futex++;
        syscall(SYS_futex, &pool->futex, FUTEX_WAKE_PRIVATE, (int)threads, NULL, NULL, 0);
    }
}

static void wait_for_tasks(struct pool *pool, const _Atomic bool *stop) {
    const i64 deadline = nanoseconds() + SPIN_NANOSECONDS;
    for (i64 spins = 1; spins % 16 || nanoseconds() < deadline; spins++) {
        if (pool->unclaimed || *stop) return;
        cpu_relax();
    }
    // No wake-up is lost: either `wake` sees this sleeper, or this sleeper sees the new state.
    const uint32_t futex = pool->futex;
    pool->sleepers++;
    if (!pool->unclaimed && !*stop) {
        syscall(SYS_futex, &pool->futex, FUTEX_WAIT_PRIVATE, futex, NULL, NULL, 0);
    }
    pool->sleepers--;
}

// Run small calls on this thread, and publish the tasks of the first call that is worth sharing.
static void start_call(struct pool *pool, const struct call *call) {
    for (; call < pool->end; call++) {
        pool->launch.args = call->args;
        const struct plan plan = call->kernel->plan(&pool->launch);
        if (plan.tasks > plan.max_serial) {
            pool->call = call;
            pool->unfinished = pool->tasks = plan.tasks;
            pool->max_claim = plan.max_claim;
            pool->unclaimed = plan.tasks;
            wake(pool, plan.tasks - 1);
            return;
        }
        call->kernel->run(&pool->launch, 0, plan.tasks);
    }
    pool->finished = true;
    wake(pool, INT_MAX);  // the thread in `pool_run` may be any of the sleepers
}

static void work_until(struct pool *pool, const _Atomic bool *stop) {
    while (!*stop) {
        i64 remaining = pool->unclaimed;
        if (!remaining) {
            wait_for_tasks(pool, stop);
            continue;
        }
        // Large claims stream memory best, and small ones let the threads finish together.
        const i64 count = max(1, min(remaining / (2 * pool->threads), pool->max_claim));
        if (atomic_compare_exchange_weak(&pool->unclaimed, &remaining, remaining - count)) {
            const i64 first = pool->tasks - remaining;
            pool->call->kernel->run(&pool->launch, first, first + count);
            if (atomic_fetch_sub(&pool->unfinished, count) == count)
                start_call(pool, pool->call + 1);
        }
    }
}

static void *worker(void *argument) {
    struct pool *pool = argument;
    pthread_setname_np(pthread_self(), "kernels");
    work_until(pool, &pool->closing);
    return NULL;
}

static void stop_workers(struct pool *pool, i64 started) {
    pool->closing = true;
    wake(pool, INT_MAX);
    for (i64 i = 0; i < started; i++) pthread_join(pool->workers[i], NULL);
    free(pool);
}

// Return NULL if the threads cannot be created.
EXPORT struct pool *pool_open(i64 threads) {
    const i64 bytes = sizeof(struct pool) + threads * sizeof(pthread_t);
    struct pool *pool = aligned_alloc(64, ceil_div(bytes, 64) * 64);
    if (!pool) return NULL;
    *pool = (struct pool){.run_lock = PTHREAD_MUTEX_INITIALIZER, .threads = threads};
    for (i64 i = 0; i < threads - 1; i++) {
        if (pthread_create(&pool->workers[i], NULL, worker, pool)) {
            stop_workers(pool, i);
            return NULL;
        }
    }
    return pool;
}

EXPORT void pool_close(struct pool *pool) { stop_workers(pool, pool->threads - 1); }

// Run `count` calls and wait for the last one. The calling thread runs tasks too.
EXPORT void pool_run(struct pool *pool, const struct call *calls, i64 count, i64 rows) {
    pthread_mutex_lock(&pool->run_lock);
    pool->end = calls + count;
    pool->launch = (struct launch){.rows = rows, .threads = pool->threads};
    pool->finished = false;
    start_call(pool, calls);
    work_until(pool, &pool->finished);
    pthread_mutex_unlock(&pool->run_lock);
}
