/* NCCL among the GPU workers of one host: communicators, and the stage of a push.
 *
 * Every member of a communicator must issue the same calls in the same order. A group's members
 * post in one order, so their callers enqueue the calls themselves. Pushes come in any order, and
 * go through a stage.
 *
 * A stage's team is those of the host's GPU workers that hold terms of the same elements. For each
 * segment, a run of blocks of up to about 16 MiB, they combine their terms, and each posts its
 * share. If they all want those elements back, each takes its share of the result and they spread
 * it. So the network carries one copy for each team. Teams last for one epoch.
 *
 * Each worker votes for a call when it is ready, the team's first worker (the leader) announces the
 * call once all have, and all issue calls in the order announced. A worker that has voted issues
 * the call even if its task has failed meanwhile, unless the leader aborts the round first.
 *
 * Each stage has its own window of segments. With a shared one, two hosts that post their tensors
 * in different orders would each wait for the other.
 *
 * This folder knows no operation: a stage is given plain data and callbacks. Calls need the
 * runtime's lock unless they say otherwise, and callbacks run with it held. */
#ifndef SV_PS_LOCAL_LOCAL_H
#define SV_PS_LOCAL_LOCAL_H

#include "ps/peer/peer.h"
#include "src/device/nccl.h"
#include "src/layout/blocks.h"
#include "src/layout/layout.h"

/* --- A worker's place among those of its host --- */

/* A module of the member. NULL stands for local_reduce off; all but sv_comm_open accept it. */
struct sv_local;

/* The name of a sequence, for a timeout's text; NULL if this worker does not know it. */
typedef const char *sv_local_namer(void *context, uint64_t sequence);

/* These three run without the lock: before the member joins, before it starts, and after. The first
 * tells whether this worker can use NCCL, to join with. The last forms the team of all
 * GPUs, before the program can have parked a stream. */
int sv_local_prepare(const struct sv_member *member, bool *has_nccl_p);
int sv_local_open(const struct sv_member *member, sv_local_namer *namer, void *context,
                  struct sv_local **local_p);
int sv_local_start(struct sv_local *local);

/* So do these two: before the member leaves, and after. Every stage has been closed. */
void sv_local_stop(struct sv_local *local);
void sv_local_close(struct sv_local *local);

uint64_t sv_local_nccl_calls(const struct sv_local *local);

/* Which of the host's workers hold the same elements as this one. Zeroed, it says that none do. */
struct sv_local_match {
    int others;       /* how many do, of those that do not have local_reduce off */
    uint64_t workers; /* those that can be in its team: a bit for each, by its index on the host */
    int order;        /* the place of the team's sum among a reduction's terms */
};
#define SV_LOCAL_MATCH_ALL ((struct sv_local_match){ .workers = UINT64_MAX })

/* own is this worker's holdings. The result may be cached until the epoch ends. */
int sv_local_match(const struct sv_local *local, const struct sv_layout *layout,
                   const struct sv_shape *shape, enum sv_direction direction,
                   const struct sv_holdings *own, struct sv_local_match *match);

/* --- A communicator: NCCL calls among GPU workers of one host ---
 *
 * It has a thread of its own, which forms it and later aborts it. It breaks, on every member, when
 * one of them dies, leaves or aborts it, when a worker recovers, or when NCCL fails. It never works
 * again; the members may open another, with a new number. */

#define SV_MAX_HOST_WORKERS 64

struct sv_comm;

/* Whether these workers of the member's world can have one: they are 2 to SV_MAX_HOST_WORKERS, on
 * one host, with NCCL each and local_reduce not off, and it is on for all if two share a GPU.
 * Within an epoch every member gets the same answer, and those that are named have an sv_local. */
bool sv_comm_is_possible(const struct sv_member *member, const int *ranks, int count);

struct sv_comm_spec {
    const int *ranks; /* this worker is one. Below, a member is an index into them */
    int count;
    uint64_t group, number; /* a pair that is new, and the same on all; group 0 is the stages' */
    /* Optional, from a pass: it has formed, or has broken, or its abort has returned. */
    void (*changed)(void *owner);
    /* Optional, from its own thread: its kernels are about to leave garbage in their outputs. The
     * owner then lasts until it has ended. */
    void (*giving_up)(void *owner);
    /* Optional, likewise: whether any member has failed a call, as far as the owner can tell with
     * no pass. Until then, another communicator's abort may wait for its kernels for any time. */
    bool (*has_failed)(void *owner);
    void *owner;
};

/* Begin to form it. That makes its connections and loads its kernels, and so waits for the streams
 * that are parked meanwhile. It breaks if a member does not come within the node's timeout. */
int sv_comm_open(struct sv_local *local, const struct sv_comm_spec *spec, struct sv_comm **comm_p);

/* It does not wait, and `changed` is not called again. No thread is in a call of it. Calls that are
 * still on a stream get a moment to finish. It may follow sv_local_close, and ignores NULL. */
void sv_comm_close(struct sv_comm *comm);

/* Without the lock: wait until it has formed. Returns why it is broken, or SV_ETIMEDOUT on an
 * interrupt. It takes no lock if it has formed and works. */
