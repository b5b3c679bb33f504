/* The life of a tcp link: connecting, hellos, failing and closing. */
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "src/base/fork.h"
#include "transport/inet.h"
#include "transport/tcp/tcp.h"

#define UNREACHABLE                                                                                \
    "; if that process is running, set SHARDVAN_INTERFACE to a network that both hosts are on, "   \
    "or SHARDVAN_PORTS to a range that the firewall leaves open"

static void set_state(struct sv_tcp_link *link, enum sv_tcp_state state)
{
    static const char *const names[] = { "dialing", "asking", "up", "down" };
    sv_assert(state > link->state);
    sv_debug(sv_tcp_van_of(link->base.van)->config.log, "the tcp socket to %s is %s", link->peer,
             names[state]);
    link->state = state;
}

void sv_tcp_watch(struct sv_tcp_link *link, uint32_t events)
{
    if (link->watched == events)
        return;
    struct epoll_event event = { .events = events, .data.ptr = link };
    epoll_ctl(link->base.van->fd, EPOLL_CTL_MOD, link->fd, &event); /* allocates nothing */
    link->watched = events;
}

/* Takes fd, even on failure. */
static int link_open(struct sv_tcp_van *van, int fd, const union sv_inet *peer,
                     enum sv_tcp_state state, struct sv_tcp_link **link_p)
{
    struct sv_tcp_link *link = malloc(sizeof(*link));
    if (link == NULL || !sv_tcp_tune(fd) || !sv_epoll_add(van->base.fd, fd, link)) {
        int rc = sv_fail_errno(errno, "cannot set up a tcp link");
        free(link);
        close(fd);
        return rc;
    }
    memset(link, 0, offsetof(struct sv_tcp_link, message_room));
    link->base.van = &van->base;
    link->state = state;
    link->fd = fd;
    link->watched = EPOLLIN;
    link->deadline_ns = sv_deadline_ns(SV_VAN_HANDSHAKE_MS);
    sv_inet_format(peer, link->peer);
    DL_APPEND(van->live, link);
    sv_ticker_set(&van->ticker, SV_TCP_TICK_MS);
    *link_p = link;
    return SV_OK;
}

static void hang_up(struct sv_tcp_link *link)
{
    if (link->state == SV_TCP_DOWN)
        return;
    set_state(link, SV_TCP_DOWN);
    DL_DELETE(sv_tcp_van_of(link->base.van)->live, link);
    sv_due_remove(&link->base);
    /* A child that has just been forked may hold the socket too; then close does neither. */
    epoll_ctl(link->base.van->fd, EPOLL_CTL_DEL, link->fd, NULL);
    shutdown(link->fd, SHUT_WR);
    /* Closing with input unread resets the connection, which drops what is yet to be sent. */
    recv(link->fd, NULL, INT_MAX, MSG_TRUNC);
    close(link->fd);
}

static void end_transfers(struct sv_tcp_link *link, const char *reason)
{
    struct sv_tcp_frame **lists[] = { &link->reading, &link->written, &link->outbox };
    for (size_t i = 0; i < SV_COUNT_OF(lists); i++)
        while (*lists[i] != NULL)
            sv_tcp_frame_end(link, lists[i], sv_error_new(SV_EPEERLOST, "%s", reason));
    sv_assert(link->messages == 0);
}

void sv_tcp_disconnect(struct sv_van_link *base)
{
    struct sv_tcp_link *link = sv_tcp_link_of(base);
    hang_up(link);
    end_transfers(link, "the tcp link was closed");
    free(link);
}

void sv_tcp_fail(struct sv_tcp_link *link, const struct sv_error *why)
{
    why = sv_error_prefix(sv_error_clone(why), "tcp link to %s", link->peer);
    hang_up(link);
    link->base.van->events->down(&link->base, why);
    end_transfers(link, why->text);
}

static int cannot_connect(int errnum)
{
    return sv_fail(SV_EPEERLOST, "cannot connect: %s" UNREACHABLE, strerror(errnum));
}

int sv_tcp_connect(struct sv_van *base, const char *address, const uint8_t *handshake,
                   struct sv_van_link **link_p)
{
    union sv_inet peer;
    SV_TRY(sv_inet_parse_peer(sv_tcp_van_of(base)->config.settings, address, &peer));
    int fd = sv_private_socket(peer.any.sa_family, SOCK_STREAM);
    if (fd < 0)
        return sv_fail_errno(errno, "cannot open a socket for %s (see ulimit -n)", address);
    if (connect(fd, &peer.any, sv_inet_bytes(&peer)) != 0 && errno != EINPROGRESS) {
        cannot_connect(errno);
        close(fd);
        char tried[SV_VAN_ADDRESS_BYTES];
        sv_inet_format(&peer, tried);
        return sv_fail_within("tcp link to %s", tried);
    }
    struct sv_tcp_link *link;
    SV_TRY(link_open(sv_tcp_van_of(base), fd, &peer, SV_TCP_DIALING, &link));
    sv_tcp_watch(link, EPOLLOUT);
    link->hello.magic = SV_TCP_ASK;
    memcpy(link->hello.handshake, handshake, SV_VAN_HANDSHAKE_BYTES);
    *link_p = &link->base;
    return SV_OK;
}

