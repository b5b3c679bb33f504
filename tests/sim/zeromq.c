/* As much of ZeroMQ as the control plane uses: one ROUTER, its DEALERs and their monitors.
 * Every handshake succeeds, so the socket that checks keys is never asked. */
#include <errno.h>
#include <stdio.h>
#include <zmq.h>

#include "tests/sim/internal.h"

#define REDIAL_NS (10 * SV_NS_PER_MS)

enum {
    MAX_CONNECTIONS = 1 << 16,
    FIRST_CONNECTION_FD = 1 << 29, /* events name a connection by a number that no file has */
};

struct frame {
    bool more;
    int fd;
    size_t bytes;
    struct frame *prev, *next;
    char data[];
};

struct connection {
    uint32_t number; /* which is also its route */
    struct sim_socket *dealer, *router;
    uint64_t arrival_ns[2]; /* of the last packet to the dealer, and to the router */
    bool hung_up;           /* the router has heard that the dealer is gone */
};

struct sim_socket {
    int type;
    void *context;
    struct sim_process *process;
    bool closed, more;
    struct frame *frames;
    struct sim_socket *monitor;
    int monitored_events;
    char endpoint[128], monitor_endpoint[128];
    struct connection *connection; /* a dealer's; or the one that a router's next frame is for */
    struct sim_timer redial;
    struct sim_socket *next;
};

/* A message, or else an event. */
struct packet {
    struct sim_timer timer;
    struct connection *connection;
    struct sim_socket *to;
    struct frame *frame;
    int event;
};

static struct sim_socket *listener;
static struct connection *connections[MAX_CONNECTIONS];
static uint32_t connection_count;

static struct frame *frame_new(const void *data, size_t bytes, bool more)
{
    struct frame *frame = sim_alloc(sizeof(*frame) + bytes);
    *frame = (struct frame){ .more = more, .bytes = bytes };
    memcpy(frame->data, data, bytes);
    return frame;
}

static void queue(struct sim_socket *socket, struct frame *frame)
{
    DL_APPEND(socket->frames, frame);
    sim_notify(socket->process);
}

static void report(struct sim_socket *socket, uint16_t event, int fd)
{
    char data[sizeof(event) + sizeof(fd)];
    if (socket->monitor == NULL || (socket->monitored_events & event) == 0)
        return;
    memcpy(data, &event, sizeof(event));
    memcpy(data + sizeof(event), &fd, sizeof(fd));
    queue(socket->monitor, frame_new(data, sizeof(data), true));
    queue(socket->monitor, frame_new(socket->endpoint, strlen(socket->endpoint), false));
}

static void arrive(struct sim_timer *timer)
{
    struct packet *packet = SV_CONTAINER_OF(timer, struct packet, timer);
    struct connection *connection = packet->connection;
    int fd = FIRST_CONNECTION_FD + (int)connection->number;
    if (packet->to->closed) {
        free(packet->frame);
    } else if (packet->frame != NULL) {
        packet->frame->fd = fd;
        if (packet->to == connection->router)
            queue(packet->to, frame_new(&connection->number, sizeof(connection->number), true));
        queue(packet->to, packet->frame);
    } else {
        connection->hung_up |= packet->event == ZMQ_EVENT_DISCONNECTED;
        report(packet->to, (uint16_t)packet->event, fd);
    }
    free(packet);
}

static void send_to(struct sim_socket *to, struct connection *connection, struct frame *frame,
                    int event)
{
    struct packet *packet = sim_alloc(sizeof(*packet));
    *packet = (struct packet){ .connection = connection, .to = to, .frame = frame, .event = event };
    uint64_t *arrival_ns = &connection->arrival_ns[to == connection->router];
    *arrival_ns =
        sv_max(*arrival_ns, sim_control_arrival_ns(connection->dealer->process->place.host,
                                                   connection->router->process->place.host));
    sim_timer_set(&packet->timer, *arrival_ns, arrive);
}

