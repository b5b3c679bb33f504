/* Opening and closing groups. */
#include <inttypes.h>
#include <sodium.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utlist.h>

#include "ps/collective/internal.h"

#include "src/base/text.h"
#include "src/base/thread.h"

/* It outlives the groups, since a worker's n-th group of a list meets the others' n-th. */
struct group_count {
    uint8_t list[SV_GROUP_LIST_BYTES]; /* a hash of the ranks */
    uint64_t opened;
};

static void group_free(struct sv_group *group)
{
    struct sv_gpu *gpu = group->groups->member->gpu;
    sv_group_free_subsets(group);
    if (group->stream != NULL)
        gpu->ops->stream_close(gpu, group->stream);
    sv_sequence_free(group->sequence);
    sv_scope_close(&group->scope);
    for (int i = 0; group->layouts != NULL && i < SV_GROUP_LAYOUTS + group->size; i++)
        sv_layout_free(group->layouts[i]);
    free(group->layouts);
    sv_layout_free(group->no_boxes);
    free(group->indexes);
    free(group->ranks);
    pthread_mutex_destroy(&group->posting);
    free(group);
}

int sv_groups_open(const struct sv_member *member, struct sv_tasks *tasks, struct sv_store *store,
                   struct sv_store_server *executor, struct sv_groups **groups_p)
{
    SV_TRY(sv_calloc(groups_p, 1));
    **groups_p = (struct sv_groups){ .member = member, .tasks = tasks, .store = store };
    pthread_mutex_init(&(*groups_p)->opening, NULL);
    sv_pipelines_open(*groups_p);
    sv_matcher_open(*groups_p, executor);
    return sv_messages_open(*groups_p);
}

void sv_groups_close(struct sv_groups *groups)
{
    if (groups == NULL)
        return;
    sv_pipelines_close(groups);
    sv_matcher_close(groups);
    sv_messages_close(groups->messages);
    struct sv_group *group, *next;
    DL_FOREACH_SAFE(groups->open, group, next)
        group_free(group);
    sv_dict_free(&groups->counts, free);
    pthread_mutex_destroy(&groups->opening);
    free(groups);
}

void sv_group_abort(struct sv_group *group)
{
    const struct sv_groups *groups = group->groups;
    SV_KEEP_LAST_ERROR;
    SV_LOCK_GUARD(groups->member->runtime);
    group->is_aborted = true;
    const struct sv_error *why = sv_epoch_why_cancelling(groups->member);
    sv_captured_abort(group, why);
    sv_pipelines_abort(group);
    sv_scope_visit(groups->tasks, &group->scope, sv_operation_cancel, why);
    sv_scope_await(groups->tasks, &group->scope, false, SV_NEVER);
}

void sv_group_close(struct sv_group *group)
{
    if (group == NULL)
        return;
    sv_group_abort(group);
    SV_LOCK_GUARD(group->groups->member->runtime);
    sv_pipelines_let_go(group);
    sv_captured_retire(group);
    sv_sequence_unclaim(group->sequence);
    DL_DELETE(group->groups->open, group);
    group_free(group);
}

static int define(struct sv_group *group, const int *ranks, int count)
{
    const struct sv_member *member = group->groups->member;
    group->size = ranks != NULL ? count : member->workers;
    if (group->size < 1 || group->size > SV_MAX_RANKS)
        return sv_fail(SV_EINVAL, "it has %d ranks, not 1 to %d", count, member->workers);
    SV_TRY(sv_calloc(&group->ranks, (size_t)group->size));
    SV_TRY(sv_calloc(&group->layouts, SV_GROUP_LAYOUTS + (size_t)group->size));
    char *name = group->name;
    snprintf(name, sizeof(group->name),
             group->is_of_writers ? "the ordered pushes of" : "the group");
    for (int i = 0; i < group->size; i++) {
        group->ranks[i] = ranks != NULL ? ranks[i] : i;
        group->index = group->ranks[i] == member->rank ? i : group->index;
        const char *format = i == SV_GROUP_NAMED_RANKS ? ",..." : i > 0 ? ",%d" : " %d";
        if (i <= SV_GROUP_NAMED_RANKS)
            sv_text_append(name, sizeof(group->name), format, group->ranks[i]);
    }
    SV_TRY(
        sv_sequence_new(group->groups->store, name, group->ranks, group->size, &group->sequence));
    if (group->index == SV_UNSET)
        return sv_fail(SV_EINVAL, "rank %d is not in %s; only members open it", member->rank, name);
    return SV_OK;
}

