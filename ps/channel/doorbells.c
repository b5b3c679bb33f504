/* The pinned memory through which a channel's engine and its GPU streams signal each other: each
 * slot's doorbells, and its list of the copies that a stream makes after its wait. */
#include "ps/channel/internal.h"

#define SLOT_ALIGN 256

void sv_channel_note_parked(struct sv_channel *channel)
{
    enum sv_parked parked =
        channel->stream_use == SV_STREAMS_WAIT_IN_GRAPH ? SV_PARKED_MAYBE : SV_PARKED_NO;
    for (int i = 0; i < channel->depth && parked != SV_PARKED_YES; i++) {
        struct sv_slot *slot = &channel->slots[i];
        bool wait_came_last =
            channel->is_server ? slot->unanswered > 0 : slot->state == SV_SLOT_IDLE;
        /* A stream is past its wait once it has reached the next command, or the bell opens. */
        slot->parked &=
            slot->pending > 0 || (slot->by_stream && wait_came_last && !is_full(channel, i));
        parked = slot->parked ? SV_PARKED_YES : parked;
    }
    sv_parked_set(channel->runtime, &channel->parked, has_failed(channel) ? SV_PARKED_NO : parked);
}

int sv_channel_doorbells_open(struct sv_channel *channel)
{
    uint64_t peers = (uint64_t)channel->peer_count, depth = (uint64_t)channel->depth;
    uint64_t head_bytes = sv_round_up((1 + peers) * sizeof(union sv_doorbell), SLOT_ALIGN);
    uint64_t list_bytes = sv_round_up(sizeof(struct sv_copy_list) +
                                          peers * SV_MAX_PARCELS * sizeof(struct sv_listed_copy),
                                      SLOT_ALIGN);
    SV_TRY(sv_allocation_new(channel->transport, SV_HEAP_GPU, depth * list_bytes,
                             &channel->gpu_lists));
    SV_TRY(sv_allocation_new(channel->transport, SV_HEAP_SCRATCH,
                             depth * (head_bytes + list_bytes) + sizeof(union sv_doorbell),
                             &channel->pinned));
    char *next = memset(channel->pinned->data, 0, channel->pinned->bytes);
    for (uint64_t i = 0; i < depth; i++, next += head_bytes + list_bytes) {
        struct sv_slot *slot = &channel->slots[i];
        slot->bell = (void *)next;
        slot->peer_bells = slot->bell + 1;
        slot->list = (void *)(next + head_bytes);
        slot->gpu_list = channel->gpu_lists->data + i * list_bytes;
    }
    channel->open_bell = (void *)next;
    sv_doorbell_open(channel->open_bell);
    SV_TRY(sv_region_pin(channel->transport, channel->pinned->region));
    return channel->gpu->ops->stream_open(channel->gpu, &channel->stream);
}

void sv_slot_release_stream(struct sv_channel *channel, int index)
{
    sv_assert(is_full(channel, index) && !has_failed(channel));
    struct sv_slot *slot = &channel->slots[index];
    uint64_t count = 0;
    for (int i = 0; i < channel->peer_count; i++) {
        const struct sv_mailbox *mailbox = &channel->peers[i].mailboxes[index];
        memcpy(slot->list->copies + count, mailbox->copies,
               mailbox->copy_count * sizeof(mailbox->copies[0]));
        count += mailbox->copy_count;
    }
    slot->list->count = count;
    sv_doorbell_open(slot->bell);
    sv_timing_end_wait(channel, index, 0, channel->peer_count - 1, false);
}

void sv_channel_doorbells_fail(struct sv_channel *channel)
{
    for (int i = 0; i < channel->depth; i++) {
        __atomic_store_n(&channel->slots[i].list->count, 0, __ATOMIC_RELAXED);
        sv_doorbell_fail(channel->slots[i].bell);
    }
    sv_channel_note_parked(channel);
}

bool sv_channel_doorbells_quiet(const struct sv_channel *channel)
{
    /* The slot's own bell comes last, because it shows a failure that a cleared ring has caused. */
    bool quiet = true;
    for (int i = 0; i < channel->depth; i++) {
        for (int j = 0; channel->is_server && j < channel->peer_count; j++)
            quiet &= sv_doorbell_quiet(&channel->slots[i].peer_bells[j]);
        quiet &= sv_doorbell_quiet(channel->slots[i].bell);
    }
    return quiet;
}

int sv_channel_copy(struct sv_gpu *gpu, void *stream, const struct sv_listed_copy *copies,
                    size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint64_t bytes = copies[i].bytes;
        struct sv_gpu_copy copy = { copies[i].to, copies[i].from, bytes, 1, bytes, bytes };
        SV_TRY(gpu->ops->copy(gpu, stream, &copy));
    }
    return SV_OK;
}
