/* A team's leader: it counts votes, and so fixes the order of the team's calls. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "ps/local/local.h"

/* One round's votes. That of an aborted round stays until every member has quit, to answer those
 * who have yet to vote. */
struct sv_ballot {
    struct sv_step_record terms; /* the first vote */
    int first_voter;
    uint64_t announced[SV_PHASE_COUNT];
    bool aborted;
    uint64_t unquit; /* members */
    struct sv_fault *fault;
    size_t fault_bytes;
    UT_hash_handle hh;
    uint64_t votes[][SV_PHASE_COUNT]; /* by index */
};

static struct sv_ballot *ballot_find(struct sv_host *host, const struct sv_round_id *id)
{
    struct sv_ballot *ballot;
    HASH_FIND(hh, host->ballots, id, sizeof(*id), ballot);
    return ballot;
}

static struct sv_ballot *ballot_open(struct sv_host *host, const struct sv_step_record *step,
                                     int index)
{
    struct sv_ballot *ballot =
        calloc(1, sizeof(*ballot) + (size_t)host->size * sizeof(ballot->votes[0]));
    if (ballot == NULL)
        return NULL;
    ballot->terms = *step;
    ballot->first_voter = index;
    ballot->unquit = step->team.members;
    HASH_ADD(hh, host->ballots, terms.round, sizeof(step->round), ballot);
    if (ballot->hh.tbl != NULL)
        return ballot;
    free(ballot);
    return NULL;
}

static void ballot_close(struct sv_host *host, struct sv_ballot *ballot)
{
    HASH_DEL(host->ballots, ballot);
    free(ballot->fault);
    free(ballot);
}

void sv_leader_announce(struct sv_host *host, uint64_t members, uint32_t type,
                        const struct sv_step_record *step)
{
    for (int i = 0; i < host->size; i++)
        if (sv_members_have(members, i) && host->followers[i] != NULL)
            sv_fault_send(host->followers[i], type, step, sizeof(*step));
}

static void ballot_abort(struct sv_host *host, struct sv_ballot *ballot)
{
    ballot->aborted = true;
    ballot->fault = sv_fault_keep(&ballot->fault_bytes);
    sv_leader_announce(host, UINT64_MAX, SV_RECORD_ABORT, &ballot->terms);
}

static const char *memory_of(const struct sv_step_record *step)
{
    return step->team.on_gpu ? "GPU" : "host";
}

static void append_terms(const struct sv_host *host, int index, const struct sv_step_record *step)
{
    sv_peer_id peer = sv_host_peer(host, index);
    sv_error_append(sv_error_last(), SV_PEER_FORMAT " reduces %s memory with %s in %s",
                    SV_PEER_ARGS(peer), memory_of(step), sv_op_name(step->op),
                    sv_dtype_name(step->scatter_dtype));
    if (step->gathers)
        sv_error_append(sv_error_last(), " and takes those elements back as %s",
                        sv_dtype_name(step->gather_dtype));
    sv_error_blame(sv_error_last(), peer);
}

static bool same_terms(const struct sv_step_record *a, const struct sv_step_record *b)
{
    return memcmp(a, b, offsetof(struct sv_step_record, phase)) == 0;
}

static void count_vote(struct sv_host *host, struct sv_ballot *ballot, int index,
                       const struct sv_step_record *step)
{
    uint64_t members = step->team.members;
    if (!same_terms(step, &ballot->terms)) {
        sv_error_init(sv_error_last(), SV_EMISMATCH,
                      "workers that reduce inside their host disagree: ");
        append_terms(host, ballot->first_voter, &ballot->terms);
        sv_error_append(sv_error_last(), ", but ");
        append_terms(host, index, step);
        if (step->agreement != ballot->terms.agreement)
            sv_error_append(sv_error_last(), ", with another layout or size");
        ballot->unquit |= members;
        ballot_abort(host, ballot);
        return;
    }
    ballot->votes[index][step->phase]++;
    for (int i = 0; i < host->size; i++)
        if (sv_members_have(members, i) &&
            ballot->votes[i][step->phase] == ballot->announced[step->phase])
            return;
    ballot->announced[step->phase]++;
    for (int i = 0; i < host->size; i++)
        if (sv_members_have(members, i))
            sv_link_send(host->followers[i], SV_RECORD_GO, step, sizeof(*step));
    if (step->is_last)
        ballot_close(host, ballot);
}

