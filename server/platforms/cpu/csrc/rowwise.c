// The steps between a layer's matmuls. Each works on one row at a time, in float32.

#include <math.h>

#include "cache.h"
#include "simd.h"

// A row of the table for each token, or zeros if another rank has that row.
struct embedding {
    float *out;
    const int32_t *tokens;
    const void *table;
    word dtype;
    word width;
    word first_token;
    word height;
};

static struct split embedding_split(const struct launch *launch) {
    return light_split(launch->rows, ((const struct embedding *)launch->arguments)->width);
}

static void embedding_run(const struct launch *launch, word first, word stop) {
    const struct embedding a = *(const struct embedding *)launch->arguments;
    for (word row = first; row < stop; row++) {
        const word index = a.tokens[row] - a.first_token;
        const int is_ours = index >= 0 && index < a.height;
        for (word i = 0; i < a.width; i += LANES) {
            vec values = splat(0);
            if (is_ours) values = load(a.table, index * a.width + i, a.width - i, a.dtype);
            store(a.out, row * a.width + i, a.width - i, FLOAT32, values);
        }
    }
}

KERNEL(embedding);

// Each row of x goes to the row of the table that its index names.
struct scatter_rows {
    void *table;
    word dtype;
    const int32_t *indices;
    const void *x;
    word x_dtype;
    word width;
};

static struct split scatter_rows_split(const struct launch *launch) {
    return light_split(launch->rows, ((const struct scatter_rows *)launch->arguments)->width);
}

static void scatter_rows_run(const struct launch *launch, word first, word stop) {
    const struct scatter_rows a = *(const struct scatter_rows *)launch->arguments;
    for (word row = first; row < stop; row++) {
        for (word i = 0; i < a.width; i += LANES) {
            const vec values = load(a.x, row * a.width + i, a.width - i, a.x_dtype);
            store(a.table, a.indices[row] * a.width + i, a.width - i, a.dtype, values);
        }
    }
}

KERNEL(scatter_rows);

struct norm {
    const void *weight;
    word dtype;
    double eps;
    double offset;  // added to the weight
};

static void rms_norm(void *out, word out_dtype, const float *x, word width, struct norm norm) {
    vec squares = splat(0);
    for (word i = 0; i < width; i += LANES) {
        const vec values = load(x, i, width - i, FLOAT32);
        squares = multiply_add(values, values, squares);
    }
    const float scale = 1 / sqrtf(sum_lanes(squares) / (float)width + (float)norm.eps);
    for (word i = 0; i < width; i += LANES) {
        const vec weight = load(norm.weight, i, width - i, norm.dtype) + (float)norm.offset;
        store(out, i, width - i, out_dtype, load(x, i, width - i, FLOAT32) * scale * weight);
    }
}

// Adds x, if there is one, to the residual in place, and gives the norm of the sum.
struct add_rms_norm {
    char *out;
    word out_dtype;
    const float *x;
    float *residual;
    word width;
    struct norm norm;
};

static struct split add_rms_norm_split(const struct launch *launch) {
    return light_split(launch->rows, ((const struct add_rms_norm *)launch->arguments)->width);
}

static void add_rms_norm_run(const struct launch *launch, word first, word stop) {
    const struct add_rms_norm a = *(const struct add_rms_norm *)launch->arguments;
    for (word row = first; row < stop; row++) {
        const word start = row * a.width, end = start + a.width;
        for (word i = start; a.x && i < end; i += LANES) {
            const vec sum = load(a.residual, i, end - i, FLOAT32) + load(a.x, i, end - i, FLOAT32);
            store(a.residual, i, end - i, FLOAT32, sum);
        }
        char *out = a.out + start * size_of(a.out_dtype);
        rms_norm(out, a.out_dtype, a.residual + start, a.width, a.norm);
    }
}

KERNEL(add_rms_norm);

// SiLU of the first half of each row, times its second half.
struct silu_mul {
    void *out;
    word out_dtype;
    const float *gate_up;
    word width;    // of the output
    word per_row;  // rows here for each of the batch: with experts, one for each that it chose
};

static struct split silu_mul_split(const struct launch *launch) {
    const struct silu_mul *a = launch->arguments;
    return light_split(launch->rows * a->per_row, 2 * a->width);
}

