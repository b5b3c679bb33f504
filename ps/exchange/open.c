/* Opening and closing one end of a channel. */
#include <stdlib.h>
#include <string.h>

#include "ps/exchange/channel.h"

static int open_place(struct sv_channel *channel, size_t index)
{
    const struct sv_place *place = &channel->places[index];
    struct sv_span *span = &channel->place_spans[index];
    *span = (struct sv_span){ .data = place->data, .bytes = sv_place_bytes(channel, place) };
    int first, last, slot = (int)(index / channel->place_count);
    int status = sv_channel_select(channel, place->peer, &first, &last);
    if (status == SV_OK)
        status = sv_span_open(channel->hub->member, span, channel->gpu != NULL, false);
    if (status != SV_OK)
        return status;
    span->region->lasting = true;
    for (int i = first; i <= last && status == SV_OK; i++) {
        struct sv_track *track = &channel->partners[i].tracks[slot];
        status = sv_berth_admit(track->partner, track->berths, track->berth_count, place->key);
        if (status == SV_OK)
            track->berths[track->berth_count++] = sv_berth_make(slot, place, *span, i - first);
    }
    return status;
}

static bool has_opened(void *argument)
{
    const struct sv_channel *channel = argument;
    return channel->failed || channel->ready_count == channel->partner_count;
}

void sv_channel_append_unopened(const struct sv_channel *channel)
{
    for (int i = 0; i < channel->partner_count; i++)
        if (!channel->partners[i].ready)
            sv_error_blame(channel->partners[i].peer);
    sv_error_append_blamed();
    sv_error_append(" had not opened a channel of this name, or had failed to%s",
                    channel->is_server ? "" : "; a built-in server never does (see --server-cmd)");
}

static int fail_unopened(const struct sv_channel *channel, uint64_t timeout_ms)
{
    sv_error_set(SV_ETIMEDOUT, "after %g s,", (double)timeout_ms / 1000);
    sv_channel_append_unopened(channel);
    return SV_ETIMEDOUT;
}

static void review_mappings(const struct sv_hub *hub)
{
    bool on_gpu = false;
    for (const struct sv_channel *channel = hub->channels; channel != NULL; channel = channel->next)
        on_gpu |= channel->gpu != NULL;
    sv_transport_keep_mappings(hub->member->transport, on_gpu);
}

static int open_locked(struct sv_channel *channel)
{
    struct sv_hub *hub = channel->hub;
    for (struct sv_channel *other = hub->channels; other != NULL; other = other->next)
        if (strcmp(other->name, channel->name) == 0)
            return sv_fail(SV_EINVAL, "this node has one of that name open already");
    DL_APPEND(hub->channels, channel);
    review_mappings(hub);
    int status = sv_orders_reserve(channel);
    if (status == SV_OK && channel->gpu != NULL)
        status = sv_streams_open(channel);
    for (size_t i = 0; i < channel->place_count * (size_t)channel->depth && status == SV_OK; i++)
        status = open_place(channel, i);
    if (status == SV_OK)
        status = sv_handshake_begin(channel);
    uint64_t timeout_ms = hub->member->settings.timeout_ms;
    if (status == SV_OK &&
        !sv_transport_wait(channel->transport, has_opened, channel, sv_deadline_ns(timeout_ms)))
        status = fail_unopened(channel, timeout_ms);
    /* A partner that was ready may have failed since, which the first operation will tell. */
    if (status != SV_OK || channel->ready_count < channel->partner_count)
        return sv_channel_fail(channel);
    channel->all_map = true;
    for (int i = 0; i < channel->partner_count; i++)
        channel->all_map &= channel->partners[i].maps;
    return SV_OK;
}

int sv_hub_open_channel(struct sv_hub *hub, const char *name, const struct sv_channel_opts *opts,
                        struct sv_channel **channel_p)
{
    if (sv_name_check(name, "channel") != SV_OK)
        return SV_EINVAL;
    struct sv_channel *channel = malloc(sizeof(*channel));
    if (channel == NULL)
        return sv_fail_memory();
    *channel = (struct sv_channel){ .hub = hub,
                                    .transport = hub->member->transport,
                                    .name = strdup(name),
                                    .active_ns = sv_now_ns(),
                                    .review_at_ns = SV_NEVER };
    int status = channel->name != NULL ? sv_channel_define(channel, opts) : sv_fail_memory();
    if (status == SV_OK) {
        sv_transport_lock(channel->transport);
        status = open_locked(channel);
        sv_transport_unlock(channel->transport);
    }
    if (status == SV_OK) {
        *channel_p = channel;
        return SV_OK;
    }
    struct sv_error why;
    sv_error_prefix("cannot open the channel \"%s\"", name);
    sv_error_copy(&why, sv_error_last());
    sv_channel_close(channel);
    return sv_error_raise(&why);
}

static bool holds_memory(const struct sv_partner *partner)
{
    return partner->offered && !partner->released;
}

