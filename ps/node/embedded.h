/* The server and the scheduler that a worker runs in its own process, by the setting `embed`.
 *
 * Opening a member returns only when the whole job has joined. So the server opens on a thread
 * while the worker opens, and the first of them to fail interrupts the other. */
#ifndef SV_PS_NODE_EMBEDDED_H
#define SV_PS_NODE_EMBEDDED_H

#include "ps/peer/member.h"

struct sv_embedded;

/* Open what the worker of these options embeds, while open_worker runs with the options that it
 * should take. *embedded_p is set before that, unless there is nothing to embed, and is the
 * caller's to close even after a failure. */
int sv_embedded_open(const struct sv_node_opts *opts,
                     int (*open_worker)(void *context, const struct sv_node_opts *opts),
                     void *context, struct sv_embedded **embedded_p);

/* These ignore NULL, and leave the last error as it is. */

/* Pass on the worker's news, which tell whether the job is failing. */
void sv_embedded_hear(struct sv_embedded *embedded, const struct sv_member_event *news);

/* As sv_node_end_embedded. */
void sv_embedded_end(struct sv_embedded *embedded, bool wait);

/* As sv_node_close, for a worker that has left. */
void sv_embedded_close(struct sv_embedded *embedded);

#endif