static void dial(struct sim_timer *timer)
{
    struct sim_socket *dealer = SV_CONTAINER_OF(timer, struct sim_socket, redial);
    if (listener == NULL) {
        sim_timer_set(timer, sim_now_ns() + REDIAL_NS, dial);
        return;
    }
    if (connection_count == MAX_CONNECTIONS)
        sim_fail("out of control connections");
    struct connection *connection = sim_alloc(sizeof(*connection));
    *connection = (struct connection){ connection_count, .dealer = dealer, .router = listener };
    dealer->connection = connections[connection_count++] = connection;
    send_to(listener, connection, NULL, ZMQ_EVENT_ACCEPTED);
    send_to(listener, connection, NULL, ZMQ_EVENT_HANDSHAKE_SUCCEEDED);
    send_to(dealer, connection, NULL, ZMQ_EVENT_CONNECTED);
    send_to(dealer, connection, NULL, ZMQ_EVENT_HANDSHAKE_SUCCEEDED);
}

static int fail(int errnum)
{
    errno = errnum;
    return -1;
}

/* ---- Sockets ---- */

REPLACE(void *, zmq_ctx_new, (void))
{
    return sim_alloc(1);
}

REPLACE(int, zmq_ctx_term, (void *context))
{
    free(context);
    return 0;
}

REPLACE(void *, zmq_socket, (void *context, int type))
{
    struct sim_socket *socket = sim_alloc(sizeof(*socket));
    *socket = (struct sim_socket){ .type = type, .context = context, .process = sim_own_process() };
    LL_PREPEND(socket->process->sockets, socket);
    return socket;
}

REPLACE(int, zmq_close, (struct sim_socket * socket))
{
    socket->closed = true;
    sim_timer_set(&socket->redial, SV_NEVER, NULL);
    if (socket->type == ZMQ_DEALER && socket->connection != NULL)
        send_to(socket->connection->router, socket->connection, NULL, ZMQ_EVENT_DISCONNECTED);
    if (socket != listener)
        return 0;
    listener = NULL;
    for (uint32_t i = 0; i < connection_count; i++)
        if (connections[i]->router == socket)
            send_to(connections[i]->dealer, connections[i], NULL, ZMQ_EVENT_DISCONNECTED);
    return 0;
}

void sim_sockets_end(struct sim_process *process)
{
    for (struct sim_socket *socket = process->sockets; socket != NULL; socket = socket->next)
        if (!socket->closed)
            __wrap_zmq_close(socket);
}

REPLACE(int, zmq_setsockopt, (void *socket, int option, const void *value, size_t bytes))
{
    (void)socket, (void)option, (void)value, (void)bytes;
    return 0;
}

REPLACE(int, zmq_getsockopt, (struct sim_socket * socket, int option, void *value, size_t *bytes_p))
{
    if (option == ZMQ_RCVMORE)
        *(int *)value = socket->more;
    else if (option == ZMQ_LAST_ENDPOINT)
        *bytes_p = (size_t)snprintf(value, *bytes_p, "%s", socket->endpoint) + 1;
    else
        sim_fail("ZeroMQ's option %d is not simulated", option);
    return 0;
}

REPLACE(int, zmq_socket_monitor, (struct sim_socket * socket, const char *endpoint, int events))
{
    snprintf(socket->monitor_endpoint, sizeof(socket->monitor_endpoint), "%s",
             endpoint != NULL ? endpoint : "");
    socket->monitored_events = events;
    return 0;
}

REPLACE(int, zmq_bind, (struct sim_socket * socket, const char *endpoint))
{
    snprintf(socket->endpoint, sizeof(socket->endpoint), "%s", endpoint);
    if (socket->type != ZMQ_ROUTER)
        return 0;
    if (listener != NULL)
        return fail(EADDRINUSE);
    listener = socket;
    report(socket, ZMQ_EVENT_LISTENING, FIRST_CONNECTION_FD - 1);
    return 0;
}

REPLACE(int, zmq_connect, (struct sim_socket * socket, const char *endpoint))
{
    snprintf(socket->endpoint, sizeof(socket->endpoint), "%s", endpoint);
    if (socket->type == ZMQ_DEALER)
        dial(&socket->redial);
    for (struct sim_socket *other = socket->process->sockets; other != NULL; other = other->next)
        if (!other->closed && other->context == socket->context &&
            strcmp(other->monitor_endpoint, endpoint) == 0)
            other->monitor = socket;
    return 0;
}

