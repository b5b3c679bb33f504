/* The transport: authenticated links that carry records and move bytes between regions, over
 * whichever van suits each peer. It knows nothing of tensors.
 *
 * Threads: it is a poller on a runtime, whose rules hold here. Everything but open, start, stop and
 * close is called with the runtime's lock held. */
#ifndef SV_TRANSPORT_TRANSPORT_H
#define SV_TRANSPORT_TRANSPORT_H

#include "src/runtime/runtime.h"
#include "transport/van.h"

#define SV_ADDRESS_BYTES (SV_VAN_ADDRESS_BYTES + 40)
#define SV_MAX_RECORD_BYTES (64 * SV_MIB)
#define SV_FIRST_RECORD_TYPE 16 /* lower types are the transport's own */

struct sv_transport;
struct sv_link;

struct sv_transport_events {
    /* data is aligned to 8 and valid until this returns. An error closes the link. */
    int (*record)(void *context, struct sv_link *link, uint32_t type, const void *data,
                  size_t bytes);
    /* The link is down and its moves have ended. */
    void (*down)(void *context, struct sv_link *link, const struct sv_error *why);
    /* Optional: the link is about to go down, which may wait for the whole GPU. So this is the time
     * to release the streams that wait for it. */
    void (*failing)(void *context, struct sv_link *link, const struct sv_error *why);
};

struct sv_transport_config {
    const struct sv_settings *settings; /* outlives the transport */
    const char *host;                   /* the numeric address for tcp to listen at */
    struct sv_gpu *gpu;                 /* or NULL; outlives the transport */
    const struct sv_transport_events *events;
    void *context;
    struct sv_runtime *runtime; /* outlives the transport */
};

/* Open the van that the settings name, or every van that works here. Nothing happens, and peers
 * that connect wait, until sv_transport_start gives this node's name to introduce it by,
 * and starts the runtime. */
int sv_transport_open(const struct sv_transport_config *config, struct sv_transport **transport_p);
int sv_transport_start(struct sv_transport *transport, sv_peer_id self);

/* Stop the runtime, and close every link, with its `down` event. */
void sv_transport_stop(struct sv_transport *transport);

/* Stop, and free the links, heap allocations and regions that are left. NULL is ignored. */
void sv_transport_close(struct sv_transport *transport);

/* What a peer gives to sv_link_open, or NULL if that van is not open. */
const char *sv_transport_address(const struct sv_transport *transport, enum sv_van_kind van);

/* The NICs that a van runs over, or NULL if none does. */
const struct sv_nic_choice *sv_transport_nics(const struct sv_transport *transport);

/* Bytes copied through scratch memory, or for a peer whose van could not reach them. */
uint64_t sv_transport_staged_bytes(const struct sv_transport *transport);

/* --- Links. A link's handle stays valid, even when it is down, until the transport closes. --- */

/* Start connecting. Records may be queued at once; a failure arrives as `down`. */
int sv_link_open(struct sv_transport *transport, sv_peer_id peer, enum sv_van_kind van,
                 const char *address, struct sv_link **link_p);

/* A link from the started transport to itself, which needs no van and is up at once. Its records
 * arrive in the next pass. It maps every region, at that region's own address, and is never on
 * loan. Any earlier one is down. */
int sv_link_open_self(struct sv_transport *transport, struct sv_link **link_p);

/* Cut the link. `down` follows at the end of the pass. */
void sv_link_close(struct sv_link *link, const struct sv_error *why);

/* The same for a peer that the scheduler says is gone. It has surely let go of this side's memory
 * only once its end of the link closes, so a link that maps waits up to 300 ms for that. */
void sv_link_expire(struct sv_link *link, const struct sv_error *why);

/* Whether the handshake has succeeded, and it is not closing. Offers and moves need that. */
bool sv_link_up(const struct sv_link *link);

/* The link after this one, or for NULL the first; NULL after the last. They are in the order of
 * their peers, and a peer's newest comes first. */
const struct sv_link *sv_link_next(const struct sv_transport *transport,
                                   const struct sv_link *link);

sv_peer_id sv_link_peer(const struct sv_link *link);

/* The link's van, and its NICs if it has any, as in "rdma mlx5_0+mlx5_1"; or "self". */
void sv_link_describe(const struct sv_link *link, char *text, size_t room);

/* Why the link is down or closing, until the transport closes; NULL while it is good. */
const struct sv_error *sv_link_error(const struct sv_link *link);

/* Whether this side cut the link while the peer lived and had its memory mapped. The peer may
 * then still touch the regions that it was offered. */
