/* Checking one item of a call, and opening its buffers. */
#include <inttypes.h>
#include <string.h>

#include "ps/checkpoint/job.h"
#include "ps/local/local.h"
#include "src/base/dtype.h"

static int check_dtype(const struct sv_flight *flight, const char *which, int dtype)
{
    enum sv_dtype own = flight->form.dtype;
    if (dtype == SV_UNSET ||
        sv_dtype_accumulator((enum sv_dtype)dtype) == sv_dtype_accumulator(own))
        return SV_OK;
    return sv_fail(SV_EINVAL, "%s_dtype is %s, which %s does not convert to or from", which,
                   sv_dtype_name((enum sv_dtype)dtype), sv_dtype_name(own));
}

static int check_buffer(const struct sv_flight *flight, const char *which,
                        const struct sv_plan *plan, const struct sv_span *span)
{
    const struct sv_member *member = &flight->task->node->member;
    uint64_t alignment = sv_dtype_size(span->dtype), needed;
    if (__builtin_mul_overflow(plan->own->buffer_elements, alignment, &needed))
        needed = UINT64_MAX;
    char shape[SV_SHAPE_TEXT_BYTES];
    if (plan->is_explicit ? span->bytes < needed : span->bytes != needed)
        return sv_fail(
            SV_EINVAL, "%s has %" PRIu64 " bytes, but %s %s as %s takes %" PRIu64 " on rank %d",
            which, span->bytes, sv_dtype_name(span->dtype),
            sv_shape_format(&flight->form.shape, shape), plan->text, needed, member->rank);
    if (span->bytes == 0)
        return SV_OK;
    if (span->data == NULL || (uintptr_t)span->data % alignment != 0)
        return sv_fail(SV_EINVAL, "%s is %p; it must be a buffer aligned to %" PRIu64 " bytes",
                       which, (void *)span->data, alignment);
    return sv_memory_check(member->gpu, "item", which, span->data, span->bytes, flight->on_gpu);
}

static int define_side(struct sv_flight *flight, const struct sv_item *item,
                       enum sv_direction direction)
{
    bool gives = direction == SV_GIVES;
    const char *which = gives ? "in" : "out";
    struct sv_span *span = gives ? &flight->in : &flight->out;
    struct sv_plan **plan = gives ? &flight->gives : &flight->takes;
    int dtype = gives ? item->in_dtype : item->out_dtype;
    *span =
        (struct sv_span){ .data = gives ? (char *)item->in : item->out,
                          .bytes = gives ? item->in_bytes : item->out_bytes,
                          .dtype = dtype != SV_UNSET ? (enum sv_dtype)dtype : flight->form.dtype };
    bool reducible = sv_dtype_reducible(flight->form.dtype);
    bool has_terms = gives && !flight->assigns && (reducible || flight->sequence->writer_count > 1);
    enum sv_op op = has_terms ? item->op : SV_OP_COPY;
    int status = check_dtype(flight, which, dtype);
    if (status == SV_OK)
        status = sv_plan_get(flight, gives ? item->in_layout : item->out_layout, op, direction,
                             flight->tensor != NULL ? &flight->tensor->plans : NULL, plan);
    if (status != SV_OK)
        return status;
    if ((*plan)->op != SV_OP_COPY && !reducible)
        return sv_fail(SV_EINVAL, "%s can be moved but has no %s; use SV_OP_COPY",
                       sv_dtype_name(flight->form.dtype), sv_op_name((*plan)->op));
    return check_buffer(flight, which, *plan, span);
}

/* SV_OP_SUM is also what an item has whose op was left alone. */
static int check_op(const struct sv_flight *flight, const struct sv_item *item)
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
    if (facts == NULL && flight->assigns && item->op != SV_OP_COPY)
        return sv_fail(SV_EINVAL, "op is %s, but an assign copies unless its layout is partial",
                       sv_op_name(item->op));
    return SV_OK;
}

