/* The scheduler: its thread, which reads requests and hands them out, and its public calls.
 *
 * ZeroMQ reports a closed connection by its descriptor, on a socket apart from the messages. So
 * events are read before each join, lest the close of an earlier connection with that descriptor be
 * taken for the new member's; and a member that hung up is removed only once no message is left,
 * because its goodbye may be among them. */
#include "ps/control/scheduler.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "ps/control/job.h"
#include "src/base/interrupt.h"
#include "src/base/thread.h"
#include "src/base/util.h"

enum {
    BATCH = 4096
}; /* messages between looks at the clock */

struct sv_scheduler {
    struct sv_job job;
    char address[SV_ADDRESS_BYTES];
    pthread_t thread;
    int wake_fd;

    /* What other threads see. job.outcome does not change once over is set. */
    pthread_mutex_t lock;
    pthread_cond_t ended;
    struct sv_job_progress progress;
    bool over, closing;
};

static void send_text(struct sv_job *job, const struct sv_route *route, const char *text,
                      size_t length)
{
    if (zmq_send(job->socket.data, route->bytes, route->length, ZMQ_SNDMORE | ZMQ_DONTWAIT) >= 0) {
        zmq_send(job->socket.data, text, length, ZMQ_DONTWAIT);
        return;
    }
    struct sv_attendee *member = sv_members_find(job, route);
    if (member != NULL)
        member->hung_up = job->hang_ups = true;
}

/* Takes message. Returns its text, to free, or NULL. */
static char *dump(struct sv_job *job, json_t *message, size_t *length_p)
{
    char *text = sv_wire_dump(message);
    if (text == NULL)
        sv_log(&job->settings.log, SV_LOG_ERROR, "out of memory: a message is lost");
    *length_p = text != NULL ? strlen(text) : 0;
    return text;
}

void sv_job_send(struct sv_job *job, const struct sv_route *route, json_t *message)
{
    size_t length;
    char *text = dump(job, message, &length);
    if (text != NULL)
        send_text(job, route, text, length);
    free(text);
}

void sv_job_tell_party(struct sv_job *job, const struct sv_party *party, json_t *message)
{
    size_t length;
    char *text = dump(job, message, &length);
    for (struct sv_attendee *member = party->members; text && member; member = member->next)
        send_text(job, &member->route, text, length);
    free(text);
}

static bool hears_of(const struct sv_attendee *member, const struct sv_attendee *gone)
{
    return gone->party->number == 0 || gone->party == member->party ||
           member->role == SV_ROLE_SERVER;
}

static void tell(struct sv_job *job, json_t *message, const struct sv_attendee *about)
{
    size_t length;
    char *text = dump(job, message, &length);
    for (struct sv_attendee *member = job->by_route; text && member; member = member->by_route.next)
        if (member->party->formed && member->join_id == 0 &&
            (about == NULL || hears_of(member, about)))
            send_text(job, &member->route, text, length);
    free(text);
}

void sv_job_tell_all(struct sv_job *job, json_t *message)
{
    tell(job, message, NULL);
}

void sv_job_tell_gone(struct sv_job *job, const struct sv_attendee *gone)
{
    tell(job, sv_party_gone_message(gone), gone);
}

void sv_job_reply(struct sv_job *job, const struct sv_route *route, json_int_t id, json_t *results)
{
    json_t *reply = json_pack("{ss sI}", "type", "reply", "id", id);
    if (results != NULL)
        json_object_update_new(reply, results);
    sv_job_send(job, route, reply);
}

void sv_job_reply_error(struct sv_job *job, const struct sv_route *route, json_int_t id)
{
    sv_job_send(job, route,
                json_pack("{ss sI so}", "type", "reply", "id", id, "error", sv_wire_from_error()));
}

