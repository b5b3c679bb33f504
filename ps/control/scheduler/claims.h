/* The scheduler's record of a tensor, set or group, for claims.c and deletion.c.
 *
 * Each worker deletes a claim for itself, and waits for no other. The claim goes when all have.
 * Until then a name may have several claims, and means for each worker the oldest one that it has
 * not deleted.
 *
 * An attached worker that opens a tensor or set before the job does gets a provisional claim, which
 * nobody lists or finds. The job's own first claim of that name adopts a provisional one with the
 * same definition, and drops the others. */
#ifndef SV_PS_CONTROL_SCHEDULER_CLAIMS_H
#define SV_PS_CONTROL_SCHEDULER_CLAIMS_H

#include "ps/control/scheduler/internal.h"

/* The lists that a claim can be in. */
enum sv_claim_list {
    SV_IN_NAME,    /* of its name, oldest first */
    SV_IN_JOB,     /* of all tensors, by order */
    SV_IN_SET,     /* of its set's tensors, by order */
    SV_IN_WATCHED, /* of those that a departure can end: groups, and provisional or partly deleted
                      claims */
    SV_CLAIM_LISTS,
};

enum sv_claim_state {
    SV_CLAIM_PROVISIONAL,
    SV_CLAIM_PUBLISHED,
};

/* Where one worker stands with a claim. */
enum sv_claim_use {
    SV_USE_OPEN,
    SV_USE_DELETED,
    SV_USE_NONE, /* the worker is no member of that group */
};

struct sv_job_claim {
    enum sv_claim_state state;
    uint64_t id;      /* its key in the job's claims */
    json_int_t order; /* rises with each claim that is published; 0 before */
    enum sv_claim_kind kind;
    struct sv_table_entry *named;
    json_t *definition;
    json_t *spec; /* as it came, in base64 */
    sv_peer_id opener;
    bool is_stored; /* the servers keep versions of it */
    int first_server;
    uint64_t spread, bytes_per_server; /* what it adds to the servers' load */
    struct sv_job_claim *set;          /* a tensor's, or NULL */
    struct sv_job_claim *tensors;      /* a set's */
    const struct sv_world *world;      /* whose workers delete it */
    uint8_t *uses; /* an sv_claim_use for each of them; NULL while all use a tensor or set */
    struct sv_job_claim *prev[SV_CLAIM_LISTS], *next[SV_CLAIM_LISTS];
};

/* NULL if there is none. */
struct sv_job_claim *sv_claims_by_id(const struct sv_job *job, json_int_t id);

/* Make sure that the claim has its uses, and that it is on the list SV_IN_WATCHED. */
int sv_claims_track_uses(struct sv_job_claim *claim);
void sv_claims_watch(struct sv_job *job, struct sv_job_claim *claim);

/* Free it, with a set's tensors, and tell every member. */
void sv_claims_drop(struct sv_job *job, struct sv_job_claim *claim);

static inline int sv_claims_workers(const struct sv_job_claim *claim)
{
    return claim->world->size[SV_ROLE_WORKER];
}

#endif
