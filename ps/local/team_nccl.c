/* A team's calls on GPU memory: forming its NCCL communicator, and aborting that when it fails or a
 * member goes.
 *
 * A kernel that waits for a dead member ends only with an abort. Until then any free in the process
 * waits for it, and holds up the runtime's next launch; and an abort itself frees. So each team has
 * a thread that forms it and later aborts it, with no help from the runtime or from other teams. */
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>

#include "ps/local/internal.h"
#include "src/base/thread.h"
#include "src/device/nccl.h"

/* The largest block, with the slack of its cut and its padding, widened to twice its size. */
#define WIDE_BYTES (2 * (SV_MAX_BLOCK_BYTES + SV_MAX_BLOCK_BYTES / 8))

#define CHECK_MS 100 /* how often NCCL is asked for errors, and the thread looks for departures */

struct nccl_team {
    struct sv_team base;
    const struct sv_member *member;
    const struct sv_nccl_ops *ops;
    struct sv_nccl *nccl; /* NULL while forming */
    void *stream;
    struct sv_allocation *wide; /* a whole block, widened or padded; calls use it in turn */
    uint64_t calls_in_flight;
    struct sv_local_share *failed_call; /* NCCL may still start it, so it ends after the abort */
    const struct sv_error *why_halted;
    uint64_t break_at_ns; /* while it is halted */
    uint64_t check_at_ns; /* when NCCL is next asked for errors */

    pthread_t thread;
    _Atomic uint64_t abort_at_ns; /* written with the runtime's lock, and read by the thread */
    sem_t changed;                /* wakes the thread after that */
    uint64_t unread_since_ns; /* the thread's own: when it first saw an unread departure, or 0 */
    atomic_bool has_aborted;
};

static struct nccl_team *team_of(struct sv_team *base)
{
    return SV_CONTAINER_OF(base, struct nccl_team, base);
}

static void communicator_enter(struct nccl_team *team, enum sv_communicator_state state)
{
    static const char *const names[] = { "closed", "forming", "formed", "failed" };
    sv_debug(&team->member->settings.log,
             "the communicator of team %" PRIx64 " of group %" PRIu64 " is %s",
             team->base.id.members, team->base.id.group, names[state]);
    team->base.communicator = state;
}

/* The leader makes the communicator's id, and the others get it through the scheduler. */
static int join(const struct nccl_team *team, struct sv_nccl *nccl)
{
    const struct sv_member *member = team->member;
    const struct sv_team *base = &team->base;
    uint8_t id[SV_NCCL_ID_BYTES];
    char key[96];
    snprintf(key, sizeof(key), "shardvan/nccl/%u/%" PRIu64 "/%" PRIx64, sv_peer_name(base->leader),
             base->id.group, base->id.members);
    SV_TRY(base->index == 0 ? team->ops->make_id(nccl, id)
                            : sv_control_get(member->control, key, id, sizeof(id), NULL));
    if (base->index == 0)
        SV_TRY(sv_control_put(member->control, key, id, sizeof(id)));
    return team->ops->join(nccl, id, base->index, base->size, member->settings.timeout_ms);
}

/* Whether a member or the scheduler has gone, and no pass has read that yet. */
static bool has_unread_departure(const struct nccl_team *team)
{
    const struct sv_local *local = team->base.local;
    bool found = sv_member_has_unread_departure(team->member, sv_peer(SV_ROLE_SCHEDULER, 0));
    for (int index = 0; index < local->size && !found; index++)
        found = sv_members_have(team->base.id.members, index) &&
                sv_member_has_unread_departure(team->member, sv_peer_name(local->peers[index]));
    return found;
}

/* Passes that leave a departure unread are held up, most likely by a kernel that waits in vain. */
static int must_abort(void *argument)
{
    struct nccl_team *team = argument;
    uint64_t now_ns = sv_now_ns();
    if (!has_unread_departure(team))
        team->unread_since_ns = 0;
    else if (team->unread_since_ns == 0)
        team->unread_since_ns = now_ns;
    else if (now_ns - team->unread_since_ns >= SV_TEAM_GRACE_MS * SV_NS_PER_MS)
        return true;
    return now_ns >= team->abort_at_ns;
}

static void nccl_abort(struct sv_team *base, uint64_t grace_ms)
{
    struct nccl_team *team = team_of(base);
    if (base->communicator == SV_COMMUNICATOR_NONE)
        return;
    team->abort_at_ns = sv_min(team->abort_at_ns, sv_deadline_ns(grace_ms));
    sem_post(&team->changed);
}

