/* One end of a channel: what the files of the exchange share. All of it is under the transport's
 * lock, but no call that puts work on a GPU stream is, because a full stream blocks such calls.
 *
 * The two ends are alike. Each peer is a peer, each peer has a mailbox in each slot, and the
 * ends of a mailbox send a message in turns: its tensors, written straight to their places, and
 * then one record. So the answer is the credit, and nothing can be overwritten or overflow. A
 * tensor that the van cannot take from its buffer, or bring to its place, passes through the peer's
 * areas, which are made and registered when the channel opens.
 *
 * A call or an answer is first written down as a command. On the host it is sent at once. On a GPU
 * the caller's stream makes the command's copies and stores its number to a flag, and the engine
 * sends it then. A graph stores the same number in each replay. In the other direction the stream
 * waits at its slot's gate, then fetches the list of copies that the engine has left, for a kernel.
 * So the engine never needs the GPU to release a stream, and no queue that streams share can
 * deadlock it. Where the process has other work that does need the GPU, the host waits for the
 * gate to open before the stream is given its wait.
 *
 * A worker and a server whose GPUs share memory have all copies made by the worker's stream: the
 * server lends its answer. Two processes on one GPU would otherwise take turns for each copy. */
#ifndef SV_PS_CHANNEL_INTERNAL_H
#define SV_PS_CHANNEL_INTERNAL_H

#include <utlist.h>

#include "ps/channel/hub.h"
#include "ps/channel/records.h"
#include "ps/memory/memory.h"
#include "src/kernels/copy_list.h"

#define SV_MAX_CAPACITY_BYTES (UINT64_C(1) << 40)
#define SV_PARCEL_ALIGN 256
#define SV_NO_SLOT INT32_MIN

/* The arguments of a call or an answer. */
struct sv_call_args {
    const struct sv_parcel *parcels;
    size_t parcel_count;
    const struct sv_place *places;
    size_t place_count;
};

/* A place of this end's. */
struct sv_recv_buffer {
    struct sv_target target;
    struct sv_span span;
};

/* A tensor on its way out. */
struct sv_send_buffer {
    struct sv_parcel_record record;
    struct sv_span from;
    int target; /* among the mailbox's, or SV_UNSET */
};

/* One peer's share of a command. */
struct sv_message {
    struct sv_buffer sends, recvs;
    uint64_t bytes, padded_bytes;
};

struct sv_command {
    uint32_t number; /* from 1 */
    int slot;
    int first, last; /* the peers that it goes to */
    bool captured;
    bool deferred; /* an answer to requests that had not come when it was written */
    bool may_copy; /* a call whose answers may have to be copied to their places */
    uint64_t called_ns;
    struct sv_buffer copies; /* sv_listed_copy: to be made before it is sent */
    struct sv_command *next; /* among the spare ones */
    struct sv_message messages[];
};

struct sv_write {
    struct sv_move move;
    struct sv_key key;
    struct sv_mailbox *mailbox;
    struct sv_user_buffer *allocation;
};

enum sv_turn {
    SV_TURN_THEIRS,
    SV_TURN_ARRIVED, /* ours, but no wait has taken the message yet */
    SV_TURN_OURS,
};

struct sv_mailbox {
    struct sv_channel_peer *peer;
    int slot;
    enum sv_turn turn;
    bool has_message; /* it counts as arrived once this end's own writes have ended too */
    bool unanswered;  /* by the server's program, whose streams may be far behind it */
    uint32_t writing;
    uint32_t parcel_count, copy_count, recv_count, target_count;
    struct sv_mailbox *prev, *next; /* among the channel's arrivals */
    uint64_t since_ns; /* when a call on a GPU started, by sv_now_ns; for its stream's deadline */
    struct sv_timing timing, last_timing; /* by sv_monotonic_ns */
    struct sv_parcel parcels[SV_MAX_PARCELS];
    struct sv_listed_copy copies[SV_MAX_PARCELS]; /* that bring them to where they are read */
    struct sv_recv_buffer recvs[SV_MAX_PARCELS];  /* a server's stay; a worker's are the call's */
    struct sv_target targets[SV_MAX_PARCELS];     /* the peer's, likewise */
    char *target_data[SV_MAX_PARCELS];            /* where they are mapped, on a shared GPU */
    struct sv_write writes[SV_MAX_PARCELS];
};

