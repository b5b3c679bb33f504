/* Reading ordered items of GPU memory, which ps/collective runs.
 *
 * An item is a collective of its writers if its two layouts are those of one, and it converts
 * nothing. Every writer must find the same, so only the layouts and the types decide. Any other
 * item becomes a model, from which a round of host memory can be made again and again. */
#include <stdlib.h>
#include <string.h>

#include "ps/store/client/internal.h"
#include "src/base/dtype.h"

struct sv_round_model {
    struct sv_sharding sharding;
    struct sv_item item;           /* without its tensor and layouts, which may be gone */
    struct sv_view *gives, *takes; /* its own */
};

/* --- Which collective an item is --- */

/* The tensor's elements that a buffer has, if it has adjacent ones and nothing else. */
static bool is_one_range(const struct sv_holdings *holdings, const struct sv_shape *shape,
                         struct sv_range *range)
{
    *range = (struct sv_range){ 0 };
    if (holdings->count == 0)
        return !holdings->takes_identity;
    const struct sv_holding *holding = holdings->holdings;
    uint64_t last[SV_MAX_AXES], elements = 1;
    for (uint64_t axis = 0; axis < shape->axes; axis++) {
        last[axis] = holding->box.start[axis] + holding->box.size[axis] - 1;
        elements *= holding->box.size[axis];
    }
    uint64_t first = sv_shape_index(shape, holding->box.start);
    *range = (struct sv_range){ first + holding->range.first, holding->range.count };
    return holding->dense && sv_shape_index(shape, last) - first + 1 == elements &&
           holding->origin + holding->range.first == 0 && holdings->buffer_elements == range->count;
}

static int find_holder(const struct sv_round *round, const struct sv_layout *layout,
                       struct sv_view *view)
{
    const struct sv_sequence *sequence = round->sequence;
    const struct sv_shape *shape = &round->sharding.shape;
    uint64_t elements = sv_shape_elements(shape), writers = (uint64_t)sequence->writer_count;
    uint64_t wholes = 0, empties = 0, rows = 0;
    for (int i = 0; i < sequence->writer_count && !view->is_explicit; i++) {
        struct sv_holdings *holdings;
        SV_TRY(sv_layout_holdings(layout, shape,
                                  sequence->writers != NULL ? sequence->writers[i] : i,
                                  view->direction, &holdings));
        struct sv_range range;
        if (is_one_range(holdings, shape, &range)) {
            empties += range.count == 0;
            wholes += range.count == elements;
            rows += range.count * writers == elements && range.first == (uint64_t)i * range.count;
            view->root = range.count == elements ? i : view->root;
        }
        free(holdings);
    }
    if (view->direction == SV_GIVES && view->op != SV_OP_COPY)
        view->holder = wholes == writers && view->terms == writers ? SV_TERMS : SV_NOBODY;
    else if (view->direction == SV_TAKES && wholes == writers)
        view->holder = SV_ALL;
    else if (wholes == 1 && empties == writers - 1)
        view->holder = SV_ROOT;
    else
        view->holder = rows == writers ? SV_ROWS : SV_NOBODY;
    return SV_OK;
}

static int note_holder(const struct sv_round *round, const struct sv_layout *layout,
                       struct sv_view *view)
{
    if (layout == NULL)
        view->holder = view->direction == SV_TAKES ? SV_ALL
                       : view->op != SV_OP_COPY    ? SV_TERMS
                                                   : SV_ROOT;
    else if (!view->has_holder)
        SV_TRY(find_holder(round, layout, view));
    view->has_holder = true;
    return SV_OK;
}

static bool find_collective(const struct sv_round *round, struct sv_collective *collective)
{
    static const enum sv_collective_kind kinds[] = { SV_ALL_REDUCE, SV_REDUCE_SCATTER,
                                                     SV_ALL_GATHER, SV_BROADCAST,
                                                     SV_REDUCE,     SV_SCATTER,
                                                     SV_GATHER };
    const struct sv_view *gives = round->gives, *takes = round->takes;
    enum sv_dtype dtype = round->sharding.dtype;
    if (round->in.dtype != dtype || round->out.dtype != dtype ||
        (round->wire_dtype != SV_UNSET && round->wire_dtype != (int)dtype))
        return false;
    for (size_t i = 0; i < SV_COUNT_OF(kinds); i++) {
        const struct sv_recipe *recipe = sv_recipe_of(kinds[i]);
        if (recipe->in != gives->holder || recipe->out != takes->holder)
            continue;
        collective->kind = kinds[i];
        collective->dtype = dtype;
        collective->op = recipe->in == SV_TERMS ? gives->op : SV_OP_SUM;
        collective->peer = recipe->in == SV_ROOT    ? gives->root
                           : recipe->out == SV_ROOT ? takes->root
                                                    : 0;
        collective->count = round->sharding.blocks.elements /
                            (recipe->member_axes > 0 ? (uint64_t)round->sequence->writer_count : 1);
        return true;
    }
    return false;
}