void sv_job_read_events(struct sv_job *job)
{
    int event, value;
    while ((event = sv_socket_event(&job->socket, &value)) != 0) {
        bool wrong_key = event == ZMQ_EVENT_HANDSHAKE_FAILED_AUTH ||
                         (event == ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL &&
                          value == ZMQ_PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC);
        if (event == ZMQ_EVENT_ACCEPTED)
            sv_lobby_enter(&job->lobby, value);
        if (event == ZMQ_EVENT_DISCONNECTED) {
            sv_lobby_leave(&job->lobby, value);
            sv_members_note_closed(job, value);
        }
        if (wrong_key)
            sv_log(&job->settings.log, job->refused ? SV_LOG_DEBUG : SV_LOG_WARN,
                   "refused a connection with the wrong secret");
        job->refused |= wrong_key;
    }
}

static int on_join(struct sv_job *job, const struct sv_job_request *request)
{
    sv_job_read_events(job);
    if (job->hang_ups && request->member == NULL)
        sv_members_sweep_waiting(job); /* this may be the successor of one that died */
    return sv_join(job, request);
}

static int on_ping(struct sv_job *job, const struct sv_job_request *request)
{
    sv_job_send(job, &request->route, json_pack("{ss}", "type", "pong"));
    return SV_OK;
}

static int on_leave(struct sv_job *job, const struct sv_job_request *request)
{
    if (request->member != NULL)
        sv_members_remove(job, request->member, true, "left the job");
    sv_job_reply(job, &request->route, request->id, NULL);
    return SV_OK;
}

/* If the request no longer waits, its reply is already on the way. */
static int on_expire(struct sv_job *job, const struct sv_job_request *request)
{
    uint64_t after_ms = (uint64_t)sv_wire_int(request->body, "after_ms");
    if (request->member == NULL)
        return SV_OK;
    if (!request->member->party->formed) {
        sv_missing_from_join(job, request->member->party, after_ms);
        sv_members_remove(job, request->member, true, "");
        return SV_ETIMEDOUT;
    }
    return sv_barrier_expire(job, request, after_ms) || sv_table_expire(job, request, after_ms)
               ? SV_ETIMEDOUT
               : SV_OK;
}

static int dispatch(struct sv_job *job, const struct sv_job_request *request)
{
    static const struct {
        const char *type;
        int (*handle)(struct sv_job *job, const struct sv_job_request *request);
        bool needs_job; /* only from a member of a party that has formed */
    } handlers[] = {
        { "ping", on_ping, false },
        { "join", on_join, false },
        { "leave", on_leave, false },
        { "expire", on_expire, false },
        { "status", sv_relay_status, false },
        { "report", sv_relay_report, false },
        { "barrier", sv_barrier_enter, true },
        { "put", sv_table_put, true },
        { "get", sv_table_get, true },
        { "claim", sv_placement_claim, true },
        { "find", sv_placement_find, true },
        { "list", sv_placement_list, true },
    };
    for (size_t i = 0; i < SV_COUNT_OF(handlers); i++) {
        if (!sv_wire_is(request->body, handlers[i].type))
            continue;
        if (handlers[i].needs_job && (request->member == NULL || !request->member->party->formed))
            return sv_fail(SV_EPEERLOST, "the scheduler does not count this process in the job");
        return handlers[i].handle(job, request);
    }
    return sv_fail(SV_EPROTO, "the scheduler (shardvan %s) does not know this request",
                   sv_version());
}

