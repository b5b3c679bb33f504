/* An operation's states, from its start to its end. */
#include <inttypes.h>
#include <stdlib.h>

#include "ps/op/internal.h"

static const struct sv_operation *subject_of(const struct sv_operation *operation)
{
    return operation->children != NULL ? operation->children : operation;
}

void sv_operation_describe(const struct sv_operation *operation, struct sv_error *error)
{
    const struct sv_operation *subject = subject_of(operation);
    if (subject->ops->describe != NULL)
        subject->ops->describe(subject, error);
}

struct sv_operation_facts sv_operation_inspect(const struct sv_operation *operation)
{
    struct sv_operation_facts facts = { .kind = "request", .name = "" };
    if (operation->children != NULL) {
        struct sv_operation_facts first = sv_operation_inspect(operation->children);
        facts = (struct sv_operation_facts){ first.kind, first.name, .round = first.round };
    }
    if (operation->ops->inspect != NULL)
        operation->ops->inspect(operation, &facts);
    return facts;
}

static void log_change(const struct sv_operation *operation, const char *change)
{
    struct sv_operation_facts facts = sv_operation_inspect(operation);
    sv_log(&operation->task->tasks->member->settings.log, SV_LOG_DEBUG,
           "%s%s \"%s\" (round %" PRIu64 "): %s", operation->children != NULL ? "parent of " : "",
           facts.kind, facts.name, facts.round.number, change);
}

static void set_state(struct sv_operation *operation, enum sv_operation_state state)
{
    static const char *const names[] = { "new", "waiting", "running", "ended" };
    sv_assert(state > operation->state);
    operation->state = state;
    if (operation->task->tasks->member->settings.log.level >= SV_LOG_DEBUG)
        log_change(operation, operation->has_failed ? "ended with a failure" : names[state]);
}

void sv_operation_enlist(struct sv_operation *operation, struct sv_operation **list)
{
    if (operation->list != NULL)
        DL_DELETE(*operation->list, operation);
    operation->list = list;
    operation->awaited_peer = NULL;
    if (list != NULL)
        DL_APPEND(*list, operation);
}

void sv_operation_wake(struct sv_operation *operation)
{
    struct sv_operation **runnable = &operation->task->tasks->runnable;
    sv_assert(operation->state != SV_OPERATION_NEW);
    if (operation->state != SV_OPERATION_ENDED && operation->list != runnable)
        sv_operation_enlist(operation, runnable);
}

void sv_operations_wake(struct sv_operation **list)
{
    while (*list != NULL)
        sv_operation_wake(*list);
}

void sv_operation_define(struct sv_operation *operation, const struct sv_operation_uses *uses)
{
    sv_assert(operation->state == SV_OPERATION_NEW);
    operation->uses = *uses;
}

void *sv_operation_new_parent(struct sv_operation *child, const struct sv_operation_ops *ops)
{
    struct sv_operation *parent = calloc(1, ops->bytes);
    if (parent == NULL)
        return NULL;
    parent->ops = ops;
    parent->task = child->task;
    parent->task->unended++;
    sv_operation_adopt(parent, child);
    return parent;
}

void sv_operation_adopt(struct sv_operation *parent, struct sv_operation *child)
{
    sv_assert(child->parent == NULL && child->task == parent->task && parent->parent == NULL);
    child->parent = parent;
    parent->unended_children++;
    parent->uses.writes |= child->uses.writes;
    DL_APPEND2(parent->children, child, prev_child, next_child);
}

void *sv_operation_parent(const struct sv_operation *operation)
{
    return operation->parent;
}

void *sv_operation_first_child(const struct sv_operation *parent)
{
    return parent->children;
}

void *sv_operation_next_child(const struct sv_operation *child)
{
    return child->next_child;
}

bool sv_operation_is(const struct sv_operation *operation, const struct sv_operation_ops *ops)
{
    return operation->ops == ops;
}

uint64_t sv_operation_task_bytes(const struct sv_operation *operation)
{
    return operation->task->bytes;
}

void sv_operation_begin(struct sv_operation *operation)
{
    if (operation->ops->start != NULL)
        operation->ops->start(operation);
    set_state(operation, SV_OPERATION_WAITING);
    sv_scope_count(operation, 1);
    if (operation->parent == NULL)
        sv_operation_wake(operation);
}

int sv_operation_start_children(struct sv_operation *parent)
{
    parent->has_started_children = parent->is_left_to_peers = true;
    struct sv_operation *child;
    DL_FOREACH2(parent->children, child, next_child)
        sv_operation_wake(child);
    return SV_OK;
}

int sv_operation_finish(struct sv_operation *operation)
{
    operation->has_finished = true;
    return SV_OK;
}

static int advance_plain_parent(struct sv_operation *parent)
{
    sv_operation_start_children(parent);
    return sv_operation_finish(parent);
}

const struct sv_operation_ops sv_plain_parent_ops = { .bytes = sizeof(struct sv_operation),
                                                      .advance = advance_plain_parent };

void sv_operation_leave_to_peers(struct sv_operation *operation, bool is_unattended)
{
    operation->is_left_to_peers = true;
    operation->is_unattended = is_unattended;
}

void sv_operation_note_borrower(struct sv_operation *operation, const struct sv_peer *peer)
{
    if (operation->task->borrower == NULL)
        operation->task->borrower = peer;
}

