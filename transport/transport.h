/* The transport: authenticated links that carry records and move bytes between regions, over
 * whichever van suits each peer. It knows nothing of tensors.
 *
 * Threads: one lock guards the transport and whatever its owner does in callbacks. Everything but
 * open, start, stop, close and lock is called with it held. Callbacks run with it held, never
 * inside the call that asked for them, and may call anything but wait and unlock. */
#ifndef SV_TRANSPORT_TRANSPORT_H
#define SV_TRANSPORT_TRANSPORT_H

#include "src/base/util.h"
#include "src/kernels/reducers.h"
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
    /* The link is down and its moves have ended. The last error says why. */
    void (*down)(void *context, struct sv_link *link);
    /* Optional: the link is about to go down, which may wait for the whole GPU. So this is the time
     * to release the streams that wait for it. The last error says why. */
    void (*failing)(void *context, struct sv_link *link);
    /* Optional: the owner's share of every pass. Returns whether it did anything. */
    bool (*poll)(void *context);
};

struct sv_transport_config {
    const struct sv_settings *settings; /* outlives the transport */
    const char *host;                   /* the numeric address for tcp to listen at */
    struct sv_gpu *gpu;                 /* or NULL; outlives the transport */
    const struct sv_transport_events *events;
    void *context;
};

/* Open the van that the settings name, or every van that works here. Nothing happens, and peers
 * that connect wait, until sv_transport_start gives this node's name to introduce it by. */
int sv_transport_open(const struct sv_transport_config *config, struct sv_transport **transport_p);
int sv_transport_start(struct sv_transport *transport, sv_peer_id self);

/* What this node may take of its host's cores. Both counts include the thread that drives. */
struct sv_thread_budget {
    int threads;        /* for work during which the peers on this host only wait */
    int shared_threads; /* for work that overlaps theirs, such as copies */
    bool has_own_core;  /* so it takes none from them by looking for work */
};

/* Optional, before the start. Without it the node has one thread, and no core of its own. */
int sv_transport_hire(struct sv_transport *transport, const struct sv_thread_budget *thread_budget);

/* Close every link, with its `down` event, and end the background thread. */
void sv_transport_stop(struct sv_transport *transport);

/* Stop, and free the links, heap blocks and regions that are left. NULL is ignored. */
void sv_transport_close(struct sv_transport *transport);

/* What a peer gives to sv_link_open, or NULL if that van is not open. */
const char *sv_transport_address(const struct sv_transport *transport, enum sv_van_kind van);

/* Bytes copied through scratch memory, or for a peer whose van could not reach them. */
uint64_t sv_transport_staged_bytes(const struct sv_transport *transport);

/* --- The engine --- */

void sv_transport_lock(struct sv_transport *transport);

/* Make one pass, so that what the caller queued is on its way, and unlock. */
void sv_transport_unlock(struct sv_transport *transport);

/* Unlock with no system call, for a caller that will soon be back and needs no pass until then.
 * Its records go at once, but what arrives may be left for up to 2 ms. */
void sv_transport_unlock_briefly(struct sv_transport *transport);

/* Drive the engine until ready(argument), or until deadline_ns or an interrupt and then return
 * false. */
bool sv_transport_wait(struct sv_transport *transport, bool (*ready)(void *), void *argument,
                       uint64_t deadline_ns);

/* The time as of the last pass, or now if the engine has slept since. */
uint64_t sv_transport_recent_ns(struct sv_transport *transport);

/* Have a pass made soon. It needs no lock, and never waits. */
void sv_transport_poke(struct sv_transport *transport);

/* Have `poll` run no later than when_ns. A pass forgets this, so `poll` asks again. */
void sv_transport_wake_at(struct sv_transport *transport, uint64_t when_ns);

/* Have a driver keep making passes until then, in place of sleeping. A pass forgets this too. */
void sv_transport_stay_awake(struct sv_transport *transport, uint64_t until_ns);

/* --- Reductions in host memory --- */

/* Reduce now, on the thread budget's threads or its shared ones. */
void sv_transport_reduce(struct sv_transport *transport, const struct sv_reduction *reduction,
                         bool overlaps);

/* One that runs on all of a hired thread budget while the engine goes on, in no order with any
 * other. It ends before any link goes down, so it may use mapped memory. */
