/* Waiting for messages on the host. */
#include "ps/channel/internal.h"

static int await(struct sv_channel *channel, int slot, bool (*is_over)(void *), void *argument,
                 uint64_t timeout_ms)
{
    if (is_over(argument))
        return SV_OK;
    if (timeout_ms == SV_WAIT_DEFAULT)
        timeout_ms = channel->member->settings.timeout_ms;
    channel->waiters++;
    bool in_time = sv_runtime_wait(channel->runtime, is_over, argument, sv_deadline_ns(timeout_ms));
    channel->waiters--;
    return in_time ? SV_OK : sv_fail_with(sv_channel_timeout(channel, slot, timeout_ms));
}

/* The lock is let go meanwhile: these mailboxes are TAKEN, so only this thread uses them. */
static int copy_on_gpu(struct sv_channel *channel, int slot, int first, int last)
{
    struct sv_gpu *gpu = channel->gpu;
    int status = SV_OK;
    sv_runtime_unlock(channel->runtime);
    for (int i = first; i <= last && status == SV_OK; i++) {
        const struct sv_mailbox *mailbox = &channel->peers[i].mailboxes[slot];
        status = sv_channel_copy(gpu, channel->stream, mailbox->copies, mailbox->copy_count);
    }
    if (status == SV_OK)
        status = gpu->ops->stream_sync(gpu, channel->stream);
    return sv_channel_relock(channel, sv_error_of(status));
}

/* Take these peers' messages, and bring their tensors to where the program reads them. */
static int collect(struct sv_channel *channel, int slot, int first, int last)
{
    uint32_t copies = 0;
    if (channel->gpu != NULL && is_full(channel, slot))
        sv_doorbell_close(channel->slots[slot].bell);
    for (int i = first; i <= last; i++) {
        struct sv_mailbox *mailbox = &channel->peers[i].mailboxes[slot];
        copies += mailbox->copy_count;
        for (uint32_t j = 0; channel->gpu == NULL && j < mailbox->copy_count; j++)
            memcpy(mailbox->copies[j].to, mailbox->copies[j].from, mailbox->copies[j].bytes);
        sv_mailbox_take(mailbox);
        mailbox->unanswered = channel->is_server;
        channel->slots[slot].unanswered += channel->is_server;
    }
    int status =
        copies > 0 && channel->gpu != NULL ? copy_on_gpu(channel, slot, first, last) : SV_OK;

    sv_timing_end_wait(channel, slot, first, last, true);
    return status;
}

int sv_slot_check_wait(const struct sv_channel *channel, int slot)
{
    if (!channel->is_server && channel->slots[slot].state == SV_SLOT_IDLE)
        return sv_fail(SV_EINVAL, "there is no call to wait for");
    if (channel->slots[slot].unanswered > 0)
        return sv_fail(SV_EINVAL, "%d of its requests have yet to be answered",
                       channel->slots[slot].unanswered);
    return SV_OK;
}

/* Whether the messages are there, and are those that follow the program's last command. */
static bool can_collect(const struct sv_channel *channel, int slot)
{
    return channel->slots[slot].pending == 0 && is_full(channel, slot);
}

/* Why the slot will never be full, or NULL. */
static const struct sv_error *why_hopeless(const struct sv_channel *channel, int slot)
{
    const struct sv_error *why = NULL;
    for (int i = 0; channel->any_ended && i < channel->peer_count; i++) {
        const struct sv_channel_peer *peer = &channel->peers[i];
        /* Peers tend to close because another has died, so a death is the better reason. */
        if (peer->why_ended != NULL && peer->mailboxes[slot].state == SV_MAILBOX_EMPTY &&
            (why == NULL || why->status == SV_ECLOSED))
            why = peer->why_ended;
    }
    /* A worker that has had its answers and closed must not cost the others theirs. */
    bool has_closed = why != NULL && why->status == SV_ECLOSED;
    for (int i = 0; has_closed && channel->is_server && i < channel->depth; i++)
        if (channel->slots[i].pending > 0)
            return NULL;
    return why;
}

/* The argument is any of the slot's mailboxes. */
static bool is_slot_wait_over(void *argument)
{
    const struct sv_mailbox *mailbox = argument;
    const struct sv_channel *channel = mailbox->peer->channel;
    return has_failed(channel) || can_collect(channel, mailbox->slot) ||
           why_hopeless(channel, mailbox->slot) != NULL;
}

int sv_slot_await(struct sv_channel *channel, int slot, uint64_t timeout_ms)
{
    set_slot_state(channel, slot, SV_SLOT_WAITING);
    int status =
        await(channel, slot, is_slot_wait_over, &channel->peers[0].mailboxes[slot], timeout_ms);
    set_slot_state(channel, slot,
                   status == SV_OK || channel->is_server ? SV_SLOT_IDLE : SV_SLOT_CALLED);
    return status;
}

