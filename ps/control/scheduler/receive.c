/* Receiving requests, and passing each to its handler. */
#include "ps/control/scheduler/internal.h"

/* ZeroMQ reports a closed connection by its descriptor, apart from the messages. Those reports are
 * read first, so that the close of an earlier connection with this descriptor is not taken for the
 * new member's. */
static int on_join(struct sv_job *job, const struct sv_job_request *request)
{
    sv_job_read_events(job);
    if (job->hang_ups && request->member == NULL)
        sv_members_sweep_joining(job); /* this may be the successor of one that died */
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
        sv_members_remove(job, request->member, SV_JOB_MEMBER_LEFT, "left the job");
    return sv_job_answer(job, request, NULL);
}

/* If the request no longer waits, its reply is already on the way. */
static int on_expire(struct sv_job *job, const struct sv_job_request *request)
{
    uint64_t after_ms = (uint64_t)sv_wire_int(request->body, "after_ms");
    if (request->member == NULL)
        return SV_OK;
    struct sv_error why;
    if (request->member->state == SV_JOB_MEMBER_JOINING) {
        sv_missing_from_join(&why, job, request->member->world, after_ms);
        sv_members_remove(job, request->member, SV_JOB_MEMBER_LEFT, "");
        return sv_fail_with(&why);
    }
    sv_error_init(&why, SV_ETIMEDOUT, "after %g s, ", (double)after_ms / 1000);
    bool waited = sv_barrier_expire(job, request, &why) || sv_table_expire(job, request, &why);
    return waited ? sv_fail_with(&why) : SV_OK;
}

static int dispatch(struct sv_job *job, const struct sv_job_request *request)
{
    static const struct {
        const char *type;
        sv_job_handler *handle;
        bool needs_job; /* only from a member of a world that has formed */
    } handlers[] = {
        { "ping", on_ping, false },           { "join", on_join, false },
        { "leave", on_leave, false },         { "expire", on_expire, false },
        { "status", sv_relay_status, false }, { "report", sv_relay_report, false },
        { "failed", on_failed, true },        { "barrier", sv_barrier_enter, true },
        { "put", sv_table_put, true },        { "get", sv_table_get, true },
        { "unset", sv_table_delete, true },   { "delete", sv_deletion_take, true },
        { "claim", sv_claims_open, true },    { "find", sv_claims_find, true },
        { "list", sv_claims_list, true },
    };
    for (size_t i = 0; i < SV_COUNT_OF(handlers); i++) {
        if (!sv_wire_is(request->body, handlers[i].type))
            continue;
        if (handlers[i].needs_job &&
            (request->member == NULL || request->member->state != SV_JOB_MEMBER_PRESENT))
            return sv_fail(SV_EPEERLOST, "the scheduler does not count this process in the job");
        return handlers[i].handle(job, request);
    }
    return sv_fail(SV_EPROTO, "the scheduler (shardvan %s) does not know this request",
                   sv_version());
}

bool sv_job_serve_one(struct sv_job *job)
{
    struct sv_job_request request;
    if (!sv_socket_receive(&job->socket, &request.route, &request.fd, &request.body))
        return false;
    sv_job_end_pending(job, request.fd);
    request.id = sv_wire_int(request.body, "id");
    request.member = sv_dict_find(&job->members, &request.route, sizeof(request.route));
    if (request.member != NULL)
        request.member->heard_ns = job->now_ns;
    if (dispatch(job, &request) != SV_OK)
        sv_job_reply_error(job, &request.route, request.id, sv_error_caught());
    json_decref(request.body);
    return true;
}