struct sv_reducing {
    struct sv_reduce_job job;
    void (*done)(struct sv_reducing *reducing);
    struct sv_reducing *prev, *next;
};

/* Returns SV_OK if it is done, or SV_EAGAIN if `done` will say so. */
int sv_reducing_start(struct sv_transport *transport, struct sv_reducing *reducing);

/* Whether those that have been started keep the thread budget busy until the next pass. */
bool sv_reducings_suffice(const struct sv_transport *transport);

/* --- Links. A link's handle stays valid, even when it is down, until the transport closes. --- */

/* Start connecting. Records may be queued at once; a failure arrives as `down`. */
int sv_link_open(struct sv_transport *transport, sv_peer_id peer, enum sv_van_kind van,
                 const char *address, struct sv_link **link_p);

/* Cut the link, with the last error as the reason. `down` follows at the end of the pass. */
void sv_link_close(struct sv_link *link);

/* The same for a peer that is said to be gone. Only its own end's closing proves that it has let go
 * of what it has mapped, so a link that maps is given a moment for that. */
void sv_link_expire(struct sv_link *link);

/* Whether both greetings have passed, and it is not closing. Offers and moves need that. */
bool sv_link_up(const struct sv_link *link);

/* The link that was made before this one, or for NULL the newest. NULL after the oldest. */
const struct sv_link *sv_link_older(const struct sv_transport *transport,
                                    const struct sv_link *link);

sv_peer_id sv_link_peer(const struct sv_link *link);

/* The link's van, and its NICs if it has any, as in "rdma mlx5_0+mlx5_1". */
void sv_link_describe(const struct sv_link *link, char *text, size_t room);

/* SV_OK, or why the link is down or closing, as the last error too. */
int sv_link_status(const struct sv_link *link);

/* Whether this side cut the link while the peer lived and had its memory mapped. The peer may
 * then still touch the regions that it was offered. */
bool sv_link_on_loan(const struct sv_link *link);

/* Whether the link has gone down in a way that a fault of the network would explain, and that a
 * new link may get around. A path that was silent for the whole heartbeat limit counts as dead. */
bool sv_link_mendable(const struct sv_link *link);

/* Whether the peer's regions are reached by mapping them, and not by reads and writes. */
bool sv_link_maps(const struct sv_link *link);

/* Make room for this many more bytes of records each way, so that they need no allocation. */
int sv_link_reserve(struct sv_link *link, size_t bytes);

/* Queue a record and return its bytes, aligned to 8, to be filled in before the next record or
 * pass. Records arrive in order. Returns NULL if the link is down or closing. */
void *sv_link_record(struct sv_link *link, uint32_t type, size_t bytes);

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

/* Whether a kept host region has lost any of the pages that it had. */
bool sv_region_remapped(const struct sv_region *region);

/* Make host memory fit for a GPU's copies, kernels and flags, until the region closes. */
int sv_region_pin(struct sv_transport *transport, struct sv_region *region);

/* Make what peers have written into a region visible to later GPU work. */
int sv_region_flush(struct sv_transport *transport, struct sv_region *region);

/* The key with which the link's peer reaches a region. Any region can be offered. */
void sv_link_offer(struct sv_link *link, struct sv_region *region, struct sv_key *key);

/* The start of the peer's region in this process (on the GPU if key->on_gpu), or NULL if it
 * cannot be mapped. Valid until the peer is told that this side is done, or until `down`. */
char *sv_link_map(struct sv_link *link, const struct sv_key *key);

/* Whether the van itself reaches this local region. */
bool sv_link_reaches(struct sv_link *link, struct sv_region *region);

/* For a key that sv_link_map has mapped: a counter, or NULL if none is needed. While it is above 0,
 * the peer's GPU memory stays mapped, whatever becomes of its link and its owner. */
uint64_t *sv_link_mapping_holds(struct sv_link *link, const struct sv_key *key);

/* Whether the peer has said that it has this GPU region mapped, and so will ask for no copies. */
bool sv_link_peer_maps(struct sv_link *link, const struct sv_region *region);

/* --- The heap: memory that every van reaches at its best --- */

enum sv_heap_kind {
    SV_HEAP_HOST,
    SV_HEAP_GPU,
    SV_HEAP_SCRATCH, /* host memory for bytes in passing; kept small, since it gets locked */
    SV_HEAP_COUNT,
};

