// The floating-point loops of the packed matmul.
//
// With one row of x (GEMV) the kernel is memory-bound, so it reads the weights in storage order and
// widens them in registers. Several rows (GEMM) share a tile that is widened once, into L1.

#include "prefetch.h"
#include "unpack.h"

enum {
    PASS_ROWS = 6,
    PASS_VECTORS = REGISTERS == 32 ? 4 : 2,
    GEMV_DEPTH = 32,  // inputs per sweep: few, so that prefetch runs only a little ahead
    MAX_SUMS = 44 * PASS_ROWS * 128,  // a default prefill chunk times one tile
    TILE_QUADS = TILE_VECTORS * BLOCK_QUADS,
};

// Unpack one tile of any layout. Its code is large, so it is not inlined.
static __attribute__((noinline)) void unpack_tile(uvec *restrict quads, const struct packed *mat,
                                                  i64 output, struct range inputs) {
    const i64 remaining = mat->height - output;
    if (is_input_major(mat)) {
        remaining >= TILE_OUTPUTS ? input_major_quads(quads, mat, output, TILE_OUTPUTS, inputs)
                                  : input_major_quads(quads, mat, output, remaining, inputs);
        return;
    }
    for (i64 j = 0; j < TILE_VECTORS && j * LANES < remaining; j++, quads += BLOCK_QUADS) {
        mat->layout == FP8 ? output_major_quads(quads, mat, output + j * LANES, inputs, 1)
                           : output_major_quads(quads, mat, output + j * LANES, inputs, 0);
    }
}

// Broadcast four bytes of x: one float32, or a pair of bfloat16.
INLINE vec broadcast(const char *x, i64 step) { return (vec)((uvec){0} + word_at(x, step)); }

// Add `count` quads to each of a tile's sums. Vector j reads its quads from `j * quad_stride`, and
// its inputs from `j * input_stride`.
INLINE void multiply_quads(vec sums[TILE_VECTORS], const char *x, i64 input_stride,
                           const uvec *quads, i64 quad_stride, const uvec biases[TILE_VECTORS],
                           i64 count, int fp8, int bf16_dot) {
    const int steps = bf16_dot ? 2 : 4;
    for (i64 q = 0; q < count; q++) {
        UNROLL for (int j = 0; j < TILE_VECTORS; j++) {
            const uvec quad = quads[j * quad_stride + q] + (fp8 ? (uvec){0} : biases[j]);
            UNROLL for (int step = 0; step < steps; step++) {
                const vec input = broadcast(x, (j * input_stride / 4 + q) * steps + step);
                sums[j] = accumulate(sums[j], input, operand(quad, step, fp8, bf16_dot), bf16_dot);
            }
        }
    }
}

INLINE void add_scaled(float *total, vec sum, vec scale) {
    store(total, 0, LANES, FLOAT32, fmadd(sum, scale, load(total, 0, LANES, FLOAT32)));
}

// Multiply one row by an input-major layout. Between sweeps, a K block's sums are kept in memory.
INLINE void gemv_input_major(const struct packed *mat, const char *x, struct range inputs,
                             struct range outputs, float *totals) {
    const i64 depth = min(mat->k_block, GEMV_DEPTH), size = itemsize(mat->scale_dtype);
    const i64 tiles = ceil_div(outputs.stop - outputs.first, TILE_OUTPUTS);
    uvec quads[TILE_QUADS], block_biases[MAX_STRIP / LANES];
    vec partial_sums[MAX_STRIP / LANES], sums[TILE_VECTORS];
    struct prefetcher next =
        prefetcher_for(mat, (struct range){inputs.first, inputs.first + depth}, outputs);
    const i64 step_lines = ceil_div(count_lines(next), tiles);
    prefetch_lines(&next, count_lines(next));
    for (i64 k = inputs.first; k < inputs.stop; k += depth) {
        const i64 group = (k + mat->skip) / mat->group_size;
        const int starts_block = k % mat->k_block == 0,
                  ends_block = (k + depth) % mat->k_block == 0;
        next = prefetcher_for(mat, (struct range){k + depth, min(k + 2 * depth, inputs.stop)},
                              outputs);
        for (i64 tile = 0; tile < tiles; tile++) {
            const i64 n = outputs.first + tile * TILE_OUTPUTS, at = group * mat->height + n;
            prefetch_lines(&next, step_lines);
            for (i64 i = 0; starts_block && i < TILE_OUTPUTS * size; i += CACHE_LINE) {
                __builtin_prefetch(mat->scales + at * size + i, 0, 2);
            }
            if (ends_block) __builtin_prefetch(mat->zeros + (at + mat->height) / 2, 0, 2);
            const struct range part = {k, k + depth};
            n + TILE_OUTPUTS <= mat->height ? input_major_quads(quads, mat, n, TILE_OUTPUTS, part)
                                            : unpack_tile(quads, mat, n, part);
            vec *partial = partial_sums + tile * TILE_VECTORS;
            uvec *biases = block_biases + tile * TILE_VECTORS;
            for (i64 j = 0; starts_block && j < TILE_VECTORS; j++) {
                biases[j] = load_bias(mat, group, n + j * LANES), partial[j] = (vec){0};
            }
            UNROLL for (int j = 0; j < TILE_VECTORS; j++) sums[j] = partial[j];
            multiply_quads(sums, x + 4 * k, 0, quads, BLOCK_QUADS, biases, depth / 4, 0, 0);
            UNROLL for (int j = 0; j < TILE_VECTORS; j++) partial[j] = sums[j];
            for (i64 j = 0; ends_block && j < TILE_VECTORS; j++) {
                const i64 output = n + j * LANES;
                add_scaled(totals + output - outputs.first, partial[j],
                           load_scales(mat, group, output));
            }
        }
    }
}

