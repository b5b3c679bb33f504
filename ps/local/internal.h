/* What the files of ps/local share. local.h has the design. */
#ifndef SV_PS_LOCAL_INTERNAL_H
#define SV_PS_LOCAL_INTERNAL_H

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <utlist.h>

#include "ps/local/comm.h"
#include "src/base/buffer.h"
#include "src/base/dict.h"
#include "src/base/dtype.h"

struct sv_local {
    struct sv_module module;
    const struct sv_member *member;
    sv_local_namer *namer;
    void *namer_context;
    /* The host's GPU workers in this epoch, if this worker is one and they can have a communicator;
     * else the size is 0. */
    int size, index;
    int ranks[SV_MAX_HOST_WORKERS]; /* by index, rising */
    struct sv_team *teams;
    struct sv_dict running;   /* the stages that have begun to run, by round */
    struct sv_dict ballots;   /* of the rounds that this worker leads, by round */
    struct sv_buffer own_gos; /* that the leader has sent to the others, and not yet to itself */
    struct sv_comm *comms;
    struct sv_dict early_breaks; /* of communicators that this worker has not opened */
    _Atomic uint64_t nccl_calls;
    /* Written by the communicators' threads: how many are in an abort, and since when any is. */
    atomic_int aborts;
    _Atomic uint64_t aborting_since_ns;
};

/* What the stages of some of the host's workers have in common, for one epoch. */
struct sv_team {
    struct sv_team_id id;
    struct sv_local *local;
    int size, index;        /* how many members it has, and which is this worker */
    struct sv_peer *leader; /* the member of index 0 */
    struct sv_comm *comm;
    void *stream;
    struct sv_allocation *room;          /* for the terms of a share; calls use it in turn */
    struct sv_local_share *failed_calls; /* NCCL may yet start them, so they end after the abort */
    uint64_t open_stages;
    struct sv_team *next;
};

/* Each state of waiting for the leader is followed by that of its call. */
enum sv_share_state {
    SV_SHARE_VOTED_SCATTER,
    SV_SHARE_SCATTERING,
    SV_SHARE_SCATTERED,
    SV_SHARE_POSTED,
    SV_SHARE_ANSWERED,
    SV_SHARE_VOTED_GATHER,
    SV_SHARE_GATHERING,
    SV_SHARE_DONE,
};

/* A run of blocks that the team takes with one call in each phase, or with none if it holds nothing
 * of them. */
struct sv_segment {
    uint64_t block_count;
    struct sv_range held; /* what the team holds of them, within its box */
};

/* Where a share's elements lie, as one side of a post and as an operand. */
struct sv_share_buffer {
    struct sv_side side;
    struct sv_holding holding;
    struct sv_operand at;
};

struct sv_local_share {
    struct sv_local_stage *stage;
    enum sv_share_state state;
    struct sv_segment segment;
    uint64_t unanswered;                 /* of its posts */
    struct sv_share_buffer sent, result; /* the team's sum or mean, and the answer in the output */
    struct sv_allocation *scratch;       /* holds what is sent, unless the output does */
    struct sv_local_share *next_failed;
    struct sv_fence fence; /* of its call */
    struct sv_local_share *prev, *next;
};

enum sv_local_stage_state {
    SV_LOCAL_STAGE_WAITING, /* for its first advance */
    SV_LOCAL_STAGE_RUNNING,
    SV_LOCAL_STAGE_QUIT, /* it begins no more segments, but issues the calls it has voted for */
};

struct sv_local_stage {
    struct sv_local_spec spec;
    struct sv_local_terms terms;
    struct sv_team *team;
    enum sv_local_stage_state state;
    struct sv_local_share *shares; /* those under way, in the order of segments */
    uint64_t window_used;          /* how many of those take calls */
    uint64_t blocks_begun, calls_left;
    bool has_voted;
    bool is_aborted; /* no more of its calls will be announced */
};

static inline bool sv_members_have(uint64_t members, int index)
{
    return members >> index & 1;
}

/* host.c. An index is a place among the host's GPU workers. */
int sv_local_index(const struct sv_local *local, sv_peer_id peer); /* -1 if it is not there */
struct sv_peer *sv_local_peer(const struct sv_local *local, int index);
/* Send a record, and the error unless that is NULL, to those of the members that have a link. */
void sv_local_send(const struct sv_local *local, uint64_t members, uint32_t type, const void *head,
                   size_t head_bytes, const struct sv_error *error);

/* team.c. Getting finds this epoch's team, or begins to form it; the team may be broken. */
struct sv_team *sv_team_find(const struct sv_local *local, const struct sv_team_id *id);
int sv_team_get(struct sv_local *local, uint64_t members, struct sv_team **team_p);
/* Begin the call that the share's state names. It ends later, with sv_share_end_call. */
void sv_team_call(struct sv_team *team, struct sv_local_share *share);
bool sv_teams_retire(struct sv_local *local); /* those of earlier epochs; whether it freed any */
void sv_teams_close(struct sv_local *local);  /* their communicators have ended */

/* leader.c */
int sv_leader_take_vote(struct sv_local *local, const struct sv_record *record);
int sv_leader_take_quit(struct sv_local *local, const struct sv_record *record);
bool sv_leader_poll(struct sv_local *local);
void sv_leader_explain(struct sv_module *module, struct sv_peer *asker,
                       const struct sv_round_id *round, struct sv_error *answer);
void sv_leader_forget(struct sv_local *local, uint64_t epoch); /* the rounds of earlier ones */

/* stage.c */
int sv_stage_take_go(struct sv_local *local, const struct sv_record *record);
int sv_stage_take_abort(struct sv_local *local, const struct sv_record *record);
void sv_stage_abort(struct sv_local_stage *stage, const struct sv_error *why);
void sv_share_end_call(struct sv_local_share *share, bool is_made);

/* segment.c */
#define SV_SEGMENT_BYTES SV_MAX_BLOCK_BYTES /* of the input, unless one block has more */
struct sv_segment sv_segment_at(const struct sv_local_spec *spec, uint64_t first_block);
int sv_share_place(struct sv_local_share *share);
int sv_share_enqueue(const struct sv_local_share *share); /* its call, on its team's stream */

#endif
