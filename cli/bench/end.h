/* A worker's or a server's end of the channel that `shardvan bench exchange` times: its buffers,
 * and its part in the rounds. */
#ifndef SV_CLI_BENCH_END_H
#define SV_CLI_BENCH_END_H

#include <shardvan/exchange.h>

#include "cli/bench/memory.h"
#include "src/base/error.h"

/* The payloads that go one way. Those of a slot lie side by side, in order of rank. */
struct sv_bench_payloads {
    char *data;
    uint64_t bytes, slot_stride;
    int count; /* in each slot */
};

struct sv_bench_end {
    const struct sv_bench_options *options;
    struct sv_bench_memory memory;
    struct sv_channel *channel;
    bool serves;
    bool on_streams; /* its part of a round is put on the slot's stream */
    int rank;
    struct sv_bench_payloads in, out;
    struct sv_parcel *parcels; /* out.count for each slot */
    struct sv_place places[SV_MAX_DEPTH];
    void *streams[SV_MAX_DEPTH], *graphs[SV_MAX_DEPTH];
    void *operands; /* of --kernel */

    uint64_t rounds; /* that it has begun */
    /* The first wrong byte that it received, or NULL. It carries on, so that the others can end. */
    const struct sv_error *wrong;
};

/* One of node and server is NULL.
 * Ownership: the caller calls sv_bench_end_close, after a failure too. */
int sv_bench_end_open(const struct sv_bench_options *options, struct sv_node *node,
                      struct sv_server *server, struct sv_bench_end *end);
int sv_bench_end_close(struct sv_bench_end *end);

/* Open any channel in the role of this end. */
int sv_bench_end_channel(const struct sv_bench_end *end, const char *name,
                         const struct sv_channel_opts *opts, struct sv_channel **channel_p);

/* Rounds at full speed, with a call in flight in every slot. Payloads on the host are stamped.
 * times_ns and stages may be NULL; else they get an entry for each round. */
int sv_bench_end_run(struct sv_bench_end *end, int rounds, uint64_t *times_ns,
                     struct sv_timing *stages);

/* One round in each slot, with fresh contents of which every byte is compared. No worker may have
 * a call in flight before it, or make another until all ends have returned from it. */
int sv_bench_end_check(struct sv_bench_end *end);

#endif