static void silu_mul_run(const struct launch *launch, word first, word stop) {
    const struct silu_mul a = *(const struct silu_mul *)launch->arguments;
    for (word row = first; row < stop; row++) {
        for (word i = 0; i < a.width; i += LANES) {
            const vec gate = load(a.gate_up, 2 * row * a.width + i, a.width - i, FLOAT32);
            const vec up = load(a.gate_up, (2 * row + 1) * a.width + i, a.width - i, FLOAT32);
            store(a.out, row * a.width + i, a.width - i, a.out_dtype, gate * sigmoid(gate) * up);
        }
    }
}

KERNEL(silu_mul);

// For each token, the cosines of its angles and then their sines.
struct rope_table {
    float *out;
    const int32_t *positions;
    const float *frequencies;
    word pairs;
    double scale;
};

static struct split rope_table_split(const struct launch *launch) {
    return light_split(launch->rows, 32 * ((const struct rope_table *)launch->arguments)->pairs);
}

static void rope_table_run(const struct launch *launch, word first, word stop) {
    const struct rope_table a = *(const struct rope_table *)launch->arguments;
    for (word row = first; row < stop; row++) {
        float *out = a.out + row * 2 * a.pairs;
        for (word i = 0; i < a.pairs; i++) {
            const float angle = (float)a.positions[row] * a.frequencies[i];
            out[i] = cosf(angle) * (float)a.scale;
            out[a.pairs + i] = sinf(angle) * (float)a.scale;
        }
    }
}

KERNEL(rope_table);

// Norms and rotates queries and keys in place, and writes keys and values to the cache.
struct rope_and_store {
    float *qkv;
    const float *table;
    word pairs;  // the dimensions past twice this many do not turn
    const int32_t *slots;
    word heads;
    struct cache cache;
    struct norm q_norm, k_norm;  // with no weight, there is none
};

static void rotate(float *head, const float *table, word pairs) {
    for (word i = 0; i < pairs; i += LANES) {
        const word count = pairs - i;
        const vec cos = load(table, i, count, FLOAT32),
                  sin = load(table, pairs + i, count, FLOAT32);
        const vec low = load(head, i, count, FLOAT32), high = load(head, pairs + i, count, FLOAT32);
        store(head, i, count, FLOAT32, low * cos - high * sin);
        store(head, pairs + i, count, FLOAT32, high * cos + low * sin);
    }
}

static void store_head(const struct cache *cache, word slot, word kv_head, const float *key,
                       const float *value) {
    const word dim = cache->head_dim, dtype = cache->dtype, size = size_of(dtype);
    char *keys = keys_in(cache, slot / PAGE, kv_head), *values = keys + key_bytes(cache);
    for (word i = 0; i < dim; i += LANES) {
        store(values, slot % PAGE * dim + i, dim - i, dtype, load(value, i, dim - i, FLOAT32));
        char converted[sizeof(vec)];
        store(converted, 0, LANES, dtype, load(key, i, dim - i, FLOAT32));
        for (word lane = 0; lane < min(LANES, dim - i); lane++) {
            char *target = keys + ((i + lane) * PAGE + slot % PAGE) * size;
            size == 2 ? memcpy(target, converted + lane * 2, 2)
                      : memcpy(target, converted + lane * 4, 4);
        }
    }
}

// A piece is one KV head of PAGE rows, so that threads seldom write to the same line of keys.
static struct split rope_and_store_split(const struct launch *launch) {
    const struct rope_and_store *a = launch->arguments;
    return (struct split){ceil_div(launch->rows, PAGE) * a->cache.kv_heads, 1, 1};
}

static void rope_and_store_run(const struct launch *launch, word first, word stop) {
    const struct rope_and_store a = *(const struct rope_and_store *)launch->arguments;
    const word dim = a.cache.head_dim, kv_heads = a.cache.kv_heads, group = a.heads / kv_heads;
    for (word piece = first; piece < stop; piece++) {
        const word kv_head = piece % kv_heads, top = piece / kv_heads * PAGE;
        for (word row = top; row < min(top + PAGE, launch->rows); row++) {
            float *heads = a.qkv + row * (a.heads + 2 * kv_heads) * dim;
            float *key = heads + (a.heads + kv_head) * dim;
            for (word member = 0; member <= group; member++) {
                float *head = member < group ? heads + (kv_head * group + member) * dim : key;
                const struct norm norm = member < group ? a.q_norm : a.k_norm;
                if (norm.weight) rms_norm(head, FLOAT32, head, dim, norm);
                rotate(head, a.table + row * 2 * a.pairs, a.pairs);
            }
            store_head(&a.cache, a.slots[row], kv_head, key, key + kv_heads * dim);
        }
    }
}

KERNEL(rope_and_store);
