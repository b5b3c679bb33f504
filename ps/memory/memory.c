/* sv_alloc, and finding the region that a caller's buffer lies in. */
#include "ps/memory/memory.h"

#include <inttypes.h>
#include <search.h>
#include <stdlib.h>

#include "transport/detach.h"
#include "transport/pages.h"

/* Ranges that overlap are equal, so an address finds the allocation that holds it. */
static int compare_ranges(const void *left, const void *right)
{
    const struct sv_user_buffer *a = left, *b = right;
    return (uintptr_t)a->end <= (uintptr_t)b->start ? -1 : (uintptr_t)a->start >= (uintptr_t)b->end;
}

struct sv_user_buffer *sv_user_buffer_find(struct sv_member *member, const void *data,
                                           uint64_t bytes)
{
    struct sv_user_buffer range = { .start = data, .end = (const char *)data + bytes };
    struct sv_user_buffer **found = tfind(&range, &member->allocations, compare_ranges);
    return found != NULL ? *found : NULL;
}

int sv_user_buffer_add(struct sv_member *member, struct sv_user_buffer *allocation)
{
    struct sv_user_buffer **found = tsearch(allocation, &member->allocations, compare_ranges);
    if (found == NULL)
        return sv_fail_memory();
    if (*found == allocation)
        return SV_OK;
    return sv_fail(SV_EINVAL, "the memory overlaps the buffer at %p, which %s",
                   (const void *)(*found)->start,
                   (*found)->registered ? "is registered; call sv_unregister for that first"
                                        : "is from sv_alloc and needs no registering");
}

void sv_user_buffer_remove(struct sv_member *member, struct sv_user_buffer *allocation)
{
    tdelete(allocation, &member->allocations, compare_ranges);
}

static int allocate(struct sv_member *member, enum sv_heap_kind heap, uint64_t bytes, void **data_p)
{
    struct sv_allocation *block;
    int status = sv_allocation_new(member->transport, heap, bytes, &block);
    if (status != SV_OK)
        return status;
    struct sv_user_buffer *allocation = malloc(sizeof(*allocation));
    if (allocation != NULL)
        *allocation = (struct sv_user_buffer){ .start = block->data,
                                               .end = block->data + sv_max(bytes, 1),
                                               .block = block };
    status = allocation != NULL ? sv_user_buffer_add(member, allocation) : sv_fail_memory();
    if (status == SV_OK) {
        *data_p = block->data;
    } else {
        free(allocation);
        sv_allocation_free(member->transport, block);
    }
    return status;
}

int sv_member_alloc(struct sv_member *member, enum sv_memory memory, uint64_t bytes, void **data_p)
{
    if (memory != SV_MEMORY_HOST && memory != SV_MEMORY_GPU)
        return sv_fail(SV_EINVAL, "sv_alloc: %d is not a kind of memory", (int)memory);
    sv_runtime_lock(member->runtime);
    int status =
        allocate(member, memory == SV_MEMORY_GPU ? SV_HEAP_GPU : SV_HEAP_HOST, bytes, data_p);
    sv_runtime_unlock(member->runtime);
    if (status != SV_OK)
        return sv_fail_within("sv_alloc");
    if (memory == SV_MEMORY_HOST && bytes >= SV_FEW_PAGES_BYTES)
        sv_pages_prepare(*data_p, bytes);
    return SV_OK;
}

int sv_member_free(struct sv_member *member, void *data)
{
    if (data == NULL)
        return SV_OK;
    int status = SV_OK;
    sv_runtime_lock(member->runtime);
    struct sv_user_buffer *allocation = sv_user_buffer_find(member, data, 1);
    if (allocation == NULL || allocation->start != data || allocation->registered) {
        status = sv_fail(SV_EINVAL, "sv_free: %p is not a buffer from this node's sv_alloc", data);
    } else if (allocation->users > 0) {
        status = sv_fail(
            SV_EINVAL, "sv_free: a task still uses %p, or a channel does; wait for it first", data);
    } else {
        sv_user_buffer_remove(member, allocation);
        if (allocation->block->region->on_gpu)
            sv_transport_trim(member->transport);
        sv_allocation_free(member->transport, allocation->block);
        free(allocation);
    }
    sv_runtime_unlock(member->runtime);
    return status;
}

/* Blocks and regions go with the transport. */
void sv_user_buffers_free(struct sv_member *member)
{
    tdestroy(member->allocations, free);
}

int sv_memory_check(struct sv_gpu *gpu, const char *owner, const char *which, const void *data,
                    uint64_t bytes, bool on_gpu)
{
    if (gpu == NULL)
        return on_gpu ? sv_fail(SV_ENODEV, "its memory is SV_MEMORY_GPU, but this node has no "
                                           "GPU; set SHARDVAN_GPU or the gpu option")
                      : SV_OK;
    struct sv_gpu_allocation found;
    int status = gpu->ops->locate(gpu, data, &found);
    if (status != SV_OK)
        return status;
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

int sv_span_find(struct sv_member *member, struct sv_span *span)
{
    uint64_t bytes = span->bytes;
    struct sv_user_buffer *allocation =
        bytes > 0 ? sv_user_buffer_find(member, span->data, 1) : NULL;
    if (allocation == NULL)
        return SV_OK;
    uint64_t room = (uint64_t)(allocation->end - span->data);
    if (allocation->registered && bytes > room)
        return SV_OK; /* only its start is registered, which is no help */
    if (allocation->registered && sv_registration_check(member, allocation, span) != SV_OK)
        return SV_EINVAL;
    if (bytes > room)
        return sv_fail(SV_EINVAL,
                       "it takes %" PRIu64 " bytes, but sv_alloc gave only %" PRIu64
                       " at that address",
                       bytes, room);
    span->allocation = allocation;
    span->region = allocation->block->region;
    span->offset = (uint64_t)(span->data - span->region->base);
    return SV_OK;
}

int sv_span_open(struct sv_member *member, struct sv_span *span, bool on_gpu, bool read_only)
{
    int status = sv_span_find(member, span);
    /* A NIC may not keep an unwatched region, but it can register the span for this task. */
    if (status == SV_OK && (span->allocation == NULL || span->region->unwatched)) {
        span->region = NULL;
        span->offset = 0;
        status = sv_region_open(member->transport, span->data, span->bytes, on_gpu, read_only,
                                &span->region);
    }
    if (span->allocation != NULL)
        span->allocation->users++;
    return status;
}

void sv_span_close(struct sv_member *member, struct sv_span *span)
{
    if (span->allocation != NULL)
        span->allocation->users--;
    if (span->allocation == NULL || span->region != span->allocation->block->region)
        sv_region_close(member->transport, span->region);
    *span = (struct sv_span){ 0 };
}

bool sv_span_take_back(const struct sv_span *span)
{
    if (span->region == NULL || span->bytes == 0)
        return true;
    if (span->allocation != NULL)
        span->allocation->block->on_loan = true;
    /* No other process maps host memory that is not a slab. */
    return !span->region->on_gpu &&
           (span->region->memfd < 0 || sv_region_detach(span->region, span->offset, span->bytes));
}

int sv_span_check_attached(const struct sv_span *span)
{
    if (!sv_region_is_detached(span->region, span->offset, span->bytes))
        return SV_OK;
    return sv_fail(SV_EPEERLOST, "its output shares a page with a buffer that was taken back from "
                                 "a peer that has stopped");
}
