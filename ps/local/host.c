/* A host's workers: whether they reduce together, and what their leaders announce. */
#include <stdlib.h>
#include <string.h>

#include "ps/local/local.h"
#include "src/device/nccl.h"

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

static uint64_t find_gpu_members(const struct sv_peer_info *cards, const struct sv_host *host)
{
    uint64_t members = 0;
    bool all_on = true, gpu_shared = false;
    for (int index = 0; index < host->size; index++) {
        const struct sv_peer_info *card = &cards[host->ranks[index]];
        if (card->gpu == NULL)
            continue;
        if (card->local_reduce == SV_SWITCH_OFF)
            return 0;
        all_on &= card->local_reduce == SV_SWITCH_ON;
        for (int i = 0; i < index; i++)
            gpu_shared |=
                sv_members_have(members, i) && strcmp(card->gpu, cards[host->ranks[i]].gpu) == 0;
        members |= UINT64_C(1) << index;
    }
    return all_on || !gpu_shared ? members : 0;
}

/* Every worker of the host finds the same from the same cards. */
static void find_members(const struct sv_member *member, struct sv_host *host)
{
    const struct sv_peer_info *cards = member->cards[SV_ROLE_WORKER];
    uint64_t insisting = 0;
    for (int rank = 0; rank < member->workers; rank++) {
        bool insists = cards[rank].local_reduce == SV_SWITCH_ON;
        if ((cards[rank].gpu == NULL && !insists) ||
            !sv_member_shares_host(member, sv_peer(SV_ROLE_WORKER, rank)))
            continue;
        if (host->size == SV_MAX_HOST_WORKERS)
            return;
        insisting |= (uint64_t)insists << host->size;
        host->ranks[host->size++] = rank;
    }
    host->able[false] = insisting;
    host->able[true] = find_gpu_members(cards, host);
}

static bool takes_part(const struct sv_host *host, bool on_gpu)
{
    return host->index >= 0 && sv_members_have(host->able[on_gpu], host->index) &&
           __builtin_popcountll(host->able[on_gpu]) > 1;
}

static void report(const struct sv_host *host, bool on_gpu)
{
    const struct sv_settings *settings = &host->node->member.settings;
    int count = __builtin_popcountll(host->able[on_gpu]);
    const char *memory = on_gpu ? "GPU" : "host";
    if (takes_part(host, on_gpu))
        sv_log(&settings->log, SV_LOG_INFO, "local reduce among %d workers for %s memory", count,
               memory);
    else
        sv_log(&settings->log,
               settings->local_reduce == SV_SWITCH_ON && count != 1 ? SV_LOG_WARN : SV_LOG_INFO,
               "no local reduce for %s memory: it takes 2 to %d %s", memory, SV_MAX_HOST_WORKERS,
               on_gpu ? "GPU workers on a host, none with local_reduce off, and all with it on if "
                        "they share a GPU"
                      : "workers on a host that have local_reduce on");
}

int sv_host_open(struct sv_node *node)
{
    const struct sv_member *member = &node->member;
    enum sv_switch mode = member->settings.local_reduce;
    if (mode == SV_SWITCH_OFF || (mode == SV_SWITCH_AUTO && member->gpu == NULL) ||
        member->incarnation > 0)
        return SV_OK;
    struct sv_host *host = calloc(1, sizeof(*host));
    if (host == NULL)
        return sv_fail_memory();
    host->node = node;
    find_members(member, host);
    host->index = sv_host_index(host, sv_member_self(member));
    if (member->gpu != NULL)
        report(host, true);
    if (mode == SV_SWITCH_ON)
        report(host, false);
    if (takes_part(host, false) || takes_part(host, true))
        node->host = host;
    else
        free(host);
    return SV_OK;
}

/* The team of all GPUs is formed now, before the program can have parked a stream. */
int sv_host_start(struct sv_node *node)
{
    struct sv_host *host = node->host;
    if (host == NULL || !takes_part(host, true))
        return SV_OK;
    struct sv_team_id all = { .members = host->able[true], .on_gpu = true };
    sv_runtime_lock(node->member.runtime);
    struct sv_team *team = sv_team_get(host, &all);
    int status = team != NULL ? sv_team_form(team) : sv_error_status();
    sv_teams_await(node);
    if (status == SV_OK && team != NULL && !team->formed)
        status = sv_fail_with(team->why_broken);
    sv_runtime_unlock(node->member.runtime);
    return status;
}

void sv_host_close(struct sv_node *node)
{
    struct sv_host *host = node->host;
    if (host == NULL)
        return;
    sv_teams_close(host);
    sv_leader_close(host);
    sv_error_free(host->why_lost);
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
    return sv_world_worker(host->node->member.world, host->ranks[index]);
}

int sv_host_connect(struct sv_host *host, int index)
{
    if (host->leaders[index] != NULL)
        return SV_OK;
    return sv_member_connect(&host->node->member, sv_host_peer(host, index), &host->leaders[index]);
}

void sv_host_lose(struct sv_host *host, uint64_t members)
{
    if ((members & ~host->lost) == 0)
        return;
    host->lost |= members;
    sv_error_keep(&host->why_lost, sv_error_last());
    /* A follower may have no link to the others, and the scheduler may be gone too. And if this
     * worker now leaves, nobody is to take that for the cause. */
    struct sv_step_record step = { .team.members = members };
    sv_leader_announce(host, ~host->lost, SV_RECORD_LOST, &step);
    for (int index = 0; index < host->size; index++)
        if (host->leaders[index] != NULL && !sv_members_have(host->lost, index))
            sv_fault_send(host->leaders[index], SV_RECORD_LOST, &step, sizeof(step));
    struct sv_team *team;
    LL_FOREACH(host->teams, team)
        if (team->id.members & members)
            sv_team_break(team);
}

static int take_go(struct sv_host *host, struct sv_local_round *round,
                   const struct sv_step_record *step)
{
    struct sv_team *team = sv_team_get(host, &step->team);
    if (team == NULL || team->halted)
        return SV_OK;
    if (round == NULL)
        return sv_record_refuse(SV_RECORD_GO, sizeof(*step));
    return sv_local_round_call(round, step->phase);
}

int sv_host_take(struct sv_host *host, struct sv_link *link, uint32_t type, const void *data,
                 size_t bytes)
{
    if (type >= SV_RECORD_PART && type <= SV_RECORD_HALTED)
        return sv_shm_team_take(host, link, type, data, bytes);
    if (type != SV_RECORD_LOST && link != host->leaders[sv_host_index(host, sv_link_peer(link))])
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
