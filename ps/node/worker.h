/* A worker node: what its files share. All of it is under the transport's lock.
 *
 * A task has one flight for each of its items. Flights advance apart from each other, unless their
 * buffers overlap (order.h), which is what makes the order of posting free. A flight sends
 * requests: one post for each block of its tensor, and for a stored tensor pins before a pull or
 * commits after a push. Where a call has several tensors of one set, the first one's flight leads:
 * it pins or commits for them all.
 *
 * Invariants:
 * - A flight ends only when each request has been answered or its link is down, and no team's call
 *   uses its buffers. So an ended task's buffers are untouched.
 * - A push takes its round number when it is posted, and every block of that round is either
 *   posted or abandoned, so the other writers never wait for a push that has failed.
 * - The leading flights of a stored set start in the order of posting, and none passes a push that
 *   has not ended. Flights of its optimizer state take their turns among them; they run beside each
 *   other, but not beside a push or a flight of the same part. */
#ifndef SV_PS_NODE_WORKER_H
#define SV_PS_NODE_WORKER_H

#include <shardvan.h>
#include <uthash.h>
#include <utlist.h>

#include "ps/channel/hub.h"
#include "ps/memory/memory.h"
#include "ps/peer/protocol.h"
#include "src/base/index.h"
#include "src/layout/blocks.h"

/* A server, as the worker sees it. */
struct sv_contact {
    struct sv_link *link; /* NULL before first use */
    enum sv_van_kind van;
    bool connecting, resuming, departed, gone;
    uint64_t incarnation; /* of the server that the link leads to */
    uint64_t generation;  /* the node's, when the last link broke. Older flights post no more */
    const struct sv_error *why_lost; /* that link, or the server */
    struct sv_flight *held;          /* until the link has taken more of its backlog */
};

/* A context (see protocol.h), as the worker sees it. */
struct sv_sequence {
    struct sv_node *node;
    char *name;
    uint64_t id, lane, shard_bytes, lease_ms;
    uint64_t group_id; /* of a pair; else 0 */
    /* A tensor's or set's handle: see delete.c. */
    size_t refs;
    bool is_named, is_refused, is_deleted;
    uint32_t keep;
    enum sv_dtype dtype;
    struct sv_rule rule;       /* as the tensor was opened */
    struct sv_sequence *owner; /* the tensor's, if it is a part of that one's state */
    int part;
    size_t state_flying; /* flights of that part; for a set, of all its tensors' parts */
    bool unnamed;        /* errors do not speak of its rounds */
    int world, first_server, writer_count;
    int32_t *writers; /* rising; NULL for all of the job's workers */
    const struct sv_error
        *stream_failure;           /* it has released a stream, and the next post returns it */
    uint64_t stream_failure_epoch; /* unless the workers have recovered since */
    uint64_t *declared; /* by server: 1 more than the contact's generation when that was done */

    struct sv_sequence *set;          /* which has the rest; by default, the sequence itself */
    uint32_t spread;                  /* the servers, from the first, that hear of its versions */
    uint64_t rounds;                  /* pushes posted */
    uint64_t last_commit, last_whole; /* the versions that have ended, and begun, their commits */
    uint64_t held, held_pin;          /* the version that was acquired, and its first request id */
    struct sv_flight *turns;          /* if it is stored; the first may start */
    struct sv_flight *leads[2];       /* of the call that is being read: its pulls and its pushes */
    struct sv_sequence *prev, *next;  /* among the node's, once it has rounds */
};

/* What a round is about. */
struct sv_form {
    enum sv_dtype dtype;
    struct sv_shape shape;
    struct sv_blocks blocks;
    int first_server;
};

/* What a layout means for this worker and one shape. */
struct sv_plan {
    uint64_t users; /* flights, and the tensor while it caches the plan */
    uint64_t identity;
    enum sv_direction direction;
    enum sv_op op;
    uint64_t terms, agreement;
    char text[SV_LAYOUT_TEXT_BYTES];
    bool is_explicit;
    struct sv_holdings *own;
    uint64_t alike;     /* the host's workers that hold the same elements, a bit for each */
    int alike_order[2]; /* by on_gpu: the lowest of the terms' of that team */
    struct sv_plan *next;
};

