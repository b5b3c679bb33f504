/* What the transport's own files share. */
#ifndef SV_TRANSPORT_INTERNAL_H
#define SV_TRANSPORT_INTERNAL_H

#include <utlist.h>

#include "src/base/buffer.h"
#include "transport/handshake.h"
#include "transport/transport.h"

enum {
    SV_RECORD_SERVE,  /* asks the peer to make a move whose region only it can reach */
    SV_RECORD_SERVED, /* the result of that move */
    SV_RECORD_PACKED, /* another record, without its words that are zero */
};

/* Moves that wait for scratch memory. */
struct sv_stage_queue {
    struct sv_move *moves;
    uint32_t pieces;                    /* those in flight, of all its moves */
    struct sv_stage_queue *prev, *next; /* while it waits for a slot of a pool; else prev is NULL */
};

#define SV_STAGE_SLOTS 2 /* so that one peer that has stopped holds up no other */

/* Scratch memory that every NIC reaches. Queues wait only while no slot is free. */
struct sv_stage_pool {
    struct sv_allocation *free_slots[SV_STAGE_SLOTS];
    int free_count;
    struct sv_stage_queue *waiting;
};

/* A link only ever goes to a later state. */
enum sv_link_state {
    SV_LINK_CONNECTING, /* records may be queued, but nothing is offered or moved */
    SV_LINK_UP,
    SV_LINK_EXPIRING, /* still up, while the peer has until expires_ns to close its end */
    SV_LINK_CLOSING,  /* in transport->closing, until the end of the pass */
    SV_LINK_DOWN,
};

struct sv_link {
    struct sv_transport *transport;
    struct sv_van_link *wire; /* the van's own link; NULL once down */
    const struct sv_van_ops *ops;
    sv_peer_id peer;
    enum sv_link_state state;
    uint8_t handshake[SV_VAN_HANDSHAKE_BYTES]; /* the one that this end sent */
    char *address;                             /* that it was sent to; NULL if the peer dialled */
    uint64_t dial_until_ns;
    bool is_unanswered; /* its wire has timed out, and is to be replaced at the end of the pass */
    struct sv_buffer outbox, inbox;
    const struct sv_error *error; /* set from SV_LINK_EXPIRING on */
    bool mendable, on_loan;       /* see sv_link_mendable and sv_link_on_loan */
    bool peer_maps_no_gpu;        /* it has failed to map this side's GPU memory for a move */
    bool unsent;                  /* it is in transport->unsent */
    uint64_t expires_ns;
    struct sv_move *asked;    /* moves that the peer has been asked to make */
    uint64_t next_request_id; /* for the next of those */
    /* This side's moves and the peer's wait apart, or each could hold what the other needs. */
    struct sv_stage_queue stage[2];
    struct sv_link *next, *next_unsent, *next_closing;
};

static inline bool sv_link_ended(const struct sv_link *link)
{
    return link->state >= SV_LINK_CLOSING;
}

extern const struct sv_van_ops sv_self_ops;

static inline bool sv_link_is_self(const struct sv_link *link)
{
    return link->ops == &sv_self_ops;
}

struct sv_heap {
    struct sv_slab *slabs;
    struct sv_extent *holes;
    uint64_t bytes;
    uint64_t longest_span; /* that it has been asked for */
};

struct sv_transport {
    struct sv_transport_config config;
    const struct sv_log *log;
    sv_peer_id self;
    struct sv_auth auth;
    uint64_t refusals_quiet_ns, redials_quiet_ns; /* see sv_warn_seldom */
    struct sv_nic_choice nics;
    struct sv_van *vans; /* those that are open, in the order of their kinds */
    bool has_nics;       /* one of them uses NICs */
    char addresses[SV_VAN_COUNT][SV_ADDRESS_BYTES]; /* empty for a van that is not open */
    struct sv_runtime *runtime;
    struct sv_poller poller;
    struct sv_link *links, *closing;
    struct sv_link *self_link; /* NULL unless there is one that is not down */
    struct sv_van_link self_wire;
    struct sv_link *unsent; /* links with records that the van has yet to take */
    int expiring;           /* the number of links in SV_LINK_EXPIRING */
    bool has_unanswered;    /* some link is_unanswered */
    struct sv_dict regions; /* by id */
    uint64_t last_region_id;
    struct sv_cache *cache; /* or NULL */
    struct sv_heap heaps[SV_HEAP_COUNT];
    struct sv_stage_pool stage_pools[2]; /* one for each of a link's two queues */
    struct sv_move *ended;               /* moves whose `done` has yet to run */
    uint64_t staged_bytes;
    bool trim_due;
    uint64_t tidied_ns, tidy_pause_ns;
};

