/* Seeded requests and answers, which both ends can work out and so check to the last byte.
 *
 * Nothing here calls a channel or touches any but host memory. To send from other memory, compose
 * into an image on the host and upload that; to check it, download each tensor. */
#ifndef SV_TESTS_CHANNEL_TRAFFIC_H
#define SV_TESTS_CHANNEL_TRAFFIC_H

#include "tests/support/job.h"

#define TRAFFIC_KEYS 4 /* a message has a tensor for some of them */

/* As assert_ok, for long loops: a Check assertion allocates and writes a file even if it holds. */
#define must(call)                                                                                 \
    do {                                                                                           \
        int status_ = (call);                                                                      \
        if (status_ != SV_OK)                                                                      \
            ck_abort_msg("%s: %s: %s", #call, sv_status_name(status_), sv_last_error());           \
    } while (0)

/* The same at every end. */
struct traffic {
    uint64_t seed;
    uint64_t request_bytes, answer_bytes; /* the capacities, which some messages fill */
    bool steady; /* only the contents change from call to call, as in a graph; no key is left out */
};

/* Names a request or an answer. */
struct route {
    enum sv_role sender;
    int from, to; /* ranks */
    int slot;
    uint64_t call;
};

/* What one peer gets. Its parcels have no data, and name the sender as their peer. */
struct message {
    struct route route;
    size_t count;
    struct sv_parcel parcels[TRAFFIC_KEYS];
    struct content {
        int key_index;
        bool to_all; /* every peer of the sender gets the same */
        uint64_t bytes, seed;
    } contents[TRAFFIC_KEYS];
};

/* The arguments of one sv_channel_call or sv_channel_answer. */
struct mailing {
    size_t count;
    struct sv_parcel parcels[TRAFFIC_KEYS * JOB_MAX_MEMBERS];
    uint64_t bytes; /* of the image that were written */
};

uint64_t traffic_key(const struct traffic *traffic, int key_index);
struct message traffic_message(const struct traffic *traffic, struct route route);

/* The size of an image that holds any mailing to so many peers. */
uint64_t traffic_image_bytes(const struct traffic *traffic, enum sv_role sender, int peers);

/* Write the messages for route.to into image, and point the parcels at the same offsets from base.
 * With SV_EVERY they are those for the ranks below `peers`, and what all get is there once. */
void traffic_compose(const struct traffic *traffic, struct route route, int peers, void *image,
                     void *base, struct mailing *mailing);

/* Assert that sv_channel_received gave this message's keys, peers, types and shapes, in order. */
void traffic_check_parcels(const struct message *message, const struct sv_parcel *parcels,
                           size_t count);

/* Assert that data, on the host, is that tensor of the message. */
void traffic_check_tensor(const struct message *message, size_t index, const void *data);

/* The bytes that a seed stands for, and the offset of the first that differs, or else `bytes`. */
void pattern_write(void *data, uint64_t bytes, uint64_t seed);
uint64_t pattern_match(const void *data, uint64_t bytes, uint64_t seed);

#endif
