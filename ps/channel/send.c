/* Sending an order's letters: the tensors first, then the record that tells of them. */
#include <string.h>

#include "ps/channel/channel.h"

/* Over mapped memory, only what is too small to be worth cache misses of its own. */
#define MAPPED_INLINE_BYTES 128

static void on_written(struct sv_move *move, const struct sv_error *error)
{
    int status = sv_fail_with(error);
    struct sv_write *write = SV_CONTAINER_OF(move, struct sv_write, move);
    struct sv_track *track = write->track;
    if (write->allocation != NULL)
        write->allocation->users--;
    track->writing--;
    if (status != SV_OK && sv_link_up(track->partner->link))
        sv_channel_fail(track->partner->channel);
    sv_track_settle(track);
}

/* The program may have freed a buffer that a graph still names. Its slab stays, on a GPU. */
static struct sv_user_buffer *borrow(const struct sv_channel *channel, const struct sv_span *span)
{
    if (channel->gpu != NULL || span->allocation == NULL)
        return NULL;
    span->allocation->users++;
    return span->allocation;
}

static int transfer(struct sv_track *track, const struct sv_load *load, struct sv_write *write)
{
    struct sv_partner *partner = track->partner;
    const struct sv_key *key = &partner->area;
    uint64_t offset = partner->area_offset + (uint64_t)track->slot * partner->channel->out_stride +
                      load->record.offset;
    if (load->target != SV_UNSET) {
        key = &track->targets[load->target].region;
        offset = track->targets[load->target].offset;
    }
    if (partner->maps) {
        char *region = sv_link_map(partner->link, key);
        if (region == NULL || key->on_gpu)
            return sv_fail(SV_ENOMEM,
                           "cannot map the memory of " SV_PEER_FORMAT "; raise ulimit -n",
                           SV_PEER_ARGS(partner->peer));
        memcpy(region + offset, load->from.data, load->from.bytes);
        return SV_OK;
    }
    write->key = *key;
    write->track = track;
    write->allocation = borrow(partner->channel, &load->from);
    struct sv_move_spec spec = { .local = load->from.region,
                                 .remote = &write->key,
                                 .stripes = { .run_bytes = load->from.bytes,
                                              .rows = 1,
                                              .local_offset = load->from.offset,
                                              .remote_offset = offset },
                                 .write = true };
    track->writing++;
    sv_link_move(partner->link, &write->move, &spec, on_written);
    return SV_OK;
}

/* Returns the bytes that are to ride in the record, or an error. */
static int64_t send_loads(struct sv_track *track, const struct sv_letter *letter)
{
    const struct sv_partner *partner = track->partner;
    bool may_inline = letter->bytes <= (partner->maps ? MAPPED_INLINE_BYTES : SV_INLINE_BYTES) &&
                      !partner->wire->region->on_gpu && !partner->area.on_gpu;
    size_t count, inline_bytes = 0;
    struct sv_load *loads = sv_letter_loads(letter, &count);
    for (size_t i = 0; i < count; i++) {
        struct sv_load *load = &loads[i];
        if (load->record.route == SV_ROUTE_LENT)
            continue;
        if (may_inline && load->from.bytes > 0) {
            load->record.route = SV_ROUTE_INLINE;
            inline_bytes += sv_round_up(load->from.bytes, 8);
            continue;
        }
        load->record.route = load->target != SV_UNSET ? SV_ROUTE_PLACE : SV_ROUTE_AREA;
        if (!partner->shares_gpu && load->from.bytes > 0 &&
            transfer(track, load, &track->writes[i]) != SV_OK)
            return sv_error_status();
    }
    return (int64_t)inline_bytes;
}

static void write_record(const struct sv_track *track, const struct sv_letter *letter,
                         size_t inline_bytes, uint64_t sent_ns)
{
    const struct sv_timing *timing = &track->timing;
    size_t count, berth_count;
    const struct sv_load *loads = sv_letter_loads(letter, &count);
    const struct sv_berth *berths = sv_letter_berths(letter, &berth_count);
    struct sv_letter_record *record =
        sv_link_record(track->partner->link, SV_RECORD_LETTER,
                       sizeof(*record) + count * sizeof(record->parcels[0]) +
                           berth_count * sizeof(struct sv_target) + inline_bytes);
    if (record == NULL)
        return;
    bool is_answer = track->partner->channel->is_server;
    *record = (struct sv_letter_record){
        .channel = track->partner->id,
        .slot = (uint32_t)track->slot,
        .parcel_count = (uint16_t)count,
        .target_count = (uint16_t)berth_count,
        .stamps_ns = { is_answer ? timing->arrived_ns : timing->called_ns,
                       is_answer ? timing->taken_ns : timing->started_ns, timing->answered_ns },
        .sent_ns = sent_ns,
    };
    struct sv_target *targets = (void *)(record->parcels + count);
    for (size_t i = 0; i < berth_count; i++)
        targets[i] = berths[i].target;
    char *payload = (char *)(targets + berth_count);
    for (size_t i = 0; i < count; i++) {
        record->parcels[i] = loads[i].record;
        if (loads[i].record.route != SV_ROUTE_INLINE)
            continue;
        uint64_t padded = sv_round_up(loads[i].from.bytes, 8);
        memset(payload + padded - 8, 0, 8);
        memcpy(payload, loads[i].from.data, loads[i].from.bytes);
        payload += padded;
    }
}

static void begin_call(struct sv_track *track, const struct sv_letter *letter, uint64_t called_ns,
                       uint64_t started_ns)
{
    size_t count;
    const struct sv_berth *berths = sv_letter_berths(letter, &count);
    for (size_t i = 0; i < count; i++) {
        track->berths[i] = berths[i];
        track->berths[i].span.allocation = borrow(track->partner->channel, &berths[i].span);
    }
    track->berth_count = (uint32_t)count;
    if (track->partner->channel->gpu != NULL)
        track->since_ns = sv_now_ns();
    track->timing = (struct sv_timing){ .call = track->timing.call + 1,
                                        .called_ns = called_ns,
                                        .started_ns = started_ns };
}

static int send_letter(struct sv_track *track, struct sv_order *order, uint64_t reached_ns)
{
    struct sv_partner *partner = track->partner;
    struct sv_channel *channel = partner->channel;
    struct sv_letter *letter = &order->letters[partner - channel->partners];
    track->turn = SV_TURN_THEIRS;
    if (channel->is_server) {
        track->timing.answered_ns = reached_ns;
        sv_timing_finish(track);
    } else {
        begin_call(track, letter, order->captured ? reached_ns : order->called_ns, reached_ns);
    }
    if (partner->ended || !sv_link_up(partner->link))
        return SV_OK;
    int64_t inline_bytes = send_loads(track, letter);
    if (inline_bytes < 0)
        return (int)inline_bytes;
    uint64_t sent_ns = sv_monotonic_ns();
    channel->active_ns = sv_clock_from_monotonic_ns(sent_ns);
    if (!channel->is_server)
        track->timing.sent_ns = sent_ns;
    write_record(track, letter, (size_t)inline_bytes, sent_ns);
    return SV_OK;
}

void sv_order_send(struct sv_channel *channel, struct sv_order *order, uint64_t reached_ns)
{
    for (int i = order->first; i <= order->last && !channel->failed; i++) {
        if (send_letter(&channel->partners[i].tracks[order->slot], order, reached_ns) != SV_OK)
            sv_channel_fail(channel);
        /* This partner should not wait through the copy for the next. */
        sv_links_flush(channel->transport);
    }
    sv_channel_review(channel);
}
