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
