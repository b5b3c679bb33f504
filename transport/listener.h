/* A listening socket, and the connections that it has accepted whose hello has yet to arrive.
 *
 * A hello is a van's first message, which holds the handshake. A van sees a connection only once
 * all of that has arrived, so a stranger costs one descriptor for a while and nothing else. When
 * all places are taken, the oldest connection makes way for the next once it has had 200 ms to send
 * its hello. Until then newcomers wait in the kernel's queue, so many members that connect at once
 * are slowed and not refused. */
#ifndef SV_TRANSPORT_LISTENER_H
#define SV_TRANSPORT_LISTENER_H

#include "transport/van.h"

#define SV_LISTENER_MAX_PENDING 128 /* each takes a descriptor */
#define SV_LISTENER_HELLO_BYTES 80

struct sv_listener;

struct sv_listener_config {
    const struct sv_log *log;
    uint64_t opening;   /* the first bytes of every hello */
    size_t hello_bytes; /* at most SV_LISTENER_HELLO_BYTES */
    /* Takes the socket, which does not block. */
    void (*accepted)(struct sv_van *van, int socket, const void *hello);
    struct sv_van *van;
};

/* Takes socket. The caller closes *listener_p even after a failure. The van's epoll set gets an
 * event whose data is the listener whenever sv_listener_serve has work. */
int sv_listener_open(const struct sv_listener_config *config, int socket,
                     struct sv_listener **listener_p);
void sv_listener_serve(struct sv_listener *listener);
void sv_listener_close(struct sv_listener *listener); /* ignores NULL */

#endif
