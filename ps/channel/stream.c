/* Calls, answers and waits on GPU streams: what goes on the stream, and the engine's side of it. */
#include <shardvan/task.h>
#include <string.h>

#include "ps/channel/internal.h"

/* After its spin, the engine looks at the flags this often: the less, the longer it has idled. */
#define MIN_LOOK_NS (50 * SV_NS_PER_US)
#define MAX_LOOK_NS SV_NS_PER_MS
#define IDLE_PER_LOOK 256

#define SIGNAL_ALIGN 256
#define IDLE_SERVER_MS (UINT64_C(1) << 40) /* 35 years */

/* Whether a stream may be held at its gate. */
static bool slot_parks(struct sv_channel *channel, int index)
{
    struct sv_slot *slot = &channel->slots[index];
    bool wait_came_last =
        slot->by_stream && (channel->is_server ? slot->unanswered > 0 : !slot->called);
    slot->parked &= slot->pending > 0 || (wait_came_last && !slot->open);
    return slot->parked;
}

static enum sv_parked parking_state(struct sv_parking *parking)
{
    struct sv_channel *channel = SV_CONTAINER_OF(parking, struct sv_channel, parking);
    if (channel->failed)
        return SV_PARKED_NO;
    for (int slot = 0; slot < channel->depth; slot++)
        if (slot_parks(channel, slot))
            return SV_PARKED_YES;
    return channel->has_graph ? SV_PARKED_MAYBE : SV_PARKED_NO;
}

int sv_streams_open(struct sv_channel *channel)
{
    sv_parking_add(channel->runtime, &channel->parking, parking_state);
    uint64_t peers = (uint64_t)channel->peer_count;
    uint64_t head_bytes =
        sv_round_up(sizeof(union sv_gate) + peers * sizeof(uint32_t), SIGNAL_ALIGN);
    uint64_t list_bytes = sv_round_up(sizeof(struct sv_copy_list) +
                                          peers * SV_MAX_PARCELS * sizeof(struct sv_listed_copy),
                                      SIGNAL_ALIGN);
    struct sv_allocation *block;
    int status = sv_allocation_new(channel->transport, SV_HEAP_GPU,
                                   (uint64_t)channel->depth * list_bytes, &channel->gpu_lists);
    if (status == SV_OK)
        status = sv_allocation_new(
            channel->transport, SV_HEAP_SCRATCH,
            (uint64_t)channel->depth * (head_bytes + list_bytes) + sizeof(*channel->ones), &block);
    if (status != SV_OK)
        return status;
    channel->signals = block;
    memset(block->data, 0, block->bytes);
    for (int i = 0; i < channel->depth; i++) {
        struct sv_slot *slot = &channel->slots[i];
        char *head = block->data + (uint64_t)i * (head_bytes + list_bytes);
        slot->gate = (void *)head;
        slot->flags = (void *)(slot->gate + 1);
        slot->list = (void *)(head + head_bytes);
        slot->gpu_list = channel->gpu_lists->data + (uint64_t)i * list_bytes;
    }
    channel->ones = (void *)(block->data + (uint64_t)channel->depth * (head_bytes + list_bytes));
    *channel->ones = UINT64_MAX;
    status = sv_region_pin(channel->transport, block->region);
    return status == SV_OK ? channel->gpu->ops->stream_open(channel->gpu, &channel->stream)
                           : status;
}

int sv_stream_copy(struct sv_gpu *gpu, void *stream, const struct sv_listed_copy *copies,
                   size_t count)
{
    int status = SV_OK;
    for (size_t i = 0; i < count && status == SV_OK; i++) {
        uint64_t bytes = copies[i].bytes;
        struct sv_gpu_copy copy = { copies[i].to, copies[i].from, bytes, 1, bytes, bytes };
        status = gpu->ops->copy(gpu, stream, &copy);
    }
    return status;
}

