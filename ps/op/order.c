/* The order among a worker's operations: one waits for the earlier ones that write memory which it
 * uses, or that read memory which it writes. A group's barrier fits the same rule: it counts as a
 * write to the address of its scope, and each of the group's collectives as a read of that.
 *
 * The reads and the writes in progress are listed. A write replaces the earlier accesses that it
 * covers, since whatever waits for it waits for those too, and a read likewise replaces the reads
 * that its operation waits for. So a long queue on one buffer costs a constant for each operation.
 * What a cancelled operation has listed in the place of others stays until its own wait ends.
 *
 * Most tasks run alone, and their items do not wait for each other. Such a task is listed only if
 * another starts before it has ended. */
#include <stdlib.h>

#include "ps/op/internal.h"
#include "src/base/intervals.h"

enum {
    INPUT,
    OUTPUT,
    SCOPE,
    ACCESS_COUNT,
};

struct access {
    struct sv_interval interval; /* empty if there is no such access */
    struct sv_ordering *owner;
    bool writes, is_listed;
    bool replaces; /* it stands in for earlier accesses, which have left the lists */
};

/* One operation's wait for another. It is in a list of each. */
struct dependency {
    struct sv_ordering *earlier, *later;
    bool feeds; /* the later reads the earlier's output */
    struct dependency *next_dependent, *prev_awaited, *next_awaited;
};

struct sv_ordering {
    struct sv_operation *operation; /* NULL once it has ended */
    struct access accesses[ACCESS_COUNT];
    struct dependency *awaited, *dependents;
    struct sv_ordering *next; /* on a stack of those to visit; a queue may be too long to recurse */
};

static struct sv_interval interval_of(struct sv_address_range range)
{
    return sv_interval_of(range.start, range.end);
}

static bool covers(const struct sv_interval *outer, const struct sv_interval *inner)
{
    return outer->start <= inner->start && inner->end <= outer->end;
}

static struct sv_interval **list_of(struct sv_tasks *tasks, const struct access *access)
{
    return access->writes ? &tasks->writes : &tasks->reads;
}

static void unlist(struct sv_tasks *tasks, struct access *access)
{
    if (access->is_listed)
        sv_intervals_remove(list_of(tasks, access), &access->interval);
    access->is_listed = false;
}

static int depend(struct sv_ordering *later, struct sv_ordering *earlier, bool feeds)
{
    struct dependency *dependency;
    SV_TRY(sv_calloc(&dependency, 1));
    *dependency = (struct dependency){ .earlier = earlier, .later = later, .feeds = feeds };
    LL_PREPEND2(earlier->dependents, dependency, next_dependent);
    DL_APPEND2(later->awaited, dependency, prev_awaited, next_awaited);
    return SV_OK;
}

/* Let an access stand in for one that its operation waits for, if all that would wait for that one
 * will wait for it. */
static bool replace(struct access *access, struct access *earlier)
{
    if ((earlier->writes && !access->writes) || !covers(&access->interval, &earlier->interval))
        return false;
    unlist(access->owner->operation->task->tasks, earlier);
    access->replaces = true;
    return true;
}

/* A parent waits on its children's behalf, so that a set's pulls find their version. Within the
 * task it does so only for its first child, since an earlier item may be waiting for this parent.
 */
static bool parent_shares_wait(const struct sv_operation *child, const struct sv_ordering *earlier)
{
    const struct sv_operation *parent = child->parent;
    return parent != NULL && parent->ordering != NULL && parent->state == SV_OPERATION_WAITING &&
           (parent->children == child ||
            (earlier->operation != NULL && earlier->operation->task != child->task));
}

