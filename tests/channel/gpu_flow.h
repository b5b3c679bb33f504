/* Seeded traffic through a channel of all members, in each way that a GPU end can be driven. */
#ifndef SV_TESTS_CHANNEL_GPU_FLOW_H
#define SV_TESTS_CHANNEL_GPU_FLOW_H

#include "tests/channel/gpu_member.h"

#define FLOW_DEPTH 3

/* A member without a GPU takes one of the first three. */
enum drive {
    HOST_WAITS,   /* sends on the stream, and waits on the host */
    NO_STREAM,    /* sends what is complete */
    AS_THEY_COME, /* a server in sv_channel_wait_any */
    STREAM_WAITS, /* the host then waits for the stream, and asks what was received */
    AHEAD,        /* every round is on the stream before the host waits at all */
    GRAPH,        /* likewise, as replays of one captured round */
};

struct flow {
    const char *name;
    enum drive workers[JOB_MAX_MEMBERS], servers[JOB_MAX_MEMBERS];
    int rounds; /* of one call in each slot */
    uint64_t request_bytes, answer_bytes;
};

/* In every member: open a channel, run the flow with every byte checked, and close. Slots take
 * turns at library memory from before and after the opening, and plain memory. */
void flow_run(struct member *member, const struct flow *flow);

#endif
