/* How the two ends find each other, and swap the keys of their memory. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "ps/channel/channel.h"

#define MAX_LETTER_BYTES                                                                           \
    (sizeof(struct sv_letter_record) + SV_INLINE_BYTES +                                           \
     SV_MAX_PARCELS * (sizeof(struct sv_parcel_record) + sizeof(struct sv_target) + 8))

struct sv_ask {
    struct sv_link *link;
    uint64_t id;
    bool shares_gpu;
    struct sv_ask *prev, *next;
    char text[];
};

void sv_partner_drop_areas(struct sv_partner *partner)
{
    struct sv_transport *transport = partner->channel->transport;
    if (partner->wire != partner->own)
        sv_allocation_free(transport, partner->wire);
    sv_allocation_free(transport, partner->own);
    free(partner->slabs);
    partner->wire = partner->own = NULL;
    partner->slabs = NULL;
    partner->slab_count = 0;
}

/* For a link that is up. shares_gpu is what the worker would like, and becomes what is so. */
static int make_areas(struct sv_partner *partner)
{
    struct sv_channel *channel = partner->channel;
    struct sv_transport *transport = channel->transport;
    uint64_t bytes = (uint64_t)channel->depth * (channel->in_stride + channel->out_stride);
    int status = sv_link_reserve(partner->link, (size_t)channel->depth * MAX_LETTER_BYTES);
    if (status == SV_OK)
        status = channel->gpu != NULL
                     ? sv_allocation_new(transport, SV_HEAP_GPU, bytes, &partner->own)
                     : sv_allocation_new_pages(transport, bytes, &partner->own);
    if (status != SV_OK)
        return status;
    partner->wire = partner->own;
    partner->shares_gpu &= channel->gpu != NULL;
    if (partner->shares_gpu && !channel->is_server)
        return SV_OK;
    bool may_reach = channel->gpu == NULL || !partner->maps || partner->shares_gpu;
    if (may_reach && sv_link_reaches(partner->link, partner->own->region))
        return SV_OK;

    partner->shares_gpu = false;
    status = sv_allocation_new(transport, SV_HEAP_SCRATCH, bytes, &partner->wire);
    if (status == SV_OK && channel->gpu != NULL)
        status = sv_region_pin(transport, partner->wire->region);
    if (status == SV_OK && !sv_link_reaches(partner->link, partner->wire->region))
        status = sv_fail(SV_ENOMEM,
                         "cannot share %" PRIu64 " bytes with " SV_PEER_FORMAT
                         "; raise ulimit -l and ulimit -n, or lower the depth or the capacities",
                         bytes, SV_PEER_ARGS(partner->peer));
    return status;
}

static int list_slabs(struct sv_partner *partner)
{
    struct sv_transport *transport = partner->channel->transport;
    size_t count = 1; /* its own areas lie in one */
    while (sv_heap_slab(transport, SV_HEAP_GPU, count) != NULL)
        count++;
    partner->slabs = calloc(count, sizeof(*partner->slabs));
    if (partner->slabs == NULL)
        return sv_fail_memory();
    for (; partner->slab_count < count; partner->slab_count++) {
        struct sv_region *slab = sv_heap_slab(transport, SV_HEAP_GPU, partner->slab_count);
        if (sv_channel_hold(partner->channel, &slab->holds) != SV_OK)
            return sv_error_status();
        partner->slabs[partner->slab_count] = (struct sv_lent_slab){ slab->base, slab->bytes };
    }
    return SV_OK;
}

static void offer_places(struct sv_partner *partner, struct sv_target *targets)
{
    struct sv_channel *channel = partner->channel;
    for (int slot = 0; slot < channel->depth; slot++) {
        struct sv_track *track = &partner->tracks[slot];
        channel->slots[slot].may_copy |= partner->wire != partner->own;
        for (uint32_t i = 0; i < track->berth_count; i++) {
            channel->slots[slot].may_copy |= !sv_berth_offer(partner, &track->berths[i]);
            *targets++ = track->berths[i].target;
        }
    }
}

static int send_offer(struct sv_partner *partner)
{
    struct sv_channel *channel = partner->channel;
    bool lends = channel->is_server && partner->shares_gpu;
    int status = lends ? list_slabs(partner) : SV_OK;
    if (status != SV_OK)
        return status;
    struct sv_offer_record head = { .channel = partner->id,
                                    .shares_gpu = partner->shares_gpu,
                                    .slab_count = lends ? partner->slab_count : 0,
                                    .area_offset = partner->wire->offset };
    for (int slot = 0; slot < channel->depth; slot++)
        head.target_count += partner->tracks[slot].berth_count;
    if (lends || !partner->shares_gpu)
        sv_link_offer(partner->link, partner->wire->region, &head.area);
    struct sv_offer_record *record =
        sv_link_record(partner->link, SV_RECORD_OFFER,
                       sizeof(head) + head.target_count * sizeof(struct sv_target) +
                           head.slab_count * sizeof(struct sv_key));
    if (record == NULL)
        return sv_fail_with(sv_link_error(partner->link));
    *record = head;
    struct sv_target *targets = (void *)(record + 1);
    offer_places(partner, targets);
    struct sv_key *slabs = (void *)(targets + head.target_count);
    for (size_t i = 0; i < head.slab_count; i++)
        sv_link_offer(partner->link, sv_heap_slab(channel->transport, SV_HEAP_GPU, i), &slabs[i]);
    partner->offered = true;
    return SV_OK;
}

