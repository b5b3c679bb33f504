/* Sends and receives of GPU memory, as work that callers put on their streams.
 *
 * On the wire such a message is an ordinary round in host memory, so it meets any other kind of
 * send or receive, and the engine makes no CUDA call for it. The round uses a pinned bounce buffer.
 * Each message has two pieces of stream work:
 *
 *     its copy, between the program's buffer and the bounce buffer;
 *     its mark, by which the posting stream tells the engine that it has come to the message.
 *
 * A send's copy is enqueued when it is posted, and needs nothing of the peer. A receive's copy
 * waits at a doorbell, so it is enqueued only when the program asks a stream to wait for the
 * receive. Parked any earlier, it could hold up a send that the program posts next. If the bytes
 * arrive and nobody has asked, the copier enqueues it: a thread that holds no lock meanwhile. That
 * also serves a send whose input is yet to be written by an operation that is on no stream.
 *
 * Inside a host the copies may use a place in the receiver's GPU memory instead; see offer.c. A
 * send whose offer is likely, but has not come, waits at its doorbell until the engine has chosen.
 *
 * A message in a graph takes its round when a replay comes to its mark. From the first capture on,
 * so does every GPU message of that peer, direction and tag. Their marks pass a gate, one at a
 * time, so that the engine sees their order.
 *
 * Invariants:
 * - A stream waits only at doorbells that the engine opens or fails without a CUDA call.
 * - Every message that is posted takes a round, also if it fails first. So the ends stay in step.
 *
 * Threads: calls need the runtime's lock, unless they say otherwise. */
#ifndef SV_PS_COLLECTIVE_MESSAGE_H
#define SV_PS_COLLECTIVE_MESSAGE_H

#include <semaphore.h>

#include "ps/collective/internal.h"
#include "ps/collective/records.h"

/* The GPU memory that this host's senders copy to; see offer.c. */
struct sv_landing {
    void *area;
    uint8_t handle[SV_GPU_IPC_BYTES];
    bool was_tried, is_open;
    bool is_full;            /* an offer has found no room, and none has ended since */
    struct sv_offer *offers; /* in the order of their places */
};

/* A worker's GPU messages, as a module. */
struct sv_messages {
    struct sv_module module;
    const struct sv_member *member;
    struct sv_message *eager; /* that have not ended, oldest first */
    struct sv_dict gates;     /* those of the open groups */
    /* Of open groups; of closed ones, while a copy may use their buffers; and after that. */
    struct sv_captured *captured, *draining, *retired;
    bool is_stopping;

    struct sv_bounce_batch *batches;
    struct sv_bounce *idle; /* the longest idle first */
    uint64_t held_bytes;    /* in bounce buffers */

    struct sv_landing landing;
    struct sv_mapped_area *areas; /* the receivers' */
    struct sv_dict offered;       /* their offers, by id */

    bool expects_stream; /* as this pass has found: some stream is to ring or to end a copy */
    uint64_t active_ns;  /* when a message last came a step further */

    pthread_t copier;
    bool has_copier, is_summoned;
    sem_t summons;
    void *_Atomic stream;             /* the copier's */
    uint64_t probed_ns;               /* when it was last told to check that the GPU works */
    const struct sv_error *gpu_error; /* what it has found: no stream will ring again */
};

/* --- bounce.c --- */

/* In pinned memory. */
struct sv_bounce_bells {
    _Alignas(128) union sv_doorbell mark; /* a stream rings it */
    union sv_doorbell ready;              /* the engine opens it, for a copy or at a gate */
    char *place;    /* that the copy goes to or from: the buffer, or what was offered */
    uint64_t alarm; /* stays 0 */
    struct sv_program_report report;
};

/* A bounce buffer, and what its stream work needs. */
struct sv_bounce {
    struct sv_messages *messages;
    struct sv_allocation *buffer; /* NULL for a gate's */
    struct sv_bounce_bells *bells;
    void *state;     /* its programs' */
    void *event;     /* follows its last copy; NULL until that is first needed */
    uint64_t ticket; /* of that copy */
    bool is_zeroed;  /* the state is fit for a program */
    bool is_spoiled; /* a stream may yet come to its doorbells, so it is never used again */
    struct sv_bounce *prev, *next;
};

/* One end of a message. */
struct sv_message_end {
    struct sv_group *group;
    bool is_receive;
    int peer;
    enum sv_dtype dtype;
    uint64_t tag, count, bytes;
    char *data; /* on the GPU */
};

/* Taking gives up the lock while it asks the GPU for memory. A bounce that a stream may still use
 * can give back its buffer alone. Giving back ignores NULL. */
int sv_bounce_take(struct sv_messages *messages, const struct sv_message_end *end_or_null,
                   struct sv_bounce **bounce_p);
void sv_bounce_drop_buffer(struct sv_bounce *bounce);
void sv_bounce_give_back(struct sv_bounce *bounce);
void sv_bounces_close(struct sv_messages *messages); /* without the lock */

bool sv_bounce_has_copied(const struct sv_bounce *bounce); /* or failed to */

