/* Recording a call or an answer: each tensor's way to each peer, and the copies that it needs. */
#include "ps/channel/internal.h"

/* Find the buffer's region. A stream or a graph may reach the command at any later time, so a
 * channel on a GPU holds that region. */
static int find_span(struct sv_channel *channel, struct sv_span *span)
{
    SV_TRY(sv_span_find(channel->member->buffers, span));
    if (channel->gpu == NULL || span->buffer == NULL)
        return SV_OK;
    bool is_registered = sv_user_buffer_is_registered(span->buffer);
    return sv_channel_hold(channel, is_registered ? sv_user_buffer_users(span->buffer)
                                                  : sv_region_holds(span->region));
}

static int add_copy(struct sv_command *command, char *to, const struct sv_span *from)
{
    struct sv_listed_copy copy = { to, from->data, from->bytes };
    return sv_buffer_append(&command->copies, &copy, sizeof(copy));
}

/* Have the tensor copied to the outgoing area, and sent from there. */
static int stage(struct sv_command *command, const struct sv_channel_peer *peer,
                 struct sv_send_buffer *send)
{
    const struct sv_channel *channel = peer->channel;
    uint64_t offset = (uint64_t)channel->depth * channel->in_stride +
                      (uint64_t)command->head.slot * channel->out_stride + send->record.offset;
    SV_TRY(add_copy(command, peer->wire->data + offset, &send->from));
    send->from = (struct sv_span){ .data = peer->wire->data + offset,
                                   .region = peer->wire->region,
                                   .offset = peer->wire->offset + offset,
                                   .bytes = send->from.bytes };
    return SV_OK;
}

/* Leave the tensor for the worker to fetch, if it lies in a slab that the worker has mapped. */
static bool route_by_slab(const struct sv_channel_peer *peer, struct sv_send_buffer *send)
{
    for (size_t i = 0; send->from.region != NULL && i < peer->slab_count; i++) {
        if (peer->slabs[i].data == send->from.region->base) {
            send->record.route = SV_ROUTE_SLAB;
            send->record.slab = (uint32_t)i;
            send->record.slab_offset = send->from.offset;
            return true;
        }
    }
    return false;
}

static bool van_reaches(const struct sv_channel_peer *peer, const struct sv_span *span)
{
    return span->region != NULL && span->region->on_gpu == peer->wire->region->on_gpu &&
           sv_link_reaches(peer->link, span->region);
}

/* Bring the tensor to where the van, or the peer, can take it from. *staged is a copy of the same
 * tensor that was made for another peer, if any. */
static int route(struct sv_command *command, const struct sv_channel_peer *peer,
                 struct sv_send_buffer *send, struct sv_span *staged)
{
    const struct sv_channel *channel = peer->channel;
    if (send->from.bytes == 0 || (peer->maps && channel->gpu == NULL))
        return SV_OK;
    if (peer->shares_gpu) {
        if (!channel->is_server || route_by_slab(peer, send))
            return SV_OK;
        SV_TRY(stage(command, peer, send));
        route_by_slab(peer, send); /* the area lies in a shared slab */
        return SV_OK;
    }
    if (van_reaches(peer, &send->from))
        return SV_OK;
    /* Only a worker can send one copy to several peers. A server may answer one worker again, and
     * so overwrite that worker's area, while it is still sending to another. */
    if (!channel->is_server && van_reaches(peer, staged)) {
        send->from = *staged;
        return SV_OK;
    }
    SV_TRY(stage(command, peer, send));
    *staged = send->from;
    return SV_OK;
}

