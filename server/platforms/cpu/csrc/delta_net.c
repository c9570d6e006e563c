// The gated delta net, for both decode and prefill. `server/layers/delta_net.py` gives the formula.
//
// A task runs one head over a sequence's tokens in order, so results do not depend on how a prompt
// was chunked. Decode reads and writes the state once, and prefill keeps it in the CPU's cache.

#include <math.h>

#include "simd.h"

struct delta_net {
    i64 key_heads, value_heads, key_dim, value_dim, taps;
    i64 num_chunks;               // prefill chunks, which follow the decode rows
    const int32_t *chunk_starts;  // [num_chunks + 1], relative to the first chunk
    const int32_t *reads;         // per sequence: the state slot to start from, or -1
    const int32_t *writes;        // per row: the state slot to save to, or 0 for none
    float *states;
    const float *qkvz;
    float *mixed;  // the convolution's output for each row: all q, all k, all v
};

struct rows {
    i64 first, stop;
};

INLINE i64 channels(const struct delta_net *net) {
    return 2 * net->key_heads * net->key_dim + net->value_heads * net->value_dim;
}

INLINE i64 qkvz_width(const struct delta_net *net) {
    return channels(net) + net->value_heads * net->value_dim;
}

INLINE i64 matrices_size(const struct delta_net *net) {
    return net->value_heads * net->key_dim * net->value_dim;
}

INLINE float *state_at(const struct delta_net *net, i64 state_slot) {
    return net->states + state_slot * (matrices_size(net) + (net->taps - 1) * channels(net));
}

INLINE i64 num_decodes(const struct delta_net *net, i64 rows) {
    return rows - (net->num_chunks ? net->chunk_starts[net->num_chunks] : 0);
}

// Return a sequence's rows, including the following decode rows that continue it (reads is -1).
static struct rows sequence_rows(const struct delta_net *net, i64 rows, i64 sequence) {
    const i64 decodes = num_decodes(net, rows), chunk = sequence - decodes;
    if (chunk < 0) {
        i64 stop = sequence + 1;
        while (stop < decodes && net->reads[stop] < 0) stop++;
        return (struct rows){sequence, stop};
    }
    return (struct rows){decodes + net->chunk_starts[chunk],
                         decodes + net->chunk_starts[chunk + 1]};
}

// Return the offset of a value head's v, z, b or a from head 0's. Key heads are `step` apart.
INLINE i64 value_column(const struct delta_net *net, i64 head, i64 step, i64 size) {
    const i64 group = net->value_heads / net->key_heads;
    return head / group * step + head % group * size;
}

static float sum_squares(const float *x, i64 size) {
    vec squares = splat(0);
    for (i64 i = 0; i < size; i += LANES) {
        const vec values = load(x, i, size - i, FLOAT32);
        squares = fmadd(values, values, squares);
    }
    return sum_lanes(squares);
}

// Apply the causal convolution and SiLU, and then L2-normalize each q and k.
struct delta_conv {
    struct delta_net net;
    const void *weight;  // [channels, taps]
    i64 dtype;
    i64 qk_step, k, v, vz_step;  // `ProjectionLayout` in Python
};

struct head {
    i64 channel;  // the head's first channel in the convolution
    i64 column;   // the head's first column in `qkvz`
    i64 size;
    i64 is_value;
};

static struct head conv_head(const struct delta_conv *args, i64 index) {
    const i64 keys = args->net.key_heads, key_dim = args->net.key_dim, dim = args->net.value_dim;
    if (index < 2 * keys) {
        const i64 column = index / keys * args->k + index % keys * args->qk_step;
        return (struct head){index * key_dim, column, key_dim, 0};
    }
    const i64 head = index - 2 * keys, column = value_column(&args->net, head, args->vz_step, dim);
    return (struct head){2 * keys * key_dim + head * dim, args->v + column, dim, 1};
}

