/* How partners end, and when that fails the channel. */
#include "ps/channel/channel.h"

void sv_partner_tell(struct sv_partner *partner)
{
    const struct sv_channel *channel = partner->channel;
    /* A worker's streams and graphs use the server's GPU memory for as long as they exist. */
    bool released = channel->closing || channel->is_server || !partner->shares_gpu;
    if (partner->id == 0 || partner->told_released || (partner->told && !released))
        return;
    partner->told = true;
    partner->told_released = released;
    sv_fail_with(channel->failed ? channel->error : partner->why_ended);
    struct sv_end_record record = { .channel = partner->id, .released = released };
    sv_fault_send(partner->link, SV_RECORD_END, &record, sizeof(record));
}

int sv_channel_fail(struct sv_channel *channel)
{
    if (!channel->failed) {
        channel->failed = true;
        sv_error_keep(&channel->error, sv_error_last());
        if (channel->hub->note_failure != NULL)
            channel->hub->note_failure(channel->hub);
        if (channel->signals != NULL)
            sv_gates_fail(channel);
        for (int i = 0; i < channel->partner_count; i++)
            sv_partner_tell(&channel->partners[i]);
    }
    return sv_fail_with(channel->error);
}

struct sv_partner *sv_slot_loss(const struct sv_channel *channel, int slot)
{
    struct sv_partner *loss = NULL;
    for (int i = 0; channel->any_ended && i < channel->partner_count; i++) {
        struct sv_partner *partner = &channel->partners[i];
        const struct sv_track *track = &partner->tracks[slot];
        /* Others tend to close because one has died, so that one is named. */
        if (partner->ended && track->turn == SV_TURN_THEIRS && !track->has_letter &&
            (loss == NULL || loss->closed))
            loss = partner;
    }
    return loss;
}

/* Whether a stream has yet to answer some workers of a batch. One that it has answered already may
 * have closed, and that must not cost the others their answers. */
static bool is_finishing(const struct sv_channel *channel, const struct sv_partner *ended)
{
    bool finishing = false;
    for (int slot = 0; slot < channel->depth; slot++) {
        if (!ended->closed || ended->tracks[slot].turn != SV_TURN_THEIRS)
            return false;
        for (int i = 0; i < channel->partner_count; i++)
            finishing |= channel->partners[i].tracks[slot].turn == SV_TURN_OURS;
    }
    return finishing;
}

/* The request of one that has failed could meet those of the others' next channel. */
static bool leaves_stale_request(const struct sv_channel *channel, const struct sv_partner *partner)
{
    bool has_called = false;
    for (int slot = 0; channel->is_server && slot < channel->depth; slot++)
        has_called |=
            partner->tracks[slot].has_letter || partner->tracks[slot].turn != SV_TURN_THEIRS;
    return has_called && channel->ready_count < channel->partner_count;
}

static bool is_needed(const struct sv_channel *channel, const struct sv_partner *partner)
{
    if (!partner->ready || leaves_stale_request(channel, partner))
        return true;
    /* Nothing tells when a graph is launched, or when a server's stream begins to wait. */
    if (channel->waits_by_stream &&
        (channel->is_server ? !is_finishing(channel, partner) : !partner->closed))
        return true;
    for (int slot = 0; !channel->is_server && slot < channel->depth; slot++)
        if (partner->tracks[slot].turn == SV_TURN_THEIRS && !partner->tracks[slot].has_letter)
            return true;
    return false;
}

void sv_channel_review(struct sv_channel *channel)
{
    for (int i = 0; channel->any_ended && !channel->failed && i < channel->partner_count; i++) {
        const struct sv_partner *partner = &channel->partners[i];
        if (partner->ended && is_needed(channel, partner)) {
            sv_fail_with(partner->why_ended);
            sv_channel_fail(channel);
        }
    }
}

void sv_partner_end(struct sv_partner *partner)
{
    if (partner->ended)
        return;
    partner->ended = partner->channel->any_ended = true;
    partner->closed = sv_error_status() == SV_ECLOSED;
    sv_error_keep(&partner->why_ended, sv_error_last());
    sv_channel_review(partner->channel);
    sv_partner_tell(partner);
}

int sv_partner_take_end(struct sv_partner *partner, const void *data, size_t bytes)
{
    const struct sv_end_record *record = data;
    if (bytes < sizeof(*record))
        return sv_record_refuse(SV_RECORD_END, bytes);
    partner->released |= record->released != 0;
    int status = sv_fault_raise(record, bytes, sizeof(*record));
    struct sv_error *error = sv_error_last();
    /* Its own errors would mean something else here: a timeout, for one, that a wait may repeat. */
    if (status != SV_ECLOSED && status != SV_ECANCELED && status != SV_EMISMATCH)
        error->status = SV_EPEERLOST;
    if (error->blamed_count != 1 || error->blamed[0] != partner->peer)
        sv_error_prefix(sv_error_last(), SV_PEER_FORMAT " gave up", SV_PEER_ARGS(partner->peer));
    if (error->blamed_count == 0)
        sv_error_blame(sv_error_last(), partner->peer);
    sv_partner_end(partner);
    return SV_OK;
}

static void give_up(struct sv_channel *channel, int status, const char *how)
{
    struct sv_error before;
    sv_error_copy(&before, sv_error_last());
    sv_peer_id self = sv_member_self(channel->hub->member);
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
