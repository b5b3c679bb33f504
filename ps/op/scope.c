/* Scopes: counting, awaiting and visiting the operations on one tensor, set or group. */
#include "ps/op/internal.h"

void sv_scope_nest(struct sv_scope *scope, struct sv_scope *outer)
{
    scope->outer = outer;
}

void sv_scope_close(struct sv_scope *scope)
{
    sv_assert(scope->operations == 0);
    sv_error_free(scope->unreported);
}

void sv_scope_count(const struct sv_operation *operation, int change)
{
    size_t writers = operation->uses.writes ? (size_t)change : 0;
    operation->task->tasks->writers += writers;
    for (struct sv_scope *scope = operation->uses.scope; scope != NULL; scope = scope->outer) {
        scope->operations += (size_t)change;
        scope->writers += writers;
    }
}

static bool is_zero(void *count)
{
    return *(const size_t *)count == 0;
}

bool sv_scope_await(struct sv_tasks *tasks, const struct sv_scope *scope, bool only_writers,
                    uint64_t deadline_ns)
{
    const size_t *count = only_writers ? &scope->writers : &scope->operations;
    return sv_runtime_wait(tasks->member->runtime, is_zero, (void *)count, deadline_ns);
}

static bool is_within(const struct sv_scope *inner, const struct sv_scope *scope)
{
    while (inner != NULL && inner != scope)
        inner = inner->outer;
    return inner == scope;
}

void sv_scope_visit(struct sv_tasks *tasks, const struct sv_scope *scope,
                    sv_operation_visitor *visit, const struct sv_error *why)
{
    struct sv_task *task;
    DL_FOREACH(tasks->running, task) {
        for (size_t i = 0; i < task->count; i++) {
            struct sv_operation *item = sv_task_item(task, i);
            if ((item->parent != NULL ? item->parent : item)->state != SV_OPERATION_ENDED &&
                is_within(item->uses.scope, scope))
                visit(item, why);
        }
    }
}

void sv_scope_set_timeout(struct sv_scope *scope, uint64_t timeout_ms)
{
    scope->timeout_ms = timeout_ms;
}

uint64_t sv_scope_timeout_ms(const struct sv_tasks *tasks, const struct sv_scope *scope)
{
    return scope != NULL && scope->timeout_ms != 0 ? scope->timeout_ms
                                                   : tasks->member->settings.timeout_ms;
}

/* The scope of a task that has ended may be gone. */
uint64_t sv_task_timeout_ms(const struct sv_task *task)
{
    const struct sv_operation *first = task->unended > 0 ? sv_task_item(task, 0) : NULL;
    bool is_in_scope = first != NULL &&
                       (first->parent != NULL ? first->parent : first)->state != SV_OPERATION_ENDED;
    return sv_scope_timeout_ms(task->tasks, is_in_scope ? first->uses.scope : NULL);
}

void sv_scope_note_failure(const struct sv_tasks *tasks, struct sv_scope *scope,
                           const struct sv_error *error)
{
    sv_error_keep(&scope->unreported, error);
    scope->unreported_epoch = sv_epoch_current(tasks->member);
}

int sv_scope_check(const struct sv_tasks *tasks, struct sv_scope *scope)
{
    if (scope == NULL || scope->unreported == NULL)
        return SV_OK;
    const struct sv_error *error = sv_error_prefix(
        sv_error_clone(scope->unreported), "an earlier call failed while a stream waited for it");
    sv_error_replace(&scope->unreported, NULL);
    return scope->unreported_epoch == sv_epoch_current(tasks->member) ? sv_fail_with(error) : SV_OK;
}
