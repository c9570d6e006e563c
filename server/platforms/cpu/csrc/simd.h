// Portable float32 vectors, as wide as the instruction set that this file is compiled for.
//
// Loads and stores need no alignment. Compile with -ffp-contract=off: if the compiler chose where
// to fuse multiplies with adds, a value could round differently in each tile shape.

#pragma once

#include <string.h>

#include "kernel.h"

#if defined(__AVX512F__)
#include <immintrin.h>
enum { LANES = 16, REGISTERS = 32 };
#elif defined(__AVX2__)
#include <immintrin.h>
enum { LANES = 8, REGISTERS = 16 };
#elif defined(__aarch64__)
#include <arm_neon.h>
enum { LANES = 4, REGISTERS = 32 };
#else
enum { LANES = 4, REGISTERS = 16 };
#endif

#if defined(__AVX512BF16__)
enum { HAS_BF16_DOT = 1 };
#else
enum { HAS_BF16_DOT = 0 };
#endif

#define UNROLL _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef uint16_t hvec __attribute__((vector_size(2 * LANES)));

// Subtracting zero changes no value, not even -0, so this compiles to a plain broadcast.
INLINE vec splat(float value) { return value - (vec){0}; }

// Broadcast four bytes as an integer, since they need not be a float32.
INLINE vec splat_bits(const void *source) {
    uint32_t bits;
    memcpy(&bits, source, sizeof bits);
    return (vec)(bits + (uvec){0});
}

INLINE uvec blend_bits(ivec mask, uvec if_set, uvec if_clear) {
    return ((uvec)mask & if_set) | (~(uvec)mask & if_clear);
}

INLINE vec blend(ivec mask, vec if_set, vec if_clear) {
    return (vec)blend_bits(mask, (uvec)if_set, (uvec)if_clear);
}

INLINE ivec lane_ids(void) {
    ivec ids = {0};
    for (int lane = 0; lane < LANES; lane++) ids[lane] = lane;
    return ids;
}

INLINE vec fmadd(vec a, vec b, vec c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

// Return sum + x * w. With `bf16_dot`, each lane of x and w holds a pair of bfloat16 values.
INLINE vec accumulate(vec sum, vec x, vec w, int bf16_dot) {
#if defined(__AVX512BF16__)
    if (bf16_dot) return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)w);
#endif
    (void)bf16_dot;
    return fmadd(x, w, sum);
}

INLINE uvec zero_extend(hvec halves) {
#if defined(__AVX512F__)
    return (uvec)_mm512_cvtepu16_epi32((__m256i)halves);
#elif defined(__AVX2__)
    return (uvec)_mm256_cvtepu16_epi32((__m128i)halves);
#else
    return __builtin_convertvector(halves, uvec);
#endif
}

INLINE vec from_float16(hvec halves) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps((__m256i)halves);
#elif defined(__AVX2__)
    return _mm256_cvtph_ps((__m128i)halves);
#else
    uvec bits = zero_extend(halves), shifted = (bits & 0x7fff) << 13;
    uvec rescaled = (uvec)((vec)shifted * 0x1p112f);  // the two exponents' biases differ by 112
    uvec magnitude = blend_bits((bits & 0x7c00) == 0x7c00, shifted | 0x7f800000, rescaled);
    return (vec)(magnitude | (bits & 0x8000) << 16);
#endif
}

INLINE hvec to_float16(vec values) {
#if defined(__AVX512F__)
    return (hvec)_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
    return (hvec)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
#else
    uvec bits = (uvec)values & 0x7fffffff, zero = {0};
    vec magnitude = (vec)bits;
    uvec half = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    // Near 0.5, float32 values are spaced like float16 subnormals, so the addition rounds to one.
    half = blend_bits(magnitude < 0x1p-14f, (uvec)(magnitude + 0.5f) - (uvec)splat(0.5f), half);
    half = blend_bits(magnitude >= 65520.0f, zero + 0x7c00, half);
    half = blend_bits(magnitude != magnitude, zero + 0x7e00, half);
    return __builtin_convertvector(half | ((uvec)values >> 16 & 0x8000), hvec);
#endif
}

// Round to nearest even. NaNs are handled separately, since the carry could turn one into zero.
INLINE hvec to_bfloat16(vec values) {
    uvec bits = (uvec)values, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(blend_bits(values != values, bits >> 16 | 0x40, rounded), hvec);
}

