// The 4-bit matmul with VNNI's integer dot products, where a weight needs only a mask and a shift.
//
// digits.c prepares the activations. Integer sums are exact in any order, so all code paths agree.

#include "prefetch.h"
#include "unpack.h"

#if defined(__AVX512VNNI__)

enum { MAX_DIGITS = 3, PASS_DIGITS = 6, PASS_VECTORS = 4 };
enum { AWQ_DEPTH = 16, GPTQ_DEPTH = 32 };  // inputs per sweep; tuned from 8 to 128 on Zen 4

// Add a quad times four digits to `sum`. With the intrinsic, GCC 12 would copy every accumulator.
INLINE void dot(ivec *sum, uvec quad, uvec digits) {
    ivec result = *sum;
    __asm__("vpdpbusd %2, %1, %0" : "+v"(result) : "v"(quad), "v"(digits));
    *sum = result;
}

INLINE uvec broadcast(const char *x, i64 quad) { return (uvec){0} + word_at(x, quad); }

INLINE uvec nibbles_of(uvec words, int odd) { return words >> 4 * odd & NIBBLES; }

INLINE void split_nibbles(uvec *quads, uvec words) {
    quads[0] = nibbles_of(words, 0), quads[1] = nibbles_of(words, 1);
}

struct group {
    vec zero, scale;
};

INLINE vec zero_points(const struct packed *mat, i64 group, i64 output) {
    return __builtin_convertvector((ivec)load_zeros(mat, group, output), vec);
}

// Scale one K block's integer sums, and add them to a vector of outputs. `x` points to the block.
INLINE void add_block(float *total, const ivec *sums, const char *x, i64 k_block,
                      struct group group, int digits) {
    struct block_scale inputs;
    memcpy(&inputs, x + digits * k_block, sizeof inputs);
    vec sum = __builtin_convertvector(sums[digits - 1], vec);
    UNROLL for (int d = digits - 2; d >= 0; d--) {
        sum = fmadd(sum, splat(256), __builtin_convertvector(sums[d], vec));
    }
    sum = fmadd(group.zero, splat(-inputs.sum), sum);
    sum = fmadd(sum, group.scale * inputs.unit, load(total, 0, LANES, FLOAT32));
    store(total, 0, LANES, FLOAT32, sum);
}

// Load the AWQ rows of the even or the odd inputs of eight, in a quad's order: 0, 2, 1, 3.
INLINE void awq_rows(uvec rows[4], const char *source, i64 height, i64 count, int odd) {
    UNROLL for (int i = 0; i < 4; i++) {
        rows[i] = load_words(source + (odd + i / 2 * 2 + i % 2 * 4) * (height / 2), count / 8);
    }
}

// Add the even or the odd inputs of eight to a tile's sums. For AWQ, four sums take the low nibbles
// and four take whole bytes, which need no shift or mask.
INLINE void add_quad(ivec sums[TILE_VECTORS][MAX_DIGITS], const char *source, i64 height,
                     const char *x, i64 k_block, int odd, int awq, int digits) {
    uvec rows[4], bytes[4];
    if (awq) awq_rows(rows, source, height, TILE_OUTPUTS, odd), awq_bytes(bytes, rows);
    UNROLL for (int j = 0; j < TILE_VECTORS; j++) {
        const uvec quad = awq ? (j < 4 ? nibbles_of(bytes[j], 0) : bytes[j - 4])
                              : nibbles_of(load_words(source + j * sizeof(uvec), LANES), odd);
        UNROLL for (int d = 0; d < digits; d++)
            dot(&sums[j][d], quad, broadcast(x + d * k_block, odd));
    }
}

// Recover the high nibbles' sums from the whole bytes' sums, and put all sums in output order.
INLINE void reorder_awq(ivec sums[TILE_VECTORS][MAX_DIGITS], int digit) {
    const ivec is_high = awq_nibble((uvec)lane_ids()) % 2 == 1;
    uvec separated[TILE_VECTORS];
    UNROLL for (int j = 0; j < 4; j++) {
        separated[j] = (uvec)sums[j][digit];
        separated[j + 4] = (uvec)((sums[j + 4][digit] - sums[j][digit]) >> 4);
    }
    UNROLL for (int j = 0; j < TILE_VECTORS; j++) {
        sums[j][digit] =
            (ivec)blend_bits(is_high, awq_lanes(separated + 4, j), awq_lanes(separated, j));
    }
}

