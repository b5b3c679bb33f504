/* Writing a call or an answer down: each tensor's way to each peer, and the copies it needs. */
#include <inttypes.h>

#include "ps/channel/internal.h"

/* A stream or a graph may reach a command at any later time, when its region must still be there.
 */
static int find_span(struct sv_channel *channel, struct sv_span *span)
{
    int status = sv_span_find(channel->table->member, span);
    if (status != SV_OK || channel->gpu == NULL || span->allocation == NULL)
        return status;
    return sv_channel_hold(channel, span->allocation->registered ? &span->allocation->users
                                                                 : &span->region->holds);
}

static int add_copy(struct sv_command *command, char *to, const struct sv_span *from)
{
    struct sv_listed_copy *copy = sv_buffer_grow(&command->copies, sizeof(*copy));
    if (copy == NULL)
        return sv_error_status();
    copy->to = to;
    copy->from = from->data;
    copy->bytes = from->bytes;
    return SV_OK;
}

static int stage(struct sv_command *command, const struct sv_channel_peer *peer,
                 struct sv_send_buffer *send)
{
    const struct sv_channel *channel = peer->channel;
    struct sv_span staged = sv_allocation_span(
        peer->wire, (uint64_t)channel->depth * channel->in_stride +
                        (uint64_t)command->slot * channel->out_stride + send->record.offset);
    staged.bytes = send->from.bytes;
    int status = add_copy(command, staged.data, &send->from);
    send->from = staged;
    return status;
}

static bool lend(const struct sv_channel_peer *peer, struct sv_send_buffer *send)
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

/* Bring the send to where the van, or the peer, can take it from. *staged is a copy of the same
 * tensor that was made for another peer, if any. */
static int route(struct sv_command *command, const struct sv_channel_peer *peer,
                 struct sv_send_buffer *send, struct sv_span *staged)
{
    const struct sv_channel *channel = peer->channel;
    if (send->from.bytes == 0 || (peer->maps && channel->gpu == NULL))
        return SV_OK;
    if (peer->shares_gpu) {
        if (!channel->is_server || lend(peer, send))
            return SV_OK;
        int status = stage(command, peer, send);
        lend(peer, send);
        return status;
    }
    if (sv_channel_peer_reaches(peer, &send->from))
        return SV_OK;
    /* A worker's mailboxes are used again together, and a server's each in its own time. */
    if (!channel->is_server && sv_channel_peer_reaches(peer, staged)) {
        send->from = *staged;
        return SV_OK;
    }
    int status = stage(command, peer, send);
    *staged = send->from;
    return status;
}

static int admit(const struct sv_channel_peer *peer, const struct sv_message *message,
                 const struct sv_send_buffer *send)
{
    const struct sv_channel *channel = peer->channel;
    size_t count;
    const struct sv_send_buffer *sends = sv_message_sends(message, &count);
    if (count == SV_MAX_PARCELS)
        return sv_fail(SV_EINVAL, "more than %d tensors go to " SV_PEER_FORMAT, SV_MAX_PARCELS,
                       SV_PEER_ARGS(peer->id));
    for (size_t i = 0; i < count; i++)
        if (sends[i].record.key == send->record.key)
            return sv_fail(SV_EINVAL, "key %" PRIu64 " goes to " SV_PEER_FORMAT " twice",
                           send->record.key, SV_PEER_ARGS(peer->id));
    if (message->bytes + send->from.bytes > channel->out_bytes)
        return sv_fail(SV_EINVAL,
                       "with key %" PRIu64 ", the tensors for " SV_PEER_FORMAT " take %" PRIu64
                       " bytes, above the channel's capacity of %" PRIu64 "; raise %s",
                       send->record.key, SV_PEER_ARGS(peer->id), message->bytes + send->from.bytes,
                       channel->out_bytes, channel->is_server ? "answer_bytes" : "request_bytes");
    return SV_OK;
}

static int add_parcel(struct sv_channel *channel, struct sv_command *command,
                      const struct sv_parcel *parcel)
{
    struct sv_send_buffer model = { .from.data = parcel->data, .target = SV_UNSET };
    struct sv_span staged = { 0 };
    int first = command->first, last = command->last;
    int status = sv_parcel_read(parcel, &model.record, &model.from.bytes);
    if (status == SV_OK && parcel->peer != SV_EVERY)
        status = sv_channel_select(channel, parcel->peer, &first, &last);
    if (status == SV_OK && (first < command->first || last > command->last))
        status = sv_fail(SV_EINVAL, "it is for worker %d, but the answer is for " SV_PEER_FORMAT,
                         parcel->peer, SV_PEER_ARGS(channel->peers[command->first].id));
    if (status == SV_OK)
        status = find_span(channel, &model.from);
    if (status != SV_OK)
        return sv_fail_within("the tensor with key %" PRIu64, parcel->key);

    for (int i = first; i <= last && status == SV_OK; i++) {
        const struct sv_channel_peer *peer = &channel->peers[i];
        struct sv_message *message = &command->messages[i];
        status = admit(peer, message, &model);
        if (status != SV_OK)
            return status;
        struct sv_send_buffer *send = sv_buffer_grow(&message->sends, sizeof(*send));
        if (send == NULL)
            return sv_error_status();
        *send = model;
        send->record.offset = message->padded_bytes;
        message->bytes += model.from.bytes;
        message->padded_bytes += sv_round_up(model.from.bytes, SV_PARCEL_ALIGN);
        status = peer->ended ? SV_OK : route(command, peer, send, &staged);
    }
    return status;
}