int sv_slot_wait(struct sv_channel *channel, int slot, uint64_t timeout_ms)
{
    channel->slots[slot].by_stream = false;
    SV_TRY(sv_slot_await(channel, slot, timeout_ms));
    if (!has_failed(channel) && can_collect(channel, slot))
        return collect(channel, slot, 0, channel->peer_count - 1);
    sv_channel_fail(channel, why_hopeless(channel, slot));
    return sv_fail_with(channel->error);
}

int sv_channel_wait(struct sv_channel *channel, int slot, uint64_t timeout_ms)
{
    int status = sv_channel_enter(channel, slot);
    if (status == SV_OK)
        status = sv_slot_check_wait(channel, slot);
    if (status == SV_OK)
        status = sv_slot_wait(channel, slot, timeout_ms);
    return sv_channel_leave(channel, slot, status);
}

/* A worker whose loss has yet to be reported; or any worker, if all have ended and have left no
 * request; or else NULL. */
static struct sv_channel_peer *departed(const struct sv_channel *channel)
{
    bool all = channel->any_ended;
    for (int i = 0; channel->any_ended && i < channel->peer_count; i++) {
        if (channel->peers[i].presence == SV_PRESENCE_LOST)
            return &channel->peers[i];
        all &= channel->peers[i].presence != SV_PRESENCE_HERE;
    }
    return all && channel->arrivals == NULL ? &channel->peers[0] : NULL;
}

static bool is_any_wait_over(void *argument)
{
    const struct sv_channel *channel = argument;
    return has_failed(channel) || channel->arrivals != NULL || departed(channel) != NULL;
}

static int wait_any(struct sv_channel *channel, uint64_t timeout_ms, int *slot_p, int *worker_p)
{
    if (!channel->is_server || channel->stream_use >= SV_STREAMS_WAIT)
        return sv_fail(SV_EINVAL, "sv_channel_wait_any is for a server that waits on the host");
    SV_TRY(await(channel, SV_NO_SLOT, is_any_wait_over, channel, timeout_ms));
    if (has_failed(channel))
        return sv_fail_with(channel->error);
    struct sv_channel_peer *gone = departed(channel);
    if (gone != NULL && gone->presence != SV_PRESENCE_LOST)
        return sv_fail(SV_ECLOSED, "no worker is left");
    if (gone != NULL) {
        gone->presence = SV_PRESENCE_REPORTED;
        return sv_fail_with(sv_error_set_status(sv_error_clone(gone->why_ended), SV_EPEERLOST));
    }
    const struct sv_mailbox *mailbox = channel->arrivals;
    int index = (int)(mailbox->peer - channel->peers);
    SV_TRY(collect(channel, mailbox->slot, index, index));
    *slot_p = mailbox->slot;
    *worker_p = sv_peer_rank(mailbox->peer->id);
    return SV_OK;
}

int sv_channel_wait_any(struct sv_channel *channel, uint64_t timeout_ms, int *slot_p, int *worker_p)
{
    sv_runtime_lock(channel->runtime);
    return sv_channel_leave(channel, SV_NO_SLOT, wait_any(channel, timeout_ms, slot_p, worker_p));
}

int sv_channel_received(struct sv_channel *channel, int slot, int peer,
                        const struct sv_parcel **parcels_p, size_t *count_p)
{
    int first, last;
    int status = sv_channel_check_slot(channel, slot);
    if (status == SV_OK)
        status = peer == SV_EVERY ? sv_fail(SV_EINVAL, "name one peer, not SV_EVERY")
                                  : sv_channel_select(channel, peer, &first, &last);
    if (status != SV_OK)
        return sv_channel_describe(channel, slot, status);
    sv_runtime_lock(channel->runtime);
    const struct sv_mailbox *mailbox = &channel->peers[first].mailboxes[slot];
    bool stream_may_read = channel->slots[slot].by_stream && is_full(channel, slot);
    if (mailbox->timing.call > 0 && (mailbox->state == SV_MAILBOX_TAKEN || stream_may_read)) {
        *parcels_p = mailbox->parcels;
        *count_p = mailbox->parcel_count;
    } else if (has_failed(channel)) {
        status = sv_fail_with(channel->error);
    } else {
        status = sv_fail(SV_EINVAL, "nothing from " SV_PEER_FORMAT " has been waited for",
                         SV_PEER_ARGS(mailbox->peer->id));
    }
    return sv_channel_leave(channel, slot, status);
}
