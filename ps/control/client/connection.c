/* A member's connection to the scheduler.
 *
 * One thread owns the socket. Callers put requests in the outbox, wake it, and sleep until it
 * hands them their reply. The connection dials until a handshake succeeds, and never again after
 * that: a scheduler that lost this connection has told the job that this member is dead. */
#include "ps/control/client/client.h"

#include <errno.h>
#include <shardvan/clock.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>
#include <utlist.h>

#include "ps/control/client/internal.h"
#include "ps/control/wire/wire.h"
#include "src/base/interrupt.h"
#include "src/base/thread.h"
#include "src/base/util.h"

enum {
    ANSWER_MS = 1000, /* for an answer that the scheduler can give at once */
    REDIAL_MS = 100,
    REFUSALS = 2, /* in a row, since one may be a scheduler that was just starting or ending */
};

struct call {
    json_int_t id;
    json_t *reply;
    struct call *prev, *next;
};

struct sv_connection {
    const struct sv_settings *settings;
    struct sv_control_events events;
    void *context;
    struct sv_address address;
    pthread_t thread;
    int wake_fd;

    /* The thread's own. */
    struct sv_socket socket;
    struct sv_awake_clock clock;
    uint64_t heartbeat_ms, heard_ns, ping_ns, dial_ns;
    int refusals;
    json_t *roster;
    struct sv_reporter *reporter;

    /* Under the lock. Only the thread writes connected and failure. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    json_t *outbox; /* an array of messages' texts */
    struct call *calls;
    json_int_t last_id;
    bool connected, closing;
    struct sv_error failure; /* once set, the thread has ended and every call fails */
};

/* ---- The thread ---- */

/* End the connection with the last error. */
static void fail(struct sv_connection *connection)
{
    pthread_mutex_lock(&connection->lock);
    connection->failure = *sv_error_last();
    pthread_cond_broadcast(&connection->changed);
    pthread_mutex_unlock(&connection->lock);
}

static bool failed(const struct sv_connection *connection)
{
    return connection->failure.status != SV_OK;
}

static bool wants_events(struct sv_connection *connection)
{
    pthread_mutex_lock(&connection->lock);
    bool wanted = !connection->closing && connection->roster != NULL;
    pthread_mutex_unlock(&connection->lock);
    return wanted;
}

static void tell(struct sv_connection *connection, enum sv_member_event_kind kind,
                 struct sv_member_event *event)
{
    event->kind = kind;
    if (connection->events.event != NULL && wants_events(connection))
        connection->events.event(connection->context, event);
}

static void tell_gone(struct sv_connection *connection, sv_peer_id peer, bool in_order,
                      const char *how)
{
    struct sv_member_event event = { .peer = peer, .in_order = in_order };
    snprintf(event.how, sizeof(event.how), "%s", how);
    tell(connection, SV_EVENT_GONE, &event);
}

static void lose_scheduler(struct sv_connection *connection, bool in_order, const char *how)
{
    sv_peer_id scheduler = sv_peer(SV_ROLE_SCHEDULER, 0);
    sv_error_init(sv_error_last(), SV_EPEERLOST, "the scheduler at %s %s", connection->address.text,
                  how);
    sv_error_blame(sv_error_last(), scheduler);
    fail(connection);
    tell_gone(connection, scheduler, in_order, how);
}

/* Takes reply. JSON values are handed over, never shared: their counts order no other access. */
static void deliver(struct sv_connection *connection, json_t *reply)
{
    struct call *call;
    json_int_t id = sv_wire_int(reply, "id");
    pthread_mutex_lock(&connection->lock);
    DL_SEARCH_SCALAR(connection->calls, call, id, id);
    if (call != NULL && call->reply == NULL)
        call->reply = reply;
    else
        json_decref(reply);
    pthread_mutex_unlock(&connection->lock);
    pthread_cond_broadcast(&connection->changed);
}

static void tell_deleted(struct sv_connection *connection, const json_t *ids,
                         struct sv_member_event *event)
{
    for (size_t i = 0; i < json_array_size(ids); i++) {
        event->claim = (uint32_t)json_integer_value(json_array_get(ids, i));
        tell(connection, SV_EVENT_DELETED, event);
    }
}

