/* sv_alloc, and finding the region that a caller's buffer lies in. */
#include <inttypes.h>
#include <stdlib.h>

#include "ps/memory/internal.h"
#include "transport/pages.h"

int sv_buffers_open(struct sv_runtime *runtime, struct sv_transport *transport, struct sv_gpu *gpu,
                    struct sv_buffers **buffers_p)
{
    SV_TRY(sv_calloc(buffers_p, 1));
    **buffers_p = (struct sv_buffers){ .runtime = runtime, .transport = transport, .gpu = gpu };
    return SV_OK;
}

void sv_buffers_close(struct sv_buffers *buffers)
{
    if (buffers != NULL)
        sv_intervals_free(&buffers->by_address);
    free(buffers);
}

static struct sv_user_buffer *find_overlap(struct sv_buffers *buffers, const void *data,
                                           uint64_t bytes)
{
    struct sv_interval *found =
        sv_intervals_find(buffers->by_address, (uintptr_t)data, (uintptr_t)data + bytes);
    return found != NULL ? SV_CONTAINER_OF(found, struct sv_user_buffer, range) : NULL;
}

struct sv_user_buffer *sv_user_buffer_find(struct sv_buffers *buffers, const void *data)
{
    return find_overlap(buffers, data, 1);
}

int sv_user_buffer_add(struct sv_buffers *buffers, struct sv_user_buffer *buffer, uint64_t bytes)
{
    const struct sv_user_buffer *other = find_overlap(buffers, buffer->data, bytes);
    if (other != NULL)
        return sv_fail(
            SV_EINVAL, "the memory overlaps the buffer at %p, which %s", (const void *)other->data,
            other->allocation == NULL ? "is registered; call sv_unregister for that first"
                                      : "is from sv_alloc and needs no registering");
    buffer->range = sv_interval_of((uintptr_t)buffer->data, (uintptr_t)buffer->data + bytes);
    sv_intervals_add(&buffers->by_address, &buffer->range);
    return SV_OK;
}

void sv_user_buffer_free(struct sv_buffers *buffers, struct sv_user_buffer *buffer)
{
    sv_intervals_remove(&buffers->by_address, &buffer->range);
    free(buffer);
}

static int allocate(struct sv_buffers *buffers, enum sv_heap_kind heap, uint64_t bytes,
                    void **data_p)
{
    SV_LOCK_GUARD(buffers->runtime);
    struct sv_allocation *allocation;
    SV_TRY(sv_allocation_new(buffers->transport, heap, bytes, &allocation));
    struct sv_user_buffer *buffer = malloc(sizeof(*buffer));
    if (buffer != NULL)
        *buffer = (struct sv_user_buffer){ .data = allocation->data,
                                           .region = allocation->region,
                                           .allocation = allocation };
    int status =
        buffer != NULL ? sv_user_buffer_add(buffers, buffer, sv_max(bytes, 1)) : sv_fail_memory();
    if (status == SV_OK) {
        *data_p = allocation->data;
    } else {
        free(buffer);
        sv_allocation_free(buffers->transport, allocation);
    }
    return status;
}

int sv_buffers_alloc(struct sv_buffers *buffers, enum sv_memory memory, uint64_t bytes,
                     void **data_p)
{
    if (memory != SV_MEMORY_HOST && memory != SV_MEMORY_GPU)
        return sv_fail(SV_EINVAL, "sv_alloc: %d is not a kind of memory", (int)memory);
    enum sv_heap_kind heap = memory == SV_MEMORY_GPU ? SV_HEAP_GPU : SV_HEAP_HOST;
    if (allocate(buffers, heap, bytes, data_p) != SV_OK)
        return sv_fail_within("sv_alloc");
    if (memory == SV_MEMORY_HOST && bytes >= SV_FEW_PAGES_BYTES)
        sv_pages_prepare(*data_p, bytes);
    return SV_OK;
}

int sv_buffers_free(struct sv_buffers *buffers, void *data)
{
    if (data == NULL)
        return SV_OK;
    SV_LOCK_GUARD(buffers->runtime);
    struct sv_user_buffer *buffer = sv_user_buffer_find(buffers, data);
    if (buffer == NULL || buffer->data != data || buffer->allocation == NULL)
        return sv_fail(SV_EINVAL, "sv_free: %p is not a buffer from this node's sv_alloc", data);
    if (buffer->users > 0)
        return sv_fail(SV_EINVAL,
                       "sv_free: a task still uses %p, or a channel does; wait for it first", data);
    if (buffer->region->on_gpu)
        sv_transport_trim(buffers->transport);
    sv_allocation_free(buffers->transport, buffer->allocation);
    sv_user_buffer_free(buffers, buffer);
    return SV_OK;
}

