/* Posting to the store: every item is checked and its buffers opened before any of them starts. */
#include <inttypes.h>

#include "ps/node/worker.h"
#include "src/base/opts.h"

/* Put a flight behind the call's first that does the same to its set. */
static int follow(struct sv_flight *flight)
{
    struct sv_sequence *set = flight->sequence->set;
    bool pushes = flight->action & SV_PUSH;
    if (set == flight->sequence)
        return SV_OK;
    if (pushes && flight->tensor->pushed_in_call == set->node->calls)
        return sv_fail(SV_EINVAL, "it is pushed twice in one version of \"%s\"", set->name);
    if (pushes)
        flight->tensor->pushed_in_call = set->node->calls;
    struct sv_flight *lead = set->leads[pushes];
    if (lead == NULL) {
        set->leads[pushes] = flight;
        return SV_OK;
    }
    if (lead->number != flight->number)
        return sv_fail(SV_EINVAL,
                       "it names version %" PRIu64 ", but \"%s\" of the same set names %" PRIu64
                       "; one call reads one version",
                       flight->number, lead->sequence->name, lead->number);
    sv_flight_follow(flight, lead);
    return SV_OK;
}

/* The array's stride is the size that the caller compiled. */
static int read_options(const struct sv_item *items, size_t index, struct sv_item *item)
{
    return sv_opts_read(item, (const char *)items + index * items->size, "SV_ITEM_INIT");
}

static int read_item(struct sv_task *task, const struct sv_item *items, size_t index)
{
    struct sv_item item = SV_ITEM_INIT;
    int status = read_options(items, index, &item);
    if (status == SV_OK && (item.tensor == NULL || item.tensor->sequence.node != task->node))
        status = sv_fail(SV_EINVAL, "its tensor is not one of this node's");
    if (status != SV_OK)
        return sv_fail_within("item %zu", index);
    struct sv_flight *flight = &task->flights[index];
    flight->tensor = item.tensor;
    flight->sequence = &item.tensor->sequence;
    flight->form = item.tensor->form;
    if (sv_sequence_check_live(flight->sequence) != SV_OK ||
        sv_flight_define(flight, &item) != SV_OK || follow(flight) != SV_OK)
        return sv_fail_within("cannot post \"%s\"", flight->sequence->name);
    return SV_OK;
}

static int check_whole(struct sv_flight *lead)
{
    const struct sv_set *set = sv_sequence_named_set(lead->sequence);
    const struct sv_node *node = set->sequence.node;
    lead->set_size = lead->followers_flying + 1;
    if (lead->set_size == set->tensor_count)
        return SV_OK;
    const struct sv_tensor *missing = node->tensors;
    while (missing->sequence.set != &set->sequence || missing->pushed_in_call == node->calls)
        missing = missing->hh.next;
    return sv_fail(SV_EINVAL,
                   "the call pushes %zu of the %zu tensors of the set \"%s\", and not \"%s\"; a "
                   "version is published whole",
                   lead->set_size, set->tensor_count, set->sequence.name, missing->sequence.name);
}

static int read_items(struct sv_task *task, const struct sv_item *items)
{
    int status = SV_OK;
    task->node->calls++;
    for (size_t i = 0; i < task->count && status == SV_OK; i++)
        status = read_item(task, items, i);
    for (size_t i = 0; i < task->count && task->flights[i].sequence != NULL; i++) {
        struct sv_sequence *set = task->flights[i].sequence->set;
        if (status == SV_OK && set->leads[true] != NULL)
            status = check_whole(set->leads[true]);
        set->leads[false] = set->leads[true] = NULL;
    }
    return status;
}

static bool has_gpu_memory(const struct sv_item *items, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        struct sv_item item = SV_ITEM_INIT;
        if (read_options(items, i, &item) == SV_OK && item.memory == SV_MEMORY_GPU)
            return true;
    }
    return false;
}

int sv_post(struct sv_node *node, const struct sv_item *items, size_t count, void *stream,
            struct sv_task **task_p)
{
    if (count > SV_MAX_ITEMS || (count > 0 && items == NULL))
        return sv_fail(SV_EINVAL, "sv_post takes an array of at most %d items, not %zu at %p",
                       SV_MAX_ITEMS, count, (const void *)items);
    struct sv_task *task = sv_task_new(node, count);
    if (task == NULL)
        return sv_fail_memory();
    sv_runtime_lock(node->member.runtime);
    int status = node->member.gpu != NULL && has_gpu_memory(items, count)
                     ? sv_runtime_await_streams(node->member.runtime)
                     : SV_OK;
    if (status == SV_OK)
        status = read_items(task, items);
    status = sv_task_start(task, status, stream, task_p);
    sv_tasks_unlock(node);
    return status;
}

static int post_one(struct sv_tensor *tensor, enum sv_action action, const void *in, void *out,
                    uint64_t bytes, struct sv_task **task_p)
{
    struct sv_item item = SV_ITEM_INIT;
    item.tensor = tensor;
    item.action = action;
    item.in = in;
    item.out = out;
    item.in_bytes = item.out_bytes = bytes;
    return sv_post(tensor->sequence.node, &item, 1, NULL, task_p);
}

int sv_push(struct sv_tensor *tensor, const void *in, uint64_t bytes, struct sv_task **task_p)
{
    return post_one(tensor, SV_PUSH, in, NULL, bytes, task_p);
}

int sv_assign(struct sv_tensor *tensor, const void *in, uint64_t bytes, struct sv_task **task_p)
{
    return post_one(tensor, SV_ASSIGN, in, NULL, bytes, task_p);
}

int sv_pull(struct sv_tensor *tensor, void *out, uint64_t bytes, struct sv_task **task_p)
{
    return post_one(tensor, SV_PULL, NULL, out, bytes, task_p);
}

int sv_push_pull(struct sv_tensor *tensor, const void *in, void *out, uint64_t bytes,
                 struct sv_task **task_p)
{
    return post_one(tensor, SV_PUSH_PULL, in, out, bytes, task_p);
}
