/* Writing a call or an answer down: each tensor's way to each partner, and the copies it needs. */
#include <inttypes.h>

#include "ps/channel/channel.h"

/* A stream or a graph may reach an order at any later time, when its region must still be there. */
static int find_span(struct sv_channel *channel, struct sv_span *span)
{
    int status = sv_span_find(channel->hub->member, span);
    if (status != SV_OK || channel->gpu == NULL || span->allocation == NULL)
        return status;
    return sv_channel_hold(channel, span->allocation->registered ? &span->allocation->users
                                                                 : &span->region->holds);
}

static int add_copy(struct sv_order *order, char *to, const struct sv_span *from)
{
    struct sv_listed_copy *copy = sv_buffer_grow(&order->copies, sizeof(*copy));
    if (copy == NULL)
        return sv_error_status();
    copy->to = to;
    copy->from = from->data;
    copy->bytes = from->bytes;
    return SV_OK;
}

static int stage(struct sv_order *order, const struct sv_partner *partner, struct sv_load *load)
{
    const struct sv_channel *channel = partner->channel;
    struct sv_span staged = sv_allocation_span(
        partner->wire, (uint64_t)channel->depth * channel->in_stride +
                           (uint64_t)order->slot * channel->out_stride + load->record.offset);
    staged.bytes = load->from.bytes;
    int status = add_copy(order, staged.data, &load->from);
    load->from = staged;
    return status;
}

static bool lend(const struct sv_partner *partner, struct sv_load *load)
{
    for (size_t i = 0; load->from.region != NULL && i < partner->slab_count; i++) {
        if (partner->slabs[i].data == load->from.region->base) {
            load->record.route = SV_ROUTE_LENT;
            load->record.slab = (uint32_t)i;
            load->record.slab_offset = load->from.offset;
            return true;
        }
    }
    return false;
}

/* Bring the load to where the van, or the partner, can take it from. *staged is a copy of the same
 * tensor that was made for another partner, if any. */
static int route(struct sv_order *order, const struct sv_partner *partner, struct sv_load *load,
                 struct sv_span *staged)
{
    const struct sv_channel *channel = partner->channel;
    if (load->from.bytes == 0 || (partner->maps && channel->gpu == NULL))
        return SV_OK;
    if (partner->shares_gpu) {
        if (!channel->is_server || lend(partner, load))
            return SV_OK;
        int status = stage(order, partner, load);
        lend(partner, load);
        return status;
    }
    if (sv_partner_reaches(partner, &load->from))
        return SV_OK;
    /* A worker's tracks are used again together, and a server's each in its own time. */
    if (!channel->is_server && sv_partner_reaches(partner, staged)) {
        load->from = *staged;
        return SV_OK;
    }
    int status = stage(order, partner, load);
    *staged = load->from;
    return status;
}

static int admit(const struct sv_partner *partner, const struct sv_letter *letter,
                 const struct sv_load *load)
{
    const struct sv_channel *channel = partner->channel;
    size_t count;
    const struct sv_load *loads = sv_letter_loads(letter, &count);
    if (count == SV_MAX_PARCELS)
        return sv_fail(SV_EINVAL, "more than %d tensors go to " SV_PEER_FORMAT, SV_MAX_PARCELS,
                       SV_PEER_ARGS(partner->peer));
    for (size_t i = 0; i < count; i++)
        if (loads[i].record.key == load->record.key)
            return sv_fail(SV_EINVAL, "key %" PRIu64 " goes to " SV_PEER_FORMAT " twice",
                           load->record.key, SV_PEER_ARGS(partner->peer));
    if (letter->bytes + load->from.bytes > channel->out_bytes)
        return sv_fail(SV_EINVAL,
                       "with key %" PRIu64 ", the tensors for " SV_PEER_FORMAT " take %" PRIu64
                       " bytes, above the channel's capacity of %" PRIu64 "; raise %s",
                       load->record.key, SV_PEER_ARGS(partner->peer),
                       letter->bytes + load->from.bytes, channel->out_bytes,
                       channel->is_server ? "answer_bytes" : "request_bytes");
    return SV_OK;
}

