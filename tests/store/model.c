/* Defining, publishing, reading and checking a test's set. */
#include "tests/store/model.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* Buffers are of both kinds, since vans reach them differently. */
static bool is_plain(size_t index)
{
    return index % 2 == 1;
}

static void name_tensor(size_t index, char name[32])
{
    snprintf(name, 32, "layer.%zu", index);
}

static void take_up(struct model *model, struct sv_tensor *tensor, enum sv_action action)
{
    size_t index = model->count++;
    struct model_part *part = &model->parts[index];
    struct sv_tensor_opts opts = SV_TENSOR_OPTS_INIT;
    char name[32];
    name_tensor(index, name);
    ck_assert_str_eq(sv_tensor_name(tensor), name);
    assert_ok(sv_tensor_describe(tensor, &opts));
    ck_assert(opts.dtype == SV_INT32 && opts.axes == 2 && opts.set == model->set);
    part->local.size = sizeof(part->local);
    part->columns = opts.shape[1];
    assert_ok(sv_layout_local(model->layout, 2, opts.shape, model->worker->rank, &part->local));

    uint64_t bytes = part->local.elements * sizeof(*part->data);
    void *data = is_plain(index) ? malloc(bytes) : NULL;
    if (data == NULL)
        assert_ok(sv_alloc(model->worker->node, SV_MEMORY_HOST, bytes, &data));
    part->data = data;
    struct sv_item item = SV_ITEM_INIT;
    item.tensor = tensor;
    item.action = action;
    if (action == SV_PUSH) {
        item.in = data;
        item.in_bytes = bytes;
        item.in_layout = model->layout;
    } else {
        item.out = data;
        item.out_bytes = bytes;
        item.out_layout = model->layout;
    }
    model->items[index] = item;
}

/* That of the first element in one of the part's rows; the others count up from it. */
static uint32_t row_value(const struct model *model, size_t index, uint64_t row, uint64_t version)
{
    const struct model_part *part = &model->parts[index];
    return (uint32_t)(version * 2654435761U + index * 100000007 +
                      (part->local.start[0] + row) * part->columns + part->local.start[1]);
}

void model_add_tensor(struct model *model, const struct model_plan *plan)
{
    uint64_t index = model->count, side = plan->large_side > 0 ? plan->large_side : 311;
    uint64_t small[] = { 3 + index, 5 + 9 * index }, large[] = { side, side + index };
    struct sv_tensor_opts opts = SV_TENSOR_OPTS_INIT;
    opts.dtype = SV_INT32;
    opts.axes = 2;
    opts.shape = index % 7 == 3 ? large : small;
    opts.set = model->set;
    char name[32];
    name_tensor(index, name);
    struct sv_tensor *tensor;
    assert_ok(sv_tensor_open(model->worker->node, name, &opts, &tensor));
    take_up(model, tensor, SV_PUSH);
}

void model_define(struct model *model, struct worker *worker, const struct model_plan *plan)
{
    *model = (struct model){ .worker = worker };
    struct sv_set_opts opts = SV_SET_OPTS_INIT;
    opts.keep = plan->keep;
    opts.lease_ms = plan->lease_ms;
    assert_ok(sv_set_open(worker->node, "model", &opts, &model->set));
    assert_ok(sv_layout_parse("0,1:S0", &model->layout));
    job_tensor(worker, "not in the set", SV_INT32, 1, 1);
    for (int i = 0; i < plan->tensors; i++)
        model_add_tensor(model, plan);
}

struct sv_task *model_start_publish(struct model *model, uint64_t version)
{
    for (size_t index = 0; index < model->count; index++) {
        const uint64_t *shape = model->parts[index].local.shape;
        uint32_t *at = model->parts[index].data;
        for (uint64_t row = 0; row < shape[0]; row++)
            for (uint32_t i = 0, first = row_value(model, index, row, version); i < shape[1]; i++)
                *at++ = first + i;
    }
    struct sv_task *task;
    assert_ok(sv_post(model->worker->node, model->items, model->count, NULL, &task));
    return task;
}

void model_publish(struct model *model, uint64_t version)
{
    struct sv_task *task = model_start_publish(model, version);
    assert_ok(sv_task_wait(task, SV_WAIT_DEFAULT));
    ck_assert_uint_eq(sv_task_version(task, model->count - 1), version);
    sv_task_free(task);
}

void model_find(struct model *model, struct worker *worker)
{
    *model = (struct model){ .worker = worker };
    assert_ok(sv_set_open(worker->node, "model", NULL, &model->set));
    assert_ok(sv_group_open(worker->node, NULL, 0, &model->group));
    assert_ok(sv_layout_parse(worker->workers == 1 ? "0:S1" : "0,1:S1", &model->layout));
}

void model_list(struct model *model)
{
    struct sv_tensor *tensors[MODEL_MAX_TENSORS];
    size_t count;
    assert_ok(sv_node_tensors(model->worker->node, model->set, tensors, MODEL_MAX_TENSORS, &count));
    ck_assert_uint_le(count, MODEL_MAX_TENSORS);
    for (size_t i = 0; i < count; i++) {
        if (i == model->count)
            take_up(model, tensors[i], SV_PULL);
        ck_assert_ptr_eq(model->items[i].tensor, tensors[i]);
    }
}

uint64_t model_acquire(struct model *model, uint64_t newer_than)
{
    uint64_t version;
    assert_ok(sv_set_acquire(model->set, model->group, newer_than, SV_WAIT_DEFAULT, &version));
    ck_assert_uint_gt(version, newer_than);
    return version;
}

struct sv_task *model_start_pull(struct model *model, uint64_t version)
{
    for (size_t i = 0; i < model->count; i++) {
        model->items[i].version = version;
        memset(model->items[i].out, 0, model->items[i].out_bytes);
    }
    struct sv_task *task;
    assert_ok(sv_post(model->worker->node, model->items, model->count, NULL, &task));
    return task;
}

void model_check(const struct model *model, uint64_t version)
{
    ck_assert_uint_gt(model->count, 0);
    for (size_t index = 0; index < model->count; index++) {
        const uint64_t *shape = model->parts[index].local.shape;
        const uint32_t *at = model->parts[index].data;
        for (uint64_t row = 0; row < shape[0]; row++)
            for (uint32_t i = 0, first = row_value(model, index, row, version); i < shape[1]; i++)
                if (*at++ != first + i)
                    ck_abort_msg("tensor %zu at %" PRIu64 ", %u is not of version %" PRIu64, index,
                                 row, i, version);
    }
}

uint64_t model_read(struct model *model, uint64_t version)
{
    struct sv_task *task = model_start_pull(model, version);
    assert_ok(sv_task_wait(task, SV_WAIT_DEFAULT));
    if (version == SV_VERSION_NEWEST)
        version = sv_task_version(task, 0);
    ck_assert_uint_eq(sv_task_version(task, model->count - 1), version);
    sv_task_free(task);
    model_check(model, version);
    return version;
}

void model_close(struct model *model)
{
    for (size_t i = 0; i < model->count; i++)
        if (is_plain(i))
            free(model->parts[i].data);
    sv_layout_free(model->layout);
}