/* NULL without memory. */
static struct group_count *count_of(const struct sv_group *group)
{
    uint8_t list[SV_GROUP_LIST_BYTES] = { 0 };
    if (!group->is_internal)
        crypto_generichash(list, sizeof(list), (const uint8_t *)group->ranks,
                           (size_t)group->size * sizeof(int), NULL, 0);
    list[0] ^= group->is_of_writers; /* so that it counts apart from the program's */
    return sv_dict_obtain(&group->groups->counts, list, sizeof(list), sizeof(struct group_count));
}

/* Its key says how many groups of the same list came before it. */
static int claim(struct sv_group *group)
{
    const struct sv_member *member = group->groups->member;
    sv_runtime_lock(member->runtime);
    struct group_count *count = count_of(group);
    uint64_t earlier = count != NULL ? count->opened++ : 0;
    sv_runtime_unlock(member->runtime);
    if (count == NULL)
        return sv_fail_memory();

    char list[2 * SV_GROUP_LIST_BYTES + 1], key[sizeof(list) + 40];
    sodium_bin2hex(list, sizeof(list), count->list, sizeof(count->list));
    snprintf(key, sizeof(key), "%d/%s/%" PRIu64, member->world, list, earlier);
    int status = sv_sequence_claim(group->sequence, key);
    SV_LOCK_GUARD(member->runtime);
    if (status == SV_OK)
        DL_APPEND(group->groups->open, group);
    else
        count->opened--;
    return status;
}

/* kind has the fields that say what the group is for. */
static int add(struct sv_groups *groups, const int *ranks, int count, const struct sv_group *kind,
               struct sv_group **group_p)
{
    struct sv_group *group;
    SV_TRY(sv_calloc(&group, 1));
    *group = (struct sv_group){ .groups = groups,
                                .index = SV_UNSET,
                                .is_internal = kind->is_internal,
                                .is_of_writers = kind->is_of_writers,
                                .writers_hash = kind->writers_hash };
    pthread_mutex_init(&group->posting, NULL);
    if (define(group, ranks, count) != SV_OK || claim(group) != SV_OK) {
        group_free(group);
        return sv_fail_within("cannot open a group");
    }
    *group_p = group;
    return SV_OK;
}

int sv_groups_add(struct sv_groups *groups, const int *ranks, int count, bool is_internal,
                  struct sv_group **group_p)
{
    return add(groups, ranks, count, &(struct sv_group){ .is_internal = is_internal }, group_p);
}

int sv_groups_of_writers(struct sv_groups *groups, const struct sv_ordered *ordered,
                         struct sv_group **group_p)
{
    SV_MUTEX_GUARD(&groups->opening);
    sv_runtime_lock(groups->member->runtime);
    DL_FOREACH(groups->open, *group_p)
        if ((*group_p)->is_of_writers && (*group_p)->writers_hash == ordered->writers_hash)
            break;
    sv_tasks_unlock(groups->tasks);
    if (*group_p != NULL)
        return SV_OK;
    struct sv_group kind = { .is_of_writers = true, .writers_hash = ordered->writers_hash };
    return add(groups, ordered->writers, ordered->writer_count, &kind, group_p);
}

void sv_group_set_timeout(struct sv_group *group, uint64_t timeout_ms)
{
    SV_LOCK_GUARD(group->groups->member->runtime);
    sv_scope_set_timeout(&group->scope, timeout_ms);
}

int sv_group_size(const struct sv_group *group)
{
    return group->size;
}

int sv_group_index(const struct sv_group *group)
{
    return group->index;
}

void sv_group_skip_to(struct sv_group *group, uint64_t rounds)
{
    SV_LOCK_GUARD(group->groups->member->runtime);
    sv_sequence_skip_to(group->sequence, rounds);
}

int sv_group_stream(struct sv_group *group, void **stream_p)
{
    const struct sv_member *member = group->groups->member;
    if (member->gpu == NULL)
        return sv_fail(SV_ENODEV, "%s has no stream, since this node has no GPU; set SHARDVAN_GPU",
                       group->name);
    /* With no lock, since a CUDA call may have to wait for passes to release a stream. */
    void *opened = NULL, *none = NULL;
    if (group->stream == NULL)
        SV_TRY(member->gpu->ops->stream_open(member->gpu, &opened));
    if (opened != NULL && !atomic_compare_exchange_strong(&group->stream, &none, opened))
        member->gpu->ops->stream_close(member->gpu, opened);
    *stream_p = group->stream;
    return SV_OK;
}
