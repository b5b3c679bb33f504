/* How much the scheduler keeps for one job. docs/security.md lists these. */
#ifndef SV_PS_CONTROL_LIMITS_H
#define SV_PS_CONTROL_LIMITS_H

#include <stdint.h>

#define SV_MAX_CLAIMS (1 << 22)     /* tensors, sets and groups at one time */
#define SV_ENTRY_OVERHEAD_BYTES 512 /* what a key is counted as, besides itself and its value */
#define SV_LOBBY_PLACES 256         /* besides one for each member that is expected */

struct sv_job_limits {
    uint64_t claims, table_bytes;
};

/* Alone in its file, so that a test can link smaller ones. */
extern const struct sv_job_limits sv_job_limits;

#endif
