/* One round through a team, block by block. */
#include <stdlib.h>

#include "ps/local/local.h"
#include "src/base/dtype.h"

enum {
    MIN_WINDOW = 4, /* blocks in flight: one in each phase, and two at the servers */
    MAX_WINDOW = 16,
};

static struct sv_range held_of_block(const struct sv_flight *flight, uint64_t block)
{
    return sv_holding_clip(flight->gives->own->holdings, &flight->form.shape,
                           sv_blocks_range(&flight->form.blocks, block));
}

int sv_local_round_open(struct sv_flight *flight)
{
    const struct sv_plan *gives = flight->gives, *takes = flight->takes;
    struct sv_host *host = flight->task->node->host;
    if (host == NULL || host->retired || gives == NULL || gives->op == SV_OP_COPY)
        return SV_OK;
    struct sv_team_id id = { .owner = flight->on_gpu && flight->tensor == NULL
                                          ? flight->sequence->id
                                          : 0,
                             .members = gives->alike & host->able[flight->on_gpu],
                             .on_gpu = flight->on_gpu };
    if (!sv_members_have(id.members, host->index) || __builtin_popcountll(id.members) < 2)
        return SV_OK;
    struct sv_team *team = sv_team_get(host, &id);
    struct sv_local_round *round = flight->local = team != NULL ? malloc(sizeof(*round)) : NULL;
    if (round == NULL)
        return sv_fail_memory();
    /* Asking for a 16-bit input's own type on the wire is how a caller declines the widening. */
    bool widens = flight->wire_dtype != (int)flight->in.dtype;
    *round = (struct sv_local_round){
        .flight = flight,
        .team = team,
        .dtype = widens ? sv_dtype_accumulator(flight->in.dtype) : flight->in.dtype,
        .order = gives->alike_order[flight->on_gpu],
        .gathers = takes != NULL && sv_holdings_alike(gives->own, takes->own) &&
                   (id.members & ~takes->alike) == 0,
    };
    for (uint64_t block = 0; block < flight->form.blocks.count; block++)
        round->calls_left += held_of_block(flight, block).count > 0 ? 1 + round->gathers : 0;
    return sv_team_form(team);
}

void sv_local_round_close(struct sv_local_round *round)
{
    if (round != NULL && round->listed)
        HASH_DEL(round->team->host->rounds, round);
    free(round);
}

static struct sv_step_record step_of(const struct sv_local_round *round)
{
    const struct sv_flight *flight = round->flight;
    return (struct sv_step_record){
        .round = { .context = flight->sequence->id, .number = flight->number },
        .team = round->team->id,
        .agreement = flight->gives->agreement ^ flight->form.blocks.elements,
        .op = (uint8_t)flight->gives->op,
        .scatter_dtype = (uint8_t)round->dtype,
        .gathers = round->gathers,
        .gather_dtype = round->gathers ? (uint8_t)flight->out.dtype : 0,
    };
}

static void vote(struct sv_share *share, enum sv_phase phase)
{
    const struct sv_local_round *round = share->round;
    const struct sv_range *held = &round->flight->gives->own->holdings->range;
    struct sv_step_record step = step_of(round);
    step.phase = (uint8_t)phase;
    step.is_last = share->block.first + share->block.count == held->first + held->count &&
                   (phase == SV_PHASE_GATHER || !round->gathers);
    sv_link_send(round->team->leader, SV_RECORD_VOTE, &step, sizeof(step));
    share->stage = phase == SV_PHASE_SCATTER ? SV_SHARE_VOTED_SCATTER : SV_SHARE_VOTED_GATHER;
}

void sv_local_round_quit(struct sv_local_round *round)
{
    struct sv_step_record step = step_of(round);
    step.has_voted = round->has_voted;
    if (round->calls_left > 0 && round->team->leader != NULL)
        sv_fault_send(round->team->leader, SV_RECORD_QUIT, &step, sizeof(step));
}

void sv_local_round_abort(struct sv_local_round *round)
{
    round->aborted = true;
    if (round->calls_left > 0)
        sv_flight_fail(round->flight);
    sv_flight_wake(round->flight);
}

static int begin_block(struct sv_local_round *round)
{
    struct sv_share *share = calloc(1, sizeof(*share));
    if (share == NULL)
        return sv_fail_memory();
    share->round = round;
    share->block = held_of_block(round->flight, round->blocks_begun);
    share->stage = SV_SHARE_SCATTERED;
    if (share->block.count > 0) {
        if (sv_share_place(share) != SV_OK) {
            free(share);
            return sv_error_status();
        }
        round->window_used++;
        round->has_voted = true;
        vote(share, SV_PHASE_SCATTER);
    }
    DL_APPEND(round->shares, share);
    round->blocks_begun++;
    return SV_OK;
}

