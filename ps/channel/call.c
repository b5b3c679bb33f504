/* sv_channel_call and sv_channel_answer: whose turn it is, and sending now or from a stream. */
#include "ps/channel/internal.h"

/* What a call and an answer do before they take the lock, because it may ask the GPU's driver. */
static int begin(const struct sv_channel *channel, const struct sv_call_args *args, void *stream,
                 struct sv_command_head *head)
{
    head->called_ns = sv_monotonic_ns();
    if ((args->parcel_count > 0 && args->parcels == NULL) ||
        (args->place_count > 0 && args->places == NULL))
        return sv_fail(SV_EINVAL, "an array is NULL, but its count is not 0");
    for (size_t i = 0; i < args->parcel_count; i++) {
        const struct sv_parcel *parcel = &args->parcels[i];
        struct sv_parcel_record record;
        uint64_t bytes;
        if (sv_parcel_read(parcel, &record, &bytes) != SV_OK ||
            (bytes <= channel->out_bytes &&
             sv_channel_check_buffer(channel, parcel->data, bytes) != SV_OK))
            return sv_fail_within("the tensor with key %" PRIu64, parcel->key);
    }
    SV_TRY(sv_places_check(channel, args->places, args->place_count));
    if (channel->gpu == NULL || stream == SV_NO_STREAM)
        return SV_OK;
    return channel->gpu->ops->stream_captures(channel->gpu, stream, &head->captured);
}

static int dispatch(struct sv_channel *channel, struct sv_command *command, void *stream)
{
    size_t count;
    const struct sv_listed_copy *copies = items_of(&command->copies, sizeof(*copies), &count);
    /* On a GPU, only a server's answer to known requests, with nothing to copy, needs no stream. */
    if (channel->gpu != NULL &&
        (stream != SV_NO_STREAM || count > 0 || command->head.deferred || !channel->is_server))
        return sv_stream_post(channel, command, stream);
    for (size_t i = 0; i < count; i++)
        memcpy(copies[i].to, copies[i].from, copies[i].bytes);
    sv_command_send(channel, command, command->head.called_ns);
    sv_command_recycle(channel, command);
    return sv_fail_with(channel->error);
}

/* Back-pressure: the slot's last call must have been answered, and every server must be there. */
static int await_turn(struct sv_channel *channel, struct sv_command_head *head, void *stream)
{
    if (channel->slots[head->slot].state != SV_SLOT_IDLE) {
        SV_TRY(channel->gpu != NULL && stream != SV_NO_STREAM
                   ? sv_stream_wait(channel, head->slot, stream, head->captured)
                   : sv_slot_wait(channel, head->slot, SV_WAIT_DEFAULT));
        head->called_ns = sv_monotonic_ns();
    }
    for (int i = 0; channel->any_ended && i < channel->peer_count; i++) {
        if (channel->peers[i].presence != SV_PRESENCE_HERE) {
            sv_channel_fail(channel, channel->peers[i].why_ended);
            return sv_fail_with(channel->error);
        }
    }
    return SV_OK;
}

int sv_channel_call(struct sv_channel *channel, int slot, const struct sv_parcel *parcels,
                    size_t parcel_count, const struct sv_place *places, size_t place_count,
                    void *stream)
{
    struct sv_call_args args = { parcels, parcel_count, places, place_count };
    struct sv_command_head head = { .slot = slot, .last = channel->peer_count - 1 };
    int status = channel->is_server ? sv_fail(SV_EINVAL, "a server answers, and cannot call")
                                    : begin(channel, &args, stream, &head);
    if (status != SV_OK)
        return sv_channel_describe(channel, slot, status);
    struct sv_command *command;
    status = sv_channel_enter(channel, slot);
    if (status == SV_OK)
        status = sv_command_record(channel, &head, &args, &command);
    if (status != SV_OK)
        return sv_channel_leave(channel, slot, status);

    status = await_turn(channel, &command->head, stream);
    if (status == SV_OK) {
        set_slot_state(channel, slot, SV_SLOT_CALLED);
        channel->slots[slot].may_copy = command->may_copy;
        status = dispatch(channel, command, stream);
    } else {
        sv_command_recycle(channel, command);
    }
    return sv_channel_leave(channel, slot, status);
}

static int answer(struct sv_channel *channel, struct sv_command_head *head,
                  const struct sv_call_args *args, void *stream)
{
    struct sv_slot *slot = &channel->slots[head->slot];
    head->deferred = slot->by_stream;
    for (int i = head->first; i <= head->last; i++)
        if (!channel->peers[i].mailboxes[head->slot].unanswered)
            return sv_fail(SV_EINVAL,
                           "no request of " SV_PEER_FORMAT " awaits an answer: it has been "
                           "answered already, or not been waited for",
                           SV_PEER_ARGS(channel->peers[i].id));
    if (head->captured && !head->deferred)
        return sv_fail(SV_EINVAL, "an answer in a graph must follow sv_channel_wait_stream");
    struct sv_command *command;
    SV_TRY(sv_command_record(channel, head, args, &command));
    for (int i = head->first; i <= head->last; i++)
        channel->peers[i].mailboxes[head->slot].unanswered = false;
    slot->unanswered -= head->last - head->first + 1;
    sv_assert(slot->unanswered >= 0);
    return dispatch(channel, command, stream);
}

int sv_channel_answer(struct sv_channel *channel, int slot, int worker,
                      const struct sv_parcel *parcels, size_t parcel_count, void *stream)
{
    struct sv_call_args args = { .parcels = parcels, .parcel_count = parcel_count };
    struct sv_command_head head = { .slot = slot };
    int status = channel->is_server ? sv_channel_select(channel, worker, &head.first, &head.last)
                                    : sv_fail(SV_EINVAL, "a worker calls, and cannot answer");
    if (status == SV_OK)
        status = begin(channel, &args, stream, &head);
    if (status != SV_OK)
        return sv_channel_describe(channel, slot, status);
    status = sv_channel_enter(channel, slot);
    if (status == SV_OK)
        status = answer(channel, &head, &args, stream);
    return sv_channel_leave(channel, slot, status);
}
