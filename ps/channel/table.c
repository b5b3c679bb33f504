/* A member's channels as one module: passing records and events to the channels that they concern.
 */
#include <string.h>

#include "ps/channel/internal.h"

static struct sv_channel_peer *addressee(const struct sv_hub *table, sv_peer_id sender, uint64_t id)
{
    struct sv_channel *channel;
    DL_FOREACH(table->channels, channel) {
        struct sv_channel_peer *peer = sv_channel_find_peer(channel, sender);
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
        return sv_channel_take_open(table, link, data, bytes);

    struct sv_channel_peer *peer = addressee(table, sv_link_peer(link), id);
    if (peer == NULL) { /* this end has closed, or has never opened */
        sv_channel_drop_opens(table, sv_link_peer(link), id);
        return SV_OK;
    }
    if (type == SV_RECORD_END)
        return sv_channel_take_end(peer, data, bytes);
    if (has_failed(peer->channel) || peer->presence != SV_PRESENCE_HERE)
        return SV_OK;
    return type == SV_RECORD_LETTER ? sv_channel_take_message(peer, data, bytes)
                                    : sv_channel_take_offer(peer, data, bytes);
}

void sv_hub_lose(struct sv_hub *table, sv_peer_id id)
{
    const struct sv_error *why = sv_error_caught();
    sv_channel_drop_opens(table, id, 0);
    struct sv_channel *channel;
    DL_FOREACH(table->channels, channel) {
        struct sv_channel_peer *peer = sv_channel_find_peer(channel, id);
        if (peer == NULL)
            continue;
        peer->released |= peer->link == NULL || !sv_link_on_loan(peer->link);
        peer->end_sent = SV_END_RELEASED;
        sv_channel_peer_end(peer, why);
    }
    sv_fail_with(why);
}

void sv_hub_fail(struct sv_hub *table)
{
    const struct sv_error *why = sv_error_caught();
    struct sv_channel *channel;
    DL_FOREACH(table->channels, channel)
        sv_channel_fail(channel, why);
    sv_fail_with(why);
}

bool sv_hub_poll(struct sv_hub *table)
{
    bool worked = false;
    struct sv_channel *channel;
    DL_FOREACH(table->channels, channel) {
        if (channel->stream_use != SV_STREAMS_UNUSED)
            worked |= sv_channel_watch_streams(channel);
        if (!has_failed(channel) && (channel->waiters > 0 || channel->watched > 0 ||
                                     channel->stream_use >= SV_STREAMS_WAIT))
            sv_runtime_stay_awake(channel->runtime, channel->active_ns + channel->spin_ns);
    }
    return worked;
}

void sv_hub_report(const struct sv_hub *table, struct sv_waits *waits, uint64_t now_ns)
{
    const struct sv_channel *channel;
    DL_FOREACH(table->channels, channel)
        sv_channel_report(channel, waits, now_ns);
}

static void warn_if_failed(const struct sv_hub *table, const struct sv_error *error)
{
    if (error != NULL)
        sv_log(&table->member->settings.log, SV_LOG_WARN, "%s", error->text);
}

void sv_hub_close(struct sv_hub *table)
{
    /* Closing one waits for the whole GPU, where a stream may be waiting for another. So all of
     * them take each step before any takes the next. */
    struct sv_channel *channel;
    DL_FOREACH(table->channels, channel)
        sv_channel_begin_draining(channel);
    DL_FOREACH(table->channels, channel)
        warn_if_failed(table, sv_error_of(sv_channel_drain(channel)));
    DL_FOREACH(table->channels, channel)
        sv_channel_hang_up(channel);
    while (table->channels != NULL)
        warn_if_failed(table, sv_error_of(sv_channel_close(table->channels)));
}
