// Unpack every layout of packed.h to one form, the quad, and convert quads to multiply operands.
//
// A quad is a vector with one output per lane, and four inputs' weights per lane, a byte each. The
// bytes are in the order 0, 2, 1, 3, so each pair of inputs is either the low bytes or the high
// bytes of a lane's two 16-bit halves.

#pragma once

#include "packed.h"

enum { BLOCK_QUADS = MAX_K_BLOCK / 4, NIBBLES = 0x0f0f0f0f };

INLINE uint32_t word_at(const char *base, i64 index) {
    uint32_t value;
    memcpy(&value, base + 4 * index, sizeof value);
    return value;
}

// Load up to LANES words. Lanes from `count` on are zero.
INLINE uvec load_words(const char *source, i64 count) {
    if (__builtin_expect(count >= LANES, 1)) return (uvec)load(source, 0, LANES, FLOAT32);
#if defined(__AVX512F__)
    return (uvec)_mm512_maskz_loadu_epi32((1 << max(count, 0)) - 1, source);
#elif defined(__AVX2__)
    return (uvec)_mm256_maskload_epi32((const int *)source, (__m256i)(lane_ids() < (int)count));
#else
    return count > 0 ? (uvec)load(source, 0, count, FLOAT32) : (uvec){0};
#endif
}

// Return the nibble in which AWQ stores each of a word's eight outputs.
INLINE uvec awq_nibble(uvec output) { return (output >> 1 & 3) + (output & 1) * 4; }

#if defined(__AVX2__)
#if defined(__AVX512F__)
#define ZIP(how, a, b) (uvec) _mm512_unpack##how((__m512i)(a), (__m512i)(b))
#else
#define ZIP(how, a, b) (uvec) _mm256_unpack##how((__m256i)(a), (__m256i)(b))
#endif

// Interleave four AWQ rows: lane 4i + b of bytes[j] gets byte b of word 4i + j of each row.
INLINE void awq_bytes(uvec bytes[4], const uvec rows[4]) {
    const uvec low = ZIP(lo_epi8, rows[0], rows[2]), low_odd = ZIP(lo_epi8, rows[1], rows[3]);
    const uvec high = ZIP(hi_epi8, rows[0], rows[2]), high_odd = ZIP(hi_epi8, rows[1], rows[3]);
    bytes[0] = ZIP(lo_epi16, low, low_odd), bytes[1] = ZIP(hi_epi16, low, low_odd);
    bytes[2] = ZIP(lo_epi16, high, high_odd), bytes[3] = ZIP(hi_epi16, high, high_odd);
}

// Select, from the result of `awq_bytes`, the lane of each output in a tile's vector j.
INLINE uvec awq_lanes(const uvec bytes[4], int j) {
    const int first = j * LANES / 8;
    const uvec lanes = (uvec)lane_ids();
    const uvec from = first / 4 * 4 + awq_nibble(lanes) / 2 + lanes / 8 * LANES;
#if defined(__AVX512F__)
    return (uvec)_mm512_permutex2var_epi32((__m512i)bytes[first % 4], (__m512i)from,
                                           (__m512i)bytes[first % 4 + 1]);
#else
    return (uvec)_mm256_permutevar8x32_epi32((__m256i)bytes[first % 4], (__m256i)from);
#endif
}
#endif

// Unpack four AWQ rows to one quad for each vector of a tile.
INLINE void awq_quads(uvec *quads, const uvec rows[4]) {
    const uvec nibble = awq_nibble((uvec)lane_ids());
#if defined(__AVX2__)
    uvec bytes[4];
    awq_bytes(bytes, rows);
    UNROLL for (int j = 0; j < TILE_VECTORS; j++) {
        quads[j * BLOCK_QUADS] = awq_lanes(bytes, j) >> nibble % 2 * 4 & NIBBLES;
    }
#else
    UNROLL for (int j = 0; j < TILE_VECTORS; j++) {
        uvec quad = {0};
        UNROLL for (int i = 0; i < 4; i++) {
            const uvec nibbles = (rows[i][j / 2] >> j % 2 * 8) >> nibble * 4 & 15;
            quad |= nibbles << (i / 2 + i % 2 * 2) * 8;
        }
        quads[j * BLOCK_QUADS] = quad;
    }
#endif
}

