/* sv_channel_call and sv_channel_answer: whose turn it is, and sending now or from a stream. */
#include <inttypes.h>
#include <shardvan/task.h>
#include <string.h>

#include "ps/channel/internal.h"

/* Without the lock, since it may ask the GPU's driver. */
static int check_args(const struct sv_channel *channel, const struct sv_call_args *args)
{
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
    int status = SV_OK;
    for (size_t i = 0; i < args->place_count && status == SV_OK; i++)
        status = sv_place_check(channel, &args->places[i]);
    return status;
}

/* What a call and an answer have in common, before the lock. */
static int begin(const struct sv_channel *channel, const struct sv_call_args *args, void *stream,
                 struct sv_command *head)
{
    head->called_ns = sv_monotonic_ns();
    int status = check_args(channel, args);
    if (status == SV_OK && channel->gpu != NULL && stream != SV_NO_STREAM)
        status = channel->gpu->ops->stream_captures(channel->gpu, stream, &head->captured);
    return status;
}

static int write_command(struct sv_channel *channel, const struct sv_command *head,
                         const struct sv_call_args *args, struct sv_command **command_p)
{
    struct sv_command *command;
    int status = sv_command_take(channel, &command);
    if (status != SV_OK)
        return status;
    command->slot = head->slot;
    command->first = head->first;
    command->last = head->last;
    command->captured = head->captured;
    command->deferred = head->deferred;
    command->called_ns = head->called_ns;
    status = sv_command_write(channel, command, args);
    if (status == SV_OK)
        *command_p = command;
    else
        sv_command_spare(channel, command);
    return status;
}

static int dispatch(struct sv_channel *channel, struct sv_command *command, void *stream)
{
    size_t count;
    const struct sv_listed_copy *copies = sv_command_copies(command, &count);
    if (channel->gpu != NULL &&
        (stream != SV_NO_STREAM || count > 0 || command->deferred || !channel->is_server))
        return sv_stream_post(channel, command, stream);
    for (size_t i = 0; i < count; i++)
        memcpy(copies[i].to, copies[i].from, copies[i].bytes);
    sv_command_send(channel, command, command->called_ns);
    sv_command_spare(channel, command);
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
    for (int i = 0; status == SV_OK && channel->any_ended && i < channel->peer_count; i++) {
        if (channel->peers[i].ended) {
            sv_fail_with(channel->peers[i].why_ended);
            status = sv_channel_fail(channel);
        }
    }
    return status;
}

int sv_channel_call(struct sv_channel *channel, int slot, const struct sv_parcel *parcels,
                    size_t parcel_count, const struct sv_place *places, size_t place_count,
                    void *stream)
{
    struct sv_call_args args = { parcels, parcel_count, places, place_count };
    struct sv_command head = { .slot = slot, .last = channel->peer_count - 1 }, *command;
    int status = channel->is_server ? sv_fail(SV_EINVAL, "a server answers, and cannot call")
                                    : begin(channel, &args, stream, &head);
    if (status != SV_OK)
        return sv_channel_describe(channel, slot, status);
    status = sv_channel_enter(channel, slot);
    if (status == SV_OK)
        status = write_command(channel, &head, &args, &command);
    if (status != SV_OK)
        return sv_channel_leave(channel, slot, status);

    bool waits = channel->slots[slot].called;
    status = await_turn(channel, slot, stream, head.captured);
    if (status == SV_OK) {
        command->called_ns = waits ? sv_monotonic_ns() : command->called_ns;
        channel->slots[slot].called = true;
        channel->slots[slot].may_copy = command->may_copy;
        status = dispatch(channel, command, stream);
    } else {
        sv_command_spare(channel, command);
    }
    return sv_channel_leave(channel, slot, status);
}

static int check_unanswered(const struct sv_channel *channel, const struct sv_command *head)
{
    for (int i = head->first; i <= head->last; i++) {
        const struct sv_channel_peer *peer = &channel->peers[i];
        if (!peer->mailboxes[head->slot].unanswered)
            return sv_fail(SV_EINVAL,
                           "no request of " SV_PEER_FORMAT " awaits an answer: it has been "
                           "answered already, or not been waited for",
                           SV_PEER_ARGS(peer->id));
    }
    if (head->captured && !head->deferred)
        return sv_fail(SV_EINVAL, "an answer in a graph must follow sv_channel_wait_stream");
    return SV_OK;
}

int sv_channel_answer(struct sv_channel *channel, int slot, int worker,
                      const struct sv_parcel *parcels, size_t parcel_count, void *stream)
{
    struct sv_call_args args = { .parcels = parcels, .parcel_count = parcel_count };
    struct sv_command head = { .slot = slot }, *command;
    int status = channel->is_server ? sv_channel_select(channel, worker, &head.first, &head.last)
                                    : sv_fail(SV_EINVAL, "a worker calls, and cannot answer");
    if (status == SV_OK)
        status = begin(channel, &args, stream, &head);
    if (status != SV_OK)
        return sv_channel_describe(channel, slot, status);
    status = sv_channel_enter(channel, slot);
    if (status == SV_OK) {
        head.deferred = channel->slots[slot].by_stream;
        status = check_unanswered(channel, &head);
    }
    if (status == SV_OK)
        status = write_command(channel, &head, &args, &command);
    if (status == SV_OK) {
        for (int i = head.first; i <= head.last; i++)
            channel->peers[i].mailboxes[slot].unanswered = false;
        channel->slots[slot].unanswered -= head.last - head.first + 1;
        status = dispatch(channel, command, stream);
    }
    return sv_channel_leave(channel, slot, status);
}
