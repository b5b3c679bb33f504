/* What a worker does to its own buffers: rounding an input for the wire, and filling an output
 * with an op's identity. On a GPU the round is busy until that work is done. */
#include <string.h>

#include "ps/store/client/internal.h"
#include "src/kernels/reduce.h"

static struct sv_side side_of(const struct sv_view *view, enum sv_dtype dtype,
                              struct sv_region *region, uint64_t offset)
{
    if (view == NULL)
        return (struct sv_side){ 0 };
    return (struct sv_side){ .holdings = view->own->holdings,
                             .count = view->own->count,
                             .dtype = dtype,
                             .terms = view->direction == SV_GIVES,
                             .order = view->own->order,
                             .region = region,
                             .offset = offset };
}

struct sv_side sv_round_in_side(const struct sv_round *round)
{
    const struct sv_allocation *narrowed = round->narrowed;
    if (narrowed != NULL)
        return side_of(round->gives, (enum sv_dtype)round->wire_dtype, narrowed->region,
                       narrowed->offset);
    const struct sv_span *span = round->in.region != NULL ? &round->in : &round->out;
    struct sv_side side = side_of(round->gives, round->in.dtype, span->region, span->offset);
    side.terms = round->weight.own != 0 ? round->weight.own : side.terms;
    side.is_mean = round->weight.is_mean;
    return side;
}

struct sv_side sv_round_out_side(const struct sv_round *round)
{
    return side_of(round->takes, round->out.dtype, round->out.region, round->out.offset);
}

static void on_converted(struct sv_fence *fence, const struct sv_error *error)
{
    struct sv_round *round = SV_CONTAINER_OF(fence, struct sv_round, fence);
    round->is_converting = false;
    if (error != NULL)
        sv_operation_fail(&round->operation, error);
    sv_operation_wake(&round->operation);
}

static int convert_on_gpu(struct sv_round *round, const struct sv_gpu_work *work)
{
    SV_TRY(sv_gpu_work_start(round->sequence->store->member->runtime, SV_STREAM_MAIN, work,
                             &round->fence, on_converted));
    round->is_converting = true;
    return SV_OK;
}

/* Relays round their sums, and so spare the terms. */
static bool has_only_relays(const struct sv_round *round)
{
    struct sv_route_cursor cursor = round->cursor;
    struct sv_leg leg = round->leg;
    while (round->uses_relays && leg.relay != SV_UNSET)
        if (!sv_round_walk(round, &cursor, &leg))
            return true;
    return false;
}

int sv_round_narrow(struct sv_round *round)
{
    const struct sv_member *member = round->sequence->store->member;
    if (round->gives == NULL || round->gives->own->count == 0 || round->local != NULL ||
        round->wire_dtype == SV_UNSET || (enum sv_dtype)round->wire_dtype == round->in.dtype ||
        has_only_relays(round))
        return SV_OK;
    struct sv_operand from = { .data = round->in.data, .dtype = round->in.dtype };
    struct sv_operand to = { .dtype = (enum sv_dtype)round->wire_dtype };
    struct sv_reduction copy = sv_conversion(&from, &to, round->gives->own->buffer_elements);
    SV_TRY(sv_allocation_new(member->transport, round->on_gpu ? SV_HEAP_GPU : SV_HEAP_HOST,
                             copy.run * sv_dtype_size(to.dtype), &round->narrowed));
    to.data = round->narrowed->data;
    if (!round->on_gpu) {
        sv_runtime_reduce(member->runtime, &copy, true);
        return SV_OK;
    }
    return convert_on_gpu(round, &(struct sv_gpu_work){ .reduction = &copy });
}

static uint64_t one_in(enum sv_dtype dtype)
{
    static const uint64_t ones[] = {
        [SV_FLOAT32] = 0x3f800000,         [SV_FLOAT16] = 0x3c00, [SV_BFLOAT16] = 0x3f80,
        [SV_FLOAT64] = 0x3ff0000000000000, [SV_INT32] = 1,        [SV_INT64] = 1
    };
    return ones[dtype];
}

int sv_round_fill(struct sv_round *round)
{
    const struct sv_span *out = &round->out;
    if (round->takes == NULL || !round->takes->own->takes_identity || out->bytes == 0)
        return SV_OK;
    round->identity_bits = round->takes->op == SV_OP_PROD ? one_in(out->dtype) : 0;
    struct sv_gpu_copy copies[65]; /* each but the first doubles the bytes */
    size_t count = 0;
    /* One element, and then what is there already, again and again. */
    for (uint64_t done = 0, bytes; done < out->bytes; done += bytes) {
        bytes = done > 0 ? sv_min(done, out->bytes - done) : sv_dtype_size(out->dtype);
        const void *from = done > 0 ? (const void *)out->data : &round->identity_bits;
        struct sv_gpu_copy copy = { out->data + done, from, bytes, 1, bytes, bytes };
        if (round->on_gpu)
            copies[count++] = copy;
        else
            memcpy(copy.to, copy.from, bytes);
    }
    return round->on_gpu ? convert_on_gpu(round, &(struct sv_gpu_work){ .copies = copies,
                                                                        .copy_count = count })
                         : SV_OK;
}
