/* Collectives on GPU memory, which the calling thread enqueues whole on the group's stream.
 *
 * A *call* is a program (src/kernels/program.h) of constants, so a graph can replay it. The members
 * of a host move bytes among themselves by NCCL or through each other's *rooms* of GPU memory. They
 * signal each other on a *board* of shared, pinned memory, and need no engine for that.
 *
 * Between hosts a call is cut into segments, which pass through a ring of pinned memory:
 *
 *                              for each segment                 for each segment
 *     stream:  begin, signal   combine, copy out, signal        wait, copy in, spread     guard,
 * end |                          |            ^ engine:            '-> compare signatures     '->
 * the rail's round, open
 *
 * The engine learns of a call only when the stream gets there, and makes no CUDA call for it. So a
 * free or a kernel's first launch, which wait for a parked stream, cannot stop its release. While
 * the process has GPU work that does need an engine's CUDA calls, the caller waits in the stream's
 * place.
 *
 * A call fails when a member raises the board's *alarm* for it or for an earlier one, or when a
 * stream finds that the members disagree. Its outputs get NaN, and so do those of all later calls
 * of that pipeline. Each member tells the other hosts by failing its part in those calls' rounds.
 * Members count calls alike, failed or not, so the next one opens a new pipeline. (If a call has
 * failed on some hosts only, the next one fails on all, and the one after it does.) Only replays
 * are beyond counting, and so a pipeline that has been captured is not replaced within its epoch.
 *
 * Threads: calls need the runtime's lock, unless they say otherwise. */
#ifndef SV_PS_COLLECTIVE_PIPELINE_H
#define SV_PS_COLLECTIVE_PIPELINE_H

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>

#include <string.h>

#include "ps/collective/internal.h"
#include "ps/local/local.h"

#define SV_RING_SLOTS 4
#define SV_ROOM_BYTES (64 * SV_MIB)
#define SV_OPENING_ROUNDS                                                                          \
    2 /* they have the first call's number, and the first segments' places                         \
       */

struct sv_call;

/* --- hosts.c: where the members are --- */

/* How the members of a host reach each other. */
enum sv_sharing {
    SV_SHARING_NONE, /* each counts as a host of its own */
    SV_SHARING_ROOMS,
    SV_SHARING_NCCL,
};

/* The members that exchange one part of each segment. One on each host, its holder, has that part
 * of the host's data. A rail has others only where each member has a row, and hosts differ in size.
 */
struct sv_group_rail {
    int count; /* of such rails. The first so many members of a host are their holders */
    int index; /* this member's, or SV_UNSET if it is on none; then the rest is zero */
    int size, own;
    int *ranks;   /* in the group's order */
    int *holders; /* likewise */
    struct sv_sequence *sequence;
};

/* Some members of one host, by rank. A member's index here is its place. */
struct sv_host_team {
    int count;
    int ranks[SV_MAX_HOST_WORKERS], indexes[SV_MAX_HOST_WORKERS];
};

struct sv_group_hosts {
    int count; /* of hosts */
    struct sv_group_seat {
        int host, place;
    } * seats;                /* by index */
    int *rows;                /* the indexes, in the order of packing: each rail's lie together */
    struct sv_host_team team; /* of this member's host */
    int place;
    enum sv_sharing sharing;
    struct sv_group_rail rails[2]; /* by whether each member has a row */
};

/* The members that are on this one's host; it alone if they are too many. */
void sv_group_neighbours(const struct sv_group *group, struct sv_host_team *team);

/* choose is asked once for each host that has several. The caller closes it even after a failure.
 */
typedef enum sv_sharing sv_sharing_chooser(const struct sv_host_team *team, void *context);
int sv_group_hosts_open(struct sv_group *group, sv_sharing_chooser *choose, void *context,
                        struct sv_group_hosts *hosts);
void sv_group_hosts_close(struct sv_group_hosts *hosts);

/* The sequence in which these of the group's members run the rounds of calls. */
int sv_group_call_sequence(struct sv_group *group, const int *ranks, int count,
                           struct sv_sequence **sequence_p);

/* --- board.c: the memory that a host's members share. These need no lock. --- */

struct sv_seat {
    struct sv_program_report report;
    /* The doorbells that its stream waits at, which only its own engine fails. By place:
     * that member has put bytes in this one's room; this one may put bytes in that member's. */
    union sv_doorbell filled[SV_MAX_HOST_WORKERS], vacant[SV_MAX_HOST_WORKERS];
    union sv_doorbell results[SV_RING_SLOTS];
    /* Those that its stream opens for its engine. */
    union sv_doorbell arrival, segments[SV_RING_SLOTS];
    uint64_t raised; /* 0 until it gives the next; the lowest has the best reason */
    struct sv_error why_raised;
};