int sv_memory_check(struct sv_gpu *gpu, const char *owner, const char *which, const void *data,
                    uint64_t bytes, bool on_gpu)
{
    if (gpu == NULL)
        return on_gpu ? sv_fail(SV_ENODEV, "its memory is SV_MEMORY_GPU, but this node has no "
                                           "GPU; set SHARDVAN_GPU or the gpu option")
                      : SV_OK;
    struct sv_gpu_allocation found;
    SV_TRY(gpu->ops->locate(gpu, data, &found));
    if ((found.gpu >= 0) != on_gpu)
        return sv_fail(SV_EINVAL, "%s is in %s memory; set the %s's memory to match", which,
                       on_gpu ? "host" : "GPU", owner);
    if (on_gpu && found.gpu != gpu->index)
        return sv_fail(SV_EINVAL, "%s is on GPU %d, but this node has GPU %d", which, found.gpu,
                       gpu->index);
    /* An allocation that grows in steps is reported one step at a time, so only the end tells. */
    if (on_gpu && bytes > found.bytes - (uint64_t)((const char *)data - found.base) &&
        (gpu->ops->locate(gpu, (const char *)data + bytes - 1, &found) != SV_OK || found.gpu < 0))
        return sv_fail(SV_EINVAL, "%s ends beyond its GPU allocation", which);
    return SV_OK;
}

int sv_span_find(struct sv_buffers *buffers, struct sv_span *span)
{
    struct sv_user_buffer *buffer =
        span->bytes > 0 ? sv_user_buffer_find(buffers, span->data) : NULL;
    if (buffer == NULL)
        return SV_OK;
    uint64_t room = buffer->range.end - (uintptr_t)span->data;
    if (buffer->allocation == NULL && span->bytes > room)
        return SV_OK; /* only its start is registered, which is no help */
    if (buffer->allocation == NULL)
        SV_TRY(sv_registration_check(buffers->gpu, buffer, span));
    if (span->bytes > room)
        return sv_fail(SV_EINVAL,
                       "it takes %" PRIu64 " bytes, but sv_alloc gave only %" PRIu64
                       " at that address",
                       span->bytes, room);
    span->buffer = buffer;
    span->region = buffer->region;
    span->offset = (uint64_t)(span->data - span->region->base);
    return SV_OK;
}

int sv_span_open(struct sv_buffers *buffers, struct sv_span *span, bool on_gpu, bool read_only)
{
    SV_TRY(sv_span_find(buffers, span));
    if (span->buffer != NULL)
        span->buffer->users++;
    if (span->buffer != NULL && !sv_region_is_unwatched(span->region))
        return SV_OK;
    /* A NIC may not keep an unwatched region, but it can register the span for this task. */
    span->region = NULL;
    span->offset = 0;
    return sv_region_open(buffers->transport, span->data, span->bytes, on_gpu, read_only,
                          &span->region);
}

void sv_span_close(struct sv_buffers *buffers, struct sv_span *span)
{
    if (span->buffer != NULL)
        span->buffer->users--;
    if (span->buffer == NULL || span->region != span->buffer->region)
        sv_region_close(buffers->transport, span->region);
    *span = (struct sv_span){ 0 };
}

uint64_t *sv_user_buffer_users(struct sv_user_buffer *buffer)
{
    return buffer != NULL ? &buffer->users : NULL;
}

bool sv_user_buffer_is_registered(const struct sv_user_buffer *buffer)
{
    return buffer->allocation == NULL;
}

bool sv_span_take_back(const struct sv_span *span)
{
    if (span->region == NULL || span->bytes == 0)
        return true;
    if (span->buffer != NULL)
        sv_allocation_abandon(span->buffer->allocation);
    return !span->region->on_gpu && (!sv_region_is_shared(span->region) ||
                                     sv_region_detach(span->region, span->offset, span->bytes));
}

int sv_span_check_attached(const struct sv_span *span)
{
    if (!sv_region_is_detached(span->region, span->offset, span->bytes))
        return SV_OK;
    return sv_fail(SV_EPEERLOST, "its output shares a page with a buffer that was taken back from "
                                 "a peer that has stopped");
}
