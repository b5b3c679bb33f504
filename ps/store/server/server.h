/* The built-in server: what its files share. All of it is under the transport's lock.
 *
 * A round gathers one post from each writer of its context. Once it has them all it is planned
 * into cells, boxes that the same operands cover, and the cells are cut into chunks. A chunk
 * fetches what cannot be mapped into scratch memory, reduces in rank order, and writes the result
 * to every receiver. A pull is a round of one post, whose input is a stored version.
 *
 * Invariants:
 * - Every post is answered exactly once, and only when nothing is using its buffers.
 * - A round that fails before all its writers have posted stays, to tell the late ones why.
 * - Scratch memory in use is bounded by the window and two chunks a lane, whatever the size of the
 *   tensors. Those two are what keeps a lane going while another has filled the window. */
#ifndef SV_PS_STORE_SERVER_SERVER_H
#define SV_PS_STORE_SERVER_SERVER_H

#include <pthread.h>
#include <shardvan/service.h>
#include <stdatomic.h>
#include <uthash.h>
#include <utlist.h>

#include "ps/channel/hub.h"
#include "ps/memory/memory.h"
#include "ps/peer/protocol.h"
#include "src/base/index.h"
#include "src/kernels/reduce.h"

/* Rounds that are ready. They start in order, but need not end so. */
struct sv_lane {
    uint64_t id;
    struct sv_block_round *ready;
    uint32_t chunks;   /* in flight */
    uint64_t contexts; /* that use it */
    bool active;
    struct sv_lane *prev, *next; /* while active */
    UT_hash_handle hh;
};

/* A worker, as the server sees it. */
struct sv_client {
    sv_peer_id peer;
    struct sv_link *link;              /* NULL before its first record, and until it resumes */
    uint64_t generation, resume_by_ns; /* of the last RESUME; the deadline of the next, or 0 */
    uint64_t incarnation, first_epoch; /* in which it may still post */
    const struct sv_error *why_unlinked, *why_gone, *why_later;
    bool departed, gone; /* by the scheduler's word; and for this server */
    bool left_in_order;
    struct sv_post *posts; /* not yet answered */
    struct sv_index posts_by_request_id;
    struct sv_pin *pins; /* by request id */
    struct sv_lane pulls;
    UT_hash_handle hh;
};

/* This server's part of one tensor in one version. */
struct sv_stored {
    struct sv_context *tensor;
    struct sv_allocation *memory;
    struct sv_progress progress;
    UT_hash_handle hh;
};

struct sv_version {
    uint64_t number;
    uint64_t blocks_written;
    uint32_t rounds;          /* that read or write it */
    bool listed;              /* as committed or being written; else it goes with its last round */
    struct sv_stored *shards; /* by tensor */
    struct sv_version *prev, *next;
};

struct sv_pin {
    uint64_t request_id;
    uint64_t above; /* it waits for a version newer than this */
    uint64_t floor; /* then this version and later ones stay; 0 while it waits */
    struct sv_client *client;
    struct sv_context *context;
    struct sv_pin *prev, *next;
    UT_hash_handle hh;
};

/* One part of a tensor's optimizer state. Its elements lie as those of a shard do. */
struct sv_state {
    struct sv_allocation *memory; /* NULL while it is all zeros */
    struct sv_allocation *next;   /* what a step or an assign writes; NULL before the first */
    uint64_t next_round;          /* the uncommitted round that has written there; or 0 */
};

struct sv_context {
    /* What every post needs comes first, to share a cache line. */
    uint64_t id;
    uint64_t rounds; /* that point to it */
    int world, writer_count;
    int32_t *writers; /* NULL for all of the job's workers */
    struct sv_lane *lane;
    struct sv_context *set; /* which has the versions; by default, the context itself */
    uint32_t keep;
    enum sv_dtype dtype;

    uint64_t shard_bytes, lease_ms;
    struct sv_rule rule;
    struct sv_state states[SV_PART_COUNT]; /* from SV_PART_MASTER */
    struct sv_context *owner;              /* if it stands for a part of that tensor's state */
    int part;
    uint64_t last_assign; /* of that part, that has committed */
    char *name;
    struct sv_allocation *spare; /* the shard that was dropped last, for the next */
    uint64_t *forgone;           /* by writer: the last round that it has given up; NULL for none */
    struct sv_version *committed; /* oldest first */
    uint32_t committed_count;
    struct sv_version *writing;
    struct sv_pin *pins;
    struct sv_block_round *parked; /* pulls of versions to come, and pushes that wait for readers */
    uint64_t lease_ends_ns;        /* while a push is parked */
    bool stirred;                  /* what waits on it should be tried again */
    struct sv_context *prev, *next; /* while stirred */
    struct sv_context *prev_of_all, *next_of_all;
    struct sv_family *family;               /* NULL once it has been deleted */
    struct sv_context *prev_kin, *next_kin; /* in its family, or among the server's deleted */
    struct sv_context *tensors;             /* of a set, until they are deleted */
    struct sv_context *prev_in_set, *next_in_set;
    uint64_t dependents; /* shards and other contexts that point to it */
};

