/* The barrier of a party's workers.
 *
 * Barriers are numbered from 1. A worker whose wait expired has still arrived, so the others may
 * pass; when it asks for the same number again, it passes too. A patient worker waits there for
 * members that are gone, servers too, and makes the barrier begin a new epoch. */
#include "ps/control/job.h"

static bool is_gone_worker(const struct sv_seat *seat)
{
    return sv_seat_is_gone(seat) && seat->member->role == SV_ROLE_WORKER;
}

static bool is_lost_worker(const struct sv_seat *seat)
{
    return is_gone_worker(seat) && !seat->member->in_order;
}

static bool is_late_worker(const struct sv_seat *seat)
{
    return seat->member->role == SV_ROLE_WORKER && !sv_seat_is_gone(seat) &&
           seat->member->barrier <= seat->member->party->barriers_passed;
}

/* Workers tend to leave because one has died, so the dead alone are blamed if there are any. */
static int fail_broken(const struct sv_party *party)
{
    sv_error_set(SV_EPEERLOST, "it needs every worker, but ");
    if (sv_missing_append_gone(party, is_lost_worker) == 0)
        sv_missing_append_gone(party, is_gone_worker);
    return SV_EPEERLOST;
}

static bool has_arrived(const struct sv_attendee *member)
{
    return member->barrier > member->party->barriers_passed;
}

static bool has_patient(const struct sv_party *party)
{
    const struct sv_attendee *member = party->members;
    while (member != NULL && !(has_arrived(member) && member->patient))
        member = member->next;
    return member != NULL;
}

static void let_pass(struct sv_job *job, const struct sv_attendee *member, json_int_t id)
{
    sv_job_reply(job, &member->route, id, json_pack("{sI}", "epoch", member->party->epoch));
}

void sv_barrier_pass_if_full(struct sv_job *job, struct sv_party *party)
{
    if (party->at_barrier < party->size[SV_ROLE_WORKER])
        return;
    if (has_patient(party)) {
        if (!sv_party_is_full(party))
            return;
        party->epoch = ++job->epoch;
        sv_job_tell_all(job, json_pack("{ss sI}", "type", "epoch", "epoch", job->epoch));
    } else if (party->epoch < job->last_life) {
        party->epoch = job->last_life;
    }
    party->barriers_passed++;
    party->at_barrier = 0;
    for (struct sv_attendee *member = party->members; member; member = member->next) {
        if (member->barrier_id != 0)
            let_pass(job, member, member->barrier_id);
        member->barrier_id = 0;
    }
}

int sv_barrier_enter(struct sv_job *job, const struct sv_request *request)
{
    struct sv_attendee *member = request->member;
    struct sv_party *party = member->party;
    json_int_t number = sv_wire_int(request->body, "number");
    if (member->role != SV_ROLE_WORKER)
        return sv_fail(SV_EINVAL, "only workers take part in barriers");
    if (number <= party->barriers_passed) {
        let_pass(job, member, request->id);
        return SV_OK;
    }
    if (number > party->barriers_passed + 1)
        return sv_fail(SV_EPROTO, "the workers have passed only %lld barriers",
                       party->barriers_passed);
    bool patient = json_is_true(json_object_get(request->body, "patient"));
    if (!patient && party->joined[SV_ROLE_WORKER] < party->size[SV_ROLE_WORKER])
        return fail_broken(party);

    if (patient && !has_patient(party))
        sv_job_tell_party(job, party,
                          json_pack("{ss sI sI}", "type", "recover", "epoch", job->epoch + 1,
                                    "peer", (json_int_t)sv_attendee_peer(member)));
    if (member->barrier < number)
        member->barrier_ns = job->clock.now_ns;
    party->at_barrier += member->barrier < number;
    member->barrier = number;
    member->barrier_id = request->id;
    member->patient = patient;
    sv_barrier_pass_if_full(job, party);
    return SV_OK;
}

bool sv_barrier_expire(const struct sv_request *request, uint64_t after_ms)
{
    if (request->member->barrier_id != request->id)
        return false;
    request->member->barrier_id = 0;
    sv_error_set(SV_ETIMEDOUT, "after %g s, ", (double)after_ms / 1000);
    sv_barrier_append_missing(request->member->party);
    return true;
}

void sv_barrier_append_missing(const struct sv_party *party)
{
    if (has_patient(party) && sv_missing_append(party, sv_seat_is_gone) > 0)
        sv_error_append(" had not been restarted");
    else if (sv_missing_append(party, is_late_worker) > 0)
        sv_error_append(" had not reached it; every worker must call it equally often");
}

static void withdraw(struct sv_attendee *member)
{
    member->party->at_barrier -= has_arrived(member);
    member->barrier = member->party->barriers_passed;
    member->barrier_id = 0;
}

void sv_barrier_break(struct sv_job *job, struct sv_attendee *gone)
{
    struct sv_party *party = gone->party;
    withdraw(gone);
    if (party->at_barrier == 0)
        return;
    fail_broken(party);
    for (struct sv_attendee *member = party->members; member; member = member->next) {
        if (member->patient)
            continue;
        if (member->barrier_id != 0)
            sv_job_reply_error(job, &member->route, member->barrier_id);
        withdraw(member);
    }
}
