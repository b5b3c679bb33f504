/* A communicator's state, for its two files, and what the rest of ps/local needs of it. */
#ifndef SV_PS_LOCAL_COMM_H
#define SV_PS_LOCAL_COMM_H

#include <semaphore.h>
#include <stdatomic.h>

#include "ps/local/local.h"
#include "ps/local/records.h"

/* How far its thread has come. The communicator may break in any of these. */
enum sv_comm_phase {
    SV_COMM_FORMING,
    SV_COMM_FORMED,
    SV_COMM_ABORTING,
    SV_COMM_ENDED,
};

struct sv_comm {
    struct sv_comm_id id;
    struct sv_local *local; /* NULL once that has closed */
    const struct sv_member *member;
    int size, index; /* how many members it has, and which is this worker */
    struct sv_peer *peers[SV_MAX_HOST_WORKERS];
    void (*changed)(void *owner);
    void (*giving_up)(void *owner);
    bool (*has_failed)(void *owner);
    void *owner;
    _Atomic bool is_captured;
    _Atomic bool
        is_left; /* by its thread after the abort, or by a worker that cannot wait for that */

    /* With the runtime's lock: */
    enum sv_comm_phase phase_seen; /* by the last pass, as is the next */
    bool is_seen_broken;
    const struct sv_error *why_broken;
    uint64_t break_at_ns; /* once a pass has seen why_failed; else SV_NEVER */
    bool is_closed;
    struct sv_comm *next;

    /* Any thread may set each of these once. A pass then breaks the communicator. */
    const struct sv_error *_Atomic why_aborted;
    const struct sv_error *_Atomic why_failed; /* NCCL's, which gives way to news of its cause */
    _Atomic uint64_t abort_at_ns;              /* it only falls */
    sem_t wakeup;                              /* of the thread, after that */

    /* The thread's. It sets the first two before it leaves SV_COMM_FORMING. */
    struct sv_nccl *nccl;
    bool has_formed;
    _Atomic enum sv_comm_phase phase;
    uint64_t unread_since_ns; /* when it first saw an unread departure, or 0 */
    pthread_t thread;
};

/* From any thread: NCCL has failed, with the error that a call has just returned. */
void sv_comm_fail(struct sv_comm *comm);

/* Wait until forming has ended. Unlike sv_comm_await it succeeds if it has broken since. */
int sv_comm_await_forming(struct sv_comm *comm);

bool sv_comm_works(const struct sv_comm *comm);      /* it has formed, and no abort is due */
bool sv_comm_is_forming(const struct sv_comm *comm); /* as far as passes have seen */

/* All of a worker's communicators. */
void sv_comms_hear(struct sv_local *local, const struct sv_event *event);
int sv_comms_take_break(struct sv_local *local, const struct sv_record *record);
bool sv_comms_poll(struct sv_local *local);
bool sv_comms_are_forming(const struct sv_local *local);
void sv_comms_stop_forming(struct sv_local *local); /* and wait for that */
void sv_comms_end(struct sv_local *local);          /* without the lock; passes have ended */

#endif