/* --- Models --- */

static int copy_view(const struct sv_view *view, struct sv_view **copy_p)
{
    size_t bytes = sizeof(*view->own) + view->own->count * sizeof(view->own->holdings[0]);
    SV_TRY(sv_calloc(copy_p, 1));
    struct sv_view *copy = *copy_p;
    *copy = *view;
    copy->users = 1;
    copy->next = NULL;
    copy->own = malloc(bytes);
    if (copy->own == NULL)
        return sv_fail_memory();
    memcpy(copy->own, view->own, bytes);
    return SV_OK;
}

void sv_round_model_free(struct sv_round_model *model)
{
    if (model == NULL)
        return;
    sv_view_put(model->gives);
    sv_view_put(model->takes);
    free(model);
}

static int make_model(const struct sv_round *round, const struct sv_item *item,
                      struct sv_ordered *ordered)
{
    ordered->in = sv_view_used_part(round->gives, &round->in);
    ordered->out = sv_view_used_part(round->takes, &round->out);
    if (round->gives->own->count == 0)
        ordered->in.end = ordered->in.start;
    ordered->collective.dtype = round->out.dtype;
    ordered->agreement = round->gives->agreement;
    SV_TRY(sv_calloc(&ordered->model, 1));
    struct sv_round_model *model = ordered->model;
    model->sharding = round->sharding;
    model->item = (struct sv_item)SV_ITEM_INIT;
    model->item.in_bytes = ordered->in.end - (uintptr_t)item->in;
    model->item.out_bytes = ordered->out.end - (uintptr_t)item->out;
    model->item.in_dtype = item->in_dtype;
    model->item.out_dtype = item->out_dtype;
    model->item.wire_dtype = item->wire_dtype;
    SV_TRY(copy_view(round->gives, &model->gives));
    return copy_view(round->takes, &model->takes);
}

int sv_round_model_define(struct sv_operation *operation, const struct sv_round_model *model,
                          struct sv_round_spec spec, const void *in, void *out)
{
    struct sv_item item = model->item;
    item.in = in;
    item.out = out;
    spec.sharding = &model->sharding;
    spec.gives = model->gives;
    spec.takes = model->takes;
    spec.recipe = sv_recipe_of(SV_ALL_REDUCE); /* whose route suits any boxes */
    return sv_round_define(operation, &spec, &item);
}

/* A box as it lies in its buffer, in bytes: its runs, repeated along axes of rising strides. */
struct lattice {
    uint64_t run_bytes, axes;
    struct repeat {
        uint64_t size, stride;
    } repeats[SV_MAX_AXES];
};

static int compare_strides(const void *left, const void *right)
{
    const struct repeat *a = left, *b = right;
    return (a->stride > b->stride) - (a->stride < b->stride);
}

static struct lattice lattice_of(const struct sv_holding *holding, uint64_t axes,
                                 uint64_t element_bytes)
{
    struct repeat given[SV_MAX_AXES];
    for (uint64_t axis = 0; axis < axes; axis++)
        given[axis] =
            (struct repeat){ holding->box.size[axis], holding->strides[axis] * element_bytes };
    qsort(given, axes, sizeof(*given), compare_strides);
    struct lattice lattice = { .run_bytes = element_bytes };
    for (const struct repeat *next = given; next < given + axes; next++) {
        struct repeat *last = &lattice.repeats[sv_max(lattice.axes, 1) - 1];
        if (lattice.axes == 0 && next->stride == lattice.run_bytes)
            lattice.run_bytes *= next->size;
        else if (lattice.axes > 0 && next->stride == last->size * last->stride)
            last->size *= next->size;
        else if (next->size > 1)
            lattice.repeats[lattice.axes++] = *next;
    }
    return lattice;
}

static void visit_lattice(const struct lattice *lattice, uint64_t axes, uint64_t offset,
                          sv_runs_visitor *visit, void *context)
{
    struct repeat outer =
        axes > 0 ? lattice->repeats[axes - 1] : (struct repeat){ 1, lattice->run_bytes };
    if (axes <= 1) {
        visit(context, (struct sv_runs){ offset, lattice->run_bytes, outer.size, outer.stride });
        return;
    }
    for (uint64_t i = 0; i < outer.size; i++)
        visit_lattice(lattice, axes - 1, offset + i * outer.stride, visit, context);
}