// Unpack words of eight inputs to two quads.
INLINE void word_quads(uvec *quads, uvec words) {
    quads[0] = (words & 0x0f0f) | (words << 12 & 0x0f0f0000);
    quads[1] = (words >> 16 & 0x0f0f) | (words >> 4 & 0x0f0f0000);
}

// Interleave the low or the high halves of a and b.
INLINE uvec interleave(uvec a, uvec b, int half) {
#if defined(__AVX512F__)
    const ivec from = lane_ids() / 2 + lane_ids() % 2 * LANES + half * LANES / 2;
    return (uvec)_mm512_permutex2var_epi32((__m512i)a, (__m512i)from, (__m512i)b);
#elif defined(__AVX2__)
    const __m256i low = (__m256i)ZIP(lo_epi32, a, b), high = (__m256i)ZIP(hi_epi32, a, b);
    return (uvec)(half ? _mm256_permute2x128_si256(low, high, 0x31)
                       : _mm256_permute2x128_si256(low, high, 0x20));
#else
    return (uvec){a[2 * half], b[2 * half], a[2 * half + 1], b[2 * half + 1]};
#endif
}

// Copy a square of words that overlaps the matrix's edge, and pad it with zeros.
static __attribute__((noinline)) void copy_edge(uvec edge[LANES], const char *source, i64 stride,
                                                i64 rows, i64 columns) {
    for (i64 i = 0; i < LANES; i++)
        edge[i] = load_words(source + i * stride, i < rows ? columns : 0);
}

INLINE void transpose(uvec square[LANES]) {
    UNROLL for (int round = LANES; round > 1; round /= 2) {
        uvec next[LANES];
        UNROLL for (int i = 0; i < LANES; i++) {
            next[i] = interleave(square[i / 2], square[i / 2 + LANES / 2], i % 2);
        }
        UNROLL for (int i = 0; i < LANES; i++) square[i] = next[i];
    }
}

// Load LANES words from `at` on for a vector of outputs, from an output-major layout.
INLINE void transposed_words(uvec words[LANES], const struct packed *mat, i64 output, i64 at,
                             i64 row_words) {
    uvec edge[LANES];
    const char *source = mat->values + 4 * (output * row_words + at);
    i64 stride = 4 * row_words;
    if (output + LANES > mat->height || at + LANES > row_words) {
        copy_edge(edge, source, stride, mat->height - output, row_words - at);
        source = (const char *)edge, stride = sizeof(uvec);
    }
    UNROLL for (int i = 0; i < LANES; i++, source += stride) words[i] = load_words(source, LANES);
    transpose(words);
}

// Unpack a vector of outputs from an output-major layout. It may write quads past `inputs.stop`.
INLINE void output_major_quads(uvec *quads, const struct packed *mat, i64 output,
                               struct range inputs, int fp8) {
    const i64 per_word = fp8 ? 4 : 8;
    for (i64 at = inputs.first / per_word; at < inputs.stop / per_word; at += LANES) {
        uvec words[LANES];
        transposed_words(words, mat, output, at, mat->width / per_word);
        UNROLL for (int i = 0; i < LANES; i++, quads += per_word / 4) {
            const uvec bytes = words[i];
            if (fp8) {
                *quads = (bytes & 0xff0000ff) | (bytes >> 8 & 0xff00) | (bytes << 8 & 0xff0000);
            } else {
                word_quads(quads, bytes);
            }
        }
    }
}

// Unpack `count` outputs of a tile, for at most one K block, from an input-major layout. The quads
// of consecutive vectors are BLOCK_QUADS apart.
INLINE void input_major_quads(uvec *restrict quads, const struct packed *mat, i64 output, i64 count,
                              struct range inputs) {
    const i64 height = mat->height, depth = (inputs.stop - inputs.first) / 4;
    if (mat->layout == AWQ) {
        const char *source = mat->values + (inputs.first * height + output) / 2;
        for (i64 quad = 0; quad < depth; quad++) {
            uvec rows[4];
            UNROLL for (int i = 0; i < 4; i++, source += height / 2) {
                rows[i] = load_words(source, count / 8);
            }
            awq_quads(quads + quad, rows);
        }
        return;
    }
    const char *source = mat->values + 4 * (inputs.first / 8 * height + output);
    for (i64 quad = 0; quad < depth; quad += 2, source += 4 * height) {
        UNROLL for (int j = 0; j < TILE_VECTORS; j++) {
            const uvec words = load_words(source + j * sizeof(uvec), count - j * LANES);
            word_quads(quads + j * BLOCK_QUADS + quad, words);
        }
    }
}

