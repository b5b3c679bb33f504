/* Opening one end of a channel. */
#include <stdlib.h>
#include <string.h>

#include "ps/channel/internal.h"

/* An end that has opened the channel may have left already. The others then need only a moment. */
#define GONE_GRACE_MS 1000

static int open_place(struct sv_channel *channel, size_t index)
{
    const struct sv_place *place = &channel->places[index];
    struct sv_span *span = &channel->place_spans[index];
    *span = (struct sv_span){ .data = place->data, .bytes = sv_place_bytes(channel, place) };
    int first, last, slot = (int)(index / channel->place_count);
    int status = sv_channel_select(channel, place->peer, &first, &last);
    if (status == SV_OK)
        status = sv_span_open(channel->table->member, span, channel->gpu != NULL, false);
    if (status != SV_OK)
        return status;
    sv_region_keep(channel->transport, span->region);
    for (int i = first; i <= last && status == SV_OK; i++) {
        struct sv_mailbox *mailbox = &channel->peers[i].mailboxes[slot];
        status =
            sv_recv_buffer_admit(mailbox->peer, mailbox->recvs, mailbox->recv_count, place->key);
        if (status == SV_OK)
            mailbox->recvs[mailbox->recv_count++] =
                sv_recv_buffer_make(slot, place, *span, i - first);
    }
    return status;
}

static bool has_opened(void *argument)
{
    const struct sv_channel *channel = argument;
    return channel->failed || channel->ready_count == channel->peer_count;
}

void sv_channel_append_unopened(const struct sv_channel *channel)
{
    for (int i = 0; i < channel->peer_count; i++)
        if (!channel->peers[i].ready)
            sv_error_blame(sv_error_last(), channel->peers[i].id);
    sv_error_append_blamed(sv_error_last());
    sv_error_append(sv_error_last(), " had not opened a channel of this name, or had failed to%s",
                    channel->is_server ? "" : "; a built-in server never does (see --server-cmd)");
}

static int fail_unopened(const struct sv_channel *channel, uint64_t timeout_ms)
{
    sv_error_init(sv_error_last(), SV_ETIMEDOUT, "after %g s,", (double)timeout_ms / 1000);
    sv_channel_append_unopened(channel);
    return SV_ETIMEDOUT;
}

/* The rank of an end of this one's role that has gone, or SV_UNSET. No link tells of those. */
static int gone_fellow(const struct sv_channel *channel)
{
    const struct sv_member *member = channel->table->member;
    for (int rank = 0; rank < (channel->is_server ? member->servers : member->workers); rank++)
        if (channel->own_ranks[rank] && member->cards[member->settings.role][rank].is_gone)
            return rank;
    return SV_UNSET;
}

static bool has_opened_or_lost_a_fellow(void *channel)
{
    return has_opened(channel) || gone_fellow(channel) != SV_UNSET;
}

static int await_opening(struct sv_channel *channel)
{
    const struct sv_settings *settings = &channel->table->member->settings;
    if (!sv_runtime_wait(channel->runtime, has_opened_or_lost_a_fellow, channel,
                         sv_deadline_ns(settings->timeout_ms)))
        return fail_unopened(channel, settings->timeout_ms);
    int rank = gone_fellow(channel);
    if (sv_runtime_wait(channel->runtime, has_opened, channel, sv_deadline_ns(GONE_GRACE_MS)))
        return SV_OK;
    sv_peer_id gone = sv_peer(settings->role, rank);
    sv_error_init(sv_error_last(), SV_EPEERLOST,
                  SV_PEER_FORMAT ", which is in it, has died or left the job", SV_PEER_ARGS(gone));
    sv_error_blame(sv_error_last(), gone);
    return SV_EPEERLOST;
}

static int open_locked(struct sv_channel *channel)
{
    struct sv_hub *table = channel->table;
    for (struct sv_channel *other = table->channels; other != NULL; other = other->next)
        if (strcmp(other->name, channel->name) == 0)
            return sv_fail(SV_EINVAL, "this node has one of that name open already");
    DL_APPEND(table->channels, channel);
    int status = sv_commands_reserve(channel);
    if (status == SV_OK && channel->gpu != NULL)
        status = sv_streams_open(channel);
    for (size_t i = 0; i < channel->place_count * (size_t)channel->depth && status == SV_OK; i++)
        status = open_place(channel, i);
    if (status == SV_OK)
        status = sv_handshake_begin(channel);
    if (status == SV_OK)
        status = await_opening(channel);
    /* A peer that was ready may have failed since, which the first operation will tell. */
    if (status != SV_OK || channel->ready_count < channel->peer_count)
        return sv_channel_fail(channel);
    channel->all_map = true;
    for (int i = 0; i < channel->peer_count; i++)
        channel->all_map &= channel->peers[i].maps;
    return SV_OK;
}

int sv_hub_open_channel(struct sv_hub *table, const char *name, const struct sv_channel_opts *opts,
                        struct sv_channel **channel_p)
{
    if (sv_name_check(name, "channel") != SV_OK)
        return SV_EINVAL;
    struct sv_channel *channel = malloc(sizeof(*channel));
    if (channel == NULL)
        return sv_fail_memory();
    *channel = (struct sv_channel){ .table = table,
                                    .runtime = table->member->runtime,
                                    .transport = table->member->transport,
                                    .name = strdup(name),
                                    .active_ns = sv_now_ns(),
                                    .review_at_ns = SV_NEVER };
    int status = channel->name != NULL ? sv_channel_define(channel, opts) : sv_fail_memory();
    if (status == SV_OK) {
        sv_runtime_lock(channel->runtime);
        status = open_locked(channel);
        sv_runtime_unlock(channel->runtime);
    }
    if (status == SV_OK) {
        *channel_p = channel;
        return SV_OK;
    }
    struct sv_error why;
    sv_error_prefix(sv_error_last(), "cannot open the channel \"%s\"", name);
    sv_error_copy(&why, sv_error_last());
    sv_channel_close(channel);
    return sv_fail_with(&why);
}
