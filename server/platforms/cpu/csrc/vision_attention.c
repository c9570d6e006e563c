// A vision tower's attention, in which every patch of an image sees every other.
//
// Each vector lane holds one query, and keys and values are broadcast. So both products are blocked
// GEMMs, the softmax needs no sum across lanes, and a query's result does not depend on which
// others share its tile. An operand takes 4 bytes: it is a float32, or a pair of bfloat16 values.

#include <math.h>

#include "grid.h"
#include "simd.h"

enum {
    PADDING = 8,  // patches and head sizes are padded with zeros to a multiple of this
    TILE_ROWS = REGISTERS == 32 ? 8 : 4,
    VECTORS = 3,
    QUERIES = VECTORS * LANES,  // in a task
    KEYS = 64,                  // in a block, whose scores stay in the L1 cache
};

// The data is [queries then keys then values, heads, padded patches, padded head_dim]. In bfloat16,
// the values of each two patches are interleaved, since a dot product sums over such pairs.
struct image_qkv {
    char *data;
    i64 dtype;  // float32, or bfloat16 if the CPU has AVX512-BF16
    i64 heads, head_dim, patches;
};

enum part { QUERY, KEY, VALUE };

INLINE i64 padded(i64 size) { return ceil_div(size, PADDING) * PADDING; }

INLINE char *patch_row(const struct image_qkv *qkv, enum part part, i64 head, i64 patch) {
    const i64 row = (part * qkv->heads + head) * padded(qkv->patches) + patch;
    return qkv->data + row * padded(qkv->head_dim) * itemsize(qkv->dtype);
}

// Rotate and store a projection's output. Queries are scaled so that the softmax has base 2.
struct store_image_qkv {
    struct image_qkv qkv;
    const float *projected;  // [rows, 3, heads, head_dim]
    const float *cos_sin;    // [positions, 2, head_dim / 4]
    struct grid grid;
};

// Element i pairs with element i + head_dim / 2. Half of the pairs turn by the patch's row, and the
// others by its column.
static void rotate(char *out, const float *x, const struct store_image_qkv *args, struct cell cell,
                   float scale) {
    const i64 pairs = args->qkv.head_dim / 4, dtype = args->qkv.dtype;
    for (i64 axis = 0; axis < 2; axis++) {
        const float *angles = args->cos_sin + (axis ? cell.column : cell.row) * 2 * pairs;
        for (i64 i = 0; i < pairs; i += LANES) {
            const i64 count = pairs - i, low = axis * pairs + i, high = low + 2 * pairs;
            const vec cosine = load(angles, i, count, FLOAT32) * scale;
            const vec sine = load(angles, pairs + i, count, FLOAT32) * scale;
            const vec a = load(x, low, count, FLOAT32), b = load(x, high, count, FLOAT32);
            store(out, low, count, dtype, a * cosine - b * sine);
            store(out, high, count, dtype, b * cosine + a * sine);
        }
    }
}

static void store_value(const struct image_qkv *qkv, i64 head, i64 patch, const float *x) {
#if defined(__AVX512BF16__)
    if (qkv->dtype == BFLOAT16) {
        char *pairs = patch_row(qkv, VALUE, head, patch & ~1);
        for (i64 i = 0; i < qkv->head_dim; i += LANES) {
            const i64 count = min(qkv->head_dim - i, LANES);
            const uvec bits = zero_extend(to_bfloat16(load(x, i, count, FLOAT32)));
            // The mask leaves the other patch's halves alone, which another thread may be writing.
            const uint32_t mask = 0x55555555u >> 2 * (LANES - count) << (patch & 1);
            _mm512_mask_storeu_epi16(pairs + 4 * i, mask, (__m512i)(bits | bits << 16));
        }
        return;
    }
#endif
    memcpy(patch_row(qkv, VALUE, head, patch), x, qkv->head_dim * sizeof(float));
}

static struct plan store_image_qkv_plan(const struct launch *launch) {
    const struct image_qkv *qkv = launch->args;
    return elementwise_plan(launch->rows, qkv->heads * qkv->head_dim / 2);
}