int sv_stream_post(struct sv_channel *channel, struct sv_command *command, void *stream)
{
    struct sv_gpu *gpu = channel->gpu;
    struct sv_slot *slot = &channel->slots[command->slot];
    bool single = command->last - command->first + 1 < channel->peer_count;
    stream = stream != SV_NO_STREAM ? stream : channel->stream;
    channel->has_streamed = true;
    channel->answers_singly |= single;
    channel->just_captured = command->captured && !channel->is_server ? slot : NULL;
    channel->active_ns = sv_clock_from_monotonic_ns(command->called_ns);
    channel->watched++;
    slot->pending += !command->captured;
    sv_runtime_unlock(channel->runtime);

    size_t count;
    const struct sv_listed_copy *copies = sv_command_copies(command, &count);
    int status = sv_stream_copy(gpu, stream, copies, count);
    if (status == SV_OK && single && command->deferred)
        status = gpu->ops->stream_set_flag(gpu, stream, &slot->gate->low, 0);
    if (status == SV_OK)
        status = gpu->ops->stream_set_flag(gpu, stream,
                                           single ? &slot->flags[command->first] : &slot->gate->low,
                                           command->number << 1);
    sv_runtime_lock(channel->runtime);
    return status == SV_OK ? SV_OK : sv_channel_fail(channel);
}

static void begin_wait(struct sv_channel *channel, int index)
{
    struct sv_slot *slot = &channel->slots[index];
    slot->called = false;
    slot->by_stream = true;
    channel->has_streamed = channel->waits_by_stream = true;
    channel->review_at_ns = channel->is_server ? SV_NEVER : 0;
    for (int i = 0; channel->is_server && i < channel->peer_count; i++) {
        channel->peers[i].mailboxes[index].unanswered = true;
        slot->unanswered++;
    }
    sv_channel_review(channel);
}

/* Whether an engine of this process may have to make a CUDA call, on which a peer's message could
 * in turn depend. */
static bool must_not_park(const struct sv_channel *channel)
{
    struct sv_hub *table = channel->table;
    return sv_process_serves_on_gpu() || (table->needs_gpu != NULL && table->needs_gpu(table));
}

int sv_stream_wait(struct sv_channel *channel, int index, void *stream, bool captured)
{
    struct sv_gpu *gpu = channel->gpu;
    struct sv_slot *slot = &channel->slots[index];
    /* A server's stream would wait for ever too, so only an interrupt ends its wait. */
    uint64_t timeout_ms = channel->is_server ? IDLE_SERVER_MS : SV_WAIT_DEFAULT;
    bool on_host = !captured && must_not_park(channel);
    if (on_host && sv_slot_await(channel, index, timeout_ms) != SV_OK)
        return SV_ETIMEDOUT;
    slot->parked |= !captured && !on_host;
    channel->has_graph |= captured;
    begin_wait(channel, index);
    if (channel->failed)
        return sv_fail_with(channel->error);
    bool may_copy = slot->may_copy;
    bool pauses = channel->just_captured == slot && channel->all_map;
    sv_runtime_unlock(channel->runtime);

    /* A GPU watches a gate for 2.5 us, and then looks only every 10 us. No answer is that quick, so
     * a graph that waits straight after its call first idles, in a wait that passes. */
    int status = pauses ? gpu->ops->stream_wait_bits(gpu, stream, channel->ones, 1) : SV_OK;
    if (status == SV_OK)
        status = gpu->ops->stream_wait_bits(gpu, stream, &slot->gate->word,
                                            SV_GATE_OPEN | SV_GATE_FAILED);
    if (status == SV_OK && may_copy)
        status = sv_copy_list_gpu(gpu, stream, slot->list, slot->gpu_list,
                                  channel->in_bytes * (uint64_t)channel->peer_count);
    sv_runtime_lock(channel->runtime);
    return status == SV_OK ? SV_OK : sv_channel_fail(channel);
}

