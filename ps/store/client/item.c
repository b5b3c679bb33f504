/* Checking one item of a call, and opening its buffers. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "ps/store/client/internal.h"
#include "src/base/dtype.h"

static int check_dtype(const struct sv_round *round, const char *which, int dtype)
{
    enum sv_dtype own = round->sharding.dtype;
    if (dtype == SV_UNSET ||
        sv_dtype_accumulator((enum sv_dtype)dtype) == sv_dtype_accumulator(own))
        return SV_OK;
    return sv_fail(SV_EINVAL, "%s_dtype is %s, which %s does not convert to or from", which,
                   sv_dtype_name((enum sv_dtype)dtype), sv_dtype_name(own));
}

static int check_has_op(enum sv_dtype dtype, enum sv_op op)
{
    if (sv_dtype_has_op(dtype, op))
        return SV_OK;
    if (sv_op_is_bitwise(op))
        return sv_fail(SV_EINVAL, "%s has no %s; bitwise ops take integers and bool",
                       sv_dtype_name(dtype), sv_op_name(op));
    return sv_fail(SV_EINVAL, "%s can be moved but has no %s; use SV_OP_COPY", sv_dtype_name(dtype),
                   sv_op_name(op));
}

static int check_buffer(const struct sv_round *round, const char *which, const struct sv_view *view,
                        const struct sv_span *span)
{
    const struct sv_member *member = round->sequence->store->member;
    uint64_t alignment = sv_dtype_size(span->dtype), needed;
    if (__builtin_mul_overflow(view->own->buffer_elements, alignment, &needed))
        needed = UINT64_MAX;
    char shape[SV_SHAPE_TEXT_BYTES];
    if (view->is_explicit ? span->bytes < needed : span->bytes != needed)
        return sv_fail(
            SV_EINVAL, "%s has %" PRIu64 " bytes, but %s %s as %s takes %" PRIu64 " on rank %d",
            which, span->bytes, sv_dtype_name(span->dtype),
            sv_shape_format(&round->sharding.shape, shape), view->text, needed, member->rank);
    if (span->bytes == 0)
        return SV_OK;
    if (span->data == NULL || (uintptr_t)span->data % alignment != 0)
        return sv_fail(SV_EINVAL, "%s is %p; it must be a buffer aligned to %" PRIu64 " bytes",
                       which, (void *)span->data, alignment);
    return sv_memory_check(member->gpu, "item", which, span->data, span->bytes, round->on_gpu);
}

static int define_side(struct sv_round *round, const struct sv_round_spec *spec,
                       const struct sv_item *item, enum sv_direction direction)
{
    bool gives = direction == SV_GIVES;
    const char *which = gives ? "in" : "out";
    struct sv_span *span = gives ? &round->in : &round->out;
    struct sv_view **view = gives ? &round->gives : &round->takes;
    int dtype = gives ? item->in_dtype : item->out_dtype;
    *span = (struct sv_span){ .data = gives ? (char *)item->in : item->out,
                              .bytes = gives ? item->in_bytes : item->out_bytes,
                              .dtype = dtype != SV_UNSET ? (enum sv_dtype)dtype
                                                         : round->sharding.dtype };
    /* A lone writer may leave the op alone, also for a dtype that has no sum. */
    bool only_moves = round->sequence->writer_count <= 1 && !sv_op_is_bitwise(item->op) &&
                      !sv_dtype_has_arithmetic(round->sharding.dtype);
    bool has_terms = gives && !round->assigns && !only_moves;
    enum sv_op op = has_terms ? item->op : SV_OP_COPY;
    SV_TRY(check_dtype(round, which, dtype));
    struct sv_view *given = gives ? spec->gives : spec->takes;
    if (given != NULL) {
        given->users++;
        *view = given;
    } else {
        SV_TRY(sv_view_get(round, gives ? item->in_layout : item->out_layout, op, direction, view));
    }
    SV_TRY(check_has_op(round->sharding.dtype, (*view)->op));
    return spec->region != NULL ? SV_OK : check_buffer(round, which, *view, span);
}

