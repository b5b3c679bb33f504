/* What the files of ps/node share. */
#ifndef SV_PS_NODE_INTERNAL_H
#define SV_PS_NODE_INTERNAL_H

#include <pthread.h>

#include "ps/channel/channel.h"
#include "ps/checkpoint/checkpoint.h"
#include "ps/collective/collective.h"
#include "ps/node/node.h"
#include "ps/store/server/server.h"

struct sv_node {
    struct sv_member member;
    struct sv_channel_table *channels;
    struct sv_store *store;
    struct sv_tasks *tasks;
    struct sv_groups *groups;
    struct sv_checkpoint_client *checkpoints;
    struct sv_embedded *embedded; /* or NULL */
};

struct sv_server {
    struct sv_member member;
    struct sv_channel_table *channels;
    struct sv_store_server *store;
    struct sv_checkpoint_server *checkpoints;

    /* When it ends: see server.c. */
    struct sv_module module;
    bool review_is_due;
    bool is_ousted;                 /* the scheduler has declared this server lost */
    struct sv_member_event vacancy; /* what the scheduler said when the last worker went */
    uint64_t end_at_ns;             /* once all are gone, unless one comes back */
    const struct sv_error *failure; /* fixed once it has ended */
    pthread_mutex_t end_mutex;      /* guards only has_ended */
    pthread_cond_t end_cond;
    bool has_ended;
};

/* embedded.c. Open the server and the scheduler that the worker of these options embeds, while
 * open_worker runs with the options that it should take. *embedded_p is set before that, unless
 * there is nothing to embed, and is the caller's to close even after a failure. */
int sv_embedded_open(const struct sv_node_opts *opts,
                     int (*open_worker)(void *context, const struct sv_node_opts *opts),
                     void *context, struct sv_embedded **embedded_p);

/* The barrier of a recovery. It fails with SV_EPEERLOST if the embedded server has been dropped,
 * since only a restart of this process brings that back. embedded may be NULL. */
int sv_embedded_await_recovery(const struct sv_embedded *embedded, struct sv_control *control,
                               sv_peer_id cause, uint64_t *epoch_p);

/* These ignore NULL. Watching has it hear the worker's events, which tell whether the job is
 * failing. The others are as sv_node_end_embedded, and as sv_node_close for a worker that has left.
 */
void sv_embedded_watch(struct sv_embedded *embedded, const struct sv_member *worker);
void sv_embedded_end(struct sv_embedded *embedded, bool wait);
void sv_embedded_close(struct sv_embedded *embedded);

#endif