static void handle(struct sv_connection *connection, json_t *message)
{
    bool in_order = json_is_true(json_object_get(message, "in_order"));
    const char *how = sv_wire_string(message, "how");
    const json_t *peer = json_object_get(message, "peer");
    struct sv_member_event event = {
        .peer = peer != NULL ? (sv_peer_id)json_integer_value(peer) : sv_peer(SV_ROLE_SCHEDULER, 0),
        .epoch = (uint64_t)sv_wire_int(message, "epoch"),
        .peer_info = json_object_get(message, "card"),
        .cause = (sv_peer_id)sv_wire_int(message, "cause"),
        .stores = json_is_true(json_object_get(message, "stores")),
        .has_failed = json_is_true(json_object_get(message, "failed")),
    };
    if (sv_wire_is(message, "welcome"))
        connection->heartbeat_ms = (uint64_t)sv_wire_int(message, "heartbeat_ms");
    else if (sv_wire_is(message, "roster") && connection->roster == NULL)
        connection->roster = json_incref(message);
    else if (sv_wire_is(message, "gone"))
        tell_gone(connection, (sv_peer_id)sv_wire_int(message, "peer"), in_order, how);
    else if (sv_wire_is(message, "epoch"))
        tell(connection, event.peer_info != NULL ? SV_EVENT_BACK : SV_EVENT_EPOCH, &event);
    else if (sv_wire_is(message, "recover"))
        tell(connection, SV_EVENT_RECOVER, &event);
    else if (sv_wire_is(message, "vacant"))
        tell(connection, SV_EVENT_VACANT, &event);
    else if (sv_wire_is(message, "deleted"))
        tell_deleted(connection, json_object_get(message, "claims"), &event);
    else if (sv_wire_is(message, "end"))
        lose_scheduler(connection, in_order, how);
    else if (sv_wire_is(message, "question"))
        sv_reporter_ask(&connection->reporter, connection, &connection->events, connection->context,
                        message);
    else if (connection->events.other != NULL)
        connection->events.other(connection->context, message);
}

static void receive(struct sv_connection *connection)
{
    zmq_msg_t frame;
    zmq_msg_init(&frame);
    while (!failed(connection) &&
           zmq_msg_recv(&frame, connection->socket.data, ZMQ_DONTWAIT) >= 0) {
        connection->heard_ns = connection->clock.now_ns;
        json_t *message =
            json_loadb(zmq_msg_data(&frame), zmq_msg_size(&frame), JSON_ALLOW_NUL, NULL);
        if (message == NULL) {
            lose_scheduler(connection, false, "sent a message that cannot be read");
        } else if (sv_wire_is(message, "reply")) {
            deliver(connection, message);
        } else {
            handle(connection, message);
            json_decref(message);
        }
    }
    zmq_msg_close(&frame);
}

/* CURVE answers a wrong key by hanging up. So does a port forwarder with nothing behind it yet. */
static void handshake_failed(struct sv_connection *connection)
{
    sv_socket_close(&connection->socket);
    connection->dial_ns = sv_deadline_ns(REDIAL_MS);
    connection->refusals =
        sv_address_has_zeromq(&connection->address) ? connection->refusals + 1 : 0;
    if (connection->refusals < REFUSALS)
        return;
    sv_error_init(sv_error_last(), SV_EAUTH,
                  "the scheduler at %s refused the connection because %s; give every process of "
                  "the job the same SHARDVAN_SECRET, and check that the address is this job's",
                  connection->address.text,
                  connection->settings->has_secret
                      ? "the job secret is wrong"
                      : "the job secret is not set, and the default one is not the scheduler's, as "
                        "with another user or container");
    fail(connection);
}

static void watch_connection(struct sv_connection *connection)
{
    int event, value;
    while (!failed(connection) && (event = sv_socket_event(&connection->socket, &value)) != 0) {
        if (event == ZMQ_EVENT_HANDSHAKE_SUCCEEDED) {
            connection->heard_ns = connection->clock.now_ns;
            pthread_mutex_lock(&connection->lock);
            connection->connected = true;
            pthread_mutex_unlock(&connection->lock);
        } else if (event == ZMQ_EVENT_DISCONNECTED && !connection->connected) {
            handshake_failed(connection);
        } else if (event == ZMQ_EVENT_DISCONNECTED) {
            receive(connection); /* its last words */
            if (!failed(connection))
                lose_scheduler(connection, false, "died or lost its connection");
        }
    }
}

