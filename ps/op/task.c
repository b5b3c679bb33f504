/* One task: starting, testing, waiting for, cancelling and freeing it. */
#include <stdlib.h>

#include "ps/op/internal.h"

static struct sv_runtime *runtime_of(const struct sv_task *task)
{
    return task->tasks->member->runtime;
}

void *sv_task_item(const struct sv_task *task, size_t index)
{
    sv_assert(index < task->count);
    return (void *)(task->items + index * task->item_bytes);
}

struct sv_task *sv_task_new(struct sv_tasks *tasks, const struct sv_operation_ops *ops,
                            size_t count)
{
    struct sv_task *task = calloc(1, sizeof(*task) + count * ops->bytes);
    if (task == NULL)
        return NULL;
    task->tasks = tasks;
    task->count = task->unended = count;
    task->item_bytes = ops->bytes;
    for (size_t i = 0; i < count; i++) {
        struct sv_operation *item = sv_task_item(task, i);
        item->ops = ops;
        item->task = task;
    }
    return task;
}

/* From the last item, so that a parent goes with its first child, after the others. */
void sv_task_destroy(struct sv_task *task)
{
    for (size_t i = task->count; i-- > 0;) {
        struct sv_operation *item = sv_task_item(task, i);
        if (item->state == SV_OPERATION_NEW && item->ops->release != NULL)
            item->ops->release(item);
        if (item->ops->free != NULL)
            item->ops->free(item);
        if (item->parent != NULL && item->parent->children == item)
            free(item->parent);
    }
    sv_error_free(task->error);
    free(task);
}

static void on_stream_reached(struct sv_fence *fence, const struct sv_error *error)
{
    struct sv_task *task = SV_CONTAINER_OF(fence, struct sv_task, fence);
    task->awaits_stream = false;
    SV_EACH_OPERATION(operation, task) {
        if (operation->uses.on_gpu && error != NULL)
            sv_operation_fail(operation, error);
        sv_operation_wake(operation);
    }
}

void sv_task_fail(struct sv_task *task, const struct sv_error *why)
{
    for (size_t i = 0; i < task->count; i++)
        sv_operation_fail(sv_task_item(task, i), why);
}

/* The program may have gone on without hearing of a failure that released a stream. The new task
 * has taken its rounds, and fails them for the peers too, so that all stay in step. */
static int report_stream_failure(struct sv_task *task)
{
    const struct sv_error *kept = NULL;
    SV_EACH_OPERATION(operation, task)
        if (sv_scope_check(task->tasks, operation->uses.scope) != SV_OK)
            sv_error_keep(&kept, sv_error_caught());
    if (kept == NULL)
        return SV_OK;
    sv_task_fail(task, kept);
    sv_task_free_locked(task);
    int status = sv_fail_with(kept);
    sv_error_free(kept);
    return status;
}

void sv_task_start_enqueued(struct sv_task *task)
{
    struct sv_tasks *tasks = task->tasks;
    task->since_ns = sv_runtime_recent_ns(runtime_of(task));
    task->pauses = tasks->pauses;
    DL_APPEND(tasks->running, task);
    SV_EACH_OPERATION(operation, task)
        sv_operation_begin(operation);
    if (task->count > 0)
        sv_ordering_begin(task);
    else
        sv_task_end(task);
}

int sv_task_start(struct sv_task *task, int status, void *stream, struct sv_task **task_p)
{
    for (size_t i = 0; i < task->count; i++) {
        const struct sv_operation *item = sv_task_item(task, i);
        struct sv_address_range in = item->uses.in, out = item->uses.out;
        task->awaits_stream |= item->uses.on_gpu;
        task->ticket = sv_max(task->ticket, item->uses.ticket);
        task->bytes += sv_max(in.end - in.start, out.end - out.start);
    }
    if (status == SV_OK && task->awaits_stream)
        status = sv_fence_start(runtime_of(task), &task->fence, stream, on_stream_reached);
    if (status != SV_OK) {
        sv_task_destroy(task);
        return status;
    }
    sv_task_start_enqueued(task);
    SV_TRY(report_stream_failure(task));
    *task_p = task;
    return SV_OK;
}

