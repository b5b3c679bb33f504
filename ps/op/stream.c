/* Making a GPU stream wait for a task.
 *
 * A task that its caller has enqueued ends with an event, which the stream waits for. For any other
 * the stream is parked at a doorbell, which is released at the task's end. That is safe only while
 * the process needs no further CUDA call (see enum sv_parked), for this task or for any other that
 * a peer may be waiting for. Until then the caller waits on the host. */
#include "ps/op/internal.h"

#define MAX_FOLLOWED 256 /* events; the host waits until no more are left */

void sv_task_cancel_overdue(struct sv_task *task)
{
    const struct sv_member *member = task->tasks->member;
    const struct sv_error *why = sv_error_blaming(
        member->self, SV_ECANCELED,
        SV_PEER_FORMAT " cancelled it after its stream had waited for %g s; check that the others "
                       "post it, or raise SHARDVAN_TIMEOUT",
        SV_PEER_ARGS(member->self), (double)sv_task_timeout_ms(task) / 1000);
    SV_EACH_OPERATION(operation, task)
        sv_operation_cancel(operation, why);
}

bool sv_tasks_cancel_overdue(struct sv_tasks *tasks)
{
    const struct sv_member *member = tasks->member;
    if (member->gpu == NULL || !sv_doorbells_overdue(member->runtime))
        return false;
    struct sv_task *task;
    DL_FOREACH(tasks->running, task)
        if (task->doorbell != NULL)
            sv_task_cancel_overdue(task);
    return true;
}

int sv_task_await(struct sv_task *task, bool (*ready)(void *), void *argument)
{
    const struct sv_member *member = task->tasks->member;
    uint64_t timeout_ms = sv_task_timeout_ms(task);
    if (!ready(argument) &&
        !sv_runtime_wait(member->runtime, ready, argument, sv_deadline_ns(timeout_ms)))
        return sv_task_explain_timeout(task, timeout_ms);
    return sv_task_has_ended(task) ? sv_fail_with(task->error) : SV_OK;
}

/* Another member, such as an embedded server, may be given GPU work at any time. A failure that is
 * known already goes to this caller. */
static bool has_ended_or_may_park(void *argument)
{
    const struct sv_task *task = argument;
    return task->unended == 0 ||
           (task->error == NULL && sv_process_has_one_gpu_member() && task->tasks->pauser == NULL &&
            !sv_member_needs_gpu(task->tasks->member));
}

static int check_stream(const struct sv_task *task, void *stream)
{
    struct sv_gpu *gpu = task->tasks->member->gpu;
    if (gpu == NULL)
        return sv_fail(SV_ENODEV, "sv_task_wait_stream: this node has no GPU; set SHARDVAN_GPU or "
                                  "the gpu option");
    bool captures;
    SV_TRY(gpu->ops->stream_captures(gpu, stream, &captures));
    if (captures && !task->is_captured)
        return sv_fail(SV_EINVAL, "a wait for a task cannot be captured in a graph, since the task "
                                  "runs only once; post the call during the capture");
    return SV_OK;
}

int sv_stream_await_end(struct sv_gpu *gpu, void *stream, const struct sv_end *end)
{
    return end->flag != NULL ? gpu->ops->stream_wait_flag(gpu, stream, end->flag, end->value)
                             : gpu->ops->stream_wait_event(gpu, stream, end->event);
}

static void *end_event_of(const struct sv_operation *operation)
{
    bool has_one = operation != NULL && operation->ops->end_event != NULL;
    return has_one ? operation->ops->end_event(operation) : NULL;
}

void sv_task_note_unwatched(struct sv_task *task)
{
    task->is_unwatched = true;
}

static int park_and_unlock(struct sv_task *task, void *stream)
{
    sv_task_note_unwatched(task);
    return sv_doorbell_hold_and_unlock(task->tasks->member->runtime, &task->doorbell, stream);
}

int sv_task_wait_stream(struct sv_task *task, void *stream)
{
    const struct sv_member *member = task->tasks->member;
    SV_TRY(check_stream(task, stream));
    struct sv_operation *first = sv_task_next(task, NULL);
    if (first != NULL && first->ops->wait_stream != NULL)
        return first->ops->wait_stream(first, stream);
    sv_runtime_lock(member->runtime);
    void *event = first == NULL || sv_task_has_ended(task) ? NULL : end_event_of(first);
    if (event != NULL) {
        sv_task_note_unwatched(task);
        struct sv_end end =
            first->ops->end != NULL ? first->ops->end(first) : (struct sv_end){ .event = event };
        sv_runtime_unlock_quietly(member->runtime);
        return sv_stream_await_end(member->gpu, stream, &end);
    }
    int status = sv_task_await(task, has_ended_or_may_park, task);
    if (status == SV_OK && !sv_task_has_ended(task))
        return park_and_unlock(task, stream);
    sv_runtime_unlock(member->runtime);
    return status;
}

struct following {
    const struct sv_operation *operation;
    void *events[MAX_FOLLOWED];
    size_t count;
};

static bool collect_event(const struct sv_operation *earlier, void *context)
{
    struct following *following = context;
    void *event = following->count < MAX_FOLLOWED ? end_event_of(earlier) : NULL;
    if (event != NULL)
        following->events[following->count++] = event;
    return event != NULL;
}

static bool has_all_events(void *argument)
{
    struct following *following = argument;
    following->count = 0;
    return sv_ordering_visit(following->operation, collect_event, following);
}

bool sv_task_may_follow(const struct sv_task *task)
{
    struct following following;
    following.operation = sv_task_next(task, NULL);
    return has_all_events(&following);
}

int sv_task_follow_and_unlock(struct sv_task *task, void *stream, bool needs_pass)
{
    const struct sv_member *member = task->tasks->member;
    uint64_t timeout_ms = sv_task_timeout_ms(task);
    struct following following;
    following.operation = sv_task_next(task, NULL);
    bool waits = !has_all_events(&following);
    int status = SV_OK;
    if (waits &&
        !sv_runtime_wait(member->runtime, has_all_events, &following, sv_deadline_ns(timeout_ms)))
        status = sv_task_explain_timeout(task, timeout_ms);
    (waits || needs_pass ? sv_runtime_unlock : sv_runtime_unlock_quietly)(member->runtime);
    for (size_t i = 0; i < following.count && status == SV_OK; i++)
        status = member->gpu->ops->stream_wait_event(member->gpu, stream, following.events[i]);
    return status;
}

void sv_task_note_captured(struct sv_task *task)
{
    task->is_captured = true;
}

int sv_task_of_capture(struct sv_tasks *tasks, struct sv_task **task_p)
{
    struct sv_task *task = sv_task_new(tasks, &sv_plain_parent_ops, 0);
    if (task == NULL)
        return sv_fail_memory();
    sv_task_note_captured(task);
    SV_LOCK_GUARD(tasks->member->runtime);
    return sv_task_start(task, SV_OK, NULL, task_p);
}
