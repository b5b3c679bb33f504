/* What the files of ps/collective share. */
#ifndef SV_PS_COLLECTIVE_INTERNAL_H
#define SV_PS_COLLECTIVE_INTERNAL_H

#include "ps/collective/collective.h"
#include "src/base/dict.h"

#define SV_GROUP_LIST_BYTES 16
#define SV_GROUP_NAMED_RANKS 8
#define SV_GROUP_LAYOUTS (SV_OP_COPY + 3) /* terms of each op, replicas, rows and columns */

struct sv_groups {
    const struct sv_member *member;
    struct sv_tasks *tasks;
    struct sv_store *store;
    struct sv_group *open;
    struct sv_dict counts; /* how many groups of each list of ranks this worker has opened */
};

struct sv_group {
    struct sv_groups *groups;
    struct sv_sequence *sequence;
    struct sv_scope scope;
    char name[32 + SV_GROUP_NAMED_RANKS * 16];
    int size, index;
    int *ranks;                 /* in the group's order */
    struct sv_dict pairs;       /* by the id of their sequence */
    struct sv_layout **layouts; /* made when first used: SV_GROUP_LAYOUTS, then one for each root */
    void *stream;
    bool is_internal, is_aborted;
    struct sv_group *prev, *next;
};

/* What tells one sequence of a group's messages from another. Members are named by index. */
struct sv_pair_key {
    uint64_t from, to, tag;
    uint64_t is_all_to_all; /* the parts of an uneven all-to-all count apart from sends */
};

int sv_group_pair(struct sv_group *group, struct sv_pair_key key, struct sv_sequence **sequence_p);

#endif