bool sv_link_on_loan(const struct sv_link *link);

/* Whether the link has gone down in a way that a fault of the network would explain, and that a
 * new link may get around. A path that was silent for the whole heartbeat limit counts as dead. */
bool sv_link_mendable(const struct sv_link *link);

/* Whether the peer's regions are reached by mapping them, and not by reads and writes. */
bool sv_link_maps(const struct sv_link *link);

/* Whether NICs move its bytes, and not cores. */
bool sv_link_uses_nics(const struct sv_link *link);

/* Make room for this many more bytes of records each way, so that they need no allocation. */
int sv_link_reserve(struct sv_link *link, size_t bytes);

/* Queue a record and return its bytes, aligned to 8, to be filled in before the next record or
 * pass. Records arrive in order. Returns NULL if the link is down or closing. */
void *sv_link_record(struct sv_link *link, uint32_t type, size_t bytes);

/* Make the record that was queued last, and has been filled in, shorter on the network if many of
 * its words are zero. It arrives as it was. body is what sv_link_record returned, and goes stale.
 */
void sv_link_pack(struct sv_link *link, void *body);

/* sv_link_record for bytes that already exist. */
void sv_link_send(struct sv_link *link, uint32_t type, const void *data, size_t bytes);

/* The bytes of records that the van has yet to take. */
size_t sv_link_backlog(const struct sv_link *link);

/* Hand the queued records to the vans now, as the next pass would. Returns whether any went. */
bool sv_links_flush(struct sv_transport *transport);

/* --- Regions --- */

/* Make the caller's memory usable in moves. It must outlive the region. */
int sv_region_open(struct sv_transport *transport, void *base, uint64_t bytes, bool on_gpu,
                   bool read_only, struct sv_region **region_p);

/* Every peer that has its key has said that it is done, or is down. NULL is ignored. */
void sv_region_close(struct sv_transport *transport, struct sv_region *region);

/* Keep a region of the caller's memory for more than one task. Host memory is then watched for a
 * change of its pages; where it cannot be, the region is marked as unwatched. */
void sv_region_keep(struct sv_transport *transport, struct sv_region *region);

/* The same for memory of the library's own, whose pages stay and need no watching. */
void sv_region_keep_own(struct sv_region *region);

/* Whether a kept host region has lost any of the pages that it had. */
bool sv_region_remapped(const struct sv_region *region);

/* Whether a kept region could not be watched, so that no NIC keeps it registered. */
bool sv_region_is_unwatched(const struct sv_region *region);

/* Whether it is a host slab, which peers on this host can map. */
bool sv_region_is_shared(const struct sv_region *region);

/* Whether a van has given it to a NIC. */
bool sv_region_on_nic(const struct sv_region *region);

/* A counter for the caller to raise and lower. While it is above 0, an empty GPU slab stays. */
uint64_t *sv_region_holds(struct sv_region *region);

/* Take the pages that the range touches back from a peer that has them mapped and has stopped
 * without dying, so that it can neither write to them nor see what is put there if it wakes. Other
 * threads may write to them meanwhile.
 *
 * The pages get private copies at the same addresses. From then on no van reaches their slab, so
 * its bytes are staged like those of any other memory. What a peer writes under a key from before
 * is lost, so whoever awaits such a write asks sv_region_is_detached.
 * Returns: whether that was done; never for GPU memory, or for any that is not a slab. */
bool sv_region_detach(struct sv_region *region, uint64_t offset, uint64_t bytes);

/* Whether any page of the range is detached. */
bool sv_region_is_detached(const struct sv_region *region, uint64_t offset, uint64_t bytes);

/* Make host memory fit for a GPU's copies, kernels and flags, until the region closes. */
int sv_region_pin(struct sv_transport *transport, struct sv_region *region);

/* Make what peers have written into a region visible to later GPU work. */
int sv_region_flush(struct sv_transport *transport, struct sv_region *region);

/* The key with which the link's peer reaches a region. Any region can be offered. */
void sv_link_offer(struct sv_link *link, struct sv_region *region, struct sv_key *key);

/* The start of the peer's region in this process (on the GPU if key->on_gpu), or NULL if it
 * cannot be mapped. Valid until the peer is told that this side is done, or until `down`. */
char *sv_link_map(struct sv_link *link, const struct sv_key *key);

/* On the link to itself, while that is up: the region that the key was made for. Else NULL. */
struct sv_region *sv_link_own_region(struct sv_link *link, const struct sv_key *key);

/* Whether the van itself reaches this local region. */
bool sv_link_reaches(struct sv_link *link, struct sv_region *region);