/* Add a copy of `model` to the peer's message, if it fits. */
static int add_send(struct sv_command *command, const struct sv_channel_peer *peer,
                    const struct sv_send_buffer *model, struct sv_span *staged)
{
    const struct sv_channel *channel = peer->channel;
    struct sv_message *message = &command->messages[peer - channel->peers];
    uint64_t key = model->record.key, bytes = message->bytes + model->from.bytes;
    size_t count;
    const struct sv_send_buffer *sends = items_of(&message->sends, sizeof(*sends), &count);
    if (count == SV_MAX_PARCELS)
        return sv_fail(SV_EINVAL, "more than %d tensors go to " SV_PEER_FORMAT, SV_MAX_PARCELS,
                       SV_PEER_ARGS(peer->id));
    for (size_t i = 0; i < count; i++)
        if (sends[i].record.key == key)
            return sv_fail(SV_EINVAL, "key %" PRIu64 " goes to " SV_PEER_FORMAT " twice", key,
                           SV_PEER_ARGS(peer->id));
    if (bytes > channel->out_bytes)
        return sv_fail(SV_EINVAL,
                       "with key %" PRIu64 ", the tensors for " SV_PEER_FORMAT " take %" PRIu64
                       " bytes, above the channel's capacity of %" PRIu64 "; raise %s",
                       key, SV_PEER_ARGS(peer->id), bytes, channel->out_bytes,
                       channel->is_server ? "answer_bytes" : "request_bytes");
    struct sv_send_buffer *send = sv_buffer_grow(&message->sends, sizeof(*send));
    if (send == NULL)
        return sv_error_status();
    *send = *model;
    send->record.offset = message->padded_bytes;
    message->bytes = bytes;
    message->padded_bytes += sv_round_up(model->from.bytes, SV_PARCEL_ALIGN);
    return peer->presence == SV_PRESENCE_HERE ? route(command, peer, send, staged) : SV_OK;
}

/* Whether the peer's next message in the command's slot may land on this span. */
static bool lands_on(const struct sv_command *command, const struct sv_channel_peer *peer,
                     const struct sv_span *span)
{
    const struct sv_channel *channel = peer->channel;
    const struct sv_mailbox *mailbox = &peer->mailboxes[command->head.slot];
    size_t count = mailbox->recv_count;
    const struct sv_recv_buffer *recvs = mailbox->recvs;
    if (!channel->is_server)
        recvs = items_of(&command->messages[peer - channel->peers].recvs, sizeof(*recvs), &count);
    for (size_t i = 0; i < count; i++)
        if (sv_ranges_overlap(span->data, span->bytes, recvs[i].span.data, recvs[i].target.bytes))
            return true;
    const char *area = peer->local->data + (uint64_t)mailbox->slot * channel->in_stride;
    return sv_ranges_overlap(span->data, span->bytes, area, channel->in_stride);
}

/* The command has all its places already. */
static int add_parcel(struct sv_channel *channel, struct sv_command *command,
                      const struct sv_parcel *parcel)
{
    struct sv_send_buffer model = { .from.data = parcel->data, .target = SV_UNSET };
    struct sv_span staged = { 0 };
    int first = command->head.first, last = command->head.last;
    int status = sv_parcel_read(parcel, &model.record, &model.from.bytes);
    if (status == SV_OK && parcel->peer != SV_EVERY)
        status = sv_channel_select(channel, parcel->peer, &first, &last);
    if (status == SV_OK && (first < command->head.first || last > command->head.last))
        status = sv_fail(SV_EINVAL, "it is for worker %d, but the answer is for " SV_PEER_FORMAT,
                         parcel->peer, SV_PEER_ARGS(channel->peers[command->head.first].id));
    if (status == SV_OK)
        status = find_span(channel, &model.from);
    if (status != SV_OK)
        return sv_fail_within("the tensor with key %" PRIu64, parcel->key);

    for (int i = first; i <= last; i++)
        SV_TRY(add_send(command, &channel->peers[i], &model, &staged));
    /* One peer must not write over the tensor while it is on its way to another. */
    for (int i = 0; i < channel->peer_count; i++)
        if ((i != first || i != last) && lands_on(command, &channel->peers[i], &model.from))
            return sv_fail(SV_EINVAL,
                           "the tensor with key %" PRIu64
                           " goes to %s, but lies where " SV_PEER_FORMAT
                           " writes in this slot; send it from another buffer",
                           parcel->key, first < last ? "all" : "another peer",
                           SV_PEER_ARGS(channel->peers[i].id));
    return SV_OK;
}

