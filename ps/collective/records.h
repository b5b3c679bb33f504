/* The records of ps/collective. offer.c says when each is sent. */
#ifndef SV_PS_COLLECTIVE_RECORDS_H
#define SV_PS_COLLECTIVE_RECORDS_H

#include "src/device/gpu.h"

#define SV_LANDING_BYTES (128 * SV_MIB)

/* PLACE_WITHDRAW and PLACE_RELEASE: the message that an offer is for. */
struct sv_offer_id {
    uint64_t sequence, number;
};

/* PLACE_OFFER: a range of the receiver's landing area. */
struct sv_offer_record {
    struct sv_offer_id id;
    uint64_t offset, bytes;
    uint8_t handle[SV_GPU_IPC_BYTES]; /* of the whole area */
};

#endif
