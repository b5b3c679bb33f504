/* Parties: making them, forming them and freeing them.
 *
 * Ranks that nobody asked for are given out only when a party forms, so they never take one that a
 * later member asks for. A group's name serves only to bring its workers together. */
#include <stdio.h>

#include "ps/control/job.h"
#include "src/base/util.h"

int sv_party_init(struct sv_party *party, int workers, int servers)
{
    party->size[SV_ROLE_WORKER] = workers;
    party->size[SV_ROLE_SERVER] = servers;
    for (enum sv_role role = SV_ROLE_WORKER; role <= SV_ROLE_SERVER; role++) {
        party->seats[role] = calloc((size_t)party->size[role] + 1, sizeof(struct sv_seat));
        if (party->seats[role] == NULL)
            return sv_fail_memory();
    }
    return SV_OK;
}

void sv_party_clear(struct sv_party *party)
{
    for (enum sv_role role = SV_ROLE_WORKER; role <= SV_ROLE_SERVER; role++) {
        for (int rank = 0; party->seats[role] != NULL && rank < party->size[role]; rank++)
            sv_attendee_free(party->seats[role][rank].member);
        free(party->seats[role]);
    }
}

int sv_party_add(struct sv_job *job, const char *name, int workers, struct sv_party **party_p)
{
    struct sv_party *party = calloc(1, sizeof(*party));
    if (party == NULL)
        return sv_fail_memory();
    party->number = SV_PARTY_FORMING;
    snprintf(party->name, sizeof(party->name), "%s", name);
    if (sv_party_init(party, workers, 0) == SV_OK)
        HASH_ADD_STR(job->forming, name, party);
    if (party->hh.tbl == NULL) {
        sv_party_clear(party);
        free(party);
        return sv_fail_memory();
    }
    job->groups++;
    *party_p = party;
    return SV_OK;
}

static void free_name(struct sv_job *job, struct sv_party *party)
{
    if (!party->formed && job->forming != NULL)
        HASH_DEL(job->forming, party);
}

void sv_party_drop_if_empty(struct sv_job *job, struct sv_party *party)
{
    if (party == &job->own || party->members != NULL)
        return;
    free_name(job, party);
    job->groups--;
    sv_party_clear(party);
    free(party);
}

json_t *sv_party_gone_message(const struct sv_attendee *gone)
{
    return json_pack("{ss sI sb ss}", "type", "gone", "peer", (json_int_t)sv_attendee_peer(gone),
                     "in_order", gone->in_order, "how", gone->how);
}

static void give_ranks(struct sv_party *party)
{
    int next_free[2] = { 0, 0 };
    for (struct sv_attendee *member = party->members; member; member = member->next) {
        if (member->rank != SV_UNSET)
            continue;
        struct sv_seat *seats = party->seats[member->role];
        while (seats[next_free[member->role]].member != NULL)
            next_free[member->role]++;
        member->rank = next_free[member->role];
        seats[member->rank].member = member;
    }
}

static json_t *cards(const struct sv_party *party, enum sv_role role)
{
    json_t *array = json_array();
    for (int rank = 0; rank < party->size[role]; rank++)
        json_array_append(array, party->seats[role][rank].member->card);
    return array;
}

static json_t *roster_message(const struct sv_job *job, const struct sv_party *party)
{
    return json_pack("{ss si si sI sI so so}", "type", "roster", "party", party->number,
                     "job_workers", job->own.size[SV_ROLE_WORKER], "barriers",
                     party->barriers_passed, "epoch", job->last_life, "workers",
                     cards(party, SV_ROLE_WORKER), "servers", cards(&job->own, SV_ROLE_SERVER));
}

/* It has been sent the roster. */
static void finish_join(struct sv_job *job, struct sv_attendee *member)
{
    const struct sv_party *own = &job->own;
    for (enum sv_role role = SV_ROLE_WORKER; role <= SV_ROLE_SERVER && !sv_party_is_full(own);
         role++)
        for (int rank = 0; rank < own->size[role]; rank++)
            if (sv_seat_is_gone(&own->seats[role][rank]))
                sv_job_send(job, &member->route,
                            sv_party_gone_message(own->seats[role][rank].member));
    sv_job_reply(job, &member->route, member->join_id, json_pack("{si}", "rank", member->rank));
    member->join_id = 0;
}

static void form(struct sv_job *job, struct sv_party *party)
{
    give_ranks(party);
    party->formed = true;
    party->epoch = job->last_life;
    sv_job_tell_party(job, party, roster_message(job, party));
    for (struct sv_attendee *member = party->members; member; member = member->next)
        finish_join(job, member);
}

void sv_party_take_back(struct sv_job *job, struct sv_attendee *member)
{
    sv_peer_id peer = sv_attendee_peer(member);
    job->last_life = ++job->epoch;
    json_object_set_new(member->card, "life", json_integer(job->last_life));
    json_object_set_new(member->card, "claims", json_integer((json_int_t)job->last_claim));
    if (member->role == SV_ROLE_WORKER)
        sv_deletions_excuse(job, member->rank);
    job->last_back[false] = peer;
    if (member->role == SV_ROLE_SERVER) {
        job->last_server_life = job->last_life;
        job->last_back[true] = peer;
    }
    member->barrier = job->own.barriers_passed;
    sv_log(&job->settings.log, SV_LOG_WARN, SV_PEER_FORMAT " is back (%s)", SV_PEER_ARGS(peer),
           member->where);
    sv_job_tell_all(job, json_pack("{ss sI sI sO}", "type", "epoch", "epoch", job->epoch, "peer",
                                   (json_int_t)peer, "card", member->card));
    sv_job_send(job, &member->route, roster_message(job, &job->own));
    finish_join(job, member);
    for (struct sv_attendee *each = job->by_route; each != NULL; each = each->by_route.next)
        if (each == each->party->members && each->party->formed)
            sv_barrier_review(job, each->party);
}

static void attach_if_full(struct sv_job *job, struct sv_party *party)
{
    if (!sv_party_is_full(party))
        return;
    if (job->last_party + 1 == SV_PARTY_FORMING) {
        sv_error_init(sv_error_last(), SV_EINVAL,
                      "%d groups have attached to this job, which is the most that one job takes; "
                      "keep groups attached for longer, or restart the job",
                      job->last_party);
        sv_members_turn_away(job, party);
        return;
    }
    free_name(job, party);
    party->number = ++job->last_party;
    form(job, party);
    sv_log(&job->settings.log, SV_LOG_INFO, "the group \"%s\" has attached", party->name);
}

void sv_party_form_if_ready(struct sv_job *job, struct sv_party *party)
{
    if (job->own.formed) {
        attach_if_full(job, party);
    } else if (sv_party_is_full(&job->own)) {
        job->form_by_ns = SV_NEVER;
        form(job, &job->own);
        sv_log(&job->settings.log, SV_LOG_INFO, "everyone has joined");
        struct sv_party *group, *next;
        HASH_ITER(hh, job->forming, group, next)
            attach_if_full(job, group);
    }
}
