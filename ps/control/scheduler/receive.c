/* What comes to the scheduler: its socket's events, and requests, each for its handler.
 *
 * ZeroMQ reports a closed connection by its descriptor, on a socket apart from the messages. So
 * events are read before each join, lest the close of an earlier connection with that descriptor be
 * taken for the new member's. */
#include "ps/control/scheduler/internal.h"
#include "src/base/util.h"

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

static int on_failed(struct sv_job *job, const struct sv_job_request *request)
{
    (void)job;
    request->member->has_failed = true;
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
    if (!request->member->world->formed) {
        sv_missing_from_join(job, request->member->world, after_ms);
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
        bool needs_job; /* only from a member of a world that has formed */
    } handlers[] = {
        { "ping", on_ping, false },           { "join", on_join, false },
        { "leave", on_leave, false },         { "expire", on_expire, false },
        { "status", sv_relay_status, false }, { "report", sv_relay_report, false },
        { "failed", on_failed, true },        { "barrier", sv_barrier_enter, true },
        { "put", sv_table_put, true },        { "get", sv_table_get, true },
        { "unset", sv_table_delete, true },   { "delete", sv_deletion_take, true },
        { "claim", sv_claims_claim, true },   { "find", sv_claims_find, true },
        { "list", sv_claims_list, true },
    };
    for (size_t i = 0; i < SV_COUNT_OF(handlers); i++) {
        if (!sv_wire_is(request->body, handlers[i].type))
            continue;
        if (handlers[i].needs_job && (request->member == NULL || !request->member->world->formed))
            return sv_fail(SV_EPEERLOST, "the scheduler does not count this process in the job");
        return handlers[i].handle(job, request);
    }
    return sv_fail(SV_EPROTO, "the scheduler (shardvan %s) does not know this request",
                   sv_version());
}

bool sv_job_serve_one(struct sv_job *job)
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