void sv_tcp_tick(struct sv_tcp_van *van)
{
    if (!sv_ticker_take(&van->ticker))
        return;
    uint64_t now = sv_now_ns();
    struct sv_tcp_link *link, *next;
    DL_FOREACH_SAFE(van->live, link, next) {
        int rc = sv_tcp_check_alive(link);
        if (rc == SV_OK && link->state != SV_TCP_UP && link->deadline_ns <= now)
            rc = sv_fail(SV_ETIMEDOUT, "no greeting came in %d s", SV_VAN_HANDSHAKE_MS / 1000);
        if (rc != SV_OK && link->state != SV_TCP_UP)
            rc = sv_fail_adding(UNREACHABLE);
        if (rc != SV_OK)
            sv_tcp_fail(link, sv_error_caught());
    }
    sv_ticker_set(&van->ticker, van->live != NULL ? SV_TCP_TICK_MS : 0);
}

/* A new socket has room for a hello. If it could not connect, this is where that shows. */
static int send_hello(struct sv_tcp_link *link, const struct sv_tcp_hello *hello)
{
    ssize_t sent = send(link->fd, hello, sizeof(*hello), MSG_NOSIGNAL);
    return sent == (ssize_t)sizeof(*hello) ? SV_OK : cannot_connect(sent < 0 ? errno : ENOBUFS);
}

void sv_tcp_accept(struct sv_van *van, int fd, const void *hello)
{
    const struct sv_tcp_hello *request = hello;
    union sv_inet peer = { .v6 = { 0 } };
    getpeername(fd, &peer.any, &(socklen_t){ sizeof(peer) });
    /* The link is up for the callback, whose frames wait in the outbox until it has returned. */
    struct sv_tcp_link *link;
    if (link_open(sv_tcp_van_of(van), fd, &peer, SV_TCP_UP, &link) != SV_OK) {
        sv_log(sv_tcp_van_of(van)->config.log, SV_LOG_WARN, "%s", sv_last_error());
        return;
    }
    struct sv_tcp_hello reply = { 0 };
    bool accepted = van->events->asked(&link->base, request->handshake, reply.handshake);
    reply.magic = accepted ? SV_TCP_ACCEPT : SV_TCP_REFUSE;
    int rc = send_hello(link, &reply);
    if (!accepted)
        sv_tcp_disconnect(&link->base);
    else if (rc != SV_OK)
        sv_tcp_fail(link, sv_error_caught());
}

static int take_reply(struct sv_tcp_link *link)
{
    bool accepted = link->hello.magic == SV_TCP_ACCEPT;
    if (accepted)
        set_state(link, SV_TCP_UP);
    if (link->base.van->events->answered(&link->base, link->hello.handshake))
        return accepted ? SV_OK : sv_fail(SV_EPEERLOST, "the peer refused it");
    hang_up(link);
    return SV_OK;
}

static int receive_reply(struct sv_tcp_link *link)
{
    struct sv_tcp_hello *hello = &link->hello;
    ssize_t got =
        recv(link->fd, (char *)hello + link->hello_bytes, sizeof(*hello) - link->hello_bytes, 0);
    if (got < 0 && (errno == EAGAIN || errno == EINTR))
        return SV_OK;
    if (got < 0)
        return sv_fail(SV_EPEERLOST, "cannot receive a greeting: %s", strerror(errno));
    if (got == 0)
        return sv_fail(SV_EPEERLOST, "the peer closed the connection without a greeting");
    link->hello_bytes += (size_t)got;
    if (link->hello_bytes >= sizeof(hello->magic) && hello->magic != SV_TCP_ACCEPT &&
        hello->magic != SV_TCP_REFUSE)
        return sv_fail(SV_EPROTO, "the peer is not this version of shardvan");
    return link->hello_bytes < sizeof(*hello) ? SV_OK : take_reply(link);
}

void sv_tcp_handshake(struct sv_tcp_link *link)
{
    int rc;
    if (link->state == SV_TCP_DIALING) {
        rc = send_hello(link, &link->hello);
        set_state(link, SV_TCP_ASKING);
        sv_tcp_watch(link, EPOLLIN);
    } else {
        rc = receive_reply(link);
    }
    if (rc != SV_OK)
        sv_tcp_fail(link, sv_error_caught());
}