static bool is_busy(const struct sv_partner *partner)
{
    bool busy = holds_memory(partner) && sv_link_up(partner->link);
    for (int slot = 0; slot < partner->channel->depth; slot++)
        busy |= partner->tracks[slot].writing > 0;
    return busy;
}

static bool is_quiet(void *argument)
{
    const struct sv_channel *channel = argument;
    for (int i = 0; i < channel->partner_count; i++)
        if (is_busy(&channel->partners[i]))
            return false;
    return true;
}

static bool is_cut_off(void *argument)
{
    const struct sv_channel *channel = argument;
    for (int i = 0; i < channel->partner_count; i++) {
        const struct sv_partner *partner = &channel->partners[i];
        if (!partner->maps && (holds_memory(partner) || is_busy(partner)))
            return false;
    }
    return true;
}

static void put_on_loan(struct sv_partner *partner)
{
    partner->own->on_loan = partner->wire->on_loan = true;
    for (int slot = 0; slot < partner->channel->depth; slot++) {
        const struct sv_track *track = &partner->tracks[slot];
        for (uint32_t i = 0; i < track->berth_count; i++)
            if (track->berths[i].span.allocation != NULL)
                track->berths[i].span.allocation->block->on_loan = true;
    }
}

/* Cutting a link stops a partner's writes, but not its use of what it has mapped. */
static int recall_memory(struct sv_channel *channel)
{
    uint64_t timeout_ms = channel->hub->member->settings.timeout_ms;
    sv_transport_wait(channel->transport, is_quiet, channel, sv_deadline_ns(timeout_ms));
    for (int i = 0; i < channel->partner_count; i++) {
        struct sv_partner *partner = &channel->partners[i];
        if (partner->maps || !is_busy(partner))
            continue;
        sv_error_set(SV_EPEERLOST, SV_PEER_FORMAT " did not answer the closing of a channel",
                     SV_PEER_ARGS(partner->peer));
        sv_error_blame(partner->peer);
        sv_link_close(partner->link);
    }
    sv_transport_wait(channel->transport, is_cut_off, channel, SV_NEVER);

    int status = SV_OK;
    for (int i = 0; i < channel->partner_count; i++) {
        if (!holds_memory(&channel->partners[i]))
            continue;
        if (status == SV_OK)
            status = sv_fail(SV_EPEERLOST, "its buffers are still on loan to");
        put_on_loan(&channel->partners[i]);
        sv_error_blame(channel->partners[i].peer);
    }
    if (status != SV_OK) {
        sv_error_append_blamed();
        sv_error_append(", which may write to them until that end has closed or died");
    }
    return status;
}

static void partner_free(struct sv_partner *partner)
{
    struct sv_channel *channel = partner->channel;
    for (int slot = 0; slot < channel->depth; slot++)
        sv_track_drop_berths(&partner->tracks[slot]);
    sv_partner_drop_areas(partner);
    free(partner->why_ended);
    free(partner->tracks);
}

static void free_locked(struct sv_channel *channel)
{
    struct sv_hub *hub = channel->hub;
    if (channel->prev != NULL)
        DL_DELETE(hub->channels, channel);
    for (int i = 0; i < channel->partner_count; i++)
        partner_free(&channel->partners[i]);
    for (size_t i = 0; i < channel->place_count * (size_t)channel->depth; i++)
        sv_span_close(hub->member, &channel->place_spans[i]);
    sv_block_free(channel->transport, channel->signals);
    sv_block_free(channel->transport, channel->gpu_lists);
    review_mappings(hub);
    sv_orders_free(channel);
    free(channel->trace);
    free(channel->place_spans);
    free(channel->places);
    free(channel->slots);
    free(channel->partners);
    free(channel->error);
    free(channel->definition);
    free(channel->name);
    free(channel);
}

void sv_channel_keep_memory(struct sv_channel *channel)
{
    sv_transport_lock(channel->transport);
    for (int i = 0; i < channel->partner_count; i++)
        if (channel->partners[i].own != NULL)
            channel->partners[i].own->on_loan = true;
    sv_transport_unlock(channel->transport);
}

int sv_channel_close(struct sv_channel *channel)
{
    if (channel == NULL)
        return SV_OK;
    struct sv_transport *transport = channel->transport;
    struct sv_error before;
    sv_error_copy(&before, sv_error_last());
    sv_channel_hang_up(channel);
    /* If this fails the context is broken, and none of its work will run. */
    if (channel->has_streamed)
        channel->gpu->ops->sync(channel->gpu);
    if (channel->stream != NULL)
        channel->gpu->ops->stream_close(channel->gpu, channel->stream);

    sv_transport_lock(transport);
    channel->closing = true;
    for (int i = 0; i < channel->partner_count; i++)
        sv_partner_tell(&channel->partners[i]);
    int status = sv_channel_describe(channel, SV_NO_SLOT, recall_memory(channel));
    if (status != SV_OK)
        sv_error_copy(&before, sv_error_last());
    free_locked(channel);
    sv_transport_unlock(transport);
    sv_error_raise(&before);
    return status;
}
