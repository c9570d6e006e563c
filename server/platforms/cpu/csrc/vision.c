// A vision tower's operations on single patches. Each handles one row at a time, in float32.

#include <math.h>

#include "grid.h"
#include "simd.h"

// Normalize each patch's pixels, and lay them out as [channel, frame, y, x].
struct patches {
    float *out;
    const uint8_t *rgb;  // [height, width, 3]
    double scale[3], offset[3];
    i64 side;  // of a patch, in pixels
    i64 frames;
    struct grid grid;
};

static struct plan patches_plan(const struct launch *launch) {
    const struct patches *args = launch->args;
    return elementwise_plan(launch->rows, 3 * args->frames * args->side * args->side);
}

static void patches_run(const struct launch *launch, i64 first, i64 stop) {
    const struct patches args = *(const struct patches *)launch->args;
    const i64 side = args.side, area = side * side, line = args.grid.columns * side * 3;
    for (i64 row = first; row < stop; row++) {
        const struct cell cell = cell_of(&args.grid, row);
        const uint8_t *corner = args.rgb + (cell.row * line + cell.column * 3) * side;
        for (i64 channel = 0; channel < 3; channel++) {
            float *out = args.out + (row * 3 + channel) * args.frames * area;
            const float scale = args.scale[channel], offset = args.offset[channel];
            for (i64 i = 0; i < area; i++)
                out[i] = corner[i / side * line + i % side * 3 + channel] * scale + offset;
            for (i64 frame = 1; frame < args.frames; frame++)
                memcpy(out + frame * area, out, area * sizeof(float));
        }
    }
}

KERNEL(patches);

// Add position embeddings from a square table, whose corners are aligned with the image's.
struct add_positions {
    float *residual;
    i64 width;
    const void *table;
    i64 dtype;
    i64 side;
    struct grid grid;
};

struct neighbours {
    i64 index[2];
    float weight[2];
};

static struct neighbours neighbours(i64 index, i64 size, i64 side) {
    const float position = (float)(index * (side - 1)) / (float)max(size - 1, 1);
    const i64 low = min((i64)position, side - 1);
    const float fraction = position - (float)low;
    return (struct neighbours){{low, min(low + 1, side - 1)}, {1 - fraction, fraction}};
}

static struct plan add_positions_plan(const struct launch *launch) {
    return elementwise_plan(launch->rows, 4 * ((const struct add_positions *)launch->args)->width);
}

static void add_positions_run(const struct launch *launch, i64 first, i64 stop) {
    const struct add_positions args = *(const struct add_positions *)launch->args;
    for (i64 row = first; row < stop; row++) {
        const struct cell cell = cell_of(&args.grid, row);
        const struct neighbours y = neighbours(cell.row, args.grid.rows, args.side);
        const struct neighbours x = neighbours(cell.column, args.grid.columns, args.side);
        float *residual = args.residual + row * args.width;
        for (int corner = 0; corner < 4; corner++) {
            const i64 start = (y.index[corner / 2] * args.side + x.index[corner % 2]) * args.width;
            const vec weight = splat(y.weight[corner / 2] * x.weight[corner % 2]);
            for (i64 i = 0; i < args.width; i += LANES) {
                const i64 count = args.width - i;
                const vec embedding = load(args.table, start + i, count, args.dtype);
                store(residual, i, count, FLOAT32,
                      fmadd(embedding, weight, load(residual, i, count, FLOAT32)));
            }
        }
    }
}

KERNEL(add_positions);

struct layer_norm {
    void *out;
    i64 out_dtype;
    const float *x;
    i64 width;
    const void *weight, *bias;
    i64 dtype;
    double eps;
};

static struct plan layer_norm_plan(const struct launch *launch) {
    return elementwise_plan(launch->rows, ((const struct layer_norm *)launch->args)->width);
}

static void layer_norm_run(const struct launch *launch, i64 first, i64 stop) {
    const struct layer_norm args = *(const struct layer_norm *)launch->args;
    const i64 width = args.width;
    for (i64 row = first; row < stop; row++) {
        const float *values = args.x + row * width;
        vec sums = splat(0), squares = splat(0);
        for (i64 i = 0; i < width; i += LANES) sums += load(values, i, width - i, FLOAT32);
        const float mean = sum_lanes(sums) / (float)width;
        for (i64 i = 0; i < width; i += LANES) {
            const vec centered = blend(lane_ids() < (int)(width - i),
                                       load(values, i, width - i, FLOAT32) - mean, splat(0));
            squares = fmadd(centered, centered, squares);
        }
        const float scale = 1 / sqrtf(sum_lanes(squares) / (float)width + (float)args.eps);
        for (i64 i = 0; i < width; i += LANES) {
            const vec normal = (load(values, i, width - i, FLOAT32) - mean) * scale;
            const vec weight = load(args.weight, i, width - i, args.dtype);
            store(args.out, row * width + i, width - i, args.out_dtype,
                  fmadd(normal, weight, load(args.bias, i, width - i, args.dtype)));
        }
    }
}

KERNEL(layer_norm);

struct gelu {
    void *out;
    i64 out_dtype;
    const float *x;
    i64 width;
    i64 is_tanh;
};

// (1 + tanh(u)) / 2 is sigmoid(2u), and the constants include that 2.
INLINE vec tanh_gelu(vec x) {
    return x * sigmoid(x * fmadd(x * x, splat(0.0713548163f), splat(1.59576912f)));
}

// Only the mergers use this form, on a hundredth as many values, so it need not be vectorized.
static vec exact_gelu(vec x) {
    for (int lane = 0; lane < LANES; lane++) x[lane] *= 0.5f * (1 + erff(x[lane] * 0.707106781f));
    return x;
}

static struct plan gelu_plan(const struct launch *launch) {
    return elementwise_plan(launch->rows, ((const struct gelu *)launch->args)->width);
}

static void gelu_run(const struct launch *launch, i64 first, i64 stop) {
    const struct gelu args = *(const struct gelu *)launch->args;
    const i64 start = first * args.width, end = stop * args.width;
    if (args.is_tanh) {
        for (i64 i = start; i < end; i += LANES)
            store(args.out, i, end - i, args.out_dtype,
                  tanh_gelu(load(args.x, i, end - i, FLOAT32)));
    } else {
        for (i64 i = start; i < end; i += LANES)
            store(args.out, i, end - i, args.out_dtype,
                  exact_gelu(load(args.x, i, end - i, FLOAT32)));
    }
}

KERNEL(gelu);
