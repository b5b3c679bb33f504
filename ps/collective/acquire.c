/* Acquiring one version of a set, for a worker or for a whole group of readers. */
#include "ps/collective/internal.h"

/* The highest of the members' versions is one that each of their pins covers. own is why this
 * member has none, or NULL. */
static int agree(const char *name, struct sv_group *group, const struct sv_error *own,
                 uint64_t timeout_ms, uint64_t *version_p)
{
    const struct sv_member *member = group->groups->member;
    /* The second value is the worst failure, with the rank that had it. */
    int64_t values[2] = { (int64_t)*version_p,
                          (int64_t)(own != NULL ? -own->status : 0) * SV_MAX_RANKS + member->rank };
    struct sv_collective highest = SV_COLLECTIVE_INIT;
    highest.dtype = SV_INT64;
    highest.op = SV_OP_MAX;
    highest.count = SV_COUNT_OF(values);
    highest.in = highest.out = values;
    struct sv_task *task;
    SV_TRY(sv_group_post(group, &highest, &task));
    /* Another member may wait out its whole timeout before it comes here. */
    uint64_t patience_ms = timeout_ms == SV_WAIT_DEFAULT ? member->settings.timeout_ms : timeout_ms;
    int status = sv_task_wait(task, sv_max(patience_ms, patience_ms + member->settings.timeout_ms));
    sv_task_free(task);
    if (own != NULL)
        return sv_fail_with(own);
    if (status != SV_OK)
        return sv_fail_within("cannot agree on a version of \"%s\"", name);
    *version_p = (uint64_t)values[0];
    if (values[1] < SV_MAX_RANKS)
        return SV_OK;
    sv_peer_id other = sv_world_worker(member->world, (int)(values[1] % SV_MAX_RANKS));
    status = (int)-(values[1] / SV_MAX_RANKS);
    return sv_fail_with(sv_error_blaming(other, status,
                                         SV_PEER_FORMAT " got no newer version of \"%s\" (%s)",
                                         SV_PEER_ARGS(other), name, sv_status_name(status)));
}

int sv_set_acquire(struct sv_set *set, struct sv_group *group, uint64_t newer_than,
                   uint64_t timeout_ms, uint64_t *version_p)
{
    uint64_t version = 0;
    sv_set_release(set);
    int status = sv_set_pin(set, newer_than, timeout_ms, &version);
    if (group != NULL)
        status = agree(sv_set_name(set), group, sv_error_of(status), timeout_ms, &version);
    if (status != SV_OK) {
        sv_set_release(set);
        return status;
    }
    sv_set_choose(set, version);
    *version_p = version;
    return SV_OK;
}
