/* Reducing inside a host first. A team is those of a host's workers that hold terms of the same
 * elements. For each block, they reduce-scatter and each pushes its share. If they all want those
 * elements back, each pulls its share and they all-gather. So the network carries one copy per
 * team. These calls go through NCCL for GPU memory, and through shared memory for the host's.
 *
 * Every member must issue the same calls in the same order. Each worker therefore votes for a call
 * when it is ready, the team's first worker (the leader) announces the call once all have, and all
 * issue calls in the order announced. A worker that has voted issues the call even if its task has
 * failed meanwhile, unless the leader aborts the round first.
 *
 * Each round has its own window of blocks. With a shared one, two hosts that post their tensors in
 * different orders would each wait for the other. */
#ifndef SV_PS_LOCAL_LOCAL_H
#define SV_PS_LOCAL_LOCAL_H

#include <pthread.h>

#include "ps/node/worker.h"
#include "src/kernels/reduce.h"

#define SV_MAX_HOST_WORKERS 64

/* How long calls in flight get once their team is broken: a member may leave as soon as its own
 * part of the last call is done. Also how long an NCCL error waits for news of a member's death,
 * its usual cause, which NCCL may notice first but cannot name. */
#define SV_TEAM_GRACE_MS 500

/* The workers of this host and world that reduce together. Sets of them have a bit for each index.
 */
struct sv_host {
    struct sv_node *node;
    int size, index;
    int32_t ranks[SV_MAX_HOST_WORKERS];             /* rising */
    struct sv_link *leaders[SV_MAX_HOST_WORKERS];   /* links that this worker has opened */
    struct sv_link *followers[SV_MAX_HOST_WORKERS]; /* and accepted; both may lead to itself */
    uint64_t able[2]; /* by on_gpu: those that do so for that kind of memory */
    uint64_t lost;
    bool retired; /* a member has been restarted, and so the others push apart too */
    const struct sv_error *why_lost;
    struct sv_team *teams;
    struct sv_local_round *rounds; /* those that are running, by id */
    struct sv_ballot *ballots;     /* of the rounds that this worker leads */
};

/* How a team makes its calls. */
struct sv_team_ops {
    size_t bytes; /* of its struct, which begins with an sv_team and starts zeroed */
    int (*form)(struct sv_team *team);
    /* Begin the share's next call, which `poll` or a fence ends with sv_local_round_end_call.
     * If it returns false, the team is broken or soon will be. */
    bool (*call)(struct sv_share *share, enum sv_phase phase);
    bool (*poll)(struct sv_team *team);
    /* Optional: it has broken, and the calls that are in flight get so long to end. */
    void (*give_up)(struct sv_team *team, uint64_t grace_ms);
    void (*close)(struct sv_team *team);
};

extern const struct sv_team_ops sv_nccl_team_ops, sv_shm_team_ops;

struct sv_team {
    struct sv_team_id id;
    const struct sv_team_ops *ops;
    struct sv_host *host;
    int size, index;
    bool begun, forming, formed;
    bool has_resources; /* a thread and a communicator, which `poll` releases after a break */
    bool is_retired;    /* its group has closed, so it is freed after that */
    struct sv_link *leader;
    bool halted; /* it makes no more calls; it is broken, or soon will be */
    bool broken;
    const struct sv_error *why_broken;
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
    struct sv_share_side sum, sent, result; /* from the team, to the server, and back */
    struct sv_allocation *scratch;          /* holds those that cannot lie in the output */
    struct sv_fence fence;                  /* of a call through NCCL */
    struct sv_allocation *staged;           /* the input of one through shared memory */
    struct sv_share *prev, *next, *prev_call, *next_call;
};

struct sv_local_round {
    struct sv_round_id id;
    struct sv_flight *flight;
    struct sv_team *team;
    enum sv_dtype dtype; /* that the team reduces in */
    int order;           /* of the team's sum among the terms */
    bool gathers;
    struct sv_share *shares; /* in the order of blocks */
    uint64_t window_used, blocks_begun, calls_left;
    bool listed, has_voted, aborted;
    UT_hash_handle hh;
};

static inline bool sv_members_have(uint64_t members, int index)
{
    return members >> index & 1;
}

/* plan.c */
bool sv_holdings_alike(const struct sv_holdings *a, const struct sv_holdings *b);

/* host.c */
int sv_host_prepare(struct sv_node *node); /* before joining the job */
int sv_host_open(struct sv_node *node);    /* after it, and before the engine starts */
int sv_host_start(struct sv_node *node);
void sv_host_close(struct sv_node *node);
int sv_host_index(const struct sv_host *host, sv_peer_id peer); /* -1 if it is not there */
sv_peer_id sv_host_peer(const struct sv_host *host, int index);
int sv_host_connect(struct sv_host *host, int index);      /* fills in leaders[index] */
void sv_host_lose(struct sv_host *host, uint64_t members); /* with the last error */
int sv_host_take(struct sv_host *host, struct sv_link *link, uint32_t type, const void *data,
                 size_t bytes);

/* team.c. Getting gives NULL without memory; the team may be broken. */
struct sv_team *sv_team_get(struct sv_host *host, const struct sv_team_id *id);
int sv_team_form(struct sv_team *team); /* if that has not begun */
bool sv_teams_forming(const struct sv_node *node);
void sv_teams_await(struct sv_node *node);        /* until none is forming */
void sv_team_break(struct sv_team *team);         /* with the last error */
void sv_team_break_for_all(struct sv_team *team); /* likewise, for a reason that the others lack */
bool sv_teams_poll(struct sv_host *host);
void sv_teams_retire(struct sv_node *node, uint64_t group_id); /* the group's, which is idle */
void sv_teams_stop_forming(struct sv_node *node);              /* takes the lock */
void sv_teams_close(struct sv_host *host);

/* team_shm.c */
int sv_shm_team_take(struct sv_host *host, struct sv_link *link, uint32_t type, const void *data,
                     size_t bytes);

/* local_round.c */
int sv_local_round_open(struct sv_flight *flight); /* sets flight->local, if it takes this way */
void sv_local_round_close(struct sv_local_round *round);
bool sv_local_round_advance(struct sv_local_round *round); /* returns whether it is still busy */
void sv_local_round_quit(struct sv_local_round *round);    /* with the last error */
void sv_local_round_abort(struct sv_local_round *round);   /* with the last error */
int sv_local_round_call(struct sv_local_round *round, enum sv_phase phase);
void sv_local_round_end_call(struct sv_share *share, bool made);

/* share.c */
int sv_share_place(struct sv_share *share);
bool sv_share_padded(const struct sv_share *share);
struct sv_range sv_share_range(const struct sv_share *share, int member); /* by index in the team */
/* Where an element of the team's box lies in the flight's input, and in its output. */
struct sv_operand sv_share_input(const struct sv_share *share, uint64_t element);
struct sv_operand sv_share_output(const struct sv_share *share, uint64_t element);

static inline struct sv_operand sv_share_operand(const struct sv_share_side *side)
{
    return (struct sv_operand){ .data = side->data, .dtype = side->side.dtype };
}

/* leader.c */
int sv_leader_take(struct sv_host *host, struct sv_link *link, uint32_t type, const void *data,
                   size_t bytes);
/* Send the step, with the last error, to those of these members that follow this worker. */
void sv_leader_announce(struct sv_host *host, uint64_t members, uint32_t type,
                        const struct sv_step_record *step);
void sv_leader_close(struct sv_host *host);

#endif
