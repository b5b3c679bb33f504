/* Opening groups, and the series of their pairs. */
#include "ps/worker/group.h"

#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ps/control/limits.h"

enum {
    NAMED_RANKS = 8
};

/* A pair's context has the group's id, which the scheduler keeps below these bits, and both ends.
 */
#define PAIR_BIT (UINT64_C(1) << 31)
#define ALL_TO_ALL_BIT (UINT64_C(1) << 30)
_Static_assert(SV_MAX_CLAIMS < ALL_TO_ALL_BIT, "no id has these bits");

struct sv_pair {
    struct sv_series series;
    UT_hash_handle hh;
};

static void pair_free(struct sv_pair *pair)
{
    sv_series_close(&pair->series);
    free(pair);
}

static void group_free(struct sv_node *node, struct sv_group *group)
{
    struct sv_pair *pair = group->pairs, *next;
    HASH_CLEAR(hh, group->pairs);
    for (; pair != NULL; pair = next) {
        next = pair->hh.next;
        pair_free(pair);
    }
    if (group->stream != NULL)
        node->member.gpu->ops->stream_close(node->member.gpu, group->stream);
    sv_series_close(&group->series);
    for (int i = 0; group->layouts != NULL && i < SV_GROUP_LAYOUTS + group->size; i++)
        sv_layout_free(group->layouts[i]);
    free(group->layouts);
    free(group->ranks);
    free(group);
}

void sv_groups_free(struct sv_node *node)
{
    struct sv_group *group, *next;
    LL_FOREACH_SAFE(node->groups, group, next)
        group_free(node, group);
}

static int define(struct sv_group *group, struct sv_node *node, const int *ranks, int count)
{
    const struct sv_member *member = &node->member;
    group->size = ranks != NULL ? count : member->workers;
    if (group->size < 1 || group->size > SV_MAX_RANKS)
        return sv_fail(SV_EINVAL, "it has %d ranks, not 1 to %d", count, member->workers);
    group->ranks = malloc((size_t)group->size * sizeof(int));
    group->layouts = calloc(SV_GROUP_LAYOUTS + (size_t)group->size, sizeof(struct sv_layout *));
    if (group->ranks == NULL || group->layouts == NULL)
        return sv_fail_memory();
    char name[32 + NAMED_RANKS * 16] = "the group";
    group->index = SV_UNSET;
    for (int i = 0; i < group->size; i++) {
        group->ranks[i] = ranks != NULL ? ranks[i] : i;
        group->index = group->ranks[i] == member->rank ? i : group->index;
        if (i <= NAMED_RANKS)
            snprintf(name + strlen(name), sizeof(name) - strlen(name),
                     i == NAMED_RANKS ? ",..."
                     : i > 0          ? ",%d"
                                      : " %d",
                     group->ranks[i]);
    }
    crypto_generichash(group->list, sizeof(group->list), (const uint8_t *)group->ranks,
                       (size_t)group->size * sizeof(int), NULL, 0);
    int status = sv_series_open(&group->series, node, name);
    group->series.party = member->party;
    if (status == SV_OK)
        status = sv_series_set_writers(&group->series, group->ranks, group->size, member->workers);
    if (status == SV_OK && group->index == SV_UNSET)
        return sv_fail(SV_EINVAL, "rank %d is not in %s; only members open it", member->rank, name);
    return status;
}

/* Its name says how many groups of the same list came before it. */
static int claim(struct sv_group *group)
{
    struct sv_node *node = group->series.node;
    int earlier = 0;
    const struct sv_group *other;
    sv_transport_lock(node->member.transport);
    LL_FOREACH(node->groups, other)
        earlier += memcmp(other->list, group->list, sizeof(group->list)) == 0;
    LL_PREPEND(node->groups, group);
    sv_transport_unlock(node->member.transport);

    char list[2 * SV_GROUP_LIST_BYTES + 1], name[sizeof(list) + 32];
    sodium_bin2hex(list, sizeof(list), group->list, sizeof(group->list));
    snprintf(name, sizeof(name), "%d/%s/%d", node->member.party, list, earlier);
    struct sv_claim request = {
        .kind = SV_CLAIM_GROUP, .name = name, .definition = "a group", .spread = 1
    };
    struct sv_grant grant;
    int status = sv_control_claim(node->member.control, &request, &grant);
    sv_transport_lock(node->member.transport);
    if (status == SV_OK)
        group->series.id = group->series.lane = grant.id;
    else
        LL_DELETE(node->groups, group);
    sv_transport_unlock(node->member.transport);
    return status;
}