static int define_push(struct sv_flight *flight, const struct sv_item *item)
{
    if (sv_sequence_check_writer(flight->sequence) != SV_OK)
        return SV_EINVAL;
    if (sv_sequence_stored(flight->sequence) && sv_chore_loads(flight->task->node->chore))
        return sv_fail(SV_EINVAL, "a load is under way; wait for it first");
    const struct sv_node *node = flight->task->node;
    if (node->epoch < node->left_before)
        return sv_fail(SV_EPEERLOST, "this worker has not finished recovering; " SV_RECOVER_TEXT);
    if (sv_node_check_not_awaited(node) != SV_OK)
        return SV_EPEERLOST;
    if (node->is_apart && flight->sequence->writer_count > 1)
        return sv_fail(SV_EPEERLOST, "this worker has been restarted; " SV_RECOVER_TEXT);
    if (sv_flight_steps(flight))
        flight->hyper = flight->tensor->hyper;
    if (check_op(flight, item) != SV_OK)
        return SV_EINVAL;
    flight->wire_dtype = item->wire_dtype;
    int status = check_dtype(flight, "wire", item->wire_dtype);
    return status == SV_OK ? define_side(flight, item, SV_GIVES) : status;
}

/* Where the tensor's first element would be, if the buffer went on that far. */
static uintptr_t origin_of(const struct sv_flight *flight, const struct sv_holding *holding,
                           const struct sv_span *span)
{
    uint64_t origin = holding->origin;
    for (uint64_t axis = 0; axis < flight->form.shape.axes; axis++)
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
static bool same_elements(const struct sv_flight *flight)
{
    const struct sv_holdings *in = flight->gives->own, *out = flight->takes->own;
    if (in->count == 0 || out->count == 0)
        return true;
    if (flight->in.dtype != flight->out.dtype)
        return false;
    if (in->count > 1 || out->count > 1)
        return flight->in.data == flight->out.data &&
               flight->gives->identity == flight->takes->identity;
    const struct sv_holding *a = in->holdings, *b = out->holdings;
    uint64_t axes = flight->form.shape.axes, whole[SV_MAX_AXES];
    sv_shape_strides(&flight->form.shape, 1, whole);
    /* Strides give distinct addresses only within their own box, unless they are the tensor's. */
    return memcmp(a->strides, b->strides, axes * sizeof(uint64_t)) == 0 &&
           origin_of(flight, a, &flight->in) == origin_of(flight, b, &flight->out) &&
           (contains(&a->box, &b->box, axes) || contains(&b->box, &a->box, axes) ||
            memcmp(a->strides, whole, axes * sizeof(uint64_t)) == 0);
}

static int open_buffers(struct sv_flight *flight)
{
    struct sv_node *node = flight->task->node;
    struct sv_span *in = &flight->in, *out = &flight->out;
    if (flight->action == SV_PUSH_PULL &&
        sv_ranges_overlap(in->data, in->bytes, out->data, out->bytes) && !same_elements(flight))
        return sv_fail(SV_EINVAL, "in and out overlap; they must be apart, or have the same "
                                  "elements at the same addresses");
    int status =
        flight->action & SV_PULL ? sv_span_open(&node->member, out, flight->on_gpu, false) : SV_OK;
    bool one_buffer = out->region != NULL && in->data == out->data && in->bytes == out->bytes;
    if (status == SV_OK && flight->action & SV_PUSH && !one_buffer)
        status = sv_span_open(&node->member, in, flight->on_gpu, true);
    return status;
}

int sv_flight_define(struct sv_flight *flight, const struct sv_item *item)
{
    if (item->action < SV_PUSH || item->action > SV_ASSIGN)
        return sv_fail(SV_EINVAL, "%d is not an action", (int)item->action);
    if (item->memory != SV_MEMORY_HOST && item->memory != SV_MEMORY_GPU)
        return sv_fail(SV_EINVAL, "%d is not a kind of memory", (int)item->memory);
    if ((item->action == SV_PULL || item->action == SV_ASSIGN) &&
        !sv_sequence_stored(flight->sequence))
        return sv_fail(SV_EINVAL, "with keep 0 nothing is stored; use push_pull, or raise keep");
    if (flight->sequence->owner != NULL && item->version != SV_VERSION_DEFAULT)
        return sv_fail(SV_EINVAL, "an optimizer's state has no versions");
    if (item->action != SV_PULL && item->version != SV_VERSION_DEFAULT)
        return sv_fail(SV_EINVAL, "only a pull can name a version");
    flight->assigns = item->action == SV_ASSIGN;
    flight->action = flight->assigns ? SV_PUSH : item->action;
    flight->on_gpu = item->memory == SV_MEMORY_GPU;
    flight->number = item->version;
    int status = flight->action & SV_PUSH ? define_push(flight, item) : SV_OK;
    if (status == SV_OK && flight->action & SV_PULL)
        status = define_side(flight, item, SV_TAKES);
    if (status == SV_OK)
        status = open_buffers(flight);
    return status == SV_OK ? sv_local_round_open(flight) : status;
}
