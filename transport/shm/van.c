/* The shm van's links and messages. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "transport/pages.h"
#include "transport/shm/shm.h"

#define RINGS_BYTES (2 * sizeof(struct sv_shm_ring))

enum {
    PASSES_PER_SOCKET_CHECK = 128, /* while awake, no message needs the socket */
    MESSAGES_PER_PASS = 16,
    EVENTS_PER_PASS = 64,
};

static void set_state(struct sv_shm_link *link, enum sv_shm_state state)
{
    static const char *const names[] = { "accepting", "awaiting its reply", "up", "down" };
    sv_assert(state > link->state && (state != SV_SHM_UP || link->rings != NULL));
    sv_debug(sv_shm_van_of(link)->config.log, "the shm socket %d is %s", link->socket,
             names[state]);
    link->state = state;
}

static void ring_doorbell(struct sv_shm_link *link, atomic_bool *sleeps)
{
    /* If the send fails, the peer already has unread packets that wake it, or it is gone. */
    if (sv_shm_ring_take_flag(sleeps))
        sv_shm_packet_send(link->socket, &(struct sv_shm_packet){ .type = SV_SHM_DOORBELL }, -1);
}

static int link_open(struct sv_shm_van *van, int socket, enum sv_shm_state state,
                     struct sv_shm_link **link_p)
{
    struct sv_shm_link *link = malloc(sizeof(*link));
    if (link == NULL || !sv_epoll_add(van->base.fd, socket, link)) {
        int status = sv_fail_errno(errno, "cannot add a link");
        free(link);
        close(socket);
        return status;
    }
    *link = (struct sv_shm_link){ .base.van = &van->base,
                                  .state = state,
                                  .socket = socket,
                                  .same_process = sv_shm_same_process(socket) };
    DL_APPEND(van->links, link);
    *link_p = link;
    return SV_OK;
}

static void link_mute(struct sv_shm_link *link)
{
    if (link->state == SV_SHM_DOWN)
        return;
    epoll_ctl(link->base.van->fd, EPOLL_CTL_DEL, link->socket, NULL);
    set_state(link, SV_SHM_DOWN);
}

static void shm_disconnect(struct sv_van_link *base)
{
    struct sv_shm_link *link = (struct sv_shm_link *)base;
    link_mute(link);
    sv_shm_drop_mappings(link);
    if (link->rings != NULL)
        munmap(link->rings, RINGS_BYTES);
    shutdown(link->socket, SHUT_RDWR); /* a child that has just been forked may hold it too */
    close(link->socket);
    DL_DELETE(sv_shm_van_of(link)->links, link);
    free(link);
}

static bool take_messages(struct sv_shm_link *link, unsigned limit)
{
    unsigned taken = 0;
    for (; taken < limit && !sv_shm_ring_empty(link->in); taken++) {
        size_t bytes;
        const void *data = sv_shm_ring_peek(link->in, &bytes);
        if (data == NULL) {
            /* The socket then reports the link down, with the rest left unread. */
            shutdown(link->socket, SHUT_RDWR);
            break;
        }
        link->base.van->events->message(&link->base, data, bytes);
        sv_shm_ring_drop(link->in, bytes);
    }
    if (taken > 0)
        ring_doorbell(link, &link->in->writer_sleeps);
    return taken > 0;
}

static void link_fail(struct sv_shm_link *link, const struct sv_error *why)
{
    if (link->base.owner == NULL) {
        shm_disconnect(&link->base);
        return;
    }
    if (link->state == SV_SHM_UP)
        take_messages(link, SV_SHM_RING_BYTES / SV_SHM_LINE_BYTES);
    link_mute(link);
    link->base.van->events->down(&link->base, why);
}

static void come_up(struct sv_shm_link *link, struct sv_shm_ring *rings)
{
    bool accepted = link->state == SV_SHM_ACCEPTING;
    link->rings = rings;
    link->in = &rings[accepted];
    link->out = &rings[!accepted];
    set_state(link, SV_SHM_UP);
}

static int answer_handshake(struct sv_shm_link *link, const uint8_t *handshake)
{
    struct sv_shm_packet reply = { .type = SV_SHM_REPLY };
    if (!link->base.van->events->asked(&link->base, handshake, reply.handshake)) {
        sv_shm_packet_send(link->socket, &reply, -1);
        return sv_fail(SV_EAUTH, "the link was refused");
    }
    int memfd;
    void *rings = sv_pages_create("shardvan-rings", RINGS_BYTES, &memfd);
    if (rings == NULL)
        return sv_fail_errno(errno, "cannot make the link's rings");
    come_up(link, rings);
    int status = sv_shm_packet_send(link->socket, &reply, memfd);
    close(memfd);
    return status;
}

static void on_accepted(struct sv_van *van, int socket, const void *hello)
{
    const struct sv_shm_packet *packet = hello;
    struct sv_shm_link *link;
    if (link_open((struct sv_shm_van *)van, socket, SV_SHM_ACCEPTING, &link) == SV_OK &&
        answer_handshake(link, packet->handshake) != SV_OK)
        link_fail(link, sv_error_caught());
}

