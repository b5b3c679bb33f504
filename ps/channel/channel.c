/* What every operation on a channel begins and ends with, and finding its peers. */
#include "ps/channel/internal.h"

void sv_channel_set_state(struct sv_channel *channel, enum sv_channel_state state)
{
    static const char *const names[] = { "opening", "open", "failed", "closing" };
    sv_assert(state > channel->state && (state >= SV_CHANNEL_FAILED) == (channel->error != NULL));
    channel->state = state;
    sv_channel_debug(channel, "%s", names[state]);
}

int sv_channel_check_slot(const struct sv_channel *channel, int slot)
{
    if (slot < 0 || slot >= channel->depth)
        return sv_fail(SV_EINVAL, "there is no such slot; the depth is %d", channel->depth);
    return SV_OK;
}

int sv_channel_enter(struct sv_channel *channel, int slot)
{
    sv_runtime_lock(channel->runtime);
    sv_assert(channel->state == SV_CHANNEL_OPEN || channel->state == SV_CHANNEL_FAILED);
    return has_failed(channel) ? sv_fail_with(channel->error)
                               : sv_channel_check_slot(channel, slot);
}

int sv_channel_leave(struct sv_channel *channel, int slot, int status)
{
    /* Over mapped memory, what a peer sends arrives whether or not this engine runs. */
    if (status == SV_OK && channel->all_map && !has_busy_streams(channel))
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

struct sv_channel_peer *sv_channel_find_peer(const struct sv_channel *channel, sv_peer_id id)
{
    int low = 0, high = channel->peer_count;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        *(channel->peers[middle].id <= id ? &low : &high) = middle;
    }
    return channel->peers[low].id == id ? &channel->peers[low] : NULL;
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
    size_t count;
    uint64_t **holds = items_of(&channel->holds, sizeof(*holds), &count);
    for (size_t i = 0; i < count; i++)
        if (holds[i] == users)
            return SV_OK;
    SV_TRY(sv_buffer_append(&channel->holds, &users, sizeof(users)));
    ++*users;
    return SV_OK;
}
