/* Heaps: allocations cut from slabs that are shared and registered once.
 *
 * A slab is a list of extents in address order, each an allocation or a hole. Slabs grow with the
 * heap, so their number, and that of descriptors and registrations, grows with its logarithm. The
 * hole freed or cut last is tried first, which keeps scratch memory in cache. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "transport/internal.h"
#include "transport/pages.h"

#define ALLOCATION_ALIGN 256
#define MIN_SLAB_BYTES (4 * SV_MIB)
#define LARGE_SCRATCH_SLAB_BYTES (32 * SV_MIB) /* these are never freed, so leave room */
#define MAX_GROWTH_BYTES SV_GIB
/* Pinning takes 0.4 ms for each MiB, so a pinned slab has room for a burst of allocations. */
#define PINNED_SLAB_SPANS 16
#define MAX_PINNED_GROWTH_BYTES (400 * SV_MIB)
#define KEPT_BYTES (64 * SV_MIB) /* a heap this small keeps its empty slabs */

struct sv_slab {
    enum sv_heap_kind heap;
    struct sv_region *region;
    struct sv_extent *extents;
    uint64_t claimed; /* the host had room for the slab's pages up to this offset */
    struct sv_slab *prev, *next;
};

struct sv_extent {
    struct sv_allocation allocation;
    uint64_t start, span; /* its place in the slab, which includes an allocation's padding */
    struct sv_slab *slab;
    bool is_hole;
    struct sv_extent *prev, *next, *prev_hole, *next_hole;
};

static int alloc_on_gpu(struct sv_transport *transport, bool may_unlock, uint64_t bytes,
                        void **base_p)
{
    struct sv_gpu *gpu = transport->config.gpu;
    if (may_unlock)
        sv_runtime_unlock(transport->runtime);
    int status = gpu->ops->alloc(gpu, bytes, base_p);
    if (may_unlock)
        sv_runtime_lock(transport->runtime);
    return status;
}

/* The region opens first, since that checks that there is a GPU. */
static int region_of_new_memory(struct sv_transport *transport, bool on_gpu, bool may_unlock,
                                uint64_t bytes, struct sv_region **region_p)
{
    SV_TRY(sv_region_open(transport, NULL, bytes, on_gpu, false, region_p));
    struct sv_region *region = *region_p;
    void *base = NULL;
    int status = SV_OK;
    if (on_gpu)
        status = alloc_on_gpu(transport, may_unlock, bytes, &base);
    else if ((base = sv_pages_create("shardvan", bytes, &region->memfd)) == NULL)
        status = sv_fail_errno(errno, "cannot make %" PRIu64 " bytes of shared memory", bytes);
    region->base = base;
    region->lasting = true;
    if (status != SV_OK)
        sv_region_close(transport, region);
    return status;
}

static struct sv_budget budget_for(const struct sv_transport *transport, enum sv_heap_kind kind)
{
    struct sv_budget budget = { .is_scratch = kind == SV_HEAP_SCRATCH };
    for (int each = 0; each < SV_HEAP_COUNT; each++)
        for (const struct sv_slab *slab = transport->heaps[each].slabs;
             each != SV_HEAP_GPU && slab != NULL; slab = slab->next)
            budget.promised +=
                slab->claimed - sv_min(sv_budget_resident_bytes(slab->region), slab->claimed);
    return budget;
}

/* The room that a slab had when it opened may be gone once allocations reach its end. */
static int slab_claim(struct sv_transport *transport, struct sv_slab *slab, uint64_t end)
{
    if (slab->heap == SV_HEAP_GPU || end <= slab->claimed)
        return SV_OK;
    end = sv_round_up(end, SV_HUGE_PAGE_BYTES);
    SV_TRY(sv_budget_claim(budget_for(transport, slab->heap), slab->region, slab->claimed, end));
    slab->claimed = end;
    return SV_OK;
}

