/* Channels: a worker's calls to servers that run the user's code, and their answers. This header is
 * for the member that owns them; <shardvan/exchange.h> has the operations on one channel.
 *
 * Messages. The two ends are alike. An end has a mailbox for each peer in each slot, and the two
 * sides of a mailbox send a message in turns: its tensors, written straight to the receiver's
 * buffers, and then one record. So each message is the credit for the next, and nothing can be
 * overwritten or overflow. A tensor that the van cannot take from its buffer, or bring to its
 * place, passes through an outgoing or an incoming area. Each peer has its own, made and registered
 * when the channel opens, so a call registers nothing.
 *
 * Commands. A call or an answer is first checked and recorded as a command. In host memory it is
 * sent at once. On a GPU, the caller's stream makes the command's copies and rings a doorbell with
 * its number, and the engine sends it then. A graph rings the same number in each replay.
 *
 * Waits on a GPU. The stream waits at its slot's doorbell, which the engine opens when every peer's
 * message is there. A kernel then makes the copies that the engine has listed. So the engine never
 * needs the GPU to release a stream, and no queue that streams share can deadlock it. Where the
 * process has other work that does need the GPU, the host waits first, and the stream never parks.
 *
 * Shared GPU memory. Where a worker can map its server's GPU memory, the worker's stream makes all
 * copies: it writes the request, and fetches the answer from the server's heap. Two processes on
 * one GPU would otherwise take turns on it for each copy.
 *
 * Failure. A peer that ends fails the channel only once something needs it, so a server that takes
 * requests one by one outlives its workers. A failure is final: it releases every wait and stream,
 * and tells the peers why. Closing then waits until each peer has released this end's memory.
 *
 * Threads. The runtime's lock guards everything, but is never held while work is put on a stream,
 * because a full stream blocks such calls until the engine has done more. */
#ifndef SV_PS_CHANNEL_HUB_H
#define SV_PS_CHANNEL_HUB_H

#include <shardvan/exchange.h>

#include "ps/peer/member.h"

/* The owner sets the first four. All of it is under the transport's lock. */
struct sv_hub {
    struct sv_member *member;
    /* Fails if the peer of this rank, in the other role, is gone. A worker also gives its link. */
    int (*reach)(struct sv_hub *table, int rank, struct sv_link **link_p);
    /* A channel has failed with the last error. May be NULL. */
    void (*note_failure)(struct sv_hub *table);
    /* Whether the owner's work may still need a CUDA call. May be NULL. */
    bool (*needs_gpu)(struct sv_hub *table);

    struct sv_channel *channels;
    struct sv_pending_open *opens; /* a server's: for channels that it is not opening yet */
    uint64_t last_id;
};

/* These two take the lock. */
int sv_hub_open_channel(struct sv_hub *table, const char *name, const struct sv_channel_opts *opts,
                        struct sv_channel **channel_p);
void sv_hub_close(struct sv_hub *table);

/* A record of SV_RECORD_ASK or later. */
int sv_hub_take(struct sv_hub *table, struct sv_link *link, uint32_t type, const void *data,
                size_t bytes);

/* The peer is gone, as the last error says, and its link is down by the end of this pass. */
void sv_hub_lose(struct sv_hub *table, sv_peer_id peer);

/* Fail every channel with the last error. */
void sv_hub_fail(struct sv_hub *table);

bool sv_hub_poll(struct sv_hub *table);

void sv_hub_report(const struct sv_hub *table, struct sv_waits *waits, uint64_t now_ns);

#endif
