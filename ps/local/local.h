/* A host's stage of a round: its workers combine their terms before the network sees them.
 *
 * A team is those of a host's workers that hold terms of the same elements. For each block they
 * reduce-scatter, and each posts its share. If they all want those elements back, each takes its
 * share of the result and they all-gather. So the network carries one copy for each team. These
 * calls go through NCCL for GPU memory, and through shared memory for host memory.
 *
 * Every member must issue the same calls in the same order. Each worker therefore votes for a call
 * when it is ready, the team's first worker (the leader) announces the call once all have, and all
 * issue calls in the order announced. A worker that has voted issues the call even if its task has
 * failed meanwhile, unless the leader aborts the round first.
 *
 * Each stage has its own window of blocks. With a shared one, two hosts that post their tensors in
 * different orders would each wait for the other.
 *
 * This folder knows no operation: a stage is given plain data and callbacks. Calls need the
 * runtime's lock unless they say otherwise, and callbacks run with it held. */
#ifndef SV_PS_LOCAL_LOCAL_H
#define SV_PS_LOCAL_LOCAL_H

#include "ps/peer/peer.h"
#include "src/layout/blocks.h"
#include "src/layout/layout.h"

/* --- A worker's place among those of its host --- */

/* A module of the member. NULL stands for a worker without local reduce; every call accepts it. */
struct sv_local;

/* The name of a sequence, for a timeout's text; NULL if this worker does not know it. */
typedef const char *sv_local_namer(void *context, uint64_t sequence);

/* These three run without the lock: before the member joins, before it starts, and after. The first
 * gives the setting to join with, which is off if NCCL is missing. The last forms the team of all
 * GPUs, before the program can have parked a stream. */
int sv_local_prepare(const struct sv_member *member, enum sv_switch *local_reduce_p);
int sv_local_open(const struct sv_member *member, sv_local_namer *namer, void *context,
                  struct sv_local **local_p);
int sv_local_start(struct sv_local *local);

/* So do these two: before the member leaves, and after. Every stage has been closed. */
void sv_local_stop(struct sv_local *local);
void sv_local_close(struct sv_local *local);

/* Free the teams of a group that has no stage left. */
void sv_local_retire_group(struct sv_local *local, uint64_t group);

uint64_t sv_local_nccl_calls(const struct sv_local *local);

/* Which of the host's workers hold the same elements as this one. Zeroed, it says that none do. */
struct sv_local_match {
    uint64_t workers; /* a bit for each, by its index on the host */
    int order[2];     /* by on_gpu: the place of their sum among a reduction's terms */
};
#define SV_LOCAL_MATCH_ALL ((struct sv_local_match){ .workers = UINT64_MAX })

/* own is this worker's holdings. The result depends only on the arguments, so it may be cached. */
int sv_local_match(const struct sv_local *local, const struct sv_layout *layout,
                   const struct sv_shape *shape, enum sv_direction direction,
                   const struct sv_holdings *own, struct sv_local_match *match);

/* --- The stage of one round --- */

/* What a worker gives or takes: the elements of these holdings, and where they lie. */
struct sv_side {
    const struct sv_holding *holdings;
    size_t count;
    enum sv_dtype dtype;
    uint32_t terms; /* how many writers' values an input holds; 0 for an output */
    int order;      /* inputs are combined from the lowest up */
    struct sv_region *region;
    uint64_t offset; /* of the buffer within the region */
};

struct sv_local_stage;
struct sv_local_share; /* this worker's part of one block */

/* What a stage asks of its owner. */
struct sv_local_stage_ops {
    /* Post the next block, from 0 up, with these sides. Unless this returns an error, the owner
     * later calls sv_local_share_end, and the sides stay valid until then. */
    int (*post)(void *owner, const struct sv_side *in, const struct sv_side *out,
                struct sv_local_share *share);
    /* Call sv_local_stage_advance soon, but not from within this call. */
    void (*wake)(void *owner);
    /* The stage has failed, and has quit. The owner goes on advancing it until it is idle. */
    void (*fail)(void *owner, const struct sv_error *error);
};

/* It is copied. What it points to must last until the stage closes. */
struct sv_local_spec {
    uint64_t sequence; /* with the round's number, names the round among the workers */
    uint64_t group;    /* its id, since a group has its own NCCL communicators; else 0 */
    const char *name;  /* for the log */
    const struct sv_shape *shape;
    const struct sv_blocks *blocks;
    struct sv_side in, out; /* zeroed if the round has none */
    struct sv_local_match in_match, out_match;
    bool on_gpu;
    enum sv_op op;
    uint64_t agreement; /* a hash of the input's layout, which the team must have in common */
    int wire_dtype;     /* an sv_dtype, or SV_UNSET. The stage rounds its sums to it */
    const struct sv_local_stage_ops *ops;
    void *owner;
};

/* Gives NULL if no team would save anything; the owner then posts its own buffers. Opening sends
 * nothing about the round, so a stage that has not been numbered can simply be closed. */
int sv_local_stage_open(struct sv_local *local, const struct sv_local_spec *spec,
                        struct sv_local_stage **stage_p);
void sv_local_stage_close(struct sv_local_stage *stage); /* it is idle; NULL is ignored */

/* Give it the round's number, before it advances or quits. */
void sv_local_stage_number(struct sv_local_stage *stage, uint64_t round);

/* Do what can be done now. The first call says that the buffers are ready and that posts may be
 * made. Returns false once it is idle: it has finished or quit, and no call uses the buffers. */
bool sv_local_stage_advance(struct sv_local_stage *stage);

/* The round has failed: post no more, and tell the team why. Only the first call counts. It
 * ignores a NULL stage. A worker that recovers votes no more, so on SV_ON_RECOVERY the owner must
 * fail every round that has blocks left to post. */
void sv_local_stage_quit(struct sv_local_stage *stage, const struct sv_error *why);

/* A posted share's request has ended, for better or worse; the owner advances the stage next.
 * on_loan says that a stopped peer still has its memory mapped, which is then never reused. */
void sv_local_share_end(struct sv_local_share *share, bool on_loan);

/* For a timeout: a clause that begins with "; " if this worker knows the cause, else "". */
const char *sv_local_stage_delay(const struct sv_local_stage *stage);

/* For a timeout: the team's leader, who can explain which workers the round waits for. NULL if the
 * stage has no block under way. Both calls accept a NULL stage. */
struct sv_peer *sv_local_stage_leader(const struct sv_local_stage *stage);

#endif
