/* Starting, testing, waiting for, cancelling and freeing tasks. */
#include <stdlib.h>

#include "ps/checkpoint/job.h"
#include "ps/collective/group.h"
#include "ps/op/order.h"

/* How long a timed-out wait may go on, to learn why. */
#define MIN_PATIENCE_MS 200
#define MAX_PATIENCE_MS 1000

struct sv_task *sv_task_new(struct sv_node *node, size_t count)
{
    struct sv_task *task = calloc(1, sizeof(*task) + count * sizeof(task->flights[0]));
    if (task == NULL)
        return NULL;
    *task =
        (struct sv_task){ .node = node, .count = count, .unended = count, .borrower = SV_UNSET };
    for (size_t i = 0; i < count; i++)
        task->flights[i].task = task;
    return task;
}

static void on_stream_reached(struct sv_fence *fence, const struct sv_error *error)
{
    int status = sv_fail_with(error);
    struct sv_task *task = SV_CONTAINER_OF(fence, struct sv_task, fence);
    task->awaits_stream = false;
    for (size_t i = 0; i < task->count; i++) {
        if (task->flights[i].on_gpu && status != SV_OK)
            sv_flight_fail(&task->flights[i]);
        sv_flight_wake(&task->flights[i]);
    }
}

static void free_locked(struct sv_task *task);

/* The sequence that keeps a failure which has released a stream, for its next post. */
static struct sv_sequence *reporter_of(const struct sv_flight *flight)
{
    struct sv_group *group = flight->task->group;
    return group != NULL ? &group->sequence : flight->sequence;
}

/* The program has gone on without hearing of such a failure. The new task has taken its rounds, and
 * fails them for the peers too, so that all stay in step. */
static int report_stream_failure(struct sv_task *task)
{
    int status = SV_OK;
    for (size_t i = 0; i < task->count; i++) {
        struct sv_sequence *sequence = reporter_of(&task->flights[i]);
        if (sequence->stream_failure == NULL)
            continue;
        if (sequence->stream_failure_epoch == task->node->epoch && task->flights[i].action != 0)
            status = sv_fail_with(sequence->stream_failure);
        sv_error_free(sequence->stream_failure);
        sequence->stream_failure = NULL;
    }
    if (status == SV_OK)
        return SV_OK;
    sv_error_prefix(sv_error_last(), "an earlier call failed while a stream waited for it");
    for (size_t i = 0; i < task->count; i++)
        sv_flight_fail(&task->flights[i]);
    free_locked(task);
    return status;
}

int sv_task_start(struct sv_task *task, int status, void *stream, struct sv_task **task_p)
{
    struct sv_node *node = task->node;
    for (size_t i = 0; i < task->count; i++) {
        task->awaits_stream |= task->flights[i].on_gpu;
        task->bytes += sv_max(task->flights[i].in.bytes, task->flights[i].out.bytes);
    }
    if (status == SV_OK && task->awaits_stream)
        status = sv_fence_start(node->member.runtime, &task->fence, stream, on_stream_reached);
    for (size_t i = 0; i < task->count; i++) {
        if (status == SV_OK)
            sv_flight_start(&task->flights[i]);
        else
            sv_flight_release(&task->flights[i]);
    }
    if (status != SV_OK) {
        free(task);
        return status;
    }
    task->since_ns = sv_runtime_recent_ns(node->member.runtime);
    DL_APPEND(node->tasks, task);
    node->tasks_flying += task->unended > 0;
    if (task->group != NULL)
        task->group->tasks_flying++;
    sv_ordering_begin(task);
    status = report_stream_failure(task);
    if (status == SV_OK)
        *task_p = task;
    return status;
}

/* Whether all that remains is to take the servers' answers, for which nobody else waits. */
static bool runs_unattended(const struct sv_task *task)
{
    for (size_t i = 0; i < task->count; i++) {
        const struct sv_flight *flight = &task->flights[i];
        if (flight->stage != SV_STAGE_RUNNING || flight->is_served ||
            sv_sequence_stored(flight->sequence))
            return false;
    }
    return true;
}