/* SV_OP_SUM is also what an item has whose op was left alone. */
static int check_op(const struct sv_round *round, const struct sv_item *item)
{
    if ((unsigned)item->op >= SV_OP_COUNT)
        return sv_fail(SV_EINVAL, "%d is not an op", (int)item->op);
    if (item->op == SV_OP_SUM)
        return SV_OK;
    const struct sv_layout_facts *facts =
        item->in_layout != NULL ? sv_layout_facts(item->in_layout) : NULL;
    if (facts != NULL && item->op != facts->op)
        return sv_fail(SV_EINVAL, "op is %s, but the layout %s has %s; give the op in the layout",
                       sv_op_name(item->op), facts->text, sv_op_name(facts->op));
    if (facts == NULL && round->assigns && item->op != SV_OP_COPY)
        return sv_fail(SV_EINVAL, "op is %s, but an assign copies unless its layout is partial",
                       sv_op_name(item->op));
    return SV_OK;
}

static int define_push(struct sv_round *round, const struct sv_round_spec *spec,
                       const struct sv_item *item)
{
    SV_TRY(sv_sequence_check_writer(round->sequence));
    const struct sv_store *store = round->sequence->store;
    if (sv_sequence_is_stored(round->sequence) && sv_queues_paused(store->tasks) == SV_PAUSE_ALL)
        return sv_fail(SV_EINVAL, "a load is under way; wait for it first");
    SV_TRY(sv_epoch_check_may_push(store->member, round->sequence->writer_count > 1));
    if (sv_round_steps(round))
        round->hyper = round->tensor->hyper;
    SV_TRY(check_op(round, item));
    round->wire_dtype = item->wire_dtype;
    SV_TRY(check_dtype(round, "wire", item->wire_dtype));
    return define_side(round, spec, item, SV_GIVES);
}

/* Where the tensor's first element would be, if the buffer went on that far. */
static uintptr_t origin_of(const struct sv_round *round, const struct sv_holding *holding,
                           const struct sv_span *span)
{
    uint64_t origin = holding->origin;
    for (uint64_t axis = 0; axis < round->sharding.shape.axes; axis++)
        origin -= holding->box.start[axis] * holding->strides[axis];
    return (uintptr_t)span->data + origin * sv_dtype_size(span->dtype);
}

static bool contains(const struct sv_box *outer, const struct sv_box *inner, uint64_t axes)
{
    for (uint64_t axis = 0; axis < axes; axis++)
        if (inner->start[axis] < outer->start[axis] ||
            inner->start[axis] + inner->size[axis] > outer->start[axis] + outer->size[axis])
            return false;
    return true;
}

/* Whether a chunk's output can only land on that same chunk's input. */
static bool same_elements(const struct sv_round *round)
{
    const struct sv_holdings *in = round->gives->own, *out = round->takes->own;
    if (in->count == 0 || out->count == 0)
        return true;
    if (round->in.dtype != round->out.dtype)
        return false;
    if (in->count > 1 || out->count > 1)
        return round->in.data == round->out.data &&
               round->gives->identity == round->takes->identity;
    const struct sv_holding *a = in->holdings, *b = out->holdings;
    uint64_t axes = round->sharding.shape.axes, whole[SV_MAX_AXES];
    sv_shape_strides(&round->sharding.shape, 1, whole);
    /* Strides give distinct addresses only within their own box, unless they are the tensor's. */
    return memcmp(a->strides, b->strides, axes * sizeof(uint64_t)) == 0 &&
           origin_of(round, a, &round->in) == origin_of(round, b, &round->out) &&
           (contains(&a->box, &b->box, axes) || contains(&b->box, &a->box, axes) ||
            memcmp(a->strides, whole, axes * sizeof(uint64_t)) == 0);
}

static int open_span(const struct sv_round *round, struct sv_region *own, struct sv_span *span)
{
    if (own == NULL)
        return sv_span_open(round->sequence->store->member->buffers, span, round->on_gpu,
                            span == &round->in);
    span->region = own;
    span->offset = (uint64_t)(span->data - own->base);
    span->borrows_region = true;
    return SV_OK;
}

static int open_buffers(struct sv_round *round, struct sv_region *own)
{
    struct sv_span *in = &round->in, *out = &round->out;
    if (round->action & SV_PULL)
        SV_TRY(open_span(round, own, out));
    bool one_buffer = out->region != NULL && in->data == out->data && in->bytes == out->bytes;
    if (!(round->action & SV_PUSH) || one_buffer)
        return SV_OK;
    return open_span(round, own, in);
}

