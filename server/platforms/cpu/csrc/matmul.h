// The dense matmul, shared with the expert and LoRA kernels because it is slow to compile.

#pragma once

#include <stdbool.h>

#include "simd.h"

enum { MAX_BLOCKS = 4, TASK_HEIGHT = 16, CLAIM_BYTES = 1 << 20 };
enum { PANEL_HEIGHT = 2 * LANES, PANEL_MIN_ROWS = 16 };

struct matmul {
    float *y;
    const char *x;
    i64 x_dtype;  // float32, or bfloat16 if W is too and the CPU has AVX512-BF16
    i64 width;    // of x and of W
    i64 dtype;    // of W and the bias
    const void *bias;
    // W is a stack of row blocks, because a mapped file stores Q, K and V separately.
    struct block {
        const char *weights;
        i64 height;
    } blocks[MAX_BLOCKS];
    float *packed_x;  // scratch memory that `pack_rows` fills, or NULL for a small batch
};

// Multiply `rows` rows of x by `height` rows of weights. Only x, width and the dtypes are read from
// `args`.
void matmul_block(const struct matmul *args, float *y, i64 y_width, i64 rows, const char *weights,
                  i64 height);

// Do the same from `packed_x`, which is faster for many rows. Return false if memory is short.
bool matmul_panels(const struct matmul *args, float *y, i64 y_width, i64 rows, const char *weights,
                   i64 height);

// Packing a panel of float32 moves twice the bytes, so it takes twice the rows to pay off.
INLINE bool uses_panels(const struct launch *launch) {
    const struct matmul *args = launch->args;
    return args->packed_x && launch->rows >= PANEL_MIN_ROWS * (args->x_dtype == BFLOAT16 ? 1 : 2);
}

// Load the operand of one multiply: LANES elements, or LANES pairs of bfloat16.
INLINE vec load_operand(const char *row, i64 index, i64 count, i64 dtype, int bf16_dot) {
    return bf16_dot ? load_bytes(row + index * 2, count * 2) : load(row, index, count, dtype);
}

// Plan tasks of TASK_HEIGHT weight rows each, claimed about CLAIM_BYTES at a time.
INLINE struct plan matmul_tasks(i64 tasks, i64 row_bytes) {
    return (struct plan){tasks, max(1, CLAIM_BYTES / (TASK_HEIGHT * row_bytes)), 1};
}
