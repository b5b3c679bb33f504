/* Finding out why a task has not ended: which operation holds it up, and what the peers know. */
#include <stdio.h>
#include <stdlib.h>

#include "ps/op/internal.h"

#include "src/base/text.h"

enum {
    /* How long a timed-out wait may go on to learn why, and how long a report may. */
    MIN_PATIENCE_MS = 200,
    MAX_PATIENCE_MS = 1000,
    REPORT_PATIENCE_MS = 500,
    MAX_HOPS = 32, /* from one operation to what it waits for; a program can make them a circle */
};

/* It stays until it is answered, which may be after its inquiry. */
struct question {
    struct sv_request request;
    struct sv_inquiry *inquiry; /* or NULL */
    struct question *prev, *next;
};

/* Once begun it needs no task, since another thread may free one while the answers come. */
struct sv_inquiry {
    struct sv_error finding;
    struct sv_peer *holders[2]; /* have what the operation waits for, until they have answered */
    struct question *unanswered;
    char others[SV_ERROR_TEXT_BYTES / 2]; /* the other peers' words, which come after theirs */
    size_t more_items;
    bool is_bare;         /* the finding does not say what the operation is */
    uint64_t deadline_ns; /* of one that passes look at */
};

static const struct sv_operation *first_unended(const struct sv_task *task)
{
    SV_EACH_OPERATION(operation, task)
        if (operation->state != SV_OPERATION_ENDED)
            return operation;
    return NULL;
}

/* The oldest operation that a pause waits for, or NULL. */
static const struct sv_operation *first_before_pause(const struct sv_tasks *tasks)
{
    const struct sv_task *task;
    DL_FOREACH(tasks->running, task)
        SV_EACH_OPERATION(operation, task)
            if (operation->queue != NULL && task->pauses < tasks->pauses)
                return operation;
    return NULL;
}

/* One that waits for a peer says the most. */
static const struct sv_operation *busiest_child(const struct sv_operation *parent)
{
    const struct sv_operation *child, *found = NULL;
    DL_FOREACH2(parent->children, child, next_child)
        if (child->state != SV_OPERATION_ENDED &&
            (found == NULL || (found->requests == NULL && child->requests != NULL)))
            found = child;
    return found;
}

/* The operation of this worker's that it waits for, or NULL. */
static const struct sv_operation *blocker_of(const struct sv_operation *operation)
{
    const struct sv_tasks *tasks = operation->task->tasks;
    struct sv_operation_facts facts = sv_operation_inspect(operation);
    if (operation == tasks->pauser)
        return facts.inner != NULL ? first_unended(facts.inner) : first_before_pause(tasks);
    if (operation->inner_tasks > 0 && facts.inner != NULL)
        return first_unended(facts.inner);
    if (operation->has_started_children || operation->has_failed)
        return busiest_child(operation);
    if (operation->state != SV_OPERATION_WAITING)
        return facts.blocker;
    if (operation->parent != NULL && !operation->parent->has_started_children)
        return operation->parent;
    if (operation->queue != NULL && operation->queue->first != operation)
        return operation->queue->first;
    if (sv_ordering_waits(operation))
        return sv_ordering_blocker(operation);
    return operation->list == &tasks->paused ? tasks->pauser : NULL;
}

static void on_answered(struct sv_request *request, const struct sv_error *answer,
                        const void *payload, size_t bytes)
{
    (void)payload, (void)bytes;
    struct question *question = SV_CONTAINER_OF(request, struct question, request);
    struct sv_inquiry *inquiry = question->inquiry;
    struct sv_peer *peer = sv_request_peer(request);
    if (inquiry != NULL)
        DL_DELETE(inquiry->unanswered, question);
    free(question);
    if (inquiry == NULL || answer == NULL || sv_link_error(sv_peer_link(peer)) != NULL)
        return;
    if (peer != inquiry->holders[0] && peer != inquiry->holders[1]) {
        sv_text_append(inquiry->others, sizeof(inquiry->others), "%s", answer->text);
        return;
    }
    inquiry->holders[peer == inquiry->holders[1]] = NULL;
    sv_error_append(&inquiry->finding, "%s", answer->text);
    for (uint32_t i = 0; i < answer->blamed_count; i++)
        sv_error_blame(&inquiry->finding, answer->blamed[i]);
}

