// A mixture of experts: route each token, sort the choices by expert, multiply, and combine.
//
// Sorting puts an expert's rows together, so that its weights are read once. It changes no bit of
// the result: matmul rows are independent, and a token's results are added in top-k order.

#include <math.h>

#include "matmul.h"
#include "routing.h"
#include "simd.h"

// Take the softmax of each row's logits, and select the top k. Ties go to the lowest id.
struct route {
    struct routing routing;
    const float *logits;
    i64 logits_width;
    i64 renormalize;  // make the top-k weights sum to 1
};

static struct plan route_plan(const struct launch *launch) {
    const struct routing *routing = launch->args;
    return elementwise_plan(launch->rows, routing->num_experts * routing->top_k);
}

static void route_row(const struct route *args, i64 row) {
    const i64 num_experts = args->routing.num_experts, top_k = args->routing.top_k;
    const float *logits = args->logits + row * args->logits_width;
    float max_logit = -INFINITY, total = 0, probs[num_experts + LANES];
    for (i64 e = 0; e < num_experts; e++) max_logit = logits[e] > max_logit ? logits[e] : max_logit;
    for (i64 e = 0; e < num_experts; e += LANES) {
        const vec values = load(logits, e, num_experts - e, FLOAT32);
        // Turn an infinite logit into NaN, so that it cannot look like an unlikely expert.
        store(probs, e, LANES, FLOAT32, vec_exp(values + values * 0.0f - max_logit));
    }
    for (i64 e = 0; e < num_experts; e++) {
        total += probs[e];
        probs[e] = probs[e] >= 0 ? probs[e] : 0;  // NaN rows must still select distinct experts
    }
    float *topk_weights = args->routing.topk_weights + row * top_k, chosen_total = total * 0.0f;
    for (i64 j = 0; j < top_k; j++) {
        i64 best = 0;
        for (i64 e = 1; e < num_experts; e++) best = probs[e] > probs[best] ? e : best;
        args->routing.topk_ids[row * top_k + j] = (int32_t)best;
        chosen_total += topk_weights[j] = probs[best];
        probs[best] = -1;
    }
    for (i64 j = 0; j < top_k; j++) topk_weights[j] /= args->renormalize ? chosen_total : total;
}

static void route_run(const struct launch *launch, i64 first, i64 stop) {
    for (i64 row = first; row < stop; row++) route_row(launch->args, row);
}

KERNEL(route);

// Sort the choices by expert, with a counting sort in a single task.
struct group_choices {
    struct routing routing;
};

static struct plan group_choices_plan(const struct launch *launch) {
    (void)launch;
    return (struct plan){1, 1, 1};
}

static void group_choices_run(const struct launch *launch, i64 first, i64 stop) {
    (void)first, (void)stop;
    const struct routing routing = *(const struct routing *)launch->args;
    const i64 choices = launch->rows * routing.top_k;
    memset(routing.offsets, 0, (routing.num_experts + 1) * sizeof *routing.offsets);
    for (i64 i = 0; i < choices; i++)
        routing.sorted_rows[i] = routing.offsets[routing.topk_ids[i] + 1]++;
    routing.active[0] = 0;
    for (int32_t e = 0; e < routing.num_experts; e++) {
        if (routing.offsets[e + 1]) routing.active[++routing.active[0]] = e;
        routing.offsets[e + 1] += routing.offsets[e];
    }
    for (i64 i = 0; i < choices; i++)
        routing.sorted_rows[i] += routing.offsets[routing.topk_ids[i]];
}

KERNEL(group_choices);

// Copy each token's row to the sorted rows of its choices.
struct dispatch {
    struct routing routing;
    char *out;
    const char *x;
    i64 row_bytes;
};

static struct plan dispatch_plan(const struct launch *launch) {
    const struct dispatch *args = launch->args;
    return elementwise_plan(launch->rows, args->routing.top_k * ceil_div(args->row_bytes, 4));
}

