// The entry points of the packed matmul, which divide its work into tasks.
//
// AWQ and GPTQ store one row per input, so a range of outputs is many short runs of memory. When x
// has one row, or few rows and many threads, tasks therefore split K instead, and a second kernel
// adds up the K splits.

#include "packed.h"

#include "routing.h"

enum {
    FEW_ROWS = 8,           // up to this many rows, K may be split among tasks
    STRIP_ROWS = 64,        // up to this many rows, a task may be wider than a tile
    MIN_THREAD_TILES = 8,   // with fewer for each thread, strips of all K are too narrow
    MAX_GPTQ_STRIP = 1024,  // outputs: a run is then a whole page, and the sums stay in L1
    CLAIM_TILES = 8,
    MAX_SUMS = 264 * 128,  // a default prefill chunk times one tile
};

// Compute one K split for up to MAX_STRIP outputs. `sums` is written in whole tiles.
static __attribute__((noinline)) void multiply_k_split(const struct packed *mat,
                                                       struct activations x, i64 k_split,
                                                       struct range outputs, float *sums,
                                                       i64 sums_width) {
    const struct range inputs = {k_split * mat->k_split,
                                 min((k_split + 1) * mat->k_split, mat->width)};
    const i64 padded = ceil_div(outputs.stop - outputs.first, TILE_OUTPUTS) * TILE_OUTPUTS;
    for (i64 row = 0; row < x.rows; row++) memset(sums + row * sums_width, 0, 4 * padded);
#if defined(__AVX512VNNI__)
    if (x.digits) {
        multiply_digits(mat, x, inputs, outputs, sums, sums_width);
        return;
    }
#endif
    multiply_floats(mat, x, inputs, outputs, sums, sums_width);
}

// Compute and add all K splits for a strip. `y` points to the matrix's output 0.
static __attribute__((noinline)) void multiply_strip(const struct packed *mat, struct activations x,
                                                     struct range outputs, float *y, i64 y_width) {
    // The rows of y would map to few cache sets, so the splits are added here and y is written
    // once.
    vec totals[MAX_SUMS / LANES], sums[MAX_SUMS / LANES];
    const i64 count = outputs.stop - outputs.first;
    const i64 padded = ceil_div(count, TILE_OUTPUTS) * TILE_OUTPUTS;
    multiply_k_split(mat, x, 0, outputs, (float *)totals, padded);
    for (i64 k_split = 1; k_split * mat->k_split < mat->width; k_split++) {
        multiply_k_split(mat, x, k_split, outputs, (float *)sums, padded);
        for (i64 i = 0; i < x.rows * padded / LANES; i++) totals[i] += sums[i];
    }
    for (i64 row = 0; row < x.rows; row++) {
        memcpy(y + row * y_width + outputs.first, totals + row * padded / LANES, 4 * count);
    }
}

// Multiply a task's outputs, in strips as wide as the layout and the room for their sums allow.
static void multiply_packed(const struct packed *mat, struct activations x, struct range outputs,
                            float *y, i64 y_width) {
    const i64 rows = ceil_div(x.rows, ceil_div(x.rows, MAX_SUMS / TILE_OUTPUTS));
    const i64 tiles = ceil_div(outputs.stop - outputs.first, TILE_OUTPUTS);
    const i64 widest = is_input_major(mat) && !mat->g_idx ? MAX_SUMS / TILE_OUTPUTS / rows : 1;
    const i64 width = ceil_div(tiles, ceil_div(tiles, widest)) * TILE_OUTPUTS;
    for (i64 row = 0; row < x.rows; row += rows) {
        const struct activations batch = {x.x + row * row_bytes(mat, x), x.dtype, x.digits,
                                          min(rows, x.rows - row)};
        for (i64 n = outputs.first; n < outputs.stop; n += width) {
            const struct range strip = {n, min(n + width, outputs.stop)};
            multiply_strip(mat, batch, strip, y + row * y_width, y_width);
        }
    }
}

