/* The scheduler: one thread that forms a job, watches its members, and answers their requests for
 * barriers, keys and claims. No tensor data passes through it.
 *
 * <shardvan/service.h> declares the calls that start, await and end it. This header adds what the
 * command needs. internal.h has the states of a job, its worlds and its members. */
#ifndef SV_PS_CONTROL_SCHEDULER_SCHEDULER_H
#define SV_PS_CONTROL_SCHEDULER_SCHEDULER_H

#include <shardvan/service.h>
#include <stdbool.h>

struct sv_job_progress {
    bool formed;          /* everyone has joined, now or earlier */
    int joined[2];        /* by role: how many are in the job now */
    int attached, groups; /* workers that are not its own, and their groups, formed or not */
};

/* Threads: any. */
struct sv_job_progress sv_scheduler_progress(struct sv_scheduler *scheduler);

/* How much the scheduler keeps for one job. docs/security.md lists these. */
#define SV_MAX_CLAIMS (1 << 22)     /* tensors, sets and groups at one time */
#define SV_ENTRY_OVERHEAD_BYTES 512 /* what a key is counted as, besides itself and its value */
#define SV_MAX_PENDING 256 /* connections yet to speak, besides one for each expected member */

struct sv_job_limits {
    uint64_t claims, table_bytes;
};

/* Alone in its file, so that a test can link smaller ones. */
extern const struct sv_job_limits sv_job_limits;

#endif
