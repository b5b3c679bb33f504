/* A small model that the servers train, and what its weights and state must be, bit for bit. */
#ifndef SV_TESTS_SUPPORT_LEARNER_H
#define SV_TESTS_SUPPORT_LEARNER_H

#include "src/base/optimizer.h"
#include "tests/support/job.h"

enum {
    LEARNERS = 6,
    LEARNER_ELEMENTS = 90000, /* of the largest, which spreads over five servers */
};

struct learner {
    const char *name;
    enum sv_dtype dtype;
    uint64_t shape[2];
    struct sv_optimizer optimizer;
    bool in_set;
    struct sv_tensor *tensor;
    uint64_t steps;
    float *parts[SV_PART_COUNT]; /* the master weights also stand for those of a float32 tensor */
};

/* Open them all under names with this prefix, with the values that they start from. */
struct learner *learners_open(struct worker *worker, const char *prefix);
void learners_free(struct learner *learners);

void learners_assign(struct worker *worker, struct learner *learners);

/* Take steps here alone, as this many workers would have. */
void learners_replay(struct learner *learners, int workers, int steps);

/* A step in flight, each with a learning rate and a layout of its own. */
struct lesson;
struct lesson *lesson_post(struct worker *worker, struct learner *learners);
void lesson_finish(struct lesson *lesson); /* and check the weights that it brought */

void learners_train(struct worker *worker, struct learner *learners, int steps);

/* Pull the weights and all state, and compare them and the count of steps. */
void learners_check(struct worker *worker, const struct learner *learners);

/* Run one item on host memory to its end. */
int learner_move(struct worker *worker, struct sv_tensor *tensor, enum sv_action action,
                 const struct sv_layout *layout, void *data, uint64_t bytes);

#endif
