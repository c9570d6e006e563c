// The dense matmul for many rows, as in a prompt. It gives the same bits as the tiles of matmul.c.
//
// There, an output is the pairwise sum of LANES chains, and chain c adds operands c, c + LANES, ...
// in order. Here each lane holds another output, and the chains run one after another. So each
// chain is an ordinary blocked GEMM: it loads a few vectors of weights and broadcasts x, which
// needs far less cache bandwidth than dot products do, and no sum across lanes.
//
// Both operands are first transposed into chain order. `pack_rows` packs x once for all threads.
// A thread packs one panel of weights at a time, which also widens them once for all the rows.
// An operand takes 4 bytes: it is a float32, or a pair of bfloat16 values.

#include "matmul.h"
#include "simd.h"

enum {
    PANEL_VECTORS = PANEL_HEIGHT / LANES,
    TILE_ROWS = REGISTERS == 32 ? 12 : 6,  // kernels.py pads `packed_x` to a multiple of this
    ROW_STEP = TILE_ROWS / 3,              // the last tile is computed to a multiple of this
    LEVELS = 4,                            // of the pairwise sum: at least log2(LANES)
    X_PREFETCH = 256,                      // operands ahead: a long prompt's x comes from L3
};

// Return the length of a chain.
static i64 chain_steps(const struct matmul *args) {
    return ceil_div(args->width * itemsize(args->x_dtype), sizeof(vec));
}

// Take the even or the odd parts of a and then of b. The parts are either the lanes within each 128
// bits, or whole blocks of 128 bits.
INLINE vec unzip(vec a, vec b, int odd, int blocks) {
#if defined(__AVX512F__)
    if (blocks) return odd ? _mm512_shuffle_f32x4(a, b, 0xdd) : _mm512_shuffle_f32x4(a, b, 0x88);
    return odd ? _mm512_shuffle_ps(a, b, 0xdd) : _mm512_shuffle_ps(a, b, 0x88);
#elif defined(__AVX2__)
    if (blocks)
        return odd ? _mm256_permute2f128_ps(a, b, 0x31) : _mm256_permute2f128_ps(a, b, 0x20);
    return odd ? _mm256_shuffle_ps(a, b, 0xdd) : _mm256_shuffle_ps(a, b, 0x88);
#else
    (void)blocks;
    return (vec){a[odd], a[2 + odd], b[odd], b[2 + odd]};
#endif
}

INLINE void transpose(vec rows[LANES]) {
    UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vec next[LANES];
        UNROLL for (int i = 0; i < LANES; i++) {
            const int pair = 2 * i % LANES;
            next[i] = unzip(rows[pair], rows[pair + 1], i >= LANES / 2, round >= 2);
        }
        UNROLL for (int i = 0; i < LANES; i++) rows[i] = next[i];
    }
}

// Transpose the first `rows` of LANES rows. The operands of chain c and step s, one for each row,
// go to `out[c * chain_stride + s * step_stride]`. Zero rows pad them to the constant
// `padded_rows`.
INLINE void pack(float *out, i64 chain_stride, i64 step_stride, const char *source, i64 rows,
                 int padded_rows, i64 width, i64 dtype, int bf16_dot) {
    const i64 step = bf16_dot ? 2 * LANES : LANES, row_bytes = width * itemsize(dtype);
    for (i64 index = 0; index < width; index += step, out += step_stride) {
        vec square[LANES] = {0};
        if (rows >= padded_rows && index + step <= width) {
            UNROLL for (int i = 0; i < padded_rows; i++) square[i] =
                load_operand(source + i * row_bytes, index, step, dtype, bf16_dot);
        } else {
            vec edge[LANES] = {0};
            for (i64 i = 0; i < min(rows, padded_rows); i++) {
                edge[i] =
                    load_operand(source + i * row_bytes, index, width - index, dtype, bf16_dot);
            }
            UNROLL for (int i = 0; i < padded_rows; i++) square[i] = edge[i];
        }
        transpose(square);
        UNROLL for (int chain = 0; chain < LANES; chain++)
            store_bytes(out + chain * chain_stride, padded_rows * 4, square[chain]);
    }
}

// Pack x as [tiles, chains, steps, TILE_ROWS].
struct pack_rows {
    struct matmul matmul;
};

static struct plan pack_rows_plan(const struct launch *launch) {
    const struct matmul *args = launch->args;
    const i64 tiles = uses_panels(launch) ? ceil_div(launch->rows, TILE_ROWS) : 0;
    return elementwise_plan(tiles, TILE_ROWS * args->width);
}

static void pack_rows_run(const struct launch *launch, i64 first, i64 stop) {
    const struct matmul *args = launch->args;
    const i64 chain_size = chain_steps(args) * TILE_ROWS,
              row_bytes = args->width * itemsize(args->x_dtype);
    for (i64 tile = first; tile < stop; tile++) {
        UNROLL for (int i = 0; i < TILE_ROWS; i += LANES) {
            const i64 row = tile * TILE_ROWS + i;
            // Nothing is converted, so a float32 can move as if it were a pair of bfloat16 values.
            pack(args->packed_x + tile * LANES * chain_size + i, chain_size, TILE_ROWS,
                 args->x + row * row_bytes, launch->rows - row, min(TILE_ROWS - i, LANES),
                 row_bytes / 2, BFLOAT16, 1);
        }
    }
}