/* Wait for those in the list that overlap the access. */
static int follow_list(struct access *access, struct sv_interval *list)
{
    struct sv_ordering *ordering = access->owner;
    const struct sv_operation *operation = ordering->operation;
    struct sv_interval *found =
        sv_intervals_find(list, access->interval.start, access->interval.end);
    for (; found != NULL; found = sv_intervals_next(found)) {
        struct access *other = SV_CONTAINER_OF(found, struct access, interval);
        struct sv_ordering *earlier = other->owner;
        SV_TRY(depend(ordering, earlier, access == &ordering->accesses[INPUT]));
        if (parent_shares_wait(operation, earlier))
            SV_TRY(depend(operation->parent->ordering, earlier, false));
        if (!replace(access, other))
            replace(&ordering->accesses[INPUT], other);
    }
    return SV_OK;
}

static bool is_empty(const struct access *access)
{
    return access->interval.start >= access->interval.end;
}

static struct sv_ordering *ordering_new(struct sv_operation *operation)
{
    struct sv_ordering *ordering = malloc(sizeof(*ordering));
    if (ordering == NULL)
        return NULL;
    const struct sv_operation_uses *uses = &operation->uses;
    uintptr_t scope = (uintptr_t)uses->scope;
    struct sv_interval of_scope = sv_interval_of(scope, scope + (uses->order != SV_ORDER_FREE));
    *ordering = (struct sv_ordering){
        .operation = operation,
        .accesses = { [INPUT] = { .interval = interval_of(uses->in), .owner = ordering },
                      [OUTPUT] = { .interval = interval_of(uses->out),
                                   .owner = ordering,
                                   .writes = true },
                      [SCOPE] = { .interval = of_scope,
                                  .owner = ordering,
                                  .writes = uses->order == SV_ORDER_BARRIER } },
    };
    return ordering;
}

static void order_operation(struct sv_operation *operation)
{
    struct sv_tasks *tasks = operation->task->tasks;
    struct sv_ordering *ordering = operation->ordering = ordering_new(operation);
    if (ordering == NULL) {
        sv_operation_fail(operation, sv_error_of(sv_fail_memory()));
        return;
    }
    struct access *accesses = ordering->accesses;
    for (struct access *access = accesses; access < accesses + ACCESS_COUNT; access++)
        if (!is_empty(access) && (follow_list(access, tasks->writes) != SV_OK ||
                                  (access->writes && follow_list(access, tasks->reads) != SV_OK)))
            sv_operation_fail(operation, sv_error_caught());
    bool is_in_place = covers(&accesses[OUTPUT].interval, &accesses[INPUT].interval);
    for (struct access *access = accesses + (is_in_place ? OUTPUT : INPUT);
         access < accesses + ACCESS_COUNT; access++) {
        access->is_listed = !is_empty(access);
        if (access->is_listed)
            sv_intervals_add(list_of(tasks, access), &access->interval);
    }
}

struct range {
    uintptr_t start, end;
    bool writes;
};

static int compare_starts(const void *left, const void *right)
{
    const struct range *a = left, *b = right;
    return (a->start > b->start) - (a->start < b->start);
}

/* Whether no operation of the task would wait for another. It may say false where that is unsure.
 */
static bool are_independent(const struct sv_task *task)
{
    struct range *ranges = task->count > 1 ? malloc(2 * task->count * sizeof(*ranges)) : NULL;
    if (ranges == NULL)
        return task->count <= 1;
    size_t count = 0;
    for (size_t i = 0; i < task->count; i++) {
        const struct sv_operation *item = sv_task_item(task, i);
        struct sv_interval in = interval_of(item->uses.in), out = interval_of(item->uses.out);
        if (in.start < in.end && !covers(&out, &in))
            ranges[count++] = (struct range){ in.start, in.end, false };
        if (out.start < out.end)
            ranges[count++] = (struct range){ out.start, out.end, true };
    }
    qsort(ranges, count, sizeof(*ranges), compare_starts);
    uintptr_t used_until = 0, written_until = 0;
    size_t i = 0;
    for (; i < count && ranges[i].start >= (ranges[i].writes ? used_until : written_until); i++) {
        used_until = sv_max(used_until, ranges[i].end);
        written_until = ranges[i].writes ? ranges[i].end : written_until;
    }
    free(ranges);
    return i == count;
}

static void order_task(struct sv_task *task)
{
    SV_EACH_OPERATION(operation, task)
        if (operation->state != SV_OPERATION_ENDED)
            order_operation(operation);
}

