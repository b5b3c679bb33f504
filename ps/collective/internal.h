/* What the files of ps/collective share. */
#ifndef SV_PS_COLLECTIVE_INTERNAL_H
#define SV_PS_COLLECTIVE_INTERNAL_H

#include <pthread.h>

#include "ps/collective/collective.h"
#include "src/base/buffer.h"
#include "src/base/dict.h"
#include "src/base/dtype.h"

#define SV_GROUP_LIST_BYTES 16
#define SV_GROUP_NAMED_RANKS 8
#define SV_GROUP_NAME_BYTES (32 + SV_GROUP_NAMED_RANKS * 16)
/* The terms of each op, with the replicas in copy's place; then the rows and the columns. */
#define SV_GROUP_LAYOUTS (SV_OP_COUNT + 2)

/* The module that matches receives from any member; see match.c. */
struct sv_matcher {
    struct sv_module module;
    struct sv_store_server *executor;
    struct sv_dict lines;    /* by inbox */
    struct sv_line *stirred; /* to be looked at in the next pass */
    bool needs_review;       /* a member may have become absent */
};

/* The start of a receive's parent, which holds it back until it has its round. */
struct sv_match {
    struct sv_operation operation;
    struct sv_line *line; /* that it stands in, or NULL */
    int from;             /* an index, or SV_ANY_MEMBER */
    char delay[96];
    struct sv_match *prev, *next;
};

struct sv_groups {
    struct sv_module module; /* that polls the pipelines */
    const struct sv_member *member;
    struct sv_tasks *tasks;
    struct sv_store *store;
    struct sv_group *open;
    struct sv_pipeline *pipelines; /* also those that are retired, and yet to be freed */
    struct sv_dict counts;   /* how many groups of each list of ranks this worker has opened */
    pthread_mutex_t opening; /* held, outside the runtime's lock, to add a group of writers */
    struct sv_matcher matcher;
    struct sv_messages *messages; /* see message.h; NULL without a GPU */
};

struct sv_group {
    struct sv_groups *groups;
    struct sv_sequence *sequence;
    struct sv_scope scope;
    char name[SV_GROUP_NAME_BYTES];
    int size, index;
    int *ranks;   /* in the group's order */
    int *indexes; /* by rank; NULL until a receive from any member */
    int witness;  /* the index of a member that could still send, when match.c last looked */
    struct sv_dict pairs;       /* and other subsets, by the id of their sequence */
    struct sv_layout **layouts; /* made when first used: SV_GROUP_LAYOUTS, then one for each root */
    struct sv_layout *no_boxes; /* a receive's input; likewise */
    void *_Atomic stream;
    struct sv_pipeline *pipeline; /* NULL until the epoch's first collective on GPU memory */
    pthread_mutex_t posting;      /* held, outside the runtime's lock, to post to the pipeline */
    size_t replays;               /* tasks that run for its messages in graphs */
    uint64_t calls; /* how many of those have been posted in the epoch, whatever became of them */
    bool has_met;   /* in the epoch, all members have given GPU memory to one collective */
    bool is_internal, is_aborted;
    bool is_of_writers;    /* it runs ordered items, and lasts as long as the node */
    uint64_t writers_hash; /* which then tells it from other such groups */
    struct sv_group *prev, *next;
};

/* Without the lock: the group that runs the ordered items of these writers. */
int sv_groups_of_writers(struct sv_groups *groups, const struct sv_ordered *ordered,
                         struct sv_group **group_p);

/* --- subsets.c --- */

void sv_group_free_subsets(struct sv_group *group);

/* What tells one sequence of a group's messages from another. Members are named by index. */
struct sv_pair_key {
    uint64_t from, to, tag;
    uint64_t whole; /* 0 for sends. The parts of an uneven all-to-all have its sequence's id */
};

/* A member that sends to itself has the sequence twice, since its sends and its receives each count
 * the rounds. */
