/* What the files of the store's client share. */
#ifndef SV_PS_STORE_CLIENT_INTERNAL_H
#define SV_PS_STORE_CLIENT_INTERNAL_H

#include <utlist.h>

#include "ps/local/local.h"
#include "ps/store/client/client.h"
#include "src/base/dict.h"

/* The handles that a program has of one kind: tensors, or sets. */
struct sv_handles {
    struct sv_dict by_name;
    struct sv_sequence *all; /* also those that have lost their names */
};

struct sv_store {
    struct sv_module module;
    const struct sv_member *member;
    struct sv_tasks *tasks;
    struct sv_local *local; /* NULL without local reduce */
    struct sv_handles tensors, sets;
    struct sv_sequence *pushed; /* those that count rounds, and have had one */
    struct sv_sequence *closed; /* the same, for as long as only other workers have them */
    uint64_t visit;             /* a mark for what one call has seen; each call takes a new one */
    struct sv_buffer draft;     /* the post that is being written */
    struct sv_stats stats;

    /* As of this epoch, since the next may bring members back on other hosts. */
    struct sv_dict clusters; /* by lane */
    /* The workers of this host that use relays. It is 0 where a tensor gains nothing from them: if
     * there is only one such worker, or all servers are on this host. */
    int team_size;
};

/* A cluster, which the sequences of one lane and their rounds share. */
struct sv_shared_cluster {
    uint64_t lane;
    uint64_t users; /* rounds, and the store while it caches the cluster */
    struct sv_cluster *cluster;
    int index; /* this worker's, among its members */
};

/* See handle.c. */
enum sv_handle_state {
    SV_HANDLE_OPEN,
    SV_HANDLE_DELETING,
    SV_HANDLE_DELETED,
};

/* The requests that keep a version on a set's servers, one on each. */
struct sv_pins {
    uint64_t first_id; /* the others' ids follow */
    uint32_t count;
};

struct sv_sequence {
    struct sv_store *store;
    char *name;
    /* What its DECLARE says; see sv_declare_record. */
    uint64_t id, group, inbox, lane, shard_bytes, lease_ms;
    struct sv_sequence *set; /* the set that counts its rounds and versions; itself if standalone */
    struct sv_sequence *owner; /* the tensor whose optimizer state this is a part of, or NULL */
    struct sv_rule rule;       /* as the tensor was opened */
    int part, world, writer_count;
    enum sv_dtype dtype;
    uint32_t keep;
    int32_t *writers;        /* rising; NULL for all of the job's workers */
    int32_t *order;          /* the same as another module has listed them; else NULL */
    struct sv_dict declared; /* see sv_declaration_is_due */
    int first_server;
    uint32_t spread; /* how many servers, from the first, hear of its versions */
    struct sv_scope scope;

    /* Only where it is its own `set`: */
    uint64_t rounds;                  /* pushes posted */
    uint64_t last_whole, last_commit; /* the last versions whose commits have begun, and ended */
    uint64_t held;                    /* the version that the program has acquired, or 0 */
    struct sv_pins held_pins;
    struct sv_queue turns;       /* its pushes and pulls, until they have ended or started */
    struct sv_queue state_users; /* those of its tensors' optimizer state that have started */
    size_t relayed_pulls;        /* calls that read a version through relays, and have not ended */
    size_t pushes;               /* of its tensors, that have not ended */
    bool is_in_use;              /* a part of a state: one of those is at it */
    struct sv_sequence *prev_pushed, *next_pushed;

    /* Only of a tensor or a set that the program has opened: */
    enum sv_handle_state state;
    bool is_named; /* opening its name gives it */
    size_t refs;
    char *definition;   /* what all workers must agree on, in words */
    uint64_t visit;     /* the store's, when a call last saw it */
    uint64_t gpus_seen; /* one more than an epoch in which all its writers have GPUs; or 0 */
    struct sv_sequence *prev, *next;
};

/* What a layout means for this worker and one shape. */
struct sv_view {
    uint64_t users; /* rounds, and the tensor while it caches the view */
    uint64_t identity;
    enum sv_direction direction;
    enum sv_op op;
    uint64_t terms, agreement;
    char text[SV_LAYOUT_TEXT_BYTES];
    bool is_explicit;
    struct sv_holdings *own;
    struct sv_local_match match;
    uint64_t epoch; /* the match holds for no other */
    /* Once an ordered item has asked: who holds what, if that is as in a collective. */
    bool has_holder;
    enum sv_holder holder; /* else SV_NOBODY */
    int root;              /* an index among the writers */
    struct sv_view *next;
};