static inline bool sv_context_has_part(const struct sv_context *tensor, int part)
{
    return sv_part_name(&tensor->rule, tensor->dtype, part) != NULL;
}

struct sv_post {
    uint64_t request_id;
    struct sv_client *client;
    struct sv_link *link; /* that it came over */
    struct sv_block_round *round;
    struct sv_post_record *record;
    char *in_payload, *out_payload;
    uint64_t taken_bytes, given_bytes;
    uint32_t moves; /* in flight on its buffers */
    bool answered;
    struct sv_post *prev, *next;
};

/* Where a cell's first element lies for one input or output. */
struct sv_site {
    struct sv_post *post;     /* NULL for a stored version */
    const struct sv_key *key; /* if it takes a move to get there; else NULL */
    char *base;               /* if it does not */
    uint64_t offset, strides[SV_MAX_AXES];
    enum sv_dtype dtype;
};

/* Runs of adjacent elements, repeated along the axes that could not be merged into them. */
struct sv_cell {
    uint64_t run, sizes[SV_MAX_AXES];     /* 1 for a merged axis */
    uint64_t row_axis, planes;            /* the longest axis, and the product of the others */
    uint64_t at_plane, at_row, at_column; /* where the next chunk begins */
    uint32_t in_count, out_count;
    bool mapped;   /* no site takes a move */
    bool by_gpu;   /* one takes a move that is a copy by a GPU of this host */
    bool by_cores; /* one takes any other move, which keeps cores busy */
    struct sv_cell *prev, *next;
    struct sv_site sites[]; /* inputs in rank order, then outputs */
};

static inline uint32_t sv_cell_sites(const struct sv_cell *cell)
{
    return cell->in_count + cell->out_count;
}

/* Whole rows of a cell, or a part of one row. */
struct sv_cell_step {
    uint64_t rows, run;
};

/* One site of a cell, for one chunk. */
struct sv_part {
    struct sv_move move;
    struct sv_chunk *chunk;
    uint64_t offset;          /* of the chunk's first element, in the site */
    struct sv_region *region; /* where this server has the bytes of a site that is not mapped */
    uint64_t local_offset, local_stride;
    bool reduced; /* it is an operand of the reduction */
};

struct sv_chunk {
    struct sv_block_round *round;
    const struct sv_cell *cell;
    uint64_t rows, run, window_bytes;
    struct sv_allocation *slots;
    uint32_t moves;
    bool delivering;
    struct sv_fence fence;
    struct sv_reducing reducing;
    struct sv_part parts[]; /* and after them, room for an operand each and one more */
};

struct sv_block_round {
    struct sv_round_id id;
    struct sv_server *server;
    struct sv_context *context;
    const struct sv_post *first_post; /* the others must agree with it */
    uint64_t since_ns;
    bool is_pull, gathering;
    int slot_count, seen_count;
    struct sv_post **posts; /* by writer */
    bool *seen;             /* by writer: it has posted or abandoned */
    struct sv_lane *lane;
    struct sv_version *version;
    const struct sv_allocation *shard; /* of that version, or a part of the state */
    const struct sv_allocation
        *last_shard; /* what a step starts from; it stays until a later commit */
    bool uses_state;
    struct sv_cell *cells, *cutting;
    uint32_t chunks, kernels; /* in flight; a kernel runs on the GPU or the thread budget */
    bool failed;
    struct sv_fault *fault;
    size_t fault_bytes;
    struct sv_block_round **queue; /* the list that prev and next are in, if any */
    struct sv_block_round *prev, *next, *prev_of_all, *next_of_all;
};

/* Whether the outputs of its block will not fit in the caches. */
static inline bool sv_block_round_outgrows_cache(const struct sv_block_round *round)
{
    const struct sv_post_record *terms = round->first_post->record;
    return terms->is_bulk || terms->range.count * sv_dtype_size(terms->dtype) >= 2 * SV_MIB;
}

struct sv_known_update {
    char name[SV_MAX_UPDATE_NAME_BYTES + 1];
    int (*run)(void *context, const struct sv_step *step);
    void *context;
};

