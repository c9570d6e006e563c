// y += x Aᵀ B, where each row takes A and B from its adapter slot.
//
// Rows with the same adapter form a group, and share the reads of its matrices. A task applies both
// A and B to one group for one part of a layer, such as K in QKV. So LoRA adds one call per layer,
// and no thread waits between A and B.

#include "matmul.h"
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

static void add_part(const struct add_lora *args, i64 group, i64 part) {
    const int32_t *start = args->groups.starts + 1 + group, *rows = args->groups.rows + start[0];
    const struct region region = {rows, start[1] - start[0], args->edges[part],
                                  args->edges[part + 1]};
    const i64 adapter_slot = args->groups.adapter_slots[rows[0]] - 1,
              rank = args->ranks[adapter_slot * args->ranks_width + part];
    if (!rank) return;
    const i64 xa_width = ceil_div(rank, RANK_STEP) * RANK_STEP, size = itemsize(args->dtype);
    float xa[region.count * xa_width];
    memset(xa, 0, sizeof xa);

    const char *lora_a =
        args->lora_a + (adapter_slot * args->parts + part) * args->max_rank * args->width * size;
    struct matmul operands = {.x_dtype = args->x_dtype, .width = args->width, .dtype = args->dtype};
    for (i64 i = 0, run; i < region.count; i += run) {  // one matmul per run of adjacent rows
        for (run = 1; i + run < region.count && rows[i + run] == rows[i] + run;) run++;
        operands.x = args->x + rows[i] * args->width * itemsize(args->x_dtype);
        matmul_block(&operands, xa + i * xa_width, xa_width, run, lora_a, rank);
    }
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
