/* Saying whom a channel waits for, in a timeout's error and in `shardvan status`. */
#include "ps/channel/internal.h"

static struct sv_error *append_missing(const struct sv_channel *channel, int slot,
                                       struct sv_error *error)
{
    const struct sv_channel_peer *missing = NULL;
    for (int i = 0; i < channel->peer_count; i++) {
        const struct sv_channel_peer *peer = &channel->peers[i];
        if (peer->mailboxes[slot].state < SV_MAILBOX_READY &&
            peer->presence != SV_PRESENCE_CLOSED) {
            missing = missing != NULL ? missing : peer;
            sv_error_blame(error, peer->id);
        }
    }
    if (missing == NULL)
        return sv_error_append(error, " this end's own stream had not reached its last %s",
                               channel->is_server ? "answer" : "call");
    sv_error_append(sv_error_append_blamed(error), " had not %s call %" PRIu64,
                    channel->is_server ? "made" : "answered",
                    missing->mailboxes[slot].timing.call + channel->is_server);
    for (int other = 0; channel->is_server && other < channel->depth; other++)
        if (missing->mailboxes[other].state == SV_MAILBOX_READY)
            return sv_error_append(error, "; " SV_PEER_FORMAT " waits in slot %d instead",
                                   SV_PEER_ARGS(missing->id), other);
    return error;
}

struct sv_error *sv_channel_explain(const struct sv_channel *channel, int slot,
                                    struct sv_error *error)
{
    if (slot != SV_NO_SLOT)
        return append_missing(channel, slot, error);
    bool opening = channel->state == SV_CHANNEL_OPENING;
    for (int i = 0; i < channel->peer_count; i++) {
        const struct sv_channel_peer *peer = &channel->peers[i];
        if (opening ? peer->stage != SV_OPENING_DONE : peer->presence == SV_PRESENCE_HERE)
            sv_error_blame(error, peer->id);
    }
    if (!opening)
        return sv_error_append_blamed(sv_error_append(error, " no request had come from"));
    return sv_error_append(
        sv_error_append_blamed(error), " had not opened a channel of this name, or had failed to%s",
        channel->is_server ? "" : "; a built-in server never does (see --server-cmd)");
}

/* A wait's age is the time since the channel last sent or received, which it keeps anyway. */
static void list_wait(const struct sv_channel *channel, int slot, struct sv_waits *waits,
                      uint64_t now_ns)
{
    if (!sv_waits_admit(waits, channel->active_ns, now_ns))
        return;
    struct sv_error *sentence = sv_error_new(SV_ETIMEDOUT, "channel \"%s\"", channel->name);
    if (slot != SV_NO_SLOT)
        sv_error_append(sentence, ", slot %d", slot);
    sv_waits_list(waits, &(struct sv_wait){ "channel", channel->name, 0, channel->active_ns },
                  sv_channel_explain(channel, slot, sv_error_append(sentence, ":")), now_ns);
}

void sv_channel_report(const struct sv_channel *channel, struct sv_waits *waits, uint64_t now_ns)
{
    int on_slots = 0;
    for (int slot = 0; channel->state == SV_CHANNEL_OPEN && slot < channel->depth; slot++) {
        bool waiting = channel->slots[slot].state == SV_SLOT_WAITING;
        on_slots += waiting;
        if (waiting || stream_lacks_messages(channel, slot))
            list_wait(channel, slot, waits, now_ns);
    }
    if (channel->state == SV_CHANNEL_OPEN ? channel->waiters > on_slots : !has_failed(channel))
        list_wait(channel, SV_NO_SLOT, waits, now_ns);
}
