/* Accepting connections, and waiting for their hellos. */
#include "transport/listener.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "src/base/fork.h"
#include "transport/events.h"

enum {
    /* How long a pending connection keeps its place when others wait. It is short enough that a
     * full accept queue drains within SV_VAN_HANDSHAKE_MS. */
    GRACE_MS = 200,
    TICK_MS = 50,
    ACCEPTS_PER_TURN = 16,
};

struct connection {
    int socket;
    uint64_t accepted_ns;
    size_t bytes;
    uint64_t hello[SV_LISTENER_HELLO_BYTES / sizeof(uint64_t)];
    struct connection *prev, *next;
};

struct sv_listener {
    struct sv_listener_config config;
    int events, socket;
    struct sv_ticker ticker;
    bool listening;
    bool starved; /* descriptors or memory ran out, so accept nothing until the next tick */
    bool warned;  /* that has been logged as a warning since the last accept */
    struct connection *pending; /* oldest first */
    unsigned count;
};

/* Forget a pending connection, and return its socket. */
static int release(struct sv_listener *listener, struct connection *connection)
{
    int socket = connection->socket;
    epoll_ctl(listener->events, EPOLL_CTL_DEL, socket, NULL);
    DL_DELETE(listener->pending, connection);
    listener->count--;
    free(connection);
    return socket;
}

static void drop(struct sv_listener *listener, struct connection *connection, const char *why)
{
    sv_log(listener->config.log, SV_LOG_DEBUG, "dropped a %s connection: %s",
           sv_van_name(listener->config.van->ops->kind), why);
    int socket = release(listener, connection);
    shutdown(socket, SHUT_RDWR); /* a child that has just been forked may hold it too */
    close(socket);
}

/* A plain recv also discards any descriptors that come with the bytes. */
static void read_hello(struct sv_listener *listener, struct connection *connection)
{
    const struct sv_listener_config *config = &listener->config;
    ssize_t got = recv(connection->socket, (char *)connection->hello + connection->bytes,
                       config->hello_bytes - connection->bytes, 0);
    if (got < 0 && (errno == EAGAIN || errno == EINTR))
        return;
    connection->bytes += got > 0 ? (size_t)got : 0;
    if (got <= 0) {
        drop(listener, connection, "it closed without a greeting");
    } else if (connection->bytes >= sizeof(config->opening) &&
               connection->hello[0] != config->opening) {
        drop(listener, connection, "it is not shardvan");
    } else if (connection->bytes == config->hello_bytes) {
        struct connection whole = *connection;
        config->accepted(config->van, release(listener, connection), whole.hello);
    }
}

static bool oldest_has_waited(const struct sv_listener *listener, uint64_t ms)
{
    return listener->pending != NULL &&
           sv_now_ns() - listener->pending->accepted_ns >= ms * SV_NS_PER_MS;
}

static bool has_room(const struct sv_listener *listener)
{
    return !listener->starved &&
           (listener->count < SV_LISTENER_MAX_PENDING || oldest_has_waited(listener, GRACE_MS));
}

static void starve(struct sv_listener *listener, int errnum)
{
    if (oldest_has_waited(listener, GRACE_MS)) {
        drop(listener, listener->pending, "its descriptor is needed");
        return;
    }
    (void)sv_fail_errno(errnum, "cannot accept a %s link (see ulimit -n)",
                        sv_van_name(listener->config.van->ops->kind));
    sv_log(listener->config.log, listener->warned ? SV_LOG_DEBUG : SV_LOG_WARN, "%s",
           sv_last_error());
    listener->starved = listener->warned = true;
}

static void take_connections(struct sv_listener *listener)
{
    for (int i = 0; i < ACCEPTS_PER_TURN && has_room(listener); i++) {
        int socket = sv_private_accept(listener->socket);
        if (socket < 0) {
            if (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS)
                starve(listener, errno);
            return;
        }
        struct connection *connection = malloc(sizeof(*connection));
        if (connection == NULL || !sv_epoll_add(listener->events, socket, connection)) {
            starve(listener, errno);
            free(connection);
            close(socket);
            return;
        }
        *connection = (struct connection){ .socket = socket, .accepted_ns = sv_now_ns() };
        DL_APPEND(listener->pending, connection);
        listener->count++;
        listener->warned = false;
        read_hello(listener, connection);
        if (listener->count > SV_LISTENER_MAX_PENDING)
            drop(listener, listener->pending, "too many have sent no greeting");
    }
}

/* The socket stays readable until it is served, so it is watched only while there is room. */
static void adjust(struct sv_listener *listener)
{
    bool listening = has_room(listener);
    struct epoll_event event = { .events = listening ? EPOLLIN : 0, .data.ptr = &listener->socket };
    if (listening != listener->listening)
        epoll_ctl(listener->events, EPOLL_CTL_MOD, listener->socket, &event);
    listener->listening = listening;
    sv_ticker_set(&listener->ticker, listener->pending != NULL || listener->starved ? TICK_MS : 0);
}

void sv_listener_serve(struct sv_listener *listener)
{
    /* Room for all, so that none is dropped with its hello unread. */
    struct epoll_event events[SV_LISTENER_MAX_PENDING + 2];
    int count = epoll_wait(listener->events, events, SV_COUNT_OF(events), 0);
    bool has_arrivals = false;
    for (int i = 0; i < count; i++) {
        if (events[i].data.ptr == &listener->socket)
            has_arrivals = true;
        else if (events[i].data.ptr != &listener->ticker)
            read_hello(listener, events[i].data.ptr);
        else if (sv_ticker_take(&listener->ticker))
            listener->starved = false;
    }
    while (oldest_has_waited(listener, SV_VAN_HANDSHAKE_MS))
        drop(listener, listener->pending, "it sent no greeting in time");
    if (has_arrivals)
        take_connections(listener);
    adjust(listener);
}

int sv_listener_open(const struct sv_listener_config *config, int socket,
                     struct sv_listener **listener_p)
{
    struct sv_listener *listener = *listener_p = malloc(sizeof(*listener));
    if (listener == NULL) {
        close(socket);
        return sv_fail_memory();
    }
    *listener = (struct sv_listener){ .config = *config,
                                      .socket = socket,
                                      .listening = true,
                                      .events = epoll_create1(EPOLL_CLOEXEC) };
    if (!sv_ticker_open(&listener->ticker, listener->events) ||
        !sv_epoll_add(listener->events, socket, &listener->socket) ||
        !sv_epoll_add(config->van->fd, listener->events, listener))
        return sv_fail_errno(errno, "cannot watch its listener (see ulimit -n)");
    return SV_OK;
}

void sv_listener_close(struct sv_listener *listener)
{
    if (listener == NULL)
        return;
    while (listener->pending != NULL)
        drop(listener, listener->pending, "this node is closing");
    close(listener->socket);
    sv_close_fd(listener->ticker.fd);
    sv_close_fd(listener->events);
    free(listener);
}
