/* The sender's side of offer.c: the offers that wait here, and the receivers' landing areas.
 *
 * The copier maps an area when its first offer has come, and unmaps it when its owner has gone.
 * Both may wait for the whole GPU, so it does that only while no stream is parked. No stream
 * depends on it, since sends go through pinned memory until then. */
#include <string.h>
#include <utlist.h>

#include "ps/collective/message.h"

struct sv_mapped_area {
    struct sv_peer *peer;
    uint8_t handle[SV_GPU_IPC_BYTES];
    char *base; /* NULL until it is mapped, or if it cannot be */
    bool was_tried;
    bool is_own;
    bool is_stale;    /* its owner has gone */
    bool is_offering; /* no send has waited for an offer in vain since the last one came */
    size_t offers;
    struct sv_mapped_area *prev, *next;
};

struct sv_offered {
    struct sv_offer_id id; /* its key */
    uint64_t offset, bytes;
    struct sv_mapped_area *area;
    struct sv_link *link;
    bool is_taken, is_withdrawn;
};

/* --- Areas --- */

static struct sv_mapped_area *area_of(const struct sv_messages *messages,
                                      const struct sv_peer *peer)
{
    struct sv_mapped_area *area = messages->areas;
    while (area != NULL && (area->peer != peer || area->is_stale))
        area = area->next;
    return area;
}

static int obtain_area(struct sv_messages *messages, struct sv_peer *peer, const uint8_t *handle,
                       struct sv_mapped_area **area_p)
{
    struct sv_mapped_area *area = *area_p = area_of(messages, peer);
    if (area != NULL && memcmp(area->handle, handle, sizeof(area->handle)) == 0)
        return SV_OK;
    if (area != NULL)
        area->is_stale = true;
    SV_TRY(sv_calloc(area_p, 1));
    area = *area_p;
    area->peer = peer;
    memcpy(area->handle, handle, sizeof(area->handle));
    area->is_own = area->was_tried = sv_peer_name(peer) == messages->member->self;
    area->base = area->is_own ? messages->landing.area : NULL;
    DL_APPEND(messages->areas, area);
    return SV_OK;
}

static struct sv_mapped_area *first_due(const struct sv_messages *messages)
{
    struct sv_mapped_area *area = messages->areas;
    while (area != NULL && (area->is_stale ? area->offers > 0 : area->was_tried))
        area = area->next;
    return sv_runtime_parked(messages->member->runtime) == SV_PARKED_NO ? area : NULL;
}

bool sv_areas_need_copier(const struct sv_messages *messages)
{
    return first_due(messages) != NULL;
}

/* Without the lock. */
static void unmap_and_free(struct sv_gpu *gpu, struct sv_mapped_area *area)
{
    if (area->base != NULL && !area->is_own)
        gpu->ops->ipc_close(gpu, area->base);
    free(area);
}

bool sv_areas_tend(struct sv_messages *messages)
{
    const struct sv_member *member = messages->member;
    struct sv_mapped_area *area = first_due(messages);
    if (area == NULL)
        return false;
    bool unmaps = area->is_stale;
    void *base = NULL;
    area->was_tried = true;
    if (unmaps)
        DL_DELETE(messages->areas, area);
    sv_runtime_unlock(member->runtime);
    if (unmaps)
        unmap_and_free(member->gpu, area);
    else if (member->gpu->ops->ipc_open(member->gpu, area->handle, &base) != SV_OK)
        sv_log(&member->settings.log, SV_LOG_INFO,
               "messages to " SV_PEER_FORMAT " will pass through host memory: %s",
               SV_PEER_ARGS(sv_peer_name(area->peer)), sv_last_error());
    sv_runtime_lock(member->runtime);
    if (!unmaps)
        area->base = base;
    return true;
}

void sv_areas_close(struct sv_messages *messages)
{
    struct sv_mapped_area *area, *next;
    sv_dict_free(&messages->offered, free);
    DL_FOREACH_SAFE(messages->areas, area, next)
        unmap_and_free(messages->member->gpu, area);
}

/* --- Offers --- */

bool sv_offered_is_likely(const struct sv_messages *messages, const struct sv_peer *peer)
{
    const struct sv_mapped_area *area = area_of(messages, peer);
    return area != NULL && area->base != NULL && area->is_offering;
}

void sv_offered_note_miss(const struct sv_messages *messages, const struct sv_peer *peer)
{
    struct sv_mapped_area *area = area_of(messages, peer);
    if (area != NULL)
        area->is_offering = false;
}

struct sv_offered *sv_offered_take(struct sv_messages *messages, const struct sv_peer *peer,
                                   struct sv_offer_id id, uint64_t bytes)
{
    struct sv_offered *offered = sv_dict_find(&messages->offered, &id, sizeof(id));
    if (offered == NULL || offered->is_taken || offered->bytes != bytes ||
        offered->area->peer != peer || offered->area->base == NULL || offered->area->is_stale)
        return NULL;
    offered->is_taken = true;
    return offered;
}

char *sv_offered_place(const struct sv_offered *offered)
{
    return offered->area->base + offered->offset;
}

void sv_offered_close(struct sv_messages *messages, struct sv_offered *offered)
{
    if (offered == NULL)
        return;
    if (offered->is_withdrawn)
        sv_link_send(offered->link, SV_RECORD_PLACE_RELEASE, &offered->id, sizeof(offered->id));
    offered->area->offers--;
    free(sv_dict_remove(&messages->offered, &offered->id, sizeof(offered->id)));
}

int sv_offered_add(struct sv_messages *messages, const struct sv_record *record)
{
    const struct sv_offer_record *offer = record->data;
    if (!sv_range_fits(offer->offset, offer->bytes, SV_LANDING_BYTES) ||
        sv_dict_find(&messages->offered, &offer->id, sizeof(offer->id)) != NULL)
        return sv_record_refuse(record->type, record->bytes);
    struct sv_mapped_area *area;
    SV_TRY(obtain_area(messages, record->peer, offer->handle, &area));
    struct sv_offered *offered =
        sv_dict_obtain(&messages->offered, &offer->id, sizeof(offer->id), sizeof(*offered));
    if (offered == NULL)
        return sv_fail_memory();
    offered->offset = offer->offset;
    offered->bytes = offer->bytes;
    offered->area = area;
    offered->link = record->link;
    area->offers++;
    area->is_offering = true;
    return SV_OK;
}

void sv_offered_withdraw(struct sv_messages *messages, const struct sv_record *record)
{
    struct sv_offered *offered = sv_dict_find(&messages->offered, record->data, record->bytes);
    if (offered == NULL) {
        sv_link_send(record->link, SV_RECORD_PLACE_RELEASE, record->data, record->bytes);
        return;
    }
    offered->is_withdrawn = true;
    if (!offered->is_taken)
        sv_offered_close(messages, offered);
}

void sv_offered_hear(struct sv_messages *messages, const struct sv_event *event)
{
    bool has_gone = event->kind == SV_ON_LEFT || event->kind == SV_ON_RESTARTED;
    if (!has_gone && event->kind != SV_ON_LOSS)
        return;
    struct sv_offered *offered;
    SV_DICT_EACH(offered, &messages->offered)
        if (!offered->is_taken && sv_peer_name(offered->area->peer) == event->peer)
            sv_offered_close(messages, offered);
    struct sv_mapped_area *area;
    DL_FOREACH(messages->areas, area)
        area->is_stale |= has_gone && sv_peer_name(area->peer) == event->peer;
}
