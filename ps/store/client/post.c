/* Posting to the store: every item is checked and its buffers opened before any of them starts. */
#include "ps/store/client/internal.h"
#include "src/base/opts.h"

/* The rounds of one call that do the same to a set have one parent. */
static int give_parent(struct sv_round *round, uint64_t version)
{
    struct sv_sequence *sequence = round->sequence;
    struct sv_set *set = sv_sequence_named_set(sequence);
    struct sv_operation *own_parent = NULL;
    bool pushes = round->action & SV_PUSH;
    if (set != NULL && pushes && sequence->visit == sequence->store->visit)
        return sv_fail(SV_EINVAL, "it is pushed twice in one version of \"%s\"",
                       set->sequence.name);
    if (pushes)
        sequence->visit = sequence->store->visit;
    return sv_version_adopt_round(round, version,
                                  set != NULL ? &set->parents[pushes] : &own_parent);
}

/* The array's stride is the size that the caller compiled. */
static int read_options(const struct sv_item *items, size_t index, struct sv_item *item)
{
    return sv_opts_read(item, (const char *)items + index * items->size, "SV_ITEM_INIT");
}

int sv_item_read(const struct sv_store *store, const struct sv_item *items, size_t index,
                 struct sv_item *item)
{
    *item = (struct sv_item)SV_ITEM_INIT;
    int status = read_options(items, index, item);
    if (status == SV_OK && (item->tensor == NULL || item->tensor->sequence.store != store))
        status = sv_fail(SV_EINVAL, "its tensor is not one of this node's");
    return status == SV_OK ? SV_OK : sv_fail_within("item %zu", index);
}

static int read_item(struct sv_store *store, struct sv_round *round, const struct sv_item *items,
                     size_t index)
{
    struct sv_item item;
    SV_TRY(sv_item_read(store, items, index, &item));
    struct sv_sequence *sequence = &item.tensor->sequence;
    struct sv_round_spec spec = { sequence, &item.tensor->sharding, .scope = &sequence->scope };
    round->tensor = item.tensor;
    if (sv_sequence_check_live(sequence) != SV_OK ||
        sv_round_define(&round->operation, &spec, &item) != SV_OK ||
        (sv_sequence_is_stored(sequence) && give_parent(round, item.version) != SV_OK))
        return sv_fail_within("cannot post \"%s\"", sequence->name);
    return SV_OK;
}

static int check_whole(const struct sv_set *set)
{
    const struct sv_store *store = set->sequence.store;
    size_t count = 0;
    for (const struct sv_operation *push = sv_operation_first_child(set->parents[true]);
         push != NULL; push = sv_operation_next_child(push))
        count++;
    if (count == set->tensor_count)
        return SV_OK;
    const struct sv_sequence *missing;
    SV_DICT_EACH(missing, &store->tensors.by_name)
        if (missing->set == &set->sequence && missing->visit != store->visit)
            break;
    return sv_fail(SV_EINVAL,
                   "the call pushes %zu of the %zu tensors of the set \"%s\", and not \"%s\"; a "
                   "version is published whole",
                   count, set->tensor_count, set->sequence.name,
                   missing != NULL ? missing->name : "");
}

static int read_items(struct sv_store *store, struct sv_task *task, const struct sv_item *items,
                      size_t count)
{
    int status = SV_OK;
    store->visit++;
    for (size_t i = 0; i < count && status == SV_OK; i++)
        status = read_item(store, sv_task_item(task, i), items, i);
    for (size_t i = 0; i < count && store->sets.all != NULL; i++) {
        const struct sv_round *round = sv_task_item(task, i);
        struct sv_set *set =
            round->sequence != NULL ? sv_sequence_named_set(round->sequence) : NULL;
        if (status == SV_OK && set != NULL && set->parents[true] != NULL)
            status = check_whole(set);
        if (set != NULL)
            set->parents[false] = set->parents[true] = NULL;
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

int sv_store_post(struct sv_store *store, const struct sv_item *items, size_t count, void *stream,
                  struct sv_task **task_p)
{
    if (count > SV_MAX_ITEMS || (count > 0 && items == NULL))
        return sv_fail(SV_EINVAL, "sv_post takes an array of at most %d items, not %zu at %p",
                       SV_MAX_ITEMS, count, (const void *)items);
    struct sv_task *task = sv_task_new(store->tasks, &sv_round_ops, count);
    if (task == NULL)
        return sv_fail_memory();
    sv_runtime_lock(store->member->runtime);
    int status = store->member->gpu != NULL && has_gpu_memory(items, count)
                     ? sv_runtime_await_streams(store->member->runtime)
                     : SV_OK;
    if (status == SV_OK)
        status = read_items(store, task, items, count);
    status = sv_task_start(task, status, stream, task_p);
    sv_tasks_unlock(store->tasks);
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
    return sv_store_post(tensor->sequence.store, &item, 1, NULL, task_p);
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