// Gather up to LANES elements that are `step` bytes apart. Lanes from `count` on are zero.
static __attribute__((noinline)) void gather(char *out, const char *source, i64 step, i64 size,
                                             i64 count) {
    memset(out, 0, sizeof(vec));
    for (i64 i = 0; i < min(count, LANES); i++, source += step, out += size) {
        size == 4 ? memcpy(out, source, 4) : memcpy(out, source, 2);
    }
}

INLINE vec load_scales(const struct packed *mat, i64 group, i64 output) {
    const i64 count = mat->height - output, size = itemsize(mat->scale_dtype);
    if (count <= 0) return (vec){0};
    if (is_input_major(mat))
        return load(mat->scales, group * mat->height + output, count, mat->scale_dtype);
    const i64 step = mat->groups * size;
    const char *source = mat->scales + group * size;
    if (mat->block_height > 1) {
        return splat(load(source + output / mat->block_height * step, 0, 1, mat->scale_dtype)[0]);
    }
    source += output * step;
    char gathered[sizeof(vec)];
    if (size == 2 && count >= LANES) {
        UNROLL for (int i = 0; i < LANES; i++, source += step) memcpy(gathered + 2 * i, source, 2);
    } else {
        gather(gathered, source, step, size, count);
    }
    return load(gathered, 0, LANES, mat->scale_dtype);
}

INLINE uvec load_zeros(const struct packed *mat, i64 group, i64 output) {
    if (!mat->zeros || output >= mat->height) return (uvec){0} + 8;
    const i64 step = is_input_major(mat) ? 1 : mat->groups;
    const i64 at = (output >> 3) * step + group * (is_input_major(mat) ? mat->height >> 3 : 1);
    const uvec lane = (uvec)lane_ids() + (LANES < 8 ? (uint32_t)output % 8 : 0);
    uvec words = (uvec){0} + word_at(mat->zeros, at);
    if (LANES > 8 && output + 8 < mat->height) {
        words = blend_bits(lane < 8, words, (uvec){0} + word_at(mat->zeros, at + step));
    }
    const uvec nibble = mat->layout == AWQ ? awq_nibble(lane) : lane % 8;
    return ((words >> nibble * 4) + (uint32_t)mat->zero_bias) & 15;
}

// Return the addend that turns each byte of a 4-bit quad into value - zero + 16, with no carry.
INLINE uvec load_bias(const struct packed *mat, i64 group, i64 output) {
    return mat->layout == FP8 ? (uvec){0} : (16 - load_zeros(mat, group, output)) * 0x01010101;
}

// Convert input `step` of a quad to float32. A 4-bit quad must have `load_bias` added.
INLINE vec widen(uvec quad, int step, int fp8) {
    const int shift = (step / 2 + step % 2 * 2) * 8;
    if (fp8) {
        const uvec bits = (uvec)((ivec)(quad << (24 - shift)) >> 4) & 0x87f00000;
        const ivec is_nan = (bits & 0x07f00000) == 0x07f00000;
        return (vec)(bits | (uvec)is_nan) * 0x1p120f;  // the two exponents' biases differ by 120
    }
#if defined(__AVX512F__)
    const vec table = __builtin_convertvector(lane_ids(), vec);
    return _mm512_permutex2var_ps(table - 16, (__m512i)(quad >> shift), table);
#else
    return __builtin_convertvector((ivec)(quad >> shift & 31) - 16, vec);
#endif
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

// Return the weight operand of one multiply. A quad has four steps, or two with `bf16_dot`.
INLINE vec operand(uvec quad, int step, int fp8, int bf16_dot) {
#if defined(__AVX512BF16__)
    if (bf16_dot) return widen_pair(quad, step);
#endif
    (void)bf16_dot;
    return widen(quad, step, fp8);
}
