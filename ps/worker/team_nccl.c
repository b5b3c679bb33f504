/* A team's calls on GPU memory: forming its NCCL communicator, and giving that up when it fails or
 * a member goes. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "ps/worker/local.h"
#include "src/base/thread.h"
#include "src/device/nccl.h"

/* The largest block, with the slack of its cut and its padding, widened to twice its size. */
#define WIDE_BYTES (2 * (SV_MAX_BLOCK_BYTES + SV_MAX_BLOCK_BYTES / 8))

/* How long calls in flight get once the team is broken: a member may leave as soon as its own
 * part of the last call is done. Also how long an NCCL error waits for news of a member's death,
 * its usual cause, which NCCL may notice first but cannot name. */
#define GRACE_MS 1000
#define CHECK_MS 100

struct nccl_team {
    struct sv_team base;
    struct sv_nccl *nccl; /* NULL while forming, and once aborted */
    void *stream;
    struct sv_block *wide; /* a whole block, widened or padded; the stream's calls take turns */
    uint64_t calls_in_flight;
    struct sv_error *nccl_error;
    uint64_t give_up_at_ns, check_at_ns; /* the first is 0 until it has halted */
};

static struct nccl_team *team_of(struct sv_team *base)
{
    return SV_CONTAINER_OF(base, struct nccl_team, base);
}

static struct sv_member *member_of(const struct nccl_team *team)
{
    return &team->base.host->node->member;
}

static int join(const struct nccl_team *team, struct sv_nccl *nccl)
{
    const struct sv_member *member = member_of(team);
    const struct sv_team *base = &team->base;
    uint8_t id[SV_NCCL_ID_BYTES];
    char key[96];
    size_t bytes;
    snprintf(key, sizeof(key), "shardvan/nccl/%u/%" PRIu64 "/%" PRIx64,
             sv_host_peer(base->host, __builtin_ctzll(base->id.members)), base->id.owner,
             base->id.members);
    int status = base->index == 0 ? sv_nccl_make_id(nccl, id)
                                  : sv_control_get(member->control, key, id, sizeof(id), &bytes);
    if (status == SV_OK && base->index == 0)
        status = sv_control_put(member->control, key, id, sizeof(id));
    if (status == SV_OK)
        status = sv_nccl_join(nccl, id, base->index, base->size, member->settings.timeout_ms);
    return status;
}

static int equip(struct nccl_team *team)
{
    struct sv_member *member = member_of(team);
    int status = member->gpu->ops->stream_open(member->gpu, &team->stream);
    if (status == SV_OK)
        status = sv_block_alloc(member->transport, SV_HEAP_GPU, WIDE_BYTES, &team->wide);
    team->base.formed = status == SV_OK;
    return status;
}

static void *run_forming(void *argument)
{
    struct nccl_team *team = argument;
    struct sv_member *member = member_of(team);
    struct sv_nccl *nccl = NULL;
    int status = sv_nccl_open(member->gpu, &nccl);
    if (status == SV_OK)
        status = join(team, nccl);
    sv_transport_lock(member->transport);
    team->base.forming = false;
    team->nccl = nccl;
    if (status != SV_OK || equip(team) != SV_OK) {
        sv_error_prefix("%d GPU workers of host \"%s\" cannot start NCCL together "
                        "(SHARDVAN_LOCAL_REDUCE=off does without it)",
                        team->base.size, member->settings.host_id);
        sv_team_break_for_all(&team->base);
    }
    for (struct sv_local_round *round = team->base.host->rounds; round != NULL;
         round = round->hh.next)
        sv_flight_wake(round->flight);
    sv_transport_unlock(member->transport);
    return NULL;
}

static int nccl_form(struct sv_team *base)
{
    int status = sv_thread_start(&base->thread, "sv-nccl-start", run_forming, team_of(base));
    base->forming = base->has_thread = status == SV_OK;
    return status;
}

/* Aborting ends the kernels that wait for a dead rank, and leaves garbage in their outputs. */
static void abort_calls(struct nccl_team *team)
{
    struct sv_gpu *gpu = member_of(team)->gpu;
    sv_nccl_close(team->nccl);
    team->nccl = NULL;
    team->base.halted = true;
    gpu->ops->stream_sync(gpu, team->stream);
}

/* NCCL has failed; the team will break soon. */
static void falter(struct nccl_team *team)
{
    if (team->nccl == NULL)
        return;
    sv_peer_id self = sv_member_self(member_of(team));
    sv_error_prefix(SV_PEER_FORMAT, SV_PEER_ARGS(self));
    sv_error_blame(self);
    sv_error_keep(&team->nccl_error);
    abort_calls(team);
}