/* What one chunk's step needs while it runs. */
struct sv_step_plan {
    struct sv_stepping stepping;
    const char *tensor;
    struct sv_optimizer optimizer;
    const struct sv_known_update *update;
    atomic_int result; /* any that the update returned, other than 0 */
};

struct sv_server {
    struct sv_member member;
    struct sv_hub hub;
    struct sv_client *clients; /* by peer */
    int clients_gone;
    uint64_t first_epoch; /* the latest of the clients' */
    uint64_t end_at_ns;   /* once all are gone, unless one comes back */
    bool is_ousted;       /* the scheduler has declared this server lost */
    const struct sv_error
        *failure;               /* that, or the loss of the scheduler; fixed once it has ended */
    bool orphaned;              /* the scheduler is gone */
    uint64_t orphaned_until_ns; /* and from then on, workers that have never come count as gone */
    uint64_t review_at_ns;      /* the first of that and the clients' deadlines */
    struct sv_context *contexts, *stirred;
    struct sv_context *deleted; /* until nothing points to them */
    struct sv_index families;   /* by claim */
    struct sv_block_round *rounds;
    struct sv_index contexts_by_id, gathering_by_id;
    uint64_t rounds_done, rounds_failed;
    bool review_rounds; /* once for all that a pass has heard of */
    struct sv_lane *lanes, *active;
    uint64_t window_used;
    uint64_t kernels_launched;
    struct sv_known_update *updates; /* up to one with no function */
    uint64_t state_rounds;           /* that use optimizer state */
    struct sv_errand *errands;       /* the first may be running */
    struct sv_errand *staged;
    struct sv_checkpoint *loading; /* the manifest, between the windows of a load */
    pthread_mutex_t end_mutex;     /* guards only `ended` */
    pthread_cond_t end_cond;
    bool ended;
};

/* client.c. Finding gives NULL if nothing has been heard from or of it. */
struct sv_client *sv_client_find(const struct sv_server *server, sv_peer_id peer);
/* The sender of a record, if it may use this link. A HELLO or RESUME needs no more than this. */
int sv_client_admit(struct sv_server *server, struct sv_link *link, uint32_t type, const void *data,
                    size_t bytes, struct sv_client **client_p);
/* It will post in no earlier epoch, for the reason that the last error gives. */
void sv_client_skip_to(struct sv_server *server, struct sv_client *client, uint64_t epoch);
void sv_client_lose_link(struct sv_server *server, struct sv_link *link); /* with the last error */
/* For a request that is no post; with the last error, unless status is SV_OK. */
void sv_client_answer(struct sv_client *client, uint64_t request_id, int status, uint64_t version);
void sv_client_reply(struct sv_client *client, uint64_t request_id, uint64_t version,
                     const void *payload, size_t bytes);
bool sv_clients_poll(struct sv_server *server);
void sv_clients_free(struct sv_server *server);

/* context.c */
int sv_context_declare(struct sv_server *server, const void *data, size_t bytes);
struct sv_context *sv_context_find(struct sv_server *server, uint64_t id);
bool sv_context_is_deleted(struct sv_server *server, uint64_t id);
int sv_context_slot(const struct sv_context *context, sv_peer_id peer); /* -1 if it is no writer */
sv_peer_id sv_context_writer(const struct sv_context *context, int slot);
void sv_contexts_delete(struct sv_server *server, uint64_t claim); /* and a set's tensors */
bool sv_contexts_reap(struct sv_server *server); /* free the deleted that are no longer in use */
void sv_contexts_free(struct sv_server *server);

/* post.c */
int sv_post_read(struct sv_server *server, struct sv_client *client, const void *data, size_t bytes,
                 struct sv_post **post_p);
struct sv_post *sv_post_find(const struct sv_client *client,
                             uint64_t request_id); /* if unanswered */
void sv_post_answer(struct sv_post *post);
void sv_post_free(struct sv_post *post); /* answered or not; takes NULL */

/* round.c. A round may be freed by any call that begins, fails or settles it. */
int sv_block_round_take_post(struct sv_server *server, struct sv_client *client, const void *data,
                             size_t bytes);
int sv_block_round_take_abandon(struct sv_server *server, struct sv_client *client,
                                const void *data, size_t bytes);
int sv_block_rounds_forgo(struct sv_server *server, struct sv_client *client,
                          struct sv_context *set, const struct sv_note *note);
void sv_block_round_enqueue(struct sv_block_round *round,
                            struct sv_block_round **queue); /* NULL for none */
