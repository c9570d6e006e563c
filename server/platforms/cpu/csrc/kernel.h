// The interface between a kernel, the thread pool (pool.c) and Python (stream.py).
//
// A kernel divides its work into tasks, which any thread may run in any order. Each output is
// computed by one task, in an order that depends only on the model's sizes. So results do not
// depend on the other rows of the batch or on the number of threads.
//
// Activations have one row per token. A weight is [height, width] = [out_features, in_features].
// Ranges are half open: [first, stop).

#pragma once

#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))

// Every argument takes 8 bytes, so that Python can pack them without knowing a struct's padding.
typedef int64_t i64;
enum { MAX_ARGS = 23 };
enum dtype { FLOAT32, BFLOAT16, FLOAT16 };

// `rows` is not among the arguments, so that one recorded graph can serve any smaller batch.
struct launch {
    const void *args;
    i64 rows;
    i64 threads;
};

struct plan {
    i64 tasks;
    i64 max_claim;   // the most tasks that a thread claims at a time
    i64 max_serial;  // up to this many tasks run on one thread: sharing would cost more
};

struct kernel {
    i64 args_size;  // Python checks it, to detect a library built from other sources
    struct plan (*plan)(const struct launch *launch);
    void (*run)(const struct launch *launch, i64 first_task, i64 stop_task);
};

struct call {
    const struct kernel *kernel;
    i64 args[MAX_ARGS];
};

// Return the calling thread's scratch memory, aligned to a cache line, or NULL if memory is short.
// The next call on this thread invalidates it.
void *thread_scratch(i64 bytes);

// Export `NAME_kernel`, given `struct NAME` (its arguments), `NAME_plan` and `NAME_run`.
#define KERNEL(name)                                                           \
    _Static_assert(sizeof(struct name) <= sizeof(i64[MAX_ARGS]), "too large"); \
    EXPORT const struct kernel name##_kernel = {sizeof(struct name), name##_plan, name##_run}

INLINE i64 min(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 max(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE i64 itemsize(i64 dtype) { return dtype == FLOAT32 ? 4 : 2; }

// Plan a cheap kernel. Threads claim about 8,192 elements at a time: a few microseconds of work.
INLINE struct plan elementwise_plan(i64 tasks, i64 task_elements) {
    const i64 batch = max(1, 8192 / task_elements);
    return (struct plan){tasks, batch, batch};
}
