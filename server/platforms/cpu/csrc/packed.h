// Matmuls by 4-bit and 8-bit weights, read in the layout that their files store.
//
// Each lane of a vector is one output. A lane sums one K block of inputs times unscaled weights,
// and then scales that sum. K blocks add up to K splits, and K splits to the result, in order.
// Every code path keeps this order, so all give the same bits.
//
// A tile is TILE_OUTPUTS outputs, and a strip is the run of tiles that one task computes.

#pragma once

#include "kernel.h"
#include "simd.h"

// A word is 32 bits, and holds eight 4-bit values. AWQ and GPTQ are the input-major layouts.
enum layout {
    AWQ,    // words [inputs, outputs / 8], with the even outputs in the low half
    GPTQ,   // words [inputs / 8, outputs]
    W4A16,  // words [outputs, inputs / 8]
    FP8,    // bytes [outputs, inputs]
    INT8,   // signed bytes [outputs, inputs]
    NVFP4,  // like W4A16, but the values are e2m1 floats and the scales are FP8
};

enum { TILE_VECTORS = 8, TILE_OUTPUTS = TILE_VECTORS * LANES, MAX_K_BLOCK = 128, MAX_STRIP = 8192 };

struct packed {
    const char *values;
    const char *scales;        // [groups, outputs] if input-major, else [outputs, groups]
    const char *zeros;         // oriented like `scales`, eight outputs per word; or NULL
    const int32_t *g_idx;      // each input's group with act-order; otherwise NULL
    const char *global_scale;  // NVFP4's float32 factor for the whole matrix; otherwise NULL
    i64 layout;
    i64 height, width;  // outputs and inputs
    i64 scale_dtype;
    i64 groups, group_size;
    i64 skip;          // inputs of the first group that belong to another rank
    i64 block_height;  // outputs that share a scale: one, all, or a multiple of LANES
    i64 zero_bias;     // added to each stored zero point
    i64 k_block;       // inputs: a power of two from 8 to MAX_K_BLOCK, within one group
    i64 k_split;       // inputs: a multiple of k_block
};

struct range {
    i64 first, stop;
};

struct activations {
    const char *x;
    i64 dtype;   // float32, or bfloat16 if the CPU has AVX512-BF16
    i64 digits;  // if not 0, x holds the integers that digits.c writes
    i64 rows;
};

// Stored after the digits of each K block.
struct block_scale {
    float unit, sum;  // the value of integer 1, and the sum of the block's integers
};

INLINE i64 block_bytes(i64 k_block, i64 digits) {
    return digits * k_block + sizeof(struct block_scale);
}

INLINE i64 row_bytes(const struct packed *mat, struct activations x) {
    return x.digits ? mat->width / mat->k_block * block_bytes(mat->k_block, x.digits)
                    : mat->width * itemsize(x.dtype);
}

INLINE int is_input_major(const struct packed *mat) { return mat->layout <= GPTQ; }

INLINE int is_8_bit(i64 layout) { return layout == FP8 || layout == INT8; }

INLINE i64 scale_size(const struct packed *mat) {
    return mat->layout == NVFP4 ? 1 : itemsize(mat->scale_dtype);
}

// Return the address of input k and output n in an input-major layout.
INLINE const char *values_at(const struct packed *mat, i64 k, i64 n) {
    return mat->values + k * mat->height / 2 + (mat->layout == AWQ ? n / 2 : 4 * n);
}

// Add the terms of a range of inputs to `sums`, which is written in whole tiles. `outputs` is at
// most MAX_STRIP wide, and only one tile with act-order.
void multiply_floats(const struct packed *mat, struct activations x, struct range inputs,
                     struct range outputs, float *sums, i64 sums_width);

// Do the same as `multiply_floats`, for an x that is stored as digits.
void multiply_digits(const struct packed *mat, struct activations x, struct range inputs,
                     struct range outputs, float *sums, i64 sums_width);