// Multiply one row by an output-major layout. Each vector of outputs is read from end to end, so
// consecutive K blocks provide the independent sums that hide the FMA's latency.
INLINE void gemv_output_major(const struct packed *mat, const char *x, struct range outputs,
                              float *totals, i64 k_block, int fp8, int bf16_dot) {
    const i64 sweep = TILE_VECTORS * k_block, size = bf16_dot ? 2 : 4;
    const i64 full_width = mat->width / sweep * sweep, stride = fp8 ? mat->width : mat->width / 2;
    const i64 scale_bytes = mat->block_height > 1 ? 0 : mat->groups * itemsize(mat->scale_dtype);
    uvec quads[TILE_QUADS], biases[TILE_VECTORS];
    char tail[4 * TILE_VECTORS * MAX_K_BLOCK] = {0};
    memcpy(tail, x + full_width * size, (mat->width - full_width) * size);
    if (!full_width) memset(quads, 0, sizeof quads);
    for (i64 n = outputs.first; n < outputs.stop; n += LANES) {
        const char *ahead = mat->values + (n + LANES) * stride;
        i64 scale_group = -1;
        vec scale = {0};
        for (i64 i = 0; i < LANES * scale_bytes; i += CACHE_LINE) {
            __builtin_prefetch(mat->scales + (n + LANES) * scale_bytes + i, 0, 2);
        }
        for (i64 k = 0; k < mat->width; k += sweep) {
            const i64 stop = min(k + sweep, mat->width);
            for (i64 at = k; at < stop; at += MAX_K_BLOCK) {
                for (i64 i = 0; i < LANES * MAX_K_BLOCK / (fp8 ? 1 : 2);
                     i += CACHE_LINE, ahead += CACHE_LINE) {
                    __builtin_prefetch(ahead, 0, 2);
                }
                const struct range part = {at, min(at + MAX_K_BLOCK, stop)};
                output_major_quads(quads + (at - k) / 4, mat, n, part, fp8);
            }
            vec scales[TILE_VECTORS], sums[TILE_VECTORS] = {0};
            for (i64 j = 0; j < TILE_VECTORS; j++) {
                const uint32_t input = min(k + j * k_block, stop - 1) + mat->skip;
                const i64 group = input / (uint32_t)mat->group_size;
                biases[j] = load_bias(mat, group, n);
                scales[j] = group == scale_group ? scale : load_scales(mat, group, n);
                scale_group = group, scale = scales[j];
            }
            multiply_quads(sums, k < full_width ? x + k * size : tail, k_block, quads, k_block / 4,
                           biases, k_block / 4, fp8, bf16_dot);
            UNROLL for (int j = 0; j < TILE_VECTORS; j++) {
                if (k + j * k_block < stop)
                    add_scaled(totals + n - outputs.first, sums[j], scales[j]);
            }
        }
    }
}

// Multiply by one K block of widened weights. `rows` and `bf16_dot` are compile-time constants.
INLINE void multiply_pass(float *totals, i64 totals_width, const char *x, i64 x_bytes,
                          const vec *operands, i64 steps, const vec *scales, int rows,
                          int bf16_dot) {
    vec sums[PASS_ROWS][PASS_VECTORS] = {0};
    for (i64 step = 0; step < steps; step++, operands += PASS_VECTORS) {
        UNROLL for (int i = 0; i < rows; i++) {
            const vec input = broadcast(x + i * x_bytes, step);
            UNROLL for (int j = 0; j < PASS_VECTORS; j++) {
                sums[i][j] = accumulate(sums[i][j], input, operands[j], bf16_dot);
            }
        }
    }
    UNROLL for (int i = 0; i < rows; i++) {
        UNROLL for (int j = 0; j < PASS_VECTORS; j++) {
            add_scaled(totals + i * totals_width + j * LANES, sums[i][j], scales[j]);
        }
    }
}