static void dispatch_run(const struct launch *launch, i64 first, i64 stop) {
    const struct dispatch args = *(const struct dispatch *)launch->args;
    for (i64 i = first * args.routing.top_k; i < stop * args.routing.top_k; i++) {
        const char *row = args.x + i / args.routing.top_k * args.row_bytes;
        memcpy(args.out + args.routing.sorted_rows[i] * args.row_bytes, row, args.row_bytes);
    }
}

KERNEL(dispatch);

// Multiply each sorted row by its expert's matrices. Inactive experts are not read.
struct expert_matmul {
    struct routing routing;
    float *y;
    const char *x;
    i64 x_dtype;
    i64 width;
    i64 dtype;
    const char *const *matrices;  // [num_experts, parts]: each may be anywhere in a mapped file
    i64 parts;
    i64 height;  // of each matrix
};

static struct plan expert_matmul_plan(const struct launch *launch) {
    const struct expert_matmul *args = launch->args;
    const i64 tasks = args->routing.active[0] * args->parts * ceil_div(args->height, TASK_HEIGHT);
    return matmul_tasks(tasks, args->width * itemsize(args->dtype));
}

static void expert_matmul_run(const struct launch *launch, i64 first, i64 stop) {
    const struct expert_matmul *args = launch->args;
    const i64 tasks = ceil_div(args->height, TASK_HEIGHT), y_width = args->parts * args->height;
    struct matmul operands = {.x_dtype = args->x_dtype, .width = args->width, .dtype = args->dtype};
    for (i64 matrix = first / tasks; matrix * tasks < stop; matrix++) {
        const i64 expert = args->routing.active[1 + matrix / args->parts],
                  part = matrix % args->parts;
        const i64 first_row = args->routing.offsets[expert],
                  rows = args->routing.offsets[expert + 1] - first_row;
        const i64 first_output = max(first - matrix * tasks, 0) * TASK_HEIGHT;
        const i64 stop_output = min((stop - matrix * tasks) * TASK_HEIGHT, args->height);
        const char *weights = args->matrices[expert * args->parts + part];
        operands.x = args->x + first_row * args->width * itemsize(args->x_dtype);
        matmul_block(&operands, args->y + first_row * y_width + part * args->height + first_output,
                     y_width, rows, weights + first_output * args->width * itemsize(args->dtype),
                     stop_output - first_output);
    }
}

KERNEL(expert_matmul);

// Write the weighted sum of each token's expert outputs, plus the gated shared expert if any.
struct combine {
    struct routing routing;
    float *out;
    const float *expert_out;
    i64 width;
    const float *shared;
    const float *logits;  // the shared expert's gate logit follows the router's
};

static struct plan combine_plan(const struct launch *launch) {
    const struct combine *args = launch->args;
    return elementwise_plan(launch->rows, args->routing.top_k * args->width);
}

static void combine_run(const struct launch *launch, i64 first, i64 stop) {
    const struct combine args = *(const struct combine *)launch->args;
    const struct routing routing = args.routing;
    for (i64 row = first; row < stop; row++) {
        const float logit =
            args.shared ? args.logits[row * (routing.num_experts + 1) + routing.num_experts] : 0;
        const vec gate = sigmoid(splat(logit + logit * 0.0f));
        for (i64 i = 0; i < args.width; i += LANES) {
            const i64 count = args.width - i, at = row * args.width + i;
            vec sum = args.shared ? gate * load(args.shared, at, count, FLOAT32) : splat(0);
            for (i64 j = row * routing.top_k; j < (row + 1) * routing.top_k; j++) {
                const vec result =
                    load(args.expert_out, routing.sorted_rows[j] * args.width + i, count, FLOAT32);
                sum = fmadd(splat(routing.topk_weights[j]), result, sum);
            }
            store(args.out, at, count, FLOAT32, sum);
        }
    }
}

KERNEL(combine);
