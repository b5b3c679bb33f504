/* A set of int32 matrices in which every element tells its tensor, place and version. Two writers
 * hold them by rows, and readers by columns. */
#ifndef SV_TESTS_STORE_MODEL_H
#define SV_TESTS_STORE_MODEL_H

#include "tests/support/job.h"

#define MODEL_MAX_TENSORS 20

struct model_plan {
    int tensors, keep;
    uint64_t lease_ms;
    uint64_t large_side; /* of every seventh tensor from the fourth; 0 for a few hundred */
};

struct model {
    struct worker *worker;
    struct sv_set *set;
    struct sv_group *group; /* a reader's */
    struct sv_layout *layout;
    size_t count;
    struct sv_item items[MODEL_MAX_TENSORS];
    struct model_part {
        struct sv_local_part local;
        uint64_t columns;
        uint32_t *data;
    } parts[MODEL_MAX_TENSORS];
};

/* For writers. */
void model_define(struct model *model, struct worker *worker, const struct model_plan *plan);
void model_add_tensor(struct model *model, const struct model_plan *plan);
struct sv_task *model_start_publish(struct model *model, uint64_t version);
void model_publish(struct model *model, uint64_t version);

/* For readers, which know only the set's name. */
void model_find(struct model *model, struct worker *worker);
void model_list(struct model *model); /* takes up the tensors that are new */
uint64_t model_acquire(struct model *model, uint64_t newer_than);
struct sv_task *model_start_pull(struct model *model, uint64_t version);
void model_check(const struct model *model, uint64_t version);
uint64_t model_read(struct model *model, uint64_t version); /* pull and check; returns which */

void model_close(struct model *model);

#endif