// Return the address of input k and output n in an input-major layout.
INLINE const char *values_at(const struct packed *mat, i64 k, i64 n) {
    return mat->values + k * mat->height / 2 + (mat->layout == AWQ ? n / 2 : 4 * n);
}

// Scale one K block's integer sums, and add them to a tile of outputs.
INLINE void add_tile(float *totals, ivec sums[TILE_VECTORS][MAX_DIGITS], const struct packed *mat,
                     i64 group, i64 n, const char *x, int digits) {
    UNROLL for (int d = 0; d < (mat->layout == AWQ) * digits; d++) reorder_awq(sums, d);
    UNROLL for (int j = 0; j < TILE_VECTORS; j++, n += LANES) {
        const vec scale = load(mat->scales, group * mat->height + n, LANES, mat->scale_dtype);
        add_block(totals + j * LANES, sums[j], x, mat->k_block,
                  (struct group){zero_points(mat, group, n), scale}, digits);
    }
}

INLINE void prefetch_group(const struct packed *mat, i64 group, i64 n) {
    const i64 at = group * mat->height + n, size = itemsize(mat->scale_dtype);
    for (i64 i = 0; i < TILE_OUTPUTS * size; i += CACHE_LINE) {
        __builtin_prefetch(mat->scales + at * size + i, 0, 2);
    }
    __builtin_prefetch(mat->zeros + at / 2, 0, 2);
}

// Multiply one row by whole tiles of an input-major layout. A tile's rows for a whole K block would
// map to few cache sets, so this sweeps the strip a few inputs at a time, nearly in memory order.
INLINE void gemv_input_major(struct packed mat, const char *x, struct range inputs,
                             struct range outputs, float *totals, int awq, int digits) {
    const i64 k_block = mat.k_block, depth = min(k_block, awq ? AWQ_DEPTH : GPTQ_DEPTH);
    const i64 inputs_in_row = awq ? 1 : 8, stride = inputs_in_row * mat.height / 2;
    const i64 run = inputs_in_row * (outputs.stop - outputs.first) / 2;
    ivec partial_sums[MAX_STRIP / LANES * MAX_DIGITS];
    mat.layout = awq ? AWQ : GPTQ;
    for (i64 k = inputs.first; k < inputs.stop; k += depth) {
        const i64 group = (k + mat.skip) / mat.group_size, from = k % k_block, to = from + depth;
        const char *next = values_at(&mat, k + depth, outputs.first);
        ivec *saved = partial_sums;
        for (i64 n = outputs.first, fetched = 0; n < outputs.stop; n += TILE_OUTPUTS) {
            ivec sums[TILE_VECTORS][MAX_DIGITS] = {0};
            if (from) {
                UNROLL for (int i = 0; i < TILE_VECTORS * digits; i++) {
                    sums[i / digits][i % digits] = saved[i];
                }
            } else {
                prefetch_group(&mat, group + 1, n);
            }
            const char *source = values_at(&mat, k, n);
            for (i64 i = from; i < to; i += 8, source += 4 * mat.height) {
                UNROLL for (int line = 0; line < 8; line++) {
                    __builtin_prefetch(next + fetched + line * CACHE_LINE, 0, 2);
                }
                if ((fetched += 8 * CACHE_LINE) >= run) fetched = 0, next += stride;
                UNROLL for (int odd = 0; odd < 2; odd++) {
                    add_quad(sums, source, mat.height, x + i, k_block, odd, awq, digits);
                }
            }
            if (to == k_block) {
                add_tile(totals + n - outputs.first, sums, &mat, group, n, x, digits);
            } else {
                UNROLL for (int i = 0; i < TILE_VECTORS * digits; i++) {
                    saved[i] = sums[i / digits][i % digits];
                }
            }
            saved += TILE_VECTORS * digits;
        }
        if (to == k_block) x += block_bytes(k_block, digits);
    }
}