static void store_image_qkv_run(const struct launch *launch, i64 first, i64 stop) {
    const struct store_image_qkv *args = launch->args;
    const struct image_qkv *qkv = &args->qkv;
    const i64 size = qkv->heads * qkv->head_dim;
    const float scale = 1.44269504f / sqrtf((float)qkv->head_dim);
    for (i64 row = first; row < stop; row++) {
        const struct cell cell = cell_of(&args->grid, row);
        const i64 patch = args->grid.first + row;
        for (i64 head = 0; head < qkv->heads; head++) {
            const float *x = args->projected + row * 3 * size + head * qkv->head_dim;
            rotate(patch_row(qkv, QUERY, head, patch), x, args, cell, scale);
            rotate(patch_row(qkv, KEY, head, patch), x + size, args, cell, 1);
            store_value(qkv, head, patch, x + 2 * size);
        }
    }
}

KERNEL(store_image_qkv);

struct image_attention {
    struct image_qkv qkv;
    void *out;  // [rows, heads, head_dim], in the dtype of `qkv`
    i64 first;  // the patch in the launch's first row
};

typedef vec tile_row[VECTORS];  // one operand or one sum for each of a task's queries

// Return `b` if either is NaN.
INLINE vec vec_max(vec a, vec b) {
#if defined(__AVX512F__)
    return _mm512_max_ps(a, b);
#else
    return blend(a > b, a, b);
#endif
}

// Return 2^x for x <= 0. If the result will be rounded to bfloat16, 12 bits are enough.
INLINE vec vec_exp2(vec x, int bf16_dot) {
#if defined(__AVX512BF16__)
    if (bf16_dot) {
        x = vec_max(splat(-100), x);  // subnormal results are slow
        const vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
        vec series = fmadd(fraction, splat(0.0770671f), splat(0.2276450f));
        series = fmadd(fmadd(series, fraction, splat(0.6951168f)), fraction, splat(1));
        return _mm512_scalef_ps(series, x);
    }
#endif
    (void)bf16_dot;
    return vec_exp(x * 0.693147181f);
}

#if defined(__AVX512BF16__)
// Round to bfloat16, and put lane i of `low` and of `high` together in lane i.
INLINE vec pair_up(vec low, vec high) {
    const ivec order = lane_ids() | (lane_ids() + LANES) << 16;
    return (vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)_mm512_cvtne2ps_pbh(high, low));
}
#endif

// sums[i] += the sum over steps s of scalars[i * row_stride + s * step_stride] * vectors[s]
INLINE void multiply(tile_row sums[TILE_ROWS], const float *scalars, i64 row_stride,
                     i64 step_stride, tile_row *vectors, i64 steps, int bf16_dot) {
    i64 step = 0;
    do {
        UNROLL for (int i = 0; i < TILE_ROWS; i++) {
            const vec scalar = splat_bits(scalars + i * row_stride);
            UNROLL for (int j = 0; j < VECTORS; j++) sums[i][j] =
                accumulate(sums[i][j], scalar, vectors[step][j], bf16_dot);
        }
        scalars += step_stride;
    } while (++step < steps);
}

// The running softmax of a task's queries.
struct softmax {
    tile_row highest, total;
    tile_row decay;  // what the last block multiplied the earlier weights by
};

// Replace the scores of `count` keys by their weights, as operands. Return the number of those.
INLINE i64 weigh(struct softmax *softmax, tile_row *scores, i64 count, int bf16_dot) {
    tile_row highest, total;
    UNROLL for (int j = 0; j < VECTORS; j++) highest[j] = softmax->highest[j];
    for (i64 key = 0; key < count; key++) {
        UNROLL for (int j = 0; j < VECTORS; j++) highest[j] = vec_max(scores[key][j], highest[j]);
    }
    UNROLL for (int j = 0; j < VECTORS; j++) {
        softmax->decay[j] = vec_exp2(softmax->highest[j] - highest[j], 0);
        total[j] = softmax->total[j] * softmax->decay[j];
    }
    const i64 operands = ceil_div(count, 1 + bf16_dot);
    for (i64 operand = 0, key = 0; operand < operands; operand++, key += 1 + bf16_dot) {
        UNROLL for (int j = 0; j < VECTORS; j++) {
            vec weight = vec_exp2(scores[key][j] - highest[j], bf16_dot);
            total[j] += weight;
#if defined(__AVX512BF16__)
            if (bf16_dot) {
                vec next = splat(0);
                if (key + 1 < count) next = vec_exp2(scores[key + 1][j] - highest[j], 1);
                total[j] += next;
                weight = pair_up(weight, next);
            }
#endif
            scores[operand][j] = weight;
        }
    }
    UNROLL for (int j = 0; j < VECTORS; j++) {
        softmax->highest[j] = highest[j];
        softmax->total[j] = total[j];
    }
    return operands;
}

