// The gated delta net, for decode and prefill alike. `server/layers/delta_net.py` has the rule.
//
// A piece takes one head through a sequence's tokens in turn, so no result depends on where a
// prompt was cut into chunks. A decode reads and writes its state once, and a prefill keeps it in
// the cache.

#include <math.h>

#include "simd.h"

struct delta_net {
    word key_heads, value_heads, key_dim, value_dim, taps;
    word chunks;                  // they follow the sequences of one row
    const int32_t *chunk_starts;  // from the first one's start, and their end
    const int32_t *reads;         // by sequence: the slot with the state before it, or -1
    const int32_t *writes;        // by row: the slot for the state after it, or 0
    float *states;
    const float *qkvz;
    float *mixed;  // each row's channels after the convolution: every q, every k, every v
};

struct rows {
    word first, stop;
};

INLINE word channels(const struct delta_net *n) {
    return 2 * n->key_heads * n->key_dim + n->value_heads * n->value_dim;
}

INLINE word qkvz_width(const struct delta_net *n) {
    return channels(n) + n->value_heads * n->value_dim;
}

INLINE word matrices_size(const struct delta_net *n) {
    return n->value_heads * n->key_dim * n->value_dim;
}

INLINE float *slot_at(const struct delta_net *n, word slot) {
    return n->states + slot * (matrices_size(n) + (n->taps - 1) * channels(n));
}

INLINE word decodes(const struct delta_net *n, word rows) {
    return rows - (n->chunks ? n->chunk_starts[n->chunks] : 0);
}

// A sequence of one row that reads no slot goes on from the one before, which takes that row too.
static struct rows rows_of(const struct delta_net *n, word rows, word sequence) {
    const word top = decodes(n, rows), chunk = sequence - top;
    if (chunk < 0) {
        word stop = sequence + 1;
        while (stop < top && n->reads[stop] < 0) stop++;
        return (struct rows){sequence, stop};
    }
    return (struct rows){top + n->chunk_starts[chunk], top + n->chunk_starts[chunk + 1]};
}

// Where a value head's v, z, b or a lies, from the first head's. Key heads are `step` apart.
INLINE word value_column(const struct delta_net *n, word head, word step, word size) {
    const word group = n->value_heads / n->key_heads;
    return head / group * step + head % group * size;
}

static float sum_squares(const float *x, word size) {
    vec squares = splat(0);
    for (word i = 0; i < size; i += LANES) {
        const vec values = load(x, i, size - i, FLOAT32);
        squares = multiply_add(values, values, squares);
    }
    return sum_lanes(squares);
}

// The causal convolution and SiLU, after which each q and k is scaled to a length of 1.
struct delta_conv {
    struct delta_net net;
    const void *weight;  // [channels, taps]
    word dtype;
    word qk_step, k, v, vz_step;  // `Columns` in Python
};

struct head {
    word channel;  // its first, in the convolution's order
    word column;   // the same, in `qkvz`
    word size;
    word is_value;
};

static struct head conv_head(const struct delta_conv *a, word index) {
    const word keys = a->net.key_heads, key_dim = a->net.key_dim, dim = a->net.value_dim;
    if (index < 2 * keys) {
        const word column = index / keys * a->k + index % keys * a->qk_step;
        return (struct head){index * key_dim, column, key_dim, 0};
    }
    const word head = index - 2 * keys, column = value_column(&a->net, head, a->vz_step, dim);
    return (struct head){2 * keys * key_dim + head * dim, a->v + column, dim, 1};
}

