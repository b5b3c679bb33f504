/* Finding out why a task has not ended, by asking the servers and the host's leader. */
#include <stdio.h>
#include <string.h>

#include "ps/checkpoint/job.h"
#include "ps/local/local.h"
#include "ps/op/order.h"

enum {
    REPORT_PATIENCE_MS = 500
};

/* Once begun it needs no task, since another thread may free one while the answers come. */
struct sv_inquiry {
    struct sv_node *node;
    uint64_t request_id;
    const struct sv_link *holder; /* has what the flight waits for; its words come first */
    bool holder_answered;
    struct sv_buffer unanswered; /* links. Two inquiries may have one request id */
    size_t more_tensors;
    char subject[SV_ERROR_TEXT_BYTES];
    struct sv_error finding;
    char others[SV_ERROR_TEXT_BYTES / 2];
    struct sv_inquiry *prev, *next;
};

/* Returns whether the link's answer was due. */
static bool tick_off(struct sv_inquiry *inquiry, const struct sv_link *link)
{
    const void **links = (void *)sv_buffer_data(&inquiry->unanswered);
    for (size_t i = 0; i < sv_buffer_bytes(&inquiry->unanswered) / sizeof(*links); i++) {
        if (links[i] == link) {
            links[i] = links[0];
            sv_buffer_consume(&inquiry->unanswered, sizeof(*links));
            return true;
        }
    }
    return false;
}