// Load the first `bytes` of a vector, which must be even, and fill the rest with zeros. A mask
// keeps the vector in a register, where a copy of variable size would take it through the stack.
INLINE vec load_bytes(const void *source, i64 bytes) {
    vec bits = {0};
#if defined(__AVX512F__)
    if (bytes < 4 * LANES) return (vec)_mm512_maskz_loadu_epi16((1u << bytes / 2) - 1, source);
#else
    if (bytes < 4 * LANES) {
        vec part = {0};
        memcpy(&part, source, bytes);
        return part;
    }
#endif
    memcpy(&bits, source, sizeof bits);
    return bits;
}

INLINE void store_bytes(void *target, i64 bytes, vec bits) {
    if (bytes >= 4 * LANES) {
        memcpy(target, &bits, sizeof bits);
        return;
    }
#if defined(__AVX512F__)
    _mm512_mask_storeu_epi16(target, (1u << bytes / 2) - 1, (__m512i)bits);
#else
    const vec part = bits;
    memcpy(target, &part, bytes);
#endif
}

// Load up to LANES elements from `base[index]` as float32. Lanes from `count` on are zero.
INLINE vec load(const void *base, i64 index, i64 count, i64 dtype) {
    const char *source = (const char *)base + index * itemsize(dtype);
    if (dtype == FLOAT32) return load_bytes(source, count * 4);
    hvec halves;
    if (count >= LANES) {
        memcpy(&halves, source, sizeof halves);
    } else {
        const vec part = load_bytes(source, count * 2);
        memcpy(&halves, &part, sizeof halves);
    }
    return dtype == BFLOAT16 ? (vec)(zero_extend(halves) << 16) : from_float16(halves);
}

INLINE void store(void *base, i64 index, i64 count, i64 dtype, vec values) {
    char *target = (char *)base + index * itemsize(dtype);
    if (dtype == FLOAT32) return store_bytes(target, count * 4, values);
    const hvec halves = dtype == BFLOAT16 ? to_bfloat16(values) : to_float16(values);
    if (count >= LANES) {
        memcpy(target, &halves, sizeof halves);
    } else {
        memcpy(&values, &halves, sizeof halves);
        store_bytes(target, count * 2, values);
    }
}

INLINE float sum_lanes(vec values) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += values[lane];
    return sum;
}

// Add adjacent lanes: {a0 + a1, a2 + a3, ..., b0 + b1, b2 + b3, ...}.
INLINE vec pairwise_add(vec a, vec b) {
#if defined(__AVX512F__)
    __m512i even = (__m512i)(lane_ids() * 2), odd = (__m512i)(lane_ids() * 2 + 1);
    return _mm512_permutex2var_ps(a, even, b) + _mm512_permutex2var_ps(a, odd, b);
#elif defined(__AVX2__)
    return (vec)_mm256_permute4x64_pd((__m256d)_mm256_hadd_ps(a, b), 0xd8);
#else
    return (vec){a[0], a[2], b[0], b[2]} + (vec){a[1], a[3], b[1], b[3]};
#endif
}

// Return e^x within 2 ulp, for x up to 88. It is 0 below -87, and NaN for NaN.
INLINE vec vec_exp(vec x) {
    // Adding 1.5 * 2^23 rounds x / ln 2 to the nearest integer n, and leaves it in the low bits.
    vec shifted = fmadd(x, splat(1.44269504f), splat(0x1.8p23f)), n = shifted - 0x1.8p23f;
    vec rest = fmadd(n, splat(-0.693359375f), x);  // ln 2, in two parts
    rest = fmadd(n, splat(2.12194440e-4f), rest);
    const float taylor[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
    vec series = splat(1 / 5040.0f);
    UNROLL for (int i = 0; i < 7; i++) series = fmadd(series, rest, splat(taylor[i]));
    vec power_of_two = (vec)(((uvec)shifted + 127) << 23);
    return blend(x < -87.0f, splat(0), series * power_of_two);
}

INLINE vec sigmoid(vec x) {
    const ivec negative = x < 0.0f;
    const vec decay = vec_exp(blend(negative, x, -x));  // cannot overflow
    return blend(negative, decay, splat(1)) / (1.0f + decay);
}