static void beat(struct sv_connection *connection)
{
    static const char ping[] = "{\"type\":\"ping\"}";
    if ((connection->clock.now_ns - connection->heard_ns) / SV_NS_PER_MS >=
        connection->heartbeat_ms) {
        char how[64];
        snprintf(how, sizeof(how), "was silent for %g s", (double)connection->heartbeat_ms / 1000);
        lose_scheduler(connection, false, how);
    } else if (connection->clock.now_ns - connection->ping_ns >=
               sv_beat_ns(connection->heartbeat_ms)) {
        connection->ping_ns = connection->clock.now_ns;
        zmq_send(connection->socket.data, ping, strlen(ping), ZMQ_DONTWAIT);
    }
}

/* Returns false once the connection is closing. */
static bool send_outbox(struct sv_connection *connection)
{
    pthread_mutex_lock(&connection->lock);
    if (connection->connected) {
        for (size_t i = 0; i < json_array_size(connection->outbox); i++) {
            const json_t *text = json_array_get(connection->outbox, i);
            zmq_send(connection->socket.data, json_string_value(text), json_string_length(text),
                     ZMQ_DONTWAIT);
        }
        json_array_clear(connection->outbox);
    }
    bool open = !connection->closing;
    pthread_mutex_unlock(&connection->lock);
    return open;
}

static void *run(void *argument)
{
    struct sv_connection *connection = argument;
    while (!failed(connection) && send_outbox(connection)) {
        if (connection->socket.data == NULL && sv_now_ns() >= connection->dial_ns &&
            sv_socket_connect(&connection->socket, connection->settings, &connection->address) !=
                SV_OK) {
            fail(connection);
            break;
        }
        uint64_t beat_ns = sv_beat_ns(connection->heartbeat_ms);
        sv_socket_wait(&connection->socket, connection->wake_fd,
                       connection->socket.data != NULL ? beat_ns : REDIAL_MS * SV_NS_PER_MS);
        sv_awake_clock_advance(&connection->clock, beat_ns);
        watch_connection(connection);
        if (connection->connected)
            receive(connection);
        if (connection->connected && !failed(connection))
            beat(connection);
    }
    sv_socket_close(&connection->socket);
    return NULL;
}

/* ---- Callers ---- */

/* Takes message. Needs the lock. */
static int post(struct sv_connection *connection, json_t *message, json_int_t id)
{
    if (json_object_set_new(message, "id", json_integer(id)) != 0) {
        json_decref(message);
        return sv_fail_memory();
    }
    char *text = sv_wire_dump(message);
    int rc = SV_OK;
    if (text != NULL && strlen(text) > SV_WIRE_MAX_BYTES)
        rc = sv_fail(SV_EINVAL, "the request has %zu bytes, and the scheduler takes at most %d",
                     strlen(text), SV_WIRE_MAX_BYTES);
    else if (text == NULL ||
             json_array_append_new(connection->outbox, json_string_nocheck(text)) != 0)
        rc = sv_fail_memory();
    free(text);
    eventfd_write(connection->wake_fd, 1);
    return rc;
}

/* Post a message and wait for the call's reply. Returns SV_EAGAIN if none came. Needs the lock. */
static int exchange(struct sv_connection *connection, struct call *call, json_t *message,
                    uint64_t timeout_ms)
{
    int rc = post(connection, message, call->id);
    if (rc != SV_OK)
        return rc;
    uint64_t deadline_ns = sv_deadline_ns(timeout_ms);
    while (call->reply == NULL && !failed(connection) &&
           sv_cond_wait_interruptibly(&connection->changed, &connection->lock, deadline_ns))
        continue;
    if (call->reply != NULL)
        return SV_OK;
    if (!failed(connection))
        return SV_EAGAIN;
    *sv_error_last() = connection->failure;
    return connection->failure.status;
}