int sv_task_start_within(struct sv_task *task, int status, struct sv_operation *outer,
                         struct sv_task **task_p)
{
    SV_TRY(sv_task_start(task, status, NULL, task_p != NULL ? task_p : &task));
    task->is_inner = task->frees_itself = true;
    task->outer = outer;
    task->handle_p = task_p;
    if (outer != NULL)
        outer->inner_tasks++;
    return SV_OK;
}

void sv_task_tell_outer(struct sv_task *task)
{
    task->outer->inner_tasks--;
    if (task->error != NULL)
        sv_operation_fail(task->outer, task->error);
    sv_operation_wake(task->outer);
}

static void end_within(struct sv_task *task)
{
    if (task->handle_p != NULL)
        *task->handle_p = NULL;
    if (task->outer != NULL)
        sv_task_tell_outer(task);
    if (task->frees_itself)
        sv_task_destroy(task);
}

bool sv_task_has_ended(void *task)
{
    return ((const struct sv_task *)task)->unended == 0;
}

void sv_task_end(struct sv_task *task)
{
    struct sv_tasks *tasks = task->tasks;
    if (task->awaits_stream)
        sv_fence_cancel(runtime_of(task), &task->fence);
    task->awaits_stream = false;
    if (tasks->unlisted == task)
        tasks->unlisted = NULL;
    DL_DELETE(tasks->running, task);
    if (task->frees_itself || task->outer != NULL) {
        end_within(task);
        return;
    }
    DL_APPEND(tasks->ended, task);
    *(task->error == NULL ? &tasks->done_count : &tasks->failed_count) += 1;
    if (task->borrower != NULL && task->error != NULL)
        sv_error_replace(&task->error,
                         sv_error_append(sv_error_clone(task->error),
                                         "; the GPU buffers are on loan to " SV_PEER_FORMAT
                                         ", which may "
                                         "still write to them if it wakes up",
                                         SV_PEER_ARGS(sv_peer_name(task->borrower))));
    sv_doorbell_release(runtime_of(task), &task->doorbell);
    if (task->callbacks != NULL)
        sv_callbacks_fire(runtime_of(task), &task->callbacks, task->error);
}

/* Nothing but a pass notices that a stream has passed a task, which its program may know already.
 */
int sv_task_test(struct sv_task *task)
{
    struct sv_runtime *runtime = runtime_of(task);
    sv_runtime_lock(runtime);
    const struct sv_operation *first = sv_task_next(task, NULL);
    bool is_enqueued = first != NULL && first->ops->end_event != NULL;
    if (is_enqueued && !sv_task_has_ended(task) &&
        (first->ops->is_ahead == NULL || !first->ops->is_ahead(first))) {
        sv_runtime_unlock(runtime);
        sv_runtime_lock(runtime);
    }
    int status = sv_task_has_ended(task) ? sv_fail_with(task->error)
                                         : sv_fail(SV_EAGAIN, "the task has not ended");
    (is_enqueued ? sv_runtime_unlock_quietly : sv_runtime_unlock)(runtime);
    return status;
}

int sv_task_on_end(struct sv_task *task, void (*callback)(void *context, int status), void *context)
{
    if (callback == NULL)
        return sv_fail(SV_EINVAL, "sv_task_on_end: the callback is NULL");
    SV_LOCK_GUARD(runtime_of(task));
    SV_TRY(sv_callback_add(runtime_of(task), &task->callbacks, callback, context));
    if (sv_task_has_ended(task))
        sv_callbacks_fire(runtime_of(task), &task->callbacks, task->error);
    return SV_OK;
}

/* A patient wait counts its time from the last progress of a save or load. Those take as long as
 * the disk needs, and so do the calls that wait for them. */
