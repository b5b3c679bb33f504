/* A tensor with seeded contents in some kind of memory, and the result that it must give. */
#ifndef SV_TESTS_SUPPORT_TRIAL_H
#define SV_TESTS_SUPPORT_TRIAL_H

#include "tests/support/job.h"

enum trial_memory {
    TRIAL_PLAIN,
    TRIAL_SHARED,
    TRIAL_GPU_PLAIN,
    TRIAL_GPU_SHARED,
};

struct trial {
    /* The same on every worker: */
    uint64_t seed;
    enum sv_dtype dtype;
    enum sv_op op;
    int axes, keep;
    uint64_t shape[SV_MAX_AXES];
    bool small_integers; /* so that the order of the terms does not matter */
    /* Each worker's own: */
    enum trial_memory memory;
    bool in_place;
    struct sv_item item;
    char *buffers[2];
};

/* Choose a trial from a seed, with at most max_elements, in host or GPU memory. */
struct trial trial_draw(const struct worker *worker, uint64_t seed, uint64_t max_elements,
                        bool on_gpu);

/* Open the tensor, and fill in item with its input written and its output poisoned. */
void trial_open(struct worker *worker, struct trial *trial);

/* Write the input anew, for this round. */
void trial_fill(struct worker *worker, struct trial *trial, uint64_t round);

/* Assert that the output has the bits of that round's reduction in rank order, and poison it. */
void trial_check(struct worker *worker, struct trial *trial, uint64_t round);

/* Fill, post, wait and check. */
void trial_run(struct worker *worker, struct trial *trial, uint64_t round);

void trial_close(struct worker *worker, struct trial *trial);

/* One round of `count` drawn trials. Each worker has its own order and grouping into calls. */
void trials_run(struct worker *worker, struct trial *trials, size_t count);

#endif
