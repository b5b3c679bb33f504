/* Making a GPU stream wait for a task.
 *
 * The stream is parked at a doorbell, which is released at the task's end. That is safe only while
 * the process needs no further CUDA call (see enum sv_parked), for this task or for any other that
 * a peer may be waiting for. Until then the caller waits on the host. */
#include "ps/op/internal.h"

bool sv_tasks_cancel_overdue(struct sv_tasks *tasks)
{
    const struct sv_member *member = tasks->member;
    if (member->gpu == NULL || !sv_doorbells_overdue(member->runtime))
        return false;
    const struct sv_error *why = sv_error_blaming(
        member->self, SV_ECANCELED,
        SV_PEER_FORMAT " cancelled it after its stream had waited for %g s; check that the others "
                       "post it, or raise SHARDVAN_TIMEOUT",
        SV_PEER_ARGS(member->self), (double)member->settings.timeout_ms / 1000);
    struct sv_task *task;
    DL_FOREACH(tasks->running, task)
        if (task->doorbell != NULL)
            SV_EACH_OPERATION(operation, task)
                sv_operation_cancel(operation, why);
    return true;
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

static int check_stream(struct sv_gpu *gpu, void *stream)
{
    if (gpu == NULL)
        return sv_fail(SV_ENODEV, "sv_task_wait_stream: this node has no GPU; set SHARDVAN_GPU or "
                                  "the gpu option");
    bool captures;
    SV_TRY(gpu->ops->stream_captures(gpu, stream, &captures));
    if (captures)
        return sv_fail(SV_EINVAL, "a wait for a task cannot be captured in a graph, since the task "
                                  "runs only once; a channel's calls can");
    return SV_OK;
}

int sv_task_wait_stream(struct sv_task *task, void *stream)
{
    const struct sv_member *member = task->tasks->member;
    SV_TRY(check_stream(member->gpu, stream));
    int status;
    sv_runtime_lock(member->runtime);
    if (!sv_runtime_wait(member->runtime, has_ended_or_may_park, task,
                         sv_deadline_ns(member->settings.timeout_ms)))
        status = sv_task_explain_timeout(task, member->settings.timeout_ms);
    else if (sv_task_has_ended(task))
        status = sv_fail_with(task->error);
    else
        return sv_doorbell_hold_and_unlock(member->runtime, &task->doorbell, stream);
    sv_runtime_unlock(member->runtime);
    return status;
}
