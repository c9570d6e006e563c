// y += x Aᵀ B, where each row takes A and B from its adapter slot.
//
// Rows with the same adapter form a group, and share the reads of its matrices. A task applies both
// A and B to one group for one part of a layer, such as K in QKV. So LoRA adds one call per layer,
// and no thread waits between A and B.
//
// Routed experts use the same kernel, with a group for each pair of an adapter and an expert. The
// kernels for an adapter's embedding and head are at the end.

#include "matmul.h"
#include "routing.h"
#include "simd.h"

enum { GROUP_ROWS = 16, RANK_STEP = 8 };

struct groups {
    const int32_t *adapter_slots;  // per row: 1-based, or 0 for no adapter
    int32_t *rows;                 // the rows that have an adapter, sorted by group
    int32_t *starts;  // the number of groups, then each one's start in `rows`, then the end
};

// Group the rows by adapter. This runs once per step, as a single task.
struct group_rows {
    struct groups groups;
};

static struct plan group_rows_plan(const struct launch *launch) {
    (void)launch;
    return (struct plan){1, 1, 1};
}

static void group_rows_run(const struct launch *launch, i64 first, i64 stop) {
    (void)first, (void)stop;
    const struct groups groups = *(const struct groups *)launch->args;
    int32_t last_slot = 0, placed = 0, count = 0;
    for (i64 row = 0; row < launch->rows; row++)
        last_slot = max(last_slot, groups.adapter_slots[row]);
    for (int32_t adapter_slot = 1; adapter_slot <= last_slot; adapter_slot++) {
        for (int32_t row = 0, found = 0; row < launch->rows; row++) {
            if (groups.adapter_slots[row] != adapter_slot) continue;
            if (found++ % GROUP_ROWS == 0) groups.starts[++count] = placed;
            groups.rows[placed++] = row;
        }
    }
    groups.starts[0] = count;
    groups.starts[count + 1] = placed;
}

KERNEL(group_rows);

// Group the sorted rows of a mixture by expert and adapter, as a single task. Each pair has its own
// A and B, so it gets a number that `add_lora` takes for an adapter slot.
struct group_expert_rows {
    struct routing routing;
    const int32_t *token_slots;  // each token's adapter slot
    int32_t *pairs;              // this and the next two fields become a `struct groups`
    int32_t *rows;
    int32_t *starts;
};

static struct plan group_expert_rows_plan(const struct launch *launch) {
    (void)launch;
    return (struct plan){1, 1, 1};
}

static void group_expert_rows_run(const struct launch *launch, i64 first, i64 stop) {
    (void)first, (void)stop;
    const struct group_expert_rows args = *(const struct group_expert_rows *)launch->args;
    const struct routing routing = args.routing;
    int32_t last_slot = 0, placed = 0, count = 0;
    for (i64 i = 0; i < launch->rows * routing.top_k; i++) {
        const int32_t slot = args.token_slots[i / routing.top_k];
        args.pairs[routing.sorted_rows[i]] =
            slot ? (slot - 1) * routing.num_experts + routing.topk_ids[i] + 1 : 0;
        last_slot = max(last_slot, slot);
    }
    for (int32_t slot = 0; slot < last_slot; slot++) {
        for (int32_t i = 1; i <= routing.active[0]; i++) {
            const int32_t expert = routing.active[i], end = routing.offsets[expert + 1];
            for (int32_t row = routing.offsets[expert], found = 0; row < end; row++) {
                if (args.pairs[row] != slot * routing.num_experts + expert + 1) continue;
                if (found++ % GROUP_ROWS == 0) args.starts[++count] = placed;
                args.rows[placed++] = row;
            }
        }
    }
    args.starts[0] = count;
    args.starts[count + 1] = placed;
}

KERNEL(group_expert_rows);

struct add_lora {
    struct groups groups;
    float *y;
    i64 height;  // of the layer, and so the width of y
    const char *x;
    i64 x_dtype;
    i64 width;
    const char *lora_a;  // [adapter slots, parts, max_rank, width]
    const char *lora_b;  // [adapter slots, max_rank, height]
    i64 dtype;
    i64 max_rank;
    i64 parts;
    const int32_t *edges;  // [parts + 1]: each part's first column of y
    const int32_t *ranks;  // [adapter slots, ranks_width]; 0 if the part is not adapted
    i64 ranks_width;
    i64 experts;  // how many consecutive entries of A and B share a row of `ranks`
};

// The region of y that one task updates.
struct region {
    const int32_t *rows;
    i64 count;
    i64 first, stop;  // columns
};

