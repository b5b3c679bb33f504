/* The barrier of a world's workers.
 *
 * Barriers are numbered from 1. A worker whose wait expired has still arrived, so the others may
 * pass; when it asks for the same number again, it passes too. A patient worker waits there for
 * members that are gone, servers too, and makes the barrier begin a new epoch. So does a return.
 * That pairs each worker's next push with the others' next, and so none may pass it unawares. */
#include "ps/control/scheduler/internal.h"

static bool is_gone_worker(const struct sv_rank_slot *slot)
{
    return sv_rank_is_gone(slot) && slot->member->role == SV_ROLE_WORKER;
}

static bool is_gone_server(const struct sv_rank_slot *slot)
{
    return sv_rank_is_gone(slot) && slot->member->role == SV_ROLE_SERVER;
}

static bool is_lost_worker(const struct sv_rank_slot *slot)
{
    return is_gone_worker(slot) && !slot->member->in_order;
}

static bool is_late_worker(const struct sv_rank_slot *slot)
{
    return slot->member->role == SV_ROLE_WORKER && !sv_rank_is_gone(slot) &&
           slot->member->barrier <= slot->member->world->barriers_passed;
}

/* Workers tend to leave because one has died, so the dead alone are blamed if there are any. */
static int fail_broken(const struct sv_world *world)
{
    sv_error_init(sv_error_last(), SV_EPEERLOST, "it needs every worker, but ");
    if (sv_missing_append_gone(world, is_lost_worker) == 0)
        sv_missing_append_gone(world, is_gone_worker);
    return SV_EPEERLOST;
}

static bool has_arrived(const struct sv_job_member *member)
{
    return member->barrier > member->world->barriers_passed;
}

static const struct sv_job_member *find_patient(const struct sv_world *world)
{
    const struct sv_job_member *member = world->members;
    while (member != NULL && !(has_arrived(member) && member->arrival == SV_ARRIVAL_PATIENT))
        member = member->next;
    return member;
}

static void withdraw(struct sv_job_member *member)
{
    member->world->at_barrier -= has_arrived(member);
    member->barrier = member->world->barriers_passed;
    member->barrier_id = 0;
}

/* With the last error. */
static void turn_back(struct sv_job *job, struct sv_world *world, enum sv_arrival below)
{
    for (struct sv_job_member *member = world->members; member; member = member->next) {
        if (member->arrival >= below)
            continue;
        if (member->barrier_id != 0)
            sv_job_reply_error(job, &member->route, member->barrier_id);
        withdraw(member);
    }
}

static void let_pass(struct sv_job *job, const struct sv_job_member *member, json_int_t id)
{
    sv_job_reply(job, &member->route, id, json_pack("{sI}", "epoch", member->world->epoch));
}

void sv_barrier_review(struct sv_job *job, struct sv_world *world)
{
    /* A group that has attached needs only the servers. */
    bool is_own = world == &job->own;
    json_int_t incarnation = is_own ? job->last_incarnation : job->last_server_incarnation;
    const struct sv_job_member *patient = world->has_patient ? find_patient(world) : NULL;
    if (world->epoch < incarnation) {
        sv_error_restarted(sv_error_last(), job->last_back[!is_own]);
        turn_back(job, world, SV_ARRIVAL_READY);
    } else if (patient != NULL) {
        sv_error_recovering(sv_error_last(), sv_job_peer(patient), patient->cause);
        turn_back(job, world, SV_ARRIVAL_READY);
    }
    if (world->at_barrier < world->size[SV_ROLE_WORKER] ||
        (patient != NULL && job->own.joined[SV_ROLE_SERVER] < job->own.size[SV_ROLE_SERVER]))
        return;
    if (is_own && (patient != NULL || world->epoch < incarnation))
        sv_deletions_finish(job);
    if (patient != NULL) {
        world->epoch = ++job->epoch;
        sv_job_tell_all(job, json_pack("{ss sI}", "type", "epoch", "epoch", job->epoch));
    } else if (world->epoch < incarnation) {
        world->epoch = incarnation;
    }
    world->barriers_passed++;
    world->at_barrier = 0;
    world->has_patient = false;
    for (struct sv_job_member *member = world->members; member; member = member->next) {
        if (member->barrier_id != 0)
            let_pass(job, member, member->barrier_id);
        member->barrier_id = 0;
    }
}

int sv_barrier_enter(struct sv_job *job, const struct sv_job_request *request)
{
    struct sv_job_member *member = request->member;
    struct sv_world *world = member->world;
    json_int_t number = sv_wire_int(request->body, "number");
    if (member->role != SV_ROLE_WORKER)
        return sv_fail(SV_EINVAL, "only workers take part in barriers");
    if (number <= world->barriers_passed) {
        let_pass(job, member, request->id);
        return SV_OK;
    }
    if (number > world->barriers_passed + 1)
        return sv_fail(SV_EPROTO, "the workers have passed only %lld barriers",
                       world->barriers_passed);
    json_int_t arrival = sv_wire_int(request->body, "arrival");
    if (arrival < SV_ARRIVAL_PLAIN || arrival > SV_ARRIVAL_PATIENT)
        return sv_fail(SV_EPROTO, "%lld is no way to arrive at a barrier", arrival);
    bool patient = arrival == SV_ARRIVAL_PATIENT;
    if (!patient && world->joined[SV_ROLE_WORKER] < world->size[SV_ROLE_WORKER])
        return fail_broken(world);

    member->cause = (sv_peer_id)sv_wire_int(request->body, "cause");
    if (patient && find_patient(world) == NULL)
        sv_job_tell_world(job, world,
                          json_pack("{ss sI sI sI}", "type", "recover", "epoch", job->epoch + 1,
                                    "peer", (json_int_t)sv_job_peer(member), "cause",
                                    (json_int_t)member->cause));
    if (member->barrier < number)
        member->barrier_ns = job->clock.now_ns;
    world->at_barrier += member->barrier < number;
    member->barrier = number;
    member->barrier_id = request->id;
    member->arrival = (enum sv_arrival)arrival;
    world->has_patient |= patient;
    sv_barrier_review(job, world);
    return SV_OK;
}

bool sv_barrier_expire(const struct sv_job *job, const struct sv_job_request *request,
                       uint64_t after_ms)
{
    if (request->member->barrier_id != request->id)
        return false;
    request->member->barrier_id = 0;
    sv_error_init(sv_error_last(), SV_ETIMEDOUT, "after %g s, ", (double)after_ms / 1000);
    sv_barrier_append_missing(job, request->member->world);
    return true;
}

void sv_barrier_append_missing(const struct sv_job *job, const struct sv_world *world)
{
    if (find_patient(world) != NULL && (sv_missing_append(world, sv_rank_is_gone) > 0 ||
                                        sv_missing_append(&job->own, is_gone_server) > 0))
        sv_error_append(sv_error_last(), " had not been restarted");
    else if (sv_missing_append(world, is_late_worker) > 0)
        sv_error_append(sv_error_last(),
                        " had not reached it; every worker must call it equally often");
}

void sv_barrier_break(struct sv_job *job, struct sv_job_member *gone)
{
    struct sv_world *world = gone->world;
    withdraw(gone);
    if (world->at_barrier == 0)
        return;
    fail_broken(world);
    turn_back(job, world, SV_ARRIVAL_PATIENT);
}
