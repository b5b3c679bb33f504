/* A host's GPU workers: whether they reduce together, and what their leaders announce. */
#include <stdlib.h>
#include <string.h>

#include "ps/worker/local.h"

int sv_host_prepare(struct sv_node *node)
{
    struct sv_member *member = &node->member;
    enum sv_switch *mode = &member->settings.local_reduce;
    if (member->gpu == NULL || *mode == SV_SWITCH_OFF)
        return SV_OK;
    struct sv_nccl *nccl;
    if (sv_nccl_open(member->gpu, &nccl) == SV_OK) {
        sv_nccl_close(nccl);
        return SV_OK;
    }
    if (*mode == SV_SWITCH_ON)
        return sv_fail_within("local_reduce is on");
    sv_log(&member->settings.log, SV_LOG_INFO, "no local reduce: %s", sv_last_error());
    *mode = SV_SWITCH_OFF; /* which the host's other workers read in this one's card */
    return SV_OK;
}

/* Every worker of the host finds the same from the same cards. */
static bool find_members(const struct sv_member *member, struct sv_host *host)
{
    const struct sv_card *cards = member->cards[SV_ROLE_WORKER];
    bool all_on = true, gpu_shared = false;
    for (int rank = 0; rank < member->workers; rank++) {
        if (cards[rank].gpu == NULL ||
            !sv_member_shares_host(member, sv_peer(SV_ROLE_WORKER, rank)))
            continue;
        if (cards[rank].local_reduce == SV_SWITCH_OFF || host->size == SV_MAX_HOST_WORKERS)
            return false;
        all_on &= cards[rank].local_reduce == SV_SWITCH_ON;
        for (int i = 0; i < host->size; i++)
            gpu_shared |= strcmp(cards[rank].gpu, cards[host->ranks[i]].gpu) == 0;
        host->ranks[host->size++] = rank;
    }
    return host->size > 1 && (all_on || !gpu_shared);
}

int sv_host_open(struct sv_node *node)
{
    const struct sv_member *member = &node->member;
    if (member->gpu == NULL || member->settings.local_reduce == SV_SWITCH_OFF || member->life > 0)
        return SV_OK;
    struct sv_host *host = calloc(1, sizeof(*host));
    if (host == NULL)
        return sv_fail_memory();
    if (!find_members(member, host)) {
        bool insisted = member->settings.local_reduce == SV_SWITCH_ON && host->size != 1;
        sv_log(&member->settings.log, insisted ? SV_LOG_WARN : SV_LOG_INFO,
               "no local reduce: it takes 2 to %d GPU workers on a host, none with local_reduce "
               "off, and all with it on if they share a GPU",
               SV_MAX_HOST_WORKERS);
        free(host);
        return SV_OK;
    }
    host->node = node;
    host->index = sv_host_index(host, sv_member_self(member));
    node->host = host;
    sv_log(&member->settings.log, SV_LOG_INFO, "local reduce among %d workers", host->size);
    return SV_OK;
}

/* The team of all is formed now, before the program can have parked a stream. */
int sv_host_start(struct sv_node *node)
{
    struct sv_host *host = node->host;
    if (host == NULL)
        return SV_OK;
    struct sv_team_id all = { .members = UINT64_MAX >> (SV_MAX_HOST_WORKERS - host->size) };
    sv_transport_lock(node->member.transport);
    struct sv_team *team = sv_team_get(host, &all);
    int status = team != NULL ? sv_team_form(team) : sv_error_status();
    sv_teams_await(node);
    if (status == SV_OK && team != NULL && !team->formed)
        status = sv_error_raise(team->why_broken);
    sv_transport_unlock(node->member.transport);
    return status;
}

void sv_host_close(struct sv_node *node)
{
    struct sv_host *host = node->host;
    if (host == NULL)
        return;
    sv_teams_close(host);
    sv_leader_close(host);
    free(host->why_lost);
    free(host);
    node->host = NULL;
}

int sv_host_index(const struct sv_host *host, sv_peer_id peer)
{
    for (int index = 0; index < host->size; index++)
        if (sv_host_peer(host, index) == peer)
            return index;
    return -1;
}

sv_peer_id sv_host_peer(const struct sv_host *host, int index)
{
    return sv_party_worker(host->node->member.party, host->ranks[index]);
}

void sv_host_lose(struct sv_host *host, uint64_t members)
{
    if ((members & ~host->lost) == 0)
        return;
    host->lost |= members;
    sv_error_keep(&host->why_lost);
    /* A follower has no link to the others, and the scheduler may be gone too. */
    sv_leader_announce(host, ~host->lost, SV_RECORD_LOST,
                       &(struct sv_step_record){ .team.members = members });
    struct sv_team *team;
    LL_FOREACH(host->teams, team)
        if (team->id.members & members)
            sv_team_break(team);
}

static int take_go(struct sv_host *host, struct sv_local_round *round,
                   const struct sv_step_record *step)
{
    struct sv_team *team = sv_team_get(host, &step->team);
    if (team == NULL || team->broken || team->nccl == NULL)
        return SV_OK;
    if (round == NULL)
        return sv_record_refuse(SV_RECORD_GO, sizeof(*step));
    if (sv_local_round_call(round, step->phase) != SV_OK)
        sv_team_falter(team);
    return SV_OK;
}

int sv_host_take(struct sv_host *host, struct sv_link *link, uint32_t type, const void *data,
                 size_t bytes)
{
    if (link != host->leaders[sv_host_index(host, sv_link_peer(link))])
        return sv_leader_take(host, link, type, data, bytes);
    const struct sv_step_record *step = data;
    if (bytes < sizeof(*step))
        return sv_record_refuse(type, bytes);
    struct sv_local_round *round;
    HASH_FIND(hh, host->rounds, &step->round, sizeof(step->round), round);
    if (type == SV_RECORD_GO)
        return take_go(host, round, step);
    struct sv_team *team = type == SV_RECORD_BREAK ? sv_team_get(host, &step->team) : NULL;
    sv_fault_raise(data, bytes, sizeof(*step));
    if (type == SV_RECORD_LOST)
        sv_host_lose(host, step->team.members);
    else if (team != NULL)
        sv_team_break(team);
    else if (type != SV_RECORD_ABORT)
        return sv_record_refuse(type, bytes);
    else if (round != NULL && round->team->leader == link) /* other teams share the round's id */
        sv_local_round_abort(round);
    return SV_OK;
}
