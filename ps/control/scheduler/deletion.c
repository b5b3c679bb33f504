/* Counting the workers that have deleted a claim, and dropping it after the last. */
#include "ps/control/scheduler/claims.h"

static bool is_unused(const struct sv_job_claim *claim)
{
    for (int rank = 0; rank < sv_claims_workers(claim); rank++)
        if (claim->uses[rank] == SV_USE_OPEN &&
            !sv_rank_is_gone(&claim->world->ranks[SV_ROLE_WORKER][rank]))
            return false;
    return true;
}

static int note_deleted(struct sv_job *job, struct sv_job_claim *claim, int rank)
{
    SV_TRY(sv_claims_track_uses(claim));
    sv_debug(&job->settings.log, "claim %lld: deleted by worker %d", (json_int_t)claim->id, rank);
    claim->uses[rank] = SV_USE_DELETED;
    if (is_unused(claim)) {
        sv_claims_drop(job, claim);
        return SV_OK;
    }
    sv_claims_watch(job, claim);
    struct sv_job_claim *tensor, *next;
    DL_FOREACH_SAFE2(claim->tensors, tensor, next, next[SV_IN_SET])
        SV_TRY(note_deleted(job, tensor, rank));
    return SV_OK;
}

int sv_deletion_take(struct sv_job *job, const struct sv_job_request *request)
{
    const struct sv_job_member *member = request->member;
    json_int_t id = sv_wire_int(request->body, "claim");
    struct sv_job_claim *claim = sv_claims_by_id(job, id);
    if (claim != NULL && (member->role != SV_ROLE_WORKER || member->world != claim->world))
        return sv_fail(SV_EINVAL, "only the workers that share it can delete it");
    if (claim != NULL)
        SV_TRY(note_deleted(job, claim, member->rank));
    return sv_job_answer(
        job, request, json_pack("{sb}", "last", claim != NULL && sv_claims_by_id(job, id) == NULL));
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
    return (claim->state == SV_CLAIM_PROVISIONAL && sv_job_attached(job) == 0) ||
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
