/* Accepting connections, and waiting for their hellos. */
#include "transport/door.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "src/base/fork.h"
#include "transport/events.h"

enum {
    /* At this pace a full queue of the kernel's is worked off within SV_VAN_GREETING_MS. */
    GRACE_MS = 200,
    TICK_MS = 50,
    ACCEPTS_PER_TURN = 16,
};

struct caller {
    int socket;
    uint64_t came_ns;
    size_t bytes;
    uint64_t hello[SV_DOOR_HELLO_BYTES / sizeof(uint64_t)];
    struct caller *prev, *next;
};

struct sv_door {
    struct sv_door_config config;
    int events, listener;
    struct sv_ticker ticker;
    bool listening;
    bool starved, warned;   /* of descriptors: since the last tick, and since the last accept */
    struct caller *callers; /* oldest first */
    unsigned count;
};

/* Returns its socket. */
static int release(struct sv_door *door, struct caller *caller)
{
    int socket = caller->socket;
    epoll_ctl(door->events, EPOLL_CTL_DEL, socket, NULL);
    DL_DELETE(door->callers, caller);
    door->count--;
    free(caller);
    return socket;
}

static void drop(struct sv_door *door, struct caller *caller, const char *why)
{
    sv_log(door->config.log, SV_LOG_DEBUG, "dropped a %s connection: %s",
           sv_van_name(door->config.van->ops->kind), why);
    int socket = release(door, caller);
    shutdown(socket, SHUT_RDWR); /* a child that has just been forked may hold it too */
    close(socket);
}

/* A plain recv also discards any descriptors that come with the bytes. */
static void hear(struct sv_door *door, struct caller *caller)
{
    const struct sv_door_config *config = &door->config;
    ssize_t got = recv(caller->socket, (char *)caller->hello + caller->bytes,
                       config->hello_bytes - caller->bytes, 0);
    if (got < 0 && (errno == EAGAIN || errno == EINTR))
        return;
    caller->bytes += got > 0 ? (size_t)got : 0;
    if (got <= 0) {
        drop(door, caller, "it closed without a greeting");
    } else if (caller->bytes >= sizeof(config->opening) && caller->hello[0] != config->opening) {
        drop(door, caller, "it is not shardvan");
    } else if (caller->bytes == config->hello_bytes) {
        struct caller whole = *caller;
        config->enter(config->van, release(door, caller), whole.hello);
    }
}

static bool oldest_has_waited(const struct sv_door *door, uint64_t ms)
{
    return door->callers != NULL && sv_now_ns() - door->callers->came_ns >= ms * SV_NS_PER_MS;
}

static bool has_room(const struct sv_door *door)
{
    return !door->starved && (door->count < SV_DOOR_PLACES || oldest_has_waited(door, GRACE_MS));
}

static void starve(struct sv_door *door, int errnum)
{
    if (oldest_has_waited(door, GRACE_MS)) {
        drop(door, door->callers, "its descriptor is needed");
        return;
    }
    (void)sv_fail_errno(errnum, "cannot accept a %s link (see ulimit -n)",
                        sv_van_name(door->config.van->ops->kind));
    sv_log(door->config.log, door->warned ? SV_LOG_DEBUG : SV_LOG_WARN, "%s", sv_last_error());
    door->starved = door->warned = true;
}

static void take_callers(struct sv_door *door)
{
    for (int i = 0; i < ACCEPTS_PER_TURN && has_room(door); i++) {
        int socket = sv_private_accept(door->listener);
        if (socket < 0) {
            if (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS)
                starve(door, errno);
            return;
        }
        struct caller *caller = malloc(sizeof(*caller));
        if (caller == NULL || !sv_epoll_add(door->events, socket, caller)) {
            starve(door, errno);
            free(caller);
            close(socket);
            return;
        }
        *caller = (struct caller){ .socket = socket, .came_ns = sv_now_ns() };
        DL_APPEND(door->callers, caller);
        door->count++;
        door->warned = false;
        hear(door, caller);
        if (door->count > SV_DOOR_PLACES)
            drop(door, door->callers, "too many have sent no greeting");
    }
}

/* A listener that is not served stays readable, so it has to rest until there is room. */
static void adjust(struct sv_door *door)
{
    bool listening = has_room(door);
    struct epoll_event event = { .events = listening ? EPOLLIN : 0, .data.ptr = &door->listener };
    if (listening != door->listening)
        epoll_ctl(door->events, EPOLL_CTL_MOD, door->listener, &event);
    door->listening = listening;
    sv_ticker_set(&door->ticker, door->callers != NULL || door->starved ? TICK_MS : 0);
}

void sv_door_serve(struct sv_door *door)
{
    /* Room for all, so that none is dropped with its hello unread. */
    struct epoll_event events[SV_DOOR_PLACES + 2];
    int count = epoll_wait(door->events, events, SV_COUNT_OF(events), 0);
    bool knocked = false;
    for (int i = 0; i < count; i++) {
        if (events[i].data.ptr == &door->listener)
            knocked = true;
        else if (events[i].data.ptr != &door->ticker)
            hear(door, events[i].data.ptr);
        else if (sv_ticker_take(&door->ticker))
            door->starved = false;
    }
    while (oldest_has_waited(door, SV_VAN_GREETING_MS))
        drop(door, door->callers, "it sent no greeting in time");
    if (knocked)
        take_callers(door);
    adjust(door);
}

int sv_door_open(const struct sv_door_config *config, int listener, struct sv_door **door_p)
{
    struct sv_door *door = malloc(sizeof(*door));
    if (door == NULL) {
        close(listener);
        return sv_fail_memory();
    }
    *door = (struct sv_door){ .config = *config,
                              .listener = listener,
                              .listening = true,
                              .events = epoll_create1(EPOLL_CLOEXEC) };
    if (!sv_ticker_open(&door->ticker, door->events) ||
        !sv_epoll_add(door->events, listener, &door->listener) ||
        !sv_epoll_add(config->van->fd, door->events, door)) {
        int status = sv_fail_errno(errno, "cannot watch its listener (see ulimit -n)");
        sv_door_close(door);
        return status;
    }
    *door_p = door;
    return SV_OK;
}

void sv_door_close(struct sv_door *door)
{
    if (door == NULL)
        return;
    while (door->callers != NULL)
        drop(door, door->callers, "this node is closing");
    close(door->listener);
    sv_close_fd(door->ticker.fd);
    sv_close_fd(door->events);
    free(door);
}