static int add_place(struct sv_channel *channel, struct sv_command *command,
                     const struct sv_place *place)
{
    struct sv_span whole = { .data = place->data, .bytes = place_bytes(channel, place) };
    int first, last;
    if (sv_channel_select(channel, place->peer, &first, &last) != SV_OK ||
        find_span(channel, &whole) != SV_OK)
        return sv_fail_within("the place for key %" PRIu64, place->key);
    for (int i = first; i <= last; i++) {
        struct sv_buffer *list = &command->messages[i].recvs;
        size_t count;
        const struct sv_recv_buffer *recvs = items_of(list, sizeof(*recvs), &count);
        SV_TRY(sv_recv_admit(&channel->peers[i], recvs, count, place->key));
        struct sv_recv_buffer *recv = sv_buffer_grow(list, sizeof(*recv));
        if (recv == NULL)
            return sv_error_status();
        *recv = sv_place_slice(place, whole, command->head.slot, i - first);
        command->may_copy |= !sv_recv_offer(&channel->peers[i], recv);
    }
    return SV_OK;
}

int sv_message_match(struct sv_message *message, const struct sv_mailbox *mailbox)
{
    const struct sv_channel_peer *peer = mailbox->peer;
    size_t count;
    struct sv_send_buffer *sends = items_of(&message->sends, sizeof(*sends), &count);
    for (size_t i = 0; i < count; i++)
        sends[i].target = SV_UNSET;
    for (uint32_t index = 0; index < mailbox->target_count; index++) {
        const struct sv_target *target = &mailbox->targets[index];
        size_t i = 0;
        while (i < count && sends[i].record.key != target->key)
            i++;
        if (i == count && peer->channel->is_server)
            return sv_fail(SV_EINVAL,
                           "the answer lacks key %" PRIu64 ", for which " SV_PEER_FORMAT
                           " has given a place",
                           target->key, SV_PEER_ARGS(peer->id));
        if (i < count && sends[i].from.bytes > target->bytes)
            return sv_fail(SV_EINVAL,
                           "the tensor with key %" PRIu64 " has %" PRIu64
                           " bytes, too large for its place of %" PRIu64 " at " SV_PEER_FORMAT,
                           target->key, sends[i].from.bytes, target->bytes, SV_PEER_ARGS(peer->id));
        if (i < count && target->region.direct)
            sends[i].target = (int)index;
    }
    return SV_OK;
}

/* With shared GPU memory, the worker's stream writes the request into the server's memory. */
static int deliver_by_stream(struct sv_command *command, const struct sv_mailbox *mailbox,
                             const struct sv_message *message)
{
    const struct sv_channel_peer *peer = mailbox->peer;
    char *area = peer->area_data + (uint64_t)mailbox->slot * peer->channel->out_stride;
    size_t count;
    const struct sv_send_buffer *sends = items_of(&message->sends, sizeof(*sends), &count);
    for (size_t i = 0; i < count; i++) {
        const struct sv_send_buffer *send = &sends[i];
        char *to = send->target != SV_UNSET ? mailbox->target_data[send->target]
                                            : area + send->record.offset;
        if (send->from.bytes > 0)
            SV_TRY(add_copy(command, to, &send->from));
    }
    return SV_OK;
}

int sv_command_record(struct sv_channel *channel, const struct sv_command_head *head,
                      const struct sv_call_args *args, struct sv_command **command_p)
{
    struct sv_command *command = *command_p = sv_command_take(channel);
    if (command == NULL)
        return sv_fail_memory();
    command->head = *head;
    int status = SV_OK;
    for (size_t i = 0; i < args->place_count && status == SV_OK; i++)
        status = add_place(channel, command, &args->places[i]);
    for (size_t i = 0; i < args->parcel_count && status == SV_OK; i++)
        status = add_parcel(channel, command, &args->parcels[i]);
    for (int i = head->first; i <= head->last && status == SV_OK && !head->deferred; i++) {
        const struct sv_channel_peer *peer = &channel->peers[i];
        const struct sv_mailbox *mailbox = &peer->mailboxes[head->slot];
        command->may_copy |= peer->shares_gpu || peer->wire != peer->local;
        status = sv_message_match(&command->messages[i], mailbox);
        if (status == SV_OK && peer->shares_gpu && !channel->is_server)
            status = deliver_by_stream(command, mailbox, &command->messages[i]);
    }
    if (status != SV_OK)
        sv_command_recycle(channel, command);
    return status;
}