int sv_channel_wait_stream(struct sv_channel *channel, int slot, void *stream)
{
    bool captured = false;
    if (channel->gpu != NULL && stream != SV_NO_STREAM &&
        channel->gpu->ops->stream_captures(channel->gpu, stream, &captured) != SV_OK)
        return sv_channel_describe(channel, slot, sv_error_status());
    int status = sv_channel_enter(channel, slot);
    if (status == SV_OK && (channel->gpu == NULL || stream == SV_NO_STREAM))
        status = sv_fail(SV_EINVAL, "sv_channel_wait_stream needs a stream, and a channel whose "
                                    "memory is SV_MEMORY_GPU; use sv_channel_wait");
    if (status == SV_OK)
        status = sv_slot_check_wait(channel, slot);
    if (status == SV_OK)
        status = sv_stream_wait(channel, slot, stream, captured);
    return sv_channel_leave(channel, slot, status);
}

void sv_gate_open(struct sv_channel *channel, int index)
{
    struct sv_slot *slot = &channel->slots[index];
    uint64_t count = 0;
    for (int i = 0; i < channel->peer_count; i++) {
        const struct sv_mailbox *mailbox = &channel->peers[i].mailboxes[index];
        memcpy(slot->list->copies + count, mailbox->copies,
               mailbox->copy_count * sizeof(mailbox->copies[0]));
        count += mailbox->copy_count;
    }
    slot->list->count = count;
    slot->open = true;
    __atomic_store_n(&slot->gate->low, SV_GATE_OPEN, __ATOMIC_RELEASE);
    for (int i = 0; i < channel->peer_count; i++) {
        struct sv_mailbox *mailbox = &channel->peers[i].mailboxes[index];
        if (channel->is_server)
            mailbox->timing.taken_ns = sv_monotonic_ns();
        else
            sv_timing_finish(mailbox);
    }
}

void sv_gate_close(struct sv_channel *channel, int index)
{
    if (channel->slots[index].open)
        __atomic_store_n(&channel->slots[index].gate->low, 0, __ATOMIC_RELAXED);
    channel->slots[index].open = false;
}

void sv_gates_fail(struct sv_channel *channel)
{
    for (int i = 0; i < channel->depth; i++) {
        __atomic_store_n(&channel->slots[i].list->count, 0, __ATOMIC_RELAXED);
        __atomic_store_n(&channel->slots[i].gate->failed, 1, __ATOMIC_RELEASE);
    }
}

/* The stream has passed the gate, if the command follows a wait there. Only now is it known whether
 * the program has kept its turn, and whether an answer fits. */
