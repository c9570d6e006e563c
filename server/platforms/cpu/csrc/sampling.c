// From logits to tokens and log-probabilities. Each row is one task, and nothing is sorted.
//
// In this file, a weight is a token's unnormalized probability.

#include <float.h>
#include <math.h>

#include "simd.h"

// Weights are summed in float32 within a block of this many tokens, and in float64 across blocks.
enum { BLOCK = 256 };
// The most likely token has weight 1. A weight below this counts as zero.
static const float MIN_WEIGHT = 1e-34f;
// Top-k and top-p seldom keep a lower weight than this, so the search starts above it.
static const float LIKELY_WEIGHT = 0x1p-16f;
// A banned stop token is still above a masked token, so a grammar that allows only it can end.
static const float BANNED = -1e20f;

// Return a bit for each lane that is set in the result of a comparison.
INLINE uint32_t lane_bits(ivec mask) {
#if defined(__AVX512F__)
    return _mm512_movepi32_mask((__m512i)mask);
#elif defined(__AVX2__)
    return _mm256_movemask_ps((__m256)mask);
#else
    return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8);
#endif
}

// Load a row's values from `index`, with `padding` in the lanes past its end.
INLINE vec load_padded(const float *row, i64 index, i64 size, float padding) {
    const vec values = load(row, index, size - index, FLOAT32);
    if (size - index >= LANES) return values;
    return blend(lane_ids() < (int32_t)(size - index), values, splat(padding));
}

// Return the first token with the highest logit. Set `is_finite` if no logit is NaN or infinite.
static int32_t find_best(const float *logits, i64 size, int *is_finite) {
    vec best = splat(-INFINITY);
    uvec best_start = {0};
    ivec is_bad = {0};
    for (i64 i = 0; i < size; i += LANES) {
        const vec values = load_padded(logits, i, size, logits[size - 1]);
        const ivec is_better = values > best;
        best = blend(is_better, values, best);
        best_start = blend_bits(is_better, (uvec){0} + (uint32_t)i, best_start);
        is_bad |= ((ivec)values & 0x7f800000) == 0x7f800000;
    }
    *is_finite = !lane_bits(is_bad);
    i64 token = size - 1;
    for (int lane = 0; lane < LANES; lane++) {
        const i64 other = min(best_start[lane] + lane, size - 1);
        if (logits[other] > logits[token] || (logits[other] == logits[token] && other < token))
            token = other;
    }
    return token;
}

// A token whose logit a request changes. See `token_list` in core/sampler.py.
struct entry {
    int32_t token;
    int32_t state;
    float bias;
};
enum { IS_STOP = 1, IN_PROMPT = 2, GENERATED = 4 };  // a state has GENERATED for each occurrence

struct row_settings {
    double temperature;  // 0 for greedy
    double min_p, top_p;
    i64 top_k;       // 0 for all tokens
    double uniform;  // in (0, 1]
    double repetition_penalty, presence_penalty, frequency_penalty;
    i64 bans_stop_tokens;
    const struct entry *entries;
    i64 num_entries;
    const uint8_t *mask;  // a bit for each token that a grammar allows, or NULL
};

static void apply_entries(float *logits, const struct row_settings *row) {
    const float repetition = row->repetition_penalty;
    for (const struct entry *entry = row->entries; entry < row->entries + row->num_entries;
         entry++) {
        float value = logits[entry->token];
        if (entry->state >= IN_PROMPT) value = value > 0 ? value / repetition : value * repetition;
        if (entry->state >= GENERATED) value -= (float)row->presence_penalty;
        value -= (float)row->frequency_penalty * (entry->state / GENERATED);
        value += entry->bias;
        if (!isfinite(value)) value = isnan(value) ? 0 : copysignf(FLT_MAX, value);
        logits[entry->token] = row->bans_stop_tokens && entry->state & IS_STOP ? BANNED : value;
    }
}

static void apply_mask(float *logits, i64 size, const uint8_t *mask) {
    for (i64 i = 0; i < size; i += LANES) {
        uint32_t bits = mask[i / 8] >> i % 8;
        if (LANES > 8 && i + 8 < size) bits |= mask[i / 8 + 1] << 8;
        const ivec is_allowed = (((uvec){0} + bits) >> (uvec)lane_ids() & 1) != 0;
        const vec values = load(logits, i, size - i, FLOAT32);
        store(logits, i, size - i, FLOAT32, blend(is_allowed, values, splat(-INFINITY)));
    }
}

