// Copies, casts and scans of strided arrays, for `HostBuffer`.
//
// These are plain functions and not kernels. They run on the calling thread, so that loading and
// verification can use threads of their own, and never hold up a step in the pool.

#include <math.h>

#include "float8.h"

// The types that a file may hold, besides those of `enum dtype`.
enum stored_dtype { FLOAT64 = 3, FLOAT8, INT32 };

struct dimension {
    i64 size, stride;  // the stride counts elements
};

struct view {
    char *data;
    i64 dtype;
    i64 itemsize;
    i64 rank;
    struct dimension dimensions[];
};

// Inlining these recursive functions would only make the file slow to compile.
#define NO_INLINE static __attribute__((noinline))

// Load LANES adjacent floats of any stored type.
INLINE vec load_stored(const char *source, i64 dtype) {
    if (dtype == FLOAT64) {
        double __attribute__((vector_size(8 * LANES))) wide;
        memcpy(&wide, source, sizeof wide);
        return __builtin_convertvector(wide, vec);
    }
    if (dtype == FLOAT8) return load_float8(source);
    return load(source, 0, LANES, dtype);
}

// Copy `count` elements of `size` bytes. The steps count bytes.
NO_INLINE void copy_elements(char *target, i64 target_step, const char *source, i64 source_step,
                             i64 count, i64 size) {
    if (target_step == size && source_step == size) {
        memcpy(target, source, count * size);
        return;
    }
    for (i64 i = 0; i < count; i++, target += target_step, source += source_step) {
        if (size == 2) {
            memcpy(target, source, 2);
        } else if (size == 4) {
            memcpy(target, source, 4);
        } else if (size == 1) {
            *target = *source;
        } else {
            memcpy(target, source, size);
        }
    }
}

// Load up to LANES floats that are `step` bytes apart. Lanes from `count` on repeat the first.
INLINE vec load_strided(const struct view *view, const char *source, i64 step, i64 count) {
    char packed[8 * LANES];
    if (count < LANES || step != view->itemsize) {
        copy_elements(packed, view->itemsize, source, 0, LANES, view->itemsize);
        copy_elements(packed, view->itemsize, source, step, min(count, LANES), view->itemsize);
        source = packed;
    }
    return load_stored(source, view->dtype);
}

// Return a dimension with its stride in bytes. A view with no dimensions has one element.
static struct dimension in_bytes(const struct view *view, i64 index) {
    const struct dimension found = view->rank ? view->dimensions[index] : (struct dimension){1, 1};
    return (struct dimension){found.size, found.stride * view->itemsize};
}

NO_INLINE void convert_from(const struct view *target, char *to, const struct view *source,
                            const char *from, i64 dimension) {
    const i64 size = in_bytes(target, dimension).size, to_step = in_bytes(target, dimension).stride,
              from_step = in_bytes(source, dimension).stride;
    if (dimension + 1 < target->rank) {
        for (i64 i = 0; i < size; i++)
            convert_from(target, to + i * to_step, source, from + i * from_step, dimension + 1);
    } else if (target->dtype == source->dtype) {
        copy_elements(to, to_step, from, from_step, size, target->itemsize);
    } else {
        for (i64 i = 0; i < size; i += LANES) {
            const vec values = load_strided(source, from + i * from_step, from_step, size - i);
            if (to_step == target->itemsize) {
                store(to, i, size - i, target->dtype, values);
                continue;
            }
            char packed[sizeof(vec)];
            store(packed, 0, LANES, target->dtype, values);
            copy_elements(to + i * to_step, to_step, packed, target->itemsize, min(size - i, LANES),
                          target->itemsize);
        }
    }
}

// Copy a matrix that is stored by columns. Taking a few columns at a time keeps their cache lines
// until every element has been used.
static void copy_transposed(const struct view *target, const struct view *source) {
    enum { COLUMNS = 32 };
    const struct dimension rows = in_bytes(target, 0), columns = in_bytes(target, 1);
    const i64 size = target->itemsize, step = in_bytes(source, 1).stride;
    for (i64 column = 0; column < columns.size; column += COLUMNS) {
        for (i64 row = 0; row < rows.size; row++) {
            copy_elements(target->data + row * rows.stride + column * columns.stride,
                          columns.stride, source->data + row * size + column * step, step,
                          min(columns.size - column, COLUMNS), size);
        }
    }
}

// Copy a view to another of the same shape. If the types differ, cast through float32.
EXPORT void convert(const struct view *target, const struct view *source) {
    if (target->dtype == source->dtype && source->rank == 2 && source->dimensions[0].stride == 1) {
        copy_transposed(target, source);
    } else {
        convert_from(target, target->data, source, source->data, 0);
    }
}

NO_INLINE void update_min_max(const struct view *view, const char *from, i64 dimension,
                              double range[2]) {
    const i64 size = in_bytes(view, dimension).size, step = in_bytes(view, dimension).stride;
    if (dimension + 1 < view->rank) {
        for (i64 i = 0; i < size; i++) update_min_max(view, from + i * step, dimension + 1, range);
    } else if (view->dtype == INT32) {
        for (i64 i = 0; i < size; i++) {
            int32_t value;
            memcpy(&value, from + i * step, sizeof value);
            if (value < range[0]) range[0] = value;
            if (value > range[1]) range[1] = value;
        }
    } else {
        vec low = splat(INFINITY), high = splat(-INFINITY);
        ivec is_nan = {0};
        for (i64 i = 0; i < size; i += LANES) {
            const vec values = load_strided(view, from + i * step, step, size - i);
            low = blend(values < low, values, low), high = blend(values > high, values, high);
            is_nan |= values != values;
        }
        // Every comparison with NaN is false, so a range that has become NaN stays so.
        for (int lane = 0; lane < LANES; lane++) {
            if (low[lane] < range[0]) range[0] = low[lane];
            if (high[lane] > range[1]) range[1] = high[lane];
            if (is_nan[lane]) range[0] = range[1] = NAN;
        }
    }
}

// Write a view's smallest and largest values, or NaN for both if any value is NaN.
EXPORT void value_range(const struct view *view, double range[2]) {
    range[0] = INFINITY, range[1] = -INFINITY;
    update_min_max(view, view->data, 0, range);
}
