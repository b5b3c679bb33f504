/* One worker's part of a pass: posting its operations, cancelling some, and ending them all. */
#include <stdlib.h>
#include <string.h>
#include <utlist.h>

#include "tests/sim/schedule/schedule.h"
#include "tests/support/suite.h"

#define CANCEL_WITHIN_NS (100 * SV_NS_PER_US)

enum {
    KINDS_PER_OPERATION = 3,
    OPERATIONS_PER_CANCEL = 8,
    WATCHED_BUFFERS = 12,
    LONGEST_WAIT_MS = 3000,
};

struct pass {
    struct worker *worker;
    struct operation operations[OPERATION_KINDS];
    int count;
    uint64_t deadline_ns;
    bool has_failed;
};

/* What a task's callback has heard, and what the task itself has given. */
struct ending {
    int calls, heard, result;
    struct ending *next;
};

/* Every worker draws the same operations, in the same order. */
static void draw_operations(struct pass *pass)
{
    uint64_t generator = job.seed * MAX_PASSES + (uint64_t)pass->worker->pass;
    generator = random_next(&generator);
    uint64_t start = random_next(&generator) % OPERATION_KINDS, choice = 0;
    start -= operation_kinds[start].follows;
    bool is_in = false;
    for (uint64_t i = 0; i < OPERATION_KINDS; i++) {
        const struct operation_kind *kind = &operation_kinds[(start + i) % OPERATION_KINDS];
        if (!kind->follows) {
            is_in = random_next(&generator) % KINDS_PER_OPERATION == 0;
            choice = random_next(&generator);
        }
        uint64_t canceller = random_next(&generator) % (OPERATIONS_PER_CANCEL * job.workers);
        bool is_cancelled = kind->cancelled != NEVER && canceller < (uint64_t)job.workers;
        bool on_gpu = job.has_gpus && kind->may_use_gpu && (choice >> 32) % 4 != 0;
        if (is_in)
            pass->operations[pass->count++] =
                (struct operation){ kind, choice, on_gpu ? SV_MEMORY_GPU : SV_MEMORY_HOST,
                                    .canceller = is_cancelled ? (int)canceller : -1 };
    }
}

/* A group's calls on GPUs are in one stream. So a cancel fails those behind it, or the next one if
 * it came too late for some hosts. */
static bool follows_cancelled_call(int status)
{
    const char *words = status == SV_ECANCELED   ? "cancelled it"
                        : status == SV_EMISMATCH ? "since an earlier call has failed"
                                                 : NULL;
    return job.has_cancelled_on_gpus && words != NULL && strstr(sv_last_error(), words) != NULL &&
           strstr(sv_last_error(), " on GPUs)") != NULL;
}

static void note_result(struct pass *pass, const struct operation *operation, int status)
{
    if (status == SV_ECANCELED && operation->canceller >= 0)
        return;
    if (follows_cancelled_call(status) && !job.has_faults)
        return;
    if (follows_cancelled_call(status))
        status = SV_ECANCELED;
    /* The job frees the groups and tensors that only a dropped worker still has. */
    if (status == SV_EINVAL && job.has_faults && strstr(sv_last_error(), "deleted") != NULL &&
        sv_node_delete(pass->worker->node, "no such key") != SV_OK)
        status = SV_ENOJOB;
    pass->has_failed |= vet(status, operation->kind->name) != SV_OK;
    if (status != SV_EVERSION)
        return;
    if (operation->kind->reads != NULL)
        operation->kind->reads->newest = 0; /* nobody pulls it until it has been pushed again */
    else if (job.server_starts > job.servers)
        job.has_stepped = false;
    else
        sim_fail("%s finds the weights gone, though no server was restarted",
                 operation->kind->name);
}

static void retire_buffers(struct worker *worker, struct operation *operation)
{
    for (size_t i = 0; i < SV_COUNT_OF(operation->buffers); i++) {
        if (operation->buffers[i] != NULL)
            buffer_retire(worker, operation->buffers[i]);
        operation->buffers[i] = NULL;
    }
}

void operation_free(struct worker *worker, struct operation *operation)
{
    sv_task_free(operation->task);
    sv_task_free(operation->earlier);
    operation->task = operation->earlier = NULL;
    retire_buffers(worker, operation);
}

static void hear_end(void *argument, int status)
{
    struct ending *ending = argument;
    ending->calls++;
    ending->heard = status;
}

static void watch_end(struct worker *worker, struct operation *operation)
{
    operation->ending = sim_alloc(sizeof(*operation->ending));
    operation->ending->result = SV_EAGAIN;
    LL_PREPEND(worker->endings, operation->ending);
    sim_must(sv_task_on_end(operation->task, hear_end, operation->ending));
}

void endings_check(struct worker *worker)
{
    struct ending *ending, *next;
    LL_FOREACH_SAFE(worker->endings, ending, next) {
        if (ending->calls != 1 || ending->heard == SV_EAGAIN ||
            (ending->result != SV_EAGAIN && ending->result != ending->heard))
            sim_fail("a task gave %s, and its callback ran %d times, last with %s",
                     sv_status_name(ending->result), ending->calls, sv_status_name(ending->heard));
        free(ending);
    }
}

