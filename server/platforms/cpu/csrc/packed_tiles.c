// The floating-point loops of the packed matmul.
//
// With one row of x (GEMV) the kernel is memory-bound, so it reads the weights in storage order and
// widens them in registers. Several rows (GEMM) share a tile that is widened once, into L1.

#include "pass.h"
#include "widen.h"

enum {
    PASS_ROWS = 6,
    PASS_VECTORS = REGISTERS == 32 ? 4 : 2,
    ITERATION_LINES = TILE_VECTORS * sizeof(vec) / CACHE_LINE,
    GEMV_DEPTH = 32,  // inputs per sweep: few, so that prefetch runs only a little ahead
};

// Code that a build cannot reach is left out: with VNNI, integers come here only in act-order.
enum { WIDENS_INTEGERS = !HAS_BF16_DOT };

// Broadcast four bytes of x: one float32, or a pair of bfloat16.
INLINE vec broadcast(const char *x, i64 step) { return splat_bits(x + 4 * step); }

// Add `count` quads to each of a tile's sums. Vector j reads its quads from `j * quad_stride`,
// `quad_step` apart, and its inputs from `j * input_stride`.
INLINE void multiply_quads(vec sums[TILE_VECTORS], const char *x, i64 input_stride,
                           const uvec *quads, i64 quad_stride, i64 quad_step,
                           const uvec zeros[TILE_VECTORS], i64 count, struct prefetcher *next,
                           int layout, int bf16_dot) {
    // An FP8 quad holds consecutive inputs, so it needs no partner, and its chains of sums are
    // short.
    const int fp8 = layout == FP8;
    const int taken = fp8 ? 1 : 2, steps = taken * (bf16_dot ? 2 : 4), size = bf16_dot ? 2 : 4;
    for (i64 q = 0; q < count; q += taken, quads += taken * quad_step, x += 4 * taken * size) {
        // Prefetch as many bytes as this iteration multiplies.
        UNROLL for (int i = 0; i < ITERATION_LINES; i++) prefetch_line(next);
        UNROLL for (int j = 0; j < TILE_VECTORS; j++) {
            uvec pair[2] = {quads[j * quad_stride]};
            if (!fp8) {
                pair[0] = subtract_zeros(pair[0], zeros[j]);
                pair[1] = subtract_zeros(quads[j * quad_stride + quad_step], zeros[j]);
            }
            UNROLL for (int step = 0; step < steps; step++) {
                const vec input = broadcast(x + j * input_stride * size, step);
                sums[j] =
                    accumulate(sums[j], input, operand(pair, step, layout, bf16_dot), bf16_dot);
            }
        }
    }
}

INLINE void add_scaled(float *total, vec sum, vec scale) {
    sum = fmadd(sum, scale, (vec)load_words((const char *)total));
    memcpy(total, &sum, sizeof sum);
}

// Multiply one row by an input-major layout. Between sweeps, a K block's sums are kept in memory.
static void gemv_input_major(const struct packed *mat, const char *x, struct range inputs,
                             struct range outputs, float *totals) {
    const i64 depth = min(mat->k_block, GEMV_DEPTH);
    const i64 tiles = ceil_div(outputs.stop - outputs.first, TILE_OUTPUTS);
    uvec quads[TILE_QUADS], zeros[MAX_STRIP / LANES];
    vec partial_sums[MAX_STRIP / LANES], scales[MAX_STRIP / LANES];
    for (i64 k = inputs.first; k < inputs.stop; k += depth) {
        const i64 group = (k + mat->skip) / mat->group_size, from = k % mat->k_block;
        struct prefetcher next = prefetch_after(mat, k, depth, outputs);
        for (i64 first = 0; first < tiles * TILE_VECTORS; first += TILE_VECTORS) {
            const i64 n = outputs.first + first * LANES;
            if (!from) {
                struct group groups[TILE_VECTORS];
                load_groups(groups, mat, group, n);
                prefetch_next_group(mat, group, n);
                NO_UNROLL for (i64 j = 0; j < TILE_VECTORS; j++) {
                    zeros[first + j] = zero_bytes(groups[j].zero),
                                  scales[first + j] = groups[j].scale;
                    partial_sums[first + j] = (vec){0};
                }
            }
            unpack_tile(quads, mat, n, (struct range){k, k + depth});
            vec sums[TILE_VECTORS];
            UNROLL for (int j = 0; j < TILE_VECTORS; j++) sums[j] = partial_sums[first + j];
            multiply_quads(sums, x + 4 * k, 0, quads, 1, TILE_VECTORS, zeros + first, depth / 4,
                           &next, W4A16, 0);
            UNROLL for (int j = 0; j < TILE_VECTORS; j++) partial_sums[first + j] = sums[j];
        }
        // Runs that are not aligned reach into more lines than the loop has prefetched.
        for (i64 i = tiles * depth / 8 * ITERATION_LINES; i < next.lines; i++) prefetch_line(&next);
        for (i64 j = 0; from + depth == mat->k_block && j < tiles * TILE_VECTORS; j++) {
            add_scaled(totals + j * LANES, partial_sums[j], scales[j]);
        }
    }
}

