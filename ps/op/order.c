/* Making flights wait for the earlier ones that use the same memory. */
#include "ps/op/order.h"

#include <stdlib.h>

#include "ps/collective/group.h"
#include "src/base/intervals.h"

enum {
    INPUT,
    OUTPUT,
    GROUP,
    ACCESS_COUNT,
};

struct access {
    struct sv_interval interval; /* empty if there is no such access */
    struct sv_ordering *owner;
    bool writes, is_listed;
    bool replaces; /* it stands in for earlier accesses, which have left the lists */
};

/* One flight's wait for another. It is in a list of each. */
struct dependency {
    struct sv_ordering *earlier, *later;
    bool feeds; /* the later reads the earlier's output */
    struct dependency *next_dependent, *prev_awaited, *next_awaited;
};

struct sv_ordering {
    struct sv_flight *flight; /* NULL once it has finished with its buffers */
    struct access accesses[ACCESS_COUNT];
    struct dependency *awaited, *dependents;
    struct sv_ordering *next; /* on a stack of those to visit; a queue may be too long to recurse */
};

/* Of a buffer with explicit boxes, only the stretch from the first box to the last is used. */
static struct sv_interval used_part(const struct sv_plan *plan, const struct sv_span *span)
{
    uintptr_t start = (uintptr_t)span->data;
    if (plan == NULL || !plan->is_explicit)
        return (struct sv_interval){ .start = start, .end = start + span->bytes };
    uint64_t first = plan->own->buffer_elements, element_bytes = sv_dtype_size(span->dtype);
    for (size_t i = 0; i < plan->own->count; i++)
        first = sv_min(first, plan->own->holdings[i].origin);
    return (struct sv_interval){ .start = start + first * element_bytes,
                                 .end = start + plan->own->buffer_elements * element_bytes };
}

static bool covers(const struct sv_interval *outer, const struct sv_interval *inner)
{
    return outer->start <= inner->start && inner->end <= outer->end;
}

static struct sv_interval **list_of(struct sv_node *node, const struct access *access)
{
    return access->writes ? &node->writes : &node->reads;
}

static void unlist(struct sv_node *node, struct access *access)
{
    if (access->is_listed)
        sv_intervals_remove(list_of(node, access), &access->interval);
    access->is_listed = false;
}

static int depend(struct sv_ordering *later, struct sv_ordering *earlier, bool feeds)
{
    struct dependency *dependency = malloc(sizeof(*dependency));
    if (dependency == NULL)
        return sv_fail_memory();
    *dependency = (struct dependency){ .earlier = earlier, .later = later, .feeds = feeds };
    LL_PREPEND2(earlier->dependents, dependency, next_dependent);
    DL_APPEND2(later->awaited, dependency, prev_awaited, next_awaited);
    return SV_OK;
}

/* Let an access stand in for one that its flight waits for, if all that would wait for that one
 * will wait for it. */
static bool replace(struct access *access, struct access *earlier)
{
    if ((earlier->writes && !access->writes) || !covers(&access->interval, &earlier->interval))
        return false;
    unlist(access->owner->flight->task->node, earlier);
    access->replaces = true;
    return true;
}

/* Wait for those in the list that overlap the access. */
static int follow_list(struct access *access, struct sv_interval *list)
{
    struct sv_ordering *ordering = access->owner;
    const struct sv_flight *flight = ordering->flight;
    struct sv_interval *found =
        sv_intervals_find(list, access->interval.start, access->interval.end);
    for (; found != NULL; found = found->next_found) {
        struct access *other = SV_CONTAINER_OF(found, struct access, interval);
        struct sv_ordering *earlier = other->owner;
        int status = depend(ordering, earlier, access == &ordering->accesses[INPUT]);
        /* A lead waits on its followers' behalf, so that a set's pulls find their version. */
        if (status == SV_OK && flight->lead != NULL && flight->lead->ordering != NULL &&
            earlier->flight != NULL && earlier->flight->task != flight->task)
            status = depend(flight->lead->ordering, earlier, false);
        if (status != SV_OK)
            return status;
        if (!replace(access, other))
            replace(&ordering->accesses[INPUT], other);
    }
    return SV_OK;
}

static bool is_empty(const struct access *access)
{
    return access->interval.start >= access->interval.end;
}

static struct sv_ordering *ordering_new(struct sv_flight *flight)
{
    struct sv_ordering *ordering = malloc(sizeof(*ordering));
    if (ordering == NULL)
        return NULL;
    /* No buffer lies at the top of the address space. */
    const struct sv_group *owner = flight->task->group;
    uintptr_t group = UINTPTR_MAX - 1 - (owner != NULL ? owner->sequence.id : 0);
    struct sv_interval of_group = { .start = group,
                                    .end = group + (flight->group_order != SV_ORDER_FREE) };
    *ordering = (struct sv_ordering){
        .flight = flight,
        .accesses = { [INPUT] = { .interval = used_part(flight->gives, &flight->in),
                                  .owner = ordering },
                      [OUTPUT] = { .interval = used_part(flight->takes, &flight->out),
                                   .owner = ordering,
                                   .writes = true },
                      [GROUP] = { .interval = of_group,
                                  .owner = ordering,
                                  .writes = flight->group_order == SV_ORDER_BARRIER } },
    };
    return ordering;
}

