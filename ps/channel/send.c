/* Sending a command's messages: the tensors first, then the record that describes them. */
#include "ps/channel/internal.h"

/* Over mapped memory, tensors ride in the record only if they are too small to be worth cache
 * misses of their own. */
#define MAPPED_INLINE_BYTES 128

static void on_written(struct sv_move *move, const struct sv_error *error)
{
    struct sv_channel_write *write = SV_CONTAINER_OF(move, struct sv_channel_write, move);
    struct sv_mailbox *mailbox = write->mailbox;
    if (write->users != NULL)
        --*write->users;
    sv_assert(mailbox->writing > 0);
    mailbox->writing--;
    /* A link that is going down ends the peer, which may not fail the channel. */
    if (error != NULL && sv_link_up(mailbox->peer->link))
        sv_channel_fail(mailbox->peer->channel, error);
    sv_mailbox_settle(mailbox);
}

/* Keep sv_free off a host buffer, and return the count to lower afterwards. On a GPU the channel
 * holds the whole slab instead, because the program may free a buffer that a graph still names. */
static uint64_t *borrow(const struct sv_channel *channel, const struct sv_span *span)
{
    if (channel->gpu != NULL || span->buffer == NULL)
        return NULL;
    uint64_t *users = sv_user_buffer_users(span->buffer);
    ++*users;
    return users;
}

static int transfer(struct sv_mailbox *mailbox, const struct sv_send_buffer *send,
                    struct sv_channel_write *write)
{
    struct sv_channel_peer *peer = mailbox->peer;
    const struct sv_key *key = &peer->area;
    uint64_t offset = peer->area_offset + (uint64_t)mailbox->slot * peer->channel->out_stride +
                      send->record.offset;
    if (send->target != SV_UNSET) {
        key = &mailbox->targets[send->target].region;
        offset = mailbox->targets[send->target].offset;
    }
    if (peer->maps) {
        char *region = sv_link_map(peer->link, key);
        if (region == NULL || key->on_gpu)
            return sv_fail(SV_ENOMEM,
                           "cannot map the memory of " SV_PEER_FORMAT "; raise ulimit -n",
                           SV_PEER_ARGS(peer->id));
        memcpy(region + offset, send->from.data, send->from.bytes);
        return SV_OK;
    }
    write->key = *key;
    write->mailbox = mailbox;
    write->users = borrow(peer->channel, &send->from);
    struct sv_move_spec spec = { .local = send->from.region,
                                 .remote = &write->key,
                                 .stripes = { .run_bytes = send->from.bytes,
                                              .rows = 1,
                                              .local_offset = send->from.offset,
                                              .remote_offset = offset },
                                 .write = true };
    mailbox->writing++;
    sv_link_move(peer->link, &write->move, &spec, on_written);
    return SV_OK;
}

/* Adds the bytes that are to ride in the record to *inline_bytes_p. */
static int send_tensors(struct sv_mailbox *mailbox, const struct sv_message *message,
                        size_t *inline_bytes_p)
{
    const struct sv_channel_peer *peer = mailbox->peer;
    bool may_inline =
        message->bytes <= (peer->maps ? MAPPED_INLINE_BYTES : SV_MESSAGE_INLINE_BYTES) &&
        !peer->wire->region->on_gpu && !peer->area.on_gpu;
    size_t count;
    struct sv_send_buffer *sends = items_of(&message->sends, sizeof(*sends), &count);
    for (size_t i = 0; i < count; i++) {
        struct sv_send_buffer *send = &sends[i];
        if (send->record.route == SV_ROUTE_SLAB)
            continue;
        if (may_inline && send->from.bytes > 0) {
            send->record.route = SV_ROUTE_INLINE;
            *inline_bytes_p += sv_round_up(send->from.bytes, 8);
            continue;
        }
        send->record.route = send->target != SV_UNSET ? SV_ROUTE_PLACE : SV_ROUTE_AREA;
        if (!peer->shares_gpu && send->from.bytes > 0)
            SV_TRY(transfer(mailbox, send, &mailbox->writes[i]));
    }
    return SV_OK;
}