INLINE void multiply_passes(float *totals, i64 totals_width, const char *x, i64 x_bytes, i64 rows,
                            const vec *operands, i64 steps, const vec *scales, int bf16_dot) {
    const i64 pass_rows = ceil_div(rows, ceil_div(rows, PASS_ROWS));
    for (i64 row = 0; row < rows; row += pass_rows) {
        for (i64 next = row + pass_rows; next < min(row + 2 * pass_rows, rows); next++) {
            for (i64 i = 0; i < 4 * steps; i += CACHE_LINE)
                __builtin_prefetch(x + next * x_bytes + i);
        }
        UNROLL for (int count = 1; count <= PASS_ROWS; count++) {
            if (count == min(rows - row, pass_rows)) {
                multiply_pass(totals + row * totals_width, totals_width, x + row * x_bytes, x_bytes,
                              operands, steps, scales, count, bf16_dot);
            }
        }
    }
}

INLINE void widen_quads(vec *operands, const uvec *quads, i64 count, uvec bias, int fp8,
                        int bf16_dot) {
    const int steps = bf16_dot ? 2 : 4;
    for (i64 q = 0; q < count; q++) {
        const uvec quad = quads[q] + bias;
        UNROLL for (int step = 0; step < steps; step++, operands += PASS_VECTORS) {
            *operands = operand(quad, step, fp8, bf16_dot);
        }
    }
}

struct group {
    vec zero, scale;
};

// With act-order, any input may be in any group, so each weight is scaled as it is widened.
INLINE void widen_act_order(vec *operands, const uvec *quads, const struct packed *mat, i64 input,
                            const struct group *table, int bf16_dot) {
    const int steps = bf16_dot ? 2 : 4;
    for (i64 q = 0; q < mat->k_block / 4; q++, input += 4) {
        const struct group *groups[4];
        UNROLL for (int i = 0; i < 4; i++) {  // g_idx may not be loaded yet, so clamp it
            const uint32_t index = word_at((const char *)mat->g_idx, input + i);
            groups[i] = table + min(index, mat->groups - 1) * PASS_VECTORS;
        }
        UNROLL for (int j = 0; j < PASS_VECTORS; j++) {
            const uvec quad = quads[j * BLOCK_QUADS + q] + 0x10101010;
            vec weights[4], *out = operands + q * steps * PASS_VECTORS + j;
            UNROLL for (int i = 0; i < 4; i++) {
                weights[i] = (widen(quad, i, 0) - groups[i][j].zero) * groups[i][j].scale;
            }
#if defined(__AVX512BF16__)
            if (bf16_dot) {
                weights[0] = to_pairs(weights[0], weights[1]);
                weights[1] = to_pairs(weights[2], weights[3]);
            }
#endif
            UNROLL for (int i = 0; i < steps; i++) out[i * PASS_VECTORS] = weights[i];
        }
    }
}

