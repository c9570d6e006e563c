// y = x Wᵀ + bias. W is row-major and may be unaligned, so it can be read from a mapped file.
//
// Each output is a dot product. Every lane sums its elements in order, and then the lanes are added
// pairwise. So an output does not depend on the shape of the tile that it falls in.

#include "matmul.h"

#include "simd.h"

enum {
    MAX_TILE_ROWS = 8,
    MAX_TILE_WEIGHTS = 4,
    TILE_SUMS = 32,       // enough for any tile, in whole vectors
    X_BYTES = 512 << 10,  // how much of x stays in L2 while the weights stream past
    PREFETCH_PASSES = 4,
    STREAM_AHEAD = 3072,  // bytes
};

// With bf16 dots, a tile takes 8 rows in one pass, which then runs at nearly the speed of memory.
// Widening a weight costs as much as two multiplies, so many rows share it too. But a build with
// bf16 dots seldom converts, and fewer shapes compile faster.
INLINE int tile_rows(int bf16_dot) {
    return bf16_dot ? MAX_TILE_ROWS : HAS_BF16_DOT ? 4 : REGISTERS == 32 ? 6 : 2;
}

INLINE int tile_weights(int bf16_dot) { return bf16_dot ? 3 : MAX_TILE_WEIGHTS; }

// A tile's weight rows are far apart, and the next tile takes the row after each of them. Memory is
// then read as a few long streams, which the hardware prefetcher follows best.
struct tile {
    const char *weights[MAX_TILE_WEIGHTS];
    i64 count;     // of distinct rows: a tile at the edge repeats its last row
    i64 row_step;  // between those rows
    i64 width;
    // Repeated passes over a tile would leave memory idle, so each prefetches part of the next one.
    // A single pass with bf16 dots prefetches a fixed distance ahead.
    i64 prefetch_from, prefetch_step;
};

INLINE void accumulate_tile(vec sums[TILE_SUMS], const char *x, const struct tile *tile, i64 index,
                            i64 count, int rows, i64 dtype, int bf16_dot) {
    vec weights[MAX_TILE_WEIGHTS];
    UNROLL for (int j = 0; j < tile_weights(bf16_dot); j++) {
        weights[j] = load_operand(tile->weights[j], index, count, dtype, bf16_dot);
    }
    UNROLL for (int i = 0; i < rows; i++) {
        const vec row = load_operand(x, i * tile->width + index, count, FLOAT32, bf16_dot);
        vec *row_sums = sums + i * tile_weights(bf16_dot);
        UNROLL for (int j = 0; j < tile_weights(bf16_dot); j++) {
            row_sums[j] = accumulate(row_sums[j], row, weights[j], bf16_dot);
        }
    }
}

// Multiply `rows` rows of x by one tile. `rows`, `dtype` and `bf16_dot` are compile-time constants.
INLINE void multiply_tile(float *y, i64 y_width, const char *x, const struct tile *tile, int rows,
                          i64 dtype, int bf16_dot) {
    const i64 step = bf16_dot ? 2 * LANES : LANES, full_width = tile->width / step * step;
    vec sums[TILE_SUMS] = {0};
    i64 index = 0;
    if (bf16_dot || tile->prefetch_step) {
        for (i64 ahead = tile->prefetch_from; index < full_width; index += step) {
            UNROLL for (int j = 0; j < tile_weights(bf16_dot); j++) {
                const char *line = tile->weights[j] + ahead;
                bf16_dot ? __builtin_prefetch(line, 0, 3) : __builtin_prefetch(line, 0, 2);
            }
            ahead += tile->prefetch_step;
            accumulate_tile(sums, x, tile, index, step, rows, dtype, bf16_dot);
        }
    } else {
        for (; index < full_width; index += step)
            accumulate_tile(sums, x, tile, index, step, rows, dtype, bf16_dot);
    }
    if (index < tile->width)
        accumulate_tile(sums, x, tile, index, tile->width - index, rows, dtype, bf16_dot);

    // Reduce across lanes. Each round halves the lanes per sum, until lane n holds all of sum n.
    UNROLL for (int lanes = LANES / 2; lanes; lanes /= 2) {
        UNROLL for (int n = 0; n < ceil_div(rows * tile_weights(bf16_dot), LANES) * lanes; n++) {
            sums[n] = pairwise_add(sums[2 * n], sums[2 * n + 1]);
        }
    }
    float totals[TILE_SUMS];
    memcpy(totals, sums, sizeof totals);
    for (i64 j = 0; j < tile->count; j++) {
        UNROLL for (int i = 0; i < rows; i++) {
            y[i * y_width + j * tile->row_step] = totals[i * tile_weights(bf16_dot) + j];
        }
    }
}

