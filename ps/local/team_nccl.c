/* A team's calls on GPU memory: forming its NCCL communicator, and giving that up when it fails or
 * a member goes.
 *
 * A kernel that waits for a dead member ends only with an abort. Until then any free in the process
 * waits for it, and holds up the engine's next launch; and an abort itself frees. So each team has
 * a thread that forms it and later aborts it, with no help from the engine or from other teams. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "ps/local/local.h"
#include "src/base/thread.h"
#include "src/device/nccl.h"

/* The largest block, with the slack of its cut and its padding, widened to twice its size. */
#define WIDE_BYTES (2 * (SV_MAX_BLOCK_BYTES + SV_MAX_BLOCK_BYTES / 8))

#define CHECK_MS 100 /* how often NCCL is asked for errors, and the thread looks at the news */

struct nccl_team {
    struct sv_team base;
    struct sv_nccl *nccl; /* NULL while forming */
    void *stream;
    struct sv_allocation
        *wide; /* a whole block, widened or padded; the stream's calls take turns */
    uint64_t calls_in_flight;
    struct sv_share *failed_call; /* NCCL may still start it, so it ends only after the abort */
    const struct sv_error *nccl_error;
    uint64_t break_at_ns, check_at_ns; /* the first is 0 until NCCL has failed */

    pthread_t thread;
    pthread_mutex_t mutex; /* for abort_at_ns; the thread waits on `changed` */
    pthread_cond_t changed;
    uint64_t abort_at_ns;
    uint64_t unread_since_ns; /* the thread's own: when it first saw an unread loss, or 0 */
    atomic_bool has_aborted;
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
        status = sv_allocation_new(member->transport, SV_HEAP_GPU, WIDE_BYTES, &team->wide);
    team->base.formed = status == SV_OK;
    return status;
}

/* Whether the engine has yet to read that a member has gone, or the scheduler, which would tell. */
static bool has_unread_loss(const struct nccl_team *team)
{
    struct sv_member *member = member_of(team);
    bool found = false;
    pthread_mutex_lock(&member->news_lock);
    const struct sv_member_event *news = (const void *)sv_buffer_data(&member->news);
    for (size_t i = 0; i < sv_buffer_bytes(&member->news) / sizeof(*news); i++) {
        int index = sv_host_index(team->base.host, news[i].peer);
        found |= news[i].kind == SV_EVENT_GONE &&
                 (sv_peer_role(news[i].peer) == SV_ROLE_SCHEDULER ||
                  (index >= 0 && sv_members_have(team->base.id.members, index)));
    }
    pthread_mutex_unlock(&member->news_lock);
    return found;
}

/* An engine that leaves such news unread is held up, most likely by a kernel that waits in vain. */
static int must_abort(void *argument)
{
    struct nccl_team *team = argument;
    uint64_t now_ns = sv_now_ns();
    if (!has_unread_loss(team))
        team->unread_since_ns = 0;
    else if (team->unread_since_ns == 0)
        team->unread_since_ns = now_ns;
    else if (now_ns - team->unread_since_ns >= SV_TEAM_GRACE_MS * SV_NS_PER_MS)
        return true;
    pthread_mutex_lock(&team->mutex);
    bool is_due = now_ns >= team->abort_at_ns;
    pthread_mutex_unlock(&team->mutex);
    return is_due;
}

static void nccl_give_up(struct sv_team *base, uint64_t grace_ms)
{
    struct nccl_team *team = team_of(base);
    if (!base->has_resources)
        return;
    pthread_mutex_lock(&team->mutex);
    team->abort_at_ns = sv_min(team->abort_at_ns, sv_deadline_ns(grace_ms));
    pthread_cond_signal(&team->changed);
    pthread_mutex_unlock(&team->mutex);
}

static void form(struct nccl_team *team)
{
    struct sv_member *member = member_of(team);
    struct sv_nccl *nccl = NULL;
    sv_set_interrupt(must_abort, team);
    int status = sv_nccl_open(member->gpu, &nccl);
    if (status == SV_OK)
        status = join(team, nccl);
    sv_set_interrupt(NULL, NULL);
    sv_runtime_lock(member->runtime);
    team->base.forming = false;
    team->nccl = nccl;
    if (status != SV_OK || equip(team) != SV_OK) {
        sv_error_prefix(sv_error_last(),
                        "%d GPU workers of host \"%s\" cannot start NCCL together "
                        "(SHARDVAN_LOCAL_REDUCE=off does without it)",
                        team->base.size, member->settings.host_id);
        sv_team_break_for_all(&team->base);
    }
    for (struct sv_local_round *round = team->base.host->rounds; round != NULL;
         round = round->hh.next)
        sv_flight_wake(round->flight);
    sv_runtime_unlock(member->runtime);
}