// `weights` is [taps, the head's size].
static void convolve(const struct delta_net *n, struct head head, const float *weights,
                     struct rows rows, word read) {
    const word taps = n->taps, size = head.size, width = channels(n);
    const word history = matrices_size(n) + head.channel;
    const float *window[taps];
    float earlier[taps][size];  // a copy, since any row may write the slot that was read
    for (word tap = 1; tap < taps; tap++) {
        const float *stored = slot_at(n, read) + history + (tap - 1) * width;
        window[tap] = memcpy(earlier[tap], stored, size * sizeof(float));
    }
    for (word row = rows.first; row < rows.stop; row++) {
        for (word tap = 1; tap < taps; tap++) window[tap - 1] = window[tap];
        window[taps - 1] = n->qkvz + row * qkvz_width(n) + head.column;
        float *out = n->mixed + row * width + head.channel;
        for (word i = 0; i < size; i += LANES) {
            vec sum = splat(0);
            for (word tap = 0; tap < taps; tap++) {
                const vec weight = load(weights, tap * size + i, size - i, FLOAT32);
                sum = multiply_add(weight, load(window[tap], i, size - i, FLOAT32), sum);
            }
            store(out, i, size - i, FLOAT32, sum * sigmoid(sum));
        }
        if (!head.is_value) {
            const float scale = 1 / sqrtf(sum_squares(out, size) + 1e-6f);
            for (word i = 0; i < size; i++) out[i] *= scale;
        }
        for (word tap = 1; n->writes[row] && tap < taps; tap++) {
            float *target = slot_at(n, n->writes[row]) + history + (tap - 1) * width;
            memcpy(target, window[tap], size * sizeof(float));
        }
    }
}

// A piece is one head of every sequence, so that its weights are transposed once.
static struct split delta_conv_split(const struct launch *launch) {
    const struct delta_net *n = launch->arguments;
    return light_split(2 * n->key_heads + n->value_heads, launch->rows * n->taps * n->key_dim);
}

static void delta_conv_run(const struct launch *launch, word first, word stop) {
    const struct delta_conv a = *(const struct delta_conv *)launch->arguments;
    const word taps = a.net.taps, sequences = decodes(&a.net, launch->rows) + a.net.chunks;
    for (word piece = first; piece < stop; piece++) {
        const struct head head = conv_head(&a, piece);
        const word count = head.size * taps;
        float stored[count], weights[count];
        for (word i = 0; i < count; i += LANES) {
            const vec values = load(a.weight, head.channel * taps + i, count - i, a.dtype);
            store(stored, i, count - i, FLOAT32, values);
        }
        for (word tap = 0; tap < taps; tap++) {
            for (word i = 0; i < head.size; i++)
                weights[tap * head.size + i] = stored[i * taps + tap];
        }
        for (word sequence = 0; sequence < sequences; sequence++) {
            if (a.net.reads[sequence] < 0) continue;
            const struct rows rows = rows_of(&a.net, launch->rows, sequence);
            convolve(&a.net, head, weights, rows, a.net.reads[sequence]);
        }
    }
}

KERNEL(delta_conv);

// The recurrence, and the gated norm of its output.
struct delta_rule {
    struct delta_net net;
    void *out;
    word out_dtype;
    const float *ba;
    word a, ba_step;
    const float *a_log, *dt_bias, *norm;
    double eps;
    word z, vz_step;
};

// The columns of S do not mix. So a head's is stored as tiles, [key_dim, TILE] and then any
// columns that are left one vector at a time, and each stays in L1 for all of a chunk's tokens.
enum { VECTORS = 4, TILE = VECTORS * LANES, PREFETCH_FLOATS = 1024 };

struct token {
    const float *q, *k;
    float *v;  // the tile's columns, which become its outputs
    float decay, beta;
};

// One token through a tile of `vectors` vectors, each of `count` elements. `to` may be `from`.
INLINE void step(float *to, const float *from, struct token t, word key_dim, int vectors,
                 word count) {
    const word width = vectors * count;
    vec deltas[VECTORS] = {0}, outputs[VECTORS] = {0};
    for (word i = 0; i < key_dim; i++) {
        UNROLL for (int j = 0; j < vectors; j++) {
            __builtin_prefetch(from + i * width + j * count + PREFETCH_FLOATS);
            const vec s = load(from, i * width + j * count, count, FLOAT32);
            deltas[j] = multiply_add(splat(t.k[i]), s, deltas[j]);
        }
    }
    UNROLL for (int j = 0; j < vectors; j++) {
        deltas[j] = (load(t.v, j * count, count, FLOAT32) - deltas[j] * t.decay) * t.beta;
    }
    for (word i = 0; i < key_dim; i++) {
        const vec k = splat(t.k[i]), q = splat(t.q[i]);
        UNROLL for (int j = 0; j < vectors; j++) {
            const word at = i * width + j * count;
            const vec s = multiply_add(k, deltas[j], load(from, at, count, FLOAT32) * t.decay);
            store(to, at, count, FLOAT32, s);
            outputs[j] = multiply_add(q, s, outputs[j]);
        }
    }
    const float scale = 1 / sqrtf((float)key_dim);
    UNROLL for (int j = 0; j < vectors; j++) {
        store(t.v, j * count, count, FLOAT32, outputs[j] * scale);
    }
}

