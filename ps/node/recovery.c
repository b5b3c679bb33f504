/* Barriers, and the epochs that they begin: how workers get in step again after a failure. */
#include <stdlib.h>

#include "ps/local/local.h"

#define RETRY_PAUSE_MS 100

void sv_node_note_loss(struct sv_node *node)
{
    if (sv_error_status() != SV_EPEERLOST || node->epoch < node->left_before)
        return;
    sv_error_free(node->last_loss);
    node->last_loss = NULL;
    sv_error_keep(&node->last_loss, sv_error_last());
}

/* Those who hear this may not have noticed the loss themselves, so it names that. */
static int why_recovering(const struct sv_node *node, sv_peer_id worker, sv_peer_id cause)
{
    return node->last_loss != NULL ? sv_fail_with(node->last_loss)
                                   : sv_error_recovering(sv_error_last(), worker, cause)->status;
}

int sv_node_why_cancelling(const struct sv_node *node)
{
    sv_peer_id self = sv_member_self(&node->member);
    if (node->epoch < node->left_before)
        return why_recovering(node, self, self);
    sv_error_init(sv_error_last(), SV_ECANCELED, SV_PEER_FORMAT " cancelled it",
                  SV_PEER_ARGS(self));
    sv_error_blame(sv_error_last(), self);
    return SV_ECANCELED;
}

int sv_node_check_not_awaited(const struct sv_node *node)
{
    return node->epoch < node->awaited_in
               ? why_recovering(node, node->awaited_by, node->awaited_cause)
               : SV_OK;
}

void sv_node_hear_of_recovery(struct sv_node *node, const struct sv_member_event *news)
{
    node->awaited_in = news->epoch;
    node->awaited_by = news->peer;
    node->awaited_cause = news->cause;
    if (sv_node_check_not_awaited(node) == SV_OK)
        return;
    sv_hub_fail(&node->hub);
    struct sv_task *task;
    DL_FOREACH(node->tasks, task)
        for (size_t i = 0; i < task->count; i++)
            if (task->flights[i].local != NULL &&
                task->flights[i].blocks_posted < task->flights[i].form.blocks.count)
                sv_flight_fail(&task->flights[i]);
}

static bool is_own(const struct sv_tensor *tensor)
{
    const struct sv_sequence *sequence = &tensor->sequence;
    return sv_sequence_stored(sequence) &&
           sv_sequence_has_writer(sequence, sequence->node->member.rank) &&
           sv_sequence_check_live(sequence) == SV_OK;
}

/* A server that is gone has nothing to tell. */
static void ask_servers(struct sv_flight *flight)
{
    struct sv_sequence *sequence = flight->sequence;
    struct sv_node *node = sequence->node;
    struct sv_round_id round = { .context = sequence->id, .number = sequence->set->last_whole };
    sv_sequence_reach(sequence, sequence->first_server, sequence->spread);
    for (uint32_t step = 0; step < sequence->spread && !flight->failed; step++) {
        int server = sv_server_after(node, sequence->first_server, step);
        if (!node->contacts[server].gone &&
            sv_request_note(flight, server, SV_RECORD_RECALL, round) != SV_OK)
            sv_flight_fail(flight);
    }
}

static void take_answer(const struct sv_flight *flight)
{
    struct sv_tensor *tensor = flight->tensor;
    struct sv_sequence *set = flight->sequence->set;
    set->last_whole = sv_max(set->last_whole, flight->number);
    if (flight->sequence->owner != NULL)
        return;
    if (tensor != NULL && set->last_commit != 0)
        set->last_commit = sv_max(set->last_commit, flight->number);
    if (tensor == NULL || flight->number <= tensor->version)
        return;
    tensor->version = flight->number;
    if (flight->step > 0) {
        tensor->steps = flight->step;
        tensor->hyper = flight->hyper;
    }
}

