// The operations before and after gated attention.

#include "simd.h"

// Separate the gate that follows each query head from the QKV that plain attention reads.
struct split_gates {
    float *qkv, *gates;
    const float *projected;
    i64 width;  // of `projected`
    i64 heads, head_dim;
};

static struct plan split_gates_plan(const struct launch *launch) {
    return elementwise_plan(launch->rows, ((const struct split_gates *)launch->args)->width);
}

static void split_gates_run(const struct launch *launch, i64 first, i64 stop) {
    const struct split_gates args = *(const struct split_gates *)launch->args;
    const i64 dim = args.head_dim, q_size = args.heads * dim;
    for (i64 row = first; row < stop; row++) {
        const float *projected = args.projected + row * args.width;
        float *qkv = args.qkv + row * (args.width - q_size), *gates = args.gates + row * q_size;
        for (i64 at = 0; at < q_size; at += dim) {
            memcpy(qkv + at, projected + 2 * at, dim * sizeof(float));
            memcpy(gates + at, projected + 2 * at + dim, dim * sizeof(float));
        }
        memcpy(qkv + q_size, projected + 2 * q_size, (args.width - 2 * q_size) * sizeof(float));
    }
}

KERNEL(split_gates);

// x *= sigmoid(gates)
struct sigmoid_mul {
    void *x;
    i64 dtype;
    const float *gates;
    i64 width;
};

static struct plan sigmoid_mul_plan(const struct launch *launch) {
    return elementwise_plan(launch->rows, 2 * ((const struct sigmoid_mul *)launch->args)->width);
}

static void sigmoid_mul_run(const struct launch *launch, i64 first, i64 stop) {
    const struct sigmoid_mul args = *(const struct sigmoid_mul *)launch->args;
    for (i64 i = first * args.width, end = stop * args.width; i < end; i += LANES) {
        vec gate = load(args.gates, i, end - i, FLOAT32);
        gate += gate * 0.0f;  // turn an infinite gate into NaN, so it cannot look fully open
        store(args.x, i, end - i, args.dtype, load(args.x, i, end - i, args.dtype) * sigmoid(gate));
    }
}

KERNEL(sigmoid_mul);
