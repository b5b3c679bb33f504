/* A member of a job, which is a worker or a server, and its table of peers.
 *
 * The table has one entry for each member, whatever the two roles. A worker dials a peer when it
 * first needs it, and sends its requests on that link; the peer accepts it, and serves them. When a
 * link breaks, both drop all that was on it and the worker dials once more, which begins a new link
 * generation. A peer whose second link fails too, or that the scheduler no longer counts in the
 * job, is lost. If a first link cannot be made, the scheduler tells the other end.
 *
 * A server only accepts. A worker that accepts a link dials back, so two workers have a link each
 * way, and each is to the other what it is to a server. The two links break and mend apart. A
 * worker's link to itself serves both ways.
 *
 * When a process is restarted, or the workers recover, the scheduler begins an epoch. Workers enter
 * it at a barrier, and number the rounds of every sequence from its start. A process's incarnation
 * is the epoch that it joined in. A link begins with the incarnation, so that one from an earlier
 * process of the same rank is refused.
 *
 * The rest of ps/ is modules. The member passes each the records of its types and all events, and
 * polls it in every pass.
 *
 * Threads: everything is called, and calls back, with the runtime's lock, unless it says otherwise.
 */
#ifndef SV_PS_PEER_PEER_H
#define SV_PS_PEER_PEER_H

#include "ps/control/client/client.h"
#include "ps/control/status/status.h"
#include "ps/memory/memory.h"
#include "transport/transport.h"

/* Those of its runtime, its shm and tcp vans, and its control client. */
#define SV_MEMBER_DESCRIPTORS 28
#define SV_SPARE_DESCRIPTORS 8 /* for shared memory and checkpoints */

/* --- The wire. Records are in the byte order of the hosts. --- */

/* Each type has one struct, in the folder that speaks it. */
enum sv_record_type {
    /* ps/peer */
    SV_RECORD_HELLO = SV_FIRST_RECORD_TYPE,
    SV_RECORD_WELCOME,
    SV_RECORD_RECOVER,
    SV_RECORD_FAREWELL,
    SV_RECORD_ANSWER,
    SV_RECORD_CANCEL,
    SV_RECORD_EXPLAIN,
    /* ps/store */
    SV_RECORD_DECLARE,
    SV_RECORD_POST,
    SV_RECORD_PIN,
    SV_RECORD_COMMIT,
    SV_RECORD_ABANDON,
    SV_RECORD_PENDING,
    SV_RECORD_FAILED,
    SV_RECORD_FORGO,
    SV_RECORD_RECALL,
    SV_RECORD_DELETE,
    /* ps/checkpoint */
    SV_RECORD_CHECKPOINT,
    SV_RECORD_PROGRESS,
    /* ps/local */
    SV_RECORD_VOTE,
    SV_RECORD_GO,
    SV_RECORD_QUIT,
    SV_RECORD_ABORT,
    SV_RECORD_BREAK,
    /* ps/channel */
    SV_RECORD_CHANNEL_OPEN,
    SV_RECORD_CHANNEL_OFFER,
    SV_RECORD_CHANNEL_MESSAGE,
    SV_RECORD_CHANNEL_END,
    /* ps/collective */
    SV_RECORD_PLACE_OFFER,
    SV_RECORD_PLACE_WITHDRAW,
    SV_RECORD_PLACE_RELEASE,
};

/* A record that has arrived. Its data is aligned to 8, and valid until the handler returns. */
struct sv_record {
    struct sv_peer *peer;
    struct sv_link *link; /* that it came over; the keys in it are valid on this link only */
    uint32_t type;
    const void *data;
    size_t bytes;
};

/* SV_EPROTO, for a record that makes no sense. */
int sv_record_refuse(uint32_t type, size_t bytes);

/* Queue a record of a head and then an error, which may be NULL. A NULL link is ignored. */
void sv_record_send(struct sv_link *link, uint32_t type, const void *head, size_t head_bytes,
                    const struct sv_error *error);

/* The error that follows a record's head, as sv_error_new makes one. It is never NULL. */
#define sv_record_error(record, head_bytes)                                                        \
    sv_record_read_error(record, head_bytes, &(struct sv_error){ 0 })
struct sv_error *sv_record_read_error(const struct sv_record *record, size_t head_bytes,
                                      struct sv_error *error);

/* Whether a name fits in a record; `what` is such as "set" or "channel". */
int sv_name_check(const char *name, const char *what);

/* Far more rounds than a job can take, and such that a version's digits show both its parts. */
#define SV_EPOCH_ROUNDS UINT64_C(1000000000000)

static inline uint64_t sv_epoch_of(uint64_t round)
{
    return round / SV_EPOCH_ROUNDS;
}

