/* Drawing, writing and checking seeded messages. */
#include "tests/channel/traffic.h"

#include <inttypes.h>

#define ROUTE_FORMAT "call %" PRIu64 " of slot %d, from %s %d to %d"
#define ROUTE_WORDS(route)                                                                         \
    (route).call, (route).slot, sv_role_name((route).sender), (route).from, (route).to

enum {
    WIDEST_ELEMENT = 8
};

static uint64_t mix(uint64_t seed, uint64_t more)
{
    seed = random_next(&seed) + more;
    return random_next(&seed);
}

static uint64_t pattern_word(uint64_t seed, uint64_t offset)
{
    uint64_t bits = seed + offset * 0x9e3779b97f4a7c15U;
    return bits ^ bits >> 29;
}

void pattern_write(void *data, uint64_t bytes, uint64_t seed)
{
    seed = mix(seed, 0);
    uint64_t at = 0, word;
    for (; at + sizeof(word) <= bytes; at += sizeof(word)) {
        word = pattern_word(seed, at);
        memcpy((char *)data + at, &word, sizeof(word));
    }
    word = pattern_word(seed, at);
    if (at < bytes)
        memcpy((char *)data + at, &word, bytes - at);
}

uint64_t pattern_match(const void *data, uint64_t bytes, uint64_t seed)
{
    seed = mix(seed, 0);
    const char *got = data;
    uint64_t at = 0, word = pattern_word(seed, 0);
    while (at + sizeof(word) <= bytes && memcmp(got + at, &word, sizeof(word)) == 0) {
        at += sizeof(word);
        word = pattern_word(seed, at);
    }
    while (at < bytes && got[at] == ((const char *)&word)[at % sizeof(word)])
        at++;
    return at;
}

uint64_t traffic_key(const struct traffic *traffic, int key_index)
{
    if (key_index < 2) /* the likeliest to be taken for "none" */
        return key_index == 0 ? 0 : UINT64_MAX;
    return mix(traffic->seed, (uint64_t)key_index);
}

static uint64_t capacity_of(const struct traffic *traffic, enum sv_role sender)
{
    return sender == SV_ROLE_WORKER ? traffic->request_bytes : traffic->answer_bytes;
}

/* Choose a type and a shape that fit in room, and return their bytes. */
static uint64_t draw_tensor(uint64_t state, uint64_t room, bool steady, struct sv_parcel *parcel)
{
    parcel->dtype = (enum sv_dtype)(random_next(&state) % (SV_COMPLEX64 + 1));
    uint64_t size = sv_dtype_size(parcel->dtype), elements = room / size;
    uint64_t kind = random_next(&state) % 64;
    if (steady)
        elements = elements / 4 + random_next(&state) % (elements / 4 + 1);
    else if (kind == 0)
        elements = 0;
    else if (kind > 1)
        elements = random_next(&state) % (sv_min(elements, kind < 6 ? elements : kind * kind) + 1);

    uint64_t left = elements;
    parcel->axes = (int)(random_next(&state) % (SV_MAX_AXES + 1));
    if (parcel->axes == 0 && elements != 1)
        parcel->axes = 1;
    for (int axis = 0; axis < parcel->axes; axis++) {
        uint64_t factor = 1 + random_next(&state) % 4;
        if (axis + 1 == parcel->axes) {
            parcel->shape[axis] = left;
        } else {
            parcel->shape[axis] = left % factor == 0 ? factor : 1;
            left /= parcel->shape[axis];
        }
    }
    return elements * size;
}

