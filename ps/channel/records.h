/* The records of channels. Each begins with the id that the worker gave to its end.
 *
 *     worker                 server
 *     OPEN        ------>                sent again, without shares_gpu, if it cannot map the offer
 *                 <------    OFFER
 *     OFFER       ------>
 *     MESSAGE     <----->    MESSAGE     a request, then its answer, and so on in each slot
 *     END         <----->    END         either end sends it first */
#ifndef SV_PS_CHANNEL_RECORDS_H
#define SV_PS_CHANNEL_RECORDS_H

#include "src/layout/layout.h"
#include "transport/transport.h"

/* Over a network, the tensors of a message up to this size ride in its record. */
#define SV_MESSAGE_INLINE_BYTES (4 * SV_KIB)

struct sv_channel_open_record {
    uint64_t channel;
    uint64_t shares_gpu; /* the worker would like to map the server's GPU memory */
    char text[];         /* the name and the definition, each with its NUL */
};

/* A receive buffer, as the end that writes to it sees it. */
struct sv_target {
    uint64_t key, bytes, slot;
    uint64_t offset;      /* in the region */
    struct sv_key region; /* unless this key is direct, the tensor goes to the receiver's area */
};

/* The sender's memory. From a server, its targets follow, and then the keys of its shared slabs. */
struct sv_channel_offer_record {
    uint64_t channel;
    uint64_t shares_gpu; /* the worker is to map the server's GPU memory */
    uint64_t target_count, slab_count;
    uint64_t area_offset; /* of the incoming area, in the region whose key follows */
    struct sv_key area;
};

/* Where a tensor lies when its message arrives. */
enum sv_parcel_route {
    SV_ROUTE_PLACE,  /* in its receive buffer */
    SV_ROUTE_AREA,   /* in the receiver's incoming area */
    SV_ROUTE_INLINE, /* in the record, padded to 8 bytes */
    SV_ROUTE_SLAB,   /* in a shared slab of the server's, from which the worker's stream copies */
};

struct sv_parcel_record {
    uint64_t key;
    uint64_t offset;      /* of the room that is kept for it in its slot's share of an area */
    uint64_t slab_offset; /* with slab, for SV_ROUTE_SLAB */
    uint32_t slab;
    uint16_t dtype, route;
    struct sv_shape shape;
};

/* These are the sender's, as in sv_timing. */
struct sv_request_times {
    uint64_t called_ns, started_ns;
};

struct sv_answer_times {
    uint64_t arrived_ns, taken_ns, answered_ns;
};

/* A request or an answer. A request's targets follow the parcels, and then come inline tensors. */
struct sv_message_record {
    uint64_t channel;
    uint32_t slot;
    uint16_t parcel_count, target_count;
    union {
        struct sv_request_times request;
        struct sv_answer_times answer;
    };
    uint64_t sent_ns;
    struct sv_parcel_record parcels[];
};

/* The sender will send no more messages. An error follows, which says why. */
struct sv_channel_end_record {
    uint64_t channel;
    uint64_t released; /* it is done with the receiver's memory; if not, another END will say so */
};

#endif
