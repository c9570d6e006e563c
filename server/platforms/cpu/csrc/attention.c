// Causal attention over the paged KV cache, for both decode and prefill.
//
// As in Flash-Decoding, a query's context is divided into splits at fixed positions. Each split
// gets its own softmax, and the partial results are merged in order. Usually one task merges them
// as it goes. If the batch is too small to occupy the threads, each split is a task, and
// `attention_merge` merges them afterwards. The arithmetic is the same both ways, and for any
// chunking of a prompt. A sliding window skips earlier splits, and masks the start of its first.

#include <math.h>

#include "cache.h"
#include "simd.h"

struct attention {
    void *out;
    i64 out_dtype;
    const float *qkv;
    i64 heads;
    struct cache cache;
    const int32_t *positions;
    const int32_t *seq_ids;  // each row's index in the page table; NULL means row i uses i
    const int32_t *page_table;
    i64 table_width;
    i64 window;  // how many tokens a query sees, including itself; 0 for all
    float *partials;
    i64 partials_capacity;  // counted in partials
};

enum {
    SPLIT = 256,
    QUERIES = REGISTERS == 32 ? 6 : 4,  // per tile
    VECTORS = REGISTERS == 32 ? 4 : 2,  // of keys or of value elements, per tile
};

// A partial holds head_dim weighted sums of values, the maximum score, and the sum of the weights.
INLINE i64 partial_size(const struct attention *args) { return args->cache.head_dim + 2; }

// One split of one KV head, and up to QUERIES queries that attend to it.
struct tile {
    const char *pages[SPLIT / PAGE];
    const float *queries[QUERIES];
    i64 starts[QUERIES], lengths[QUERIES];  // the range of the split that each query sees
    i64 max_length;
    i64 dim;
    i64 prefetch;  // set for the first tile that reads these pages
};

INLINE void compute_scores(float scores[QUERIES][SPLIT], const struct tile *tile, int queries,
                           i64 dtype) {
    const i64 page_bytes = PAGE * tile->dim * itemsize(dtype), last = tile->max_length - 1;
    for (i64 first = 0; first < tile->max_length; first += VECTORS * LANES) {
        const char *keys[VECTORS], *next_keys[VECTORS];
        UNROLL for (int j = 0; j < VECTORS; j++) {
            const i64 token = min(first + j * LANES, last / LANES * LANES);
            keys[j] = tile->pages[token / PAGE] + token % PAGE * itemsize(dtype);
            next_keys[j] = tile->pages[min(token + VECTORS * LANES, last) / PAGE];
        }
        vec sums[QUERIES][VECTORS] = {0};
        for (i64 d = 0; d < tile->dim; d++) {
            UNROLL for (int j = 0; j < VECTORS; j++) {
                if (tile->prefetch && d % 2 == 0) {  // the next keys, and these tokens' values
                    __builtin_prefetch(next_keys[j] + d * PAGE * itemsize(dtype), 0, 2);
                    __builtin_prefetch(keys[j] + d * PAGE * itemsize(dtype) + page_bytes, 0, 2);
                }
                const vec key = load(keys[j], d * PAGE, LANES, dtype);
                UNROLL for (int i = 0; i < queries; i++) {
                    sums[i][j] = fmadd(splat(tile->queries[i][d]), key, sums[i][j]);
                }
            }
        }
        UNROLL for (int i = 0; i < queries; i++) memcpy(scores[i] + first, sums[i], sizeof sums[i]);
    }
}

// Return the largest lane. No lane is NaN.
INLINE float max_lane(vec values) {
#if defined(__AVX512F__)
    return _mm512_reduce_max_ps(values);
#else
    float largest = values[0];
    for (int lane = 1; lane < LANES; lane++)
        largest = values[lane] > largest ? values[lane] : largest;
    return largest;
#endif
}

// Turn scores into unnormalized weights, which are zero outside [start, length). Scores from
// `length` on come from unused KV slots, and may hold any value.
__attribute__((noinline)) static void softmax(float *scores, i64 start, i64 length, i64 max_length,
                                              i64 dim, float *partial) {
    const float scale = 1 / sqrtf((float)dim);
    vec maxima = splat(-INFINITY), totals = splat(0);
    for (i64 i = 0; i < max_length; i += LANES) {
        vec values = load(scores, i, LANES, FLOAT32) * scale;
        values += values * 0.0f;  // turn an infinite score into NaN, so it cannot look masked
        values = blend(lane_ids() < (int32_t)(length - i), values, splat(-INFINITY));
        if (i < start) values = blend(lane_ids() < (int32_t)(start - i), splat(-INFINITY), values);
        maxima = blend(values > maxima, values, maxima);
        store(scores, i, LANES, FLOAT32, values);
    }
    const float max_score = max_lane(maxima);
    for (i64 i = 0; i < max_length; i += LANES) {
        const vec weights = vec_exp(load(scores, i, LANES, FLOAT32) - max_score);
        totals += weights;
        store(scores, i, LANES, FLOAT32, weights);
    }
    partial[dim] = max_score;
    partial[dim + 1] = sum_lanes(totals);
}

