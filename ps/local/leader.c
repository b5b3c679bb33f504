/* A team's leader: it counts votes, and so fixes the order of the team's calls. */
#include "ps/local/internal.h"

/* One round's votes. After an abort it stays until every member has quit, to answer those who have
 * yet to vote. */
struct ballot {
    struct sv_round_id round;    /* its key */
    struct sv_local_terms terms; /* of the first vote */
    int first_voter;
    uint64_t announced[SV_PHASE_COUNT]; /* how many calls */
    const struct sv_error *why_aborted; /* NULL while the round runs */
    uint64_t yet_to_quit;               /* members */
    uint64_t votes[][SV_PHASE_COUNT];   /* by index on the host */
};

static struct ballot *ballot_find(const struct sv_local *local, const struct sv_round_id *round)
{
    return sv_dict_find(&local->ballots, round, sizeof(*round));
}

/* Find the round's ballot, or open it with these terms. */
static int ballot_get(struct sv_local *local, const struct sv_local_terms *terms, int voter,
                      struct ballot **ballot_p)
{
    size_t bytes = sizeof(struct ballot) + (size_t)local->size * sizeof((*ballot_p)->votes[0]);
    struct ballot *ballot = *ballot_p =
        sv_dict_obtain(&local->ballots, &terms->round, sizeof(terms->round), bytes);
    if (ballot == NULL)
        return SV_ENOMEM;
    if (ballot->terms.team.members == 0)
        *ballot =
            (struct ballot){ terms->round, *terms, voter, .yet_to_quit = terms->team.members };
    return SV_OK;
}

void sv_ballot_free(void *item)
{
    sv_error_free(((struct ballot *)item)->why_aborted);
    free(item);
}

static void ballot_close(struct sv_local *local, struct ballot *ballot)
{
    sv_ballot_free(sv_dict_remove(&local->ballots, &ballot->round, sizeof(ballot->round)));
}

/* The first abort is told to the whole host, since members may disagree on who is in the team. A
 * later one is told only to the sender of the record at hand, who may have missed the first. */
static void ballot_abort(struct sv_local *local, struct ballot *ballot, int sender,
                         const struct sv_error *why)
{
    uint64_t told = ballot->why_aborted == NULL ? UINT64_MAX : UINT64_C(1) << sender;
    struct sv_abort_record record = { ballot->terms.round };
    sv_error_keep(&ballot->why_aborted, why);
    sv_debug(&local->member->settings.log, "local round %" PRIu64 " is aborted: %s",
             record.round.number, ballot->why_aborted->text);
    sv_local_send(local, told, SV_RECORD_ABORT, &record, sizeof(record), ballot->why_aborted);
}

static const char *memory_of(const struct sv_local_terms *terms)
{
    return terms->team.on_gpu ? "GPU" : "host";
}

static void append_terms(struct sv_error *error, const struct sv_peer *voter,
                         const struct sv_local_terms *terms)
{
    sv_peer_id name = sv_peer_name(voter);
    sv_error_append(error, SV_PEER_FORMAT " reduces %s memory with %s in %s", SV_PEER_ARGS(name),
                    memory_of(terms), sv_op_name(terms->op), sv_dtype_name(terms->scatter_dtype));
    if (terms->gathers)
        sv_error_append(error, " and takes those elements back as %s",
                        sv_dtype_name(terms->gather_dtype));
    sv_error_blame(error, name);
}

static void abort_for_mismatch(struct sv_local *local, struct ballot *ballot, int voter,
                               const struct sv_local_terms *terms)
{
    struct sv_error *error =
        sv_error_new(SV_EMISMATCH, "workers that reduce inside their host disagree: ");
    append_terms(error, local->peers[ballot->first_voter], &ballot->terms);
    append_terms(sv_error_append(error, ", but "), local->peers[voter], terms);
    if (terms->agreement != ballot->terms.agreement)
        sv_error_append(error, ", with another layout or size");
    ballot->yet_to_quit |= terms->team.members;
    ballot_abort(local, ballot, voter, error);
}

/* The members that have not voted for the phase's next call. */
static uint64_t missing_voters(const struct sv_local *local, const struct ballot *ballot,
                               uint32_t phase)
{
    uint64_t missing = 0;
    for (int i = 0; i < local->size; i++)
        missing |= (uint64_t)(ballot->votes[i][phase] == ballot->announced[phase]) << i;
    return missing & ballot->terms.team.members;
}

