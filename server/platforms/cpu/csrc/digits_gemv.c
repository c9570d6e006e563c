// The integer matmul for one row. Memory is its limit, so it reads the weights nearly in storage
// order and unpacks them in registers.

#if defined(__AVX512VNNI__)

#include "digits.h"
#include "prefetch.h"

enum { MAX_DIGITS = 3 };
enum { AWQ_DEPTH = 16, GPTQ_DEPTH = 32 };  // inputs per sweep; tuned from 8 to 128 on Zen 4

// Add the even or the odd inputs of eight to a tile's sums. For AWQ, four sums take the low nibbles
// and four take whole bytes, which need no shift or mask.
INLINE void add_quad(ivec *sums, const char *source, i64 stride, const char *x, i64 k_block,
                     int odd, int awq, int digits) {
    uvec rows[4], bytes[4];
    if (awq) awq_rows(rows, source, stride, odd), awq_bytes(bytes, rows);
    UNROLL for (int j = 0; j < TILE_VECTORS; j++) {
        const uvec quad = awq ? (j < 4 ? nibbles_of(bytes[j], 0) : bytes[j - 4])
                              : nibbles_of(load_words(source + j * sizeof(uvec)), odd);
        UNROLL for (int d = 0; d < digits; d++) {
            dot(sums + d * TILE_VECTORS + j, quad, broadcast(x + d * k_block, odd));
        }
    }
}

// Recover the high nibbles' sums from the whole bytes' sums, and put all sums in output order.
INLINE void reorder_awq(ivec sums[TILE_VECTORS]) {
    const ivec is_high = awq_nibble((uvec)lane_ids()) % 2 == 1;
    uvec separated[TILE_VECTORS];
    UNROLL for (int j = 0; j < 4; j++) {
        separated[j] = (uvec)sums[j];
        separated[j + 4] = (uvec)((sums[j + 4] - sums[j]) >> 4);
    }
    UNROLL for (int j = 0; j < TILE_VECTORS; j++) {
        sums[j] = (ivec)blend_bits(is_high, awq_lanes(separated + 4, j), awq_lanes(separated, j));
    }
}

// Scale one K block's integer sums, and add them to a tile of outputs.
INLINE void add_tile(float *totals, ivec *sums, const struct group *groups,
                     struct scale_vectors inputs, int awq, int digits) {
    UNROLL for (int d = 0; d < awq * digits; d++) reorder_awq(sums + d * TILE_VECTORS);
    UNROLL for (int j = 0; j < TILE_VECTORS; j++) {
        add_block(totals + j * LANES, sums + j, TILE_VECTORS, inputs, groups[j], digits);
    }
}

// Multiply one row by whole tiles of an input-major layout. A tile's rows for a whole K block would
// map to few cache sets, so this sweeps the strip a few inputs at a time, nearly in memory order.
INLINE void gemv_input_major(const struct packed *mat, const char *x, struct range inputs,
                             struct range outputs, float *totals, int awq, int digits) {
    const i64 k_block = mat->k_block, depth = min(k_block, awq ? AWQ_DEPTH : GPTQ_DEPTH);
    const i64 row_inputs = awq ? 1 : 8, stride = row_inputs * mat->height / 2;
    const i64 run = row_inputs * (outputs.stop - outputs.first) / 2;
    const int count = TILE_VECTORS * digits;
    ivec partial_sums[MAX_STRIP / LANES * MAX_DIGITS];
    for (i64 k = inputs.first; k < inputs.stop; k += depth) {
        const i64 group = (k + mat->skip) / mat->group_size, from = k % k_block, to = from + depth;
        const char *tile = values_at(mat, k, outputs.first),
                   *next = values_at(mat, k + depth, outputs.first);
        ivec *saved = partial_sums;
        for (i64 n = outputs.first, fetched = 0; n < outputs.stop; n += TILE_OUTPUTS) {
            struct group groups[TILE_VECTORS];
            if (to == k_block) load_groups(groups, mat, group, n);
            ivec sums[TILE_VECTORS * MAX_DIGITS];
            if (from) {
                UNROLL_24 for (int i = 0; i < count; i++) sums[i] = saved[i];
            } else {
                prefetch_next_group(mat, group, n);
                UNROLL_24 for (int i = 0; i < count; i++) sums[i] = (ivec){0};
            }
            const char *source = tile;
            for (i64 i = from; i < to; i += 8, source += 8 / row_inputs * stride) {
                UNROLL for (int line = 0; line < 8; line++) {
                    __builtin_prefetch(next + fetched + line * CACHE_LINE, 0, 2);
                }
                if ((fetched += 8 * CACHE_LINE) >= run) fetched = 0, next += stride;
                add_quad(sums, source, stride, x + i, k_block, 0, awq, digits);
                add_quad(sums, source, stride, x + i, k_block, 1, awq, digits);
            }
            if (to == k_block) {
                add_tile(totals + n - outputs.first, sums, groups,
                         load_block_scale(x, k_block, digits), awq, digits);
            } else {
                UNROLL_24 for (int i = 0; i < count; i++) saved[i] = sums[i];
            }
            saved += count, tile += row_inputs * TILE_OUTPUTS / 2;
        }
        if (to == k_block) x += block_bytes(k_block, digits);
    }
}

