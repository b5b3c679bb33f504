/* ZeroMQ sockets that only holders of the job secret can talk through.
 *
 * Both CURVE key pairs are derived from the job key. A member knows the scheduler by its public
 * key; the scheduler's gate (a ZAP handler) admits the members' public key and no other. */
#ifndef SV_PS_CONTROL_SOCKET_H
#define SV_PS_CONTROL_SOCKET_H

#include <sodium.h>
#include <zmq.h>

#include "ps/control/address.h"

struct sv_key_pair {
    uint8_t public_key[crypto_box_PUBLICKEYBYTES], secret_key[crypto_box_SECRETKEYBYTES];
};

/* One thread at a time may use it. */
struct sv_socket {
    void *context; /* its own, because a context has one gate */
    void *data;    /* ROUTER for the scheduler, DEALER for a member */
    void *monitor;
    void *gate;    /* the scheduler's only */
    unsigned port; /* the scheduler's */
    struct sv_key_pair scheduler, member;
};

/* Start from a zeroed socket. Connecting goes on in the background until something accepts. */
int sv_socket_connect(struct sv_socket *socket, const struct sv_settings *settings,
                      const struct sv_address *address);
int sv_socket_listen(struct sv_socket *socket, const struct sv_settings *settings,
                     const struct sv_address *address, unsigned *port_p);

/* Leaves it zeroed. A scheduler's last messages get a moment to leave. */
void sv_socket_close(struct sv_socket *socket);

/* Sleep until there is a message or an event, wake_fd is written, or timeout_ns has passed, and
 * answer the gate. wake_fd is an eventfd, and is reset. The socket may be closed. */
void sv_socket_wait(struct sv_socket *socket, int wake_fd, uint64_t timeout_ns);

/* The next ZMQ_EVENT_ and its value, or 0 if there is none. A forked child closes the connections
 * whose events have been read. */
int sv_socket_event(struct sv_socket *socket, int *value_p);

void sv_key_pair_derive(const struct sv_settings *settings, enum sv_role role,
                        struct sv_key_pair *pair);

#endif