// Attend from `rows` rows of the launch, starting at `row`. `bf16_dot` is a compile-time constant.
INLINE void attend(const struct image_attention *args, i64 head, i64 row, i64 rows, int bf16_dot) {
    const struct image_qkv *qkv = &args->qkv;
    const i64 dim = padded(qkv->head_dim), steps = dim >> bf16_dot;
    tile_row queries[steps], out[dim], scores[KEYS];
    memset(queries, 0, sizeof queries);
    memset(out, 0, sizeof out);
    for (i64 i = 0; i < rows; i++) {
        const char *query = patch_row(qkv, QUERY, head, args->first + row + i);
        for (i64 step = 0; step < steps; step++)
            memcpy((char *)queries[step] + 4 * i, query + 4 * step, 4);
    }
    struct softmax softmax = {0};
    for (int j = 0; j < VECTORS; j++) softmax.highest[j] = splat(-INFINITY);
    for (i64 block = 0; block < qkv->patches; block += KEYS) {
        const i64 count = min(qkv->patches - block, KEYS);
        const float *keys = (const float *)patch_row(qkv, KEY, head, block);
        const float *values = (const float *)patch_row(qkv, VALUE, head, block);
        for (i64 key = 0; key < count; key += TILE_ROWS) {
            for (i64 i = 0; i < TILE_ROWS * steps; i += 16)
                __builtin_prefetch(values + key * steps + i);
            tile_row sums[TILE_ROWS] = {0};
            multiply(sums, keys + key * steps, steps, 1, queries, steps, bf16_dot);
            UNROLL for (int i = 0; i < TILE_ROWS; i++) {
                UNROLL for (int j = 0; j < VECTORS; j++) scores[key + i][j] = sums[i][j];
            }
        }
        const i64 operands = weigh(&softmax, scores, count, bf16_dot);
        for (i64 first = 0; first < dim; first += TILE_ROWS) {
            tile_row sums[TILE_ROWS];
            UNROLL for (int i = 0; i < TILE_ROWS; i++) {
                UNROLL for (int j = 0; j < VECTORS; j++) sums[i][j] =
                    out[first + i][j] * softmax.decay[j];
            }
            multiply(sums, values + first, 1, dim, scores, operands, bf16_dot);
            UNROLL for (int i = 0; i < TILE_ROWS; i++) {
                UNROLL for (int j = 0; j < VECTORS; j++) out[first + i][j] = sums[i][j];
            }
        }
    }
    for (i64 i = 0; i < rows; i++) {
        float result[dim];
        for (i64 d = 0; d < dim; d++) result[d] = out[d][i / LANES][i % LANES];
        const float total = softmax.total[i / LANES][i % LANES];
        const i64 start = ((row + i) * qkv->heads + head) * qkv->head_dim;
        for (i64 d = 0; d < qkv->head_dim; d += LANES) {
            const i64 count = qkv->head_dim - d;
            store(args->out, start + d, count, qkv->dtype, load(result, d, count, FLOAT32) / total);
        }
    }
}

// A head's tasks are consecutive, so that its keys and values stay in a thread's L2 cache.
static struct plan image_attention_plan(const struct launch *launch) {
    const i64 tiles = ceil_div(launch->rows, QUERIES);
    return (struct plan){((const struct image_qkv *)launch->args)->heads * tiles, tiles, 1};
}

static void image_attention_run(const struct launch *launch, i64 first, i64 stop) {
    const struct image_attention *args = launch->args;
    const i64 tiles = ceil_div(launch->rows, QUERIES);
    for (i64 task = first; task < stop; task++) {
        const i64 row = task % tiles * QUERIES, rows = min(launch->rows - row, QUERIES);
        if (HAS_BF16_DOT && args->qkv.dtype == BFLOAT16) {
            attend(args, task / tiles, row, rows, 1);
        } else {
            attend(args, task / tiles, row, rows, 0);
        }
    }
}

KERNEL(image_attention);