int sv_inquiry_take(struct sv_node *node, struct sv_link *link, const void *data, size_t bytes)
{
    const struct sv_note *note = data;
    if (bytes < sizeof(*note))
        return sv_record_refuse(SV_RECORD_EXPLANATION, bytes);
    struct sv_inquiry *inquiry = node->inquiries;
    while (inquiry != NULL && !(inquiry->request_id == note->request_id && tick_off(inquiry, link)))
        inquiry = inquiry->next;
    if (inquiry == NULL)
        return SV_OK; /* too late */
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
static const struct sv_flight *first_early(const struct sv_node *node,
                                           const struct sv_sequence *set)
{
    const struct sv_task *task;
    DL_FOREACH(node->tasks, task)
        for (const struct sv_flight *flight = task->flights; flight < task->flights + task->count;
             flight++)
            if (set != NULL ? flight->holds_state && sv_sequence_turns(flight->sequence) == set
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
        const struct sv_sequence *set = sv_sequence_turns(flight->sequence);
        flight = set->state_flying > 0 ? first_early(task->node, set) : set->turns;
    }
    flight = sv_ordering_blocker(flight);
    if (sv_chore_delays(flight))
        return culprit_of(task->node->chore->task);
    const struct sv_flight *follower = flight->followers;
    while (follower != NULL && follower->requests == NULL && follower->local == NULL)
        follower = follower->next_follower;
    return flight->requests == NULL && follower != NULL ? follower : flight;
}

static void put_question(struct sv_inquiry *inquiry, struct sv_link *link,
                         const struct sv_note *question)
{
    if (sv_buffer_append(&inquiry->unanswered, &link, sizeof(void *)) == SV_OK)
        sv_link_send(link, SV_RECORD_EXPLAIN, question, sizeof(*question));
}

static void ask(struct sv_inquiry *inquiry, const struct sv_flight *flight, bool is_onlooker)
{
    struct sv_node *node = inquiry->node;
    const struct sv_request *request = flight->requests;
    inquiry->request_id = request != NULL ? request->request_id : ++node->last_request_id;
    struct sv_note question = { .request_id = inquiry->request_id,
                                .round = { .context = flight->sequence->id,
                                           .number = flight->number } };
    for (int server = 0; server < node->member.servers; server++) {
        if (is_onlooker && node->contacts[server].link == NULL)
            continue;
        int status = sv_contact_reach(node, server);
        if (status == SV_OK || status == SV_EAGAIN)
            put_question(inquiry, node->contacts[server].link, &question);
    }
    if (request != NULL) {
        inquiry->holder = node->contacts[request->server].link;
    } else if (flight->local != NULL && flight->local->shares != NULL) {
        struct sv_link *leader = flight->local->team->leader;
        inquiry->holder = leader;
        put_question(inquiry, leader, &question);
    } else if (flight->queue == &node->contacts[flight->form.first_server].held) {
        inquiry->holder = node->contacts[flight->form.first_server].link;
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

/* The last error says what has become of the task. An onlooker makes no new links. */
static void begin(struct sv_inquiry *inquiry, const struct sv_task *task, bool is_onlooker)
{
    const struct sv_flight *flight = culprit_of(task);
    *inquiry = (struct sv_inquiry){ .node = task->node, .more_tensors = task->unended - 1 };
    if (flight != NULL) {
        sv_error_append(sv_error_last(), "%s", local_cause(flight));
        sv_flight_describe(flight);
    }
    if (task->chore != NULL || flight == NULL || flight->sequence->unnamed)
        sv_chore_describe(task->node->chore);
    snprintf(inquiry->subject, sizeof(inquiry->subject), "%s", sv_last_error());
    if (flight != NULL)
        ask(inquiry, flight, is_onlooker);
    DL_APPEND(task->node->inquiries, inquiry);
}

/* Sets the last error to all that is known. */
static void conclude(struct sv_inquiry *inquiry)
{
    DL_DELETE(inquiry->node->inquiries, inquiry);
    sv_buffer_free(&inquiry->unanswered);
    sv_error_init(sv_error_last(), SV_ETIMEDOUT, "%s%s", inquiry->subject, inquiry->finding.text);
    for (uint32_t i = 0; i < inquiry->finding.blamed_count; i++)
        sv_error_blame(sv_error_last(), inquiry->finding.blamed[i]);
    if (inquiry->holder != NULL && !inquiry->holder_answered) {
        sv_error_append(sv_error_last(), "; " SV_PEER_FORMAT " does not answer",
                        SV_PEER_ARGS(sv_link_peer(inquiry->holder)));
        sv_error_blame(sv_error_last(), sv_link_peer(inquiry->holder));
    }
    sv_error_append(sv_error_last(), "%s", inquiry->others);
    if (inquiry->more_tensors > 0)
        sv_error_append(sv_error_last(), "; %zu more of the task's tensors are waiting",
                        inquiry->more_tensors);
}

struct questions {
    struct sv_inquiry *inquiries;
    size_t count;
    const struct sv_task *task; /* whose end makes the answers needless; or NULL */
};

static bool settled(void *argument)
{
    const struct questions *asked = argument;
    bool answered = true;
    for (size_t i = 0; i < asked->count; i++)
        answered &= sv_buffer_bytes(&asked->inquiries[i].unanswered) == 0;
    return answered || (asked->task != NULL && asked->task->unended == 0);
}

void sv_task_explain(struct sv_task *task, uint64_t waited_ms, uint64_t patience_ms)
{
    struct sv_inquiry inquiry;
    sv_error_init(sv_error_last(), SV_ETIMEDOUT, "timed out after %g s", (double)waited_ms / 1000);
    begin(&inquiry, task, false);
    sv_runtime_wait(task->node->member.runtime, settled, &(struct questions){ &inquiry, 1, task },
                    sv_deadline_ns(patience_ms));
    conclude(&inquiry);
}

/* name has room for what the wait's name points to. */
static struct sv_wait wait_of(const struct sv_task *task, char name[SV_MAX_NAME_BYTES + 1])
{
    const struct sv_chore *chore = task->chore;
    const struct sv_flight *flight = task->flights;
    while (chore == NULL && flight->stage == SV_STAGE_ENDED)
        flight++;
    snprintf(name, SV_MAX_NAME_BYTES + 1, "%s",
             chore != NULL ? chore->subject.folder : flight->sequence->name);
    struct sv_wait wait = { .name = name, .since_ns = task->since_ns };
    if (chore != NULL) {
        wait.kind = sv_chore_loads(chore) ? "load" : "save";
    } else {
        wait.kind = sv_flight_operation(flight);
        if ((flight->action & SV_PUSH) || flight->stage > SV_STAGE_PINNING)
            wait.round = flight->number;
    }
    return wait;
}

void sv_tasks_report(const struct sv_task *const *tasks, size_t count, struct sv_waits *waits,
                     uint64_t now_ns)
{
    struct sv_inquiry inquiries[SV_REPORT_MAX_WAITS];
    struct sv_wait subjects[SV_REPORT_MAX_WAITS];
    char names[SV_REPORT_MAX_WAITS][SV_MAX_NAME_BYTES + 1];
    for (size_t i = 0; i < count; i++) {
        subjects[i] = wait_of(tasks[i], names[i]);
        sv_error_init(sv_error_last(), SV_ETIMEDOUT, "waiting");
        begin(&inquiries[i], tasks[i], true);
    }
    sv_runtime_wait(tasks[0]->node->member.runtime, settled,
                    &(struct questions){ inquiries, count, NULL },
                    sv_deadline_ns(REPORT_PATIENCE_MS));
    for (size_t i = 0; i < count; i++) {
        conclude(&inquiries[i]);
        sv_waits_list(waits, &subjects[i], sv_error_last(), now_ns);
    }
}
