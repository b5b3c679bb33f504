/* Making a GPU stream wait for a task.
 *
 * The stream is parked at a doorbell, which is released at the task's end. That is safe only while
 * the process needs no further CUDA call (see enum sv_parked), for this task or for any other that
 * a peer may be waiting for. Until then the caller waits on the host. */
#include "ps/op/signal.h"

#include "ps/local/local.h"

#define PATIENCE_MS 1000 /* how long a wait that has timed out may go on, to learn why */

static void cancel_overdue(struct sv_flight *flight)
{
    const struct sv_member *member = &flight->task->node->member;
    sv_peer_id self = sv_member_self(member);
    sv_error_init(sv_error_last(), SV_ECANCELED,
                  SV_PEER_FORMAT " cancelled it after its stream had waited for %g s; check that "
                                 "the others post it, or raise SHARDVAN_TIMEOUT",
                  SV_PEER_ARGS(self), (double)member->settings.timeout_ms / 1000);
    sv_error_blame(sv_error_last(), self);
    sv_flight_cancel(flight);
}

bool sv_signals_poll(struct sv_node *node)
{
    if (!sv_doorbells_overdue(node->member.runtime))
        return false;
    struct sv_task *task;
    DL_FOREACH(node->tasks, task)
        for (size_t i = 0; task->doorbell != NULL && i < task->count; i++)
            cancel_overdue(&task->flights[i]);
    return true;
}

static bool server_maps(struct sv_link *link, const struct sv_region *region)
{
    return region == NULL || region->bytes == 0 || sv_link_peer_maps(link, region);
}

/* It does not once it has been posted whole, to servers that have its buffers mapped. */
static bool flight_needs_gpu(const struct sv_flight *flight)
{
    if (!flight->on_gpu || flight->stage == SV_STAGE_ENDED)
        return false;
    if (flight->stage != SV_STAGE_RUNNING)
        return flight->stage < SV_STAGE_RUNNING || flight->converting;
    if (flight->local != NULL || (flight->takes != NULL && flight->takes->own->takes_identity))
        return true;
    const struct sv_region *in = sv_flight_input(flight).region;
    const struct sv_request *request;
    DL_FOREACH(flight->requests, request) {
        struct sv_link *link = flight->task->node->contacts[request->server].link;
        if (!server_maps(link, in) || !server_maps(link, flight->out.region))
            return true;
    }
    return false;
}

bool sv_node_needs_gpu(struct sv_node *node)
{
    const struct sv_task *task;
    for (task = node->tasks_flying > 0 ? node->tasks : NULL; task != NULL; task = task->next)
        for (size_t i = 0; task->unended > 0 && i < task->count; i++)
            if (flight_needs_gpu(&task->flights[i]))
                return true;
    return sv_teams_forming(node);
}

/* Another member, such as an embedded server, may be given GPU work at any time. A failure that is
 * known already goes to this caller. */
static bool has_ended_or_may_park(void *argument)
{
    const struct sv_task *task = argument;
    return task->unended == 0 || (!task->failed && sv_process_has_one_gpu_member() &&
                                  task->node->chore == NULL && !sv_node_needs_gpu(task->node));
}

static int check_stream(struct sv_gpu *gpu, void *stream)
{
    if (gpu == NULL)
        return sv_fail(SV_ENODEV, "sv_task_wait_stream: this node has no GPU; set SHARDVAN_GPU or "
                                  "the gpu option");
    bool captures;
    int status = gpu->ops->stream_captures(gpu, stream, &captures);
    if (status == SV_OK && captures)
        return sv_fail(SV_EINVAL, "a wait for a task cannot be captured in a graph, since the task "
                                  "runs only once; a channel's calls can");
    return status;
}

int sv_task_wait_stream(struct sv_task *task, void *stream)
{
    struct sv_member *member = &task->node->member;
    int status = check_stream(member->gpu, stream);
    if (status != SV_OK)
        return status;
    sv_runtime_lock(member->runtime);
    bool in_time = sv_runtime_wait(member->runtime, has_ended_or_may_park, task,
                                   sv_deadline_ns(member->settings.timeout_ms));
    if (!in_time)
        sv_task_explain(task, member->settings.timeout_ms, PATIENCE_MS);
    bool has_ended = sv_task_has_ended(task);
    if (in_time && !has_ended)
        return sv_doorbell_hold_and_unlock(member->runtime, &task->doorbell, stream);
    sv_runtime_unlock(member->runtime);
    return has_ended ? sv_task_test(task) : SV_ETIMEDOUT;
}
