/* Exchange: workers call servers that run the user's code, and get answers.
 *
 * A channel joins some workers and some servers, and has `depth` slots, one for each microbatch in
 * flight. In a slot, a worker's call is one request to every server of the channel, and each server
 * gives one answer. A request or an answer holds any number of keyed tensors, even none.
 *
 *     worker: sv_channel_call, then sv_channel_wait or sv_channel_wait_stream
 *     server: one of those waits or sv_channel_wait_any, then sv_channel_answer
 *
 * Peers are named by their ranks in the job. A refused argument sends nothing and leaves the
 * channel as it was. Once an operation has needed a peer that is gone, the channel has failed for
 * good: waiting streams are released, its peers are told why, and its buffers stay borrowed until
 * it closes. A peer that has closed its end gives SV_ECLOSED, and one that has died SV_EPEERLOST.
 *
 * Threads: one at a time for each slot. On a GPU, the operations of a slot go on one stream, or on
 * streams that the caller has ordered. */
#ifndef SHARDVAN_EXCHANGE_H
#define SHARDVAN_EXCHANGE_H

#include <shardvan/service.h>

SV_BEGIN_DECLS

#define SV_EVERY (-1)     /* in place of a peer's rank */
#define SV_MAX_DEPTH 256  /* slots of a channel */
#define SV_MAX_PARCELS 64 /* the most tensors, or places, of one request or answer */

/* In place of a stream: the tensors are complete now. (NULL is CUDA's default stream.) */
#define SV_NO_STREAM ((void *)-1)

struct sv_channel;

/* A contiguous tensor with a key. The keys of one request or answer differ. */
struct sv_parcel {
    uint64_t key;
    int peer; /* to send: the receiver's rank, or SV_EVERY. Once received: the sender's rank */
    enum sv_dtype dtype;
    int axes;
    uint64_t shape[SV_MAX_AXES];
    void *data;
};

/* Where the tensor with this key from this peer lands. A smaller one leaves the rest untouched.
 * With SV_EVERY, data has one slice of `bytes` for each peer, side by side in order of rank.
 * A tensor that has no place lands in the channel's own memory, aligned to 256. Memory in which one
 * peer's tensors land may be sent back to that peer, but to no other. */
struct sv_place {
    uint64_t key;
    int peer;
    void *data;
    uint64_t bytes;
};

/* Start from SV_CHANNEL_OPTS_INIT. All ends must agree on the fields before `memory`. */
struct sv_channel_opts {
    size_t size;
    int depth;              /* default 1 */
    uint64_t request_bytes; /* the most that the tensors of one request may add up to */
    uint64_t answer_bytes;  /* the most that the tensors of one answer may add up to */
    const int *workers;     /* ranks, in any order; default: all */
    int worker_count;
    const int *servers; /* ranks, in any order; default: all */
    int server_count;

    enum sv_memory memory;         /* of every tensor and place at this end */
    const struct sv_place *places; /* a server's: place_count for slot 0, then for slot 1, ... */
    size_t place_count;
    uint64_t spin_us;   /* how long this end polls before it sleeps; default 10,000 */
    size_t trace_calls; /* how many of the latest calls sv_channel_save_trace has; default none */
};
#define SV_CHANNEL_OPTS_INIT                                                                       \
    {                                                                                              \
        SV_FIELD(size, sizeof(struct sv_channel_opts)), SV_FIELD(depth, 1),                        \
            SV_FIELD(request_bytes, 0), SV_FIELD(answer_bytes, 0), SV_FIELD(workers, NULL),        \
            SV_FIELD(worker_count, 0), SV_FIELD(servers, NULL), SV_FIELD(server_count, 0),         \
            SV_FIELD(memory, SV_MEMORY_HOST), SV_FIELD(places, NULL), SV_FIELD(place_count, 0),    \
            SV_FIELD(spin_us, 0), SV_FIELD(trace_calls, 0)                                         \
    }

/* Open a worker's or a server's end. Ends find each other by name.
 * Ownership:  opts is copied; the memory of its places is borrowed until the channel closes. The
 *             handle lives until sv_channel_close, or until its node or server leaves or closes.
 * Completion: returns when this end's peers have opened theirs; a timeout lists who has not.
 * Returns:    SV_EMISMATCH, with both definitions, if they disagree; SV_EPEERLOST if an end is
 *             gone. */
int sv_channel_open(struct sv_node *node, const char *name, const struct sv_channel_opts *opts,
                    struct sv_channel **channel_p);
int sv_server_channel_open(struct sv_server *server, const char *name,
                           const struct sv_channel_opts *opts, struct sv_channel **channel_p);

/* Send a request to every server. If the slot's last call has not been waited for, this waits for
 * it first: on the host, or for GPU memory on the stream. Each place must get its tensor.
 * stream:    for GPU memory, the call is ordered on it, and may be captured in a graph, as may
 *            sv_channel_wait_stream after it. It is ignored for host memory.
 * Ownership: the arrays are copied; tensors and places are borrowed until the answers are there. */
