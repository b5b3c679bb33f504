/* What a worker does to its own buffers: rounding an input for the wire, and filling an output
 * with an op's identity. On a GPU each leaves the flight `converting` until it is done. */
#include <string.h>

#include "ps/node/worker.h"
#include "src/kernels/reduce.h"

struct sv_span sv_flight_input(const struct sv_flight *flight)
{
    const struct sv_allocation *narrowed = flight->narrowed;
    if (narrowed != NULL)
        return (struct sv_span){ .data = narrowed->data,
                                 .region = narrowed->region,
                                 .offset = narrowed->offset,
                                 .dtype = (enum sv_dtype)flight->wire_dtype };
    struct sv_span span = flight->in.region != NULL ? flight->in : flight->out;
    span.dtype = flight->in.dtype;
    return span;
}

static void on_converted(struct sv_fence *fence, const struct sv_error *error)
{
    int status = sv_fail_with(error);
    struct sv_flight *flight = SV_CONTAINER_OF(fence, struct sv_flight, fence);
    flight->converting = false;
    if (status != SV_OK)
        sv_flight_fail(flight);
    sv_flight_wake(flight);
}

/* status is that of putting the work on the stream, where some of it may be even on an error. */
static int await_gpu(struct sv_flight *flight, void *stream, int status)
{
    struct sv_member *member = &flight->task->node->member;
    if (status == SV_OK)
        status = sv_fence_start(member->runtime, &flight->fence, stream, on_converted);
    if (status != SV_OK)
        member->gpu->ops->stream_sync(member->gpu, stream);
    flight->converting = status == SV_OK;
    return status;
}

int sv_flight_narrow(struct sv_flight *flight)
{
    struct sv_member *member = &flight->task->node->member;
    if (flight->gives == NULL || flight->gives->own->count == 0 || flight->local != NULL ||
        flight->wire_dtype == SV_UNSET || (enum sv_dtype)flight->wire_dtype == flight->in.dtype)
        return SV_OK;
    struct sv_operand from = { .data = flight->in.data, .dtype = flight->in.dtype };
    struct sv_operand to = { .dtype = (enum sv_dtype)flight->wire_dtype };
    struct sv_reduction copy = sv_conversion(&from, &to, flight->gives->own->buffer_elements);
    int status = sv_allocation_new(member->transport, flight->on_gpu ? SV_HEAP_GPU : SV_HEAP_HOST,
                                   copy.run * sv_dtype_size(to.dtype), &flight->narrowed);
    if (status != SV_OK)
        return status;
    to.data = flight->narrowed->data;
    if (!flight->on_gpu) {
        sv_runtime_reduce(member->runtime, &copy, true);
        return SV_OK;
    }
    void *stream;
    status = sv_runtime_stream(member->runtime, SV_STREAM_MAIN, &stream);
    return status == SV_OK ? await_gpu(flight, stream, sv_reduce_gpu(member->gpu, stream, &copy))
                           : status;
}

static uint64_t one_in(enum sv_dtype dtype)
{
    static const uint64_t ones[] = {
        [SV_FLOAT32] = 0x3f800000,         [SV_FLOAT16] = 0x3c00, [SV_BFLOAT16] = 0x3f80,
        [SV_FLOAT64] = 0x3ff0000000000000, [SV_INT32] = 1,        [SV_INT64] = 1
    };
    return ones[dtype];
}

int sv_flight_fill(struct sv_flight *flight)
{
    struct sv_member *member = &flight->task->node->member;
    const struct sv_span *out = &flight->out;
    if (flight->takes == NULL || !flight->takes->own->takes_identity || out->bytes == 0)
        return SV_OK;
    flight->identity_bits = flight->takes->op == SV_OP_PROD ? one_in(out->dtype) : 0;
    void *stream = NULL;
    int status =
        flight->on_gpu ? sv_runtime_stream(member->runtime, SV_STREAM_MAIN, &stream) : SV_OK;
    if (status != SV_OK)
        return status;
    /* One element, and then what is there already, again and again. */
    for (uint64_t done = 0, bytes; done < out->bytes && status == SV_OK; done += bytes) {
        bytes = done > 0 ? sv_min(done, out->bytes - done) : sv_dtype_size(out->dtype);
        const void *from = done > 0 ? (const void *)out->data : &flight->identity_bits;
        struct sv_gpu_copy copy = { out->data + done, from, bytes, 1, bytes, bytes };
        if (flight->on_gpu)
            status = member->gpu->ops->copy(member->gpu, stream, &copy);
        else
            memcpy(copy.to, copy.from, bytes);
    }
    return flight->on_gpu ? await_gpu(flight, stream, status) : SV_OK;
}
