/* The table of local regions, and their keys. */
#include <stdatomic.h>
#include <stdlib.h>

#include "transport/internal.h"
#include "transport/remap.h"

int sv_region_open(struct sv_transport *transport, void *base, uint64_t bytes, bool on_gpu,
                   bool read_only, struct sv_region **region_p)
{
    if (on_gpu && transport->config.gpu == NULL)
        return sv_fail(SV_ENODEV, "this node has no GPU; set SHARDVAN_GPU or the gpu option");
    struct sv_known_region *known = malloc(sizeof(*known));
    if (known == NULL)
        return sv_fail_memory();
    *known = (struct sv_known_region){ .region = { .id = ++transport->last_region_id,
                                                   .base = base,
                                                   .bytes = bytes,
                                                   .on_gpu = on_gpu,
                                                   .read_only = read_only,
                                                   .memfd = -1 } };
    HASH_ADD(hh, transport->regions, region.id, sizeof(known->region.id), known);
    if (known->hh.tbl == NULL) {
        free(known);
        return sv_fail_memory();
    }
    *region_p = &known->region;
    return SV_OK;
}

void sv_region_close(struct sv_transport *transport, struct sv_region *region)
{
    if (region == NULL)
        return;
    struct sv_known_region *known = SV_CONTAINER_OF(region, struct sv_known_region, region);
    for (int kind = 0; kind < SV_VAN_COUNT; kind++)
        if (sv_region_known_to(region, (enum sv_van_kind)kind))
            transport->vans[kind]->ops->forget(transport->vans[kind], region);
    if (known->pinned)
        transport->config.gpu->ops->unpin(transport->config.gpu, region->base);
    sv_remap_unwatch(region->watch);
    free(region->detached_pages);
    HASH_DEL(transport->regions, known);
    free(known);
}

void sv_region_keep(struct sv_transport *transport, struct sv_region *region)
{
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    bool needs_watch = !region->lasting && !region->on_gpu && region->bytes > 0;
    region->lasting = true;
    if (!needs_watch)
        return;
    struct sv_error before;
    sv_error_copy(&before, sv_error_last());
    region->unwatched = sv_remap_watch(region->base, region->bytes, &region->watch) != SV_OK;
    if (region->unwatched && transport->vans[SV_VAN_RDMA] != NULL &&
        !atomic_flag_test_and_set(&warned))
        sv_log(transport->log, SV_LOG_WARN,
               "cannot watch the buffer at %p for remapping (%s), so the NIC does not keep it "
               "registered, which is slower; use sv_alloc, or allow the system call userfaultfd",
               (void *)region->base, sv_last_error());
    sv_error_copy(sv_error_last(), &before);
}

bool sv_region_remapped(const struct sv_region *region)
{
    return region->watch != NULL && sv_remap_seen(region->watch);
}

bool sv_region_is_unwatched(const struct sv_region *region)
{
    return region->unwatched;
}

bool sv_region_is_shared(const struct sv_region *region)
{
    return region->memfd >= 0;
}

bool sv_region_on_nic(const struct sv_region *region)
{
    return sv_region_known_to(region, SV_VAN_RDMA);
}

uint64_t *sv_region_holds(struct sv_region *region)
{
    return &region->holds;
}

struct sv_region *sv_region_find(struct sv_transport *transport, uint64_t id)
{
    struct sv_known_region *known;
    HASH_FIND(hh, transport->regions, &id, sizeof(id), known);
    return known != NULL ? &known->region : NULL;
}

int sv_region_pin(struct sv_transport *transport, struct sv_region *region)
{
    struct sv_known_region *known = SV_CONTAINER_OF(region, struct sv_known_region, region);
    struct sv_gpu *gpu = transport->config.gpu;
    int status = known->pinned ? SV_OK : gpu->ops->pin(gpu, region->base, region->bytes);
    known->pinned = status == SV_OK;
    return status;
}

int sv_region_flush(struct sv_transport *transport, struct sv_region *region)
{
    if (!region->on_gpu || !sv_region_known_to(region, SV_VAN_RDMA))
        return SV_OK;
    return transport->config.gpu->ops->flush_nic_writes(transport->config.gpu);
}

/* A peer's mapping or a NIC's registration would reach a detached slab's old pages. */
static bool offer(struct sv_link *link, struct sv_region *region, struct sv_key *key)
{
    return sv_link_up(link) && region->detached_pages == NULL &&
           link->ops->offer(link->wire, region, key);
}

void sv_link_offer(struct sv_link *link, struct sv_region *region, struct sv_key *key)
{
    *key = (struct sv_key){ .id = region->id,
                            .bytes = region->bytes,
                            .on_gpu = region->on_gpu,
                            .read_only = region->read_only };
    key->direct = region->bytes > 0 && offer(link, region, key);
}

bool sv_link_reaches(struct sv_link *link, struct sv_region *region)
{
    return offer(link, region, NULL);
}

char *sv_link_map(struct sv_link *link, const struct sv_key *key)
{
    if (!sv_link_up(link) || !key->direct || link->ops->map == NULL)
        return NULL;
    return link->ops->map(link->wire, key, false);
}

uint64_t *sv_link_mapping_holds(struct sv_link *link, const struct sv_key *key)
{
    return link->ops->mapping_holds(link->wire, key);
}

bool sv_link_peer_maps(struct sv_link *link, const struct sv_region *region)
{
    return sv_link_up(link) && link->ops->map != NULL && link->ops->peer_maps(link->wire, region);
}
