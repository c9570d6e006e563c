// The order of an image's patches: token by token, and row by row within each token's square.

#pragma once

#include "kernel.h"

struct grid {
    i64 rows, columns;  // of patches
    i64 merge;          // the side of a token's square
    i64 first;          // the patch in the launch's first row
};

struct cell {
    i64 row, column;
};

INLINE struct cell cell_of(const struct grid *grid, i64 launch_row) {
    const i64 merge = grid->merge, patch = grid->first + launch_row;
    const i64 token = patch / (merge * merge), token_columns = grid->columns / merge;
    return (struct cell){token / token_columns * merge + patch / merge % merge,
                         token % token_columns * merge + patch % merge};
}
