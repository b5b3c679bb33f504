/* Putting calls, answers and waits on the caller's GPU stream. watch.c has the engine's side. */
#include "ps/channel/internal.h"

#define IDLE_SERVER_MS (UINT64_C(1) << 40) /* 35 years */

int sv_stream_post(struct sv_channel *channel, struct sv_command *command, void *stream)
{
    const struct sv_command_head *head = &command->head;
    struct sv_slot *slot = &channel->slots[head->slot];
    bool single = head->last - head->first + 1 < channel->peer_count;
    stream = stream != SV_NO_STREAM ? stream : channel->stream;
    channel->stream_use = sv_max(channel->stream_use, SV_STREAMS_SEND);
    channel->answers_singly |= single;
    channel->just_captured = head->captured && !channel->is_server ? slot : NULL;
    channel->active_ns = sv_clock_from_monotonic_ns(head->called_ns);
    channel->watched++;
    slot->pending += !head->captured;
    sv_runtime_unlock(channel->runtime);

    size_t count;
    const struct sv_listed_copy *copies = items_of(&command->copies, sizeof(*copies), &count);
    int status = sv_channel_copy(channel->gpu, stream, copies, count);
    /* An answer to one worker has a doorbell of its own, so it must close the slot's as well. */
    if (status == SV_OK && single && head->deferred)
        status = sv_doorbell_ring(channel->runtime, slot->bell, stream, 0);
    if (status == SV_OK)
        status =
            sv_doorbell_ring(channel->runtime, single ? &slot->peer_bells[head->first] : slot->bell,
                             stream, command->number);
    return sv_channel_relock(channel, sv_error_of(status));
}

/* For the program, a wait is over as soon as its stream has been given it. */
static void note_wait(struct sv_channel *channel, int index, bool captured)
{
    struct sv_slot *slot = &channel->slots[index];
    set_slot_state(channel, index, SV_SLOT_IDLE);
    slot->by_stream = true;
    channel->stream_use =
        sv_max(channel->stream_use, captured ? SV_STREAMS_WAIT_IN_GRAPH : SV_STREAMS_WAIT);
    channel->review_at_ns = channel->is_server ? SV_NEVER : 0;
    for (int i = 0; channel->is_server && i < channel->peer_count; i++) {
        channel->peers[i].mailboxes[index].unanswered = true;
        slot->unanswered++;
    }
    sv_channel_review(channel);
    sv_channel_note_parked(channel);
}

int sv_stream_wait(struct sv_channel *channel, int index, void *stream, bool captured)
{
    struct sv_slot *slot = &channel->slots[index];
    /* A server's stream would wait for ever too, so only an interrupt ends its wait on the host. */
    uint64_t timeout_ms = channel->is_server ? IDLE_SERVER_MS : SV_WAIT_DEFAULT;
    /* A parked stream could hold up a CUDA call of this process's, on which a peer's message could
     * in turn depend. If there may be such a call, the host waits first. */
    bool on_host =
        !captured && (sv_process_serves_on_gpu() || sv_member_needs_gpu(channel->member));
    if (on_host)
        SV_TRY(sv_slot_await(channel, index, timeout_ms));
    slot->parked |= !captured && !on_host;
    note_wait(channel, index, captured);
    if (has_failed(channel))
        return sv_fail_with(channel->error);
    bool may_copy = slot->may_copy;
    bool pauses = channel->just_captured == slot && channel->all_map;
    sv_runtime_unlock(channel->runtime);

    /* A GPU watches a doorbell for 2.5 us, and then looks only every 10 us. No answer is that
     * quick, so a graph that waits straight after its call first idles, in a wait that passes. */
    int status = pauses ? sv_doorbell_await(channel->runtime, channel->open_bell, stream) : SV_OK;
    if (status == SV_OK)
        status = sv_doorbell_await(channel->runtime, slot->bell, stream);
    if (status == SV_OK && may_copy)
        status = channel->gpu->ops->copy_list(channel->gpu, stream, slot->list, slot->gpu_list,
                                              channel->in_bytes * (uint64_t)channel->peer_count);
    return sv_channel_relock(channel, sv_error_of(status));
}

int sv_channel_wait_stream(struct sv_channel *channel, int slot, void *stream)
{
    bool captured = false, has_stream = channel->gpu != NULL && stream != SV_NO_STREAM;
    if (has_stream && channel->gpu->ops->stream_captures(channel->gpu, stream, &captured) != SV_OK)
        return sv_channel_describe(channel, slot, sv_error_status());
    int status = sv_channel_enter(channel, slot);
    if (status == SV_OK && !has_stream)
        status = sv_fail(SV_EINVAL, "sv_channel_wait_stream needs a stream, and a channel whose "
                                    "memory is SV_MEMORY_GPU; use sv_channel_wait");
    if (status == SV_OK)
        status = sv_slot_check_wait(channel, slot);
    if (status == SV_OK)
        status = sv_stream_wait(channel, slot, stream, captured);
    return sv_channel_leave(channel, slot, status);
}