static void write_record(const struct sv_mailbox *mailbox, const struct sv_message *message,
                         size_t inline_bytes, uint64_t sent_ns)
{
    const struct sv_timing *timing = &mailbox->timing;
    size_t count, recv_count;
    const struct sv_send_buffer *sends = items_of(&message->sends, sizeof(*sends), &count);
    const struct sv_recv_buffer *recvs = items_of(&message->recvs, sizeof(*recvs), &recv_count);
    struct sv_message_record *record =
        sv_link_record(mailbox->peer->link, SV_RECORD_CHANNEL_MESSAGE,
                       sizeof(*record) + count * sizeof(record->parcels[0]) +
                           recv_count * sizeof(struct sv_target) + inline_bytes);
    if (record == NULL)
        return;
    *record = (struct sv_message_record){ .channel = mailbox->peer->channel_id,
                                          .slot = (uint32_t)mailbox->slot,
                                          .parcel_count = (uint16_t)count,
                                          .target_count = (uint16_t)recv_count,
                                          .sent_ns = sent_ns };
    if (mailbox->peer->channel->is_server)
        record->answer =
            (struct sv_answer_times){ timing->arrived_ns, timing->taken_ns, timing->answered_ns };
    else
        record->request = (struct sv_request_times){ timing->called_ns, timing->started_ns };
    struct sv_target *targets = (void *)(record->parcels + count);
    for (size_t i = 0; i < recv_count; i++)
        targets[i] = recvs[i].target;
    char *payload = (char *)(targets + recv_count);
    for (size_t i = 0; i < count; i++) {
        record->parcels[i] = sends[i].record;
        if (sends[i].record.route != SV_ROUTE_INLINE)
            continue;
        uint64_t padded = sv_round_up(sends[i].from.bytes, 8);
        memset(payload + padded - 8, 0, 8);
        memcpy(payload, sends[i].from.data, sends[i].from.bytes);
        payload += padded;
    }
}

static void begin_call(struct sv_mailbox *mailbox, const struct sv_message *message,
                       uint64_t called_ns, uint64_t started_ns)
{
    sv_assert(mailbox->recv_count == 0);
    size_t count;
    const struct sv_recv_buffer *recvs = items_of(&message->recvs, sizeof(*recvs), &count);
    for (size_t i = 0; i < count; i++) {
        mailbox->recvs[i] = recvs[i];
        mailbox->recvs[i].users = borrow(mailbox->peer->channel, &recvs[i].span);
    }
    mailbox->recv_count = (uint32_t)count;
    if (mailbox->peer->channel->gpu != NULL)
        mailbox->since_ns = sv_now_ns();
    mailbox->timing = (struct sv_timing){ .call = mailbox->timing.call + 1,
                                          .called_ns = called_ns,
                                          .started_ns = started_ns };
}

static int send_message(struct sv_mailbox *mailbox, struct sv_command *command, uint64_t reached_ns)
{
    struct sv_channel_peer *peer = mailbox->peer;
    struct sv_channel *channel = peer->channel;
    struct sv_message *message = &command->messages[peer - channel->peers];
    sv_assert(mailbox->writing == 0);
    advance_mailbox(mailbox, SV_MAILBOX_EMPTY);
    if (channel->is_server) {
        mailbox->timing.answered_ns = reached_ns;
        sv_timing_finish(mailbox);
    } else {
        begin_call(mailbox, message, command->head.captured ? reached_ns : command->head.called_ns,
                   reached_ns);
    }
    if (peer->presence != SV_PRESENCE_HERE || !sv_link_up(peer->link))
        return SV_OK;
    size_t inline_bytes = 0;
    SV_TRY(send_tensors(mailbox, message, &inline_bytes));
    uint64_t sent_ns = sv_monotonic_ns();
    channel->active_ns = sv_clock_from_monotonic_ns(sent_ns);
    if (!channel->is_server)
        mailbox->timing.sent_ns = sent_ns;
    write_record(mailbox, message, inline_bytes, sent_ns);
    return SV_OK;
}

void sv_command_send(struct sv_channel *channel, struct sv_command *command, uint64_t reached_ns)
{
    const struct sv_command_head *head = &command->head;
    for (int i = head->first; i <= head->last && !has_failed(channel); i++) {
        if (send_message(&channel->peers[i].mailboxes[head->slot], command, reached_ns) != SV_OK)
            sv_channel_fail(channel, sv_error_caught());
        /* Send now, so that this peer does not wait while the next one's tensors are copied. */
        sv_links_flush(channel->transport);
    }
    sv_channel_review(channel);
}
