/* A worker's tasks as a module: their share of a pass, of events and of a status report. */
#include <stdlib.h>

#include "ps/op/internal.h"

#define SMALL_TASK_BYTES SV_MIB
#define PROMPT_NS (50 * SV_NS_PER_US)

static struct sv_tasks *tasks_of(struct sv_module *module)
{
    return SV_CONTAINER_OF(module, struct sv_tasks, module);
}

static bool poll_tasks(struct sv_module *module)
{
    struct sv_tasks *tasks = tasks_of(module);
    bool worked = sv_tasks_cancel_overdue(tasks);
    uint64_t served_ticket = sv_transport_served_ticket(tasks->member->transport);
    if (served_ticket != tasks->served_ticket)
        sv_operations_wake(&tasks->unregistered);
    tasks->served_ticket = served_ticket;
    worked |= sv_operations_run(tasks);
    return (tasks->has_held && sv_operations_release_held(tasks)) || worked;
}

void sv_tasks_advance(struct sv_tasks *tasks)
{
    sv_operations_run(tasks);
}

static void hear(struct sv_module *module, const struct sv_event *event)
{
    if (event->kind == SV_ON_LINKED || event->kind == SV_ON_LOSS)
        sv_operations_wake(&tasks_of(module)->unlinked);
}

static bool needs_gpu(struct sv_module *module)
{
    const struct sv_task *task;
    DL_FOREACH(tasks_of(module)->running, task)
        SV_EACH_OPERATION(operation, task)
            if (operation->state != SV_OPERATION_ENDED && operation->ops->needs_gpu != NULL &&
                operation->ops->needs_gpu(operation))
                return true;
    return false;
}

static void report(struct sv_module *module, struct sv_waits *waits, json_t *counters)
{
    const struct sv_tasks *tasks = tasks_of(module);
    const struct sv_task *stuck[SV_REPORT_MAX_WAITS], *task;
    uint64_t now_ns = sv_now_ns();
    size_t count = 0;
    json_int_t running = 0;
    DL_FOREACH(tasks->running, task) {
        running += !task->is_inner;
        if (!task->is_inner && sv_waits_admit(waits, task->since_ns, now_ns))
            stuck[count++] = task;
    }
    json_object_update_new(counters, json_pack("{sI sI sI}", "tasks_running", running, "tasks_done",
                                               (json_int_t)tasks->done_count, "tasks_failed",
                                               (json_int_t)tasks->failed_count));
    if (count > 0)
        sv_tasks_report_waits(stuck, count, waits, now_ns);
}

int sv_tasks_open(const struct sv_member *member, struct sv_tasks **tasks_p)
{
    static const struct sv_module_ops ops = {
        .poll = poll_tasks, .hear = hear, .needs_gpu = needs_gpu, .report = report
    };
    struct sv_tasks *tasks = *tasks_p =
        calloc(1, sizeof(*tasks) + (size_t)member->servers * sizeof(tasks->held[0]));
    if (tasks == NULL)
        return sv_fail_memory();
    tasks->member = member;
    sv_module_add(member, &tasks->module, &ops);
    return SV_OK;
}

bool sv_tasks_await_registration(const struct sv_tasks *tasks)
{
    return tasks->unregistered != NULL;
}

static bool none_runs(void *tasks)
{
    return ((const struct sv_tasks *)tasks)->running == NULL;
}

void sv_tasks_cancel(struct sv_tasks *tasks)
{
    struct sv_task *task;
    DL_FOREACH(tasks->running, task)
        sv_task_cancel_locked(task);
    sv_runtime_wait(tasks->member->runtime, none_runs, tasks, SV_NEVER);
}

void sv_tasks_stop(struct sv_tasks *tasks)
{
    if (tasks == NULL)
        return;
    SV_LOCK_GUARD(tasks->member->runtime);
    sv_tasks_cancel(tasks);
    sv_callbacks_await(tasks->member->runtime); /* which may free tasks */
    while (tasks->running != NULL || tasks->ended != NULL)
        sv_task_free_locked(tasks->running != NULL ? tasks->running : tasks->ended);
}

/* Whether all that remains is to take the servers' answers, for which nobody else waits. */
static bool is_unattended(const struct sv_task *task)
{
    SV_EACH_OPERATION(operation, task)
        if (!operation->is_unattended || operation->state != SV_OPERATION_RUNNING)
            return false;
    return true;
}

/* A caller that waited at once for its last small task is likely to again. If it does not, the
 * peers lose the rest of the runtime's lease, once. */
static bool expects_wait(struct sv_tasks *tasks)
{
    bool was_prompt = tasks->waits_promptly;
    tasks->waits_promptly = false;
    if (tasks->running->bytes > SMALL_TASK_BYTES)
        return false;
    tasks->left_ns = sv_now_ns();
    return was_prompt;
}

void sv_tasks_note_wait(struct sv_tasks *tasks)
{
    if (tasks->left_ns != 0)
        tasks->waits_promptly = sv_now_ns() - tasks->left_ns < PROMPT_NS;
    tasks->left_ns = 0;
}

/* Handing the runtime back wakes the background thread for an answer that the caller is about to
 * wait for. So the caller keeps it, unless a peer or a stream may need this worker meanwhile. */
void sv_tasks_unlock(struct sv_tasks *tasks)
{
    const struct sv_member *member = tasks->member;
    bool is_quiet = member->gpu == NULL && !sv_member_is_on_duty(member) &&
                    (tasks->running == NULL || tasks->running->next == NULL);
    if (is_quiet && tasks->runnable != NULL) {
        SV_KEEP_LAST_ERROR;
        poll_tasks(&tasks->module);
    }
    if (is_quiet &&
        (tasks->running == NULL || is_unattended(tasks->running) || expects_wait(tasks)))
        sv_runtime_unlock_briefly(member->runtime);
    else
        sv_runtime_unlock(member->runtime);
}

bool sv_tasks_have_writers(const struct sv_tasks *tasks)
{
    return tasks->writers > 0;
}

void sv_tasks_note_progress(struct sv_tasks *tasks)
{
    if (tasks->pauser != NULL)
        tasks->progress_ns = sv_now_ns();
}

uint64_t sv_tasks_idle_ms(const struct sv_tasks *tasks)
{
    return tasks->progress_ns != 0 ? (sv_now_ns() - tasks->progress_ns) / SV_NS_PER_MS : UINT64_MAX;
}
