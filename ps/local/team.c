/* A host's teams: each one's communicator, and the calls that stages make on it. */
#include "ps/local/internal.h"

/* The largest block, with the slack of its cut and its shares, from an input twice as wide as the
 * tensor. */
#define ROOM_BYTES (2 * (SV_SEGMENT_BYTES + SV_SEGMENT_BYTES / 8))

struct sv_team *sv_team_find(const struct sv_local *local, const struct sv_team_id *id)
{
    struct sv_team *team = local->teams;
    while (team != NULL && memcmp(&team->id, id, sizeof(*id)) != 0)
        team = team->next;
    return team;
}

static void end_failed_calls(struct sv_team *team)
{
    struct sv_gpu *gpu = team->local->member->gpu;
    if (team->failed_calls == NULL || !sv_comm_has_ended(team->comm))
        return;
    gpu->ops->stream_sync(gpu, team->stream);
    for (struct sv_local_share *share; (share = team->failed_calls) != NULL;) {
        team->failed_calls = share->next_failed;
        sv_share_end_call(share, false);
    }
}

static void on_comm_changed(void *owner)
{
    struct sv_team *team = owner;
    end_failed_calls(team);
    struct sv_local_stage *stage;
    SV_DICT_EACH(stage, &team->local->running) {
        if (stage->team == team && sv_comm_error(team->comm) != NULL)
            sv_stage_abort(stage, sv_comm_error(team->comm));
        else if (stage->team == team)
            stage->spec.ops->wake(stage->spec.owner);
    }
}

static void team_free(struct sv_team *team)
{
    const struct sv_member *member = team->local->member;
    sv_assert(team->open_stages == 0);
    LL_DELETE(team->local->teams, team);
    sv_comm_close(team->comm);
    if (team->stream != NULL)
        member->gpu->ops->stream_close(member->gpu, team->stream);
    sv_allocation_free(member->transport, team->room);
    free(team);
}

static int team_open(struct sv_team *team)
{
    struct sv_local *local = team->local;
    const struct sv_member *member = local->member;
    int ranks[SV_MAX_HOST_WORKERS];
    for (int index = 0; index < local->size; index++) {
        if (index == local->index)
            team->index = team->size;
        if (sv_members_have(team->id.members, index))
            ranks[team->size++] = local->ranks[index];
    }
    team->leader = sv_local_peer(local, __builtin_ctzll(team->id.members));
    SV_TRY(member->gpu->ops->stream_open(member->gpu, &team->stream));
    SV_TRY(sv_allocation_new(member->transport, SV_HEAP_GPU, ROOM_BYTES, &team->room));
    struct sv_comm_spec spec = { .ranks = ranks,
                                 .count = team->size,
                                 .number = team->id.epoch,
                                 .changed = on_comm_changed,
                                 .owner = team };
    return sv_comm_open(local, &spec, &team->comm);
}

int sv_team_get(struct sv_local *local, uint64_t members, struct sv_team **team_p)
{
    struct sv_team_id id = { sv_epoch_current(local->member), members };
    *team_p = sv_team_find(local, &id);
    if (*team_p != NULL)
        return SV_OK;
    SV_TRY(sv_calloc(team_p, 1));
    **team_p = (struct sv_team){ .id = id, .local = local };
    LL_PREPEND(local->teams, *team_p);
    int status = team_open(*team_p);
    if (status != SV_OK)
        team_free(*team_p);
    return status;
}

/* For the error that has just been returned. */
static void fail_call(struct sv_team *team, struct sv_local_share *share)
{
    sv_comm_fail(team->comm);
    LL_APPEND2(team->failed_calls, share, next_failed);
}

/* A call that has been aborted reaches its fence too. */
static void on_called(struct sv_fence *fence, const struct sv_error *error)
{
    struct sv_local_share *share = SV_CONTAINER_OF(fence, struct sv_local_share, fence);
    struct sv_team *team = share->stage->team;
    if (sv_fail_with(error) == SV_OK) {
        sv_share_end_call(share, sv_comm_is_intact(team->comm));
        return;
    }
    fail_call(team, share);
    end_failed_calls(team);
}

static int enqueue(void *share)
{
    return sv_share_enqueue(share);
}

void sv_team_call(struct sv_team *team, struct sv_local_share *share)
{
    struct sv_gpu_work work = { .enqueue = enqueue, .argument = share };
    if (sv_gpu_work_start_on(team->local->member->runtime, team->stream, &work, &share->fence,
                             on_called) != SV_OK)
        fail_call(team, share);
}

/* A member cannot know whether the others' team still works, so all start afresh in each epoch. */
bool sv_teams_retire(struct sv_local *local)
{
    bool has_freed = false;
    struct sv_team *team, *next;
    LL_FOREACH_SAFE(local->teams, team, next) {
        if (team->id.epoch == sv_epoch_current(local->member))
            continue;
        /* At once, since an abort waits for the kernels of the teams that follow. */
        if (sv_comm_is_intact(team->comm) || sv_comm_is_forming(team->comm))
            sv_comm_abort(
                team->comm,
                sv_error_new(SV_EPEERLOST, "the workers have recovered since it was posted"));
        if (team->open_stages == 0 && sv_runtime_parked(local->member->runtime) == SV_PARKED_NO) {
            team_free(team);
            has_freed = true;
        }
    }
    return has_freed;
}

void sv_teams_close(struct sv_local *local)
{
    while (local->teams != NULL)
        team_free(local->teams);
}