static bool await_end(struct sv_task *task, uint64_t timeout_ms, bool is_patient)
{
    uint64_t deadline_ns = sv_deadline_ns(timeout_ms);
    while (!sv_runtime_wait(runtime_of(task), sv_task_has_ended, task, deadline_ns)) {
        uint64_t idle_ms = sv_tasks_idle_ms(task->tasks);
        bool was_interrupted = sv_now_ns() < deadline_ns;
        if (!is_patient || was_interrupted || idle_ms >= timeout_ms)
            return false;
        deadline_ns = sv_deadline_ns(timeout_ms - idle_ms);
    }
    return true;
}

static int wait_locked(struct sv_task *task, uint64_t timeout_ms)
{
    bool is_default = timeout_ms == SV_WAIT_DEFAULT;
    sv_tasks_note_wait(task->tasks);
    if (is_default)
        timeout_ms = sv_task_timeout_ms(task);
    if (await_end(task, timeout_ms, is_default))
        return sv_fail_with(task->error);
    return sv_task_explain_timeout(task, timeout_ms);
}

int sv_task_wait(struct sv_task *task, uint64_t timeout_ms)
{
    struct sv_tasks *tasks = task->tasks;
    sv_runtime_lock(runtime_of(task));
    int status = wait_locked(task, timeout_ms);
    sv_tasks_unlock(tasks);
    return status;
}

void sv_task_await_inner(struct sv_task *task)
{
    task->is_inner = true;
    sv_runtime_wait(runtime_of(task), sv_task_has_ended, task, SV_NEVER);
    if (task->error == NULL)
        sv_tasks_note_progress(task->tasks);
}

void sv_task_cancel_locked(struct sv_task *task)
{
    if (sv_task_has_ended(task))
        return;
    /* So that a caller can clean up first, and report its own error afterwards. */
    SV_KEEP_LAST_ERROR;
    const struct sv_error *why = sv_epoch_why_cancelling(task->tasks->member);
    SV_EACH_OPERATION(operation, task)
        sv_operation_cancel(operation, why);
}

void sv_task_cancel(struct sv_task *task)
{
    SV_LOCK_GUARD(runtime_of(task));
    sv_task_cancel_locked(task);
}

void sv_task_free_locked(struct sv_task *task)
{
    if (!sv_task_has_ended(task)) {
        sv_task_cancel_locked(task);
        sv_runtime_wait(runtime_of(task), sv_task_has_ended, task, SV_NEVER);
    }
    DL_DELETE(task->tasks->ended, task);
    sv_task_destroy(task);
}

void sv_task_free(struct sv_task *task)
{
    if (task == NULL)
        return;
    struct sv_tasks *tasks = task->tasks;
    sv_runtime_lock(runtime_of(task));
    const struct sv_operation *first = sv_task_next(task, NULL);
    bool is_spent = sv_task_has_ended(task) && first != NULL && first->ops->is_ahead != NULL;
    sv_task_free_locked(task);
    if (is_spent)
        sv_runtime_unlock_quietly(tasks->member->runtime);
    else
        sv_tasks_unlock(tasks);
}

static int finish_and_unlock(struct sv_task *task, uint64_t timeout_ms)
{
    struct sv_tasks *tasks = task->tasks;
    int status = wait_locked(task, timeout_ms);
    sv_task_free_locked(task);
    sv_tasks_unlock(tasks);
    return status;
}

int sv_task_finish(struct sv_task *task)
{
    sv_runtime_lock(runtime_of(task));
    return finish_and_unlock(task, SV_WAIT_DEFAULT);
}

int sv_task_run_and_unlock(struct sv_task *task, int status, uint64_t timeout_ms)
{
    struct sv_runtime *runtime = runtime_of(task);
    status = sv_task_start(task, status, NULL, &task);
    if (status == SV_OK)
        return finish_and_unlock(task, timeout_ms);
    sv_runtime_unlock(runtime);
    return status;
}

void *sv_task_outcome(struct sv_task *task, size_t index, const struct sv_operation_ops *ops)
{
    sv_runtime_lock(runtime_of(task));
    bool is_known = sv_task_has_ended(task) && task->error == NULL && index < task->count;
    sv_tasks_unlock(task->tasks);
    struct sv_operation *item = is_known ? sv_task_item(task, index) : NULL;
    return item != NULL && item->ops == ops ? item : NULL;
}
