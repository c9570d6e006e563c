// The experts that each token chose, and the rows of those choices after sorting by expert.

#pragma once

#include "kernel.h"

struct routing {
    i64 num_experts;
    i64 top_k;
    int32_t *topk_ids;     // [rows, top_k]
    float *topk_weights;   // [rows, top_k]
    int32_t *sorted_rows;  // [rows, top_k]: the row of each choice after sorting
    int32_t *offsets;      // [num_experts + 1]: each expert's first sorted row
    int32_t *active;       // the number of experts that have rows, followed by their ids
};