void sv_round_model_visit_output(const struct sv_round_model *model, sv_runs_visitor *visit,
                                 void *context)
{
    const struct sv_holdings *own = model->takes->own;
    uint64_t bytes = model->item.out_bytes;
    if (!model->takes->is_explicit) {
        visit(context, (struct sv_runs){ 0, bytes, 1, bytes });
        return;
    }
    int dtype =
        model->item.out_dtype != SV_UNSET ? model->item.out_dtype : (int)model->sharding.dtype;
    uint64_t element_bytes = sv_dtype_size((enum sv_dtype)dtype);
    for (const struct sv_holding *holding = own->holdings; holding < own->holdings + own->count;
         holding++) {
        struct lattice lattice = lattice_of(holding, model->sharding.shape.axes, element_bytes);
        visit_lattice(&lattice, lattice.axes, holding->origin * element_bytes, visit, context);
    }
}

/* --- Reading a call's items --- */

static int describe(struct sv_round *round, const struct sv_item *item, struct sv_ordered *ordered)
{
    struct sv_sequence *sequence = &item->tensor->sequence;
    *ordered = (struct sv_ordered){ .name = sequence->name,
                                    .tensor = (uint32_t)sequence->id,
                                    .writers = sequence->writers,
                                    .writer_count = sequence->writer_count,
                                    .writers_hash = sequence->lane,
                                    .collective = SV_COLLECTIVE_INIT };
    ordered->collective.memory = SV_MEMORY_GPU;
    ordered->collective.in = item->in;
    ordered->collective.out = item->out;
    SV_TRY(sv_sequence_check_live(sequence));
    SV_TRY(sv_round_check(
        round, &(struct sv_round_spec){ sequence, .sharding = &item->tensor->sharding }, item));
    SV_TRY(note_holder(round, item->in_layout, round->gives));
    SV_TRY(note_holder(round, item->out_layout, round->takes));
    return find_collective(round, &ordered->collective) ? SV_OK : make_model(round, item, ordered);
}

int sv_ordered_read(struct sv_store *store, const struct sv_item *items, size_t index,
                    struct sv_ordered *ordered)
{
    struct sv_item item;
    SV_TRY(sv_item_read(store, items, index, &item));
    struct sv_round round = { .tensor = item.tensor };
    int status = describe(&round, &item, ordered);
    sv_view_put(round.gives);
    sv_view_put(round.takes);
    return status == SV_OK ? SV_OK
                           : sv_fail_within("cannot post \"%s\"", item.tensor->sequence.name);
}

/* The one who lacks a GPU gives host memory, and so all take the servers' way. */
static bool writers_have_gpus(struct sv_sequence *sequence)
{
    const struct sv_member *member = sequence->store->member;
    uint64_t mark = sv_epoch_current(member) + 1;
    bool all_have = sequence->world == member->world;
    for (int i = 0; i < sequence->writer_count && all_have && sequence->gpus_seen != mark; i++) {
        int rank = sequence->writers != NULL ? sequence->writers[i] : i;
        all_have = sv_peer_info(sv_member_worker(member, rank))->gpu != NULL;
    }
    sequence->gpus_seen = all_have ? mark : 0;
    return all_have;
}

int sv_ordered_detect(struct sv_store *store, const struct sv_item *items, size_t count,
                      bool *are_ordered_p)
{
    size_t ordered = 0;
    *are_ordered_p = false;
    if (store->member->gpu == NULL || items == NULL || count > SV_MAX_ITEMS)
        return SV_OK;
    for (size_t i = 0; i < count; i++) {
        struct sv_item item;
        SV_TRY(sv_item_read(store, items, i, &item));
        if (!item.ordered || item.memory != SV_MEMORY_GPU)
            continue;
        SV_LOCK_GUARD(store->member->runtime);
        ordered += writers_have_gpus(&item.tensor->sequence);
    }
    *are_ordered_p = ordered > 0;
    if (ordered > 0 && ordered < count)
        return sv_fail(SV_EINVAL, "ordered items of GPU memory need a call of their own, and this "
                                  "one has other items too");
    return SV_OK;
}

const char *sv_store_name_of(const struct sv_store *store, uint32_t tensor)
{
    const struct sv_sequence *sequence;
    DL_FOREACH(store->tensors.all, sequence)
        if (sequence->id == tensor)
            return sequence->name;
    return NULL;
}
