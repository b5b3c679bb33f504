/* Reading the messages that arrive: where each tensor lies, and where it belongs. */
#include "ps/channel/internal.h"

int sv_parcel_read(const struct sv_parcel *parcel, struct sv_parcel_record *record,
                   uint64_t *bytes_p)
{
    *record = (struct sv_parcel_record){ .key = parcel->key, .dtype = (uint16_t)parcel->dtype };
    SV_TRY(sv_shape_read(parcel->dtype, parcel->axes, parcel->shape, &record->shape));
    *bytes_p = sv_shape_elements(&record->shape) * sv_dtype_size(parcel->dtype);
    return SV_OK;
}

/* What is left of a message's inline tensors. */
struct payload {
    const char *data;
    uint64_t bytes;
};

/* Where a tensor that is not in its place lies now, or NULL if the record is malformed. An inline
 * one is first copied to in_area. */
static const char *locate(const struct sv_channel_peer *peer, const struct sv_parcel_record *record,
                          uint64_t bytes, char *in_area, struct payload *payload)
{
    if (record->route == SV_ROUTE_SLAB) {
        if (peer->channel->is_server || record->slab >= peer->slab_count)
            return NULL;
        const struct sv_shared_slab *slab = &peer->slabs[record->slab];
        return sv_range_fits(record->slab_offset, bytes, slab->bytes)
                   ? slab->data + record->slab_offset
                   : NULL;
    }
    if (record->route != SV_ROUTE_INLINE)
        return record->route == SV_ROUTE_AREA ? in_area : NULL;
    uint64_t padded = sv_round_up(bytes, 8);
    if (padded > payload->bytes || peer->wire->region->on_gpu)
        return NULL;
    memcpy(in_area, payload->data, bytes);
    *payload = (struct payload){ payload->data + padded, payload->bytes - padded };
    return in_area;
}

static bool take_parcel(struct sv_mailbox *mailbox, const struct sv_parcel_record *record,
                        struct payload *payload)
{
    const struct sv_channel_peer *peer = mailbox->peer;
    const struct sv_channel *channel = peer->channel;
    const struct sv_recv_buffer *recv = NULL;
    for (uint32_t i = 0; i < mailbox->recv_count && recv == NULL; i++)
        if (mailbox->recvs[i].target.key == record->key)
            recv = &mailbox->recvs[i];
    size_t element_bytes = sv_dtype_size((enum sv_dtype)record->dtype);
    if (element_bytes == 0 || !sv_shape_valid(&record->shape, element_bytes))
        return false;
    uint64_t bytes = sv_shape_elements(&record->shape) * element_bytes;
    if (!sv_range_fits(record->offset, bytes, channel->in_stride) ||
        (recv != NULL && bytes > recv->target.bytes))
        return false;

    if (recv != NULL && record->route == SV_ROUTE_PLACE &&
        sv_span_check_attached(&recv->span) != SV_OK)
        sv_channel_fail(peer->channel, sv_error_caught());
    uint64_t offset = (uint64_t)mailbox->slot * channel->in_stride + record->offset;
    char *home = recv != NULL ? recv->span.data : peer->local->data + offset;
    if (recv == NULL || record->route != SV_ROUTE_PLACE) {
        const char *from = locate(peer, record, bytes, peer->wire->data + offset, payload);
        if (from == NULL)
            return false;
        if (from != home && bytes > 0)
            mailbox->copies[mailbox->copy_count++] = (struct sv_listed_copy){ home, from, bytes };
    }
    struct sv_parcel *parcel = &mailbox->parcels[mailbox->parcel_count++];
    parcel->key = record->key;
    parcel->peer = sv_peer_rank(peer->id);
    parcel->dtype = (enum sv_dtype)record->dtype;
    parcel->axes = (int)record->shape.axes;
    memcpy(parcel->shape, record->shape.size, sizeof(parcel->shape));
    parcel->data = home;
    return true;
}

static void stamp(struct sv_mailbox *mailbox, const struct sv_message_record *record)
{
    struct sv_channel *channel = mailbox->peer->channel;
    struct sv_timing *timing = &mailbox->timing;
    uint64_t seen_ns = sv_monotonic_ns();
    channel->active_ns = sv_clock_from_monotonic_ns(seen_ns);
    /* Over mapped memory a message is there once it is sent, and both ends have the same clock. */
    uint64_t now_ns = mailbox->peer->maps ? sv_min(record->sent_ns, seen_ns) : seen_ns;
    if (channel->is_server) {
        *timing = (struct sv_timing){ .call = timing->call + 1,
                                      .called_ns = record->request.called_ns,
                                      .started_ns = record->request.started_ns,
                                      .sent_ns = record->sent_ns,
                                      .arrived_ns = now_ns };
    } else {
        timing->arrived_ns = record->answer.arrived_ns;
        timing->taken_ns = record->answer.taken_ns;
        timing->answered_ns = record->answer.answered_ns;
        timing->returned_ns = now_ns;
    }
}