static void *run_team(void *argument)
{
    struct nccl_team *team = argument;
    form(team);
    while (!must_abort(team)) {
        pthread_mutex_lock(&team->mutex);
        sv_cond_wait_until(&team->changed, &team->mutex,
                           sv_min(team->abort_at_ns, sv_deadline_ns(CHECK_MS)));
        pthread_mutex_unlock(&team->mutex);
    }
    /* The kernels end, and leave garbage in their outputs. */
    if (team->nccl != NULL)
        sv_nccl_abort(team->nccl);
    team->has_aborted = true;
    sv_runtime_poke(member_of(team)->runtime);
    return NULL;
}

static int nccl_form(struct sv_team *base)
{
    struct nccl_team *team = team_of(base);
    team->abort_at_ns = SV_NEVER;
    pthread_mutex_init(&team->mutex, NULL);
    sv_cond_init(&team->changed);
    int status = sv_thread_start(&team->thread, "sv-nccl", run_team, team);
    base->forming = base->has_resources = status == SV_OK;
    return status;
}

/* NCCL has failed with the last error; the team will break soon. */
static void falter(struct nccl_team *team)
{
    nccl_give_up(&team->base, 0);
    if (team->base.halted)
        return;
    sv_peer_id self = sv_member_self(member_of(team));
    sv_error_prefix(sv_error_last(), SV_PEER_FORMAT, SV_PEER_ARGS(self));
    sv_error_blame(sv_error_last(), self);
    sv_error_keep(&team->nccl_error, sv_error_last());
    team->base.halted = true;
    team->break_at_ns = sv_deadline_ns(SV_TEAM_GRACE_MS);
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
static void on_called(struct sv_fence *fence, const struct sv_error *error)
{
    int status = sv_fail_with(error);
    struct sv_share *share = SV_CONTAINER_OF(fence, struct sv_share, fence);
    struct nccl_team *team = team_of(share->round->team);
    team->calls_in_flight--;
    bool made = status == SV_OK && sv_nccl_check(team->nccl) == SV_OK;
    if (!made)
        falter(team);
    sv_local_round_end_call(share, made);
}

static bool nccl_call(struct sv_share *share, enum sv_phase phase)
{
    struct nccl_team *team = team_of(share->round->team);
    int status = phase == SV_PHASE_SCATTER ? scatter(team, share) : gather(team, share);
    if (status == SV_OK)
        status = sv_fence_start(member_of(team)->runtime, &share->fence, team->stream, on_called);
    if (status != SV_OK) {
        falter(team);
        team->failed_call = share;
        return true;
    }
    team->calls_in_flight++;
    team->base.host->node->stats.nccl_calls++;
    return true;
}

static void nccl_close(struct sv_team *base)
{
    struct nccl_team *team = team_of(base);
    struct sv_member *member = member_of(team);
    if (!base->has_resources)
        return;
    base->has_resources = false;
    pthread_join(team->thread, NULL);
    pthread_cond_destroy(&team->changed);
    pthread_mutex_destroy(&team->mutex);
    sv_nccl_close(team->nccl);
    if (team->stream != NULL)
        member->gpu->ops->stream_close(member->gpu, team->stream);
    sv_allocation_free(member->transport, team->wide);
    sv_transport_trim(member->transport);
    sv_error_free(team->nccl_error);
}

/* What is left to do once the thread has aborted the communicator. */
static bool wind_up(struct nccl_team *team)
{
    struct sv_member *member = member_of(team);
    struct sv_share *failed_call = team->failed_call;
    if (failed_call != NULL) {
        member->gpu->ops->stream_sync(member->gpu, team->stream);
        team->failed_call = NULL;
        sv_local_round_end_call(failed_call, false);
        return true;
    }
    if (!team->base.broken || team->calls_in_flight > 0 ||
        sv_runtime_parked(member->runtime) != SV_PARKED_NO)
        return false;
    nccl_close(&team->base);
    return true;
}

static bool nccl_poll(struct sv_team *base)
{
    struct nccl_team *team = team_of(base);
    if (!base->has_resources)
        return false;
    if (team->has_aborted && wind_up(team))
        return true;
    if (team->break_at_ns != 0 && !base->broken) {
        sv_runtime_wake_at(member_of(team)->runtime, team->break_at_ns);
        if (sv_now_ns() < team->break_at_ns)
            return false;
        sv_fail_with(team->nccl_error);
        sv_team_break_for_all(base);
        return true;
    }
    if (team->calls_in_flight == 0 || sv_now_ns() < team->check_at_ns)
        return false;
    team->check_at_ns = sv_deadline_ns(CHECK_MS);
    if (sv_nccl_check(team->nccl) == SV_OK)
        return false;
    falter(team);
    return true;
}

const struct sv_team_ops sv_nccl_team_ops = {
    .bytes = sizeof(struct nccl_team),
    .form = nccl_form,
    .call = nccl_call,
    .poll = nccl_poll,
    .give_up = nccl_give_up,
    .close = nccl_close,
};