struct sv_allocation {
    char *data; /* aligned to 256 */
    uint64_t bytes;
    struct sv_region *region; /* the slab that it lies in */
    uint64_t offset;
    bool on_loan; /* set this, and its pages are never reused */
};

int sv_allocation_new(struct sv_transport *transport, enum sv_heap_kind heap, uint64_t bytes,
                      struct sv_allocation **block_p);
/* A host block that shares no page with another, so that detaching that one leaves it alone. */
int sv_allocation_new_pages(struct sv_transport *transport, uint64_t bytes,
                            struct sv_allocation **block_p);
void sv_allocation_free(struct sv_transport *transport,
                        struct sv_allocation *block); /* ignores NULL */
/* The same for a block that will not be needed again soon: its host pages go back to the system. */
void sv_allocation_discard(struct sv_transport *transport, struct sv_allocation *block);

/* Return the GPU heap's empty slabs to the driver, as soon as no stream is parked. That waits for
 * the whole GPU, so it is for when the program asks to free memory, and not for scratch. */
void sv_transport_trim(struct sv_transport *transport);

/* The region of the heap's slab of this index, or NULL. Indices last until the next pass. */
struct sv_region *sv_heap_slab(struct sv_transport *transport, enum sv_heap_kind heap,
                               size_t index);

/* --- GPU work --- */

/* A stream for the owner's work on mapped memory. It is drained before any mapping goes. */
int sv_transport_stream(struct sv_transport *transport, void **stream_p);

/* One more such stream, for work that needs no order with that on the first. */
int sv_transport_stream_aside(struct sv_transport *transport, void **stream_p);

/* A callback for when the work now on a stream has finished. */
struct sv_fence {
    void (*done)(struct sv_fence *fence, int status);
    void *event, *stream;
    struct sv_fence *prev, *next;
};

/* On an error `done` does not run. */
int sv_fence_start(struct sv_transport *transport, struct sv_fence *fence, void *stream);

/* Withdraw a fence whose `done` has not run. */
void sv_fence_cancel(struct sv_transport *transport, struct sv_fence *fence);

/* --- Parked streams ---
 *
 * A stream is parked while it waits for a flag that this engine sets. Freeing, unmapping or
 * unpinning memory and loading a kernel all wait for that stream, and meanwhile hold up the CUDA
 * calls of other threads. So an engine that made a CUDA call then might never set the flag. */

enum sv_parked {
    SV_PARKED_NO,
    SV_PARKED_MAYBE, /* a graph has such a wait, and nothing tells when it is launched */
    SV_PARKED_YES,
};

/* Something that parks streams. The engine releases no GPU memory unless all say SV_PARKED_NO. */
struct sv_parking {
    enum sv_parked (*state)(struct sv_parking *parking);
    struct sv_parking *prev, *next;
};

/* Removing ignores one that is zeroed and was never added. */
void sv_parking_add(struct sv_transport *transport, struct sv_parking *parking);
void sv_parking_remove(struct sv_transport *transport, struct sv_parking *parking);
enum sv_parked sv_transport_parked(struct sv_transport *transport);

/* Before giving the engine GPU work: wait while a stream is parked, for the node's timeout. */
int sv_transport_await_streams(struct sv_transport *transport);

/* A parked stream endangers the process's other engines too. These need no lock. */
bool sv_process_has_one_gpu_member(void);
bool sv_process_serves_on_gpu(void); /* a server's engine has launched GPU work, and may again */

/* --- Moves --- */

/* A read or write between any local and any remote region. The caller fills in the first part,
 * and keeps the move and its key unchanged until done. */
struct sv_move {
    struct sv_transfer transfer; /* `done` gets a pointer to this member */
    bool write;                  /* to the peer. A record sent after done finds the bytes there */

    struct sv_link *link;
    struct sv_move *prev, *next;
    struct sv_fence fence;
    void (*caller_done)(struct sv_transfer *transfer, int status);
    uint64_t cookie, cut_bytes;
    uint32_t pieces;
    bool for_peer, is_piece, failed;
    const struct sv_error *error;
};

/* `done` runs exactly once, also for a move that is refused or whose link is down. A write of one
 * run, from a region that the van reaches to a direct key on a link that does not map, allocates
 * nothing, and lands before any record that is queued after this call. */
void sv_link_move(struct sv_link *link, struct sv_move *move);

#endif
