/* Reshards through a job's servers, for the tests in host and in GPU memory. */
#ifndef SV_TESTS_STORE_RESHARD_H
#define SV_TESTS_STORE_RESHARD_H

#include "tests/support/job.h"

struct reshard_cases {
    uint64_t first_seed, count;
    uint64_t largest; /* elements; one case in 16 has several blocks, and a few near this many */
    bool locally_reduced; /* then values are small integers, and only the results are checked */
};

/* Random cases against a naive gather-then-slice. Each runs once among others in a call, and once
 * alone to check the byte counters. A worker with a GPU has its buffers there. */
void reshard_run(struct worker *worker, struct reshard_cases cases);

/* A tensor of at most two axes; columns is 0 for one axis. */
struct sv_tensor *reshard_tensor(struct worker *worker, const char *name, enum sv_dtype dtype,
                                 uint64_t rows, uint64_t columns);

/* Push floats in one layout, pull in another, and assert what comes out. Frees both layouts. */
void reshard_expect(struct worker *worker, struct sv_tensor *tensor, struct sv_layout *from,
                    const float *in, struct sv_layout *to, const float *expected, uint64_t count);

struct sv_layout *reshard_parse(const char *text);

#endif