static int take_reply(struct sv_shm_link *link)
{
    struct sv_shm_packet packet;
    int memfd;
    SV_TRY(sv_shm_packet_receive(link->socket, &packet, &memfd));
    void *rings;
    int status = SV_OK;
    if (packet.type != SV_SHM_REPLY)
        status = sv_fail(SV_EPROTO, "it did not greet");
    else if (!link->base.van->events->answered(&link->base, packet.handshake))
        link_mute(link);
    else if ((status = sv_shm_map_file(memfd, RINGS_BYTES, &rings)) == SV_OK)
        come_up(link, rings);
    sv_close_fd(memfd);
    return status;
}

static bool check_sockets(struct sv_shm_van *van)
{
    struct epoll_event events[EVENTS_PER_PASS];
    int count = epoll_wait(van->base.fd, events, EVENTS_PER_PASS, 0);
    for (int i = 0; i < count; i++) {
        if (events[i].data.ptr == van->listener) {
            sv_listener_serve(van->listener);
            continue;
        }
        struct sv_shm_link *link = events[i].data.ptr;
        int status = link->state == SV_SHM_UP ? sv_shm_take_packets(link) : take_reply(link);
        if (status != SV_OK && status != SV_EAGAIN)
            link_fail(link, sv_error_caught());
    }
    return count > 0;
}

static bool shm_progress(struct sv_van *base)
{
    struct sv_shm_van *van = (struct sv_shm_van *)base;
    bool worked = false, was_armed = van->armed;
    van->armed = false;
    struct sv_shm_link *link;
    DL_FOREACH(van->links, link) {
        if (link->state != SV_SHM_UP)
            continue;
        if (was_armed) {
            atomic_store_explicit(&link->in->reader_sleeps, false, memory_order_relaxed);
            atomic_store_explicit(&link->out->writer_sleeps, false, memory_order_relaxed);
        }
        worked |= take_messages(link, MESSAGES_PER_PASS);
    }
    if (was_armed || ++van->passes % PASSES_PER_SOCKET_CHECK == 0)
        worked |= check_sockets(van);
    return worked;
}

static bool shm_arm(struct sv_van *base)
{
    struct sv_shm_van *van = (struct sv_shm_van *)base;
    van->armed = true;
    struct sv_shm_link *link;
    DL_FOREACH(van->links, link) {
        if (link->state != SV_SHM_UP)
            continue;
        atomic_store(&link->in->reader_sleeps, true);
        if (link->blocked)
            atomic_store(&link->out->writer_sleeps, true);
        if (!sv_shm_ring_empty(link->in) || (link->blocked && sv_shm_ring_has_room(link->out)))
            return false;
    }
    return true;
}

static bool shm_send(struct sv_van_link *base, const void *data, size_t bytes)
{
    struct sv_shm_link *link = (struct sv_shm_link *)base;
    if (link->state != SV_SHM_UP)
        return false;
    link->blocked = !sv_shm_ring_put(link->out, data, bytes);
    if (!link->blocked)
        ring_doorbell(link, &link->out->reader_sleeps);
    return !link->blocked;
}

static int shm_connect(struct sv_van *base, const char *address, const uint8_t *handshake,
                       struct sv_van_link **link_p)
{
    struct sv_shm_link *link;
    int socket;
    SV_TRY(sv_shm_connect(address, &socket));
    SV_TRY(link_open((struct sv_shm_van *)base, socket, SV_SHM_AWAITING_REPLY, &link));
    struct sv_shm_packet packet = { .type = SV_SHM_HANDSHAKE };
    memcpy(packet.handshake, handshake, sizeof(packet.handshake));
    int status = sv_shm_packet_send(socket, &packet, -1);
    if (status != SV_OK) {
        shm_disconnect(&link->base);
        return status;
    }
    *link_p = &link->base;
    return SV_OK;
}

static void shm_close(struct sv_van *base)
{
    struct sv_shm_van *van = (struct sv_shm_van *)base;
    sv_assert(van->links == NULL);
    sv_shm_drop_memory(van);
    sv_listener_close(van->listener);
    sv_close_fd(base->fd);
    free(van);
}

static int shm_open_van(const struct sv_van_config *config, struct sv_van **van_p)
{
    struct sv_shm_van *van;
    SV_TRY(sv_calloc(&van, 1));
    *van = (struct sv_shm_van){ .base.ops = &sv_shm_van_ops, .config = *config };
    *van_p = &van->base;
    van->base.fd = epoll_create1(EPOLL_CLOEXEC);
    _Static_assert(sizeof(struct sv_shm_packet) <= SV_LISTENER_HELLO_BYTES, "the hello fits");
    struct sv_listener_config listener = { config->log, SV_SHM_HANDSHAKE,
                                           sizeof(struct sv_shm_packet), on_accepted, &van->base };
    int socket;
    SV_TRY(sv_shm_listen(van->base.address, &socket));
    return sv_listener_open(&listener, socket, &van->listener);
}

const struct sv_van_ops sv_shm_van_ops = {
    .kind = SV_VAN_SHM,
    .open = shm_open_van,
    .close = shm_close,
    .progress = shm_progress,
    .arm = shm_arm,
    .connect = shm_connect,
    .disconnect = shm_disconnect,
    .send = shm_send,
    .offer = sv_shm_offer,
    .forget = sv_shm_forget,
    .map = sv_shm_map,
    .mapping_holds = sv_shm_mapping_holds,
    .peer_maps = sv_shm_peer_maps,
    .tidy = sv_shm_tidy,
};