/* A slab of GPU memory that a server lends answers from. */
struct sv_shared_slab {
    char *data; /* in this process */
    uint64_t bytes;
};

struct sv_channel_peer {
    struct sv_channel *channel;
    sv_peer_id id;
    struct sv_link *link;
    uint64_t channel_id; /* in records; 0 until the worker has asked */
    bool maps, shares_gpu;
    bool offered, ready;
    /* Each is an area for what comes in, then one for what goes out. The first is in this end's
     * memory. The second is what the van reaches: the same block, or pinned host memory. */
    struct sv_allocation *local, *wire;
    struct sv_key area; /* the peer's */
    uint64_t area_offset;
    char *area_data; /* where that is mapped, on a shared GPU */
    struct sv_shared_slab *slabs;
    size_t slab_count;
    struct sv_mailbox *mailboxes; /* by slot */

    bool ended, closed, released; /* by its END or death; in good command; as in END */
    bool reported;                /* sv_channel_wait_any has told of its end */
    bool told, told_released;     /* of this end's END */
    const struct sv_error *why_ended;
};

/* Pinned. A stream waits for SV_GATE_OPEN or SV_GATE_FAILED. One store of the low half both closes
 * the gate and gives the engine a command's number, and cannot undo a failure. */
union sv_gate {
    uint64_t word;
    struct {
        uint32_t low, failed;
    };
};
#define SV_GATE_OPEN UINT64_C(1)
#define SV_GATE_FAILED (UINT64_C(1) << 32)

struct sv_slot {
    int arrived;    /* mailboxes in SV_TURN_ARRIVED */
    int unanswered; /* mailboxes that are */
    int pending;    /* commands, not captured, that their streams have yet to reach */
    bool called;    /* by the worker's program, which has not waited since */
    bool awaited;   /* a thread is in sv_slot_wait */
    bool by_stream; /* its last wait was sv_channel_wait_stream */
    bool parked;    /* a stream was given a wait at its closed gate, and may still be there */
    bool open;      /* the gate is, for the messages that are there now */
    bool may_copy;  /* after the gate */
    union sv_gate *gate;
    uint32_t *flags;           /* pinned, by peer: for the numbers of answers to one worker */
    struct sv_copy_list *list; /* pinned */
    void *gpu_list;            /* where the stream fetches that to */
};

struct sv_channel {
    struct sv_hub *table;
    struct sv_runtime *runtime;
    struct sv_transport *transport;
    struct sv_gpu *gpu; /* NULL for host memory */
    char *name, *definition;
    bool is_server, all_map;
    int depth, peer_count, ready_count;
    uint64_t in_bytes, out_bytes;   /* capacities */
    uint64_t in_stride, out_stride; /* of a slot's part of an area */
    struct sv_channel_peer *peers;  /* by rising rank */
    bool *own_ranks;                /* by rank: the channel's ends of this one's role */
    struct sv_slot *slots;
    struct sv_mailbox *arrivals; /* oldest first */
    struct sv_place *places;     /* a server's, as given */
    struct sv_span *place_spans;
    size_t place_count; /* of each slot */

    struct sv_buffer holds;    /* pointers to the counters that sv_channel_hold has raised */
    struct sv_buffer commands; /* pointers, by number */
    struct sv_command *spare_commands;
    struct sv_allocation *signals; /* the gates, flags and lists */
    uint64_t *ones;                /* among them: a word that holds no wait */
    struct sv_allocation *gpu_lists;
    void *stream;                        /* for callers that give none */
    int watched;                         /* commands that a stream may reach at any time */
    const struct sv_slot *just_captured; /* of the last call, if that went into a graph */
    bool has_streamed, waits_by_stream, answers_singly;
    bool has_graph; /* a wait has been captured */
    struct sv_parking parking;

    int waiters;
    uint64_t spin_ns, active_ns, review_at_ns;
    bool failed, closing, any_ended;
    uint64_t draining_since_ns; /* when closing began to wait for its streams; else 0 */
    const struct sv_error *error;

    struct sv_timing *trace; /* a ring */
    uint64_t trace_capacity, traced;
    struct sv_channel *prev, *next;
};

