/* The tensors that a benchmark moves: a model's, or one made-up tensor. */
#ifndef SV_CLI_BENCH_MODEL_H
#define SV_CLI_BENCH_MODEL_H

#include <shardvan/store.h>

#include "cli/bench/bench.h"
#include "cli/model.h"

#define SV_BENCH_TENSOR_ALIGNMENT 64 /* within a worker's buffer */
#define SV_BENCH_POISON                                                                            \
    0xa5 /* a number in every float type, as a NaN would match an expected NaN */

struct sv_bench_model {
    struct sv_model files;
    struct sv_safetensor invented;       /* has no data */
    const struct sv_safetensor *tensors; /* the files', or that one */
    size_t count;
    uint64_t bytes; /* of all tensors */
};

/* Whether --model, or --bytes and --dtype, are given as they must be. */
int sv_bench_model_check_options(const struct sv_bench_options *options);

/* A made-up tensor has one axis or, as a matrix, two that are as near as a power of two allows.
 * Ownership: the caller calls sv_bench_model_close, after a failure too, and does not move it. */
int sv_bench_model_open(const struct sv_bench_options *options, bool matrix,
                        struct sv_bench_model *model);
void sv_bench_model_close(struct sv_bench_model *model);

/* Whether it can be opened and, if there is an optimizer, has something to train. */
int sv_bench_model_check_file(const struct sv_bench_options *options);

/* At most SV_BENCH_BLOCK_BYTES of a tensor, from any byte offset. */
void sv_bench_model_read(const struct sv_safetensor *tensor, uint64_t offset, void *values,
                         size_t bytes);

/* Open one of the tensors in the store. Its type and shape are added to opts. */
int sv_bench_model_tensor(const struct sv_bench_model *model, size_t index, struct sv_node *node,
                          struct sv_tensor_opts *opts, struct sv_tensor **tensor_p);

#endif