static bool newest_flies_alone(const struct sv_node *node)
{
    if (node->tasks_flying != 1 || node->tasks == NULL)
        return false;
    const struct sv_task *newest = node->tasks->prev;
    return newest->unended > 0 && runs_unattended(newest);
}

/* Handing the engine back wakes the background thread for an answer that the caller is about to
 * wait for. So the caller keeps it, unless a peer or a stream may need this node meanwhile. */
void sv_tasks_unlock(struct sv_node *node)
{
    bool is_quiet = node->host == NULL && node->hub.channels == NULL && node->chore == NULL &&
                    node->member.gpu == NULL;
    if (is_quiet && node->tasks_flying == 1 && node->runnable != NULL) {
        struct sv_error before;
        sv_error_copy(&before, sv_error_last());
        sv_flights_poll(node);
        sv_error_copy(sv_error_last(), &before);
    }
    if (is_quiet && (node->tasks_flying == 0 || newest_flies_alone(node)))
        sv_runtime_unlock_briefly(node->member.runtime);
    else
        sv_runtime_unlock(node->member.runtime);
}

void sv_task_keep_stream_failure(const struct sv_flight *flight)
{
    struct sv_sequence *sequence = reporter_of(flight);
    sv_fail_with(flight->task->error);
    sv_error_keep(&sequence->stream_failure, sv_error_last());
    sequence->stream_failure_epoch = flight->task->node->epoch;
}

static int result_of(const struct sv_task *task)
{
    if (!task->failed)
        return SV_OK;
    int status = sv_fail_with(task->error);
    if (task->borrower != SV_UNSET)
        sv_error_append(
            sv_error_last(),
            "; the GPU buffers are on loan to server %d, which may still write to them if "
            "it wakes up",
            task->borrower);
    return status;
}

static void fire_callbacks(struct sv_task *task)
{
    if (task->callbacks == NULL || task->unended > 0)
        return;
    struct sv_error before;
    sv_error_save(&before);
    sv_callbacks_fire(task->node->member.runtime, &task->callbacks, sv_error_of(result_of(task)));
    sv_fail_with(&before);
}

void sv_task_end_flight(struct sv_task *task)
{
    if (--task->unended > 0)
        return;
    if (task->awaits_stream)
        sv_fence_cancel(task->node->member.runtime, &task->fence);
    task->awaits_stream = false;
    if (task->node->unlisted == task)
        task->node->unlisted = NULL;
    task->node->tasks_flying--;
    task->node->tasks_done += !task->failed;
    task->node->tasks_failed += task->failed;
    if (task->group != NULL)
        task->group->tasks_flying--;
    task->group = NULL;
    sv_doorbell_release(task->node->member.runtime, &task->doorbell);
    fire_callbacks(task);
}

bool sv_task_has_ended(void *task)
{
    return ((const struct sv_task *)task)->unended == 0;
}

int sv_task_test(struct sv_task *task)
{
    struct sv_runtime *runtime = task->node->member.runtime;
    sv_runtime_lock(runtime);
    int status =
        sv_task_has_ended(task) ? result_of(task) : sv_fail(SV_EAGAIN, "the task has not ended");
    sv_runtime_unlock(runtime);
    return status;
}

int sv_task_on_end(struct sv_task *task, void (*callback)(void *context, int status), void *context)
{
    if (callback == NULL)
        return sv_fail(SV_EINVAL, "sv_task_on_end: the callback is NULL");
    struct sv_runtime *runtime = task->node->member.runtime;
    sv_runtime_lock(runtime);
    int status = sv_callback_add(runtime, &task->callbacks, callback, context);
    fire_callbacks(task);
    sv_runtime_unlock(runtime);
    return status;
}

/* With `patient`, the time counts from the last progress of a save or load. Those take as long as
 * the disk needs, and so do the calls that wait for them. */