static int take_turn(struct sv_channel *channel, struct sv_command *command)
{
    struct sv_slot *slot = &channel->slots[command->slot];
    if (slot->open && (command->deferred || !channel->is_server)) {
        slot->open = false;
        for (int i = 0; i < channel->peer_count; i++)
            sv_mailbox_take(&channel->peers[i].mailboxes[command->slot]);
    }
    int status = SV_OK;
    for (int i = command->first; i <= command->last && status == SV_OK; i++) {
        const struct sv_mailbox *mailbox = &channel->peers[i].mailboxes[command->slot];
        if (mailbox->turn != SV_TURN_OURS)
            status = sv_fail(SV_EINVAL, "its stream or graph %s twice, with no wait between",
                             channel->is_server ? "answered" : "called");
        else if (command->deferred)
            status = sv_message_aim(&command->messages[i], mailbox);
    }
    if (status == SV_OK)
        return SV_OK;
    sv_peer_id self = sv_member_self(channel->table->member);
    sv_error_init(sv_error_last(), SV_EMISMATCH, "at " SV_PEER_FORMAT ", in slot %d, %s",
                  SV_PEER_ARGS(self), command->slot, sv_last_error());
    sv_error_blame(sv_error_last(), self);
    return sv_channel_fail(channel);
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the atomic store writes to it */
static bool look_at(struct sv_channel *channel, uint32_t *flag)
{
    uint32_t number = __atomic_load_n(flag, __ATOMIC_ACQUIRE) >> 1;
    if (number == 0 || channel->failed)
        return false;
    struct sv_command *command = sv_command_find(channel, number);
    uint64_t reached_ns = sv_monotonic_ns();
    int status = take_turn(channel, command);
    __atomic_store_n(flag, 0, __ATOMIC_RELEASE); /* after the verdict, for sv_streams_quiet */
    if (status == SV_OK)
        sv_command_send(channel, command, reached_ns);
    if (!channel->is_server)
        channel->review_at_ns =
            sv_min(channel->review_at_ns, sv_clock_from_monotonic_ns(reached_ns) + SV_NS_PER_MS);
    if (!command->captured) {
        channel->slots[command->slot].pending--;
        channel->watched--;
        sv_command_spare(channel, command);
    }
    return true;
}

bool sv_streams_quiet(const struct sv_channel *channel)
{
    uint32_t raised = 0;
    for (int i = 0; i < channel->depth; i++) {
        const struct sv_slot *slot = &channel->slots[i];
        for (int j = 0; channel->is_server && j < channel->peer_count; j++)
            raised |= __atomic_load_n(&slot->flags[j], __ATOMIC_ACQUIRE);
        raised |= __atomic_load_n(&slot->gate->low, __ATOMIC_ACQUIRE) >> 1;
        raised |= __atomic_load_n(&slot->gate->failed, __ATOMIC_ACQUIRE);
    }
    return raised == 0;
}

static void review_draining(struct sv_channel *channel, uint64_t now_ns, uint64_t timeout_ms)
{
    uint64_t since_ns = sv_max(channel->draining_since_ns, channel->active_ns);
    uint64_t waited_ms = sv_ns_between(since_ns, now_ns) / SV_NS_PER_MS;
    if (waited_ms < timeout_ms) {
        channel->review_at_ns = sv_deadline_ns(timeout_ms - waited_ms);
        return;
    }
    sv_error_init(sv_error_last(), SV_ETIMEDOUT,
                  "it is closing, and its streams have not moved for %g s; to drop what they have "
                  "left, cancel the channel first",
                  (double)timeout_ms / 1000);
    sv_channel_fail(channel);
}

/* A stream has no timeout of its own. */
static void review_deadlines(struct sv_channel *channel, uint64_t now_ns)
{
    uint64_t timeout_ms = channel->table->member->settings.timeout_ms;
    channel->review_at_ns = SV_NEVER;
    if (channel->draining_since_ns != 0)
        review_draining(channel, now_ns, timeout_ms);
    for (int slot = 0; !channel->is_server && slot < channel->depth && !channel->failed; slot++) {
        const struct sv_mailbox *mailbox = &channel->peers[0].mailboxes[slot];
        if (!channel->slots[slot].by_stream || channel->slots[slot].open ||
            mailbox->turn == SV_TURN_OURS)
            continue;
        uint64_t waited_ms = (now_ns - mailbox->since_ns) / SV_NS_PER_MS;
        if (waited_ms >= timeout_ms) {
            sv_slot_explain(channel, slot, timeout_ms);
            sv_error_append(sv_error_last(), " in slot %d", slot);
            sv_channel_fail(channel);
        } else {
            channel->review_at_ns =
                sv_min(channel->review_at_ns, sv_deadline_ns(timeout_ms - waited_ms));
        }
    }
}

bool sv_streams_poll(struct sv_channel *channel)
{
    bool worked = false;
    for (int i = 0; i < channel->depth && channel->watched > 0; i++) {
        worked |= look_at(channel, &channel->slots[i].gate->low);
        for (int j = 0; channel->answers_singly && j < channel->peer_count; j++)
            worked |= look_at(channel, &channel->slots[i].flags[j]);
    }
    uint64_t now_ns = sv_now_ns();
    if (now_ns >= channel->review_at_ns)
        review_deadlines(channel, now_ns);
    sv_runtime_wake_at(channel->runtime, channel->review_at_ns);
    if (channel->watched > 0) {
        uint64_t look_ns = (now_ns - channel->active_ns) / IDLE_PER_LOOK;
        sv_runtime_wake_at(channel->runtime,
                           now_ns + sv_min(sv_max(look_ns, MIN_LOOK_NS), MAX_LOOK_NS));
    }
    return worked || channel->failed;
}