static void explain(struct sv_host *host, struct sv_link *link, int asker,
                    const struct sv_note *question)
{
    const struct sv_ballot *asked = ballot_find(host, &question->round);
    sv_error_init(sv_error_last(), SV_ETIMEDOUT, "%s", "");
    for (int i = 0; asked != NULL && i < host->size; i++)
        for (int phase = 0; phase < SV_PHASE_COUNT; phase++)
            if (sv_members_have(asked->terms.team.members, i) &&
                asked->votes[i][phase] == asked->announced[phase] &&
                asked->votes[asker][phase] > asked->announced[phase])
                sv_error_blame(sv_error_last(), sv_host_peer(host, i));
    if (asked == NULL || sv_error_last()->blamed_count == 0) {
        sv_error_append(sv_error_last(), "; a call inside the host has not finished");
    } else {
        sv_error_append(sv_error_last(),
                        "; to reduce inside the host, it must be posted from %s memory by",
                        memory_of(&asked->terms));
        sv_error_append_blamed(sv_error_last());
    }
    for (const struct sv_ballot *other = host->ballots; other != NULL; other = other->hh.next) {
        if (other->aborted || !sv_members_have(other->terms.team.members, asker) ||
            other->votes[asker][SV_PHASE_SCATTER] > 0)
            continue;
        const struct sv_tensor *tensor = host->node->tensors;
        while (tensor != NULL && tensor->sequence.id != other->terms.round.context)
            tensor = tensor->hh.next;
        sv_error_append(sv_error_last(),
                        "; worker %d has posted round %" PRIu64 " of \"%s\" instead",
                        host->ranks[other->first_voter], other->terms.round.number,
                        tensor != NULL ? tensor->sequence.name : "something else");
        break;
    }
    sv_fault_send(link, SV_RECORD_EXPLANATION, question, sizeof(*question));
}

int sv_leader_take(struct sv_host *host, struct sv_link *link, uint32_t type, const void *data,
                   size_t bytes)
{
    const struct sv_step_record *step = data;
    int index = sv_host_index(host, sv_link_peer(link));
    host->followers[index] = link;
    if (type == SV_RECORD_EXPLAIN && bytes == sizeof(struct sv_note)) {
        explain(host, link, index, data);
        return SV_OK;
    }
    if ((type != SV_RECORD_VOTE && type != SV_RECORD_QUIT && type != SV_RECORD_BREAK) ||
        bytes < sizeof(*step) || step->phase >= SV_PHASE_COUNT)
        return sv_record_refuse(type, bytes);
    struct sv_team *team = sv_team_get(host, &step->team);
    if (team == NULL)
        return sv_error_status();
    if (type == SV_RECORD_BREAK) {
        sv_fault_raise(data, bytes, sizeof(*step));
        sv_team_break(team);
    }
    if (team->broken) {
        sv_fail_with(team->why_broken);
        sv_leader_announce(host, step->team.members, SV_RECORD_BREAK, step);
        return SV_OK;
    }
    struct sv_ballot *ballot = ballot_find(host, &step->round);
    if (ballot == NULL && type == SV_RECORD_QUIT && step->has_voted)
        return SV_OK; /* it crossed the round's last call */
    if (ballot == NULL && (ballot = ballot_open(host, step, index)) == NULL)
        return sv_fail_memory();
    if (ballot->aborted) {
        sv_fault_raise(ballot->fault, ballot->fault_bytes, 0);
        sv_fault_send(link, SV_RECORD_ABORT, step, sizeof(*step));
    } else if (type == SV_RECORD_QUIT) {
        sv_fault_raise(data, bytes, sizeof(*step));
        ballot_abort(host, ballot);
    } else {
        count_vote(host, ballot, index, step);
    }
    if (type == SV_RECORD_QUIT && (ballot->unquit &= ~(UINT64_C(1) << index)) == 0)
        ballot_close(host, ballot);
    return SV_OK;
}

void sv_leader_close(struct sv_host *host)
{
    struct sv_ballot *ballot = host->ballots, *next;
    HASH_CLEAR(hh, host->ballots);
    for (; ballot != NULL; ballot = next) {
        next = ballot->hh.next;
        free(ballot->fault);
        free(ballot);
    }
}