static bool await_end(struct sv_task *task, uint64_t timeout_ms, bool patient)
{
    struct sv_node *node = task->node;
    uint64_t deadline_ns = sv_deadline_ns(timeout_ms);
    while (!sv_runtime_wait(node->member.runtime, sv_task_has_ended, task, deadline_ns)) {
        uint64_t now_ns = sv_now_ns(), idle_ms = (now_ns - node->chore_progress_ns) / SV_NS_PER_MS;
        bool was_interrupted = now_ns < deadline_ns;
        if (!patient || was_interrupted || node->chore_progress_ns == 0 || idle_ms >= timeout_ms)
            return false;
        deadline_ns = sv_deadline_ns(timeout_ms - idle_ms);
    }
    return true;
}

static int wait_locked(struct sv_task *task, uint64_t timeout_ms)
{
    bool is_default = timeout_ms == SV_WAIT_DEFAULT;
    if (is_default)
        timeout_ms = task->node->member.settings.timeout_ms;
    if (!await_end(task, timeout_ms, is_default))
        sv_task_explain(task, timeout_ms,
                        sv_min(sv_max(timeout_ms, MIN_PATIENCE_MS), MAX_PATIENCE_MS));
    return sv_task_has_ended(task) ? result_of(task) : SV_ETIMEDOUT;
}

int sv_task_wait(struct sv_task *task, uint64_t timeout_ms)
{
    sv_runtime_lock(task->node->member.runtime);
    int status = wait_locked(task, timeout_ms);
    sv_tasks_unlock(task->node);
    return status;
}

void sv_task_cancel_locked(struct sv_task *task)
{
    if (task->chore != NULL)
        sv_chore_cancel(task->chore);
    for (size_t i = 0; i < task->count && task->unended > 0; i++) {
        sv_node_why_cancelling(task->node);
        sv_flight_cancel(&task->flights[i]);
    }
}

void sv_task_cancel(struct sv_task *task)
{
    struct sv_runtime *runtime = task->node->member.runtime;
    struct sv_error before;
    sv_error_copy(&before, sv_error_last());
    sv_runtime_lock(runtime);
    sv_task_cancel_locked(task);
    sv_runtime_unlock(runtime);
    sv_fail_with(&before);
}

/* Leaves the last error as it is, so that a caller can clean up first and report afterwards. */
static void free_locked(struct sv_task *task)
{
    struct sv_node *node = task->node;
    if (!sv_task_has_ended(task)) {
        struct sv_error before;
        sv_error_copy(&before, sv_error_last());
        sv_task_cancel_locked(task);
        sv_runtime_wait(node->member.runtime, sv_task_has_ended, task, SV_NEVER);
        sv_fail_with(&before);
    }
    DL_DELETE(node->tasks, task);
    sv_chore_free(task->chore);
    sv_error_free(task->error);
    free(task);
}

void sv_task_free(struct sv_task *task)
{
    if (task == NULL)
        return;
    struct sv_node *node = task->node;
    sv_runtime_lock(node->member.runtime);
    free_locked(task);
    sv_tasks_unlock(node);
}

int sv_task_finish(struct sv_task *task)
{
    struct sv_node *node = task->node;
    sv_runtime_lock(node->member.runtime);
    int status = wait_locked(task, SV_WAIT_DEFAULT);
    free_locked(task);
    sv_tasks_unlock(node);
    return status;
}

uint64_t sv_task_version(struct sv_task *task, size_t index)
{
    sv_runtime_lock(task->node->member.runtime);
    bool known = sv_task_has_ended(task) && !task->failed && index < task->count;
    uint64_t version = known ? task->flights[index].number : 0;
    sv_tasks_unlock(task->node);
    return version;
}

void sv_tasks_close(struct sv_node *node)
{
    sv_runtime_lock(node->member.runtime);
    struct sv_task *task, *next;
    DL_FOREACH(node->tasks, task)
        sv_task_cancel_locked(task);
    sv_callbacks_await(node->member.runtime); /* which may free tasks */
    if (node->chore != NULL)                  /* some of the tasks are its thread's to free */
        sv_runtime_wait(node->member.runtime, sv_task_has_ended, node->chore->task, SV_NEVER);
    DL_FOREACH_SAFE(node->tasks, task, next)
        free_locked(task);
    sv_runtime_unlock(node->member.runtime);
}
