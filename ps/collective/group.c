/* Opening and closing groups, and the sequence of their pairs. */
#include "ps/collective/group.h"

#include <inttypes.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ps/local/local.h"

enum {
    NAMED_RANKS = 8
};

/* It outlives the groups, since a worker's n-th group of a list meets the others' n-th. */
struct sv_group_count {
    uint8_t list[SV_GROUP_LIST_BYTES];
    uint64_t opened;
    UT_hash_handle hh;
};

struct sv_pair {
    struct sv_sequence sequence;
    UT_hash_handle hh;
};

static void pair_free(struct sv_pair *pair)
{
    sv_sequence_close(&pair->sequence);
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
    sv_sequence_close(&group->sequence);
    for (int i = 0; group->layouts != NULL && i < SV_GROUP_LAYOUTS + group->size; i++)
        sv_layout_free(group->layouts[i]);
    free(group->layouts);
    free(group->ranks);
    free(group);
}

void sv_groups_free(struct sv_node *node)
{
    struct sv_group *group, *next;
    DL_FOREACH_SAFE(node->groups, group, next)
        group_free(node, group);
    struct sv_group_count *count = node->group_counts, *next_count;
    HASH_CLEAR(hh, node->group_counts);
    for (; count != NULL; count = next_count) {
        next_count = count->hh.next;
        free(count);
    }
}

static bool is_idle(void *group)
{
    return ((const struct sv_group *)group)->tasks_flying == 0;
}

void sv_group_abort(struct sv_group *group)
{
    struct sv_node *node = group->sequence.node;
    struct sv_error before;
    sv_error_copy(&before, sv_error_last());
    sv_runtime_lock(node->member.runtime);
    group->aborted = true;
    struct sv_task *task;
    DL_FOREACH(node->tasks, task)
        if (task->group == group)
            sv_task_cancel_locked(task);
    sv_runtime_wait(node->member.runtime, is_idle, group, SV_NEVER);
    sv_runtime_unlock(node->member.runtime);
    sv_fail_with(&before);
}

void sv_group_close(struct sv_group *group)
{
    if (group == NULL)
        return;
    struct sv_node *node = group->sequence.node;
    sv_group_abort(group);
    sv_runtime_lock(node->member.runtime);
    sv_teams_retire(node, group->sequence.id);
    /* The scheduler has the servers free it once every member has said this, or has gone. */
    if (node->member.control != NULL)
        sv_control_delete(node->member.control, (uint32_t)group->sequence.id, NULL);
    DL_DELETE(node->groups, group);
    group_free(node, group);
    sv_runtime_unlock(node->member.runtime);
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
    int status = sv_sequence_open(&group->sequence, node, name);
    group->sequence.world = member->world;
    if (status == SV_OK)
        status =
            sv_sequence_set_writers(&group->sequence, group->ranks, group->size, member->workers);
    if (status == SV_OK && group->index == SV_UNSET)
        return sv_fail(SV_EINVAL, "rank %d is not in %s; only members open it", member->rank, name);
    return status;
}

/* NULL without memory. */
static struct sv_group_count *count_of(struct sv_node *node, const struct sv_group *group)
{
    struct sv_group_count *count;
    HASH_FIND(hh, node->group_counts, group->list, sizeof(group->list), count);
    if (count != NULL || (count = calloc(1, sizeof(*count))) == NULL)
        return count;
    memcpy(count->list, group->list, sizeof(group->list));
    HASH_ADD(hh, node->group_counts, list, sizeof(count->list), count);
    if (count->hh.tbl != NULL)
        return count;
    free(count);
    return NULL;
}