// Multiply `rows` rows of x by `height` rows of W, one tile at a time.
INLINE void multiply_rows(float *y, i64 y_width, const char *x, i64 rows, const char *weights,
                          i64 height, i64 width, i64 dtype, int bf16_dot) {
    const i64 row_bytes = width * itemsize(dtype), x_bytes = width * (bf16_dot ? 2 : 4);
    const i64 passes = ceil_div(rows, tile_rows(bf16_dot)),
              prefetch_passes = min(passes, PREFETCH_PASSES);
    const i64 pass_rows = ceil_div(rows, passes);
    const i64 fetch_step =
        passes == 1 && !bf16_dot ? 0 : LANES * (bf16_dot ? 4 : itemsize(dtype)) / prefetch_passes;
    struct tile tile = {.row_step = ceil_div(height, tile_weights(bf16_dot)), .width = width};
    for (i64 n = 0; n < tile.row_step; n++) {
        tile.count = 0;
        UNROLL for (int j = 0; j < tile_weights(bf16_dot); j++) {
            tile.count += n + j * tile.row_step < height;
            tile.weights[j] = weights + (n + (tile.count - 1) * tile.row_step) * row_bytes;
        }
        tile.prefetch_from = passes == 1 ? STREAM_AHEAD : row_bytes;
        for (i64 row = 0; row < rows; row += pass_rows) {
            tile.prefetch_step = row < prefetch_passes * pass_rows ? fetch_step : 0;
            UNROLL for (int count = 1; count <= tile_rows(bf16_dot); count++) {
                if (count == min(rows - row, pass_rows)) {
                    multiply_tile(y + row * y_width + n, y_width, x + row * x_bytes, &tile, count,
                                  dtype, bf16_dot);
                }
            }
            tile.prefetch_from += fetch_step * (width / (bf16_dot ? 2 * LANES : LANES));
        }
    }
}

// Instantiate `multiply_rows` for each dtype, and run the matching instance.
static void dispatch_dtype(const struct matmul *args, float *y, i64 y_width, const char *x,
                           i64 rows, const char *weights, i64 height) {
#if defined(__AVX512BF16__)
    if (args->x_dtype == BFLOAT16) {
        multiply_rows(y, y_width, x, rows, weights, height, args->width, BFLOAT16, 1);
        return;
    }
#endif
    UNROLL for (i64 dtype = FLOAT32; dtype <= FLOAT16; dtype++) {
        if (dtype == args->dtype)
            multiply_rows(y, y_width, x, rows, weights, height, args->width, dtype, 0);
    }
}

void matmul_block(const struct matmul *args, float *y, i64 y_width, i64 rows, const char *weights,
                  i64 height) {
    const i64 x_bytes = args->width * itemsize(args->x_dtype);
    const i64 groups = ceil_div(rows, max(16, X_BYTES / x_bytes));
    const i64 multiple = tile_rows(args->x_dtype == BFLOAT16);
    const i64 group = ceil_div(rows, groups * multiple) * multiple;
    for (i64 row = 0; row < rows; row += group) {
        dispatch_dtype(args, y + row * y_width, y_width, args->x + row * x_bytes,
                       min(group, rows - row), weights, height);
    }
}

static void add_bias(const struct matmul *args, i64 y_width, i64 rows, i64 first, i64 stop) {
    for (i64 n = first; n < stop; n += LANES) {
        const vec bias = load(args->bias, n, stop - n, args->dtype);
        for (i64 at = n; at < rows * y_width; at += y_width) {
            store(args->y, at, stop - n, FLOAT32, load(args->y, at, stop - n, FLOAT32) + bias);
        }
    }
}

static i64 total_height(const struct matmul *args) {
    i64 height = 0;
    for (int i = 0; i < MAX_BLOCKS; i++) height += args->blocks[i].height;
    return height;
}

static i64 task_height(const struct launch *launch) {
    return uses_panels(launch) ? PANEL_HEIGHT : TASK_HEIGHT;
}

static struct plan matmul_plan(const struct launch *launch) {
    const struct matmul *args = launch->args;
    // The first panel of a claim cannot be prefetched, so claims are as large as the pool allows.
    if (uses_panels(launch))
        return (struct plan){ceil_div(total_height(args), PANEL_HEIGHT), INT64_MAX, 1};
    return matmul_tasks(ceil_div(total_height(args), TASK_HEIGHT),
                        args->width * itemsize(args->dtype));
}

static void matmul_run(const struct launch *launch, i64 first_task, i64 stop_task) {
    const struct matmul *args = launch->args;
    const i64 y_width = total_height(args), row_bytes = args->width * itemsize(args->dtype);
    const i64 first = first_task * task_height(launch),
              stop = min(stop_task * task_height(launch), y_width);
    i64 block_first = 0;
    for (const struct block *block = args->blocks; block_first < stop;
         block_first += block++->height) {
        const i64 first_row = max(first, block_first),
                  stop_row = min(stop, block_first + block->height);
        const i64 rows = launch->rows, height = stop_row - first_row;
        if (height <= 0) continue;
        const char *weights = block->weights + (first_row - block_first) * row_bytes;
        float *y = args->y + first_row;
        if (!uses_panels(launch) || !matmul_panels(args, y, y_width, rows, weights, height))
            matmul_block(args, y, y_width, rows, weights, height);
    }
    if (args->bias) add_bias(args, y_width, launch->rows, first, stop);
}

KERNEL(matmul);
