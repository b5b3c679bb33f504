/* A listening socket, and the callers that it has accepted whose hello has yet to arrive.
 *
 * A van sees a connection only with a whole hello, so a stranger costs one descriptor for a while
 * and nothing else. When all places are taken, the oldest caller makes way for the next once it
 * has had a moment to speak. Until then newcomers wait in the kernel's queue, so a crowd of members
 * is slowed and not turned away. */
#ifndef SV_TRANSPORT_DOOR_H
#define SV_TRANSPORT_DOOR_H

#include "transport/van.h"

#define SV_DOOR_PLACES 128 /* a worker and a server in one process have four doors */
#define SV_DOOR_HELLO_BYTES 80

struct sv_door;

struct sv_door_config {
    const struct sv_log *log;
    uint64_t opening;   /* the first bytes of every hello */
    size_t hello_bytes; /* at most SV_DOOR_HELLO_BYTES */
    /* Takes the socket, which does not block. */
    void (*enter)(struct sv_van *van, int socket, const void *hello);
    struct sv_van *van;
};

/* Takes listener, even on failure. The van's epoll set gets an event whose data is the door
 * whenever sv_door_serve has work. */
int sv_door_open(const struct sv_door_config *config, int listener, struct sv_door **door_p);
void sv_door_serve(struct sv_door *door);
void sv_door_close(struct sv_door *door); /* ignores NULL */

#endif