/* Both begin with their sequence, so the handles of either kind are pointers to that too. */
struct sv_tensor {
    struct sv_sequence sequence;
    struct sv_sharding sharding;
    struct sv_view *views; /* the most recently used comes first */
    bool was_loaded;
    uint64_t version, steps;       /* as of the last push that began to commit */
    struct sv_optimizer optimizer; /* as it was opened */
    struct sv_hyper hyper, hyper_to_save;
    struct sv_tensor *states[SV_PART_COUNT]; /* those that have been asked for */
};

struct sv_set {
    struct sv_sequence sequence;
    size_t tensor_count;             /* that this worker has opened */
    size_t handle_count;             /* of its tensors, deleted ones included */
    struct sv_operation *parents[2]; /* of the pulls and the pushes of the call being read */
    uint64_t version_to_load;
};

enum sv_round_stage {
    SV_ROUND_READY,
    SV_ROUND_NARROWING, /* rounding its input to the wire's dtype */
    SV_ROUND_POSTING,
    SV_ROUND_FILLING, /* writing an op's identity where the output's layout asks for it */
};

/* This worker's part in a push or a pull of one tensor. */
struct sv_round {
    struct sv_operation operation;
    struct sv_sequence *sequence;
    struct sv_tensor *tensor; /* NULL in another module's sequence */
    const char *label;
    struct sv_sharding sharding;
    enum sv_action action; /* as on the wire, where an assign is a push */
    bool assigns, on_gpu;
    bool is_unmet;                 /* see sv_round_spec */
    bool may_be_placed, is_placed; /* see sv_round_allow_placing */
    int sender;                    /* of a receive; SV_UNSET for any other round */
    struct sv_view *gives, *takes;
    struct sv_span in, out; /* where they are one buffer, only out is open */
    struct sv_round_weight weight;
    int wire_dtype;
    uint64_t number;     /* for a pull, the version; 0 until that is known */
    uint64_t generation; /* the member's link generation when it started */

    /* Set by the parent of a stored tensor's round; see sv_post_record. */
    bool is_committed;
    uint64_t step, set_size, set_steps;
    struct sv_hyper hyper; /* as when it was posted */

    enum sv_round_stage stage;
    struct sv_shared_cluster *cluster; /* of the route, or NULL */
    struct sv_route route;
    struct sv_route_cursor cursor;
    struct sv_leg leg;        /* the next to be posted, while has_leg */
    uint64_t salt, segment;   /* see sv_round_leg_id */
    uint64_t window_elements; /* in unanswered posts that count against the route's window */
    bool has_leg, has_posted;
    bool uses_relays;  /* else it posts to the executors, and tells the relays so */
    bool falls_back;   /* a relay has failed its pull, which begins again without them */
    bool executes;     /* it has posted to this worker itself */
    bool needs_engine; /* some of its bytes move only in this worker's passes */
    struct sv_local_stage *local;
    struct sv_allocation *narrowed;
    bool is_converting; /* on the GPU, until the fence */
    struct sv_fence fence;
    uint64_t identity_bits; /* what a fill copies from */
};

/* What a round keeps with each post. */
struct sv_post_note {
    struct sv_local_share *share;
    struct sv_peer *executor; /* where a relay passes the post on to; NULL if it went to no relay */
    uint64_t block;           /* the id of a relayed post's block */
    uint64_t window_elements;
    char *inline_out;  /* where the answer's inline output goes */
    bool lends;        /* the peer may have mapped the round's buffers */
    bool lends_output; /* it writes to the round's output directly */
};

static inline int sv_store_check_servers(const struct sv_store *store)
{
    return store->member->servers > 0 ? SV_OK : sv_fail(SV_EINVAL, "the job has no servers");
}

static inline struct sv_runtime *sv_sequence_runtime(const struct sv_sequence *sequence)
{
    return sequence->store->member->runtime;
}

/* One of the sequence's servers, counting from its first. */
static inline struct sv_peer *sv_sequence_server(const struct sv_sequence *sequence, uint32_t index)
{
    const struct sv_member *member = sequence->store->member;
    return sv_member_server(member, sv_server_after(member, sequence->first_server, index));
}

/* Free the closed sequences of this claim, or with 0 all. */
void sv_sequences_forget(struct sv_store *store, uint64_t claim);