static void form(struct nccl_team *team)
{
    const struct sv_member *member = team->member;
    struct sv_nccl *nccl = NULL;
    sv_set_interrupt(must_abort, team);
    int status = sv_nccl_open(member->gpu, &nccl);
    if (status == SV_OK)
        status = join(team, nccl);
    sv_set_interrupt(NULL, NULL);
    SV_LOCK_GUARD(member->runtime);
    team->nccl = nccl;
    if (status == SV_OK)
        status = member->gpu->ops->stream_open(member->gpu, &team->stream);
    if (status == SV_OK)
        status = sv_allocation_new(member->transport, SV_HEAP_GPU, WIDE_BYTES, &team->wide);
    communicator_enter(team, status == SV_OK ? SV_COMMUNICATOR_FORMED : SV_COMMUNICATOR_FAILED);
    if (status != SV_OK)
        sv_team_break_for_all(
            &team->base, sv_error_prefix(sv_error_caught(),
                                         "%d GPU workers of host \"%s\" cannot start NCCL together "
                                         "(SHARDVAN_LOCAL_REDUCE=off does without it)",
                                         team->base.size, member->settings.host_id));
    const struct sv_local_stage *stage;
    SV_DICT_EACH(stage, &team->base.local->running)
        stage->spec.ops->wake(stage->spec.owner);
}

static void *run_team(void *argument)
{
    struct nccl_team *team = argument;
    form(team);
    while (!must_abort(team)) {
        uint64_t until_ns = sv_min(team->abort_at_ns, sv_deadline_ns(CHECK_MS));
        struct timespec until = sv_timespec(sv_clock_to_monotonic_ns(until_ns));
        sem_clockwait(&team->changed, CLOCK_MONOTONIC, &until);
    }
    /* The kernels end, and leave garbage in their outputs. */
    if (team->nccl != NULL)
        team->ops->abort(team->nccl);
    team->has_aborted = true;
    sv_runtime_poke(team->member->runtime);
    return NULL;
}

static int nccl_form(struct sv_team *base)
{
    struct nccl_team *team = team_of(base);
    team->member = base->local->member;
    team->ops = team->member->gpu->ops->nccl;
    team->abort_at_ns = SV_NEVER;
    sem_init(&team->changed, 0, 0);
    SV_TRY(sv_thread_start(&team->thread, "sv-nccl", run_team, team));
    communicator_enter(team, SV_COMMUNICATOR_FORMING);
    return SV_OK;
}

/* NCCL has failed. The team breaks with this error, unless news of a member's death comes first. */
static void halt(struct nccl_team *team, struct sv_error *error)
{
    nccl_abort(&team->base, 0);
    if (team->base.state >= SV_TEAM_HALTED)
        return;
    sv_error_prefix(error, SV_PEER_FORMAT, SV_PEER_ARGS(team->member->self));
    sv_error_keep(&team->why_halted, sv_error_blame(error, team->member->self));
    team->break_at_ns = sv_deadline_ns(SV_TEAM_GRACE_MS);
    sv_team_enter(&team->base, SV_TEAM_HALTED);
}

static int convert(const struct nccl_team *team, struct sv_operand from, struct sv_operand to,
                   uint64_t count)
{
    struct sv_reduction copy = sv_conversion(&from, &to, count);
    return team->member->gpu->ops->reduce(team->member->gpu, team->stream, &copy);
}

static int scatter(const struct nccl_team *team, struct sv_local_share *share)
{
    const struct sv_local_spec *spec = &share->stage->spec;
    struct sv_operand input = sv_side_element(&spec->in, share->block.first);
    struct sv_operand wide = { .data = team->wide->data, .dtype = share->sum.at.dtype };
    bool is_copied = sv_share_is_padded(share) || input.dtype != wide.dtype;
    if (is_copied)
        SV_TRY(convert(team, input, wide, share->block.count));
    SV_TRY(team->ops->reduce_scatter(team->nccl, is_copied ? wide.data : input.data,
                                     share->sum.at.data, share->elements, wide.dtype, spec->op,
                                     team->stream));
    if (share->sent.at.data == share->sum.at.data)
        return SV_OK;
    return convert(team, share->sum.at, share->sent.at, share->elements);
}