static void post(struct pass *pass, struct operation *operation)
{
    sim_note("posts %s", operation->kind->name);
    note_result(pass, operation, operation->kind->post(pass->worker, operation));
    if (pass->has_failed)
        return;
    if (operation->task == NULL) {
        retire_buffers(pass->worker, operation);
        return;
    }
    job.posts++;
    sim_notify(NULL);
    if (sim_random(2) == 0)
        watch_end(pass->worker, operation);
    if (operation->canceller == pass->worker->rank) {
        sim_sleep(sim_random(CANCEL_WITHIN_NS));
        sim_note("cancels %s", operation->kind->name);
        job.has_cancelled_on_gpus |=
            operation->memory == SV_MEMORY_GPU && operation->kind->cancelled == FOR_SOME;
        sv_task_cancel(operation->task);
    }
}

static void compare_with_others(int pass, const struct operation_kind *kind, int status)
{
    int *seen = &job.results[pass][kind - operation_kinds];
    if (kind->cancelled == FOR_ALL && !job.has_faults && *seen != 0 && *seen != 1 - status)
        sim_fail("%s gives %s here, and %s on another worker", kind->name, sv_status_name(status),
                 sv_status_name(1 - *seen));
    *seen = 1 - status;
}

static void end(struct pass *pass, struct operation *operation, int status)
{
    note_result(pass, operation, status);
    compare_with_others(pass->worker->pass, operation->kind, status);
    if (operation->ending != NULL && status != SV_ETIMEDOUT)
        operation->ending->result = status;
    if (status == SV_OK && operation->kind->check != NULL)
        operation->kind->check(pass->worker, operation);
    if (operation->earlier == NULL && status != SV_ETIMEDOUT)
        retire_buffers(pass->worker, operation);
    sim_note("ends %s with %s", operation->kind->name, sv_status_name(status));
    if (status != SV_ETIMEDOUT && sv_task_test(operation->task) != status)
        sim_fail("the task of %s has changed its result", operation->kind->name);
    operation_free(pass->worker, operation);
}

/* End what has ended. Returns one of the operations that still run, or NULL. */
static struct operation *collect(struct pass *pass)
{
    struct operation *running = NULL;
    uint64_t seen = 0;
    for (struct operation *each = pass->operations; each < pass->operations + pass->count; each++) {
        int status = each->earlier != NULL ? sv_task_test(each->earlier) : SV_OK;
        if (status != SV_EAGAIN)
            note_result(pass, each, status);
        status = each->task != NULL ? sv_task_test(each->task) : SV_OK;
        if (status == SV_EAGAIN)
            running = sim_random(++seen) == 0 ? each : running;
        else if (each->task != NULL)
            end(pass, each, status);
    }
    return running;
}

/* One task may fail while the worker waits for another, which then needs its recovery. A wait that
 * times out also has the servers explain it. */
static void wait_briefly(struct pass *pass, struct operation *operation)
{
    int status = sv_task_wait(operation->task, sim_random(4) == 0 ? 1 : LONGEST_WAIT_MS);
    if (status != SV_ETIMEDOUT || sim_now_ns() > pass->deadline_ns)
        end(pass, operation, status);
}

/* A program may give up its tasks first, or leave them to the recovery. */
static bool recover(struct pass *pass)
{
    struct worker *worker = pass->worker;
    for (int i = 0; i < pass->count; i++)
        if (pass->operations[i].task != NULL && sim_random(4) == 0)
            operation_free(worker, &pass->operations[i]);
    bool has_recovered = worker_recover(worker);
    const struct operation *running = collect(pass);
    if (has_recovered && running != NULL)
        sim_fail("the task of %s still runs after a recovery", running->kind->name);
    for (int i = 0; i < pass->count; i++)
        operation_free(worker, &pass->operations[i]);
    return has_recovered;
}

static int delete_temporary(struct worker *worker)
{
    int status = worker->temporary != NULL ? sv_tensor_delete(worker->temporary) : SV_OK;
    if (vet(status, "a delete") == SV_OK)
        worker->temporary = NULL;
    return status;
}

enum outcome pass_run(struct worker *worker)
{
    struct pass pass = { .worker = worker, .deadline_ns = sim_now_ns() + TIMEOUT_NS };
    draw_operations(&pass);
    for (int i = 0; i < pass.count && !pass.has_failed; i++)
        post(&pass, &pass.operations[i]);
    for (struct operation *running; (running = collect(&pass)) != NULL && !pass.has_failed;)
        wait_briefly(&pass, running);
    pass.has_failed = pass.has_failed || delete_temporary(worker) != SV_OK;
    if (pass.has_failed && !recover(&pass))
        return DROPPED;
    delete_temporary(worker);
    worker->temporary = NULL;
    sv_set_release(worker->set);
    buffers_check(worker, WATCHED_BUFFERS);
    return pass.has_failed ? RECOVERED : CLEAN;
}