struct sv_board {
    uint64_t cookie;
    uint64_t alarm; /* the first call that is to fail, or 0 */
    _Alignas(64) struct sv_seat seats[];
};

struct sv_board_name {
    int64_t id;
    uint64_t cookie; /* 0 for no board */
};

/* A board lasts for as long as a process has it. Attaching gives NULL if it is out of reach. */
int sv_board_create(int seats, struct sv_board **board_p, struct sv_board_name *name);
struct sv_board *sv_board_attach(const struct sv_board_name *name);
void sv_board_detach(struct sv_board *board); /* ignores NULL */
uint64_t sv_board_bytes(int seats);

/* Fail this call and all later ones. A member that knows why gives its seat and the reason. Returns
 * whether no alarm had gone so far. */
bool sv_board_raise(struct sv_board *board, uint64_t call, struct sv_seat *seat,
                    const struct sv_error *why);

/* The reason of the member that has raised the earliest alarm, of those that gave one; or NULL. */
const struct sv_error *sv_board_reason(const struct sv_board *board, int seats,
                                       struct sv_error *error);

void sv_seat_release(struct sv_seat *seat); /* fail all that its stream waits at */

/* What a stream or another process may be writing. */
static inline uint64_t sv_board_read(const uint64_t *word)
{
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

static inline bool sv_board_is_due(const struct sv_board *board, uint64_t call)
{
    uint64_t alarm = sv_board_read(&board->alarm);
    return alarm != 0 && alarm <= call;
}

/* --- pipeline.c: what a group's calls share, and its failure --- */

/* Pinned memory for the segments of one call at a time. */
struct sv_ring {
    char *data;
    uint64_t bytes;
    struct sv_region *region;
    struct sv_ring *next; /* smaller, and kept for the calls that have it */
};

enum sv_pipeline_state {
    SV_PIPELINE_OPENING,
    SV_PIPELINE_WORKING,
    SV_PIPELINE_ALARMED,  /* until its stream has passed the calls that are not to fail */
    SV_PIPELINE_RELEASED, /* nothing holds its stream, and its communicator is being aborted */
};

struct sv_watchdog {
    bool is_running;
    pthread_t thread;
    sem_t ending;
    uint64_t look_ms;
    _Atomic bool was_polled; /* since it last looked */
};

struct sv_pipeline {
    /* None of these changes once it is open, so a caller reads them as it enqueues. */
    const struct sv_member *member;
    struct sv_groups *groups;
    struct sv_group_hosts hosts;
    struct sv_board *board;
    struct sv_seat *seat; /* its own */
    struct sv_comm *comm; /* or NULL */
    void *stream;         /* the group's */
    bool has_pinned_board;
    void *room;                       /* NULL unless it may have neighbours */
    void *program_state;              /* and after it, in one allocation, the next */
    char *packed;                     /* for one segment's rows */
    char *rooms[SV_MAX_HOST_WORKERS]; /* by place */
    uint64_t mapped_rooms;            /* a bit for each that is another process's */
    bool shares_process;              /* with another member; or may, until they have met */
    enum sv_waiting waiting;
    uint32_t max_blocks;
    uint64_t base; /* its calls count from 1, and their rounds from one more than this */

    /* With the group's `posting`. */
    struct sv_ring *ring;
    void *fork; /* an event that the stream follows the caller's by */
    void *last; /* an event after each call, by which calls and replays follow each other */
    bool has_capture;
    uint64_t capture;        /* the id of the last one that it has joined */
    void *record_node;       /* of `last`, in that one's graph */
    _Atomic bool is_posting; /* a caller is at work on it, with no call in the list */

    struct sv_group *group; /* NULL once that is closed */
    enum sv_pipeline_state state;
    uint64_t tickets;      /* how many calls have been posted, not counting captures */
    struct sv_call *calls; /* of those, the ones whose tasks have yet to end, in order */
    bool is_captured;
    struct sv_call *captured;    /* between hosts */
    bool has_exchanges;          /* it has had a call that needs the engine */
    struct sv_watchdog watchdog; /* it runs once one of those has been captured */
    uint64_t refusals;           /* of calls, since it failed after a capture */
    int parked_calls;
    enum sv_parked parked;
    struct sv_task *exchange; /* the engine's part in one call, or NULL */
    uint64_t exchanged;       /* the last call that the other hosts have heard of */
    uint64_t progress, active_ns;
    struct sv_inquiry *inquiry; /* who is late, once its stream has waited too long; or NULL */
    const struct sv_error *why; /* of the alarm, once that is known */
    uint64_t explained;         /* the alarm that it is the best reason for */
    bool has_told_others, has_told_program; /* of a failure among replays */
    struct sv_pipeline *prev, *next;
};

/* Have this call fail, and all later ones; with 0, all that its stream has yet to pass. */
void sv_pipeline_raise(struct sv_pipeline *pipeline, uint64_t call, const struct sv_error *why);

/* From any thread: fail all that its stream has yet to pass, since NCCL's results are garbage. */
void sv_pipeline_give_up(void *pipeline);

/* Act on what the board says, as a pass does. Returns whether there was anything. */
bool sv_pipeline_poll(struct sv_pipeline *pipeline);

void sv_pipeline_enter(struct sv_pipeline *pipeline, enum sv_pipeline_state state);
void sv_pipeline_note_parking(struct sv_pipeline *pipeline, int change); /* of parked_calls */

/* Free the pipelines that no pass may free, since a graph could be waiting for the engine. It gives
 * up the lock, and waits for every stream if there are any. So it does nothing while an engine
 * has CUDA calls to make. */
void sv_pipelines_free_spent(struct sv_groups *groups);

/* Append which of the host's members have yet to begin the call that its stream is in, if any. */
void sv_pipeline_blame_late(const struct sv_pipeline *pipeline, struct sv_error *error);

/* --- opening.c: the members' meetings, and a pipeline's memory. Waits give up the lock. --- */

/* Before an epoch's first call: a round in the order of the group's other collectives, where a
 * member that gives host memory is found out. */
int sv_group_meet_on_gpus(struct sv_group *group, const struct sv_call *call);

/* It waits for all members. After a failure the others fail the first call too. */
int sv_pipeline_open(struct sv_pipeline *pipeline);

/* Give it a new ring of at least this size. */
int sv_pipeline_grow_ring(struct sv_pipeline *pipeline, uint64_t bytes);

/* Take it out of the runtime. No thread is in a call of its communicator. */
void sv_pipeline_detach(struct sv_pipeline *pipeline);

/* After that. It waits for every stream of the process, and needs no lock. */
void sv_pipeline_free(struct sv_pipeline *pipeline);

/* --- watchdog.c --- */

int sv_watchdog_start(struct sv_pipeline *pipeline); /* unless it runs */
void sv_watchdog_stop(struct sv_pipeline *pipeline);

/* --- call.c: a call, and its task --- */

/* Each segment is a range of columns, of the one row or of each member's. */
struct sv_segments {
    bool has_rows;
    bool is_flat; /* every member takes part in each round, with its own input and output */
    uint64_t count, columns, slot_bytes;
};

enum sv_call_state {
    SV_CALL_ENQUEUING,
    SV_CALL_ENQUEUED,
    SV_CALL_HALTED, /* NCCL has failed in it, and may use its buffers until the abort returns */
    SV_CALL_LOST,   /* CUDA has, so its stream may never report its end */
};

/* A note's first three words say what the call is. The last points to it, for its own engine. */
#define SV_NOTE_CALL 3

struct sv_call {
    struct sv_operation operation; /* unused if it is captured */
    struct sv_pipeline *pipeline;
    struct sv_collective collective;
    uint64_t *counts;          /* its own copy of the collective's, or NULL */
    struct sv_ordered ordered; /* zeroed unless is_ordered; it owns the model */
    uint64_t note[SV_CALL_NOTE_WORDS];
    uint64_t signature;
    struct sv_segments segments;
    const struct sv_ring *ring;

    char name[SV_GROUP_NAME_BYTES];
    uint64_t ticket, number;
    void *event;
    uint64_t *users[2]; /* of the buffers from sv_alloc or sv_register that it has, or NULL */
    _Atomic enum sv_call_state state;
    bool is_parked, is_told; /* the second: its round has been failed for the others */
    bool has_passed, is_ordered;
    struct sv_call *prev, *next;
};

extern const struct sv_operation_ops sv_call_ops;

/* Work out its note and signature; and what a note says, as "all_reduce (sum) of 8 float32". */
void sv_call_note(struct sv_call *call);
const char *sv_note_format(const struct sv_groups *groups, const uint64_t *note,
                           char text[SV_LAYOUT_TEXT_BYTES]);
const char *sv_call_format(const struct sv_call *call,
                           char text[SV_LAYOUT_TEXT_BYTES]); /* its own */

/* Prefix the error with the call, as that number among the group's. */
void sv_call_describe(const struct sv_call *call, uint64_t number, struct sv_error *error);

struct sv_end sv_call_end(const struct sv_call *call); /* once it is enqueued; needs no lock */

/* End the calls that the stream has passed. Returns whether there were any. */
bool sv_calls_poll(struct sv_pipeline *pipeline);
bool sv_calls_are_pending(const struct sv_pipeline *pipeline);
void sv_call_free(struct sv_call *call); /* one that was captured */

/* --- local.c: moving bytes among the members of a host. These run without the lock. --- */

/* A call that is being written. */
struct sv_script {
    struct sv_writer writer;
    const struct sv_pipeline *pipeline;
    const struct sv_group *group;
    const struct sv_call *call;
    void *stream;
    uint64_t turns; /* at the rooms' slots so far, which is the same on all of the host's members */
    bool must_greet; /* the next is with every neighbour, so that all compare signatures */
    bool has_halted; /* NCCL has failed */
};

/* What goes to one place, and what comes from there. For the member's own, the two are one copy. */
struct sv_swap {
    const char *from;
    char *to;
    uint64_t sent_bytes, received_bytes;
};

/* All the host's members make the same calls, with arrays by place. As in ps/local, a part is the
 * elements of a buffer that fall to one member. */
void sv_local_swap(struct sv_script *script, const struct sv_swap *swaps);

/* Each gets the reduction of its part over all members' inputs, at out. */
void sv_local_combine(struct sv_script *script, const struct sv_comm_part *parts, const char *in,
                      char *out, bool divides);

/* Each gives its part, from `own`, and gets all in their places. */
void sv_local_spread(struct sv_script *script, const struct sv_comm_part *parts, const char *own,
                     char *out);

/* Copy adjacent bytes on this member's own GPU or in its pinned memory. */
void sv_script_copy(struct sv_script *script, void *to, const void *from, uint64_t bytes);

/* --- script.c and segments.c: each kind of call, inside one host and between hosts --- */

/* The bytes of this member's input or output. */
uint64_t sv_collective_bytes(const struct sv_group *group, const struct sv_collective *collective,
                             bool is_output);

/* Without the lock: enqueue the whole call. ticket is 0 for a capture. */
int sv_script_write(struct sv_script *script, uint64_t ticket, enum sv_waiting waiting);

/* Cut count elements, from first on, into parts for the first `holders` places. */
void sv_parts_cut(struct sv_comm_part *parts, int places, int holders, uint64_t first,
                  uint64_t count);

/* Bring some columns of a broadcast from its root to the others of the root's host. */
void sv_script_broadcast(struct sv_script *script, uint64_t first, uint64_t count);

/* Whether each host sends the mean of its terms, since their sum might not fit the type. */
static inline bool sv_collective_sends_mean(const struct sv_collective *collective)
{
    return collective->op == SV_OP_AVG && collective->dtype == SV_FLOAT16;
}

uint64_t sv_segments_packed_bytes(const struct sv_group_hosts *hosts); /* at most */
struct sv_segments sv_segments_cut(const struct sv_group *group, const struct sv_group_hosts *hosts,
                                   const struct sv_collective *collective);
void sv_segments_write(struct sv_script *script);

/* How many elements of a segment this member's rail exchanges: of each row, if there are rows. */
uint64_t sv_segment_rail_count(const struct sv_call *call, uint64_t segment);
char *sv_segment_slot(const struct sv_call *call, uint64_t segment);

/* A flat segment as a collective of host memory. */
struct sv_collective sv_segment_flat(const struct sv_group *group, const struct sv_call *call,
                                     uint64_t segment);

/* --- model.c: a call that has a model --- */

struct sv_segments sv_ordered_cut(const struct sv_ordered *ordered);

/* Without the lock: the guard of its output, and one step of its segment. */
void sv_ordered_guard(struct sv_script *script);
void sv_ordered_copy(struct sv_script *script, bool is_output);

int sv_ordered_define(struct sv_operation *round, const struct sv_call *call,
                      const struct sv_round_frame *frame);

/* post.c, without the lock. Posting takes the item's model over. Refusing counts a call, and fails
 * it for the other members. */
int sv_call_post_ordered(struct sv_group *group, struct sv_ordered *ordered,
                         struct sv_task **task_p);
void sv_call_refuse(struct sv_group *group, const struct sv_error *why);

/* --- exchange.c: the engine's rounds of host memory --- */

/* Begin the exchange of a call that the stream has come to, or take it further. */
bool sv_exchange_poll(struct sv_pipeline *pipeline);
bool sv_exchange_has(const struct sv_pipeline *pipeline, const struct sv_call *call);

/* Fail a call's first round, or a later one of the whole group, for the other members. */
void sv_exchange_abandon(struct sv_group *group, uint64_t number, uint64_t segment,
                         const struct sv_error *why);

/* The segment that the first round of a pipeline's call has. */
static inline uint64_t sv_first_segment(uint64_t call)
{
    return call == 1 ? SV_OPENING_ROUNDS : 0;
}

#endif