/* For a key that sv_link_map has mapped: a counter, or NULL if none is needed. While it is above 0,
 * the peer's GPU memory stays mapped, whatever becomes of its link and its owner. */
uint64_t *sv_link_mapping_holds(struct sv_link *link, const struct sv_key *key);

/* Whether the peer has said that it has this GPU region mapped, and so will ask for no copies.
 * The link to itself never says so. */
bool sv_link_peer_maps(struct sv_link *link, const struct sv_region *region);

/* --- The registration cache --- */

/* Before the start, if some peer is reached through NICs. Without this nothing is cached. */
int sv_transport_open_cache(struct sv_transport *transport);

/* Let a new region of one task use registrations that outlast it, where that is safe. They are made
 * without the lock. NULL and kept regions are ignored.
 * Returns: a ticket, or 0. Offer the region only once that has been served. */
uint64_t sv_region_cache(struct sv_transport *transport, struct sv_region *region);

/* Tickets up to this one have been served. A pass follows each change. */
uint64_t sv_transport_served_ticket(const struct sv_transport *transport);

/* --- The heap: memory that every van reaches without a copy --- */

enum sv_heap_kind {
    SV_HEAP_HOST,
    SV_HEAP_GPU,
    SV_HEAP_SCRATCH, /* host memory for bytes in passing; kept small, since it gets locked */
    SV_HEAP_PINNED,  /* host memory that the GPU can address; it never shrinks */
    SV_HEAP_COUNT,
};

struct sv_allocation {
    char *data; /* aligned to 256 */
    uint64_t bytes;
    struct sv_region *region; /* the slab that it lies in */
    uint64_t offset;
    bool is_abandoned; /* private; see sv_allocation_abandon */
};

int sv_allocation_new(struct sv_transport *transport, enum sv_heap_kind heap, uint64_t bytes,
                      struct sv_allocation **allocation_p);
/* The same outside a pass. It gives up the lock while it asks the GPU for memory, since another
 * thread's free may hold that up until passes have released a stream. */
int sv_allocation_new_unlocking(struct sv_transport *transport, enum sv_heap_kind heap,
                                uint64_t bytes, struct sv_allocation **allocation_p);
/* A host allocation that shares no page with another, so that each can be detached alone. */
int sv_allocation_new_pages(struct sv_transport *transport, uint64_t bytes,
                            struct sv_allocation **allocation_p);
void sv_allocation_free(struct sv_transport *transport,
                        struct sv_allocation *allocation); /* ignores NULL */
/* The same for memory that is not needed again soon: its host pages go back to the system. */
void sv_allocation_discard(struct sv_transport *transport, struct sv_allocation *allocation);

/* A peer may still touch the allocation (see sv_link_on_loan), so never reuse its memory: freeing
 * it then does nothing. NULL is ignored. */
void sv_allocation_abandon(struct sv_allocation *allocation);

/* Return the GPU heap's empty slabs to the driver, as soon as no stream is parked. That waits for
 * the whole GPU, so it is for when the program asks to free memory, and not for scratch. */
void sv_transport_trim(struct sv_transport *transport);

/* The region of the heap's slab of this index, or NULL. Indices last until the next pass. */
struct sv_region *sv_heap_slab(struct sv_transport *transport, enum sv_heap_kind heap,
                               size_t index);

/* --- Moves --- */

/* A read or write between any local and any remote region. */
struct sv_move_spec {
    struct sv_region *local;
    const struct sv_key *remote; /* the caller keeps it unchanged until done */
    struct sv_stripes stripes;
    bool write; /* to the peer. A record sent after done finds the bytes there */
};

struct sv_move;
typedef void sv_move_done(struct sv_move *move, const struct sv_error *error);

/* The caller keeps it until done. Its fields are the transport's. */
struct sv_move {
    struct sv_transfer transfer;
    sv_move_done *done;

    struct sv_link *link;
    struct sv_move *prev, *next;
    struct sv_fence fence;
    uint64_t request_id, cut_bytes;
    uint32_t pieces;
    bool for_peer; /* the peer has asked for it */
    bool is_piece; /* of a staged move */
    const struct sv_error *error;
};

/* `done` runs exactly once, also for a move that is refused or whose link is down. A write of one
 * run, from a region that the van reaches to a direct key on a link that does not map, allocates
 * nothing, and lands before any record that is queued after this call. */
void sv_link_move(struct sv_link *link, struct sv_move *move, const struct sv_move_spec *spec,
                  sv_move_done *done);

#endif
