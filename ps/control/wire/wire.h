/* The control protocol: one JSON object in each ZeroMQ message, told apart by "type".
 *
 * A member's request has an "id", and gets one "reply" with that id and either results or "error".
 *     join     version, role, rank, workers, servers, attach, host, pid, heartbeat_ms, card -> rank
 *     barrier  number, arrival, cause -> epoch
 *     put      key, value
 *     get      key -> value
 *     unset    key
 *     claim    kind, name, definition, spec, set, ranks, bytes, spread, stored
 *              -> claim, first_server
 *     find     kind and name, or claim -> claim, first_server, set, name, spec
 *     list     set, after -> tensors (each as from find), after, more
 *     delete   claim -> last                   whether no other worker has yet to delete it
 *     failed                                   its program has; there is no reply
 *     leave
 * Join, barrier, get and find may have to wait. "expire" (id, after_ms) asks for their reply now:
 * an error that says who is missing. "ping" is answered by "pong". Unasked, there come:
 *     welcome  heartbeat_ms                    the join is accepted
 *     roster   world, job_workers, barriers, epoch, and the cards of workers and servers
 *     gone     peer, in_order, how
 *     recover  peer, cause, epoch              it waits at a barrier that begins at least that one
 *     epoch    epoch, and peer and card if it begins with that one's return
 *     vacant   stores, failed                  before the "gone" of the job's last worker
 *     deleted  claim                           by all its workers
 *     end      in_order, how                   the scheduler serves this member no longer
 * Anyone with the secret may ask for "status" (version -> scheduler). A "world" and a "member" for
 * each come before the reply. The members get a "question" (for), and each sends a "report" (for)
 * at once and another with its report, which the asker gets with "from" as in "member".
 * Users' text and values travel as base64, since they need not be UTF-8. The "version" of join and
 * the form of an error stay the same in every release. */
#ifndef SV_PS_CONTROL_WIRE_WIRE_H
#define SV_PS_CONTROL_WIRE_WIRE_H

#include <jansson.h>
#include <netinet/in.h>
#include <sodium.h>
#include <zmq.h>

#include "src/base/settings.h"

#define SV_WIRE_VERSION 4
#define SV_WIRE_MAX_BYTES (1 << 20) /* of a request */

/* Bytes or text as a JSON value. NULL if memory is short. */
json_t *sv_wire_from_bytes(const void *data, size_t bytes);
json_t *sv_wire_from_text(const char *text);

/* And back, with a zero byte after them; free the result. NULL, and an error, on failure. */
char *sv_wire_to_bytes(const json_t *value, size_t *bytes_p);

/* How many bytes that would give, if the value is well formed. */
size_t sv_wire_bytes(const json_t *value);

/* The last error as a JSON value, and back. The second returns its status. */
json_t *sv_wire_from_error(void);
int sv_wire_to_error(const json_t *value);

/* A message's field; 0 or "" if it has none. */
json_int_t sv_wire_int(const json_t *message, const char *field);
const char *sv_wire_string(const json_t *message, const char *field);
bool sv_wire_is(const json_t *message, const char *type);

/* Takes message, which may be NULL. Returns its text to free, or NULL if memory is short. */
char *sv_wire_dump(json_t *message);

/* ---- Addresses ---- */

#define SV_ENDPOINT_BYTES (SV_SETTING_BYTES + 16)

struct sv_address {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    };
    bool loopback;
    bool wildcard; /* it stands for this whole host, which others may know by another address */
    char numeric[SV_SETTING_BYTES]; /* the host alone */
    char text[SV_ENDPOINT_BYTES];   /* "host:port" as the settings have it */
};

/* A name with several addresses gives its first IPv4 one, so that both ends pick the same. */
int sv_address_resolve(const struct sv_settings *settings, struct sv_address *address);

/* The same, for the scheduler to listen at. */
int sv_address_to_listen(const struct sv_settings *settings, struct sv_address *address);

/* Fill in all but the text, from an IPv4 or IPv6 address. */
int sv_address_set(struct sv_address *address, const struct sockaddr *given);

/* The same, for all the addresses of this host. */
int sv_address_set_all(struct sv_address *address);

/* "host:port", with brackets around an IPv6 address. */
void sv_address_format(const char *host, unsigned port, char text[SV_ENDPOINT_BYTES]);

/* Whether what listens there greets as ZeroMQ does. Blocks for a second at most. */
bool sv_address_has_zeromq(const struct sv_address *address);

/* ---- Heartbeats ---- */

/* A clock for measuring a peer's silence. It leaves out time in which its own thread did not run,
 * because then the silence proves nothing. */
struct sv_awake_clock {
    uint64_t now_ns, read_ns;
};

/* For a thread that meant to come back within beat_ns. */
void sv_awake_clock_advance(struct sv_awake_clock *clock, uint64_t beat_ns);

/* The time between heartbeats. */
uint64_t sv_beat_ns(uint64_t heartbeat_ms);

/* ---- Sockets ---- */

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