struct packed_matmul {
    float *y;
    const char *x;
    i64 x_dtype, x_digits;
    const struct packed *parts;  // same layout and width; a file stores Q, K and V separately
    i64 count;
    const void *bias;
    i64 bias_dtype;
    float *partials;  // [K splits, rows, outputs], with each part padded to whole tiles
};

INLINE i64 tile_count(const struct packed *mat) { return ceil_div(mat->height, TILE_OUTPUTS); }

// Return the tiles per strip. Where wide strips give longer runs of memory, make them as wide as
// still leaves two tasks for each thread.
static i64 strip_tiles(const struct packed *mat, i64 tiles, i64 rows, i64 threads) {
    if (mat->g_idx || rows > STRIP_ROWS || (rows == 1 && !is_input_major(mat))) return 1;
    const i64 widest = mat->layout == GPTQ ? MAX_GPTQ_STRIP : MAX_STRIP;
    return max(1, min(tiles / (2 * threads), widest / TILE_OUTPUTS));
}

// Return the outputs of strip `index`. Tiles are spread over the strips as evenly as possible.
static struct range strip_outputs(const struct packed *mat, i64 strip, i64 index) {
    const i64 tiles = tile_count(mat), strips = ceil_div(tiles, strip);
    return (struct range){index * tiles / strips * TILE_OUTPUTS,
                          min((index + 1) * tiles / strips * TILE_OUTPUTS, mat->height)};
}

struct task_grid {
    i64 height, tiles;  // summed over the parts
    i64 k_splits;       // that run as separate tasks; 1 if each task covers all of K
    i64 strip;
};

static struct task_grid task_grid(const struct launch *launch) {
    const struct packed_matmul *args = launch->args;
    struct task_grid grid = {.k_splits = 1};
    for (const struct packed *mat = args->parts; mat < args->parts + args->count; mat++) {
        grid.height += mat->height, grid.tiles += tile_count(mat);
    }
    const int is_narrow = grid.tiles < MIN_THREAD_TILES * launch->threads;
    if (launch->rows == 1 || (launch->rows <= FEW_ROWS && is_narrow)) {
        grid.k_splits = ceil_div(args->parts->width, args->parts->k_split);
    }
    grid.strip =
        strip_tiles(args->parts, grid.tiles * grid.k_splits, launch->rows, launch->threads);
    return grid;
}

static struct plan packed_matmul_plan(const struct launch *launch) {
    const struct packed_matmul *args = launch->args;
    const struct task_grid grid = task_grid(launch);
    i64 strips = 0;
    for (i64 i = 0; i < args->count; i++)
        strips += ceil_div(tile_count(args->parts + i), grid.strip);
    return (struct plan){strips * grid.k_splits, grid.strip > 1 ? 1 : CLAIM_TILES, 1};
}

static void packed_matmul_run(const struct launch *launch, i64 first, i64 stop) {
    const struct packed_matmul *args = launch->args;
    const struct task_grid grid = task_grid(launch);
    const struct activations x = {args->x, args->x_dtype, args->x_digits, launch->rows};
    const i64 padded = grid.tiles * TILE_OUTPUTS;
    i64 done = 0, column = 0, padded_column = 0;  // tasks and outputs of earlier parts
    for (const struct packed *mat = args->parts; done < stop; mat++) {
        const i64 tasks = ceil_div(tile_count(mat), grid.strip) * grid.k_splits;
        for (i64 task = max(first - done, 0); task < min(stop - done, tasks); task++) {
            const struct range outputs = strip_outputs(mat, grid.strip, task / grid.k_splits);
            const i64 k_split = task % grid.k_splits,
                      at = k_split * x.rows * padded + padded_column;
            if (grid.k_splits > 1) {
                multiply_k_split(mat, x, k_split, outputs, args->partials + at + outputs.first,
                                 padded);
            } else {
                multiply_packed(mat, x, outputs, args->y + column, grid.height);
            }
        }
        done += tasks, column += mat->height, padded_column += tile_count(mat) * TILE_OUTPUTS;
    }
}

