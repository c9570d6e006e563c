// Convert quads to the operands of the packed matmul's floating-point multiplies.

#pragma once

#include "unpack.h"

// Only AVX-512 widens 4-bit integers in another way than INT8's.
enum { HAS_INT4_TABLE = LANES == 16 };

// Spread zero points to every byte of their lanes.
INLINE uvec zero_bytes(vec zeros) {
    return (uvec) __builtin_convertvector(zeros, ivec) * 0x01010101;
}

// Subtract the result of `zero_bytes` from a quad of integers, which leaves signed bytes.
INLINE uvec subtract_zeros(uvec quad, uvec zeros) {
    typedef int8_t bytes __attribute__((vector_size(sizeof(vec))));
    return (uvec)((bytes)quad - (bytes)zeros);
}

// Convert input `step` of the eight in two quads to float32. W4A16 stands for all 4-bit layouts.
INLINE vec widen(const uvec quads[2], int step, int layout) {
    if (layout == FP8) {
        const int shift = (step / 2 % 2 + step % 2 * 2) * 8;
        const uvec bits = (uvec)((ivec)(quads[step / 4] << (24 - shift)) >> 4) & 0x87f00000;
        const ivec is_nan = (bits & 0x07f00000) == 0x07f00000;
        return (vec)(bits | (uvec)is_nan) * 0x1p120f;  // the two exponents' biases differ by 120
    }
    const int shift = step / 2 * 8;
#if defined(__AVX512F__)
    if (layout != INT8) {
        const vec table = __builtin_convertvector(lane_ids(), vec);
        return _mm512_permutex2var_ps(table, (__m512i)(quads[step % 2] >> shift), table - 16);
    }
#endif
    return __builtin_convertvector((ivec)(quads[step % 2] << (24 - shift)) >> 24, vec);
}

#if defined(__AVX512BF16__)
// Round two vectors to bfloat16, and interleave them as pairs.
INLINE vec to_pairs(vec first, vec second) {
    const ivec from = lane_ids() * 0x10001 + (LANES << 16);
    return (vec)_mm512_permutexvar_epi16((__m512i)from,
                                         (__m512i)_mm512_cvtne2ps_pbh(second, first));
}

// Convert pair `step` of an FP8 quad to bfloat16.
INLINE vec widen_pair(uvec quad, int step) {
    typedef uint16_t halves __attribute__((vector_size(sizeof(vec))));
    static const halves nan_and_subnormals = {0x7fc0, 0x0000, 0x3b00, 0x3b80, 0x3bc0,
                                              0x3c00, 0x3c20, 0x3c40, 0x3c60};
    const halves bytes = (halves)quad >> 8 * step;
    const halves next = (bytes + 1) & 0x7f;  // the NaN code wraps around to 0
    const __m512i magnitude =
        _mm512_mask_permutexvar_epi16((__m512i)((next << 4) + ((120 << 7) - 16)),
                                      _mm512_cmplt_epu16_mask((__m512i)next, _mm512_set1_epi16(9)),
                                      (__m512i)next, (__m512i)nan_and_subnormals);
    return (vec)((uvec)magnitude | (quad << (8 - 8 * step) & 0x80008000));
}
#endif

// Return the weight operand of one multiply. Two quads have eight steps, or four with `bf16_dot`.
INLINE vec operand(const uvec quads[2], int step, int layout, int bf16_dot) {
#if defined(__AVX512BF16__)
    if (bf16_dot) return widen_pair(quads[step / 2], step % 2);
#endif
    (void)bf16_dot;
    return widen(quads, step, layout);
}
