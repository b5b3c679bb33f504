/* Mapping the memory that a peer on this host lends; lending.c says how each kind travels. It stays
 * mapped until the owner recalls it, or the link ends. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "src/base/buffer.h"
#include "transport/shm/shm.h"

/* A step of GPU memory that has arrived, and is not mapped yet. */
struct step {
    int fd;
    uint64_t bytes;
};

struct sv_shm_mapping {
    uint64_t id, bytes;
    void *base;
    bool has_failed; /* it could not be mapped, which is not tried again */
    bool pinned, pin_tried;
    bool is_announced; /* by SV_SHM_MAPPED */
    bool has_steps;    /* base is then a range of addresses, which is mapped up to stepped_bytes */
    uint64_t stepped_bytes;
    struct sv_buffer steps; /* of struct step: those that come next */
    uint64_t holds;
    struct sv_shm_mapping *next; /* among the van's orphans */
};

static struct sv_shm_mapping *find_mapping(struct sv_shm_link *link, uint64_t id)
{
    return sv_dict_find(&link->mappings, &id, sizeof(id));
}

static int map_step(struct sv_gpu *gpu, struct sv_shm_mapping *mapping, const struct step *step)
{
    if (step->fd < 0)
        return sv_fail(SV_ENOMEM, "this process has no room for a descriptor; raise ulimit -n");
    if (!sv_range_fits(mapping->stepped_bytes, step->bytes, mapping->bytes))
        return sv_fail(SV_EPROTO, "its steps are longer than it is");
    if (mapping->base == NULL)
        SV_TRY(gpu->ops->range_open(gpu, mapping->bytes, &mapping->base));
    SV_TRY(gpu->ops->range_map(gpu, (char *)mapping->base + mapping->stepped_bytes, step->bytes,
                               step->fd));
    mapping->stepped_bytes += step->bytes;
    return SV_OK;
}

static void give_up(const struct sv_shm_van *van, struct sv_shm_mapping *mapping)
{
    sv_log(van->config.log, SV_LOG_WARN, "cannot map a peer's GPU buffer, so it will be staged: %s",
           sv_last_error());
    mapping->has_failed = true;
}

/* Map the steps that have arrived, unless the mapping has failed, and close their descriptors. */
static void use_steps(const struct sv_shm_van *van, struct sv_shm_mapping *mapping)
{
    while (sv_buffer_bytes(&mapping->steps) > 0) {
        const struct step *step = (const void *)sv_buffer_data(&mapping->steps);
        if (!mapping->has_failed && map_step(van->config.gpu, mapping, step) != SV_OK)
            give_up(van, mapping);
        sv_close_fd(step->fd);
        sv_buffer_consume(&mapping->steps, sizeof(*step));
    }
    sv_buffer_free(&mapping->steps);
}

static void unmap_now(struct sv_shm_van *van, struct sv_shm_mapping *mapping)
{
    struct sv_gpu *gpu = van->config.gpu;
    if (mapping->pinned)
        gpu->ops->unpin(gpu, mapping->base);
    mapping->has_failed = true;
    use_steps(van, mapping);
    if (mapping->base != NULL && mapping->has_steps)
        gpu->ops->range_close(gpu, mapping->base, mapping->stepped_bytes, mapping->bytes);
    else if (mapping->base != NULL && mapping->id & SV_SHM_GPU_ID_BIT)
        gpu->ops->ipc_close(gpu, mapping->base);
    else if (mapping->base != NULL)
        munmap(mapping->base, mapping->bytes);
    free(mapping);
}

static void unmap(struct sv_shm_van *van, struct sv_shm_mapping *mapping)
{
    bool waits_for_gpu = mapping->pinned || mapping->id & SV_SHM_GPU_ID_BIT;
    if (mapping->holds > 0 || (waits_for_gpu && !van->base.events->may_wait_for_gpu(&van->base))) {
        LL_PREPEND(van->orphans, mapping);
        van->base.needs_tidying = true;
    } else {
        unmap_now(van, mapping);
    }
}

void sv_shm_tidy(struct sv_van *base)
{
    struct sv_shm_van *van = (struct sv_shm_van *)base;
    base->needs_tidying = sv_shm_tidy_exports(van);
    struct sv_shm_mapping *orphans = van->orphans, *mapping, *next;
    van->orphans = NULL;
    LL_FOREACH_SAFE(orphans, mapping, next)
        unmap(van, mapping);
}

void sv_shm_drop_memory(struct sv_shm_van *van)
{
    struct sv_shm_mapping *mapping, *next_mapping;
    LL_FOREACH_SAFE(van->orphans, mapping, next_mapping)
        unmap_now(van, mapping);
    sv_shm_drop_exports(van);
}

uint64_t *sv_shm_mapping_holds(struct sv_van_link *base, const struct sv_key *key)
{
    struct sv_shm_link *link = (struct sv_shm_link *)base;
    struct sv_shm_key given;
    memcpy(&given, key->van, sizeof(given));
    struct sv_shm_mapping *mapping = key->on_gpu ? find_mapping(link, given.id) : NULL;
    return mapping != NULL ? &mapping->holds : NULL;
}

void sv_shm_drop_mappings(struct sv_shm_link *link)
{
    struct sv_shm_mapping *mapping;
    SV_DICT_EACH(mapping, &link->mappings)
        unmap(sv_shm_van_of(link), mapping);
    sv_dict_free(&link->mappings, NULL);
    sv_dict_free(&link->loans, free);
}

