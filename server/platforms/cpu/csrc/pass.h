// A pass multiplies a few rows of x by one K block of a few vectors, with its sums in registers.

#pragma once

#include "prefetch.h"
#include "unpack.h"

struct pass {
    float *totals;
    i64 totals_width;
    const char *x;
    i64 x_bytes;  // between rows
    i64 k_block;
    uvec *weights;               // unpacked, and small enough to stay in L1
    const struct group *groups;  // one for each vector
    struct prefetcher next;
    i64 lines;  // the share of `next` that each pass prefetches
};

// Prefetch `bytes` of x for later passes, in the rows from `first` to `stop` after this pass's
// first.
INLINE void prefetch_rows(const struct pass *pass, i64 first, i64 stop, i64 bytes) {
    for (i64 row = first; row < stop; row++) prefetch_bytes(pass->x + row * pass->x_bytes, bytes);
}