static int recall(struct sv_node *node, struct sv_tensor *const *tensors, size_t count,
                  bool of_sets)
{
    struct sv_task *task = sv_task_new(node, count);
    if (task == NULL)
        return sv_fail_memory();
    sv_runtime_lock(node->member.runtime);
    uint64_t call = ++node->calls;
    task->count = 0;
    for (size_t i = 0; i < count; i++) {
        struct sv_set *set = of_sets ? sv_sequence_named_set(&tensors[i]->sequence) : NULL;
        if (!is_own(tensors[i]) || (set != NULL && set->met_in_call == call))
            continue;
        if (set != NULL)
            set->met_in_call = call;
        struct sv_flight *flight = &task->flights[task->count++];
        flight->sequence = of_sets ? tensors[i]->sequence.set : &tensors[i]->sequence;
        flight->tensor = of_sets ? NULL : tensors[i];
        flight->label = "asking the servers about";
        flight->stage = SV_STAGE_PINNING;
    }
    task->unended = task->count;
    int status = sv_task_start(task, SV_OK, NULL, &task);
    for (size_t i = 0; status == SV_OK && i < task->count; i++)
        ask_servers(&task->flights[i]);
    sv_runtime_unlock(node->member.runtime);
    if (status != SV_OK)
        return status;
    status = sv_task_wait(task, SV_WAIT_DEFAULT);
    sv_runtime_lock(node->member.runtime);
    for (size_t i = 0; status == SV_OK && i < task->count; i++)
        take_answer(&task->flights[i]);
    sv_runtime_unlock(node->member.runtime);
    sv_task_free(task);
    return status;
}

/* The parts of the optimizers' state, whose assigns commit apart from the tensors' versions. */
static int list_parts(struct sv_node *node, struct sv_tensor *const *tensors, size_t count,
                      struct sv_buffer *parts)
{
    int status = SV_OK;
    sv_runtime_lock(node->member.runtime);
    for (size_t i = 0; i < count; i++) {
        const struct sv_sequence *sequence = &tensors[i]->sequence;
        for (int part = SV_PART_MASTER; part < SV_PART_COUNT && status == SV_OK; part++) {
            if (sv_part_name(&sequence->rule, sequence->dtype, part) == NULL || !is_own(tensors[i]))
                continue;
            status = sv_tensor_open_part(tensors[i], part);
            if (status == SV_OK)
                status = sv_buffer_append(parts, &tensors[i]->states[part], sizeof(void *));
        }
    }
    sv_runtime_unlock(node->member.runtime);
    return status;
}

/* Writers that died may have committed a round on some servers only. The first question finds it,
 * and the second has it committed on the others. */
static int recall_twice(struct sv_node *node, struct sv_tensor *const *tensors, size_t count)
{
    int status = recall(node, tensors, count, true);
    return status == SV_OK ? recall(node, tensors, count, false) : status;
}

int sv_tensors_recall(struct sv_node *node, struct sv_tensor *const *tensors, size_t count)
{
    struct sv_buffer parts = { 0 };
    int status = recall_twice(node, tensors, count);
    if (status == SV_OK)
        status = list_parts(node, tensors, count, &parts);
    if (status == SV_OK && sv_buffer_bytes(&parts) > 0)
        status = recall_twice(node, (void *)sv_buffer_data(&parts),
                              sv_buffer_bytes(&parts) / sizeof(void *));
    sv_buffer_free(&parts);
    return status;
}

/* NCCL cannot take a new process into a communicator, and so the host does without from then on. */
static void retire_host(struct sv_host *host, uint64_t epoch)
{
    const struct sv_member *member = &host->node->member;
    for (int index = 0; index < host->size && !host->retired; index++) {
        uint64_t incarnation = sv_member_peer_info(member, sv_host_peer(host, index))->incarnation;
        host->retired = incarnation > 0 && incarnation <= epoch;
        if (host->retired)
            sv_log(&member->settings.log, SV_LOG_WARN,
                   "no more local reduce on this host, since worker %d has been restarted",
                   host->ranks[index]);
    }
}