static void map_slab(struct sv_shm_link *link, const struct sv_shm_packet *packet, int memfd)
{
    struct sv_shm_mapping *mapping =
        sv_dict_obtain(&link->mappings, &packet->id, sizeof(packet->id), sizeof(*mapping));
    if (mapping == NULL)
        return;
    mapping->bytes = packet->bytes;
    if (sv_shm_map_file(memfd, packet->bytes, &mapping->base) != SV_OK)
        sv_log(sv_shm_van_of(link)->config.log, SV_LOG_WARN, "cannot map a peer's slab: %s",
               sv_last_error());
}

/* A step is mapped at once, since a model's descriptors would be more than a process may hold. But
 * beside a parked stream, a pass makes no CUDA call for memory that it may never need.
 * Returns whether it has taken the descriptor over. */
static bool take_step(struct sv_shm_link *link, const struct sv_shm_packet *packet, int fd)
{
    struct sv_shm_van *van = sv_shm_van_of(link);
    if (van->config.gpu == NULL || !(packet->id & SV_SHM_GPU_ID_BIT))
        return false;
    struct sv_shm_mapping *mapping =
        sv_dict_obtain(&link->mappings, &packet->id, sizeof(packet->id), sizeof(*mapping));
    if (mapping == NULL || (mapping->base != NULL && !mapping->has_steps))
        return false;
    if (!mapping->has_steps)
        mapping->bytes = packet->bytes;
    mapping->has_steps = true;
    struct step step = { fd, packet->step_bytes };
    if (sv_buffer_append(&mapping->steps, &step, sizeof(step)) != SV_OK) {
        give_up(van, mapping);
        return false;
    }
    if (van->base.events->may_wait_for_gpu(&van->base))
        use_steps(van, mapping);
    return true;
}

int sv_shm_take_packets(struct sv_shm_link *link)
{
    struct sv_shm_packet packet;
    int status, memfd;
    while ((status = sv_shm_packet_receive(link->socket, &packet, &memfd)) == SV_OK) {
        struct sv_shm_mapping *mapping = find_mapping(link, packet.id);
        if (packet.type == SV_SHM_SHARE && mapping == NULL && !(packet.id & SV_SHM_GPU_ID_BIT)) {
            map_slab(link, &packet, memfd);
        } else if (packet.type == SV_SHM_RECALL && mapping != NULL) {
            sv_dict_remove(&link->mappings, &packet.id, sizeof(packet.id));
            unmap(sv_shm_van_of(link), mapping);
        } else if (packet.type == SV_SHM_MAPPED) {
            sv_shm_note_mapped(link, packet.id);
        } else if (packet.type == SV_SHM_STEP && take_step(link, &packet, memfd)) {
            continue;
        }
        sv_close_fd(memfd);
    }
    return status;
}

static void open_handle(const struct sv_shm_van *van, struct sv_shm_mapping *mapping,
                        const uint8_t *handle)
{
    struct sv_gpu *gpu = van->config.gpu;
    void *base;
    if (gpu->ops->ipc_open(gpu, handle, &base) != SV_OK) {
        give_up(van, mapping);
        return;
    }
    /* Where the driver does not tell its size, the GPU's own page tables are the only check. */
    struct sv_gpu_allocation found;
    bool sized = gpu->ops->locate(gpu, base, &found) == SV_OK && found.bytes > 0;
    mapping->base = base;
    mapping->bytes = sized ? found.bytes : UINT64_MAX;
}

static bool is_whole(const struct sv_shm_mapping *mapping)
{
    return mapping != NULL && mapping->base != NULL &&
           (!mapping->has_steps || mapping->stepped_bytes == mapping->bytes);
}

static struct sv_shm_mapping *map_gpu_memory(struct sv_shm_link *link, const struct sv_shm_key *key)
{
    struct sv_shm_mapping *mapping =
        sv_dict_obtain(&link->mappings, &key->id, sizeof(key->id), sizeof(*mapping));
    if (mapping == NULL || mapping->is_announced)
        return mapping;
    if (mapping->has_steps)
        use_steps(sv_shm_van_of(link), mapping);
    else if (!mapping->has_failed)
        open_handle(sv_shm_van_of(link), mapping, key->handle);
    if (!is_whole(mapping))
        return NULL;
    /* If this is lost, the owner merely goes on expecting to be asked for copies. */
    struct sv_shm_packet packet = { .type = SV_SHM_MAPPED, .id = key->id };
    sv_shm_packet_send(link->socket, &packet, -1);
    mapping->is_announced = true;
    return mapping;
}

char *sv_shm_map(struct sv_van_link *base, const struct sv_key *key, bool pin)
{
    struct sv_shm_link *link = (struct sv_shm_link *)base;
    struct sv_gpu *gpu = sv_shm_van_of(link)->config.gpu;
    struct sv_shm_key given;
    memcpy(&given, key->van, sizeof(given));
    if (key->on_gpu && gpu == NULL)
        return NULL;
    if (link->same_process)
        return !key->on_gpu || given.id == (uint64_t)gpu->index ? given.address : NULL;
    if ((key->on_gpu != 0) != ((given.id & SV_SHM_GPU_ID_BIT) != 0))
        return NULL;

    /* Descriptors were sent before their key, and a recall before the next use of an address. A
     * failure stays on the socket for `progress` to find. */
    struct sv_shm_mapping *mapping = find_mapping(link, given.id);
    if (!is_whole(mapping)) {
        sv_shm_take_packets(link);
        mapping = find_mapping(link, given.id);
    }
    if (key->on_gpu)
        mapping = map_gpu_memory(link, &given);
    if (!is_whole(mapping) || !sv_range_fits(given.offset, key->bytes, mapping->bytes))
        return NULL;
    if (pin && !key->on_gpu && !mapping->pin_tried) {
        mapping->pin_tried = true; /* copies work without, more slowly */
        mapping->pinned = gpu->ops->pin(gpu, mapping->base, mapping->bytes) == SV_OK;
    }
    return (char *)mapping->base + given.offset;
}
