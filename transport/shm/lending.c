/* Lending memory to a peer on this host. mapping.c has the peer's side.
 *
 * A host slab travels as a descriptor, ahead of the first key that names it. GPU memory travels as
 * the IPC handle of its whole allocation, inside the key. GPU memory that was mapped in steps, as
 * PyTorch's expandable segments are, has no such handle: it travels as a descriptor for each step
 * that the region touches. Each is lent once per link, until the owner recalls it. A peer in the
 * same process just gets the address.
 *
 * A peer's mapping keeps GPU memory allocated after the program has freed it, and nothing tells of
 * a free. Unmapping after each task is no answer, since it waits for all of the peer's kernels. So
 * the owner keeps asking the driver which of its allocations are gone, and recalls those. */
#include <stdlib.h>
#include <string.h>

#include "src/device/allocations.h"
#include "transport/shm/shm.h"

/* A buffer this large may be a temporary whose memory the program needs back at once. So its
 * allocation is recalled straight after its first task, and stays mapped only from the second. */
#define TEMPORARY_BYTES (256 * SV_MIB)

struct sv_shm_loan {
    uint64_t id;
    size_t steps_sent;
    bool is_mapped; /* the peer has said so; only for GPU memory */
};

enum export_way {
    BY_HANDLE,
    BY_STEPS,
    DECLINED,
};

/* The adjacent allocations that some region touches. */
struct sv_shm_export {
    struct export_name {
        uint64_t first_id, count; /* of the allocations */
    } name;                       /* its key */
    struct sv_gpu_allocations allocations;
    uint64_t id;      /* new after each recall, so that a late recall cannot undo a later loan */
    uint64_t regions; /* that are open in it, and have it as their state */
    enum export_way way;
    bool is_reused;
    uint8_t handle[SV_GPU_IPC_BYTES];
};

static struct sv_shm_loan *find_loan(struct sv_shm_link *link, uint64_t id)
{
    return sv_dict_find(&link->loans, &id, sizeof(id));
}

static bool lend(struct sv_shm_link *link, uint64_t id, uint64_t bytes, int memfd)
{
    if (find_loan(link, id) != NULL)
        return true;
    if (sv_dict_obtain(&link->loans, &id, sizeof(id), sizeof(struct sv_shm_loan)) == NULL)
        return false;
    struct sv_shm_packet packet = { .type = SV_SHM_SHARE, .id = id, .bytes = bytes };
    int status = memfd < 0 ? SV_OK : sv_shm_packet_send(link->socket, &packet, memfd);
    /* A dead peer is no lack of resources: the link is about to break, and ends the move. */
    if (status == SV_OK || status == SV_EPEERLOST)
        return true;
    free(sv_dict_remove(&link->loans, &id, sizeof(id)));
    return false;
}

/* If a packet cannot be sent, the peer keeps the pages until the link closes. */
static void recall(struct sv_shm_van *van, uint64_t id)
{
    struct sv_shm_packet packet = { .type = SV_SHM_RECALL, .id = id };
    struct sv_shm_link *link;
    DL_FOREACH(van->links, link) {
        struct sv_shm_loan *loan = sv_dict_remove(&link->loans, &id, sizeof(id));
        if (loan != NULL)
            sv_shm_packet_send(link->socket, &packet, -1);
        free(loan);
    }
}

static char *export_base(const struct sv_shm_export *export)
{
    return export->allocations.items[0].base;
}

static uint64_t export_bytes(const struct sv_shm_export *export)
{
    return (uint64_t)(sv_gpu_allocations_end(&export->allocations) - export_base(export));
}

static void export_free(void *item)
{
    struct sv_shm_export *export = item;
    sv_gpu_allocations_free(&export->allocations);
    free(export);
}

static void recall_freed_allocations(struct sv_shm_van *van)
{
    struct sv_shm_export *export;
    SV_DICT_EACH(export, &van->exports) {
        if (export->regions == 0 &&
            !sv_gpu_allocations_exist(van->config.gpu, &export->allocations, export_base(export),
                                      export_bytes(export))) {
            recall(van, export->id);
            export_free(sv_dict_remove(&van->exports, &export->name, sizeof(export->name)));
        }
    }
}

/* It takes the allocations over if it adds an export. */
static struct sv_shm_export *export_of(struct sv_shm_van *van,
                                       struct sv_gpu_allocations *allocations)
{
    struct sv_gpu *gpu = van->config.gpu;
    struct export_name name = { allocations->items[0].id, allocations->count };
    struct sv_shm_export *export = sv_dict_find(&van->exports, &name, sizeof(name));
    if (export != NULL && sv_gpu_allocations_equal(&export->allocations, allocations))
        return export;
    recall_freed_allocations(van); /* these may have the address, or the name, of one of them */
    export = sv_dict_obtain(&van->exports, &name, sizeof(name), sizeof(*export));
    if (export == NULL || export->id != 0)
        return NULL;
    export->allocations = *allocations;
    *allocations = (struct sv_gpu_allocations){ 0 };
    export->id = ++van->last_export_id | SV_SHM_GPU_ID_BIT;
    bool has_handle =
        name.count == 1 && gpu->ops->ipc_export(gpu, export_base(export), export->handle) == SV_OK;
    export->way = has_handle ? BY_HANDLE : BY_STEPS;
    return export;
}