static int add_parcel(struct sv_channel *channel, struct sv_order *order,
                      const struct sv_parcel *parcel)
{
    struct sv_load model = { .from.data = parcel->data, .target = SV_UNSET };
    struct sv_span staged = { 0 };
    int first = order->first, last = order->last;
    int status = sv_parcel_read(parcel, &model.record, &model.from.bytes);
    if (status == SV_OK && parcel->peer != SV_EVERY)
        status = sv_channel_select(channel, parcel->peer, &first, &last);
    if (status == SV_OK && (first < order->first || last > order->last))
        status = sv_fail(SV_EINVAL, "it is for worker %d, but the answer is for " SV_PEER_FORMAT,
                         parcel->peer, SV_PEER_ARGS(channel->partners[order->first].peer));
    if (status == SV_OK)
        status = find_span(channel, &model.from);
    if (status != SV_OK)
        return sv_fail_within("the tensor with key %" PRIu64, parcel->key);

    for (int i = first; i <= last && status == SV_OK; i++) {
        const struct sv_partner *partner = &channel->partners[i];
        struct sv_letter *letter = &order->letters[i];
        status = admit(partner, letter, &model);
        if (status != SV_OK)
            return status;
        struct sv_load *load = sv_buffer_grow(&letter->loads, sizeof(*load));
        if (load == NULL)
            return sv_error_status();
        *load = model;
        load->record.offset = letter->padded_bytes;
        letter->bytes += model.from.bytes;
        letter->padded_bytes += sv_round_up(model.from.bytes, SV_PARCEL_ALIGN);
        status = partner->ended ? SV_OK : route(order, partner, load, &staged);
    }
    return status;
}

bool sv_berth_offer(const struct sv_partner *partner, struct sv_berth *berth)
{
    bool borrows = partner->shares_gpu && !partner->channel->is_server;
    berth->target.region = (struct sv_key){ 0 };
    if (!borrows && berth->span.region != NULL &&
        berth->span.region->on_gpu == partner->wire->region->on_gpu)
        sv_link_offer(partner->link, berth->span.region, &berth->target.region);
    return berth->target.region.direct;
}

static int add_place(struct sv_channel *channel, struct sv_order *order,
                     const struct sv_place *place)
{
    struct sv_span whole = { .data = place->data, .bytes = sv_place_bytes(channel, place) };
    int first, last;
    int status = sv_channel_select(channel, place->peer, &first, &last);
    if (status == SV_OK)
        status = find_span(channel, &whole);
    if (status != SV_OK)
        return sv_fail_within("the place for key %" PRIu64, place->key);
    for (int i = first; i <= last; i++) {
        size_t count;
        const struct sv_berth *berths = sv_letter_berths(&order->letters[i], &count);
        status = sv_berth_admit(&channel->partners[i], berths, count, place->key);
        if (status != SV_OK)
            return status;
        struct sv_berth *berth = sv_buffer_grow(&order->letters[i].berths, sizeof(*berth));
        if (berth == NULL)
            return sv_error_status();
        *berth = sv_berth_make(order->slot, place, whole, i - first);
        order->may_copy |= !sv_berth_offer(&channel->partners[i], berth);
    }
    return SV_OK;
}

int sv_letter_aim(struct sv_letter *letter, const struct sv_track *track)
{
    const struct sv_partner *partner = track->partner;
    size_t count;
    struct sv_load *loads = sv_letter_loads(letter, &count);
    for (size_t i = 0; i < count; i++)
        loads[i].target = SV_UNSET;
    for (uint32_t index = 0; index < track->target_count; index++) {
        const struct sv_target *target = &track->targets[index];
        size_t i = 0;
        while (i < count && loads[i].record.key != target->key)
            i++;
        if (i == count && partner->channel->is_server)
            return sv_fail(SV_EINVAL,
                           "the answer lacks key %" PRIu64 ", for which " SV_PEER_FORMAT
                           " has given a place",
                           target->key, SV_PEER_ARGS(partner->peer));
        if (i < count && loads[i].from.bytes > target->bytes)
            return sv_fail(SV_EINVAL,
                           "the tensor with key %" PRIu64 " has %" PRIu64
                           " bytes, too large for its place of %" PRIu64 " at " SV_PEER_FORMAT,
                           target->key, loads[i].from.bytes, target->bytes,
                           SV_PEER_ARGS(partner->peer));
        if (i < count && target->region.direct)
            loads[i].target = (int)index;
    }
    return SV_OK;
}

