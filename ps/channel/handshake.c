/* How the two ends find each other, and swap the keys of their memory. */
#include "ps/channel/internal.h"

#define MAX_MESSAGE_BYTES                                                                          \
    (sizeof(struct sv_message_record) + SV_MESSAGE_INLINE_BYTES +                                  \
     SV_MAX_PARCELS * (sizeof(struct sv_parcel_record) + sizeof(struct sv_target) + 8))

/* A worker's OPEN, which a server keeps until its program opens a channel of that name. */
struct sv_pending_open {
    struct sv_link *link;
    uint64_t id;
    bool shares_gpu;
    struct sv_pending_open *prev, *next;
    char text[]; /* as in the record */
};

static void set_stage(struct sv_channel_peer *peer, enum sv_opening_stage stage)
{
    static const char *const names[] = { "new", "requested", "offered", "done" };
    sv_assert(peer->channel->state == SV_CHANNEL_OPENING && peer->stage != SV_OPENING_DONE);
    peer->stage = stage;
    sv_channel_debug(peer->channel, "the opening with " SV_PEER_FORMAT " is %s",
                     SV_PEER_ARGS(peer->id), names[stage]);
}

/* Tie the peer to the link and the id that an OPEN goes on or has come with. */
static void bind_peer(struct sv_channel_peer *peer, struct sv_link *link, uint64_t id,
                      bool shares_gpu)
{
    peer->link = link;
    peer->channel_id = id;
    peer->maps = sv_link_maps(link);
    peer->shares_gpu = shares_gpu && peer->maps && peer->channel->gpu != NULL;
    set_stage(peer, SV_OPENING_REQUESTED);
}

void sv_channel_drop_areas(struct sv_channel_peer *peer)
{
    struct sv_transport *transport = peer->channel->transport;
    if (peer->wire != peer->local)
        sv_allocation_free(transport, peer->wire);
    sv_allocation_free(transport, peer->local);
    free(peer->slabs);
    peer->wire = peer->local = NULL;
    peer->slabs = NULL;
    peer->slab_count = 0;
}

/* The link is up. This clears shares_gpu if the worker cannot map the areas. */
static int make_areas(struct sv_channel_peer *peer)
{
    struct sv_channel *channel = peer->channel;
    struct sv_transport *transport = channel->transport;
    uint64_t bytes = (uint64_t)channel->depth * (channel->in_stride + channel->out_stride);
    SV_TRY(sv_link_reserve(peer->link, (size_t)channel->depth * MAX_MESSAGE_BYTES));
    SV_TRY(channel->gpu != NULL ? sv_allocation_new(transport, SV_HEAP_GPU, bytes, &peer->local)
                                : sv_allocation_new_pages(transport, bytes, &peer->local));
    peer->wire = peer->local;
    if (peer->shares_gpu && !channel->is_server)
        return SV_OK;
    bool may_reach = channel->gpu == NULL || !peer->maps || peer->shares_gpu;
    if (may_reach && sv_link_reaches(peer->link, peer->local->region))
        return SV_OK;

    peer->shares_gpu = false;
    SV_TRY(sv_allocation_new(transport, SV_HEAP_SCRATCH, bytes, &peer->wire));
    if (channel->gpu != NULL)
        SV_TRY(sv_region_pin(transport, peer->wire->region));
    if (!sv_link_reaches(peer->link, peer->wire->region))
        return sv_fail(SV_ENOMEM,
                       "cannot share %" PRIu64 " bytes with " SV_PEER_FORMAT
                       "; raise ulimit -l and ulimit -n, or lower the depth or the capacities",
                       bytes, SV_PEER_ARGS(peer->id));
    return SV_OK;
}

