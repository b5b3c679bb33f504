/* Where a group's members are, and so which of them share a board or a rail. */
#include <stdlib.h>

#include "ps/collective/pipeline.h"

struct located {
    int host, rank, index;
};

static int compare_located(const void *left, const void *right)
{
    const struct located *a = left, *b = right;
    return a->host != b->host ? a->host - b->host : a->rank - b->rank;
}

static int common_divisor(int a, int b)
{
    return b == 0 ? a : common_divisor(b, a % b);
}

static void add_to_team(struct sv_host_team *team, int rank, int index)
{
    int place = team->count++;
    for (; place > 0 && team->ranks[place - 1] > rank; place--) {
        team->ranks[place] = team->ranks[place - 1];
        team->indexes[place] = team->indexes[place - 1];
    }
    team->ranks[place] = rank;
    team->indexes[place] = index;
}

void sv_group_neighbours(const struct sv_group *group, struct sv_host_team *team)
{
    const struct sv_member *member = group->groups->member;
    team->count = 0;
    for (int i = 0; i < group->size; i++) {
        if (!sv_peer_shares_host(sv_member_worker(member, group->ranks[i])))
            continue;
        if (team->count == SV_MAX_HOST_WORKERS) {
            *team = (struct sv_host_team){ 1, { member->rank }, { group->index } };
            return;
        }
        add_to_team(team, group->ranks[i], i);
    }
}

static void add_host(const struct sv_group *group, struct sv_group_hosts *hosts,
                     const struct sv_host_team *team, enum sv_sharing sharing)
{
    for (int place = 0; place < team->count; place++) {
        hosts->seats[team->indexes[place]] = (struct sv_group_seat){ hosts->count, place };
        if (team->indexes[place] != group->index)
            continue;
        hosts->team = *team;
        hosts->place = place;
        hosts->sharing = sharing;
    }
    /* Rows are shared out evenly only if each rail has the same part of every host's members. */
    hosts->rails[true].count = common_divisor(team->count, hosts->rails[true].count);
    if (hosts->count++ == 0 || team->count < hosts->rails[false].count)
        hosts->rails[false].count = team->count;
}

static int seat_members(const struct sv_group *group, sv_sharing_chooser *choose, void *context,
                        struct sv_group_hosts *hosts)
{
    struct located *members;
    SV_TRY(sv_calloc(&hosts->seats, (size_t)group->size));
    SV_TRY(sv_calloc(&members, (size_t)group->size));
    for (int i = 0; i < group->size; i++) {
        int host = sv_peer_host(sv_member_worker(group->groups->member, group->ranks[i]));
        members[i] = (struct located){ host, group->ranks[i], i };
    }
    qsort(members, (size_t)group->size, sizeof(*members), compare_located);
    for (int first = 0, end = 0; first < group->size; first = end) {
        struct sv_host_team team = { 0 };
        for (; end < group->size && members[end].host == members[first].host; end++)
            if (team.count < SV_MAX_HOST_WORKERS)
                add_to_team(&team, members[end].rank, members[end].index);
        bool may_share = team.count > 1 && team.count == end - first;
        enum sv_sharing sharing = may_share ? choose(&team, context) : SV_SHARING_NONE;
        if (sharing != SV_SHARING_NONE)
            add_host(group, hosts, &team, sharing);
        for (int i = first; i < end && sharing == SV_SHARING_NONE; i++)
            add_host(group, hosts,
                     &(struct sv_host_team){ 1, { members[i].rank }, { members[i].index } },
                     sharing);
    }
    free(members);
    return SV_OK;
}

static int order_rows(const struct sv_group *group, struct sv_group_hosts *hosts)
{
    int rails = hosts->rails[true].count, taken[SV_MAX_HOST_WORKERS] = { 0 };
    SV_TRY(sv_calloc(&hosts->rows, (size_t)group->size));
    for (int i = 0; i < group->size; i++) {
        int rail = hosts->seats[i].place % rails;
        hosts->rows[rail * (group->size / rails) + taken[rail]++] = i;
    }
    return SV_OK;
}

int sv_group_call_sequence(struct sv_group *group, const int *ranks, int count,
                           struct sv_sequence **sequence_p)
{
    return sv_group_subset(group, "calls on GPUs", ranks, count, sequence_p);
}

static int rail_at(const struct sv_group_rail *rail, bool has_rows, int place)
{
    return has_rows ? place % rail->count : place < rail->count ? place : SV_UNSET;
}

static int open_rail(struct sv_group *group, struct sv_group_hosts *hosts, bool has_rows)
{
    struct sv_group_rail *rail = &hosts->rails[has_rows];
    rail->index = rail_at(rail, has_rows, hosts->seats[group->index].place);
    if (rail->index == SV_UNSET || hosts->count == 1)
        return SV_OK;
    SV_TRY(sv_calloc(&rail->ranks, (size_t)(group->size / rail->count)));
    SV_TRY(sv_calloc(&rail->holders, (size_t)hosts->count));
    for (int i = 0, holders = 0; i < group->size; i++) {
        int place = hosts->seats[i].place;
        if (i == group->index)
            rail->own = rail->size;
        if (rail_at(rail, has_rows, place) == rail->index)
            rail->ranks[rail->size++] = group->ranks[i];
        if (place == rail->index)
            rail->holders[holders++] = group->ranks[i];
    }
    return sv_group_call_sequence(group, rail->ranks, rail->size, &rail->sequence);
}

int sv_group_hosts_open(struct sv_group *group, sv_sharing_chooser *choose, void *context,
                        struct sv_group_hosts *hosts)
{
    SV_TRY(seat_members(group, choose, context, hosts));
    SV_TRY(order_rows(group, hosts));
    SV_TRY(open_rail(group, hosts, false));
    return open_rail(group, hosts, true);
}

void sv_group_hosts_close(struct sv_group_hosts *hosts)
{
    for (size_t i = 0; i < SV_COUNT_OF(hosts->rails); i++) {
        free(hosts->rails[i].ranks);
        free(hosts->rails[i].holders);
    }
    free(hosts->rows);
    free(hosts->seats);
}
