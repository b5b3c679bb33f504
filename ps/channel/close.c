/* Closing one end of a channel, and getting its memory back from the peers. */
#include <stdlib.h>

#include "ps/channel/internal.h"
#include "src/base/interrupt.h"

static bool holds_memory(const struct sv_channel_peer *peer)
{
    return peer->offered && !peer->released;
}

static bool is_busy(const struct sv_channel_peer *peer)
{
    bool busy = holds_memory(peer) && sv_link_up(peer->link);
    for (int slot = 0; slot < peer->channel->depth; slot++)
        busy |= peer->mailboxes[slot].writing > 0;
    return busy;
}

static bool is_quiet(void *argument)
{
    const struct sv_channel *channel = argument;
    for (int i = 0; i < channel->peer_count; i++)
        if (is_busy(&channel->peers[i]))
            return false;
    return true;
}

static bool is_cut_off(void *argument)
{
    const struct sv_channel *channel = argument;
    for (int i = 0; i < channel->peer_count; i++) {
        const struct sv_channel_peer *peer = &channel->peers[i];
        if (!peer->maps && (holds_memory(peer) || is_busy(peer)))
            return false;
    }
    return true;
}

/* Returns whether the caller's places are out of the peer's reach. */
static bool take_back(struct sv_channel_peer *peer)
{
    bool is_back = true;
    peer->local->on_loan = peer->wire->on_loan = true;
    for (int slot = 0; slot < peer->channel->depth; slot++) {
        const struct sv_mailbox *mailbox = &peer->mailboxes[slot];
        for (uint32_t i = 0; i < mailbox->recv_count; i++)
            is_back &= sv_span_take_back(&mailbox->recvs[i].span);
    }
    return is_back;
}

/* Cutting a link stops a peer's writes, but not its use of what it has mapped. */
static int recall_memory(struct sv_channel *channel)
{
    uint64_t timeout_ms = channel->table->member->settings.timeout_ms;
    sv_runtime_wait(channel->runtime, is_quiet, channel, sv_deadline_ns(timeout_ms));
    for (int i = 0; i < channel->peer_count; i++) {
        struct sv_channel_peer *peer = &channel->peers[i];
        if (peer->maps || !is_busy(peer))
            continue;
        sv_error_init(sv_error_last(), SV_EPEERLOST,
                      SV_PEER_FORMAT " did not answer the closing of a channel",
                      SV_PEER_ARGS(peer->id));
        sv_error_blame(sv_error_last(), peer->id);
        sv_link_close(peer->link, sv_error_last());
    }
    sv_runtime_wait(channel->runtime, is_cut_off, channel, SV_NEVER);

    int status = SV_OK;
    for (int i = 0; i < channel->peer_count; i++) {
        if (!holds_memory(&channel->peers[i]) || take_back(&channel->peers[i]))
            continue;
        if (status == SV_OK)
            status = sv_fail(SV_EPEERLOST, "its GPU buffers are still on loan to");
        sv_error_blame(sv_error_last(), channel->peers[i].id);
    }
    if (status != SV_OK) {
        sv_error_append_blamed(sv_error_last());
        sv_error_append(sv_error_last(),
                        ", which may write to them until that end has closed or died");
    }
    return status;
}

static void peer_free(struct sv_channel_peer *peer)
{
    struct sv_channel *channel = peer->channel;
    for (int slot = 0; slot < channel->depth; slot++)
        sv_mailbox_drop_recvs(&peer->mailboxes[slot]);
    sv_channel_peer_drop_areas(peer);
    sv_error_free(peer->why_ended);
    free(peer->mailboxes);
}

static void free_locked(struct sv_channel *channel)
{
    struct sv_hub *table = channel->table;
    if (channel->prev != NULL)
        DL_DELETE(table->channels, channel);
    for (int i = 0; i < channel->peer_count; i++)
        peer_free(&channel->peers[i]);
    for (size_t i = 0; i < channel->place_count * (size_t)channel->depth; i++)
        sv_span_close(table->member, &channel->place_spans[i]);
    sv_allocation_free(channel->transport, channel->signals);
    sv_allocation_free(channel->transport, channel->gpu_lists);
    sv_parking_remove(channel->runtime, &channel->parking);
    sv_channel_drop_holds(channel);
    if (channel->gpu != NULL)
        sv_transport_trim(channel->transport);
    sv_commands_free(channel);
    free(channel->trace);
    free(channel->place_spans);
    free(channel->places);
    free(channel->slots);
    free(channel->peers);
    free(channel->own_ranks);
    sv_error_free(channel->error);
    free(channel->definition);
    free(channel->name);
    free(channel);
}