/* NULL for a tensor that is its own set. */
static inline struct sv_set *sv_sequence_named_set(const struct sv_sequence *sequence)
{
    return sequence->set != sequence ? (struct sv_set *)sequence->set : NULL;
}

/* The set in whose queue a sequence's pushes and pulls take their turns. */
static inline struct sv_sequence *sv_sequence_turn_set(const struct sv_sequence *sequence)
{
    return (sequence->owner != NULL ? sequence->owner : sequence)->set;
}

static inline bool sv_sequence_is_stored(const struct sv_sequence *sequence)
{
    return sv_sequence_turn_set(sequence)->keep > 0;
}

/* Whether the round can no longer count on the peer: the link has broken since its start, or it is
 * a push of an earlier epoch than the peer's process. */
static inline bool sv_round_is_cut_off(const struct sv_round *round, const struct sv_peer *peer)
{
    return round->generation < sv_peer_generation(peer) ||
           ((round->action & SV_PUSH) && sv_epoch_of(round->number) < sv_peer_incarnation(peer));
}

static inline bool sv_round_steps(const struct sv_round *round)
{
    return round->sequence->rule.kind != 0 && (round->action & SV_PUSH) && !round->assigns;
}

/* sequence.c */
int sv_sequence_open(struct sv_sequence *sequence, struct sv_store *store, const char *name);
int sv_sequence_set_writers(struct sv_sequence *sequence, const int *ranks, int count, int workers);
int sv_sequence_share_writers(struct sv_sequence *sequence, const struct sv_sequence *other);
bool sv_sequence_has_writer(const struct sv_sequence *sequence, int rank); /* of this world */
int sv_sequence_check_writer(const struct sv_sequence *sequence); /* that this worker is one */
int sv_sequence_define(struct sv_sequence *sequence, const char *head); /* writes its definition */

/* declare.c */
void sv_sequence_declare(struct sv_sequence *sequence, const struct sv_peer *peer);

/* What has come of reaching several peers. It starts zeroed. */
struct sv_reach {
    struct sv_peer *pending; /* the first whose link is not up */
    int status;              /* of the last that has failed */
};
void sv_sequence_reach_peer(struct sv_sequence *sequence, struct sv_peer *peer,
                            struct sv_reach *reach);
int sv_reach_conclude(const struct sv_reach *reach, struct sv_operation *waiter);
/* Reach its servers and declare it to them. While a link is not up, this has the waiter sleep and
 * returns SV_EAGAIN. Without a waiter that counts as success, since records can be queued. */
int sv_sequence_reach(struct sv_sequence *sequence, struct sv_operation *waiter);
/* Send one request to each of its servers that is not lost. pins may be NULL. */
int sv_sequence_ask(struct sv_sequence *sequence, struct sv_operation *operation,
                    const struct sv_request_spec *request, struct sv_pins *pins);

/* handle.c. Checking fails once a delete has begun; the second call takes the lock itself. */
int sv_sequence_check_live(const struct sv_sequence *sequence);
int sv_sequence_check_live_unlocked(const struct sv_sequence *sequence);
/* The handle of this name. If there is none, that becomes `added`, which may be NULL. It takes the
 * lock. */
void *sv_handle_look_up(struct sv_store *store, struct sv_handles *handles, const char *name,
                        struct sv_sequence *added);
void sv_handle_set_state(struct sv_sequence *sequence, enum sv_handle_state state);
void sv_tensor_retire(struct sv_tensor *tensor); /* it has been deleted */
void sv_set_retire(struct sv_set *set);          /* likewise, with its tensors */
void sv_tensor_free(struct sv_tensor *tensor);   /* ignores NULL */
void sv_handles_free(struct sv_store *store);

/* The options of a tensor or set as the scheduler keeps them, for workers that open it by name. The
 * name of a tensor's set, with its zero byte, follows the writers. */
struct sv_spec {
    struct sv_shape shape;
    uint64_t lease_ms;
    struct sv_rule rule;
    int32_t dtype, keep;
    uint32_t set_name_bytes;
    int32_t writer_count; /* 0 for all */
    int32_t writers[];
};

/* spec.c. Claiming takes the id and first server of a grant. Unless that is known, it asks the
 * scheduler, which checks that all workers agree. sharding is NULL for a set. Reading gives NULL
 * as a failure. */
int sv_spec_claim(struct sv_sequence *sequence, const struct sv_sharding *sharding,
                  const struct sv_grant *known);
const struct sv_spec *sv_spec_read(const void *data, size_t bytes);

