/* The records of channels. Each begins with the number that the worker gave to its end.
 *
 *     worker                 server
 *     ASK         ------>                once more, without shares_gpu, if it cannot map the offer
 *                 <------    OFFER
 *     OFFER       ------>
 *     MESSAGE      <----->    MESSAGE      in turns, in each slot
 *     END         <----->    END         either begins */
#ifndef SV_PS_CHANNEL_RECORDS_H
#define SV_PS_CHANNEL_RECORDS_H

#include "ps/peer/protocol.h"

struct sv_channel_open_record {
    uint64_t channel;
    uint64_t shares_gpu; /* it would map the server's GPU memory */
    char text[];         /* the name and the definition, each with its NUL */
};

/* A place, as the sender of its tensor sees it. */
struct sv_target {
    uint64_t key, bytes, slot;
    uint64_t offset;
    struct sv_key region; /* unless this is direct, the tensor goes to the area */
};

/* A server's targets follow, and then the keys of the slabs that it lends answers from. */
struct sv_channel_offer_record {
    uint64_t channel;
    uint64_t shares_gpu;
    uint64_t target_count, slab_count;
    uint64_t area_offset; /* where the peer's tensors go that cannot go to a place */
    struct sv_key area;
};

enum sv_parcel_route {
    SV_ROUTE_PLACE,  /* it has been written to its place */
    SV_ROUTE_AREA,   /* or to the receiver's area */
    SV_ROUTE_INLINE, /* it is in the message, padded to 8 */
    SV_ROUTE_SLAB,   /* it is in a slab of the sender's, for the receiver to copy */
};

struct sv_parcel_record {
    uint64_t key;
    uint64_t offset; /* that it has, or would have, in its slot's part of an area */
    uint64_t slab_offset;
    uint32_t slab;
    uint16_t dtype, route;
    struct sv_shape shape;
};

/* A request or an answer. A request's targets follow the parcels, and then the inline tensors. */
struct sv_message_record {
    uint64_t channel;
    uint32_t slot;
    uint16_t parcel_count, target_count;
    uint64_t stamps_ns[3]; /* called and started; or arrived, taken and answered */
    uint64_t sent_ns;
    struct sv_parcel_record parcels[];
};

/* No more messages will come. A fault follows. */
struct sv_channel_end_record {
    uint64_t channel;
    uint64_t released; /* nor will the sender touch the receiver's memory; else another END comes */
};

#endif