static inline struct sv_span sv_allocation_span(const struct sv_allocation *block, uint64_t offset)
{
    return (struct sv_span){ .data = block->data + offset,
                             .region = block->region,
                             .offset = block->offset + offset };
}

static inline struct sv_send_buffer *sv_message_sends(const struct sv_message *message,
                                                      size_t *count_p)
{
    *count_p = sv_buffer_bytes(&message->sends) / sizeof(struct sv_send_buffer);
    return (void *)sv_buffer_data(&message->sends);
}

static inline struct sv_recv_buffer *sv_message_recvs(const struct sv_message *message,
                                                      size_t *count_p)
{
    *count_p = sv_buffer_bytes(&message->recvs) / sizeof(struct sv_recv_buffer);
    return (void *)sv_buffer_data(&message->recvs);
}

static inline struct sv_listed_copy *sv_command_copies(const struct sv_command *command,
                                                       size_t *count_p)
{
    *count_p = sv_buffer_bytes(&command->copies) / sizeof(struct sv_listed_copy);
    return (void *)sv_buffer_data(&command->copies);
}

/* Of all its slices. */
static inline uint64_t sv_place_bytes(const struct sv_channel *channel,
                                      const struct sv_place *place)
{
    return place->bytes * (place->peer == SV_EVERY ? (uint64_t)channel->peer_count : 1);
}

static inline uint64_t sv_ns_between(uint64_t from_ns, uint64_t to_ns)
{
    return to_ns - sv_min(from_ns, to_ns);
}

/* channel.c */
/* Lock, whatever the result, and check the slot and the channel's health. */
int sv_channel_enter(struct sv_channel *channel, int slot);
/* Name the channel and the slot, or SV_NO_SLOT, in the error if status is one. Leaving unlocks. */
int sv_channel_describe(const struct sv_channel *channel, int slot, int status);
int sv_channel_leave(struct sv_channel *channel, int slot, int status);
int sv_channel_check_slot(const struct sv_channel *channel, int slot);
/* The peers that a rank or SV_EVERY stands for. */
int sv_channel_select(const struct sv_channel *channel, int rank, int *first_p, int *last_p);
struct sv_channel_peer *sv_channel_find_peer(const struct sv_channel *channel,
                                             sv_peer_id peer); /* or NULL */
/* Keep memory that a stream or a graph may use at any later time: raise its count of users, once,
 * until the channel closes. NULL is ignored. */
int sv_channel_hold(struct sv_channel *channel, uint64_t *users);
void sv_channel_drop_holds(struct sv_channel *channel);
/* Whether the van takes tensors straight from this span. */
bool sv_channel_peer_reaches(const struct sv_channel_peer *peer, const struct sv_span *span);

/* define.c, which needs no lock. A channel that it has begun is closed in the usual way. */
int sv_channel_define(struct sv_channel *channel, const struct sv_channel_opts *opts);

/* place.c, which needs none either. */
int sv_channel_check_buffer(const struct sv_channel *channel, const void *data, uint64_t bytes);
int sv_place_check(const struct sv_channel *channel, const struct sv_place *place);
/* A recv for the slice of this index, in a place that lies in `whole`. */
struct sv_recv_buffer sv_recv_buffer_make(int slot, const struct sv_place *place,
                                          struct sv_span whole, int index);
/* Whether one for this key may follow these. */
int sv_recv_buffer_admit(const struct sv_channel_peer *peer, const struct sv_recv_buffer *recvs,
                         size_t count, uint64_t key);

/* open.c. Adds who has not opened it to the last error. */
void sv_channel_append_unopened(const struct sv_channel *channel);

/* handshake.c */
int sv_handshake_begin(struct sv_channel *channel);
int sv_handshake_take_open(struct sv_hub *table, struct sv_link *link, const void *data,
                           size_t bytes);
int sv_handshake_take_offer(struct sv_channel_peer *peer, const void *data, size_t bytes);
void sv_handshake_drop_opens(struct sv_hub *table, sv_peer_id peer,
                             uint64_t id); /* all of the peer's for 0 */
void sv_channel_peer_drop_areas(struct sv_channel_peer *peer);
bool sv_target_valid(const struct sv_target *target);