static bool can_fail(const struct sv_operation *operation)
{
    return !operation->has_failed && operation->state != SV_OPERATION_ENDED;
}

/* The peers get the cause itself, so that every worker's error names the same one. */
static void fail_alone(struct sv_operation *operation, const struct sv_error *why)
{
    if (!can_fail(operation))
        return;
    operation->has_failed = true;
    if (operation->task->error == NULL) {
        struct sv_error *described = sv_error_clone(why);
        sv_operation_describe(operation, described);
        sv_error_keep(&operation->task->error, described);
    }
    sv_operation_cancel_requests(operation, why);
    if (operation->ops->fail != NULL)
        operation->ops->fail(operation, why);
    sv_operation_wake(operation);
}

void sv_operation_fail(struct sv_operation *operation, const struct sv_error *why)
{
    struct sv_operation *root = operation->parent != NULL ? operation->parent : operation, *child;
    sv_assert(why != NULL && why->status != SV_OK);
    if (!can_fail(root))
        return;
    sv_epoch_note_loss(operation->task->tasks->member, why, true);
    fail_alone(operation, why);
    fail_alone(root, why);
    if (root->children == NULL)
        return;
    /* A peer may hear first of one of the others, and must not take the fault for that one's. */
    const struct sv_error *passed_on = sv_error_prefix(
        sv_error_clone(why), "it fails with \"%.256s\"", sv_operation_inspect(operation).name);
    DL_FOREACH2(root->children, child, next_child)
        fail_alone(child, child == subject_of(operation) ? why : passed_on);
}

void sv_operation_cancel(struct sv_operation *operation, const struct sv_error *why)
{
    if (operation->ops->cancel != NULL)
        operation->ops->cancel(operation);
    else if (operation->is_left_to_peers)
        sv_operation_cancel_requests(operation, why);
    else
        sv_operation_fail(operation, why);
}

/* A parent waits for the stream on its children's behalf, so that they all post at once. */
static bool awaits_stream(const struct sv_operation *operation)
{
    const struct sv_operation *subject = subject_of(operation);
    return operation->task->awaits_stream &&
           (subject->uses.on_gpu || (subject != operation && subject->next_child != NULL));
}

static bool must_wait(struct sv_operation *operation)
{
    struct sv_tasks *tasks = operation->task->tasks;
    if (operation->task->ticket > tasks->served_ticket) {
        sv_operation_enlist(operation, &tasks->unregistered);
        return true;
    }
    if (sv_ordering_waits(operation) || awaits_stream(operation))
        return true;
    if (operation->parent != NULL)
        return !operation->parent->has_started_children;
    if (operation->queue == NULL)
        return false;
    if (!sv_queue_is_paused_for(operation))
        return operation->queue->first != operation;
    sv_operation_enlist(operation, &tasks->paused);
    return true;
}

static void release(struct sv_operation *operation)
{
    /* A parent may fail after its children have ended. */
    const struct sv_operation *root = operation->parent != NULL ? operation->parent : operation;
    const struct sv_task *task = operation->task;
    if (root->has_failed && task->is_unwatched && operation->uses.scope != NULL)
        sv_scope_note_failure(task->tasks, operation->uses.scope, task->error);
    sv_scope_count(operation, -1);
    if (operation->ops->release != NULL)
        operation->ops->release(operation);
}

static void end(struct sv_operation *operation)
{
    struct sv_task *task = operation->task;
    sv_assert(operation->requests == NULL && operation->unended_children == 0);
    sv_ordering_end(operation);
    set_state(operation, SV_OPERATION_ENDED);
    sv_operation_enlist(operation, NULL);
    sv_queue_leave(operation);
    if (task->tasks->pauser == operation)
        sv_queues_resume(task->tasks);
    if (operation->parent == NULL) {
        release(operation);
        struct sv_operation *child;
        DL_FOREACH2(operation->children, child, next_child)
            release(child);
    } else if (--operation->parent->unended_children == 0) {
        sv_operation_wake(operation->parent);
    }
    if (--task->unended == 0)
        sv_task_end(task);
}

static bool is_idle(struct sv_operation *operation)
{
    bool is_busy = operation->ops->is_busy != NULL && operation->ops->is_busy(operation);
    bool children_run = operation->has_started_children || operation->has_failed;
    return !is_busy && operation->requests == NULL && operation->inner_tasks == 0 &&
           !(children_run && operation->unended_children > 0);
}

static void advance(struct sv_operation *operation)
{
    if (operation->state == SV_OPERATION_WAITING && !operation->has_failed) {
        if (must_wait(operation))
            return;
        set_state(operation, SV_OPERATION_RUNNING);
    }
    while (is_idle(operation)) {
        if (operation->has_failed || operation->has_finished) {
            end(operation);
            return;
        }
        int status = operation->ops->advance(operation);
        if (status == SV_EAGAIN)
            return;
        if (status != SV_OK)
            sv_operation_fail(operation, sv_error_caught());
    }
}

bool sv_operations_run(struct sv_tasks *tasks)
{
    bool worked = tasks->runnable != NULL;
    while (tasks->runnable != NULL) {
        struct sv_operation *operation = tasks->runnable;
        sv_operation_enlist(operation, NULL);
        advance(operation);
    }
    return worked;
}
