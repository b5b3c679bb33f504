/* Saying who is missing, in a sentence that stays short in a job of any size. */
#include "ps/control/scheduler/internal.h"

enum {
    MAX_RUNS = 24, /* of ranks, for each role */
    MAX_GONE = 8,
};

/* Adds such as "workers 1, 4-7", leaving out the first skip. Returns how many it named. */
static int append_role(const struct sv_world *world, enum sv_role role, sv_rank_test *test,
                       int skip, const char *before)
{
    const struct sv_rank_slot *slots = world->ranks[role];
    int start = 0, count = 0, runs = 0;
    for (; start < world->size[role] && skip > 0; start++)
        skip -= slots[start].member == NULL;
    for (int rank = start; rank < world->size[role]; rank++)
        if (test(&slots[rank]) && count++ < SV_ERROR_MAX_BLAMED)
            sv_error_blame(sv_error_last(), sv_world_peer(world, role, rank));
    if (count > 0)
        sv_error_append(sv_error_last(), "%s%s%s", before, sv_world_kind(world, role),
                        count > 1 ? "s" : "");

    for (int rank = start; rank < world->size[role]; rank++) {
        if (!test(&slots[rank]))
            continue;
        if (runs == MAX_RUNS) {
            sv_error_append(sv_error_last(), ", ... (%d in all)", count);
            break;
        }
        int first = rank;
        while (rank + 1 < world->size[role] && test(&slots[rank + 1]))
            rank++;
        sv_error_append(sv_error_last(), "%s %d", runs++ > 0 ? "," : "", first);
        if (rank > first)
            sv_error_append(sv_error_last(), "%s%d", rank > first + 1 ? "-" : ", ", rank);
    }
    return count;
}

int sv_missing_append(const struct sv_world *world, sv_rank_test *test)
{
    /* Those that wait for a rank will take the lowest free slots. */
    int unseated[2] = { 0, 0 };
    for (const struct sv_job_member *member = world->members; member; member = member->next)
        unseated[member->role] += member->rank == SV_UNSET;
    int workers = append_role(world, SV_ROLE_WORKER, test, unseated[SV_ROLE_WORKER], "");
    return workers + append_role(world, SV_ROLE_SERVER, test, unseated[SV_ROLE_SERVER],
                                 workers > 0 ? " and " : "");
}

int sv_missing_append_gone(const struct sv_world *world, sv_rank_test *test)
{
    int count = 0;
    for (enum sv_role role = SV_ROLE_WORKER; role <= SV_ROLE_SERVER; role++) {
        for (int rank = 0; rank < world->size[role]; rank++) {
            const struct sv_rank_slot *slot = &world->ranks[role][rank];
            if (!test(slot))
                continue;
            if (count < MAX_GONE)
                sv_error_append(sv_error_last(), "%s" SV_PEER_FORMAT " (%s) %s",
                                count > 0 ? "; " : "", sv_world_kind(world, role), rank,
                                slot->member->where, slot->member->how);
            if (count++ < SV_ERROR_MAX_BLAMED)
                sv_error_blame(sv_error_last(), sv_world_peer(world, role, rank));
        }
    }
    if (count > MAX_GONE)
        sv_error_append(sv_error_last(), "; and %d more", count - MAX_GONE);
    return count;
}

static bool never_taken(const struct sv_rank_slot *slot)
{
    return slot->member == NULL && !slot->vacated;
}

static bool vacated(const struct sv_rank_slot *slot)
{
    return slot->member == NULL && slot->vacated;
}

void sv_missing_from_join(const struct sv_job *job, const struct sv_world *world, uint64_t after_ms)
{
    sv_error_init(sv_error_last(), SV_ETIMEDOUT, "after %g s, ", (double)after_ms / 1000);
    if (sv_world_is_full(world)) {
        sv_error_append(sv_error_last(), "the job itself had not formed: ");
        world = &job->own;
    }
    /* One that gave up was most likely waiting for the same absentees, so they come first. */
    if (sv_missing_append(world, never_taken) > 0) {
        sv_error_append(sv_error_last(), " had not joined");
    } else {
        sv_missing_append(world, vacated);
        sv_error_append(sv_error_last(), " had joined, but then gave up or died");
    }
    sv_error_append(sv_error_last(), "; start every process of the %s, or raise SHARDVAN_TIMEOUT",
                    world == &job->own ? "job" : "group with the same SHARDVAN_ATTACH");
    if (job->refused)
        sv_error_append(sv_error_last(),
                        "; the scheduler has refused a connection with the wrong secret");
}

int sv_missing_job(const struct sv_job *job)
{
    if (job->own.formed)
        return sv_fail(SV_EPEERLOST,
                       "the job is over: all its members have left the scheduler (%s)", job->where);
    *sv_error_last() = job->outcome;
    return sv_fail_within("the scheduler (%s) has given up", job->where);
}
