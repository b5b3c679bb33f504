/* The engine's side of a channel's streams: sending the commands that they reach, and timing out
 * their waits. */
#include "ps/channel/internal.h"

/* A stream has reached the command, and so has passed any wait before it. Only now is it known
 * whether the program has waited in turn, and whether a deferred answer fits its request. */
static int take_turn(struct sv_channel *channel, struct sv_command *command)
{
    const struct sv_command_head *head = &command->head;
    if (is_full(channel, head->slot) && (head->deferred || !channel->is_server))
        for (int i = 0; i < channel->peer_count; i++)
            sv_mailbox_take(&channel->peers[i].mailboxes[head->slot]);
    for (int i = head->first; i <= head->last; i++) {
        const struct sv_mailbox *mailbox = &channel->peers[i].mailboxes[head->slot];
        if (mailbox->state != SV_MAILBOX_TAKEN)
            return sv_fail(SV_EINVAL, "its stream or graph %s twice, with no wait between",
                           channel->is_server ? "answered" : "called");
        if (head->deferred)
            SV_TRY(sv_message_match(&command->messages[i], mailbox));
    }
    return SV_OK;
}

static bool look_at(struct sv_channel *channel, union sv_doorbell *bell)
{
    uint32_t number = sv_doorbell_rung(bell);
    if (number == 0 || has_failed(channel))
        return false;
    struct sv_command *command = sv_command_find(channel, number);
    uint64_t reached_ns = sv_monotonic_ns();
    if (take_turn(channel, command) != SV_OK) {
        sv_peer_id self = channel->member->self;
        const char *misuse = sv_error_caught()->text;
        sv_channel_fail(channel, sv_error_blaming(self, SV_EMISMATCH,
                                                  "at " SV_PEER_FORMAT ", in slot %d, %s",
                                                  SV_PEER_ARGS(self), command->head.slot, misuse));
    }
    /* Not before that failure, or sv_channel_status could see a quiet channel in between. */
    sv_doorbell_close(bell);
    sv_command_send(channel, command, reached_ns);
    if (!channel->is_server)
        channel->review_at_ns =
            sv_min(channel->review_at_ns, sv_clock_from_monotonic_ns(reached_ns) + SV_NS_PER_MS);
    if (!command->head.captured) {
        sv_assert(channel->slots[command->head.slot].pending > 0 && channel->watched > 0);
        channel->slots[command->head.slot].pending--;
        channel->watched--;
        sv_command_recycle(channel, command);
    }
    return true;
}

/* Whether the node's timeout has passed since then. If not, the next review is no later than it. */
static bool is_overdue(struct sv_channel *channel, uint64_t since_ns, uint64_t now_ns)
{
    uint64_t timeout_ms = channel->member->settings.timeout_ms;
    uint64_t waited_ms = sv_ns_between(since_ns, now_ns) / SV_NS_PER_MS;
    if (waited_ms < timeout_ms)
        channel->review_at_ns =
            sv_min(channel->review_at_ns, sv_deadline_ns(timeout_ms - waited_ms));
    return waited_ms >= timeout_ms;
}

/* A stream has no timeout of its own. */
static void review_deadlines(struct sv_channel *channel, uint64_t now_ns)
{
    uint64_t timeout_ms = channel->member->settings.timeout_ms;
    channel->review_at_ns = SV_NEVER;
    if (channel->draining_since_ns != 0 &&
        is_overdue(channel, sv_max(channel->draining_since_ns, channel->active_ns), now_ns))
        sv_channel_fail(channel,
                        sv_error_new(SV_ETIMEDOUT,
                                     "it is closing, and its streams have not moved for %g s; to "
                                     "drop what they have left, cancel the channel first",
                                     (double)timeout_ms / 1000));
    for (int slot = 0; !channel->is_server && slot < channel->depth; slot++) {
        if (stream_lacks_messages(channel, slot) &&
            is_overdue(channel, channel->peers[0].mailboxes[slot].since_ns, now_ns)) {
            struct sv_error *timeout = sv_channel_timeout(channel, slot, timeout_ms);
            sv_channel_fail(channel, sv_error_append(timeout, " in slot %d", slot));
        }
    }
}

bool sv_channel_watch_streams(struct sv_channel *channel)
{
    if (channel->stream_use == SV_STREAMS_UNUSED || has_failed(channel))
        return false;
    bool worked = false;
    for (int i = 0; i < channel->depth && channel->watched > 0; i++) {
        worked |= look_at(channel, channel->slots[i].bell);
        for (int j = 0; channel->answers_singly && j < channel->peer_count; j++)
            worked |= look_at(channel, &channel->slots[i].peer_bells[j]);
    }
    uint64_t now_ns = sv_now_ns();
    if (now_ns >= channel->review_at_ns)
        review_deadlines(channel, now_ns);
    sv_runtime_wake_at(channel->runtime, channel->review_at_ns);
    if (channel->watched > 0)
        sv_doorbell_expect(channel->runtime, now_ns, channel->active_ns);
    if (channel->parked == SV_PARKED_YES)
        sv_channel_note_parked(channel);
    return worked || has_failed(channel);
}

int sv_channel_status(struct sv_channel *channel)
{
    if (channel->gpu != NULL && sv_channel_doorbells_quiet(channel))
        return SV_OK;
    sv_runtime_lock(channel->runtime);
    sv_channel_watch_streams(channel); /* a command that a stream has reached may fail it */
    return sv_channel_leave(channel, SV_NO_SLOT, sv_fail_with(channel->error));
}