// Compute `vectors` vectors of weights · V from element `first`. The last has `count` elements.
INLINE void sum_values(float *partials, float weights[QUERIES][SPLIT], const struct tile *tile,
                       i64 first, i64 count, int vectors, int queries, i64 dtype) {
    vec sums[QUERIES][VECTORS] = {0};
    for (i64 page_first = 0; page_first < tile->max_length; page_first += PAGE) {
        const char *values =
            tile->pages[page_first / PAGE] + (PAGE * tile->dim + first) * itemsize(dtype);
        for (i64 token = page_first; token < min(page_first + PAGE, tile->max_length); token++) {
            UNROLL for (int j = 0; j < vectors; j++) {
                const vec value = load(values, j * LANES, count, dtype);
                UNROLL for (int i = 0; i < queries; i++) {
                    sums[i][j] = fmadd(splat(weights[i][token]), value, sums[i][j]);
                }
            }
            values += tile->dim * itemsize(dtype);
        }
    }
    UNROLL for (int i = 0; i < queries; i++) {
        UNROLL for (int j = 0; j < vectors; j++) {
            store(partials, i * (tile->dim + 2) + first + j * LANES, count, FLOAT32, sums[i][j]);
        }
    }
}

INLINE void attend_tile(float *partials, const struct tile *tile, int queries, i64 dtype) {
    _Alignas(vec) float weights[QUERIES][SPLIT];
    compute_scores(weights, tile, queries, dtype);
    for (int i = 0; i < queries; i++) {
        softmax(weights[i], tile->starts[i], tile->lengths[i], tile->max_length, tile->dim,
                partials + i * (tile->dim + 2));
    }
    i64 first = 0;
    for (; first + VECTORS * LANES <= tile->dim; first += VECTORS * LANES) {
        sum_values(partials, weights, tile, first, LANES, VECTORS, queries, dtype);
    }
    for (; first < tile->dim; first += LANES) {
        sum_values(partials, weights, tile, first, tile->dim - first, 1, queries, dtype);
    }
}

// Instantiate `attend_tile` for each query count and dtype, and run the matching instance.
static void dispatch_tile(float *partials, const struct tile *tile, i64 queries, i64 dtype) {
    UNROLL for (int count = 1; count <= QUERIES; count++) {
        UNROLL for (i64 constant = FLOAT32; constant <= FLOAT16; constant++) {
            if (count == queries && constant == dtype) attend_tile(partials, tile, count, constant);
        }
    }
}

static i64 seq_id(const struct attention *args, i64 row) {
    return args->seq_ids ? args->seq_ids[row] : row;
}

static i64 window_start(const struct attention *args, i64 row) {
    return args->window ? max(args->positions[row] + 1 - args->window, 0) : 0;
}

static i64 first_split(const struct attention *args, i64 row) {
    return window_start(args, row) / SPLIT;
}

static i64 split_count(const struct attention *args, i64 row) {
    return args->positions[row] / SPLIT + 1 - first_split(args, row);
}

// Compute one split's partials for the query heads of `kv_head`, in rows that end in the same page.
static void attend_split(float *partials, const struct attention *args, i64 row, i64 rows,
                         i64 kv_head, i64 split) {
    const i64 dim = args->cache.head_dim, kv_heads = args->cache.kv_heads,
              group = args->heads / kv_heads;
    const int32_t *pages = args->page_table + seq_id(args, row) * args->table_width;
    struct tile tile = {.dim = dim};
    for (i64 i = 0; i < SPLIT / PAGE && split * SPLIT + i * PAGE <= args->positions[row]; i++) {
        tile.pages[i] = page_keys(&args->cache, pages[split * (SPLIT / PAGE) + i], kv_head);
    }
    for (i64 first = 0; first < rows * group; first += QUERIES) {
        const i64 count = min(QUERIES, rows * group - first);
        for (i64 i = 0; i < count; i++) {
            const i64 query_row = row + (first + i) / group;
            const i64 head = kv_head * group + (first + i) % group;
            tile.queries[i] = args->qkv + (query_row * (args->heads + 2 * kv_heads) + head) * dim;
            tile.starts[i] = window_start(args, query_row) - split * SPLIT;
            tile.max_length = tile.lengths[i] =
                min(args->positions[query_row] + 1 - split * SPLIT, SPLIT);
        }
        tile.prefetch = first == 0;
        dispatch_tile(partials + first * partial_size(args), &tile, count, args->cache.dtype);
    }
}