static void order_flight(struct sv_flight *flight)
{
    struct sv_node *node = flight->task->node;
    struct sv_ordering *ordering = flight->ordering = ordering_new(flight);
    if (ordering == NULL) {
        (void)sv_fail_memory();
        sv_flight_fail(flight);
        return;
    }
    struct access *accesses = ordering->accesses;
    for (struct access *access = accesses; access < accesses + ACCESS_COUNT; access++)
        if (!is_empty(access) && (follow_list(access, node->writes) != SV_OK ||
                                  (access->writes && follow_list(access, node->reads) != SV_OK)))
            sv_flight_fail(flight);
    bool is_in_place = covers(&accesses[OUTPUT].interval, &accesses[INPUT].interval);
    for (struct access *access = accesses + (is_in_place ? OUTPUT : INPUT);
         access < accesses + ACCESS_COUNT; access++) {
        access->is_listed = !is_empty(access);
        if (access->is_listed)
            sv_intervals_add(list_of(node, access), &access->interval);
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

/* Whether no flight of the task would wait for another. It may say false where that is unsure. */
static bool are_independent(const struct sv_task *task)
{
    struct range *ranges = task->count > 1 ? malloc(2 * task->count * sizeof(*ranges)) : NULL;
    if (ranges == NULL)
        return task->count <= 1;
    size_t count = 0;
    for (const struct sv_flight *flight = task->flights; flight < task->flights + task->count;
         flight++) {
        struct sv_interval in = used_part(flight->gives, &flight->in);
        struct sv_interval out = used_part(flight->takes, &flight->out);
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
    for (size_t i = 0; i < task->count; i++)
        if (!task->flights[i].is_done_with_buffers)
            order_flight(&task->flights[i]);
}

void sv_ordering_begin(struct sv_task *task)
{
    struct sv_node *node = task->node;
    if (node->unlisted != NULL)
        order_task(node->unlisted);
    bool is_alone = node->reads == NULL && node->writes == NULL && task->unended > 0;
    node->unlisted = is_alone && are_independent(task) ? task : NULL;
    if (node->unlisted == NULL)
        order_task(task);
}

bool sv_ordering_waits(const struct sv_ordering *ordering)
{
    return ordering != NULL && ordering->awaited != NULL;
}

/* They would send the peers whatever the buffer holds. All of them get the first cause. */
static void fail_readers(struct sv_ordering *failed)
{
    sv_fail_with(failed->flight->task->error);
    sv_error_prefix(sv_error_last(), "its input is the output of an earlier call, which failed");
    failed->next = NULL;
    for (struct sv_ordering *stack = failed; stack != NULL;) {
        const struct dependency *dependency = stack->dependents;
        stack = stack->next;
        for (; dependency != NULL; dependency = dependency->next_dependent) {
            struct sv_ordering *reader = dependency->later;
            if (!dependency->feeds || reader->flight == NULL || reader->flight->failed)
                continue;
            sv_flight_fail(reader->flight);
            LL_PREPEND(stack, reader);
        }
    }
}

/* Free an ordering that has ended and waits no more, and then those for which the same holds. */
static void retire(struct sv_node *node, struct sv_ordering *first)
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
            if (later->awaited == NULL && later->flight != NULL)
                sv_flight_wake(later->flight);
            else if (later->awaited == NULL)
                LL_PREPEND(stack, later);
        }
        for (int i = 0; i < ACCESS_COUNT; i++)
            unlist(node, &ordering->accesses[i]);
        free(ordering);
    }
}

void sv_ordering_end(struct sv_flight *flight)
{
    struct sv_ordering *ordering = flight->ordering;
    flight->is_done_with_buffers = true;
    if (ordering == NULL)
        return;
    if (flight->failed && ordering->dependents != NULL)
        fail_readers(ordering);
    flight->ordering = NULL;
    ordering->flight = NULL;
    if (ordering->awaited == NULL) {
        retire(flight->task->node, ordering);
        return;
    }
    for (int i = 0; i < ACCESS_COUNT; i++)
        if (!ordering->accesses[i].replaces)
            unlist(flight->task->node, &ordering->accesses[i]);
}

const struct sv_flight *sv_ordering_blocker(const struct sv_flight *flight)
{
    const struct sv_ordering *ordering = flight->ordering;
    if (ordering == NULL)
        return flight;
    while (ordering->awaited != NULL)
        ordering = ordering->awaited->earlier;
    return ordering->flight;
}