struct sv_address_range sv_view_used_part(const struct sv_view *view, const struct sv_span *span)
{
    uintptr_t start = (uintptr_t)span->data;
    if (view == NULL || !view->is_explicit)
        return (struct sv_address_range){ start, start + span->bytes };
    uint64_t first = view->own->buffer_elements, element_bytes = sv_dtype_size(span->dtype);
    for (size_t i = 0; i < view->own->count; i++)
        first = sv_min(first, view->own->holdings[i].origin);
    return (struct sv_address_range){ start + first * element_bytes,
                                      start + view->own->buffer_elements * element_bytes };
}

static int check_item(const struct sv_round *round, const struct sv_item *item)
{
    if (item->action < SV_PUSH || item->action > SV_ASSIGN)
        return sv_fail(SV_EINVAL, "%d is not an action", (int)item->action);
    if (item->memory != SV_MEMORY_HOST && item->memory != SV_MEMORY_GPU)
        return sv_fail(SV_EINVAL, "%d is not a kind of memory", (int)item->memory);
    if ((item->action == SV_PULL || item->action == SV_ASSIGN) &&
        !sv_sequence_is_stored(round->sequence))
        return sv_fail(SV_EINVAL, "with keep 0 nothing is stored; use push_pull, or raise keep");
    if (item->ordered && item->action != SV_PUSH_PULL)
        return sv_fail(SV_EINVAL, "only a push_pull can be ordered");
    if (item->ordered && sv_sequence_is_stored(round->sequence))
        return sv_fail(SV_EINVAL, "a stored tensor's push_pull cannot be ordered; open it with "
                                  "keep 0");
    if (round->sequence->owner != NULL && item->version != SV_VERSION_DEFAULT)
        return sv_fail(SV_EINVAL, "an optimizer's state has no versions");
    if (item->action != SV_PULL && item->version != SV_VERSION_DEFAULT)
        return sv_fail(SV_EINVAL, "only a pull can name a version");
    return SV_OK;
}

int sv_round_check(struct sv_round *round, const struct sv_round_spec *spec,
                   const struct sv_item *item)
{
    round->sequence = spec->sequence;
    round->sharding = *spec->sharding;
    round->label = spec->label;
    round->weight = spec->weight;
    round->is_unmet = spec->is_unmet;
    round->sender = spec->is_receive ? spec->sender : SV_UNSET;
    round->assigns = item->action == SV_ASSIGN;
    round->action = round->assigns ? SV_PUSH : item->action;
    round->on_gpu = item->memory == SV_MEMORY_GPU;
    round->wire_dtype = SV_UNSET;
    SV_TRY(check_item(round, item));
    if (round->action & SV_PUSH)
        SV_TRY(define_push(round, spec, item));
    if (round->action & SV_PULL)
        SV_TRY(define_side(round, spec, item, SV_TAKES));
    const struct sv_span *in = &round->in, *out = &round->out;
    if (round->action == SV_PUSH_PULL &&
        sv_ranges_overlap(in->data, in->bytes, out->data, out->bytes) && !same_elements(round))
        return sv_fail(SV_EINVAL, "in and out overlap; they must be apart, or have the same "
                                  "elements at the same addresses");
    return SV_OK;
}

int sv_round_define(struct sv_operation *operation, const struct sv_round_spec *spec,
                    const struct sv_item *item)
{
    struct sv_round *round = (struct sv_round *)operation;
    SV_TRY(sv_round_check(round, spec, item));
    SV_TRY(open_buffers(round, spec->region));
    /* Only a tensor caches its views, so these two change the round's own. */
    if (spec->weight.all != 0)
        round->gives->terms = spec->weight.all;
    if (spec->agreement_text != NULL) {
        round->gives->agreement = spec->agreement;
        snprintf(round->gives->text, sizeof(round->gives->text), "%s", spec->agreement_text);
    }
    struct sv_transport *transport = round->sequence->store->member->transport;
    uint64_t in_ticket = sv_region_cache(transport, round->in.region);
    uint64_t out_ticket = sv_region_cache(transport, round->out.region);
    sv_operation_define(
        operation, &(struct sv_operation_uses){ .in = sv_view_used_part(round->gives, &round->in),
                                                .out = sv_view_used_part(round->takes, &round->out),
                                                .ticket = sv_max(in_ticket, out_ticket),
                                                .scope = spec->scope,
                                                .order = spec->order,
                                                .on_gpu = round->on_gpu,
                                                .writes = round->action & SV_PUSH });
    SV_TRY(sv_round_open_local(round));
    return sv_round_plan(round, spec);
}