// Sum the weights that reach `cutoff` in the block that begins at `first`.
static float block_mass(const float *weights, i64 first, i64 size, float cutoff) {
    vec sum = splat(0);
    for (i64 i = first; i < min(first + BLOCK, size); i += LANES) {
        const vec values = load(weights, i, size - i, FLOAT32);
        sum += blend(values >= cutoff, values, splat(0));
    }
    return sum_lanes(sum);
}

static double total_mass(const float *weights, i64 size, float cutoff) {
    double mass = 0;
    for (i64 i = 0; i < size; i += BLOCK) mass += block_mass(weights, i, size, cutoff);
    return mass;
}

enum measure { COUNT, MASS };

// Go down from the highest weight until the count or the mass reaches `target`, and return that
// weight. Return 0 if the weights from `lowest` up fall short.
//
// Positive floats are ordered like their bits. So each of three passes makes a histogram of ten
// more bits, among the weights that begin with the bits found so far. No weight is above 1, so the
// top two bits are zero.
static float select_above(const float *weights, i64 size, float lowest, enum measure measure,
                          double target) {
    enum { DIGIT = 10, BUCKETS = 1 << DIGIT };
    uint32_t prefix = 0;
    for (int shift = 2 * DIGIT; shift >= 0; shift -= DIGIT) {
        double histogram[BUCKETS] = {0};
        for (i64 i = 0; i < size; i += LANES) {
            const vec values = load(weights, i, size - i, FLOAT32);
            const ivec matches = (values >= lowest) & ((uvec)values >> (shift + DIGIT) == prefix);
            for (uint32_t lanes = lane_bits(matches); lanes; lanes &= lanes - 1) {
                const float *weight = weights + i + __builtin_ctz(lanes);
                uint32_t bits;
                memcpy(&bits, weight, sizeof bits);
                histogram[(bits >> shift) % BUCKETS] += measure == COUNT ? 1 : *weight;
            }
        }
        int found = 0;
        double above = 0, above_found = 0;
        for (int bucket = BUCKETS - 1; bucket >= 0 && (above < target || !above); bucket--) {
            if (histogram[bucket]) found = bucket, above_found = above, above += histogram[bucket];
        }
        // A later pass can fall short only by rounding, and then takes its lowest weight.
        if (!above || (above < target && shift == 2 * DIGIT)) return 0;
        prefix = prefix << DIGIT | found, target -= above_found;
    }
    float weight;
    memcpy(&weight, &prefix, sizeof weight);
    return weight;
}

// Raise `cutoff` to the lowest weight that is needed to reach `target`.
static float raise_cutoff(const float *weights, i64 size, float cutoff, enum measure measure,
                          double target) {
    float found = select_above(weights, size, fmaxf(cutoff, LIKELY_WEIGHT), measure, target);
    if (!found && cutoff < LIKELY_WEIGHT)
        found = select_above(weights, size, cutoff, measure, target);
    return fmaxf(found, cutoff);
}

// Invert the cumulative distribution in vocabulary order.
static int32_t sample_inverse_cdf(const float *weights, i64 size, float cutoff, double uniform) {
    const double target = fmax(uniform * total_mass(weights, size, cutoff), DBL_MIN);
    double mass = 0;
    i64 first = 0;
    for (; first + BLOCK < size; first += BLOCK) {
        const float block = block_mass(weights, first, size, cutoff);
        if (mass + block >= target) break;
        mass += block;
    }
    i64 token = first;
    for (i64 i = first; i < min(first + BLOCK, size) && mass < target; i++) {
        if (weights[i] >= cutoff) token = i, mass += weights[i];
    }
    return token;
}