struct sv_tensor {
    struct sv_sequence sequence;
    struct sv_form form;
    char *definition;
    struct sv_plan *plans; /* used last, first */
    uint64_t pushed_in_call;
    bool was_loaded;
    uint64_t version, steps;       /* as of the last push that began to commit */
    struct sv_optimizer optimizer; /* as it was opened */
    struct sv_hyper hyper, hyper_to_save;
    struct sv_tensor *states[SV_PART_COUNT]; /* those that have been asked for */
    struct sv_tensor *prev, *next;           /* among the node's handles */
    UT_hash_handle hh;
};

struct sv_set {
    struct sv_sequence sequence;
    char *definition;
    size_t tensor_count; /* that this node has opened */
    size_t handle_count; /* of its tensors, deleted ones included */
    uint64_t met_in_call, version_to_load;
    struct sv_set *prev, *next; /* among the node's handles */
    UT_hash_handle hh;
};

/* What a post gives or takes: the elements of these holdings that lie in its block. */
struct sv_side {
    const struct sv_holding *holdings;
    size_t count;
    enum sv_dtype dtype;
    uint32_t terms; /* 0 for the output */
    int order;
    struct sv_region *region;
    uint64_t offset; /* of the buffer */
};

struct sv_request {
    uint64_t request_id;
    struct sv_flight *flight;
    int server;
    bool recalls;
    bool lends;        /* the server may have mapped the flight's buffers */
    bool lends_output; /* it writes to the flight's output directly */
    char *inline_out;  /* where the answer's payload goes */
    size_t inline_bytes;
    struct sv_buffer *reply; /* or where one of any size does */
    struct sv_share *share;  /* under local reduce */
    uint64_t answer_by_ns;   /* once it has been cancelled */
    struct sv_request *prev, *next, *prev_of_all, *next_of_all, *prev_cancelled, *next_cancelled;
};

enum sv_stage {
    SV_STAGE_WAITING, /* for the caller's stream, its turn, its lead or its links */
    SV_STAGE_PINNING,
    SV_STAGE_NARROWING,
    SV_STAGE_RUNNING,
    SV_STAGE_FILLING,
    SV_STAGE_COMMITTING,
    SV_STAGE_ENDED,
};

/* How a flight is ordered among those of its group, apart from its buffers. */
enum sv_group_order {
    SV_ORDER_FREE,       /* a message, or a flight of the store */
    SV_ORDER_COLLECTIVE, /* it follows earlier barriers */
    SV_ORDER_BARRIER,    /* it follows earlier barriers and collectives */
};

struct sv_flight {
    struct sv_task *task;
    struct sv_sequence *sequence;
    struct sv_tensor *tensor; /* NULL for a collective, and for the hold on a set's version */
    const char *label;        /* of a collective */
    struct sv_form form;
    enum sv_action action; /* none, for a hold */
    struct sv_plan *gives, *takes;
    bool on_gpu;
    struct sv_span in, out; /* where they are one buffer, only out is open */
    int wire_dtype;
    struct sv_allocation *narrowed; /* the input in that type */
    uint64_t number; /* the round; for a pull the version, or an SV_VERSION_ value until known */
    uint64_t generation; /* the node's, when it started */
    uint64_t above;      /* a pin waits for a version newer than this */
    enum sv_stage stage;
    bool failed, has_turn, has_posted;
    bool is_served; /* a server reaches its buffers only through this node's engine */
    bool assigns, holds_state, is_done_with_buffers;
    enum sv_group_order group_order;
    bool is_early;         /* a save or load has to wait for it */
    bool is_late;          /* it was posted during the one that is under way */
    uint64_t step;         /* of the optimizer, once it has taken off; 0 if it is none */
    struct sv_hyper hyper; /* as when it was posted */
    bool is_committed;     /* a pull's version is one that some server has answered a pin with */
    uint64_t blocks_posted, first_pin;
    struct sv_flight *lead, *followers, *next_follower; /* lead is NULL for one that leads */
    size_t followers_flying, set_size;
    uint64_t set_steps; /* a hash of its own and its followers' steps and numbers */
    bool converting;    /* on the GPU, until the fence */
    struct sv_fence fence;
    uint64_t identity_bits; /* what a fill copies from */
    struct sv_request *requests;
    struct sv_local_round *local; /* if it goes through a team first */
    struct sv_ordering *ordering; /* its place among the flights that use the same memory */
    struct sv_flight **queue;     /* the node's list that prev and next are in, if any */
    struct sv_flight *prev, *next, *prev_turn, *next_turn;
};