KERNEL(pack_rows);

// Up to PANEL_HEIGHT rows of W, and the columns of y that they produce.
struct panel {
    vec *weights;  // [chains, steps + 1, PANEL_VECTORS]: the gap spreads the chains over cache sets
    i64 steps;
    i64 height;
    i64 y_width;
    // Memory would idle during the multiplies, so each step prefetches a part of the next panel.
    const char *prefetch;
    i64 prefetch_step;
};

static void pack_panel(const struct panel *panel, const struct matmul *args, const char *weights) {
    const i64 chain_size = (panel->steps + 1) * PANEL_HEIGHT, width = args->width;
    for (i64 first = 0; first < PANEL_HEIGHT; first += LANES) {
        float *out = (float *)panel->weights + first;
        const char *rows = weights + first * width * itemsize(args->dtype);
        const i64 count = panel->height - first;
        if (HAS_BF16_DOT && args->x_dtype == BFLOAT16) {
            pack(out, chain_size, PANEL_HEIGHT, rows, count, LANES, width, BFLOAT16, 1);
            continue;
        }
        UNROLL for (i64 dtype = FLOAT32; dtype <= FLOAT16; dtype++) {
            if (dtype == args->dtype)
                pack(out, chain_size, PANEL_HEIGHT, rows, count, LANES, width, dtype, 0);
        }
    }
}

// Multiply `rows` rows of x by a panel. `padded_rows` and `bf16_dot` are compile-time constants.
INLINE void multiply_tile(float *y, struct panel *panel, const float *x, i64 rows, int padded_rows,
                          int bf16_dot) {
    // The pairwise sum works like a binary counter: level n holds the sum of 2^n chains until the
    // next 2^n are added to it.
    vec pending[LEVELS + 1][TILE_ROWS][PANEL_VECTORS];
    const vec *weights = panel->weights;
    const char *prefetch = panel->prefetch;
    for (int chain = 0; chain < LANES; chain++, weights += PANEL_VECTORS) {
        vec sums[TILE_ROWS][PANEL_VECTORS] = {0};
        for (i64 step = 0; step < panel->steps; step++) {
            __builtin_prefetch(prefetch, 0, 2);
            __builtin_prefetch(x + X_PREFETCH);
            UNROLL for (int i = 0; i < padded_rows; i++) {
                UNROLL for (int j = 0; j < PANEL_VECTORS; j++) sums[i][j] =
                    accumulate(sums[i][j], splat_bits(x + i), weights[j], bf16_dot);
            }
            x += TILE_ROWS, weights += PANEL_VECTORS, prefetch += panel->prefetch_step;
        }
        int level = 0;
        for (; chain >> level & 1; level++) {
            UNROLL for (int i = 0; i < padded_rows; i++) {
                UNROLL for (int j = 0; j < PANEL_VECTORS; j++) sums[i][j] += pending[level][i][j];
            }
        }
        UNROLL for (int i = 0; i < padded_rows; i++) {
            UNROLL for (int j = 0; j < PANEL_VECTORS; j++) pending[level][i][j] = sums[i][j];
        }
    }
    panel->prefetch = prefetch;
    for (i64 i = 0; i < rows; i++) {
        const vec *totals = pending[__builtin_ctz(LANES)][i];
        for (i64 n = 0; n < panel->height; n += LANES)
            store(y, i * panel->y_width + n, panel->height - n, FLOAT32, totals[n / LANES]);
    }
}

// Instantiate `multiply_tile` for each padded row count and kind of operand, and run the match.
static void dispatch_tile(float *y, struct panel *panel, const float *x, i64 rows, i64 x_dtype) {
    UNROLL for (int padded = ROW_STEP; padded <= TILE_ROWS; padded += ROW_STEP) {
        UNROLL for (int bf16_dot = 0; bf16_dot <= HAS_BF16_DOT; bf16_dot++) {
            if (padded == ceil_div(rows, ROW_STEP) * ROW_STEP && bf16_dot == (x_dtype == BFLOAT16))
                multiply_tile(y, panel, x, rows, padded, bf16_dot);
        }
    }
}

bool matmul_panels(const struct matmul *args, float *y, i64 y_width, i64 rows, const char *weights,
                   i64 height) {
    struct panel panel = {.steps = chain_steps(args), .y_width = y_width};
    panel.weights = thread_scratch(LANES * (panel.steps + 1) * PANEL_VECTORS * sizeof(vec));
    if (!panel.weights) return false;
    const i64 panel_bytes = PANEL_HEIGHT * args->width * itemsize(args->dtype);
    const i64 total_steps = ceil_div(rows, TILE_ROWS) * LANES * panel.steps;
    for (i64 first = 0; first < height; first += PANEL_HEIGHT, weights += panel_bytes) {
        panel.height = min(height - first, PANEL_HEIGHT);
        pack_panel(&panel, args, weights);
        const bool is_last = first + PANEL_HEIGHT >= height;
        panel.prefetch = is_last ? weights : weights + panel_bytes;
        panel.prefetch_step = is_last ? 0 : ceil_div(panel_bytes, total_steps);
        for (i64 row = 0; row < rows; row += TILE_ROWS) {
            const float *x = args->packed_x + row * LANES * panel.steps;
            dispatch_tile(y + row * y_width + first, &panel, x, min(rows - row, TILE_ROWS),
                          args->x_dtype);
        }
    }
    return true;
}