// Sum TILE_VECTORS consecutive K blocks of one vector of outputs, each on its own. Meanwhile,
// prefetch as many weights from `ahead` on.
static __attribute__((noinline)) void sum_blocks(vec out[TILE_VECTORS], const char *x,
                                                 const uvec *quads, const uvec zeros[TILE_VECTORS],
                                                 i64 k_block, const char *ahead, int layout,
                                                 int bf16_dot) {
    struct prefetcher next = {.run = ahead, .bytes = INT64_MAX};
    vec sums[TILE_VECTORS];
    UNROLL for (int j = 0; j < TILE_VECTORS; j++) sums[j] = (vec){0};
    const i64 count = k_block / 4;
    if (HAS_BF16_DOT && bf16_dot) {
        multiply_quads(sums, x, k_block, quads, count, 1, zeros, count, &next, FP8, 1);
    } else if (layout == FP8 || !WIDENS_INTEGERS) {
        multiply_quads(sums, x, k_block, quads, count, 1, zeros, count, &next, FP8, 0);
    } else if (HAS_INT4_TABLE && layout == INT8) {
        multiply_quads(sums, x, k_block, quads, count, 1, zeros, count, &next, INT8, 0);
    } else {
        multiply_quads(sums, x, k_block, quads, count, 1, zeros, count, &next, W4A16, 0);
    }
    UNROLL for (int j = 0; j < TILE_VECTORS; j++) out[j] = sums[j];
}

// Multiply one row by an output-major layout. Each vector of outputs is read from end to end, so
// consecutive K blocks provide the independent sums that hide the FMA's latency.
static void gemv_output_major(const struct packed *mat, struct activations x, struct range outputs,
                              float *totals) {
    const int half = !is_8_bit(mat->layout);
    const i64 k_block = mat->k_block, sweep = TILE_VECTORS * k_block, size = itemsize(x.dtype);
    const i64 full_width = mat->width / sweep * sweep, stride = mat->width >> half;
    const i64 scale_bytes = mat->block_height > 1 ? 0 : mat->groups * scale_size(mat);
    uvec quads[TILE_QUADS], zeros[TILE_VECTORS] = {0};
    char tail[4 * TILE_VECTORS * MAX_K_BLOCK] = {0};
    memcpy(tail, x.x + full_width * size, (mat->width - full_width) * size);
    if (!full_width) memset(quads, 0, sizeof quads);
    for (i64 n = outputs.first; n < outputs.stop; n += LANES) {
        const char *ahead = mat->values + (n + LANES) * stride;
        prefetch_bytes(mat->scales + (n + LANES) * scale_bytes, LANES * scale_bytes);
        vec group_scales[LANES], scales[TILE_VECTORS], sums[TILE_VECTORS];
        i64 group = 0, group_left = mat->group_size - mat->skip, loaded = 0;
        for (i64 k = 0; k < mat->width; k += sweep) {
            const i64 stop = min(k + sweep, mat->width);
            unpack_vector(quads, 1, mat, n, (struct range){k, stop});
            i64 blocks = 0;
            NO_UNROLL for (; k + blocks * k_block < stop; blocks++) {
                if (group == loaded) load_scales(group_scales, mat, group, n), loaded += LANES;
                scales[blocks] = group_scales[group % LANES];
                zeros[blocks] = zero_bytes(load_zeros(mat, group, n));
                if (!(group_left -= k_block)) group++, group_left = mat->group_size;
            }
            sum_blocks(sums, k < full_width ? x.x + k * size : tail, quads, zeros, k_block,
                       ahead + LANES * (k >> half), mat->layout, size == 2);
            NO_UNROLL for (i64 j = 0; j < blocks; j++)
                add_scaled(totals + n - outputs.first, sums[j], scales[j]);
        }
    }
}