/* set.c. Open the set of this id, which the scheduler has given as that of a tensor. */
int sv_set_find(struct sv_store *store, const char *name, uint32_t id, struct sv_set **set_p);

/* optimizer.c */
int sv_tensor_read_optimizer(struct sv_tensor *tensor, const struct sv_optimizer *optimizer);
int sv_tensor_open_part(struct sv_tensor *tensor, int part); /* its handle in states, if need be */

/* recall.c. As sv_store_recall, for these tensors. */
int sv_tensors_recall(struct sv_store *store, struct sv_tensor *const *tensors, size_t count);

/* view.c. layout may be NULL, and then op applies. */
int sv_view_get(const struct sv_round *round, const struct sv_layout *layout, enum sv_op op,
                enum sv_direction direction, struct sv_view **view_p);
void sv_view_put(struct sv_view *view); /* ignores NULL */

/* post.c. One of a call's items, whose tensor is this store's. It needs no lock. */
int sv_item_read(const struct sv_store *store, const struct sv_item *items, size_t index,
                 struct sv_item *item);

/* item.c. Checking is the first half of sv_round_define, and opens only the round's views. Of a
 * buffer with explicit boxes, only the stretch from the first box to the last is used. */
int sv_round_check(struct sv_round *round, const struct sv_round_spec *spec,
                   const struct sv_item *item);
struct sv_address_range sv_view_used_part(const struct sv_view *view, const struct sv_span *span);

/* convert.c. The sides are the round's own holdings, as they are sent and received. */
struct sv_side sv_round_in_side(const struct sv_round *round);
struct sv_side sv_round_out_side(const struct sv_round *round);
int sv_round_narrow(struct sv_round *round);
int sv_round_fill(struct sv_round *round);

/* cluster.c. Refreshing is for the start of an epoch. Without a sequence, the cluster is of all
 * workers of this one's world. Putting ignores NULL. */
void sv_clusters_refresh(struct sv_store *store);
int sv_cluster_get(struct sv_store *store, const struct sv_sequence *sequence,
                   struct sv_shared_cluster **shared_p);
void sv_cluster_put(void *shared);
void sv_cluster_forget(const struct sv_sequence *sequence);
void sv_clusters_free(struct sv_store *store);

/* legs.c. The id, the path and the team are those of the round's next leg. Posting goes as far as
 * the route's window allows. */
int sv_round_plan(struct sv_round *round, const struct sv_round_spec *spec);
/* Send a pull through relays if that saves bytes, and return whether it does. It has not begun, and
 * its version stays until it ends. */
bool sv_round_pull_by_relays(struct sv_round *round);
/* After an error, stop posting such a pull; false for any other round. Once its requests have
 * ended, the second call begins it again without relays. */
bool sv_round_fall_back(struct sv_round *round);
void sv_round_go_direct(struct sv_round *round);
void sv_round_next_leg(struct sv_round *round);
/* As sv_route_next, for this worker and the round's route. */
bool sv_round_walk(const struct sv_round *round, struct sv_route_cursor *cursor,
                   struct sv_leg *leg);
struct sv_peer *sv_leg_executor(const struct sv_round *round, const struct sv_leg *leg);
struct sv_peer *sv_leg_first_stop(const struct sv_round *round, const struct sv_leg *leg);
struct sv_round_id sv_round_leg_id(const struct sv_round *round);
struct sv_path sv_round_leg_path(const struct sv_round *round);
int sv_round_draft_team(const struct sv_round *round, const struct sv_path *path);
int sv_round_reach(struct sv_round *round);
int sv_round_post_legs(struct sv_round *round);
void sv_round_abandon_legs(struct sv_round *round, const struct sv_error *why);

/* block.c. Posting sends the round's next leg; it is the `post` of sv_local_stage_ops. */
int sv_round_post(void *owner, const struct sv_side *in, const struct sv_side *out,
                  struct sv_local_share *share);
int sv_round_take_answer(struct sv_operation *operation, const struct sv_answer *answer);

/* round.c */
int sv_round_open_local(struct sv_round *round);
void sv_round_give_up_local(struct sv_operation *operation, const struct sv_error *why);

/* version.c. Adopting gives a stored tensor's round its parent: a new one if *parent_p is NULL. */
int sv_version_adopt_round(struct sv_round *round, uint64_t version,
                           struct sv_operation **parent_p);
/* Whether the operation waits for a version that would take another push of this worker's. */
bool sv_version_is_hopeless(const struct sv_operation *operation);

#endif