void sv_ordering_begin(struct sv_task *task)
{
    struct sv_tasks *tasks = task->tasks;
    if (tasks->unlisted != NULL)
        order_task(tasks->unlisted);
    bool is_alone = tasks->reads == NULL && tasks->writes == NULL;
    tasks->unlisted = is_alone && are_independent(task) ? task : NULL;
    if (tasks->unlisted == NULL)
        order_task(task);
}

bool sv_ordering_waits(const struct sv_operation *operation)
{
    return operation->ordering != NULL && operation->ordering->awaited != NULL;
}

/* They would send the peers whatever the buffer holds. All of them get the first cause. */
static void fail_readers(struct sv_ordering *failed)
{
    const struct sv_error *why =
        sv_error_prefix(sv_error_clone(failed->operation->task->error),
                        "its input is the output of an earlier call, which failed");
    failed->next = NULL;
    for (struct sv_ordering *stack = failed; stack != NULL;) {
        const struct dependency *dependency = stack->dependents;
        stack = stack->next;
        for (; dependency != NULL; dependency = dependency->next_dependent) {
            struct sv_ordering *reader = dependency->later;
            if (!dependency->feeds || reader->operation == NULL || reader->operation->has_failed)
                continue;
            sv_operation_fail(reader->operation, why);
            LL_PREPEND(stack, reader);
        }
    }
}

/* Free an ordering that has ended and waits no more, and then those for which the same holds. */
static void retire(struct sv_tasks *tasks, struct sv_ordering *first)
{
    first->next = NULL;
    for (struct sv_ordering *stack = first; stack != NULL;) {
        struct sv_ordering *ordering = stack;
        stack = stack->next;
        struct dependency *dependency, *next;
        LL_FOREACH_SAFE2(ordering->dependents, dependency, next, next_dependent) {
            struct sv_ordering *later = dependency->later;
            DL_DELETE2(later->awaited, dependency, prev_awaited, next_awaited);
            free(dependency);
            if (later->awaited == NULL && later->operation != NULL)
                sv_operation_wake(later->operation);
            else if (later->awaited == NULL)
                LL_PREPEND(stack, later);
        }
        for (int i = 0; i < ACCESS_COUNT; i++)
            unlist(tasks, &ordering->accesses[i]);
        free(ordering);
    }
}

void sv_ordering_end(struct sv_operation *operation)
{
    struct sv_ordering *ordering = operation->ordering;
    if (ordering == NULL)
        return;
    if (operation->has_failed && ordering->dependents != NULL)
        fail_readers(ordering);
    operation->ordering = NULL;
    ordering->operation = NULL;
    if (ordering->awaited == NULL) {
        retire(operation->task->tasks, ordering);
        return;
    }
    for (int i = 0; i < ACCESS_COUNT; i++)
        if (!ordering->accesses[i].replaces)
            unlist(operation->task->tasks, &ordering->accesses[i]);
}

void sv_operation_let_go_of_buffers(struct sv_operation *operation)
{
    sv_assert(operation->state == SV_OPERATION_RUNNING && operation->uses.order == SV_ORDER_FREE);
    operation->uses.in = operation->uses.out = (struct sv_address_range){ 0 };
    sv_ordering_end(operation);
}

const struct sv_operation *sv_ordering_blocker(const struct sv_operation *operation)
{
    const struct sv_ordering *ordering = operation->ordering;
    while (ordering->awaited != NULL)
        ordering = ordering->awaited->earlier;
    return ordering->operation;
}

/* One that has ended may still stand for those that it waited for, and is given as NULL. */
bool sv_ordering_visit(const struct sv_operation *operation,
                       bool (*visit)(const struct sv_operation *earlier, void *context),
                       void *context)
{
    const struct dependency *dependency =
        operation->ordering != NULL ? operation->ordering->awaited : NULL;
    while (dependency != NULL && visit(dependency->earlier->operation, context))
        dependency = dependency->next_awaited;
    return dependency == NULL;
}