static void slab_close(struct sv_transport *transport, struct sv_slab *slab)
{
    struct sv_heap *heap = &transport->heaps[slab->heap];
    struct sv_extent *extent, *next;
    DL_FOREACH_SAFE(slab->extents, extent, next) {
        if (extent->is_hole)
            DL_DELETE2(heap->holes, extent, prev_hole, next_hole);
        free(extent);
    }
    struct sv_region region = *slab->region;
    sv_region_close(transport, slab->region);
    if (region.on_gpu) {
        transport->config.gpu->ops->free(transport->config.gpu, region.base);
    } else {
        munmap(region.base, region.bytes);
        close(region.memfd);
    }
    heap->bytes -= region.bytes;
    DL_DELETE(heap->slabs, slab);
    free(slab);
}

/* For as long as the heap is larger than kept_bytes. */
static void close_empty_slabs(struct sv_transport *transport, enum sv_heap_kind kind,
                              uint64_t kept_bytes)
{
    struct sv_heap *heap = &transport->heaps[kind];
    struct sv_slab *slab, *next;
    DL_FOREACH_SAFE(heap->slabs, slab, next)
        if (heap->bytes > kept_bytes && slab->extents->is_hole && slab->extents->next == NULL &&
            (kind != SV_HEAP_GPU || slab->region->holds == 0))
            slab_close(transport, slab);
}

/* Near a limit, the empty host slabs that a small heap keeps go first. */
static int make_room(struct sv_transport *transport, enum sv_heap_kind kind, uint64_t span,
                     uint64_t *ample_p)
{
    if (sv_budget_check(budget_for(transport, kind), span, ample_p) == SV_OK)
        return SV_OK;
    close_empty_slabs(transport, SV_HEAP_HOST, 0);
    return sv_budget_check(budget_for(transport, kind), span, ample_p);
}

/* A new slab, whose hole is kept from other threads meanwhile. */
static int slab_pin(struct sv_transport *transport, struct sv_slab *slab, bool may_unlock)
{
    struct sv_heap *heap = &transport->heaps[slab->heap];
    DL_DELETE2(heap->holes, slab->extents, prev_hole, next_hole);
    if (may_unlock)
        sv_runtime_unlock(transport->runtime);
    sv_pages_prepare(slab->region->base, slab->region->bytes);
    int status = sv_region_pin(transport, slab->region);
    if (may_unlock)
        sv_runtime_lock(transport->runtime);
    DL_PREPEND2(heap->holes, slab->extents, prev_hole, next_hole);
    return status;
}

static uint64_t burst_bytes(uint64_t span)
{
    return sv_min(span, MAX_PINNED_GROWTH_BYTES / PINNED_SLAB_SPANS) * PINNED_SLAB_SPANS;
}

/* Add a slab with room for span, as the heap's first hole. */
static int slab_open(struct sv_transport *transport, enum sv_heap_kind kind, uint64_t span,
                     bool may_unlock)
{
    struct sv_heap *heap = &transport->heaps[kind];
    uint64_t growth = sv_min(sv_max(heap->bytes / 4, MIN_SLAB_BYTES), MAX_GROWTH_BYTES);
    bool is_large_scratch = kind == SV_HEAP_SCRATCH && span >= MIN_SLAB_BYTES;
    if (is_large_scratch)
        growth = sv_max(growth, LARGE_SCRATCH_SLAB_BYTES);
    if (kind == SV_HEAP_PINNED)
        growth = sv_max(growth, burst_bytes(span));
    uint64_t ample = growth;
    if (kind != SV_HEAP_GPU)
        SV_TRY(make_room(transport, kind, span, &ample));
    growth = sv_min(growth, sv_max(ample, MIN_SLAB_BYTES));
    uint64_t bytes = sv_round_up(sv_max(span, growth), SV_HUGE_PAGE_BYTES);
    struct sv_slab *slab = calloc(1, sizeof(*slab));
    struct sv_extent *hole = calloc(1, sizeof(*hole));
    int status = slab == NULL || hole == NULL
                     ? sv_fail_memory()
                     : region_of_new_memory(transport, kind == SV_HEAP_GPU, may_unlock, bytes,
                                            &slab->region);
    if (status != SV_OK) {
        free(hole);
        free(slab);
        return status;
    }
    slab->heap = kind;
    *hole = (struct sv_extent){ .span = bytes, .slab = slab, .is_hole = true };
    DL_APPEND(slab->extents, hole);
    DL_PREPEND2(heap->holes, hole, prev_hole, next_hole);
    DL_APPEND(heap->slabs, slab);
    heap->bytes += bytes;
    /* All of it, since a NIC or a GPU pins whole slabs. */
    if (kind != SV_HEAP_GPU)
        status = sv_budget_claim(budget_for(transport, kind), slab->region, 0, bytes);
    if (status == SV_OK && kind == SV_HEAP_PINNED)
        status = slab_pin(transport, slab, may_unlock);
    if (status != SV_OK) {
        slab_close(transport, slab);
        return status;
    }
    slab->claimed = sv_round_up(span, SV_HUGE_PAGE_BYTES);
    if (is_large_scratch)
        sv_pages_prepare(slab->region->base, span);
    return SV_OK;
}