/* Share every slab that the server's GPU heap has now, and keep them until the channel closes. */
static int list_slabs(struct sv_channel_peer *peer)
{
    struct sv_transport *transport = peer->channel->transport;
    size_t count = 1; /* there is at least the slab of the areas */
    while (sv_heap_slab(transport, SV_HEAP_GPU, count) != NULL)
        count++;
    SV_TRY(sv_calloc(&peer->slabs, count));
    for (; peer->slab_count < count; peer->slab_count++) {
        struct sv_region *slab = sv_heap_slab(transport, SV_HEAP_GPU, peer->slab_count);
        SV_TRY(sv_channel_hold(peer->channel, sv_region_holds(slab)));
        peer->slabs[peer->slab_count] = (struct sv_shared_slab){ slab->base, slab->bytes };
    }
    return SV_OK;
}

static void offer_places(struct sv_channel_peer *peer, struct sv_target *targets)
{
    struct sv_channel *channel = peer->channel;
    for (int slot = 0; slot < channel->depth; slot++) {
        struct sv_mailbox *mailbox = &peer->mailboxes[slot];
        channel->slots[slot].may_copy |= peer->wire != peer->local;
        for (uint32_t i = 0; i < mailbox->recv_count; i++) {
            channel->slots[slot].may_copy |= !sv_recv_offer(peer, &mailbox->recvs[i]);
            *targets++ = mailbox->recvs[i].target;
        }
    }
}

static int send_offer(struct sv_channel_peer *peer)
{
    struct sv_channel *channel = peer->channel;
    bool shares_slabs = channel->is_server && peer->shares_gpu;
    if (shares_slabs)
        SV_TRY(list_slabs(peer));
    struct sv_channel_offer_record head = { .channel = peer->channel_id,
                                            .shares_gpu = peer->shares_gpu,
                                            .slab_count = shares_slabs ? peer->slab_count : 0,
                                            .area_offset = peer->wire->offset };
    for (int slot = 0; slot < channel->depth; slot++)
        head.target_count += peer->mailboxes[slot].recv_count;
    if (shares_slabs || !peer->shares_gpu)
        sv_link_offer(peer->link, peer->wire->region, &head.area);
    struct sv_channel_offer_record *record =
        sv_link_record(peer->link, SV_RECORD_CHANNEL_OFFER,
                       sizeof(head) + head.target_count * sizeof(struct sv_target) +
                           head.slab_count * sizeof(struct sv_key));
    if (record == NULL)
        return sv_fail_with(sv_link_error(peer->link));
    *record = head;
    struct sv_target *targets = (void *)(record + 1);
    offer_places(peer, targets);
    struct sv_key *slabs = (void *)(targets + head.target_count);
    for (size_t i = 0; i < head.slab_count; i++)
        sv_link_offer(peer->link, sv_heap_slab(channel->transport, SV_HEAP_GPU, i), &slabs[i]);
    set_stage(peer, SV_OPENING_OFFERED);
    return SV_OK;
}

static void send_open(struct sv_channel_peer *peer)
{
    const struct sv_channel *channel = peer->channel;
    size_t name_bytes = strlen(channel->name) + 1, rest_bytes = strlen(channel->definition) + 1;
    struct sv_channel_open_record *record = sv_link_record(
        peer->link, SV_RECORD_CHANNEL_OPEN, sizeof(*record) + name_bytes + rest_bytes);
    if (record == NULL)
        return;
    *record = (struct sv_channel_open_record){ .channel = peer->channel_id,
                                               .shares_gpu = peer->shares_gpu };
    memcpy(record->text, channel->name, name_bytes);
    memcpy(record->text + name_bytes, channel->definition, rest_bytes);
}

static void refuse_mismatch(struct sv_channel *channel, const struct sv_pending_open *open,
                            const char *definition)
{
    sv_peer_id self = channel->member->self, worker = sv_link_peer(open->link);
    struct sv_error *error = sv_error_blaming(
        worker, SV_EMISMATCH, SV_PEER_FORMAT " gives it %s, but " SV_PEER_FORMAT " gives it %s",
        SV_PEER_ARGS(worker), definition, SV_PEER_ARGS(self), channel->definition);
    struct sv_channel_end_record end = { .channel = open->id, .released = true };
    sv_record_send(open->link, SV_RECORD_CHANNEL_END, &end, sizeof(end),
                   sv_error_blame(error, self));
    sv_channel_fail(channel, error);
}