// Multiply a few rows by one K block of widened weights, and prefetch meanwhile. `rows` and
// `bf16_dot` are compile-time constants.
INLINE void multiply_rows(struct pass *pass, int rows, int bf16_dot) {
    const i64 steps = bf16_dot ? pass->k_block / 2 : pass->k_block;
    const vec *operands = (const vec *)pass->weights;
    struct prefetcher next = pass->next;
    i64 lines = claim_lines(&next, pass->lines);
    for (; lines > steps; lines--) prefetch_line(&next);
    vec sums[PASS_ROWS][PASS_VECTORS];
    UNROLL for (int i = 0; i < rows; i++) {
        UNROLL for (int j = 0; j < PASS_VECTORS; j++) sums[i][j] = (vec){0};
    }
    i64 step = 0;
    do {
        if (step < lines) prefetch_line(&next);
        UNROLL for (int i = 0; i < rows; i++) {
            const vec input = broadcast(pass->x + i * pass->x_bytes, step);
            UNROLL for (int j = 0; j < PASS_VECTORS; j++) {
                sums[i][j] = accumulate(sums[i][j], input, operands[j], bf16_dot);
            }
        }
        operands += PASS_VECTORS;
    } while (++step < steps);
    pass->next = next;
    const struct pass at = *pass;
    UNROLL for (int i = 0; i < rows; i++) {
        UNROLL for (int j = 0; j < PASS_VECTORS; j++) {
            add_scaled(at.totals + i * at.totals_width + j * LANES, sums[i][j], at.groups[j].scale);
        }
    }
}

INLINE void dispatch_rows(struct pass *pass, i64 rows, int bf16_dot) {
    switch (rows) {
        case 1:
            return multiply_rows(pass, 1, bf16_dot);
        case 2:
            return multiply_rows(pass, 2, bf16_dot);
        case 3:
            return multiply_rows(pass, 3, bf16_dot);
        case 4:
            return multiply_rows(pass, 4, bf16_dot);
        case 5:
            return multiply_rows(pass, 5, bf16_dot);
        default:
            return multiply_rows(pass, PASS_ROWS, bf16_dot);
    }
}

static __attribute__((noinline)) void multiply_pass(struct pass *pass, i64 rows, int bf16_dot) {
    HAS_BF16_DOT &&bf16_dot ? dispatch_rows(pass, rows, 1) : dispatch_rows(pass, rows, 0);
}

INLINE void widen_quads(vec *operands, const uvec *quads, i64 count, uvec zeros, int layout,
                        int bf16_dot) {
    const int steps = bf16_dot ? 4 : 8;
    for (i64 q = 0; q < count; q += 2, quads += 2 * TILE_VECTORS) {
        const uvec pair[2] = {subtract_zeros(quads[0], zeros),
                              subtract_zeros(quads[TILE_VECTORS], zeros)};
        UNROLL for (int step = 0; step < steps; step++, operands += PASS_VECTORS) {
            *operands = operand(pair, step, layout, bf16_dot);
        }
    }
}

// Widen one K block of a pass, and leave its scales for later.
static void widen_block(vec *operands, const uvec *quads, const struct packed *mat,
                        const struct group *groups, int bf16_dot) {
    const i64 count = mat->k_block / 4;
    NO_UNROLL for (i64 j = 0; j < PASS_VECTORS; j++, quads++) {
        if (HAS_BF16_DOT && bf16_dot) {
            widen_quads(operands + j, quads, count, (uvec){0}, FP8, 1);
        } else if (mat->layout == FP8 || !WIDENS_INTEGERS) {
            widen_quads(operands + j, quads, count, (uvec){0}, FP8, 0);
        } else if (HAS_INT4_TABLE && mat->layout == INT8) {
            widen_quads(operands + j, quads, count, zero_bytes(groups[j].zero), INT8, 0);
        } else {
            widen_quads(operands + j, quads, count, zero_bytes(groups[j].zero), W4A16, 0);
        }
    }
}