void sv_channel_keep_memory(struct sv_channel *channel)
{
    sv_runtime_lock(channel->runtime);
    for (int i = 0; i < channel->peer_count; i++)
        if (channel->peers[i].own != NULL)
            channel->peers[i].own->on_loan = true;
    sv_runtime_unlock(channel->runtime);
}

void sv_channel_begin_draining(struct sv_channel *channel)
{
    sv_runtime_lock(channel->runtime);
    if (channel->has_streamed && !channel->failed && channel->draining_since_ns == 0) {
        channel->draining_since_ns = sv_now_ns();
        channel->review_at_ns = 0;
    }
    sv_runtime_unlock(channel->runtime);
}

/* A call or an answer that its stream has not reached, or a worker's wait that has not passed. */
static bool has_work_left(const struct sv_channel *channel)
{
    for (int i = 0; i < channel->depth; i++) {
        const struct sv_slot *slot = &channel->slots[i];
        if (slot->pending > 0 ||
            (!channel->is_server && slot->by_stream && !slot->called && !slot->open &&
             channel->peers[0].mailboxes[i].turn != SV_TURN_OURS))
            return true;
    }
    return false;
}

static bool has_drained(void *argument)
{
    const struct sv_channel *channel = argument;
    return channel->failed || !has_work_left(channel);
}

int sv_channel_drain(struct sv_channel *channel)
{
    struct sv_runtime *runtime = channel->runtime;
    sv_runtime_lock(runtime);
    if (channel->draining_since_ns == 0)
        return sv_channel_leave(channel, SV_NO_SLOT, SV_OK);
    if (!sv_runtime_wait(runtime, has_drained, channel, SV_UNTIL_INTERRUPTED)) {
        sv_error_init(sv_error_last(), SV_ECANCELED,
                      "closing was interrupted while its streams had work left");
        sv_channel_fail(channel);
    }
    /* Only the GPU knows which replays it has left. */
    if (channel->has_graph && !channel->failed) {
        sv_runtime_unlock(runtime);
        channel->gpu->ops->sync(channel->gpu);
        sv_runtime_lock(runtime);
    }
    channel->draining_since_ns = 0;
    int status = channel->failed ? sv_fail_with(channel->error) : SV_OK;
    /* Workers that have closed want no more answers. */
    bool has_dropped = status == SV_ETIMEDOUT ||
                       (has_work_left(channel) && !(channel->is_server && status == SV_ECLOSED));
    return sv_channel_leave(channel, SV_NO_SLOT, has_dropped ? status : SV_OK);
}

int sv_channel_close(struct sv_channel *channel)
{
    if (channel == NULL)
        return SV_OK;
    struct sv_runtime *runtime = channel->runtime;
    struct sv_error before;
    sv_error_copy(&before, sv_error_last());
    sv_channel_begin_draining(channel);
    int drained = sv_channel_drain(channel);
    if (drained != SV_OK)
        sv_error_copy(&before, sv_error_last());
    sv_channel_hang_up(channel);
    /* If this fails the context is broken, and none of its work will run. */
    if (channel->has_streamed)
        channel->gpu->ops->sync(channel->gpu);
    if (channel->stream != NULL)
        channel->gpu->ops->stream_close(channel->gpu, channel->stream);

    sv_runtime_lock(runtime);
    channel->closing = true;
    for (int i = 0; i < channel->peer_count; i++)
        sv_channel_peer_tell(&channel->peers[i]);
    int status = sv_channel_describe(channel, SV_NO_SLOT, recall_memory(channel));
    if (status != SV_OK)
        sv_error_copy(&before, sv_error_last());
    free_locked(channel);
    sv_runtime_unlock(runtime);
    sv_fail_with(&before);
    return status != SV_OK ? status : drained;
}
