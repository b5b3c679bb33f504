/* sv_channel_call and sv_channel_answer: whose turn it is, and sending now or from a stream. */
#include <inttypes.h>
#include <shardvan/task.h>
#include <string.h>

#include "ps/channel/channel.h"

/* Without the lock, since it may ask the GPU's driver. */
static int check_contents(const struct sv_channel *channel, const struct sv_contents *contents)
{
    if ((contents->parcel_count > 0 && contents->parcels == NULL) ||
        (contents->place_count > 0 && contents->places == NULL))
        return sv_fail(SV_EINVAL, "an array is NULL, but its count is not 0");
    for (size_t i = 0; i < contents->parcel_count; i++) {
        const struct sv_parcel *parcel = &contents->parcels[i];
        struct sv_parcel_record record;
        uint64_t bytes;
        if (sv_parcel_read(parcel, &record, &bytes) != SV_OK ||
            (bytes <= channel->out_bytes &&
             sv_channel_check_buffer(channel, parcel->data, bytes) != SV_OK))
            return sv_fail_within("the tensor with key %" PRIu64, parcel->key);
    }
    int status = SV_OK;
    for (size_t i = 0; i < contents->place_count && status == SV_OK; i++)
        status = sv_place_check(channel, &contents->places[i]);
    return status;
}

/* What a call and an answer have in common, before the lock. */
static int begin(const struct sv_channel *channel, const struct sv_contents *contents, void *stream,
                 struct sv_order *head)
{
    head->called_ns = sv_monotonic_ns();
    int status = check_contents(channel, contents);
    if (status == SV_OK && channel->gpu != NULL && stream != SV_NO_STREAM)
        status = channel->gpu->ops->stream_captures(channel->gpu, stream, &head->captured);
    return status;
}

static int write_order(struct sv_channel *channel, const struct sv_order *head,
                       const struct sv_contents *contents, struct sv_order **order_p)
{
    struct sv_order *order;
    int status = sv_order_take(channel, &order);
    if (status != SV_OK)
        return status;
    order->slot = head->slot;
    order->first = head->first;
    order->last = head->last;
    order->captured = head->captured;
    order->blind = head->blind;
    order->called_ns = head->called_ns;
    status = sv_order_write(channel, order, contents);
    if (status == SV_OK)
        *order_p = order;
    else
        sv_order_spare(channel, order);
    return status;
}

static int dispatch(struct sv_channel *channel, struct sv_order *order, void *stream)
{
    size_t count;
    const struct sv_listed_copy *copies = sv_order_copies(order, &count);
    if (channel->gpu != NULL &&
        (stream != SV_NO_STREAM || count > 0 || order->blind || !channel->is_server))
        return sv_stream_post(channel, order, stream);
    for (size_t i = 0; i < count; i++)
        memcpy(copies[i].to, copies[i].from, copies[i].bytes);
    sv_order_send(channel, order, order->called_ns);
    sv_order_spare(channel, order);
    return channel->failed ? sv_fail_with(channel->error) : SV_OK;
}

/* Back-pressure: the slot's last call must have been answered, and every server must be there. */
static int await_turn(struct sv_channel *channel, int slot, void *stream, bool captured)
{
    int status = SV_OK;
    if (channel->slots[slot].called)
        status = channel->gpu != NULL && stream != SV_NO_STREAM
                     ? sv_stream_wait(channel, slot, stream, captured)
                     : sv_slot_wait(channel, slot, SV_WAIT_DEFAULT);
    for (int i = 0; status == SV_OK && channel->any_ended && i < channel->partner_count; i++) {
        if (channel->partners[i].ended) {
            sv_fail_with(channel->partners[i].why_ended);
            status = sv_channel_fail(channel);
        }
    }
    return status;
}

int sv_channel_call(struct sv_channel *channel, int slot, const struct sv_parcel *parcels,
                    size_t parcel_count, const struct sv_place *places, size_t place_count,
                    void *stream)
{
    struct sv_contents contents = { parcels, parcel_count, places, place_count };
    struct sv_order head = { .slot = slot, .last = channel->partner_count - 1 }, *order;
    int status = channel->is_server ? sv_fail(SV_EINVAL, "a server answers, and cannot call")
                                    : begin(channel, &contents, stream, &head);
    if (status != SV_OK)
        return sv_channel_describe(channel, slot, status);
    status = sv_channel_enter(channel, slot);
    if (status == SV_OK)
        status = write_order(channel, &head, &contents, &order);
    if (status != SV_OK)
        return sv_channel_leave(channel, slot, status);

    bool waits = channel->slots[slot].called;
    status = await_turn(channel, slot, stream, head.captured);
    if (status == SV_OK) {
        order->called_ns = waits ? sv_monotonic_ns() : order->called_ns;
        channel->slots[slot].called = true;
        channel->slots[slot].may_copy = order->may_copy;
        status = dispatch(channel, order, stream);
    } else {
        sv_order_spare(channel, order);
    }
    return sv_channel_leave(channel, slot, status);
}

static int check_owed(const struct sv_channel *channel, const struct sv_order *head)
{
    for (int i = head->first; i <= head->last; i++) {
        const struct sv_partner *partner = &channel->partners[i];
        if (!partner->tracks[head->slot].owed)
            return sv_fail(SV_EINVAL,
                           "no request of " SV_PEER_FORMAT " awaits an answer: it has been "
                           "answered already, or not been waited for",
                           SV_PEER_ARGS(partner->peer));
    }
    if (head->captured && !head->blind)
        return sv_fail(SV_EINVAL, "an answer in a graph must follow sv_channel_wait_stream");
    return SV_OK;
}

int sv_channel_answer(struct sv_channel *channel, int slot, int worker,
                      const struct sv_parcel *parcels, size_t parcel_count, void *stream)
{
    struct sv_contents contents = { .parcels = parcels, .parcel_count = parcel_count };
    struct sv_order head = { .slot = slot }, *order;
    int status = channel->is_server ? sv_channel_select(channel, worker, &head.first, &head.last)
                                    : sv_fail(SV_EINVAL, "a worker calls, and cannot answer");
    if (status == SV_OK)
        status = begin(channel, &contents, stream, &head);
    if (status != SV_OK)
        return sv_channel_describe(channel, slot, status);
    status = sv_channel_enter(channel, slot);
    if (status == SV_OK) {
        head.blind = channel->slots[slot].by_stream;
        status = check_owed(channel, &head);
    }
    if (status == SV_OK)
        status = write_order(channel, &head, &contents, &order);
    if (status == SV_OK) {
        for (int i = head.first; i <= head.last; i++)
            channel->partners[i].tracks[slot].owed = false;
        channel->slots[slot].owed -= head.last - head.first + 1;
        status = dispatch(channel, order, stream);
    }
    return sv_channel_leave(channel, slot, status);
}