// An infinite gate must not pass for one that is wide open, or verification would miss it.
INLINE float nan_if_infinite(float x) { return x + x * 0.0f; }

static struct token token_at(const struct delta_rule *a, word row, word head) {
    const struct delta_net *n = &a->net;
    const word keys = n->key_heads * n->key_dim, key_head = head / (n->value_heads / n->key_heads);
    float *mixed = n->mixed + row * channels(n);
    const float *b = a->ba + row * 2 * n->value_heads + value_column(n, head, a->ba_step, 1);
    const float time = nan_if_infinite(b[a->a] + a->dt_bias[head]);
    const float softplus = time > 20 ? time : log1pf(expf(time));
    const float rate = expf(nan_if_infinite(a->a_log[head]));
    return (struct token){
        .q = mixed + key_head * n->key_dim,
        .k = mixed + keys + key_head * n->key_dim,
        .v = mixed + 2 * keys + head * n->value_dim,
        // Below this the old state is lost in rounding, and its products would be slow subnormals.
        .decay = rate * softplus > 40 ? 0 : expf(-rate * softplus),
        .beta = 1 / (1 + expf(-nan_if_infinite(*b))),
    };
}

static void gated_norm(const struct delta_rule *a, word row, word head) {
    const struct delta_net *n = &a->net;
    const word dim = n->value_dim, first = (row * n->value_heads + head) * dim;
    const float *x = n->mixed + (row + 1) * channels(n) - (n->value_heads - head) * dim;
    const float *z = n->qkvz + row * qkvz_width(n) + a->z + value_column(n, head, a->vz_step, dim);
    const float scale = 1 / sqrtf(sum_squares(x, dim) / (float)dim + (float)a->eps);
    for (word i = 0; i < dim; i += LANES) {
        const vec normed =
            load(x, i, dim - i, FLOAT32) * scale * load(a->norm, i, dim - i, FLOAT32);
        const vec gate = load(z, i, dim - i, FLOAT32);
        store(a->out, first + i, dim - i, a->out_dtype, normed * gate * sigmoid(gate));
    }
}

static void run_head(const struct delta_rule *a, struct rows rows, word read, word head) {
    const struct delta_net *n = &a->net;
    _Alignas(vec) float scratch[n->key_dim * TILE];
    for (word column = 0, width; column < n->value_dim; column += width) {
        const word left = n->value_dim - column, at = (head * n->value_dim + column) * n->key_dim;
        width = left >= TILE ? TILE : min(left, LANES);
        // Slot 0 is all zeros, and mapping its pages would cost the first token milliseconds.
        const float *from =
            read ? slot_at(n, read) + at : memset(scratch, 0, n->key_dim * width * sizeof(float));
        for (word row = rows.first; row < rows.stop; row++) {
            float *to = n->writes[row] ? slot_at(n, n->writes[row]) + at : scratch;
            struct token token = token_at(a, row, head);
            token.v += column;
            width == TILE ? step(to, from, token, n->key_dim, VECTORS, LANES)
                          : step(to, from, token, n->key_dim, 1, width);
            from = to;
        }
    }
    for (word row = rows.first; row < rows.stop; row++) gated_norm(a, row, head);
}

// A piece is one value head of one sequence.
static struct split delta_rule_split(const struct launch *launch) {
    const struct delta_net *n = launch->arguments;
    return (struct split){(decodes(n, launch->rows) + n->chunks) * n->value_heads, 4, 1};
}

static void delta_rule_run(const struct launch *launch, word first, word stop) {
    const struct delta_rule a = *(const struct delta_rule *)launch->arguments;
    const word last = decodes(&a.net, launch->rows) + a.net.chunks - 1;
    for (word piece = first; piece < stop; piece++) {
        const word sequence = last - piece / a.net.value_heads;  // the chunks take longest
        if (a.net.reads[sequence] < 0) continue;
        const struct rows rows = rows_of(&a.net, launch->rows, sequence);
        run_head(&a, rows, a.net.reads[sequence], piece % a.net.value_heads);
    }
}

KERNEL(delta_rule);
