/* Making a GPU stream wait for a task.
 *
 * The stream is parked on a pinned counter, which the engine raises at the task's end. That is safe
 * only while the process needs no further CUDA call (see sv_parking), for this task or for any
 * other that a peer may be waiting for. Until then the caller waits on the host.
 *
 * A counter only ever goes up, so it can serve the next task while a stream has yet to reach its
 * wait for the last one. */
#include "ps/op/signal.h"

#include <stdlib.h>

#include "ps/local/local.h"

enum {
    COUNTERS = 16384,
    PATIENCE_MS = 1000, /* how long a wait that has timed out may go on, to learn why */
};

struct sv_signals {
    _Alignas(4096) uint32_t counters[COUNTERS];
    uint32_t *idle[COUNTERS];
    uint32_t idle_count;
    struct sv_parking parking;
    uint64_t cancel_at_ns; /* the node's timeout after a stream was last parked or released */
};

static enum sv_parked parking_state(struct sv_parking *parking)
{
    const struct sv_signals *signals = SV_CONTAINER_OF(parking, struct sv_signals, parking);
    return signals->idle_count < COUNTERS ? SV_PARKED_YES : SV_PARKED_NO;
}

static int signals_open(struct sv_node *node)
{
    struct sv_gpu *gpu = node->member.gpu;
    struct sv_signals *signals = aligned_alloc(_Alignof(struct sv_signals), sizeof(*signals));
    if (signals == NULL)
        return sv_fail_memory();
    for (uint32_t i = 0; i < COUNTERS; i++) {
        signals->counters[i] = 0;
        signals->idle[i] = &signals->counters[i];
    }
    signals->idle_count = COUNTERS;
    int status = gpu->ops->pin(gpu, signals->counters, sizeof(signals->counters));
    if (status != SV_OK) {
        free(signals);
        return status;
    }
    sv_parking_add(node->member.runtime, &signals->parking, parking_state);
    node->signals = signals;
    return SV_OK;
}

void sv_signals_close(struct sv_node *node)
{
    if (node->signals == NULL)
        return;
    sv_parking_remove(node->member.runtime, &node->signals->parking);
    node->member.gpu->ops->unpin(node->member.gpu, node->signals->counters);
    free(node->signals);
}

static int take_signal(struct sv_task *task)
{
    struct sv_node *node = task->node;
    int status = node->signals == NULL ? signals_open(node) : SV_OK;
    if (status != SV_OK || task->signal != NULL)
        return status;
    if (node->signals->idle_count == 0)
        return sv_fail(SV_ENOMEM, "streams wait for %d tasks already, which is the limit",
                       COUNTERS);
    task->signal = node->signals->idle[--node->signals->idle_count];
    node->signals->cancel_at_ns = sv_deadline_ns(node->member.settings.timeout_ms);
    return SV_OK;
}

void sv_signal_raise(struct sv_task *task)
{
    if (task->signal == NULL)
        return;
    __atomic_store_n(task->signal, *task->signal + 1, __ATOMIC_SEQ_CST);
    task->node->signals->idle[task->node->signals->idle_count++] = task->signal;
    task->node->signals->cancel_at_ns = sv_deadline_ns(task->node->member.settings.timeout_ms);
    task->signal = NULL;
}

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
    struct sv_signals *signals = node->signals;
    if (signals == NULL || signals->idle_count == COUNTERS)
        return false;
    if (sv_now_ns() < signals->cancel_at_ns) {
        sv_runtime_wake_at(node->member.runtime, signals->cancel_at_ns);
        return false;
    }
    signals->cancel_at_ns = SV_NEVER;
    struct sv_task *task;
    DL_FOREACH(node->tasks, task)
        for (size_t i = 0; task->signal != NULL && i < task->count; i++)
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
    if (!has_ended)
        status = in_time ? take_signal(task) : SV_ETIMEDOUT;
    uint32_t *counter = task->signal, target = counter != NULL ? *counter + 1 : 0;
    sv_runtime_unlock(member->runtime);
    if (has_ended)
        return sv_task_test(task);
    /* Unlocked: a stream whose queue is full blocks this call until the engine has done more. */
    return status == SV_OK
               ? member->gpu->ops->stream_wait_flag(member->gpu, stream, counter, target)
               : status;
}