// Multiply one row by whole tiles of an output-major layout, one vector of outputs at a time. The
// arguments from `layout` on are compile-time constants where that matters.
INLINE void gemv_output_major(struct packed mat, const char *row, struct range outputs,
                              float *totals, int layout, i64 k_block, int digits) {
    const i64 step = 1 + is_8_bit(layout), row_words = mat.width / 8 * step;
    const vec zero = fixed_zero(&mat);
    const i64 scale_bytes = mat.groups * scale_size(&mat);
    for (i64 n = outputs.first; n < outputs.stop; n += LANES) {
        const char *x = row, *ahead = mat.values + 4 * (n + LANES) * row_words;
        prefetch_bytes(mat.scales + (n + LANES) * scale_bytes, LANES * scale_bytes);
        uvec words[2 * LANES];
        vec scales[LANES];
        i64 group = 0, group_left = mat.group_size - mat.skip, loaded = 0;
        for (i64 at = 0; at < row_words; at += step * LANES) {  // MAX_K_BLOCK inputs
            for (i64 part = 0; part < step && at + part * LANES < row_words; part++) {
                UNROLL for (int i = 0; i < LANES; i++, ahead += CACHE_LINE)
                    __builtin_prefetch(ahead, 0, 2);
                transposed_words(words + part * LANES, &mat, n, at + part * LANES, row_words);
            }
            for (i64 word = 0; word < min(step * LANES, row_words - at);
                 x += block_bytes(k_block, digits)) {
                if (group == loaded) load_scales(scales, &mat, group, n), loaded += LANES;
                ivec sums[2][MAX_DIGITS] = {0};
                for (i64 q = 0; q < k_block / 4; q += 2, word += step) {
                    UNROLL for (int i = 0; i < 2 * MAX_DIGITS; i++) {
                        const int d = i / 2, odd = i % 2;
                        if (d == 2 && digits == 2) break;
                        dot(&sums[odd][d], integer_quad(words + word, odd, layout),
                            broadcast(x + d * k_block, q + odd));
                    }
                }
                UNROLL for (int d = 0; d < MAX_DIGITS; d++) sums[0][d] += sums[1][d];
                const struct group params = {layout == W4A16 ? load_zeros(&mat, group, n) : zero,
                                             scales[group % LANES]};
                const struct scale_vectors inputs = load_block_scale(x, k_block, digits);
                float *total = totals + n - outputs.first;
                digits == 2 ? add_block(total, sums[0], 1, inputs, params, 2)
                            : add_block(total, sums[0], 1, inputs, params, 3);
                if (!(group_left -= k_block)) group++, group_left = mat.group_size;
            }
        }
    }
}

static __attribute__((noinline)) void gemv_w4a16(const struct packed *mat, struct activations x,
                                                 struct range outputs, float *totals) {
    gemv_output_major(*mat, x.x, outputs, totals, W4A16, mat->k_block, x.digits);
}

// NVFP4's K blocks are so short that the loop within one must be unrolled.
static __attribute__((noinline)) void gemv_nvfp4(const struct packed *mat, struct activations x,
                                                 struct range outputs, float *totals) {
    if (mat->k_block == NVFP4_GROUP && x.digits == 2) {
        gemv_output_major(*mat, x.x, outputs, totals, NVFP4, NVFP4_GROUP, 2);
    } else {
        gemv_output_major(*mat, x.x, outputs, totals, NVFP4, mat->k_block, x.digits);
    }
}

static __attribute__((noinline)) void gemv_int8(const struct packed *mat, struct activations x,
                                                struct range outputs, float *totals) {
    gemv_output_major(*mat, x.x, outputs, totals, INT8, mat->k_block, x.digits);
}

void gemv_digits(const struct packed *restrict mat, struct activations x, struct range inputs,
                 struct range outputs, float *totals) {
    if (mat->layout == W4A16) {
        gemv_w4a16(mat, x, outputs, totals);
    } else if (mat->layout == NVFP4) {
        gemv_nvfp4(mat, x, outputs, totals);
    } else if (mat->layout == INT8) {
        gemv_int8(mat, x, outputs, totals);
    } else if (mat->layout == AWQ) {
        x.digits == 2 ? gemv_input_major(mat, x.x, inputs, outputs, totals, 1, 2)
                      : gemv_input_major(mat, x.x, inputs, outputs, totals, 1, 3);
    } else {
        x.digits == 2 ? gemv_input_major(mat, x.x, inputs, outputs, totals, 0, 2)
                      : gemv_input_major(mat, x.x, inputs, outputs, totals, 0, 3);
    }
}

#endif