struct message traffic_message(const struct traffic *traffic, struct route route)
{
    /* The keys, their order and which go to all must not depend on the receiver. */
    uint64_t sender = mix(mix(traffic->seed, route.sender), (uint64_t)route.from);
    uint64_t common = mix(mix(sender, (uint64_t)route.slot), traffic->steady ? 0 : route.call);
    uint64_t state = common, first = random_next(&state) % TRAFFIC_KEYS;
    struct message message = { .route = route };
    for (uint64_t i = 0; i < TRAFFIC_KEYS; i++) {
        if (!traffic->steady && random_next(&state) % 2 == 0)
            continue;
        struct content *content = &message.contents[message.count];
        content->key_index = (int)((first + i) % TRAFFIC_KEYS);
        content->to_all = random_next(&state) % 2 == 0;
        message.parcels[message.count].key = traffic_key(traffic, content->key_index);
        message.parcels[message.count++].peer = route.from;
    }

    /* Nor must the room that those for all find, so they take theirs first. */
    uint64_t room = capacity_of(traffic, route.sender);
    for (int to_all = 1; to_all >= 0; to_all--) {
        for (size_t i = 0; i < message.count; i++) {
            struct content *content = &message.contents[i];
            if (content->to_all != to_all)
                continue;
            uint64_t own = mix(mix(common, i), (uint64_t)(to_all ? SV_EVERY : route.to));
            content->bytes = draw_tensor(own, room, traffic->steady, &message.parcels[i]);
            content->seed = mix(own, route.call);
            room -= content->bytes;
        }
    }
    return message;
}

uint64_t traffic_image_bytes(const struct traffic *traffic, enum sv_role sender, int peers)
{
    uint64_t padding = (uint64_t)TRAFFIC_KEYS * WIDEST_ELEMENT;
    return (uint64_t)peers * (capacity_of(traffic, sender) + padding);
}

void traffic_compose(const struct traffic *traffic, struct route route, int peers, void *image,
                     void *base, struct mailing *mailing)
{
    bool every = route.to == SV_EVERY;
    int receivers = every ? peers : 1;
    struct message messages[JOB_MAX_MEMBERS];
    for (int peer = 0; peer < receivers; peer++) {
        route.to = every ? peer : route.to;
        messages[peer] = traffic_message(traffic, route);
    }
    mailing->count = mailing->bytes = 0;
    for (size_t i = 0; i < TRAFFIC_KEYS; i++) {
        for (int peer = 0; peer < receivers && i < messages[peer].count; peer++) {
            const struct content *content = &messages[peer].contents[i];
            if (content->to_all && peer > 0)
                break;
            struct sv_parcel *parcel = &mailing->parcels[mailing->count++];
            *parcel = messages[peer].parcels[i];
            parcel->peer = every && content->to_all ? SV_EVERY : messages[peer].route.to;
            uint64_t size = sv_dtype_size(parcel->dtype);
            uint64_t offset = (mailing->bytes + size - 1) / size * size;
            parcel->data = (char *)base + offset;
            pattern_write((char *)image + offset, content->bytes, content->seed);
            mailing->bytes = offset + content->bytes;
        }
    }
}

void traffic_check_parcels(const struct message *message, const struct sv_parcel *parcels,
                           size_t count)
{
    if (count != message->count)
        ck_abort_msg(ROUTE_FORMAT ": %zu tensors, not %zu", ROUTE_WORDS(message->route), count,
                     message->count);
    for (size_t i = 0; i < count; i++) {
        const struct sv_parcel *got = &parcels[i], *sent = &message->parcels[i];
        if (got->key != sent->key || got->peer != sent->peer || got->dtype != sent->dtype ||
            got->axes != sent->axes ||
            memcmp(got->shape, sent->shape, (size_t)sent->axes * sizeof(sent->shape[0])) != 0)
            ck_abort_msg(ROUTE_FORMAT ": tensor %zu has the wrong key, peer, type or shape",
                         ROUTE_WORDS(message->route), i);
    }
}

void traffic_check_tensor(const struct message *message, size_t index, const void *data)
{
    const struct content *content = &message->contents[index];
    uint64_t at = pattern_match(data, content->bytes, content->seed);
    if (at < content->bytes)
        ck_abort_msg(ROUTE_FORMAT ": byte %" PRIu64 " of %" PRIu64 " in tensor %zu is wrong",
                     ROUTE_WORDS(message->route), at, content->bytes, index);
}
