// The integer matmul for any number of rows. Arithmetic is its limit, so it unpacks each tile once
// and prefetches while it multiplies.

#if defined(__AVX512VNNI__)

#include "digits.h"
#include "pass.h"

enum {
    PASS_DIGITS = 6,  // rows times digits
    PASS_VECTORS = 4,
    FIRST_ROWS = 2,  // of the pass that unpacks, which needs registers for that
    UNPACKED = -1,   // in place of a layout: the quads are already in L1
};

INLINE uvec load_halves(const char *low, const char *high) {
    return (uvec)_mm512_inserti64x4(
        _mm512_castsi256_si512(_mm256_loadu_si256((const __m256i *)low)),
        _mm256_loadu_si256((const __m256i *)high), 1);
}

// Unpack quad q of a K block for half of a tile. `block` points to the first of its weights.
INLINE void unpack_gptq(uvec quads[PASS_VECTORS], const char *block, i64 stride, i64 q) {
    const char *row = block + (q >> 1) * stride;
    const uvec shift = (uvec){0} + (uint32_t)q % 2 * 4;
    UNROLL for (int j = 0; j < PASS_VECTORS; j++) {
        quads[j] = nibbles_of(load_words(row + j * sizeof(uvec)) >> shift, 0);
    }
}

// Do the same for AWQ, where half of a tile is half a vector of each of the quad's four rows.
INLINE void unpack_awq(uvec quads[PASS_VECTORS], const char *block, i64 stride, i64 q) {
    const char *row = block + ((q >> 1) * 8 + (q & 1)) * stride;
    const uvec a = load_halves(row, row + 4 * stride);
    const uvec b = load_halves(row + 2 * stride, row + 6 * stride);
    // Pair the bytes of the quad's first two rows in the low half, and of its last two in the high.
    const uvec pairs[2] = {ZIP(lo_epi8, a, b), ZIP(hi_epi8, a, b)};
    const uvec lanes = (uvec)lane_ids(), nibble = awq_nibble(lanes);
    UNROLL for (int j = 0; j < PASS_VECTORS; j++) {
        // Each output takes one pair from each half, of either the low or the high nibbles.
        const uvec pair = j / 2 * 8 + lanes / 8 * 4 + nibble / 2 + nibble % 2 * 2 * LANES;
        const uvec from = pair | (pair + LANES) << 16;
        const uvec low = nibbles_of(pairs[j % 2], 0), high = nibbles_of(pairs[j % 2], 1);
        quads[j] = (uvec)_mm512_permutex2var_epi16((__m512i)low, (__m512i)from, (__m512i)high);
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
        if (layout == UNPACKED) {
            UNROLL for (int j = 0; j < PASS_VECTORS; j++) quads[j] = unpacked[q * TILE_VECTORS + j];
        } else {
            layout == AWQ ? unpack_awq(quads, block, stride, q)
                          : unpack_gptq(quads, block, stride, q);
            UNROLL for (int j = 0; j < PASS_VECTORS; j++) unpacked[q * TILE_VECTORS + j] = quads[j];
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
    if (digits == 2 && rows == 1) multiply_rows(pass, NULL, 0, 1, 2, UNPACKED);
    if (digits == 2 && rows == 2) multiply_rows(pass, NULL, 0, 2, 2, UNPACKED);
    if (digits == 2 && rows == 3) multiply_rows(pass, NULL, 0, 3, 2, UNPACKED);
    if (digits == 3 && rows == 1) multiply_rows(pass, NULL, 0, 1, 3, UNPACKED);
    if (digits == 3 && rows == 2) multiply_rows(pass, NULL, 0, 2, 3, UNPACKED);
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
    uvec unpacked[TILE_QUADS];
    struct group groups[TILE_VECTORS];
    struct pass pass = {
        .totals_width = totals_width, .x_bytes = row_bytes(mat, x), .k_block = k_block};
    for (i64 k = inputs.first; k < inputs.stop; k += k_block, x.x += x_block) {
        const i64 group = (k + mat->skip) / mat->group_size;
        pass.next = prefetch_after(mat, k, k_block, outputs);
        pass.lines = ceil_div(pass.next.lines, passes);
        for (i64 n = outputs.first; n < outputs.stop; n += TILE_OUTPUTS) {
            const int fused =
                is_input_major(mat) && x.rows >= FIRST_ROWS && n + TILE_OUTPUTS <= outputs.stop;
            load_groups(groups, mat, group, n);
            uvec *quads = fused ? unpacked : unpack_block(unpacked, mat, n, k);
            prefetch_next_group(mat, group, n);
            for (i64 row = 0, rows; row < x.rows; row += rows) {
                const int unpacks = fused && !row;
                rows = unpacks ? FIRST_ROWS : min(x.rows - row, pass_rows);
                pass.x = x.x + row * pass.x_bytes;
                if (n == outputs.first)
                    prefetch_rows(&pass, rows, min(rows + pass_rows, x.rows - row), x_block);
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
    if (tiles) gemv_digits(mat, x, inputs, whole, sums);
    if (whole.stop < outputs.stop) {
        const struct range rest = {whole.stop, outputs.stop};
        gemm(mat, x, inputs, rest, sums + tiles * TILE_OUTPUTS, sums_width);
    }
}

#endif
