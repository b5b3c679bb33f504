/* Finding out why a task has not ended, by asking the servers and the host's leader. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ps/worker/chore.h"
#include "ps/worker/local.h"

struct sv_inquiry {
    struct sv_task *task;
    uint64_t ticket;
    const struct sv_link *holder; /* has what the flight waits for; its words come first */
    bool holder_answered;
    int unanswered;
    struct sv_error finding;
    char others[SV_ERROR_TEXT_BYTES / 2];
    struct sv_inquiry *prev, *next;
};

int sv_inquiry_take(struct sv_node *node, struct sv_link *link, const void *data, size_t bytes)
{
    const struct sv_note *note = data;
    if (bytes < sizeof(*note))
        return sv_record_refuse(SV_RECORD_EXPLANATION, bytes);
    struct sv_inquiry *inquiry;
    DL_SEARCH_SCALAR(node->inquiries, inquiry, ticket, note->ticket);
    if (inquiry == NULL)
        return SV_OK; /* too late */
    inquiry->unanswered--;
    sv_fault_raise(data, bytes, sizeof(*note));
    if (link == inquiry->holder) {
        inquiry->holder_answered = true;
        sv_error_copy(&inquiry->finding, sv_error_last());
    } else {
        size_t used = strlen(inquiry->others);
        snprintf(inquiry->others + used, sizeof(inquiry->others) - used, "%s", sv_last_error());
    }
    return SV_OK;
}

/* The oldest of the flights that a save, a load or a turn waits for; only of that set, if given. */
static const struct sv_flight *first_early(const struct sv_node *node, const struct sv_series *set)
{
    const struct sv_task *task;
    DL_FOREACH(node->tasks, task)
        for (const struct sv_flight *flight = task->flights; flight < task->flights + task->count;
             flight++)
            if (set != NULL ? flight->holds_state && sv_series_turns(flight->series) == set
                            : flight->is_early)
                return flight;
    return NULL;
}

/* The flight that holds the task up: its first, or what that one waits for. NULL if it is a save or
 * load that waits for none. */
static const struct sv_flight *culprit_of(const struct sv_task *task)
{
    if (task->chore != NULL) {
        const struct sv_task *inner = task->chore->inner;
        return inner != NULL && inner->unended > 0 ? culprit_of(inner)
                                                   : first_early(task->node, NULL);
    }
    const struct sv_flight *flight = task->flights;
    while (flight->stage == SV_STAGE_ENDED)
        flight++;
    if (flight->has_turn) {
        const struct sv_series *set = sv_series_turns(flight->series);
        flight = set->state_flying > 0 ? first_early(task->node, set) : set->turns;
    }
    if (sv_chore_delays(flight))
        return culprit_of(task->node->chore->task);
    const struct sv_flight *follower = flight->followers;
    while (follower != NULL && follower->requests == NULL && follower->local == NULL)
        follower = follower->next_follower;
    return flight->requests == NULL && follower != NULL ? follower : flight;
}

static void ask(struct sv_inquiry *inquiry, const struct sv_flight *flight)
{
    struct sv_node *node = inquiry->task->node;
    const struct sv_request *request = flight->requests;
    inquiry->ticket = request != NULL ? request->ticket : ++node->last_ticket;
    struct sv_note question = { .ticket = inquiry->ticket,
                                .round = { .context = flight->series->id,
                                           .number = flight->number } };
    for (int server = 0; server < node->member.servers; server++) {
        int status = sv_contact_reach(node, server);
        if (status == SV_OK || status == SV_EAGAIN) {
            sv_link_send(node->contacts[server].link, SV_RECORD_EXPLAIN, &question,
                         sizeof(question));
            inquiry->unanswered++;
        }
    }
    if (request != NULL) {
        inquiry->holder = node->contacts[request->server].link;
    } else if (flight->local != NULL && flight->local->shares != NULL) {
        struct sv_link *leader = flight->local->team->leader;
        inquiry->holder = leader;
        sv_link_send(leader, SV_RECORD_EXPLAIN, &question, sizeof(question));
        inquiry->unanswered++;
    }
    for (int server = 0; flight->queue == &node->unlinked && server < node->member.servers;
         server++)
        if (node->contacts[server].connecting && inquiry->holder == NULL)
            inquiry->holder = node->contacts[server].link;
}

static const char *local_cause(const struct sv_flight *flight)
{
    if (flight->on_gpu && flight->task->awaits_stream)
        return "; the GPU has not finished the work that was on the stream before it";
    if (flight->local != NULL && flight->local->team->forming)
        return "; not all of the host's workers that hold terms of it have come to start NCCL";
    return "";
}

static bool settled(void *argument)
{
    const struct sv_inquiry *inquiry = argument;
    return inquiry->unanswered <= 0 || inquiry->task->unended == 0;
}

void sv_task_explain(struct sv_task *task, uint64_t waited_ms, uint64_t patience_ms)
{
    struct sv_node *node = task->node;
    const struct sv_flight *flight = culprit_of(task);
    struct sv_inquiry inquiry = { .task = task };
    /* Written now, since another task's flight may be gone by the time that the answers come. */
    char subject[SV_ERROR_TEXT_BYTES];
    sv_error_set(SV_ETIMEDOUT, "timed out after %g s%s", (double)waited_ms / 1000,
                 flight != NULL ? local_cause(flight) : "");
    if (flight != NULL)
        sv_flight_describe(flight);
    if (task->chore != NULL || flight == NULL || flight->series->unnamed)
        sv_chore_describe(node->chore);
    snprintf(subject, sizeof(subject), "%s", sv_last_error());

    if (flight != NULL)
        ask(&inquiry, flight);
    DL_APPEND(node->inquiries, &inquiry);
    sv_transport_wait(node->member.transport, settled, &inquiry, sv_deadline_ns(patience_ms));
    DL_DELETE(node->inquiries, &inquiry);

    sv_error_set(SV_ETIMEDOUT, "%s%s", subject, inquiry.finding.text);
    for (uint32_t i = 0; i < inquiry.finding.blamed_count; i++)
        sv_error_blame(inquiry.finding.blamed[i]);
    if (inquiry.holder != NULL && !inquiry.holder_answered) {
        sv_error_append("; " SV_PEER_FORMAT " does not answer",
                        SV_PEER_ARGS(sv_link_peer(inquiry.holder)));
        sv_error_blame(sv_link_peer(inquiry.holder));
    }
    sv_error_append("%s", inquiry.others);
    if (task->unended > 1)
        sv_error_append("; %zu more of the task's tensors are waiting", task->unended - 1);
}
