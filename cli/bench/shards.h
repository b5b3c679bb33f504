/* One worker's parts of a model under one layout, end to end in a buffer. */
#ifndef SV_CLI_BENCH_SHARDS_H
#define SV_CLI_BENCH_SHARDS_H

#include "cli/bench/memory.h"
#include "cli/bench/model.h"

struct sv_bench_shard {
    const struct sv_safetensor *tensor;
    const struct sv_layout *layout;
    struct sv_local_part part;
    enum sv_dtype dtype;
    uint64_t offset, bytes; /* in the buffer */
};

struct sv_bench_shards {
    struct sv_layout *layouts[SV_MAX_AXES + 1]; /* for tensors with that many axes */
    struct sv_bench_shard *shards;              /* one for each tensor */
    size_t count;
    uint64_t span; /* of the buffer */
    char *buffer;
};

/* Work out what a rank holds. A cut of an axis that a tensor lacks cuts its last one, and a scalar
 * is replicated. Tensors that convert to dtype are held in it, unless that is SV_UNSET.
 * Ownership: the caller sets buffer and frees it, and calls close, after a failure too. */
int sv_bench_shards_open(const struct sv_bench_model *model, const char *layout, int dtype,
                         int rank, struct sv_bench_shards *shards);
void sv_bench_shards_close(struct sv_bench_shards *shards);

/* Put the model's values into the buffer. */
int sv_bench_shards_fill(const struct sv_bench_shards *shards, struct sv_bench_memory *memory);

/* Overwrite the buffer, so that no earlier round's result can pass for the next one's. */
int sv_bench_shards_poison(const struct sv_bench_shards *shards, struct sv_bench_memory *memory);

/* Returns: SV_EMISMATCH, naming the first tensor and element that are not the model's. */
int sv_bench_shards_verify(const struct sv_bench_shards *shards, struct sv_bench_memory *memory);

#endif