static void put_question(struct sv_inquiry *inquiry, struct sv_peer *peer, uint64_t subject,
                         struct sv_round_id round)
{
    struct question *question = malloc(sizeof(*question));
    if (question == NULL ||
        sv_request_explanation(&question->request, peer, subject, round, on_answered) != SV_OK) {
        free(question);
        return;
    }
    question->inquiry = inquiry;
    DL_APPEND(inquiry->unanswered, question);
}

/* Any member that this worker posts to may have a round that waits for it. A status report only
 * looks on, and so makes no new links to servers. */
static void ask(struct sv_inquiry *inquiry, const struct sv_operation *culprit,
                const struct sv_operation_facts *facts, bool is_report)
{
    const struct sv_member *member = culprit->task->tasks->member;
    const struct sv_request *request =
        culprit->requests != NULL ? &culprit->requests->request : NULL;
    uint64_t subject = request != NULL ? sv_request_id(request) : 0;
    inquiry->holders[0] = request != NULL                 ? sv_request_peer(request)
                          : culprit->awaited_peer != NULL ? culprit->awaited_peer
                                                          : facts->holder;
    inquiry->holders[1] = facts->is_relayed ? facts->holder : NULL;
    for (int i = 0; i < member->servers + member->workers; i++) {
        struct sv_peer *peer = i < member->servers ? sv_member_server(member, i)
                                                   : sv_member_worker(member, i - member->servers);
        if (sv_peer_link(peer) != NULL || (i < member->servers && !is_report) ||
            peer == inquiry->holders[0] || peer == inquiry->holders[1])
            put_question(inquiry, peer, subject, facts->round);
    }
}

/* The inquiry is zeroed, but for a finding that says what has become of the task. */
static void begin(struct sv_inquiry *inquiry, const struct sv_task *task, bool is_report)
{
    const struct sv_operation *culprit = first_unended(task), *pauser = NULL, *blocker;
    for (int hops = 0; hops < MAX_HOPS && (blocker = blocker_of(culprit)) != NULL; hops++) {
        pauser = culprit == task->tasks->pauser ? culprit : pauser;
        culprit = blocker;
    }
    struct sv_operation_facts facts = sv_operation_inspect(culprit);
    if (culprit->list == &task->tasks->unregistered)
        facts.delay = "; its buffers are being registered with the NIC";
    else if (culprit->state == SV_OPERATION_WAITING && culprit->task->awaits_stream)
        facts.delay = "; the GPU has not finished the work that was on the stream before it";
    sv_error_append(&inquiry->finding, "%s", facts.delay != NULL ? facts.delay : "");
    if (culprit->ops->explain != NULL)
        culprit->ops->explain(culprit, &inquiry->finding);
    bool is_step = culprit->task->frees_itself && culprit->task->outer != NULL;
    if (!inquiry->is_bare)
        sv_operation_describe(is_step ? culprit->task->outer : culprit, &inquiry->finding);
    if (pauser != NULL)
        sv_operation_describe(pauser, &inquiry->finding);
    for (size_t i = 0, seen = 0; i < task->count; i++)
        if (((const struct sv_operation *)sv_task_item(task, i))->state != SV_OPERATION_ENDED)
            inquiry->more_items = seen++;
    if (culprit != task->tasks->pauser)
        ask(inquiry, culprit, &facts, is_report);
}

static const struct sv_error *conclude(struct sv_inquiry *inquiry)
{
    struct question *question;
    DL_FOREACH(inquiry->unanswered, question)
        question->inquiry = NULL;
    struct sv_error *finding = &inquiry->finding;
    for (size_t i = 0; i < SV_COUNT_OF(inquiry->holders); i++) {
        if (inquiry->holders[i] == NULL)
            continue;
        sv_peer_id holder = sv_peer_name(inquiry->holders[i]);
        sv_error_append(finding, "; " SV_PEER_FORMAT " does not answer", SV_PEER_ARGS(holder));
        sv_error_blame(finding, holder);
    }
    sv_error_append(finding, "%s", inquiry->others);
    if (inquiry->more_items > 0)
        sv_error_append(finding, "; %zu more of the task's tensors are waiting",
                        inquiry->more_items);
    return finding;
}