struct sv_task {
    struct sv_node *node;
    size_t count, unended;
    uint64_t bytes; /* of its flights' buffers, counting the larger of each */
    uint64_t since_ns;
    bool failed;
    const struct sv_error *error;
    int borrower; /* a stopped server that still has its buffers mapped, or SV_UNSET */
    bool awaits_stream;
    struct sv_fence fence;
    struct sv_callback *callbacks; /* to fire at its end */
    union sv_doorbell *doorbell;   /* at which streams wait for its end, if any do */
    struct sv_chore *chore;        /* of a save or load, which has no flights */
    struct sv_group *group;        /* of a collective or a message, until the task has ended */
    struct sv_task *prev, *next;
    struct sv_flight flights[];
};

struct sv_node {
    struct sv_member member;
    struct sv_contact *contacts; /* by server */
    int connecting;
    uint64_t generation;  /* how many links have broken */
    uint64_t epoch;       /* that it pushes in */
    uint64_t left_before; /* it has given up the epochs before this */
    uint64_t reach_by_ns; /* when recoveries that leave a server out of reach fail; or 0 */
    const struct sv_error *last_loss; /* of a peer, in this epoch: why it recovers, if it does */
    uint64_t awaited_in; /* the epoch that a recovering worker waits for this one to enter */
    sv_peer_id awaited_by, awaited_cause;
    atomic_bool has_failed;     /* it has been told of a lost peer in this epoch */
    bool is_apart;              /* it has been restarted, and has passed no barrier since */
    struct sv_sequence *pushed; /* the sets that have rounds */
    struct sv_tensor *tensors;  /* by name */
    struct sv_set *sets;
    struct sv_tensor *tensor_handles; /* also those that have lost their names */
    struct sv_set *set_handles;
    struct sv_group *groups;
    struct sv_group_count *group_counts; /* how many groups of each list of ranks it has opened */
    struct sv_interval *reads, *writes;  /* the memory that flights use: see order.h */
    struct sv_task *unlisted;            /* a task in flight that those two lack, or NULL */
    uint64_t calls;
    struct sv_buffer pieces; /* of the post that is being written */
    struct sv_hub hub;
    struct sv_task *tasks;
    size_t tasks_flying;
    struct sv_flight *runnable, *unlinked;
    bool has_held; /* a contact may have held flights */
    struct sv_request *requests;
    struct sv_index requests_by_request_id;
    struct sv_request *cancelled; /* oldest first */
    uint64_t last_request_id;
    struct sv_inquiry *inquiries;
    struct sv_host *host;   /* NULL without local reduce */
    struct sv_chore *chore; /* the save or load that is under way */
    struct sv_group *chore_group;
    uint64_t chores;
    uint64_t chore_progress_ns; /* when a save or load last advanced; 0 before the first */
    size_t early_flights;
    struct sv_stats stats;
    uint64_t tasks_done, tasks_failed;
    struct sv_embedded *embedded; /* or NULL */
};

static inline int sv_server_after(const struct sv_node *node, int first, uint64_t steps)
{
    return (int)(((uint64_t)first + steps) % (uint64_t)node->member.servers);
}

static inline bool sv_flight_cut_off(const struct sv_flight *flight, int server)
{
    const struct sv_contact *contact = &flight->task->node->contacts[server];
    return flight->generation < contact->generation ||
           ((flight->action & SV_PUSH) && sv_epoch_of(flight->number) < contact->incarnation);
}

/* How many pushes have been posted, counting from the start of the node's epoch. */
static inline uint64_t sv_sequence_rounds(const struct sv_sequence *sequence)
{
    return sv_max(sequence->rounds, sequence->node->epoch * SV_EPOCH_ROUNDS);
}

static inline int sv_flight_server(const struct sv_flight *flight, uint64_t block)
{
    const struct sv_form *form = &flight->form;
    return sv_server_after(flight->task->node, form->first_server, block % form->blocks.spread);
}

/* NULL for a tensor that is its own set. */
static inline struct sv_set *sv_sequence_named_set(const struct sv_sequence *sequence)
{
    return sequence->set != sequence ? SV_CONTAINER_OF(sequence->set, struct sv_set, sequence)
                                     : NULL;
}