/* Returns false if the OPEN is for another channel, or for a later one of this name. */
static bool answer_open(struct sv_channel *channel, const struct sv_pending_open *open)
{
    struct sv_channel_peer *peer = sv_channel_find_peer(channel, sv_link_peer(open->link));
    if (strcmp(open->text, channel->name) != 0 || channel->state != SV_CHANNEL_OPENING ||
        (peer != NULL && (peer->stage == SV_OPENING_DONE || peer->presence != SV_PRESENCE_HERE)))
        return false;
    const char *definition = open->text + strlen(open->text) + 1;
    if (peer == NULL || strcmp(definition, channel->definition) != 0) {
        refuse_mismatch(channel, open, definition);
        return true;
    }
    sv_channel_drop_areas(peer); /* of an offer that the worker could not map */
    bind_peer(peer, open->link, open->id, open->shares_gpu);
    if (make_areas(peer) != SV_OK || send_offer(peer) != SV_OK)
        sv_channel_fail(channel, sv_error_caught());
    return true;
}

static void answer_opens(struct sv_channel *channel)
{
    struct sv_pending_open *open, *next;
    DL_FOREACH_SAFE(channel->table->opens, open, next) {
        if (answer_open(channel, open)) {
            DL_DELETE(channel->table->opens, open);
            free(open);
        }
    }
}

int sv_channel_begin_handshake(struct sv_channel *channel)
{
    uint64_t id = ++channel->table->last_id;
    if (!channel->is_server)
        SV_TRY(sv_epoch_check_not_awaited(channel->member));
    for (int i = 0; i < channel->peer_count; i++) {
        struct sv_peer *entry = sv_peer_find(channel->member, channel->peers[i].id);
        if (!channel->is_server) {
            int status = sv_peer_reach(entry);
            if (status != SV_OK && status != SV_EAGAIN)
                return status;
            bind_peer(&channel->peers[i], sv_peer_link(entry), id, true);
            send_open(&channel->peers[i]);
        } else if (sv_peer_is_lost(entry)) {
            return sv_fail_with(sv_peer_error(entry));
        }
    }
    answer_opens(channel);
    return SV_OK;
}

int sv_channel_take_open(struct sv_channel_table *table, const struct sv_record *record)
{
    const struct sv_channel_open_record *given = record->data;
    size_t text_bytes = record->bytes - sv_min(record->bytes, sizeof(*given));
    if (table->member->settings.role != SV_ROLE_SERVER || text_bytes == 0 ||
        given->text[text_bytes - 1] != '\0' || strlen(given->text) + 1 == text_bytes)
        return sv_record_refuse(record->type, record->bytes);
    struct sv_pending_open *open = malloc(sizeof(*open) + text_bytes);
    if (open == NULL)
        return sv_fail_memory();
    *open =
        (struct sv_pending_open){ record->link, given->channel, .shares_gpu = given->shares_gpu };
    memcpy(open->text, given->text, text_bytes);
    DL_APPEND(table->opens, open);
    for (struct sv_channel *channel = table->channels; channel != NULL; channel = channel->next)
        answer_opens(channel);
    return SV_OK;
}

void sv_channel_drop_opens(struct sv_channel_table *table, sv_peer_id worker, uint64_t id)
{
    struct sv_pending_open *open, *next;
    DL_FOREACH_SAFE(table->opens, open, next) {
        if (sv_link_peer(open->link) == worker && (id == 0 || open->id == id)) {
            DL_DELETE(table->opens, open);
            free(open);
        }
    }
}

