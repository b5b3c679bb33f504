/* The times of the stages of finished calls. */
#include "ps/channel/internal.h"
#include "src/base/opts.h"

/* A worker's call on a GPU finishes when its doorbell opens, and again if the host waits for it. */
void sv_timing_finish(struct sv_mailbox *mailbox)
{
    struct sv_channel *channel = mailbox->peer->channel;
    struct sv_timing *timing = &mailbox->last_timing;
    bool again = timing->call == mailbox->timing.call;
    int own = channel->member->rank, other = sv_peer_rank(mailbox->peer->id);
    *timing = mailbox->timing;
    timing->size = sizeof(*timing);
    timing->worker = channel->is_server ? other : own;
    timing->server = channel->is_server ? own : other;
    timing->slot = mailbox->slot;
    timing->queue_ns = sv_ns_between(timing->arrived_ns, timing->taken_ns);
    timing->server_ns = sv_ns_between(timing->taken_ns, timing->answered_ns);
    timing->network_ns = sv_ns_between(timing->queue_ns + timing->server_ns,
                                       sv_ns_between(timing->started_ns, timing->returned_ns));
    if (channel->trace != NULL && !again)
        channel->trace[channel->traced++ % channel->trace_capacity] = *timing;
}

void sv_timing_end_wait(struct sv_channel *channel, int slot, int first, int last, bool on_host)
{
    uint64_t now_ns = channel->is_server || on_host ? sv_monotonic_ns() : 0;
    for (int i = first; i <= last; i++) {
        struct sv_mailbox *mailbox = &channel->peers[i].mailboxes[slot];
        *(channel->is_server ? &mailbox->timing.taken_ns : &mailbox->timing.collected_ns) = now_ns;
        if (!channel->is_server)
            sv_timing_finish(mailbox);
    }
}

static uint64_t came_ns(const struct sv_channel *channel, const struct sv_timing *timing)
{
    return channel->is_server ? timing->arrived_ns : timing->returned_ns;
}

int sv_channel_timing(struct sv_channel *channel, int slot, int peer, struct sv_timing *timing)
{
    int first, last;
    int status = sv_channel_check_slot(channel, slot);
    if (status == SV_OK)
        status = sv_channel_select(channel, peer, &first, &last);
    if (status != SV_OK)
        return sv_channel_describe(channel, slot, status);
    sv_runtime_lock(channel->runtime);
    const struct sv_timing *latest = &channel->peers[first].mailboxes[slot].last_timing;
    for (int i = first + 1; i <= last; i++) {
        const struct sv_timing *other = &channel->peers[i].mailboxes[slot].last_timing;
        latest = came_ns(channel, other) > came_ns(channel, latest) ? other : latest;
    }
    status = latest->call > 0 ? sv_opts_write(timing, latest, "{ sizeof(struct sv_timing) }")
                              : sv_fail(SV_EINVAL, "no call has finished yet");
    return sv_channel_leave(channel, slot, status);
}
