/* A member's channels as one module, which passes records and events to those they concern. */
#include "ps/channel/internal.h"

static struct sv_channel_table *table_of(struct sv_module *module)
{
    return SV_CONTAINER_OF(module, struct sv_channel_table, module);
}

static int on_record(struct sv_module *module, const struct sv_record *record)
{
    struct sv_channel_table *table = table_of(module);
    const uint64_t *id = record->data;
    if (record->bytes < sizeof(*id) || *id == 0)
        return sv_record_refuse(record->type, record->bytes);
    if (record->type == SV_RECORD_CHANNEL_OPEN)
        return sv_channel_take_open(table, record);

    sv_peer_id sender = sv_link_peer(record->link);
    struct sv_channel *channel;
    DL_FOREACH(table->channels, channel) {
        struct sv_channel_peer *peer = sv_channel_find_peer(channel, sender);
        if (peer == NULL || peer->channel_id != *id)
            continue;
        if (record->type == SV_RECORD_CHANNEL_END)
            return sv_channel_take_end(peer, record);
        if (has_failed(channel) || peer->presence != SV_PRESENCE_HERE)
            return SV_OK;
        return record->type == SV_RECORD_CHANNEL_MESSAGE ? sv_channel_take_message(peer, record)
                                                         : sv_channel_take_offer(peer, record);
    }
    sv_channel_drop_opens(table, sender, *id); /* this end has closed, or has never opened */
    return SV_OK;
}

static void on_event(struct sv_module *module, const struct sv_event *event)
{
    struct sv_channel *channel;
    if (event->kind == SV_ON_LOSS)
        sv_channel_drop_opens(table_of(module), event->peer, 0);
    DL_FOREACH(table_of(module)->channels, channel) {
        struct sv_channel_peer *peer = sv_channel_find_peer(channel, event->peer);
        if (event->kind == SV_ON_RECOVERY) {
            sv_channel_fail(channel, event->why);
        } else if (event->kind == SV_ON_LOSS && peer != NULL) {
            /* This is final even if the link is replaced, since the keys were for the old one. */
            peer->released |= peer->link == NULL || !sv_link_on_loan(peer->link);
            peer->end_sent = SV_END_RELEASED;
            sv_channel_peer_end(peer, event->why);
        }
    }
}

static bool on_poll(struct sv_module *module)
{
    bool worked = false;
    struct sv_channel *channel;
    DL_FOREACH(table_of(module)->channels, channel) {
        if (channel->stream_use != SV_STREAMS_UNUSED)
            worked |= sv_channel_watch_streams(channel);
        bool is_in_use = channel->waiters > 0 || has_busy_streams(channel);
        if (is_in_use && !has_failed(channel))
            sv_runtime_stay_awake(channel->runtime, channel->active_ns + channel->spin_ns);
    }
    return worked;
}

static void on_report(struct sv_module *module, struct sv_waits *waits, json_t *counters)
{
    (void)counters;
    const struct sv_channel *channel;
    DL_FOREACH(table_of(module)->channels, channel)
        sv_channel_report(channel, waits, sv_now_ns());
}

int sv_channel_table_new(const struct sv_member *member, struct sv_channel_table **table_p)
{
    static const struct sv_module_ops ops = { .first_record = SV_RECORD_CHANNEL_OPEN,
                                              .last_record = SV_RECORD_CHANNEL_END,
                                              .take = on_record,
                                              .hear = on_event,
                                              .poll = on_poll,
                                              .report = on_report };
    SV_TRY(sv_calloc(table_p, 1));
    struct sv_channel_table *table = *table_p;
    table->member = member;
    /* So that no id meets one that an earlier process of this rank has used. */
    table->last_id = member->incarnation * SV_EPOCH_ROUNDS;
    sv_module_add(member, &table->module, &ops);
    return SV_OK;
}

void sv_channel_table_close(struct sv_channel_table *table)
{
    if (table == NULL)
        return;
    /* Closing one waits for the whole GPU, where a stream may be waiting for another. So all of
     * them take each step before any takes the next. */
    struct sv_channel *channel;
    DL_FOREACH(table->channels, channel)
        sv_channel_begin_draining(channel);
    DL_FOREACH(table->channels, channel)
        if (sv_channel_drain(channel) != SV_OK)
            sv_log(&table->member->settings.log, SV_LOG_WARN, "%s", sv_error_caught()->text);
    DL_FOREACH(table->channels, channel)
        sv_channel_give_up(channel, SV_ECLOSED);
    while (table->channels != NULL)
        if (sv_channel_close(table->channels) != SV_OK)
            sv_log(&table->member->settings.log, SV_LOG_WARN, "%s", sv_error_caught()->text);
}

void sv_channel_table_free(struct sv_channel_table *table)
{
    /* Leaving has closed the links, and their losses have dropped the pending opens. */
    sv_assert(table == NULL || (table->channels == NULL && table->opens == NULL));
    free(table);
}
