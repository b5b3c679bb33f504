/* Counting the workers that have deleted a claim, and dropping it after the last. */
#include <utlist.h>

#include "ps/control/scheduler/placement.h"

static int worker_count(const struct sv_placed *placed)
{
    return placed->world->size[SV_ROLE_WORKER];
}

static int begin_count(struct sv_placed *placed)
{
    if (placed->uses == NULL)
        placed->uses = calloc((size_t)worker_count(placed), sizeof(*placed->uses));
    return placed->uses != NULL ? SV_OK : sv_fail_memory();
}

int sv_placed_excuse(struct sv_placed *placed, const json_t *request)
{
    const uint8_t *of_set = placed->set != NULL ? placed->set->uses : NULL;
    if (placed->kind != SV_CLAIM_GROUP && of_set == NULL)
        return SV_OK;
    if (begin_count(placed) != SV_OK)
        return SV_ENOMEM;
    const json_t *ranks = json_object_get(request, "ranks");
    for (int rank = 0; rank < worker_count(placed); rank++)
        placed->uses[rank] = of_set != NULL  ? of_set[rank]
                             : ranks != NULL ? SV_USE_NONE
                                             : SV_USE_OPEN;
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        json_int_t rank = json_integer_value(json_array_get(ranks, i));
        if (rank < 0 || rank >= worker_count(placed))
            return sv_fail(SV_EPROTO, "rank %lld is not one of the workers", rank);
        placed->uses[rank] = SV_USE_OPEN;
    }
    return SV_OK;
}

static bool is_unused(const struct sv_placed *placed)
{
    for (int rank = 0; rank < worker_count(placed); rank++)
        if (placed->uses[rank] == SV_USE_OPEN &&
            !sv_seat_is_gone(&placed->world->seats[SV_ROLE_WORKER][rank]))
            return false;
    return true;
}

static int note_deleted(struct sv_job *job, struct sv_placed *placed, int rank)
{
    if (begin_count(placed) != SV_OK)
        return SV_ENOMEM;
    placed->uses[rank] = SV_USE_DELETED;
    if (is_unused(placed)) {
        sv_placed_drop(job, placed);
        return SV_OK;
    }
    sv_placed_watch(job, placed);
    struct sv_placed *tensor, *next;
    DL_FOREACH_SAFE2(placed->tensors, tensor, next, next[SV_IN_SET])
        if (note_deleted(job, tensor, rank) != SV_OK)
            return SV_ENOMEM;
    return SV_OK;
}

int sv_deletion_take(struct sv_job *job, const struct sv_job_request *request)
{
    const struct sv_attendee *member = request->member;
    json_int_t id = sv_wire_int(request->body, "claim");
    struct sv_placed *placed = sv_placed_find(job, id);
    if (placed != NULL && (member->role != SV_ROLE_WORKER || member->world != placed->world))
        return sv_fail(SV_EINVAL, "only the workers that share it can delete it");
    if (placed != NULL && note_deleted(job, placed, member->rank) != SV_OK)
        return SV_ENOMEM;
    sv_job_reply(job, &request->route, request->id,
                 json_pack("{sb}", "last", placed != NULL && sv_placed_find(job, id) == NULL));
    return SV_OK;
}

static bool has_attached_workers(const struct sv_job *job)
{
    const int *own = job->own.joined;
    return (int)HASH_CNT(by_route, job->by_route) > own[SV_ROLE_WORKER] + own[SV_ROLE_SERVER];
}

/* Sets go in a second pass, because a set takes its tensors out of the list too. */
static void drop_watched(struct sv_job *job,
                         bool (*is_due)(const struct sv_job *job, const struct sv_placed *placed))
{
    struct sv_placed *placed, *next;
    DL_FOREACH_SAFE2(job->watched, placed, next, next[SV_IN_WATCHED])
        if (placed->kind != SV_CLAIM_SET && is_due(job, placed))
            sv_placed_drop(job, placed);
    DL_FOREACH_SAFE2(job->watched, placed, next, next[SV_IN_WATCHED]) {
        if (placed->kind != SV_CLAIM_SET || !is_due(job, placed))
            continue;
        while (next != NULL && next->set == placed)
            next = next->next[SV_IN_WATCHED];
        sv_placed_drop(job, placed);
    }
}

static bool is_abandoned(const struct sv_job *job, const struct sv_placed *placed)
{
    return (placed->is_provisional && !has_attached_workers(job)) ||
           (placed->uses != NULL && is_unused(placed));
}

void sv_deletions_review(struct sv_job *job)
{
    drop_watched(job, is_abandoned);
}

static bool is_partly_deleted(const struct sv_job *job, const struct sv_placed *placed)
{
    (void)job;
    return placed->kind != SV_CLAIM_GROUP && placed->uses != NULL;
}

void sv_deletions_finish(struct sv_job *job)
{
    drop_watched(job, is_partly_deleted);
}

/* The new process opens its groups again, and does not see what others have deleted. */
void sv_deletions_excuse(struct sv_job *job, int rank)
{
    struct sv_placed *placed;
    DL_FOREACH2(job->watched, placed, next[SV_IN_WATCHED])
        if (placed->world == &job->own && placed->uses != NULL && placed->uses[rank] != SV_USE_NONE)
            placed->uses[rank] = placed->kind == SV_CLAIM_GROUP ? SV_USE_OPEN : SV_USE_DELETED;
}