struct inquiries {
    const struct sv_inquiry *all;
    size_t count;
    const struct sv_task *task; /* whose end makes the answers needless; or NULL */
};

static bool are_settled(void *argument)
{
    const struct inquiries *asked = argument;
    bool answered = true;
    for (size_t i = 0; i < asked->count; i++)
        answered &= asked->all[i].unanswered == NULL;
    return answered || (asked->task != NULL && asked->task->unended == 0);
}

int sv_task_explain_timeout(struct sv_task *task, uint64_t waited_ms)
{
    uint64_t patience_ms = sv_min(sv_max(waited_ms, MIN_PATIENCE_MS), MAX_PATIENCE_MS);
    struct sv_inquiry inquiry = { 0 };
    sv_error_init(&inquiry.finding, SV_ETIMEDOUT, "timed out after %g s", (double)waited_ms / 1000);
    begin(&inquiry, task, false);
    sv_runtime_wait(task->tasks->member->runtime, are_settled,
                    &(struct inquiries){ &inquiry, 1, task }, sv_deadline_ns(patience_ms));
    const struct sv_error *finding = conclude(&inquiry);
    return sv_fail_with(sv_task_has_ended(task) ? task->error : finding);
}

struct sv_inquiry *sv_inquiry_begin(const struct sv_task *task)
{
    struct sv_inquiry *inquiry = calloc(1, sizeof(*inquiry));
    if (inquiry == NULL)
        return NULL;
    sv_error_init(&inquiry->finding, SV_ETIMEDOUT, "%s", "");
    inquiry->is_bare = true;
    inquiry->deadline_ns = sv_deadline_ns(MAX_PATIENCE_MS);
    begin(inquiry, task, false);
    return inquiry;
}

bool sv_inquiry_is_settled(const struct sv_inquiry *inquiry)
{
    return inquiry == NULL || inquiry->unanswered == NULL || sv_now_ns() >= inquiry->deadline_ns;
}

void sv_inquiry_end(struct sv_inquiry **inquiry_p, struct sv_error *error)
{
    const struct sv_error *finding = *inquiry_p != NULL ? conclude(*inquiry_p) : NULL;
    if (finding != NULL && error != NULL) {
        sv_error_append(error, "%s", finding->text);
        for (uint32_t i = 0; i < finding->blamed_count; i++)
            sv_error_blame(error, finding->blamed[i]);
    }
    free(*inquiry_p);
    *inquiry_p = NULL;
}

void sv_tasks_report_waits(const struct sv_task *const *tasks, size_t count, struct sv_waits *waits,
                           uint64_t now_ns)
{
    struct sv_inquiry inquiries[SV_REPORT_MAX_WAITS] = { 0 };
    struct sv_wait subjects[SV_REPORT_MAX_WAITS];
    char names[SV_REPORT_MAX_WAITS][SV_MAX_NAME_BYTES + 1];
    for (size_t i = 0; i < count; i++) {
        struct sv_operation_facts facts = sv_operation_inspect(first_unended(tasks[i]));
        snprintf(names[i], sizeof(names[i]), "%s", facts.name);
        subjects[i] =
            (struct sv_wait){ facts.kind, names[i], facts.round.number, tasks[i]->since_ns };
        sv_error_init(&inquiries[i].finding, SV_ETIMEDOUT, "waiting");
        begin(&inquiries[i], tasks[i], true);
    }
    sv_runtime_wait(tasks[0]->tasks->member->runtime, are_settled,
                    &(struct inquiries){ inquiries, count, NULL },
                    sv_deadline_ns(REPORT_PATIENCE_MS));
    for (size_t i = 0; i < count; i++)
        sv_waits_list(waits, &subjects[i], conclude(&inquiries[i]), now_ns);
}
