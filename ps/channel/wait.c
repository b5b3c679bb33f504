/* Waiting for messages on the host. */
#include <inttypes.h>
#include <shardvan/task.h>
#include <string.h>

#include "ps/channel/internal.h"

struct awaited {
    const struct sv_channel *channel;
    int slot;
};

static bool is_whole(const struct sv_channel *channel, int slot)
{
    return channel->slots[slot].pending == 0 && channel->slots[slot].arrived == channel->peer_count;
}

/* A worker that has had its answers and closed must not cost the others theirs. */
static bool is_hopeless(const struct sv_channel *channel, int slot)
{
    const struct sv_channel_peer *loss = sv_slot_loss(channel, slot);
    for (int i = 0; loss != NULL && loss->closed && channel->is_server && i < channel->depth; i++)
        if (channel->slots[i].pending > 0)
            return false;
    return loss != NULL;
}

static bool slot_has_news(void *argument)
{
    const struct awaited *awaited = argument;
    const struct sv_channel *channel = awaited->channel;
    return channel->failed || is_whole(channel, awaited->slot) ||
           is_hopeless(channel, awaited->slot);
}

/* *timeout_ms_p becomes the time that was allowed. */
static bool await(struct sv_channel *channel, bool (*ready)(void *), void *argument,
                  uint64_t *timeout_ms_p)
{
    if (ready(argument))
        return true;
    if (*timeout_ms_p == SV_WAIT_DEFAULT)
        *timeout_ms_p = channel->table->member->settings.timeout_ms;
    channel->waiters++;
    bool in_time =
        sv_runtime_wait(channel->runtime, ready, argument, sv_deadline_ns(*timeout_ms_p));
    channel->waiters--;
    return in_time;
}

void sv_slot_explain(const struct sv_channel *channel, int slot, uint64_t waited_ms)
{
    sv_error_init(sv_error_last(), SV_ETIMEDOUT, "after %g s,", (double)waited_ms / 1000);
    sv_slot_append_missing(channel, slot);
}

void sv_slot_append_missing(const struct sv_channel *channel, int slot)
{
    const struct sv_channel_peer *missing = NULL;
    for (int i = 0; i < channel->peer_count; i++) {
        if (channel->peers[i].mailboxes[slot].turn == SV_TURN_THEIRS && !channel->peers[i].closed) {
            missing = missing != NULL ? missing : &channel->peers[i];
            sv_error_blame(sv_error_last(), channel->peers[i].id);
        }
    }
    if (missing == NULL) {
        sv_error_append(sv_error_last(), " this end's own stream had not reached its last %s",
                        channel->is_server ? "answer" : "call");
        return;
    }
    sv_error_append_blamed(sv_error_last());
    uint64_t call = missing->mailboxes[slot].timing.call;
    if (!channel->is_server) {
        sv_error_append(sv_error_last(), " had not answered call %" PRIu64, call);
        return;
    }
    sv_error_append(sv_error_last(), " had not made call %" PRIu64, call + 1);
    for (int other = 0; other < channel->depth; other++) {
        if (missing->mailboxes[other].turn == SV_TURN_ARRIVED) {
            sv_error_append(sv_error_last(), "; " SV_PEER_FORMAT " waits in slot %d instead",
                            SV_PEER_ARGS(missing->id), other);
            return;
        }
    }
}

/* With the lock let go: the mailboxes are this thread's now. */
static int copy_on_gpu(struct sv_channel *channel, int slot, int first, int last)
{
    struct sv_gpu *gpu = channel->gpu;
    int status = SV_OK;
    sv_runtime_unlock(channel->runtime);
    for (int i = first; i <= last && status == SV_OK; i++) {
        const struct sv_mailbox *mailbox = &channel->peers[i].mailboxes[slot];
        status = sv_stream_copy(gpu, channel->stream, mailbox->copies, mailbox->copy_count);
    }
    if (status == SV_OK)
        status = gpu->ops->stream_sync(gpu, channel->stream);
    sv_runtime_lock(channel->runtime);
    return status == SV_OK ? SV_OK : sv_channel_fail(channel);
}

/* Take these peers' messages, and bring their tensors to where they are read. */
static int collect(struct sv_channel *channel, int slot, int first, int last)
{
    uint32_t copies = 0;
    if (channel->gpu != NULL)
        sv_gate_close(channel, slot);
    for (int i = first; i <= last; i++) {
        struct sv_mailbox *mailbox = &channel->peers[i].mailboxes[slot];
        copies += mailbox->copy_count;
        for (uint32_t j = 0; channel->gpu == NULL && j < mailbox->copy_count; j++)
            memcpy(mailbox->copies[j].to, mailbox->copies[j].from, mailbox->copies[j].bytes);
        sv_mailbox_take(mailbox);
        mailbox->unanswered = channel->is_server;
        channel->slots[slot].unanswered += channel->is_server;
    }
    channel->slots[slot].called = false;
    int status =
        copies > 0 && channel->gpu != NULL ? copy_on_gpu(channel, slot, first, last) : SV_OK;

    uint64_t now_ns = sv_monotonic_ns();
    for (int i = first; i <= last; i++) {
        struct sv_mailbox *mailbox = &channel->peers[i].mailboxes[slot];
        if (channel->is_server) {
            mailbox->timing.taken_ns = now_ns;
        } else {
            mailbox->timing.collected_ns = now_ns;
            sv_timing_finish(mailbox);
        }
    }
    return status;
}