void sv_block_round_begin(struct sv_block_round *round);
void sv_block_round_note_failure(struct sv_block_round *round); /* with the last error */
void sv_block_round_fail(struct sv_block_round *round);         /* the same, and settle */
void sv_block_round_settle(struct sv_block_round *round);       /* answer whoever can be answered */
void sv_block_rounds_review(struct sv_server *server);          /* after a worker has gone */
void sv_block_rounds_end(struct sv_server *server, const struct sv_context *deleted);
void sv_block_rounds_free(struct sv_server *server);

/* plan.c */
int sv_block_round_plan(struct sv_block_round *round);

/* cursor.c. A step begins at the cell's cursor, and has at most `elements`. */
struct sv_cell_step sv_cell_next_step(const struct sv_cell *cell, uint64_t elements);
uint64_t sv_cell_offset(const struct sv_cell *cell, const struct sv_site *site); /* of the cursor */
bool sv_cell_advance(struct sv_cell *cell,
                     struct sv_cell_step step); /* whether that was the last */

/* cut.c. Returns whether it started anything. */
bool sv_chunks_start(struct sv_server *server);

/* chunk.c. Takes the chunk over. */
void sv_chunk_run(struct sv_chunk *chunk);

/* version.c */
int sv_version_acquire(struct sv_block_round *round);               /* SV_EAGAIN: park the round */
struct sv_version *sv_version_newest(const struct sv_context *set); /* committed; or NULL */
struct sv_allocation *sv_version_shard(const struct sv_version *version,
                                       const struct sv_context *tensor);
void sv_version_put(struct sv_server *server, struct sv_context *set, struct sv_version *version);
/* Make this the version being written. A tensor's shard is taken over; a set has none. */
int sv_version_adopt(struct sv_server *server, struct sv_context *context, uint64_t number,
                     const struct sv_progress *progress, struct sv_allocation **shard_p);
void sv_version_recall(struct sv_server *server, struct sv_client *client,
                       struct sv_context *context, const struct sv_note *note);
void sv_version_confirm(struct sv_server *server, struct sv_context *set,
                        uint64_t number); /* it is whole on every server */
void sv_version_commit(struct sv_server *server, struct sv_client *client,
                       struct sv_context *context, const struct sv_note *note);
int sv_pin_open(struct sv_server *server, struct sv_client *client, struct sv_context *context,
                const struct sv_note *note);
void sv_pin_close(struct sv_server *server, struct sv_pin *pin); /* with the last error */
void sv_context_stir(struct sv_server *server, struct sv_context *context);
bool sv_versions_poll(struct sv_server *server);
void sv_versions_remove(struct sv_server *server, struct sv_context *tensor); /* its shards */
void sv_versions_free(struct sv_context *context);

/* state.c. Reaching a part gives it memory, of zeros, if it has none. */
int sv_updates_read(struct sv_server *server, const struct sv_node_opts *opts);
int sv_part_alloc(struct sv_server *server, const struct sv_context *tensor, int part,
                  struct sv_allocation **block_p);
int sv_state_reach(struct sv_server *server, struct sv_context *tensor, int part);
int sv_state_acquire(struct sv_block_round *round); /* if it needs any */
int sv_state_check_not_lost(const struct sv_server *server, const struct sv_context *tensor,
                            int part);
void sv_state_commit(struct sv_context *context, uint64_t number); /* a tensor, or a part */
/* Add the step, or the master weights as the spare output, to a push's reduction. */
void sv_state_describe(const struct sv_chunk *chunk, struct sv_operand *spare,
                       struct sv_step_plan *plan, struct sv_reduction *reduction);
int sv_state_check_step(const struct sv_server *server,
                        struct sv_step_plan *plan); /* once it has run */

/* errand.c. Cancelling answers with the last error; request id 0 stands for all of the client's. */
int sv_errand_take(struct sv_server *server, struct sv_client *client, const void *data,
                   size_t bytes);
void sv_errands_cancel(struct sv_server *server, const struct sv_client *client,
                       uint64_t request_id);
void sv_errands_note_change(struct sv_server *server); /* to the state, which spoils a save */
void sv_errand_explain(const struct sv_server *server, const struct sv_client *client,
                       uint64_t request_id);
bool sv_errands_poll(struct sv_server *server);
void sv_errands_free(struct sv_server *server);

/* report.c */
sv_role_report sv_server_report;

/* explain.c */
void sv_block_round_explain(const struct sv_block_round *round); /* adds to the last error */
void sv_server_explain(struct sv_server *server, struct sv_client *client,
                       const struct sv_note *question);

#endif
