/* A process group: one sequence for its collectives, and one for each pair that sends. */
#ifndef SV_PS_COLLECTIVE_GROUP_H
#define SV_PS_COLLECTIVE_GROUP_H

#include "ps/node/worker.h"

#define SV_GROUP_LIST_BYTES 16
#define SV_GROUP_LAYOUTS (SV_OP_COPY + 3) /* terms of each op, replicas, rows and columns */

struct sv_group {
    struct sv_sequence sequence;
    int size, index;
    int *ranks;                        /* in the group's order */
    uint8_t list[SV_GROUP_LIST_BYTES]; /* a hash of them */
    struct sv_pair *pairs;             /* by context */
    struct sv_layout **layouts; /* made when first used: SV_GROUP_LAYOUTS, then one for each root */
    void *stream;
    size_t tasks_flying;
    bool aborted;
    struct sv_group *prev, *next;
};

/* The library's own group of all workers. */
int sv_group_open_own(struct sv_node *node, struct sv_group **group_p);

/* Fail the group's next round for all members, with the last error, which it keeps. */
void sv_group_abandon(struct sv_group *group);

/* What tells one sequence of a group's messages from another. Members are named by index. */
struct sv_pair_key {
    uint64_t from, to, tag;
    uint64_t is_all_to_all; /* the parts of an uneven all-to-all count apart from sends */
};

int sv_group_pair(struct sv_group *group, struct sv_pair_key key, struct sv_sequence **sequence_p);

#endif
