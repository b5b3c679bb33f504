/* Counting the workers that have deleted a claim, and dropping it after the last. */
#include <utlist.h>

#include "ps/control/scheduler/claims.h"

static int worker_count(const struct sv_job_claim *claim)
{
    return claim->world->size[SV_ROLE_WORKER];
}

static int begin_count(struct sv_job_claim *claim)
{
    if (claim->uses == NULL)
        claim->uses = calloc((size_t)worker_count(claim), sizeof(*claim->uses));
    return claim->uses != NULL ? SV_OK : sv_fail_memory();
}

int sv_claims_excuse(struct sv_job_claim *claim, const json_t *request)
{
    const uint8_t *of_set = claim->set != NULL ? claim->set->uses : NULL;
    if (claim->kind != SV_CLAIM_GROUP && of_set == NULL)
        return SV_OK;
    if (begin_count(claim) != SV_OK)
        return SV_ENOMEM;
    const json_t *ranks = json_object_get(request, "ranks");
    for (int rank = 0; rank < worker_count(claim); rank++)
        claim->uses[rank] = of_set != NULL  ? of_set[rank]
                            : ranks != NULL ? SV_USE_NONE
                                            : SV_USE_OPEN;
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        json_int_t rank = json_integer_value(json_array_get(ranks, i));
        if (rank < 0 || rank >= worker_count(claim))
            return sv_fail(SV_EPROTO, "rank %lld is not one of the workers", rank);
        claim->uses[rank] = SV_USE_OPEN;
    }
    return SV_OK;
}

static bool is_unused(const struct sv_job_claim *claim)
{
    for (int rank = 0; rank < worker_count(claim); rank++)
        if (claim->uses[rank] == SV_USE_OPEN &&
            !sv_rank_is_gone(&claim->world->ranks[SV_ROLE_WORKER][rank]))
            return false;
    return true;
}

static int note_deleted(struct sv_job *job, struct sv_job_claim *claim, int rank)
{
    if (begin_count(claim) != SV_OK)
        return SV_ENOMEM;
    claim->uses[rank] = SV_USE_DELETED;
    if (is_unused(claim)) {
        sv_claims_drop(job, claim);
        return SV_OK;
    }
    sv_claims_watch(job, claim);
    struct sv_job_claim *tensor, *next;
    DL_FOREACH_SAFE2(claim->tensors, tensor, next, next[SV_IN_SET])
        if (note_deleted(job, tensor, rank) != SV_OK)
            return SV_ENOMEM;
    return SV_OK;
}

int sv_deletion_take(struct sv_job *job, const struct sv_job_request *request)
{
    const struct sv_job_member *member = request->member;
    json_int_t id = sv_wire_int(request->body, "claim");
    struct sv_job_claim *claim = sv_claims_find(job, id);
    if (claim != NULL && (member->role != SV_ROLE_WORKER || member->world != claim->world))
        return sv_fail(SV_EINVAL, "only the workers that share it can delete it");
    if (claim != NULL && note_deleted(job, claim, member->rank) != SV_OK)
        return SV_ENOMEM;
    sv_job_reply(job, &request->route, request->id,
                 json_pack("{sb}", "last", claim != NULL && sv_claims_find(job, id) == NULL));
    return SV_OK;
}

static bool has_attached_workers(const struct sv_job *job)
{
    const int *own = job->own.joined;
    return (int)HASH_CNT(by_route, job->by_route) > own[SV_ROLE_WORKER] + own[SV_ROLE_SERVER];
}

/* Sets go in a second pass, because a set takes its tensors out of the list too. */
static void drop_watched(struct sv_job *job,
                         bool (*is_due)(const struct sv_job *job, const struct sv_job_claim *claim))
{
    struct sv_job_claim *claim, *next;
    DL_FOREACH_SAFE2(job->watched, claim, next, next[SV_IN_WATCHED])
        if (claim->kind != SV_CLAIM_SET && is_due(job, claim))
            sv_claims_drop(job, claim);
    DL_FOREACH_SAFE2(job->watched, claim, next, next[SV_IN_WATCHED]) {
        if (claim->kind != SV_CLAIM_SET || !is_due(job, claim))
            continue;
        while (next != NULL && next->set == claim)
            next = next->next[SV_IN_WATCHED];
        sv_claims_drop(job, claim);
    }
}

static bool is_abandoned(const struct sv_job *job, const struct sv_job_claim *claim)
{
    return (claim->is_provisional && !has_attached_workers(job)) ||
           (claim->uses != NULL && is_unused(claim));
}

void sv_deletions_review(struct sv_job *job)
{
    drop_watched(job, is_abandoned);
}

static bool is_partly_deleted(const struct sv_job *job, const struct sv_job_claim *claim)
{
    (void)job;
    return claim->kind != SV_CLAIM_GROUP && claim->uses != NULL;
}

void sv_deletions_finish(struct sv_job *job)
{
    drop_watched(job, is_partly_deleted);
}

/* The new process opens its groups again, and does not see what others have deleted. */
void sv_deletions_excuse(struct sv_job *job, int rank)
{
    struct sv_job_claim *claim;
    DL_FOREACH2(job->watched, claim, next[SV_IN_WATCHED])
        if (claim->world == &job->own && claim->uses != NULL && claim->uses[rank] != SV_USE_NONE)
            claim->uses[rank] = claim->kind == SV_CLAIM_GROUP ? SV_USE_OPEN : SV_USE_DELETED;
}