int sv_slot_check_wait(const struct sv_channel *channel, int slot)
{
    if (!channel->is_server && !channel->slots[slot].called)
        return sv_fail(SV_EINVAL, "there is no call to wait for");
    if (channel->slots[slot].unanswered > 0)
        return sv_fail(SV_EINVAL, "%d of its requests have yet to be answered",
                       channel->slots[slot].unanswered);
    return SV_OK;
}

int sv_slot_await(struct sv_channel *channel, int slot, uint64_t timeout_ms)
{
    channel->slots[slot].awaited = true;
    bool in_time = await(channel, slot_has_news, &(struct awaited){ channel, slot }, &timeout_ms);
    channel->slots[slot].awaited = false;
    if (in_time)
        return SV_OK;
    sv_slot_explain(channel, slot, timeout_ms);
    return SV_ETIMEDOUT;
}

int sv_slot_wait(struct sv_channel *channel, int slot, uint64_t timeout_ms)
{
    channel->slots[slot].by_stream = false;
    if (sv_slot_await(channel, slot, timeout_ms) != SV_OK)
        return SV_ETIMEDOUT;
    if (!channel->failed && is_whole(channel, slot))
        return collect(channel, slot, 0, channel->peer_count - 1);
    if (!channel->failed)
        sv_fail_with(sv_slot_loss(channel, slot)->why_ended);
    return sv_channel_fail(channel);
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

/* A worker whose end is news, or else the last one if all have ended, or else NULL. */
static struct sv_channel_peer *departed(const struct sv_channel *channel)
{
    bool all = channel->any_ended;
    for (int i = 0; channel->any_ended && i < channel->peer_count; i++) {
        struct sv_channel_peer *peer = &channel->peers[i];
        if (peer->ended && !peer->closed && !peer->reported)
            return peer;
        all &= peer->ended;
    }
    return all && channel->arrivals == NULL ? &channel->peers[channel->peer_count - 1] : NULL;
}

static bool any_has_news(void *argument)
{
    const struct sv_channel *channel = argument;
    return channel->failed || channel->arrivals != NULL || departed(channel) != NULL;
}

void sv_channel_append_silent(const struct sv_channel *channel)
{
    sv_error_append(sv_error_last(), " no request had come from");
    for (int i = 0; i < channel->peer_count; i++)
        if (!channel->peers[i].ended)
            sv_error_blame(sv_error_last(), channel->peers[i].id);
    sv_error_append_blamed(sv_error_last());
}

static int wait_any(struct sv_channel *channel, uint64_t timeout_ms, int *slot_p, int *worker_p)
{
    if (!channel->is_server || channel->waits_by_stream)
        return sv_fail(SV_EINVAL, "sv_channel_wait_any is for a server that waits on the host");
    if (!await(channel, any_has_news, channel, &timeout_ms)) {
        sv_error_init(sv_error_last(), SV_ETIMEDOUT, "after %g s,", (double)timeout_ms / 1000);
        sv_channel_append_silent(channel);
        return SV_ETIMEDOUT;
    }
    if (channel->failed)
        return sv_fail_with(channel->error);
    struct sv_channel_peer *gone = departed(channel);
    if (gone != NULL && (gone->closed || gone->reported))
        return sv_fail(SV_ECLOSED, "no worker is left");
    if (gone != NULL) {
        gone->reported = true;
        sv_fail_with(gone->why_ended);
        return sv_error_last()->status = SV_EPEERLOST;
    }
    const struct sv_mailbox *mailbox = channel->arrivals;
    int index = (int)(mailbox->peer - channel->peers);
    int status = collect(channel, mailbox->slot, index, index);
    if (status == SV_OK) {
        *slot_p = mailbox->slot;
        *worker_p = sv_peer_rank(mailbox->peer->id);
    }
    return status;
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
    bool passed = channel->slots[slot].by_stream && channel->slots[slot].open;
    if (mailbox->timing.call > 0 && (mailbox->turn == SV_TURN_OURS || passed)) {
        *parcels_p = mailbox->parcels;
        *count_p = mailbox->parcel_count;
    } else if (channel->failed) {
        status = sv_fail_with(channel->error);
    } else {
        status = sv_fail(SV_EINVAL, "nothing from " SV_PEER_FORMAT " has been waited for",
                         SV_PEER_ARGS(mailbox->peer->id));
    }
    return sv_channel_leave(channel, slot, status);
}
