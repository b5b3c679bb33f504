/* Posting to a group: as a call on its stream, as a message on GPU memory, or else as rounds. */
#include <inttypes.h>

#include "ps/collective/internal.h"
#include "src/base/opts.h"

static int check(struct sv_group *group, const struct sv_collective *collective, void **ends_on_p)
{
    if (sv_recipe_of(collective->kind) == NULL)
        return sv_fail(SV_EINVAL, "%d is not a kind of collective", (int)collective->kind);
    if ((unsigned)collective->ends_on > SV_ENDS_ON_GROUP_STREAM)
        return sv_fail(SV_EINVAL, "ends_on is %d", (int)collective->ends_on);
    if (collective->tag != 0 && !sv_is_send_or_receive(collective))
        return sv_fail(SV_EINVAL, "tag is %" PRIu64 ", but only sends and receives have one",
                       collective->tag);
    /* Asking for the group's stream is also the test of whether there are streams at all. */
    int status = collective->ends_on != SV_ENDS_ON_HOST ? sv_group_stream(group, ends_on_p) : SV_OK;
    if (collective->ends_on == SV_ENDS_ON_CALLER_STREAM)
        *ends_on_p = collective->stream;
    return status;
}

static int post_rounds(struct sv_group *group, const struct sv_collective *collective,
                       struct sv_task **task_p)
{
    const struct sv_groups *groups = group->groups;
    struct sv_task *task = sv_group_task_new(group, collective->kind);
    if (task == NULL)
        return sv_fail_memory();
    sv_runtime_lock(groups->member->runtime);
    int status = collective->memory == SV_MEMORY_GPU
                     ? sv_runtime_await_streams(groups->member->runtime)
                     : SV_OK;
    if (status == SV_OK)
        status = sv_group_define(task, group, collective, NULL);
    status = sv_task_start(task, status, collective->stream, task_p);
    sv_tasks_unlock(groups->tasks);
    return status;
}

static int post_and_wait(struct sv_group *group, const struct sv_collective *collective,
                         void *ends_on, struct sv_task **task_p)
{
    SV_TRY(sv_message_post(group, collective, task_p));
    if (*task_p == NULL)
        SV_TRY(post_rounds(group, collective, task_p));
    int status =
        collective->ends_on != SV_ENDS_ON_HOST ? sv_task_wait_stream(*task_p, ends_on) : SV_OK;
    if (status != SV_OK)
        sv_task_free(*task_p);
    return status;
}

int sv_group_post(struct sv_group *group, const struct sv_collective *given,
                  struct sv_task **task_p)
{
    struct sv_collective collective = SV_COLLECTIVE_INIT;
    void *ends_on = NULL;
    if (sv_opts_read(&collective, given, "SV_COLLECTIVE_INIT") != SV_OK ||
        check(group, &collective, &ends_on) != SV_OK)
        return sv_fail_within("cannot post to %s", group->name);
    struct sv_task *task;
    int status = sv_call_post(group, &collective, &task);
    if (status == SV_OK && task == NULL)
        status = post_and_wait(group, &collective, ends_on, &task);
    if (status != SV_OK)
        return sv_fail_within("cannot post %s in %s", sv_recipe_of(collective.kind)->name,
                              group->name);
    *task_p = task;
    return SV_OK;
}
