/* Copies between memory that this process addresses, on the host or the GPU. */
#include "transport/internal.h"

/* A region of this size is not read again before it has left the cache. */
#define COLD_BYTES (2 * SV_MIB)

/* On tcp over loopback, a list costs what packing does between 256 bytes and this. */
#define SHORT_RUN_BYTES 512

/* Fewer runs are listed in less time than it takes to ask the peer, or to launch a kernel. */
#define MANY_RUNS 64

bool sv_runs_short(uint64_t run_bytes, uint64_t rows, uint64_t stride)
{
    return stride != run_bytes && run_bytes < SHORT_RUN_BYTES && rows >= MANY_RUNS;
}

/* On the host this is not memcpy, which sees only one chunk of a large buffer: it would write
 * through the cache, and use a string instruction that some processors run at a third of the speed
 * when misaligned. */
static int run_kernel(struct sv_transport *transport, const struct sv_copy *copy, void *stream)
{
    const struct sv_gpu_copy *what = &copy->what;
    struct sv_operand from = { (void *)what->from, what->from_stride, SV_UINT8 };
    struct sv_operand to = { what->to, what->to_stride, SV_UINT8 };
    struct sv_reduction reduction = { .dtype = SV_UINT8,
                                      .op = SV_OP_COPY,
                                      .rows = what->rows,
                                      .run = what->run_bytes,
                                      .in_count = 1,
                                      .out_count = 1,
                                      .in = &from,
                                      .out = &to,
                                      .bypass_cache = copy->to_cold };
    if (copy->by_kernel)
        return sv_reduce_gpu(transport->config.gpu, stream, &reduction);
    sv_transport_reduce(transport, &reduction, true);
    return SV_OK;
}

struct sv_copy_side sv_copy_side_of(const struct sv_region *region, uint64_t offset,
                                    uint64_t stride)
{
    return (struct sv_copy_side){ .data = region->base + offset,
                                  .stride = stride,
                                  .on_gpu = region->on_gpu,
                                  .cold = !region->lasting && region->bytes >= COLD_BYTES };
}

int sv_copy_start(struct sv_transport *transport, const struct sv_copy *copy,
                  struct sv_fence *fence)
{
    if (!copy->to_gpu && !copy->from_gpu)
        return run_kernel(transport, copy, NULL);
    /* A stream for each direction, since PCIe carries both at once. */
    struct sv_gpu *gpu = transport->config.gpu;
    void *stream;
    int status =
        sv_stream_get(transport, copy->to_gpu ? SV_STREAM_TO_GPU : SV_STREAM_TO_HOST, &stream);
    if (status == SV_OK)
        status = copy->by_kernel ? run_kernel(transport, copy, stream)
                                 : gpu->ops->copy(gpu, stream, &copy->what);
    if (status == SV_OK)
        status = sv_fence_start(transport, fence, stream);
    if (status == SV_OK)
        return SV_EAGAIN;
    sv_streams_drain(transport); /* part of it may be under way */
    return status;
}

struct sv_copy sv_copy_between(const struct sv_copy_side *local, const struct sv_copy_side *other,
                               bool outward, uint64_t run_bytes, uint64_t rows)
{
    const struct sv_copy_side *to = outward ? other : local, *from = outward ? local : other;
    bool is_short =
        sv_runs_short(run_bytes, rows, to->stride) || sv_runs_short(run_bytes, rows, from->stride);
    bool addressable = to->on_gpu ? from->on_gpu || from->pinned : from->on_gpu && to->pinned;
    return (struct sv_copy){ .what = { .to = to->data,
                                       .from = from->data,
                                       .run_bytes = run_bytes,
                                       .rows = rows,
                                       .to_stride = rows > 1 ? to->stride : run_bytes,
                                       .from_stride = rows > 1 ? from->stride : run_bytes },
                             .to_gpu = to->on_gpu,
                             .from_gpu = from->on_gpu,
                             .to_cold = to->cold,
                             .by_kernel = is_short && addressable };
}
