/* Deleting a tensor or a set: ending what uses it, and having the servers free it. */
#include "ps/store/client/internal.h"

static void fail_if_hopeless(struct sv_operation *operation, const struct sv_error *why)
{
    if (sv_version_is_hopeless(operation))
        sv_operation_fail(operation, why);
}

/* Refuse new calls, and end those under way. */
static int drain(struct sv_sequence *sequence)
{
    const struct sv_member *member = sequence->store->member;
    struct sv_tasks *tasks = sequence->store->tasks;
    uint64_t deadline_ns = sv_deadline_ns(member->settings.timeout_ms);
    if (!sv_queues_await_resume(tasks, deadline_ns))
        return sv_fail(SV_ETIMEDOUT, "a save or load is still under way; wait for it first");
    sv_handle_set_state(sequence, SV_HANDLE_DELETING);
    const struct sv_error *why = sv_error_blaming(
        member->self, SV_ECANCELED, SV_PEER_FORMAT " deleted \"%s\" before it had ended",
        SV_PEER_ARGS(member->self), sequence->name);
    if (sv_scope_await(tasks, &sequence->scope, true, deadline_ns)) {
        sv_scope_visit(tasks, &sequence->scope, fail_if_hopeless, why);
        if (sv_scope_await(tasks, &sequence->scope, false, deadline_ns))
            return SV_OK;
    }
    sv_scope_visit(tasks, &sequence->scope, sv_operation_fail, why);
    sv_scope_await(tasks, &sequence->scope, false, SV_NEVER);
    return SV_OK;
}

struct deletion {
    struct sv_operation operation;
    struct sv_sequence *sequence;
};

static int advance(struct sv_operation *operation)
{
    struct sv_sequence *sequence = ((struct deletion *)operation)->sequence;
    struct sv_delete_record record = { .sequence = sequence->id };
    struct sv_request_spec request = { SV_RECORD_DELETE, &record, sizeof(record), 0, NULL };
    sv_operation_finish(operation); /* once the servers have answered */
    return sv_sequence_ask(sequence, operation, &request, NULL);
}

static void inspect(const struct sv_operation *operation, struct sv_operation_facts *facts)
{
    facts->kind = "delete";
    facts->name = ((const struct deletion *)operation)->sequence->name;
}

/* The scheduler has told the servers too, so one that cannot be asked is no failure. */
static void await_servers(struct sv_sequence *sequence)
{
    static const struct sv_operation_ops ops = { .bytes = sizeof(struct deletion),
                                                 .advance = advance,
                                                 .inspect = inspect };
    struct sv_task *task = sv_task_new(sequence->store->tasks, &ops, 1);
    if (task == NULL)
        return;
    ((struct deletion *)sv_task_item(task, 0))->sequence = sequence;
    sv_runtime_lock(sv_sequence_runtime(sequence));
    (void)sv_task_run_and_unlock(task, SV_OK, SV_WAIT_DEFAULT);
}

/* All but freeing the handle. The caller holds a reference. */
static int delete_sequence(struct sv_sequence *sequence)
{
    const struct sv_member *member = sequence->store->member;
    sv_runtime_lock(member->runtime);
    bool was_deleted = sequence->state == SV_HANDLE_DELETED, is_last = false;
    int status = was_deleted ? SV_OK : drain(sequence);
    sv_runtime_unlock(member->runtime);
    if (status == SV_OK && !was_deleted && member->world == 0)
        status = sv_control_delete(member->control, (uint32_t)sequence->id, &is_last);
    if (is_last && sequence->keep > 0)
        await_servers(sequence);
    return status == SV_OK ? SV_OK : sv_fail_within("cannot delete \"%s\"", sequence->name);
}

int sv_tensor_delete(struct sv_tensor *tensor)
{
    struct sv_sequence *sequence = &tensor->sequence;
    if (sequence->owner != NULL)
        return sv_fail(SV_EINVAL, "\"%s\" is an optimizer's state, and is deleted with \"%s\"",
                       sequence->name, sequence->owner->name);
    sv_tensor_ref(tensor);
    int status = delete_sequence(sequence);
    SV_LOCK_GUARD(sv_sequence_runtime(sequence));
    sequence->refs--;
    if (status == SV_OK)
        sv_tensor_retire(tensor);
    return status;
}

int sv_set_delete(struct sv_set *set)
{
    sv_set_ref(set);
    int status = delete_sequence(&set->sequence);
    if (status == SV_OK) {
        sv_set_release(set);
        SV_LOCK_GUARD(sv_sequence_runtime(&set->sequence));
        sv_set_retire(set);
    }
    sv_set_unref(set);
    return status;
}