/* ---- Messages ---- */

REPLACE(int, zmq_send, (struct sim_socket * socket, const void *data, size_t bytes, int flags))
{
    uint32_t route = UINT32_MAX;
    sim_step();
    if (flags & ZMQ_SNDMORE) {
        memcpy(&route, data, sv_min(bytes, sizeof(route)));
        if (route >= connection_count || connections[route]->hung_up)
            return fail(EHOSTUNREACH);
        socket->connection = connections[route];
        return (int)bytes;
    }
    struct connection *connection = socket->connection;
    if (connection == NULL)
        return fail(EAGAIN);
    sim_hash(bytes);
    send_to(socket == connection->dealer ? connection->router : connection->dealer, connection,
            frame_new(data, bytes, false), 0);
    return (int)bytes;
}

/* A zmq_msg_t holds a pointer to its frame. */
static struct frame *frame_of(const zmq_msg_t *message)
{
    struct frame *frame;
    memcpy(&frame, message, sizeof(frame));
    return frame;
}

REPLACE(int, zmq_msg_init, (zmq_msg_t * message))
{
    memset(message, 0, sizeof(*message));
    return 0;
}

REPLACE(int, zmq_msg_close, (zmq_msg_t * message))
{
    free(frame_of(message));
    return __wrap_zmq_msg_init(message);
}

REPLACE(void *, zmq_msg_data, (zmq_msg_t * message))
{
    return frame_of(message) != NULL ? frame_of(message)->data : NULL;
}

REPLACE(size_t, zmq_msg_size, (const zmq_msg_t *message))
{
    return frame_of(message) != NULL ? frame_of(message)->bytes : 0;
}

REPLACE(int, zmq_msg_more, (const zmq_msg_t *message))
{
    return frame_of(message)->more;
}

REPLACE(int, zmq_msg_get, (const zmq_msg_t *message, int property))
{
    return property == ZMQ_SRCFD ? frame_of(message)->fd : fail(EINVAL);
}

REPLACE(int, zmq_msg_recv, (zmq_msg_t * message, struct sim_socket *socket, int flags))
{
    if (flags != ZMQ_DONTWAIT)
        sim_fail("only ZMQ_DONTWAIT is simulated");
    sim_step();
    struct frame *frame = socket->frames;
    if (frame == NULL)
        return fail(EAGAIN);
    DL_DELETE(socket->frames, frame);
    socket->more = frame->more;
    __wrap_zmq_msg_close(message);
    memcpy(message, &frame, sizeof(frame));
    return (int)frame->bytes;
}

REPLACE(int, zmq_recv, (struct sim_socket * socket, void *data, size_t room, int flags))
{
    zmq_msg_t message;
    __wrap_zmq_msg_init(&message);
    int bytes = __wrap_zmq_msg_recv(&message, socket, flags);
    if (bytes > 0)
        memcpy(data, frame_of(&message)->data, sv_min((size_t)bytes, room));
    __wrap_zmq_msg_close(&message);
    return bytes;
}

struct poll_list {
    zmq_pollitem_t *items;
    int count;
};

static int mark_readable(const struct poll_list *list)
{
    int found = 0;
    for (zmq_pollitem_t *item = list->items; item < list->items + list->count; item++) {
        const struct sim_socket *socket = item->socket;
        bool readable =
            socket != NULL ? socket->frames != NULL : sim_descriptor_is_readable(item->fd);
        item->revents = readable ? ZMQ_POLLIN : 0;
        found += readable;
    }
    return found;
}

static bool has_readable(void *list)
{
    return mark_readable(list) > 0;
}

REPLACE(int, zmq_poll, (zmq_pollitem_t * items, int count, long ms))
{
    struct poll_list list = { items, count };
    sim_step();
    sim_await("a control message", has_readable, &list,
              ms >= 0 ? sim_now_ns() + (uint64_t)ms * SV_NS_PER_MS : SV_NEVER);
    return mark_readable(&list);
}