/* vans.c */
int sv_vans_open(struct sv_transport *transport);

/* link.c */
extern const struct sv_van_events sv_link_events;
const char *sv_link_van_name(const struct sv_link *link);
/* The van has failed. */
void sv_link_break(struct sv_link *link, const struct sv_error *why);
/* This side cannot go on with the link. The fault is changed so that it names the peer. */
void sv_link_abort(struct sv_link *link, struct sv_error *fault);
/* Take the closing links down. Returns whether there were any. */
bool sv_links_reap(struct sv_transport *transport);

/* records.c */
void sv_link_on_message(struct sv_van_link *wire, const void *data, size_t bytes);
/* Whether the link to itself has records queued; and delivering them, which returns the same. */
bool sv_self_has_records(const struct sv_transport *transport);
bool sv_self_deliver(struct sv_transport *transport);

/* region.c */
struct sv_region *sv_region_find(struct sv_transport *transport, uint64_t id);

/* cache.c. The last two ignore a region that has no entry. */
void sv_cache_close(struct sv_cache *cache); /* after the regions; ignores NULL */
/* Give the region its entry's registrations as its own states, and take them back at its end. */
void sv_cache_lend(struct sv_cache *cache, struct sv_region *region);
void sv_cache_detach(struct sv_cache *cache, struct sv_region *region);

/* budget.c */
struct sv_budget {
    uint64_t promised; /* bytes that have been handed out, and have no pages yet */
    bool is_scratch;   /* may use part of the reserve, so that what is stored can still be served */
};

/* The bytes of a slab that have pages. */
uint64_t sv_budget_resident_bytes(const struct sv_region *slab);

/* Give SV_ENOMEM if there is no room for a new slab of these bytes. Else *ample_p is the largest
 * slab that would not come near a limit. */
int sv_budget_check(struct sv_budget budget, uint64_t bytes, uint64_t *ample_p);

/* Make sure that a slab's bytes between two whole huge pages can be written, or give SV_ENOMEM.
 * Near a limit they get their pages at once, so that other processes see them as used. */
int sv_budget_claim(struct sv_budget budget, const struct sv_region *slab, uint64_t from,
                    uint64_t to);

/* heap.c */
void sv_heap_trim(struct sv_transport *transport); /* of the GPU heap */
void sv_heaps_close(struct sv_transport *transport);

/* move.c */
void sv_move_init(struct sv_move *move, const struct sv_move_spec *spec, sv_move_done *done);
void sv_move_start(struct sv_link *link, struct sv_move *move);
void sv_move_end(struct sv_move *move, const struct sv_error *error);
bool sv_moves_report(struct sv_transport *transport);
int sv_move_record(struct sv_link *link, uint32_t type, const void *data, size_t bytes);
void sv_moves_fail(struct sv_link *link);

/* staging.c */
/* Before any other use of the scratch heap, so that the pools lie in one slab: *slab_p. They last
 * as long as the heap. */
int sv_stage_pools_open(struct sv_transport *transport, struct sv_region **slab_p);
void sv_stage(struct sv_move *move);
void sv_stage_resume(struct sv_link *link);

/* copy.c. One end of a copy between local or mapped memory of any kind. */
struct sv_copy_side {
    char *data;
    uint64_t stride;
    bool on_gpu;
    bool pinned; /* host memory that a kernel may be given */
};
/* Whether one side's runs are so short and so many that packing them beats listing them. */
bool sv_runs_short(uint64_t run_bytes, uint64_t rows, uint64_t stride);
/* Between the local side of the stripes, in this region, and other memory. */
struct sv_copy sv_copy_between(const struct sv_region *region, const struct sv_stripes *stripes,
                               const struct sv_copy_side *other, bool outward);

#endif
