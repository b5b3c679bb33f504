/* Saying who is missing, in a sentence that stays short in a job of any size. */
#include "ps/control/scheduler/internal.h"

enum {
    MAX_RUNS = 24, /* of ranks, for each role */
    MAX_GONE = 8,
};

/* Adds such as "workers 1, 4-7", leaving out the first `skip` free ranks. Returns how many it
 * named. */
static int append_role(struct sv_error *error, const struct sv_world *world, enum sv_role role,
                       sv_rank_test *test, int skip, const char *before)
{
    const struct sv_rank_slot *slots = world->ranks[role];
    int start = 0, count = 0, runs = 0;
    for (; start < world->size[role] && skip > 0; start++)
        skip -= slots[start].member == NULL;
    for (int rank = start; rank < world->size[role]; rank++)
        if (test(&slots[rank]) && count++ < SV_ERROR_MAX_BLAMED)
            sv_error_blame(error, sv_world_peer(world, role, rank));
    if (count > 0)
        sv_error_append(error, "%s%s%s", before, sv_world_kind(world, role), count > 1 ? "s" : "");

    for (int rank = start; rank < world->size[role]; rank++) {
        if (!test(&slots[rank]))
            continue;
        if (runs == MAX_RUNS) {
            sv_error_append(error, ", ... (%d in all)", count);
            break;
        }
        int first = rank;
        while (rank + 1 < world->size[role] && test(&slots[rank + 1]))
            rank++;
        sv_error_append(error, "%s %d", runs++ > 0 ? "," : "", first);
        if (rank > first)
            sv_error_append(error, "%s%d", rank > first + 1 ? "-" : ", ", rank);
    }
    return count;
}

int sv_missing_append(struct sv_error *error, const struct sv_world *world, int roles,
                      sv_rank_test *test)
{
    /* Those that wait for a rank will take the lowest free slots. */
    int unranked[2] = { 0, 0 };
    for (const struct sv_job_member *member = world->members; member; member = member->next)
        unranked[member->role] += member->rank == SV_UNSET;
    int count = 0;
    for (enum sv_role role = SV_ROLE_WORKER; role <= SV_ROLE_SERVER; role++)
        if (roles == SV_BOTH_ROLES || roles == (int)role)
            count +=
                append_role(error, world, role, test, unranked[role], count > 0 ? " and " : "");
    return count;
}

int sv_missing_append_gone(struct sv_error *error, const struct sv_world *world, int roles,
                           sv_rank_test *test)
{
    int count = 0;
    for (int i = 0; i < sv_world_size(world); i++) {
        const struct sv_job_member *member = world->slots[i].member;
        if (!test(&world->slots[i]) || (roles != SV_BOTH_ROLES && roles != (int)member->role))
            continue;
        if (count < MAX_GONE)
            sv_error_append(error, "%s" SV_PEER_FORMAT " (%s) %s", count > 0 ? "; " : "",
                            SV_PEER_ARGS(sv_job_peer(member)), member->where, member->how);
        if (count++ < SV_ERROR_MAX_BLAMED)
            sv_error_blame(error, sv_job_peer(member));
    }
    if (count > MAX_GONE)
        sv_error_append(error, "; and %d more", count - MAX_GONE);
    return count;
}

static bool never_taken(const struct sv_rank_slot *slot)
{
    return slot->member == NULL && !slot->vacated;
}

struct sv_error *sv_missing_from_join(struct sv_error *error, const struct sv_job *job,
                                      const struct sv_world *world, uint64_t after_ms)
{
    sv_error_init(error, SV_ETIMEDOUT, "after %g s, ", (double)after_ms / 1000);
    if (sv_world_vacancies(world) == 0) {
        sv_error_append(error, "the job itself had not formed: ");
        world = &job->own;
    }
    /* One that gave up most likely waited for those that never came, so they are blamed first. */
    if (sv_missing_append(error, world, SV_BOTH_ROLES, never_taken) > 0) {
        sv_error_append(error, " had not joined");
    } else {
        sv_missing_append(error, world, SV_BOTH_ROLES, sv_rank_is_empty);
        sv_error_append(error, " had joined, but then gave up or died");
    }
    sv_error_append(error, "; start every process of the %s, or raise SHARDVAN_TIMEOUT",
                    world == &job->own ? "job" : "group with the same SHARDVAN_ATTACH");
    if (job->refused)
        sv_error_append(error, "; the scheduler has refused a connection with the wrong secret");
    return error;
}

struct sv_error *sv_missing_job(struct sv_error *error, const struct sv_job *job)
{
    sv_assert(job->state == SV_JOB_OVER);
    if (job->own.state == SV_WORLD_FORMED)
        return sv_error_init(error, SV_EPEERLOST,
                             "the job is over: all its members have left the scheduler (%s)",
                             job->where);
    return sv_error_prefix(sv_error_copy(error, job->outcome), "the scheduler (%s) has given up",
                           job->where);
}
