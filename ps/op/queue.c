/* Queues in which operations take turns, and pausing all of them for a save or a load. */
#include "ps/op/internal.h"

static void count(const struct sv_operation *operation, int change)
{
    struct sv_tasks *tasks = operation->task->tasks;
    tasks->queued += (size_t)change;
    tasks->queued_earlier += operation->task->pauses < tasks->pauses ? (size_t)change : 0;
    sv_assert(tasks->queued_earlier <= tasks->queued);
}

void sv_queue_join(struct sv_queue *queue, struct sv_operation *operation)
{
    sv_queue_leave(operation);
    operation->queue = queue;
    DL_APPEND2(queue->first, operation, prev_in_queue, next_in_queue);
    count(operation, 1);
}

void sv_queue_leave(struct sv_operation *operation)
{
    struct sv_queue *queue = operation->queue;
    if (queue == NULL)
        return;
    DL_DELETE2(queue->first, operation, prev_in_queue, next_in_queue);
    operation->queue = NULL;
    count(operation, -1);
    if (queue->first != NULL)
        sv_operation_wake(queue->first);
}

struct sv_operation *sv_queue_first(const struct sv_queue *queue)
{
    return queue->first;
}

void sv_queues_pause(struct sv_operation *operation, enum sv_pause pause)
{
    struct sv_tasks *tasks = operation->task->tasks;
    sv_assert(tasks->pauser == NULL && pause != SV_PAUSE_NONE);
    tasks->pauser = operation;
    tasks->pause = pause;
    tasks->pauses++;
    tasks->queued_earlier = tasks->queued;
}

void sv_queues_resume(struct sv_tasks *tasks)
{
    tasks->pauser = NULL;
    tasks->pause = SV_PAUSE_NONE;
    sv_operations_wake(&tasks->paused);
}

bool sv_queue_is_paused_for(const struct sv_operation *operation)
{
    const struct sv_tasks *tasks = operation->task->tasks;
    return tasks->pauser != NULL && operation->task->pauses == tasks->pauses &&
           (tasks->pause == SV_PAUSE_ALL || operation->uses.writes);
}

enum sv_pause sv_queues_paused(const struct sv_tasks *tasks)
{
    return tasks->pause;
}

bool sv_queues_have_drained(const struct sv_tasks *tasks)
{
    return tasks->queued_earlier == 0;
}

static bool is_unpaused(void *tasks)
{
    return ((const struct sv_tasks *)tasks)->pauser == NULL;
}

bool sv_queues_await_resume(struct sv_tasks *tasks, uint64_t deadline_ns)
{
    return sv_runtime_wait(tasks->member->runtime, is_unpaused, tasks, deadline_ns);
}