bool sv_mailbox_add_target(struct sv_mailbox *mailbox, const struct sv_target *target)
{
    if (mailbox->target_count == SV_MAX_PARCELS ||
        (target->region.direct &&
         !sv_range_fits(target->offset, target->bytes, target->region.bytes)))
        return false;
    mailbox->targets[mailbox->target_count++] = *target;
    return true;
}

/* Returns false if the record is malformed, or comes out of turn. */
static bool read_message(struct sv_channel_peer *peer, const struct sv_message_record *record,
                         size_t bytes)
{
    const struct sv_channel *channel = peer->channel;
    if (bytes < sizeof(*record) || peer->stage != SV_OPENING_DONE ||
        record->slot >= (uint32_t)channel->depth ||
        sv_max(record->parcel_count, record->target_count) > SV_MAX_PARCELS)
        return false;
    size_t listed_bytes = sizeof(*record) + record->parcel_count * sizeof(record->parcels[0]) +
                          record->target_count * sizeof(struct sv_target);
    struct sv_mailbox *mailbox = &peer->mailboxes[record->slot];
    if (listed_bytes > bytes || mailbox->state != SV_MAILBOX_EMPTY)
        return false;
    struct payload payload = { (const char *)record + listed_bytes, bytes - listed_bytes };
    mailbox->parcel_count = mailbox->copy_count = 0;
    for (uint32_t i = 0; i < record->parcel_count; i++)
        if (!take_parcel(mailbox, &record->parcels[i], &payload))
            return false;
    if (!channel->is_server)
        return true;
    const struct sv_target *targets = (const void *)(record->parcels + record->parcel_count);
    for (mailbox->target_count = 0; mailbox->target_count < record->target_count; targets++)
        if (!sv_mailbox_add_target(mailbox, targets))
            return false;
    return true;
}

/* A NIC writes to the pages that a place had when it was registered. */
static int check_places(const struct sv_mailbox *mailbox)
{
    for (uint32_t i = 0; i < mailbox->recv_count; i++) {
        const struct sv_recv_buffer *recv = &mailbox->recvs[i];
        const struct sv_region *region = recv->span.region;
        if (recv->target.region.direct && mailbox->peer->channel->gpu == NULL &&
            sv_region_on_nic(region) && sv_region_remapped(region))
            return sv_fail(SV_EINVAL,
                           "the place for key %" PRIu64 " has been freed or remapped; keep its "
                           "memory as it is while the channel uses it",
                           recv->target.key);
    }
    return SV_OK;
}

int sv_channel_take_message(struct sv_channel_peer *peer, const struct sv_record *record)
{
    const struct sv_message_record *message = record->data;
    if (!read_message(peer, message, record->bytes))
        return sv_record_refuse(record->type, record->bytes);
    struct sv_mailbox *mailbox = &peer->mailboxes[message->slot];
    stamp(mailbox, message);
    if (!peer->maps && (check_places(mailbox) != SV_OK ||
                        sv_region_flush(peer->channel->transport, peer->wire->region) != SV_OK))
        sv_channel_fail(peer->channel, sv_error_caught());
    advance_mailbox(mailbox, SV_MAILBOX_RECEIVED);
    sv_mailbox_settle(mailbox);
    return SV_OK;
}

/* A server sorts them by time, since one pass may find several workers' requests in any order. */
static void list_arrival(struct sv_channel *channel, struct sv_mailbox *mailbox)
{
    struct sv_mailbox *older = channel->arrivals != NULL ? channel->arrivals->prev : NULL;
    while (channel->is_server && older != NULL &&
           older->timing.arrived_ns > mailbox->timing.arrived_ns)
        older = older != channel->arrivals ? older->prev : NULL;
    DL_APPEND_ELEM(channel->arrivals, older, mailbox);
}

void sv_mailbox_settle(struct sv_mailbox *mailbox)
{
    struct sv_channel *channel = mailbox->peer->channel;
    if (mailbox->state != SV_MAILBOX_RECEIVED || mailbox->writing > 0 || has_failed(channel))
        return;
    advance_mailbox(mailbox, SV_MAILBOX_READY);
    list_arrival(channel, mailbox);
    if (++channel->slots[mailbox->slot].ready == channel->peer_count && channel->gpu != NULL)
        sv_slot_release_stream(channel, mailbox->slot);
}

void sv_mailbox_take(struct sv_mailbox *mailbox)
{
    struct sv_channel *channel = mailbox->peer->channel;
    DL_DELETE(channel->arrivals, mailbox);
    advance_mailbox(mailbox, SV_MAILBOX_TAKEN);
    sv_assert(channel->slots[mailbox->slot].ready > 0);
    channel->slots[mailbox->slot].ready--;
    sv_mailbox_drop_recvs(mailbox);
}

void sv_mailbox_drop_recvs(struct sv_mailbox *mailbox)
{
    if (mailbox->peer->channel->is_server)
        return;
    for (; mailbox->recv_count > 0; mailbox->recv_count--)
        if (mailbox->recvs[mailbox->recv_count - 1].users != NULL)
            --*mailbox->recvs[mailbox->recv_count - 1].users;
}