int sv_comm_await(struct sv_comm *comm);

/* From any thread, with or without the lock, and without waiting: end its kernels, which leave
 * garbage in their outputs, and break it for this reason. The abort itself then waits for the
 * process's parked streams, so release those. */
void sv_comm_abort(struct sv_comm *comm, const struct sv_error *why);

/* Break it for this reason, and give the calls in flight a moment to finish. */
void sv_comm_break(struct sv_comm *comm, const struct sv_error *why);

/* A graph has one of its calls. NCCL's abort then returns only once that has been destroyed. */
void sv_comm_note_capture(struct sv_comm *comm);

/* Why it is broken, or NULL. A member may leave as soon as its own part of a call is done, so the
 * calls on a stream may still succeed; they end within a moment either way. After a failure of
 * NCCL this stays NULL for a moment, in which news of the cause, a member's death, may come. */
const struct sv_error *sv_comm_error(const struct sv_comm *comm);

/* From any thread, with no CUDA call: whether the calls that a stream has passed were made. If not,
 * it is broken or soon will be. */
bool sv_comm_is_intact(struct sv_comm *comm);

/* Whether its abort has returned. Until then, the work of a call that has failed may yet start. */
bool sv_comm_has_ended(const struct sv_comm *comm);

/* The next three each put one NCCL call on the stream, once it has formed. They need no lock and
 * allocate no GPU memory. One thread makes them at a time, and all members in the same order. A
 * failure breaks the communicator, and sv_comm_await then gives the cause. Buffers are GPU memory,
 * unless it says otherwise. */

/* Elements of a buffer that fall to one member. All members give a call the same parts, in the same
 * order. A member may have any number, also none, and "its elements" are those of its parts, one
 * after another. NCCL's own collectives can serve equal, adjacent parts in the order of members. */
struct sv_comm_part {
    int member;
    uint64_t first, count;
};

/* Each member gets the reduction of its elements over all members' inputs. 16-bit floats travel as
 * they are, and one kernel adds them in float32, in the order of members, and rounds once. */
struct sv_comm_combine {
    const struct sv_comm_part *parts;
    size_t part_count;
    struct sv_operand in; /* element 0 */
    /* Its elements, in GPU or pinned memory, of a dtype with the input's accumulator. They overlap
     * no part of the input, or are exactly its only part. */
    struct sv_operand out;
    enum sv_op op;
    uint32_t divisor;     /* for SV_OP_AVG; 1 leaves the sum */
    bool may_add_16_bits; /* NCCL may add 16-bit floats in their own type; the same on all */
    void *room; /* for members * its elements of the input's dtype; a stream's calls may share it */
};
int sv_comm_combine(struct sv_comm *comm, const struct sv_comm_combine *combine, void *stream);

/* Each member gives its elements, and all get every part. A broadcast has one part. */
struct sv_comm_spread {
    const struct sv_comm_part *parts;
    size_t part_count;
    size_t element_bytes;
    const void *in; /* its elements; or NULL if they are in their places in the output already */
    void *out;      /* element 0 */
};
int sv_comm_spread(struct sv_comm *comm, const struct sv_comm_spread *spread, void *stream);

/* Any other exchange. What one member sends to another, which may be itself, that one receives in
 * the same order and sizes. Transfers of no bytes are ignored. */
int sv_comm_exchange(struct sv_comm *comm, const struct sv_nccl_transfer *transfers, size_t count,
                     void *stream);

/* --- The stage of one round --- */

/* What a worker gives or takes: the elements of these holdings, and where they lie. */
struct sv_side {
    const struct sv_holding *holdings;
    size_t count;
    enum sv_dtype dtype;
    uint32_t terms; /* how many writers' values an input holds; 0 for an output */
    bool is_mean;   /* it holds the mean of those, and not their sum */
    int order;      /* inputs are combined from the lowest up */
    struct sv_region *region;
    uint64_t offset; /* of the buffer within the region */
};

struct sv_local_stage;
struct sv_local_share; /* this worker's part of one segment */

/* What a stage asks of its owner. */
struct sv_local_stage_ops {
    /* Post the next block, from 0 up, with what these sides have of it, which may be nothing.
     * Unless this returns an error, the owner later calls sv_local_share_end, once for each such
     * post, and the sides stay valid until then. */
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
    const char *name;  /* for the log */
    const struct sv_shape *shape;
    const struct sv_blocks *blocks;
    struct sv_side in, out; /* in GPU memory; zeroed if the round has none */
    struct sv_local_match in_match, out_match;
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

/* One of a share's posts has ended, for better or worse; the owner advances the stage next.
 * on_loan says that a stopped peer still has its memory mapped, which is then never reused. */
void sv_local_share_end(struct sv_local_share *share, bool on_loan);

/* For a timeout: a clause that begins with "; " if this worker knows the cause, else "". */
const char *sv_local_stage_delay(const struct sv_local_stage *stage);

/* For a timeout: the team's leader, who can explain which workers the round waits for. NULL if the
 * stage has no segment under way. Both calls accept a NULL stage. */
struct sv_peer *sv_local_stage_leader(const struct sv_local_stage *stage);

#endif
