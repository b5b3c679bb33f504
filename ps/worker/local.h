/* Reducing inside a host first. A team is those of a host's GPU workers that hold terms of the same
 * elements. For each block, NCCL reduce-scatters among them and each pushes its share. If they all
 * want those elements back, each pulls its share and NCCL all-gathers. So the network carries one
 * copy per team.
 *
 * NCCL needs every rank to issue the same calls in the same order. Each worker therefore votes for
 * a call when it is ready, the team's first worker (the leader) announces the call once all have,
 * and all issue calls in the order announced. A worker that has voted issues the call even if its
 * task has failed meanwhile, unless the leader aborts the round first.
 *
 * Each round has its own window of blocks. With a shared one, two hosts that post their tensors in
 * different orders would each wait for the other. */
#ifndef SV_PS_WORKER_LOCAL_H
#define SV_PS_WORKER_LOCAL_H

#include <pthread.h>

#include "ps/worker/worker.h"
#include "src/device/nccl.h"

#define SV_MAX_HOST_WORKERS 64

/* The GPU workers of this host and party. Sets of them have a bit for each index. */
struct sv_host {
    struct sv_node *node;
    int size, index;
    int32_t ranks[SV_MAX_HOST_WORKERS];             /* rising */
    struct sv_link *leaders[SV_MAX_HOST_WORKERS];   /* links that this worker has opened */
    struct sv_link *followers[SV_MAX_HOST_WORKERS]; /* and accepted; both may lead to itself */
    uint64_t lost;
    bool retired; /* a member has been restarted, and so the others push apart too */
    struct sv_error *why_lost;
    struct sv_team *teams;
    struct sv_local_round *rounds; /* those that are running, by id */
    struct sv_ballot *ballots;     /* of the rounds that this worker leads */
};

struct sv_team {
    struct sv_team_id id;
    struct sv_host *host;
    int size, index;
    bool forming, formed, has_thread;
    pthread_t thread;     /* forms it, since that waits for the other members */
    struct sv_nccl *nccl; /* NULL while forming, and once aborted */
    void *stream;
    struct sv_block *wide; /* a whole block, widened or padded; the stream's calls take turns */
    struct sv_link *leader;
    uint64_t calls_in_flight;
    bool broken;
    struct sv_error *why_broken, *nccl_error;
    uint64_t give_up_at_ns, check_at_ns;
    struct sv_team *next;
};

enum sv_share_stage {
    SV_SHARE_VOTED_SCATTER,
    SV_SHARE_SCATTERING,
    SV_SHARE_SCATTERED,
    SV_SHARE_POSTED,
    SV_SHARE_ANSWERED,
    SV_SHARE_VOTED_GATHER,
    SV_SHARE_GATHERING,
    SV_SHARE_DONE,
};

/* Where a share lies, as one side of a post. */
struct sv_share_side {
    struct sv_side side;
    struct sv_holding holding;
    char *data;
};

/* This worker's part in one block. */
struct sv_share {
    struct sv_local_round *round;
    enum sv_share_stage stage;
    struct sv_range block; /* what the team holds of it, within their box; it may be nothing */
    uint64_t elements;     /* of every member's share, with any padding */
    struct sv_share_side sum, sent, result; /* from NCCL, to the server, and back from it */
    struct sv_block *scratch;               /* holds those that cannot lie in the output */
    struct sv_fence fence;
    struct sv_share *prev, *next;
};

struct sv_local_round {
    struct sv_round_id id;
    struct sv_flight *flight;
    struct sv_team *team;
    enum sv_dtype dtype; /* that NCCL reduces in */
    bool gathers;
    struct sv_share *shares; /* in the order of blocks */
    uint64_t window_used, blocks_begun, calls_left;
    bool listed, aborted;
    UT_hash_handle hh;
};

/* plan.c */
bool sv_holdings_alike(const struct sv_holdings *a, const struct sv_holdings *b);

/* host.c */
int sv_host_prepare(struct sv_node *node); /* before joining the job */
int sv_host_open(struct sv_node *node);    /* after it, and before the engine starts */
int sv_host_start(struct sv_node *node);
void sv_host_close(struct sv_node *node);
int sv_host_index(const struct sv_host *host, sv_peer_id peer); /* -1 if it is not there */
sv_peer_id sv_host_peer(const struct sv_host *host, int index);
void sv_host_lose(struct sv_host *host, uint64_t members); /* with the last error */
int sv_host_take(struct sv_host *host, struct sv_link *link, uint32_t type, const void *data,
                 size_t bytes);

/* team.c. Getting gives NULL without memory; the team may be broken. */
struct sv_team *sv_team_get(struct sv_host *host, const struct sv_team_id *id);
int sv_team_form(struct sv_team *team);    /* if that has not begun */
void sv_teams_await(struct sv_node *node); /* until none is forming */
void sv_team_break(struct sv_team *team);  /* with the last error */
void sv_team_falter(struct sv_team *team); /* NCCL has failed; the team will break soon */
bool sv_teams_poll(struct sv_host *host);
void sv_teams_join_threads(struct sv_node *node);
void sv_teams_close(struct sv_host *host);

/* local_round.c */
int sv_local_round_open(struct sv_flight *flight); /* sets flight->local, if it takes this way */
void sv_local_round_close(struct sv_local_round *round);
bool sv_local_round_advance(struct sv_local_round *round); /* returns whether it is still busy */
void sv_local_round_quit(struct sv_local_round *round);    /* with the last error */
void sv_local_round_abort(struct sv_local_round *round);   /* with the last error */
int sv_local_round_call(struct sv_local_round *round, enum sv_phase phase);

/* share.c. The last two put the share's work on the team's stream. */
int sv_share_place(struct sv_share *share);
int sv_share_scatter(struct sv_share *share);
int sv_share_gather(struct sv_share *share);

/* leader.c */
int sv_leader_take(struct sv_host *host, struct sv_link *link, uint32_t type, const void *data,
                   size_t bytes);
/* Send the step, with the last error, to those of these members that follow this worker. */
void sv_leader_announce(struct sv_host *host, uint64_t members, uint32_t type,
                        const struct sv_step_record *step);
void sv_leader_close(struct sv_host *host);

#endif