static int allocate(struct sv_transport *transport, enum sv_heap_kind kind, uint64_t bytes,
                    bool may_unlock, struct sv_allocation **allocation_p)
{
    if (bytes > INT64_MAX / 2)
        return sv_fail(SV_ENOMEM, "%" PRIu64 " bytes are more than any machine has", bytes);
    struct sv_heap *heap = &transport->heaps[kind];
    uint64_t span = sv_round_up(sv_max(bytes, 1), ALLOCATION_ALIGN);
    /* The first allocation of a size pays for the burst, even if a hole would do for itself. */
    bool begins_burst =
        kind == SV_HEAP_PINNED && span > heap->longest_span && heap->bytes < burst_bytes(span);
    heap->longest_span = sv_max(heap->longest_span, span);
    struct sv_extent *hole = begins_burst ? NULL : heap->holes;
    while (hole != NULL && (hole->span < span || hole->slab->region->detached_pages != NULL))
        hole = hole->next_hole;
    SV_TRY(hole != NULL ? slab_claim(transport, hole->slab, hole->start + span)
                        : slab_open(transport, kind, span, may_unlock));
    hole = hole != NULL ? hole : heap->holes;
    /* Move the hole to the front, so that the next search skips the holes that are too small. */
    DL_DELETE2(heap->holes, hole, prev_hole, next_hole);
    DL_PREPEND2(heap->holes, hole, prev_hole, next_hole);
    struct sv_extent *extent;
    SV_TRY(sv_calloc(&extent, 1));
    struct sv_slab *slab = hole->slab;
    extent->slab = slab;
    extent->start = hole->start;
    extent->span = span;
    extent->allocation = (struct sv_allocation){ .data = slab->region->base + hole->start,
                                                 .bytes = bytes,
                                                 .region = slab->region,
                                                 .offset = hole->start };
    DL_PREPEND_ELEM(slab->extents, hole, extent);
    hole->start += span;
    hole->span -= span;
    if (hole->span == 0) {
        DL_DELETE2(heap->holes, hole, prev_hole, next_hole);
        DL_DELETE(slab->extents, hole);
        free(hole);
    }
    *allocation_p = &extent->allocation;
    return SV_OK;
}

int sv_allocation_new(struct sv_transport *transport, enum sv_heap_kind kind, uint64_t bytes,
                      struct sv_allocation **allocation_p)
{
    return allocate(transport, kind, bytes, false, allocation_p);
}

int sv_allocation_new_unlocking(struct sv_transport *transport, enum sv_heap_kind kind,
                                uint64_t bytes, struct sv_allocation **allocation_p)
{
    return allocate(transport, kind, bytes, true, allocation_p);
}

int sv_allocation_new_pages(struct sv_transport *transport, uint64_t bytes,
                            struct sv_allocation **allocation_p)
{
    uint64_t page_bytes = (uint64_t)getpagesize();
    SV_TRY(sv_allocation_new(transport, SV_HEAP_HOST,
                             sv_round_up(sv_min(bytes, INT64_MAX), page_bytes) + page_bytes,
                             allocation_p));
    struct sv_allocation *allocation = *allocation_p;
    allocation->offset = sv_round_up(allocation->offset, page_bytes);
    allocation->data = allocation->region->base + allocation->offset;
    allocation->bytes = bytes;
    return SV_OK;
}

