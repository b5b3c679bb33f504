/* What the transport's own files share. */
#ifndef SV_TRANSPORT_INTERNAL_H
#define SV_TRANSPORT_INTERNAL_H

#include <uthash.h>
#include <utlist.h>

#include "src/base/buffer.h"
#include "src/topo/nic.h"
#include "transport/greeting.h"
#include "transport/transport.h"

enum {
    SV_RECORD_SERVE,  /* make this move for me; I cannot reach your region */
    SV_RECORD_SERVED, /* its result */
};

/* Moves that wait for scratch memory. */
struct sv_stage_queue {
    struct sv_move *moves;
    uint32_t pieces; /* in flight */
};

struct sv_link {
    struct sv_transport *transport;
    struct sv_van_link *wire; /* NULL once down */
    const struct sv_van_ops *ops;
    sv_peer_id peer;
    uint8_t greeting[SV_VAN_GREETING_BYTES];
    struct sv_buffer outbox, inbox;
    const struct sv_error *error; /* set from the moment that it is closing, or expiring */
    bool up, closing, mendable, on_loan, unsent;
    uint64_t expires_ns;   /* or 0 */
    struct sv_move *asked; /* the peer is making these */
    uint64_t next_cookie;
    /* This side's moves and the peer's wait apart, or each could hold what the other needs. */
    struct sv_stage_queue stage[2];
    struct sv_link *next, *next_unsent, *next_closing;
};

struct sv_known_region {
    struct sv_region region;
    bool pinned;
    UT_hash_handle hh;
};

struct sv_heap {
    struct sv_slab *slabs;
    struct sv_extent *holes;
    uint64_t bytes;
};

struct sv_transport {
    struct sv_transport_config config;
    const struct sv_log *log;
    sv_peer_id self;
    struct sv_doorman doorman;
    uint64_t quiet_until_ns; /* about refusals */
    struct sv_nic_choice nic;
    struct sv_van *vans[SV_VAN_COUNT];
    char addresses[SV_VAN_COUNT][SV_ADDRESS_BYTES];
    struct sv_runtime *runtime;
    struct sv_poller poller;
    struct sv_link *links, *unsent, *closing;
    int expiring; /* links */
    struct sv_known_region *regions;
    uint64_t last_region_id;
    struct sv_heap heaps[SV_HEAP_COUNT];
    struct sv_move *ended; /* their `done` is due */
    uint64_t staged_bytes;
    bool trim_due;
    uint64_t tidied_ns, tidy_pause_ns;
};

/* link.c */
extern const struct sv_van_events sv_link_events;
/* The van has failed. */
void sv_link_break(struct sv_link *link, const struct sv_error *why);
bool sv_links_reap(struct sv_transport *transport);

/* region.c */
struct sv_region *sv_region_find(struct sv_transport *transport, uint64_t id);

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
void sv_stage(struct sv_move *move);
void sv_stage_resume(struct sv_link *link);

/* copy.c. One end of a copy between local or mapped memory of any kind. */
struct sv_copy_side {
    char *data;
    uint64_t stride;
    bool on_gpu, cold;
    bool pinned; /* host memory that a kernel may be given */
};
/* Whether one side's runs are so short and so many that packing them beats listing them. */
bool sv_runs_short(uint64_t run_bytes, uint64_t rows, uint64_t stride);
struct sv_copy_side sv_copy_side_of(const struct sv_region *region, uint64_t offset,
                                    uint64_t stride);
struct sv_copy sv_copy_between(const struct sv_copy_side *local, const struct sv_copy_side *other,
                               bool outward, uint64_t run_bytes, uint64_t rows);

#endif