static bool has_heard(void *node)
{
    return !((struct sv_node *)node)->member.has_news;
}

void sv_node_hear_news(struct sv_node *node)
{
    if (!has_heard(node))
        sv_runtime_wait(node->member.runtime, has_heard, node, SV_NEVER);
}

static int enter(struct sv_node *node, uint64_t epoch)
{
    struct sv_runtime *runtime = node->member.runtime;
    if (epoch == 0)
        return SV_OK;
    sv_runtime_lock(runtime);
    sv_node_hear_news(node);
    bool is_new = epoch > node->epoch || node->is_apart;
    size_t count = 0;
    struct sv_tensor **tensors =
        is_new ? calloc(HASH_COUNT(node->tensors) + 1, sizeof(struct sv_tensor *)) : NULL;
    for (struct sv_tensor *tensor = node->tensors; tensors != NULL && tensor != NULL;
         tensor = tensor->hh.next)
        tensors[count++] = tensor;
    if (is_new) {
        node->epoch = epoch;
        node->is_apart = false;
        node->has_failed = false;
        node->chores = 0;
        sv_error_free(node->last_loss);
        node->last_loss = NULL;
    }
    if (is_new && node->host != NULL)
        retire_host(node->host, epoch);
    sv_runtime_unlock(runtime);
    int status = !is_new           ? SV_OK
                 : tensors != NULL ? sv_tensors_recall(node, tensors, count)
                                   : sv_fail_memory();
    free(tensors);
    if (status != SV_OK) { /* its counts of steps may be behind */
        sv_runtime_lock(runtime);
        node->left_before = epoch + 1;
        sv_runtime_unlock(runtime);
    }
    return status;
}

static bool has_push_in_flight(const struct sv_node *node)
{
    const struct sv_task *task;
    DL_FOREACH(node->tasks, task) {
        if (task->unended > 0 && task->chore != NULL)
            return true;
        for (size_t i = 0; task->unended > 0 && i < task->count; i++)
            if ((task->flights[i].action & SV_PUSH) && task->flights[i].stage != SV_STAGE_ENDED)
                return true;
    }
    return false;
}

int sv_node_barrier(struct sv_node *node)
{
    uint64_t epoch;
    sv_runtime_lock(node->member.runtime);
    bool ready = (node->has_failed || node->is_apart) && !has_push_in_flight(node);
    sv_runtime_unlock(node->member.runtime);
    int status =
        sv_control_barrier(node->member.control, ready ? SV_ARRIVAL_READY : SV_ARRIVAL_PLAIN,
                           sv_member_self(&node->member), &epoch);
    if (status == SV_EPEERLOST)
        node->has_failed = true;
    return status == SV_OK ? enter(node, epoch) : status;
}

int sv_node_restarted(const struct sv_node *node)
{
    return node->member.incarnation > 0;
}

static bool is_idle(void *node)
{
    const struct sv_task *task = ((struct sv_node *)node)->tasks;
    while (task != NULL && task->unended == 0)
        task = task->next;
    return task == NULL;
}

static bool none_resumes(void *argument)
{
    const struct sv_node *node = argument;
    for (int server = 0; server < node->member.servers; server++)
        if (node->contacts[server].resuming && !node->contacts[server].gone)
            return false;
    return true;
}

/* Names the servers that this worker has no working link to, though the scheduler counts them in.
 */
static int fail_unreachable(const struct sv_node *node)
{
    sv_error_init(sv_error_last(), SV_ETIMEDOUT, "after %g s, this worker had no new link to",
                  (double)node->member.settings.timeout_ms / 1000);
    for (int server = 0; server < node->member.servers; server++) {
        const struct sv_contact *contact = &node->contacts[server];
        if (!contact->departed && (contact->gone || contact->resuming))
            sv_error_blame(sv_error_last(), sv_peer(SV_ROLE_SERVER, server));
    }
    sv_error_append_blamed(sv_error_last());
    sv_error_append(sv_error_last(), "; check the network between them, and the scheduler");
    return SV_ETIMEDOUT;
}

