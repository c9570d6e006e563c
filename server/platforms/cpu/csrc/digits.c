// Quantize the activations of an integer matmul, for VNNI's integer dot products.
//
// Each K block is scaled to 16-bit or 24-bit integers, stored as two or three planes of signed
// base-256 digits. Within eight inputs the even ones come first, to match a word's low nibbles.

#if defined(__AVX512VNNI__)

#include "packed.h"

struct split_digits {
    char *out;
    const char *x;
    i64 dtype, width;
    i64 k_block, digits;
    i64 rows_per_token;  // top_k for experts, and otherwise 1
};

static struct plan split_digits_plan(const struct launch *launch) {
    const struct split_digits *args = launch->args;
    return elementwise_plan(launch->rows * args->rows_per_token * args->width / args->k_block,
                            args->k_block);
}

static void split_digits_run(const struct launch *launch, i64 first, i64 stop) {
    const struct split_digits args = *(const struct split_digits *)launch->args;
    const ivec order = {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};
    const float max_integer = 127 << 8 * (args.digits - 1);
    const __mmask16 lane_mask = args.k_block < LANES ? 0xff : 0xffff;
    for (i64 task = first; task < stop; task++) {
        char *out = args.out + task * block_bytes(args.k_block, args.digits);
        vec values[MAX_K_BLOCK / LANES];
        __m512i max_bits = (__m512i)splat(0x1p-100f);  // compared as integers, so that NaN wins
        for (i64 i = 0; i < args.k_block; i += LANES) {
            values[i / LANES] = load(args.x, task * args.k_block + i, args.k_block - i, args.dtype);
            max_bits = _mm512_max_epu32(max_bits, (__m512i)_mm512_abs_ps(values[i / LANES]));
        }
        const float max_abs = ((vec)((uvec){0} + _mm512_reduce_max_epu32(max_bits)))[0];
        uvec sum = {0};
        for (i64 i = 0; i < args.k_block; i += LANES) {
            const __m512i rounded = _mm512_cvtps_epi32(values[i / LANES] * (max_integer / max_abs));
            ivec rest = (ivec)_mm512_permutexvar_epi32((__m512i)order, rounded);
            sum += (uvec)rest;
            for (i64 digit = 0; digit < args.digits; digit++, rest = (rest + 128) >> 8) {
                _mm512_mask_cvtepi32_storeu_epi8(out + digit * args.k_block + i, lane_mask,
                                                 (__m512i)rest);
            }
        }
        const struct block_scale scale = {max_abs / max_integer,
                                          _mm512_reduce_add_epi32((__m512i)sum)};
        memcpy(out + args.digits * args.k_block, &scale, sizeof scale);
    }
}

KERNEL(split_digits);

#endif
