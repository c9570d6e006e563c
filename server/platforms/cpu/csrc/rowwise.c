// The operations between a layer's matmuls. Each handles one row at a time, in float32.

#include <math.h>

#include "cache.h"
#include "simd.h"

// Look up each token's row of the table. A token in another rank's shard gets zeros.
struct embedding {
    float *out;
    const int32_t *input_ids;
    const void *table;
    i64 dtype;
    i64 width;
    i64 vocab_start;
    i64 height;
};

static struct plan embedding_plan(const struct launch *launch) {
    return elementwise_plan(launch->rows, ((const struct embedding *)launch->args)->width);
}

static void embedding_run(const struct launch *launch, i64 first, i64 stop) {
    const struct embedding args = *(const struct embedding *)launch->args;
    for (i64 row = first; row < stop; row++) {
        const i64 index = args.input_ids[row] - args.vocab_start;
        const int is_local = index >= 0 && index < args.height;
        for (i64 i = 0; i < args.width; i += LANES) {
            vec values = splat(0);
            if (is_local)
                values = load(args.table, index * args.width + i, args.width - i, args.dtype);
            store(args.out, row * args.width + i, args.width - i, FLOAT32, values);
        }
    }
}

KERNEL(embedding);

// table[indices[i]] = x[i]
struct scatter_rows {
    void *table;
    i64 dtype;
    const int32_t *indices;
    const void *x;
    i64 x_dtype;
    i64 width;
};

static struct plan scatter_rows_plan(const struct launch *launch) {
    return elementwise_plan(launch->rows, ((const struct scatter_rows *)launch->args)->width);
}

static void scatter_rows_run(const struct launch *launch, i64 first, i64 stop) {
    const struct scatter_rows args = *(const struct scatter_rows *)launch->args;
    for (i64 row = first; row < stop; row++) {
        for (i64 i = 0; i < args.width; i += LANES) {
            const vec values = load(args.x, row * args.width + i, args.width - i, args.x_dtype);
            store(args.table, args.indices[row] * args.width + i, args.width - i, args.dtype,
                  values);
        }
    }
}

KERNEL(scatter_rows);

struct norm {
    const void *weight;
    i64 dtype;
    double eps;
    double offset;  // added to the weight
};

static void rms_norm(void *out, i64 out_dtype, const float *x, i64 width, struct norm norm) {
    vec squares = splat(0);
    for (i64 i = 0; i < width; i += LANES) {
        const vec values = load(x, i, width - i, FLOAT32);
        squares = fmadd(values, values, squares);
    }
    const float scale = 1 / sqrtf(sum_lanes(squares) / (float)width + (float)norm.eps);
    for (i64 i = 0; i < width; i += LANES) {
        const vec weight = load(norm.weight, i, width - i, norm.dtype) + (float)norm.offset;
        store(out, i, width - i, out_dtype, load(x, i, width - i, FLOAT32) * scale * weight);
    }
}

struct add_rows {
    float *target;
    const float *x;
    i64 width;
    i64 x_stride;
};

static struct plan add_rows_plan(const struct launch *launch) {
    return elementwise_plan(launch->rows, ((const struct add_rows *)launch->args)->width);
}

static void add_rows_run(const struct launch *launch, i64 first, i64 stop) {
    const struct add_rows args = *(const struct add_rows *)launch->args;
    for (i64 row = first; row < stop; row++) {
        for (i64 i = 0; i < args.width; i++) {
            args.target[row * args.width + i] += args.x[row * args.x_stride + i];
        }
    }
}

KERNEL(add_rows);

// Add x, unless it is NULL, to the residual in place, and write the RMS norm of the sum.
struct add_rms_norm {
    char *out;
    i64 out_dtype;
    const float *x;
    float *residual;
    i64 width;
    struct norm norm;
};

static struct plan add_rms_norm_plan(const struct launch *launch) {
    return elementwise_plan(launch->rows, ((const struct add_rms_norm *)launch->args)->width);
}

static void add_rms_norm_run(const struct launch *launch, i64 first, i64 stop) {
    const struct add_rms_norm args = *(const struct add_rms_norm *)launch->args;
    for (i64 row = first; row < stop; row++) {
        const i64 start = row * args.width, end = start + args.width;
        for (i64 i = start; args.x && i < end; i += LANES) {
            const vec sum =
                load(args.residual, i, end - i, FLOAT32) + load(args.x, i, end - i, FLOAT32);
            store(args.residual, i, end - i, FLOAT32, sum);
        }
        char *out = args.out + start * itemsize(args.out_dtype);
        rms_norm(out, args.out_dtype, args.residual + start, args.width, args.norm);
    }
}

KERNEL(add_rms_norm);

// out = silu(gate) * up, where gate and up are the two halves of a row.
struct silu_mul {
    void *out;
    i64 out_dtype;
    const float *gate_up;
    i64 width;           // of the output
    i64 rows_per_token;  // top_k for experts, and otherwise 1
};

static struct plan silu_mul_plan(const struct launch *launch) {
    const struct silu_mul *args = launch->args;
    return elementwise_plan(launch->rows * args->rows_per_token, 2 * args->width);
}