/* Returns false if the record is malformed, or comes out of turn. */
static bool read_offer(struct sv_channel_peer *peer, const struct sv_channel_offer_record *record,
                       size_t bytes)
{
    const struct sv_channel *channel = peer->channel;
    if (bytes < sizeof(*record) || record->target_count > bytes || record->slab_count > bytes ||
        bytes != sizeof(*record) + record->target_count * sizeof(struct sv_target) +
                     record->slab_count * sizeof(struct sv_key) ||
        peer->stage == SV_OPENING_DONE || (record->shares_gpu && !peer->shares_gpu))
        return false;
    peer->area = record->area;
    peer->area_offset = record->area_offset;
    for (int slot = 0; slot < channel->depth; slot++)
        peer->mailboxes[slot].target_count = 0;
    const struct sv_target *targets = (const void *)(record + 1);
    for (uint64_t i = 0; i < record->target_count; i++)
        if (targets[i].slot >= (uint64_t)channel->depth ||
            !sv_mailbox_add_target(&peer->mailboxes[targets[i].slot], &targets[i]))
            return false;
    return (channel->is_server && peer->shares_gpu) ||
           sv_range_fits(record->area_offset, (uint64_t)channel->depth * channel->out_stride,
                         record->area.bytes);
}

/* The mapping is held, since the worker's streams and graphs may outlast the server. */
static char *map_and_hold(struct sv_channel_peer *peer, const struct sv_key *key)
{
    char *data = sv_link_map(peer->link, key);
    if (data == NULL ||
        sv_channel_hold(peer->channel, sv_link_mapping_holds(peer->link, key)) != SV_OK)
        return NULL;
    return data;
}

/* Everything is mapped now, because mapping later might have to wait for a parked stream. */
static bool map_offer(struct sv_channel_peer *peer, const struct sv_channel_offer_record *record)
{
    char *area = map_and_hold(peer, &record->area);
    peer->slabs = calloc(record->slab_count + 1, sizeof(*peer->slabs));
    if (area == NULL || peer->slabs == NULL)
        return false;
    peer->area_data = area + record->area_offset;
    const struct sv_target *targets = (const void *)(record + 1);
    const struct sv_key *slabs = (const void *)(targets + record->target_count);
    for (; peer->slab_count < record->slab_count; peer->slab_count++) {
        const struct sv_key *key = &slabs[peer->slab_count];
        char *data = map_and_hold(peer, key);
        if (data == NULL)
            return false;
        peer->slabs[peer->slab_count] = (struct sv_shared_slab){ data, key->bytes };
    }
    for (int slot = 0; slot < peer->channel->depth; slot++) {
        struct sv_mailbox *mailbox = &peer->mailboxes[slot];
        for (uint32_t i = 0; i < mailbox->target_count; i++) {
            const struct sv_target *target = &mailbox->targets[i];
            char *data = map_and_hold(peer, &target->region);
            if (data == NULL && target->region.direct)
                return false;
            mailbox->target_data[i] = data != NULL ? data + target->offset : NULL;
        }
    }
    return true;
}

int sv_channel_take_offer(struct sv_channel_peer *peer, const struct sv_record *record)
{
    struct sv_channel *channel = peer->channel;
    const struct sv_channel_offer_record *offer = record->data;
    if (!read_offer(peer, offer, record->bytes))
        return sv_record_refuse(record->type, record->bytes);
    if (!channel->is_server) {
        peer->shares_gpu = offer->shares_gpu;
        if (peer->shares_gpu && !map_offer(peer, offer)) {
            sv_channel_drop_areas(peer);
            peer->shares_gpu = false;
            send_open(peer);
            return SV_OK;
        }
        if (make_areas(peer) != SV_OK || send_offer(peer) != SV_OK) {
            sv_channel_fail(channel, sv_error_caught());
            return SV_OK;
        }
    }
    sv_log(&channel->member->settings.log, SV_LOG_INFO, "channel \"%s\" to " SV_PEER_FORMAT ": %s",
           channel->name, SV_PEER_ARGS(peer->id),
           peer->shares_gpu            ? "through shared GPU memory"
           : peer->wire != peer->local ? "staged through host memory"
                                       : "direct");
    set_stage(peer, SV_OPENING_DONE);
    channel->all_map &= peer->maps;
    if (++channel->opened_count == channel->peer_count)
        sv_channel_set_state(channel, SV_CHANNEL_OPEN);
    return SV_OK;
}
