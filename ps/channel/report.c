/* What channels wait for, as `shardvan status` tells it. An age is the time since the channel last
 * sent or received, which it keeps anyway. */
#include "ps/channel/internal.h"

static bool is_awaited(const struct sv_channel *channel, int index)
{
    const struct sv_slot *slot = &channel->slots[index];
    return slot->awaited ||
           (slot->by_stream && !slot->open && slot->arrived < channel->peer_count &&
            channel->peers[0].mailboxes[index].turn != SV_TURN_OURS);
}

/* Returns whether it is to be listed, and then the last error has its beginning. */
static bool admit(const struct sv_channel *channel, int slot, struct sv_waits *waits,
                  uint64_t now_ns)
{
    if (!sv_waits_admit(waits, channel->active_ns, now_ns))
        return false;
    sv_error_init(sv_error_last(), SV_ETIMEDOUT, "channel \"%s\"", channel->name);
    if (slot != SV_NO_SLOT)
        sv_error_append(sv_error_last(), ", slot %d", slot);
    sv_error_append(sv_error_last(), ":");
    return true;
}

static void report_channel(const struct sv_channel *channel, struct sv_waits *waits,
                           uint64_t now_ns)
{
    const struct sv_wait wait = { "channel", channel->name, 0, channel->active_ns };
    if (channel->ready_count < channel->peer_count) {
        if (admit(channel, SV_NO_SLOT, waits, now_ns)) {
            sv_channel_append_unopened(channel);
            sv_waits_list(waits, &wait, sv_error_last(), now_ns);
        }
        return;
    }
    int on_slots = 0;
    for (int slot = 0; slot < channel->depth; slot++) {
        on_slots += channel->slots[slot].awaited;
        if (is_awaited(channel, slot) && admit(channel, slot, waits, now_ns)) {
            sv_slot_append_missing(channel, slot);
            sv_waits_list(waits, &wait, sv_error_last(), now_ns);
        }
    }
    if (channel->waiters > on_slots && admit(channel, SV_NO_SLOT, waits, now_ns)) {
        sv_channel_append_silent(channel);
        sv_waits_list(waits, &wait, sv_error_last(), now_ns);
    }
}

void sv_hub_report(const struct sv_hub *table, struct sv_waits *waits, uint64_t now_ns)
{
    for (const struct sv_channel *channel = table->channels; channel != NULL;
         channel = channel->next)
        if (!channel->failed && !channel->closing)
            report_channel(channel, waits, now_ns);
}