static int fail_unanswered(const struct sv_connection *connection, uint64_t timeout_ms)
{
    double seconds = (double)timeout_ms / 1000;
    if (connection->connected)
        sv_error_init(sv_error_last(), SV_ETIMEDOUT,
                      "the scheduler at %s did not answer within %g s", connection->address.text,
                      seconds);
    else
        sv_error_init(sv_error_last(), SV_ETIMEDOUT,
                      "no scheduler answered at %s within %g s; start one there, or check "
                      "SHARDVAN_SCHEDULER and the firewall",
                      connection->address.text, seconds);
    sv_error_blame(sv_error_last(), sv_peer(SV_ROLE_SCHEDULER, 0));
    return SV_ETIMEDOUT;
}

int sv_connection_call(struct sv_connection *connection, json_t *request, json_t **reply_p)
{
    return sv_connection_call_within(connection, request, connection->settings->timeout_ms,
                                     reply_p);
}

int sv_connection_call_within(struct sv_connection *connection, json_t *request,
                              uint64_t timeout_ms, json_t **reply_p)
{
    pthread_mutex_lock(&connection->lock);
    struct call call = { .id = ++connection->last_id };
    DL_APPEND(connection->calls, &call);
    int rc = exchange(connection, &call, request, timeout_ms);
    if (rc == SV_EAGAIN && connection->connected)
        rc = exchange(connection, &call,
                      json_pack("{ss sI}", "type", "expire", "after_ms", (json_int_t)timeout_ms),
                      ANSWER_MS);
    if (rc == SV_EAGAIN)
        rc = fail_unanswered(connection, timeout_ms);
    if (failed(connection))
        json_array_clear(connection->outbox);
    DL_DELETE(connection->calls, &call);
    pthread_mutex_unlock(&connection->lock);

    const json_t *error = json_object_get(call.reply, "error");
    if (error != NULL)
        rc = sv_wire_to_error(error);
    if (rc == SV_OK && reply_p != NULL)
        *reply_p = call.reply;
    else
        json_decref(call.reply);
    return rc;
}

void sv_connection_tell(struct sv_connection *connection, json_t *message)
{
    pthread_mutex_lock(&connection->lock);
    post(connection, message, 0);
    pthread_mutex_unlock(&connection->lock);
}

json_t *sv_connection_roster(const struct sv_connection *connection)
{
    return connection->roster;
}

static void connection_free(struct sv_connection *connection)
{
    if (connection->wake_fd >= 0)
        close(connection->wake_fd);
    json_decref(connection->outbox);
    json_decref(connection->roster);
    pthread_cond_destroy(&connection->changed);
    pthread_mutex_destroy(&connection->lock);
    free(connection);
    sv_clock_release();
}

int sv_connection_open(const struct sv_settings *settings, const struct sv_control_events *events,
                       void *context, struct sv_connection **connection_p)
{
    struct sv_connection *connection = calloc(1, sizeof(*connection));
    if (connection == NULL)
        return sv_fail_memory();
    if (sv_clock_hold() != SV_OK) {
        free(connection);
        return sv_error_status();
    }
    connection->settings = settings;
    if (events != NULL)
        connection->events = *events;
    connection->context = context;
    connection->heartbeat_ms = settings->heartbeat_ms;
    pthread_mutex_init(&connection->lock, NULL);
    sv_cond_init(&connection->changed);
    connection->outbox = json_array();
    connection->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);

    int rc = connection->wake_fd < 0      ? sv_fail_errno(errno, "cannot make an eventfd")
             : connection->outbox == NULL ? sv_fail_memory()
                                          : sv_address_resolve(settings, &connection->address);
    if (rc == SV_OK)
        rc = sv_thread_start(&connection->thread, "sv-control", run, connection);
    if (rc != SV_OK) {
        connection_free(connection);
        return rc;
    }
    *connection_p = connection;
    return SV_OK;
}

void sv_connection_close(struct sv_connection *connection)
{
    struct sv_error before = *sv_error_last();
    pthread_mutex_lock(&connection->lock);
    struct call call = { .id = ++connection->last_id };
    DL_APPEND(connection->calls, &call);
    if (connection->connected)
        exchange(connection, &call, json_pack("{ss}", "type", "leave"), ANSWER_MS);
    DL_DELETE(connection->calls, &call);
    connection->closing = true;
    pthread_mutex_unlock(&connection->lock);

    eventfd_write(connection->wake_fd, 1);
    pthread_join(connection->thread, NULL);
    sv_reporter_close(connection->reporter);
    json_decref(call.reply);
    connection_free(connection);
    *sv_error_last() = before;
}
