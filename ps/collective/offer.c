/* The receiver's side of a message that goes from GPU to GPU inside a host.
 *
 * A worker has one landing area of GPU memory, which its senders map. When a receive from that host
 * has its round, it offers the sender a place there. If the send is on a stream and takes the
 * offer, its copy goes to that place, and its round is posted as placed and moves no bytes. Any
 * other send ignores the offer. So neither end depends on what kind the other is. offered.c is the
 * other side.
 *
 *     receiver                           sender
 *     PLACE_OFFER     ---------------->  keeps it until a send takes it
 *     PLACE_WITHDRAW  ---------------->  unless the round has come placed
 *                     <----------------  PLACE_RELEASE, once no copy can go there any more
 *
 * Invariant: a place is used again only if its round has succeeded, or its sender has released it
 * or is surely gone. */
#include <string.h>
#include <utlist.h>

#include "ps/collective/message.h"

/* For less, the way through pinned memory is as quick. */
#define MIN_PLACED_BYTES (256 * SV_KIB)
#define PLACE_ALIGN 256

struct sv_offer {
    struct sv_offer_record record;
    struct sv_peer *peer;
    struct sv_link *link;
    uint64_t incarnation;
    bool is_withdrawn; /* its receive has ended, and the sender has yet to release it */
    struct sv_offer *prev, *next;
};

struct sv_peer *sv_placing_peer(const struct sv_message_end *end)
{
    if (end->bytes < MIN_PLACED_BYTES || end->peer == SV_ANY_MEMBER)
        return NULL;
    const struct sv_member *member = end->group->groups->member;
    struct sv_peer *peer = sv_member_worker(member, end->group->ranks[end->peer]);
    enum sv_van_kind van = SV_VAN_SHM;
    if (sv_peer_name(peer) != member->self &&
        (sv_peer_info(peer)->gpu == NULL || sv_peer_van(peer, &van) != SV_OK))
        return NULL;
    return van == SV_VAN_SHM ? peer : NULL;
}

/* Without the lock. */
static int allocate_area(struct sv_gpu *gpu, void **area_p, uint8_t *handle)
{
    SV_TRY(gpu->ops->alloc(gpu, SV_LANDING_BYTES, area_p));
    return gpu->ops->ipc_export(gpu, *area_p, handle);
}

void sv_landing_open(struct sv_messages *messages)
{
    const struct sv_member *member = messages->member;
    struct sv_landing *landing = &messages->landing;
    if (landing->was_tried)
        return;
    landing->was_tried = true;
    sv_runtime_unlock(member->runtime);
    int status = allocate_area(member->gpu, &landing->area, landing->handle);
    if (status != SV_OK)
        sv_log(&member->settings.log, SV_LOG_INFO,
               "this host's messages will pass through host memory: %s", sv_last_error());
    sv_runtime_lock(member->runtime);
    landing->is_open = status == SV_OK;
}

static void drop(struct sv_landing *landing, struct sv_offer *offer)
{
    DL_DELETE(landing->offers, offer);
    free(offer);
    landing->is_full = false;
}

void sv_landing_close(struct sv_messages *messages)
{
    struct sv_gpu *gpu = messages->member->gpu;
    while (messages->landing.offers != NULL)
        drop(&messages->landing, messages->landing.offers);
    if (messages->landing.area != NULL)
        gpu->ops->free(gpu, messages->landing.area);
}

/* One that has only stopped may have a copy on its stream. */
static bool has_lost_its_sender(const struct sv_offer *offer)
{
    return sv_link_error(offer->link) != NULL && !sv_link_on_loan(offer->link) &&
           (sv_peer_has_left(offer->peer) ||
            sv_peer_info(offer->peer)->incarnation != offer->incarnation);
}

/* The first gap that is large enough, and the offer after it. */
static bool find_room(struct sv_landing *landing, uint64_t bytes, uint64_t *offset_p,
                      struct sv_offer **next_p)
{
    struct sv_offer *offer, *next;
    *offset_p = 0;
    DL_FOREACH_SAFE(landing->offers, offer, next) {
        if (offer->is_withdrawn && has_lost_its_sender(offer))
            drop(landing, offer);
        else if (*offset_p + bytes > offer->record.offset)
            *offset_p = sv_round_up(offer->record.offset + offer->record.bytes, PLACE_ALIGN);
        else
            break;
    }
    *next_p = offer;
    return *offset_p + bytes <= SV_LANDING_BYTES;
}

struct sv_offer *sv_offer_make(struct sv_landing *landing, struct sv_peer *peer,
                               struct sv_offer_id id, uint64_t bytes)
{
    struct sv_offer *next, *offer;
    uint64_t offset;
    if (!landing->is_open || sv_peer_link(peer) == NULL ||
        sv_link_error(sv_peer_link(peer)) != NULL)
        return NULL;
    landing->is_full = !find_room(landing, bytes, &offset, &next);
    if (landing->is_full || (offer = malloc(sizeof(*offer))) == NULL)
        return NULL;
    *offer = (struct sv_offer){ .record = { .id = id, .offset = offset, .bytes = bytes },
                                .peer = peer,
                                .link = sv_peer_link(peer),
                                .incarnation = sv_peer_info(peer)->incarnation };
    memcpy(offer->record.handle, landing->handle, sizeof(landing->handle));
    DL_PREPEND_ELEM(landing->offers, next, offer);
    sv_link_send(offer->link, SV_RECORD_PLACE_OFFER, &offer->record, sizeof(offer->record));
    return offer;
}

char *sv_offer_place(const struct sv_landing *landing, const struct sv_offer *offer)
{
    return (char *)landing->area + offer->record.offset;
}

void sv_offer_close(struct sv_landing *landing, struct sv_offer *offer, bool has_arrived,
                    bool was_placed)
{
    if (offer == NULL)
        return;
    if (!was_placed)
        sv_link_send(offer->link, SV_RECORD_PLACE_WITHDRAW, &offer->record.id,
                     sizeof(offer->record.id));
    offer->is_withdrawn = true;
    if (has_arrived || was_placed)
        drop(landing, offer);
}

void sv_offer_release(struct sv_landing *landing, const struct sv_record *record)
{
    struct sv_offer *offer, *next;
    DL_FOREACH_SAFE(landing->offers, offer, next)
        if (offer->is_withdrawn && offer->link == record->link &&
            memcmp(&offer->record.id, record->data, sizeof(offer->record.id)) == 0)
            drop(landing, offer);
}
