/* The scheduler's messages: to one member, to a world, or to all whom they concern. */
#include <string.h>

#include "ps/control/scheduler/internal.h"

static void send_text(struct sv_job *job, const struct sv_route *route, const char *text,
                      size_t length)
{
    if (zmq_send(job->socket.data, route->bytes, route->length, ZMQ_SNDMORE | ZMQ_DONTWAIT) >= 0) {
        zmq_send(job->socket.data, text, length, ZMQ_DONTWAIT);
        return;
    }
    struct sv_job_member *member = sv_members_find(job, route);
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

void sv_job_tell_world(struct sv_job *job, const struct sv_world *world, json_t *message)
{
    size_t length;
    char *text = dump(job, message, &length);
    for (struct sv_job_member *member = world->members; text && member; member = member->next)
        send_text(job, &member->route, text, length);
    free(text);
}

static bool hears_of(const struct sv_job_member *member, const struct sv_job_member *gone)
{
    return gone->world->number == 0 || gone->world == member->world ||
           member->role == SV_ROLE_SERVER;
}

static void tell(struct sv_job *job, json_t *message, const struct sv_job_member *about)
{
    size_t length;
    char *text = dump(job, message, &length);
    for (struct sv_job_member *member = job->by_route; text && member;
         member = member->by_route.next)
        if (member->world->formed && member->join_id == 0 &&
            (about == NULL || hears_of(member, about)))
            send_text(job, &member->route, text, length);
    free(text);
}

void sv_job_tell_all(struct sv_job *job, json_t *message)
{
    tell(job, message, NULL);
}

void sv_job_tell_gone(struct sv_job *job, const struct sv_job_member *gone)
{
    tell(job, sv_world_gone_message(gone), gone);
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
