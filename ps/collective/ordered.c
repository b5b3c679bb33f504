/* Posting ordered push_pulls of GPU memory. Each item is a call on the group of its tensor's
 * writers, whose signature includes the tensor. So writers that post another order find out as a
 * group's do. */
#include <stdlib.h>

#include "ps/collective/pipeline.h"

struct entry {
    struct sv_ordered ordered;
    struct sv_group *group;
};

static int read_entries(struct sv_groups *groups, const struct sv_item *items, size_t count,
                        struct entry *entries)
{
    int status = SV_OK;
    sv_runtime_lock(groups->member->runtime);
    for (size_t i = 0; i < count && status == SV_OK; i++)
        status = sv_ordered_read(groups->store, items, i, &entries[i].ordered);
    sv_tasks_unlock(groups->tasks);
    for (struct entry *entry = entries; entry < entries + count && status == SV_OK; entry++)
        status = sv_groups_of_writers(groups, &entry->ordered, &entry->group);
    return status;
}

/* After an error the other items fail too, and still count, so that the writers stay in step. */
static int post_entries(struct entry *entries, size_t count, void *stream, struct sv_task **parts)
{
    for (size_t i = 0; i < count; i++) {
        entries[i].ordered.collective.stream = stream;
        if (sv_call_post_ordered(entries[i].group, &entries[i].ordered, &parts[i]) == SV_OK)
            continue;
        const struct sv_error *why = NULL;
        sv_error_keep(&why, sv_error_caught());
        for (size_t later = i + 1; later < count; later++)
            sv_call_refuse(entries[later].group, why);
        (void)sv_fail_with(why);
        sv_error_free(why);
        return sv_fail_within("cannot post \"%s\"", entries[i].ordered.name);
    }
    return SV_OK;
}

static int post_ordered(struct sv_groups *groups, const struct sv_item *items, size_t count,
                        void *stream, struct sv_task **task_p)
{
    struct entry *entries = calloc(count, sizeof(*entries));
    struct sv_task **parts = calloc(count, sizeof(void *));
    if (entries == NULL || parts == NULL) {
        free(entries);
        free(parts);
        return sv_fail_memory();
    }
    int status = read_entries(groups, items, count, entries);
    if (status == SV_OK)
        status = post_entries(entries, count, stream, parts);
    for (size_t i = 0; i < count; i++)
        sv_round_model_free(entries[i].ordered.model);
    free(entries);
    if (status == SV_OK && count == 1)
        *task_p = parts[0];
    else if (status == SV_OK &&
             (status = sv_task_bundle(groups->tasks, parts, count, task_p)) == SV_OK)
        return SV_OK;
    for (size_t i = 0; i < count && status != SV_OK; i++)
        sv_task_free(parts[i]);
    free(parts);
    return status;
}

int sv_groups_post_items(struct sv_groups *groups, const struct sv_item *items, size_t count,
                         void *stream, struct sv_task **task_p)
{
    bool are_ordered;
    SV_TRY(sv_ordered_detect(groups->store, items, count, &are_ordered));
    return are_ordered ? post_ordered(groups, items, count, stream, task_p)
                       : sv_store_post(groups->store, items, count, stream, task_p);
}