/* pool.c */
int sv_command_take(struct sv_channel *channel, struct sv_command **command_p);
struct sv_command *sv_command_find(const struct sv_channel *channel, uint32_t number);
void sv_command_spare(struct sv_channel *channel, struct sv_command *command);
int sv_commands_reserve(struct sv_channel *channel);
void sv_commands_free(struct sv_channel *channel);

/* command.c */
/* For a command that has its slot, its peers and `deferred`. */
int sv_command_write(struct sv_channel *channel, struct sv_command *command,
                     const struct sv_call_args *args);
/* Find each send's target. Fails if the message does not fit the peer's places. */
int sv_message_aim(struct sv_message *message, const struct sv_mailbox *mailbox);
/* Fill in its target's region. Returns whether the peer can write there. */
bool sv_recv_buffer_offer(const struct sv_channel_peer *peer, struct sv_recv_buffer *recv);

/* send.c. The command's copies have been made, and it is its turn. A fault fails the channel. */
void sv_command_send(struct sv_channel *channel, struct sv_command *command, uint64_t reached_ns);

/* receive.c */
int sv_parcel_read(const struct sv_parcel *parcel, struct sv_parcel_record *record,
                   uint64_t *bytes_p);
int sv_message_take(struct sv_channel_peer *peer, const void *data, size_t bytes);
void sv_mailbox_settle(struct sv_mailbox *mailbox);     /* to SV_TURN_ARRIVED, if it is time */
void sv_mailbox_take(struct sv_mailbox *mailbox);       /* from there to SV_TURN_OURS */
void sv_mailbox_drop_recvs(struct sv_mailbox *mailbox); /* if they are a call's */

/* wait.c */
int sv_slot_check_wait(const struct sv_channel *channel, int slot);
int sv_slot_wait(struct sv_channel *channel, int slot, uint64_t timeout_ms);
int sv_slot_await(struct sv_channel *channel, int slot, uint64_t timeout_ms); /* takes nothing */
void sv_slot_explain(const struct sv_channel *channel, int slot, uint64_t waited_ms);
/* Add to the last error whom a wait for the slot, or for any request, lacks. */
void sv_slot_append_missing(const struct sv_channel *channel, int slot);
void sv_channel_append_silent(const struct sv_channel *channel);

/* stream.c. Posting and waiting let go of the lock meanwhile, and copying does not need it. */
int sv_streams_open(struct sv_channel *channel);
int sv_stream_post(struct sv_channel *channel, struct sv_command *command, void *stream);
int sv_stream_wait(struct sv_channel *channel, int slot, void *stream, bool captured);
int sv_stream_copy(struct sv_gpu *gpu, void *stream, const struct sv_listed_copy *copies,
                   size_t count);
void sv_gate_open(struct sv_channel *channel, int slot);
void sv_gate_close(struct sv_channel *channel, int slot); /* for a wait on the host */
void sv_gates_fail(struct sv_channel *channel);
bool sv_streams_poll(struct sv_channel *channel);
/* Without the lock: whether the channel has not failed, and no flag is up that could fail it. */
bool sv_streams_quiet(const struct sv_channel *channel);

/* end.c */
int sv_channel_fail(struct sv_channel *channel);     /* with the last error; raises the first one */
void sv_channel_hang_up(struct sv_channel *channel); /* as it closes; takes the lock */
void sv_channel_peer_end(struct sv_channel_peer *peer);  /* with the last error */
void sv_channel_peer_tell(struct sv_channel_peer *peer); /* that this end sends it no more */
int sv_channel_peer_take_end(struct sv_channel_peer *peer, const void *data, size_t bytes);
/* A peer that has ended, and that the slot would wait for in vain; or NULL. */
struct sv_channel_peer *sv_slot_loss(const struct sv_channel *channel, int slot);
/* Fail the channel if its opening, a call or a stream waits for a peer that has ended. */
void sv_channel_review(struct sv_channel *channel);

/* close.c. Both take the lock. From the first on, a stream that waits in vain fails the channel.
 * The second lets the streams finish, and says if one was released without its tensors. */
void sv_channel_begin_draining(struct sv_channel *channel);
int sv_channel_drain(struct sv_channel *channel);

/* timing.c */
void sv_timing_finish(struct sv_mailbox *mailbox);

#endif