/* A sequence is the rounds of one tensor, set or group, or of one pair of a group's members. */
struct sv_round_id {
    uint64_t sequence, number, block;
};

/* --- The member --- */

/* Only ps/peer writes these, and none changes between joining and leaving. */
struct sv_member {
    struct sv_settings settings;
    struct sv_gpu *gpu; /* or NULL */
    struct sv_runtime *runtime;
    struct sv_transport *transport;
    struct sv_buffers *buffers;
    struct sv_control *control; /* NULL once it has left */
    struct sv_thread_budget thread_budget;
    sv_peer_id self;
    int world, rank;      /* world 0 is the job's own members; workers that attach have another */
    int workers, servers; /* the workers are those of its world */
    int job_workers;      /* those of world 0 */
    uint64_t incarnation; /* 0 for the first process of its rank */
    struct sv_peers *peers;
};

/* These five are called without the lock. The member starts zeroed, and closing is safe after any
 * step. Modules are added before the start, and are freed between leaving and closing. */
int sv_member_open(struct sv_member *member, const struct sv_node_opts *opts, enum sv_role role);
int sv_member_join(struct sv_member *member, bool has_nccl);
int sv_member_start(struct sv_member *member);
/* Wait, up to the heartbeat limit, until other workers have all that this one has sent them. Then
 * close the links, with their events. */
void sv_member_leave(struct sv_member *member);
void sv_member_close(struct sv_member *member);

/* Wait until the modules have had all that the scheduler has sent so far. */
void sv_member_catch_up(const struct sv_member *member);

/* Whether the scheduler has said that the peer is gone or recovers, and no pass has read that yet.
 * It needs no lock, so that a thread can tell that the passes are held up. */
bool sv_member_has_unread_departure(const struct sv_member *member, sv_peer_id peer);

bool sv_member_is_orphaned(const struct sv_member *member); /* the scheduler is gone */

/* Whether the scheduler has dropped the tensor, set or group with this id. A module that learns
 * of that sooner, or of more, notes it. */
bool sv_member_knows_deleted(const struct sv_member *member, uint64_t claim);
int sv_member_note_deleted(const struct sv_member *member, uint64_t claim);

/* --- Modules --- */

enum sv_event_kind {
    /* One of the peer's links is about to go down, or a peer that has no link is lost. Streams
     * that wait for it must be released now. Requests end afterwards, once the link is down. It
     * may come more than once. */
    SV_ON_LOSS,
    SV_ON_LINKED,    /* a peer that this member has dialled has accepted the link */
    SV_ON_RELINKING, /* a link in place of a broken one is open: tell the peer what it missed */
    SV_ON_PRESENCE,  /* what sv_peer_why_absent says may have changed, for this peer or for all */
    SV_ON_LEFT,      /* the scheduler no longer counts the peer, which may be itself or this one */
    SV_ON_RESTARTED, /* another process has taken the peer's rank */
    SV_ON_VACANT,    /* the job's last worker is about to leave */
    SV_ON_RECOVERY,  /* a worker recovers, perhaps this one; what waits for it waits in vain */
    SV_ON_EPOCH,     /* this worker has entered an epoch */
    SV_ON_DELETED,   /* the scheduler has dropped a tensor, set or group */
};

struct sv_event {
    enum sv_event_kind kind;
    sv_peer_id peer;
    const struct sv_error *why;          /* of a loss, a leaving or a recovery */
    const struct sv_member_event *cause; /* the scheduler's message, if the event comes from one */
};

struct sv_module;

/* All are optional. */
struct sv_module_ops {
    uint32_t first_record, last_record;                                    /* the types it takes */
    int (*take)(struct sv_module *module, const struct sv_record *record); /* errors cut the link */
    void (*hear)(struct sv_module *module, const struct sv_event *event);
    bool (*poll)(struct sv_module *module); /* returns whether it did anything */
    /* A peer asks why its round waits: append what this module knows, and blame those at fault. */
    void (*explain)(struct sv_module *module, struct sv_peer *asker,
                    const struct sv_round_id *round, struct sv_error *answer);
    /* Add its share to the answer to `shardvan status`. It may wait briefly. */
    void (*report)(struct sv_module *module, struct sv_waits *waits, json_t *counters);
    bool (*needs_gpu)(struct sv_module *module); /* its work may need another CUDA call */
};

/* A module embeds this. */
struct sv_module {
    const struct sv_module_ops *ops;
    struct sv_module *next;
};

/* Modules are called in the order of adding. */
void sv_module_add(const struct sv_member *member, struct sv_module *module,
                   const struct sv_module_ops *ops);

bool sv_member_needs_gpu(const struct sv_member *member); /* any module does */

/* Whether no pass of the process has CUDA calls to make, which a parked stream could hold up. A
 * caller that has kept a stream parked since it last asked says so, to spare the modules a search.
 */
