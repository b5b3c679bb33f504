/* What workers and servers share: settings, a GPU, a transport, the scheduler and the roster. */
#ifndef SV_PS_PEER_MEMBER_H
#define SV_PS_PEER_MEMBER_H

#include <pthread.h>

#include <stdatomic.h>

#include "ps/control/client/client.h"
#include "ps/control/status/status.h"
#include "ps/peer/id_set.h"
#include "src/base/buffer.h"
#include "transport/transport.h"

#define SV_MEMBER_DESCRIPTORS 28 /* of its engine, shm and tcp vans, and line to the scheduler */
#define SV_SPARE_DESCRIPTORS 8   /* for shared memory and checkpoints */

/* What a member tells the others when it joins. The strings belong to the roster. */
struct sv_peer_info {
    const char *host_id;
    const char *gpu;                     /* its bus id, or NULL */
    const char *addresses[SV_VAN_COUNT]; /* NULL for a van that it lacks */
    enum sv_switch local_reduce;
    uint64_t incarnation; /* the epoch that began with its joining; 0 for the first of its rank */
    uint64_t claims;      /* the ids up to this one were given out before that */
    bool is_gone;         /* the engine has read the news of that */
};

struct sv_member;

/* A role's share of a status report, made with the runtime's lock, on which it may wait briefly.
 * Returns its counters. */
typedef json_t *sv_role_report(struct sv_member *member, struct sv_waits *waits);

struct sv_member {
    struct sv_settings settings;
    bool holds_clock;
    struct sv_gpu *gpu;
    struct sv_runtime *runtime;
    struct sv_transport *transport;
    struct sv_poller poller;               /* its role's */
    struct sv_thread_budget thread_budget; /* once it has joined */
    struct sv_control *control;
    int world, rank, workers, servers; /* as in the roster */
    int job_workers;
    uint64_t incarnation;
    struct sv_peer_info *cards[2]; /* by role, then rank; the workers are its world's */
    pthread_mutex_t news_lock;     /* so that heartbeats never wait for the engine */
    struct sv_buffer news;
    json_t *later_cards; /* which the cards' strings may belong to */
    atomic_bool has_news;
    /* What the scheduler said when the last worker went. */
    atomic_bool job_stores_nothing, worker_has_failed;
    uint64_t heard_epoch;        /* under the runtime's lock */
    struct sv_id_set deleted;    /* the claims that it has heard are dropped, likewise */
    void *allocations;           /* a search tree, likewise */
    pthread_mutex_t report_lock; /* held for a whole report; taken before the runtime's */
    sv_role_report *report;      /* under that; NULL unless the member runs */
};

/* Opening takes three steps, with the owner's own between them. member starts zeroed, and
 * sv_member_close is safe after any of them. No event runs before sv_member_start. */
int sv_member_open(struct sv_member *member, const struct sv_node_opts *opts, enum sv_role role,
                   const struct sv_transport_events *events, const struct sv_poller_ops *poller,
                   void *context);
int sv_member_join(struct sv_member *member);
int sv_member_start(struct sv_member *member, sv_role_report *report);

/* Close the links, with their events, and leave the job. Heap blocks stay valid until close. */
void sv_member_stop(struct sv_member *member);
void sv_member_close(struct sv_member *member);

static inline const struct sv_peer_info *sv_member_peer_info(const struct sv_member *member,
                                                             sv_peer_id peer)
{
    return &member->cards[sv_peer_role(peer)][sv_peer_rank(peer)];
}

static inline sv_peer_id sv_member_self(const struct sv_member *member)
{
    return member->settings.role == SV_ROLE_WORKER ? sv_world_worker(member->world, member->rank)
                                                   : sv_peer(member->settings.role, member->rank);
}

bool sv_member_shares_host(const struct sv_member *member, sv_peer_id peer);

/* The best van that both ends have. Returns SV_ENODEV if none leads to the peer. */
int sv_member_van(const struct sv_member *member, sv_peer_id peer, enum sv_van_kind *van_p);

/* report.c: the `report` of sv_control_events, whose context is the member. */
void sv_member_report(void *context, json_t *report);

/* With the lock held: */
int sv_member_connect(struct sv_member *member, sv_peer_id peer, struct sv_link **link_p);

/* Take the oldest news, if there is any. That a peer is gone becomes the last error too. */
bool sv_member_news(struct sv_member *member, struct sv_member_event *news);

#endif