int sv_group_pair(struct sv_group *group, struct sv_pair_key key, bool is_receive,
                  struct sv_sequence **sequence_p);

/* The id of the inbox in which sends with this tag wait, at the member with this index. */
uint64_t sv_group_inbox(const struct sv_group *group, uint64_t to, uint64_t tag);

/* The sequence in which some of the group's members, with these ranks, run rounds for a purpose. */
int sv_group_subset(struct sv_group *group, const char *purpose, const int *ranks, int count,
                    struct sv_sequence **sequence_p);

static inline bool sv_is_send_or_receive(const struct sv_collective *collective)
{
    return collective->kind == SV_SEND || collective->kind == SV_RECEIVE;
}

static inline void *sv_advanced(const void *data, uint64_t bytes)
{
    return data != NULL ? (char *)data + bytes : NULL;
}

/* Where a round of the whole group goes, if not in the group's own order of collectives. */
struct sv_round_frame {
    struct sv_sequence *sequence;
    /* As in sv_round_spec. */
    uint64_t segment, agreement;
    const char *text;
    struct sv_region *region;
    struct sv_scope *scope;
};

/* recipes.c. A task for a collective's rounds, or NULL without memory; and defining them. The
 * frame may be NULL. */
struct sv_task *sv_group_task_new(const struct sv_group *group, enum sv_collective_kind kind);
int sv_group_define(struct sv_task *task, struct sv_group *group,
                    const struct sv_collective *collective, const struct sv_round_frame *frame);

/* match.c. A receive needs a match if it cannot take its round when it is posted. It is then
 * defined as unmet, and given one. from is an index, or SV_ANY_MEMBER. */
void sv_matcher_open(struct sv_groups *groups, struct sv_store_server *executor);
void sv_matcher_close(struct sv_groups *groups);
bool sv_match_is_needed(const struct sv_group *group, int from, uint64_t tag);
int sv_match_define(struct sv_operation *round, struct sv_group *group, int from, uint64_t tag);

/* For a parent of another kind, whose unmet receive has started: give that its round, now or when
 * its turn in line comes, which wakes the parent. The parent leaves when it fails. */
int sv_match_seek(struct sv_match *match, struct sv_group *group, int from, uint64_t tag);
bool sv_match_waits(const struct sv_match *match);
void sv_match_leave(struct sv_match *match);
void sv_match_inspect(const struct sv_match *match, struct sv_operation_facts *facts);

int sv_group_check_open(const struct sv_group *group); /* recipes.c */

/* recipes.c. An unmet send or receive, whose buffer lies in this region of the library's own. */
int sv_group_define_unmet(struct sv_operation *round, struct sv_group *group,
                          const struct sv_collective *collective, struct sv_region *region,
                          bool is_programs);

/* messages.c, for sends and receives of GPU memory. These need no lock. Posting leaves *task_p NULL
 * for a call that is to be an ordinary round. */
int sv_messages_open(struct sv_groups *groups);
void sv_messages_close(struct sv_messages *messages);
int sv_message_post(struct sv_group *group, const struct sv_collective *collective,
                    struct sv_task **task_p);

/* message_graph.c. Aborting fails the replays of a group's captured messages from now on.
 * Retiring comes after that, and after the group's tasks have ended. */
void sv_captured_abort(const struct sv_group *group, const struct sv_error *why);
void sv_captured_retire(struct sv_group *group);

/* enqueue.c. Posting needs no lock, and obeys ends_on. It leaves *task_p NULL if this collective is
 * not for a pipeline. */
int sv_call_post(struct sv_group *group, const struct sv_collective *collective,
                 struct sv_task **task_p);

/* pipeline.c. The first fails what the group's stream has yet to pass. After the second, the
 * group's pipelines are freed when that is safe. */
void sv_pipelines_abort(struct sv_group *group);
void sv_pipelines_let_go(struct sv_group *group);
void sv_pipelines_open(struct sv_groups *groups);
void sv_pipelines_close(struct sv_groups *groups);

#endif