int sv_channel_call(struct sv_channel *channel, int slot, const struct sv_parcel *parcels,
                    size_t parcel_count, const struct sv_place *places, size_t place_count,
                    void *stream);

/* Answer one worker's request, or with SV_EVERY the whole batch. That ends the use of the request's
 * tensors. An answer that is captured in a graph follows an sv_channel_wait_stream.
 * Ownership: its tensors are borrowed until that worker's next request in this slot has been waited
 *            for, or the channel closes.
 * Returns:   SV_EINVAL if there is no such request, or the answer does not fit it. After
 *            sv_channel_wait_stream the request is not known yet, so a misfit fails the channel. */
int sv_channel_answer(struct sv_channel *channel, int slot, int worker,
                      const struct sv_parcel *parcels, size_t parcel_count, void *stream);

/* Wait for all peers: a worker for the answers to its call, a server for a batch of one request
 * from every worker. timeout_ms is as for sv_task_wait. Returns: SV_ETIMEDOUT, which names who is
 * missing, and after which the wait can be repeated. */
int sv_channel_wait(struct sv_channel *channel, int slot, uint64_t timeout_ms);

/* The same for later work on a stream, with no kernel that waits. It blocks the host only where the
 * process has other GPU work to launch: a worker's tasks, or the reductions of a server's store.
 * A failure releases the stream too, so ask sv_channel_status before trusting what that work made.
 * Calls that are unanswered after the node's timeout fail the channel. */
int sv_channel_wait_stream(struct sv_channel *channel, int slot, void *stream);

/* A server's wait for the oldest request, of any worker and slot. Not for a channel that uses
 * sv_channel_wait_stream.
 * Returns: SV_EPEERLOST once for each worker that has died or failed, which does not fail the
 *          channel; SV_ECLOSED when no worker is left. */
int sv_channel_wait_any(struct sv_channel *channel, uint64_t timeout_ms, int *slot_p,
                        int *worker_p);

/* The tensors that were waited for last, from one peer, in the order in which it gave them. After
 * sv_channel_wait_stream, call this once the stream has passed the wait.
 * Ownership: valid until this end next calls or answers that peer in this slot. */
int sv_channel_received(struct sv_channel *channel, int slot, int peer,
                        const struct sv_parcel **parcels_p, size_t *count_p);

/* SV_OK, or why the channel has failed. */
int sv_channel_status(struct sv_channel *channel);

/* Fail the channel with SV_ECANCELED, which releases its waits and streams. Threads: any. */
void sv_channel_cancel(struct sv_channel *channel);

/* Let streams finish the calls and answers that they were given, cancel what else is in flight,
 * wait until no peer touches this end's buffers, and free the channel. To drop the streams' work,
 * cancel the channel first. After GPU streams have used it, this waits for the whole GPU, and its
 * graphs must not be launched again. A server whose GPU memory is mapped by workers waits for them
 * to close too. Closing a node or a server closes its channels. NULL is ignored.
 * Threads: no other call on the channel may be running.
 * Returns: an error if the channel fails before the streams have finished, as it does when they
 *          make no progress for the node's timeout; or if GPU buffers are still on loan to a peer
 *          that has stopped. It is freed anyway. */
int sv_channel_close(struct sv_channel *channel);

/* Have closing leave the channel's own memory allocated until its node or server closes, for a
 * program that cannot tell who still points at a tensor that it has received. */
void sv_channel_keep_memory(struct sv_channel *channel);

/* The stages of one request and its answer. Times are CLOCK_MONOTONIC's on the host where the stage
 * happened, so the worker's and the server's cannot be compared; the durations need no common
 * clock. A stage that this end has not seen is 0. Set size before the call. */
struct sv_timing {
    size_t size;
    int worker, server, slot;
    uint64_t call; /* of this slot, from 1 */

    uint64_t called_ns;    /* worker: sv_channel_call began; in a graph, as started_ns */
    uint64_t started_ns;   /* worker: its stream reached the call; else as called_ns */
    uint64_t sent_ns;      /* worker: the request was copied, or handed to the van */
    uint64_t arrived_ns;   /* server: the request arrived */
    uint64_t taken_ns;     /* server: the wait for the request ended */
    uint64_t answered_ns;  /* server: the answer was given, and its stream had reached it */
    uint64_t returned_ns;  /* worker: the answer arrived */
    uint64_t collected_ns; /* worker: the wait for the answer ended */

    uint64_t network_ns; /* both ways: from started to returned, less the two below */
    uint64_t queue_ns;   /* from arrived to taken: waiting for the server or for other workers */
    uint64_t server_ns;  /* from taken to answered */
};

/* The latest finished call of a slot with one peer: at a worker, one that was waited for, and at a
 * server, one that was answered. With SV_EVERY, the peer is the one that came last. */
int sv_channel_timing(struct sv_channel *channel, int slot, int peer, struct sv_timing *timing);

/* Write the latest trace_calls calls as Chrome trace JSON, for Perfetto or chrome://tracing. */
int sv_channel_save_trace(struct sv_channel *channel, const char *path);

SV_END_DECLS

#endif