// Apply `depth` rows of B to one vector of columns. B is converted once for all the region's rows.
INLINE void expand_columns(const struct add_lora *args, const struct region *region,
                           const float *xa, i64 xa_width, const char *b, i64 depth, i64 column,
                           i64 count, i64 dtype) {
    vec weights[RANK_STEP];
    UNROLL for (int r = 0; r < RANK_STEP; r++) {
        weights[r] = r < depth ? load(b, r * args->height + column, count, dtype) : splat(0);
        // A part's rows of B are too short for the hardware prefetcher.
        __builtin_prefetch(b + ((r + RANK_STEP) * args->height + column) * itemsize(dtype), 0, 2);
    }
    for (i64 i = 0; i < region->count; i++) {
        const i64 at = region->rows[i] * args->height + column;
        vec sum = load(args->y, at, count, FLOAT32);
        UNROLL for (int r = 0; r < RANK_STEP; r++) {
            sum = fmadd(splat(xa[i * xa_width + r]), weights[r], sum);
        }
        store(args->y, at, count, FLOAT32, sum);
    }
}

// Add xa B to y. `xa` is x Aᵀ, zero-padded after `rank`. `dtype` is a compile-time constant.
INLINE void expand(const struct add_lora *args, const struct region *region, const float *xa,
                   i64 xa_width, const char *b, i64 rank, i64 dtype) {
    for (i64 r = 0; r < rank; r += RANK_STEP) {
        const char *rows = b + r * args->height * itemsize(dtype);
        i64 column = region->first;
        for (; rank - r >= RANK_STEP && column + LANES <= region->stop; column += LANES) {
            expand_columns(args, region, xa + r, xa_width, rows, RANK_STEP, column, LANES, dtype);
        }
        for (; column < region->stop; column += LANES) {
            const i64 count = region->stop - column;
            expand_columns(args, region, xa + r, xa_width, rows, rank - r, column, count, dtype);
        }
    }
}

// Multiply some rows of x by `height` rows of weights, with one matmul per run of adjacent rows.
// The results go to the same rows of y, or with `packs` to its first rows.
static void multiply_rows(struct matmul operands, const int32_t *rows, i64 count, bool packs,
                          i64 y_width, const char *weights, i64 height) {
    const char *x = operands.x;
    for (i64 i = 0, run; i < count; i += run) {
        for (run = 1; i + run < count && rows[i + run] == rows[i] + run;) run++;
        operands.x = x + rows[i] * operands.width * itemsize(operands.x_dtype);
        float *y = operands.y + (packs ? i : rows[i]) * y_width;
        matmul_block(&operands, y, y_width, run, weights, height);
    }
}

static void add_part(const struct add_lora *args, i64 group, i64 part) {
    const int32_t *start = args->groups.starts + 1 + group, *rows = args->groups.rows + start[0];
    const struct region region = {rows, start[1] - start[0], args->edges[part],
                                  args->edges[part + 1]};
    const i64 adapter_slot = args->groups.adapter_slots[rows[0]] - 1,
              rank = args->ranks[adapter_slot / args->experts * args->ranks_width + part];
    if (!rank) return;
    const i64 xa_width = ceil_div(rank, RANK_STEP) * RANK_STEP, size = itemsize(args->dtype);
    float xa[region.count * xa_width];
    memset(xa, 0, sizeof xa);

    const char *lora_a =
        args->lora_a + (adapter_slot * args->parts + part) * args->max_rank * args->width * size;
    const struct matmul operands = {.y = xa,
                                    .x = args->x,
                                    .x_dtype = args->x_dtype,
                                    .width = args->width,
                                    .dtype = args->dtype};
    multiply_rows(operands, rows, region.count, true, xa_width, lora_a, rank);
    const char *lora_b = args->lora_b + adapter_slot * args->max_rank * args->height * size;
    UNROLL for (i64 dtype = FLOAT32; dtype <= FLOAT16; dtype++) {
        if (dtype == args->dtype) expand(args, &region, xa, xa_width, lora_b, rank, dtype);
    }
}

static struct plan add_lora_plan(const struct launch *launch) {
    const struct add_lora *args = launch->args;
    return (struct plan){args->groups.starts[0] * args->parts, 1, 1};
}

static void add_lora_run(const struct launch *launch, i64 first, i64 stop) {
    const struct add_lora args = *(const struct add_lora *)launch->args;
    for (i64 task = first; task < stop; task++)
        add_part(&args, task / args.parts, task % args.parts);
}

KERNEL(add_lora);

// The operands of the two kernels that change a rank's part of the embedding.
struct lookup {
    const int32_t *adapter_slots;
    const int32_t *input_ids;
    float *y;
    i64 width;
    i64 vocab_start;
    i64 vocab_size;  // of this rank
    i64 dtype;
};