static void begin_blocks(struct sv_local_round *round)
{
    struct sv_flight *flight = round->flight;
    const struct sv_blocks *blocks = &flight->form.blocks;
    struct sv_team *team = round->team;
    if (!round->listed) {
        round->id = step_of(round).round;
        HASH_ADD(hh, team->host->rounds, id, sizeof(round->id), round);
        round->listed = round->hh.tbl != NULL;
    }
    int status = round->listed ? SV_OK : sv_fail_memory();
    if (team->broken && round->calls_left > 0)
        status = sv_fail_with(team->why_broken);
    uint64_t window = sv_min(sv_max(2 * (uint64_t)blocks->spread, MIN_WINDOW), MAX_WINDOW);
    while (status == SV_OK && !team->forming && round->blocks_begun < blocks->count &&
           round->window_used < window)
        status = begin_block(round);
    if (status != SV_OK)
        sv_flight_fail(flight);
}

static void post(struct sv_share *share)
{
    struct sv_flight *flight = share->round->flight;
    struct sv_side out =
        share->round->gathers ? share->result.side : sv_plan_side(flight->takes, &flight->out);
    if (sv_request_post(flight, &share->sent.side, &out, share) == SV_OK)
        share->stage = SV_SHARE_POSTED;
    else
        sv_flight_fail(flight);
}

static bool is_finished(const struct sv_share *share)
{
    const struct sv_local_round *round = share->round;
    if (share->stage == SV_SHARE_VOTED_SCATTER || share->stage == SV_SHARE_VOTED_GATHER)
        return round->aborted;
    if (share->stage == SV_SHARE_ANSWERED)
        return round->flight->failed || !round->gathers || share->block.count == 0;
    return share->stage == SV_SHARE_DONE ||
           (share->stage == SV_SHARE_SCATTERED && round->flight->failed);
}

/* Posts and votes for gathers each go in the order of the blocks. */
static void advance_shares(struct sv_local_round *round)
{
    bool may_post = true, may_gather = true;
    struct sv_share *share, *next;
    DL_FOREACH_SAFE(round->shares, share, next) {
        if (is_finished(share)) {
            DL_DELETE(round->shares, share);
            round->window_used -= share->block.count > 0;
            sv_allocation_free(round->flight->task->node->member.transport, share->scratch);
            free(share);
            continue;
        }
        if (share->stage == SV_SHARE_SCATTERED && may_post)
            post(share);
        else if (share->stage == SV_SHARE_ANSWERED && may_gather)
            vote(share, SV_PHASE_GATHER);
        may_post &= share->stage >= SV_SHARE_POSTED;
        may_gather &= share->stage >= SV_SHARE_VOTED_GATHER || share->block.count == 0;
    }
}

bool sv_local_round_advance(struct sv_local_round *round)
{
    const struct sv_flight *flight = round->flight;
    advance_shares(round);
    if (!flight->failed)
        begin_blocks(round);
    advance_shares(round);
    return round->shares != NULL ||
           (!flight->failed && round->blocks_begun < flight->form.blocks.count);
}

int sv_local_round_call(struct sv_local_round *round, enum sv_phase phase)
{
    bool scatters = phase == SV_PHASE_SCATTER;
    enum sv_share_stage voted = scatters ? SV_SHARE_VOTED_SCATTER : SV_SHARE_VOTED_GATHER;
    struct sv_share *share;
    DL_SEARCH_SCALAR(round->shares, share, stage, voted);
    if (share == NULL)
        return sv_fail(SV_EPROTO, "the team's leader announced a call that was not voted for");
    if (round->team->ops->call(share, phase)) {
        share->stage = scatters ? SV_SHARE_SCATTERING : SV_SHARE_GATHERING;
        round->calls_left--;
    }
    return SV_OK;
}

void sv_local_round_end_call(struct sv_share *share, bool made)
{
    struct sv_local_round *round = share->round;
    sv_flight_wake(round->flight);
    if (made) {
        share->stage = share->stage == SV_SHARE_SCATTERING ? SV_SHARE_SCATTERED : SV_SHARE_DONE;
        return;
    }
    /* It is still owed, and so its round fails when the team breaks, with the reason for that. */
    share->stage = SV_SHARE_VOTED_SCATTER;
    round->calls_left++;
    if (round->team->broken) {
        sv_fail_with(round->team->why_broken);
        sv_local_round_abort(round);
    }
}
