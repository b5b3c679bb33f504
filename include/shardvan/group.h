/* Process groups: collectives among any ordered subset of the workers. The members execute them, so
 * a group needs no server. Sums repeat bit for bit on the same placement of ranks. */
#ifndef SHARDVAN_GROUP_H
#define SHARDVAN_GROUP_H

#include <shardvan/node.h>
#include <shardvan/task.h>

SV_BEGIN_DECLS

struct sv_group;

/* Open a group of these workers, in this order, or of all if ranks is NULL. Only members call
 * this, and none waits for another. A worker's n-th group of a list meets the others' n-th.
 * Ownership: the handle lives until sv_group_close, or as long as the node. */
int sv_group_open(struct sv_node *node, const int *ranks, int count, struct sv_group **group_p);

/* Cancel this worker's tasks in the group, and refuse its later posts with SV_ECLOSED.
 * Completion: those tasks have ended, so nothing touches their buffers. They are yet to be freed.
 * Threads:    any, also while another waits for one of the tasks. */
void sv_group_abort(struct sv_group *group);

/* Abort the group and free it. No member waits for another. NULL is ignored.
 * Threads: no other call on the group may be running. */
void sv_group_close(struct sv_group *group);

/* Give the group's tasks and streams this timeout in place of the node's; SV_WAIT_DEFAULT restores
 * that. It counts for default waits, and for how long a stream waits in vain before it is released.
 */
void sv_group_set_timeout(struct sv_group *group, uint64_t timeout_ms);

int sv_group_size(const struct sv_group *group);  /* how many members it has */
int sv_group_index(const struct sv_group *group); /* this worker's place in the list */

/* The group's own cudaStream_t, on which its collectives on GPU memory run.
 * Ownership: the group's; do not destroy it.
 * Returns:   SV_ENODEV if the node has no GPU. */
int sv_group_stream(struct sv_group *group, void **stream_p);

/* With n members, and `count` elements as the unit:     in          out                          */
enum sv_collective_kind {
    SV_ALL_REDUCE,     /*                                count       count                        */
    SV_REDUCE_SCATTER, /*                                n * count   count                        */
    SV_ALL_GATHER,     /*                                count       n * count                    */
    SV_ALL_TO_ALL,     /*                                n * count   n * count                    */
    SV_ALL_TO_ALL_V,   /* parts lie end to end           in_counts   out_counts                   */
    SV_BROADCAST,      /*                                peer: count count (the peer's may be in) */
    SV_REDUCE,         /*                                count       peer: count                  */
    SV_SCATTER,        /*                                peer: n *   count                        */
    SV_GATHER,         /*                                count       peer: n * count              */
    SV_SEND,           /* ends once peer has received    count                                    */
    SV_RECEIVE,        /*                                            count                        */
    SV_BARRIER,
};

/* The peer of a receive that takes a send from whichever member, this one included. */
#define SV_ANY_MEMBER (-0x7fffffff)

/* Which stream's later work waits for the operation, as by sv_task_wait_stream. */
enum sv_ends_on {
    SV_ENDS_ON_HOST, /* none */
    SV_ENDS_ON_CALLER_STREAM,
    SV_ENDS_ON_GROUP_STREAM,
};

/* Start from SV_COLLECTIVE_INIT. in and out are apart, or the same elements: equal for all-reduce,
 * reduce and broadcast, or the smaller one at this member's place in the larger. */
struct sv_collective {
    size_t size; /* sizeof this struct as the caller compiled it */
    enum sv_collective_kind kind;
    enum sv_dtype dtype;
    enum sv_op op; /* for the three that reduce */
    int peer;      /* the root, or the other end, as an index in the group */
    uint64_t count;
    const void *in;
    void *out;
    const uint64_t *in_counts, *out_counts; /* SV_ALL_TO_ALL_V: elements to and from each member */
    enum sv_memory memory;
    enum sv_ends_on ends_on;
    void *stream; /* GPU buffers are used after the work now on it */
    uint64_t tag; /* a send meets a receive with the same tag; 0 for the other kinds */
};
#define SV_COLLECTIVE_INIT                                                                         \
    {                                                                                              \
        SV_FIELD(size, sizeof(struct sv_collective)), SV_FIELD(kind, SV_ALL_REDUCE),               \
            SV_FIELD(dtype, SV_FLOAT32), SV_FIELD(op, SV_OP_SUM), SV_FIELD(peer, 0),               \
            SV_FIELD(count, 0), SV_FIELD(in, NULL), SV_FIELD(out, NULL),                           \
            SV_FIELD(in_counts, NULL), SV_FIELD(out_counts, NULL),                                 \
            SV_FIELD(memory, SV_MEMORY_HOST), SV_FIELD(ends_on, SV_ENDS_ON_HOST),                  \
            SV_FIELD(stream, NULL), SV_FIELD(tag, 0)                                               \
    }

/* Start an operation. Members post a group's collectives in the same order, and they take effect in
 * that order: one waits for the earlier tasks whose buffers overlap its own (task.h), a barrier for
 * all earlier collectives, and the others run side by side. A member's sends to another meet that
 * one's receives of the same tag in order; a barrier does not wait for them. A member may
 * send to itself, between buffers that are apart.
 *
 * A send goes to the earliest posted receive that can take it, and a receive from SV_ANY_MEMBER
 * takes the send of its tag that has waited longest. Until it meets one, cancelling it or a later
 * receive of that tag affects no send, and it fails only if no other member can send or a worker
 * recovers.
 *
 * On GPU memory, a send of up to 32 MiB is copied out on `stream`, and a stream that waits for it
 * waits only for that. A receive is copied in on the first stream that is made to wait for it,
 * which then waits for the peer. So where two members exchange, post the send before that wait. If
 * the receive fails, the stream goes on with NaN in a floating-point output, and the group's next
 * post returns the error. A cancelled task ends once those streams have come to it.
 *
 * While `stream` is being captured, a send or a receive from one member is captured, at any size.
 * Its task has ended, but a stream of that capture must be made to wait for a receive. From then
 * on, the GPU messages of that peer, direction and tag count in the order in which streams come to
 * them.
 *
 * Where all members have a GPU, any other collective on GPU memory is enqueued whole on the group's
 * stream, and can be captured; docs/gpu-collectives.md has the rules. Every member must give it GPU
 * memory. The group's first waits for all members. If one fails, it and those behind it leave NaN
 * in floating-point outputs, and the next post returns the error if a stream has waited for any.
 * Ownership:  collective is copied; its buffers are borrowed until the task ends.
 * Completion: this member's output is filled, and its input may be used again. */
int sv_group_post(struct sv_group *group, const struct sv_collective *collective,
                  struct sv_task **task_p);

/* The index of the member whose send a receive has taken.
 * Returns: SV_UNSET unless the task is a receive that has succeeded. */
int sv_task_sender(struct sv_task *task);

SV_END_DECLS

#endif