static int convert(const struct nccl_team *team, struct sv_operand from, struct sv_operand to,
                   uint64_t count)
{
    struct sv_reduction copy = sv_conversion(&from, &to, count);
    return sv_reduce_gpu(member_of(team)->gpu, team->stream, &copy);
}

static int scatter(const struct nccl_team *team, struct sv_share *share)
{
    const struct sv_local_round *round = share->round;
    struct sv_operand input = sv_share_input(share, share->block.first);
    int status = SV_OK;
    if (sv_share_padded(share) || input.dtype != round->dtype) {
        struct sv_operand wide = { .data = team->wide->data, .dtype = round->dtype };
        status = convert(team, input, wide, share->block.count);
        input = wide;
    }
    if (status == SV_OK)
        status = sv_nccl_reduce_scatter(team->nccl, input.data, share->sum.data, share->elements,
                                        round->dtype, round->flight->gives->op, team->stream);
    if (status == SV_OK && share->sent.data != share->sum.data)
        status = convert(team, sv_share_operand(&share->sum), sv_share_operand(&share->sent),
                         share->elements);
    return status;
}

static int gather(const struct nccl_team *team, struct sv_share *share)
{
    struct sv_operand output = sv_share_output(share, share->block.first);
    struct sv_operand wide = { .data = team->wide->data, .dtype = output.dtype };
    bool padded = sv_share_padded(share);
    int status = sv_region_flush(member_of(team)->transport, share->result.side.region);
    if (status == SV_OK)
        status =
            sv_nccl_all_gather(team->nccl, share->result.data, padded ? wide.data : output.data,
                               share->elements * sv_dtype_size(output.dtype), team->stream);
    return status == SV_OK && padded ? convert(team, wide, output, share->block.count) : status;
}

/* A call that NCCL gave up on ends like any other. */
static void on_called(struct sv_fence *fence, int status)
{
    struct sv_share *share = SV_CONTAINER_OF(fence, struct sv_share, fence);
    struct nccl_team *team = team_of(share->round->team);
    team->calls_in_flight--;
    bool made = status == SV_OK && team->nccl != NULL && sv_nccl_check(team->nccl) == SV_OK;
    if (!made)
        falter(team);
    sv_local_round_end_call(share, made);
}

static bool nccl_call(struct sv_share *share, enum sv_phase phase)
{
    struct nccl_team *team = team_of(share->round->team);
    share->fence.done = on_called;
    int status = phase == SV_PHASE_SCATTER ? scatter(team, share) : gather(team, share);
    if (status == SV_OK)
        status = sv_fence_start(member_of(team)->transport, &share->fence, team->stream);
    if (status != SV_OK) {
        falter(team);
        return false;
    }
    team->calls_in_flight++;
    team->base.host->node->stats.nccl_calls++;
    return true;
}

static bool nccl_poll(struct sv_team *base)
{
    struct nccl_team *team = team_of(base);
    bool faltered = base->formed && team->nccl == NULL && !base->broken;
    bool calling = team->nccl != NULL && team->calls_in_flight > 0;
    if (!faltered && !calling)
        return false;
    uint64_t now_ns = sv_now_ns();
    if (base->halted && team->give_up_at_ns == 0)
        team->give_up_at_ns = sv_deadline_ns(GRACE_MS);
    if (base->halted && now_ns >= team->give_up_at_ns) {
        if (faltered) {
            sv_error_raise(team->nccl_error);
            sv_team_break_for_all(base);
        } else {
            abort_calls(team);
        }
        return true;
    }
    if (base->halted)
        sv_transport_wake_at(member_of(team)->transport, team->give_up_at_ns);
    if (faltered || now_ns < team->check_at_ns)
        return false;
    team->check_at_ns = sv_deadline_ns(CHECK_MS);
    if (sv_nccl_check(team->nccl) == SV_OK)
        return false;
    falter(team);
    return true;
}

static void nccl_close(struct sv_team *base)
{
    struct nccl_team *team = team_of(base);
    struct sv_gpu *gpu = member_of(team)->gpu;
    if (team->nccl != NULL)
        sv_nccl_close(team->nccl);
    if (team->stream != NULL)
        gpu->ops->stream_close(gpu, team->stream);
    free(team->nccl_error);
}

const struct sv_team_ops sv_nccl_team_ops = {
    .bytes = sizeof(struct nccl_team),
    .form = nccl_form,
    .call = nccl_call,
    .poll = nccl_poll,
    .close = nccl_close,
};
