/* What every operation on a channel begins and ends with, and finding its peers. */
#include "ps/channel/internal.h"

int sv_channel_check_slot(const struct sv_channel *channel, int slot)
{
    if (slot < 0 || slot >= channel->depth)
        return sv_fail(SV_EINVAL, "there is no such slot; the depth is %d", channel->depth);
    return SV_OK;
}

int sv_channel_enter(struct sv_channel *channel, int slot)
{
    sv_runtime_lock(channel->runtime);
    return channel->failed ? sv_fail_with(channel->error) : sv_channel_check_slot(channel, slot);
}

int sv_channel_leave(struct sv_channel *channel, int slot, int status)
{
    /* Over mapped memory, what a peer sends arrives whether or not this engine runs. */
    if (status == SV_OK && channel->all_map && channel->watched == 0 && !channel->waits_by_stream)
        sv_runtime_unlock_briefly(channel->runtime);
    else
        sv_runtime_unlock(channel->runtime);
    return sv_channel_describe(channel, slot, status);
}

int sv_channel_describe(const struct sv_channel *channel, int slot, int status)
{
    if (status == SV_OK)
        return SV_OK;
    return slot == SV_NO_SLOT ? sv_fail_within("channel \"%s\"", channel->name)
                              : sv_fail_within("channel \"%s\", slot %d", channel->name, slot);
}

struct sv_channel_peer *sv_channel_find_peer(const struct sv_channel *channel, sv_peer_id peer)
{
    int low = 0, high = channel->peer_count;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        *(channel->peers[middle].id <= peer ? &low : &high) = middle;
    }
    return channel->peers[low].id == peer ? &channel->peers[low] : NULL;
}

int sv_channel_select(const struct sv_channel *channel, int rank, int *first_p, int *last_p)
{
    if (rank == SV_EVERY) {
        *first_p = 0;
        *last_p = channel->peer_count - 1;
        return SV_OK;
    }
    enum sv_role role = sv_peer_role(channel->peers[0].id);
    struct sv_channel_peer *peer = rank >= 0 && rank < SV_MAX_RANKS
                                       ? sv_channel_find_peer(channel, sv_peer(role, rank))
                                       : NULL;
    if (peer == NULL)
        return sv_fail(SV_EINVAL, "%s %d is not in the channel, which has %s", sv_role_name(role),
                       rank, channel->definition);
    *first_p = *last_p = (int)(peer - channel->peers);
    return SV_OK;
}

int sv_channel_hold(struct sv_channel *channel, uint64_t *users)
{
    if (users == NULL)
        return SV_OK;
    uint64_t **holds = (void *)sv_buffer_data(&channel->holds);
    for (size_t i = 0; i < sv_buffer_bytes(&channel->holds) / sizeof(users); i++)
        if (holds[i] == users)
            return SV_OK;
    int status = sv_buffer_append(&channel->holds, &users, sizeof(users));
    *users += status == SV_OK;
    return status;
}

void sv_channel_drop_holds(struct sv_channel *channel)
{
    uint64_t **holds = (void *)sv_buffer_data(&channel->holds);
    for (size_t i = 0; i < sv_buffer_bytes(&channel->holds) / sizeof(*holds); i++)
        --*holds[i];
    sv_buffer_free(&channel->holds);
}

bool sv_channel_peer_reaches(const struct sv_channel_peer *peer, const struct sv_span *span)
{
    return span->region != NULL && span->region->on_gpu == peer->wire->region->on_gpu &&
           sv_link_reaches(peer->link, span->region);
}

int sv_channel_status(struct sv_channel *channel)
{
    if (channel->gpu != NULL && sv_streams_quiet(channel))
        return SV_OK;
    sv_runtime_lock(channel->runtime);
    if (channel->has_streamed && !channel->failed)
        sv_streams_poll(channel); /* what the caller's stream has done counts */
    return sv_channel_leave(channel, SV_NO_SLOT,
                            channel->failed ? sv_fail_with(channel->error) : SV_OK);
}