bool sv_member_may_park(const struct sv_member *member, bool has_stayed_parked);

/* Count a reason, by 1 or -1, why peers may need this member at any moment, such as an open
 * channel. While there is none, a caller may keep the runtime to itself between two calls. */
void sv_member_count_duty(const struct sv_member *member, int change);
bool sv_member_is_on_duty(const struct sv_member *member);

/* --- Peers. An entry lasts until the member closes. --- */

/* What a member tells the others when it joins. */
struct sv_peer_info {
    const char *host_id;
    const char *gpu;                     /* its bus id, or NULL */
    uint64_t gpu_id;                     /* a hash of its UUID, which holds across host ids; or 0 */
    const char *addresses[SV_VAN_COUNT]; /* NULL for a van that it lacks */
    enum sv_switch local_reduce;
    bool has_nccl; /* it has a GPU and local_reduce is not off, and NCCL has loaded */
    uint64_t incarnation;
    uint64_t claims; /* the ids up to this one were given out before it joined */
};

/* Servers and the workers of this member's world, itself included, always have an entry. On a
 * server an attached worker has one once it has been heard from or of. For any other this gives
 * NULL. */
struct sv_peer *sv_peer_find(const struct sv_member *member, sv_peer_id id);
struct sv_peer *sv_member_server(const struct sv_member *member, int rank);
struct sv_peer *sv_member_worker(const struct sv_member *member, int rank); /* of its world */

sv_peer_id sv_peer_name(const struct sv_peer *peer);
const struct sv_peer_info *sv_peer_info(const struct sv_peer *peer); /* zeroed for another world */
bool sv_peer_shares_host(const struct sv_peer *peer);
bool sv_peer_has_left(const struct sv_peer *peer); /* by the scheduler's word */

/* A number that is equal for the members of one host, in this member's table; SV_UNSET for a worker
 * of another world. It changes if the peer is restarted elsewhere. */
int sv_peer_host(const struct sv_peer *peer);

/* What a server's host can carry, as a multiple of what a typical host of this world's workers can:
 * the ratio of the NICs that their members use, where tcp counts as one. 0 if it has such workers.
 */
double sv_peer_spare_rate(const struct sv_peer *server);

/* The best van that both ends have. Returns SV_ENODEV if none leads to the peer. */
int sv_peer_van(const struct sv_peer *peer, enum sv_van_kind *van_p);

/* On a worker, dial the peer unless there is a link. Records can be queued after either success.
 * The link to itself is up at once.
 * Returns: SV_EAGAIN until the link is up; the reason if the peer is lost or the link is closing.
 */
int sv_peer_reach(struct sv_peer *peer);

/* The link that records to the peer go on: on a worker, the one that it has dialled. It may be
 * down, or NULL. */
struct sv_link *sv_peer_link(const struct sv_peer *peer);

/* Why its last link broke, or why it is lost; NULL if neither has happened. */
const struct sv_error *sv_peer_error(const struct sv_peer *peer);
bool sv_peer_is_lost(const struct sv_peer *peer);

/* Each link after a peer's first has a higher generation than any before it, to any peer. So what
 * began in one generation of the member's may not go on with a peer whose generation is higher.
 * These three are about the links that sv_peer_link gives. */
uint64_t sv_peer_generation(const struct sv_peer *peer);
uint64_t sv_member_generation(const struct sv_member *member);
uint64_t sv_peer_incarnation(const struct sv_peer *peer); /* of the process at its link's end */

/* Why a round of this epoch cannot count on a post from the worker, which may be this one; or NULL.
 * A worker that has gone on to a later epoch still counts for the rounds that it has posted to. */
const struct sv_error *sv_peer_why_absent(const struct sv_peer *peer, uint64_t epoch,
                                          bool has_posted);

/* Whether that gives NULL for every worker. */
bool sv_peers_all_present(const struct sv_member *member, uint64_t epoch);

/* On a server: whether all of the job's own workers have gone for good. If so, it sets *has_died_p
 * if any did without a goodbye. */
bool sv_peers_all_gone(const struct sv_member *member, bool *has_died_p);

/* Queue a record for every peer that has a link. */
void sv_peers_send(const struct sv_member *member, uint32_t type, const void *data, size_t bytes);

/* --- Requests: records that begin with a uint64_t id, and get exactly one answer --- */

#define SV_ANY_BYTES SIZE_MAX

struct sv_request;

/* The peer has answered, or its link is down. Either way it now leaves the request's buffers alone,
 * unless sv_link_on_loan says otherwise. The payload is valid until this returns. */
typedef void sv_request_done(struct sv_request *request, const struct sv_error *error,
                             const void *payload, size_t bytes);

