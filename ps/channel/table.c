/* Passing a transport's events to the channels that they concern. */
#include <string.h>

#include "ps/channel/internal.h"

static struct sv_channel_peer *addressee(const struct sv_hub *table, sv_peer_id peer, uint64_t id)
{
    for (struct sv_channel *channel = table->channels; channel != NULL; channel = channel->next) {
        struct sv_channel_peer *peer = sv_channel_find_peer(channel, peer);
        if (peer != NULL && peer->channel_id == id)
            return peer;
    }
    return NULL;
}

int sv_hub_take(struct sv_hub *table, struct sv_link *link, uint32_t type, const void *data,
                size_t bytes)
{
    uint64_t id = 0;
    if (bytes >= sizeof(id))
        memcpy(&id, data, sizeof(id));
    if (id == 0 || type > SV_RECORD_END)
        return sv_record_refuse(type, bytes);
    if (type == SV_RECORD_ASK)
        return sv_handshake_take_open(table, link, data, bytes);

    struct sv_channel_peer *peer = addressee(table, sv_link_peer(link), id);
    if (peer == NULL) { /* this end has closed, or has never opened */
        sv_handshake_drop_opens(table, sv_link_peer(link), id);
        return SV_OK;
    }
    if (type == SV_RECORD_END)
        return sv_channel_peer_take_end(peer, data, bytes);
    if (peer->channel->failed || peer->ended)
        return SV_OK;
    return type == SV_RECORD_LETTER ? sv_message_take(peer, data, bytes)
                                    : sv_handshake_take_offer(peer, data, bytes);
}

void sv_hub_lose(struct sv_hub *table, sv_peer_id peer)
{
    struct sv_error why;
    sv_error_copy(&why, sv_error_last());
    sv_handshake_drop_opens(table, peer, 0);
    for (struct sv_channel *channel = table->channels; channel != NULL; channel = channel->next) {
        struct sv_channel_peer *peer = sv_channel_find_peer(channel, peer);
        if (peer == NULL)
            continue;
        peer->released |= peer->link == NULL || !sv_link_on_loan(peer->link);
        peer->told = peer->told_released = true;
        sv_channel_peer_end(peer);
        sv_fail_with(&why);
    }
}

void sv_hub_fail(struct sv_hub *table)
{
    struct sv_error why;
    sv_error_copy(&why, sv_error_last());
    for (struct sv_channel *channel = table->channels; channel != NULL; channel = channel->next) {
        sv_channel_fail(channel);
        sv_fail_with(&why);
    }
}

bool sv_hub_poll(struct sv_hub *table)
{
    bool worked = false;
    for (struct sv_channel *channel = table->channels; channel != NULL; channel = channel->next) {
        if (channel->failed)
            continue;
        if (channel->has_streamed)
            worked |= sv_streams_poll(channel);
        if (channel->waiters > 0 || channel->watched > 0 || channel->waits_by_stream)
            sv_runtime_stay_awake(channel->runtime, channel->active_ns + channel->spin_ns);
    }
    return worked;
}

void sv_hub_close(struct sv_hub *table)
{
    /* Closing one waits for the whole GPU, where a stream may be waiting for another. */
    for (struct sv_channel *channel = table->channels; channel != NULL; channel = channel->next)
        sv_channel_begin_draining(channel);
    for (struct sv_channel *channel = table->channels; channel != NULL; channel = channel->next)
        if (sv_channel_drain(channel) != SV_OK)
            sv_log(&table->member->settings.log, SV_LOG_WARN, "%s", sv_last_error());
    for (struct sv_channel *channel = table->channels; channel != NULL; channel = channel->next)
        sv_channel_hang_up(channel);
    while (table->channels != NULL)
        if (sv_channel_close(table->channels) != SV_OK)
            sv_log(&table->member->settings.log, SV_LOG_WARN, "%s", sv_last_error());
}
