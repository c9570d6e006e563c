// Software prefetch for packed matrices, whose strided reads the hardware does not predict.
//
// A burst of prefetches stalls the core until memory answers. So the multiply loops ask for one
// cache line in each iteration, and memory is read while they compute.

#pragma once

#include "packed.h"

enum { CACHE_LINE = 64 };

// A cursor that walks through runs of `bytes` bytes, which start `stride` bytes apart.
struct prefetcher {
    const char *run;
    i64 offset, bytes, stride;
    i64 lines;  // that remain
};

INLINE struct prefetcher prefetch_runs(const char *first, i64 runs, i64 bytes, i64 stride) {
    const i64 misalignment = (uintptr_t)first % CACHE_LINE;
    const i64 lines = ceil_div(bytes + misalignment, CACHE_LINE);
    return (struct prefetcher){first - misalignment, 0, lines * CACHE_LINE, stride, runs * lines};
}

// Return the weights to prefetch while `depth` inputs from k on are multiplied. For an input-major
// layout, they are the next inputs of the same outputs. For an output-major layout, they are an
// equal share of the next outputs, in memory order.
INLINE struct prefetcher prefetch_after(const struct packed *mat, i64 k, i64 depth,
                                        struct range outputs) {
    const i64 count = outputs.stop - outputs.first;
    if (is_input_major(mat)) {
        const i64 row_inputs = mat->layout == AWQ ? 1 : 8;
        return prefetch_runs(values_at(mat, k + depth, outputs.first),
                             k + depth < mat->width ? depth / row_inputs : 0,
                             row_inputs * count / 2, row_inputs * mat->height / 2);
    }
    const int half = !is_8_bit(mat->layout);
    return prefetch_runs(mat->values + ((outputs.stop * mat->width + k * count) >> half),
                         outputs.stop < mat->height, depth * count >> half, 0);
}

INLINE void prefetch_line(struct prefetcher *p) {
    __builtin_prefetch(p->run + p->offset, 0, 2);
    p->offset += CACHE_LINE;
    if (p->offset == p->bytes) p->offset = 0, p->run += p->stride;
}

// Take up to `lines` from the lines that remain. The caller calls `prefetch_line` for each.
INLINE i64 claim_lines(struct prefetcher *p, i64 lines) {
    lines = min(lines, p->lines);
    p->lines -= lines;
    return lines;
}

INLINE void prefetch_bytes(const char *first, i64 bytes) {
    for (i64 i = 0; i < bytes; i += CACHE_LINE) __builtin_prefetch(first + i);
}

// Prefetch the scales and zero points that a tile needs after those of `group`.
INLINE void prefetch_next_group(const struct packed *mat, i64 group, i64 output) {
    const i64 size = scale_size(mat);
    const i64 at = is_input_major(mat)
                       ? (group + 1) * mat->height + output
                       : (output + TILE_OUTPUTS) * mat->groups + group * TILE_OUTPUTS;
    if (mat->block_height > 1) return;
    prefetch_bytes(mat->scales + at * size, TILE_OUTPUTS * size + CACHE_LINE - 1);
    if (mat->zeros) prefetch_bytes(mat->zeros + at / 2, TILE_OUTPUTS / 2 + CACHE_LINE - 1);
}