bool sv_recv_buffer_offer(const struct sv_channel_peer *peer, struct sv_recv_buffer *recv)
{
    bool borrows = peer->shares_gpu && !peer->channel->is_server;
    recv->target.region = (struct sv_key){ 0 };
    if (!borrows && recv->span.region != NULL &&
        recv->span.region->on_gpu == peer->wire->region->on_gpu)
        sv_link_offer(peer->link, recv->span.region, &recv->target.region);
    return recv->target.region.direct;
}

static int add_place(struct sv_channel *channel, struct sv_command *command,
                     const struct sv_place *place)
{
    struct sv_span whole = { .data = place->data, .bytes = sv_place_bytes(channel, place) };
    int first, last;
    int status = sv_channel_select(channel, place->peer, &first, &last);
    if (status == SV_OK)
        status = find_span(channel, &whole);
    if (status != SV_OK)
        return sv_fail_within("the place for key %" PRIu64, place->key);
    for (int i = first; i <= last; i++) {
        size_t count;
        const struct sv_recv_buffer *recvs = sv_message_recvs(&command->messages[i], &count);
        status = sv_recv_buffer_admit(&channel->peers[i], recvs, count, place->key);
        if (status != SV_OK)
            return status;
        struct sv_recv_buffer *recv = sv_buffer_grow(&command->messages[i].recvs, sizeof(*recv));
        if (recv == NULL)
            return sv_error_status();
        *recv = sv_recv_buffer_make(command->slot, place, whole, i - first);
        command->may_copy |= !sv_recv_buffer_offer(&channel->peers[i], recv);
    }
    return SV_OK;
}

int sv_message_aim(struct sv_message *message, const struct sv_mailbox *mailbox)
{
    const struct sv_channel_peer *peer = mailbox->peer;
    size_t count;
    struct sv_send_buffer *sends = sv_message_sends(message, &count);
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

/* On a shared GPU, the worker's stream writes the request into the server's memory itself. */
static int deliver_by_stream(struct sv_command *command, const struct sv_mailbox *mailbox,
                             const struct sv_message *message)
{
    const struct sv_channel_peer *peer = mailbox->peer;
    char *area = peer->area_data + (uint64_t)command->slot * peer->channel->out_stride;
    size_t count;
    const struct sv_send_buffer *sends = sv_message_sends(message, &count);
    int status = SV_OK;
    for (size_t i = 0; i < count && status == SV_OK; i++) {
        const struct sv_send_buffer *send = &sends[i];
        char *to = send->target != SV_UNSET ? mailbox->target_data[send->target]
                                            : area + send->record.offset;
        status = send->from.bytes > 0 ? add_copy(command, to, &send->from) : SV_OK;
    }
    return status;
}

/* Whether the peer's next message may land on these bytes. */
static bool lands_on(const struct sv_command *command, const struct sv_channel_peer *peer,
                     const void *data, uint64_t bytes)
{
    const struct sv_channel *channel = peer->channel;
    const struct sv_mailbox *mailbox = &peer->mailboxes[command->slot];
    size_t count = mailbox->recv_count;
    const struct sv_recv_buffer *recvs =
        channel->is_server ? mailbox->recvs
                           : sv_message_recvs(&command->messages[peer - channel->peers], &count);
    for (size_t i = 0; i < count; i++)
        if (sv_ranges_overlap(data, bytes, recvs[i].span.data, recvs[i].target.bytes))
            return true;
    return sv_ranges_overlap(data, bytes,
                             peer->local->data + (uint64_t)command->slot * channel->in_stride,
                             channel->in_stride);
}

/* One peer could write over a tensor while it is on its way to another. */
static int check_source(const struct sv_channel *channel, const struct sv_command *command,
                        const struct sv_parcel *parcel)
{
    struct sv_parcel_record record;
    uint64_t bytes;
    int status = sv_parcel_read(parcel, &record, &bytes);
    int first = command->first, last = command->last;
    if (status == SV_OK && parcel->peer != SV_EVERY)
        status = sv_channel_select(channel, parcel->peer, &first, &last);
    for (int i = 0; i < channel->peer_count && status == SV_OK; i++)
        if ((i != first || i != last) && lands_on(command, &channel->peers[i], parcel->data, bytes))
            status =
                sv_fail(SV_EINVAL,
                        "the tensor with key %" PRIu64 " goes to %s, but lies where " SV_PEER_FORMAT
                        " writes in this slot; send it from another buffer",
                        parcel->key, first < last ? "all" : "another peer",
                        SV_PEER_ARGS(channel->peers[i].id));
    return status;
}

int sv_command_write(struct sv_channel *channel, struct sv_command *command,
                     const struct sv_call_args *args)
{
    int status = SV_OK;
    command->may_copy = false;
    for (size_t i = 0; i < args->parcel_count && status == SV_OK; i++)
        status = add_parcel(channel, command, &args->parcels[i]);
    for (size_t i = 0; i < args->place_count && status == SV_OK; i++)
        status = add_place(channel, command, &args->places[i]);
    for (size_t i = 0; i < args->parcel_count && status == SV_OK; i++)
        if (channel->peer_count > 1)
            status = check_source(channel, command, &args->parcels[i]);
    for (int i = command->first; i <= command->last && status == SV_OK && !command->deferred; i++) {
        const struct sv_channel_peer *peer = &channel->peers[i];
        const struct sv_mailbox *mailbox = &peer->mailboxes[command->slot];
        command->may_copy |= peer->shares_gpu || peer->wire != peer->local;
        status = sv_message_aim(&command->messages[i], mailbox);
        if (status == SV_OK && peer->shares_gpu && !channel->is_server)
            status = deliver_by_stream(command, mailbox, &command->messages[i]);
    }
    return status;
}
