// Software prefetch for packed matrices, whose strided reads the hardware does not predict.

#pragma once

#include "packed.h"

enum { CACHE_LINE = 64 };

struct prefetcher {
    const char *row;
    i64 rows, bytes, stride;
    i64 offset;  // in bytes, within `row`
};

INLINE struct prefetcher prefetcher_for(const struct packed *mat, struct range inputs,
                                        struct range outputs) {
    const i64 depth = max(0, inputs.stop - inputs.first), count = outputs.stop - outputs.first;
    const i64 h = mat->height, width = mat->width, k = inputs.first, n = outputs.first;
    if (mat->layout == AWQ)
        return (struct prefetcher){mat->values + (k * h + n) / 2, depth, count / 2, h / 2, 0};
    if (mat->layout == GPTQ) {
        return (struct prefetcher){mat->values + k * h / 2 + 4 * n, depth / 8, 4 * count, 4 * h, 0};
    }
    const int half = mat->layout == W4A16;
    return (struct prefetcher){mat->values + ((n * width + k) >> half), depth ? count : 0,
                               depth >> half, width >> half, 0};
}

INLINE i64 count_lines(struct prefetcher p) { return p.rows * ceil_div(p.bytes, CACHE_LINE); }

INLINE void prefetch_lines(struct prefetcher *p, i64 lines) {
    while (lines > 0 && p->rows) {
        const i64 count = min(lines, ceil_div(p->bytes - p->offset, CACHE_LINE));
        const char *line = p->row + p->offset;
        _Pragma("GCC unroll 4") for (i64 i = 0; i < count; i++, line += CACHE_LINE) {
            __builtin_prefetch(line, 0, 2);
        }
        lines -= count, p->offset += count * CACHE_LINE;
        if (p->offset >= p->bytes) {  // an unaligned row reaches into one more cache line
            __builtin_prefetch(p->row + p->bytes - 1, 0, 2);
            p->offset = 0, p->row += p->stride, p->rows--;
        }
    }
}
