// The 4-bit matmul with VNNI's integer dot products, where a weight needs only a mask and a shift.
//
// digits.c prepares the activations. Integer sums are exact in any order, so all code paths agree.

#if defined(__AVX512VNNI__)

#include "pass.h"

#define UNROLL_24 _Pragma("GCC unroll 24")

enum { MAX_DIGITS = 3, PASS_DIGITS = 6, PASS_VECTORS = 4 };
enum { AWQ_DEPTH = 16, GPTQ_DEPTH = 32 };  // inputs per sweep; tuned from 8 to 128 on Zen 4

// Add a quad times four digits to `sum`. With the intrinsic, GCC 12 would copy every accumulator.
INLINE void dot(ivec *sum, uvec quad, uvec digits) {
    ivec result = *sum;
    __asm__("vpdpbusd %2, %1, %0" : "+v"(result) : "v"(quad), "v"(digits));
    *sum = result;
}

INLINE uvec broadcast(const char *x, i64 quad) { return (uvec){0} + word_at(x, quad); }

// A `struct block_scale` in every lane.
struct scale_vectors {
    vec unit, sum;
};

// Load the scale of the K block that `x` points to.
INLINE struct scale_vectors load_block_scale(const char *x, i64 k_block, int digits) {
    x += digits * k_block;
    return (struct scale_vectors){(vec)broadcast(x, 0), (vec)broadcast(x, 1)};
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

// Multiply one row by whole tiles of an output-major layout, one vector of outputs at a time.
static void gemv_output_major(struct packed mat, const char *row, struct range outputs,
                              float *totals, int digits) {
    const i64 k_block = mat.k_block, row_words = mat.width / 8;
    const i64 scale_bytes = mat.groups * itemsize(mat.scale_dtype);
    for (i64 n = outputs.first; n < outputs.stop; n += LANES) {
        const char *x = row, *ahead = mat.values + 4 * (n + LANES) * row_words;
        prefetch_bytes(mat.scales + (n + LANES) * scale_bytes, LANES * scale_bytes);
        uvec words[LANES];
        vec scales[LANES];
        i64 group = 0, group_left = mat.group_size - mat.skip, loaded = 0;
        for (i64 at = 0; at < row_words; at += LANES) {
            UNROLL for (int i = 0; i < LANES; i++, ahead += CACHE_LINE)
                __builtin_prefetch(ahead, 0, 2);
            transposed_words(words, &mat, n, at, row_words);
            for (i64 word = 0; word < min(LANES, row_words - at);
                 x += block_bytes(k_block, digits)) {
                if (group == loaded) load_scales(scales, &mat, group, n), loaded += LANES;
                ivec sums[2][MAX_DIGITS] = {0};
                for (i64 q = 0; q < k_block / 4; q += 2, word++) {
                    UNROLL for (int i = 0; i < 2 * MAX_DIGITS; i++) {
                        const int d = i / 2, odd = i % 2;
                        if (d == 2 && digits == 2) break;
                        dot(&sums[odd][d], nibbles_of(words[word], odd),
                            broadcast(x + d * k_block, q + odd));
                    }
                }
                UNROLL for (int d = 0; d < MAX_DIGITS; d++) sums[0][d] += sums[1][d];
                const struct group params = {load_zeros(&mat, group, n), scales[group % LANES]};
                const struct scale_vectors inputs = load_block_scale(x, k_block, digits);
                float *total = totals + n - outputs.first;
                digits == 2 ? add_block(total, sums[0], 1, inputs, params, 2)
                            : add_block(total, sums[0], 1, inputs, params, 3);
                if (!(group_left -= k_block)) group++, group_left = mat.group_size;
            }
        }
    }
}

enum { FIRST_ROWS = 2, UNPACKED = -1 };

INLINE uvec load_halves(const char *low, const char *high) {
    return (uvec)_mm512_inserti64x4(
        _mm512_castsi256_si512(_mm256_loadu_si256((const __m256i *)low)),
        _mm256_loadu_si256((const __m256i *)high), 1);
}

// Unpack quad q of a K block for half of a tile. `block` points to the first of its weights.
INLINE void unpack_step(uvec quads[PASS_VECTORS], const char *block, i64 stride, i64 q,
                        int layout) {
    if (layout == GPTQ) {
        const uvec shift = (uvec){0} + (uint32_t)q % 2 * 4;
        UNROLL for (int j = 0; j < PASS_VECTORS; j++) {
            quads[j] =
                nibbles_of(load_words(block + (q >> 1) * stride + j * sizeof(uvec)) >> shift, 0);
        }
        return;
    }
    // The low half of `pairs` interleaves the bytes of inputs 0 and 2, and the high half 4 and 6.
    const char *first = block + ((q >> 1) * 8 + (q & 1)) * stride;
    const uvec a = load_halves(first, first + 4 * stride);
    const uvec b = load_halves(first + 2 * stride, first + 6 * stride);
    const uvec pairs[2] = {ZIP(lo_epi8, a, b), ZIP(hi_epi8, a, b)};
    const uvec lanes = (uvec)lane_ids(), nibble = awq_nibble(lanes);
    UNROLL for (int j = 0; j < PASS_VECTORS; j++) {
        const uvec from = j / 2 * 8 + lanes / 8 * 4 + nibble / 2 + nibble % 2 * 2 * LANES;
        quads[j] = (uvec)_mm512_permutex2var_epi16((__m512i)nibbles_of(pairs[j % 2], 0),
                                                   (__m512i)(from * 0x10001 + (LANES << 16)),
                                                   (__m512i)nibbles_of(pairs[j % 2], 1));
    }
}

// Multiply a few rows by one K block of PASS_VECTORS vectors, and prefetch meanwhile. With the
// layout AWQ or GPTQ, also unpack `block` and leave its quads for later passes. The arguments from
// `rows` on are compile-time constants.
INLINE void multiply_rows(struct pass *pass, const char *block, i64 stride, int rows, int digits,
                          int layout) {
    const i64 k_block = pass->k_block, x_bytes = pass->x_bytes;
    const char *x = pass->x;
    uvec *unpacked = pass->weights;
    struct prefetcher next = pass->next;
    i64 lines = claim_lines(&next, pass->lines);
    for (; lines > k_block / 4; lines--) prefetch_line(&next);
    ivec sums[PASS_DIGITS * PASS_VECTORS];
    UNROLL_24 for (int i = 0; i < rows * digits * PASS_VECTORS; i++) sums[i] = (ivec){0};
    i64 q = 0;
    do {
        if (q < lines) prefetch_line(&next);
        uvec quads[PASS_VECTORS];
        if (layout != UNPACKED) unpack_step(quads, block, stride, q, layout);
        UNROLL for (int j = 0; j < PASS_VECTORS; j++) {
            if (layout == UNPACKED)
                quads[j] = unpacked[q * TILE_VECTORS + j];
            else
                unpacked[q * TILE_VECTORS + j] = quads[j];
        }
        UNROLL for (int i = 0; i < rows * digits; i++) {
            const uvec input = broadcast(x + i / digits * x_bytes + i % digits * k_block, q);
            UNROLL for (int j = 0; j < PASS_VECTORS; j++) {
                dot(sums + i * PASS_VECTORS + j, quads[j], input);
            }
        }
    } while (++q < k_block / 4);
    pass->next = next;
    float *totals = pass->totals;
    const i64 totals_width = pass->totals_width;
    const struct group *groups = pass->groups;
    UNROLL for (int i = 0; i < rows; i++, x += x_bytes, totals += totals_width) {
        const struct scale_vectors inputs = load_block_scale(x, k_block, digits);
        UNROLL for (int j = 0; j < PASS_VECTORS; j++) {
            add_block(totals + j * LANES, sums + i * digits * PASS_VECTORS + j, PASS_VECTORS,
                      inputs, groups[j], digits);
        }
    }
}

static __attribute__((noinline)) void multiply_pass(struct pass *pass, i64 rows, i64 digits) {
    if (digits == 3) {
        rows == 1 ? multiply_rows(pass, NULL, 0, 1, 3, UNPACKED)
                  : multiply_rows(pass, NULL, 0, 2, 3, UNPACKED);
    } else if (rows == 3) {
        multiply_rows(pass, NULL, 0, 3, 2, UNPACKED);
    } else {
        rows == 1 ? multiply_rows(pass, NULL, 0, 1, 2, UNPACKED)
                  : multiply_rows(pass, NULL, 0, 2, 2, UNPACKED);
    }
}

// Run the first pass over input k and output n of an input-major layout. It unpacks as it goes, on
// execution units that the dot products leave idle, and hides the latency of its loads.
static __attribute__((noinline)) void unpacking_pass(struct pass *pass, const struct packed *mat,
                                                     i64 k, i64 n, i64 digits) {
    const char *block = values_at(mat, k, n);
    const i64 height = mat->height;
    if (mat->layout == AWQ) {
        digits == 2 ? multiply_rows(pass, block, height / 2, FIRST_ROWS, 2, AWQ)
                    : multiply_rows(pass, block, height / 2, FIRST_ROWS, 3, AWQ);
    } else {
        digits == 2 ? multiply_rows(pass, block, 4 * height, FIRST_ROWS, 2, GPTQ)
                    : multiply_rows(pass, block, 4 * height, FIRST_ROWS, 3, GPTQ);
    }
}

// Multiply any number of rows by any layout. The rows share a tile that is unpacked once, into L1.
static void gemm(const struct packed *mat, struct activations x, struct range inputs,
                 struct range outputs, float *totals, i64 totals_width) {
    const i64 k_block = mat->k_block, pass_rows = PASS_DIGITS / x.digits;
    const i64 passes =
        ceil_div(outputs.stop - outputs.first, PASS_VECTORS * LANES) * ceil_div(x.rows, pass_rows);
    const i64 x_block = block_bytes(k_block, x.digits);
    uvec quads[TILE_QUADS];
    struct group groups[TILE_VECTORS];
    struct pass pass = {
        .totals_width = totals_width, .x_bytes = row_bytes(mat, x), .k_block = k_block};
    for (i64 k = inputs.first; k < inputs.stop; k += k_block, x.x += x_block) {
        const i64 group = (k + mat->skip) / mat->group_size;
        pass.next = prefetch_after(mat, k, k_block, outputs);
        pass.lines = ceil_div(pass.next.lines, passes);
        for (i64 n = outputs.first; n < outputs.stop; n += TILE_OUTPUTS) {
            const int fused = is_input_major(mat) && n + TILE_OUTPUTS <= outputs.stop;
            load_groups(groups, mat, group, n);
            if (!fused) unpack_tile(quads, mat, n, (struct range){k, k + k_block});
            prefetch_next_group(mat, group, n);
            for (i64 row = 0, rows; row < x.rows; row += rows) {
                const int unpacks = fused && !row;
                rows = unpacks ? FIRST_ROWS : min(x.rows - row, pass_rows);
                pass.x = x.x + row * pass.x_bytes;
                for (i64 i = rows; n == outputs.first && i < min(rows + pass_rows, x.rows - row);
                     i++) {
                    prefetch_bytes(pass.x + i * pass.x_bytes, x_block);
                }
                for (i64 j = 0; j < TILE_VECTORS && n + j * LANES < outputs.stop;
                     j += PASS_VECTORS) {
                    pass.totals = totals + row * totals_width + n - outputs.first + j * LANES;
                    pass.weights = quads + j, pass.groups = groups + j;
                    unpacks ? unpacking_pass(&pass, mat, k, n + j * LANES, x.digits)
                            : multiply_pass(&pass, rows, x.digits);
                }
            }
        }
    }
}

void multiply_digits(const struct packed *restrict mat, struct activations x, struct range inputs,
                     struct range outputs, float *sums, i64 sums_width) {
    x.x += inputs.first / mat->k_block * block_bytes(mat->k_block, x.digits);
    const i64 tiles = x.rows > 1 ? 0 : (outputs.stop - outputs.first) / TILE_OUTPUTS;
    const struct range whole = {outputs.first, outputs.first + tiles * TILE_OUTPUTS};
    if (tiles && mat->layout == W4A16) {
        gemv_output_major(*mat, x.x, whole, sums, x.digits);
    } else if (tiles && mat->layout == AWQ) {
        x.digits == 2 ? gemv_input_major(mat, x.x, inputs, whole, sums, 1, 2)
                      : gemv_input_major(mat, x.x, inputs, whole, sums, 1, 3);
    } else if (tiles) {
        x.digits == 2 ? gemv_input_major(mat, x.x, inputs, whole, sums, 0, 2)
                      : gemv_input_major(mat, x.x, inputs, whole, sums, 0, 3);
    }
    if (whole.stop < outputs.stop) {
        const struct range rest = {whole.stop, outputs.stop};
        gemm(mat, x, inputs, rest, sums + tiles * TILE_OUTPUTS, sums_width);
    }
}

#endif
