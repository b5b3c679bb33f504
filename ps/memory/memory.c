/* The program's buffers: those from sv_alloc, those that are registered, and spans within them.
 *
 * A NIC keeps the pages that it was given, so other memory at the same address must not pass for a
 * registered buffer, nor for any part of it. CUDA numbers its allocations. Host pages are watched.
 */
#include "ps/memory/memory.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "src/base/intervals.h"
#include "src/device/allocations.h"
#include "transport/pages.h"

struct sv_buffers {
    struct sv_runtime *runtime;
    struct sv_transport *transport;
    struct sv_gpu *gpu;
    struct sv_interval *by_address;
};

struct sv_user_buffer {
    struct sv_interval range;
    char *data;
    struct sv_region *region;
    struct sv_allocation *allocation; /* NULL if it is registered */
    uint64_t users;
    struct sv_gpu_allocations gpu_allocations; /* empty unless it is registered GPU memory */
};

int sv_buffers_open(struct sv_runtime *runtime, struct sv_transport *transport, struct sv_gpu *gpu,
                    struct sv_buffers **buffers_p)
{
    SV_TRY(sv_calloc(buffers_p, 1));
    **buffers_p = (struct sv_buffers){ .runtime = runtime, .transport = transport, .gpu = gpu };
    return SV_OK;
}

static void buffer_free(struct sv_buffers *buffers, struct sv_user_buffer *buffer)
{
    sv_intervals_remove(&buffers->by_address, &buffer->range);
    sv_gpu_allocations_free(&buffer->gpu_allocations);
    free(buffer);
}

void sv_buffers_close(struct sv_buffers *buffers)
{
    while (buffers != NULL && buffers->by_address != NULL)
        buffer_free(buffers, SV_CONTAINER_OF(buffers->by_address, struct sv_user_buffer, range));
    free(buffers);
}

static struct sv_user_buffer *find_overlap(struct sv_buffers *buffers, const void *data,
                                           uint64_t bytes)
{
    struct sv_interval *found =
        sv_intervals_find(buffers->by_address, (uintptr_t)data, (uintptr_t)data + bytes);
    return found != NULL ? SV_CONTAINER_OF(found, struct sv_user_buffer, range) : NULL;
}

/* Add a buffer, whose region the caller fills in. This refuses an overlap. */
static int buffer_new(struct sv_buffers *buffers, char *data, uint64_t bytes,
                      struct sv_user_buffer **buffer_p)
{
    const struct sv_user_buffer *other = find_overlap(buffers, data, bytes);
    if (other != NULL)
        return sv_fail(
            SV_EINVAL, "the memory overlaps the buffer at %p, which %s", (const void *)other->data,
            other->allocation == NULL ? "is registered; call sv_unregister for that first"
                                      : "is from sv_alloc and needs no registering");
    SV_TRY(sv_calloc(buffer_p, 1));
    struct sv_user_buffer *buffer = *buffer_p;
    buffer->data = data;
    buffer->range = sv_interval_of((uintptr_t)data, (uintptr_t)data + bytes);
    sv_intervals_add(&buffers->by_address, &buffer->range);
    return SV_OK;
}

