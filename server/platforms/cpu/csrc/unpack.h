// Unpack every layout of packed.h to one form, the quad, which the packed matmul's loops read.
//
// A quad is a vector with one output per lane, and four inputs' weights per lane, a byte each.
// Eight inputs make two quads. For 4-bit weights, those hold inputs 0, 2, 4, 6 and 1, 3, 5, 7, like
// the low and the high nibbles of a word. For FP8, they hold 0, 2, 1, 3 and 4, 6, 5, 7, so that
// each pair of inputs is either the low bytes or the high bytes of a lane's two 16-bit halves.
//
// INT8 and NVFP4 become unsigned integers with a fixed zero point, in the order of 4-bit weights,
// so the same loops multiply them. Twice an e2m1 value is an integer, and its scale is halved.

#pragma once

#include "packed.h"

#define NO_UNROLL _Pragma("GCC unroll 1")

enum { INT4_ZERO = 8, INT8_ZERO = 128, NVFP4_ZERO = 12, NVFP4_GROUP = 16 };
enum { TILE_QUADS = MAX_K_BLOCK / 4 * TILE_VECTORS };

// The zero points and scales of one group, for a vector of outputs.
struct group {
    vec zero, scale;
};

// Unpack at most MAX_K_BLOCK inputs of a tile. `quads` is [quad, vector].
void unpack_tile(uvec *quads, const struct packed *mat, i64 output, struct range inputs);

// Unpack a vector of outputs from an output-major layout, to quads that are `step` apart. It may
// write past `inputs.stop`, up to a multiple of MAX_K_BLOCK inputs.
void unpack_vector(uvec *quads, i64 step, const struct packed *mat, i64 output,
                   struct range inputs);

// Load one group's zero points and scales for each vector of a tile.
void load_groups(struct group groups[TILE_VECTORS], const struct packed *mat, i64 group,
                 i64 output);

// Load the scales of up to LANES consecutive groups, for a vector of an output-major layout.
void load_scales(vec scales[LANES], const struct packed *mat, i64 first_group, i64 output);

// Copy a square of words that overlaps the matrix's edge, and pad it with zeros.
void copy_edge(uvec edge[LANES], const char *source, i64 stride, i64 rows, i64 columns);

INLINE uint32_t word_at(const char *base, i64 index) {
    uint32_t value;
    memcpy(&value, base + 4 * index, sizeof value);
    return value;
}

INLINE uvec load_words(const char *source) {
    uvec words;
    memcpy(&words, source, sizeof words);
    return words;
}

INLINE uvec nibbles_of(uvec words, int odd) { return words >> 4 * odd & 0x0f0f0f0f; }

// Load the AWQ rows of the even or the odd inputs of eight, in the order that `awq_bytes` takes.
INLINE void awq_rows(uvec rows[4], const char *source, i64 stride, int odd) {
    UNROLL for (int i = 0; i < 4; i++) {
        rows[i] = load_words(source + (odd + i / 2 * 2 + i % 2 * 4) * stride);
    }
}

// Return the nibble in which AWQ stores each of a word's eight outputs.
INLINE uvec awq_nibble(uvec output) { return (output >> 1 & 3) + (output & 1) * 4; }

#if defined(__AVX2__)
#if defined(__AVX512F__)
#define ZIP(how, a, b) (uvec) _mm512_unpack##how((__m512i)(a), (__m512i)(b))
#define SHUFFLE_BYTES(a, from) (uvec) _mm512_shuffle_epi8((__m512i)(a), (__m512i)(from))
#else
#define ZIP(how, a, b) (uvec) _mm256_unpack##how((__m256i)(a), (__m256i)(b))
#define SHUFFLE_BYTES(a, from) (uvec) _mm256_shuffle_epi8((__m256i)(a), (__m256i)(from))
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

// Swap the two middle bytes of each lane.
INLINE uvec swap_middle(uvec bytes) {
#if defined(__AVX2__)
    return SHUFFLE_BYTES(bytes, lane_ids() % 4 * 0x04040404 + 0x03010200);
#else
    return (bytes & 0xff0000ff) | (bytes >> 8 & 0xff00) | (bytes << 8 & 0xff0000);
#endif
}

// Convert the e2m1 value in each byte to twice that value plus NVFP4_ZERO.
INLINE uvec e2m1_integers(uvec nibbles) {
    static const uint8_t table[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
#if defined(__AVX512F__)
    return SHUFFLE_BYTES(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table)), nibbles);
#elif defined(__AVX2__)
    return SHUFFLE_BYTES(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table)),
                         nibbles);
#else
    uint8_t bytes[sizeof nibbles];
    memcpy(bytes, &nibbles, sizeof bytes);
    NO_UNROLL for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = table[bytes[i]];
    return load_words((const char *)bytes);
#endif
}

// Return the quad of the even or the odd inputs of eight, from an output-major layout other than
// FP8. The eight are one word, or two for INT8.
INLINE uvec integer_quad(const uvec *words, int odd, int layout) {
    if (layout == INT8) {
        const uvec low = swap_middle(words[0]), high = swap_middle(words[1]);
        return (odd ? low >> 16 | (high & 0xffff0000) : (low & 0xffff) | high << 16) ^ 0x80808080;
    }
    const uvec nibbles = nibbles_of(words[0], odd);
    return layout == NVFP4 ? e2m1_integers(nibbles) : nibbles;
}

// Return the quads of the K block at input k. An output-major layout is transposed MAX_K_BLOCK
// inputs at a time, so its caller must take one tile's K blocks in order, from input 0.
INLINE uvec *unpack_block(uvec quads[TILE_QUADS], const struct packed *mat, i64 output, i64 k) {
    const i64 depth = is_input_major(mat) ? mat->k_block : MAX_K_BLOCK, done = k & (depth - 1);
    if (!done) unpack_tile(quads, mat, output, (struct range){k, min(k + depth, mat->width)});
    return quads + done / 4 * TILE_VECTORS;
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
    UNROLL for (int i = 0; i < LANES; i++, source += stride) {
        __asm__("" : "+r"(source));  // or else GCC computes the addresses in vector registers
        words[i] = load_words(source);
    }
    transpose(words);
}

// Convert the packed zero points of a vector of outputs. `words` are its first and its last word.
INLINE vec zero_points(const struct packed *mat, const uint32_t words[2], i64 output) {
    const uvec lane = (uvec)lane_ids() + (LANES < 8 ? (uint32_t)output % 8 : 0);
    const uvec spread = blend_bits(lane < 8, (uvec){0} + words[0], (uvec){0} + words[1]);
    const uvec nibble = mat->layout == AWQ ? awq_nibble(lane) : lane % 8;
    const uvec zeros = ((spread >> nibble * 4) + (uint32_t)mat->zero_bias) & 15;
    return __builtin_convertvector((ivec)zeros, vec);
}

// Return the zero point of a matrix that stores none.
INLINE vec fixed_zero(const struct packed *mat) {
    return splat(mat->layout == INT8 ? INT8_ZERO : mat->layout == NVFP4 ? NVFP4_ZERO : INT4_ZERO);
}

// Load one group's zero points for a vector of an output-major layout.
INLINE vec load_zeros(const struct packed *mat, i64 group, i64 output) {
    if (!mat->zeros) return fixed_zero(mat);
    const i64 last = min(output + LANES, mat->height) - 1;
    const uint32_t words[2] = {word_at(mat->zeros, (output >> 3) * mat->groups + group),
                               word_at(mat->zeros, (last >> 3) * mat->groups + group)};
    return zero_points(mat, words, output);
}