// Multiply any number of rows by any layout. With act-order, `outputs` must be one tile.
INLINE void gemm(const struct packed *mat, struct activations x, struct range inputs,
                 struct range outputs, float *totals, i64 totals_width, int bf16_dot) {
    const i64 k_block = mat->k_block, size = bf16_dot ? 2 : 4,
              table_groups = mat->g_idx ? mat->groups : 0;
    const i64 tiles = ceil_div(outputs.stop - outputs.first, TILE_OUTPUTS);
    uvec quads[TILE_QUADS] = {0};
    vec operands[MAX_K_BLOCK * PASS_VECTORS], scales[PASS_VECTORS];
    struct group table[table_groups * TILE_VECTORS + 1];  // [pass, group, vector]
    for (i64 j = 0; j < TILE_VECTORS; j++) {
        for (i64 group = 0, n = outputs.first + j * LANES; group < table_groups; group++) {
            const vec zero = __builtin_convertvector((ivec)load_zeros(mat, group, n), vec);
            table[(j / PASS_VECTORS * table_groups + group) * PASS_VECTORS + j % PASS_VECTORS] =
                (struct group){zero, load_scales(mat, group, n)};
        }
    }
    for (i64 k = inputs.first; k < inputs.stop; k += k_block) {
        const i64 group = (k + mat->skip) / mat->group_size;
        struct prefetcher next = prefetcher_for(
            mat, (struct range){k + k_block, min(k + 2 * k_block, mat->width)}, outputs);
        const i64 step_lines = ceil_div(count_lines(next), tiles * TILE_VECTORS / PASS_VECTORS);
        for (i64 n = outputs.first; n < outputs.stop; n += PASS_VECTORS * LANES) {
            const i64 first = (n - outputs.first) / LANES % TILE_VECTORS;
            const uvec *pass_quads = quads + first * BLOCK_QUADS;
            if (!first) unpack_tile(quads, mat, n, (struct range){k, k + k_block});
            prefetch_lines(&next, step_lines);
            if (table_groups)
                widen_act_order(operands, pass_quads, mat, k, table + first * table_groups,
                                bf16_dot);
            for (i64 j = 0; j < PASS_VECTORS; j++, pass_quads += BLOCK_QUADS) {
                scales[j] = table_groups ? splat(1) : load_scales(mat, group, n + j * LANES);
                if (mat->layout == FP8) {
                    widen_quads(operands + j, pass_quads, k_block / 4, (uvec){0}, 1, bf16_dot);
                } else if (!table_groups && !bf16_dot) {
                    const uvec bias = load_bias(mat, group, n + j * LANES);
                    widen_quads(operands + j, pass_quads, k_block / 4, bias, 0, 0);
                }
            }
            multiply_passes(totals + n - outputs.first, totals_width, x.x + k * size,
                            mat->width * size, x.rows, operands, k_block * size / 4, scales,
                            bf16_dot);
        }
    }
}

INLINE void dispatch_layout(const struct packed *mat, struct activations x, struct range inputs,
                            struct range outputs, float *sums, i64 sums_width, int bf16_dot) {
    if (x.rows > 1 || mat->g_idx) {
        gemm(mat, x, inputs, outputs, sums, sums_width, bf16_dot);
    } else if (mat->layout == FP8 || bf16_dot) {  // with bf16 dots, 4-bit weights use digits
        gemv_output_major(mat, x.x, outputs, sums, mat->k_block, 1, bf16_dot);
    } else if (is_input_major(mat)) {
        gemv_input_major(mat, x.x, inputs, outputs, sums);
    } else if (mat->k_block == MAX_K_BLOCK) {  // the common case, compiled with constant offsets
        gemv_output_major(mat, x.x, outputs, sums, MAX_K_BLOCK, 0, 0);
    } else {
        gemv_output_major(mat, x.x, outputs, sums, mat->k_block, 0, 0);
    }
}

void multiply_k_split(const struct packed *restrict mat, struct activations x, i64 k_split,
                      struct range outputs, float *sums, i64 sums_width) {
    const struct range inputs = {k_split * mat->k_split,
                                 min((k_split + 1) * mat->k_split, mat->width)};
    const i64 padded = ceil_div(outputs.stop - outputs.first, TILE_OUTPUTS) * TILE_OUTPUTS;
    for (i64 row = 0; row < x.rows; row++) memset(sums + row * sums_width, 0, 4 * padded);
#if defined(__AVX512BF16__)
    if (x.digits) {
        multiply_digits(mat, x, inputs, outputs, sums, sums_width);
        return;
    }
    if (x.dtype == BFLOAT16) {
        dispatch_layout(mat, x, inputs, outputs, sums, sums_width, 1);
        return;
    }
#endif
    dispatch_layout(mat, x, inputs, outputs, sums, sums_width, 0);
}

void multiply_packed(const struct packed *mat, struct activations x, struct range outputs, float *y,
                     i64 y_width) {
    _Alignas(CACHE_LINE) float sums[MAX_SUMS];
    const i64 count = outputs.stop - outputs.first;
    const i64 padded = ceil_div(count, TILE_OUTPUTS) * TILE_OUTPUTS;
    const i64 batch_rows = ceil_div(x.rows, ceil_div(x.rows, MAX_SUMS / padded));
    for (i64 first_row = 0; first_row < x.rows; first_row += batch_rows) {
        const struct activations part = {x.x + first_row * row_bytes(mat, x), x.dtype, x.digits,
                                         min(batch_rows, x.rows - first_row)};
        for (i64 k_split = 0; k_split * mat->k_split < mat->width; k_split++) {
            multiply_k_split(mat, part, k_split, outputs, sums, padded);
            for (i64 row = 0; row < part.rows; row++) {
                float *out = y + (first_row + row) * y_width + outputs.first;
                for (i64 n = 0; n < count; n += LANES) {
                    const vec sum = load(sums, row * padded + n, LANES, FLOAT32);
                    store(out, n, count - n, FLOAT32,
                          k_split ? load(out, n, count - n, FLOAT32) + sum : sum);
                }
            }
        }
    }
}