static int allocate(struct sv_buffers *buffers, enum sv_heap_kind heap, uint64_t bytes,
                    void **data_p)
{
    SV_LOCK_GUARD(buffers->runtime);
    struct sv_allocation *allocation;
    SV_TRY(sv_allocation_new_unlocking(buffers->transport, heap, bytes, &allocation));
    struct sv_user_buffer *buffer;
    int status = buffer_new(buffers, allocation->data, sv_max(bytes, 1), &buffer);
    if (status != SV_OK) {
        sv_allocation_free(buffers->transport, allocation);
        return status;
    }
    buffer->region = allocation->region;
    buffer->allocation = allocation;
    *data_p = allocation->data;
    return SV_OK;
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
    struct sv_user_buffer *buffer = find_overlap(buffers, data, 1);
    if (buffer == NULL || buffer->data != data || buffer->allocation == NULL)
        return sv_fail(SV_EINVAL, "sv_free: %p is not a buffer from this node's sv_alloc", data);
    if (buffer->users > 0)
        return sv_fail(SV_EINVAL,
                       "sv_free: a task still uses %p, or a channel does; wait for it first", data);
    if (buffer->region->on_gpu)
        sv_transport_trim(buffers->transport);
    sv_allocation_free(buffers->transport, buffer->allocation);
    buffer_free(buffers, buffer);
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

/* Whether a span within a registered buffer still has the pages that were registered. */
static int check_registration(struct sv_gpu *gpu, const struct sv_user_buffer *buffer,
                              const struct sv_span *span)
{
    if (!sv_region_remapped(buffer->region) &&
        sv_gpu_allocations_exist(gpu, &buffer->gpu_allocations, span->data, span->bytes))
        return SV_OK;
    return sv_fail(SV_EINVAL,
                   "it lies where a registered buffer was freed; call sv_unregister for %p, and "
                   "do that before freeing, remapping or discarding any of its pages",
                   (const void *)buffer->data);
}

/* msync with MS_ASYNC does nothing but look for holes. */
static bool is_mapped(char *data, uint64_t bytes)
{
    size_t lead = (uintptr_t)data % (size_t)getpagesize();
    return msync(data - lead, lead + bytes, MS_ASYNC) == 0;
}

static int add_registration(struct sv_buffers *buffers, char *data, uint64_t bytes, bool on_gpu)
{
    SV_TRY(sv_memory_check(buffers->gpu, "call", "it", data, bytes, on_gpu));
    SV_LOCK_GUARD(buffers->runtime);
    if (!on_gpu && !is_mapped(data, bytes))
        return sv_fail(SV_EINVAL, "not all of it is mapped; check its size");
    struct sv_user_buffer *buffer;
    SV_TRY(buffer_new(buffers, data, bytes, &buffer));
    int status = on_gpu
                     ? sv_gpu_allocations_find(buffers->gpu, data, bytes, &buffer->gpu_allocations)
                     : SV_OK;
    if (status == SV_OK)
        status = sv_region_open(buffers->transport, data, bytes, on_gpu, false, &buffer->region);
    if (status == SV_OK)
        sv_region_keep(buffers->transport, buffer->region);
    else
        buffer_free(buffers, buffer);
    return status;
}

int sv_buffers_register(struct sv_buffers *buffers, enum sv_memory memory, void *data,
                        uint64_t bytes)
{
    if (memory != SV_MEMORY_HOST && memory != SV_MEMORY_GPU)
        return sv_fail(SV_EINVAL, "sv_register: %d is not a kind of memory", (int)memory);
    if (data == NULL || bytes == 0 || bytes > UINTPTR_MAX - (uintptr_t)data)
        return sv_fail(SV_EINVAL, "sv_register: %" PRIu64 " bytes at %p are no buffer", bytes,
                       data);
    if (add_registration(buffers, data, bytes, memory == SV_MEMORY_GPU) != SV_OK)
        return sv_fail_within("sv_register of %" PRIu64 " bytes at %p", bytes, data);
    return SV_OK;
}

int sv_buffers_unregister(struct sv_buffers *buffers, void *data)
{
    SV_LOCK_GUARD(buffers->runtime);
    struct sv_user_buffer *buffer = find_overlap(buffers, data, 1);
    if (buffer == NULL || buffer->data != data || buffer->allocation != NULL)
        return sv_fail(SV_EINVAL, "sv_unregister: this node has not registered %p", data);
    if (buffer->users > 0)
        return sv_fail(SV_EINVAL,
                       "sv_unregister: a task still uses %p, or a channel does; wait "
                       "for the one, or close the other",
                       data);
    sv_region_close(buffers->transport, buffer->region);
    buffer_free(buffers, buffer);
    return SV_OK;
}

int sv_span_find(struct sv_buffers *buffers, struct sv_span *span)
{
    struct sv_user_buffer *buffer = span->bytes > 0 ? find_overlap(buffers, span->data, 1) : NULL;
    if (buffer == NULL)
        return SV_OK;
    uint64_t room = buffer->range.end - (uintptr_t)span->data;
    if (buffer->allocation == NULL && span->bytes > room)
        return SV_OK; /* only its start is registered, which is no help */
    if (buffer->allocation == NULL)
        SV_TRY(check_registration(buffers->gpu, buffer, span));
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
    if (!span->borrows_region && (span->buffer == NULL || span->region != span->buffer->region))
        sv_region_close(buffers->transport, span->region);
    *span = (struct sv_span){ 0 };
}

uint64_t *sv_buffers_use(struct sv_buffers *buffers, uintptr_t start, uintptr_t end)
{
    struct sv_user_buffer *buffer = start < end ? find_overlap(buffers, (char *)start, 1) : NULL;
    if (buffer != NULL)
        buffer->users++;
    return sv_user_buffer_users(buffer);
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
