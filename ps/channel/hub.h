/* A worker's or a server's channels, and what its transport's events mean to them. */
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
