/* How a channel's peers end, and when that fails the channel. */
#include "ps/channel/internal.h"

void sv_channel_send_end(struct sv_channel_peer *peer)
{
    const struct sv_channel *channel = peer->channel;
    /* A worker's streams and graphs may use the server's GPU memory until the worker closes. */
    bool released = channel->state == SV_CHANNEL_CLOSING || channel->is_server || !peer->shares_gpu;
    enum sv_end_sent due = released ? SV_END_RELEASED : SV_END_HOLDING;
    if (peer->stage == SV_OPENING_NEW || peer->end_sent >= due)
        return;
    peer->end_sent = due;
    sv_channel_debug(channel, "sent END to " SV_PEER_FORMAT "%s", SV_PEER_ARGS(peer->id),
                     released ? "" : ", whose memory it still holds");
    struct sv_channel_end_record record = { .channel = peer->channel_id, .released = released };
    sv_record_send(peer->link, SV_RECORD_CHANNEL_END, &record, sizeof(record),
                   has_failed(channel) ? channel->error : peer->why_ended);
}

void sv_channel_fail(struct sv_channel *channel, const struct sv_error *error)
{
    if (has_failed(channel))
        return;
    sv_error_keep(&channel->error, error);
    sv_channel_set_state(channel, SV_CHANNEL_FAILED);
    sv_epoch_note_loss(channel->member, error, false);
    if (channel->pinned != NULL)
        sv_channel_doorbells_fail(channel);
    for (int i = 0; i < channel->peer_count; i++)
        sv_channel_send_end(&channel->peers[i]);
}

int sv_channel_relock(struct sv_channel *channel, const struct sv_error *error)
{
    sv_runtime_lock(channel->runtime);
    if (error == NULL)
        return SV_OK;
    sv_channel_fail(channel, error);
    return sv_fail_with(channel->error);
}

/* Whether a stream has answered this worker, which has then closed, but has yet to answer others of
 * the same batch. They must still get their answers. */
static bool is_finishing(const struct sv_channel *channel, const struct sv_channel_peer *ended)
{
    bool finishing = false;
    for (int slot = 0; slot < channel->depth; slot++) {
        if (ended->mailboxes[slot].state >= SV_MAILBOX_READY)
            return false;
        for (int i = 0; i < channel->peer_count; i++)
            finishing |= channel->peers[i].mailboxes[slot].state == SV_MAILBOX_TAKEN;
    }
    return finishing;
}

/* Whether the channel cannot go on without this peer, which has ended. */
static bool is_needed(const struct sv_channel *channel, const struct sv_channel_peer *peer)
{
    int empty = 0;
    for (int slot = 0; slot < channel->depth; slot++)
        empty += peer->mailboxes[slot].state == SV_MAILBOX_EMPTY;
    if (peer->stage != SV_OPENING_DONE)
        return true;
    /* Nothing tells when a graph is launched, or when a server's stream begins to wait. So a
     * channel that waits on streams must assume that they are waiting now. */
    bool on_streams = channel->stream_use >= SV_STREAMS_WAIT;
    bool closed = peer->presence == SV_PRESENCE_CLOSED;
    if (!channel->is_server)
        return empty > 0 || (on_streams && !closed);
    /* While other workers have yet to open the channel, a request that this one has left behind
     * could end up in one batch with those of their next attempt. */
    if (channel->state == SV_CHANNEL_OPENING && empty < channel->depth)
        return true;
    return on_streams && !(closed && is_finishing(channel, peer));
}

void sv_channel_review(struct sv_channel *channel)
{
    for (int i = 0; channel->any_ended && !has_failed(channel) && i < channel->peer_count; i++)
        if (channel->peers[i].presence != SV_PRESENCE_HERE &&
            is_needed(channel, &channel->peers[i]))
            sv_channel_fail(channel, channel->peers[i].why_ended);
}

void sv_channel_peer_end(struct sv_channel_peer *peer, const struct sv_error *why)
{
    sv_assert((peer->presence == SV_PRESENCE_HERE) == (peer->why_ended == NULL));
    if (peer->presence != SV_PRESENCE_HERE)
        return;
    peer->presence = why->status == SV_ECLOSED ? SV_PRESENCE_CLOSED : SV_PRESENCE_LOST;
    peer->channel->any_ended = true;
    sv_error_keep(&peer->why_ended, why);
    sv_channel_debug(peer->channel, SV_PEER_FORMAT " has ended: %s", SV_PEER_ARGS(peer->id),
                     why->text);
    sv_channel_review(peer->channel);
    sv_channel_send_end(peer);
}

int sv_channel_take_end(struct sv_channel_peer *peer, const struct sv_record *record)
{
    const struct sv_channel_end_record *end = record->data;
    if (record->bytes < sizeof(*end))
        return sv_record_refuse(record->type, record->bytes);
    peer->released |= end->released != 0;
    struct sv_error *why = sv_record_error(record, sizeof(*end));
    /* Other statuses would mislead at this end. SV_ETIMEDOUT, for one, invites another wait. */
    if (why->status != SV_ECLOSED && why->status != SV_ECANCELED && why->status != SV_EMISMATCH)
        sv_error_set_status(why, SV_EPEERLOST);
    if (why->blamed_count != 1 || why->blamed[0] != peer->id)
        sv_error_prefix(why, SV_PEER_FORMAT " gave up", SV_PEER_ARGS(peer->id));
    sv_channel_peer_end(peer, why->blamed_count > 0 ? why : sv_error_blame(why, peer->id));
    return SV_OK;
}