enum sv_copy_kind {
    SV_COPY_AT_ONCE,
    SV_COPY_WHEN_READY, /* with the place that is set by then */
    SV_COPY_IN_GRAPH,   /* when ready, and counted in the report */
};

/* These three are called without the lock. The first comes before a bounce is used in a graph, and
 * waits for the GPU. The gate of a mark is NULL if it has none. */
int sv_bounce_prepare_for_graph(struct sv_bounce *bounce);
int sv_bounce_enqueue_copy(struct sv_bounce *bounce, const struct sv_message_end *end,
                           enum sv_copy_kind kind, enum sv_waiting waiting, void *stream);
int sv_bounce_enqueue_mark(struct sv_bounce *bounce, struct sv_bounce *gate,
                           enum sv_waiting waiting, void *stream);

/* --- messages.c --- */

/* How a stream had best wait at a doorbell, if it may be parked at all. */
enum sv_waiting sv_messages_waiting(const struct sv_messages *messages);

void sv_messages_note_step(struct sv_messages *messages);
int sv_messages_start_copier(struct sv_messages *messages);
void sv_messages_summon_copier(struct sv_messages *messages);

/* A task of one round on the bounce buffer, under a parent of this kind that begins with an
 * sv_match. The round has no number until sv_message_take_round. It is in the group's scope if it
 * is the program's. Without a bounce it is empty. The caller starts *task_p, unless it is NULL,
 * with the status. */
int sv_message_define(const struct sv_message_end *end, const struct sv_bounce *bounce,
                      const struct sv_operation_ops *ops, bool is_programs, struct sv_task **task_p,
                      void **parent_p);
void sv_message_take_round(struct sv_match *parent, const struct sv_message_end *end);

/* For a poller: cancel the task once a stream has waited for it since then for the node's timeout.
 * *since_ns_p is SV_NEVER afterwards. */
void sv_message_limit_wait(const struct sv_messages *messages, struct sv_task *task,
                           uint64_t *since_ns_p);

/* --- message.c: those that are not in a graph --- */

/* Without the lock. It leaves *task_p NULL for a message that is better left to the engine. */
int sv_eager_post(const struct sv_message_end *end, void *stream, struct sv_task **task_p);
bool sv_eager_poll(struct sv_messages *messages);
void sv_eager_cancel(struct sv_messages *messages);

/* For the copier: enqueue a copy that is due, giving up the lock meanwhile. False if none is. */
bool sv_eager_enqueue_due(struct sv_messages *messages);

/* --- offer.c --- */

/* The other end, if the message could be placed; else NULL. */
struct sv_peer *sv_placing_peer(const struct sv_message_end *end);

/* Opening gives up the lock the first time, and closing comes without it. */
void sv_landing_open(struct sv_messages *messages);
void sv_landing_close(struct sv_messages *messages);

/* NULL if there is no room. Closing comes once the receive's copy has ended, and ignores NULL. */
struct sv_offer *sv_offer_make(struct sv_landing *landing, struct sv_peer *peer,
                               struct sv_offer_id id, uint64_t bytes);
char *sv_offer_place(const struct sv_landing *landing, const struct sv_offer *offer);
void sv_offer_close(struct sv_landing *landing, struct sv_offer *offer, bool has_arrived,
                    bool was_placed);
void sv_offer_release(struct sv_landing *landing, const struct sv_record *record);

/* --- offered.c --- */

/* For the copier: map or unmap one area, giving up the lock meanwhile. False if none is due. */
bool sv_areas_tend(struct sv_messages *messages);
bool sv_areas_need_copier(const struct sv_messages *messages);
void sv_areas_close(struct sv_messages *messages); /* without the lock */

/* Whether a send had better wait a moment for its offer; and that one has, in vain. */
bool sv_offered_is_likely(const struct sv_messages *messages, const struct sv_peer *peer);
void sv_offered_note_miss(const struct sv_messages *messages, const struct sv_peer *peer);

/* NULL unless it has come and its area is mapped. Closing comes once the send's copy has ended, and
 * ignores NULL. */
struct sv_offered *sv_offered_take(struct sv_messages *messages, const struct sv_peer *peer,
                                   struct sv_offer_id id, uint64_t bytes);
char *sv_offered_place(const struct sv_offered *offered);
void sv_offered_close(struct sv_messages *messages, struct sv_offered *offered);

/* The records have the right size. */
int sv_offered_add(struct sv_messages *messages, const struct sv_record *record);
void sv_offered_withdraw(struct sv_messages *messages, const struct sv_record *record);
void sv_offered_hear(struct sv_messages *messages, const struct sv_event *event);

/* --- message_graph.c --- */

/* Without the lock. joiner is a further stream to bring into the capture, or NULL. */
int sv_captured_post(const struct sv_message_end *end, void *stream, void *joiner,
                     struct sv_task **task_p);
bool sv_captured_poll(struct sv_messages *messages);
void sv_captured_close(struct sv_messages *messages);

/* The gate that marks of such messages pass, or NULL if none has been captured. */
struct sv_bounce *sv_gate_find(const struct sv_message_end *end);

/* Take the round that the message would have had, and fail it for the peer. */
void sv_message_forfeit(const struct sv_message_end *end, const struct sv_error *why);

#endif