// Multiply one row by whole tiles of an output-major layout, one vector of outputs at a time.
INLINE void gemv_output_major(struct packed mat, const char *row, struct range outputs,
                              float *totals, int digits) {
    const i64 k_block = mat.k_block, row_words = mat.width / 8, size = itemsize(mat.scale_dtype);
    mat.layout = W4A16;
    for (i64 n = outputs.first; n < outputs.stop; n += LANES) {
        const char *x = row, *ahead = mat.values + 4 * (n + LANES) * row_words;
        for (i64 i = 0; i < LANES * mat.groups * size; i += CACHE_LINE) {
            __builtin_prefetch(mat.scales + (n + LANES) * mat.groups * size + i, 0, 2);
        }
        uvec words[LANES], scales[LANES];
        i64 group = 0, group_left = mat.group_size - mat.skip, loaded = 0;
        for (i64 at = 0; at < row_words; at += LANES) {
            UNROLL for (int i = 0; i < LANES; i++, ahead += CACHE_LINE)
                __builtin_prefetch(ahead, 0, 2);
            transposed_words(words, &mat, n, at, row_words);
            for (i64 word = 0; word < min(LANES, row_words - at);
                 x += block_bytes(k_block, digits)) {
                if (group == loaded) {
                    UNROLL for (int i = 0; i < LANES; i++) {
                        scales[i] = (uvec)load(mat.scales, (n + i) * mat.groups + group,
                                               mat.groups - group, mat.scale_dtype);
                    }
                    transpose(scales), loaded += LANES;
                }
                ivec sums[2][MAX_DIGITS] = {0};
                for (i64 q = 0; q < k_block / 4; q += 2, word++) {
                    UNROLL for (int odd = 0; odd < 2; odd++) {
                        UNROLL for (int d = 0; d < digits; d++) {
                            dot(&sums[odd][d], nibbles_of(words[word], odd),
                                broadcast(x + d * k_block, q + odd));
                        }
                    }
                }
                UNROLL for (int d = 0; d < digits; d++) sums[0][d] += sums[1][d];
                const struct group params = {zero_points(&mat, group, n),
                                             (vec)scales[group % LANES]};
                add_block(totals + n - outputs.first, sums[0], x, k_block, params, digits);
                if (!(group_left -= k_block)) group++, group_left = mat.group_size;
            }
        }
    }
}

// Unpack one K block of a tile. The quads of consecutive vectors are BLOCK_QUADS apart.
static __attribute__((noinline)) void unpack_block(uvec *restrict quads, const struct packed *mat,
                                                   i64 n, i64 k) {
    const i64 count = mat->height - n, height = mat->height;
    if (is_input_major(mat)) {
        const char *source = values_at(mat, k, n);
        for (i64 q = 0; q < mat->k_block / 4; q += 2, source += 4 * height) {
            uvec rows[4];
            for (int odd = 0; odd < 2 && mat->layout == AWQ; odd++) {
                awq_rows(rows, source, height, count, odd), awq_quads(quads + q + odd, rows);
            }
            for (i64 j = 0; j < TILE_VECTORS && mat->layout == GPTQ; j++) {
                split_nibbles(quads + j * BLOCK_QUADS + q,
                              load_words(source + j * sizeof(uvec), count - j * LANES));
            }
        }
        return;
    }
    for (i64 j = 0; j < TILE_VECTORS && j * LANES < count; j++, quads += BLOCK_QUADS) {
        uvec words[LANES];
        transposed_words(words, mat, n + j * LANES, k / 8, mat->width / 8);
        UNROLL for (int i = 0; i < LANES; i++) split_nibbles(quads + 2 * i, words[i]);
    }
}

// Multiply one K block by PASS_VECTORS vectors. `rows` and `digits` are compile-time constants.
INLINE void multiply_pass(float *totals, i64 totals_width, const char *x, i64 x_bytes, i64 k_block,
                          const uvec *quads, const struct group *groups, int rows, int digits) {
    ivec sums[PASS_VECTORS][PASS_DIGITS] = {0};
    for (i64 q = 0; q < k_block / 4; q++) {
        UNROLL for (int i = 0; i < rows * digits; i++) {
            const uvec input = broadcast(x + i / digits * x_bytes + i % digits * k_block, q);
            UNROLL for (int j = 0; j < PASS_VECTORS; j++) {
                dot(&sums[j][i], quads[j * BLOCK_QUADS + q], input);
            }
        }
    }
    UNROLL for (int i = 0; i < rows; i++, x += x_bytes, totals += totals_width) {
        UNROLL for (int j = 0; j < PASS_VECTORS; j++) {
            add_block(totals + j * LANES, sums[j] + i * digits, x, k_block, groups[j], digits);
        }
    }
}

