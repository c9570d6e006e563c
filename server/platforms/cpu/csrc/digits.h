// The matmul with VNNI's integer dot products, for all weights but FP8 and act-order.
//
// digits.c prepares the activations. Integer sums are exact in any order, so all code paths agree.

#pragma once

#include "unpack.h"

#define UNROLL_24 _Pragma("GCC unroll 24")

// Multiply one row by whole tiles. `x` points to the K block of `inputs.first`.
void gemv_digits(const struct packed *mat, struct activations x, struct range inputs,
                 struct range outputs, float *totals);

// Add a quad times four digits to `sum`. With the intrinsic, GCC 12 would copy every accumulator.
INLINE void dot(ivec *sum, uvec quad, uvec digits) {
    ivec result = *sum;
    __asm__("vpdpbusd %2, %1, %0" : "+v"(result) : "v"(quad), "v"(digits));
    *sum = result;
}

INLINE uvec broadcast(const char *x, i64 quad) { return (uvec)splat_bits(x + 4 * quad); }

// A `struct block_scale` in every lane.
struct scale_vectors {
    vec unit, sum;
};

// Load the scale of the K block that `x` points to.
INLINE struct scale_vectors load_block_scale(const char *x, i64 k_block, int digits) {
    x += digits * k_block;
    return (struct scale_vectors){splat_bits(x), splat_bits(x + sizeof(float))};
}

// Scale one K block's integer sums, and add them to a vector of outputs. The sums of consecutive
// digits are `step` apart.
INLINE void add_block(float *total, const ivec *sums, int step, struct scale_vectors inputs,
                      struct group group, int digits) {
    // The two highest digits fit one integer, which saves a conversion.
    const ivec high = sums[(digits - 1) * step] * 256 + sums[(digits - 2) * step];
    vec sum = __builtin_convertvector(high, vec);
    if (digits == 3) sum = fmadd(sum, splat(256), __builtin_convertvector(sums[0], vec));
    sum = _mm512_fnmadd_ps(group.zero, inputs.sum, sum);
    sum = fmadd(sum, group.scale * inputs.unit, _mm512_loadu_ps(total));
    _mm512_storeu_ps(total, sum);
}