static void absorb(struct sv_heap *heap, struct sv_extent *extent, struct sv_extent *neighbour)
{
    if (neighbour == NULL || !neighbour->is_hole)
        return;
    extent->start = sv_min(extent->start, neighbour->start);
    extent->span += neighbour->span;
    DL_DELETE2(heap->holes, neighbour, prev_hole, next_hole);
    DL_DELETE(extent->slab->extents, neighbour);
    free(neighbour);
}

void sv_allocation_free(struct sv_transport *transport, struct sv_allocation *allocation)
{
    if (allocation == NULL || allocation->is_abandoned)
        return;
    struct sv_extent *extent = SV_CONTAINER_OF(allocation, struct sv_extent, allocation);
    struct sv_slab *slab = extent->slab;
    struct sv_heap *heap = &transport->heaps[slab->heap];
    absorb(heap, extent, extent->next);
    absorb(heap, extent, extent != slab->extents ? extent->prev : NULL);
    extent->is_hole = true;
    DL_PREPEND2(heap->holes, extent, prev_hole, next_hole);
    /* Only plain host slabs go early. Freeing or unpinning memory waits for the whole GPU, where
     * a stream may in turn be waiting for this engine. */
    if (extent->span == slab->region->bytes && heap->bytes > KEPT_BYTES &&
        slab->heap == SV_HEAP_HOST)
        slab_close(transport, slab);
}

/* A NIC, a GPU or a peer's GPU may have pinned a slab that a van knows, and would keep using the
 * old pages. */
static bool may_be_pinned(const struct sv_region *region)
{
    bool known = region->pinned;
    for (size_t i = 0; i < SV_COUNT_OF(region->van_states); i++)
        known |= region->van_states[i] != NULL;
    return known;
}

/* Give back the huge pages that the allocation touches, and that no other allocation does. */
static void return_pages(const struct sv_extent *extent)
{
    const struct sv_extent *before = extent != extent->slab->extents ? extent->prev : NULL;
    uint64_t start = extent->start, end = start + extent->span;
    uint64_t free_start = before != NULL && before->is_hole ? before->start : start;
    uint64_t free_end =
        end + (extent->next != NULL && extent->next->is_hole ? extent->next->span : 0);
    start = sv_max(start - start % SV_HUGE_PAGE_BYTES, sv_round_up(free_start, SV_HUGE_PAGE_BYTES));
    end = sv_min(sv_round_up(end, SV_HUGE_PAGE_BYTES), free_end - free_end % SV_HUGE_PAGE_BYTES);
    if (start < end && madvise(extent->slab->region->base + start, end - start, MADV_REMOVE) == 0)
        extent->slab->claimed = sv_min(extent->slab->claimed, start);
}

void sv_allocation_discard(struct sv_transport *transport, struct sv_allocation *allocation)
{
    if (allocation == NULL || allocation->is_abandoned)
        return;
    const struct sv_extent *extent = SV_CONTAINER_OF(allocation, struct sv_extent, allocation);
    bool on_gpu = allocation->region->on_gpu;
    if (!on_gpu && transport->heaps[extent->slab->heap].bytes > MIN_SLAB_BYTES &&
        !may_be_pinned(allocation->region))
        return_pages(extent);
    sv_allocation_free(transport, allocation);
    if (on_gpu)
        sv_transport_trim(transport);
    else if (transport->heaps[SV_HEAP_HOST].bytes > MIN_SLAB_BYTES)
        close_empty_slabs(transport, SV_HEAP_HOST, 0); /* for other processes under the limit */
}

void sv_allocation_abandon(struct sv_allocation *allocation)
{
    if (allocation != NULL)
        allocation->is_abandoned = true;
}

void sv_heap_trim(struct sv_transport *transport)
{
    close_empty_slabs(transport, SV_HEAP_GPU, KEPT_BYTES);
}

struct sv_region *sv_heap_slab(struct sv_transport *transport, enum sv_heap_kind kind, size_t index)
{
    struct sv_slab *slab = transport->heaps[kind].slabs;
    for (; slab != NULL && index > 0; index--)
        slab = slab->next;
    return slab != NULL ? slab->region : NULL;
}

void sv_heaps_close(struct sv_transport *transport)
{
    for (int kind = 0; kind < SV_HEAP_COUNT; kind++)
        while (transport->heaps[kind].slabs != NULL)
            slab_close(transport, transport->heaps[kind].slabs);
}