/* The set among whose turns a sequence' flights take theirs. */
static inline struct sv_sequence *sv_sequence_turns(const struct sv_sequence *sequence)
{
    return (sequence->owner != NULL ? sequence->owner : sequence)->set;
}

static inline bool sv_sequence_stored(const struct sv_sequence *sequence)
{
    return sv_sequence_turns(sequence)->keep > 0;
}

static inline bool sv_flight_steps(const struct sv_flight *flight)
{
    return flight->sequence->rule.kind != 0 && (flight->action & SV_PUSH) && !flight->assigns;
}

/* A flight's own holdings, where they lie in a buffer. */
static inline struct sv_side sv_plan_side(const struct sv_plan *plan, const struct sv_span *span)
{
    if (plan == NULL)
        return (struct sv_side){ 0 };
    return (struct sv_side){ .holdings = plan->own->holdings,
                             .count = plan->own->count,
                             .dtype = span->dtype,
                             .terms = plan->direction == SV_GIVES,
                             .order = plan->own->order,
                             .region = span->region,
                             .offset = span->offset };
}

/* contact.c. Reaching gives SV_EAGAIN while a link is not up yet; records can be queued. */
int sv_contact_reach(struct sv_node *node, int server);
int sv_sequence_reach(struct sv_sequence *sequence, int first_server, uint32_t spread);
void sv_contact_lose(struct sv_node *node, int server); /* or just its link; with the last error */
void sv_contact_take_back(struct sv_node *node, int server); /* it has a new card */
/* Tell it of the node's left_before, over a new link if only the old one was at fault. */
void sv_contact_recover(struct sv_node *node, int server);
int sv_contact_take_resumed(struct sv_node *node, struct sv_link *link, size_t bytes);
bool sv_contacts_poll(struct sv_node *node);

/* sequence.c */
int sv_sequence_open(struct sv_sequence *sequence, struct sv_node *node, const char *name);
int sv_sequence_set_writers(struct sv_sequence *sequence, const int *ranks, int count, int workers);
int sv_sequence_share_writers(struct sv_sequence *sequence, const struct sv_sequence *other);
bool sv_sequence_has_writer(const struct sv_sequence *sequence,
                            int rank);                            /* of this node's world */
int sv_sequence_check_writer(const struct sv_sequence *sequence); /* that this node is one */
char *sv_sequence_define(const struct sv_sequence *sequence, const char *head); /* to be freed */
void sv_sequence_close(struct sv_sequence *sequence);
int sv_form_make(const struct sv_node *node, enum sv_dtype dtype, int axes, const uint64_t *shape,
                 struct sv_form *form);

/* recovery.c. Learn from the servers how far these have come. It takes the lock, and waits. */
int sv_tensors_recall(struct sv_node *node, struct sv_tensor *const *tensors, size_t count);

/* Channels and teams may be waiting apart from any round, so they fail on the scheduler's word of a
 * recovery. */
void sv_node_hear_of_recovery(struct sv_node *node, const struct sv_member_event *news);
void sv_node_hear_news(struct sv_node *node); /* all that the scheduler has sent so far */
int sv_node_check_not_awaited(const struct sv_node *node);
void sv_node_note_loss(struct sv_node *node);           /* if the last error is one */
int sv_node_why_cancelling(const struct sv_node *node); /* as the last error */

/* optimizer.c */
int sv_tensor_read_optimizer(struct sv_tensor *tensor, const struct sv_optimizer *optimizer);

int sv_tensor_open_part(struct sv_tensor *tensor, int part); /* its handle in states, if need be */
int sv_flight_number_steps(struct sv_flight *lead); /* and its followers'; it has the turn */

/* tensor.c, set.c, group.c */
void sv_tensor_free(struct sv_tensor *tensor); /* ignores NULL */
int sv_tensors_list(struct sv_node *node, struct sv_tensor ***tensors_p,
                    size_t *count_p); /* all; free the array, also after an error */
void sv_tensors_free(struct sv_node *node);
void sv_set_free(struct sv_set *set);
/* Open the set of this id, which the scheduler has given as that of a tensor. */
int sv_set_find(struct sv_node *node, const char *name, uint32_t id, struct sv_set **set_p);
void sv_sets_free(struct sv_node *node);
void sv_groups_free(struct sv_node *node);

