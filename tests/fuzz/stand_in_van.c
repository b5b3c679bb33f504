/* The stand-in van and heap. */
#include "tests/fuzz/stand_in_van.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include "tests/fuzz/fuzz.h"

#define MOST_ALLOCATION_BYTES (4 * SV_MIB)
#define MOST_MAPPED_BYTES (64 * SV_KIB)

struct mapping {
    struct mapping *next;
    char data[];
};

/* It lies in the transfer's room. */
struct pending {
    struct sv_transfer *transfer;
    struct sv_van_link *link;
    struct pending *prev, *next;
};

struct held {
    struct sv_allocation allocation;
    struct held *prev, *next;
};

static struct sv_van_ops ops;
static struct sv_van van;
static struct mapping *mappings;
static struct pending *pendings;
static struct held *allocations;

static int van_open(const struct sv_van_config *config, struct sv_van **van_p)
{
    (void)config;
    van = (struct sv_van){ .ops = &ops, .fd = eventfd(0, EFD_CLOEXEC) };
    *van_p = &van;
    return SV_OK;
}

static void allocation_free(struct held *held)
{
    DL_DELETE(allocations, held);
    free(held->allocation.data);
    free(held);
}

/* The real heap too frees the allocations that are left. */
static void van_close(struct sv_van *base)
{
    close(base->fd);
    while (allocations != NULL)
        allocation_free(allocations);
    for (struct mapping *next; mappings != NULL; mappings = next) {
        next = mappings->next;
        free(mappings);
    }
}

static void finish(struct pending *pending, const struct sv_error *error)
{
    struct sv_transfer *transfer = pending->transfer;
    const struct sv_stripes *stripes = &transfer->stripes;
    DL_DELETE(pendings, pending);
    uint64_t end = sv_stripes_end(stripes, stripes->local_offset, stripes->local_stride);
    fuzz_touch(transfer->local->base + stripes->local_offset, end - stripes->local_offset);
    transfer->done(transfer, error);
}

static bool van_progress(struct sv_van *base)
{
    (void)base;
    bool worked = pendings != NULL;
    while (pendings != NULL)
        finish(pendings, NULL);
    return worked;
}

static bool van_arm(struct sv_van *base)
{
    (void)base;
    return pendings == NULL;
}

static void van_disconnect(struct sv_van_link *link)
{
    struct pending *pending, *next;
    DL_FOREACH_SAFE(pendings, pending, next)
        if (pending->link == link)
            finish(pending, sv_error_new(SV_EPEERLOST, "the link was closed"));
    free(link);
}

static bool van_send(struct sv_van_link *link, const void *data, size_t bytes)
{
    (void)link, (void)data, (void)bytes;
    return true;
}

static bool van_offer(struct sv_van_link *link, struct sv_region *region, struct sv_key *key)
{
    (void)link, (void)region, (void)key;
    return true;
}

static int van_transfer(struct sv_van_link *link, struct sv_transfer *transfer)
{
    struct pending *pending = (void *)transfer->van_room;
    *pending = (struct pending){ .transfer = transfer, .link = link };
    DL_APPEND(pendings, pending);
    return SV_OK;
}

static char *van_map(struct sv_van_link *link, const struct sv_key *key, bool pin)
{
    (void)link, (void)pin;
    if (key->on_gpu || key->bytes > MOST_MAPPED_BYTES)
        return NULL;
    struct mapping *mapping = calloc(1, sizeof(*mapping) + key->bytes);
    fuzz_assert(mapping != NULL);
    LL_PREPEND(mappings, mapping);
    return mapping->data;
}

static struct sv_van_ops ops = {
    .kind = SV_VAN_SHM,
    .open = van_open,
    .close = van_close,
    .progress = van_progress,
    .arm = van_arm,
    .disconnect = van_disconnect,
    .send = van_send,
    .offer = van_offer,
};

void stand_in_van_choose(bool maps)
{
    ops.map = maps ? van_map : NULL;
    ops.transfer = maps ? NULL : van_transfer;
    sv_vans.kinds[SV_VAN_SHM] = &ops;
}

struct sv_link *stand_in_van_accept(struct sv_transport *transport, sv_peer_id peer)
{
    uint8_t handshake[SV_VAN_HANDSHAKE_BYTES], reply[SV_VAN_HANDSHAKE_BYTES];
    struct sv_van_link *link = calloc(1, sizeof(*link));
    fuzz_assert(link != NULL);
    link->van = &van;
    sv_handshake_make(&transport->auth, peer, transport->auth.salt, handshake);
    fuzz_assert(sv_link_events.asked(link, handshake, reply));
    return link->owner;
}

int __wrap_sv_allocation_new(struct sv_transport *transport, enum sv_heap_kind heap, uint64_t bytes,
                             struct sv_allocation **allocation_p);
int __wrap_sv_allocation_new(struct sv_transport *transport, enum sv_heap_kind heap, uint64_t bytes,
                             struct sv_allocation **allocation_p)
{
    (void)heap;
    if (bytes > MOST_ALLOCATION_BYTES)
        return sv_fail_memory();
    void *data;
    struct held *held = malloc(sizeof(*held));
    fuzz_assert(held != NULL && posix_memalign(&data, 256, bytes) == 0);
    DL_APPEND(allocations, held);
    struct sv_allocation *allocation = &held->allocation;
    *allocation = (struct sv_allocation){ .data = data, .bytes = bytes };
    fuzz_assert(sv_region_open(transport, data, bytes, false, false, &allocation->region) == SV_OK);
    *allocation_p = allocation;
    return SV_OK;
}

int __wrap_sv_allocation_new_pages(struct sv_transport *transport, uint64_t bytes,
                                   struct sv_allocation **allocation_p);
int __wrap_sv_allocation_new_pages(struct sv_transport *transport, uint64_t bytes,
                                   struct sv_allocation **allocation_p)
{
    return __wrap_sv_allocation_new(transport, SV_HEAP_HOST, bytes, allocation_p);
}

void __wrap_sv_allocation_free(struct sv_transport *transport, struct sv_allocation *allocation);
void __wrap_sv_allocation_free(struct sv_transport *transport, struct sv_allocation *allocation)
{
    if (allocation == NULL)
        return;
    sv_region_close(transport, allocation->region);
    allocation_free(SV_CONTAINER_OF(allocation, struct held, allocation));
}

void __wrap_sv_allocation_discard(struct sv_transport *transport, struct sv_allocation *allocation);
void __wrap_sv_allocation_discard(struct sv_transport *transport, struct sv_allocation *allocation)
{
    __wrap_sv_allocation_free(transport, allocation);
}
