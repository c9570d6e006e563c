// The model runner's small operations around a forward pass: gather, scatter and row sums.

#include "simd.h"

// out[i] = source[indices[i]]
struct gather_rows {
    char *out;
    const char *source;
    const int32_t *indices;
    i64 row_bytes;
    i64 source_step;  // in bytes, since the source may be the first columns of a wider table
};

static struct plan gather_rows_plan(const struct launch *launch) {
    const struct gather_rows *args = launch->args;
    return elementwise_plan(launch->rows, ceil_div(args->row_bytes, 4));
}

static void gather_rows_run(const struct launch *launch, i64 first, i64 stop) {
    const struct gather_rows args = *(const struct gather_rows *)launch->args;
    for (i64 row = first; row < stop; row++) {
        const char *source = args.source + args.indices[row] * args.source_step;
        memcpy(args.out + row * args.row_bytes, source, args.row_bytes);
    }
}

KERNEL(gather_rows);

// table[rows[i], columns[i]] = values[i]
struct scatter_ints {
    int32_t *table;
    const int32_t *rows;
    const int32_t *columns;  // NULL if the table is a vector
    i64 width;
    const int32_t *values;
};

static struct plan scatter_ints_plan(const struct launch *launch) {
    return elementwise_plan(launch->rows, 1);
}

static void scatter_ints_run(const struct launch *launch, i64 first, i64 stop) {
    const struct scatter_ints args = *(const struct scatter_ints *)launch->args;
    for (i64 i = first; i < stop; i++) {
        const i64 column = args.columns ? args.columns[i] : 0;
        args.table[args.rows[i] * args.width + column] = args.values[i];
    }
}

KERNEL(scatter_ints);

// out[i] is the sum of the rows of x from offsets[i] up to offsets[i + 1], added in order.
struct sum_rows {
    float *out;
    const float *x;
    i64 width;
    const int32_t *offsets;
};

static struct plan sum_rows_plan(const struct launch *launch) {
    return elementwise_plan(launch->rows, ((const struct sum_rows *)launch->args)->width);
}

static void sum_rows_run(const struct launch *launch, i64 first, i64 stop) {
    const struct sum_rows args = *(const struct sum_rows *)launch->args;
    for (i64 group = first; group < stop; group++) {
        for (i64 i = 0; i < args.width; i += LANES) {
            vec sum = splat(0);
            for (i64 row = args.offsets[group]; row < args.offsets[group + 1]; row++)
                sum += load(args.x, row * args.width + i, args.width - i, FLOAT32);
            store(args.out, group * args.width + i, args.width - i, FLOAT32, sum);
        }
    }
}

KERNEL(sum_rows);