// With act-order, any input may be in any group, so each weight is scaled as it is widened. The
// groups in `table` are TILE_VECTORS apart.
static void widen_act_order(vec *restrict operands, const uvec *quads, const struct packed *mat,
                            i64 input, const struct group *table, int bf16_dot) {
    for (i64 q = 0; q < mat->k_block / 4; q += 2, input += 8) {
        const struct group *groups[8];
        UNROLL for (int i = 0; i < 8; i++) {  // g_idx may not be loaded yet, so clamp it
            const uint32_t index = word_at((const char *)mat->g_idx, input + i);
            groups[i] = table + min(index, mat->groups - 1) * TILE_VECTORS;
        }
        NO_UNROLL for (i64 j = 0; j < PASS_VECTORS; j++) {
            const uvec pair[2] = {quads[q * TILE_VECTORS + j], quads[(q + 1) * TILE_VECTORS + j]};
            vec weights[8];
            UNROLL for (int i = 0; i < 8; i++) {
                weights[i] = (widen(pair, i, W4A16) - groups[i][j].zero) * groups[i][j].scale;
            }
#if defined(__AVX512BF16__)
            if (bf16_dot) {
                UNROLL for (int i = 0; i < 4; i++) {
                    operands[i * PASS_VECTORS + j] = to_pairs(weights[2 * i], weights[2 * i + 1]);
                }
                continue;
            }
#endif
            UNROLL for (int i = 0; i < 8; i++) operands[i * PASS_VECTORS + j] = weights[i];
        }
        operands += (bf16_dot ? 4 : 8) * PASS_VECTORS;
    }
}

// Multiply any number of rows by any layout. With act-order, `outputs` must be one tile.
static void gemm(const struct packed *mat, struct activations x, struct range inputs,
                 struct range outputs, float *totals, i64 totals_width) {
    const int bf16_dot = x.dtype == BFLOAT16;
    const i64 k_block = mat->k_block, size = itemsize(x.dtype);
    const i64 row_passes = ceil_div(x.rows, PASS_ROWS), pass_rows = ceil_div(x.rows, row_passes);
    const i64 passes = ceil_div(outputs.stop - outputs.first, PASS_VECTORS * LANES) * row_passes;
    uvec unpacked[TILE_QUADS] = {0}, *quads = unpacked;
    vec operands[MAX_K_BLOCK * PASS_VECTORS];
    struct group groups[TILE_VECTORS], table[mat->g_idx ? mat->groups : 1][TILE_VECTORS];
    if (mat->g_idx) {
        for (i64 i = 0; i < mat->groups; i++) load_groups(table[i], mat, i, outputs.first);
        for (i64 j = 0; j < TILE_VECTORS; j++) groups[j].scale = splat(1);
    }
    struct pass pass = {.totals_width = totals_width,
                        .x_bytes = row_bytes(mat, x),
                        .k_block = k_block,
                        .weights = (uvec *)operands};
    for (i64 k = inputs.first; k < inputs.stop; k += k_block) {
        const i64 group = (k + mat->skip) / mat->group_size;
        pass.next = prefetch_after(mat, k, k_block, outputs);
        pass.lines = ceil_div(pass.next.lines, passes);
        for (i64 n = outputs.first; n < outputs.stop; n += PASS_VECTORS * LANES) {
            const i64 j = (n - outputs.first) / LANES % TILE_VECTORS;
            if (!j) quads = unpack_block(unpacked, mat, n, k);
            if (mat->g_idx) {
                widen_act_order(operands, quads + j, mat, k, table[0] + j, bf16_dot);
            } else {
                if (!j) load_groups(groups, mat, group, n), prefetch_next_group(mat, group, n);
                widen_block(operands, quads + j, mat, groups + j, bf16_dot);
            }
            pass.groups = groups + j;
            for (i64 row = 0; row < x.rows; row += pass_rows) {
                pass.x = x.x + row * pass.x_bytes + k * size;
                pass.totals = totals + row * totals_width + n - outputs.first;
                prefetch_rows(&pass, pass_rows, min(2 * pass_rows, x.rows - row), k_block * size);
                multiply_pass(&pass, min(x.rows - row, pass_rows), bf16_dot);
            }
        }
    }
}

void multiply_floats(const struct packed *restrict mat, struct activations x, struct range inputs,
                     struct range outputs, float *sums, i64 sums_width) {
    if (x.rows > 1 || mat->g_idx) {
        gemm(mat, x, inputs, outputs, sums, sums_width);
    } else if (WIDENS_INTEGERS && is_input_major(mat)) {
        gemv_input_major(mat, x.x, inputs, outputs, sums);
    } else {
        gemv_output_major(mat, x, outputs, sums);
    }
}