/* delete.c. Checking fails if it has been deleted; the second call takes the lock itself. */
int sv_sequence_check_live(const struct sv_sequence *sequence);
int sv_sequence_check_live_unlocked(const struct sv_sequence *sequence);
/* Whether its name now means another claim. granted, of the same name, may be NULL. */
bool sv_sequence_is_outdated(const struct sv_sequence *known, const struct sv_sequence *granted);
void sv_tensor_unname(struct sv_tensor *tensor); /* the handle stays */
void sv_set_unname(struct sv_set *set);

/* plan.c. layout may be NULL, and then op applies. cache may be NULL. */
int sv_plan_get(const struct sv_flight *flight, const struct sv_layout *layout, enum sv_op op,
                enum sv_direction direction, struct sv_plan **cache, struct sv_plan **plan_p);
void sv_plan_put(struct sv_plan *plan); /* ignores NULL */

/* item.c. Check an item and open its buffers, for a flight that has its task, sequence and form. */
int sv_flight_define(struct sv_flight *flight, const struct sv_item *item);

/* convert.c */
struct sv_span sv_flight_input(const struct sv_flight *flight); /* as it is sent */
int sv_flight_narrow(struct sv_flight *flight);
int sv_flight_fill(struct sv_flight *flight);

/* flight.c */
void sv_flight_follow(struct sv_flight *flight, struct sv_flight *lead);
void sv_flight_start(struct sv_flight *flight);
void sv_flight_release(struct sv_flight *flight); /* what was opened for it */
void sv_flight_admit(struct sv_flight *flight);   /* if it is late */
void sv_flight_wake(struct sv_flight *flight);
void sv_flight_fail(struct sv_flight *flight);   /* with the last error, which it keeps */
void sv_flight_cancel(struct sv_flight *flight); /* with the last error as the reason */
void sv_pins_release(struct sv_sequence *set, uint64_t first_request_id);
const char *sv_flight_operation(const struct sv_flight *flight); /* such as "push" */
void sv_flight_describe(const struct sv_flight *flight);         /* prefix the last error */
bool sv_flights_poll(struct sv_node *node);

/* request.c */
int sv_request_note(struct sv_flight *flight, int server, uint32_t type, struct sv_round_id round);
/* Queue an errand that has all but its request id. */
int sv_request_errand(struct sv_flight *flight, int server, const struct sv_buffer *record,
                      struct sv_buffer *reply);
/* Post the flight's next block. A pull that takes nothing from it may make no request. */
int sv_request_post(struct sv_flight *flight, const struct sv_side *in, const struct sv_side *out,
                    struct sv_share *share);
void sv_requests_cancel(struct sv_flight *flight); /* with the last error */
int sv_request_take_answer(struct sv_node *node, const void *data, size_t bytes);
void sv_requests_lose(struct sv_node *node, int server); /* with the last error */
bool sv_requests_poll(struct sv_node *node);

/* task.c. A new task's flights are zeroed. Starting takes it over, and frees it on an error. */
struct sv_task *sv_task_new(struct sv_node *node, size_t count);
int sv_task_start(struct sv_task *task, int status, void *stream, struct sv_task **task_p);
/* Unlock after starting or awaiting a task, as cheaply as the node's other work allows. */
void sv_tasks_unlock(struct sv_node *node);
/* For the next post, as a failed flight lands. By its task's end, its tensor may be deleted. */
void sv_task_keep_stream_failure(const struct sv_flight *flight);
void sv_task_end_flight(struct sv_task *task);
bool sv_task_has_ended(void *task); /* for sv_runtime_wait */
void sv_task_cancel_locked(struct sv_task *task);
void sv_tasks_close(struct sv_node *node);

/* inquiry.c. Sets the last error to why the task has not ended, asking for at most patience_ms. */
void sv_task_explain(struct sv_task *task, uint64_t waited_ms, uint64_t patience_ms);
/* List why each has not ended. It lets go of the lock, so the tasks may be gone afterwards. */
void sv_tasks_report(const struct sv_task *const *tasks, size_t count, struct sv_waits *waits,
                     uint64_t now_ns);
int sv_inquiry_take(struct sv_node *node, struct sv_link *link, const void *data, size_t bytes);

/* report.c */
sv_role_report sv_node_report;

#endif
