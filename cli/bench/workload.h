/* One worker's tensors in `bench sync`, `bench save` and `bench load`. */
#ifndef SV_CLI_BENCH_WORKLOAD_H
#define SV_CLI_BENCH_WORKLOAD_H

#include "cli/bench/memory.h"
#include "cli/bench/model.h"
#include "cli/bench/values.h"

struct sv_bench_workload {
    struct sv_bench_memory memory;
    struct sv_bench_model model;
    struct sv_item *items;             /* one for each tensor, ready for sv_post */
    void *in, *out;                    /* the same for --in-place */
    struct sv_bench_training training; /* so far; with no optimizer, its kind is 0 */
};

/* Open the tensors and allocate their buffers. With an optimizer, assign the model's values.
 * Ownership: the caller calls sv_bench_workload_close, after a failure too. */
int sv_bench_workload_open(const struct sv_bench_options *options, struct sv_node *node,
                           struct sv_bench_workload *workload);
void sv_bench_workload_close(struct sv_bench_workload *workload);

/* Put this worker's contribution into the input. */
int sv_bench_workload_fill(struct sv_bench_workload *workload);

/* Post the action for all tensors in one call, and wait for it. A push counts as a step. */
int sv_bench_workload_post(struct sv_bench_workload *workload, enum sv_action action);

/* Overwrite the output, so that no earlier round's result can pass for the next one's. */
int sv_bench_workload_poison(struct sv_bench_workload *workload);

/* Compare the output with the sum in rank order: bit for bit, unless any_order. Of trained weights,
 * a sample from all over each tensor is compared.
 * Returns: SV_EMISMATCH, naming the first wrong tensor and element. */
int sv_bench_workload_verify(struct sv_bench_workload *workload, bool any_order);

/* Save the output as safetensors, with the model's metadata. */
int sv_bench_workload_dump(struct sv_bench_workload *workload, const char *path);

#endif