static void silu_mul_run(const struct launch *launch, i64 first, i64 stop) {
    const struct silu_mul args = *(const struct silu_mul *)launch->args;
    for (i64 row = first; row < stop; row++) {
        for (i64 i = 0; i < args.width; i += LANES) {
            const vec gate = load(args.gate_up, 2 * row * args.width + i, args.width - i, FLOAT32);
            const vec up =
                load(args.gate_up, (2 * row + 1) * args.width + i, args.width - i, FLOAT32);
            store(args.out, row * args.width + i, args.width - i, args.out_dtype,
                  gate * sigmoid(gate) * up);
        }
    }
}

KERNEL(silu_mul);

// Write the cosines and then the sines of each token's RoPE angles.
struct rope_table {
    float *out;
    const int32_t *positions;
    const float *inv_freq;
    i64 pairs;
    double scale;
    const int32_t
        *axes;  // if not NULL, a row has three positions, and this picks one for each pair
};

static struct plan rope_table_plan(const struct launch *launch) {
    return elementwise_plan(launch->rows, 32 * ((const struct rope_table *)launch->args)->pairs);
}

static void rope_table_run(const struct launch *launch, i64 first, i64 stop) {
    const struct rope_table args = *(const struct rope_table *)launch->args;
    for (i64 row = first; row < stop; row++) {
        float *out = args.out + row * 2 * args.pairs;
        for (i64 i = 0; i < args.pairs; i++) {
            const i64 index = args.axes ? 3 * row + args.axes[i] : row;
            const float angle = (float)args.positions[index] * args.inv_freq[i];
            out[i] = cosf(angle) * (float)args.scale;
            out[args.pairs + i] = sinf(angle) * (float)args.scale;
        }
    }
}

KERNEL(rope_table);

// Normalize and rotate queries and keys in place, and write keys and values to the cache.
struct rope_and_store {
    float *qkv;
    const float *cos_sin;
    i64 pairs;  // only the first 2 * pairs dimensions of a head rotate
    const int32_t *slot_mapping;
    i64 heads;
    struct cache cache;
    struct norm q_norm, k_norm;  // skipped if the weight is NULL
};

static void rotate(float *head, const float *cos_sin, i64 pairs) {
    for (i64 i = 0; i < pairs; i += LANES) {
        const i64 count = pairs - i;
        const vec cos = load(cos_sin, i, count, FLOAT32),
                  sin = load(cos_sin, pairs + i, count, FLOAT32);
        const vec low = load(head, i, count, FLOAT32), high = load(head, pairs + i, count, FLOAT32);
        store(head, i, count, FLOAT32, low * cos - high * sin);
        store(head, pairs + i, count, FLOAT32, high * cos + low * sin);
    }
}

static void store_head(const struct cache *cache, i64 slot, i64 kv_head, const float *key,
                       const float *value) {
    const i64 dim = cache->head_dim, dtype = cache->dtype, size = itemsize(dtype);
    char *keys = page_keys(cache, slot / PAGE, kv_head), *values = keys + key_bytes(cache);
    for (i64 i = 0; i < dim; i += LANES) {
        store(values, slot % PAGE * dim + i, dim - i, dtype, load(value, i, dim - i, FLOAT32));
        char converted[sizeof(vec)];
        store(converted, 0, LANES, dtype, load(key, i, dim - i, FLOAT32));
        for (i64 lane = 0; lane < min(LANES, dim - i); lane++) {
            char *target = keys + ((i + lane) * PAGE + slot % PAGE) * size;
            size == 2 ? memcpy(target, converted + lane * 2, 2)
                      : memcpy(target, converted + lane * 4, 4);
        }
    }
}

// A task is one KV head of PAGE rows, so that threads seldom write to the same cache line of keys.
static struct plan rope_and_store_plan(const struct launch *launch) {
    const struct rope_and_store *args = launch->args;
    return (struct plan){ceil_div(launch->rows, PAGE) * args->cache.kv_heads, 1, 1};
}

static void rope_and_store_run(const struct launch *launch, i64 first, i64 stop) {
    const struct rope_and_store args = *(const struct rope_and_store *)launch->args;
    const i64 dim = args.cache.head_dim, kv_heads = args.cache.kv_heads,
              group = args.heads / kv_heads;
    for (i64 task = first; task < stop; task++) {
        const i64 kv_head = task % kv_heads, first_row = task / kv_heads * PAGE;
        for (i64 row = first_row; row < min(first_row + PAGE, launch->rows); row++) {
            float *heads = args.qkv + row * (args.heads + 2 * kv_heads) * dim;
            float *key = heads + (args.heads + kv_head) * dim;
            for (i64 member = 0; member <= group; member++) {
                float *head = member < group ? heads + (kv_head * group + member) * dim : key;
                const struct norm norm = member < group ? args.q_norm : args.k_norm;
                if (norm.weight) rms_norm(head, FLOAT32, head, dim, norm);
                rotate(head, args.cos_sin + row * 2 * args.pairs, args.pairs);
            }
            store_head(&args.cache, args.slot_mapping[row], kv_head, key, key + kv_heads * dim);
        }
    }
}

KERNEL(rope_and_store);