static void merge_partial(float *total, const float *next, i64 dim) {
    const float max_score = next[dim] > total[dim] ? next[dim] : total[dim];
    const vec decays = vec_exp((vec){total[dim] - max_score, next[dim] - max_score});
    for (i64 i = 0; i < dim; i++) total[i] = total[i] * decays[0] + next[i] * decays[1];
    total[dim] = max_score;
    total[dim + 1] = total[dim + 1] * decays[0] + next[dim + 1] * decays[1];
}

static void write_output(const struct attention *args, i64 row, i64 head, const float *total) {
    const i64 dim = args->cache.head_dim;
    for (i64 i = 0; i < dim; i += LANES) {
        const vec values = load(total, i, dim - i, FLOAT32) / total[dim + 1];
        store(args->out, (row * args->heads + head) * dim + i, dim - i, args->out_dtype, values);
    }
}

// Return the largest split count in the batch if each split should be a task, and otherwise 0.
static i64 parallel_splits(const struct launch *launch) {
    const struct attention *args = launch->args;
    if (launch->threads == 1 || launch->rows * args->cache.kv_heads >= 8 * launch->threads)
        return 0;
    i64 splits = 0;
    for (i64 row = 0; row < launch->rows; row++) splits = max(splits, split_count(args, row));
    return splits > 1 && launch->rows * args->heads * splits <= args->partials_capacity ? splits
                                                                                        : 0;
}

// Return true if a row is in the same page as the previous row, so that one task takes both.
static int shares_page(const struct attention *args, i64 row) {
    return row > 0 && seq_id(args, row) == seq_id(args, row - 1) && args->positions[row] % PAGE;
}

static void attend_all_splits(const struct launch *launch, i64 row, i64 kv_head) {
    const struct attention *args = launch->args;
    const i64 group = args->heads / args->cache.kv_heads, size = partial_size(args);
    i64 rows = 1;
    while (row + rows < launch->rows && shares_page(args, row + rows)) rows++;
    float totals[rows * group * size], next[rows * group * size];
    attend_split(totals, args, row, rows, kv_head, first_split(args, row));
    for (i64 split = first_split(args, row) + 1; split <= args->positions[row] / SPLIT; split++) {
        attend_split(next, args, row, rows, kv_head, split);
        for (i64 i = 0; i < rows * group; i++) {
            if (split == first_split(args, row + i / group)) {  // the row's window starts here
                memcpy(totals + i * size, next + i * size, size * sizeof(float));
            } else {
                merge_partial(totals + i * size, next + i * size, args->cache.head_dim);
            }
        }
    }
    for (i64 i = 0; i < rows * group; i++) {
        write_output(args, row + i / group, kv_head * group + i % group, totals + i * size);
    }
}

static struct plan attention_plan(const struct launch *launch) {
    const struct attention *args = launch->args;
    return (struct plan){launch->rows * max(1, parallel_splits(launch)) * args->cache.kv_heads, 1,
                         1};
}

static void attention_run(const struct launch *launch, i64 first, i64 stop) {
    const struct attention *args = launch->args;
    const i64 kv_heads = args->cache.kv_heads, splits = parallel_splits(launch);
    for (i64 task = first; task < stop; task++) {
        const i64 kv_head = task % kv_heads, index = task / kv_heads;
        if (!splits) {
            const i64 row = launch->rows - 1 - index;  // a prompt's last rows take longest
            if (!shares_page(args, row)) attend_all_splits(launch, row, kv_head);
        } else if (index % splits < split_count(args, index / splits)) {
            const i64 row = index / splits;
            float *partials = args->partials + task * (args->heads / kv_heads) * partial_size(args);
            attend_split(partials, args, row, 1, kv_head, first_split(args, row) + index % splits);
        }
    }
}

KERNEL(attention);

struct attention_merge {
    struct attention attention;
};

static struct plan attention_merge_plan(const struct launch *launch) {
    const struct attention *args = launch->args;
    const i64 splits = parallel_splits(launch);
    return elementwise_plan(splits ? launch->rows * args->heads : 0,
                            max(1, splits) * partial_size(args));
}

static void attention_merge_run(const struct launch *launch, i64 first, i64 stop) {
    const struct attention *args = launch->args;
    const i64 splits = parallel_splits(launch), split_stride = args->heads * partial_size(args);
    for (i64 task = first; task < stop; task++) {
        const i64 row = task / args->heads, head = task % args->heads;
        float *total = args->partials + row * splits * split_stride + head * partial_size(args);
        for (i64 split = 1; split < split_count(args, row); split++) {
            merge_partial(total, total + split * split_stride, args->cache.head_dim);
        }
        write_output(args, row, head, total);
    }
}

KERNEL(attention_merge);