/* On a shared GPU, the worker's stream writes the request into the server's memory itself. */
static int deliver_by_stream(struct sv_order *order, const struct sv_track *track,
                             const struct sv_letter *letter)
{
    const struct sv_partner *partner = track->partner;
    char *area = partner->area_data + (uint64_t)order->slot * partner->channel->out_stride;
    size_t count;
    const struct sv_load *loads = sv_letter_loads(letter, &count);
    int status = SV_OK;
    for (size_t i = 0; i < count && status == SV_OK; i++) {
        const struct sv_load *load = &loads[i];
        char *to = load->target != SV_UNSET ? track->target_data[load->target]
                                            : area + load->record.offset;
        status = load->from.bytes > 0 ? add_copy(order, to, &load->from) : SV_OK;
    }
    return status;
}

/* Whether the partner's next letter may land on these bytes. */
static bool lands_on(const struct sv_order *order, const struct sv_partner *partner,
                     const void *data, uint64_t bytes)
{
    const struct sv_channel *channel = partner->channel;
    const struct sv_track *track = &partner->tracks[order->slot];
    size_t count = track->berth_count;
    const struct sv_berth *berths =
        channel->is_server ? track->berths
                           : sv_letter_berths(&order->letters[partner - channel->partners], &count);
    for (size_t i = 0; i < count; i++)
        if (sv_ranges_overlap(data, bytes, berths[i].span.data, berths[i].target.bytes))
            return true;
    return sv_ranges_overlap(data, bytes,
                             partner->own->data + (uint64_t)order->slot * channel->in_stride,
                             channel->in_stride);
}

/* One partner could write over a tensor while it is on its way to another. */
static int check_source(const struct sv_channel *channel, const struct sv_order *order,
                        const struct sv_parcel *parcel)
{
    struct sv_parcel_record record;
    uint64_t bytes;
    int status = sv_parcel_read(parcel, &record, &bytes);
    int first = order->first, last = order->last;
    if (status == SV_OK && parcel->peer != SV_EVERY)
        status = sv_channel_select(channel, parcel->peer, &first, &last);
    for (int i = 0; i < channel->partner_count && status == SV_OK; i++)
        if ((i != first || i != last) &&
            lands_on(order, &channel->partners[i], parcel->data, bytes))
            status =
                sv_fail(SV_EINVAL,
                        "the tensor with key %" PRIu64 " goes to %s, but lies where " SV_PEER_FORMAT
                        " writes in this slot; send it from another buffer",
                        parcel->key, first < last ? "all" : "another peer",
                        SV_PEER_ARGS(channel->partners[i].peer));
    return status;
}

int sv_order_write(struct sv_channel *channel, struct sv_order *order,
                   const struct sv_contents *contents)
{
    int status = SV_OK;
    order->may_copy = false;
    for (size_t i = 0; i < contents->parcel_count && status == SV_OK; i++)
        status = add_parcel(channel, order, &contents->parcels[i]);
    for (size_t i = 0; i < contents->place_count && status == SV_OK; i++)
        status = add_place(channel, order, &contents->places[i]);
    for (size_t i = 0; i < contents->parcel_count && status == SV_OK; i++)
        if (channel->partner_count > 1)
            status = check_source(channel, order, &contents->parcels[i]);
    for (int i = order->first; i <= order->last && status == SV_OK && !order->blind; i++) {
        const struct sv_partner *partner = &channel->partners[i];
        const struct sv_track *track = &partner->tracks[order->slot];
        order->may_copy |= partner->shares_gpu || partner->wire != partner->own;
        status = sv_letter_aim(&order->letters[i], track);
        if (status == SV_OK && partner->shares_gpu && !channel->is_server)
            status = deliver_by_stream(order, track, &order->letters[i]);
    }
    return status;
}