/* Workers that have seen no failure learn of it from their next push. */
static int leave_epoch(struct sv_node *node, uint64_t *left_p)
{
    sv_runtime_lock(node->member.runtime);
    uint64_t epoch = *left_p = node->epoch;
    node->left_before = epoch + 1;
    sv_node_why_cancelling(node);
    sv_hub_fail(&node->hub);
    struct sv_task *task;
    DL_FOREACH(node->tasks, task)
        sv_task_cancel_locked(task);
    sv_runtime_wait(node->member.runtime, is_idle, node, SV_NEVER);
    for (int server = 0; server < node->member.servers; server++)
        sv_contact_recover(node, server);
    uint64_t deadline_ns = sv_deadline_ns(node->member.settings.timeout_ms);
    bool resumed = sv_runtime_wait(node->member.runtime, none_resumes, node, deadline_ns);
    int status = resumed ? SV_OK : fail_unreachable(node);
    sv_runtime_unlock(node->member.runtime);
    return status;
}

static bool reaches_all(void *argument)
{
    const struct sv_node *node = argument;
    for (int server = 0; server < node->member.servers; server++)
        if (node->contacts[server].gone && !node->contacts[server].departed)
            return false;
    return true;
}

/* A recovery succeeds while a server runs but is out of reach, and the caller's next task then
 * fails at once. So that its loop neither spins nor lasts for ever, such recoveries pause, and time
 * out together. */
static int check_reach(struct sv_node *node)
{
    struct sv_runtime *runtime = node->member.runtime;
    int status = SV_OK;
    sv_runtime_lock(runtime);
    if (sv_runtime_wait(runtime, reaches_all, node, sv_deadline_ns(RETRY_PAUSE_MS)))
        node->reach_by_ns = 0;
    else if (node->reach_by_ns == 0)
        node->reach_by_ns = sv_deadline_ns(node->member.settings.timeout_ms);
    else if (sv_now_ns() >= node->reach_by_ns)
        status = fail_unreachable(node);
    sv_runtime_unlock(runtime);
    return status;
}

/* A worker that recovers waits for every other member, so it can only have lost the scheduler. That
 * is for good, and must not look like the losses that callers recover from. */
static int await_others(struct sv_node *node, sv_peer_id cause, uint64_t *epoch_p)
{
    int status = sv_control_barrier(node->member.control, SV_ARRIVAL_PATIENT, cause, epoch_p);
    if (status != SV_EPEERLOST)
        return status;
    sv_error_append(sv_error_last(),
                    "; this process cannot join again, so end it and start a new one");
    return sv_error_last()->status = SV_ENOJOB;
}

/* The others may hear of this recovery before they hear of the loss. */
static sv_peer_id cause_of_recovery(struct sv_node *node)
{
    sv_runtime_lock(node->member.runtime);
    const struct sv_error *loss = node->last_loss;
    sv_peer_id cause =
        loss != NULL && loss->blamed_count > 0 ? loss->blamed[0] : sv_member_self(&node->member);
    sv_runtime_unlock(node->member.runtime);
    return cause;
}

int sv_node_recover(struct sv_node *node)
{
    sv_peer_id cause = cause_of_recovery(node);
    uint64_t left;
    int status = leave_epoch(node, &left);
    uint64_t epoch = left;
    /* The first may be an ordinary barrier that timed out here, and that the others have passed. */
    while (status == SV_OK && epoch <= left)
        status = await_others(node, cause, &epoch);
    if (status == SV_OK)
        status = enter(node, epoch);
    if (status == SV_OK)
        status = check_reach(node);
    return status == SV_OK ? SV_OK : sv_fail_within("cannot recover");
}