// Convolve one head over a sequence's rows. `weights` is [taps, head.size].
static void convolve(const struct delta_net *net, struct head head, const float *weights,
                     struct rows rows, i64 read_slot) {
    const i64 taps = net->taps, size = head.size, width = channels(net);
    const i64 history = matrices_size(net) + head.channel;
    const float *window[taps];
    float saved[taps][size];  // a copy, since any row may overwrite the state that was read
    for (i64 tap = 1; tap < taps; tap++) {
        const float *stored = state_at(net, read_slot) + history + (tap - 1) * width;
        window[tap] = memcpy(saved[tap], stored, size * sizeof(float));
    }
    for (i64 row = rows.first; row < rows.stop; row++) {
        for (i64 tap = 1; tap < taps; tap++) window[tap - 1] = window[tap];
        window[taps - 1] = net->qkvz + row * qkvz_width(net) + head.column;
        float *out = net->mixed + row * width + head.channel;
        for (i64 i = 0; i < size; i += LANES) {
            vec sum = splat(0);
            for (i64 tap = 0; tap < taps; tap++) {
                const vec weight = load(weights, tap * size + i, size - i, FLOAT32);
                sum = fmadd(weight, load(window[tap], i, size - i, FLOAT32), sum);
            }
            store(out, i, size - i, FLOAT32, sum * sigmoid(sum));
        }
        if (!head.is_value) {
            const float scale = 1 / sqrtf(sum_squares(out, size) + 1e-6f);
            for (i64 i = 0; i < size; i++) out[i] *= scale;
        }
        for (i64 tap = 1; net->writes[row] && tap < taps; tap++) {
            float *target = state_at(net, net->writes[row]) + history + (tap - 1) * width;
            memcpy(target, window[tap], size * sizeof(float));
        }
    }
}

// A task is one head of all sequences, so that the head's weights are transposed only once.
static struct plan delta_conv_plan(const struct launch *launch) {
    const struct delta_net *net = launch->args;
    return elementwise_plan(2 * net->key_heads + net->value_heads,
                            launch->rows * net->taps * net->key_dim);
}

static void delta_conv_run(const struct launch *launch, i64 first, i64 stop) {
    const struct delta_conv args = *(const struct delta_conv *)launch->args;
    const i64 taps = args.net.taps,
              sequences = num_decodes(&args.net, launch->rows) + args.net.num_chunks;
    for (i64 task = first; task < stop; task++) {
        const struct head head = conv_head(&args, task);
        const i64 count = head.size * taps;
        float stored[count], weights[count];
        for (i64 i = 0; i < count; i += LANES) {
            const vec values = load(args.weight, head.channel * taps + i, count - i, args.dtype);
            store(stored, i, count - i, FLOAT32, values);
        }
        for (i64 tap = 0; tap < taps; tap++) {
            for (i64 i = 0; i < head.size; i++)
                weights[tap * head.size + i] = stored[i * taps + tap];
        }
        for (i64 sequence = 0; sequence < sequences; sequence++) {
            if (args.net.reads[sequence] < 0) continue;
            const struct rows rows = sequence_rows(&args.net, launch->rows, sequence);
            convolve(&args.net, head, weights, rows, args.net.reads[sequence]);
        }
    }
}

KERNEL(delta_conv);

// Run the recurrence, and apply the gated norm to its output.
struct delta_rule {
    struct delta_net net;
    void *out;
    i64 out_dtype;
    const float *ba;
    i64 a_column, ba_step;
    const float *a_log, *dt_bias, *norm;
    double eps;
    i64 z, vz_step;
};

// The columns of the state S are independent. So a head's S is stored as tiles of [key_dim, TILE],
// followed by any remaining columns in vectors, and a tile stays in L1 for a whole chunk.
enum { VECTORS = 4, TILE = VECTORS * LANES, PREFETCH_FLOATS = 1024 };

struct token {
    const float *q, *k;
    float *v;  // the tile's columns, overwritten with its outputs
    float decay, beta;
};

// Advance a tile of `vectors` vectors of `count` elements by a token. `target` may equal `source`.
INLINE void advance_tile(float *target, const float *source, struct token token, i64 key_dim,
                         int vectors, i64 count) {
    const i64 width = vectors * count;
    vec deltas[VECTORS] = {0}, outputs[VECTORS] = {0};
    for (i64 i = 0; i < key_dim; i++) {
        UNROLL for (int j = 0; j < vectors; j++) {
            __builtin_prefetch(source + i * width + j * count + PREFETCH_FLOATS);
            const vec state = load(source, i * width + j * count, count, FLOAT32);
            deltas[j] = fmadd(splat(token.k[i]), state, deltas[j]);
        }
    }
    UNROLL for (int j = 0; j < vectors; j++) {
        deltas[j] =
            (load(token.v, j * count, count, FLOAT32) - deltas[j] * token.decay) * token.beta;
    }
    for (i64 i = 0; i < key_dim; i++) {
        const vec k = splat(token.k[i]), q = splat(token.q[i]);
        UNROLL for (int j = 0; j < vectors; j++) {
            const i64 at = i * width + j * count;
            const vec state = fmadd(k, deltas[j], load(source, at, count, FLOAT32) * token.decay);
            store(target, at, count, FLOAT32, state);
            outputs[j] = fmadd(q, state, outputs[j]);
        }
    }
    const float scale = 1 / sqrtf((float)key_dim);
    UNROLL for (int j = 0; j < vectors; j++) {
        store(token.v, j * count, count, FLOAT32, outputs[j] * scale);
    }
}

