/* A host's teams: finding them, and breaking them when a call fails or a member goes. */
#include <stdlib.h>

#include "ps/local/local.h"

struct sv_team *sv_team_get(struct sv_host *host, const struct sv_team_id *id)
{
    struct sv_team *team;
    LL_FOREACH(host->teams, team)
        if (team->id.owner == id->owner && team->id.members == id->members &&
            team->id.on_gpu == id->on_gpu)
            return team;
    const struct sv_team_ops *ops = id->on_gpu ? &sv_nccl_team_ops : &sv_shm_team_ops;
    team = calloc(1, ops->bytes);
    if (team == NULL) {
        sv_error_init(sv_error_last(), SV_ENOMEM, "out of memory for a team");
        return NULL;
    }
    uint64_t before = (UINT64_C(1) << host->index) - 1;
    *team = (struct sv_team){ .id = *id,
                              .ops = ops,
                              .host = host,
                              .size = __builtin_popcountll(id->members),
                              .index = __builtin_popcountll(id->members & before) };
    LL_PREPEND(host->teams, team);
    if (id->members & host->lost) {
        sv_fail_with(host->why_lost);
        sv_team_break(team);
    }
    return team;
}

void sv_team_break(struct sv_team *team)
{
    if (team->broken)
        return;
    team->broken = team->halted = true;
    sv_error_keep(&team->why_broken, sv_error_last());
    if (team->ops->give_up != NULL)
        team->ops->give_up(team, SV_TEAM_GRACE_MS);
    for (struct sv_local_round *round = team->host->rounds; round != NULL; round = round->hh.next)
        if (round->team == team)
            sv_local_round_abort(round);
}

void sv_team_break_for_all(struct sv_team *team)
{
    sv_fault_send(team->leader, SV_RECORD_BREAK, &(struct sv_step_record){ .team = team->id },
                  sizeof(struct sv_step_record));
    sv_team_break(team);
}

int sv_team_form(struct sv_team *team)
{
    if (team->begun || team->broken)
        return SV_OK;
    int leader = __builtin_ctzll(team->id.members);
    int status = sv_host_connect(team->host, leader);
    team->leader = team->host->leaders[leader];
    if (status == SV_OK)
        status = team->ops->form(team);
    team->begun = status == SV_OK;
    return status;
}

bool sv_teams_forming(const struct sv_node *node)
{
    const struct sv_team *team = NULL;
    if (node->host != NULL)
        LL_SEARCH_SCALAR(node->host->teams, team, forming, true);
    return team != NULL;
}

static bool none_forming(void *node)
{
    return !sv_teams_forming(node);
}

void sv_teams_await(struct sv_node *node)
{
    /* Each step of forming has a deadline of its own. */
    sv_runtime_wait(node->member.runtime, none_forming, node, SV_NEVER);
}

static void team_free(struct sv_team *team)
{
    LL_DELETE(team->host->teams, team);
    team->ops->close(team);
    sv_error_free(team->why_broken);
    free(team);
}

bool sv_teams_poll(struct sv_host *host)
{
    bool worked = false;
    struct sv_team *team, *next;
    LL_FOREACH_SAFE(host->teams, team, next) {
        worked |= team->ops->poll(team);
        if (team->is_retired && !team->has_resources)
            team_free(team);
    }
    return worked;
}

void sv_teams_retire(struct sv_node *node, uint64_t group_id)
{
    struct sv_error before;
    sv_error_copy(&before, sv_error_last());
    for (struct sv_team *team = node->host != NULL ? node->host->teams : NULL; team != NULL;
         team = team->next) {
        if (team->id.owner != group_id)
            continue;
        sv_peer_id self = sv_member_self(&node->member);
        sv_error_init(sv_error_last(), SV_ECLOSED, SV_PEER_FORMAT " has closed the group",
                      SV_PEER_ARGS(self));
        sv_error_blame(sv_error_last(), self);
        sv_team_break(team);
        team->is_retired = true;
    }
    sv_fail_with(&before);
}

void sv_teams_stop_forming(struct sv_node *node)
{
    if (node->host == NULL)
        return;
    sv_runtime_lock(node->member.runtime);
    struct sv_team *team;
    LL_FOREACH(node->host->teams, team)
        if (team->forming)
            team->ops->give_up(team, 0);
    sv_teams_await(node);
    sv_runtime_unlock(node->member.runtime);
}

void sv_teams_close(struct sv_host *host)
{
    /* All at once, since each abort waits for the kernels of the others. */
    struct sv_team *team;
    LL_FOREACH(host->teams, team)
        if (team->ops->give_up != NULL)
            team->ops->give_up(team, 0);
    while (host->teams != NULL)
        team_free(host->teams);
}