static int open_group(struct sv_node *node, const int *ranks, int count, bool unnamed,
                      struct sv_group **group_p)
{
    struct sv_group *group = calloc(1, sizeof(*group));
    if (group == NULL)
        return sv_fail_memory();
    int status = define(group, node, ranks, count);
    group->series.unnamed = unnamed;
    if (unnamed) /* so that it does not count among the program's groups of that list */
        memset(group->list, 0, sizeof(group->list));
    if (status != SV_OK || claim(group) != SV_OK) {
        group_free(node, group);
        return sv_fail_within("cannot open a group");
    }
    *group_p = group;
    return SV_OK;
}

int sv_group_open(struct sv_node *node, const int *ranks, int count, struct sv_group **group_p)
{
    return open_group(node, ranks, count, false, group_p);
}

int sv_group_open_own(struct sv_node *node, struct sv_group **group_p)
{
    return open_group(node, NULL, 0, true, group_p);
}

int sv_group_size(const struct sv_group *group)
{
    return group->size;
}

int sv_group_index(const struct sv_group *group)
{
    return group->index;
}

int sv_group_stream(struct sv_group *group, void **stream_p)
{
    struct sv_member *member = &group->series.node->member;
    if (member->gpu == NULL)
        return sv_fail(SV_ENODEV, "%s has no stream, since this node has no GPU; set SHARDVAN_GPU",
                       group->series.name);
    sv_transport_lock(member->transport);
    int status =
        group->stream == NULL ? member->gpu->ops->stream_open(member->gpu, &group->stream) : SV_OK;
    if (status == SV_OK)
        *stream_p = group->stream;
    sv_transport_unlock(member->transport);
    return status;
}

static int pair_open(struct sv_group *group, int from, int to, uint64_t id, struct sv_pair *pair)
{
    struct sv_node *node = group->series.node;
    int ends[] = { group->ranks[from], group->ranks[to] };
    char name[256];
    snprintf(name, sizeof(name), "%s, from %d to %d", group->series.name, ends[0], ends[1]);
    int status = sv_series_open(&pair->series, node, name);
    pair->series.party = node->member.party;
    if (status == SV_OK)
        status =
            sv_series_set_writers(&pair->series, ends, from != to ? 2 : 1, node->member.workers);
    if (status != SV_OK)
        return status;
    pair->series.id = pair->series.lane = id;
    pair->series.first_server = sv_server_after(node, 0, (uint64_t)from + (uint64_t)to);
    HASH_ADD(hh, group->pairs, series.id, sizeof(id), pair);
    return pair->hh.tbl != NULL ? SV_OK : sv_fail_memory();
}

int sv_group_pair(struct sv_group *group, int from, int to, bool all_to_all,
                  struct sv_series **series_p)
{
    uint64_t id = group->series.id | PAIR_BIT | (all_to_all ? ALL_TO_ALL_BIT : 0) |
                  (uint64_t)from << 32 | (uint64_t)to << (32 + SV_PEER_RANK_BITS);
    struct sv_pair *pair;
    HASH_FIND(hh, group->pairs, &id, sizeof(id), pair);
    if (pair == NULL) {
        pair = calloc(1, sizeof(*pair));
        if (pair == NULL)
            return sv_fail_memory();
        if (pair_open(group, from, to, id, pair) != SV_OK) {
            pair_free(pair);
            return sv_error_status();
        }
    }
    *series_p = &pair->series;
    return SV_OK;
}