KERNEL(packed_matmul);

// Add up the K splits, if they were separate tasks, and add the bias.
struct packed_merge {
    struct packed_matmul matmul;
};

static struct plan packed_merge_plan(const struct launch *launch) {
    const struct packed_matmul *args = launch->args;
    const struct task_grid grid = task_grid(launch);
    return elementwise_plan(grid.k_splits > 1 || args->bias ? grid.tiles : 0,
                            launch->rows * grid.k_splits * TILE_OUTPUTS);
}

static void packed_merge_run(const struct launch *launch, i64 first, i64 stop) {
    const struct packed_matmul args = *(const struct packed_matmul *)launch->args;
    const struct task_grid grid = task_grid(launch);
    const i64 rows = launch->rows, padded = grid.tiles * TILE_OUTPUTS;
    i64 done = 0, column = 0;  // tiles and outputs of earlier parts
    for (const struct packed *mat = args.parts; done < stop;
         done += tile_count(mat), column += mat++->height) {
        const i64 end = min((stop - done) * TILE_OUTPUTS, mat->height);
        for (i64 row = 0; row < rows; row++) {
            float *y = args.y + row * grid.height + column;
            const float *terms =
                grid.k_splits > 1 ? args.partials + row * padded + done * TILE_OUTPUTS : y;
            for (i64 n = max(first - done, 0) * TILE_OUTPUTS; n < end; n += LANES) {
                vec sum = load(terms, n, end - n, FLOAT32);
                for (i64 k_split = 1; k_split < grid.k_splits; k_split++) {
                    sum += load(terms, k_split * rows * padded + n, LANES, FLOAT32);
                }
                if (args.bias) sum += load(args.bias, column + n, end - n, args.bias_dtype);
                store(y, n, end - n, FLOAT32, sum);
            }
        }
    }
}

KERNEL(packed_merge);

// Multiply each sorted row by its expert's matrices. They are many and small, so K is not split.
struct packed_experts {
    struct routing routing;
    float *y;
    const char *x;
    i64 x_dtype, x_digits;
    const struct packed *matrices;  // [num_experts, parts], all of one shape
    i64 parts;
};

static i64 expert_strip(const struct launch *launch) {
    const struct packed_experts *args = launch->args;
    const i64 active = args->routing.active[0], rows = launch->rows * args->routing.top_k / active;
    return strip_tiles(args->matrices, active * args->parts * tile_count(args->matrices), rows,
                       launch->threads);
}

static struct plan packed_experts_plan(const struct launch *launch) {
    const struct packed_experts *args = launch->args;
    const i64 strip = expert_strip(launch), strips = ceil_div(tile_count(args->matrices), strip);
    return (struct plan){args->routing.active[0] * args->parts * strips,
                         strip > 1 ? 1 : CLAIM_TILES, 1};
}

static void packed_experts_run(const struct launch *launch, i64 first, i64 stop) {
    const struct packed_experts *args = launch->args;
    const i64 strip = expert_strip(launch), strips = ceil_div(tile_count(args->matrices), strip);
    for (i64 task = first; task < stop; task++) {
        const i64 matrix = task / strips, part = matrix % args->parts;
        const i64 expert = args->routing.active[1 + matrix / args->parts];
        const i64 first_row = args->routing.offsets[expert],
                  rows = args->routing.offsets[expert + 1] - first_row;
        const struct packed *mat = args->matrices + expert * args->parts + part;
        struct activations x = {args->x, args->x_dtype, args->x_digits, rows};
        x.x += first_row * row_bytes(mat, x);
        multiply_packed(mat, x, strip_outputs(mat, strip, task % strips),
                        args->y + (first_row * args->parts + part) * mat->height,
                        args->parts * mat->height);
    }
}

KERNEL(packed_experts);
