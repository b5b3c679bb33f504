/* The barrier of a world's workers.
 *
 * Barriers are numbered from 1. A worker whose wait expired has still arrived, so the others may
 * pass; when it asks for the same number again, it passes too.
 *
 * A worker that recovers (SV_ARRIVAL_PATIENT) waits at the barrier for members that are gone,
 * servers too, and makes the barrier begin a new epoch. After a restart, the next barrier begins
 * one as well. A new epoch pairs each worker's next push with the others' next, so a worker that
 * does not know of it (SV_ARRIVAL_PLAIN) is turned back with an error. */
#include "ps/control/scheduler/internal.h"

static bool is_late(const struct sv_rank_slot *slot)
{
    return !sv_rank_is_gone(slot) && slot->member->barrier == SV_BARRIER_AWAY;
}

/* Workers tend to leave because one has died, so the dead alone are blamed if there are any. */
static struct sv_error *explain_broken(struct sv_error *error, const struct sv_world *world)
{
    sv_error_init(error, SV_EPEERLOST, "it needs every worker, but ");
    if (sv_missing_append_gone(error, world, SV_ROLE_WORKER, sv_rank_is_lost) == 0)
        sv_missing_append_gone(error, world, SV_ROLE_WORKER, sv_rank_is_gone);
    return error;
}

static void set_state(struct sv_job *job, struct sv_job_member *member, enum sv_barrier_state state)
{
    static const char *const names[] = { "away", "waiting", "expired" };
    struct sv_world *world = member->world;
    if (state == member->barrier)
        return;
    sv_assert(member->role == SV_ROLE_WORKER);
    sv_assert(state != SV_BARRIER_EXPIRED || member->barrier == SV_BARRIER_WAITING);
    sv_debug(&job->settings.log, SV_PEER_FORMAT " at barrier %lld: %s -> %s",
             SV_PEER_ARGS(sv_job_peer(member)), world->barriers_passed + 1, names[member->barrier],
             names[state]);
    world->at_barrier += (state != SV_BARRIER_AWAY) - (member->barrier != SV_BARRIER_AWAY);
    member->barrier = state;
    sv_assert(world->at_barrier >= 0 && world->at_barrier <= world->joined[SV_ROLE_WORKER]);
}

/* A worker that has come to the barrier to recover, or NULL. */
static const struct sv_job_member *find_recovering(const struct sv_world *world)
{
    const struct sv_job_member *member = world->may_recover ? world->members : NULL;
    while (member != NULL &&
           (member->barrier == SV_BARRIER_AWAY || member->arrival != SV_ARRIVAL_PATIENT))
        member = member->next;
    return member;
}

/* Fail the arrivals of the kinds that come before `below`. */
static void turn_back(struct sv_job *job, struct sv_world *world, enum sv_arrival below,
                      const struct sv_error *why)
{
    for (struct sv_job_member *member = world->members; member; member = member->next) {
        if (member->arrival >= below)
            continue;
        if (member->barrier == SV_BARRIER_WAITING)
            sv_job_reply_error(job, &member->route, member->barrier_id, why);
        set_state(job, member, SV_BARRIER_AWAY);
    }
}

static json_t *results_of(const struct sv_world *world)
{
    return json_pack("{sI}", "epoch", world->epoch);
}

void sv_barrier_review(struct sv_job *job, struct sv_world *world)
{
    /* A group that has attached needs only the servers. */
    const struct sv_job_restart *restart =
        world == &job->own ? &job->restart : &job->server_restart;
    bool is_behind = world->epoch < restart->epoch;
    const struct sv_job_member *recovering = find_recovering(world);
    struct sv_error why;
    if (is_behind)
        turn_back(job, world, SV_ARRIVAL_READY, sv_error_restarted(&why, restart->peer));
    else if (recovering != NULL)
        turn_back(job, world, SV_ARRIVAL_READY,
                  sv_error_recovering(&why, sv_job_peer(recovering), recovering->cause));
    if (world->at_barrier < world->size[SV_ROLE_WORKER] ||
        (recovering != NULL && job->own.joined[SV_ROLE_SERVER] < job->own.size[SV_ROLE_SERVER]))
        return;
    if (world == &job->own && (recovering != NULL || is_behind))
        sv_deletions_finish(job);
    if (recovering != NULL) {
        world->epoch = ++job->epoch;
        sv_job_tell(job, NULL, json_pack("{ss sI}", "type", "epoch", "epoch", job->epoch));
    } else if (is_behind) {
        world->epoch = restart->epoch;
    }
    for (struct sv_job_member *member = world->members; member; member = member->next) {
        if (member->barrier == SV_BARRIER_WAITING)
            sv_job_reply(job, &member->route, member->barrier_id, results_of(world));
        set_state(job, member, SV_BARRIER_AWAY);
    }
    sv_assert(world->at_barrier == 0 && world->epoch <= job->epoch);
    world->barriers_passed++;
    world->may_recover = false;
}

