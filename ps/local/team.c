/* A host's teams: finding them, and breaking them when a call fails or a member goes. */
#include "ps/local/internal.h"

int sv_team_get(struct sv_local *local, const struct sv_team_id *id, struct sv_team **team_p)
{
    for (*team_p = local->teams; *team_p != NULL; *team_p = (*team_p)->next)
        if (memcmp(&(*team_p)->id, id, sizeof(*id)) == 0)
            return SV_OK;
    const struct sv_team_ops *ops = id->on_gpu ? &sv_nccl_team_ops : &sv_shm_team_ops;
    struct sv_team *team = *team_p = calloc(1, ops->bytes);
    if (team == NULL)
        return sv_fail(SV_ENOMEM, "out of memory for a team");
    *team = (struct sv_team){ .id = *id,
                              .ops = ops,
                              .local = local,
                              .size = __builtin_popcountll(id->members),
                              .index = sv_members_before(id->members, local->index),
                              .leader = local->peers[__builtin_ctzll(id->members)] };
    LL_PREPEND(local->teams, team);
    if (id->members & local->lost)
        sv_team_break(team, local->why_lost);
    return SV_OK;
}

void sv_team_enter(struct sv_team *team, enum sv_team_state state)
{
    static const char *const names[] = { "new", "running", "halted", "broken" };
    sv_assert(state > team->state && (state == SV_TEAM_BROKEN) == (team->why_broken != NULL));
    sv_debug(&team->local->member->settings.log, "%s team %" PRIx64 " of group %" PRIu64 " is %s",
             team->id.on_gpu ? "NCCL" : "shm", team->id.members, team->id.group, names[state]);
    team->state = state;
}

int sv_team_form(struct sv_team *team)
{
    if (team->state != SV_TEAM_NEW)
        return SV_OK;
    int status = sv_peer_reach(team->leader);
    if (status != SV_OK && status != SV_EAGAIN)
        return status;
    SV_TRY(team->ops->form(team));
    if (team->state == SV_TEAM_NEW)
        sv_team_enter(team, SV_TEAM_RUNNING);
    return SV_OK;
}

void sv_team_break(struct sv_team *team, const struct sv_error *why)
{
    if (team->state == SV_TEAM_BROKEN)
        return;
    sv_error_keep(&team->why_broken, why);
    sv_team_enter(team, SV_TEAM_BROKEN);
    if (team->ops->abort != NULL)
        team->ops->abort(team, SV_TEAM_GRACE_MS);
    struct sv_local_stage *stage;
    SV_DICT_EACH(stage, &team->local->running)
        if (stage->team == team)
            sv_stage_abort(stage, why);
}

/* Only the leader is sure to have a link to every member that has voted, so the news goes by it. */
void sv_team_break_for_all(struct sv_team *team, const struct sv_error *why)
{
    uint64_t others = team->id.members & (team->id.members - 1);
    struct sv_break_record record = { team->id };
    sv_local_send(team->local, team->index == 0 ? others : team->id.members ^ others,
                  SV_RECORD_BREAK, &record, sizeof(record),
                  team->why_broken != NULL ? team->why_broken : why);
    sv_team_break(team, why);
}

bool sv_teams_forming(struct sv_module *module)
{
    const struct sv_team *team, *teams = SV_CONTAINER_OF(module, struct sv_local, module)->teams;
    LL_SEARCH_SCALAR(teams, team, communicator, SV_COMMUNICATOR_FORMING);
    return team != NULL;
}

static void team_free(struct sv_team *team)
{
    LL_DELETE(team->local->teams, team);
    team->ops->close(team);
    sv_error_free(team->why_broken);
    free(team);
}

bool sv_teams_poll(struct sv_module *module)
{
    bool worked = false;
    struct sv_team *team, *next;
    LL_FOREACH_SAFE(SV_CONTAINER_OF(module, struct sv_local, module)->teams, team, next) {
        worked |= team->ops->poll(team);
        if (team->is_retired && team->communicator == SV_COMMUNICATOR_NONE)
            team_free(team);
    }
    return worked;
}

void sv_local_retire_group(struct sv_local *local, uint64_t group)
{
    for (struct sv_team *team = local != NULL ? local->teams : NULL; team != NULL;
         team = team->next) {
        if (team->id.group != group)
            continue;
        sv_peer_id self = local->member->self;
        sv_team_break(team,
                      sv_error_blaming(self, SV_ECLOSED, SV_PEER_FORMAT " has closed the group",
                                       SV_PEER_ARGS(self)));
        team->is_retired = true;
    }
}

void sv_teams_close(struct sv_local *local)
{
    /* Abort all at once, since each abort waits for the kernels of the others. */
    for (struct sv_team *team = local->teams; team != NULL; team = team->next)
        if (team->ops->abort != NULL)
            team->ops->abort(team, 0);
    while (local->teams != NULL)
        team_free(local->teams);
}