/* Returns false if there is no message. */
static bool serve_one(struct sv_job *job)
{
    struct sv_job_request request = { 0 };
    int length =
        zmq_recv(job->socket.data, request.route.bytes, sizeof(request.route.bytes), ZMQ_DONTWAIT);
    if (length < 0)
        return false;
    request.route.length = (uint8_t)sv_min((size_t)length, sizeof(request.route.bytes));
    zmq_msg_t frame;
    zmq_msg_init(&frame);
    while (zmq_msg_recv(&frame, job->socket.data, ZMQ_DONTWAIT) >= 0 && zmq_msg_more(&frame))
        continue;
    request.fd = zmq_msg_get(&frame, ZMQ_SRCFD);
    sv_lobby_leave(&job->lobby, request.fd);
    request.body = json_loadb(zmq_msg_data(&frame), zmq_msg_size(&frame), JSON_ALLOW_NUL, NULL);
    zmq_msg_close(&frame);

    request.id = sv_wire_int(request.body, "id");
    request.member = sv_members_find(job, &request.route);
    if (request.member != NULL)
        request.member->heard_ns = job->clock.now_ns;
    if (dispatch(job, &request) != SV_OK)
        sv_job_reply_error(job, &request.route, request.id);
    json_decref(request.body);
    return true;
}

/* Returns false once the scheduler is closing. */
static bool publish(struct sv_scheduler *scheduler)
{
    const struct sv_job *job = &scheduler->job;
    int workers = job->own.joined[SV_ROLE_WORKER], servers = job->own.joined[SV_ROLE_SERVER];
    pthread_mutex_lock(&scheduler->lock);
    scheduler->progress = (struct sv_job_progress){
        .formed = job->own.formed,
        .joined = { [SV_ROLE_WORKER] = workers, [SV_ROLE_SERVER] = servers },
        .attached = (int)HASH_CNT(by_route, job->by_route) - workers - servers,
        .groups = job->groups,
    };
    scheduler->over = job->over;
    if (scheduler->over)
        pthread_cond_broadcast(&scheduler->ended);
    bool open = !scheduler->closing;
    pthread_mutex_unlock(&scheduler->lock);
    return open;
}

static void *run(void *argument)
{
    struct sv_scheduler *scheduler = argument;
    struct sv_job *job = &scheduler->job;
    uint64_t swept_ns = 0;
    while (publish(scheduler)) {
        uint64_t now_ns = sv_now_ns();
        uint64_t sleep_ns = sv_min(job->beat_ns, sv_max(job->form_by_ns, now_ns) - now_ns);
        sv_socket_wait(&job->socket, scheduler->wake_fd, job->hang_ups ? 0 : sleep_ns);
        sv_awake_clock_advance(&job->clock, job->beat_ns);
        sv_job_read_events(job);
        int served = 0;
        while (served < BATCH && serve_one(job))
            served++;
        if ((job->hang_ups && served < BATCH) || job->clock.now_ns - swept_ns >= job->beat_ns) {
            swept_ns = job->clock.now_ns;
            sv_members_sweep(job);
        }
        sv_lobby_thin(job);
        if (sv_now_ns() >= job->form_by_ns)
            sv_members_give_up(job);
        while (job->over && job->forming != NULL) {
            sv_missing_job(job);
            sv_members_turn_away(job, job->forming);
        }
    }
    for (struct sv_attendee *member = job->by_route; member; member = member->by_route.next)
        sv_job_send(job, &member->route,
                    json_pack("{ss sb ss}", "type", "end", "in_order", true, "how", "was closed"));
    return NULL;
}

static int start_listening(struct sv_scheduler *scheduler)
{
    const struct sv_settings *settings = &scheduler->job.settings;
    const char *host = settings->scheduler_host;
    struct sv_address address;
    int rc = sv_address_to_listen(settings, &address);
    if (rc != SV_OK)
        return rc;
    if (!address.loopback && !settings->has_secret)
        return sv_fail(SV_EAUTH,
                       "the scheduler needs a job secret to listen at %s, beyond loopback; set "
                       "SHARDVAN_SECRET to the same random text for every process of the job",
                       address.text);
    unsigned port;
    rc = sv_socket_listen(&scheduler->job.socket, settings, &address, &port);
    if (rc == SV_OK)
        sv_address_format(host, port, scheduler->address);
    return rc;
}