/* Its name says how many groups of the same list came before it. */
static int claim(struct sv_group *group)
{
    struct sv_node *node = group->sequence.node;
    sv_runtime_lock(node->member.runtime);
    struct sv_group_count *count = count_of(node, group);
    uint64_t earlier = count != NULL ? count->opened++ : 0;
    sv_runtime_unlock(node->member.runtime);
    if (count == NULL)
        return sv_fail_memory();

    char list[2 * SV_GROUP_LIST_BYTES + 1], name[sizeof(list) + 40];
    sodium_bin2hex(list, sizeof(list), group->list, sizeof(group->list));
    snprintf(name, sizeof(name), "%d/%s/%" PRIu64, node->member.world, list, earlier);
    struct sv_claim request = { .kind = SV_CLAIM_GROUP,
                                .name = name,
                                .definition = "a group",
                                .ranks = group->sequence.writers,
                                .rank_count = group->sequence.writer_count,
                                .spread = 1 };
    struct sv_grant grant;
    int status = sv_control_claim(node->member.control, &request, &grant);
    sv_runtime_lock(node->member.runtime);
    if (status == SV_OK) {
        group->sequence.id = group->sequence.lane = grant.id;
        DL_APPEND(node->groups, group);
    } else {
        count->opened--;
    }
    sv_runtime_unlock(node->member.runtime);
    return status;
}

static int open_group(struct sv_node *node, const int *ranks, int count, bool unnamed,
                      struct sv_group **group_p)
{
    struct sv_group *group = calloc(1, sizeof(*group));
    if (group == NULL)
        return sv_fail_memory();
    int status = define(group, node, ranks, count);
    group->sequence.unnamed = unnamed;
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
    struct sv_member *member = &group->sequence.node->member;
    if (member->gpu == NULL)
        return sv_fail(SV_ENODEV, "%s has no stream, since this node has no GPU; set SHARDVAN_GPU",
                       group->sequence.name);
    sv_runtime_lock(member->runtime);
    int status =
        group->stream == NULL ? member->gpu->ops->stream_open(member->gpu, &group->stream) : SV_OK;
    if (status == SV_OK)
        *stream_p = group->stream;
    sv_runtime_unlock(member->runtime);
    return status;
}

static int pair_open(struct sv_group *group, struct sv_pair_key key, uint64_t id,
                     struct sv_pair *pair)
{
    struct sv_node *node = group->sequence.node;
    int ends[] = { group->ranks[key.from], group->ranks[key.to] };
    char name[256];
    snprintf(name, sizeof(name),
             key.tag != 0 ? "%s, from %d to %d with tag %" PRIu64 : "%s, from %d to %d",
             group->sequence.name, ends[0], ends[1], key.tag);
    int status = sv_sequence_open(&pair->sequence, node, name);
    pair->sequence.world = node->member.world;
    if (status == SV_OK)
        status = sv_sequence_set_writers(&pair->sequence, ends, key.from != key.to ? 2 : 1,
                                         node->member.workers);
    if (status != SV_OK)
        return status;
    pair->sequence.id = pair->sequence.lane = id;
    pair->sequence.group_id = group->sequence.id;
    pair->sequence.first_server = sv_server_after(node, 0, key.from + key.to);
    HASH_ADD(hh, group->pairs, sequence.id, sizeof(id), pair);
    return pair->hh.tbl != NULL ? SV_OK : sv_fail_memory();
}

static uint64_t pair_id(const struct sv_group *group, struct sv_pair_key key)
{
    uint64_t id, seed[crypto_shorthash_KEYBYTES / sizeof(uint64_t)] = { group->sequence.id };
    crypto_shorthash((uint8_t *)&id, (const uint8_t *)&key, sizeof(key), (const uint8_t *)seed);
    return id | SV_PAIR_BIT;
}

int sv_group_pair(struct sv_group *group, struct sv_pair_key key, struct sv_sequence **sequence_p)
{
    uint64_t id = pair_id(group, key);
    struct sv_pair *pair;
    HASH_FIND(hh, group->pairs, &id, sizeof(id), pair);
    if (pair == NULL) {
        pair = calloc(1, sizeof(*pair));
        if (pair == NULL)
            return sv_fail_memory();
        if (pair_open(group, key, id, pair) != SV_OK) {
            pair_free(pair);
            return sv_error_status();
        }
    }
    *sequence_p = &pair->sequence;
    return SV_OK;
}