/* The sender embeds this. */
struct sv_request {
    uint64_t id;
    struct sv_peer *peer;
    sv_request_done *done;
    size_t answer_bytes;
    uint64_t answer_by_ns;          /* once it has been cancelled; else 0 */
    bool has_extra_time;            /* for that answer, which it has yet to use */
    struct sv_request *prev, *next; /* among those that have been cancelled */
};

/* Send a copy of the record with the next id, which is one more than the last. A payload of another
 * size than answer_bytes cuts the link. On an error `done` does not run. */
int sv_request_send(struct sv_request *request, struct sv_peer *peer, uint32_t type,
                    const void *record, size_t bytes, size_t answer_bytes, sv_request_done *done);

/* Ask a peer why a round waits. subject is the round's request, or 0. The answer is an error. */
int sv_request_explanation(struct sv_request *request, struct sv_peer *peer, uint64_t subject,
                           struct sv_round_id round, sv_request_done *done);

uint64_t sv_request_id(const struct sv_request *request);
struct sv_peer *sv_request_peer(const struct sv_request *request);

/* Have the peer answer soon. Any but this member that does not within the heartbeat limit is cut
 * off. */
void sv_request_cancel(struct sv_request *request, const struct sv_error *why);

/* The peer passes the request on, so a cancel gives it twice as long. It can then cut off a third
 * member that does not answer, and name that one. */
void sv_request_note_relayed(struct sv_request *request);

/* Have the peer let go of what it still holds for a request that it has answered. */
void sv_request_release(struct sv_peer *peer, uint64_t id);

/* The other end: a request that this member is serving. */
struct sv_incoming;

struct sv_incoming_ops {
    /* The sender has cancelled or released it, or its link is down. This may come again. */
    void (*cancel)(struct sv_incoming *incoming, const struct sv_error *why);
    /* Append why it has no answer yet, and blame those at fault. */
    void (*explain)(struct sv_incoming *incoming, struct sv_error *answer);
};

/* Whoever serves it embeds this. */
struct sv_incoming {
    uint64_t id;
    struct sv_peer *peer; /* NULL once it is closed */
    struct sv_link *link;
    const struct sv_incoming_ops *ops;
};

/* The record has at least its id. Closing ignores one that is closed, or zeroed. */
int sv_incoming_open(struct sv_incoming *incoming, const struct sv_record *record,
                     const struct sv_incoming_ops *ops);
void sv_incoming_close(struct sv_incoming *incoming);

/* Answer with the error, or if that is NULL with the payload. The first may come before or after
 * closing. The second is for a request that is answered at once, and needs no sv_incoming. */
void sv_incoming_answer(const struct sv_incoming *incoming, const struct sv_error *error,
                        const void *payload, size_t bytes);
void sv_record_answer(const struct sv_record *record, const struct sv_error *error,
                      const void *payload, size_t bytes);

/* --- A worker's epoch --- */

uint64_t sv_epoch_current(const struct sv_member *member);

/* If the error is SV_EPEERLOST, it is the reason that a recovery will give. has_failed_task says
 * that the program hears of it, so that its next barrier may begin an epoch. Servers ignore this.
 */
void sv_epoch_note_loss(const struct sv_member *member, const struct sv_error *error,
                        bool has_failed_task);

/* The program has been given this status by a barrier, which counts as a failed task does. */
void sv_epoch_note_failure(const struct sv_member *member, int status);

/* The reason to give for a cancel, as sv_error_new makes one: the recovery, or else the program. */
#define sv_epoch_why_cancelling(member) sv_epoch_explain_cancel(member, &(struct sv_error){ 0 })
struct sv_error *sv_epoch_explain_cancel(const struct sv_member *member, struct sv_error *error);

/* Both fail while another worker waits for this one to recover. The second also fails until this
 * one's own recovery has ended, or if it has been restarted and the push has other writers. */
int sv_epoch_check_not_awaited(const struct sv_member *member);
int sv_epoch_check_may_push(const struct sv_member *member, bool has_other_writers);

/* Whether it has seen a failure or has been restarted, and so may enter an epoch at a barrier. */
bool sv_epoch_may_end(const struct sv_member *member);

/* The steps of a recovery. Leaving refuses pushes, and returns the peer that is the cause.
 * Relinking tells the servers and the workers that it has dialled, over new links where need be,
 * and waits for those. Entering returns whether the epoch is new to this worker. The last call
 * fails once a peer has long been out of reach. */
sv_peer_id sv_epoch_leave(const struct sv_member *member);
int sv_epoch_relink(const struct sv_member *member);
bool sv_epoch_enter(const struct sv_member *member, uint64_t epoch);
int sv_epoch_check_reach(const struct sv_member *member);

#endif
