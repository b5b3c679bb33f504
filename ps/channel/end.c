/* How peers end, and when that fails the channel. */
#include "ps/channel/internal.h"

void sv_channel_peer_tell(struct sv_channel_peer *peer)
{
    const struct sv_channel *channel = peer->channel;
    /* A worker's streams and graphs use the server's GPU memory for as long as they exist. */
    bool released = channel->closing || channel->is_server || !peer->shares_gpu;
    if (peer->channel_id == 0 || peer->told_released || (peer->told && !released))
        return;
    peer->told = true;
    peer->told_released = released;
    sv_fail_with(channel->failed ? channel->error : peer->why_ended);
    struct sv_channel_end_record record = { .channel = peer->channel_id, .released = released };
    sv_fault_send(peer->link, SV_RECORD_END, &record, sizeof(record));
}

int sv_channel_fail(struct sv_channel *channel)
{
    if (!channel->failed) {
        channel->failed = true;
        sv_error_keep(&channel->error, sv_error_last());
        if (channel->table->note_failure != NULL)
            channel->table->note_failure(channel->table);
        if (channel->signals != NULL)
            sv_gates_fail(channel);
        for (int i = 0; i < channel->peer_count; i++)
            sv_channel_peer_tell(&channel->peers[i]);
    }
    return sv_fail_with(channel->error);
}

struct sv_channel_peer *sv_slot_loss(const struct sv_channel *channel, int slot)
{
    struct sv_channel_peer *loss = NULL;
    for (int i = 0; channel->any_ended && i < channel->peer_count; i++) {
        struct sv_channel_peer *peer = &channel->peers[i];
        const struct sv_mailbox *mailbox = &peer->mailboxes[slot];
        /* Others tend to close because one has died, so that one is named. */
        if (peer->ended && mailbox->turn == SV_TURN_THEIRS && !mailbox->has_message &&
            (loss == NULL || loss->closed))
            loss = peer;
    }
    return loss;
}

/* Whether a stream has yet to answer some workers of a batch. One that it has answered already may
 * have closed, and that must not cost the others their answers. */
static bool is_finishing(const struct sv_channel *channel, const struct sv_channel_peer *ended)
{
    bool finishing = false;
    for (int slot = 0; slot < channel->depth; slot++) {
        if (!ended->closed || ended->mailboxes[slot].turn != SV_TURN_THEIRS)
            return false;
        for (int i = 0; i < channel->peer_count; i++)
            finishing |= channel->peers[i].mailboxes[slot].turn == SV_TURN_OURS;
    }
    return finishing;
}

/* The request of one that has failed could meet those of the others' next channel. */
static bool leaves_stale_request(const struct sv_channel *channel,
                                 const struct sv_channel_peer *peer)
{
    bool has_called = false;
    for (int slot = 0; channel->is_server && slot < channel->depth; slot++)
        has_called |=
            peer->mailboxes[slot].has_message || peer->mailboxes[slot].turn != SV_TURN_THEIRS;
    return has_called && channel->ready_count < channel->peer_count;
}

static bool is_needed(const struct sv_channel *channel, const struct sv_channel_peer *peer)
{
    if (!peer->ready || leaves_stale_request(channel, peer))
        return true;
    /* Nothing tells when a graph is launched, or when a server's stream begins to wait. */
    if (channel->waits_by_stream &&
        (channel->is_server ? !is_finishing(channel, peer) : !peer->closed))
        return true;
    for (int slot = 0; !channel->is_server && slot < channel->depth; slot++)
        if (peer->mailboxes[slot].turn == SV_TURN_THEIRS && !peer->mailboxes[slot].has_message)
            return true;
    return false;
}

void sv_channel_review(struct sv_channel *channel)
{
    for (int i = 0; channel->any_ended && !channel->failed && i < channel->peer_count; i++) {
        const struct sv_channel_peer *peer = &channel->peers[i];
        if (peer->ended && is_needed(channel, peer)) {
            sv_fail_with(peer->why_ended);
            sv_channel_fail(channel);
        }
    }
}

void sv_channel_peer_end(struct sv_channel_peer *peer)
{
    if (peer->ended)
        return;
    peer->ended = peer->channel->any_ended = true;
    peer->closed = sv_error_status() == SV_ECLOSED;
    sv_error_keep(&peer->why_ended, sv_error_last());
    sv_channel_review(peer->channel);
    sv_channel_peer_tell(peer);
}

int sv_channel_peer_take_end(struct sv_channel_peer *peer, const void *data, size_t bytes)
{
    const struct sv_channel_end_record *record = data;
    if (bytes < sizeof(*record))
        return sv_record_refuse(SV_RECORD_END, bytes);
    peer->released |= record->released != 0;
    int status = sv_fault_raise(record, bytes, sizeof(*record));
    struct sv_error *error = sv_error_last();
    /* Its own errors would mean something else here: a timeout, for one, that a wait may repeat. */
    if (status != SV_ECLOSED && status != SV_ECANCELED && status != SV_EMISMATCH)
        error->status = SV_EPEERLOST;
    if (error->blamed_count != 1 || error->blamed[0] != peer->id)
        sv_error_prefix(sv_error_last(), SV_PEER_FORMAT " gave up", SV_PEER_ARGS(peer->id));
    if (error->blamed_count == 0)
        sv_error_blame(sv_error_last(), peer->id);
    sv_channel_peer_end(peer);
    return SV_OK;
}

static void give_up(struct sv_channel *channel, int status, const char *how)
{
    struct sv_error before;
    sv_error_copy(&before, sv_error_last());
    sv_peer_id self = sv_member_self(channel->table->member);
    sv_runtime_lock(channel->runtime);
    if (channel->has_streamed && !channel->failed)
        sv_streams_poll(channel); /* an answer that its stream has reached still goes */
    sv_error_init(sv_error_last(), status, SV_PEER_FORMAT " %s", SV_PEER_ARGS(self), how);
    sv_error_blame(sv_error_last(), self);
    sv_channel_fail(channel);
    sv_runtime_unlock(channel->runtime);
    sv_fail_with(&before);
}

void sv_channel_cancel(struct sv_channel *channel)
{
    give_up(channel, SV_ECANCELED, "has cancelled it");
}

void sv_channel_hang_up(struct sv_channel *channel)
{
    give_up(channel, SV_ECLOSED, "has closed its end");
}
