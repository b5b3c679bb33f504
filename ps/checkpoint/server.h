/* A server's share of saves and loads. It runs checkpoint requests one at a time. A pass gathers a
 * request's memory under the lock, a thread of the request's own does the file work without it, and
 * a later pass answers.
 *
 * A load is staged in new memory, and adopted by a later request once every server has staged its
 * share. So a checkpoint that is at fault changes nothing. */
#ifndef SV_PS_CHECKPOINT_SERVER_H
#define SV_PS_CHECKPOINT_SERVER_H

#include <pthread.h>
#include <stdatomic.h>

#include "ps/checkpoint/contents.h"
#include "ps/checkpoint/records.h"
#include "ps/store/server/server.h"

enum sv_checkpoint_request_state {
    SV_CHECKPOINT_QUEUED,
    SV_CHECKPOINT_WORKING,  /* its thread runs */
    SV_CHECKPOINT_FINISHED, /* its thread has done the work, and is still to be joined */
    SV_CHECKPOINT_ENDED,    /* it is freed next, unless it holds what it has staged */
};

struct sv_checkpoint_request {
    struct sv_incoming incoming;
    struct sv_checkpoint_server *server;
    sv_peer_id sender;
    enum sv_checkpoint_request_state state;
    atomic_bool is_answered; /* an early answer, as to a cancel, stops the thread */
    struct sv_checkpoint_record *record;
    const char *folder;     /* the first of the record's strings */
    uint64_t state_changes; /* the store's count when a save began */
    pthread_t thread;
    atomic_uint_least64_t done_bytes;
    uint64_t reported_bytes, report_at_ns; /* of the last PROGRESS; and when the next is due */
    struct sv_checkpoint_request *prev, *next;

    /* The thread's, while it works. */
    void *stream;                     /* with a GPU */
    struct sv_checkpoint *checkpoint; /* to read; the thread opens it, unless it was kept */
    const struct sv_error *error;
    char *receipt;
    struct sv_saved *saved;         /* by entry, for a save; with the elements on one axis */
    struct sv_snapshot snapshots[]; /* by entry; zeroed in a check */
};

struct sv_checkpoint_server {
    struct sv_module module;
    const struct sv_member *member;
    struct sv_store_server *store;
    struct sv_checkpoint_request *requests; /* only the first may have a thread */
    struct sv_checkpoint_request *staged;
    struct sv_checkpoint *loading; /* the manifest, between the windows of a load */
};

/* server_io.c: the file work, on the request's thread. */
int sv_checkpoint_request_work(struct sv_checkpoint_request *request);

#endif
