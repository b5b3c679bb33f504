/* A bundle: one task that stands for several that have started, and ends with the last of them. */
#include <stdlib.h>

#include "ps/op/internal.h"

struct bundle {
    struct sv_operation operation;
    struct sv_task **parts;
    size_t count;
};

static const struct bundle *bundle_of(const struct sv_operation *operation)
{
    return (const struct bundle *)operation;
}

static void cancel(struct sv_operation *operation)
{
    for (size_t i = 0; i < bundle_of(operation)->count; i++)
        sv_task_cancel_locked(bundle_of(operation)->parts[i]);
}

static void inspect(const struct sv_operation *operation, struct sv_operation_facts *facts)
{
    const struct bundle *bundle = bundle_of(operation);
    for (size_t i = 0; i < bundle->count && facts->inner == NULL; i++) {
        if (sv_task_has_ended(bundle->parts[i]))
            continue;
        struct sv_operation_facts own = sv_operation_inspect(sv_task_item(bundle->parts[i], 0));
        *facts =
            (struct sv_operation_facts){ own.kind, own.name, own.round, .inner = bundle->parts[i] };
    }
}

/* Also after a failure, the stream must follow the parts that still use their buffers. */
static int wait_stream(struct sv_operation *operation, void *stream)
{
    const struct sv_error *first = NULL;
    for (size_t i = 0; i < bundle_of(operation)->count; i++)
        sv_error_keep(&first,
                      sv_error_of(sv_task_wait_stream(bundle_of(operation)->parts[i], stream)));
    int status = sv_fail_with(first);
    sv_error_free(first);
    return status;
}

static void free_parts(struct sv_operation *operation)
{
    const struct bundle *bundle = bundle_of(operation);
    for (size_t i = 0; i < bundle->count; i++)
        sv_task_destroy(bundle->parts[i]);
    free(bundle->parts);
}

static void adopt(struct sv_operation *bundle, struct sv_task *part)
{
    struct sv_tasks *tasks = part->tasks;
    part->is_inner = true;
    part->outer = bundle;
    bundle->inner_tasks++;
    if (!sv_task_has_ended(part))
        return;
    DL_DELETE(tasks->ended, part);
    *(part->error == NULL ? &tasks->done_count : &tasks->failed_count) -= 1;
    sv_task_tell_outer(part);
}

int sv_task_bundle(struct sv_tasks *tasks, struct sv_task **parts, size_t count,
                   struct sv_task **task_p)
{
    static const struct sv_operation_ops ops = { .bytes = sizeof(struct bundle),
                                                 .advance = sv_operation_finish,
                                                 .cancel = cancel,
                                                 .inspect = inspect,
                                                 .wait_stream = wait_stream,
                                                 .free = free_parts };
    struct sv_task *task = sv_task_new(tasks, &ops, 1);
    if (task == NULL)
        return sv_fail_memory();
    struct bundle *bundle = sv_task_item(task, 0);
    bundle->parts = parts;
    bundle->count = count;
    SV_LOCK_GUARD(tasks->member->runtime);
    task->is_captured = parts[0]->is_captured;
    sv_task_start_enqueued(task);
    for (size_t i = 0; i < count; i++)
        adopt(&bundle->operation, parts[i]);
    sv_tasks_advance(tasks);
    *task_p = task;
    return SV_OK;
}