static void send_ask(struct sv_partner *partner)
{
    const struct sv_channel *channel = partner->channel;
    size_t name_bytes = strlen(channel->name) + 1, rest_bytes = strlen(channel->definition) + 1;
    struct sv_ask_record *record =
        sv_link_record(partner->link, SV_RECORD_ASK, sizeof(*record) + name_bytes + rest_bytes);
    if (record == NULL)
        return;
    *record = (struct sv_ask_record){ .channel = partner->id, .shares_gpu = partner->shares_gpu };
    memcpy(record->text, channel->name, name_bytes);
    memcpy(record->text + name_bytes, channel->definition, rest_bytes);
}

static int fail_mismatch(const struct sv_channel *channel, const struct sv_ask *ask,
                         const char *definition)
{
    sv_peer_id self = sv_member_self(channel->hub->member), peer = sv_link_peer(ask->link);
    sv_error_init(sv_error_last(), SV_EMISMATCH,
                  SV_PEER_FORMAT " gives it %s, but " SV_PEER_FORMAT " gives it %s",
                  SV_PEER_ARGS(peer), definition, SV_PEER_ARGS(self), channel->definition);
    sv_error_blame(sv_error_last(), peer);
    sv_error_blame(sv_error_last(), self);
    struct sv_end_record end = { .channel = ask->id, .released = true };
    sv_fault_send(ask->link, SV_RECORD_END, &end, sizeof(end));
    return SV_EMISMATCH;
}

/* Returns false if the ask is for another channel, or for a later one of this name. */
static bool answer_ask(struct sv_channel *channel, const struct sv_ask *ask)
{
    struct sv_partner *partner = sv_partner_of(channel, sv_link_peer(ask->link));
    if (strcmp(ask->text, channel->name) != 0 || channel->failed ||
        channel->ready_count == channel->partner_count ||
        (partner != NULL && (partner->ready || partner->ended)))
        return false;
    const char *definition = ask->text + strlen(ask->text) + 1;
    int status = SV_OK;
    if (partner == NULL || strcmp(definition, channel->definition) != 0) {
        status = fail_mismatch(channel, ask, definition);
    } else {
        sv_partner_drop_areas(partner);
        partner->offered = false;
        partner->link = ask->link;
        partner->id = ask->id;
        partner->maps = sv_link_maps(ask->link);
        partner->shares_gpu = ask->shares_gpu && partner->maps;
        status = make_areas(partner);
        if (status == SV_OK)
            status = send_offer(partner);
    }
    if (status != SV_OK)
        sv_channel_fail(channel);
    return true;
}

static void answer_asks(struct sv_channel *channel)
{
    struct sv_ask *ask, *next;
    DL_FOREACH_SAFE(channel->hub->asks, ask, next) {
        if (answer_ask(channel, ask)) {
            DL_DELETE(channel->hub->asks, ask);
            free(ask);
        }
    }
}

int sv_handshake_begin(struct sv_channel *channel)
{
    struct sv_hub *hub = channel->hub;
    uint64_t id = ++hub->last_id;
    int status = SV_OK;
    for (int i = 0; i < channel->partner_count && status == SV_OK; i++) {
        struct sv_partner *partner = &channel->partners[i];
        status = hub->reach(hub, sv_peer_rank(partner->peer), &partner->link);
        if (status != SV_OK || channel->is_server)
            continue;
        partner->id = id;
        partner->maps = sv_link_maps(partner->link);
        partner->shares_gpu = partner->maps && channel->gpu != NULL;
        send_ask(partner);
    }
    if (status == SV_OK)
        answer_asks(channel);
    return status;
}

int sv_handshake_take_ask(struct sv_hub *hub, struct sv_link *link, const void *data, size_t bytes)
{
    const struct sv_ask_record *record = data;
    size_t text_bytes = bytes - sv_min(bytes, sizeof(*record));
    if (hub->member->settings.role != SV_ROLE_SERVER || text_bytes == 0 ||
        record->text[text_bytes - 1] != '\0' || strlen(record->text) + 1 == text_bytes)
        return sv_record_refuse(SV_RECORD_ASK, bytes);
    struct sv_ask *ask = malloc(sizeof(*ask) + text_bytes);
    if (ask == NULL)
        return sv_fail_memory();
    *ask = (struct sv_ask){ .link = link, .id = record->channel, .shares_gpu = record->shares_gpu };
    memcpy(ask->text, record->text, text_bytes);
    DL_APPEND(hub->asks, ask);
    for (struct sv_channel *channel = hub->channels; channel != NULL; channel = channel->next)
        answer_asks(channel);
    return SV_OK;
}