int sv_barrier_enter(struct sv_job *job, const struct sv_job_request *request)
{
    struct sv_job_member *member = request->member;
    struct sv_world *world = member->world;
    json_int_t number = sv_wire_int(request->body, "number");
    if (member->role != SV_ROLE_WORKER)
        return sv_fail(SV_EINVAL, "only workers take part in barriers");
    if (number <= world->barriers_passed)
        return sv_job_answer(job, request, results_of(world));
    if (number > world->barriers_passed + 1)
        return sv_fail(SV_EPROTO, "the workers have passed only %lld barriers",
                       world->barriers_passed);
    json_int_t arrival = sv_wire_int(request->body, "arrival");
    if (arrival < SV_ARRIVAL_PLAIN || arrival > SV_ARRIVAL_PATIENT)
        return sv_fail(SV_EPROTO, "%lld is no way to arrive at a barrier", arrival);
    bool recovers = arrival == SV_ARRIVAL_PATIENT;
    if (!recovers && world->joined[SV_ROLE_WORKER] < world->size[SV_ROLE_WORKER])
        return sv_fail_with(explain_broken(&(struct sv_error){ 0 }, world));

    member->cause = (sv_peer_id)sv_wire_int(request->body, "cause");
    if (recovers && find_recovering(world) == NULL)
        sv_job_tell_world(job, world,
                          json_pack("{ss sI sI sI}", "type", "recover", "epoch", job->epoch + 1,
                                    "peer", (json_int_t)sv_job_peer(member), "cause",
                                    (json_int_t)member->cause));
    if (member->barrier == SV_BARRIER_AWAY)
        member->arrived_ns = job->now_ns;
    set_state(job, member, SV_BARRIER_WAITING);
    member->barrier_id = request->id;
    member->arrival = (enum sv_arrival)arrival;
    world->may_recover |= recovers;
    sv_barrier_review(job, world);
    return SV_OK;
}

bool sv_barrier_expire(struct sv_job *job, const struct sv_job_request *request,
                       struct sv_error *why)
{
    struct sv_job_member *member = request->member;
    if (member->barrier != SV_BARRIER_WAITING || member->barrier_id != request->id)
        return false;
    set_state(job, member, SV_BARRIER_EXPIRED);
    sv_barrier_append_missing(why, job, member->world);
    return true;
}

void sv_barrier_append_missing(struct sv_error *error, const struct sv_job *job,
                               const struct sv_world *world)
{
    if (find_recovering(world) != NULL &&
        (sv_missing_append(error, world, SV_BOTH_ROLES, sv_rank_is_gone) > 0 ||
         sv_missing_append(error, &job->own, SV_ROLE_SERVER, sv_rank_is_gone) > 0))
        sv_error_append(error, " had not been restarted");
    else if (sv_missing_append(error, world, SV_ROLE_WORKER, is_late) > 0)
        sv_error_append(error, " had not reached it; every worker must call it equally often");
}

void sv_barrier_break(struct sv_job *job, struct sv_job_member *gone)
{
    struct sv_world *world = gone->world;
    set_state(job, gone, SV_BARRIER_AWAY);
    if (world->at_barrier > 0)
        turn_back(job, world, SV_ARRIVAL_PATIENT, explain_broken(&(struct sv_error){ 0 }, world));
}