// Return the row's token within this rank's vocabulary, or -1 if the row needs no change.
static i64 adapted_token(const struct lookup *lookup, i64 row) {
    const i64 token = lookup->input_ids[row] - lookup->vocab_start;
    return lookup->adapter_slots[row] && token >= 0 && token < lookup->vocab_size ? token : -1;
}

// y += A[:, token] B
struct add_embedding {
    struct lookup lookup;
    const char *lora_a;  // [adapter slots, max_rank, vocab_size]
    const char *lora_b;  // [adapter slots, max_rank, width]
    i64 max_rank;
    const int32_t *ranks;
    i64 ranks_width;
};

static struct plan add_embedding_plan(const struct launch *launch) {
    const struct add_embedding *args = launch->args;
    return elementwise_plan(launch->rows, args->lookup.width * args->max_rank);
}

static void add_embedding_run(const struct launch *launch, i64 first, i64 stop) {
    const struct add_embedding args = *(const struct add_embedding *)launch->args;
    const struct lookup lookup = args.lookup;
    for (i64 row = first; row < stop; row++) {
        const i64 token = adapted_token(&lookup, row), slot = lookup.adapter_slots[row] - 1;
        const i64 rank = token < 0 ? 0 : args.ranks[slot * args.ranks_width];
        for (i64 r = slot * args.max_rank; r < slot * args.max_rank + rank; r++) {
            const vec a =
                splat(load(args.lora_a, r * lookup.vocab_size + token, 1, lookup.dtype)[0]);
            for (i64 i = 0; i < lookup.width; i += LANES) {
                const i64 count = lookup.width - i, at = row * lookup.width + i;
                const vec b = load(args.lora_b, r * lookup.width + i, count, lookup.dtype);
                store(lookup.y, at, count, FLOAT32,
                      fmadd(a, b, load(lookup.y, at, count, FLOAT32)));
            }
        }
    }
}

KERNEL(add_embedding);

// y = the token's row of the adapter's own embedding
struct replace_embedding {
    struct lookup lookup;
    const char *matrices;       // [adapter slots, vocab_size, width]
    const int32_t *is_present;  // [adapter slots]
};

static struct plan replace_embedding_plan(const struct launch *launch) {
    return elementwise_plan(launch->rows, ((const struct lookup *)launch->args)->width);
}

static void replace_embedding_run(const struct launch *launch, i64 first, i64 stop) {
    const struct replace_embedding args = *(const struct replace_embedding *)launch->args;
    const struct lookup lookup = args.lookup;
    for (i64 row = first; row < stop; row++) {
        const i64 token = adapted_token(&lookup, row), slot = lookup.adapter_slots[row] - 1;
        if (token < 0 || !args.is_present[slot]) continue;
        const i64 start = (slot * lookup.vocab_size + token) * lookup.width;
        for (i64 i = 0; i < lookup.width; i += LANES) {
            const vec values = load(args.matrices, start + i, lookup.width - i, lookup.dtype);
            store(lookup.y, row * lookup.width + i, lookup.width - i, FLOAT32, values);
        }
    }
}

KERNEL(replace_embedding);

// y = x Wᵀ, where W is the adapter's own head. A task takes a few rows of W for every group.
struct replace_logits {
    struct groups groups;
    float *y;
    i64 height;
    const char *x;
    i64 x_dtype;
    i64 width;
    const char *matrices;  // [adapter slots, height, width]
    i64 dtype;
    const int32_t *is_present;  // [adapter slots]
};

static struct plan replace_logits_plan(const struct launch *launch) {
    const struct replace_logits *args = launch->args;
    const i64 tasks = args->groups.starts[0] ? ceil_div(args->height, TASK_HEIGHT) : 0;
    return matmul_tasks(tasks, args->width * itemsize(args->dtype));
}

static void replace_logits_run(const struct launch *launch, i64 first, i64 stop) {
    const struct replace_logits args = *(const struct replace_logits *)launch->args;
    const i64 output = first * TASK_HEIGHT, height = min(stop * TASK_HEIGHT, args.height) - output;
    const struct matmul operands = {.y = args.y + output,
                                    .x = args.x,
                                    .x_dtype = args.x_dtype,
                                    .width = args.width,
                                    .dtype = args.dtype};
    for (i64 group = 0; group < args.groups.starts[0]; group++) {
        const int32_t *start = args.groups.starts + 1 + group, *rows = args.groups.rows + start[0];
        const i64 slot = args.groups.adapter_slots[rows[0]] - 1;
        if (!args.is_present[slot]) continue;
        const char *weights =
            args.matrices + (slot * args.height + output) * args.width * itemsize(args.dtype);
        multiply_rows(operands, rows, start[1] - start[0], false, args.height, weights, height);
    }
}

KERNEL(replace_logits);