void sv_asks_drop(struct sv_hub *hub, sv_peer_id peer, uint64_t id)
{
    struct sv_ask *ask, *next;
    DL_FOREACH_SAFE(hub->asks, ask, next) {
        if (sv_link_peer(ask->link) == peer && (id == 0 || ask->id == id)) {
            DL_DELETE(hub->asks, ask);
            free(ask);
        }
    }
}

bool sv_target_valid(const struct sv_target *target)
{
    return !target->region.direct ||
           sv_range_fits(target->offset, target->bytes, target->region.bytes);
}

static bool read_offer(struct sv_partner *partner, const struct sv_offer_record *record,
                       size_t bytes)
{
    const struct sv_channel *channel = partner->channel;
    if (bytes < sizeof(*record) || record->target_count > bytes || record->slab_count > bytes ||
        bytes != sizeof(*record) + record->target_count * sizeof(struct sv_target) +
                     record->slab_count * sizeof(struct sv_key) ||
        partner->ready || (record->shares_gpu && !partner->shares_gpu))
        return false;
    partner->area = record->area;
    partner->area_offset = record->area_offset;
    for (int slot = 0; slot < channel->depth; slot++)
        partner->tracks[slot].target_count = 0;
    const struct sv_target *targets = (const void *)(record + 1);
    for (uint64_t i = 0; i < record->target_count; i++) {
        if (targets[i].slot >= (uint64_t)channel->depth || !sv_target_valid(&targets[i]))
            return false;
        struct sv_track *track = &partner->tracks[targets[i].slot];
        if (track->target_count == SV_MAX_PARCELS)
            return false;
        track->targets[track->target_count++] = targets[i];
    }
    return (channel->is_server && partner->shares_gpu) ||
           sv_range_fits(record->area_offset, (uint64_t)channel->depth * channel->out_stride,
                         record->area.bytes);
}

/* The worker's streams and graphs use it, even after the server has gone. */
static char *map_and_hold(struct sv_partner *partner, const struct sv_key *key)
{
    char *data = sv_link_map(partner->link, key);
    if (data == NULL ||
        sv_channel_hold(partner->channel, sv_link_mapping_holds(partner->link, key)) != SV_OK)
        return NULL;
    return data;
}

/* Everything is mapped now, because mapping later might wait behind a stream that waits. */
static bool map_offer(struct sv_partner *partner, const struct sv_offer_record *record)
{
    char *area = map_and_hold(partner, &record->area);
    partner->slabs = calloc(record->slab_count + 1, sizeof(*partner->slabs));
    if (area == NULL || partner->slabs == NULL)
        return false;
    partner->area_data = area + record->area_offset;
    const struct sv_target *targets = (const void *)(record + 1);
    const struct sv_key *slabs = (const void *)(targets + record->target_count);
    for (; partner->slab_count < record->slab_count; partner->slab_count++) {
        const struct sv_key *key = &slabs[partner->slab_count];
        char *data = map_and_hold(partner, key);
        if (data == NULL)
            return false;
        partner->slabs[partner->slab_count] = (struct sv_lent_slab){ data, key->bytes };
    }
    for (int slot = 0; slot < partner->channel->depth; slot++) {
        struct sv_track *track = &partner->tracks[slot];
        for (uint32_t i = 0; i < track->target_count; i++) {
            const struct sv_target *target = &track->targets[i];
            char *data = map_and_hold(partner, &target->region);
            if (data == NULL && target->region.direct)
                return false;
            track->target_data[i] = data != NULL ? data + target->offset : NULL;
        }
    }
    return true;
}

int sv_handshake_take_offer(struct sv_partner *partner, const void *data, size_t bytes)
{
    struct sv_channel *channel = partner->channel;
    const struct sv_offer_record *record = data;
    if (!read_offer(partner, record, bytes))
        return sv_record_refuse(SV_RECORD_OFFER, bytes);
    if (!channel->is_server) {
        partner->shares_gpu = record->shares_gpu;
        if (partner->shares_gpu && !map_offer(partner, record)) {
            sv_partner_drop_areas(partner);
            partner->shares_gpu = false;
            send_ask(partner);
            return SV_OK;
        }
        if (make_areas(partner) != SV_OK || send_offer(partner) != SV_OK) {
            sv_channel_fail(channel);
            return SV_OK;
        }
    }
    sv_log(&channel->hub->member->settings.log, SV_LOG_INFO,
           "channel \"%s\" to " SV_PEER_FORMAT ": %s", channel->name, SV_PEER_ARGS(partner->peer),
           partner->shares_gpu             ? "through shared GPU memory"
           : partner->wire != partner->own ? "staged through host memory"
                                           : "direct");
    partner->ready = true;
    channel->ready_count++;
    return SV_OK;
}