static void count_vote(struct sv_local *local, struct ballot *ballot, int voter,
                       const struct sv_vote_record *vote)
{
    sv_assert(ballot->votes[voter][vote->phase] >= ballot->announced[vote->phase]);
    ballot->votes[voter][vote->phase]++;
    if (missing_voters(local, ballot, vote->phase) != 0)
        return;
    ballot->announced[vote->phase]++;
    struct sv_go_record go = { vote->terms.team, vote->terms.round, vote->phase };
    sv_local_send(local, go.team.members, SV_RECORD_GO, &go, sizeof(go), NULL);
    if (vote->is_last)
        ballot_close(local, ballot);
}

/* A member that speaks to the leader of a broken team has not heard of the break, and is told. */
static bool repeat_break(struct sv_team *team)
{
    if (team->state == SV_TEAM_BROKEN)
        sv_team_break_for_all(team, team->why_broken);
    return team->state == SV_TEAM_BROKEN;
}

int sv_leader_take_vote(struct sv_team *team, int sender, const struct sv_record *record)
{
    const struct sv_vote_record *vote = record->data;
    if (vote->phase >= SV_PHASE_COUNT || team->index != 0)
        return sv_record_refuse(record->type, record->bytes);
    if (repeat_break(team))
        return SV_OK;
    struct ballot *ballot;
    SV_TRY(ballot_get(team->local, &vote->terms, sender, &ballot));
    if (ballot->why_aborted != NULL)
        ballot_abort(team->local, ballot, sender, ballot->why_aborted);
    else if (memcmp(&vote->terms, &ballot->terms, sizeof(vote->terms)) != 0)
        abort_for_mismatch(team->local, ballot, sender, &vote->terms);
    else
        count_vote(team->local, ballot, sender, vote);
    return SV_OK;
}

int sv_leader_take_quit(struct sv_team *team, int sender, const struct sv_record *record)
{
    const struct sv_quit_record *quit = record->data;
    struct ballot *ballot = ballot_find(team->local, &quit->round);
    /* If the sender has voted but there is no ballot, the quit crossed the round's last GO. */
    if (repeat_break(team) || (ballot == NULL && quit->has_voted))
        return SV_OK;
    struct sv_local_terms terms = { .team = quit->team, .round = quit->round };
    SV_TRY(ballot_get(team->local, &terms, sender, &ballot));
    ballot_abort(team->local, ballot, sender, sv_record_error(record, sizeof(*quit)));
    ballot->yet_to_quit &= ~(UINT64_C(1) << sender);
    if (ballot->yet_to_quit == 0)
        ballot_close(team->local, ballot);
    return SV_OK;
}

/* Name a round that another member has begun, and the asker has not. */
static void append_other_round(const struct sv_local *local, int asker, struct sv_error *answer)
{
    const struct ballot *other;
    SV_DICT_EACH(other, &local->ballots) {
        if (other->why_aborted != NULL || !sv_members_have(other->terms.team.members, asker) ||
            other->votes[asker][SV_PHASE_SCATTER] > 0)
            continue;
        const char *name = local->namer(local->namer_context, other->terms.round.sequence);
        sv_error_append(answer, "; worker %d has posted round %" PRIu64 " of \"%s\" instead",
                        sv_peer_rank(sv_peer_name(local->peers[other->first_voter])),
                        other->terms.round.number, name != NULL ? name : "something else");
        return;
    }
}

void sv_leader_explain(struct sv_module *module, struct sv_peer *asker,
                       const struct sv_round_id *round, struct sv_error *answer)
{
    const struct sv_local *local = SV_CONTAINER_OF(module, struct sv_local, module);
    int index = sv_local_index(local, sv_peer_name(asker));
    if (index < 0)
        return;
    const struct ballot *ballot = ballot_find(local, round);
    uint64_t missing = 0;
    for (uint32_t phase = 0; ballot != NULL && phase < SV_PHASE_COUNT; phase++)
        if (ballot->votes[index][phase] > ballot->announced[phase])
            missing |= missing_voters(local, ballot, phase);
    for (int i = 0; i < local->size; i++)
        if (sv_members_have(missing, i))
            sv_error_blame(answer, sv_peer_name(local->peers[i]));
    if (missing == 0)
        sv_error_append(answer, "; a call inside the host has not finished");
    else
        sv_error_append_blamed(sv_error_append(
            answer, "; to reduce inside the host, it must be posted from %s memory by",
            memory_of(&ballot->terms)));
    append_other_round(local, index, answer);
}