// An infinite gate would otherwise look fully open, and verification would miss it.
INLINE float nan_if_infinite(float x) { return x + x * 0.0f; }

static struct token token_at(const struct delta_rule *args, i64 row, i64 head) {
    const struct delta_net *net = &args->net;
    const i64 keys = net->key_heads * net->key_dim,
              key_head = head / (net->value_heads / net->key_heads);
    float *mixed = net->mixed + row * channels(net);
    const float *b =
        args->ba + row * 2 * net->value_heads + value_column(net, head, args->ba_step, 1);
    const float dt = nan_if_infinite(b[args->a_column] + args->dt_bias[head]);
    const float softplus = dt > 20 ? dt : log1pf(expf(dt));
    const float rate = expf(nan_if_infinite(args->a_log[head]));
    return (struct token){
        .q = mixed + key_head * net->key_dim,
        .k = mixed + keys + key_head * net->key_dim,
        .v = mixed + 2 * keys + head * net->value_dim,
        // Beyond 40 the old state is lost in rounding, and its products would be slow subnormals.
        .decay = rate * softplus > 40 ? 0 : expf(-rate * softplus),
        .beta = 1 / (1 + expf(-nan_if_infinite(*b))),
    };
}

static void gated_norm(const struct delta_rule *args, i64 row, i64 head) {
    const struct delta_net *net = &args->net;
    const i64 dim = net->value_dim, first = (row * net->value_heads + head) * dim;
    const float *x = net->mixed + (row + 1) * channels(net) - (net->value_heads - head) * dim;
    const float *z =
        net->qkvz + row * qkvz_width(net) + args->z + value_column(net, head, args->vz_step, dim);
    const float scale = 1 / sqrtf(sum_squares(x, dim) / (float)dim + (float)args->eps);
    for (i64 i = 0; i < dim; i += LANES) {
        const vec normed =
            load(x, i, dim - i, FLOAT32) * scale * load(args->norm, i, dim - i, FLOAT32);
        const vec gate = load(z, i, dim - i, FLOAT32);
        store(args->out, first + i, dim - i, args->out_dtype, normed * gate * sigmoid(gate));
    }
}

static void run_head(const struct delta_rule *args, struct rows rows, i64 read_slot, i64 head) {
    const struct delta_net *net = &args->net;
    _Alignas(vec) float scratch[net->key_dim * TILE];
    for (i64 column = 0, width; column < net->value_dim; column += width) {
        const i64 remaining = net->value_dim - column,
                  at = (head * net->value_dim + column) * net->key_dim;
        width = remaining >= TILE ? TILE : min(remaining, LANES);
        // State slot 0 is zeros. Faulting its pages in would cost the first token milliseconds.
        const float *source = read_slot ? state_at(net, read_slot) + at
                                        : memset(scratch, 0, net->key_dim * width * sizeof(float));
        for (i64 row = rows.first; row < rows.stop; row++) {
            float *target = net->writes[row] ? state_at(net, net->writes[row]) + at : scratch;
            struct token token = token_at(args, row, head);
            token.v += column;
            width == TILE ? advance_tile(target, source, token, net->key_dim, VECTORS, LANES)
                          : advance_tile(target, source, token, net->key_dim, 1, width);
            source = target;
        }
    }
    for (i64 row = rows.first; row < rows.stop; row++) gated_norm(args, row, head);
}

// A task is one value head of one sequence.
static struct plan delta_rule_plan(const struct launch *launch) {
    const struct delta_net *net = launch->args;
    return (struct plan){(num_decodes(net, launch->rows) + net->num_chunks) * net->value_heads, 4,
                         1};
}

static void delta_rule_run(const struct launch *launch, i64 first, i64 stop) {
    const struct delta_rule args = *(const struct delta_rule *)launch->args;
    const i64 last = num_decodes(&args.net, launch->rows) + args.net.num_chunks - 1;
    for (i64 task = first; task < stop; task++) {
        const i64 sequence = last - task / args.net.value_heads;  // slow chunks first
        if (args.net.reads[sequence] < 0) continue;
        const struct rows rows = sequence_rows(&args.net, launch->rows, sequence);
        run_head(&args, rows, args.net.reads[sequence], task % args.net.value_heads);
    }
}

KERNEL(delta_rule);