static int32_t sample_row(float *logits, i64 size, const struct row_settings *row) {
    int is_finite;
    int32_t best = find_best(logits, size, &is_finite);
    if (!is_finite) return -1;
    if (!row) return best;
    if (row->num_entries || row->mask) {
        apply_entries(logits, row);
        if (row->mask) apply_mask(logits, size, row->mask);
        best = find_best(logits, size, &is_finite);
    }
    const float highest = logits[best], temperature = fmin(row->temperature, FLT_MAX);
    if (!temperature || highest == -INFINITY) return best;

    float *weights = logits;
    for (i64 i = 0; i < size; i += LANES) {
        const vec values = load(logits, i, size - i, FLOAT32);
        store(weights, i, size - i, FLOAT32, vec_exp((values - highest) / temperature));
    }
    float cutoff = MIN_WEIGHT;
    if (row->top_k) cutoff = raise_cutoff(weights, size, cutoff, COUNT, row->top_k);
    if (row->top_p < 1) {
        const double mass = row->top_p * total_mass(weights, size, cutoff);
        cutoff = raise_cutoff(weights, size, cutoff, MASS, mass);
    }
    return sample_inverse_cdf(weights, size, fmaxf(cutoff, row->min_p), row->uniform);
}

// Sample each row's token, or give it -1 if its logits are not finite.
struct sample {
    int32_t *tokens;
    float *logits;  // overwritten, unless `rows` is NULL
    i64 vocab_size;
    const struct row_settings *rows;  // NULL to take each row's most likely token
};

static struct plan sample_plan(const struct launch *launch) {
    return elementwise_plan(launch->rows, ((const struct sample *)launch->args)->vocab_size);
}

static void sample_run(const struct launch *launch, i64 first, i64 stop) {
    const struct sample args = *(const struct sample *)launch->args;
    for (i64 row = first; row < stop; row++) {
        args.tokens[row] = sample_row(args.logits + row * args.vocab_size, args.vocab_size,
                                      args.rows ? args.rows + row : NULL);
    }
}

KERNEL(sample);

// Write the `count` highest logits in order. Of equal logits, the lower token comes first.
static void find_top(const float *logits, i64 size, i64 count, float *values, int32_t *tokens) {
    for (i64 n = 0; n < count; n++) values[n] = -INFINITY, tokens[n] = 0;
    for (i64 i = 0; count && i < size; i += LANES) {
        const ivec is_higher = load_padded(logits, i, size, -INFINITY) > values[count - 1];
        for (uint32_t lanes = lane_bits(is_higher); lanes; lanes &= lanes - 1) {
            const i64 token = i + __builtin_ctz(lanes);
            i64 n = count - 1;
            if (logits[token] <= values[n]) continue;
            for (; n && values[n - 1] < logits[token]; n--)
                values[n] = values[n - 1], tokens[n] = tokens[n - 1];
            values[n] = logits[token], tokens[n] = token;
        }
    }
}

// Write the arrays of `LogprobTensors`.
struct logprobs {
    float *chosen, *top_values;
    int32_t *top_ids;
    float *named_values;
    const float *logits;
    i64 vocab_size;
    const int32_t *tokens;  // a failed row's token is -1
    i64 top_count;
    const int32_t *named_ids;
    i64 named_count;
    i64 named_step;  // 0 if every row has the same ids
};

static struct plan logprobs_plan(const struct launch *launch) {
    return elementwise_plan(launch->rows, ((const struct logprobs *)launch->args)->vocab_size);
}

static void logprobs_run(const struct launch *launch, i64 first, i64 stop) {
    const struct logprobs args = *(const struct logprobs *)launch->args;
    const i64 size = args.vocab_size;
    for (i64 row = first; row < stop; row++) {
        const float *logits = args.logits + row * size;
        int is_finite;
        const float highest = logits[find_best(logits, size, &is_finite)];
        double mass = 0;
        for (i64 block = 0; block < size; block += BLOCK) {
            vec sum = splat(0);
            for (i64 i = block; i < min(block + BLOCK, size); i += LANES)
                sum += vec_exp(load_padded(logits, i, size, -INFINITY) - highest);
            mass += sum_lanes(sum);
        }
        const float log_mass = log(mass);
        args.chosen[row] = logits[max(args.tokens[row], 0)] - highest - log_mass;
        float *top = args.top_values + row * args.top_count;
        find_top(logits, size, args.top_count, top, args.top_ids + row * args.top_count);
        for (i64 n = 0; n < args.top_count; n++) top[n] = top[n] - highest - log_mass;
        for (i64 n = 0; n < args.named_count; n++) {
            const float logit = logits[args.named_ids[row * args.named_step + n]];
            args.named_values[row * args.named_count + n] = logit - highest - log_mass;
        }
    }
}

KERNEL(logprobs);