// Multiply any number of rows by any layout. The rows share a tile that is unpacked once, into L1.
INLINE void gemm(const struct packed *mat, struct activations x, struct range inputs,
                 struct range outputs, float *totals, i64 totals_width, int digits) {
    const i64 k_block = mat->k_block, x_bytes = row_bytes(mat, x), pass_rows = PASS_DIGITS / digits;
    const i64 passes = ceil_div(outputs.stop - outputs.first, PASS_VECTORS * LANES);
    uvec quads[TILE_VECTORS * BLOCK_QUADS] = {0};
    struct group groups[PASS_VECTORS];
    for (i64 k = inputs.first; k < inputs.stop; k += k_block, x.x += block_bytes(k_block, digits)) {
        const i64 group = (k + mat->skip) / mat->group_size;
        struct prefetcher next = prefetcher_for(
            mat, (struct range){k + k_block, min(k + 2 * k_block, mat->width)}, outputs);
        const i64 step_lines = ceil_div(count_lines(next), passes * ceil_div(x.rows, pass_rows));
        for (i64 n = outputs.first; n < outputs.stop; n += PASS_VECTORS * LANES) {
            const i64 first = (n - outputs.first) / LANES % TILE_VECTORS;
            if (!first) unpack_block(quads, mat, n, k);
            for (i64 j = 0, output = n; j < PASS_VECTORS; j++, output += LANES) {
                groups[j] = (struct group){zero_points(mat, group, output),
                                           load_scales(mat, group, output)};
            }
            for (i64 row = 0; row < x.rows; row += pass_rows) {
                prefetch_lines(&next, step_lines);
                for (i64 i = row + pass_rows; i < min(row + 2 * pass_rows, x.rows); i++) {
                    for (i64 at = 0; at < block_bytes(k_block, digits); at += CACHE_LINE) {
                        __builtin_prefetch(x.x + i * x_bytes + at);
                    }
                }
                UNROLL for (int count = 1; count <= PASS_DIGITS / digits; count++) {
                    if (count != min(x.rows - row, pass_rows)) continue;
                    multiply_pass(totals + row * totals_width + n - outputs.first, totals_width,
                                  x.x + row * x_bytes, x_bytes, k_block,
                                  quads + first * BLOCK_QUADS, groups, count, digits);
                }
            }
        }
    }
}

INLINE void dispatch_layout(const struct packed *mat, struct activations x, struct range inputs,
                            struct range outputs, float *sums, i64 sums_width, int digits) {
    const i64 full_width =
        x.rows > 1 ? 0 : (outputs.stop - outputs.first) / TILE_OUTPUTS * TILE_OUTPUTS;
    const struct range gemv_outputs = {outputs.first, outputs.first + full_width};
    if (full_width && mat->layout == W4A16)
        gemv_output_major(*mat, x.x, gemv_outputs, sums, digits);
    if (full_width && mat->layout == AWQ)
        gemv_input_major(*mat, x.x, inputs, gemv_outputs, sums, 1, digits);
    if (full_width && mat->layout == GPTQ)
        gemv_input_major(*mat, x.x, inputs, gemv_outputs, sums, 0, digits);
    if (gemv_outputs.stop < outputs.stop) {
        const struct range rest = {gemv_outputs.stop, outputs.stop};
        gemm(mat, x, inputs, rest, sums + full_width, sums_width, digits);
    }
}

void multiply_digits(const struct packed *restrict mat, struct activations x, struct range inputs,
                     struct range outputs, float *sums, i64 sums_width) {
    x.x += inputs.first / mat->k_block * block_bytes(mat->k_block, x.digits);
    x.digits == 2 ? dispatch_layout(mat, x, inputs, outputs, sums, sums_width, 2)
                  : dispatch_layout(mat, x, inputs, outputs, sums, sums_width, 3);
}

#endif