static int job_init(struct sv_job *job, const struct sv_node_opts *opts)
{
    const struct sv_settings *settings = &job->settings;
    int rc = sv_settings_read(opts, SV_ROLE_SCHEDULER, &job->settings);
    if (rc != SV_OK)
        return rc;
    if (settings->workers == SV_UNSET || settings->servers == SV_UNSET)
        return sv_fail(SV_EINVAL,
                       "the scheduler must be told how many workers and servers the job "
                       "has; set SHARDVAN_WORKERS and SHARDVAN_SERVERS, or their options");
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof(host) - 1);
    snprintf(job->where, sizeof(job->where), "pid %d on %s", (int)getpid(), host);
    job->beat_ns = sv_beat_ns(settings->heartbeat_ms);
    job->form_by_ns = SV_NEVER;
    job->server_bytes = calloc((size_t)settings->servers + 1, sizeof(*job->server_bytes));
    if (job->server_bytes == NULL)
        return sv_fail_memory();
    return sv_party_init(&job->own, settings->workers, settings->servers);
}

static void scheduler_free(struct sv_scheduler *scheduler)
{
    sv_socket_close(&scheduler->job.socket);
    sv_lobby_close(&scheduler->job.lobby);
    sv_placement_free(&scheduler->job);
    sv_table_free(&scheduler->job);
    sv_members_free(&scheduler->job);
    if (scheduler->wake_fd >= 0)
        close(scheduler->wake_fd);
    pthread_cond_destroy(&scheduler->ended);
    pthread_mutex_destroy(&scheduler->lock);
    free(scheduler);
}

int sv_scheduler_open(const struct sv_node_opts *opts, struct sv_scheduler **scheduler_p)
{
    if (scheduler_p == NULL)
        return sv_fail(SV_EINVAL, "sv_scheduler_open: scheduler_p is NULL");
    struct sv_scheduler *scheduler = calloc(1, sizeof(*scheduler));
    if (scheduler == NULL)
        return sv_fail_memory();
    pthread_mutex_init(&scheduler->lock, NULL);
    sv_cond_init(&scheduler->ended);
    scheduler->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    int rc = scheduler->wake_fd < 0 ? sv_fail_errno(errno, "cannot make an eventfd")
                                    : job_init(&scheduler->job, opts);
    if (rc == SV_OK)
        rc = sv_lobby_open(&scheduler->job.lobby, scheduler->wake_fd);
    if (rc == SV_OK)
        rc = start_listening(scheduler);
    if (rc == SV_OK)
        rc = sv_thread_start(&scheduler->thread, "sv-scheduler", run, scheduler);
    if (rc != SV_OK) {
        scheduler_free(scheduler);
        return rc;
    }
    *scheduler_p = scheduler;
    return SV_OK;
}

const char *sv_scheduler_address(const struct sv_scheduler *scheduler)
{
    return scheduler->address;
}

struct sv_job_progress sv_scheduler_progress(struct sv_scheduler *scheduler)
{
    pthread_mutex_lock(&scheduler->lock);
    struct sv_job_progress progress = scheduler->progress;
    pthread_mutex_unlock(&scheduler->lock);
    return progress;
}

int sv_scheduler_wait(struct sv_scheduler *scheduler)
{
    int status =
        sv_flag_await(&scheduler->over, &scheduler->ended, &scheduler->lock, "the job's end");
    if (status != SV_OK)
        return status;
    if (scheduler->job.outcome.status != SV_OK)
        *sv_error_last() = scheduler->job.outcome;
    return scheduler->job.outcome.status;
}

void sv_scheduler_close(struct sv_scheduler *scheduler)
{
    if (scheduler == NULL)
        return;
    pthread_mutex_lock(&scheduler->lock);
    scheduler->closing = true;
    pthread_mutex_unlock(&scheduler->lock);
    eventfd_write(scheduler->wake_fd, 1);
    pthread_join(scheduler->thread, NULL);
    scheduler_free(scheduler);
}
