/* A server's share of a save or load. The engine gathers the memory under the lock, a thread of the
 * errand's own does the file work without it, and the engine answers.
 *
 * A load is staged in new memory, and adopted by a later errand once every server has staged its
 * share. So a checkpoint that is at fault changes nothing. */
#ifndef SV_PS_STORE_SERVER_ERRAND_H
#define SV_PS_STORE_SERVER_ERRAND_H

#include "ps/checkpoint/checkpoint.h"
#include "ps/store/server/server.h"

struct sv_cargo {
    const struct sv_errand_entry *entry;
    struct sv_context *context;                 /* NULL in a check */
    struct sv_saved saved;                      /* with its elements on one axis */
    struct sv_version *version;                 /* that a save holds */
    struct sv_allocation *parts[SV_PART_COUNT]; /* a save borrows them; a staging owns them */
};

struct sv_errand {
    struct sv_server *server;
    struct sv_client *client; /* NULL once it has been answered */
    struct sv_errand_record *record;
    const char *folder;               /* the first of the record's strings */
    struct sv_checkpoint *checkpoint; /* that it reads; the thread opens it, unless it was kept */
    void *stream;                     /* with a GPU */
    bool started;
    pthread_t thread;
    atomic_bool stopped;
    atomic_uint_least64_t done_bytes;
    uint64_t reported_bytes, report_at_ns; /* of progress: the last report, and the next */
    /* The thread's, until it has finished. */
    bool finished;
    const struct sv_error *error;
    int status;
    char *receipt;
    struct sv_errand *prev, *next;
    struct sv_cargo cargo[]; /* by entry */
};

/* errand_io.c: the thread. */
void *sv_errand_run(void *errand);

#endif