/* Send the steps that the peer lacks, as far as it keeps up; a later offer sends more.
 * Returns whether it has them all. */
static bool lend_steps(struct sv_shm_link *link, struct sv_shm_export *export)
{
    const struct sv_van_config *config = &sv_shm_van_of(link)->config;
    struct sv_shm_loan *loan = find_loan(link, export->id);
    for (; loan->steps_sent < export->allocations.count; loan->steps_sent++) {
        const struct sv_gpu_allocation *step = &export->allocations.items[loan->steps_sent];
        if (sv_shm_is_backlogged(link->socket))
            return false;
        int fd;
        if (config->gpu->ops->step_export(config->gpu, step->base, &fd) != SV_OK) {
            sv_log(config->log, SV_LOG_INFO, "staging a GPU buffer: %s", sv_last_error());
            export->way = DECLINED;
            return false;
        }
        struct sv_shm_packet packet = { .type = SV_SHM_STEP,
                                        .id = export->id,
                                        .bytes = export_bytes(export),
                                        .step_bytes = step->bytes };
        int status = sv_shm_packet_send(link->socket, &packet, fd);
        sv_close_fd(fd);
        if (status != SV_OK)
            return false;
    }
    return true;
}

static bool offer_gpu_region(struct sv_shm_link *link, struct sv_region *region,
                             struct sv_shm_key *key)
{
    struct sv_shm_van *van = sv_shm_van_of(link);
    void **state = sv_van_state(&van->base, region);
    struct sv_shm_export *export = *state;
    if (export == NULL) {
        struct sv_gpu_allocations found;
        if (sv_gpu_allocations_find(van->config.gpu, region->base, region->bytes, &found) !=
                SV_OK ||
            found.count == 0)
            return false;
        export = *state = export_of(van, &found);
        sv_gpu_allocations_free(&found);
        if (export == NULL)
            return false;
        export->regions++;
    }
    key->id = export->id;
    key->offset = (uint64_t)(region->base - export_base(export));
    memcpy(key->handle, export->handle, sizeof(key->handle));
    return export->way != DECLINED && lend(link, key->id, 0, -1) &&
           (export->way == BY_HANDLE || lend_steps(link, export));
}

bool sv_shm_offer(struct sv_van_link *base, struct sv_region *region, struct sv_key *key)
{
    struct sv_shm_link *link = (struct sv_shm_link *)base;
    struct sv_shm_van *van = sv_shm_van_of(link);
    struct sv_shm_key made = { .id = region->id };
    if (link->same_process) {
        made.id = region->on_gpu ? (uint64_t)van->config.gpu->index : 0;
        made.address = region->base;
    } else if (region->on_gpu) {
        if (!offer_gpu_region(link, region, &made))
            return false;
    } else {
        if (region->memfd < 0 || !lend(link, region->id, region->bytes, region->memfd))
            return false;
        *sv_van_state(base->van, region) = van;
    }
    if (key != NULL)
        memcpy(key->van, &made, sizeof(made));
    return true;
}

void sv_shm_forget(struct sv_van *base, struct sv_region *region)
{
    struct sv_shm_van *van = (struct sv_shm_van *)base;
    struct sv_shm_export *export = region->on_gpu ? *sv_van_state(base, region) : NULL;
    *sv_van_state(base, region) = NULL;
    if (export == NULL) {
        recall(van, region->id);
        return;
    }
    if (--export->regions > 0)
        return;
    if (region->lasting || (region->bytes >= TEMPORARY_BYTES && !export->is_reused)) {
        recall(van, export->id);
        export->id = ++van->last_export_id | SV_SHM_GPU_ID_BIT;
    }
    export->is_reused = base->needs_tidying = true;
}

bool sv_shm_peer_maps(struct sv_van_link *link, const struct sv_region *region)
{
    const struct sv_shm_export *export =
        region->on_gpu ? region->van_states[link->van->state_index] : NULL;
    const struct sv_shm_loan *loan =
        export != NULL ? find_loan((struct sv_shm_link *)link, export->id) : NULL;
    return loan != NULL && loan->is_mapped;
}

void sv_shm_note_mapped(struct sv_shm_link *link, uint64_t id)
{
    struct sv_shm_loan *loan = find_loan(link, id);
    if (loan != NULL)
        loan->is_mapped = true;
}

bool sv_shm_tidy_exports(struct sv_shm_van *van)
{
    recall_freed_allocations(van);
    bool any_idle = false;
    const struct sv_shm_export *export;
    SV_DICT_EACH(export, &van->exports)
        any_idle |= export->regions == 0;
    return any_idle;
}

void sv_shm_drop_exports(struct sv_shm_van *van)
{
    sv_dict_free(&van->exports, export_free);
}