static int gather(const struct nccl_team *team, struct sv_local_share *share)
{
    struct sv_operand output = sv_side_element(&share->stage->spec.out, share->block.first);
    struct sv_operand wide = { .data = team->wide->data, .dtype = output.dtype };
    bool padded = sv_share_is_padded(share);
    SV_TRY(sv_region_flush(team->member->transport, share->result.side.region));
    SV_TRY(team->ops->all_gather(team->nccl, share->result.at.data,
                                 padded ? wide.data : output.data,
                                 share->elements * sv_dtype_size(output.dtype), team->stream));
    return padded ? convert(team, wide, output, share->block.count) : SV_OK;
}

/* A call that NCCL has aborted reaches its fence too, so only NCCL can tell that it was made. */
static void on_called(struct sv_fence *fence, const struct sv_error *error)
{
    struct sv_local_share *share = SV_CONTAINER_OF(fence, struct sv_local_share, fence);
    struct nccl_team *team = team_of(share->stage->team);
    sv_assert(team->calls_in_flight > 0);
    team->calls_in_flight--;
    bool is_made = error == NULL && team->ops->check(team->nccl) == SV_OK;
    if (!is_made)
        halt(team, error != NULL ? sv_error_clone(error) : sv_error_caught());
    sv_share_end_call(share, is_made);
}

static void nccl_call(struct sv_team *base, struct sv_local_share *share)
{
    struct nccl_team *team = team_of(base);
    sv_assert(base->communicator == SV_COMMUNICATOR_FORMED && team->failed_call == NULL);
    int status = share->state == SV_SHARE_SCATTERING ? scatter(team, share) : gather(team, share);
    if (status == SV_OK)
        status = sv_fence_start(team->member->runtime, &share->fence, team->stream, on_called);
    if (status != SV_OK) {
        halt(team, sv_error_caught());
        team->failed_call = share;
        return;
    }
    team->calls_in_flight++;
    base->local->nccl_calls++;
}

static void nccl_close(struct sv_team *base)
{
    struct nccl_team *team = team_of(base);
    const struct sv_member *member = team->member;
    if (base->communicator == SV_COMMUNICATOR_NONE)
        return;
    sv_assert(team->calls_in_flight == 0 && base->communicator != SV_COMMUNICATOR_FORMING);
    communicator_enter(team, SV_COMMUNICATOR_NONE);
    pthread_join(team->thread, NULL);
    sem_destroy(&team->changed);
    team->ops->close(team->nccl);
    if (team->stream != NULL)
        member->gpu->ops->stream_close(member->gpu, team->stream);
    sv_allocation_free(member->transport, team->wide);
    sv_transport_trim(member->transport);
    sv_error_free(team->why_halted);
}

/* Once the thread has aborted the communicator: end the failed call, and then free the rest. */
static bool poll_aborted(struct nccl_team *team)
{
    const struct sv_member *member = team->member;
    struct sv_local_share *failed_call = team->failed_call;
    if (failed_call != NULL) {
        member->gpu->ops->stream_sync(member->gpu, team->stream);
        team->failed_call = NULL;
        sv_share_end_call(failed_call, false);
        return true;
    }
    if (team->base.state != SV_TEAM_BROKEN || team->calls_in_flight > 0 ||
        sv_runtime_parked(member->runtime) != SV_PARKED_NO)
        return false;
    nccl_close(&team->base);
    return true;
}

static bool nccl_poll(struct sv_team *base)
{
    struct nccl_team *team = team_of(base);
    if (base->communicator == SV_COMMUNICATOR_NONE)
        return false;
    if (team->has_aborted && poll_aborted(team))
        return true;
    if (base->state == SV_TEAM_HALTED) {
        sv_runtime_wake_at(team->member->runtime, team->break_at_ns);
        if (sv_now_ns() < team->break_at_ns)
            return false;
        sv_team_break_for_all(base, team->why_halted);
        return true;
    }
    if (team->calls_in_flight == 0 || sv_now_ns() < team->check_at_ns)
        return false;
    team->check_at_ns = sv_deadline_ns(CHECK_MS);
    if (team->ops->check(team->nccl) == SV_OK)
        return false;
    halt(team, sv_error_caught());
    return true;
}

const struct sv_team_ops sv_nccl_team_ops = {
    .bytes = sizeof(struct nccl_team),
    .form = nccl_form,
    .call = nccl_call,
    .poll = nccl_poll,
    .abort = nccl_abort,
    .close = nccl_close,
};
