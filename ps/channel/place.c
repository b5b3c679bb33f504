/* Checking the places that tensors land in, and cutting them into receive buffers. */
#include "ps/channel/internal.h"

int sv_channel_check_buffer(const struct sv_channel *channel, const void *data, uint64_t bytes)
{
    if (bytes == 0)
        return SV_OK;
    if (data == NULL)
        return sv_fail(SV_EINVAL, "its data is NULL");
    return sv_memory_check(channel->member->gpu, "channel", "its data", data, bytes,
                           channel->gpu != NULL);
}

int sv_places_check(const struct sv_channel *channel, const struct sv_place *places, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const struct sv_place *place = &places[i];
        int first, last;
        int status = sv_channel_select(channel, place->peer, &first, &last);
        if (status == SV_OK && place->bytes > SV_MAX_CAPACITY_BYTES)
            status = sv_fail(SV_EINVAL, "it has %" PRIu64 " bytes, and the limit is %" PRIu64,
                             place->bytes, SV_MAX_CAPACITY_BYTES);
        if (status == SV_OK)
            status = sv_channel_check_buffer(channel, place->data, place_bytes(channel, place));
        if (status != SV_OK)
            return sv_fail_within("the place for key %" PRIu64, place->key);
    }
    return SV_OK;
}

struct sv_recv_buffer sv_place_slice(const struct sv_place *place, struct sv_span whole, int slot,
                                     int index)
{
    uint64_t skipped = (uint64_t)index * place->bytes;
    struct sv_recv_buffer recv = { .span = whole };
    if (skipped > 0) /* an empty place may be NULL */
        recv.span.data += skipped;
    recv.target = (struct sv_target){ .key = place->key,
                                      .bytes = place->bytes,
                                      .slot = (uint64_t)slot,
                                      .offset = whole.offset + skipped };
    return recv;
}

int sv_recv_admit(const struct sv_channel_peer *peer, const struct sv_recv_buffer *recvs,
                  size_t count, uint64_t key)
{
    if (count == SV_MAX_PARCELS)
        return sv_fail(SV_EINVAL, "there are more than %d places for " SV_PEER_FORMAT,
                       SV_MAX_PARCELS, SV_PEER_ARGS(peer->id));
    for (size_t i = 0; i < count; i++)
        if (recvs[i].target.key == key)
            return sv_fail(SV_EINVAL, "key %" PRIu64 " from " SV_PEER_FORMAT " has two places", key,
                           SV_PEER_ARGS(peer->id));
    return SV_OK;
}

bool sv_recv_offer(const struct sv_channel_peer *peer, struct sv_recv_buffer *recv)
{
    /* A worker that shares the server's GPU memory fetches its answers itself. */
    bool fetches = peer->shares_gpu && !peer->channel->is_server;
    struct sv_region *region = recv->span.region;
    recv->target.region = (struct sv_key){ 0 };
    if (!fetches && region != NULL && region->on_gpu == peer->wire->region->on_gpu)
        sv_link_offer(peer->link, region, &recv->target.region);
    return recv->target.region.direct;
}
